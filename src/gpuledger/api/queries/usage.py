"""Queries about a period's usage: the report, its reconciliation, the comparison of billing models, and waits."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuledger.analysis.usage.usage import ReportLayout, build_report
from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.context import PeriodQuery, Query, QueryContext
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.books.reconciliation.reconciler import Reconciler, find_doubts
from gpuledger.books.relation import relate_to_statement
from gpuledger.core import times
from gpuledger.core.period import AllData, Period
from gpuledger.core.result_cache import Parts
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.reconciliation import ReconciledPart, Reconciliation
from gpuledger.model.results.usage import Comparison, QueueReport, Report
from gpuledger.model.settings.schema import BILLING_MODELS, BillingModel

if TYPE_CHECKING:
    from gpuledger.analysis.waits.queue import Queues

# Among the parts of an answer, this name holds the answer for any team that has no part of its own.
NO_TEAM = ""


@dataclass(frozen=True)
class ReportQuery(PeriodQuery[Report]):
    """Usage and cost, grouped by some keys."""

    honours_teams = True
    by: tuple[str, ...]
    where: Conditions
    model: BillingModel | None = None
    rate: Decimal | None = None
    sort: tuple[str, ...] = ()
    limit: int | None = None
    with_checks: bool = True
    """Whether to reconcile, and to check Slurm's records. That takes as long as the rest of the report."""
    lists_unheld: bool = False

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Report:
        during, where = context.interval(self.period), context.scoped_filter(self.where)
        pricing = context.pricing(self.model, self.rate)
        biller = context.scoped_biller(snapshot, pricing, where.keys)
        if context.teams is not None:
            # A team's cost is rounded among the whole fleet's, which is therefore read by the filter's keys.
            context.require_few_groups(snapshot, during, where.keys)
        context.require_few_groups(snapshot, during, [*self.by, *where.keys], biller.row_filter(during))
        layout = ReportLayout(self.by, where, self.sort, self.limit, self.with_checks, self.lists_unheld)
        report = build_report(biller, during, layout)
        if not self.with_checks:
            return report
        note = relate_to_statement(snapshot, pricing, during, where, report.totals["cost"])
        report = replace(report, statement_note=note)
        fleet = biller if context.teams is None else context.fleet_biller(snapshot, pricing)
        return _reconcile(fleet, context, self.period, where).add_to_report(report)


@dataclass(frozen=True)
class ReconciliationQuery(PeriodQuery[Reconciliation]):
    """The breaks between the sources, and what is at stake."""

    honours_teams = True
    where: Conditions
    rate: Decimal | None = None

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Reconciliation:
        where = context.scoped_filter(self.where)
        context.require_few_groups(snapshot, context.interval(self.period), where.keys)
        biller = context.fleet_biller(snapshot, context.pricing(rate=self.rate))
        return _reconcile(biller, context, self.period, where).result()


@dataclass(frozen=True)
class ReconciledPartQuery(PeriodQuery[ReconciledPart]):
    """Only how much of the bill reconciles. Unless a break touches the filter, that needs no usage by its keys."""

    honours_teams = True
    where: Conditions

    def answer(self, snapshot: Snapshot, context: QueryContext) -> ReconciledPart:
        where = context.scoped_filter(self.where)
        context.require_few_groups(snapshot, context.interval(self.period), where.keys)
        reconciler = _reconcile(context.fleet_biller(snapshot, context.pricing()), context, self.period, where)
        return reconciler.weigh(reconciler.breaks)


def _reconcile(fleet: Biller, context: QueryContext, period: Period, where: Filter) -> Reconciler:
    doubts = find_doubts(fleet, context.interval(period), is_given=not isinstance(period, AllData))
    return Reconciler(fleet, doubts, where)


@dataclass(frozen=True)
class ComparisonQuery(PeriodQuery[Comparison]):
    """Each team's bill under the four billing models."""

    where: Conditions
    rate: Decimal | None = None

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Comparison:
        from gpuledger.books.comparison import compare_models

        during, where = context.interval(self.period), self.where.to_filter()
        context.require_few_groups(snapshot, during, where.keys)
        billers = {model: context.fleet_biller(snapshot, context.pricing(model, self.rate)) for model in BILLING_MODELS}
        return compare_models(billers, during, where)


@dataclass(frozen=True)
class QueueQuery(Query[QueueReport]):
    """Waits for GPUs, grouped by some keys."""

    honours_teams = True
    period: Period
    by: tuple[str, ...]
    where: Conditions
    objective_ms: int | None = None
    """The longest acceptable wait, by default that of the settings."""

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        return []

    def answer(self, snapshot: Snapshot, context: QueryContext) -> QueueReport:
        return self.read_queues(snapshot, context).report()

    def read_queues(self, snapshot: Snapshot, context: QueryContext) -> "Queues":
        from gpuledger.analysis.waits.queue import Queues

        settings, objective_ms = context.settings, self.objective_ms
        if objective_ms is None:
            objective_ms = times.parse_duration_ms(settings.queue.objective)
        during, where = context.interval(self.period), context.scoped_filter(self.where)
        return Queues(snapshot, settings, during, self.by, where, objective_ms, context.now_ms)


@dataclass(frozen=True)
class QueuePartsQuery(Query[Parts]):
    """Each team's `QueueReport` under its name, from one reading of the fleet's waits."""

    period: Period

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        return []

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Parts:
        queues = QueueQuery(self.period, ("team",), Conditions()).read_queues(snapshot, context)
        of_teams = {team: queues.report({(team,): rows}) for (team,), rows in queues.groups.items()}
        return Parts({NO_TEAM: queues.report({}), **of_teams})
