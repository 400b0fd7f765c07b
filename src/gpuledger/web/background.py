"""The service's background tasks: they run the schedule, take up new settings, and keep a large ledger's usual answers
in the cache.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from gpuledger.core.errors import GpuLedgerError
from gpuledger.web import limits, memory
from gpuledger.web.auth.access import Caller
from gpuledger.web.pages.rendering import compile_templates
from gpuledger.web.state import AppState
from gpuledger.web.views import Views

_log = logging.getLogger("gpuledger.service")
_TICK_SECONDS = 2
# A table of teams can change while the settings file that names it does not.
_REREAD_SECONDS = 60
# A service that is never idle still collects its garbage this often.
_COLLECT_SECONDS = 10
# Answers are renewed well before they become too stale to show.
_WARM_SECONDS = limits.STALE_SECONDS // 4
_DAYS_KEPT_WARM = 92
_WARMER = Caller(limits.BACKGROUND, "finance", (), "open")


class BackgroundTasks:
    def __init__(self, app_state: AppState) -> None:
        self._app_state, self._stopping = app_state, threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="gpuledger-settings", daemon=True)

    def start(self) -> None:
        self._app_state.run.start()
        self._watcher.start()
        threading.Thread(target=self._warm, name="gpuledger-warm", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        self._app_state.cache.close()
        self._watcher.join(_TICK_SECONDS)
        self._app_state.run.stop()

    def _watch(self) -> None:
        """Takes up changed settings, and gives memory back once queries have stopped."""
        read_at, collected_at, had_worked = time.monotonic(), time.monotonic(), False
        while not self._stopping.wait(_TICK_SECONDS):
            if time.monotonic() - read_at > _REREAD_SECONDS:
                read_at = time.monotonic()
                _attempt(self._app_state.reread_settings)
            _attempt(self._app_state.begin_request)
            _attempt(self._app_state.renew_run)
            # Collecting stops every thread, and takes longest while a query's objects are alive.
            if not self._app_state.cache.is_idle and time.monotonic() - collected_at < _COLLECT_SECONDS:
                continue
            collected_at = time.monotonic()
            has_worked, self._app_state.cache.has_garbage = self._app_state.cache.has_garbage, False
            if has_worked or had_worked:
                memory.release(to_system=not has_worked)
            had_worked = has_worked

    def _warm(self) -> None:
        """Computes the usual answers of a large ledger, again after each decision and at regular times."""
        warmed: object = None
        warmed_at = 0.0

        def warm_if_due() -> None:
            nonlocal warmed, warmed_at
            request_state = self._app_state.begin_request()
            revision, newest = request_state.revision, Views(self._app_state, request_state, _WARMER).default_period
            books = self._app_state.served.settings_version, revision.decisions, newest
            is_due = books != warmed or time.monotonic() - warmed_at > _WARM_SECONDS
            if is_due and revision.usage_rows >= limits.LARGE_LEDGER_ROWS:
                warmed = books
                self._warm_once()
                warmed_at = time.monotonic()

        while not self._stopping.is_set():
            _attempt(warm_if_due)
            self._stopping.wait(_TICK_SECONDS)

    def _warm_once(self) -> None:
        started = time.monotonic()
        compile_templates()
        for ask in usual_views(lambda: Views(self._app_state, self._app_state.begin_request(), _WARMER, fresh=True)):
            # People's own queries go first.
            while not self._app_state.cache.is_idle and not self._stopping.wait(0.1):
                pass
            if self._stopping.is_set():
                return
            _attempt(ask)
        _log.info("The usual views are ready, after %.0f s.", time.monotonic() - started)


def usual_views(views: Callable[[], Views]) -> Iterator[Callable[[], object]]:
    """Yields the requests that pages make when no period is chosen, and whose answers all teams share.

    Those that most pages need come first.
    """

    def of_fleet(by: str) -> object:
        return views().report(by=by, with_checks=by in ("team", "day"))

    teams = views().teams()
    yield from (partial(of_fleet, by) for by in ("team", "cluster,gpu_model", "gpu_model", "day,team", "day"))
    yield lambda: [views().queue(team=team) for team in teams[:1]]
    # Any longer period is made of these months, and finds their rollups in memory.
    yield lambda: views().report(views().last_days(_DAYS_KEPT_WARM))
    yield lambda: views().budget(views().default_period.month)
    yield lambda: views().data_health()
    yield lambda: views().compare()
    yield lambda: views().waste()
    yield lambda: views().capacity()
    yield lambda: [views().statement(one.month) for one in views().months()[-2:]]


def _attempt(work: Callable[[], object]) -> None:
    """Does the work, and only logs a failure. A request that needs the same thing will say what is wrong with it."""
    try:
        work()
    except GpuLedgerError as error:
        _log.debug("%s", error)
    except Exception:  # noqa: BLE001 - logged
        _log.exception("Background work failed, and will be tried again.")
