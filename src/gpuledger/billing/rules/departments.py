"""Says which department a team was in on a day, and which departments were above that one (rule 13)."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from fnmatch import fnmatchcase
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from gpuledger.core.errors import InputError
from gpuledger.core.globs import globs_in, is_literal
from gpuledger.model.departments import join_levels
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.departments import Department

# Slurm puts every account under this one, which says nothing about the organisation.
_SLURM_ROOT = "root"


class AccountTree(NamedTuple):
    """Slurm's accounts as they were on one day."""

    parents: Mapping[str, str]
    accounts_of_teams: Mapping[str, list[str]]
    """For each team, the accounts whose usage it pays for."""


class Departments:
    """The tree of departments over time. What the settings say of a team or a parent wins over Slurm's accounts."""

    def __init__(
        self, settings: Settings, accounts_on: Callable[[date], AccountTree], account_dates: Iterable[date]
    ) -> None:
        """`account_dates` are the days on which `accounts_on` may give another answer than on the day before."""
        entries = settings.department
        self._accounts_on = accounts_on
        self._names = {entry.name for entry in entries if entry.name}
        self._from_slurm = [entry for entry in entries if entry.from_slurm]
        self._by_glob: dict[str, list[tuple[int, Department]]] = {}
        self._with_parent: dict[str | None, list[Department]] = {}
        for position, entry in enumerate(entries):
            for glob in globs_in(entry.teams):
                self._by_glob.setdefault(glob, []).append((position, entry))
            if entry.parent:
                self._with_parent.setdefault(entry.name, []).append(entry)
        self._wild = [glob for glob in self._by_glob if not is_literal(glob)]
        self._entries_for = cache(self._find_entries)
        self._path_of = cache(self._find_path)
        self._accounts_with_children = cache(lambda day: set(accounts_on(day).parents.values()))
        self.dates = sorted({*account_dates, *(day for one in entries for day in (one.start, one.until) if day)})
        """The days on which the tree may change."""

    def path_of(self, team: str, day: date) -> str | None:
        """Returns the path of a team's department, or None if the team was in none."""
        return self._path_of(team, self._last_change(day))

    def claims_on(self, team: str, day: date) -> list[str]:
        """Returns the departments whose entries list a team. The team is in the first."""
        return list(dict.fromkeys(entry.name or "" for entry in self._entries_for(team) if entry.in_force(day)))

    def days_to_try(self, first: date, last: date) -> list[date]:
        """Returns a day for each state that the tree is in from the first day to the last."""
        return [first, *(day for day in self.dates if first < day <= last)]

    def names_on(self, day: date) -> set[str]:
        """Returns the departments of the settings, with those that Slurm's accounts make on a day."""
        return self._names | (self._accounts_with_children(day) - {_SLURM_ROOT} if self._slurm_entry(day) else set())

    def levels_above(self, department: str, day: date) -> list[str]:
        """Returns a department and those above it, from the top down."""
        upwards = {department: None}
        while parent := self._parent_of(department, day):
            if parent in upwards:
                raise InputError(
                    f"The settings and Slurm's accounts together make a cycle of departments: "
                    f"{' is in '.join([*upwards, parent])}. Change the `parent` of one of them."
                )
            upwards[department := parent] = None
        return list(reversed(upwards))

    def _last_change(self, day: date) -> date:
        index = bisect_right(self.dates, day)
        return self.dates[index - 1] if index else date.min

    def _find_entries(self, team: str) -> list[Department]:
        fitting = {team, *(glob for glob in self._wild if fnmatchcase(team, glob))}
        by_position = dict(pair for glob in fitting for pair in self._by_glob.get(glob, ()))
        return [by_position[position] for position in sorted(by_position)]

    def _find_path(self, team: str, day: date) -> str | None:
        if claims := self.claims_on(team, day):
            return join_levels(self.levels_above(claims[0], day))
        if not self._slurm_entry(day):
            return None
        # A team that pays for several accounts is in the lowest department that has them all.
        paths = [self._levels_of_account(one, day) for one in self._accounts_on(day).accounts_of_teams.get(team, ())]
        shared = takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))
        return join_levels(level[0] for level in shared)

    def _levels_of_account(self, account: str, day: date) -> list[str]:
        levels = self.levels_above(account, day)
        return levels if account in self._accounts_with_children(day) else levels[:-1]

    def _parent_of(self, department: str, day: date) -> str | None:
        for entry in self._with_parent.get(department, ()):
            if entry.in_force(day):
                return entry.parent
        if not (slurm := self._slurm_entry(day)):
            return None
        parent = self._accounts_on(day).parents.get(department)
        if parent != _SLURM_ROOT:
            return parent
        return None if slurm.parent == department else slurm.parent

    def _slurm_entry(self, day: date) -> Department | None:
        return next((entry for entry in self._from_slurm if entry.in_force(day)), None)
