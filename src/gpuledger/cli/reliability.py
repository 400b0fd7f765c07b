"""The `reliability` command."""

from collections.abc import Sequence
from enum import StrEnum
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

    from gpuledger.cli.tables import Column

_ROWS_IN_A_SUMMARY = 10


class By(StrEnum):
    GPU_MODEL = "gpu_model"
    RACK = "rack"
    NODE = "node"
    CAUSE = "cause"
    TEAM = "team"


def reliability(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    by: Annotated[By | None, typer.Option(help="Show only this table, whole. CSV is by node otherwise.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="KEY=GLOB", help="Keep only some clusters, nodes, GPU models or racks.")
    ] = None,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show availability, MTBF and MTTR, the nodes that keep failing, and what failures cost."""
    from gpuledger.model.results.reliability import FailureCause, HurtTeam, Reliability

    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        result = books.reliability(options.period_of(month, last, start, end), where=where or ())
    columns = (FailureCause if by == By.CAUSE else HurtTeam if by == By.TEAM else Reliability).__struct_fields__

    def table(console: "Console") -> None:
        _print(console, result, by, books.timezone)

    show(View(result, columns, _rows(result, by or By.NODE), table, result.findings), output, all_findings)


def _rows(result: "gpuledger.ReliabilityReport", by: By) -> list[Row]:
    from msgspec.structs import asdict

    return [asdict(row) for row in getattr(result, f"{by}s")]


def _print(console: "Console", result: "gpuledger.ReliabilityReport", by: By | None, zone: str) -> None:
    from msgspec.structs import asdict

    from gpuledger.cli.tables import print_table

    if not result.nodes and not result.teams:
        console.print("Nothing to report.", style="bold")
        return
    console.print(f"Reliability, {formatting.time_range(result.start, result.end, zone)}", style="bold")
    for key in [by] if by else list(By):
        rows = _rows(result, key)
        if not by and key == By.NODE:
            rows = [row for row in rows if row["outages"] or row["failed_jobs"]]
        if rows and (by or key != By.RACK or any(row["rack"] for row in rows)):
            shown = rows if by else rows[:_ROWS_IN_A_SUMMARY]
            has_total = key == (by or By.GPU_MODEL) and key not in (By.CAUSE, By.TEAM)
            console.print()
            print_table(console, _columns(key, result.currency), shown, asdict(result.totals) if has_total else None)
            if len(rows) > len(shown):
                console.print(f"--by {key} shows all {len(rows):,}.", style="dim")
    if result.lemons and by in (None, By.NODE):
        console.print("\nLemon nodes", style="bold")
        for lemon in result.lemons:
            console.print(formatting.printable(f"{lemon.node}: {lemon.evidence}"), markup=False)


def _columns(key: By, currency: str) -> Sequence["Column"]:
    from gpuledger.cli.tables import Column, money_column, number_column, text_column

    def count_column(title: str, name: str, drop_rank: int = 0) -> Column:
        return Column(title, lambda row: f"{row[name]:,}", drop_rank=drop_rank)

    def duration_column(title: str, name: str) -> Column:
        return Column(title, lambda row: formatting.duration(None if row[name] is None else row[name] * 3600))

    first, outages = text_column(key.value), count_column("outages", "outages")
    harm = [count_column("jobs ended", "failed_jobs", 2), money_column("refundable", "refund_cost", currency, 4)]
    down = [number_column("hours down", "down_hours", drop_rank=1), money_column("downtime", "down_cost", currency, 5)]
    if key == By.TEAM:
        return [first, harm[0], number_column("GPU-hours", "refund_gpu_hours"), harm[1]]
    if key == By.CAUSE:
        return [first, outages, count_column("nodes", "nodes", 3), *down, *harm]
    size = [] if key == By.NODE else [count_column("nodes", "nodes", 3)]
    availability = Column("available", lambda row: formatting.percent(row["availability"], 3), style="bold")
    times = [duration_column("MTBF", "mtbf_hours"), duration_column("MTTR", "mttr_hours")]
    return [first, *size, availability, outages, *times, *down, *harm]
