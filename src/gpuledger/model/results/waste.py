"""What `waste` returns."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from msgspec import field

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result
from gpuledger.model.results.rows import WasteCheckRow, WasteTotals


class WasteFinding(Finding, frozen=True, kw_only=True):
    """One finding of waste, with its hours, its cost and its team."""

    gpu_hours: float
    """The hours that no other finding counts. They are 0 if the finding is a warning, and not waste."""
    cost: Decimal | None
    team: str | None = None
    """This is None for the fleet's own findings. A team's finding names no other team, or its workloads."""
    cluster: str | None = None
    namespace: str | None = None
    workload: str | None = None
    """In a finding about several pods of one owner, this is the costliest, and `evidence["pods"]` has them all."""
    owner: str | None = None
    start: datetime | None = field(default=None, name="from")
    end: datetime | None = field(default=None, name="to")
    evidence: dict[str, Any] = field(default_factory=dict)


class WasteReport(Result, frozen=True, kw_only=True):
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    currency: str
    findings: list[WasteFinding]
    """The costliest comes first. Findings on what could not be judged come last, and no limit leaves them out."""
    omitted_findings: int
    checks: list[WasteCheckRow]
    """One row for each check that found something."""
    totals: WasteTotals
