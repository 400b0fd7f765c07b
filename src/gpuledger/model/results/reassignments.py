"""An admin's decisions about who pays for one workload. They are stored in this shape: fields may only be added."""

from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result

Outcome = Literal["reassigned", "undone", "unchanged", "would_reassign", "would_undo"]


def describe_change(team: str | None, grant: str | None, refund: bool) -> str:
    return "refunded" if refund else f"moved to {' of '.join(filter(None, (grant and f'the grant {grant}', team)))}"


class ReassignedRun(Struct, frozen=True, array_like=True):
    """One pod or run that a reassignment covers, with its holding as it was known then."""

    workload: str
    uid: str
    start_ms: int | None
    end_ms: int | None


class Decision(Struct, frozen=True, kw_only=True):
    """Who made or undid a reassignment, when and why."""

    reason: str
    user: str
    at: datetime
    closes_before: int
    """How many months had been closed by then, which tells the closes that knew of the decision."""


class Reassignment(Result, frozen=True, kw_only=True):
    id: int
    workload: str
    """The name of the job, array, pod or owner."""
    namespace: str | None
    cluster: str
    team: str | None
    """The team that pays instead, or None if the team stays."""
    grant: str | None
    refund: bool
    during_ms: tuple[int, int]
    """The time whose usage is covered: the period that was given, or else all the months in which the runs can lie."""
    runs: list[ReassignedRun]
    made: Decision
    undone: Decision | None = None

    @property
    def full_name(self) -> str:
        return "/".join(filter(None, (self.namespace, self.workload)))

    @property
    def change(self) -> str:
        """What was done to the workload, such as "moved to vision"."""
        return describe_change(self.team, self.grant, self.refund)


class ReassignedCost(Struct, frozen=True, kw_only=True):
    """What a workload costs one team and cost centre in one month, before and after a change."""

    month: str
    team: str
    cost_centre: str | None
    """Where the cost is split between cost centres, this lists them."""
    before: Decimal
    after: Decimal
    statement: str
    """The month whose statement shows the change. It is a later one, with an adjustment, if `month` is closed."""


class ReassignResult(Result, frozen=True, kw_only=True):
    """The outcome of reassigning a workload, or of undoing that."""

    outcome: Outcome
    id: int
    workload: str
    namespace: str | None
    cluster: str
    team: str | None
    grant: str | None
    refund: bool
    runs: int
    """How many pods or runs the reassignment covers."""
    currency: str
    rows: list[ReassignedCost]
    findings: list[Finding]
