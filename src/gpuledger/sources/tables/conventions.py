"""What only the whole file can say: the order of day and month, the decimal mark, and whether ids are numbers."""

import re
from operator import itemgetter

import numpy as np

from gpuledger.core.errors import SourceError
from gpuledger.core.findings import Finding
from gpuledger.sources.run_options import Notes
from gpuledger.sources.tables.cells import decimal_marks, quoted, reads_either_way, text_of
from gpuledger.sources.tables.dates import DateOrder, has_dots, orders_of
from gpuledger.sources.tables.distinct import encode
from gpuledger.sources.tables.header import TIME_COLUMNS
from gpuledger.sources.tables.rows import Columns

_ORDER_FLAG = "Pass --date-order dmy or --date-order mdy"


def date_order(columns: Columns, notes: Notes) -> DateOrder:
    examples: dict[tuple[DateOrder, ...], str] = {}
    undotted = None
    for index, name in _find_first_dates(columns):
        cell = columns.cells[name][index]
        example = f"{columns.location(index)}: {name} {quoted(text_of(cell))}"
        examples.setdefault(orders_of(cell), example)
        if len(orders_of(cell)) == 2 and undotted is None and not has_dots(cell):
            undotted = example
    day_first, month_first = examples.get(("dmy",)), examples.get(("mdy",))
    if day_first and month_first:
        raise SourceError(
            f"{notes.where} has dates with the day first ({day_first}) and with the month first ({month_first}). "
            f"{_ORDER_FLAG} to see the rows that need correcting."
        )
    if day_first or month_first:
        return "dmy" if day_first else "mdy"
    if undotted:
        raise SourceError(
            f"{notes.where}, {undotted} could have the day first or the month first, and no other date settles it. "
            f"{_ORDER_FLAG}."
        )
    if dotted := examples.get(("dmy", "mdy")):
        message = f"Read dates with dots as day first, as countries that write them do ({dotted})."
        remedy = "If the month comes first, ingest again with --date-order mdy --replace."
        notes.findings.append(Finding("table_day_first", "info", notes.where, message, remedy))
    return "dmy"


def _find_first_dates(columns: Columns) -> list[tuple[int, str]]:
    """Returns the row's index and the column of the cells whose order matters, from the top, with few repeats."""
    found = []
    for name in TIME_COLUMNS:
        # A date ends before the first colon, so most cells are like an earlier one up to there.
        cells = columns.cells.get(name, ())
        dates, codes = encode([cell.partition(":")[0] if isinstance(cell, str) else "" for cell in cells])
        if matter := [code for code, date in enumerate(dates) if orders_of(date)]:
            found += [(index, name) for index in np.unique(codes, return_index=True)[1][matter].tolist()]
    return sorted(found, key=itemgetter(0))


def id_formatting(columns: Columns) -> re.Pattern[str] | None:
    """Returns the pattern of what a number format added to every id, as in 12.0 or 1,041, or None.

    If it were left in, it would make new jobs of stored ones.
    """
    ids = [text_of(cell) for cell in columns.cells["job"] if cell != ""]
    # 7.100 may well be a step of job 7, unless the file has decimal commas.
    dot = "." if _decimal_marks_in(columns) == {","} else ""
    separator = f"[, '\u2019{dot}]"
    for form, formatting in ((rf"\d{{1,3}}({separator}\d{{3}})*", separator), (r"\d+[.,]0+", r"[.,]0+")):
        if all(map(re.compile(form).fullmatch, ids)):
            return re.compile(formatting)
    return None


def _decimal_marks_in(columns: Columns) -> set[str]:
    return decimal_marks({*columns.cells["gpus"], *columns.cells.get("utilization", ())})


def decimal_mark(columns: Columns, notes: Notes) -> str | None:
    """Returns the table's decimal mark, or None if no count of GPUs depends on it."""
    counts = columns.cells["gpus"]
    doubtful = [text_of(cell) for cell in dict.fromkeys(counts) if reads_either_way(cell)]
    if not doubtful:
        return None
    marks = _decimal_marks_in(columns)
    if len(marks) == 1:
        return marks.pop()
    # Where the comma is the decimal mark, it is not the delimiter.
    if not marks and columns.delimiter == "," and not any("," in text for text in doubtful):
        return "."
    text = doubtful[0]
    raise SourceError(
        f"{notes.where}, {columns.location(counts.index(text))}: gpus {text!r} could have a thousands separator or a "
        f"decimal mark, and no other number settles it. Write {text[:-4]}{text[-3:]} or {text}0."
    )
