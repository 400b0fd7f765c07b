"""Changes the records of cases. A change is stored only if nobody else has changed the case since it was read."""

import hashlib
from typing import Any

from msgspec import json
from msgspec.structs import replace

from gpuledger.actions.protocols import Due
from gpuledger.ledger import cases
from gpuledger.ledger.store import Store, Transaction
from gpuledger.model.cases import Case, Step, StepName

_ID_LENGTH = 10


class Overtaken(Exception):
    """Another process, or the subject's owner, has changed a case. What was decided about it no longer holds."""


def new_case(due: Due, now_ms: int) -> Case:
    # A count would start again in a restored ledger, and levers know their own changes by this id.
    case_id = hashlib.sha256(repr((due.policy.name, due.subject.key, now_ms)).encode()).hexdigest()[:_ID_LENGTH]
    return Case(
        id=case_id,
        policy=due.policy.name,
        when=due.policy.when,
        subject=due.subject,
        since_ms=due.since_ms or now_ms,
        seen_ms=due.seen_ms,
        reason=due.reason,
        evidence=due.evidence,
        steps=(Step(now_ms, "notice", due.reason),),
    )


def with_step(case: Case, now_ms: int, name: StepName, detail: str, user: str = "", **changes: Any) -> Case:
    return replace(case, steps=(*case.steps, Step(now_ms, name, detail, user)), **changes)


def swap_in(transaction: Transaction, before: Case | None, after: Case) -> Case:
    """Stores `after`, or raises Overtaken unless the ledger has `before`. With None, the subject must have no case."""
    # Storing turns tuples of the evidence into lists, so `before` goes the same way first.
    if cases.find_case(transaction, after.id) != (before and json.decode(json.encode(before), type=Case)):
        raise Overtaken
    for other in cases.open_cases(transaction) if before is None else ():
        if not other.is_over and (other.when, other.subject.key) == (after.when, after.subject.key):
            raise Overtaken
    cases.save_case(transaction, after)
    return after


def swap(store: Store, before: Case | None, after: Case) -> Case:
    with store.write() as transaction:
        return swap_in(transaction, before, after)
