"""The command line."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks import against, targets, wide
from benchmarks.fleets.datasets import FULL_NODES, Dataset, datasets
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.progress import say
from benchmarks.harness.table import markdown
from benchmarks.ingests import (
    cpu_pods,
    inference,
    ingest,
    job_table,
    kubernetes,
    memory,
    sacct,
    scale,
    storage,
    workers,
)
from benchmarks.operations import agent, doctor, health, isolation, panels
from benchmarks.pages import beside_ingest, service
from benchmarks.queries import act, answers, books, inventory, month, reconcile, report

BENCHMARKS = {
    "targets": targets,
    "wide": wide,
    "ingest": ingest,
    "cpu-pods": cpu_pods,
    "memory": memory,
    "scale": scale,
    "workers": workers,
    "report": report,
    "storage": storage,
    "answers": answers,
    "month": month,
    "sacct": sacct,
    "job-table": job_table,
    "inventory": inventory,
    "kubernetes": kubernetes,
    "books": books,
    "reconcile": reconcile,
    "act": act,
    "inference": inference,
    "service": service,
    "beside-ingest": beside_ingest,
    "isolation": isolation,
    "doctor": doctor,
    "panels": panels,
    "agent": agent,
    "health": health,
    "against": against,
}


def main() -> None:
    options = _options()
    # So that the servers are stopped, as they are on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if options.serve:
            _serve(datasets(options.nodes)[options.names[0]])
        else:
            left_out = [*targets.PARTS, *([] if options.against else [against])]
            names = options.names or [name for name, module in BENCHMARKS.items() if module not in left_out]
            _measure(names, Bench(datasets(options.nodes), options.repeat, options.against, options.only))
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _measure(names: list[str], bench: Bench) -> None:
    for name in names:
        rows = BENCHMARKS[name].measure(bench)
        say(f"Finished {name}")
        rounds = f", median of {bench.repeat}" if bench.repeat > 1 else ""
        print(markdown(f"{name}: {_title(name, bench)}{rounds}", rows), flush=True)


def _title(name: str, bench: Bench) -> str:
    """A benchmark has a dataset of its name, which Prometheus serves, or else a TITLE."""
    if dataset := bench.datasets.get(name):
        return str(dataset) + ("" if dataset.spec.nodes == FULL_NODES else " (not the size that the targets are for)")
    return BENCHMARKS[name].TITLE


def _serve(dataset: Dataset) -> None:
    with served(dataset) as server:
        start, end = dataset.period()
        print(f"{server.url} --from {start} --to {end}", flush=True)
        say(f"Serving {dataset}. Stop with Ctrl-C.")
        signal.pause()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        usage="%(prog)s [NAME ...] [--repeat N] [--nodes N] [--against FILE] [--only GLOB]\n"
        "       %(prog)s serve NAME [--nodes N]",
        description="Measures gpuledger's speed and memory. `serve` only starts Prometheus on a benchmark's data, to "
        "profile against. Loaded data is kept in .cache/benchmarks. "
        "A wrong answer is an error; a missed target is not.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="take the median of N interleaved rounds")
    parser.add_argument(
        "--nodes",
        type=int,
        default=FULL_NODES,
        metavar="N",
        help="of 8 GPUs, in Prometheus' data (default: %(default)s)",
    )
    parser.add_argument("--against", type=Path, metavar="FILE", help="the gpuledger command of another build")
    parser.add_argument(
        "--only", action="append", default=[], metavar="GLOB", help="of the cases of wide, such as 'large Ledger.*'"
    )
    options = parser.parse_intermixed_args()
    options.serve = options.names[:1] == ["serve"]
    if options.serve:
        del options.names[0]
        if len(options.names) != 1 or options.names[0] not in datasets(FULL_NODES):
            parser.error(f"serve takes one of {', '.join(datasets(FULL_NODES))}")
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(BENCHMARKS)}")
    if min(options.repeat, options.nodes) < 1:
        parser.error("--repeat and --nodes must be 1 or more")
    return options


if __name__ == "__main__":
    main()
