"""What `capacity` returns. A `_gpus` figure is a number of whole cards at once; unknown is None."""

from datetime import date, datetime
from decimal import Decimal
from typing import Literal, get_args

from msgspec import Struct, field

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result

Action = Literal["buy", "reclaim", "schedule", "repair", "keep", "unknown"]
ACTIONS: tuple[Action, ...] = get_args(Action)
"""The most urgent action comes first."""
# An hour of which a smaller part was observed says too little about demand.
WHOLE_HOUR_RATIO = 0.9


class CapacityHour(Struct, frozen=True, gc=False):
    """One hour's supply and demand. Each figure but the peak is a mean over the whole hour, so it is also GPU-hours."""

    hour: datetime
    observed_ratio: float
    capacity_gpus: float | None
    held_gpus: float | None
    free_gpus: float | None
    unavailable_gpus: float | None
    unknown_gpus: float | None
    busy_gpus: float | None
    effective_gpus: float | None
    idle_gpus: float | None
    waiting_gpus: float | None
    peak_held_gpus: float | None


class ForecastDay(Struct, frozen=True, kw_only=True):
    day: date
    mean_gpus: float
    peak_gpus: float
    """The demand in the day's busiest hour. `low_gpus` and `high_gpus` are the ends of its interval."""
    low_gpus: float
    high_gpus: float


class Forecast(Struct, frozen=True, kw_only=True):
    """A forecast of demand, which is held plus waiting GPUs."""

    method: Literal["weekly_pattern_and_trend", "same_as_last_week"]
    history_days: float
    growth_gpus_per_week: float
    backtest_error_gpus: float
    """The mean absolute error with which `method` forecast past hours, up to a week ahead."""
    last_week_error_gpus: float
    interval_ratio: float
    meets_capacity_on: date | None
    may_meet_capacity_on: date | None
    gpus_needed: int
    gpus_to_add: int | None
    gpus_to_add_after_reclaim: int | None
    gpus_to_add_at_least: int | None
    """The GPUs to add for the held GPUs alone, after reclaiming. Work would still wait at times."""
    days: list[ForecastDay]


class Reclaim(Struct, frozen=True, kw_only=True):
    """How much of the waiting could have been met, and by what.

    Waiting = reclaimable + beside free + beside unavailable + short + unmatched.
    """

    waiting_gpu_hours: float | None
    idle_gpu_hours: float | None
    reclaimable_gpu_hours: float | None
    reclaimable_gpus: float | None
    """The mean over the time in which anything waited."""
    reclaimable_cost: Decimal | None
    beside_free_gpu_hours: float | None
    beside_unavailable_gpu_hours: float | None
    short_gpu_hours: float | None
    unmatched_gpu_hours: float | None
    idle_cost: Decimal | None


class Verdict(Struct, frozen=True):
    """What to do about capacity, and why."""

    action: Action
    headline: str
    reasons: list[str]


class Plan(Result, frozen=True, kw_only=True):
    """The figures of some part of the fleet, or of all of it."""

    verdict: Verdict
    observed_hours: float
    capacity_gpus: int | None
    """The capacity at the end of the time that was observed."""
    peak_held_gpus: float | None
    peak_at: datetime | None
    p95_held_gpus: float | None
    mean_held_gpus: float | None
    mean_capacity_gpus: float | None
    mean_busy_gpus: float | None
    mean_effective_gpus: float | None
    mean_waiting_gpus: float | None
    peak_waiting_gpus: float | None
    allocation_ratio: float | None
    coverage: float | None
    hours_at_ceiling: float | None
    peak_trend_gpus_per_week: float | None
    stranded_gpu_hours: float | None
    unsized_waiting_hours: float
    """For how long work waited for an unknown number of GPUs, which no other figure counts."""
    reclaim: Reclaim
    forecast: Forecast | None
    hour_of_week: list[list[float | None]]
    """The mean demand for each day from Monday to Sunday, and each hour in the settings' zone."""
    hours: list[CapacityHour]

    def series(self, measure: str) -> list[float | None]:
        """Returns one measure by hour, for a chart. A partly observed hour would look like a dip, and is None."""
        least = min(WHOLE_HOUR_RATIO, max(hour.observed_ratio for hour in self.hours))
        return [None if 0 < hour.observed_ratio < least else getattr(hour, measure) for hour in self.hours]


class PlanRow(Plan, frozen=True, kw_only=True):
    """The plan for one cluster, one GPU model, or one model in one cluster."""

    cluster: str | None
    gpu_model: str | None

    @property
    def name(self) -> str:
        return name_of(self.cluster, self.gpu_model)


class QuotaUse(Struct, frozen=True, kw_only=True):
    """How much of its quota a team held."""

    team: str
    cluster: str | None
    gpu_model: str | None
    quota_gpus: float
    """The last quota that was in force."""
    mean_held_gpus: float | None
    peak_held_gpus: float | None
    use_ratio: float | None
    hours_at_quota: float | None
    hours_over_quota: float | None
    over_quota_gpu_hours: float | None


class QueueUse(Struct, frozen=True, kw_only=True):
    """How much of its scheduler's quota a queue used, in one flavor."""

    scheduler: str
    cluster: str
    queue: str
    cohort: str | None
    flavor: str | None
    gpu_model: str | None
    quota_gpus: float | None
    """The last quota that was seen, or None if it had no bound."""
    limit_gpus: float | None
    """The most that the queue could last use, borrowing included. It is None if no such limit is known."""
    observed_hours: float
    """For how long both the quota and its use are known. The other figures are of that time."""
    mean_used_gpus: float | None
    peak_used_gpus: float | None
    use_ratio: float | None
    hours_at_quota: float | None
    borrowed_gpu_hours: float | None
    unused_gpu_hours: float | None
    """The quota that the queue left for others to borrow."""


class Heatmap(Struct, frozen=True, kw_only=True):
    measure: Literal["busy", "held"]
    rows: list[str]
    places: list[tuple[str, str | None]]
    """Each row's cluster and node. A row of several nodes has the cluster of the first, and no node."""
    starts: list[datetime]
    end: datetime
    ratios: list[list[float | None]]


class CapacityReport(Plan, frozen=True, kw_only=True):
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    timezone: str
    currency: str
    headroom: float
    by: list[str]
    rows: list[PlanRow]
    quotas: list[QuotaUse]
    queues: list[QueueUse]
    heatmap: Heatmap | None
    findings: list[Finding]


def name_of(cluster: str | None, gpu_model: str | None) -> str:
    return " in ".join(filter(None, (gpu_model, cluster))) or "GPUs of no named model"
