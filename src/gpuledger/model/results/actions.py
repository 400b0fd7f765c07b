"""What policies would do, and what they have done."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from gpuledger.core.findings import Finding
from gpuledger.model.cases import Member, Stage, StepName
from gpuledger.model.results.base import Result

ActionStep = Literal["warn", "wait", "snooze", "act", "held_back", "cancel", "fail", "lift", "undo", "certify"]
# The keys that actions and cases can be filtered on.
ACTION_KEYS = ("team", "user", "cluster", "namespace")


class Action(Result, frozen=True, kw_only=True):
    """The step that a round took for one subject, or would take."""

    id: str | None
    """The id of the subject's case. It has none until the policy has begun to warn."""
    policy: str
    subject: str
    step: ActionStep
    applied: bool
    """Whether this round took the step."""
    enforced: bool
    cluster: str
    namespace: str | None
    team: str | None
    user: str | None
    gpus: float
    detail: str


class ActionRound(Result, frozen=True, kw_only=True):
    actions: list[Action]
    breaker_tripped_at: datetime | None
    findings: list[Finding]


class CaseStep(Struct, frozen=True):
    at: datetime
    step: StepName
    detail: str
    by: str | None


class CaseRecord(Result, frozen=True, kw_only=True):
    """All that one policy has done about one subject, and why."""

    id: str
    policy: str
    subject: str
    step: StepName
    """The latest of the steps."""
    applied: bool
    """Whether the action was made, and has not been undone."""
    stage: Stage
    cluster: str
    namespace: str | None
    team: str | None
    user: str | None
    gpus: float
    members: list[Member]
    reason: str
    evidence: dict[str, Any]
    action: str | None
    undo: str | None
    """What undoing the action does. It is None if that cannot be done."""
    due_at: datetime | None
    """When the action is due, while a countdown runs."""
    snooze_limit: datetime | None
    steps: list[CaseStep]


class ActionLog(Result, frozen=True, kw_only=True):
    actions: list[CaseRecord]
    """The oldest case comes first."""
