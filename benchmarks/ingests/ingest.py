"""The whole ingest command, by remote read and by the query API, against fetching the JSON and discarding it."""

from typing import NamedTuple

from benchmarks.fleets.datasets import Dataset
from benchmarks.harness.baselines import fetch_all_and_discard
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.commands import IngestRun, checked_ingest, cpu_seconds_of
from benchmarks.harness.table import Comparison, Row, seconds

_TARGET_OF_QUERY_API = 1.5


class _Run(NamedTuple):
    ingest: IngestRun
    server_cpu_seconds: float


def measure(bench: Bench) -> list[Row | Comparison]:
    return [
        *_compare(bench, bench.datasets["ingest"], "with kube-state-metrics", 0.6),
        *_compare(bench, bench.datasets["noisy"], "four noisy metrics alone", 1.0),
    ]


def _compare(bench: Bench, dataset: Dataset, title: str, target: float) -> list[Row | Comparison]:
    with served(dataset) as server:

        def ingest(*flags: str) -> _Run:
            before = cpu_seconds_of(server.pid)
            return _Run(checked_ingest(server.url, dataset, *flags), cpu_seconds_of(server.pid) - before)

        fetches, remote, queried = bench.interleaved(
            {
                "fetch": lambda: fetch_all_and_discard(server.url, dataset),
                "ingest by remote read": ingest,
                "ingest by the query API": lambda: ingest("--no-remote-read"),
            }
        )
    fetched, samples = [fetch.seconds for fetch in fetches], remote[0].ingest.samples
    size = f"{samples:,} GPU samples, {fetches[0].reply_bytes / 1e6:,.0f} MB of JSON"
    rows: list[Row | Comparison] = [Row(f"The data {title}", size)]
    for way, runs, most in (("remote read", remote, target), ("the query API", queried, _TARGET_OF_QUERY_API)):
        work, took = f"Ingest of {dataset}, {title}, by {way}", [run.ingest.seconds for run in runs]
        ours, theirs = [run.ingest.cpu_seconds for run in runs], [run.server_cpu_seconds for run in runs]
        peak_bytes = max(run.ingest.peak_bytes for run in runs)
        rows += [
            Comparison(work, took, "Fetching its JSON", fetched, most, peak_bytes),
            Row(f"By {way}: CPU time of gpuledger; of Prometheus", f"{seconds(ours)}; {seconds(theirs)}"),
        ]
    return rows
