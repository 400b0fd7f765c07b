"""Adds a report or a statement up into the tree of departments. Nothing is rounded here, so every level adds up."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from gpuledger.model.departments import department_of, join_levels, levels_of
from gpuledger.model.results.departments import DepartmentTree, TreeRow, TreeTotals
from gpuledger.model.results.statements import Statement
from gpuledger.model.results.usage import Report

TREE_KEYS = ("department_path", "team")
_NOTHING = TreeTotals(held_gpu_hours=0.0, billed_gpu_hours=0.0, cost=None)


class _Leaf(NamedTuple):
    path: str | None
    team: str
    held_gpu_hours: float
    billed_gpu_hours: float
    cost: Decimal | None


class _Place(NamedTuple):
    """A row's place in the tree. A subtotal has no team."""

    levels: tuple[str, ...]
    team: str | None


def tree_of_report(report: Report) -> DepartmentTree:
    """Returns the tree of a report by `TREE_KEYS`."""
    sums = _add_up(
        _Leaf(row["department_path"], row["team"], row["held_gpu_hours"], row["billed_gpu_hours"], row["cost"])
        for row in report.rows
    )
    return DepartmentTree(
        start=report.start,
        end=report.end,
        basis="usage",
        currency=report.currency,
        rows=list(_list_rows(sums)),
        totals=sums[_Place((), None)],
        reconciliation=report.reconciliation or None,
        findings=report.findings,
    )


def tree_of_statement(statement: Statement) -> DepartmentTree:
    """Returns the tree of a statement's lines. The hours are the month's own, without those of adjustments."""
    leaves = []
    for line in statement.lines:
        held, billed = (line.held_gpu_hours, line.billed_gpu_hours) if line.kind == "usage" else (0, 0)
        leaves.append(_Leaf(line.department_path or None, line.team, held or 0, billed or 0, line.amount))
    sums = _add_up(leaves)
    return DepartmentTree(
        start=statement.start,
        end=statement.end,
        basis="statement",
        currency=statement.currency,
        rows=list(_list_rows(sums)),
        totals=sums[_Place((), None)],
        reconciliation=statement.reconciliation or None,
        findings=statement.findings,
    )


def _add_up(leaves: Iterable[_Leaf]) -> dict[_Place, TreeTotals]:
    """Returns the sums of each team, each department, and the whole tree, which is the place with no levels."""
    sums = {_Place((), None): _NOTHING}
    for leaf in leaves:
        levels = tuple(levels_of(leaf.path))
        for place in (_Place(levels, leaf.team), *(_Place(levels[:depth], None) for depth in range(len(levels) + 1))):
            so_far = sums.get(place, _NOTHING)
            sums[place] = TreeTotals(
                held_gpu_hours=round(so_far.held_gpu_hours + leaf.held_gpu_hours, 9),
                billed_gpu_hours=round(so_far.billed_gpu_hours + leaf.billed_gpu_hours, 9),
                cost=so_far.cost if leaf.cost is None else (so_far.cost or 0) + leaf.cost,
            )
    return sums


def _list_rows(sums: dict[_Place, TreeTotals]) -> Iterator[TreeRow]:
    """Yields each department, then the departments in it, and then its own teams, all in order of name."""

    def position(place: _Place) -> list[tuple[bool, str]]:
        return [*((False, level) for level in place.levels), *([] if place.team is None else [(True, place.team)])]

    for place in sorted(sums.keys() - {_Place((), None)}, key=position):
        path, own = join_levels(place.levels), sums[place]
        yield TreeRow(
            department_path=path,
            department=department_of(path),
            team=place.team,
            depth=len(position(place)) - 1,
            held_gpu_hours=own.held_gpu_hours,
            billed_gpu_hours=own.billed_gpu_hours,
            cost=own.cost,
        )
