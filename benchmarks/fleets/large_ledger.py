"""A ledger of the large fleet, for the benchmarks of queries. It is built once, through the real readers, and kept."""

import fcntl
import hashlib
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.fleets import large_fleet
from benchmarks.fleets.large_fleet import GPUS, START, TEAMS, account_name, jobs_of, team_name
from benchmarks.harness.cache import CACHE
from benchmarks.harness.checks import by_team, period_of, require_close
from benchmarks.harness.progress import say
from gpuledger import Ledger
from gpuledger.core.process import tune_process
from gpuledger.ledger.catalog.migrations import FORMAT_VERSION

MONTH = "2026-09"
MONTH_DAYS = 30
FLEET = f"{GPUS:,} GPUs, {TEAMS} teams"
POOL = "6000000.00"
RATES = {"h100": "3.50", "a100": "1.80", "l40s": "0.90"}
"""By partition, which has one GPU model."""
SETTINGS = "\n".join(
    [
        f'[[pool]]\namount = "{POOL}"\n',
        *(f'[[rate]]\ngpu_model = "*{model}*"\nper_gpu_hour = "{rate}"\n' for model, rate in RATES.items()),
        *(f'[[team]]\nname = "{team_name(n)}"\nmatch = {{ account = "{account_name(n)}" }}\n' for n in range(TEAMS)),
        *(f'[[budget]]\nteam = "{team_name(n)}"\namount = "30000.00"\n' for n in range(TEAMS)),
    ]
)


def period(days: int = MONTH_DAYS) -> tuple[str, str]:
    """As --from and --to take it."""
    return f"{START}Z", f"{START + np.timedelta64(days, 'D')}Z"


PERIOD = period()


def held_by_team() -> dict[str, float]:
    """The true GPU-hours."""
    jobs = jobs_of(MONTH_DAYS)
    return {team_name(team): hours for team, hours in enumerate(np.bincount(jobs.team, jobs.held_gpu_hours).tolist())}


def large_ledger() -> Path:
    """The kept ledger's folder. Even a query may write to a ledger, so measure on a `large_copy`."""
    # What was kept from another fleet, or in another format, is not met again.
    key = hashlib.sha256(Path(large_fleet.__file__).read_bytes()).hexdigest()[:10]
    folder = kept(f"large-{MONTH_DAYS}-days-{key}-format-{FORMAT_VERSION}", partial(_build, MONTH_DAYS))
    with _scratch() as (_, config):
        ledger = Ledger(folder, config=config)
        # If the rules of metering or the rollups have changed, this makes them again, so that no timed query has to.
        report = ledger.report(period_of(PERIOD))
        ledger.compact()
    require_close("The large ledger's held hours", by_team(report), held_by_team())
    return folder


@contextmanager
def large_copy(source: Path | None = None) -> Iterator[tuple[Path, Path]]:
    """A ledger of one's own, by default the large one, and a file of `SETTINGS`."""
    source = source or large_ledger()
    with _scratch() as (scratch, config):
        yield copy_of(source, scratch / "ledger"), config


def copy_of(ledger: Path, folder: Path) -> Path:
    """A ledger's Parquet files never change, so its copies can share them."""
    return shutil.copytree(
        ledger, folder, copy_function=lambda old, new: (os.link if old.endswith(".parquet") else shutil.copy)(old, new)
    )


def kept(name: str, build: Callable[[Path], None]) -> Path:
    """A folder in the cache. If it is not there, `build` makes it in another place first."""
    folder = CACHE / name
    with _scratch() as (scratch, _), folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            build(scratch / "ledger")
            (scratch / "ledger").rename(folder)
    return folder


@contextmanager
def _scratch() -> Iterator[tuple[Path, Path]]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="ledger-", dir=CACHE) as scratch:
        (config := Path(scratch) / "settings.toml").write_text(SETTINGS)
        yield Path(scratch), config


def _build(days: int, folder: Path) -> None:
    tune_process()
    jobs = jobs_of(days)
    say(f"Building the large ledger, once: {len(jobs.gpus):,} jobs")
    # The next day's telemetry is made while this one's is ingested.
    maker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with _scratch() as (scratch, config), maker:
        ledger, coming = Ledger(folder, config=config), maker.submit(_write_day, days, 0, scratch)
        (records := scratch / "sacct.psv").write_text("".join(large_fleet.sacct_lines(jobs)))
        ledger.ingest(records)
        for day in range(1, days + 1):
            say(f"Building the large ledger, once: day {day} of {days}")
            reply = coming.result()
            coming = maker.submit(_write_day, days, day, scratch) if day < days else coming
            ledger.ingest(reply)
            reply.unlink()
        say("Building the large ledger, once: compacting")
        ledger.compact()


def _write_day(days: int, day: int, folder: Path) -> Path:
    (reply := folder / f"day-{day + 1}.json").write_bytes(large_fleet.telemetry_reply(jobs_of(days), day))
    return reply
