"""A month's report by team, against the PromQL range query that a dashboard would send."""

import time
from statistics import median

from benchmarks.fleets.datasets import Dataset
from benchmarks.harness.baselines import Panel, gpu_hours_panel
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.checks import by_team, period_of, require_close
from benchmarks.harness.commands import fresh_ledger, run
from benchmarks.harness.progress import say
from benchmarks.harness.table import Comparison
from gpuledger import Ledger

_TIMES_FASTER = 100
_RATE = "3.50"
# One call is so short that a hiccup would decide it.
_CALLS_A_ROUND = 5


def measure(bench: Bench) -> list[Comparison]:
    dataset = bench.datasets["report"]
    with served(dataset) as server, fresh_ledger() as ledger:
        say("Ingesting the month")
        run(ledger, dataset.period(), "ingest", server.url)
        _report_seconds(ledger, dataset)  # Untimed, to warm the process.
        panels, calls, commands = bench.interleaved(
            {
                "PromQL": lambda: gpu_hours_panel(server.url, dataset),
                "Ledger.report": lambda: median(_report_seconds(ledger, dataset) for _ in range(_CALLS_A_ROUND)),
                "gpuledger report": lambda: run(ledger, dataset.period(), "report", "--by", "team", "--rate", _RATE),
            }
        )
        _require_same_answer(server.url, ledger, dataset, panels[0])
    work, baseline = f"GPU-hours by team of {dataset}", ("A PromQL range query", [panel.seconds for panel in panels])
    whole, peak_bytes = [cost.seconds for cost in commands], max(cost.peak_bytes for cost in commands)
    return [
        Comparison(f"{work}: `Ledger.report`, in a warm process", calls, *baseline, 1 / _TIMES_FASTER),
        Comparison(f"{work}: the whole command", whole, *baseline, peak_bytes=peak_bytes),
    ]


def _report_seconds(ledger: Ledger, dataset: Dataset) -> float:
    started = time.perf_counter()
    ledger.report(period_of(dataset.period()), by="team", rate=_RATE)
    return time.perf_counter() - started


def _require_same_answer(url: str, ledger: Ledger, dataset: Dataset, panel: Panel) -> None:
    """On whole cards only: PromQL counts each pod on a time-sliced card as a GPU, and the ledger shares the card."""
    sliced = gpu_hours_panel(url, dataset, 'vgpu!=""').gpu_hours
    promql = {team: round(hours - sliced.get(team, 0), 3) for team, hours in panel.gpu_hours.items()}
    shared_nodes = [f"node!={node.name}" for node in dataset.fleet.world.nodes if not node.whole_cards]
    report = ledger.report(period_of(dataset.period()), by="team", where=shared_nodes)
    require_close("PromQL's answer, beside the ledger's,", promql, by_team(report))
