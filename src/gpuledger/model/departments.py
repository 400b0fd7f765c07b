"""A department's path, which names it and all the departments above it, such as `science > physics`."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

# Names such as "AI/ML" are common, so a slash cannot part the levels.
MARK = ">"
_SEPARATOR = f" {MARK} "


def join_levels(levels: Iterable[str]) -> str | None:
    """Returns the path of the departments, which are given from the top down. With no departments it is None."""
    return _SEPARATOR.join(levels) or None


def levels_of(path: str | None) -> list[str]:
    """Returns the departments of a path, from the top down."""
    return path.split(_SEPARATOR) if path else []


def department_of(path: str | None) -> str | None:
    """Returns the department that a path leads to."""
    return path and path.rpartition(_SEPARATOR)[2]


def is_under(path: str | None, departments: Collection[str]) -> bool:
    """Tells whether a path leads to one of the departments, or through it."""
    return any(level in departments for level in levels_of(path))


class Reach(NamedTuple):
    """What the head of some departments may see, or one user. The names are exact, and never globs."""

    departments: frozenset[str]
    teams: frozenset[str] = frozenset()
    """Further teams, which may be seen whatever department they are in."""
    user: str | None = None
    """A user whose own workloads may be seen, whichever team pays for them."""

    @property
    def user_keys(self) -> list[str]:
        """The keys by which usage has to be read, so that the user's can be told from the rest."""
        return ["user"] if self.user else []

    def includes(self, team: str | None, path: str | None, user: str | None = None) -> bool:
        """Tells whether a team's usage may be seen, given the department that the team was in at the time of use."""
        return team in self.teams or is_under(path, self.departments) or (user is not None and user == self.user)
