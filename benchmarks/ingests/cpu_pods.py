"""The same ingest, from a server that also knows of many pods without GPUs."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.commands import checked_ingest
from benchmarks.harness.table import Row, at_most, ratio, seconds


def measure(bench: Bench) -> list[Row]:
    plain, crowded = bench.datasets["ingest"], bench.datasets["cpu-pods"]
    with served(plain) as plain_server, served(crowded) as crowded_server:
        plain_runs, crowded_runs = bench.interleaved(
            {
                "ingest without CPU pods": lambda: checked_ingest(plain_server.url, plain),
                "ingest with CPU pods": lambda: checked_ingest(crowded_server.url, crowded),
            }
        )
    without, with_them = ([run.seconds for run in runs] for runs in (plain_runs, crowded_runs))
    return [
        Row(f"Ingest with {crowded.spec.cpu_pods_per_gpu_pod} CPU pods for each GPU pod", seconds(with_them)),
        Row("Ingest without them", seconds(without)),
        at_most("With / without", ratio(with_them, without), 1.2),
    ]
