"""How reliable the fleet's nodes were, and what their failures cost."""

from datetime import datetime
from decimal import Decimal

from msgspec import Struct, field

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result

RELIABILITY_KEYS = ("cluster", "node", "gpu_model", "rack")


class Reliability(Struct, frozen=True, kw_only=True):
    """The figures of one node, or of a group of nodes. The keys that the group does not go by are None."""

    cluster: str | None = None
    node: str | None = None
    gpu_model: str | None = None
    rack: str | None = None
    nodes: int
    up_hours: float
    """Node-hours in service. Planned time and time that no source watched are neither up nor down."""
    down_hours: float
    planned_hours: float
    outages: int
    availability: float | None
    mtbf_hours: float | None
    mttr_hours: float | None
    """The mean whole length of the outages that ended in the period."""
    down_gpu_hours: float | None
    down_cost: Decimal | None
    """What the GPU-hours that were down would have been billed for."""
    failed_jobs: int
    refund_gpu_hours: float
    refund_cost: Decimal | None
    """What teams were billed for lost work and for bad hardware, whether or not it has been credited."""


class FailureCause(Struct, frozen=True, kw_only=True):
    cause: str
    outages: int
    nodes: int
    down_hours: float
    down_cost: Decimal | None
    failed_jobs: int
    refund_cost: Decimal | None


class HurtTeam(Struct, frozen=True, kw_only=True):
    team: str
    failed_jobs: int
    refund_gpu_hours: float
    refund_cost: Decimal | None


class NodeFailure(Struct, frozen=True, kw_only=True):
    """An outage, or a job that a node ended without one."""

    start: datetime = field(name="from")
    end: datetime = field(name="to")
    cause: str


class Lemon(Struct, frozen=True, kw_only=True):
    """A node that failed too often for it to be chance."""

    cluster: str
    node: str
    expected_failures: float
    """How often it would have failed at the rate of the other nodes."""
    failures: list[NodeFailure]
    failed_jobs: list[str]
    xids: list[int]
    """The distinct codes of its XID errors, without those that blame a program."""
    repairs: int
    evidence: str
    """All of that in one sentence."""


class ReliabilityReport(Result, frozen=True, kw_only=True):
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    currency: str
    totals: Reliability
    gpu_models: list[Reliability]
    racks: list[Reliability]
    nodes: list[Reliability]
    """The least available node comes first."""
    causes: list[FailureCause]
    lemons: list[Lemon]
    teams: list[HurtTeam]
    findings: list[Finding]
