"""Replays the policies that are not enforced over the stored usage, by the very rule that a round uses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from gpuledger.actions.idle import idle_policy_for, keys_to_match
from gpuledger.actions.idle_minutes import Holder, SubjectMinutes
from gpuledger.actions.idle_rule import Stretch, idle_stretches
from gpuledger.actions.matching import KeyValues
from gpuledger.actions.protocols import PolicyKind
from gpuledger.actions.savings.outcome import HeldPrices, Outcome
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core import times
from gpuledger.core.progress import Progress
from gpuledger.core.times import DAY_MS, HOUR_MS, MINUTE_MS, Interval, parse_duration_ms
from gpuledger.model.cases import POD, SLURM_JOB, Subject
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.actions import Policy

# The minutes of a long period would not fit in memory at once.
_WINDOW_MS = 3 * DAY_MS


def on_trial(settings: Settings, when: str) -> list[Policy]:
    """Returns all policies with this `when`, since an enforced one can come first; or none if all are enforced."""
    policies = [policy for policy in settings.policy if policy.when == when]
    return [] if all(policy.enforce for policy in policies) else policies


def hours_to_replay(settings: Settings, during: Interval) -> Interval:
    """Returns the period with enough hours around it to see a whole wait before it, and a whole saving after it."""
    wait_ms = max((policy.act_after_ms for policy in on_trial(settings, "idle")), default=0)
    end_ms = during[1] + parse_duration_ms(settings.actions.saving_cap)
    return times.hour_start_ms(during[0] - wait_ms - HOUR_MS, settings.zone), times.hour_end_ms(end_ms, settings.zone)


def month_ends_ms(settings: Settings, during: Interval, now_ms: int) -> list[int]:
    """Returns the last instant of the period in each of its months, leaving out what has not come yet."""
    end_ms = min(during[1], now_ms)
    return [min(month[1], end_ms) - 1 for month in times.months_over(during[0], end_ms, settings.zone)]


def replay_holds(biller: Biller, kinds: Mapping[str, PolicyKind], during: Interval) -> Iterator[Outcome]:
    """Yields an outcome for each hold that would have stood at the end of each month in the period."""
    settings = biller.pricing.settings
    for when, kind in kinds.items():
        # A drain is lifted too, but it saves nothing and is not due by the month.
        if kind.lifts and when != "unhealthy" and (policies := on_trial(settings, when)):
            for at_ms in month_ends_ms(settings, during, biller.pricing.now_ms):
                then = Biller(biller.snapshot, replace_fields(biller.pricing, now_ms=at_ms))
                for due in kind.survey(then, policies, [], False).due:
                    if not due.policy.enforce:
                        yield Outcome(policy=due.policy.name, subject=due.subject, is_warned=True, is_acted_on=True)


class IdleReplay:
    """Finds what the idle policies would have done. `biller` must bill held hours."""

    def __init__(self, biller: Biller, during: Interval) -> None:
        self._biller, self._during, self._settings = biller, during, biller.pricing.settings
        self._policies = on_trial(self._settings, "idle")
        self._cap_minutes = parse_duration_ms(self._settings.actions.saving_cap) // MINUTE_MS
        self._stopped_ms: dict[Subject, int] = {}
        """When each subject that would still be off was stopped. It cannot be stopped again until it is back."""

    def outcomes(self, progress: Progress) -> Iterator[Outcome]:
        if not self._policies or not (data := self._biller.snapshot.catalog.all_data()):
            return
        start_ms, end_ms = max(self._during[0], data[0]), min(self._during[1], data[1] + HOUR_MS)
        for first_ms in range(start_ms, end_ms, _WINDOW_MS):
            progress("Replaying the policies", (first_ms - start_ms) / (end_ms - start_ms))
            yield from self._replay_window((first_ms, min(first_ms + _WINDOW_MS, end_ms)))

    def _replay_window(self, window: Interval) -> Iterator[Outcome]:
        around = hours_to_replay(self._settings, window)
        least = min(policy.warn_after_ms for policy in self._policies) // MINUTE_MS
        minutes = SubjectMinutes(self._biller, around, least_idle_minutes=least, followed=self._stopped_ms)
        stretches = {
            subject: [one for one in idle_stretches([each.minutes for each in own]) if one.stop - one.first >= least]
            for subject, own in minutes.subjects.items()
        }
        holders = [holder for subject, own in stretches.items() if own for holder in minutes.subjects[subject]]
        values = minutes.values_of(holders, ["team", "user", *keys_to_match(self._policies)])
        prices = HeldPrices(self._biller, around, [holder.id for holder in holders])
        for subject, own in stretches.items():
            for stretch in own:
                members = [holder for holder in minutes.subjects[subject] if stretch.has(holder.minutes)]
                parts = [part for holder in members for part in values[holder.id]]
                policy = idle_policy_for(self._policies, parts)
                if (
                    policy
                    and not policy.enforce
                    and (outcome := self._judge(minutes, window, subject, stretch, policy))
                ):
                    price = prices.mean_of([holder.id for holder in members])
                    yield replace_fields(outcome, subject=_describe(subject, members, parts), price=price)
        self._stopped_ms = {
            subject: at_ms for subject, at_ms in self._stopped_ms.items() if self._is_off(minutes, subject, window[1])
        }

    def _judge(
        self, minutes: SubjectMinutes, window: Interval, subject: Subject, stretch: Stretch, policy: Policy
    ) -> Outcome | None:
        """Returns what the policy would have done about one stretch within the window, if anything."""
        since_ms, until_ms = map(minutes.instant_ms, stretch)
        warned_ms, acted_ms = since_ms + policy.warn_after_ms, since_ms + policy.act_after_ms
        is_warned, is_acted_on = (window[0] <= at_ms < min(window[1], until_ms) for at_ms in (warned_ms, acted_ms))
        if not (is_warned or is_acted_on) or self._is_off(minutes, subject, since_ms):
            return None
        if not is_acted_on:
            return Outcome(policy=policy.name, subject=subject, is_warned=True, is_acted_on=False, saved_ms=0)
        self._stopped_ms[subject], cap_ms = acted_ms, acted_ms + self._cap_minutes * MINUTE_MS
        return Outcome(
            policy=policy.name,
            subject=subject,
            is_warned=is_warned,
            is_acted_on=True,
            came_back=_is_back(minutes, subject, (acted_ms, cap_ms)),
            saved_ms=min(until_ms, cap_ms, self._during[1]) - acted_ms,
        )

    def _is_off(self, minutes: SubjectMinutes, subject: Subject, at_ms: int) -> bool:
        if (stopped_ms := self._stopped_ms.get(subject)) is None:
            return False
        # A job or a pod that was ended cannot come back. An owner with no idle minute here has worked or gone.
        if subject.kind in (POD, SLURM_JOB):
            return True
        return subject in minutes.subjects and not _is_back(minutes, subject, (stopped_ms, at_ms + MINUTE_MS))


def _is_back(minutes: SubjectMinutes, subject: Subject, during: Interval) -> bool:
    """Tells whether the subject worked, or got a new member, in some time."""
    first, stop = (max(0, (at_ms - minutes.instant_ms(0)) // MINUTE_MS) for at_ms in during)
    chosen = (1 << max(first, stop)) - (1 << first)
    own = [holder.minutes for holder in minutes.subjects[subject]]
    # What holds GPUs in the very first minute did not begin there.
    return any((one.not_idle | (one.held & -one.held & ~1)) & chosen for one in own)


def _describe(subject: Subject, members: Sequence[Holder], parts: Sequence[KeyValues]) -> Subject:
    users = {part["user"] for part in parts}
    return replace(
        subject,
        team=min(filter(None, (part["team"] for part in parts)), default=None),
        user=users.pop() if len(users) == 1 else None,
        gpus=sum(holder.gpus for holder in members),
    )
