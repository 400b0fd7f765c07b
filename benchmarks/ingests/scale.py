"""An hour of 100,000 GPUs from a real Prometheus on the same cores, and how time and memory grow."""

from statistics import median

from benchmarks.fleets.datasets import Dataset, thousands_of_gpus
from benchmarks.harness.baselines import fetch_all_and_discard
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.commands import Cost, IngestRun, checked_ingest, cpu_seconds_of, fresh_ledger, run
from benchmarks.harness.progress import say
from benchmarks.harness.table import Row, at_most, megabytes, ratio, seconds

TITLE = "copies of a simulated fleet of 1,000 GPUs at 30 s, with kube-state-metrics, in a real Prometheus"
_LIMIT_SECONDS, _LIMIT_BYTES = 120, 2 * 10**9
_OF_THE_FETCH = 0.7
_LINEAR, _ABOUT_THE_SAME = 11, 1.2


def measure(bench: Bench) -> list[Row]:
    return [*_in_gpus(), *_in_time(bench)]


def against_limits(dataset: Dataset, runs: list[IngestRun]) -> list[Row]:
    times, peaks = [one.seconds for one in runs], [one.peak_bytes for one in runs]
    return [
        Row(
            f"{dataset}: {runs[0].samples:,} GPU samples", seconds(times), "under 2 min", median(times) < _LIMIT_SECONDS
        ),
        Row("Peak memory of all its processes", megabytes(peaks), "under 2 GB", max(peaks) < _LIMIT_BYTES),
    ]


def _in_gpus() -> list[Row]:
    """One round each, for the time that they take."""
    rows, runs = [], []
    for dataset in (thousands_of_gpus(10, 1), thousands_of_gpus(100, 1)):
        with served(dataset) as server:
            say(f"Ingesting {dataset}")
            before = cpu_seconds_of(server.pid)
            runs.append(done := checked_ingest(server.url, dataset))
            cpu = f"{done.cpu_seconds:.0f} s; {cpu_seconds_of(server.pid) - before:.0f} s"
            say(f"Fetching {dataset}")
            fetch = fetch_all_and_discard(server.url, dataset)
        figures = [
            *against_limits(dataset, [done]),
            at_most("Ingest / fetch", done.seconds / fetch.seconds, _OF_THE_FETCH),
        ]
        rows += figures if dataset.copies == 100 else [Row(*row[:2]) for row in figures]
        rows.append(Row("CPU time of gpuledger; of Prometheus", cpu))
    return [*rows, at_most("Time for ten times the GPUs", runs[1].seconds / runs[0].seconds, _LINEAR)]


def _in_time(bench: Bench) -> list[Row]:
    """The shorter period has two windows, so that in both one is fetched while another lands."""
    dataset = thousands_of_gpus(2, 20)
    with served(dataset) as server:

        def first_tenth() -> Cost:
            # The simulator has a truth only for the whole period, which the longer run is held to.
            with fresh_ledger() as ledger:
                return run(ledger, dataset.period(2), "ingest", server.url)

        short, long = bench.interleaved({"2 h": first_tenth, "20 h": lambda: checked_ingest(server.url, dataset)})
    times, peaks = (
        [[getattr(one, name) for one in runs] for runs in (long, short)] for name in ("seconds", "peak_bytes")
    )
    return [
        Row(str(dataset), f"{seconds(times[0])}, {megabytes(peaks[0])}"),
        Row("Its first 2 h", f"{seconds(times[1])}, {megabytes(peaks[1])}"),
        at_most("Time for ten times the period", ratio(*times), _LINEAR),
        at_most("Peak memory for ten times the period", ratio(*peaks), _ABOUT_THE_SAME),
    ]
