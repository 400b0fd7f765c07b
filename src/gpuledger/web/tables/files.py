"""Turns rows into a file to download. Text stays text in a spreadsheet, and the file's name says what it is of."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote

from starlette.responses import Response

from gpuledger.books.exports.files import csv_cell, write_csv
from gpuledger.books.exports.views import ColumnType, tidy
from gpuledger.books.exports.workbook import write_single_sheet
from gpuledger.core.errors import InputError
from gpuledger.web.tables.table import Table

CSV = "text/csv; charset=utf-8"
XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_LONGEST_PART = 40


def name_file(parts: Iterable[str | None], suffix: str) -> str:
    """Joins parts such as a title, a team and a period into a name that every file system takes."""
    words = (re.sub(r"\W+", "-", part).strip("-")[:_LONGEST_PART] for part in parts if part)
    return f"{'-'.join(list(filter(None, words))[:6])}.{suffix}"


def as_attachment(name: str, media_type: str, content: bytes) -> Response:
    disposition = f'attachment; filename="{name.encode("ascii", "replace").decode().replace("?", "_")}"'
    if not name.isascii():
        disposition += f"; filename*=UTF-8''{quote(name)}"
    return Response(content, 200, {"Content-Disposition": disposition}, media_type)


def to_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    file = io.BytesIO()
    write_csv(file, list(map(csv_cell, header)), ([csv_cell(tidy(value)) for value in row] for row in rows))
    return file.getvalue()


def download_table(table: Table, suffix: str, about: Sequence[str | None], currency: str) -> Response:
    """Returns all of a table's rows as a file. The total is left out, so that a sum over a column is right."""
    types: dict[str, ColumnType] = {column.key: column.file_type for column in table.columns}
    rows = [[column.value_of(row) for column in table.columns] for row in table.rows]
    if {"money", "rate"} & {*types.values()}:
        types["currency"] = "text"
        rows = [[*row, currency] for row in rows]
    name = name_file([table.title.lower(), *about], suffix)
    if suffix == "csv":
        return as_attachment(name, CSV, to_csv(list(types), rows))
    if suffix == "xlsx":
        return as_attachment(name, XLSX, write_single_sheet(types, rows, currency))
    raise InputError(f"A table can be downloaded as csv or xlsx, and not as {suffix!r}.")
