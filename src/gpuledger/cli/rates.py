"""The `rates` command."""

from typing import TYPE_CHECKING, Annotated

import typer

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import Row, View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core import formatting

if TYPE_CHECKING:
    from rich.console import Console

_COST_TITLES = {
    "write_down_cost": "write-down",
    "support_cost": "support",
    "energy_cost": "energy",
    "cloud_cost": "cloud",
    "pools_cost": "pools",
}


def rates(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    by: Annotated[str, typer.Option(metavar="KEYS", help="Any of gpu_model, cluster and supply.")] = "gpu_model",
    where: Annotated[
        list[str] | None, typer.Option(metavar="KEY=GLOB", help="Keep only some clusters or GPU models.")
    ] = None,
    occupancy: Annotated[
        float, typer.Option(metavar="FRACTION", help="The part of the capacity that you expect to be held.")
    ] = 0.8,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show what each GPU model cost, and the rate at which it breaks even."""
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        period = options.period_of(month, last, start, end)
        result = books.rates(period, by=by, where=where or (), occupancy=occupancy)
    columns = [*result.by, *result.totals]
    view = View(result, columns, result.rows, lambda console: _print(console, result, books.timezone), result.findings)
    show(view, output, all_findings)


def _print(console: "Console", result: "gpuledger.BreakEvenRates", zone: str) -> None:
    from gpuledger.cli.tables import Column, money_column, number_column, print_table, text_column

    def rate_column(title: str, key: str) -> Column:
        return Column(title, lambda row: formatting.rate(row[key], result.currency), style="bold")

    if not result.rows:
        console.print("Nothing to report.", style="bold")
        return
    totals: Row = result.totals
    period = formatting.time_range(result.start, result.end, zone)
    console.print(f"Cost and break-even rates, {period}{', so far' if result.provisional else ''}\n", style="bold")
    keys = [text_column(key) for key in result.by]
    rate_columns = [
        money_column("cost", "cost", result.currency),
        number_column("capacity", "capacity_gpu_hours", drop_rank=2),
        number_column("billed", "billed_gpu_hours", drop_rank=1),
        Column("occupancy", lambda row: formatting.percent(row["occupancy_ratio"])),
        rate_column("break-even", "break_even_rate"),
        rate_column(f"at {result.occupancy * 100:g}%", "break_even_rate_at_occupancy"),
    ]
    print_table(console, [*keys, *rate_columns], result.rows, totals)
    parts = [money_column(title, key, result.currency) for key, title in _COST_TITLES.items() if totals[key]]
    if totals["energy_kwh"] is not None:
        parts.append(number_column("GPU kWh", "energy_kwh", drop_rank=1))
    if totals["carbon_kg_co2e"] is not None:
        parts.append(number_column("kg CO2e", "carbon_kg_co2e", drop_rank=2))
    if parts:
        console.print()
        print_table(console, [*keys, *parts], result.rows, totals)
