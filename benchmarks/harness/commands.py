"""Runs gpuledger's commands as a user would, and measures them from outside."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.fleets.datasets import Dataset
from benchmarks.harness.cache import CACHE
from benchmarks.harness.checks import require_truth
from benchmarks.harness.errors import BenchmarkError
from gpuledger import Ledger
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.store import Store

GPULEDGER = Path(sys.executable).with_name("gpuledger")
_LAUNCHER = Path(__file__).with_name("launcher.py")
_BARE_QUERY = Path(__file__).with_name("bare_query.py")


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    """Of the command and its worker processes together."""
    cpu_seconds: float


@dataclass(frozen=True)
class IngestRun(Cost):
    samples: int


@contextmanager
def fresh_ledger() -> Iterator[Ledger]:
    CACHE.mkdir(parents=True, exist_ok=True)
    # Beside the cache, since the system's temporary folder may be in memory.
    with tempfile.TemporaryDirectory(prefix="ledger-", dir=CACHE) as folder:
        yield Ledger(folder, config=os.devnull)


def run(ledger: Ledger, period: tuple[str, str], *arguments: str) -> Cost:
    return run_on(ledger.path, os.devnull, *arguments, "--from", period[0], "--to", period[1])


def run_on(
    ledger: Path,
    config: Path | str,
    *arguments: Path | str,
    statuses: Collection[int] = (0,),
    program: Path = GPULEDGER,
) -> Cost:
    return launch(f"gpuledger {arguments[0]}", [program, *arguments, "--ledger", ledger, "--config", config], statuses)


def run_bare_query(folder: Path, column: str) -> Cost:
    with Store(folder).read() as snapshot:
        paths = [folder / entry.path for entry in snapshot.catalog.files(FileKind.USAGE)]
    return launch("The bare query", [sys.executable, "-I", _BARE_QUERY, column, *paths])


def launch(name: str, arguments: list[Path | str], statuses: Collection[int] = (0,)) -> Cost:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GPULEDGER_")}
    command = [sys.executable, "-I", "-S", _LAUNCHER, *arguments]
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode not in statuses or "Traceback" in done.stderr:
        raise BenchmarkError(f"{name} failed:\n{done.stderr}")
    seconds, cpu_seconds, peak_bytes = done.stdout.split()
    return Cost(float(seconds), int(peak_bytes), float(cpu_seconds))


def cpu_seconds_of(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def checked_ingest(url: str, dataset: Dataset, *flags: str) -> IngestRun:
    """Ingests all of a dataset into a fresh ledger, which must then hold the simulator's truth."""
    with fresh_ledger() as ledger:
        cost = run(ledger, dataset.period(), "ingest", url, *flags)
        require_truth(ledger, dataset)
        samples = ledger.ingests()[0].samples
        return IngestRun(cost.seconds, cost.peak_bytes, cost.cpu_seconds, samples)
