"""The query about what the hardware cost."""

from dataclasses import dataclass

from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.context import PeriodQuery, QueryContext
from gpuledger.books.break_even import find_break_even_rates
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.costs import BreakEvenRates


@dataclass(frozen=True)
class RatesQuery(PeriodQuery[BreakEvenRates]):
    """Each kind of hardware's cost and break-even rate. It is only ever asked for the whole fleet."""

    by: tuple[str, ...]
    where: Conditions
    occupancy: float

    def answer(self, snapshot: Snapshot, context: QueryContext) -> BreakEvenRates:
        biller, during = context.fleet_biller(snapshot, context.pricing()), context.interval(self.period)
        return find_break_even_rates(biller, during, self.by, self.where.to_filter(), self.occupancy)
