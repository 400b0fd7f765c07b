"""Works out how far a drained node has come on its way back: to a repair, a certification, and a pass. It is pure."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuledger.core.findings import counted, some_of
from gpuledger.core.times import to_ms
from gpuledger.model.cases import Case
from gpuledger.model.results.faults import CertificationVerdict, Fault, NodeHealth, Repair
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.actions import Policy


class Recovery(NamedTuple):
    detail: str
    """What the node waits for, or why it may return."""
    repair: Repair | None = None
    """The latest repair, if it came after all of the node's faults and none of them still stands."""
    passed_ms: int | None = None
    """When the node passed the last test that it needed."""
    needs_test: bool = False
    """Whether the policy should start a certification now."""


def critical_faults(node: NodeHealth) -> list[Fault]:
    return [fault for fault in node.faults if fault.severity == "critical"]


def name_faults(faults: Sequence[Fault]) -> str:
    return some_of(dict.fromkeys(fault.cause.rstrip(".") for fault in faults))


def policy_of(case: Case, settings: Settings) -> Policy | None:
    """Returns a case's policy if that is still enforced."""
    own = (one for one in settings.policy if (one.when, one.name) == (case.when, case.policy) and one.enforce)
    return next(own, None)


def recovery_of(case: Case, node: NodeHealth | None, settings: Settings) -> Recovery:
    """Returns where a drained node stands. Faults that came while it was drained count like those that drained it."""
    name = case.subject.name
    faults = [one for one in critical_faults(node) if not one.end or to_ms(one.end) > case.since_ms] if node else []
    if not node or not faults:
        return Recovery(f"The ledger no longer has the fault of {name}. Return it with `gpuledger act undo {case.id}`.")
    record = f"Record it with `gpuledger repair {name} --note TEXT`."
    if standing := [fault for fault in faults if fault.end is None]:
        return Recovery(f"The node {name} waits for a repair of: {name_faults(standing)}. {record}")
    newest = max(fault.start for fault in faults)
    repair = max((one for one in node.repairs if one.at >= newest), key=lambda one: one.at, default=None)
    passes = [one for one in node.certifications if one.passed]
    if not (untested := sorted({area for fault in faults for area in _find_untested(fault, passes)})):
        last = max(passes, key=lambda one: one.at)
        detail = f"The node {name} has passed the certification {last.certification}, which tested what was faulty."
        return Recovery(detail, repair, to_ms(last.at))
    if not repair:
        return Recovery(f"The node {name} no longer shows its fault, and waits for a repair. {record}")
    needed = f"The node {name} is repaired, and waits to pass a certification that tests: {', '.join(untested)}."
    policy = policy_of(case, settings)
    if case.certifying:
        return Recovery(f"{needed} {case.certifying} is under way.", repair)
    if not policy or not policy.plan:
        return Recovery(f"{needed} Run a plan that has `cordoned = true` in its [target].", repair)
    if case.repaired_ms == to_ms(repair.at) and case.certifications:
        if any(one.at > repair.at for one in passes):
            return Recovery(f"{needed} The policy's plan passed, and did not test that.", repair)
        if case.certifications >= settings.actions.attempts:
            tries = counted(case.certifications, "time")
            return Recovery(f"{needed} Its plan was inconclusive {tries}. Another repair starts it again.", repair)
    # Such a step says why the test could not start.
    delay = [step.detail for step in case.steps[-1:] if step.name == "certify"]
    return Recovery(" ".join([needed, *delay]), repair, needs_test=True)


def _find_untested(fault: Fault, passes: Sequence[CertificationVerdict]) -> set[str]:
    """Returns what of a fault no later pass has tested. The fault must have ended."""
    if fault.ended_by == "certification":
        return set()
    # A pass through which the fault stood did not clear it, and says nothing of the repair that came afterwards.
    later = [one for one in passes if fault.end and one.at >= fault.end]
    untested = set(fault.areas).difference(*(one.tested for one in later))
    return untested if later or untested else {"anything"}
