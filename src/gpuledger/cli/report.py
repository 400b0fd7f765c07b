"""The `report` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import Row, View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core import formatting
from gpuledger.model.keys import REPORT_KEYS, list_for_help

if TYPE_CHECKING:
    from collections.abc import Sequence
    from decimal import Decimal

    from rich.console import Console

_BY = f"Group by {list_for_help(REPORT_KEYS)}. Separate several with commas. [default: team]"


def report(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    by: Annotated[
        list[str] | None, Option(metavar="KEYS", help=_BY, autocompletion=options.completing(*REPORT_KEYS))
    ] = None,
    where: options.Where = None,
    model: options.Model = None,
    rate: options.Rate = None,
    sort: Annotated[
        list[str] | None,
        Option(metavar="COLUMNS", help="Sort by these keys or measures, such as held or busy:asc. [default: cost]"),
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", help="Show only the first N rows. The totals still cover all rows.")
    ] = None,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show what each team held, used and owes.

    With no period, the report covers all that was ingested.
    """
    period = options.period_of(month, last, start, end)
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        result = books.report(
            period, by=by or (), where=where or (), model=model, rate=rate, sort=sort or (), limit=limit
        )
    show(report_view(result, books.timezone, "GPU chargeback"), output, all_findings)


def report_view(result: "gpuledger.Report", zone: str, title: str) -> View:
    from gpuledger.model.measures import REPORT_COLUMNS

    def table(console: "Console") -> None:
        if result.totals["held_gpu_hours"] is None:
            console.print("Nothing to report.", style="bold")
        else:
            _print_report(console, result, zone, title)

    return View(result, [*result.by, *REPORT_COLUMNS], result.rows, table, result.findings)


def _print_report(console: "Console", result: "gpuledger.Report", zone: str, title: str) -> None:
    from gpuledger.cli import tables

    totals: Row = result.totals

    def at_prices(rates: "Sequence[Decimal]", unit: str) -> str:
        prices = [formatting.rate(rate, result.currency) for rate in rates]
        return f" at {' to '.join(dict.fromkeys([prices[0], prices[-1]]))} {unit}" if prices else ""

    bases = []
    if result.rates or not result.service_unit_rates:
        bases.append(f"{result.model} hours{at_prices(result.rates, 'an hour')}")
    if result.service_unit_rates:
        bases.append(f"service units{at_prices(result.service_unit_rates, 'each')}")
    console.print(
        f"{title}, {formatting.time_range(result.start, result.end, zone)}",
        style="bold",
    )
    console.print(f"In GPU-hours. Billed by {', and by '.join(bases)}.\n", style="dim")
    if result.rows:
        columns = [*map(tables.text_column, result.by), *tables.usage_columns(result.model, result.currency, totals)]
        tables.print_table(console, columns, result.rows, totals)
        if result.omitted_rows:
            console.print(f"The total includes {result.omitted_rows:,} rows that are not shown.", style="dim")
        console.print()
    else:
        console.print("Nobody held a GPU.\n")
    for key, what in (("unused_cost", "for reserved GPUs that were not used"), ("idle_cost", "for the platform")):
        if totals[key]:
            console.print(f"Statements add {formatting.money(totals[key], result.currency)} {what}")
    if result.statement_note:
        console.print(result.statement_note)
    if result.provisional:
        console.print("Provisional: a pool is divided again until its month ends")
    if capacity := totals["capacity_gpu_hours"]:
        parts = (
            f"{formatting.number(hours)} {name} ({formatting.percent(hours / capacity)})"
            for name in ("held", "free", "unavailable", "unknown")
            if (hours := totals[f"{name}_gpu_hours"]) or name in ("held", "free")
        )
        console.print(f"Capacity {formatting.number(capacity)} = {' + '.join(parts)}")
    if billed := totals["billed_gpu_hours"]:
        measured = f"{formatting.percent(totals['coverage'], 1)} of held time has an activity reading"
        if estimated := totals["estimated_gpu_hours"]:
            measured += f"; {formatting.percent(estimated / billed, 1)} of the bill is an estimate"
        console.print(measured)
    if result.reconciliation:
        tables.print_reconciled_part(console, result.reconciliation, result.currency)
