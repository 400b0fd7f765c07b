"""Pages while the service's schedule ingests a day from Prometheus, against the same pages when it is quiet."""

import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.fleets.large_fleet import TEAMS, team_name
from benchmarks.fleets.large_ledger import FLEET, MONTH_DAYS, SETTINGS, large_copy
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.commands import cpu_seconds_of
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.progress import say
from benchmarks.harness.table import Comparison, Row, seconds
from benchmarks.pages.service import FLEET_PAGES, TEAM_PAGES, Service, serving
from gpuledger import Ledger

TITLE = f"{FLEET}, {MONTH_DAYS} days, through the service"
_USERS, _THINKING_SECONDS = 50, 2
_QUIET_SECONDS, _LONGEST_INGEST_SECONDS = 15, 600

# A user's token, and the pages that the user looks at.
_User = tuple[str, tuple[str, ...]]


class _Browsing(NamedTuple):
    page_seconds: list[float]
    """How long each page took, with all of its sections."""
    cpu_seconds: float
    """What the service's own process used meanwhile."""

    @property
    def p95_seconds(self) -> float:
        return float(np.percentile(self.page_seconds, 95))


def measure(bench: Bench) -> list[Row | Comparison]:
    dataset = bench.datasets["ingest"]
    last_hour = dataset.spec.start + timedelta(hours=dataset.spec.hours - 1)
    with served(dataset) as server, large_copy() as (folder, config):
        look_back_hours = (datetime.now(UTC) - dataset.spec.start) // timedelta(hours=1)
        source = f'[[source]]\nurl = "{server.url}"\ncluster = "annex"\ntimeout = "10m"\n'
        config.write_text(f'{SETTINGS}\n[schedule]\nlook_back = "{look_back_hours}h"\n{source}')
        ledger = Ledger(folder, config=config)
        users = _make_users(ledger)
        _lower_priority(server.pid)
        with _paused(server.pid) as resume, serving(folder, config) as service:
            say("Waiting for the service's usual views, and looking at each page once")
            service.logged(r"views are ready, after (\d+) s")
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(lambda user: [service.view(user[0], page) for page in user[1]], dict.fromkeys(users)))
            say("Browsing while it is quiet")
            began = time.monotonic()
            quiet = _browse(service, users, lambda: time.monotonic() - began > _QUIET_SECONDS)
            say("Browsing beside the ingest")
            began, earlier = time.monotonic(), len(ledger.ingests())
            resume()

            def has_ingested() -> bool:
                if time.monotonic() - began > _LONGEST_INGEST_SECONDS:
                    raise BenchmarkError(f"The ingest did not finish:\n{service.log.read_text()[-2000:]}")
                return any(ingest.end > last_hour for ingest in ledger.ingests()[earlier:])

            beside = _browse(service, users, has_ingested)
            took = time.monotonic() - began
    return [
        _describe(f"{_USERS} users, a page every {_THINKING_SECONDS} s each, when quiet", quiet),
        _describe(f"The same beside an ingest of {dataset}", beside),
        Comparison("Pages beside an ingest, p95", [beside.p95_seconds], "The same when quiet", [quiet.p95_seconds], 2),
        Row("The ingest", seconds([took])),
    ]


def _make_users(ledger: Ledger) -> list[_User]:
    """One user in ten is an admin, and each of the others is of another team."""
    admin = ledger.create_token(admin=True)[1], FLEET_PAGES
    return [
        (ledger.create_token(team=team_name(number * TEAMS // _USERS))[1], TEAM_PAGES) if number % 10 else admin
        for number in range(_USERS)
    ]


def _lower_priority(pid: int) -> None:
    """A site's Prometheus has a machine of its own, so here it gets only the time that the pages leave."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.setpriority(os.PRIO_PROCESS, int(thread.name), 10)


@contextmanager
def _paused(pid: int) -> Iterator[Callable[[], None]]:
    """Holds the schedule's first round at its first request, and yields the function that lets it go on."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield lambda: os.kill(pid, signal.SIGCONT)
    finally:
        os.kill(pid, signal.SIGCONT)


def _browse(service: Service, users: list[_User], is_over: Callable[[], bool]) -> _Browsing:
    is_stopping, cpu_seconds = False, cpu_seconds_of(service.process.pid)

    def browse(number: int) -> list[float]:
        (token, pages), chance, taken = users[number], random.Random(number), []
        while time.sleep(chance.uniform(0, 2 * _THINKING_SECONDS)) or not is_stopping:
            view = service.view(token, page := chance.choice(pages))
            if view.failed:
                raise BenchmarkError(f"{page} failed:\n{service.log.read_text()[-2000:]}")
            taken.append(view.whole_seconds or view.first_seconds)
        return taken

    with ThreadPoolExecutor(len(users)) as pool:
        results = pool.map(browse, range(len(users)))
        try:
            while not is_over():
                time.sleep(0.5)
        finally:
            is_stopping = True
        page_seconds = [one for taken in results for one in taken]
    return _Browsing(page_seconds, cpu_seconds_of(service.process.pid) - cpu_seconds)


def _describe(measure: str, browsing: _Browsing) -> Row:
    taken = browsing.page_seconds
    figures = browsing.p95_seconds, float(np.median(taken)), browsing.cpu_seconds / len(taken)
    measure = f"{measure}: p95 of {len(taken)} pages; their median; the service's CPU time for each"
    return Row(measure, "; ".join(seconds([one]) for one in figures))
