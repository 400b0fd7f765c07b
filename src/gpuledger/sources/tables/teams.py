"""Reads a CSV that says which team pays for what."""

import re
from collections.abc import Collection, Sequence
from datetime import date
from typing import NamedTuple

from gpuledger.model.departments import MARK
from gpuledger.model.keys import PREFIXES
from gpuledger.model.settings.schema import ADDRESS_PATTERN, TEAM_MATCH_KEYS
from gpuledger.model.settings.validation import LONGEST_TEXT
from gpuledger.sources.tables.cells import has_no_value, quoted
from gpuledger.sources.tables.dates import DateOrder
from gpuledger.sources.tables.settings_table import (
    Remark,
    SettingsTable,
    Titles,
    check_names,
    find_lists,
    find_near_duplicates,
    read_dates,
    read_records,
)

# In a team table, a column with one of these titles usually describes the team, such as who leads it.
_NOT_MATCHED = ("team", "owner", "state", "node", "queue", "job_name", "reservation", "wckey")
MATCH_COLUMNS = tuple(key for key in TEAM_MATCH_KEYS if key not in _NOT_MATCHED)
# By their titles without case, spaces or punctuation.
_COLUMNS = {
    **{key.replace("_", "") + ending: key for key in MATCH_COLUMNS for ending in ("", "s", "name")},
    **dict.fromkeys(("team", "teamname"), "team"),
    **dict.fromkeys(("costcentre", "costcenter"), "cost_centre"),
    **dict.fromkeys(("department", "departmentname", "departmentpath", "dept"), "department"),
    **dict.fromkeys(("email", "emails", "mail", "emailaddress", "emailaddresses"), "email"),
}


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


def read_team_table(data: bytes, where: str, unread: Collection[str] = ()) -> SettingsTable[TeamRow]:
    """Returns a table's rows, errors and assumptions, as if the columns in `unread` meant nothing.

    It raises SourceError if the text cannot be split into rows.
    """
    table = SettingsTable[TeamRow]()
    needs = f"a column team, and one or more of {', '.join(MATCH_COLUMNS)} and label:KEY"
    columns = {title: column for title, column in _COLUMNS.items() if column not in unread}
    records, order = read_records(data, where, Titles(columns, _is_complete, needs), table)
    for line, record in records:
        _add_row(line, record, order, table)
    table.errors += find_near_duplicates("team", ((row.team, row.line) for row in table.rows))
    departments = ((name, row.line) for row in table.rows for name in row.departments)
    table.errors += find_near_duplicates("department", departments)
    return table


def _has_match_column(columns: Sequence[str | None]) -> bool:
    return any(column and column.startswith((*MATCH_COLUMNS, *PREFIXES)) for column in columns)


def _is_complete(columns: Sequence[str | None]) -> bool:
    return "team" in columns and _has_match_column(columns)


def _add_row(line: int, record: dict[str, str], order: DateOrder, table: SettingsTable[TeamRow]) -> None:
    start, until, problems = read_dates(record, order)
    match = {key: cell for key, cell in record.items() if _has_match_column([key])}
    if "team" not in record:
        problems.append(("The row names no team.", "Fill it in, or remove the row."))
    elif not match:
        problems.append(("The row has nothing to match on.", "Fill it in, write * for any value, or remove the row."))
    problems += find_lists({key: cell for key, cell in match.items() if key in MATCH_COLUMNS})
    departments = _departments_in(record.get("department", ""))
    if not all(departments):
        problems.append((f"department {quoted(record['department'])} has an empty level.", f"Write it as A {MARK} B."))
    email = _addresses_in(record.get("email", "")[:LONGEST_TEXT], line, table)
    problems += check_names(line, {key: cell for key, cell in record.items() if key != "email"}, table)
    table.errors += [Remark(line, *problem) for problem in problems]
    if not problems:
        centre = record.get("cost_centre", "")
        table.rows.append(TeamRow(line, record["team"], match, start, until, centre, departments, email))


def _departments_in(cell: str) -> tuple[str, ...]:
    return () if cell in ("", "-") else tuple(" ".join(level.split()) for level in cell.split(MARK))


def _addresses_in(cell: str, line: int, table: SettingsTable[TeamRow]) -> tuple[str, ...]:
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
