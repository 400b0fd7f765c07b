"""The table of measures: the figures that reports show, each with the sums of usage that it is worked out from.

A measure is None, and never 0, where nothing was measured. The sums that a query reads, a report's columns and the
choices of `--sort` all come from this table. Cost is not in it, because `billing` apportions cost across rows.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, TypedDict

_JOULES_PER_KWH = 3_600_000
_MICROSECONDS_PER_SECOND = 1e6
_DECIMALS = 9


def as_hours(microseconds: float) -> float:
    """Returns microseconds as hours, rounded half up to nine decimals."""
    # A billionth of an hour is 18 / 5 microseconds. Integers round a tie the same way every time, and floats would not.
    return (microseconds * 5 + 9) // 18 / 1_000_000_000


def _hours_if_measured(microseconds: float, measured_us: int) -> float | None:
    return as_hours(microseconds) if measured_us else None


def _service_units(microseconds: int, known_us: int) -> float | None:
    # Service units reach the billions, where nine decimals would be noise.
    return round(as_hours(microseconds), 6) if known_us else None


def _kwh_if_measured(joules: int, measured_us: int) -> float | None:
    return round(joules / _JOULES_PER_KWH, _DECIMALS) if measured_us else None


def _mean(total: int, time_us: int, *, decimals: int, scale: float = 1) -> float | None:
    return round(total * scale / time_us, decimals) if time_us else None


def _coverage(measured_us: int, time_us: int) -> float | None:
    if not time_us:
        return None
    # Most rows are fully measured, and rounding is slow.
    return 1.0 if measured_us == time_us else round(measured_us / time_us, _DECIMALS)


def _peak(highest: int | None, *, per_unit: int = 1) -> float | None:
    return None if highest is None else highest / per_unit


@dataclass(frozen=True)
class Measure:
    """One row of the table of measures."""

    name: str
    """The measure's name in JSON and CSV, which ends in its unit."""
    description: str
    sums: tuple[str, ...]
    """The attributes of a `UsageGroup` that are added up. Of a peak column, the highest value is taken."""
    formula: Callable[..., float | None]
    """A function that takes the totals of `sums`, in their order."""

    def of(self, totals: Mapping[str, Any]) -> float | None:
        return self.formula(*(totals[name] for name in self.sums))


_ENERGY = ("energy_joules", "power_measured_us")
_ACTIVITY = ("activity_us", "activity_measured_us")

# Every row of a report has these, in this order.
HOLDER_MEASURES = (
    Measure("held_gpu_hours", "Time in a holding, times the share held.", ("time_us",), as_hours),
    Measure(
        "active_gpu_hours",
        "Held time with activity over 5%.",
        ("active_us", "activity_measured_us"),
        _hours_if_measured,
    ),
    Measure("busy_gpu_hours", "Held time x activity.", _ACTIVITY, _hours_if_measured),
    Measure(
        "effective_gpu_hours",
        "Held time x the billing signal / its calibration.",
        ("effective_us", "effective_measured_us"),
        _hours_if_measured,
    ),
    Measure("energy_kwh", "The holder's share of its cards' energy.", _ENERGY, _kwh_if_measured),
    Measure(
        "coverage",
        "The fraction of held time that has an activity reading.",
        ("activity_measured_us", "time_us"),
        _coverage,
    ),
    Measure("billed_gpu_hours", "The time that the billing model charges for.", ("billed_us",), as_hours),
    Measure("estimated_gpu_hours", "The part of the billed time that is an estimate.", ("estimated_us",), as_hours),
    Measure(
        "service_units",
        "Slurm's billing count x hours x the usage factor.",
        ("service_unit_us", "service_unit_known_us"),
        _service_units,
    ),
)

# A workload's report adds these. Their sums are read only on request, because the rollups by workload lack them.
HEALTH_MEASURES = (
    Measure(
        "memory_mean_mib_per_gpu",
        "The mean memory in use.",
        ("memory_mib_seconds", "memory_measured_us"),
        partial(_mean, decimals=4, scale=_MICROSECONDS_PER_SECOND),
    ),
    Measure("memory_peak_mib", "The most memory in use.", ("memory_peak_mib",), _peak),
    Measure(
        "memory_bandwidth_ratio",
        "The mean use of the memory's bandwidth.",
        ("bandwidth_us", "bandwidth_measured_us"),
        partial(_mean, decimals=4),
    ),
    Measure(
        "temperature_mean_celsius",
        "The mean temperature.",
        ("temperature_celsius_seconds", "temperature_measured_us"),
        partial(_mean, decimals=4, scale=_MICROSECONDS_PER_SECOND),
    ),
    Measure(
        "temperature_peak_celsius",
        "The highest temperature.",
        ("temperature_peak_decicelsius",),
        partial(_peak, per_unit=10),
    ),
)

UTILIZATION = Measure("utilization_ratio", "The mean activity.", _ACTIVITY, partial(_mean, decimals=6))
# Each point of a timeline adds these.
TIMELINE_MEASURES = (
    UTILIZATION,
    Measure(
        "occupancy_ratio",
        "The mean SM occupancy.",
        ("occupancy_us", "occupancy_measured_us"),
        partial(_mean, decimals=6),
    ),
    Measure(
        "power_mean_watts_per_gpu",
        "The mean power.",
        _ENERGY,
        partial(_mean, decimals=6, scale=_MICROSECONDS_PER_SECOND),
    ),
)

FLEET_ENERGY = Measure("fleet_energy_kwh", "The energy of all cards, held or not.", _ENERGY, _kwh_if_measured)


class HolderMeasures(TypedDict):
    """The values of `HOLDER_MEASURES`."""

    held_gpu_hours: float
    active_gpu_hours: float | None
    busy_gpu_hours: float | None
    effective_gpu_hours: float | None
    energy_kwh: float | None
    coverage: float | None
    billed_gpu_hours: float
    estimated_gpu_hours: float
    service_units: float | None


class PricedMeasures(HolderMeasures):
    """A holder's measures with their cost, which is None if none of the usage has a price."""

    cost: Decimal | None


class HealthMeasures(TypedDict):
    """The values of `HEALTH_MEASURES`."""

    memory_mean_mib_per_gpu: float | None
    memory_peak_mib: float | None
    memory_bandwidth_ratio: float | None
    temperature_mean_celsius: float | None
    temperature_peak_celsius: float | None


class FleetMeasures(TypedDict):
    """The fleet's time by status, and its energy. Capacity is held, free, unavailable and unknown time together."""

    capacity_gpu_hours: float | None
    free_gpu_hours: float | None
    unavailable_gpu_hours: float | None
    unknown_gpu_hours: float | None
    fleet_energy_kwh: float | None


def sums_for(measures: Iterable[Measure]) -> tuple[str, ...]:
    """Returns the sums that these measures need, each once."""
    return tuple(dict.fromkeys(name for measure in measures for name in measure.sums))


def holder_measures_in(fields: Collection[str]) -> list[Measure]:
    """Returns those of a holder's measures that a result has among its fields."""
    return [measure for measure in HOLDER_MEASURES if measure.name in fields]


def utilization(busy_hours: float | None, held_hours: float | None, coverage: float | None) -> float | None:
    """Returns busy time over the held time that was measured, for results that have hours and no longer the sums."""
    if busy_hours is None or not held_hours or not coverage:
        return None
    return busy_hours / (held_hours * coverage)


def utilization_of_row(row: Mapping[str, Any]) -> float | None:
    return utilization(row["busy_gpu_hours"], row["held_gpu_hours"], row["coverage"])


HOLDER_SUMS = sums_for(HOLDER_MEASURES)
HEALTH_SUMS = sums_for(HEALTH_MEASURES)
# A report's columns, after its keys. Programs may read them by position, so a new one goes last.
REPORT_COLUMNS = (*(one.name for one in HOLDER_MEASURES if one.name != "service_units"), "cost", "service_units")
