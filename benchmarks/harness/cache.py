"""Serves a dataset from a Prometheus folder that is loaded once and kept."""

import fcntl
import hashlib
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.fleets.copies import write_blocks
from benchmarks.fleets.datasets import Dataset
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.progress import say
from tests.testbed import Server, prometheus

CACHE = Path(__file__).resolve().parents[2] / ".cache" / "benchmarks"
_HOUR_MS = 3_600_000
# The simulator is much faster over long windows, and Server.load holds a whole window in memory.
_LOAD_STEPS = 24
_COMPACTIONS = "prometheus_tsdb_compactions_total"
_TRIGGERS = "prometheus_tsdb_compactions_triggered_total"
_IDLE_CPU_SECONDS = 0.05


@contextmanager
def served(dataset: Dataset) -> Iterator[Server]:
    """A server that has replayed its log, has nothing to compact, and finds its files in the page cache."""
    if not shutil.which("prometheus"):
        raise BenchmarkError("prometheus is not installed: run .ci/install-services")
    folder = CACHE / f"{dataset.name}-{dataset.spec.nodes}-nodes-{_key(dataset)}"
    with _locked(folder):
        marker = folder / "loaded"
        if not marker.exists():
            _load(dataset, folder)
            marker.write_text(f"{dataset!r}\n")
        say(f"Starting Prometheus on the {dataset.name} data")
        # On a slow machine a month's range query can outlast the default of two minutes.
        with prometheus(folder, flags=["--query.timeout=15m"]) as server:
            _wait_until_idle(server)
            _read_through(folder)
            yield server
            if _own_metrics(server)[_COMPACTIONS]:
                raise BenchmarkError("Prometheus compacted its data during the run, which spoils the times. Run again.")


def _key(dataset: Dataset) -> str:
    """Covers the last samples as well as the spec, so that a changed simulator does not meet old data."""
    digest = hashlib.sha256(repr(dataset).encode())
    for series in dataset.fleet.series(dataset.fleet.end_ms - 120_000, metrics=dataset.metrics):
        digest.update(repr(sorted(series.labels.items())).encode() + series.values.tobytes())
    return digest.hexdigest()[:10]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BenchmarkError(f"{folder} is in use by another benchmark or by `serve`. Stop that first.") from None
        yield


def _load(dataset: Dataset, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    fleet = dataset.fleet
    step_ms = max(1, dataset.spec.hours // _LOAD_STEPS) * _HOUR_MS
    if dataset.copies > 1:
        write_blocks(dataset, folder / "data")
    with prometheus(folder) as server:
        for start_ms in range(fleet.start_ms, fleet.end_ms, step_ms) if dataset.copies == 1 else ():
            say(f"Loading the {dataset.name} data, once: hour {(start_ms - fleet.start_ms) // _HOUR_MS} of {dataset}")
            server.load(fleet.series(start_ms, start_ms + step_ms, dataset.metrics, stale_markers=True))
        say("Waiting for Prometheus to compact")
        # It looks for work once a minute, and then goes on until none is left.
        triggers = _own_metrics(server)[_TRIGGERS]
        while _own_metrics(server)[_TRIGGERS] == triggers:
            time.sleep(1)
        _wait_until_idle(server)


def _wait_until_idle(server: Server) -> None:
    before = _own_metrics(server)
    while True:
        time.sleep(2)
        now = _own_metrics(server)
        working = now["process_cpu_seconds_total"] - before["process_cpu_seconds_total"] > _IDLE_CPU_SECONDS
        if not (working or now["prometheus_tsdb_compaction_populating_block"]):
            return
        before = now


def _own_metrics(server: Server) -> dict[str, float]:
    page = server.client.get(f"{server.url}/metrics", headers={"Accept-Encoding": "identity"}).raise_for_status()
    lines = (line.rpartition(" ") for line in page.text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, _, value in lines}


def _read_through(folder: Path) -> None:
    """Or else whichever side ran first would pay for the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while file.read(2**20):
                pass
