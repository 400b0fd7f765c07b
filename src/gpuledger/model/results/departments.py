"""The tree of departments, with a subtotal at every level."""

from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct, field

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result
from gpuledger.model.results.reconciliation import ReconciledPart


class TreeRow(Struct, frozen=True, kw_only=True):
    """A department with all that is under it, or one team for the time that it was in a department."""

    department_path: str | None
    """This is None for a team that was in no department."""
    department: str | None
    team: str | None
    """This is None in a department's subtotal."""
    depth: int
    """How many departments are above the row."""
    held_gpu_hours: float
    billed_gpu_hours: float
    cost: Decimal | None


class TreeTotals(Struct, frozen=True, kw_only=True):
    held_gpu_hours: float
    billed_gpu_hours: float
    cost: Decimal | None


class DepartmentTree(Result, frozen=True, kw_only=True):
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    basis: Literal["usage", "statement"]
    """With `usage` the costs are a report's. With `statement` they are all the lines of the month's statement."""
    currency: str
    rows: list[TreeRow]
    """Each department comes before what is in it."""
    totals: TreeTotals
    reconciliation: ReconciledPart | None
    findings: list[Finding]
