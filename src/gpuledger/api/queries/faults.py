"""The queries about hardware faults. They are only ever asked for the whole fleet."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuledger.analysis.reliability.health import read_health
from gpuledger.analysis.reliability.report import build_report
from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.catalog import ExtentQuery
from gpuledger.api.queries.context import PeriodQuery, Query, QueryContext
from gpuledger.books.corrections.fault_credits import propose_credits
from gpuledger.core.period import Period
from gpuledger.core.times import BEGINNING_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.faults import HealthReport, ProposedCredits
from gpuledger.model.results.reliability import ReliabilityReport


@dataclass(frozen=True)
class FaultsQuery(Query[HealthReport]):
    """Each node's health at the end of a period with the faults of that period, or with no period now."""

    period: Period | None
    where: Conditions
    open_only: bool
    minute: int = 0
    """The service sets this to the present one, so that its cache lets a verdict grow stale."""

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        return []

    def answer(self, snapshot: Snapshot, context: QueryContext) -> HealthReport:
        start_ms, end_ms = context.interval(self.period) if self.period else (BEGINNING_MS, context.now_ms)
        report, where = (
            read_health(snapshot, context.settings, min(end_ms, context.now_ms), start_ms),
            self.where.to_filter(),
        )
        nodes = [one for one in report.nodes if where.admits({"cluster": one.cluster, "node": one.node})]
        names = {one.node for one in nodes}
        if self.open_only:
            nodes = [replace(one, faults=one.open_faults) for one in nodes if one.open_faults]
        return replace(report, nodes=nodes, findings=[one for one in report.findings if one.subject in names])


@dataclass(frozen=True)
class ProposedCreditsQuery(PeriodQuery[ProposedCredits]):
    """The credits that faults call for, in the months that the period touches."""

    def answer(self, snapshot: Snapshot, context: QueryContext) -> ProposedCredits:
        return propose_credits(context.fleet_biller(snapshot, context.pricing()), context.interval(self.period))


@dataclass(frozen=True)
class ReliabilityQuery(Query[ReliabilityReport]):
    """The nodes' availability and failures in a period, or with no period in all that was ingested."""

    period: Period | None
    where: Conditions

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        return [context.interval(self.period) if self.period else context.ask(ExtentQuery()).whole_hours]

    def answer(self, snapshot: Snapshot, context: QueryContext) -> ReliabilityReport:
        biller, all_data = context.fleet_biller(snapshot, context.pricing()), ExtentQuery().answer(snapshot, context)
        period = context.interval(self.period) if self.period else None
        return build_report(biller, period, all_data.whole_hours, self.where.to_filter())
