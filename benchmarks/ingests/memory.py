"""The ingest command's time and peak memory, for a period and for ten times that period."""

from benchmarks.fleets.datasets import thousands_of_gpus
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.commands import Cost, checked_ingest, fresh_ledger, run
from benchmarks.harness.table import Row, at_most, megabytes, ratio, seconds

TITLE = "two copies of a simulated fleet of 1,000 GPUs at 30 s, with kube-state-metrics, in a real Prometheus"
# The shorter period has two windows, so that in both periods one is fetched while another is committed.
_SHORT_HOURS = 2
_LINEAR = 11
_NO_MORE = 1


def measure(bench: Bench) -> list[Row]:
    dataset = thousands_of_gpus(2, 10 * _SHORT_HOURS)
    with served(dataset) as server:

        def first_tenth() -> Cost:
            # The simulator has a truth only for the whole period, which the longer run is held to.
            with fresh_ledger() as ledger:
                return run(ledger, dataset.period(_SHORT_HOURS), "ingest", server.url)

        short, long = bench.interleaved(
            {"a tenth of the period": first_tenth, "the whole period": lambda: checked_ingest(server.url, dataset)}
        )
    times = [[one.seconds for one in runs] for runs in (long, short)]
    peaks = [[one.peak_bytes for one in runs] for runs in (long, short)]
    return [
        Row(str(dataset), f"{seconds(times[0])}, {megabytes(peaks[0])}"),
        Row(f"Its first {_SHORT_HOURS} h", f"{seconds(times[1])}, {megabytes(peaks[1])}"),
        at_most("Time for ten times the period", ratio(*times), _LINEAR),
        at_most("Peak memory for ten times the period", ratio(*peaks), _NO_MORE),
    ]
