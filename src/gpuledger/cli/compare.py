"""The `compare` command."""

from decimal import Decimal
from typing import TYPE_CHECKING

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import Row, View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core import formatting

if TYPE_CHECKING:
    from rich.console import Console


def compare(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    where: options.Where = None,
    rate: options.Rate = None,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show each team's bill under the four billing models, and who gains by a switch."""
    from gpuledger.model.results.rows import COMPARED
    from gpuledger.model.settings.schema import BILLING_MODELS

    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        result = books.compare(options.period_of(month, last, start, end), where=where or (), rate=rate)
    rows = [
        {"team": row["team"], "model": key, **outcome}
        for row in result.rows
        for key in BILLING_MODELS
        if (outcome := row[key])
    ]
    columns = ["team", "model", *COMPARED]
    show(
        View(result, columns, rows, lambda console: _print(console, result, books.timezone), result.findings),
        output,
        all_findings,
    )


def _print(console: "Console", result: "gpuledger.Comparison", zone: str) -> None:
    from gpuledger.cli.tables import Column, print_table, text_column
    from gpuledger.model.settings.schema import BILLING_MODELS

    def column(title: str, model: str, key: str, drop_rank: int = 0) -> Column:
        def cell(row: Row) -> str:
            value = row[model][key]
            if not isinstance(value, Decimal):
                return formatting.number(value)
            sign = "+" if value > 0 and key != "cost" else ""
            return sign + formatting.money(value, result.currency)

        return Column(title, cell, drop_rank=drop_rank, style="dim" if drop_rank else "")

    if not result.rows:
        console.print("Nothing to report.", style="bold")
        return
    totals: Row = result.totals
    others = [model for model in BILLING_MODELS if model != result.model and totals[model]]
    measure = "billed_gpu_hours" if totals[result.model]["cost"] is None else "cost"
    period = formatting.time_range(result.start, result.end, zone)
    console.print(f"{'Bills' if measure == 'cost' else 'Billed hours'} by billing model, {period}\n", style="bold")
    columns = [text_column("team"), column(f"{result.model} (now)", result.model, measure)]
    for model in others:
        columns.append(column(model, model, measure))
        if measure == "cost":
            columns.append(column("change", model, "change", 1))
    print_table(console, columns, result.rows, result.totals)
    if measure == "cost":
        console.print(
            "\nThese are today's figures, without the idle cost, adjustments and credits of a statement.", style="dim"
        )
    if any(totals[model]["change"] for model in others):
        console.print("\nThe change in each bill if prices were scaled to bring in the same total:\n")
        scaled = [column(model, model, "change_at_same_total") for model in others]
        print_table(console, [text_column("team"), *scaled], result.rows)
