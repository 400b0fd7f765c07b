"""The policy for whole jobs whose GPUs are all idle. It believes only readings that were taken, and are recent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.actions.idle_minutes import STILL_MINUTES, Holder, SubjectMinutes
from gpuledger.actions.idle_rule import Stretch, current_stretch
from gpuledger.actions.matching import EXEMPT_KEY, KeyValues, keys_of, policy_for, says_true
from gpuledger.actions.protocols import Due, Survey
from gpuledger.actions.surveys import usual_lag_ms
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.books.reconciliation.doubts import Doubt
from gpuledger.books.reconciliation.reconciler import Doubts, Reconciler
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import duration, moment
from gpuledger.core.times import MINUTE_MS, SECOND_MS, Interval, parse_duration_ms
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.storage.parquet import readings_from_bytes
from gpuledger.model.cases import SLURM_JOB, Case, Subject
from gpuledger.model.metrics import RATIO, Signal
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.actions import Policy

_SIGNS_OF_WORK = Signal.UTILIZATION, Signal.ENGINE_ACTIVITY, Signal.SM_ACTIVITY, Signal.OCCUPANCY


class IdlePolicies:
    lifts = False
    needs_newest_readings = True

    def usage_needed(
        self, settings: Settings, policies: Sequence[Policy], cases: Sequence[Case], now_ms: int
    ) -> Sequence[Interval]:
        return [_hours_to_judge(settings, policies, cases, now_ms)]

    def survey(self, biller: Biller, policies: Sequence[Policy], cases: Sequence[Case], is_last_check: bool) -> Survey:
        return _IdleSurvey(biller, policies, cases, is_last_check).result()


def keys_to_match(policies: Sequence[Policy]) -> list[str]:
    """Returns the keys whose values `idle_policy_for` needs."""
    return [*keys_of(policies), EXEMPT_KEY]


def idle_policy_for(policies: Sequence[Policy], parts: Sequence[KeyValues]) -> Policy | None:
    """Returns a subject's policy, or None if it has none or is exempt, by a rule or by the annotation."""
    return None if any(says_true(part[EXEMPT_KEY]) for part in parts) else policy_for(policies, parts)


def _hours_to_judge(settings: Settings, policies: Sequence[Policy], cases: Sequence[Case], now_ms: int) -> Interval:
    """Returns enough hours to see a policy's whole wait, a freeze, and any work since a warning."""
    longest_ms = max([parse_duration_ms(settings.waste.frozen_for), *(policy.act_after_ms for policy in policies)])
    warned_on = [case.seen_ms - MINUTE_MS for case in cases if case.stage == "warned"]
    start_ms = min([now_ms - longest_ms - usual_lag_ms(settings), *warned_on])
    return times.hour_start_ms(start_ms, settings.zone), times.hour_end_ms(now_ms, settings.zone)


class _Idle(NamedTuple):
    """A subject with its current stretch, and its members in that stretch."""

    subject: Subject
    stretch: Stretch
    holders: list[Holder]


def _doubt_still_readings(idle: _Idle) -> str | None:
    last_minutes = (1 << idle.stretch.stop) - (1 << max(idle.stretch.stop - STILL_MINUTES, idle.stretch.first + 1))
    if last_minutes and any(holder.still & last_minutes == last_minutes for holder in idle.holders):
        return "Its newest readings do not change, so its exporter may be frozen."
    return None


@dataclass
class _Samples:
    """When a device's activity was lately sampled, and the time of the last sample that shows work, or 0."""

    times_ms: set[int] = field(default_factory=set)
    last_work_ms: int = 0

    def last_gap_end_ms(self, least_ms: int) -> int:
        """Returns the end of the last gap over that length, or 0. A slow scrape that misses nothing has no gaps."""
        steps = {end_ms: end_ms - start_ms for start_ms, end_ms in pairwise(sorted(self.times_ms))}
        least_ms = max(least_ms, 2 * min(steps.values(), default=0))
        return max((end_ms for end_ms, length_ms in steps.items() if length_ms > least_ms), default=0)


class _IdleSurvey:
    def __init__(self, biller: Biller, policies: Sequence[Policy], cases: Sequence[Case], is_last_check: bool) -> None:
        self._biller, self._policies, self._is_last_check = biller, policies, is_last_check
        self._settings, self._now_ms = settings, now_ms = biller.pricing.settings, biller.pricing.now_ms
        self._cases = {case.subject.key: case for case in cases}
        self._during = _hours_to_judge(settings, policies, cases, now_ms)
        finds_still = is_last_check or not all(policy.enforce for policy in policies)
        self._minutes = SubjectMinutes(biller, self._during, finds_still=finds_still)
        self._keys = keys_to_match(policies)
        self._lag_ms = usual_lag_ms(settings)
        self._fresh_ms = parse_duration_ms(settings.actions.fresh_within)

    def result(self) -> Survey:
        over = {case.id: "It has worked, changed or ended, or has gone unmeasured." for case in self._cases.values()}
        candidates, due = self._candidates, []
        keys = ["team", "user", "state", *self._keys]
        values = self._minutes.values_of([holder for idle in candidates for holder in idle.holders], keys)
        for idle in candidates:
            parts, case = [part for one in idle.holders for part in values[one.id]], self._cases.get(idle.subject.key)
            policy, since_ms = idle_policy_for(self._policies, parts), self._minutes.instant_ms(idle.stretch.first)
            if self._has_ended(idle, parts):
                continue
            if case and not policy:
                over[case.id] = "It is exempt, or no policy is for it any more."
            elif case and since_ms <= max(case.seen_ms - MINUTE_MS, self._during[0]):
                del over[case.id]
            if policy and (idle.stretch.stop - idle.stretch.first) * MINUTE_MS >= policy.warn_after_ms:
                due.append(self._describe(idle, policy, parts))
        return Survey(due, over, list(self._check_age_of_data()))

    @cached_property
    def _candidates(self) -> list[_Idle]:
        return list(self._find_idle())

    def _find_idle(self) -> Iterator[_Idle]:
        """Yields the subjects that have a case, or that may have been idle for long enough and until lately."""
        least_ms = min((policy.warn_after_ms for policy in self._policies), default=times.FOREVER_MS)
        for subject, holders in self._minutes.subjects.items():
            if stretch := current_stretch([holder.minutes for holder in holders]):
                since_ms, until_ms = map(self._minutes.instant_ms, stretch)
                is_due = until_ms - since_ms >= least_ms and self._now_ms - until_ms <= self._lag_ms
                if is_due or subject.key in self._cases:
                    yield _Idle(subject, stretch, [holder for holder in holders if stretch.has(holder.minutes)])

    def _has_ended(self, idle: _Idle, parts: Sequence[KeyValues]) -> bool:
        if states := {state.lower() for part in parts if (state := part["state"])}:
            return states != {"running"}
        # Only labels name it, and they have stopped doing so while its node is still read.
        gap = self._settings.telemetry.max_gap_ms // MINUTE_MS
        return any(one.nodes_read_until > one.minutes.held.bit_length() + gap for one in idle.holders)

    def _describe(self, idle: _Idle, policy: Policy, parts: Sequence[KeyValues]) -> Due:
        since_ms, until_ms = map(self._minutes.instant_ms, idle.stretch)
        users, gpus = {part["user"] for part in parts}, round(sum(holder.gpus for holder in idle.holders), 2)
        subject = replace(
            idle.subject,
            members=tuple(sorted(holder.member for holder in idle.holders)),
            team=min(filter(None, (part["team"] for part in parts)), default=None),
            user=users.pop() if len(users) == 1 else None,
            gpus=gpus,
        )
        name = subject.title.capitalize() if subject.kind == SLURM_JOB else subject.title
        length = f"{'' if idle.stretch.first else 'at least '}{duration((until_ms - since_ms) / SECOND_MS)}"
        return Due(
            policy=policy,
            subject=subject,
            reason=f"{name} has left {'its GPU' if gpus <= 1 else f'all of its {gpus:g} GPUs'} idle for {length}.",
            since_ms=since_ms,
            seen_ms=until_ms,
            good_until_ms=until_ms + (self._fresh_ms if self._is_last_check else self._lag_ms),
            evidence={
                "idle_from": times.rfc3339(since_ms),
                "idle_until": times.rfc3339(until_ms),
                "idle_below": self._settings.waste.idle_below,
                "nodes": sorted({node for holder in idle.holders for node in holder.nodes}),
                "gpus": sorted({card for holder in idle.holders for card, _ in holder.devices}),
            },
            held_back=self._doubt_annotations(idle)
            or self._find_break(idle, since_ms)
            or (self._doubt_newest_readings(idle, until_ms) if policy.enforce else self._doubt_last_minutes(idle)),
        )

    def _doubt_annotations(self, idle: _Idle) -> str | None:
        if any(self._minutes.lacks_annotation(holder, self._keys) for holder in idle.holders):
            return "It has an annotation that may exempt it, whose value has not been read yet."
        return None

    def _find_break(self, idle: _Idle, since_ms: int) -> str | None:
        """Looks for an open break about a member, about one of the subject's nodes, or about its whole cluster."""
        nodes = {node for holder in idle.holders for node in holder.nodes}
        members = {holder.id[1:3] for holder in idle.holders}
        for place in (None, *sorted(nodes), *sorted(members)):
            for break_id, doubt in self._open_doubts.get((idle.subject.cluster, place), ()):
                if doubt.during[1] > since_ms:
                    return f"The open break {break_id} touches it."
        return None

    @cached_property
    def _open_doubts(self) -> dict[tuple[str, object], list[tuple[str, Doubt]]]:
        """The doubts of open breaks, by their cluster and by their node, their workload or else None."""
        biller, found = self._biller, dict[tuple[str, object], list[tuple[str, Doubt]]]()
        doubts = Doubts(biller.snapshot, biller.pricing, self._during, is_given=False)
        for break_id, doubt in Reconciler(biller, doubts).open_doubts():
            places: list[object] = [place for place in (doubt.node, doubt.workload and doubt.workload[:2]) if place]
            for place in places or [None]:
                found.setdefault((doubt.cluster, place), []).append((break_id, doubt))
        return found

    def _doubt_last_minutes(self, idle: _Idle) -> str | None:
        """Stands in for the last check, which a policy that is not enforced never comes to.

        The end of the cluster's stored readings takes the place of the present.
        """
        behind = self._minutes.read_until[idle.holders[0].id[0]] - idle.stretch.stop
        if behind * MINUTE_MS > self._fresh_ms:
            return "Its newest readings are older than those of the rest of its cluster."
        return _doubt_still_readings(idle)

    def _doubt_newest_readings(self, idle: _Idle, until_ms: int) -> str | None:
        if not self._is_last_check or self._now_ms - until_ms > self._fresh_ms:
            return None
        if frozen := _doubt_still_readings(idle):
            return frozen
        devices = [(holder.id[0], *device) for holder in idle.holders for device in holder.devices]
        samples = [self._newest_samples.get(device, _Samples()) for device in devices]
        # A reading lasts until the next one is due, so a recent idle minute can rest on an old sample.
        oldest_ms, case = self._now_ms - self._fresh_ms, self._cases.get(idle.subject.key)
        if case and case.warned_ms and case.deadline_ms and case.deadline_ms <= self._now_ms:
            # With a short grace, even a sample from before the warning would be fresh.
            oldest_ms = max(oldest_ms, (case.warned_ms + case.deadline_ms) // 2)
        if any(max(own.times_ms, default=0) < oldest_ms for own in samples):
            return "Its newest readings are too old."
        if any(own.last_work_ms >= until_ms for own in samples):
            return "Its newest readings show work."
        # Usage bridges a gap of up to max_gap with the reading before it, and the subject may have worked in it.
        lately_ms = self._now_ms - self._settings.telemetry.max_gap_ms
        if any(own.last_gap_end_ms(self._fresh_ms) > lately_ms for own in samples):
            return "Its readings have only just come back after a gap."
        return None

    @cached_property
    def _newest_samples(self) -> dict[tuple[int, str, str], _Samples]:
        """The recent samples of the candidates' devices. Usage has only whole minutes, and work may just have begun."""
        snapshot, found = self._biller.snapshot, dict[tuple[int, str, str], _Samples]()
        during = self._now_ms - max(self._fresh_ms, 2 * self._settings.telemetry.max_gap_ms), times.FOREVER_MS
        threshold = round(self._settings.waste.idle_below * RATIO.steps)
        cards = sorted({card for idle in self._candidates for holder in idle.holders for card, _ in holder.devices})
        for entry in snapshot.catalog.files(FileKind.READINGS, during):
            for series, times_ms, values in readings_from_bytes(snapshot.content(entry), cards).between(*during):
                if series.signal in _SIGNS_OF_WORK:
                    device = entry.cluster_id, series.origin.card, series.origin.slice_profile
                    own = found.setdefault(device, _Samples())
                    own.times_ms.update(times_ms.tolist())
                    own.last_work_ms = int(times_ms[values >= threshold].max(initial=own.last_work_ms))
        return found

    def _check_age_of_data(self) -> Iterator[Finding]:
        recent = self._now_ms - self._lag_ms, times.FOREVER_MS
        if self._policies and not self._biller.snapshot.catalog.files(FileKind.READINGS, recent):
            since = moment(times.to_datetime(recent[0]), self._settings.timezone)
            message = f"The ledger has no GPU readings since {since}, so nothing counts as idle now."
            yield Finding("no_recent_readings", "warning", "idle", message, "Check the sources of the readings.")
