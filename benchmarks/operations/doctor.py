"""The whole doctor command on the ingest data, against fetching one hour of its GPU samples."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, replace

from benchmarks.fleets.datasets import Dataset
from benchmarks.harness.baselines import GPU_METRICS, fetch_and_discard
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Row, ratio, seconds
from tests.testbed import Server

TITLE = "the ingest data, at its last scrape"
_MOST_SECONDS = 10
# The data is of a past day, and the command has no option for another time than now.
_COMMAND = (
    "from gpuledger import cli; from gpuledger.core.clock import DEFAULT_CLOCK; "
    "DEFAULT_CLOCK.stopped_at_ms = {}; cli.main()"
)
_QUERIES = 'prometheus_http_response_size_bytes_{}{{handler="/api/v1/query"}}'


@dataclass(frozen=True)
class _Run:
    seconds: float
    queries: int
    reply_bytes: int


def measure(bench: Bench) -> list[Row]:
    dataset = bench.datasets["ingest"]
    hour = replace(dataset, spec=replace(dataset.spec, hours=1))
    with served(dataset) as server:
        fetches, runs = bench.interleaved(
            {
                "fetch an hour": lambda: fetch_and_discard(server.url, hour, GPU_METRICS),
                "doctor": lambda: _doctor(server, dataset),
            }
        )
    taken, fetching = [run.seconds for run in runs], [fetch.seconds for fetch in fetches]
    return [
        Row(f"doctor, on {dataset}", seconds(taken), f"under {_MOST_SECONDS} s", max(taken) < _MOST_SECONDS),
        Row(f"Replies to its {runs[0].queries} queries", f"{runs[0].reply_bytes / 1e6:.2f} MB"),
        Row(f"Fetch of one hour of GPU samples, {fetches[0].reply_bytes / 1e6:.0f} MB", seconds(fetching)),
        Row("doctor / that fetch", f"{ratio(taken, fetching):.2f}x"),
    ]


def _doctor(server: Server, dataset: Dataset) -> _Run:
    command = [sys.executable, "-c", _COMMAND.format(dataset.fleet.end_ms - 1), "doctor", server.url]
    before, started = _served_so_far(server), time.perf_counter()
    done = subprocess.run([*command, "--format", "json", "--config", os.devnull], capture_output=True, text=True)
    elapsed = time.perf_counter() - started
    if done.returncode:
        raise BenchmarkError(f"gpuledger doctor did not pass the data:\n{done.stdout}{done.stderr}")
    diagnosis = json.loads(done.stdout)
    unchecked = {one["subject"] for one in diagnosis["findings"] if one["code"] == "not_checked"}
    # This server was written to, so it has no targets. Any other check left out would flatter the time.
    if not diagnosis["billable"] or unchecked - {"targets", "intervals"}:
        raise BenchmarkError(f"gpuledger doctor left checks out:\n{done.stdout}")
    queries, reply_bytes = (now - then for now, then in zip(_served_so_far(server), before, strict=True))
    return _Run(elapsed, queries, reply_bytes)


def _served_so_far(server: Server) -> list[int]:
    lines = server.client.get(f"{server.url}/metrics").raise_for_status().text.splitlines()
    values = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return [int(float(values.get(_QUERIES.format(part), 0))) for part in ("count", "sum")]
