"""What the service needs of a ledger beyond the public API. This module is not public."""

from collections.abc import Sequence
from dataclasses import replace
from io import BytesIO
from typing import NamedTuple

from gpuledger.analysis.usage.team_scope import Teams
from gpuledger.api import Ledger
from gpuledger.api.queries.changes import WorkloadCostsQuery
from gpuledger.api.queries.context import Query, Service, T
from gpuledger.books.exports.html.statement_page import statement_html
from gpuledger.books.workload_costs import add_spenders, teams_on, workloads_on
from gpuledger.core.period import Period
from gpuledger.core.result_cache import ResultCache
from gpuledger.core.times import Interval
from gpuledger.ledger import tokens
from gpuledger.ledger.catalog.revision import Revision, revision_of
from gpuledger.ledger.query.rollup_cache import ROLLUP_CACHE
from gpuledger.ledger.settings_history import require_same_books
from gpuledger.model.results.service import Token
from gpuledger.model.results.statements import Statement
from gpuledger.model.results.workload_costs import WorkloadCosts


def cache_rollups(most_bytes: int) -> None:
    """Keeps the rollups that are read in memory, for all of this process's queries."""
    ROLLUP_CACHE.resize(most_bytes)


class RequestState(NamedTuple):
    """What each request has to know of the ledger as it is now."""

    revision: Revision
    has_tokens: bool
    tokens: list[Token | None]
    """For each hash that was asked about, its token if that is active."""
    has_stale_settings: bool = False
    """Whether the settings have changed, and the request could not wait until the new ones were in force."""
    is_ingesting: bool = False
    """Whether this process's schedule is in the middle of a source's round."""


class ServedLedger:
    """A ledger under one reading of its settings. When the settings change, the service makes another."""

    def __init__(self, ledger: Ledger, cache: ResultCache, settings_version: int) -> None:
        self.ledger = ledger._reopen()
        self.settings, self.settings_file = self.ledger._settings, self.ledger._file
        self.settings_version = settings_version
        self._service = Service(cache, settings_version)

    def ask(self, query: Query[T], teams: Teams) -> T:
        return replace(self.ledger._query_context(teams), service=self._service).ask(query)

    def now_ms(self) -> int:
        return self.ledger._clock.now_ms()

    def interval(self, period: Period) -> Interval:
        return self.ledger._whole_hours(period)

    def apply_settings(self) -> None:
        """Makes the file's settings the ledger's own, once. On a ledger that is read-only they stay a what-if."""
        self.ledger._apply_settings_once()
        # The ledger itself refuses some settings, such as another currency once a month is closed.
        with self.ledger._store.read() as snapshot:
            require_same_books(snapshot.records, self.settings)

    def read_request_state(self, token_hashes: Sequence[str] = ()) -> RequestState:
        with self.ledger._store.read() as snapshot:
            active = [tokens.active(snapshot, hashed, self.now_ms()) for hashed in token_hashes]
            return RequestState(revision_of(snapshot), tokens.any_made(snapshot), active)

    def render_statement(self, statement: Statement, kind: str, view: str | None) -> bytes:
        """Returns the statement as a file: a page, or one of the kinds of export."""
        # Only a team's own page lists users and jobs, and a closed statement has them already.
        lacks_spenders = kind == "html" and statement.status == "open" and statement.team is not None
        has_workloads = kind == "xlsx" or view == "workloads" or lacks_spenders
        workloads = [self._workloads_on(statement)] if has_workloads else []
        if kind == "html":
            statement = add_spenders(statement, workloads[0]) if workloads else statement
            return statement_html(statement).encode()
        file = BytesIO()
        self.ledger._write(kind, file, [statement], view, workloads)
        return file.getvalue()

    def _workloads_on(self, statement: Statement) -> WorkloadCosts:
        return workloads_on(statement, self.ask(WorkloadCostsQuery(statement.month), teams_on(statement)))

    def certification_metrics(self, is_leader: bool) -> bytes:
        return self.ledger._readiness_metrics(is_leader)
