"""What the policies saved, or would have."""

from datetime import datetime
from decimal import Decimal
from typing import TypedDict

from msgspec import field

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result


class SavingSums(TypedDict):
    """Some warnings and actions, and an estimate of what they saved."""

    warnings: int
    actions: int
    undone: int
    """The actions that were undone or lifted. They save nothing."""
    came_back: int
    """The actions after which the workload was started again, or went back to work, within the cap."""
    gpu_hours: float | None
    """This is None for holds on new work, since nothing shows what would have run without them."""
    cost: Decimal | None


class SavingRow(SavingSums):
    """The sums of one policy and one team."""

    policy: str
    team: str | None


class SavingTable(TypedDict):
    rows: list[SavingRow]
    totals: SavingSums


class Savings(Result, frozen=True, kw_only=True):
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    currency: str
    estimated: bool = True
    """Always true: nobody can measure what a workload would have done if it had been left alone."""
    method: str
    """How the figures were estimated, in words."""
    saved: SavingTable
    """What the policies did."""
    would_save: SavingTable
    """What the policies that are not enforced would have done."""
    findings: list[Finding]
