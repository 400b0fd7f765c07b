"""100,000 GPUs from a real Prometheus on the same cores: one hour, then three hours and their compaction."""

import os
from dataclasses import replace

from benchmarks.fleets.datasets import thousands_of_gpus
from benchmarks.harness.baselines import fetch_all_and_discard
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.checks import require_truth
from benchmarks.harness.commands import Cost, cpu_seconds_of, fresh_ledger, run, run_on
from benchmarks.harness.progress import say
from benchmarks.harness.table import Comparison, Row, megabytes, seconds

TITLE = "copies of a simulated fleet of 1,000 GPUs at 30 s, with kube-state-metrics, in a real Prometheus"
_MOST_BYTES = 2 * 10**9
_OF_THE_FETCH = 0.7


def measure(bench: Bench) -> list[Row | Comparison]:
    """Runs each step once, since they take minutes."""
    dataset = thousands_of_gpus(100, 3)
    with served(dataset) as server:
        say("Fetching the first hour")
        fetch = fetch_all_and_discard(server.url, replace(dataset, spec=replace(dataset.spec, hours=1)))
        say("Ingesting the first hour")
        before = cpu_seconds_of(server.pid)
        # The simulator has a truth only for the whole period, which the longer run is held to.
        with fresh_ledger() as ledger:
            hour = run(ledger, dataset.period(1), "ingest", server.url)
        cpu = f"{seconds([hour.cpu_seconds])}; {seconds([cpu_seconds_of(server.pid) - before])}"
        with fresh_ledger() as ledger:
            say(f"Ingesting {dataset}")
            whole = run(ledger, dataset.period(), "ingest", server.url)
            say("Compacting")
            compaction = run_on(ledger.path, os.devnull, "compact")
            require_truth(ledger, dataset)
    return [
        Comparison(
            "An hour of 100,000 GPUs",
            [hour.seconds],
            "Fetching its JSON",
            [fetch.seconds],
            _OF_THE_FETCH,
            hour.peak_bytes,
            _MOST_BYTES,
        ),
        Row("That hour's CPU time of gpuledger; of Prometheus", cpu),
        _within_memory("Three hours", whole),
        _within_memory("Their compaction", compaction),
    ]


def _within_memory(work: str, cost: Cost) -> Row:
    value = f"{seconds([cost.seconds])}, {megabytes([cost.peak_bytes])}"
    return Row(work, value, f"under {megabytes([_MOST_BYTES])}", cost.peak_bytes < _MOST_BYTES)
