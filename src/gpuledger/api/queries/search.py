"""The query that looks for names."""

from dataclasses import dataclass

from gpuledger.analysis.usage.search import search
from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.context import PeriodQuery, QueryContext
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.search import SearchResult


@dataclass(frozen=True)
class SearchQuery(PeriodQuery[SearchResult]):
    """The teams, users, nodes and workloads whose names contain a text."""

    honours_teams = True
    text: str
    where: Conditions

    def answer(self, snapshot: Snapshot, context: QueryContext) -> SearchResult:
        during, where = context.interval(self.period), context.scoped_filter(self.where)
        context.require_few_groups(snapshot, during, where.keys)
        return search(context.scoped_biller(snapshot, context.pricing("held")), during, self.text, where, context.teams)
