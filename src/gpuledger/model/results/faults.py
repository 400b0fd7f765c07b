"""Hardware faults, their repairs, and the credits that they call for."""

from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct, field

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result

FAULT_KEYS = ("cluster", "node")

Ending = Literal["worked", "cleared", "restarted", "replaced", "repair", "certification"]
"""What ended a fault. With `cleared`, whatever had reported the fault found it gone."""
FaultSource = Literal["agent", "exporter", "certification"]
Ground = Literal["lost_work", "bad_hardware"]


class NodeEvent(Result, frozen=True, kw_only=True):
    """A certification's verdict on a node, an XID error of one of its cards, or a repair."""

    at: datetime
    kind: Literal["passed", "failed", "xid", "repair"]
    cluster: str
    node: str | None
    gpu: str | None
    detail: str


class Fault(Struct, frozen=True, kw_only=True):
    """One thing that was wrong with a card or a node, from when it was first seen until something ended it."""

    id: str
    cluster: str
    node: str
    gpu: str | None
    """The card, or None for a fault of the whole node."""
    check: str
    """The code of the health check, or `certification`."""
    severity: Literal["warning", "critical"]
    cause: str
    action: str
    """The recommended action, such as `reboot`."""
    source: FaultSource
    areas: list[str]
    """What a certification must test to clear the fault."""
    start: datetime = field(name="from")
    struck: datetime
    """When the fault last came anew. That is later than its start if the same XID was logged again."""
    last_seen: datetime
    """When a source last showed the fault."""
    end: datetime | None = field(name="to")
    ended_by: Ending | None


class Repair(Result, frozen=True, kw_only=True):
    at: datetime
    cluster: str
    node: str
    gpu: str | None
    """The one card that was repaired, or None for the whole node."""
    by: str | None
    """Who recorded it, or None if the node itself or a table of outages reported it."""
    note: str


class CertificationVerdict(Struct, frozen=True, kw_only=True):
    at: datetime
    passed: bool
    certification: str
    tested: list[str]
    """The areas that a pass exercised, or those that failed."""


class NodeHealth(Struct, frozen=True, kw_only=True):
    cluster: str
    node: str
    gpus: int | None
    """How many cards were last seen on the node, or None if it has no telemetry."""
    status: Literal["ok", "warning", "critical", "unknown"]
    """A node with no open fault is ok only if it was checked lately, and every check could be read."""
    checked: datetime | None
    """When the agent or an exporter last said anything about the node's health."""
    faults: list[Fault]
    """The open faults and the ended ones, oldest first."""
    repairs: list[Repair]
    certifications: list[CertificationVerdict]

    @property
    def open_faults(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.end is None]


class HealthReport(Result, frozen=True, kw_only=True):
    """What was known of each node's health at one instant."""

    at: datetime
    nodes: list[NodeHealth]
    findings: list[Finding]


class RefundedJob(Struct, frozen=True, kw_only=True):
    """One workload's hours at one rate, which a credit refunds for one reason."""

    workload: str
    namespace: str | None
    ground: Ground
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    held_gpu_hours: float
    billed_gpu_hours: float
    rate: Decimal | None
    """The price of a billed GPU-hour."""
    cost: Decimal | None


class ProposedCredit(Struct, frozen=True, kw_only=True):
    """A credit for what one fault cost one team in one month."""

    id: str
    team: str
    month: str
    cluster: str
    node: str | None
    gpu: str | None
    cause: str
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    """The time in which the hardware was bad. For `NODE_FAIL`, both are the job's end."""
    workloads: list[str]
    held_gpu_hours: float
    cost: Decimal | None
    credited: Decimal
    """What has been credited for these workloads' hours, under this proposal or any other."""
    due: Decimal | None
    """The cost less what has been credited."""
    explanation: str
    jobs: list[RefundedJob]


class ProposedCredits(Result, frozen=True, kw_only=True):
    currency: str
    rows: list[ProposedCredit]
    findings: list[Finding]
