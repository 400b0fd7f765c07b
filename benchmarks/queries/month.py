"""A month by team, day and GPU model, under each billing model: of the large fleet, and of 25 times that."""

import time
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.fleets.datasets import FULL_NODES
from benchmarks.fleets.large_fleet import GPUS, TEAMS
from benchmarks.fleets.large_ledger import MONTH, POOL, held_by_team, large_copy
from benchmarks.fleets.large_tiles import tiled_ledger
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import require_close
from benchmarks.harness.commands import run_on
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Row, megabytes, ratio, seconds
from gpuledger import Ledger, Period, Report
from gpuledger.core.process import tune_process
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.store import Store
from gpuledger.model.settings.schema import BILLING_MODELS

TITLE = f"a month by team, day and GPU model, with {TEAMS} team rules, rates and a pool"
_BY = "team,day,gpu_model"
_COPIES = 25
# One call is so short that a hiccup would decide it.
_CALLS_A_ROUND = 3


def measure(bench: Bench) -> list[Row]:
    # As the command and the service do.
    tune_process()
    copies = max(2, _COPIES * bench.datasets["report"].spec.nodes // FULL_NODES)
    with large_copy() as (folder, config), large_copy() as (hourly, _):
        with Store(hourly).write() as transaction:
            transaction.catalog.remove_files(transaction.catalog.files(FileKind.ROLLUPS))
        reports = {model: _report(folder, config, model) for model in BILLING_MODELS}
        for model, report in reports.items():
            _require_true(report, 1, from_hours := _report(hourly, config, model))
            if report != from_hours:
                raise BenchmarkError(f"Billed by {model} hours, rollups and hourly rows give different reports.")
        return [*_large(bench, folder, hourly, config), *_tiled(bench, copies, config, reports)]


def _large(bench: Bench, folder: Path, hourly: Path, config: Path) -> Iterator[Row]:
    for model in BILLING_MODELS:
        queries, baselines, commands = bench.interleaved(
            {
                f"{model}, query": partial(_query_seconds, folder, config, model, _CALLS_A_ROUND),
                f"{model}, hourly rows": partial(_query_seconds, hourly, config, model, 1),
                f"{model}, command": partial(run_on, folder, config, *_command(model)),
            }
        )
        yield _timed(f"{GPUS:,} GPUs, {model}: `Ledger.report`, in a warm process", queries, 0.5)
        yield Row("The same from hourly rows", f"{seconds(baselines)}, {ratio(baselines, queries):.1f}x")
        yield _timed("The whole command, which prints a table", [cost.seconds for cost in commands], 1.5)
    for command in (("compare", "--month", MONTH), ("budget", "--month", MONTH), ("statement", MONTH)):
        (costs,) = bench.interleaved({command[0]: partial(run_on, folder, config, *command)})
        yield Row(f"{GPUS:,} GPUs: `gpuledger {command[0]}`", seconds([cost.seconds for cost in costs]))


def _tiled(bench: Bench, copies: int, config: Path, of_one_copy: dict[str, Report]) -> Iterator[Row]:
    folder = tiled_ledger(copies)
    with Store(folder).read() as snapshot:
        rows, jobs = (sum(one.entries for one in snapshot.catalog.files(k)) for k in (FileKind.USAGE, FileKind.JOBS))
    yield Row(f"{copies * GPUS:,} GPUs, tiled from that fleet and not metered", f"{rows:,} hourly rows, {jobs:,} jobs")
    for model in BILLING_MODELS:
        _require_true(_report(folder, config, model), copies, of_one_copy[model])
        queries, commands = bench.interleaved(
            {
                f"tiled, {model}, query": partial(_query_seconds, folder, config, model, 1),
                f"tiled, {model}, command": partial(run_on, folder, config, *_command(model)),
            }
        )
        limit_seconds = 3 if model == "held" else 6
        yield _timed(f"{copies * GPUS:,} GPUs, {model}: `Ledger.report`, in a warm process", queries, limit_seconds)
        yield _timed("The whole command", [cost.seconds for cost in commands], limit_seconds)
        yield Row("Its peak memory", megabytes([cost.peak_bytes for cost in commands]))


def _command(model: str) -> list[str]:
    return ["report", "--month", MONTH, "--by", _BY, "--model", model]


def _report(folder: Path, config: Path, model: str) -> Report:
    return Ledger(folder, config=config).report(Period(month=MONTH), by=_BY, model=model)


def _query_seconds(folder: Path, config: Path, model: str, calls: int) -> float:
    ledger, taken = Ledger(folder, config=config), []
    for _ in range(calls):
        started = time.perf_counter()
        ledger.report(Period(month=MONTH), by=_BY, model=model)
        taken.append(time.perf_counter() - started)
    return median(taken)


def _timed(measure: str, values: list[float], limit_seconds: float) -> Row:
    return Row(measure, seconds(values), f"under {limit_seconds:g} s", median(values) < limit_seconds)


def _require_true(report: Report, copies: int, of_one_copy: Report) -> None:
    """Held hours are the fleet's own, billed hours those of one copy times the copies, and the pool is spent."""
    what = f"The report of {copies * GPUS:,} GPUs by {report.model} hours"
    for measure, expected in (("held", held_by_team()), ("billed", _by_team(of_one_copy, "billed"))):
        require_close(what, _by_team(report, measure), {team: copies * hours for team, hours in expected.items()})
    if sum(row["cost"] for row in report.rows) != Decimal(POOL):
        raise BenchmarkError(f"{what} does not add up to the pool of {POOL}.")


def _by_team(report: Report, measure: str) -> dict[str, float]:
    sums: dict[str, float] = {}
    for row in report.rows:
        sums[row["team"]] = sums.get(row["team"], 0) + row[f"{measure}_gpu_hours"]
    return sums
