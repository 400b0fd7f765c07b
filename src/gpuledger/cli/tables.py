"""Prints tables for people. A figure is never cut: on a narrow terminal, the least needed columns are left out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gpuledger.cli.output import Row
from gpuledger.core.formatting import UNKNOWN, money, number, percent, printable
from gpuledger.model.measures import utilization_of_row
from gpuledger.model.results.reconciliation import ReconciledPart

_GAP = "  "


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[Row], str]
    numeric: bool = True
    drop_rank: int = 0
    """On a narrow terminal, the columns with the highest rank are left out first. A column of rank 0 always stays."""
    style: str = ""


def text_column(key: str, title: str | None = None, drop_rank: int = 0) -> Column:
    return Column(
        key if title is None else title,
        lambda row: printable(str(row.get(key) or UNKNOWN)),
        numeric=False,
        drop_rank=drop_rank,
    )


def number_column(title: str, key: str, drop_rank: int = 0, decimals: int = 1) -> Column:
    return Column(title, lambda row: number(row[key], decimals), drop_rank=drop_rank)


def money_column(title: str, key: str, currency: str, drop_rank: int = 0, style: str = "") -> Column:
    return Column(title, lambda row: money(row.get(key), currency), drop_rank=drop_rank, style=style)


def bar(ratio: float | None, width: int = 10) -> str:
    filled = round(min(ratio or 0, 1) * width)
    return "" if ratio is None else "█" * filled + "·" * (width - filled)


def usage_columns(model: str, currency: str, totals: Row) -> list[Column]:
    columns = [
        number_column("held", "held_gpu_hours"),
        number_column("active", "active_gpu_hours", drop_rank=0 if model == "active" else 5),
        number_column("busy", "busy_gpu_hours", drop_rank=2),
        number_column("effective", "effective_gpu_hours", drop_rank=3),
        Column("util", lambda row: percent(utilization_of_row(row)), drop_rank=1),
        Column("", lambda row: bar(utilization_of_row(row)), numeric=False, drop_rank=7, style="green"),
        number_column("kWh", "energy_kwh", drop_rank=6),
        Column("coverage", lambda row: percent(row["coverage"]), drop_rank=4),
    ]
    if model != "held":
        columns += [number_column("billed", "billed_gpu_hours")]
    if totals["estimated_gpu_hours"]:
        columns += [number_column("estimated", "estimated_gpu_hours", drop_rank=1)]
    if totals.get("service_units") is not None:
        columns += [number_column("service units", "service_units", drop_rank=1)]
    if totals["cost"] is not None:
        columns += [money_column("cost", "cost", currency, style="bold")]
    return columns


def print_table(console: Console, columns: Sequence[Column], rows: Sequence[Row], total: Row | None = None) -> None:
    cells = {
        column: [column.title, *map(column.cell, rows), *([_total_cell(column, columns, total)] if total else [])]
        for column in columns
    }
    # Looking up how wide each character is would take a large table longer than its query.
    narrow = {column: all(cell_len(one) == 1 for one in set("".join(own))) for column, own in cells.items()}
    widths = {column: max(map(len if narrow[column] else cell_len, own)) for column, own in cells.items()}
    shown = list(columns)
    while console.is_terminal and sum(widths[column] + len(_GAP) for column in shown) - len(_GAP) > console.width:
        if not (least := max(shown, key=lambda column: column.drop_rank)).drop_rank:
            break
        shown.remove(least)

    def padded(column: Column) -> list[str]:
        pad, width = str.rjust if column.numeric else str.ljust, widths[column]
        if narrow[column]:
            return [pad(cell, width) for cell in cells[column]]
        return [pad(cell, width + len(cell) - cell_len(cell)) for cell in cells[column]]

    title, *body = zip(*map(padded, shown), strict=True)
    rule = ("─" * (sum(widths[column] + len(_GAP) for column in shown) - len(_GAP)),)
    styles = [column.style for column in shown]
    # Each line is its cells, the style of the whole line, and the style of each cell.
    last = [(rule, "dim", None), (body.pop(), "bold", styles)] if total else []
    lines = [(title, "bold", None), (rule, "dim", None), *((own, "", styles) for own in body), *last]
    if not console.is_terminal:
        console.file.write("".join([_GAP.join(own).rstrip() + "\n" for own, _, _ in lines]))
        return
    for own, style, cell_styles in lines:
        text = Text(_GAP, style).join(map(Text, own, cell_styles or repeat("")))
        text.rstrip()
        console.print(text, soft_wrap=True)


def _total_cell(column: Column, columns: Sequence[Column], total: Row) -> str:
    if column is columns[0]:
        return "total"
    return column.cell(total) if column.numeric or not column.title else ""


def print_reconciled_part(console: Console, part: ReconciledPart, currency: str) -> None:
    advice = " See `gpuledger reconcile`." if part.open_breaks else ""
    console.print(
        part.describe(currency) + advice, style="" if part.within_tolerance else "bold yellow", soft_wrap=True
    )
