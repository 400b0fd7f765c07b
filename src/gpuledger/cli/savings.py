"""The `act saved` command."""

from typing import TYPE_CHECKING

from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, progress_bar, show
from gpuledger.cli.service import open_ledger

if TYPE_CHECKING:
    from rich.console import Console

    from gpuledger.model.results.savings import Savings

_COLUMNS = ("basis", "policy", "team", "warnings", "actions", "undone", "came_back", "gpu_hours", "cost", "estimated")


def saved(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    where: options.Where = None,
    rate: options.Rate = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Estimate what the policies saved, and what those that are not enforced would have.

    With no period, it covers the last 30 days.
    """
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        result = books.savings(options.period_of(month, last, start, end), where=where or (), rate=rate)
    tables = {"saved": result.saved, "would_save": result.would_save}
    rows = [{"basis": basis, **row, "estimated": True} for basis, table in tables.items() for row in table["rows"]]
    show(View(result, _COLUMNS, rows, lambda console: _print(console, result, books.timezone), result.findings), output)


def _print(console: "Console", result: "Savings", zone: str) -> None:
    from gpuledger.cli.tables import money_column, number_column, print_table, text_column
    from gpuledger.core.formatting import time_range

    period = time_range(result.start, result.end, zone)
    console.print(f"Estimated savings, {period}", style="bold")
    counts = [number_column(name, name, drop_rank=2, decimals=0) for name in ("warnings", "actions", "undone")]
    columns = [
        text_column("policy"),
        text_column("team"),
        *counts,
        number_column("came back", "came_back", drop_rank=1, decimals=0),
        number_column("GPU-hours", "gpu_hours"),
        money_column("worth", "cost", result.currency, style="bold"),
    ]
    if result.saved["rows"]:
        console.print()
        print_table(console, columns, result.saved["rows"], result.saved["totals"])
    else:
        console.print("No policy warned or acted.")
    if result.would_save["rows"]:
        console.print("\nWhat the policies that are not enforced would have done", style="bold")
        print_table(console, columns, result.would_save["rows"], result.would_save["totals"])
    console.print(f"\n{result.method}", style="dim")
