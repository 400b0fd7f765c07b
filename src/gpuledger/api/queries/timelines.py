"""Queries about a team's or a node's GPUs over time."""

from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from gpuledger.analysis.reliability.health import node_history
from gpuledger.analysis.usage import timeline
from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.context import PeriodQuery, QueryContext
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.reader import UsageReader
from gpuledger.books.reconciliation.witnesses import Witnesses
from gpuledger.core import times
from gpuledger.core.times import FOREVER_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.service import NotFound, Timeline
from gpuledger.model.settings.schema import Settings


@dataclass(frozen=True)
class TeamTimelineQuery(PeriodQuery[Timeline]):
    """The GPUs of the one team in the caller's scope, and their readings."""

    honours_teams = True
    where: Conditions

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Timeline:
        during, biller = context.interval(self.period), context.scoped_biller(snapshot, context.pricing("held"))
        where = self.where.to_filter()
        if where.keys:
            context.require_few_groups(snapshot, during, where.keys, biller.row_filter(during))
        lines = biller.lines(during, [timeline.step_of(during), *where.keys], timeline.TIMELINE_SUMS)
        own = [line for line in lines if where.admits(line.values)]
        silences = partial(_find_silences, snapshot, {line.cluster_id for line in own}, context.settings)
        return timeline.build_timeline(snapshot, biller.pricing, context.only_team, during, own, find_silences=silences)


def _find_silences(snapshot: Snapshot, cluster_ids: set[int], settings: Settings) -> list[Interval]:
    """Returns the time in which any of these clusters had stopped giving data."""
    silences: list[Interval] = []
    for cluster_id in cluster_ids:
        if data := Witnesses(snapshot, cluster_id, settings.telemetry.max_gap_ms).any_data:
            silences += times.without([(data[0][0], FOREVER_MS)], data)
    return times.union(silences)


@dataclass(frozen=True)
class NodeTimelineQuery(PeriodQuery[Timeline]):
    """A node's GPUs and who held them. Only the whole fleet's scope shows its unheld GPUs and its faults."""

    honours_teams = True
    node: str
    cluster: str | None
    where: Conditions
    all_cards: bool = False
    """Whether the readings are those of all cards, and not only of the held ones."""

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Timeline:
        during, pricing, sees_fleet = context.interval(self.period), context.pricing("held"), context.teams is None
        where = self.where.to_filter()

        def read(*keys: str) -> list[PricedUsage]:
            reader = UsageReader(snapshot, pricing, during, [*keys, *where.keys], {"node": [self.node]})
            lines = (line for line in reader.read(timeline.TIMELINE_SUMS) if where.admits(line.values))
            return [line for line in lines if self.cluster in (None, line.cluster) and context.includes_team(line.team)]

        own = read(timeline.step_of(during), *timeline.HOLDER_KEYS)
        events = node_history(snapshot, self.node, self.cluster, context.settings) if sees_fleet else []
        if not own and not events:
            raise NotFound(f"There is no usage of a node {self.node!r} in this period. A report by node lists them.")
        whole = timeline.build_timeline(
            snapshot, pricing, self.node, during, own, unheld=sees_fleet, all_cards=self.all_cards
        )
        cards = timeline.list_cards(read(*timeline.CARD_KEYS)) if sees_fleet else []
        return replace(whole, holders=timeline.list_holders(own), cards=cards, events=events)
