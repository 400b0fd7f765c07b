"""The base of every part of `Ledger`: its store, its settings, and how it reads and writes."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Self

from platformdirs import user_data_path

from gpuledger.analysis.usage.team_scope import Teams
from gpuledger.api.queries.catalog import ExtentQuery
from gpuledger.api.queries.context import Query, QueryContext, T
from gpuledger.api.snapshots import Snapshots
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.core import times
from gpuledger.core.clock import DEFAULT_CLOCK, Clock
from gpuledger.core.errors import LedgerError
from gpuledger.core.period import AllData, Period
from gpuledger.core.progress import Progress, quietly
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot, Store, Transaction
from gpuledger.model.settings.schema import BillingModel, Settings
from gpuledger.pipeline.derive.freshness import whole_months
from gpuledger.setup.apply import GivenSettings, apply_file
from gpuledger.setup.load import read_settings

PathLike = str | os.PathLike[str]
_DEFAULT_SETTINGS = Path("gpuledger.toml")


class LedgerBase:
    def __init__(
        self,
        path: PathLike | None = None,
        *,
        config: PathLike | None = None,
        progress: Progress | None = None,
        clock: Clock = DEFAULT_CLOCK,
    ) -> None:
        place = path or os.environ.get("GPULEDGER_LEDGER") or user_data_path("gpuledger")
        self._store = Store(os.fspath(place))
        self._place = os.fspath(place)
        """The folder or the URL as it was given, which may hold a password."""
        self._given = given_settings(config)
        self._snapshots = Snapshots(self._store, self._given)
        self._fixed_settings: Settings | None = None
        self._has_applied = False
        self._progress = progress or quietly
        self._clock = clock

    @property
    def path(self) -> Path | str:
        """The folder, or a shared ledger's URL without its user and password."""
        return self._store.folder or self._store.name

    @property
    def timezone(self) -> str:
        return self._settings.timezone

    @property
    def _settings(self) -> Settings:
        """The settings of the file, or with no file the ledger's own. Asking for them stores nothing."""
        if self._given:
            return self._given.settings
        return self._own_settings() if self._fixed_settings is None else self._fixed_settings

    def _reopen(self) -> Self:
        """Returns a copy that reads the settings again now, and then keeps them. It shares this one's connections."""
        other = copy(self)
        other._given = given_settings(self._file)
        if other._given and self._given:
            other._given = replace(other._given, is_named=self._given.is_named)
        other._fixed_settings = None if other._given else self._own_settings()
        other._snapshots = Snapshots(self._store, other._given)
        other._has_applied, other._progress = False, quietly
        return other

    @property
    def _file(self) -> Path | None:
        return self._given.file if self._given else None

    def _own_settings(self) -> Settings:
        with self._store.read() as snapshot:
            return snapshot.records.current_settings()

    def _apply_settings(self) -> Settings:
        """Makes the file's settings the ledger's own, and returns them. Every call that writes begins with this.

        A ledger that does not exist yet is not created.
        """
        if self._store.exists():
            apply_file(self._store, self._given, self._clock.now_ms())
            self._has_applied = True
        return self._settings

    def _apply_settings_once(self) -> None:
        """Applies the settings unless this object has done so.

        A long-lived process must not keep undoing what others have applied since it started.
        """
        if not self._has_applied and self._store.exists() and self._store.is_writable():
            self._apply_settings()

    @contextmanager
    def _applying_settings(self) -> Iterator[None]:
        """Applies the settings around a call that may create the ledger, which can hold them only once it exists."""
        self._apply_settings()
        try:
            yield
        finally:
            with suppress(LedgerError):
                self._apply_settings_once()

    @contextmanager
    def _writing(self, *intervals: Interval) -> Iterator[Transaction]:
        """Applies the settings, and opens a transaction in which the usage of the intervals is true to them."""
        from gpuledger.pipeline.derive import remeter

        self._require_ledger()
        self._apply_settings()
        with self._store.write() as transaction:
            settings = self._settings
            for months in whole_months(intervals, settings):
                remeter.refresh_in(transaction, months, settings, self._progress)
            yield transaction

    def _ask(self, query: Query[T], team: str | None = None) -> T:
        return self._query_context(None if team is None else frozenset([team])).ask(query)

    def _query_context(self, teams: Teams = None) -> QueryContext:
        return QueryContext(self._snapshots, self._settings, self._clock.now_ms(), self._progress, teams)

    def _metered(self, *intervals: Interval) -> AbstractContextManager[Snapshot]:
        return self._snapshots.open_metered(self._settings, intervals, self._progress)

    def _pricing(self, model: BillingModel | None = None) -> Pricing:
        return self._query_context().pricing(model)

    def _whole_hours(self, period: Period) -> Interval:
        return self._query_context().interval(period)

    def _all_data(self) -> Interval:
        return self._ask(ExtentQuery()).whole_hours

    def _period_or_all(self, period: Period | None) -> Period:
        """Returns the period, or with no period one that covers all that was ingested."""
        if period:
            return period
        start_ms, end_ms = self._all_data()
        return AllData(start=times.to_datetime(start_ms), end=times.to_datetime(end_ms))

    def _require_ledger(self) -> None:
        if not self._store.exists():
            raise LedgerError(f"There is no ledger in {self.path}. Check --ledger, or ingest something first.")

    def _interval(self, period: Period | None) -> Interval:
        """Returns the period's whole hours, or with no period those of all that was ingested."""
        return self._whole_hours(period) if period else self._all_data()


def settings_file(config: PathLike | None) -> Path | None:
    """Returns the settings file: the argument, or else $GPULEDGER_CONFIG, or else `gpuledger.toml` if it exists."""
    if named := config or os.environ.get("GPULEDGER_CONFIG"):
        return Path(named).expanduser()
    return _DEFAULT_SETTINGS if _DEFAULT_SETTINGS.exists() else None


def given_settings(config: PathLike | None) -> GivenSettings | None:
    if (file := settings_file(config)) is None:
        return None
    return GivenSettings(file, read_settings(file), is_named=bool(config or os.environ.get("GPULEDGER_CONFIG")))


def settings_in(config: PathLike | None) -> Settings:
    return read_settings(path) if (path := settings_file(config)) else Settings()
