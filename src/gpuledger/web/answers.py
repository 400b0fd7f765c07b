"""Gets one request's answers from the cache, and decides when an older answer will do."""

import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gpuledger.analysis.usage.team_scope import Teams
from gpuledger.api.queries.context import Query
from gpuledger.api.served_ledger import RequestState, ServedLedger
from gpuledger.core import times
from gpuledger.core.result_cache import CachedResult
from gpuledger.web import limits
from gpuledger.web.cache import Cache, CachePolicy, Work
from gpuledger.web.errors import NotReady

T = TypeVar("T")
# Cutting a result smaller than this again costs less than keeping its cuts.
_SMALL_BYTES = 100_000


class Answers:
    """The cached answers as one request sees them. It checks no rights: `Views` says which teams each is for."""

    def __init__(self, ledger: ServedLedger, cache: Cache, state: RequestState, asker: str, fresh: bool) -> None:
        self.is_stale = state.has_stale_settings
        self._ledger, self._cache, self._asker = ledger, cache, asker
        # After a decision, such as a credit, no older answer will do. After an ingest, or an hour later, one may.
        self._books = ledger.settings_version, state.revision.decisions
        self._version = state.revision.data, times.hour_end_ms(ledger.now_ms(), ledger.settings.zone)
        self._is_large_ledger = state.revision.usage_rows >= limits.LARGE_LEDGER_ROWS
        self._policy = CachePolicy(limits.STALE_SECONDS if self._is_large_ledger and not fresh else 0)
        if state.is_ingesting:
            # Each window that is committed would outdate the new answers again.
            self._policy = self._policy._replace(renew_seconds=limits.RENEW_SECONDS)
        self._began = time.monotonic()

    def if_ready(self, ask: Callable[[], T]) -> T | None:
        """Returns what `ask` gives, or None if a large ledger cannot give it before the page is due."""
        policy = self._policy
        if self._is_large_ledger:
            self._policy = policy._replace(deadline=self._began + limits.PAGE_SECONDS)
        try:
            return ask()
        except NotReady:
            return None
        finally:
            self._policy = policy

    def ask(self, query: Query[T], teams: Teams, *, is_large: bool = False) -> T:
        value: T = self.cached(query, teams, is_large=is_large).value()
        return value

    def ask_afresh(self, query: Query[T]) -> T:
        """Answers a query about the whole fleet from the newest data, however long that takes."""
        policy, self._policy = self._policy, CachePolicy(0)
        try:
            return self.ask(query, None)
        finally:
            self._policy = policy

    def cached(
        self, query: Query[Any], teams: Teams, *, is_large: bool = False, version: Hashable = None
    ) -> CachedResult:
        """Returns the answer as the cache holds it. An answer that new data cannot change is given a `version`."""
        # The key is the whole question, scope included, so that no caller can be given another's answer.
        key, version = (self._books, query, teams), version or self._version
        work = Work(lambda: self._ledger.ask(query, teams), is_large and self._is_large_ledger)
        result = self._cache.answer(key, version, work, self._asker, self._policy)
        self.is_stale |= result.version != version
        return result

    def ask_catalog(self, query: Query[T]) -> T:
        """Answers a quick query in this thread, without waiting for a slot."""
        result = self._cache.results.get((self._books, query), self._version, lambda: self._ledger.ask(query, None))
        value: T = result.value()
        return value

    def derive(self, source: CachedResult, which: Hashable, compute: Callable[[], object]) -> CachedResult:
        """Caches what is computed from another result. `which` must say all that it depends on beyond that result."""
        return self._cache.results.get((source.key, which), source.version, compute)

    def derive_in_slot(
        self, source: CachedResult, which: Hashable, compute: Callable[[], object], *, may_be_stale: bool
    ) -> CachedResult:
        """Does what `derive` does, for work that is heavy enough to wait for a slot."""
        policy = self._policy if may_be_stale else None
        result = self._cache.answer((source.key, which), source.version, Work(compute), self._asker, policy)
        self.is_stale |= result.version != source.version
        return result

    def cut(self, whole: CachedResult, which: Hashable, cut: Callable[[Any], T]) -> T:
        """Returns a part of a result, such as a page of its rows. `which` must say all that `cut` depends on."""
        if len(whole.parts[None]) < _SMALL_BYTES:
            return cut(whole.value())
        value: T = self.derive(whole, which, lambda: cut(whole.value())).value()
        return value
