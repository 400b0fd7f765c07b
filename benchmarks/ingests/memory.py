"""The ingest command's peak memory, for a period and for ten times that period."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.commands import Cost, checked_ingest, fresh_ledger, run
from benchmarks.harness.table import Row, at_most, megabytes, ratio

_LIMIT_BYTES = 10**9
_ABOUT_THE_SAME = 1.2


def measure(bench: Bench) -> list[Row]:
    dataset = bench.datasets["memory"]
    hours = dataset.spec.hours
    with served(dataset) as server:

        def first_tenth() -> Cost:
            # The simulator has a truth only for the whole period, which the longer run is held to.
            with fresh_ledger() as ledger:
                return run(ledger, dataset.period(hours // 10), "ingest", server.url)

        results = bench.interleaved(
            {f"ingest {hours // 10} h": first_tenth, f"ingest {hours} h": lambda: checked_ingest(server.url, dataset)}
        )
    short, long, dense = ([one.peak_bytes for one in runs] for runs in (*results, bench.some_ingests()))
    return [
        _peak(f"Peak for the first {hours // 10} h", short),
        _peak(f"Peak for all {hours} h", long),
        at_most("Ten times the period / the period", ratio(long, short), _ABOUT_THE_SAME),
        _peak(f"Peak for {bench.datasets['ingest']}", dense),
    ]


def _peak(what: str, peaks: list[int]) -> Row:
    return Row(what, megabytes(peaks), "under 1 GB", max(peaks) < _LIMIT_BYTES)
