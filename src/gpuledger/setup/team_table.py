"""Turns the rows of a team table into cost centres and departments, and finds rows that contradict each other."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from glob import escape
from itertools import pairwise

from msgspec.structs import replace

from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.model.settings.overlaps import days_of
from gpuledger.model.settings.schema import CostCentre
from gpuledger.model.settings.sections.departments import Department
from gpuledger.sources.tables.teams import TeamRow


def find_disagreements(rows: Sequence[TeamRow]) -> Iterator[tuple[int, str]]:
    """Yields the line and a message for each row that contradicts another.

    The order of a spreadsheet's rows is an accident, so it must not choose between two answers.
    """
    reaching_furthest: dict[object, TeamRow] = {}
    for row in sorted(rows, key=lambda row: row.start or date.min):
        usage = frozenset(row.match.items())
        questions: list[tuple[object, str]] = [(usage, "team")]
        if row.cost_centre:
            questions.append(((usage, row.team), "cost_centre"))
        for question, answer in questions:
            other = reaching_furthest.setdefault(question, row)
            theirs, ours = getattr(other, answer), getattr(row, answer)
            if theirs != ours and (row.start or date.min) < (other.until or date.max):
                message = f"This row gives the same usage to {ours!r}, and line {other.line} gives it to {theirs!r}."
                yield row.line, message
            if (row.until or date.max) > (other.until or date.max):
                reaching_furthest[question] = row


def make_departments(rows: Sequence[TeamRow]) -> Iterator[tuple[Department, int]]:
    """Yields the entries that the rows stand for, each once, with the line that first gives it."""
    lines: dict[Department, int] = {}
    for row in rows:
        for parent, name in pairwise((None, *row.departments)):
            lines.setdefault(Department(name=name, parent=parent, start=row.start, until=row.until), row.line)
        if row.departments:
            entry = Department(name=row.departments[-1], teams=escape(row.team), start=row.start, until=row.until)
            lines.setdefault(entry, row.line)
    yield from lines.items()


def make_cost_centres(rows: Sequence[TeamRow]) -> Iterator[tuple[CostCentre, int]]:
    """Yields the entries that the rows stand for, each with its line.

    While a team's rows name one cost centre, that one takes all of the team's cost. While they name several, each takes
    only the usage that its own rows match.
    """
    by_team: dict[str, list[tuple[CostCentre, int]]] = {}
    for row in rows:
        if row.cost_centre:
            team = escape(row.team)
            entry = CostCentre(team=team, name=row.cost_centre, match={**row.match}, start=row.start, until=row.until)
            by_team.setdefault(team, []).append((entry, row.line))
    for team, own in by_team.items():
        days: dict[str | None, list[Interval]] = {}
        first_lines: dict[str | None, int] = {}
        for entry, line in own:
            days.setdefault(entry.name, []).append(days_of(entry))
            first_lines.setdefault(entry.name, line)
        days = {name: times.union(intervals) for name, intervals in days.items()}
        contested = _find_overlaps([interval for intervals in days.values() for interval in intervals])
        for entry, line in own:
            for interval in times.within([days_of(entry)], contested):
                yield _during(entry, interval), line
        for name, intervals in days.items():
            for interval in times.without(intervals, contested):
                yield _during(CostCentre(team=team, name=name), interval), first_lines[name]


def _find_overlaps(intervals: Sequence[Interval]) -> list[Interval]:
    """Returns the days that are in more than one of the intervals."""
    steps = Counter(start for start, _ in intervals)
    steps.subtract(end for _, end in intervals)
    depth, overlaps = 0, []
    for start, end in pairwise(sorted(steps)):
        depth += steps[start]
        if depth > 1:
            overlaps.append((start, end))
    return times.union(overlaps)


def _during(entry: CostCentre, days: Interval) -> CostCentre:
    start, until = map(date.fromordinal, days)
    return replace(entry, start=None if start == date.min else start, until=None if until == date.max else until)
