"""Loads a settings file and the CSV files that it names into settings that need no other file."""

import re
from collections.abc import Iterator
from datetime import date, timedelta
from glob import escape
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.core.documents.suggestions import suggestion
from gpuledger.core.documents.toml import KeyPath, format_path
from gpuledger.core.documents.validation import Table, error_at
from gpuledger.core.errors import InputError, SourceError
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.globs import is_literal
from gpuledger.model.settings.file import SettingsFile, at_line, error_in, limited_content
from gpuledger.model.settings.overlaps import conditions_of, days_of, find_beaten, find_shadowed
from gpuledger.model.settings.schema import CostCentre, JobTable, Pool, Rate, Settings, TeamRule
from gpuledger.sources.tables import STANDARD_COLUMNS
from gpuledger.sources.tables.teams import TeamRow, read_team_table

_MOST_IN_AN_ERROR = 30
_POD_AND_JOB = "all of its keys must match, and nothing has both a namespace and an account"


class CsvLine(NamedTuple):
    """The line of a team CSV from which a rule came."""

    path: Path
    name: str
    """The file's name as the settings give it."""
    line: int


Origin = KeyPath | CsvLine


def read_settings(path: Path) -> Settings:
    """Returns the settings in a file, or raises one InputError that lists its errors."""
    loaded = LoadedSettings(path)
    if loaded.settings is not None:
        return loaded.settings
    messages = [f"{error.message} {error.remedy}" for error in loaded.errors]
    if len(messages) == 1:
        raise InputError(messages[0])
    lines = [f"The settings have {len(messages):,} mistakes:", *messages[:_MOST_IN_AN_ERROR]]
    if len(messages) > _MOST_IN_AN_ERROR:
        lines.append(f"`gpuledger check` lists the other {len(messages) - _MOST_IN_AN_ERROR:,}.")
    raise InputError("\n  ".join(lines))


class LoadedSettings:
    """The result of loading a settings file. `settings` is None if there are any `errors`."""

    def __init__(self, path: Path) -> None:
        self._file = file = SettingsFile(path)
        self._assumptions: list[Finding] = []
        self._teams: list[tuple[TeamRule, Origin]] = []
        self._csv_centres: list[tuple[CostCentre, Origin]] = []
        for table in self._tables(TeamRule):
            if "csv" in table.values:
                self._add_csv(table)
            elif table.struct:
                self._teams.append((table.struct, table.path))
        self._check_job_table()
        self._centres = self._merge_cost_centres()
        self.errors = sorted(file.errors, key=lambda error: _file_and_line(error, path))
        self.settings: Settings | None = None
        if not self.errors:
            teams, centres = (tuple(rule for rule, _ in own) for own in (self._teams, self._centres))
            self.settings = replace(file.validator.top.struct, team=teams, cost_centre=centres)

    def locate(self, section: str, index: int) -> tuple[str, str]:
        """Returns the file and line of an entry of `settings`, and the entry's name, such as `rate[2]`."""
        moved = self._teams if section == "team" else self._centres if section == "cost_centre" else None
        origin = moved[index][1] if moved else (section, index + 1)
        return self.where(origin), _place(origin)

    def remarks(self) -> Iterator[Finding]:
        """Yields findings that leave the meaning of the settings clear, and so stop no command."""
        yield from self._assumptions
        for position, takers in find_shadowed([(rule, conditions_of(rule)) for rule, _ in self._teams]):
            yield self._overruled(self._teams[position][1], [self._teams[taker][1] for taker in takers])
        for rule, origin in self._teams:
            if "namespace" in conditions_of(rule) and conditions_of(rule).keys() & {"account", "parent_account"}:
                yield self._never_applies(origin, _POD_AND_JOB, "Make it two.")
        for position, takers in find_shadowed([(entry, {"team": entry.team}) for entry, _ in self._centres]):
            yield self._overruled(self._centres[position][1], [self._centres[taker][1] for taker in takers])
        yield from self.find_dead_rates()
        first_pools: dict[Pool, KeyPath] = {}
        for table in self._tables(Pool):
            if table.struct and (first := first_pools.setdefault(table.struct, table.path)) != table.path:
                where = self.where(table.path)
                message = f"{where}: {_place(table.path)} is the same as {_place(first)}, and pools add up."
                yield Finding("repeated_pool", "warning", where, message, "Remove one, or make them one pool.")

    def find_dead_rates(self) -> Iterator[Finding]:
        """Yields a finding for each rate that can never apply."""
        rates = [table for table in self._tables(Rate) if table.struct]
        for position, winners in sorted(find_beaten([table.struct for table in rates])):
            cause = f"all that it matches goes to {some_of(_place(rates[winner].path) for winner in winners)} first"
            remedy = "To make an exception, move it up. To change a price, give the new rate a later `from`."
            yield self._never_applies(rates[position].path, cause, remedy)
        for table in rates:
            if "namespace" in table.struct.match and table.struct.match.keys() & {"account", "parent_account"}:
                yield self._never_applies(table.path, _POD_AND_JOB, "Make it two.")

    def _tables(self, struct: type) -> list[Table]:
        return self._file.validator.tables.get(struct, [])

    def where(self, origin: Origin) -> str:
        return at_line(origin.path, origin.line) if isinstance(origin, CsvLine) else self._file.where(origin)

    def _never_applies(self, origin: Origin, cause: str, remedy: str) -> Finding:
        where = self.where(origin)
        message = f"{where}: {'This row' if isinstance(origin, CsvLine) else _place(origin)} can never apply: {cause}."
        return Finding("rule_never_applies", "error", where, message, remedy)

    def _overruled(self, origin: Origin, takers: list[Origin]) -> Finding:
        cause = f"all that it matches goes to {some_of(map(_place, takers))} first"
        finding = self._never_applies(origin, cause, "Move it up, narrow or date the earlier one, or remove it.")
        # A rule ahead of a CSV is the way to make an exception to it.
        return replace(finding, severity="warning") if isinstance(origin, CsvLine) else finding

    def _add_csv(self, table: Table) -> None:
        """Adds a rule for each row of the CSV file that a `[[team]]` names."""
        name = table.values["csv"]
        path = self._file.path.parent / name
        try:
            read = read_team_table(limited_content(path), str(path))
        except (ValueError, SourceError) as error:
            cause, _, remedy = str(error).rstrip(".").partition(". ")
            remedy = remedy or "Give its path from the folder of the settings file"
            return self._file.add(table.error("csv", f"{name!r} cannot be read: {cause}", remedy + "."))
        self._file.errors += [error_in(at_line(path, line), *messages) for line, *messages in read.errors]
        for line, message, remedy in read.assumptions:
            where = at_line(path, line)
            self._assumptions.append(Finding("team_table_reading", "info", where, f"{where}: {message}", remedy))
        for line, message in _find_disagreements(read.rows):
            remedy = "Remove one of them, or give them `from` and `until`."
            self._file.errors.append(error_in(at_line(path, line), message, remedy))
        for key in table.values.get("match", {}).keys() & {key for row in read.rows for key in row.match}:
            self._file.add(error_at((*table.path, "match", key), f"is also a column of {name}", "Keep one of them."))
        for row in read.rows if table.struct else ():
            self._add_row(table.struct, row, CsvLine(path, name, row.line))
        return None

    def _add_row(self, rule: TeamRule, row: TeamRow, origin: CsvLine) -> None:
        start = max(filter(None, (rule.start, row.start)), default=None)
        until = min(filter(None, (rule.until, row.until)), default=None)
        if start and until and until <= start:
            return
        dated = replace(rule, start=start, until=until, place=_place(origin))
        self._teams.append((replace(dated, csv=None, name=row.team, match=rule.match | row.match), origin))
        if row.cost_centre:
            entry = CostCentre(team=escape(row.team), name=row.cost_centre, start=start, until=until)
            self._csv_centres.append((entry, origin))

    def _merge_cost_centres(self) -> list[tuple[CostCentre, Origin]]:
        """Returns the file's cost centres with those from its CSV files, in the order in which they are tried.

        A CSV's come after the entries for single teams and ahead of the globs, so that either can be the exception.
        """
        written: list[tuple[CostCentre, Origin]] = [(t.struct, t.path) for t in self._tables(CostCentre) if t.struct]
        first_glob = next((n for n, (entry, _) in enumerate(written) if not is_literal(entry.team)), len(written))
        # Oldest first, so that a month with a change goes to the cost centre of its first day.
        by_team: dict[str, list[tuple[CostCentre, Origin]]] = {}
        for entry, origin in sorted(self._csv_centres, key=lambda pair: days_of(pair[0])[0]):
            start = entry.start and entry.start.replace(day=1)
            own = by_team.setdefault(entry.team, [])
            previous, previous_origin = own[-1] if own else (None, origin)
            if previous and previous.name == entry.name and (previous.until or date.max) >= (entry.start or date.min):
                latest = max(previous, entry, key=lambda one: one.until or date.max)
                own[-1] = replace(previous, until=_month_end(latest.until)), previous_origin
            else:
                own.append((replace(entry, start=start, until=_month_end(entry.until)), origin))
        return [*written[:first_glob], *(pair for own in by_team.values() for pair in own), *written[first_glob:]]

    def _check_job_table(self) -> None:
        for table in self._tables(JobTable):
            for column in table.values.get("columns", {}).keys() - set(STANDARD_COLUMNS):
                remedy = f"{suggestion(column, STANDARD_COLUMNS)}Use {', '.join(STANDARD_COLUMNS)}."
                self._file.add(error_at((*table.path, "columns", column), "is not a standard column", remedy))


def _place(origin: Origin) -> str:
    return f"{origin.name} line {origin.line}" if isinstance(origin, CsvLine) else format_path(origin)


def _file_and_line(error: Finding, first: Path) -> tuple[bool, str, int]:
    """Returns a sort key that puts errors in the order of their lines, with those of the file `first` ahead."""
    found = re.fullmatch(r"(.*), line (\d+)", error.subject, re.DOTALL)
    name, line = (found[1], int(found[2])) if found else (error.subject, 0)
    return name != str(first), name, line


def _month_end(until: date | None) -> date | None:
    """Rounds an exclusive end date up to the first of a month."""
    if until is None or until.year == date.max.year:
        return None
    return until if until.day == 1 else (until.replace(day=1) + timedelta(days=31)).replace(day=1)


def _find_disagreements(rows: list[TeamRow]) -> Iterator[tuple[int, str]]:
    """Yields the line and a message for each row that contradicts another.

    The order of a spreadsheet's rows is an accident, so it must not choose between two answers.
    """
    reaching_furthest: dict[object, TeamRow] = {}
    for row in sorted(rows, key=lambda row: row.start or date.min):
        questions: list[tuple[object, str]] = [(frozenset(row.match.items()), "team")]
        if row.cost_centre:
            questions.append((row.team, "cost_centre"))
        for question, answer in questions:
            other = reaching_furthest.setdefault(question, row)
            theirs, ours = getattr(other, answer), getattr(row, answer)
            if theirs != ours and (row.start or date.min) < (other.until or date.max):
                subject = "the same usage" if answer == "team" else f"the team {row.team!r}"
                yield row.line, f"This row gives {subject} to {ours!r}, and line {other.line} gives it to {theirs!r}."
            if (row.until or date.max) > (other.until or date.max):
                reaching_furthest[question] = row
