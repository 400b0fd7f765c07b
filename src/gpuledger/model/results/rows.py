"""The shapes of the rows and totals in results. At run time each is a plain dict, with these keys.

Hours are floats, money is Decimal, and what is unknown is None. Times in these rows are RFC 3339 text, unless their
type says otherwise.
"""

from datetime import date, datetime
from decimal import Decimal
from typing import Literal, TypedDict

from gpuledger.model.keys import KeyValues
from gpuledger.model.measures import FleetMeasures, HealthMeasures, PricedMeasures

COMPARED = ("billed_gpu_hours", "estimated_gpu_hours", "cost", "change", "change_at_same_total")


class ReportRow(KeyValues, PricedMeasures):
    """The usage of one holder, with its value of each key in `by`."""


class ReportTotals(FleetMeasures):
    """The totals of a report. All are None for an empty period, and the fleet's are None under a filter on holders."""

    held_gpu_hours: float | None
    active_gpu_hours: float | None
    busy_gpu_hours: float | None
    effective_gpu_hours: float | None
    energy_kwh: float | None
    coverage: float | None
    billed_gpu_hours: float | None
    estimated_gpu_hours: float | None
    service_units: float | None
    cost: Decimal | None
    unused_cost: Decimal | None
    """What statements add for reserved GPUs that were not used."""
    idle_cost: Decimal | None
    """The part of the pools that the platform pays."""


class QueueMeasures(TypedDict, total=False):
    """The waits of some workloads. A report's totals have none of these keys if nothing started or waited."""

    started: int
    waiting: int
    wait_p50_seconds: float | None
    wait_p95_seconds: float | None
    wait_max_seconds: float | None
    longest_waiting_seconds: float | None
    waiting_gpu_hours: float | None
    met_objective_ratio: float | None
    preempted: int
    preempted_gpu_hours: float


QUEUE_MEASURES = tuple(QueueMeasures.__annotations__)


class QueueRow(KeyValues, QueueMeasures):
    """The waits of one group of workloads, with its value of each key in `by`."""


class JobRun(PricedMeasures):
    """One run of a workload: a pod, or one start of a job."""

    workload: str
    uid: str | None
    created: str | None
    start: str | None
    end: str | None
    known_from: str
    """`scheduler` or `labels`."""
    state: str | None
    owner: str | None


class JobTotals(PricedMeasures, HealthMeasures):
    """The usage of all of a workload's runs."""


class JobCard(JobTotals):
    """A workload's usage of one card."""

    node: str | None
    gpu: str | None
    gpu_model: str | None


class ModelOutcome(TypedDict):
    """A bill under one billing model, set against the bill under the model in force."""

    billed_gpu_hours: float | None
    estimated_gpu_hours: float | None
    cost: Decimal | None
    change: Decimal | None
    change_at_same_total: Decimal | None
    """The change if all prices were scaled so that the fleet took in as much as it does now."""


class ComparisonTotals(TypedDict):
    """The outcome of each billing model, which is None where the ledger lacks the model's signal."""

    held_gpu_hours: float | None
    held: ModelOutcome | None
    active: ModelOutcome | None
    effective: ModelOutcome | None
    blend: ModelOutcome | None


class ComparisonRow(ComparisonTotals):
    """One team's outcome under each billing model."""

    team: str


class BudgetDay(TypedDict):
    """What was spent of a budget on one day."""

    day: date
    spent: Decimal | float


# A class cannot have a field that is called `from`, so the rows with that key are declared by a call.
BudgetRow = TypedDict(
    "BudgetRow",
    {
        "name": str,
        "team": str | None,
        # Amounts are Decimal if the unit is money, and otherwise floats.
        "unit": Literal["money", "gpu_hours", "service_units"],
        "from": date,
        "until": date,
        "budget": Decimal | float,
        # From here to `status`, all is None if the spending is not known.
        "spent": Decimal | float | None,
        "balance": Decimal | float | None,
        "spent_ratio": float | None,
        "burn_per_day": Decimal | float | None,
        "forecast": Decimal | float | None,
        "runs_out": date | None,
        "status": Literal["ok", "at_risk", "over"] | None,
        "department": str | None,
        # These two are part of `budget`.
        "topped_up": Decimal | float,
        "carried_over": Decimal | float,
        "days": list[BudgetDay],
    },
)
BUDGET_COLUMNS = tuple(name for name in BudgetRow.__annotations__ if name != "days")
SPENDING_COLUMNS = ("spent", "balance", "spent_ratio", "burn_per_day", "forecast", "runs_out", "status")
GapRow = TypedDict("GapRow", {"from": str, "to": str, "unmeasured_gpu_hours": float, "estimated_gpu_hours": float})


class RuleRow(TypedDict):
    """A rule in the settings that an explanation's usage fell under."""

    kind: str
    place: str
    rule: str
    billed_gpu_hours: float


class HoldingRow(ReportRow):
    """One holding in an explanation."""

    start: str | None
    end: str | None
    known_from: str | None


class SampleRow(TypedDict):
    """One stored sample in an explanation. Its value is None if it was impossible, and so was dropped."""

    time: datetime
    gpu: str
    slice: str | None
    signal: str
    value: float | None
    metric: str


SAMPLE_COLUMNS = tuple(SampleRow.__annotations__)


class WasteSums(TypedDict):
    """The number, the hours and the cost of some findings of waste."""

    findings: int
    gpu_hours: float | None
    cost: Decimal | None


class WasteCheckRow(WasteSums):
    """All that one check found."""

    code: str


class WasteTotals(WasteSums):
    """All the waste that was found, beside the held time that could be judged."""

    held_gpu_hours: float
    judged_gpu_hours: float
    wasted_held_gpu_hours: float | None
