"""The `departments` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import Row, View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core import formatting

if TYPE_CHECKING:
    from rich.console import Console

_BASES = {
    "usage": "The cost of held GPUs. A statement adds shared cost, unused reservations, adjustments and credits.",
    "statement": "All the lines of the month's statement.",
}


def departments(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    where: options.Where = None,
    statement: Annotated[
        bool, Option("--statement", help="Add up the statement of --month, in place of the period's usage.")
    ] = False,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show the tree of departments and teams, with subtotals.

    With no period, it covers all that was ingested.
    """
    from msgspec.structs import asdict

    from gpuledger.model.results.departments import TreeRow

    period = options.period_of(month, last, start, end)
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        tree = books.departments(period, where=where or (), statement=statement)
    rows = [asdict(row) for row in tree.rows]

    def table(console: "Console") -> None:
        from gpuledger.cli import tables

        if not rows:
            console.print("Nothing to report.", style="bold")
            return
        console.print(f"Departments, {formatting.time_range(tree.start, tree.end, books.timezone)}", style="bold")
        console.print(f"{_BASES[tree.basis]}\n", style="dim")
        columns = [
            tables.Column("department or team", _indented_name, numeric=False),
            tables.number_column("held", "held_gpu_hours"),
            tables.number_column("billed", "billed_gpu_hours", drop_rank=1),
            tables.money_column("cost", "cost", tree.currency, style="bold"),
        ]
        tables.print_table(console, columns, rows, asdict(tree.totals))
        if tree.reconciliation:
            console.print()
            tables.print_reconciled_part(console, tree.reconciliation, tree.currency)

    show(View(tree, TreeRow.__struct_fields__, rows, table, tree.findings), output, all_findings)


def _indented_name(row: Row) -> str:
    name = f"{row['department']}:" if row["team"] is None else row["team"]
    return f"{'  ' * row['depth']}{formatting.printable(name)}"
