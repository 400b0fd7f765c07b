"""What the engine asks of a kind of policy, and of a lever. To add either, list it in `registry.py`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core.errors import GpuLedgerError
from gpuledger.core.findings import Finding
from gpuledger.core.times import FOREVER_MS, Interval
from gpuledger.model.cases import Case, Change, Subject
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.actions import Policy


@dataclass(frozen=True, kw_only=True)
class Due:
    """A subject for which a policy's condition holds."""

    policy: Policy
    subject: Subject
    reason: str
    """One sentence for the subject's owner, which names the subject and says what was seen."""
    since_ms: int | None = None
    """When the condition began. With None, the engine counts from when it first saw the condition."""
    seen_ms: int
    """How far the evidence reaches."""
    good_until_ms: int = FOREVER_MS
    """After this time, the evidence is too old to act on."""
    evidence: dict[str, Any] = field(default_factory=dict)
    """Plain JSON values for the record. The subject's team can see them."""
    held_back: str | None = None
    """A sentence that says why nothing may be done now, such as an open break."""


@dataclass(frozen=True)
class Survey:
    """What a kind of policy found. A case that is neither due nor over waits, as it must while data is missing."""

    due: Sequence[Due] = ()
    over: Mapping[str, str] = field(default_factory=dict)
    """For the id of each case whose condition has ended, a sentence that says how."""
    findings: Sequence[Finding] = ()
    waiting: Mapping[str, str] = field(default_factory=dict)
    """For the id of a case whose action is in force, a sentence that says what it waits for."""


class PolicyKind(Protocol):
    """Finds the subjects of all policies with one `when`. It only reads the ledger."""

    lifts: bool
    """Whether an action is undone once its case is over, as a hold is."""
    needs_newest_readings: bool
    """Whether the sources must be read up to the present before a warning or an action."""

    def usage_needed(
        self, settings: Settings, policies: Sequence[Policy], cases: Sequence[Case], now_ms: int
    ) -> Sequence[Interval]:
        """Returns the intervals whose usage `survey` reads."""

    def survey(self, biller: Biller, policies: Sequence[Policy], cases: Sequence[Case], is_last_check: bool) -> Survey:
        """Returns what is due and what is over, as of `biller.pricing.now_ms`.

        `policies` are in the settings' order, enforced or not. `cases` are this kind's that are not over.
        `is_last_check` says that a warning or an action follows at once.
        """


class LeverError(GpuLedgerError):
    """A lever failed or was forbidden. The message is stored and sent, so it must hold no secret."""


@dataclass(frozen=True)
class Actionable:
    """A live object that a lever can act on."""

    change: Change
    snoozed_until_ms: int | None = None
    """The time in the object's snooze annotation. The engine holds it to the policy's limit."""


@dataclass(frozen=True)
class Spared:
    """A live object must be left alone: it is gone, has another uid, is exempt, or has been stopped by someone else."""

    reason: str
    """A whole sentence."""
    may_warn: bool = False
    """Whether the object is the right one and only lacks a safe lever, so that its owner is still warned."""


class Lever(Protocol):
    """Makes one kind of change in a scheduler. Each call ends within a minute, and raises LeverError if it fails."""

    name: str
    """The name is stored in each change, and finds the lever again."""

    def handles(self, subject: Subject) -> bool:
        """Tells, without a request, whether the subject is of this lever's kind and cluster."""

    def look(self, subject: Subject) -> Actionable | Spared:
        """Reads the live object, and changes nothing. It is called before the warning, and just before the action.

        It checks the uid, that the members are the object's own and are all of its GPU holders, and any exemption.
        """

    def apply(self, case: Case) -> Change:
        """Makes `case.change`, only to the object that `look` saw, and marks that object with `case.id`.

        It returns the change, with anything more that it has learnt. Undoing must also work without that, since the
        process can be killed before it is stored.
        """

    def has_applied(self, case: Case) -> bool:
        """Tells whether an `apply` that was interrupted, or that raised, took effect. It changes nothing."""

    def undo(self, case: Case) -> str:
        """Takes back what is left of `case.change`, and returns a sentence that says what it did.

        It leaves alone what anyone else has changed since, and is safe to repeat.
        """


Hold = Literal["ours", "returned", "theirs"]
"""Whether a node is still out for its case, is back in service, or is gone or out for somebody else's reason."""


@runtime_checkable
class NodeLever(Lever, Protocol):
    """A lever that takes a node out of service."""

    def find_hold(self, case: Case) -> Hold:
        """Tells what has become of the action. It changes nothing."""

    def note_repair(self, case: Case, repaired_ms: int) -> None:
        """Tells the node's own health checks that its faults up to this time are over. It is safe to repeat."""
