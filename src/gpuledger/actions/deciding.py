"""Decides what a round does next. These are pure functions of the settings, the surveys, the records and the time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gpuledger.actions.protocols import Due, Survey
from gpuledger.core.findings import counted
from gpuledger.core.formatting import moment, number
from gpuledger.core.times import DAY_MS, MINUTE_MS, parse_duration_ms, to_datetime
from gpuledger.model.cases import Breaker, Case, Pull, Subject
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.actions import Actions, Policy

MoveName = Literal["notice", "warn", "wait", "act", "held_back", "cancel", "close", "lift", "undo"]
# A lever's call ends within a minute. Until twice that has passed, another process may still be making it.
IN_FLIGHT_MS = 2 * MINUTE_MS


@dataclass(frozen=True)
class Move:
    """The next step for one subject. It has a case, or something that is due, or both."""

    name: MoveName
    detail: str
    case: Case | None = None
    due: Due | None = None
    is_enforced: bool = True
    """Without this, the move only says what would be done."""

    @property
    def subject(self) -> Subject:
        either = self.due or self.case
        assert either
        return either.subject

    @property
    def policy_name(self) -> str:
        return self.case.policy if self.case else self.due.policy.name if self.due else ""

    @property
    def key(self) -> tuple[str, ...]:
        """Identifies the subject and the kind of policy, from one decision to the next."""
        return self.due.policy.when if self.due else self.case.when if self.case else "", *self.subject.key


def decide(
    settings: Settings,
    surveys: Mapping[str, Survey],
    cases: Sequence[Case],
    breaker: Breaker,
    lifting: Collection[str],
    now_ms: int,
) -> Iterator[Move]:
    """Yields the moves for the open cases, and then for what is due and has no case.

    `surveys` are by a policy's `when`, and `lifting` has each `when` whose actions are lifted once they are over.
    """
    due = {(when, one.subject.key): one for when, survey in surveys.items() for one in survey.due}
    enforced = {(policy.when, policy.name) for policy in settings.policy if policy.enforce}
    for case in cases:
        own_key, is_enforced = (case.when, case.subject.key), (case.when, case.policy) in enforced
        survey = surveys.get(case.when, Survey())
        over = survey.over.get(case.id)
        if case.stage in ("acting", "undoing"):
            due.pop(own_key, None)
            yield _go_on_with_lever(case, settings.actions, now_ms)
        elif case.is_over:
            continue
        elif case.is_counting_down:
            if why := over or _why_void(case, due.get(own_key), is_enforced, now_ms):
                yield Move("cancel", why, case)
            elif own := due.pop(own_key, None):
                yield _count_down(own, case, settings, breaker, now_ms)
            else:
                yield Move("wait", "There is too little data to tell.", case)
        elif not over:
            due.pop(own_key, None)
            if waiting := survey.waiting.get(case.id):
                yield Move("wait", waiting, case, is_enforced=is_enforced)
        elif case.stage == "applied" and case.when in lifting:
            due.pop(own_key, None)
            yield Move("lift", over, case, is_enforced=is_enforced)
        else:
            yield Move("close", over, case)
    for own in due.values():
        yield _count_down(own, None, settings, breaker, now_ms) if own.policy.enforce else _rehearse(own, now_ms)


def action_ms(case: Case, policy: Policy | None = None) -> int:
    """Returns when a warned case is due. A policy that was changed since the warning can only put that off."""
    by_policy = (case.warned_ms or 0) + policy.grace_ms if policy else 0
    return max(case.deadline_ms or 0, case.snoozed_until_ms or 0, by_policy)


def _why_void(case: Case, due: Due | None, is_enforced: bool, now_ms: int) -> str | None:
    if not is_enforced:
        return "Its policy is not enforced any more."
    if due and due.policy.name != case.policy:
        return f"The policy {due.policy.name!r} is for it now."
    if case.stage == "warned" and now_ms > action_ms(case, due.policy if due else None) + DAY_MS:
        return "Its time ran out a day ago, so it needs a new warning."
    return None


def _count_down(due: Due, case: Case | None, settings: Settings, breaker: Breaker, now_ms: int) -> Move:
    def format_time(instant_ms: int) -> str:
        return moment(to_datetime(instant_ms), settings.timezone)

    is_warned = case is not None and case.stage == "warned"
    if not due.policy.warns:
        if now_ms < (due_ms := (due.since_ms or now_ms) + due.policy.act_after_ms):
            return Move("wait", f"{due.reason} The action is due at {format_time(due_ms)}.", case, due)
    elif case and is_warned:
        if case.change is None:
            return Move("wait", f"{due.reason} It was warned, and no lever can act on it.", case, due)
        if now_ms < (due_ms := action_ms(case, due.policy)):
            return Move("wait", f"{due.reason} The action is due at {format_time(due_ms)}.", case, due)
    elif now_ms < (due_ms := (due.since_ms or (case.since_ms if case else now_ms)) + due.policy.warn_after_ms):
        return Move(
            "wait" if case else "notice", f"{due.reason} The warning is due at {format_time(due_ms)}.", case, due
        )
    if obstacle := _find_obstacle(due, now_ms):
        return Move("held_back", f"{due.reason} {obstacle}", case, due)
    if breaker.tripped_ms is not None:
        # Whoever resets the breaker must be able to tell what that will stop.
        step = case.change.action if case and case.change and is_warned else "warn its owner"
        step = step if due.policy.warns else "take it out of service"
        detail = f"{due.reason} The breaker has tripped. After a reset, the policy would {step}."
        return Move("held_back", detail, case, due)
    if case and _has_given_up(case, settings.actions, now_ms):
        return Move("held_back", f"{due.reason} Its lever has failed {counted(case.attempts, 'time')}.", case, due)
    return Move("act" if is_warned or not due.policy.warns else "warn", due.reason, case, due)


def _rehearse(due: Due, now_ms: int) -> Move:
    """Returns the step that a policy which is not enforced would have come to by now."""
    if obstacle := _find_obstacle(due, now_ms):
        return Move("held_back", f"{due.reason} {obstacle}", None, due, is_enforced=False)
    lasted_ms = due.seen_ms - due.since_ms if due.since_ms else 0
    name: MoveName = "act" if lasted_ms >= due.policy.act_after_ms else "warn" if due.policy.warns else "wait"
    return Move(name, due.reason, None, due, is_enforced=False)


def _find_obstacle(due: Due, now_ms: int) -> str | None:
    return due.held_back or ("Its newest readings are too old." if now_ms > due.good_until_ms else None)


def _go_on_with_lever(case: Case, limits: Actions, now_ms: int) -> Move:
    if case.stage == "acting":
        if case.steps[-1].name == "fail":
            return Move("wait", "Its lever failed. A later round checks that nothing changed, and decides again.", case)
        return Move("wait", "It is not known yet whether the action took effect.", case)
    if _has_given_up(case, limits, now_ms):
        return Move("held_back", f"Undoing has failed {counted(case.attempts, 'time')}.", case)
    if now_ms < case.attempted_ms + IN_FLIGHT_MS:
        return Move("wait", "It is being undone.", case)
    return Move("undo", "An earlier attempt to undo it did not finish.", case)


def _has_given_up(case: Case, limits: Actions, now_ms: int) -> bool:
    return case.attempts >= limits.attempts and now_ms < case.attempted_ms + DAY_MS


def recent_pulls(breaker: Breaker, limits: Actions, now_ms: int) -> list[Pull]:
    return [pull for pull in breaker.pulls if pull.at_ms > now_ms - parse_duration_ms(limits.per)]


def why_trip(breaker: Breaker, wanted: Sequence[Pull], limits: Actions, fleet_gpus: float, now_ms: int) -> str | None:
    """Says why the breaker must trip, or returns None if all of the wanted actions may go ahead.

    They are judged together, so that a fault which makes everything look due stops nothing at all.
    """
    if not (new := [pull for pull in wanted if pull.case_id not in breaker.stopped]):
        return None
    pulls = {pull.case_id: pull for pull in (*recent_pulls(breaker, limits, now_ms), *new)}.values()
    if len(pulls) > limits.max_actions:
        return f"{len(pulls):,} actions were made or due within {limits.per}, and the limit is {limits.max_actions:,}."
    taken = [pull.gpus for pull in pulls if pull.gpus]
    # In a small fleet any one job is a large part, and that alone is no sign of a fault.
    if len(taken) > 1 and round(sum(taken), 2) > limits.max_fleet_ratio * fleet_gpus:
        return (
            f"The actions that were made or due within {limits.per} take {number(sum(taken))} of the fleet's "
            f"{number(fleet_gpus)} GPUs, and the limit is {limits.max_fleet_ratio:.0%}."
        )
    return None
