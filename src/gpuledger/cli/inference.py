"""The `inference` command."""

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

_KEYS_HELP = "Any of model, team, cluster, namespace, owner, gpu_model, caller, caller_team, hour, day and month."


def inference(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    by: Annotated[str, typer.Option(metavar="KEYS", help=_KEYS_HELP)] = "model",
    where: Annotated[
        list[str] | None, typer.Option(metavar="KEY=GLOB", help="Keep only what matches. The keys are those of --by.")
    ] = None,
    api_price: Annotated[
        str | None,
        typer.Option(metavar="IN/OUT", help="Compare with an API's price for a million tokens, such as 0.15/0.60."),
    ] = None,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show the tokens that models served, and what a million of them cost."""
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        period = options.period_of(month, last, start, end)
        result = books.inference(period, by=by, where=where or (), api_price=api_price)
    columns = [*result.by, *result.totals]
    view = View(result, columns, result.rows, lambda console: _print(console, result, books.timezone), result.findings)
    show(view, output, all_findings)


def _print(console: "Console", result: "gpuledger.InferenceReport", zone: str) -> None:
    from gpuledger.cli.tables import Column, money_column, number_column, print_table, text_column

    def price_column(title: str, key: str) -> Column:
        def cell(row: Row) -> str:
            mark = "~" if row["split"] == "estimated" and row[key] is not None else ""
            return mark + formatting.rate(row[key], result.currency)

        return Column(title, cell, drop_rank=1)

    if not result.rows:
        console.print("Nothing to report.", style="bold")
        return
    totals: Row = result.totals
    period = formatting.time_range(result.start, result.end, zone)
    console.print(f"Tokens and their cost, {period}\n", style="bold")
    keys = [text_column(key) for key in result.by]
    columns = [
        number_column("input", "input_tokens", decimals=0),
        number_column("cached", "cached_tokens", drop_rank=5, decimals=0),
        number_column("output", "output_tokens", decimals=0),
        number_column("requests", "requests", drop_rank=4, decimals=0),
        money_column("cost", "cost", result.currency),
        Column("per 1M", lambda row: formatting.rate(row["cost_per_million_tokens"], result.currency), style="bold"),
        price_column("1M in", "cost_per_million_input_tokens"),
        price_column("1M out", "cost_per_million_output_tokens"),
        number_column("kWh/1M", "kwh_per_million_tokens", drop_rank=3, decimals=2),
        Column("counted", lambda row: formatting.percent(row["counter_coverage"]), drop_rank=2),
    ]
    print_table(console, [*keys, *columns], result.rows, totals)
    if any(row["split"] == "estimated" for row in result.rows):
        note = f"~ is an estimate, in which an output token costs {result.output_weight:g} times an input token."
        console.print(note, style="dim", soft_wrap=True)
    if compared := [row for row in result.rows if row["api_cost"] is not None]:
        columns = [
            money_column("cost", "cost", result.currency),
            money_column("at the API", "api_cost", result.currency),
            number_column("break-even load (x)", "break_even_load", decimals=2),
            number_column("break-even tokens", "break_even_tokens", drop_rank=1, decimals=0),
        ]
        console.print()
        print_table(console, [*keys, *columns], compared, totals if totals["api_cost"] is not None else None)
