"""What the ledger keeps about the work of policies. It is stored, so fields may only be added, with defaults.

A *subject* is something that a policy can act on. A *case* is the record of one policy and one subject, from when the
policy's condition was first seen until it is over.
"""

from typing import Any, Literal

from msgspec import Struct

from gpuledger.core.findings import Finding

# These are the kinds of subject that are not an owner in Kubernetes, such as `Deployment` or `Notebook`.
POD, SLURM_JOB, NODE = "Pod", "SlurmJob", "Node"

Stage = Literal["noticed", "warned", "acting", "applied", "undoing", "undone", "cancelled"]
StepName = Literal[
    "notice", "warn", "snooze", "intend", "act", "fail", "cancel", "intend_undo", "undo", "lift", "repair", "certify"
]


class Member(Struct, frozen=True, order=True):
    """A pod or a run that holds GPUs for a subject. A run's uid is its raw job id, `@` and its start."""

    name: str
    uid: str


class Subject(Struct, frozen=True, kw_only=True):
    """Something that a policy can act on, such as a whole job as its user submitted it, or a team's queue."""

    kind: str
    cluster: str
    namespace: str = ""
    name: str
    uid: str = ""
    """Tells apart subjects of one name. The ledger knows no uid of an owner, so its `members` identify it."""
    members: tuple[Member, ...] = ()
    team: str | None = None
    """The team that is told. With none, the fleet's receivers are."""
    user: str | None = None
    gpus: float = 0.0
    """The GPUs that an action takes out of use. The breaker counts them."""

    @property
    def key(self) -> tuple[str, ...]:
        return self.kind, self.cluster, self.namespace, self.name, self.uid

    @property
    def title(self) -> str:
        """What messages call the subject, such as `vision/Notebook/ann` or `job 1234`."""
        if self.kind == SLURM_JOB:
            return f"job {self.name}"
        if self.kind == NODE:
            return f"node {self.name}"
        return "/".join(filter(None, (self.namespace, None if self.kind == POD else self.kind, self.name)))


class Change(Struct, frozen=True, kw_only=True):
    """What a lever does to a live object. It is recorded before it is made, so it must hold all that undoing needs."""

    lever: str
    """The name of the lever."""
    action: str
    """Words that finish "gpuledger will ...", such as "scale it from 2 replicas to 0"."""
    undo: str | None
    """The same for undoing it, such as "scale it back to 2 replicas". It is None if nothing can undo it."""
    target: str = ""
    """What identifies the live object, such as its uid. If this changes after the warning, the countdown ends."""
    data: dict[str, Any] = {}
    """Whatever else the lever needs, as plain JSON values and with no secret."""


class Step(Struct, frozen=True):
    at_ms: int
    name: StepName
    detail: str
    user: str = ""
    """Who asked for the step. It is empty for a step that the policy took by itself."""


class Notice(Struct, frozen=True, kw_only=True):
    """A message for a user, or else for a team. With neither, it is for the fleet's receivers."""

    key: str
    finding: Finding
    team: str | None = None
    user: str | None = None


class Case(Struct, frozen=True, kw_only=True):
    id: str
    policy: str
    when: str
    subject: Subject
    stage: Stage = "noticed"
    is_over: bool = False
    """The condition no longer holds. Until then, no other case is opened for the subject."""
    since_ms: int
    """When the condition began, or else when it was first seen."""
    seen_ms: int
    """How far the evidence reached at the warning, or before that when the case was opened."""
    reason: str
    """One sentence that says what was seen, such as "job 12 has held 2 GPUs idle for 4 h."."""
    evidence: dict[str, Any] = {}
    """What the latest warning or action rested on."""
    change: Change | None = None
    warned_ms: int | None = None
    """When the warning was delivered."""
    deadline_ms: int | None = None
    """The time of the action that the warning named."""
    snooze_limit_ms: int | None = None
    snoozed_until_ms: int | None = None
    link_hashes: tuple[str, ...] = ()
    """The hashes of the keys in the links that snooze this case."""
    attempts: int = 0
    """How often the lever has been tried for the step that is next."""
    attempted_ms: int = 0
    applied_ms: int | None = None
    undone_ms: int | None = None
    steps: tuple[Step, ...] = ()
    untold: tuple[Notice, ...] = ()
    """The notices that have not been delivered yet."""
    repaired_ms: int | None = None
    """For a node, the latest repair that the case has taken note of."""
    certifications: int = 0
    """How many certifications the policy has started since that repair."""
    certifying: str | None = None
    """The id of the one among them that has not ended yet."""

    @property
    def is_counting_down(self) -> bool:
        return self.stage in ("noticed", "warned")

    @property
    def is_open(self) -> bool:
        """Whether a round may still have something to do for the case."""
        return not self.is_over or self.stage in ("acting", "undoing") or bool(self.untold or self.certifying)


class Pull(Struct, frozen=True):
    """An action that the breaker counts."""

    case_id: str
    at_ms: int
    gpus: float


class Breaker(Struct, frozen=True, kw_only=True):
    """Stops all warnings and actions once too many are due at once, until an admin resets it."""

    tripped_ms: int | None = None
    reason: str = ""
    is_told: bool = False
    stopped: tuple[str, ...] = ()
    """The cases that were due when it last tripped. After a reset they go ahead, and are not counted."""
    pulls: tuple[Pull, ...] = ()
