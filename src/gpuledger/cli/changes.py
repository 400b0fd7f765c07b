"""The `changes` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import Row, View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core.formatting import printable

if TYPE_CHECKING:
    from rich.console import Console

_MOST_EXPLAINED = 10


def changes(
    month: Annotated[
        str | None,
        Option(metavar="2026-11", help="Compare this month with the one before it. [default: last month]"),
    ] = None,
    team: options.Team = None,
    where: Annotated[
        list[str] | None,
        Option("--where", metavar="team=GLOB", help="Keep only these teams. team!=GLOB leaves them out instead."),
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show why each team's bill differs from the month before.

    The difference is split into volume, mix of GPU models, service units for each GPU-hour, rate, usage that moved
    between teams, and the statement's other lines.
    """
    from msgspec.structs import asdict

    from gpuledger.model.results.changes import Change

    with progress_bar() as progress:
        result = open_ledger(ledger, config, service, progress).changes(month, team=team, where=where or ())
    rows = [asdict(row) | {"workloads": "; ".join(one.name for one in row.workloads)} for row in result.rows]
    columns = ["team", *Change.__struct_fields__, "largest", "workloads"]
    show(View(result, columns, rows, lambda console: _print(console, result), result.findings), output)


def _print(console: "Console", result: "gpuledger.Changes") -> None:
    from msgspec.structs import asdict

    from gpuledger.cli.tables import Column, money_column, print_table, text_column
    from gpuledger.model.results.changes import GPU_PARTS, OTHER_PARTS, signed

    def part(name: str) -> Column:
        def cell(row: Row) -> str:
            return signed(row[name], result.currency) if row[name] else ""

        return Column(name, cell)

    if not result.rows:
        console.print("Nothing to report.", style="bold")
        return
    console.print(f"From the statement of {result.previous_month} to that of {result.month}", style="bold")
    console.print(f"{result.month} has not ended.\n" if result.provisional else "", style="dim")
    columns = [
        text_column("team"),
        money_column(result.previous_month, "total_before", result.currency),
        *(part(name) for name in (*GPU_PARTS, *OTHER_PARTS) if any(getattr(row, name) for row in result.rows)),
        money_column(result.month, "total_after", result.currency, style="bold"),
    ]
    print_table(console, columns, [asdict(row) for row in result.rows], asdict(result.totals))
    explained = [row for row in result.rows if row.workloads][:_MOST_EXPLAINED]
    if explained:
        console.print("\nThe workloads behind the largest part", style="bold")
    for row in explained:
        behind = ", ".join(f"{one.name} ({signed(one.amount, result.currency)})" for one in row.workloads)
        console.print(printable(f"{row.team}, {row.largest}: {behind}"), soft_wrap=True)
