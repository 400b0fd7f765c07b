"""What a query is, and what it is answered with."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from decimal import Decimal
from typing import ClassVar, Generic, TypeVar

from gpuledger.analysis.usage import team_scope
from gpuledger.analysis.usage.team_scope import Teams
from gpuledger.api.arguments import Conditions
from gpuledger.api.snapshots import Snapshots
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.core import period as periods
from gpuledger.core import times
from gpuledger.core.period import Period
from gpuledger.core.progress import Progress
from gpuledger.core.result_cache import ResultCache, SharedResults
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.revision import revision_of
from gpuledger.ledger.query.planner import RowFilter
from gpuledger.ledger.store import Snapshot
from gpuledger.model.settings.schema import BillingModel, Settings

T = TypeVar("T")


class Query(ABC, Generic[T]):
    """A question whose answer is a `T`."""

    honours_teams: ClassVar[bool] = False
    """Whether `answer` keeps to `context.teams`. A query that does not can be asked only for the whole fleet."""

    def usage_needed(self, context: "QueryContext") -> Sequence[Interval] | None:
        """Returns the intervals whose usage must be true to the settings before the query is answered.

        With an empty list only the index must be. With None, the ledger is read as it is stored.
        """
        return None

    @abstractmethod
    def answer(self, snapshot: Snapshot, context: "QueryContext") -> T: ...


@dataclass(frozen=True)
class PeriodQuery(Query[T]):
    """A question about the usage of one period."""

    period: Period

    def usage_needed(self, context: "QueryContext") -> Sequence[Interval] | None:
        return [context.interval(self.period)]


@dataclass(frozen=True)
class Service:
    """What the service adds to a query's context, since its callers share one process and its memory."""

    cache: ResultCache
    settings_version: int


@dataclass(frozen=True)
class QueryContext:
    """Everything, beside the query and the snapshot, on which an answer depends."""

    snapshots: Snapshots
    settings: Settings
    now_ms: int
    progress: Progress
    teams: Teams = None
    """The teams whose usage the answer may show, or None for the whole fleet."""
    service: Service | None = None

    def ask(self, query: Query[T]) -> T:
        with self.open_snapshot(query) as snapshot:
            return query.answer(snapshot, self)

    def open_snapshot(self, query: Query[T]) -> AbstractContextManager[Snapshot]:
        if self.teams is not None and not query.honours_teams:
            raise ValueError(f"{type(query).__name__} answers only for the whole fleet.")
        intervals = query.usage_needed(self)
        if intervals is None:
            return self.snapshots.open_as_stored()
        return self.snapshots.open_metered(self.settings, intervals, self.progress)

    def interval(self, period: Period) -> Interval:
        """Returns the period's start and end, which must be whole hours."""
        interval = periods.resolve(period, self.settings.zone, self.now_ms)
        periods.require_whole_hours(interval, self.settings.zone)
        return interval

    def pricing(self, model: BillingModel | None = None, rate: Decimal | None = None) -> Pricing:
        billing = self.settings.billing
        # Naming the model that is in force anyway changes nothing, and must not keep results from being shared.
        is_in_force = model == billing.model and not billing.change
        return Pricing(self.settings, None if is_in_force else model, rate, self.now_ms)

    def scoped_filter(self, where: Conditions) -> Filter:
        """Returns a filter that lets through what meets the conditions and belongs to the caller's teams."""
        return team_scope.within_teams(where.to_filter(), self.teams)

    @property
    def only_team(self) -> str:
        """The team that a query about one team is asked for."""
        if self.teams is None or len(self.teams) != 1:
            raise ValueError("This query is about one team, which must be the caller's whole scope.")
        return min(self.teams)

    def includes_team(self, team: str | None) -> bool:
        return self.teams is None or team in self.teams

    def fleet_biller(self, snapshot: Snapshot, pricing: Pricing) -> Biller:
        return Biller(snapshot, pricing, self.shared_results(snapshot))

    def scoped_biller(self, snapshot: Snapshot, pricing: Pricing, filter_keys: Sequence[str] = ()) -> Biller:
        """Returns a biller that reads in detail only the rows of the caller's teams."""
        return Biller(snapshot, pricing, self.shared_results(snapshot), self.teams, filter_keys)

    def shared_results(self, snapshot: Snapshot) -> SharedResults | None:
        """Returns where the service keeps the fleet-wide work on this snapshot. A command shares nothing."""
        if self.service is None:
            return None
        data_version = revision_of(snapshot), times.hour_end_ms(self.now_ms, self.settings.zone)
        return SharedResults(self.service.cache, self.service.settings_version, data_version)

    def require_few_groups(
        self, snapshot: Snapshot, during: Interval, keys: Iterable[str], rows: RowFilter | None = None
    ) -> None:
        """Refuses a grouping that is too fine for the service. A command may take all the memory that it likes."""
        if self.service is not None:
            team_scope.require_few_groups(snapshot, self.settings, during, keys, rows or {})
