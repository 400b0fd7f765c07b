"""The record of a certification: what `certify report` shows, and what the ledger stores.

Records are stored as JSON, so these shapes may only gain fields, with defaults.
"""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result
from gpuledger.model.results.measurements import Measurements

STATE_KIND = "certification"
HEALTH_BUCKETS = tuple(2**power / 1000 for power in range(15))
PASS_BUCKETS = tuple(2**power / 100 for power in range(12))

Verdict = Literal["passed", "failed", "inconclusive"]
"""`inconclusive` says nothing of the hardware: a launcher's error, a deadline, a cancelled run."""
Status = Literal["pending", "running", "passed", "failed", "inconclusive"]
Stage = Literal["test", "screen", "across", "bisect", "mix", "confirm"]


class Reason(Struct, frozen=True):
    """Why something did not pass."""

    code: str
    message: str


class Span(Struct, frozen=True):
    start: datetime = field(name="from")
    end: datetime = field(name="to")


class Histogram(Struct, frozen=True):
    counts: list[int] = field(default_factory=list)
    """A count for each bucket and one for the rest, not cumulative. The list is empty before any observation."""
    sum_seconds: float = 0.0


class Supervision(Struct, frozen=True, kw_only=True):
    """Counts and timings of how one job was launched and watched, for the certification's metrics."""

    launches: int = 0
    passes: dict[str, int] = field(default_factory=dict)
    """How often the job was checked on, by result: `success`, `requeue` or `error`."""
    pass_times: Histogram = Histogram()
    nodes_evaluated: int = 0
    health_times: Histogram = Histogram()
    flagged_at: dict[str, datetime] = field(default_factory=dict)


class JobRecord(Struct, frozen=True, kw_only=True):
    """One run of one test on one group of nodes."""

    name: str
    nodes: list[str]
    gpu_model: str | None
    gpus: int | None
    """The GPUs on all of the job's nodes together."""
    status: Status
    stage: Stage = "test"
    round: int = 1
    """The iteration, or the round of a fault isolation."""
    submitted: datetime | None = None
    started: datetime | None = None
    """When the job left the queue."""
    queue_reason: str | None = None
    """What keeps the job in the queue, or kept it there until it ended, if the launcher can tell."""
    ended: datetime | None = None
    workloads: list[str] = field(default_factory=list)
    """What the scheduler calls each attempt: a Slurm job's id, or a Kubernetes Job's `namespace/name`."""
    exit_code: int | None = None
    restarts: int = 0
    reasons: list[Reason] = field(default_factory=list)
    unhealthy_nodes: dict[str, str] = field(default_factory=dict)
    """The nodes that the health check flagged while the job ran, with what the check said."""
    log: str | None = None
    """The path of the last attempt's log."""
    log_tail: str | None = None
    """The end of the log, which is stored only for a job that did not pass."""
    measurements: Measurements | None = None
    """What the log measured, which is provisional until the job has ended."""
    supervision: Supervision = Supervision()


class BadLink(Struct, frozen=True, kw_only=True):
    """Two sets of nodes that each pass alone, and fail together."""

    one_side: list[str]
    other_side: list[str]
    domain: str | None = None
    """The rack, if both sides are in one."""


class WorkflowRecord(Struct, frozen=True, kw_only=True):
    """The jobs and the outcome of one category of the plan."""

    name: str
    category: str
    nccl_test: str | None = None
    scale: str
    status: Status
    started: datetime | None = None
    ended: datetime | None = None
    topology_key: str | None = None
    jobs: list[JobRecord] = field(default_factory=list)
    passed_nodes: list[str] = field(default_factory=list)
    failed_nodes: list[str] = field(default_factory=list)
    bad_links: list[BadLink] = field(default_factory=list)
    covers: list[str] = field(default_factory=list)
    """The areas of the hardware that the plan says this test exercises."""


class NodeRecord(Struct, frozen=True, kw_only=True):
    name: str
    gpu_model: str | None
    gpus: int | None
    rack: str | None
    under_test: list[Span] = field(default_factory=list)
    """When the node's jobs ran, without queue time. The span of a running job ends at the record's `updated`."""
    verdict: Verdict | None = None
    """This is None until known. A node fails as soon as one workflow fails it, and passes only when all have ended."""
    verdict_at: datetime | None = None
    reasons: list[Reason] = field(default_factory=list)


class Certification(Result, frozen=True, kw_only=True):
    id: str
    name: str
    """The plan's name. Every run of a plan has the same name and a new id."""
    namespace: str
    cluster: str
    launcher: str
    status: Status
    started: datetime
    updated: datetime
    ended: datetime | None = None
    nodes: list[NodeRecord] = field(default_factory=list)
    excluded_nodes: dict[str, str] = field(default_factory=dict)
    """The nodes that the plan selected and that were not tested, each with the reason."""
    workflows: list[WorkflowRecord] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


class PlannedJob(Struct, frozen=True, kw_only=True):
    workflow: str
    name: str
    nodes: list[str]
    command: list[str]


class DryRun(Result, frozen=True, kw_only=True):
    """What a certification would launch: the first round of each workflow."""

    name: str
    launcher: str
    nodes: list[str]
    excluded_nodes: dict[str, str]
    jobs: list[PlannedJob]
    findings: list[Finding]


class PairSet(Struct, frozen=True, kw_only=True):
    """The results of one test, at one number of GPUs."""

    setting: str
    nodes: int
    pairs: int
    missing_pairs: int
    median: float | None
    bad_pairs: int
    bad_nodes: list[str]
    bad_links: list[BadLink]
    """The bad pairs that no bad node explains."""


class PairDiagnosis(Result, frozen=True, kw_only=True):
    sets: list[PairSet]
