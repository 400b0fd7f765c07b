"""What only the service shows: tokens, timelines, and the health of the data and the schedule. None holds a secret."""

from datetime import date, datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct, field

from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result
from gpuledger.model.results.faults import NodeEvent

Role = Literal["admin", "finance", "team", "user"]
# What a gap lacks: everything, the scheduler's records, or the cards' readings.
Lacking = Literal["all", "records", "readings"]


class NotFound(InputError):
    """There is no such thing, or none that the caller may see. The message never tells which."""


class TooLarge(InputError):
    """The answer would take more memory than a service that many share may use."""


class Token(Result, frozen=True, kw_only=True):
    """All that is known of a token, but for its secret."""

    id: str
    name: str | None
    role: Role
    teams: list[str]
    departments: list[str]
    """The token sees a team's usage for the time in which the team was under one of these."""
    user: str | None = None
    """The user whose own workloads the token sees."""
    status: Literal["active", "expired", "revoked"]
    created_at: datetime
    created_by: str
    expires_at: datetime | None
    revoked_at: datetime | None

    @property
    def holder(self) -> str:
        """Whom the token is for, such as "finance" or "team vision"."""
        named = [*(f"team {one}" for one in self.teams), *(f"department {one}" for one in self.departments)]
        return f"user {self.user}" if self.user else ", ".join(named) or self.role


class MonthStatus(Struct, frozen=True):
    month: str
    status: Literal["open", "closed"]


class Point(Struct, frozen=True, kw_only=True, gc=False):
    """One step of a timeline. A `_gpus` figure is a mean over the step, and the readings are those of held GPUs."""

    at: datetime
    held_gpu_hours: float | None = None
    """This is None where nothing was ingested."""
    held_gpus: float | None = None
    busy_gpus: float | None = None
    utilization_ratio: float | None = None
    occupancy_ratio: float | None = None
    coverage: float | None = None
    memory_mean_mib_per_gpu: float | None = None
    memory_peak_mib: float | None = None
    temperature_mean_celsius: float | None = None
    temperature_peak_celsius: float | None = None
    power_mean_watts_per_gpu: float | None = None
    energy_kwh: float | None = None
    free_gpus: float | None = None
    unavailable_gpus: float | None = None
    unknown_gpus: float | None = None


class Holding(Struct, frozen=True, kw_only=True):
    """One workload's usage of a node."""

    team: str | None
    cluster: str | None
    namespace: str | None
    workload: str | None
    held_gpu_hours: float
    utilization_ratio: float | None


class NodeCard(Struct, frozen=True, kw_only=True):
    """One card of a node. Its readings are of all its time, held or not."""

    gpu: str
    gpu_model: str | None
    held_gpu_hours: float
    free_gpu_hours: float
    unavailable_gpu_hours: float
    utilization_ratio: float | None
    power_mean_watts_per_gpu: float | None
    temperature_peak_celsius: float | None


class Timeline(Result, frozen=True, kw_only=True):
    subject: str
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    step: Literal["hour", "day"]
    points: list[Point]
    totals: Point
    holders: list[Holding] = field(default_factory=list)
    """In a node's timeline, its workloads, the one that held the most first."""
    cards: list[NodeCard] = field(default_factory=list)
    """A node's cards. Only those who see the whole fleet get them."""
    events: list[NodeEvent] = field(default_factory=list)
    """A node's verdicts and XID errors, of any period. Only those who see the whole fleet get them."""


class MonthToDate(Result, frozen=True, kw_only=True):
    """A team's month so far. It covers the team's usage alone, before any adjustment or credit."""

    team: str
    month: str
    currency: str
    running: bool
    held_gpu_hours: float | None
    cost: Decimal | None
    forecast_held_gpu_hours: float | None
    """The hours by the end of a running month, at the pace of its last 7 whole days."""
    forecast_cost: Decimal | None


class SourceHealth(Struct, frozen=True, kw_only=True):
    source: str
    clusters: list[str] = field(default_factory=list)
    data_from: datetime | None = None
    data_until: datetime | None = None
    lag_seconds: float | None = None
    samples: int | None = None
    job_records: int | None = None
    last_ingest_at: datetime | None = None
    scheduled: bool = False
    last_success: datetime | None = None
    last_error: str | None = None
    next_run: datetime | None = None

    @property
    def state(self) -> Literal["failing", "scheduled", "by hand"]:
        return "failing" if self.last_error else "scheduled" if self.scheduled else "by hand"


class DayCoverage(Struct, frozen=True):
    day: date
    held_gpu_hours: float
    coverage: float | None


class DataGap(Struct, frozen=True, kw_only=True):
    cluster: str
    lacks: Lacking
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    hours: float
    is_before_first_data: bool
    """Whether the ledger has nothing earlier either, so that the cluster or the source may not have existed yet."""


class ClusterHealth(Struct, frozen=True, kw_only=True):
    """What the ledger has of one cluster in a period."""

    cluster: str
    data_from: datetime
    data_until: datetime
    """This and `data_from` are of all the cluster's data, whatever the period."""
    lag_seconds: float | None = None
    period_hours: float
    """The part of the period that is past."""
    missing_hours: float
    partial_hours: float
    """The hours in which one kind of source was silent, and the other was not."""
    coverage: float | None = None
    gaps: list[DataGap]


class DataHealth(Result, frozen=True, kw_only=True):
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    clusters: list[ClusterHealth]
    complete_ratio: float | None
    """The part of the clusters' time in the period that has no gap."""
    data_from: datetime | None
    data_until: datetime | None
    lag_seconds: float | None
    sources: list[SourceHealth]
    days: list[DayCoverage]
    coverage: float | None
    findings: list[Finding]


TaskKind = Literal[
    "prometheus", "sacct", "kubernetes", "exporters", "warehouse", "compaction", "metrics", "notify", "actions"
]
SOURCE_KINDS: tuple[TaskKind, ...] = ("prometheus", "sacct", "kubernetes", "exporters")


class TaskStatus(Result, frozen=True, kw_only=True):
    """How one scheduled task is doing: a source, an export, the compaction, the metrics, a receiver or policies."""

    name: str
    kind: TaskKind
    state: Literal["waiting", "ok", "failing"]
    """A task is `waiting` until its first run has ended."""
    last_success: datetime | None
    last_failure: datetime | None
    last_error: str | None
    """The error of `last_failure`, which may be before `last_success`."""
    failures: int
    """How often the task has failed since the ledger began."""
    next_run: datetime | None
    data_until: datetime | None
    """The time of a source's newest sample in the ledger."""
    findings: list[Finding]
    """The findings of the task's last run."""


class ScheduleStatus(Result, frozen=True, kw_only=True):
    role: Literal["running", "standby", "stopped"]
    """The role is `standby` while another process runs this ledger's schedule."""
    tasks: list[TaskStatus]
