"""Queries about waste and capacity."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from gpuledger.analysis.capacity.forecast import HISTORY_WEEKS
from gpuledger.analysis.waste.context import with_margins
from gpuledger.analysis.waste.report import WasteAnalysis, WasteResult
from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.context import Query, QueryContext
from gpuledger.api.queries.usage import NO_TEAM
from gpuledger.core.period import Period
from gpuledger.core.process import memory_bytes
from gpuledger.core.result_cache import Parts
from gpuledger.core.times import DAY_MS, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.capacity import CapacityReport
from gpuledger.model.results.service import TooLarge

_WASTE_BYTES_PER_ROW = 60


@dataclass(frozen=True)
class WasteQuery(Query[WasteResult]):
    """What all the waste checks find."""

    honours_teams = True
    period: Period
    where: Conditions
    rate: Decimal | None = None

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        return [with_margins(context.interval(self.period), context.settings.waste)]

    def answer(self, snapshot: Snapshot, context: QueryContext) -> WasteResult:
        return self.run_checks(snapshot, context).fleet_result()

    def run_checks(self, snapshot: Snapshot, context: QueryContext) -> WasteAnalysis:
        during, where = context.interval(self.period), context.scoped_filter(self.where)
        context.require_few_groups(snapshot, during, where.keys)
        if context.service is not None:
            _require_memory(snapshot, with_margins(during, context.settings.waste))
        return WasteAnalysis(context.fleet_biller(snapshot, context.pricing("held", self.rate)), during, where)


@dataclass(frozen=True)
class WastePartsQuery(Query[Parts]):
    """The fleet's `WasteResult` under None and each team's under its name, from one run of the checks."""

    of_fleet: WasteQuery

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        return self.of_fleet.usage_needed(context)

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Parts:
        found = self.of_fleet.run_checks(snapshot, context)
        return Parts({None: found.fleet_result(), NO_TEAM: found.empty_result(), **dict(found.by_team())})


def _require_memory(snapshot: Snapshot, interval: Interval) -> None:
    rows = sum(entry.entries for entry in snapshot.catalog.files(FileKind.USAGE, interval))
    if rows * _WASTE_BYTES_PER_ROW > memory_bytes() // 2:
        raise TooLarge(
            "Finding the waste of this period would take over half of the service's memory. "
            "Ask for a shorter one, or use the command line."
        )


@dataclass(frozen=True)
class CapacityQuery(Query[CapacityReport]):
    """Supply, demand, a forecast, and whether to buy or reclaim."""

    period: Period
    by: tuple[str, ...]
    where: Conditions
    headroom: float | None = None
    rate: Decimal | None = None

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        during = context.interval(self.period)
        start_ms, end_ms = with_margins(during, context.settings.waste)
        history_start_ms = during[0] - HISTORY_WEEKS * 7 * DAY_MS
        return [(min(start_ms, history_start_ms), end_ms)]

    def answer(self, snapshot: Snapshot, context: QueryContext) -> CapacityReport:
        from gpuledger.analysis.capacity.report import build_capacity_report

        headroom = context.settings.planning.headroom if self.headroom is None else self.headroom
        pricing, during = context.pricing(rate=self.rate), context.interval(self.period)
        return build_capacity_report(
            snapshot, pricing, during, list(self.by), self.where.to_filter(), headroom, context.progress
        )
