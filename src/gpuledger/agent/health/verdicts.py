"""What a check finds, and the verdicts that follow from it."""

from msgspec import Struct

from gpuledger.model.health import ADVICE, Action, Check, Status, worst


class Fault(Struct, frozen=True):
    """One thing that is wrong with a node. A check leaves out the times of what it sees now."""

    cause: str
    """A short code that is the same each time, such as `xid_79`."""
    status: Status
    action: Action
    summary: str
    """A phrase for people. It never holds a user's text, so it is fit for the reason of a drain."""
    evidence: str = ""
    part: str | None = None
    """The PCI address of a card or a switch, or the name of a port."""
    gpu_uuid: str | None = None
    first_ms: int = 0
    last_ms: int = 0
    is_event: bool = False
    """An event, such as an XID, stands until a boot or a repair. Any other fault ends when a check sees it gone."""
    critical_after_ms: int | None = None
    """A warning with this set becomes critical once every check has seen it for so long."""
    job: int | None = None
    """The job whose doing this is. Another job's is another fault, whose time starts anew."""

    @property
    def headline(self) -> str:
        place = self.part or self.gpu_uuid
        return f"{self.summary} on {place}" if place else self.summary


class Outcome(Struct, frozen=True):
    """What one run of a check found. With none of these set, the check does not apply to the node."""

    faults: list[Fault] = []
    unread: list[str] = []
    """A sentence for each thing that could not be read."""
    passed: str | None = None
    """What to say if there is no fault and everything was read."""
    seen: set[str] = set()
    """The cards, ports or commands that were read, whose earlier faults end even if others could not be read."""


class CheckVerdict(Struct, frozen=True):
    code: Check
    status: Status
    message: str
    action: Action | None
    faults: list[Fault]
    """The gravest come first."""

    @classmethod
    def of(cls, code: Check, outcome: Outcome) -> "CheckVerdict":
        faults = sorted(outcome.faults, key=lambda fault: (fault.status != Status.CRITICAL, fault.first_ms))
        unread = list(dict.fromkeys(outcome.unread))
        if not faults:
            status = Status.UNKNOWN if unread else Status.OK if outcome.passed else Status.NOT_APPLICABLE
            return cls(code, status, " ".join(unread) or outcome.passed or "It does not apply here.", None, [])
        status = faults[0].status
        action = max((fault.action for fault in faults if fault.status == status), key=list(Action).index)
        found = "; ".join(dict.fromkeys(fault.headline for fault in faults))
        return cls(code, status, " ".join([f"{found}.", ADVICE[action], *unread]), action, faults)


class Verdict(Struct, frozen=True):
    """The verdict on a whole node."""

    at_ms: int
    boot_ms: int
    repair_ms: int | None
    checks: list[CheckVerdict]

    @property
    def status(self) -> Status:
        """The status of the gravest check. If no check applies, nothing is known of the node."""
        return worst(check.status for check in self.checks if check.status != Status.NOT_APPLICABLE)

    @property
    def headline(self) -> str:
        """One line that says what decided the status."""
        deciding = [check for check in self.checks if check.status == self.status]
        if faults := [fault for check in deciding for fault in check.faults if fault.status == self.status]:
            return faults[0].headline + (f", and {len(faults) - 1} more" if len(faults) > 1 else "")
        if self.status == Status.OK:
            return "no check found a fault"
        return "could not check " + ", ".join(check.code for check in deciding) if deciding else "no check applies"
