"""The service on a large ledger: its pages cold and warm, and 50 users beside an ingest.

A page goes out without its slow sections, which the browser then loads. The times of both are given.
"""

import html
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import httpx
import numpy as np

from benchmarks.fleets import large_fleet
from benchmarks.fleets.large_fleet import TEAMS, team_name
from benchmarks.fleets.large_ledger import FLEET, MONTH_DAYS, held_by_team, large_copy, period
from benchmarks.fleets.large_repeats import repeated_ledger
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import require_close
from benchmarks.harness.commands import run_on
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.progress import say
from benchmarks.harness.table import Row, megabytes, seconds
from gpuledger import Ledger

_MONTHS = 3
DAYS = _MONTHS * MONTH_DAYS
TITLE = f"{FLEET}, {DAYS} days, through the service"
_USERS, _ROUNDS = 50, 20
_COLD_DAYS = (89, 60, 30, 14, 7, 1)
_THINKING_SECONDS = 2
_LIMIT_SECONDS, _LIMIT_BYTES = 0.5, 10**9
_WAIT_SECONDS = 300
PENDING = re.compile(r'class="empty pending".*?href="(.*?)"')
FLEET_PAGES = ("/", "/capacity", "/waste", "/statements", "/data-health")
TEAM_PAGES = ("/team", "/waste", "/statements", "/usage", "/data-health")


class _View(NamedTuple):
    first_seconds: float
    whole_seconds: float | None
    """Until the last section came, if any came late."""
    failed: bool


@dataclass(frozen=True)
class Service:
    process: subprocess.Popen
    log: Path
    client: httpx.Client

    def logged(self, pattern: str) -> str:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not (match := re.search(pattern, self.log.read_text())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError(f"The service never said {pattern!r}:\n{self.log.read_text()}")
            time.sleep(0.2)
        return match[1]

    def get(self, token: str, path: str) -> httpx.Response:
        return self.client.get(path, headers={"Authorization": f"Bearer {token}"})

    def view(self, token: str, path: str) -> _View:
        """As a browser does it."""
        first = self.get(token, path)
        rest = self.get(token, html.unescape(link[1])) if (link := PENDING.search(first.text)) else None
        whole_seconds = (first.elapsed + rest.elapsed).total_seconds() if rest else None
        last = rest or first
        return _View(
            first.elapsed.total_seconds(), whole_seconds, last.status_code != 200 or bool(PENDING.search(last.text))
        )

    def rows(self, measure: str, pages: Sequence[tuple[str, str]]) -> list[Row]:
        say(measure)
        views = [self.view(*page) for page in pages]
        if failed := [path for (_, path), view in zip(pages, views, strict=True) if view.failed]:
            raise BenchmarkError(f"{failed[0]} failed:\n{self.log.read_text()[-2000:]}")
        return _rows(measure, views)

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def measure(bench: Bench) -> list[Row]:
    with large_copy(repeated_ledger(_MONTHS)) as (folder, config):
        return measure_on(folder, config, DAYS)


def measure_on(folder: Path, config: Path, days: int) -> list[Row]:
    ledger = Ledger(folder, config=config)
    admin = ledger.create_token(admin=True)[1]
    tenants = [ledger.create_token(team=team_name(n * TEAMS // _USERS))[1] for n in range(_USERS)]
    with serving(folder, config) as service:
        say("Waiting for the service to prepare its usual views")
        ready = float(service.logged(r"views are ready, after (\d+) s"))
        rows = [Row("Preparing the usual views, in the background", seconds([ready]))]
        rows += service.rows("Baseline: `/healthz`", [(admin, "/healthz")] * _ROUNDS)
        rows += service.rows("Cold: the fleet's pages of the newest month", [(admin, path) for path in FLEET_PAGES])
        for path in TEAM_PAGES:
            rows += service.rows(f"Cold: each tenant's `{path}`, newest month", [(token, path) for token in tenants])
        rows += _cold(service, admin, tenants, days)
        again = [*((admin, path) for path in FLEET_PAGES), *((tenants[0], path) for path in TEAM_PAGES)]
        rows += service.rows("Warm: any page again", again * 5)
        _require_true_hours(service, admin, days)
        rows += _crowd(service, admin, tenants, _more_telemetry(folder, days), folder, config)
        peak = service.peak_bytes()
    return [*rows, Row("Peak memory of the service", megabytes([peak]), "under 1 GB", peak < _LIMIT_BYTES)]


def _cold(service: Service, admin: str, tenants: list[str], days: int) -> Iterator[Row]:
    """Pages that nobody has asked for. No two kinds have a period in common, so none finds another's work done."""

    def periods(kind: int) -> list[str]:
        end = large_fleet.START + np.timedelta64(24 * days - kind, "h")
        lengths = (np.timedelta64(min(length, days - 1), "D") for length in _COLD_DAYS)
        return [urlencode({"from": f"{end - length}Z", "to": f"{end}Z"}) for length in lengths]

    chance, span = random.Random(0), f"of {_COLD_DAYS[-1]} to {min(_COLD_DAYS[0], days - 1)} days"
    # The first tenant is the largest.
    own = [(token, f"/team?{one}") for token, one in zip(tenants[::8], periods(0), strict=False)]
    yield from service.rows(f"Cold: `/team`, new periods {span}", own)
    others = [(token, f"/team?{chance.choice(periods(0))}") for token in tenants[1::4]]
    yield from service.rows("Cold: `/team` of other teams, for those periods", others)
    for kind, (path, step) in enumerate((("/", 1), ("/usage", 1), ("/capacity", 2), ("/waste", 4)), 1):
        pages = [(admin, f"{path}?{one}") for one in periods(kind)[::step]]
        yield from service.rows(f"Cold: the fleet's `{path}`, new periods {span}", pages)
    nodes = chance.sample(range(large_fleet.NODES), 3 * len(_COLD_DAYS))
    pages = [(admin, f"/node?name=gpu{node:03}&{one}") for node, one in zip(nodes, periods(5) * 3, strict=True)]
    yield from service.rows(f"Cold: `/node`, periods {span}", pages)
    jobs, lines = [], []
    for token in tenants[::3]:
        found = service.get(token, "/api/v1/report?by=workload&" + chance.choice(periods(0))).json()["rows"]
        jobs.append((token, f"/workload?name={chance.choice(found)['workload']}"))
        lines.append((token, re.findall(r'href="(/explain.*?)"', service.get(token, "/statements?wait=1").text)[0]))
    yield from service.rows("Cold: `/workload`", jobs)
    yield from service.rows("Cold: `/explain`", lines[::4])
    yield from service.rows("Cold: every workload of the fleet's newest month", [(admin, "/usage?by=workload")])


def _require_true_hours(service: Service, admin: str, days: int) -> None:
    report = service.get(
        admin, "/api/v1/report?" + urlencode(dict(zip(("from", "to"), period(days), strict=True)))
    ).json()
    true_hours = {team: hours * days / MONTH_DAYS for team, hours in held_by_team().items()}
    require_close("The API's report", {row["team"]: row["held_gpu_hours"] for row in report["rows"]}, true_hours)


def _more_telemetry(folder: Path, days: int) -> Path:
    """The last day of a second cluster, as large as the first."""
    reply = large_fleet.telemetry_reply(large_fleet.jobs_of(days), days - 1)
    (path := folder.with_name("annex.json")).write_bytes(reply.replace(b'"hpc"', b'"annex"'))
    return path


def _crowd(service: Service, admin: str, tenants: list[str], reply: Path, folder: Path, config: Path) -> list[Row]:
    say(f"{_USERS} users beside an ingest")
    with ThreadPoolExecutor(_USERS + 1) as pool:
        ingest = pool.submit(run_on, folder, config, "ingest", reply, "--cluster", "annex")

        def browse(user: int) -> list[_View]:
            chance, seen = random.Random(user), []
            token, pages = (tenants[user], TEAM_PAGES) if user % 10 else (admin, FLEET_PAGES)
            # A few more once it is done, since that is when every answer has gone out of date.
            left = 5
            while (left := left - ingest.done()) >= 0:
                time.sleep(chance.uniform(0, 2 * _THINKING_SECONDS))
                seen.append(service.view(token, chance.choice(pages)))
            return seen

        views = [view for seen in pool.map(browse, range(_USERS)) for view in seen]
        ingest.result()
    errors = sum(view.failed for view in views)
    crowd = f"{_USERS} users, a page every {_THINKING_SECONDS} s each, beside an ingest"
    return [*_rows(crowd, views), Row("Their errors", f"{errors} of {len(views):,}", "none", not errors)]


def _rows(measure: str, views: Sequence[_View]) -> list[Row]:
    def p95_row(name: str, values: list[float]) -> Row:
        p95 = float(np.percentile(values, 95))
        value = f"{seconds([p95])}; median {seconds([float(np.median(values))])}"
        return Row(name, value, "under 500 ms", p95 < _LIMIT_SECONDS)

    rows = [p95_row(f"{measure}: p95 of {len(views)}", [view.first_seconds for view in views])]
    if late := sum(view.whole_seconds is not None for view in views):
        wholes = [view.whole_seconds or view.first_seconds for view in views]
        rows.append(p95_row(f"The same with all sections, which came late in {late}", wholes))
    return rows


@contextmanager
def serving(folder: Path, config: Path) -> Iterator[Service]:
    log = folder.with_name("service.log")
    command = [sys.executable, "-m", "gpuledger", "serve", "--listen", "127.0.0.1:0"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GPULEDGER_")}
    with (
        log.open("w") as output,
        subprocess.Popen([*command, "--ledger", folder, "--config", config], stderr=output, env=environment) as process,
        httpx.Client(timeout=_WAIT_SECONDS, limits=httpx.Limits(keepalive_expiry=1), trust_env=False) as client,
    ):
        try:
            service = Service(process, log, client)
            client.base_url = service.logged(r" at (http\S+)")
            yield service
        finally:
            process.terminate()
