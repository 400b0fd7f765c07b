"""Says to which cost centres a team's cost is booked (rule 16)."""

from datetime import date
from fnmatch import fnmatchcase
from fractions import Fraction

from gpuledger.model.settings.schema import Settings


class CostCentres:
    """The settings' cost centres."""

    def __init__(self, settings: Settings) -> None:
        self._entries = settings.cost_centre

    def of_team(self, team: str, day: date) -> dict[str | None, Fraction]:
        """Returns each cost centre's part of a team's bill, in order of name. A team with none has the key None."""
        for entry in self._entries:
            if entry.in_force(day) and (team == entry.team or fnmatchcase(team, entry.team)):
                if entry.name:
                    return {entry.name: Fraction(1)}
                return {name: Fraction(percent) / 100 for name, percent in sorted(entry.split.items()) if percent}
        return {None: Fraction(1)}
