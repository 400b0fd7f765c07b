"""Quick queries that read only the catalog."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuledger.api.queries.context import PeriodQuery, Query, QueryContext
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.ledger.reassignments import reassignments_in_force
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.reassignments import Reassignment
from gpuledger.model.results.service import ClusterHealth, MonthStatus, SourceHealth


class Extent(NamedTuple):
    data: Interval | None
    """From the first instant that was ingested to the last, or None in an empty ledger."""
    whole_hours: Interval
    """The hours that hold the data, or in an empty ledger the hour now running."""


@dataclass(frozen=True)
class ExtentQuery(Query[Extent]):
    """The time that the ledger's data covers."""

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Extent:
        data, zone = snapshot.catalog.all_data(), context.settings.zone
        start_ms, end_ms = data or (context.now_ms, context.now_ms + 1)
        return Extent(data, (times.hour_start_ms(start_ms, zone), times.hour_end_ms(end_ms - 1, zone)))


@dataclass(frozen=True)
class MonthsQuery(Query[list[MonthStatus]]):
    """The months that have usage, a credit or a closed statement."""

    def answer(self, snapshot: Snapshot, context: QueryContext) -> list[MonthStatus]:
        from gpuledger.books.statement import known_months

        months, closed = known_months(snapshot, context.settings.zone), snapshot.records.closed()
        return [MonthStatus(month, "closed" if month in closed else "open") for month in months]


@dataclass(frozen=True)
class SourcesQuery(Query[list[SourceHealth]]):
    """What each source has brought."""

    def answer(self, snapshot: Snapshot, context: QueryContext) -> list[SourceHealth]:
        from gpuledger.analysis.usage.source_health import source_health

        return source_health(snapshot)


@dataclass(frozen=True)
class ReassignmentsQuery(Query[list[Reassignment]]):
    """The reassignments that are in force."""

    def answer(self, snapshot: Snapshot, context: QueryContext) -> list[Reassignment]:
        return list(reassignments_in_force(snapshot))


class Features(NamedTuple):
    """The parts of the product that a site uses. The pages leave the others out."""

    departments: bool = False
    inference: bool = False
    policies: bool = False
    mail: bool = False


@dataclass(frozen=True)
class FeaturesQuery(Query[Features]):
    """What the site has set up or ingested."""

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Features:
        from gpuledger.billing.pricing.token_hours import has_tokens
        from gpuledger.ledger.cases import has_cases

        settings = context.settings
        return Features(
            departments=bool(settings.department),
            inference=has_tokens(snapshot),
            policies=bool(settings.policy) or has_cases(snapshot),
            mail=bool(settings.schedule.mail),
        )


@dataclass(frozen=True)
class ClusterHealthQuery(PeriodQuery[list[ClusterHealth]]):
    """The gaps in each cluster's data."""

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        return []

    def answer(self, snapshot: Snapshot, context: QueryContext) -> list[ClusterHealth]:
        from gpuledger.analysis.usage.cluster_gaps import check_clusters

        return list(check_clusters(snapshot, context.settings, context.interval(self.period), context.now_ms))
