"""What people can ask of the engine: to see a case, to snooze it, to undo its action, and to reset the breaker."""

from collections.abc import Collection

from msgspec.structs import replace

from gpuledger.actions.deciding import action_ms
from gpuledger.actions.pulling import Levers
from gpuledger.actions.records import Overtaken, with_step
from gpuledger.core.actor import user_name
from gpuledger.core.errors import InputError
from gpuledger.core.times import SECOND_MS, rfc3339, to_datetime
from gpuledger.ledger import cases
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.ledger.tokens import digest
from gpuledger.model.cases import Case
from gpuledger.model.results.actions import CaseRecord, CaseStep
from gpuledger.model.results.service import NotFound


def case_with_id(snapshot: Snapshot, case_id: str, teams: Collection[str] | None = None) -> Case:
    """Returns a case. With `teams`, another team's case looks like none."""
    case = cases.find_case(snapshot, case_id) if case_id.isalnum() else None
    if case is None or (teams is not None and case.subject.team not in teams):
        raise NotFound("No case has that id. The log of actions lists them.")
    return case


def case_of_link(snapshot: Snapshot, key: str) -> Case:
    """Returns the case that the key in a warning's link is for. Only the key's hash is stored."""
    case_id = key.partition(".")[0]
    case = cases.find_case(snapshot, case_id) if case_id.isalnum() else None
    if case is None or digest(key) not in case.link_hashes:
        raise NotFound("That link is not one of a warning. Check that all of it was copied.")
    return case


def with_snooze(case: Case, until_ms: int, by: str, now_ms: int) -> Case:
    """Returns the case put off until a time, or as far towards that as its policy allowed at the warning."""
    until_ms = min(until_ms, case.snooze_limit_ms or 0)
    if until_ms <= action_ms(case):
        return case
    detail = f"Snoozed until {rfc3339(until_ms - until_ms % SECOND_MS)}."
    return with_step(case, now_ms, "snooze", detail, by, snoozed_until_ms=until_ms)


def snooze(store: Store, case_id: str, length_ms: int, now_ms: int) -> Case:
    """Puts a warned case's action off by some time from when it was due."""
    with store.write() as transaction:
        case = case_with_id(transaction, case_id)
        if case.stage != "warned" or not case.change:
            raise InputError(f"No countdown is running for {case.subject.title}, so there is nothing to snooze.")
        snoozed = with_snooze(case, max(action_ms(case), now_ms) + length_ms, user_name(), now_ms)
        if snoozed is case or action_ms(snoozed) <= now_ms:
            raise InputError(f"The policy {case.policy!r} lets {case.subject.title} be put off no further.")
        cases.save_case(transaction, snoozed)
    return snoozed


def undo(store: Store, levers: Levers, case_id: str, reason: str) -> Case:
    """Undoes a case's action. A repeat changes nothing."""
    with store.read() as snapshot:
        case = case_with_id(snapshot, case_id)
    try:
        if case.stage == "acting":
            case = levers.settle(case)
        if case.stage == "undone":
            return case
        if case.stage not in ("applied", "undoing") or not case.change:
            raise InputError(f"Nothing has been done to {case.subject.title}, so there is nothing to undo.")
        if case.change.undo is None:
            raise InputError(f"The action on {case.subject.title} was to {case.change.action}, which cannot be undone.")
        case = levers.undo(case, reason, user_name())
    except Overtaken:
        raise InputError(f"The case of {case.subject.title} changed meanwhile. Look at it, and try again.") from None
    with store.write() as transaction:
        detail = f"case {case.id} of the policy {case.policy!r}: {reason}"
        transaction.records.add_to_log(case.steps[-1].at_ms, user_name(), "undo", case.subject.title, detail)
    return case


def reset_breaker(store: Store, reason: str, now_ms: int) -> bool:
    """Lets the actions that tripped the breaker go ahead, and counts from zero. Returns whether it had tripped."""
    with store.write() as transaction:
        breaker = cases.load_breaker(transaction)
        if breaker.tripped_ms is None:
            return False
        cases.save_breaker(transaction, replace(breaker, tripped_ms=None, reason="", pulls=()))
        transaction.records.add_to_log(now_ms, user_name(), "reset", "breaker", reason)
    return True


def describe_case(case: Case) -> CaseRecord:
    subject, change, is_warned = case.subject, case.change, case.stage == "warned" and case.change
    return CaseRecord(
        id=case.id,
        policy=case.policy,
        subject=subject.title,
        step=case.steps[-1].name,
        applied=case.stage in ("applied", "undoing"),
        stage=case.stage,
        cluster=subject.cluster,
        namespace=subject.namespace or None,
        team=subject.team,
        user=subject.user,
        gpus=subject.gpus,
        members=list(subject.members),
        reason=case.reason,
        evidence=case.evidence,
        action=change.action if change else None,
        undo=change.undo if change else None,
        due_at=to_datetime(action_ms(case)) if is_warned else None,
        snooze_limit=to_datetime(case.snooze_limit_ms or 0) if is_warned else None,
        steps=[CaseStep(to_datetime(step.at_ms), step.name, step.detail, step.user or None) for step in case.steps],
    )
