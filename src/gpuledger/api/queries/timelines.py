"""Queries about a team's or a node's GPUs over time."""

from dataclasses import dataclass

from msgspec.structs import replace

from gpuledger.analysis.reliability.health import node_history
from gpuledger.analysis.usage import timeline
from gpuledger.api.queries.context import PeriodQuery, QueryContext
from gpuledger.billing.pricing.reader import UsageReader
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.service import NotFound, Timeline

_MOST_EVENTS = 100


@dataclass(frozen=True)
class TeamTimelineQuery(PeriodQuery[Timeline]):
    """The GPUs of the one team in the caller's scope, and their readings."""

    honours_teams = True

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Timeline:
        during, biller = context.interval(self.period), context.scoped_biller(snapshot, context.pricing("held"))
        lines = biller.lines(during, [timeline.step_of(during)], timeline.TIMELINE_SUMS)
        return timeline.build_timeline(snapshot, biller.pricing, context.only_team, during, list(lines))


@dataclass(frozen=True)
class NodeTimelineQuery(PeriodQuery[Timeline]):
    """A node's GPUs and who held them. Only the whole fleet's scope shows its unheld GPUs and its faults."""

    honours_teams = True
    node: str
    cluster: str | None

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Timeline:
        during, pricing, sees_fleet = context.interval(self.period), context.pricing("held"), context.teams is None
        keys = [timeline.step_of(during), *timeline.HOLDER_KEYS]
        lines = UsageReader(snapshot, pricing, during, keys, {"node": [self.node]}).read(timeline.TIMELINE_SUMS)
        own = [
            line
            for line in lines
            if self.cluster in (None, line.values["cluster"]) and context.includes_team(line.team)
        ]
        max_gap_ms = context.settings.telemetry.max_gap_ms
        events = node_history(snapshot, self.node, self.cluster, max_gap_ms) if sees_fleet else []
        if not own and not events:
            raise NotFound(f"There is no usage of a node {self.node!r} in this period. A report by node lists them.")
        whole = timeline.build_timeline(snapshot, pricing, self.node, during, own, unheld=sees_fleet)
        return replace(whole, holders=timeline.list_holders(own), events=events[:_MOST_EVENTS])
