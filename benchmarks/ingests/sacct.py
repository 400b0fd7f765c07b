"""The whole ingest command on a million rows of sacct, against reading them with pyarrow.csv."""

import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from pyarrow import csv

from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import CACHE
from benchmarks.harness.checks import by_team, period_of, require_close
from benchmarks.harness.commands import Cost, fresh_ledger, run
from benchmarks.harness.progress import say
from benchmarks.harness.table import Row, at_most, megabytes, ratio, seconds

ROWS = 1_000_000
TITLE = f"{ROWS:,} rows of 2,048 GPUs"
_LIMIT_BYTES = 10**9
_NODES = 256
_START = np.datetime64("2025-01-01T00:00:00")
_PERIOD = ("2025-01-01T00:00:00Z", "2026-01-01T00:00:00Z")
_HEADER = (
    "JobID|JobIDRaw|Cluster|User|Account|Partition|QOS|State|ExitCode|Submit|Eligible|Start|End|ElapsedRaw|"
    "TimelimitRaw|NNodes|NodeList|ReqTRES|AllocTRES|JobName\n"
)


@dataclass(frozen=True)
class _Dump:
    path: Path
    gpu_hours: Counter[str]
    """By account."""


def measure(bench: Bench) -> list[Row]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="sacct-", dir=CACHE) as folder:
        say("Writing sacct's output")
        tenth, whole = (_write(Path(folder) / f"{rows}.psv", rows) for rows in (ROWS // 10, ROWS))
        size = megabytes([whole.path.stat().st_size])
        reads, small, large = bench.interleaved(
            {
                "pyarrow.csv": lambda: _read_seconds(whole.path),
                "ingest a tenth": lambda: _checked_ingest(tenth),
                "ingest": lambda: _checked_ingest(whole),
            }
        )
    short, long = ([cost.seconds for cost in costs] for costs in (small, large))
    peaks, limit = [cost.peak_bytes for cost in large], 5 * median(reads) + 10
    return [
        Row(f"pyarrow.csv's read of {size}", seconds(reads)),
        Row(f"Ingest of {ROWS:,} rows", seconds(long), f"5x that + 10 s: {limit:.1f} s", median(long) <= limit),
        Row(f"Ingest of {ROWS // 10:,} rows", seconds(short)),
        at_most("Ten times the rows / the rows", ratio(long, short), 12),
        Row("Peak memory", megabytes(peaks), "under 1 GB", max(peaks) < _LIMIT_BYTES),
    ]


def _read_seconds(path: Path) -> float:
    started = time.perf_counter()
    as_text = csv.ConvertOptions(column_types={"JobID": "string", "JobIDRaw": "string"})
    csv.read_csv(path, parse_options=csv.ParseOptions(delimiter="|"), convert_options=as_text)
    return time.perf_counter() - started


def _checked_ingest(dump: _Dump) -> Cost:
    with fresh_ledger() as ledger:
        cost = run(ledger, _PERIOD, "ingest", str(dump.path))
        require_close("The ledger's held hours", by_team(ledger.report(period_of(_PERIOD))), dump.gpu_hours)
    return cost


def _write(path: Path, rows: int) -> _Dump:
    """Each job has a batch and an extern step. Each half of a node runs its jobs in turn, so none is overbooked."""
    random, jobs, lanes = np.random.default_rng(0), -(-rows // 3), 2 * _NODES
    shape = -(-jobs // lanes), lanes
    elapsed = random.lognormal(7.2, 1.4, shape).clip(1, 2 * 86400).astype(int)
    ends = (elapsed + random.integers(1, 600, shape)).cumsum(axis=0).ravel()[:jobs] + 86400
    elapsed = elapsed.ravel()[:jobs]
    moments = ends - elapsed - random.exponential(900, jobs).astype(int), ends - elapsed, ends
    times = [np.datetime_as_string(_START + moment.astype("timedelta64[s]")).tolist() for moment in moments]
    counts, users = random.choice([0, 1, 1, 2, 4], jobs).tolist(), random.integers(0, 400, jobs).tolist()
    dump = _Dump(path, Counter())
    with path.open("w") as file:
        file.write(_HEADER)
        for index, (submit, start, end, lasted, gpus, user) in enumerate(
            zip(*times, elapsed.tolist(), counts, users, strict=True)
        ):
            raw, account, cpus = 1_000_000 + index, f"lab{user % 40}", 4 + user % 13
            job = f"{raw - index % 10}_{index % 10}" if index % 50 < 10 else raw
            gres = f"gres/gpu:h100={gpus},gres/gpu={gpus}," * bool(gpus)
            tres, node = f"cpu={cpus},{gres}mem={8 + user % 50}G,node=1", f"1|gpu{index % _NODES:03}"
            state = "FAILED|1:0" if index % 9 == 0 else "COMPLETED|0:0"
            lines = [
                f"{job}|{raw}|hpc|user{user}|{account}|gpu|normal|{state}|{submit}|{submit}|{start}|{end}|{lasted}|"
                f"2880|{node}|billing={cpus},{tres}|billing={cpus},{tres}|train-{index % 977}\n",
                *(
                    f"{job}.{step}|{raw}.{step}|hpc||{account}|||{state}|{start}|{start}|{start}|{end}|{lasted}||"
                    f"{node}||{tres}|{step}\n"
                    for step in ("batch", "extern")
                ),
            ]
            file.writelines(lines[: rows - 3 * index])
            dump.gpu_hours[account] += gpus * lasted / 3600
    return dump
