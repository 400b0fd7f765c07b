"""Stores the cases of policies, and the breaker. Open cases are kept apart, so that a round never reads the history."""

from msgspec.structs import replace

from gpuledger.ledger.store import Snapshot, Transaction
from gpuledger.model.cases import Breaker, Case, Step

# These are kinds of state in the catalog. A case is named by its id.
_OPEN, _CLOSED, _BREAKER = "open-case", "closed-case", "breaker"


def open_cases(snapshot: Snapshot) -> list[Case]:
    return list(snapshot.state.all(_OPEN, Case).values())


def all_cases(snapshot: Snapshot) -> list[Case]:
    """Returns every case that was ever opened, oldest first."""
    cases = *snapshot.state.all(_CLOSED, Case).values(), *open_cases(snapshot)
    return sorted(cases, key=lambda case: (case.steps[0].at_ms if case.steps else 0, case.id))


def has_cases(snapshot: Snapshot) -> bool:
    return snapshot.state.has_any(_OPEN) or snapshot.state.has_any(_CLOSED)


def find_case(snapshot: Snapshot, case_id: str) -> Case | None:
    return snapshot.state.get(_OPEN, case_id, Case) or snapshot.state.get(_CLOSED, case_id, Case)


def save_case(transaction: Transaction, case: Case) -> None:
    transaction.state.remove(_CLOSED if case.is_open else _OPEN, case.id)
    transaction.state.put(_OPEN if case.is_open else _CLOSED, case.id, case)


def load_breaker(snapshot: Snapshot) -> Breaker:
    return snapshot.state.get(_BREAKER, "fleet", Breaker) or Breaker()


def save_breaker(transaction: Transaction, breaker: Breaker) -> None:
    transaction.state.put(_BREAKER, "fleet", breaker)


def follow_rename(transaction: Transaction, old: str, new: str) -> None:
    for case in all_cases(transaction):
        if case.subject.cluster == old:
            save_case(transaction, replace(case, subject=replace(case.subject, cluster=new)))


def cancel_countdowns(transaction: Transaction, now_ms: int) -> None:
    """Voids the warnings of a restored ledger, which cannot know what was snoozed or done after its backup."""
    step = Step(now_ms, "cancel", "The ledger was restored from a backup.")
    for case in open_cases(transaction):
        if case.is_counting_down:
            save_case(transaction, replace(case, stage="cancelled", is_over=True, steps=(*case.steps, step)))
        elif case.stage == "acting":
            # The next round finds out whether the action took effect. If it did not, the owner is warned again.
            save_case(transaction, replace(case, warned_ms=None))
