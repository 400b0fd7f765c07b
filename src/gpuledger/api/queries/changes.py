"""Queries about what is behind a statement: its workloads, and why it differs from the month before."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuledger.api.queries.context import Query, QueryContext
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.books.changes.report import build_changes
from gpuledger.books.close import time_billed
from gpuledger.books.workload_costs import has_stored_workloads, workload_costs_of
from gpuledger.core import times
from gpuledger.core.period import Period
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.changes import Changes
from gpuledger.model.results.workload_costs import WorkloadCosts


@dataclass(frozen=True)
class ChangesQuery(Query[Changes]):
    """Why each team's statement differs from that of the month before."""

    month: str

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        with context.snapshots.open_as_stored() as snapshot:
            return [time_billed(self.month, snapshot.records.closed(), context.settings.zone)]

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Changes:
        for month in (times.month_after(self.month, -1), self.month):
            _require_few_workloads(snapshot, context, month)
        return build_changes(Biller(snapshot, context.pricing()), self.month)


@dataclass(frozen=True)
class WorkloadCostsQuery(Query[WorkloadCosts]):
    """All the workloads of a month's statement."""

    honours_teams = True
    month: str

    def usage_needed(self, context: QueryContext) -> Sequence[Interval] | None:
        with context.snapshots.open_as_stored() as snapshot:
            is_stored = has_stored_workloads(snapshot, self.month)
        return None if is_stored else [context.interval(Period(month=self.month))]

    def answer(self, snapshot: Snapshot, context: QueryContext) -> WorkloadCosts:
        if context.teams is None:
            _require_few_workloads(snapshot, context, self.month)
        return workload_costs_of(Biller(snapshot, context.pricing()), self.month, context.teams)


def _require_few_workloads(snapshot: Snapshot, context: QueryContext, month: str) -> None:
    if not has_stored_workloads(snapshot, month):
        context.require_few_groups(snapshot, context.interval(Period(month=month)), ["workload", "uid"])
