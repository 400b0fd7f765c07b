"""Loads a settings file and the CSV files that it names into settings that need no other file."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from msgspec.structs import astuple, replace

from gpuledger.core.documents.suggestions import suggestion
from gpuledger.core.documents.toml import KeyPath, format_path
from gpuledger.core.documents.validation import Table, error_at
from gpuledger.core.errors import InputError, SourceError
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.globs import is_literal
from gpuledger.model.settings.cost_checks import find_beaten_cloud_prices
from gpuledger.model.settings.file import SettingsFile, at_line, error_in, limited_content
from gpuledger.model.settings.overlaps import conditions_of, days_of, find_beaten, find_shadowed
from gpuledger.model.settings.rate_order import comparable
from gpuledger.model.settings.schema import CostCentre, JobTable, Rate, Settings, TeamRule
from gpuledger.model.settings.sections.budgets import Budget
from gpuledger.model.settings.sections.costs import CloudNode, Pool
from gpuledger.model.settings.sections.departments import Department
from gpuledger.setup.departments import Written, find_mistakes

if TYPE_CHECKING:
    from gpuledger.sources.tables.settings_table import SettingsTable
    from gpuledger.sources.tables.teams import TeamRow

T = TypeVar("T")
_MOST_IN_AN_ERROR = 30
_POD_AND_JOB = "all of its keys must match, and nothing has both a namespace and an account"


class CsvLine(NamedTuple):
    """The line of a CSV file from which an entry came."""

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
        self.unread_columns: list[Finding] = []
        """A warning for each mistake that has kept a team table's column from being read."""
        self._load(path, unread=())
        self._do_without_unclear_columns(path)

    def _do_without_unclear_columns(self, path: Path) -> None:
        """Loads the settings again without a team table's departments or addresses, if only those are in the way.

        A staff list has such columns for each user, and they must not stop bills that do not depend on them.
        """
        mistakes = self.errors
        tables = {str(path.parent / one.values["csv"]) for one in self._tables(TeamRule) if "csv" in one.values}
        if not mistakes or any(_file_and_line(one, path)[1] not in tables for one in mistakes):
            return
        choices: list[tuple[str, ...]] = [("email",)]
        if not self._uses_departments():
            choices += [("department",), ("department", "email")]
        for unread in choices:
            self._load(path, unread)
            if not self.errors:
                self.unread_columns = [_as_unread(one, unread) for one in mistakes[:_MOST_IN_AN_ERROR]]
                return
        self._load(path, unread=())

    def _uses_departments(self) -> bool:
        """Tells whether anything but a team table speaks of departments."""
        tables = (table for own in self._file.validator.tables.values() for table in own)
        keys = {key for table in tables for key in (*table.given, *table.values.get("match", ()))}
        keys |= {key for budget, _ in self._budgets for key in budget.conditions}
        return bool(keys & {"department", "department_groups"})

    def _load(self, path: Path, unread: Sequence[str]) -> None:
        self._unread = unread
        self._file = file = SettingsFile(path)
        self._assumptions: list[Finding] = []
        self._teams: list[tuple[TeamRule, Origin]] = []
        self._csv_centres: list[tuple[CostCentre, Origin]] = []
        self._departments: list[tuple[Department, Origin]] = [
            (table.struct, table.path) for table in self._tables(Department) if table.struct
        ]
        for table in self._tables(TeamRule):
            if "csv" in table.values:
                self._add_csv(table)
            elif table.struct:
                self._teams.append((table.struct, table.path))
        self._budgets: list[tuple[Budget, Origin]] = []
        for table in self._tables(Budget):
            if table.struct and table.struct.csv:
                self._add_budget_csv(table)
            elif table.struct:
                self._budgets.append((table.struct, table.path))
        self._check_job_table()
        self._check_departments()
        self._centres = self._merge_cost_centres()
        self.errors = sorted(file.errors, key=lambda error: _file_and_line(error, path))
        self.settings: Settings | None = None
        if not self.errors:
            teams, centres = (tuple(rule for rule, _ in own) for own in (self._teams, self._centres))
            departments = tuple(entry for entry, _ in self._departments)
            self.settings = replace(file.validator.top.struct, team=teams, cost_centre=centres, department=departments)
            self.settings = replace(self.settings, budget=tuple(budget for budget, _ in self._budgets))

    def locate(self, section: str, index: int) -> tuple[str, str]:
        """Returns the file and line of an entry of `settings`, and the entry's name, such as `rate[2]`."""
        with_csv_rows: dict[str, Sequence[tuple[object, Origin]]]
        with_csv_rows = {"team": self._teams, "cost_centre": self._centres, "budget": self._budgets}
        moved = with_csv_rows.get(section)
        origin = moved[index][1] if moved else (section, index + 1)
        return self.where(origin), _place(origin)

    def remarks(self) -> Iterator[Finding]:
        """Yields findings that leave the meaning of the settings clear, and so stop no command."""
        yield from self.unread_columns
        yield from self._assumptions
        for position, takers in find_shadowed([(rule, conditions_of(rule)) for rule, _ in self._teams]):
            yield self._overruled(self._teams[position][1], [self._teams[taker][1] for taker in takers])
        for rule, origin in self._teams:
            if "namespace" in conditions_of(rule) and conditions_of(rule).keys() & {"account", "parent_account"}:
                yield self._never_applies(origin, _POD_AND_JOB, "Make it two.")
        centres = [(entry, entry.match | {"team": entry.team}) for entry, _ in self._centres]
        for position, takers in find_shadowed(centres):
            yield self._overruled(self._centres[position][1], [self._centres[taker][1] for taker in takers])
        yield from self.find_dead_rates()
        first_pools: dict[object, KeyPath] = {}
        for table in self._tables(Pool):
            if (
                table.struct
                and (first := first_pools.setdefault(_comparable_pool(table.struct), table.path)) != table.path
            ):
                where = self.where(table.path)
                message = f"{where}: {_place(table.path)} is the same as {_place(first)}, and pools add up."
                yield Finding("repeated_pool", "warning", where, message, "Remove one, or make them one pool.")

    def find_dead_rates(self) -> Iterator[Finding]:
        """Yields a finding for each rate, and each price of cloud nodes, that can never apply."""
        rates = [table for table in self._tables(Rate) if table.struct]
        for position, winners in sorted(find_beaten([table.struct for table in rates])):
            cause = f"all that it matches goes to {some_of(_place(rates[winner].path) for winner in winners)} first"
            remedy = "To make an exception, move it up. To change a price, give the new rate a later `from`."
            yield self._never_applies(rates[position].path, cause, remedy)
        prices = [table for table in self._tables(CloudNode) if table.struct] if not self.errors else []
        for position, winners in sorted(find_beaten_cloud_prices([table.struct for table in prices])):
            cause = f"all of its nodes go to {some_of(_place(prices[winner].path) for winner in winners)} first"
            remedy = "To make an exception, move it up. To change a price, repeat the conditions with a later `from`."
            yield self._never_applies(prices[position].path, cause, remedy)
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

    def _read_csv(self, table: Table, reader: Callable[[bytes, str], "SettingsTable[T]"], code: str) -> list[T]:
        """Returns the rows of the CSV file that an entry names. What was assumed of it gets findings with `code`."""
        name = table.values["csv"]
        path = self._file.path.parent / name
        try:
            read = reader(limited_content(path), str(path))
        except (ValueError, SourceError) as error:
            cause, _, remedy = str(error).rstrip(".").partition(". ")
            remedy = remedy or "Give its path from the folder of the settings file"
            self._file.add(table.error("csv", f"{name!r} cannot be read: {cause}", remedy + "."))
            return []
        self._file.errors += [error_in(at_line(path, line), *messages) for line, *messages in read.errors]
        for line, message, remedy in read.assumptions:
            where = at_line(path, line)
            self._assumptions.append(Finding(code, "info", where, f"{where}: {message}", remedy))
        return read.rows

    def _add_budget_csv(self, table: Table) -> None:
        """Adds a budget for each row of the CSV file that a `[[budget]]` names."""
        from gpuledger.sources.tables.budgets import read_budget_table

        name, currency = table.values["csv"], self._file.validator.top.values.get("currency", Settings().currency)
        reader = partial(read_budget_table, entry=table.struct, says_per="per" in table.given, currency=currency)
        for line, budget in self._read_csv(table, reader, "budget_table_reading"):
            self._budgets.append((budget, CsvLine(self._file.path.parent / name, name, line)))

    def _add_csv(self, table: Table) -> None:
        """Adds a rule for each row of the CSV file that a `[[team]]` names."""
        from gpuledger.setup.team_table import find_disagreements
        from gpuledger.sources.tables.teams import read_team_table

        reader = partial(read_team_table, unread=self._unread)
        name, rows = table.values["csv"], self._read_csv(table, reader, "team_table_reading")
        path = self._file.path.parent / name
        for line, message in find_disagreements(rows):
            remedy = "Remove one of them, or give them `from` and `until`."
            self._file.errors.append(error_in(at_line(path, line), message, remedy))
        for key in table.values.get("match", {}).keys() & {key for row in rows for key in row.match}:
            self._file.add(error_at((*table.path, "match", key), f"is also a column of {name}", "Keep one of them."))
        if table.struct:
            self._add_rows(table.struct, rows, CsvLine(path, name, 0))

    def _add_rows(self, rule: TeamRule, rows: list["TeamRow"], file: CsvLine) -> None:
        """Adds the team rules, cost centres and departments of a CSV's rows, within the rule's match and dates."""
        from gpuledger.setup.team_table import make_cost_centres, make_departments

        kept = []
        for row in rows:
            start = max(filter(None, (rule.start, row.start)), default=None)
            until = min(filter(None, (rule.until, row.until)), default=None)
            if not (start and until and until <= start):
                origin = file._replace(line=row.line)
                dated = replace(rule, start=start, until=until, place=_place(origin), email=row.email)
                self._teams.append((replace(dated, csv=None, name=row.team, match=rule.match | row.match), origin))
                kept.append(row._replace(start=start, until=until))
        self._csv_centres += [(entry, file._replace(line=line)) for entry, line in make_cost_centres(kept)]
        self._departments += [(entry, file._replace(line=line)) for entry, line in make_departments(kept)]

    def _merge_cost_centres(self) -> list[tuple[CostCentre, Origin]]:
        """Returns the file's cost centres with those from its CSV files, in the order in which they are tried.

        A CSV's come after the entries for single teams and ahead of the globs, so that either can be the exception.
        """
        written: list[tuple[CostCentre, Origin]] = [(t.struct, t.path) for t in self._tables(CostCentre) if t.struct]
        first_glob = next((n for n, (entry, _) in enumerate(written) if not is_literal(entry.team)), len(written))
        # Those with a match keep the order of their rows. Where two files disagree about a whole team, the older wins.
        from_csv = sorted(self._csv_centres, key=lambda pair: 0 if pair[0].match else days_of(pair[0])[0])
        return [*written[:first_glob], *from_csv, *written[first_glob:]]

    def _check_departments(self) -> None:
        # An entry that could not be read would make its children look like orphans.
        if not self._file.errors:
            written = [Written(entry, _place(origin), self.where(origin)) for entry, origin in self._departments]
            self._file.errors += [error_in(*mistake) for mistake in find_mistakes(written)]

    def _check_job_table(self) -> None:
        for table in self._tables(JobTable):
            from gpuledger.sources.tables import STANDARD_COLUMNS

            for column in table.values.get("columns", {}).keys() - set(STANDARD_COLUMNS):
                remedy = f"{suggestion(column, STANDARD_COLUMNS)}Use {', '.join(STANDARD_COLUMNS)}."
                self._file.add(error_at((*table.path, "columns", column), "is not a standard column", remedy))


def _as_unread(mistake: Finding, unread: Sequence[str]) -> Finding:
    message = f"{mistake.message} So no {' and no '.join(unread)} is taken from a team table."
    remedy = f"{mistake.remedy} If the column is not about the team, rename it."
    return Finding("column_not_read", "warning", mistake.subject, message, remedy)


def _comparable_pool(pool: Pool) -> object:
    return comparable(pool.match), *astuple(replace(pool, match=None))


def _place(origin: Origin) -> str:
    return f"{origin.name} line {origin.line}" if isinstance(origin, CsvLine) else format_path(origin)


def _file_and_line(error: Finding, first: Path) -> tuple[bool, str, int]:
    """Returns a sort key that puts errors in the order of their lines, with those of the file `first` ahead."""
    found = re.fullmatch(r"(.*), line (\d+)", error.subject, re.DOTALL)
    name, line = (found[1], int(found[2])) if found else (error.subject, 0)
    return name != str(first), name, line
