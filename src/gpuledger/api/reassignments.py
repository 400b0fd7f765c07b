"""The calls of `Ledger` that move one workload's cost, or refund it."""

from contextlib import AbstractContextManager

from gpuledger.api.base import LedgerBase
from gpuledger.core.period import Period
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.reassignments import ReassignResult


class Reassigning(LedgerBase):
    def reassign(
        self,
        workload: str,
        period: Period | None = None,
        *,
        reason: str,
        team: str | None = None,
        grant: str | None = None,
        refund: bool = False,
        cluster: str | None = None,
        dry_run: bool = False,
    ) -> ReassignResult:
        """Has another team or grant pay for a job, an array, a pod or an owner's pods, or with `refund` nobody.

        With a period, only the workload's usage in that period is covered. A repeat changes nothing.
        """
        from gpuledger.books.close import check_reason
        from gpuledger.books.corrections import reassign as reassigning
        from gpuledger.books.corrections.reassign_lookup import find_one_workload

        payer, reason = reassigning.Payer(team, grant, refund), check_reason(reason)
        during = self._whole_hours(period) if period else None
        self._require_ledger()
        with self._metered() as snapshot:
            found = find_one_workload(snapshot, workload, cluster, during, self._settings.zone)
        with self._open_books(dry_run, during or found.lifetime()) as snapshot:
            # The ledger may have changed while this call waited for the write lock.
            found = find_one_workload(snapshot, workload, cluster, during, self._settings.zone)
            return reassigning.reassign(snapshot, self._pricing(), found, during, payer, reason)

    def undo_reassignment(self, reassignment_id: int, *, reason: str, dry_run: bool = False) -> ReassignResult:
        """Takes a reassignment back, by the number that `reassign` gave it. A repeat changes nothing."""
        from gpuledger.books.close import check_reason
        from gpuledger.books.corrections import reassign as reassigning
        from gpuledger.books.corrections.reassign_lookup import find_runs

        reason = check_reason(reason)
        self._require_ledger()
        with self._metered() as snapshot:
            found = find_runs(snapshot, reassigning.reassignment_with_id(snapshot, reassignment_id))
        with self._open_books(dry_run, *([found.lifetime()] if found else [])) as snapshot:
            return reassigning.undo(snapshot, self._pricing(), reassignment_id, reason)

    def _open_books(self, dry_run: bool, *intervals: Interval) -> AbstractContextManager[Snapshot]:
        return self._metered(*intervals) if dry_run else self._writing(*intervals)
