"""The `budget` command."""

from typing import TYPE_CHECKING, Any

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import Row, View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core import formatting

if TYPE_CHECKING:
    from rich.console import Console


def budget(
    month: options.Month = None,
    team: options.Team = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show spending against the budgets, and where it is heading.

    With no month, it shows the budgets as they stand now.
    """
    from gpuledger.model.results.rows import BUDGET_COLUMNS

    with progress_bar() as progress:
        result = open_ledger(ledger, config, service, progress).budget(month, team=team)
    show(View(result, BUDGET_COLUMNS, result.rows, lambda console: _print(console, result), result.findings), output)


def _print(console: "Console", result: "gpuledger.BudgetReport") -> None:
    from gpuledger.cli.tables import Column, bar, print_table, text_column
    from gpuledger.model.results.usage import BUDGET_NOTE

    def amount(title: str, key: str, drop_rank: int = 0) -> Column:
        def cell(row: Row) -> str:
            value: Any = row[key]
            if row["unit"] == "money" or value is None:
                return formatting.money(value, result.currency)
            return f"{formatting.number(value)} {'h' if row['unit'] == 'gpu_hours' else 'SU'}"

        return Column(title, cell, drop_rank=drop_rank)

    console.print(f"Budgets in {result.month}\n" if result.rows else "Nothing to report.", style="bold")
    rows: list[Any] = result.rows
    holders = [key for key in ("department", "team") if any(row[key] not in (None, row["name"]) for row in rows)]
    additions = [key for key in ("topped_up", "carried_over") if any(row[key] for row in rows)]
    columns = [
        text_column("name", "budget"),
        *map(text_column, holders),
        text_column("until", drop_rank=4),
        amount("of", "budget", 1),
        *(amount(key.replace("_", " "), key, 7) for key in additions),
        amount("spent", "spent"),
        Column("", lambda row: bar(row["spent_ratio"]), numeric=False, drop_rank=6, style="green"),
        amount("balance", "balance", 3),
        amount("a day", "burn_per_day", 5),
        amount("forecast", "forecast", 2),
        text_column("runs_out", "runs out"),
    ]
    if result.rows:
        print_table(console, columns, result.rows)
        console.print(f"\n{BUDGET_NOTE}", style="dim")
