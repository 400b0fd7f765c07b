"""Writes every view as a sheet of one workbook. Numbers and dates keep their types, and text is never a formula."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC
from typing import Any, BinaryIO

import xlsxwriter

from gpuledger.books.exports.files import scratch_folder
from gpuledger.books.exports.selection import PARTIAL_VIEWS, findings_about_workloads
from gpuledger.books.exports.views import VIEWS, ColumnType, TableView, tidy, workloads_view
from gpuledger.core.errors import InputError
from gpuledger.core.money import minor_digits
from gpuledger.core.progress import Progress
from gpuledger.model.results.statements import Statement
from gpuledger.model.results.workload_costs import WorkloadCosts

MOST_ROWS = 1_048_575
_WIDEST_TEXT = 66
_NOTES = {
    "Months, Teams, Lines": "Each of these adds up to the statement's total.",
    "Days": PARTIAL_VIEWS["days"],
    "Workloads": PARTIAL_VIEWS["workloads"],
}
_WIDTHS: Mapping[ColumnType, int] = {"date": 11, "time": 21, "money": 15, "rate": 13}


def write_workbook(
    file: BinaryIO, statements: Sequence[Statement], workloads: Sequence[WorkloadCosts], progress: Progress
) -> int:
    longest = max(
        sum(len(one.days) for one in statements),
        sum(len(one.lines) for one in statements),
        *(len(one.rows) for one in workloads),
    )
    if longest > MOST_ROWS:
        raise InputError(
            f"These months have up to {longest:,} rows, and a sheet holds {MOST_ROWS:,}. "
            "Export fewer months, or use parquet."
        )
    packed = io.BytesIO()
    count = 0
    with _open_workbook(packed, max(minor_digits(one.currency) for one in statements)) as (book, formats):
        for name, view, own in _list_sheets(statements, workloads):
            count += _fill(book.add_worksheet(name), view.columns, _rows_of(name, view, own, progress), formats)
        _add_notes(book.add_worksheet("Notes"), workloads, formats["heading"])
        book.get_worksheet_by_name("Teams").activate()
    file.write(packed.getbuffer())
    return count


def write_single_sheet(columns: Mapping[str, ColumnType], rows: Sequence[Sequence[Any]], currency: str) -> bytes:
    """Returns a workbook of one table."""
    if len(rows) > MOST_ROWS:
        raise InputError(f"The table has {len(rows):,} rows, and a sheet holds {MOST_ROWS:,}. Take it as CSV.")
    packed = io.BytesIO()
    with _open_workbook(packed, minor_digits(currency)) as (book, formats):
        _fill(book.add_worksheet("Rows"), columns, (list(map(tidy, row)) for row in rows), formats)
    return packed.getvalue()


@contextmanager
def _open_workbook(packed: BinaryIO, decimals: int) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Gives a workbook, with a format for each type of column and for headings. Money has this many decimals."""
    patterns = {
        "text": "@",
        "date": "yyyy-mm-dd",
        "time": 'yyyy-mm-dd hh:mm "UTC"',
        "hours": "#,##0.00",
        "count": "#,##0",
        "ratio": "0.0%",
        "rate": "#,##0.00########",
        "money": f"#,##0.{'0' * decimals}".rstrip("."),
    }
    with scratch_folder() as scratch:
        book = xlsxwriter.Workbook(packed, {"constant_memory": True, "tmpdir": str(scratch)})
        formats = {kind: book.add_format({"num_format": pattern}) for kind, pattern in patterns.items()}
        yield book, formats | {"heading": book.add_format({"bold": True, "bottom": 1, "bg_color": "#EEF2F5"})}
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None


def _rows_of(name: str, view: TableView, statements: Sequence[Statement], progress: Progress) -> Iterator[list[Any]]:
    for done, statement in enumerate(statements):
        progress(f"Writing the sheet {name}", done / len(statements))
        yield from view.rows([statement])


def _list_sheets(
    statements: Sequence[Statement], workloads: Sequence[WorkloadCosts]
) -> Iterator[tuple[str, TableView, Sequence[Statement]]]:
    """Yields each sheet's name, view and months. The workloads of many months can take several sheets."""
    yield from ((name.capitalize(), view, statements) for name, view in VIEWS.items())
    sheets, room = list[list[Statement]](), -1
    for statement, own in zip(statements, workloads, strict=True):
        if len(own.rows) > room:
            sheets.append([])
            room = MOST_ROWS
        sheets[-1].append(statement)
        room -= len(own.rows)
    view = _without_empty_columns(workloads_view(workloads), statements)
    for number, months in enumerate(sheets, 1):
        yield "Workloads" if number == 1 else f"Workloads {number}", view, months


def _without_empty_columns(view: TableView, statements: Sequence[Statement]) -> TableView:
    empty = set(view.columns) - {"month", "status", "currency", "team", "workload"}
    for record in (record for statement in statements for record in view.records(statement)):
        empty = {name for name in empty if record[name] is None}
    return replace(view, columns={name: kind for name, kind in view.columns.items() if name not in empty})


def _add_notes(sheet: Any, workloads: Sequence[WorkloadCosts], heading: Any) -> None:
    sheet.write_row(0, 0, ["sheet", "how it relates to the statement"], heading)
    notes = [*_NOTES.items(), *(("Workloads", finding.message) for finding in findings_about_workloads(workloads))]
    for row, note in enumerate(notes, 1):
        sheet.write_row(row, 0, note)
    sheet.set_column(0, 0, 20)
    sheet.set_column(1, 1, 120)
    sheet.freeze_panes(1, 0)


def _fill(
    sheet: Any, columns: Mapping[str, ColumnType], rows: Iterable[Sequence[Any]], formats: Mapping[str, Any]
) -> int:
    kinds = list(columns.values())
    for column, name in enumerate(columns):
        _write_cell(sheet, (0, column), "text", name, formats["heading"])
    # The filter's button covers the end of a heading.
    widths = [max(len(name) + 3, _WIDTHS.get(kind, 0)) for name, kind in columns.items()]
    count, filled = 0, set[int]()
    for count, row in enumerate(rows, 1):
        for column, (kind, value) in enumerate(zip(kinds, row, strict=True)):
            if value is not None:
                filled.add(column)
                _write_cell(sheet, (count, column), kind, str(value) if kind == "text" else value, formats[kind])
                if kind == "text":
                    widths[column] = max(widths[column], len(str(value)) + 2)
    for column, width in enumerate(widths):
        # An empty column is hidden and not left out, so that formulas and programs find the others in their places.
        sheet.set_column(column, column, min(width, _WIDEST_TEXT), None, {"hidden": count > 0 and column not in filled})
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, count, len(kinds) - 1)
    return count


def _write_cell(sheet: Any, at: tuple[int, int], kind: ColumnType, value: Any, style: Any) -> None:
    if kind == "text" and value.startswith("<r>"):
        # XlsxWriter takes such a string for its own markup, and writes it unescaped. In pieces it is escaped.
        sheet.write_rich_string(*at, "<", "r", value[2:], style)
    elif kind == "text":
        sheet.write_string(*at, value, style)
    elif kind == "time":
        sheet.write_datetime(*at, value.astimezone(UTC).replace(tzinfo=None), style)
    elif kind == "date":
        sheet.write_datetime(*at, value, style)
    else:
        sheet.write_number(*at, float(value), style)
