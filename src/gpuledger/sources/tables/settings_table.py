"""Reads a CSV that the settings name, as people save it. No row is dropped in silence, and no date is guessed."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date
from typing import Any, Generic, NamedTuple, TypeVar

from gpuledger.core.findings import some_of
from gpuledger.core.times import DAY_MS, to_datetime
from gpuledger.model.keys import suggest_prefixed
from gpuledger.model.settings.validation import LONGEST_TEXT
from gpuledger.sources.run_options import Notes
from gpuledger.sources.tables import delimited
from gpuledger.sources.tables.cells import BadCell, Row, has_control_character, has_no_value, is_error, quoted, text_of
from gpuledger.sources.tables.dates import DateOrder, has_dots, moment_in, orders_of
from gpuledger.sources.tables.header import MAX_COLUMNS
from gpuledger.sources.tables.workbook import is_workbook

T = TypeVar("T")
# A row's cells that are not empty, by column.
Record = dict[str, str]
# What is wrong, and what to do about it.
Problem = tuple[str, str]

_DATE_COLUMNS = ("from", "until")
_DATE_TITLES = {
    **dict.fromkeys(("from", "validfrom", "start", "startdate", "since"), "from"),
    **dict.fromkeys(("until", "validuntil"), "until"),
}
# These often mean the last day, where `until` is the day after it.
_UNCLEAR_ENDS = ("to", "validto", "end", "enddate", "through", "lastday", "expires")
_ISO_REMEDY = "Write dates as 2026-11-02."


class Remark(NamedTuple):
    line: int | None
    message: str
    remedy: str


@dataclass
class SettingsTable(Generic[T]):
    """What a table says, with its errors and with what had to be assumed to read it."""

    rows: list[T] = field(default_factory=list)
    errors: list[Remark] = field(default_factory=list)
    assumptions: list[Remark] = field(default_factory=list)


class Titles:
    """The columns that one kind of table can have. Every table can also have `from`, `until` and labels."""

    def __init__(
        self, columns: Mapping[str, str], is_complete: Callable[[Sequence[str | None]], bool], needs: str
    ) -> None:
        """`columns` is keyed by title, without case, spaces or punctuation. `needs` says what `is_complete` asks."""
        self._columns, self._is_complete, self._needs = {**columns, **_DATE_TITLES}, is_complete, needs

    def column(self, title: str) -> str | None:
        label = re.fullmatch(r"(?i)(?:(?:node|namespace)[ _-]?)?(?:label|annotation)\s*:\s*\S+", title)
        return suggest_prefixed(title) if label else self._columns.get(_bare(title))

    def fit(self, row: Row) -> tuple[bool, int, int]:
        """Returns a key by which the first complete header sorts highest, or else the row that comes closest."""
        columns = [self.column(text_of(cell)) for cell in row[1]]
        if self._is_complete(columns):
            return True, -row[0], len(columns)
        return False, len(set(columns) - {None}), len(columns)

    def check(self, line: int, titles: list[str], columns: list[str | None]) -> Iterator[Remark]:
        absent = [bare for bare, column in self._columns.items() if column not in columns]
        misspelled = False
        for position, (title, column) in enumerate(zip(titles, columns, strict=True)):
            if column and columns.index(column) < position:
                yield Remark(line, f"Two columns could be {column}.", "Rename or remove one.")
            elif not column and _bare(title) in _UNCLEAR_ENDS:
                remedy = "Call it until, and give the first day on which the row no longer holds."
                yield Remark(line, f"The column {quoted(title)} may or may not include its day.", remedy)
            elif not column and (meant := self._suggest(title, absent)):
                misspelled = True
                remedy = f"Did you mean {meant!r}? If not, give it a name less like that."
                yield Remark(line, f"The column {quoted(title)} is not known.", remedy)
        if not misspelled and not self._is_complete(columns):
            found = some_of(map(quoted, filter(None, titles)), 10) or "nothing"
            yield Remark(line, f"The header lacks a column: it has {found}.", f"It needs {self._needs}.")

    def _suggest(self, title: str, absent: Sequence[str]) -> str | None:
        if "label" in title.casefold() and (label := suggest_prefixed(title)):
            return label
        without_remark = _bare(re.sub(r"[(\[].*", "", title[:100]))
        close = difflib.get_close_matches(without_remark, absent, n=1, cutoff=0.74 if len(without_remark) < 6 else 0.85)
        return self._columns[close[0]] if close else None


def read_records(
    data: bytes, where: str, known: Titles, table: SettingsTable[Any]
) -> tuple[list[tuple[int, Record]], DateOrder]:
    """Returns the rows, each with its line, and the order of day and month in them. Remarks go into `table`.

    There are no rows if the table as a whole has an error. It raises SourceError if the text cannot be split into rows.
    """
    records = _split_into_records(data, where, known, table)
    order = _date_order(records, table)
    return (records, order) if order else ([], "dmy")


def _split_into_records(data: bytes, where: str, known: Titles, table: SettingsTable[Any]) -> list[tuple[int, Record]]:
    if is_workbook(data[: 2**16]):
        table.errors.append(Remark(None, "This is a workbook.", "Save it as CSV."))
        return []
    notes = Notes(where)
    text = delimited.decoded(data, notes).rstrip("\x1a\0")
    table.assumptions += [Remark(None, one.message, "If names look wrong, save it as UTF-8.") for one in notes.findings]
    tops = [(delimiter, row) for delimiter in delimited.DELIMITERS for row in delimited.top_rows(text, delimiter)]
    delimiter, header = max(tops, key=lambda top: known.fit(top[1]), default=(",", (1, ())))
    titles = [text_of(cell) for cell in header[1]]
    if sum(map(bool, titles)) > MAX_COLUMNS:
        table.errors.append(Remark(header[0], f"There are over {MAX_COLUMNS:,} columns.", "Remove some."))
        return []
    columns = [known.column(title) for title in titles]
    table.errors += known.check(header[0], titles, columns)
    if table.errors:
        return []
    if unread := [quoted(title) for title, column in zip(titles, columns, strict=True) if title and not column]:
        remedy = "To match on a label, call its column label:KEY."
        table.assumptions.append(Remark(header[0], f"These columns are not read: {some_of(unread, 10)}.", remedy))
    records = []
    for line, cells in delimited.rows_in(text, delimiter, where):
        if line <= header[0] or cells == header[1]:
            continue
        if any(cells[len(titles) :]):
            remedy = f"Put quotes around a cell that holds {delimiter!r}."
            table.errors.append(Remark(line, "The row has more cells than the header.", remedy))
        else:
            records.append((line, {key: text_of(one) for key, one in zip(columns, cells, strict=False) if key and one}))
    if not records and not table.errors:
        table.errors.append(Remark(header[0], "There is a header and no rows.", "Save it again, with its rows."))
    return records


def _bare(title: str) -> str:
    return re.sub(r"[\W_]+", "", title.casefold())


def _date_order(records: list[tuple[int, Record]], table: SettingsTable[Any]) -> DateOrder | None:
    """Returns the order of day and month, or None, with an error added to the table, if the file leaves it open."""
    cells = [(line, record[key]) for line, record in records for key in _DATE_COLUMNS if key in record]
    certain = {orders[0]: (line, cell) for line, cell in reversed(cells) if len(orders := orders_of(cell)) == 1}
    if len(certain) == 1:
        return next(iter(certain))
    if certain:
        message = f"{quoted(certain['mdy'][1])} has the month first, and line {certain['dmy'][0]} has the day first."
        table.errors.append(Remark(certain["mdy"][0], message, _ISO_REMEDY))
        return None
    doubtful = [(line, cell) for line, cell in cells if orders_of(cell)]
    for line, cell in doubtful:
        if not has_dots(cell):
            message = f"{quoted(cell)} could have the day first or the month first, and no other date settles it."
            table.errors.append(Remark(line, message, _ISO_REMEDY))
            return None
    for line, cell in doubtful[:1]:
        table.assumptions.append(Remark(line, f"{quoted(cell)} was read with the day first.", _ISO_REMEDY))
    return "dmy"


def read_dates(record: Record, order: DateOrder) -> tuple[date | None, date | None, list[Problem]]:
    """Returns a row's `from` and `until`, and what is wrong with them."""
    problems, days = [], {}
    for key in _DATE_COLUMNS:
        try:
            days[key] = _day(record.get(key, ""), order)
        except BadCell:
            problems.append((f"{key} {quoted(record[key])} is not a date with no time of day.", _ISO_REMEDY))
    start, until = days.get("from"), days.get("until")
    if start and until and until <= start:
        problems.append(("The row is never in force.", "`until` is not included, and must come after `from`."))
    return start, until, problems


def find_lists(record: Record) -> Iterator[Problem]:
    for key, cell in record.items():
        if re.search(r"[,;\n]", cell):
            yield f"{key} {quoted(cell)} looks like a list.", "Give each name a row of its own."


def check_names(line: int, record: Record, table: SettingsTable[Any]) -> list[Problem]:
    """Returns what is wrong with cells that hold names. What is only odd about them goes into `table`."""
    problems = []
    for key, cell in record.items():
        if len(cell) > LONGEST_TEXT:
            problems.append((f"{key} {quoted(cell)} has over {LONGEST_TEXT:,} characters.", "Shorten it."))
        elif has_control_character(cell):
            problems.append((f"{key} {quoted(cell)} has a control character.", "Type it again."))
        elif is_error(cell):
            problems.append((f"{key} {quoted(cell)} is a spreadsheet's error.", "Correct its formula."))
        elif re.fullmatch(r"\d+\.0", cell):
            table.assumptions.append(Remark(line, f"{key} {quoted(cell)} keeps its .0.", "If it had none, remove it."))
        elif re.fullmatch(r"\d[.,]\d+[eE]\+\d+", cell):
            problems.append((f"{key} {quoted(cell)} was rounded by a spreadsheet.", "Format the column as text."))
    return problems


def find_near_duplicates(noun: str, names: Iterable[tuple[str, int]]) -> Iterator[Remark]:
    """Yields an error for each name, given with its line, that is typed in two ways and so would get two bills."""
    firsts: dict[str, tuple[str, int]] = {}
    for name, line in names:
        likeness = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        first_name, first_line = firsts.setdefault(likeness, (name, line))
        if first_name != name:
            message = f"The {noun} {quoted(name)} is {quoted(first_name)} on line {first_line}."
            yield Remark(line, message, "Spell it one way.")


def _day(cell: str, order: DateOrder) -> date | None:
    # Business systems write the year 9999 for "no end".
    if has_no_value(cell) or re.match(r"9999\D|\d\d\D\d\d\D9999", cell):
        return None
    with suppress(ValueError):
        return date.fromisoformat(f"{cell}-01" if len(cell) == len("2026-11") else cell)
    moment = moment_in(UTC, order, cell)
    if moment is None or moment[0] % DAY_MS:
        raise BadCell("has a time of day")
    return to_datetime(moment[0]).date()
