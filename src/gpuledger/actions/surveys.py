"""Asks each kind of policy what is due, and says what a round would do about it. Nothing here changes anything."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpuledger.actions import notices
from gpuledger.actions.deciding import Move, decide, why_trip
from gpuledger.actions.fleet_size import count_fleet_gpus
from gpuledger.actions.protocols import PolicyKind, Survey
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core.findings import Finding
from gpuledger.core.times import Interval, parse_duration_ms, to_datetime
from gpuledger.ledger import cases
from gpuledger.ledger.store import Snapshot
from gpuledger.model.cases import Breaker, Case, Pull
from gpuledger.model.results.actions import Action, ActionRound, ActionStep
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.actions import Policy


@dataclass(frozen=True)
class Surveyor:
    settings: Settings
    kinds: Mapping[str, PolicyKind]

    def usage_needed(self, open_cases: Sequence[Case], now_ms: int) -> list[Interval]:
        return [
            interval
            for when, policies, own in self._kinds_in_use(open_cases)
            for interval in self.kinds[when].usage_needed(self.settings, policies, own, now_ms)
        ]

    def survey(self, biller: Biller, last_check_of: Collection[str] | None = None) -> dict[str, Survey]:
        """Returns the survey of each kind in use, or with `last_check_of` only the last check of those kinds."""
        return {
            when: self.kinds[when].survey(biller, policies, own, last_check_of is not None)
            for when, policies, own in self._kinds_in_use(cases.open_cases(biller.snapshot))
            if last_check_of is None or when in last_check_of
        }

    def decide(self, snapshot: Snapshot, surveys: Mapping[str, Survey], now_ms: int) -> list[Move]:
        open_cases, breaker = cases.open_cases(snapshot), cases.load_breaker(snapshot)
        return list(decide(self.settings, surveys, open_cases, breaker, self._lifting, now_ms))

    def preview(self, biller: Biller) -> ActionRound:
        """Returns what a round would do, by the ledger alone. It asks no scheduler and no source."""
        snapshot, now_ms = biller.snapshot, biller.pricing.now_ms
        surveys = self.survey(biller)
        moves = self.decide(snapshot, surveys, now_ms)
        result = self.summarize(snapshot, surveys, [describe(move) for move in moves if move.name != "close"])
        if wanted := pulls_of(moves, now_ms):
            limits, fleet_gpus = self.settings.actions, count_fleet_gpus(snapshot, self.settings, now_ms)
            if reason := why_trip(cases.load_breaker(snapshot), wanted, limits, fleet_gpus, now_ms):
                message = f"The breaker would trip, and nothing would be stopped. {reason}"
                result.findings.append(Finding("breaker_would_trip", "warning", "breaker", message, ""))
        return result

    def summarize(
        self, snapshot: Snapshot, surveys: Mapping[str, Survey], actions: list[Action], findings: Sequence[Finding] = ()
    ) -> ActionRound:
        breaker = cases.load_breaker(snapshot)
        standing = self._find_standing_troubles(breaker, cases.open_cases(snapshot))
        # A lever that failed in this round is among the standing troubles too.
        troubles = {(one.code, one.message): one for one in (*findings, *standing)}
        return ActionRound(
            actions=sorted(actions, key=lambda one: (one.policy, -one.gpus, one.subject)),
            breaker_tripped_at=None if breaker.tripped_ms is None else to_datetime(breaker.tripped_ms),
            findings=[
                *sorted(troubles.values(), key=lambda one: one.code != "breaker_tripped"),
                *(finding for survey in surveys.values() for finding in survey.findings),
            ],
        )

    @property
    def _lifting(self) -> list[str]:
        return [when for when, kind in self.kinds.items() if kind.lifts]

    def _find_standing_troubles(self, breaker: Breaker, open_cases: Sequence[Case]) -> Iterator[Finding]:
        if breaker.tripped_ms is not None:
            yield notices.describe_trip(breaker)
        enforced = {policy.name for policy in self.settings.policy if policy.enforce}
        for case in open_cases:
            # Between its attempts, and after the last, a lever is no less broken.
            if (last := case.steps[-1]).name == "fail":
                yield notices.describe_failure(case, last.detail)
            if case.stage == "applied" and case.when in self._lifting and case.policy not in enforced:
                message = f"{case.subject.title} is still held by {case.policy!r}, which is not enforced any more."
                yield Finding("hold_left", "warning", case.id, message, f"Lift it with `gpuledger act undo {case.id}`.")

    def _kinds_in_use(self, open_cases: Sequence[Case]) -> Iterator[tuple[str, list[Policy], list[Case]]]:
        for when in self.kinds:
            policies = [policy for policy in self.settings.policy if policy.when == when]
            own = [case for case in open_cases if case.when == when and not case.is_over]
            if policies or own:
                yield when, policies, own


def describe(move: Move, step: ActionStep | None = None, detail: str | None = None, applied: bool = False) -> Action:
    """Returns a move as a row of a result. `step` and `detail` say what came of it, if that was something else."""
    subject = move.subject
    return Action(
        id=move.case.id if move.case else None,
        policy=move.policy_name,
        subject=subject.title,
        step=step or ("wait" if move.name == "notice" or move.name == "close" else move.name),
        applied=applied,
        enforced=move.is_enforced,
        cluster=subject.cluster,
        namespace=subject.namespace or None,
        team=subject.team,
        user=subject.user,
        gpus=subject.gpus,
        detail=detail or move.detail,
    )


def pulls_of(moves: Sequence[Move], now_ms: int) -> list[Pull]:
    """Returns what the breaker counts. In a preview, an action that needs no warning has no case yet."""
    actions = (move for move in moves if move.name == "act" and move.is_enforced)
    return [Pull(move.case.id if move.case else repr(move.key), now_ms, move.subject.gpus) for move in actions]


def usual_lag_ms(settings: Settings) -> int:
    """Returns how far the ledger's readings can be behind while all is well, allowing for one missed round."""
    rounds = [settings.schedule.every, *(source.every for source in settings.source if source.every)]
    telemetry = settings.telemetry
    return parse_duration_ms(telemetry.settle) + 2 * max(map(parse_duration_ms, rounds)) + telemetry.max_gap_ms
