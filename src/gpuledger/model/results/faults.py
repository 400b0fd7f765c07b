"""Hardware faults, and the credits that they call for."""

from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct, field

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result


class NodeEvent(Result, frozen=True, kw_only=True):
    """A certification's verdict on a node, or an XID error of one of its cards."""

    at: datetime
    kind: Literal["passed", "failed", "xid"]
    cluster: str
    node: str | None
    gpu: str | None
    detail: str


class ProposedCredit(Struct, frozen=True, kw_only=True):
    """A credit for one team's hours on one faulty node or card, in one month."""

    id: str
    team: str
    month: str
    cluster: str
    node: str | None
    gpu: str | None
    cause: str
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    workloads: list[str]
    held_gpu_hours: float
    cost: Decimal | None
    credited: Decimal
    due: Decimal | None
    """The cost less what has been credited."""


class ProposedCredits(Result, frozen=True, kw_only=True):
    currency: str
    rows: list[ProposedCredit]
    findings: list[Finding]
