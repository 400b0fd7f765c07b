"""Checks that the entries for departments, from the settings and from team tables, make one tree on every day."""

from collections.abc import Iterator, Sequence
from datetime import date
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from gpuledger.core.documents.suggestions import suggestion
from gpuledger.core.globs import globs_in, includes, is_literal
from gpuledger.model.settings.overlaps import days_of
from gpuledger.model.settings.sections.departments import Department

# Each hint costs a search through all names.
_MOST_HINTS = 20


class Written(NamedTuple):
    """An entry with the place where it was written."""

    entry: Department
    place: str
    """The entry's name in a message, such as `department[2]` or `teams.csv line 7`."""
    where: str
    """The file and the line."""

    @property
    def subject(self) -> str:
        """What a message calls the entry when it has already given the entry's line."""
        return self.place if self.place.startswith("department[") else "This row"


class Mistake(NamedTuple):
    where: str
    message: str
    remedy: str


def find_mistakes(written: Sequence[Written]) -> list[Mistake]:
    found = (
        *_find_unknown_parents(written),
        *_find_two_parents(written),
        *_find_teams_in_two(written),
        *_find_cycle(written),
    )
    return list(dict.fromkeys(found))


def _find_unknown_parents(written: Sequence[Written]) -> Iterator[Mistake]:
    names = {one.entry.name for one in written if one.entry.name}
    orphans = (one for one in written if one.entry.parent and one.entry.parent not in names)
    for count, (entry, place, where) in enumerate(orphans):
        hint = suggestion(entry.parent or "", sorted(names)) if count < _MOST_HINTS else ""
        message = f"{place} has the parent {entry.parent!r}, which is not a department."
        yield Mistake(where, message, f"{hint}Add a [[department]] with that name, even if Slurm has such an account.")


def _find_two_parents(written: Sequence[Written]) -> Iterator[Mistake]:
    by_name: dict[str | None, list[Written]] = {}
    for one in written:
        if one.entry.parent:
            by_name.setdefault(one.entry.name, []).append(one)
    for name, own in by_name.items():
        for one, other in _find_clashes(own, "parent"):
            subject = repr(name) if name else "Slurm's accounts"
            message = (
                f"{one.subject} puts {subject} in {one.entry.parent!r}, and {other.place} in {other.entry.parent!r}, "
                "at the same time."
            )
            yield Mistake(one.where, message, "Give them `from` and `until`, or give the departments different names.")


def _find_teams_in_two(written: Sequence[Written]) -> Iterator[Mistake]:
    by_glob: dict[str, list[Written]] = {}
    for one in written:
        for glob in globs_in(one.entry.teams):
            by_glob.setdefault(glob, []).append(one)
    wild = [glob for glob in by_glob if not is_literal(glob)]
    for glob, own in by_glob.items():
        wider = [one for other in wild if other != glob and includes(other, glob) for one in by_glob[other]]
        for one, other in _find_clashes([*own, *wider], "name"):
            message = (
                f"{one.subject} puts the team {glob!r} in {one.entry.name!r}, and {other.place} puts it in "
                f"{other.entry.name!r} at the same time."
            )
            yield Mistake(one.where, message, "Keep it in one, or date its move with `until` and `from`.")
            break


def _find_clashes(written: Sequence[Written], field: str) -> Iterator[tuple[Written, Written]]:
    """Yields pairs of entries that are in force on the same day and differ in a field."""
    furthest: Written | None = None
    for one in sorted(written, key=lambda one: days_of(one.entry)[0]):
        start, end = days_of(one.entry)
        is_overlap = furthest and start < days_of(furthest.entry)[1]
        if furthest and is_overlap and getattr(one.entry, field) != getattr(furthest.entry, field):
            yield one, furthest
        if not furthest or end > days_of(furthest.entry)[1]:
            furthest = one


def _find_cycle(written: Sequence[Written]) -> Iterator[Mistake]:
    links = [one for one in written if one.entry.name and one.entry.parent]
    # Two departments may swap places over time, so a cycle counts only if all of its links hold on one day.
    for day in sorted({one.entry.start or date.min for one in links}) if _cycle_in(links) else ():
        in_force = [one for one in links if one.entry.in_force(day)]
        if cycle := _cycle_in(in_force):
            last = [one for one in in_force if one.entry.name in cycle and one.entry.parent in cycle][-1]
            since = "" if day == date.min else f" from {day}"
            message = (
                f"{last.subject} makes a cycle of departments{since}: {' is in '.join(map(repr, reversed(cycle)))}."
            )
            yield Mistake(last.where, message, "Remove or change one `parent`.")
            return


def _cycle_in(links: Sequence[Written]) -> list[str]:
    """Returns a cycle of departments, each followed by one that is in it. It is empty if there is none."""
    sorter = TopologicalSorter[str | None]()
    for one in links:
        sorter.add(one.entry.name, one.entry.parent)
    try:
        sorter.prepare()
    except CycleError as error:
        return list(error.args[1])
    return []
