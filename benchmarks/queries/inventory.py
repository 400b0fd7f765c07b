"""The first report after an entry is added to the inventory, against the report before it."""

from functools import partial
from pathlib import Path

from benchmarks.fleets.large_fleet import CARDS_A_NODE, MODELS
from benchmarks.fleets.large_ledger import (
    FLEET,
    MONTH,
    MONTH_DAYS,
    PERIOD,
    SETTINGS,
    held_by_team,
    large_copy,
    large_ledger,
)
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import by_team, period_of, require_close
from benchmarks.harness.commands import Cost, run_on
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Comparison, Row, seconds
from gpuledger import Ledger

TITLE = f"{FLEET}, {MONTH_DAYS} days"
_SHORT_NAME = "H100"
_ENTRIES = {
    "16 new nodes": ("new[01-16]", "NVIDIA B200"),
    "256 nodes as their exporters show them": ("gpu[000-255]", MODELS[0].name),
    "256 nodes whose model gets another name": ("gpu[000-255]", _SHORT_NAME),
}


def measure(bench: Bench) -> list[Row | Comparison]:
    source = large_ledger()
    rounds = bench.interleaved({name: partial(_report_around, source, *entry) for name, entry in _ENTRIES.items()})
    rows: list[Row | Comparison] = []
    for name, costs in zip(_ENTRIES, rounds, strict=True):
        before, first, second = ([cost.seconds for cost in own] for own in zip(*costs, strict=True))
        work, peak_bytes = (
            f"The first report after an inventory entry of {name}",
            max(own[1].peak_bytes for own in costs),
        )
        rows.append(Comparison(work, first, "The report before it", before, 3, peak_bytes))
        rows.append(Row(f"The second report after an entry of {name}", seconds(second)))
    return rows


def _report_around(source: Path, nodes: str, gpu_model: str) -> tuple[Cost, Cost, Cost]:
    with large_copy(source) as (folder, config):
        report = partial(run_on, folder, config, "report", "--month", MONTH)
        before = report()
        entry = f'[[inventory]]\nnodes = "{nodes}"\ngpu_model = "{gpu_model}"\ngpus_per_node = {CARDS_A_NODE}\n'
        config.write_text(f"{SETTINGS}\n{entry}")
        _store_settings(folder, config)
        first, second = report(), report()
        ledger = Ledger(folder, config=config)
        held = by_team(ledger.report(period_of(PERIOD)))
        require_close("The held hours", {team: hours for team, hours in held.items() if hours}, held_by_team())
        if not ledger.report(period_of(PERIOD), where=f"gpu_model={gpu_model}").totals["capacity_gpu_hours"]:
            raise BenchmarkError(f"The report has no capacity of the inventory's {gpu_model}.")
    return before, first, second


def _store_settings(folder: Path, config: Path) -> None:
    """Makes the file the ledger's own, as the next ingest would. `apply` would also do the work that is to be timed."""
    Ledger(folder, config=config)._apply_settings()
