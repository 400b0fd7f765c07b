"""The `explain` command."""

from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import Row, View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core import formatting
from gpuledger.core.formatting import printable

if TYPE_CHECKING:
    from rich.console import Console

_ROWS_IN_A_TABLE = 12


def explain(
    line: Annotated[str | None, Argument(metavar="[LINE]", help="Explain the statement line with this id.")] = None,
    team: options.Team = None,
    workload: Annotated[
        str | None, Option(metavar="ID", help="Explain this workload, named as for `gpuledger job`.")
    ] = None,
    cluster: Annotated[
        str | None,
        Option(metavar="NAME", help="Look for the workload in this cluster, if several have one of that name."),
    ] = None,
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    samples: Annotated[bool, Option("--samples", help="Also show the readings of the workload's cards.")] = False,
    limit: Annotated[
        int | None, Option(metavar="N", help="Show at most N rows in each list. [default: 12 in a table, else all]")
    ] = None,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Break a statement line, a team or a workload down into its rules, holdings, cards, hours and gaps."""
    from gpuledger.model.measures import REPORT_COLUMNS
    from gpuledger.model.results.rows import SAMPLE_COLUMNS

    period, most = options.period_of(month, last, start, end), _ROWS_IN_A_TABLE if limit is None else limit
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        limit = most if output == Format.TABLE else limit
        result = books.explain(
            line, period, team=team, workload=workload, cluster=cluster, samples=samples, limit=limit
        )
    holding_columns = "cluster", "namespace", "workload", "uid", "start", "end", "known_from", *REPORT_COLUMNS
    columns, rows = (holding_columns, result.holdings) if result.samples is None else (SAMPLE_COLUMNS, result.samples)
    show(
        View(result, columns, rows, lambda console: _print(console, result, books.timezone, most), result.findings),
        output,
        all_findings,
    )


def _print(console: "Console", result: "gpuledger.Explanation", zone: str, most: int) -> None:
    from gpuledger.cli.tables import Column, money_column, number_column, print_table, text_column

    def when(title: str, key: str, drop_rank: int = 0) -> Column:
        return Column(title, lambda row: formatting.moment(row[key], zone), numeric=False, drop_rank=drop_rank)

    def section(columns: list[Column], rows: Sequence[Row], omitted: int = 0) -> None:
        if rows:
            console.print()
            print_table(console, columns, rows[:most])
        if more := omitted + len(rows[most:]):
            console.print(f"and {more:,} more: pass --limit, or --format json", style="dim")

    amount = Decimal(result.line["amount"]) if result.line else result.totals["cost"]
    what = f"{result.line['team']}: {result.line['description']}" if result.line else result.subject
    console.print(printable(f"{what}, {formatting.money(amount, result.currency)}"), style="bold")
    console.print(f"{formatting.time_range(result.start, result.end, zone)}\n", style="dim")
    for step in result.steps:
        console.print(printable(step), soft_wrap=True)
    hours = number_column("billed", "billed_gpu_hours", decimals=2)
    used = [number_column("held", "held_gpu_hours", decimals=2), number_column("busy", "busy_gpu_hours", 2, 2), hours]
    used += [Column("coverage", lambda row: formatting.percent(row["coverage"]), drop_rank=3)]
    used += [money_column("cost", "cost", result.currency)]
    section([text_column("place", "rule"), hours, text_column("rule", "")], result.rules)
    holding = [
        text_column("workload"),
        text_column("namespace", drop_rank=4),
        when("start", "start", 1),
        when("end", "end", 1),
    ]
    section([*holding, *used], result.holdings, result.omitted["holdings"])
    section([text_column("node"), text_column("gpu", "card"), *used], result.cards, result.omitted["cards"])
    section([when("hour", "hour"), *used], result.hours)
    gaps = [number_column(name, f"{name}_gpu_hours", decimals=2) for name in ("unmeasured", "estimated")]
    section([when("gap from", "from"), when("to", "to"), *gaps], result.gaps)
    sample = [
        Column("sample", lambda row: f"{row['time']:%Y-%m-%dT%H:%M:%SZ}", numeric=False),
        text_column("gpu", "card"),
    ]
    section([*sample, text_column("signal"), number_column("value", "value", decimals=2)], result.samples or [])
