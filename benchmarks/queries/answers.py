"""Commands and whole pages, each against DuckDB alone, which sums the same hourly files in a fresh process."""

import json
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np

from benchmarks.fleets.large_fleet import GPUS, START, team_name
from benchmarks.fleets.large_ledger import FLEET, MONTH, MONTH_DAYS, POOL, SETTINGS, held_by_team, large_copy
from benchmarks.fleets.large_repeats import repeated_ledger
from benchmarks.fleets.large_truth import require_true_peak, require_true_waste
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import require_close
from benchmarks.harness.commands import run_bare_query, run_on
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Comparison, Row, megabytes, seconds
from benchmarks.pages.service import serving
from gpuledger import Ledger, Period
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS
from gpuledger.ledger.store import Store

TITLE = f"{FLEET}, against DuckDB alone"
_LARGEST_TEAM = team_name(0)
# The first is the case of a label that only namespaces have. The others are looked up for each of 100,000 jobs.
_RULES = {
    "a label that no job has": '{ "label:owner" = "apollo" }',
    "a label of every job": '{ "label:project" = "project-1*" }',
    "the job's name": '{ job_name = "train-1*" }',
}
_PROJECTS = 50
_PAGE_MONTHS = 3
_PAGES = ("/usage", "/", f"/team?team={_LARGEST_TEAM}", "/capacity", "/waste")
_PAGE_LIMIT = 2


class _Case(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    limit: float
    column: str = "account"
    """What the baseline groups by. Each team has one account."""
    rule: str | None = None
    most_bytes: int | None = None


_REPORT, _CSV = ("report", "--month", MONTH), ("--format", "csv")
_CASES = (
    _Case(f"A month of {GPUS:,} GPUs by team", _REPORT, 2),
    _Case("By `workload`, as CSV", (*_REPORT, "--by", "workload", *_CSV), 4, "workload", most_bytes=500_000_000),
    _Case("By `gpu`", (*_REPORT, "--by", "gpu"), 4, "gpu", most_bytes=500_000_000),
    _Case("By `hour`", (*_REPORT, "--by", "hour"), 4, "hour_ms", most_bytes=500_000_000),
    *(_Case(f"With a team rule on {rule}: report", _REPORT, 4, rule=rule) for rule in _RULES),
    *(_Case(f"With a team rule on {rule}: statement", ("statement", MONTH), 6, rule=rule) for rule in _RULES),
    _Case("`capacity`", ("capacity", "--month", MONTH), 4),
    _Case("`waste`", ("waste", "--month", MONTH), 4),
    _Case("The largest team's `waste`", ("waste", "--month", MONTH, "--where", f"team={_LARGEST_TEAM}"), 4),
    _Case("`explain` of that team", ("explain", "--team", _LARGEST_TEAM, "--month", MONTH), 4),
)


def measure(bench: Bench) -> list[Row | Comparison]:
    with large_copy() as (folder, config):
        _label_jobs(folder)
        _require_true_reports(folder, config)
        require_true_peak(Ledger(folder, config=config))
        require_true_waste(Ledger(folder, config=config))
        rows = [row for case in _CASES for row in _measure_command(bench, case, folder, config)]
    with large_copy(repeated_ledger(_PAGE_MONTHS)) as (folder, config):
        return [*rows, *_measure_pages(bench, folder, config)]


def _measure_command(bench: Bench, case: _Case, folder: Path, config: Path) -> Iterator[Row | Comparison]:
    own = _with_rule(config, case.rule) if case.rule else config
    costs, baselines = bench.interleaved(
        {
            case.name: partial(run_on, folder, own, *case.arguments),
            "DuckDB": partial(run_bare_query, folder, case.column),
        }
    )
    taken, bare = ([cost.seconds for cost in some] for some in (costs, baselines))
    peak_bytes = max(cost.peak_bytes for cost in costs)
    yield Comparison(case.name, taken, "DuckDB alone", bare, case.limit, peak_bytes, case.most_bytes)
    yield Row(f"{case.name}: CPU time", seconds([cost.cpu_seconds for cost in costs]))


def _measure_pages(bench: Bench, folder: Path, config: Path) -> Iterator[Row | Comparison]:
    days = _PAGE_MONTHS * MONTH_DAYS
    token = Ledger(folder, config=config).create_token(admin=True)[1]
    # Each view leaves out one more hour at both ends, so none finds another's period worked out.
    hours_left_out = iter(range(1, 24 * MONTH_DAYS))

    with serving(folder, config) as service:
        service.logged(r"views are ready, after (\d+) s")

        def view(path: str) -> float:
            hours = np.timedelta64(next(hours_left_out), "h")
            period = {"from": f"{START + hours}Z", "to": f"{START + np.timedelta64(days, 'D') - hours}Z"}
            seen = service.view(token, f"{path}{'&' if '?' in path else '?'}{urlencode(period)}")
            if seen.failed:
                raise BenchmarkError(f"{path} failed:\n{service.log.read_text()[-2000:]}")
            return seen.whole_seconds or seen.first_seconds

        tasks = {path: partial(view, path) for path in _PAGES}
        bare, *pages = bench.interleaved({"DuckDB": lambda: run_bare_query(folder, "account").seconds, **tasks})
        peak_bytes = service.peak_bytes()
    for path, taken in zip(_PAGES, pages, strict=True):
        work = f"The whole page `{path.partition('?')[0]}`, for a new period of {days} days"
        yield Comparison(work, taken, f"DuckDB alone, over {days} days", bare, _PAGE_LIMIT)
    yield Row("The service's peak memory", megabytes([peak_bytes]))


def _label_jobs(folder: Path) -> None:
    """Gives each job a project, as if the exporter's series had carried that label."""
    with Store(folder).write() as transaction:
        for index in map(transaction.index, transaction.catalog.clusters()):
            rows = index.workloads_during((BEGINNING_MS, FOREVER_MS))
            projects = (json.dumps({"project": f"project-{int(row.workload) % _PROJECTS}"}) for row in rows)
            labelled = [row._replace(labels=labels) for row, labels in zip(rows, projects, strict=True)]
            index.save_workloads({(row.namespace, row.workload) for row in rows}, labelled)


def _with_rule(config: Path, rule: str) -> Path:
    path = config.with_name("with-a-rule.toml")
    path.write_text(SETTINGS.replace("[[team]]", f'[[team]]\nname = "moved"\nmatch = {_RULES[rule]}\n\n[[team]]', 1))
    return path


def _require_true_reports(folder: Path, config: Path) -> None:
    """However the month is grouped and whoever pays, it has the fleet's held hours, and the pool is spent exactly."""
    true_hours = {"all teams": sum(held_by_team().values())}
    for by, rule in [*((by, None) for by in ("workload", "gpu", "hour")), *(("team", rule) for rule in _RULES)]:
        own = _with_rule(config, rule) if rule else config
        rows = Ledger(folder, config=own).report(Period(month=MONTH), by=by).rows
        require_close(f"The report by {by}", {"all teams": sum(row["held_gpu_hours"] for row in rows)}, true_hours)
        if sum(row["cost"] for row in rows) != Decimal(POOL):
            raise BenchmarkError(f"The report by {by} does not add up to the pool of {POOL}.")
