"""The reconcile command on a month of the large fleet, against the report by team on the same ledger."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.fleets.large_fleet import jobs_of, sacct_lines
from benchmarks.fleets.large_ledger import FLEET, MONTH, MONTH_DAYS, large_copy
from benchmarks.harness.bench import Bench
from benchmarks.harness.commands import run_on
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Row, at_most, megabytes, ratio, seconds
from gpuledger import Ledger, Period

TITLE = f"{FLEET}, {MONTH_DAYS} days"
_REPEATED_ONE_IN = 100


def measure(bench: Bench) -> list[Row]:
    with large_copy() as (folder, config):
        ledger, month = Ledger(folder, config=config), Period(month=MONTH)
        if breaks := ledger.reconcile(month).breaks:
            raise BenchmarkError(f"The sound fleet has a break: {breaks[0].message}")
        rows = list(_compare(bench, folder, config, "no break", status=0))
        (repeats := folder.with_name("repeats.psv")).write_text("".join(_repeat_some_jobs()))
        ledger.ingest(repeats)
        ledger.compact()
        result = ledger.reconcile(month)
        if result.within_tolerance:
            raise BenchmarkError("The jobs that are in the ledger twice were not found.")
        return [*rows, *_compare(bench, folder, config, f"{len(result.breaks):,} breaks", status=1)]


def _compare(bench: Bench, folder: Path, config: Path, state: str, status: int) -> Iterator[Row]:
    reports, checks = bench.interleaved(
        {
            "report": lambda: run_on(folder, config, "report", "--month", MONTH),
            "reconcile": lambda: run_on(folder, config, "reconcile", "--month", MONTH, statuses=[status]),
        }
    )
    baseline, taken = ([cost.seconds for cost in costs] for costs in (reports, checks))
    yield Row(f"With {state}: `report`, by team", seconds(baseline))
    yield Row("`reconcile`", f"{seconds(taken)}, {megabytes([cost.peak_bytes for cost in checks])}")
    yield at_most("That / the report", ratio(taken, baseline), 3)


def _repeat_some_jobs() -> Iterator[str]:
    """Yields some of the month's records again, under other ids."""
    lines = sacct_lines(jobs_of(MONTH_DAYS))
    yield next(lines)
    for line in islice(lines, 0, None, _REPEATED_ONE_IN):
        job, _, rest = line.split("|", 2)
        yield f"9{job}|9{job}|{rest}"
