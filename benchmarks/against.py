"""This build against another one, such as the last release. Each works on a ledger that it has made itself."""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.fleets.large_fleet import jobs_of, sacct_lines
from benchmarks.fleets.large_ledger import MONTH, MONTH_DAYS, SETTINGS
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import CACHE, served
from benchmarks.harness.commands import GPULEDGER, Cost, run_on
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Row, at_most, ratio, seconds

TITLE = "this build and the one that --against names"
_MOST_RATIO = 1.1


def measure(bench: Bench) -> list[Row]:
    if not bench.against:
        raise BenchmarkError("Name the other build's command: --against /path/to/bin/gpuledger")
    dataset = bench.datasets["ingest"]
    start, end = dataset.period()
    with served(dataset) as server, tempfile.TemporaryDirectory(prefix="ledger-", dir=CACHE) as scratch:
        folder = Path(scratch)
        (folder / "settings.toml").write_text(SETTINGS)
        (records := folder / "sacct.psv").write_text("".join(sacct_lines(jobs_of(MONTH_DAYS))))
        day = "--from", start, "--to", end
        commands = {
            "Ingest of a day of 512 GPUs": ("ingest", server.url, *day),
            "`report` of that day": ("report", *day),
            "`waste` of that day": ("waste", *day),
            "Ingest of 100,000 sacct rows": ("ingest", str(records)),
            "`report` of their month": ("report", "--month", MONTH),
            "`statement` of their month": ("statement", MONTH),
            "`capacity` of their month": ("capacity", "--month", MONTH),
        }
        return [row for title, words in commands.items() for row in _compare(bench, folder, title, words)]


def _compare(bench: Bench, folder: Path, title: str, words: tuple[str, ...]) -> Iterator[Row]:
    ours, theirs = bench.interleaved(
        {
            f"{title}, this build": partial(_run, GPULEDGER, folder / "ours", words),
            f"{title}, the other": partial(_run, bench.against, folder / "theirs", words),
        }
    )
    taken, baseline = ([cost.seconds for cost in costs] for costs in (ours, theirs))
    cpu, cpu_baseline = ([cost.cpu_seconds for cost in costs] for costs in (ours, theirs))
    yield at_most(f"{title}: {seconds(taken)} / {seconds(baseline)}", ratio(taken, baseline), _MOST_RATIO)
    yield Row("The same, in CPU time", f"{ratio(cpu, cpu_baseline):.2f}x")


def _run(program: Path, ledger: Path, words: tuple[str, ...]) -> Cost:
    if words[0] == "ingest":
        shutil.rmtree(ledger, ignore_errors=True)
    return run_on(ledger, ledger.with_name("settings.toml"), *words, program=program)
