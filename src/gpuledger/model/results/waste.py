"""What `waste` returns."""

from datetime import date, datetime
from decimal import Decimal
from typing import Any

from msgspec import field

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result
from gpuledger.model.results.rows import WasteCheckRow, WasteTotals


class WasteAcceptance(Result, frozen=True, kw_only=True):
    """An admin's decision to live with one finding of waste until a date.

    It is stored, so fields may only be added, with defaults.
    """

    id: str
    """The id of the finding."""
    code: str
    subject: str
    until: date
    """The first day whose waste is no longer accepted."""
    reason: str
    user: str
    at: datetime


class WasteFinding(Finding, frozen=True, kw_only=True):
    """One finding of waste, with its hours, its cost and its team."""

    gpu_hours: float
    """The hours that no other finding counts. They are 0 if the finding is a lead, and not waste."""
    cost: Decimal | None
    team: str | None = None
    """This is None for the fleet's own findings. A team's finding names no other team, or its workloads."""
    cluster: str | None = None
    namespace: str | None = None
    workload: str | None = None
    """In a finding about several pods of one owner, this is the costliest, and `evidence["pods"]` has them all."""
    owner: str | None = None
    user: str | None = None
    """Who ran the workload, where that is known."""
    start: datetime | None = field(default=None, name="from")
    end: datetime | None = field(default=None, name="to")
    evidence: dict[str, Any] = field(default_factory=dict)
    id: str | None = None
    """What the finding is accepted by. A note on what could not be judged has none."""
    acceptance: WasteAcceptance | None = None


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
    accepted: list[WasteFinding] = field(default_factory=list)
    """The findings that were accepted. They are in none of the other fields."""
