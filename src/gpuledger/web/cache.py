"""Schedules the service's queries. Each runs once for all who wait on it, and only a few run at a time."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from gpuledger.core.errors import GpuLedgerError
from gpuledger.core.result_cache import CachedResult, ResultCache
from gpuledger.web import limits, memory
from gpuledger.web.errors import Busy, NotReady, TooMany

_log = logging.getLogger("gpuledger.service")


class CachePolicy(NamedTuple):
    """How old an answer may be, and how long a caller waits for a new one."""

    stale_seconds: float = 0
    """For this long an answer of an older version will do, while a new one is computed in the background."""
    deadline: float | None = None
    """A time of `time.monotonic`. What is not ready by then raises `NotReady`, and large work is not even begun."""
    renew_seconds: float = 0
    """For this long an answer of an older version does not even have a new one computed."""


class Work(NamedTuple):
    do: Callable[[], object]
    is_large: bool = False
    """Large work takes so much memory that only one piece of it runs at a time."""


@dataclass(eq=False)
class _Ticket:
    """A place in the line for a slot."""

    asker: str
    is_large: bool


class Cache:
    """The service's cached results, and the line of the work that is to compute the missing ones."""

    def __init__(self, most_bytes: int = limits.CACHE_BYTES) -> None:
        # A caller chooses the key, which can therefore be as long as a URL.
        self.results = ResultCache(most_bytes, key_bytes=limits.URL_CHARACTERS)
        self._pending: dict[tuple[Hashable, Hashable], Future[CachedResult]] = {}
        self._changed = threading.Condition()
        self._asked, self._waiting, self._running = Counter[str](), Counter[str](), Counter[str]()
        self._served = Counter[str]()
        """For each asker with work under way, a number that is higher the more recently it had a slot."""
        self.has_garbage = False
        self._line: list[_Ticket] = []
        self._runs_large = False
        self._is_closed = False

    @property
    def is_idle(self) -> bool:
        with self._changed:
            return not self._pending

    def answer(
        self, key: Hashable, version: Hashable, work: Work, asker: str, policy: CachePolicy | None = None
    ) -> CachedResult:
        """Returns the cached result, or waits until the work has had a slot and computed it."""
        stale_seconds, deadline, renew_seconds = policy or CachePolicy()
        with self._changed:
            known = self.results.look_up(key, version)
            if known and known.version == version:
                return known
            if known and (age_seconds := time.monotonic() - known.confirmed_at) < stale_seconds:
                is_due = age_seconds >= renew_seconds and not any(own == key for own, _ in self._pending)
                if is_due and self._asked[limits.BACKGROUND] < limits.WAITING:
                    self._start(key, version, work, limits.BACKGROUND)
                return known
            if deadline is not None and (work.is_large or deadline <= time.monotonic()):
                raise NotReady("This is not worked out yet.")
            future = self._pending.get((key, version))
            if self._waiting[asker] >= limits.WAITING or (not future and self._asked[asker] >= limits.WAITING):
                raise TooMany(f"You have {limits.WAITING} queries waiting already. Let them finish.")
            started = future or self._start(key, version, work, asker)
            self._waiting[asker] += 1
            seconds = limits.ANSWER_SECONDS if deadline is None else deadline - time.monotonic()
            has_ended = self._changed.wait_for(lambda: started.done() or self._is_closed, seconds)
            self._waiting -= Counter([asker])
        if not has_ended:
            raise NotReady("This is still being worked out. Ask again in a moment, or for a shorter period.")
        if not started.done():
            raise Busy("The service is stopping.")
        return started.result()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _start(self, key: Hashable, version: Hashable, work: Work, asker: str) -> Future[CachedResult]:
        future = self._pending[key, version] = Future[CachedResult]()
        self._asked[asker] += 1

        def run() -> None:
            try:
                with self._slot(asker, work.is_large):
                    try:
                        future.set_result(self.results.get(key, version, work.do))
                        with self._changed:
                            self._changed.notify_all()
                    finally:
                        # The memory must be free before the next large work begins.
                        if work.is_large:
                            memory.release()
            except Exception as error:  # noqa: BLE001 - raised again in each waiter
                if asker == limits.BACKGROUND and not isinstance(error, GpuLedgerError):
                    _log.exception("A query failed in the background.")
                # An older answer must not hide that there is no longer one.
                self.results.forget(key)
                future.set_exception(error)
            with self._changed:
                del self._pending[key, version]
                self._asked -= Counter([asker])
                if not self._asked[asker]:
                    del self._served[asker]
                self.has_garbage = True
                self._changed.notify_all()

        threading.Thread(target=run, name="gpuledger-query", daemon=True).start()
        return future

    @contextmanager
    def _slot(self, asker: str, is_large: bool) -> Iterator[None]:
        """Waits for a slot. Slots go round the askers, so one asker's long line delays the others by one query."""
        ticket = _Ticket(asker, is_large)
        with self._changed:
            self._line.append(ticket)
            self._changed.wait_for(lambda: self._is_closed or self._is_next(ticket))
            self._line.remove(ticket)
            if self._is_closed:
                raise Busy("The service is stopping.")
            self._running[asker] += 1
            self._served[asker] = max(self._served.values(), default=0) + 1
            self._runs_large |= is_large
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._running -= Counter([asker])
                self._runs_large &= not is_large
                self._changed.notify_all()

    def _is_next(self, ticket: _Ticket) -> bool:
        ready = [one for one in self._line if self._running[one.asker] < limits.slots_of(one.asker)]
        ready = [one for one in ready if not (one.is_large and self._runs_large)]
        first = min(ready, key=lambda one: (one.asker == limits.BACKGROUND, self._served[one.asker]), default=None)
        return first is ticket and self._running.total() < limits.SLOTS
