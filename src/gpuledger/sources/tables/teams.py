"""A CSV that says which team pays for what, as people save it. No row is dropped in silence, and no date is guessed."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date
from typing import NamedTuple

from gpuledger.core.findings import some_of
from gpuledger.core.times import DAY_MS, to_datetime
from gpuledger.model.departments import MARK
from gpuledger.model.keys import PREFIXES, suggest_prefixed
from gpuledger.model.settings.schema import ADDRESS_PATTERN, TEAM_MATCH_KEYS
from gpuledger.model.settings.validation import LONGEST_TEXT
from gpuledger.sources.run_options import Notes
from gpuledger.sources.tables import delimited
from gpuledger.sources.tables.cells import BadCell, Row, has_control_character, has_no_value, is_error, quoted, text_of
from gpuledger.sources.tables.dates import DateOrder, has_dots, moment_in, orders_of
from gpuledger.sources.tables.header import MAX_COLUMNS
from gpuledger.sources.tables.workbook import is_workbook

# In a team table, a column with one of these titles usually describes the team, such as who leads it.
_NOT_MATCHED = ("team", "owner", "state", "node", "queue", "job_name", "reservation", "wckey")
MATCH_COLUMNS = tuple(key for key in TEAM_MATCH_KEYS if key not in _NOT_MATCHED)
_DATE_COLUMNS = ("from", "until")
# By their titles without case, spaces or punctuation.
_COLUMNS = {
    **{key.replace("_", "") + ending: key for key in MATCH_COLUMNS for ending in ("", "s", "name")},
    **dict.fromkeys(("team", "teamname"), "team"),
    **dict.fromkeys(("from", "validfrom", "start", "startdate", "since"), "from"),
    **dict.fromkeys(("until", "validuntil"), "until"),
    **dict.fromkeys(("costcentre", "costcenter"), "cost_centre"),
    **dict.fromkeys(("department", "departmentname", "departmentpath", "dept"), "department"),
    **dict.fromkeys(("email", "emails", "mail", "emailaddress", "emailaddresses"), "email"),
}
# These often mean the last day, where `until` is the day after it.
_UNCLEAR_ENDS = ("to", "validto", "end", "enddate", "through", "lastday", "expires")
_ISO_REMEDY = "Write dates as 2026-11-02."


class TeamRow(NamedTuple):
    line: int
    team: str
    match: dict[str, str]
    start: date | None
    until: date | None
    cost_centre: str
    departments: tuple[str, ...]
    """The team's department and any above it, from the top down."""
    email: tuple[str, ...]


class Remark(NamedTuple):
    line: int | None
    message: str
    remedy: str


@dataclass
class TeamTable:
    rows: list[TeamRow] = field(default_factory=list)
    errors: list[Remark] = field(default_factory=list)
    assumptions: list[Remark] = field(default_factory=list)


def read_team_table(data: bytes, where: str) -> TeamTable:
    """Returns a table's rows, errors and assumptions. It raises SourceError if the text cannot be split into rows."""
    if is_workbook(data[: 2**16]):
        return TeamTable(errors=[Remark(None, "This is a workbook.", "Save it as CSV.")])
    table, notes = TeamTable(), Notes(where)
    text = delimited.decoded(data, notes).rstrip("\x1a\0")
    table.assumptions += [Remark(None, one.message, "If names look wrong, save it as UTF-8.") for one in notes.findings]
    tops = [(delimiter, row) for delimiter in delimited.DELIMITERS for row in delimited.top_rows(text, delimiter)]
    delimiter, header = max(tops, key=lambda top: _fit(top[1]), default=(",", (1, ())))
    titles = [text_of(cell) for cell in header[1]]
    if sum(map(bool, titles)) > MAX_COLUMNS:
        return TeamTable(errors=[Remark(header[0], f"There are over {MAX_COLUMNS:,} columns.", "Remove some.")])
    columns = [_column(title) for title in titles]
    table.errors += _check_header(header[0], titles, columns)
    if table.errors:
        return table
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
    if order := _date_order(records, table):
        for line, record in records:
            _add_row(line, record, order, table)
    table.errors += _find_near_duplicates("team", ((row.team, row.line) for row in table.rows))
    departments = ((name, row.line) for row in table.rows for name in row.departments)
    table.errors += _find_near_duplicates("department", departments)
    if not table.rows and not table.errors:
        table.errors.append(Remark(header[0], "There is a header and no rows.", "Save it again, with its rows."))
    return table


def _bare(title: str) -> str:
    return re.sub(r"[\W_]+", "", title.casefold())


def _column(title: str) -> str | None:
    label = re.fullmatch(r"(?i)(?:(?:node|namespace)[ _-]?)?(?:label|annotation)\s*:\s*\S+", title)
    return suggest_prefixed(title) if label else _COLUMNS.get(_bare(title))


def _has_match_column(columns: Sequence[str | None]) -> bool:
    return any(column and column.startswith((*MATCH_COLUMNS, *PREFIXES)) for column in columns)


def _fit(row: Row) -> tuple[bool, int, int]:
    """Returns a key by which the first complete header sorts highest, or else the row that comes closest."""
    columns = [_column(text_of(cell)) for cell in row[1]]
    if "team" in columns and _has_match_column(columns):
        return True, -row[0], len(columns)
    return False, len(set(columns) - {None}), len(columns)


def _check_header(line: int, titles: list[str], columns: list[str | None]) -> Iterator[Remark]:
    absent = [bare for bare, column in _COLUMNS.items() if column not in columns]
    misspelled = False
    for position, (title, column) in enumerate(zip(titles, columns, strict=True)):
        if column and columns.index(column) < position:
            yield Remark(line, f"Two columns could be {column}.", "Rename or remove one.")
        elif not column and _bare(title) in _UNCLEAR_ENDS:
            remedy = "Call it until, and give the first day on which the row no longer holds."
            yield Remark(line, f"The column {quoted(title)} may or may not include its day.", remedy)
        elif not column and (meant := _suggest_column(title, absent)):
            misspelled = True
            remedy = f"Did you mean {meant!r}? If not, give it a name less like that."
            yield Remark(line, f"The column {quoted(title)} is not known.", remedy)
    if not misspelled and ("team" not in columns or not _has_match_column(columns)):
        found = some_of(map(quoted, filter(None, titles)), 10) or "nothing"
        remedy = f"It needs a column team, and one or more of {', '.join(MATCH_COLUMNS)} and label:KEY."
        yield Remark(line, f"The header lacks a column: it has {found}.", remedy)


def _suggest_column(title: str, absent: Sequence[str]) -> str | None:
    if "label" in title.casefold() and (label := suggest_prefixed(title)):
        return label
    without_remark = _bare(re.sub(r"[(\[].*", "", title[:100]))
    close = difflib.get_close_matches(without_remark, absent, n=1, cutoff=0.74 if len(without_remark) < 6 else 0.85)
    return _COLUMNS[close[0]] if close else None


def _date_order(records: list[tuple[int, dict[str, str]]], table: TeamTable) -> DateOrder | None:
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


def _add_row(line: int, record: dict[str, str], order: DateOrder, table: TeamTable) -> None:
    problems, days = [], {}
    for key in _DATE_COLUMNS:
        try:
            days[key] = _day(record.get(key, ""), order)
        except BadCell:
            problems.append((f"{key} {quoted(record[key])} is not a date with no time of day.", _ISO_REMEDY))
    start, until = days.get("from"), days.get("until")
    if start and until and until <= start:
        problems.append(("The row is never in force.", "`until` is not included, and must come after `from`."))
    match = {key: cell for key, cell in record.items() if _has_match_column([key])}
    if "team" not in record:
        problems.append(("The row names no team.", "Fill it in, or remove the row."))
    elif not match:
        problems.append(("The row has nothing to match on.", "Fill it in, write * for any value, or remove the row."))
    for key, cell in match.items():
        if key in MATCH_COLUMNS and re.search(r"[,;\n]", cell):
            problems.append((f"{key} {quoted(cell)} looks like a list.", "Give each name a row of its own."))
    departments = _departments_in(record.get("department", ""))
    if not all(departments):
        problems.append((f"department {quoted(record['department'])} has an empty level.", f"Write it as A {MARK} B."))
    email = _addresses_in(record.get("email", "")[:LONGEST_TEXT], line, table)
    for key, cell in record.items():
        if key == "email":
            continue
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
    table.errors += [Remark(line, *problem) for problem in problems]
    if not problems:
        centre = record.get("cost_centre", "")
        table.rows.append(TeamRow(line, record["team"], match, start, until, centre, departments, email))


def _departments_in(cell: str) -> tuple[str, ...]:
    return () if cell in ("", "-") else tuple(level.strip() for level in cell.split(MARK))


def _addresses_in(cell: str, line: int, table: TeamTable) -> tuple[str, ...]:
    """Returns the mail addresses in a cell. No bill depends on them, so a bad one is a remark and stops nothing."""
    addresses: list[str] = []
    for entry in [] if has_no_value(cell) else re.split(r"[,;\n]", re.sub(r'"[^"]*"', "", cell)):
        # A mail program copies an address with its owner's name, as in `Ann Lee <ann@example.org>`.
        for word in re.findall(r"<([^<>]*)>", entry) or entry.split():
            if re.match(ADDRESS_PATTERN, address := word.removeprefix("mailto:")) and address.isprintable():
                addresses.append(address)
            else:
                message = f"email {quoted(word)} is not a mail address, so no statement is sent to it."
                table.assumptions.append(Remark(line, message, "Write addresses as ann@example.org; bo@example.org."))
    return tuple(dict.fromkeys(addresses))


def _find_near_duplicates(noun: str, names: Iterable[tuple[str, int]]) -> Iterator[Remark]:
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
