"""Pulls levers and lets go of them. Each intent is committed first, so a kill repeats nothing and loses no undo."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpuledger.actions import notices
from gpuledger.actions.deciding import IN_FLIGHT_MS
from gpuledger.actions.protocols import Lever, LeverError
from gpuledger.actions.records import Overtaken, swap, with_step
from gpuledger.core.errors import GpuLedgerError
from gpuledger.ledger.store import Store
from gpuledger.model.cases import NODE, Case, Change, Notice, Subject


class Levers:
    """The levers of one round, with the ledger in which their work is recorded."""

    def __init__(self, store: Store, levers: Sequence[Lever], clock: Callable[[], int]) -> None:
        self._store, self._levers, self._clock = store, levers, clock

    def find(self, subject: Subject) -> Lever | None:
        return next((lever for lever in self._levers if lever.handles(subject)), None)

    def apply(self, case: Case) -> Case:
        """Makes the change of a case whose intent is stored. After a failure it is still `acting`, until `settle`."""
        try:
            change = self.lever_of(case).apply(case)
        except GpuLedgerError as error:
            self.record_failure(case, case, error)
            raise LeverError(str(error)) from None
        return self._record_action(case, change)

    def settle(self, case: Case) -> Case:
        """Finds out whether an action that failed or was interrupted took effect. If not, it can be decided again."""
        assert case.change
        try:
            has_applied = self.lever_of(case).has_applied(case)
        except GpuLedgerError as error:
            if case.steps[-1].name != "fail":
                self.record_failure(case, case, error)
            raise LeverError(str(error)) from None
        if has_applied:
            return self._record_action(case, case.change)
        if self._clock() < case.attempted_ms + IN_FLIGHT_MS:
            return case
        if case.subject.kind == NODE:
            # A node is drained with no warning, so there is no countdown to go back to.
            return swap(self._store, case, replace(case, stage="noticed"))
        if case.warned_ms is None:
            detail = "The action had not taken effect, and the ledger was restored from a backup."
            return swap(
                self._store, case, with_step(case, self._clock(), "cancel", detail, stage="cancelled", is_over=True)
            )
        return swap(self._store, case, replace(case, stage="warned"))

    def undo(self, case: Case, reason: str, user: str = "") -> Case:
        """Undoes an action, or tries that again. With no user, the policy is lifting it because its case is over."""
        now_ms, intended = self._clock(), case
        if case.stage == "applied":
            is_over = case.is_over or not user
            intended = with_step(
                case, now_ms, "intend_undo", reason, user, stage="undoing", attempts=0, is_over=is_over
            )
        case = swap(self._store, case, replace(intended, attempts=intended.attempts + 1, attempted_ms=now_ms))
        try:
            detail = self.lever_of(case).undo(case)
        except GpuLedgerError as error:
            self.record_failure(case, case, error)
            raise LeverError(str(error)) from None
        asked, now_ms = next(step for step in reversed(case.steps) if step.name == "intend_undo"), self._clock()
        untold = *case.untold, notices.write_undo_notice(case, detail if asked.user else f"{asked.detail} {detail}")
        done = with_step(case, now_ms, "undo" if asked.user else "lift", detail, asked.user, untold=untold)
        return swap(self._store, case, replace(done, stage="undone", undone_ms=now_ms))

    def record_failure(self, before: Case | None, case: Case, error: GpuLedgerError) -> Case:
        """Stores a failure. The fleet's receivers are told of the first one of an action, and of its undoing."""
        earlier = (step.name for step in reversed(case.steps) if step.name in ("fail", "act"))
        failed = with_step(case, self._clock(), "fail", str(error))
        if next(earlier, None) != "fail":
            notice = Notice(key=f"{case.id}-{len(case.steps)}", finding=notices.describe_failure(case, str(error)))
            failed = replace(failed, untold=(*case.untold, notice))
        return swap(self._store, before, failed)

    def _record_action(self, case: Case, change: Change) -> Case:
        untold = *case.untold, notices.write_action_notice(case, change)
        done = with_step(case, self._clock(), "act", f"Done: {change.action}.", change=change, untold=untold)
        try:
            return swap(self._store, case, replace(done, stage="applied", applied_ms=case.attempted_ms, attempts=0))
        except Overtaken:
            # Either another process has recorded the action, or the case is still `acting` and will be settled.
            return replace(done, stage="applied")

    def lever_of(self, case: Case) -> Lever:
        """Returns the lever that made a case's change."""
        assert case.change
        for lever in self._levers:
            if lever.name == case.change.lever and lever.handles(case.subject):
                return lever
        raise LeverError(f"No [[source]] of the settings gives the lever {case.change.lever!r} for its cluster.")
