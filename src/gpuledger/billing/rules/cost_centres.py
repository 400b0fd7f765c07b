"""Says to which cost centres a team's usage is booked, by the time of use (rule 16)."""

from datetime import date
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import cache

from gpuledger.billing.rules.bookings import NO_CENTRE, Centres
from gpuledger.billing.rules.rules import ValueOf, matches
from gpuledger.core.globs import is_literal
from gpuledger.model.settings.schema import CostCentre, Settings


class CostCentres:
    """The settings' cost centres, indexed by team."""

    def __init__(self, settings: Settings) -> None:
        self._entries = entries = settings.cost_centre
        self._by_glob: dict[str, list[int]] = {}
        for position, entry in enumerate(entries):
            self._by_glob.setdefault(entry.team, []).append(position)
        self._wild = [glob for glob in self._by_glob if not is_literal(glob)]
        self._positions_for = cache(self._find_positions)
        self._centres = [_centres_of(entry) for entry in entries]
        self.keys = {key for entry in entries for key in entry.match}
        """The keys that the entries ask about."""
        self.dates = {day for entry in entries for day in (entry.start, entry.until) if day}
        """The days on which an entry starts or ends."""

    def of_usage(self, team: str, day: date, value_of: ValueOf) -> Centres:
        """Returns the cost centres of some of a team's usage."""
        position = self.position_of(team, day, value_of)
        return NO_CENTRE if position is None else self._centres[position]

    def position_of(self, team: str, day: date, value_of: ValueOf) -> int | None:
        """Returns the position of the entry that wins, or None if none applies."""
        for position in self._positions_for(team):
            entry = self._entries[position]
            if entry.in_force(day) and matches(entry.match, value_of):
                return position
        return None

    def names_for(self, team: str, day: date) -> set[str]:
        """Returns all the cost centres that some of a team's usage can be booked to on a day."""
        in_force = (position for position in self._positions_for(team) if self._entries[position].in_force(day))
        return {name for position in in_force for name, _ in self._centres[position] if name}

    def _find_positions(self, team: str) -> list[int]:
        fitting = {team, *(glob for glob in self._wild if fnmatchcase(team, glob))}
        return sorted(position for glob in fitting for position in self._by_glob.get(glob, ()))


def _centres_of(entry: CostCentre) -> Centres:
    if entry.name:
        return ((entry.name, Fraction(1)),)
    return tuple((name, Fraction(percent) / 100) for name, percent in sorted(entry.split.items()) if percent)
