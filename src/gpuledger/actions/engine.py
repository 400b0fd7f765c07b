"""Runs one round of all policies: it decides, looks at the live objects, checks again, and then acts or warns."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace as replace_fields
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.actions import notices
from gpuledger.actions.deciding import Move, action_ms, recent_pulls, why_trip
from gpuledger.actions.drained_nodes import DrainedNodes
from gpuledger.actions.fleet_size import count_fleet_gpus
from gpuledger.actions.protocols import Actionable, LeverError, Spared, Survey
from gpuledger.actions.pulling import Levers
from gpuledger.actions.records import Overtaken, new_case, swap, swap_in, with_step
from gpuledger.actions.requests import with_snooze
from gpuledger.actions.surroundings import Surroundings
from gpuledger.actions.surveys import Surveyor, describe, pulls_of
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.core.errors import GpuLedgerError
from gpuledger.core.findings import Finding
from gpuledger.core.times import DAY_MS
from gpuledger.ledger import cases
from gpuledger.ledger.store import Transaction
from gpuledger.ledger.tokens import digest
from gpuledger.model.cases import Case, Change, Notice, Pull
from gpuledger.model.results.actions import Action, ActionRound, ActionStep

_MOST_WARNINGS_A_ROUND = 200
# A warning whose delivery failed may have arrived all the same, so the last few links stay good.
_LINKS_KEPT = 5
_KEY_BYTES = 24
# This is also the most warnings that a kill can make the next round repeat.
_WARNINGS_A_BATCH = 10
_LONGEST_UNRECORDED_MS = 1000


class _Delivered(NamedTuple):
    """A warning that has gone out, with its case as it is stored and as it is to be."""

    move: Move
    before: Case
    warned: Case


class Round:
    """One round, which can be run only once."""

    def __init__(self, around: Surroundings) -> None:
        self._around, self._store, self._clock, self._settings = around, around.store, around.clock, around.settings
        self._surveyor = Surveyor(around.settings, around.kinds)
        self._levers = Levers(around.store, around.levers, around.clock)
        self._surveys: dict[str, Survey] = {}
        self._outcomes: list[tuple[Move, Action]] = []
        self._findings: list[Finding] = []

    def run(self) -> ActionRound:
        self._settle_interrupted()
        # Jobs go on landing on a bad node until it is drained, so that must not wait for readings to settle.
        if any(policy.enforce and policy.when == "unhealthy" for policy in self._settings.policy):
            self._findings += self._around.read_newest_telemetry()
        self._follow_drained_nodes()
        self._survey()
        self._keep_records()
        wanted = [move for move in self._decide() if move.name in ("warn", "act") and move.is_enforced]
        warnings = [move for move in wanted if move.name == "warn"]
        ready = self._find_ready([move for move in wanted if move.name == "act"], None)
        ready |= self._find_ready(warnings, _MOST_WARNINGS_A_ROUND)
        if ready:
            self._check_again({key[0] for key in ready})
        if ready and self._confirm_settings(ready.keys()):
            # Actions go first, since their readings must be the freshest.
            acted = self._act_on_all(ready.keys())
            self._warn_all([move for move in self._decide() if move.name == "warn" and move.key in ready], ready)
            # A policy with no grace acts in the round in which it warns.
            self._act_on_all(ready.keys() - acted)
        self._tell()
        return self._summarize()

    def _open_cases(self) -> list[Case]:
        with self._store.read() as snapshot:
            return cases.open_cases(snapshot)

    def _survey(self, last_check_of: Collection[str] | None = None) -> None:
        now_ms = self._clock()
        with self._around.open_metered(self._surveyor.usage_needed(self._open_cases(), now_ms)) as snapshot:
            biller = Biller(snapshot, Pricing(self._settings, None, None, now_ms))
            self._surveys |= self._surveyor.survey(biller, last_check_of)

    def _decide(self) -> list[Move]:
        with self._store.read() as snapshot:
            return self._surveyor.decide(snapshot, self._surveys, self._clock())

    def _check_again(self, whens: Collection[str]) -> None:
        if any(self._around.kinds[when].needs_newest_readings for when in whens):
            self._findings += self._around.read_newest()
        self._survey(whens)
        self._keep_records(lifts=False)

    def _confirm_settings(self, keys: Collection[tuple[str, ...]]) -> bool:
        """Returns whether the policies still stand, and holds back the moves with these keys if they may not.

        The edit that did not reach this process may be the one that was meant to stop it.
        """
        if not (doubt := self._around.doubt_settings()):
            return True
        self._findings.append(notices.describe_doubted_settings(doubt))
        for move in self._decide():
            if move.key in keys and move.name in ("warn", "act"):
                self._note(move, move.case, "held_back", f"{move.detail} The settings are in doubt.", applied=False)
        return False

    @contextmanager
    def _attempting(self, move: Move) -> Iterator[None]:
        """Keeps the failure of one move from stopping the others."""
        self._around.require_lead()
        try:
            yield
        except Overtaken:
            pass
        except LeverError as error:
            self._note(move, move.case, "fail", str(error), applied=False)
            message = notices.say_failure(move.policy_name, move.subject, str(error))
            self._findings.append(Finding("lever_failed", "error", move.subject.title, message, ""))

    def _note(self, move: Move, case: Case | None, step: ActionStep, detail: str, applied: bool = True) -> None:
        self._outcomes.append((move, describe(replace_fields(move, case=case), step, detail, applied)))

    def _settle_interrupted(self) -> None:
        for case in self._open_cases():
            if case.stage == "acting":
                with self._attempting(move := Move("act", "", case)):
                    if (settled := self._levers.settle(case)).stage == "applied":
                        self._note(move, settled, "act", f"{case.reason} {settled.steps[-1].detail}")

    def _follow_drained_nodes(self) -> None:
        nodes = DrainedNodes(self._store, self._settings, self._levers, self._clock, self._around.folder)
        for case in filter(nodes.must_follow, self._open_cases()):
            with self._attempting(move := Move("wait", "", case)):
                for changed, step in nodes.follow(case):
                    self._note(move, changed, step, changed.steps[-1].detail)

    def _keep_records(self, lifts: bool = True) -> None:
        """Makes the moves that take nothing from anybody."""
        for move in self._decide():
            case, now_ms = move.case, self._clock()
            if not move.is_enforced or move.name in ("warn", "wait", "act", "held_back"):
                continue
            with self._attempting(move):
                if move.name == "notice" and move.due:
                    swap(self._store, None, new_case(move.due, now_ms))
                elif move.name == "close" and case:
                    swap(self._store, case, replace(case, is_over=True))
                elif move.name == "cancel":
                    self._cancel(move, move.detail)
                elif case and lifts:
                    last = (undone := self._levers.undo(case, move.detail)).steps[-1]
                    self._note(move, undone, "undo" if last.user else "lift", f"{move.detail} {last.detail}")

    def _cancel(self, move: Move, reason: str) -> None:
        assert move.case
        cancelled = with_step(move.case, self._clock(), "cancel", reason, stage="cancelled", is_over=True)
        self._note(move, swap(self._store, move.case, cancelled), "cancel", reason)

    def _find_ready(self, moves: Sequence[Move], most: int | None) -> dict[tuple[str, ...], Actionable | Spared]:
        """Returns what was seen for each move that its live object allows. Only those are worth a last check."""
        ready: dict[tuple[str, ...], Actionable | Spared] = {}
        for move in moves:
            if len(ready) == most:
                break
            if move.name == "warn" and not self._around.messenger.can_reach(move.subject.team, move.subject.user):
                self._note(move, move.case, "held_back", f"{move.detail} There is nobody to warn.", applied=False)
                whom = move.subject.team or "the fleet"
                message = f"No warning can reach {whom}, so its policies do nothing."
                remedy = "Add a [[notify]] for it, or give schedule.mail its users' domain."
                self._findings.append(Finding("nobody_to_warn", "warning", whom, message, remedy))
                continue
            with self._attempting(move):
                if seen := self._look(move):
                    ready[move.key] = seen
        return ready

    def _look(self, move: Move) -> Actionable | Spared | None:
        """Returns what the lever sees of the live object, or records why the move must not be made and returns None."""
        assert move.due
        case, lever, now_ms = move.case, self._levers.find(move.subject), self._clock()
        try:
            seen = lever.look(move.subject) if lever else Spared("gpuledger has no safe way to stop it.", may_warn=True)
        except GpuLedgerError as error:
            tried = case or new_case(move.due, now_ms)
            self._levers.record_failure(case, replace(tried, attempts=tried.attempts + 1, attempted_ms=now_ms), error)
            raise LeverError(str(error)) from None
        if isinstance(seen, Spared):
            if seen.may_warn and move.name == "warn":
                return seen
            if case:
                self._cancel(move, seen.reason)
            else:
                self._note(move, None, "held_back", f"{move.detail} {seen.reason}", applied=False)
            return None
        if case and case.change and move.name == "act":
            if (seen.change.lever, seen.change.target) != (case.change.lever, case.change.target):
                self._cancel(move, "It is not the object that the warning was about.")
                return None
            snoozed = with_snooze(case, seen.snoozed_until_ms or 0, "its annotation", now_ms)
            if action_ms(snoozed) > now_ms:
                self._note(move, swap(self._store, case, snoozed), "snooze", snoozed.steps[-1].detail)
                return None
        return seen

    def _warn_all(self, moves: Sequence[Move], seen: Mapping[tuple[str, ...], Actionable | Spared]) -> None:
        """Delivers warnings in batches, since a transaction can take far longer than a delivery."""
        for first in range(0, len(moves), _WARNINGS_A_BATCH):
            delivered: list[_Delivered] = []
            recorded_ms = self._clock()
            try:
                for move, case, key in self._store_links(moves[first : first + _WARNINGS_A_BATCH]):
                    self._around.require_lead()
                    if warned := self._warn(move, case, key, seen[move.key]):
                        delivered.append(_Delivered(move, case, warned))
                    # A warning can be snoozed only once it is recorded, so slow deliveries are not batched.
                    if self._clock() - recorded_ms >= _LONGEST_UNRECORDED_MS:
                        self._start_countdowns(delivered)
                        delivered, recorded_ms = [], self._clock()
            finally:
                # A process that is stopping must not leave its successor to repeat what it has delivered.
                self._start_countdowns(delivered)

    def _store_links(self, moves: Sequence[Move]) -> list[tuple[Move, Case, str]]:
        """Commits a new key for each warning's link, and returns each move that still holds with its case and key."""
        self._around.require_lead()
        stored = []
        with self._store.write() as transaction:
            for move in moves:
                assert move.due
                due = move.due
                case = move.case or new_case(due, self._clock())
                key = f"{case.id}.{secrets.token_urlsafe(_KEY_BYTES)}"
                hashes = *case.link_hashes[1 - _LINKS_KEPT :], digest(key)
                case = replace(case, subject=due.subject, reason=due.reason, evidence=due.evidence, link_hashes=hashes)
                with suppress(Overtaken):
                    stored.append((move, swap_in(transaction, move.case, case), key))
        return stored

    def _warn(self, move: Move, case: Case, key: str, seen: Actionable | Spared) -> Case | None:
        """Delivers a warning and returns the case with its countdown, which is yet to be stored. None is a failure."""
        assert move.due
        policy = move.due.policy
        link = notices.snooze_link(self._settings, key) if policy.max_snooze_ms else None
        if isinstance(seen, Spared):
            change, warning = None, notices.write_plea(case, seen.reason)
        else:
            due_ms = self._clock() + policy.grace_ms if policy.grace_ms else None
            change, warning = seen.change, notices.write_warning(case, seen.change, due_ms, link, self._settings)
        try:
            told = self._around.messenger.deliver(warning)
        except GpuLedgerError as error:
            self._note(move, case, "fail", f"The warning was not delivered. {error}", applied=False)
            self._note_undelivered(error)
            return None
        now_ms = self._clock()
        deadline_ms = now_ms + policy.grace_ms
        detail = f"Warned {told}. {seen.reason}" if isinstance(seen, Spared) else f"Warned {told}."
        return replace(
            with_step(case, now_ms, "warn", detail),
            stage="warned",
            seen_ms=move.due.seen_ms,
            change=change,
            warned_ms=now_ms,
            deadline_ms=deadline_ms,
            snooze_limit_ms=deadline_ms + policy.max_snooze_ms,
            attempts=0,
        )

    def _start_countdowns(self, delivered: Sequence[_Delivered]) -> None:
        if not delivered:
            return
        with self._store.write() as transaction:
            for move, before, warned in delivered:
                with suppress(Overtaken):
                    swap_in(transaction, before, warned)
                    self._note(move, warned, "warn", f"{warned.reason} {warned.steps[-1].detail}")

    def _act_on_all(self, keys: Collection[tuple[str, ...]]) -> set[tuple[str, ...]]:
        """Makes the actions that are due among those with these keys, and returns their keys."""
        moves = [move for move in self._decide() if move.name == "act" and move.is_enforced and move.key in keys]
        if not (moves := self._give_cases(moves)):
            return set()
        with self._store.read() as snapshot:
            fleet_gpus = count_fleet_gpus(snapshot, self._settings, self._clock())
        with self._store.write() as transaction:
            may_act = self._pass_breaker(transaction, pulls_of(moves, self._clock()), fleet_gpus)
        for move in moves if may_act else ():
            with self._attempting(move):
                seen = self._look(move)
                if isinstance(seen, Actionable) and (case := self._intend(move, seen.change, fleet_gpus)):
                    done = self._levers.apply(case)
                    self._note(move, done, "act", f"{move.detail} {done.steps[-1].detail}")
        return {move.key for move in moves}

    def _give_cases(self, moves: Sequence[Move]) -> list[Move]:
        """Returns the moves, each with a case. An action that needs no warning has none until now."""
        opened = [move for move in moves if move.case]
        if new := [(move, move.due) for move in moves if move.due and not move.case]:
            with self._store.write() as transaction:
                for move, due in new:
                    with suppress(Overtaken):
                        case = swap_in(transaction, None, new_case(due, self._clock()))
                        opened.append(replace_fields(move, case=case))
        return opened

    def _intend(self, move: Move, change: Change, fleet_gpus: float) -> Case | None:
        """Commits the intent to act, and returns the case. It returns None if the action may not go ahead after all."""
        assert move.case and move.due
        case, due = move.case, move.due
        with self._store.write() as transaction:
            # The time is read under the lock, since an ingest may have held that for minutes.
            now_ms = self._clock()
            pull = Pull(case.id, now_ms, due.subject.gpus)
            if now_ms > due.good_until_ms or not self._pass_breaker(transaction, [pull], fleet_gpus):
                return None
            intended = replace(
                with_step(case, now_ms, "intend", f"About to {change.action}."),
                stage="acting",
                subject=due.subject,
                reason=due.reason,
                evidence=due.evidence,
                change=change,
                attempts=case.attempts + 1,
                attempted_ms=now_ms,
            )
            breaker = cases.load_breaker(transaction)
            if case.id not in breaker.stopped:
                pulls = *recent_pulls(breaker, self._settings.actions, now_ms), pull
                cases.save_breaker(transaction, replace(breaker, pulls=pulls))
            return swap_in(transaction, case, intended)

    def _pass_breaker(self, transaction: Transaction, wanted: Sequence[Pull], fleet_gpus: float) -> bool:
        """Returns whether the actions may go ahead, and trips the breaker if they are too many."""
        breaker, now_ms = cases.load_breaker(transaction), self._clock()
        if breaker.tripped_ms is not None:
            return False
        if reason := why_trip(breaker, wanted, self._settings.actions, fleet_gpus, now_ms):
            stopped = tuple(pull.case_id for pull in wanted)
            tripped = replace(breaker, tripped_ms=now_ms, reason=reason, is_told=False, stopped=stopped)
            cases.save_breaker(transaction, tripped)
            transaction.records.add_to_log(now_ms, "gpuledger", "trip", "breaker", reason)
        return not reason

    def _tell(self) -> None:
        """Delivers what waits to be told. A notice that nobody has taken in a day is dropped."""
        with self._store.read() as snapshot:
            breaker, open_cases = cases.load_breaker(snapshot), cases.open_cases(snapshot)
        is_untold = breaker.tripped_ms is not None and not breaker.is_told
        if is_untold and self._deliver(
            Notice(key=f"trip-{breaker.tripped_ms}", finding=notices.describe_trip(breaker))
        ):
            with self._store.write() as transaction:
                if cases.load_breaker(transaction) == breaker:
                    cases.save_breaker(transaction, replace(breaker, is_told=True))
        for case in open_cases:
            with suppress(Overtaken):
                while case.untold and (self._deliver(case.untold[0]) or self._clock() > case.steps[-1].at_ms + DAY_MS):
                    case = swap(self._store, case, replace(case, untold=case.untold[1:]))

    def _deliver(self, notice: Notice) -> bool:
        """Returns whether the notice is done with: it was delivered, or the settings name nobody to get it."""
        self._around.require_lead()
        if self._around.messenger.can_reach(notice.team, notice.user):
            try:
                self._around.messenger.deliver(notice)
            except GpuLedgerError as error:
                self._note_undelivered(error)
                return False
        return True

    def _note_undelivered(self, error: GpuLedgerError) -> None:
        remedy = "It is tried again in each round. A warning starts no countdown until it is delivered."
        self._findings.append(Finding("not_delivered", "error", "notices", str(error), remedy))

    def _summarize(self) -> ActionRound:
        """Returns what was done, and where each subject stands for which nothing was."""
        touched = {move.key for move, _ in self._outcomes}
        others = [describe(move) for move in self._decide() if move.key not in touched and move.name != "close"]
        with self._store.read() as snapshot:
            actions = [*(action for _, action in self._outcomes), *others]
            return self._surveyor.summarize(snapshot, self._surveys, actions, list(dict.fromkeys(self._findings)))
