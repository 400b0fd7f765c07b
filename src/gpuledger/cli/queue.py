"""The `queue` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, show
from gpuledger.cli.service import open_ledger
from gpuledger.model.keys import QUEUE_KEYS, list_for_help

if TYPE_CHECKING:
    from rich.console import Console

_BY = f"Group by {list_for_help(QUEUE_KEYS)}. Separate several with commas. [default: team]"


def queue(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    by: Annotated[
        list[str] | None, Option(metavar="KEYS", help=_BY, autocompletion=options.completing(*QUEUE_KEYS))
    ] = None,
    where: options.Where = None,
    objective: Annotated[
        str | None,
        Option(metavar="10m", help="Take this as the longest acceptable wait. [default: the settings', or 10m]"),
    ] = None,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show how long work waits for GPUs."""
    from gpuledger.model.results.rows import QUEUE_MEASURES

    books = open_ledger(ledger, config, service)
    result = books.queue(
        options.period_of(month, last, start, end), by=by or (), where=where or (), objective=objective
    )
    columns = [*result.by, *QUEUE_MEASURES]
    show(
        View(result, columns, result.rows, lambda console: _print(console, result, books.timezone), result.findings),
        output,
        all_findings,
    )


def _print(console: "Console", result: "gpuledger.QueueReport", zone: str) -> None:
    from gpuledger.cli.tables import Column, number_column, print_table, text_column
    from gpuledger.core.formatting import duration, percent, time_range

    def duration_column(title: str, key: str, drop_rank: int = 0) -> Column:
        return Column(title, lambda row: duration(row[key]), drop_rank=drop_rank)

    if not result.rows:
        console.print("Nothing to report.", style="bold")
        return
    console.print(f"Waits for GPUs, {time_range(result.start, result.end, zone)}\n", style="bold")
    columns = [
        *map(text_column, result.by),
        number_column("started", "started", decimals=0),
        duration_column("p50", "wait_p50_seconds"),
        duration_column("p95", "wait_p95_seconds"),
        duration_column("longest", "wait_max_seconds", drop_rank=3),
        Column(f"within {duration(result.objective_seconds)}", lambda row: percent(row["met_objective_ratio"])),
        number_column("waiting", "waiting", decimals=0),
        duration_column("for up to", "longest_waiting_seconds", drop_rank=1),
        number_column("GPU-h waited", "waiting_gpu_hours", drop_rank=2),
    ]
    if result.totals["preempted"]:
        columns.append(number_column("GPU-h preempted", "preempted_gpu_hours", drop_rank=2))
    print_table(console, columns, result.rows, result.totals)
