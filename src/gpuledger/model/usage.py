"""The shape of hourly usage, and of what is known about a workload. Both are derived from evidence."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Status(StrEnum):
    """What a card's time was. Every moment of a card in the fleet has exactly one status."""

    HELD = "held"
    FREE = "free"
    UNAVAILABLE = "unavailable"
    UNKNOWN = "unknown"


class Workload(NamedTuple):
    """A pod, or a job, which has no namespace. The uid is empty where no source gave one."""

    namespace: str
    name: str
    uid: str
    # The remaining fields are for jobs. They never change during a run, so usage rows can carry them.
    scheduler: str = ""
    """This is `slurm` or `table` for a job that has a record, and otherwise empty."""
    account: str = ""
    table_team: str = ""
    user: str = ""
    partition: str = ""
    qos: str = ""


class WorkloadRow(NamedTuple):
    """A workload's attributes, as they were from `from_ms` until `until_ms`."""

    namespace: str
    workload: str
    uid: str
    from_ms: int
    until_ms: int
    node: str | None
    start_ms: int | None
    end_ms: int | None
    created_ms: int | None
    basis: str
    """What the start and the end are known from: `scheduler` or `labels`."""
    state: str | None
    owner: str | None
    priority_class: str | None
    gpus: float | None
    """The GPUs that were requested, in whole cards or replicas."""
    known_until_ms: int | None
    """The last time that the workload's record was seen."""
    labels: str
    """The workload's labels, as a JSON object."""


class Demand(NamedTuple):
    """The most that the pods of one node ever asked of its whole GPUs or their replicas."""

    most_pods: int
    """The most pods that held the node's GPUs at one time."""
    largest_request: float


class Unsettled(NamedTuple):
    """Time of an expired day whose holder only the deleted samples could tell. It is stored in the catalog."""

    node: str | None
    gpu_model: str
    workload: Workload
    during: tuple[int, int]
    time_us: int
    is_billed: bool


# With `hour_ms`, these columns identify a usage row. `model.keys` makes keys of them.
KEY_COLUMNS = ("node", "gpu", "gpu_model", "slice_profile", "status", "namespace", "workload", *Workload._fields[2:])

# Slurm's `billing` count times the seconds held, and the held time for which that count is known. Files of format 1
# lack both.
BILLING_COLUMNS = ("billing_seconds", "billing_known_us")
# A `_us` column counts microseconds of one whole card. Each signal has its own measured time.
SUM_COLUMNS = (
    "time_us",
    "activity_measured_us",
    "activity_us",
    "active_us",
    "occupancy_measured_us",
    "occupancy_us",
    "sm_activity_measured_us",
    "sm_activity_us",
    "bandwidth_measured_us",
    "bandwidth_us",
    "power_measured_us",
    "energy_joules",
    "memory_measured_us",
    "memory_mib_seconds",
    "temperature_measured_us",
    "temperature_celsius_seconds",
    # Time whose readings were pooled among holders that no label placed.
    "pooled_us",
    # Time, not pooled, whose readings are those of a device with several holders, and not the holder's own.
    # Files of format 1 lack it.
    "split_us",
    # Time on a device that had other holders, or room for them.
    "shared_us",
    # Time in which a label named a workload that, by the scheduler's record, did not hold the device.
    # The code calls such a device mislabelled.
    "disowned_us",
    # Time on a device that was seen, and whose labels did not name the holder.
    "unlabelled_us",
    # Time on GPUs that Kubernetes lists, on a node that no exporter has shown. Files of format 1 lack it.
    "listed_us",
    *BILLING_COLUMNS,
)
MEASURED_COLUMNS = tuple(name for name in SUM_COLUMNS if name.endswith("_measured_us"))
PEAK_COLUMNS = ("memory_peak_mib", "temperature_peak_decicelsius")
# Each of these is a mask, in which bit `n` stands for minute `n` of the hour. All are subsets of `minutes`.
MINUTE_COLUMNS = (
    # The row covers the middle of the minute.
    "minutes",
    # Activity was under the idle threshold throughout, and the other signals agreed.
    "idle_minutes",
    # Activity was under the idle threshold, but another signal disagreed or none could confirm it.
    "doubted_minutes",
    # Activity reached the idle threshold at some time.
    "working_minutes",
    # The device was saturated throughout, and had several holders.
    "contended_minutes",
    "hot_minutes",
    # Power was read, and neither power, activity nor temperature changed on the card.
    "still_minutes",
)
USAGE_COLUMNS = ("hour_ms", *KEY_COLUMNS, *SUM_COLUMNS, *PEAK_COLUMNS, *MINUTE_COLUMNS)


@dataclass(frozen=True)
class Weighting:
    """A billing model's formula: billed time is `floor` x held time + (1 - `floor`) x `column` / `calibration`."""

    column: str
    measured_column: str
    calibration: float
    floor: float


ACTIVE = Weighting("active_us", "activity_measured_us", 1.0, 0.0)
