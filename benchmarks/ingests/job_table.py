"""The whole ingest command on a job table, against a sacct file of the same runs."""

import tempfile
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import CACHE
from benchmarks.harness.checks import by_team, period_of, require_close
from benchmarks.harness.commands import Cost, fresh_ledger, run
from benchmarks.harness.progress import say
from benchmarks.harness.table import Comparison, Row, megabytes

RUNS = 500_000
TITLE = f"{RUNS:,} runs in a year"
_NODES = 256
_START = np.datetime64("2025-01-01T00:00:00")
_PERIOD = ("2025-01-01T00:00:00Z", "2026-01-01T00:00:00Z")
_SPELLINGS: dict[str, Callable[[datetime], str]] = {
    "2025-01-31T18:05:59": datetime.isoformat,
    "01/31/2025 06:05:59 PM": lambda moment: f"{moment:%m/%d/%Y %I:%M:%S %p}",
}


class _Run(NamedTuple):
    job: int
    user: int
    gpus: int
    submitted: datetime
    start: datetime
    end: datetime

    @property
    def team(self) -> str:
        return f"lab{self.user % 40}"

    @property
    def seconds(self) -> int:
        return int((self.end - self.start).total_seconds())


def measure(bench: Bench, count: int = RUNS) -> list[Row | Comparison]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="job-table-", dir=CACHE) as folder:
        say("Writing the files")
        files, gpu_hours = write_files(Path(folder), count)
        baseline, *tables = bench.interleaved({name: partial(_ingest, path, gpu_hours) for name, path in files.items()})
    sacct = [cost.seconds for cost in baseline]
    rows: list[Row | Comparison] = [Row("Memory for sacct's output", megabytes([cost.peak_bytes for cost in baseline]))]
    for name, costs in zip(_SPELLINGS, tables, strict=True):
        work, peak_bytes = (
            f"A job table of {count:,} rows, with times such as `{name}`",
            max(one.peak_bytes for one in costs),
        )
        rows.append(
            Comparison(work, [cost.seconds for cost in costs], "A sacct file of those runs", sacct, 2, peak_bytes)
        )
    return rows


def write_files(folder: Path, count: int) -> tuple[dict[str, Path], Counter[str]]:
    """Returns the sacct file and the tables by their names, and the true GPU-hours of each team."""
    runs, files = _make_runs(count), {"sacct": folder / "sacct.psv"}
    with files["sacct"].open("w") as file:
        file.write(
            "JobID|JobIDRaw|User|Account|Partition|State|Submit|Eligible|Start|End|ElapsedRaw|NodeList|AllocTRES\n"
        )
        file.writelines(map(_sacct_line, runs))
    for number, (name, spell) in enumerate(_SPELLINGS.items()):
        files[name] = folder / f"jobs-{number}.csv"
        with files[name].open("w") as file:
            file.write("job,team,gpus,start,end,user,gpu_model,submitted,partition,state\n")
            file.writelines(_table_line(one, spell) for one in runs)
    gpu_hours = Counter[str]()
    for one in runs:
        gpu_hours[one.team] += one.gpus * one.seconds / 3600
    return files, gpu_hours


def _make_runs(count: int) -> list[_Run]:
    """Each half of a node runs its jobs in turn, so none is overbooked."""
    random, lanes = np.random.default_rng(0), 2 * _NODES
    shape = -(-count // lanes), lanes
    elapsed = random.lognormal(7.2, 1.4, shape).clip(1, 2 * 86400).astype(int)
    ends = (elapsed + random.integers(1, 50_000, shape)).cumsum(axis=0).ravel()[:count] + 86400
    starts = ends - elapsed.ravel()[:count]
    moments = starts - random.exponential(900, count).astype(int), starts, ends
    times = ((_START + moment.astype("timedelta64[s]")).tolist() for moment in moments)
    users, gpus = random.integers(0, 400, count).tolist(), random.choice([1, 1, 2, 4], count).tolist()
    return list(map(_Run, range(1_000_000, 1_000_000 + count), users, gpus, *times))


def _sacct_line(one: _Run) -> str:
    times = "|".join(moment.isoformat() for moment in (one.submitted, one.submitted, one.start, one.end))
    tres = f"cpu={12 * one.gpus},gres/gpu:h100={one.gpus},gres/gpu={one.gpus},node=1"
    who = f"user{one.user}|{one.team}|gpu"
    return f"{one.job}|{one.job}|{who}|COMPLETED|{times}|{one.seconds}|gpu{one.job % _NODES:03}|{tres}\n"


def _table_line(one: _Run, spell: Callable[[datetime], str]) -> str:
    times = f"{spell(one.start)},{spell(one.end)}"
    return f"{one.job},{one.team},{one.gpus},{times},user{one.user},h100,{spell(one.submitted)},gpu,COMPLETED\n"


def _ingest(path: Path, gpu_hours: Counter[str]) -> Cost:
    with fresh_ledger() as ledger:
        cost = run(ledger, _PERIOD, "ingest", str(path))
        require_close("The ledger's held hours", by_team(ledger.report(period_of(_PERIOD))), gpu_hours)
    return cost
