"""Cuts a department's part out of a month's statement, by the department that each line was booked to."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal

from msgspec import UNSET
from msgspec.structs import replace

from gpuledger.books.exports.views import known_sum, mean_coverage
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.model.departments import Reach, levels_of
from gpuledger.model.results.reconciliation import ReconciledPart
from gpuledger.model.results.statements import Statement, TeamSummary, join_findings, split_by_team


def department_part(statement: Statement, department: str, stayed: Collection[str]) -> Statement:
    if part := part_within(statement, Reach(frozenset([department])), stayed):
        return part
    known = departments_on([statement])
    raise InputError(
        f"The statement of {statement.month} has nothing for the department {department!r}."
        f"{did_you_mean(department, known)} `gpuledger departments --month {statement.month} --statement` lists them."
    )


def departments_on(statements: Iterable[Statement]) -> set[str]:
    paths = {line.department_path or None for statement in statements for line in statement.lines}
    return {level for path in paths for level in levels_of(path)}


def part_within(statement: Statement, reach: Reach, stayed: Collection[str]) -> Statement | None:
    """Returns the part of a statement that is within the reach, or None if there is none.

    `stayed` has the teams that used nothing outside the reach in this month or the one before. The summary of any other
    team is made again from its lines, since its workloads and its last month may be another department's.
    """
    parts = [own for team, part in split_by_team(statement).items() if (own := _cut_team(part, reach, team in stayed))]
    if not parts:
        return None
    return replace(
        parts[0],
        team=None,
        department=", ".join(sorted(reach.departments)),
        total=sum((part.total for part in parts), Decimal()),
        # Teams that have left are not on this statement, so this is left to `with_last_month`.
        previous_total=None,
        lines=[line for part in parts for line in part.lines],
        teams=[summary for part in parts for summary in part.teams],
        days=[day for part in parts for day in part.days],
        findings=join_findings(parts),
        reconciliation=combine_reconciled([part.reconciliation for part in parts if part.reconciliation]) or UNSET,
    )


def with_last_month(part: Statement, totals_before: Mapping[str, Decimal]) -> Statement:
    """Returns a department's part with its last month, given each team's total in the same part of the month before.

    A team that stayed keeps the figure that its own statement has.
    """
    teams = [one if one.change else replace(one, previous_total=totals_before.get(one.team)) for one in part.teams]
    before = {**totals_before, **{one.team: one.previous_total for one in teams}}
    return replace(part, teams=teams, previous_total=_sum_known(before.values()))


def _cut_team(part: Statement, reach: Reach, has_stayed: bool) -> Statement | None:
    lines = [line for line in part.lines if reach.includes(line.team, line.department_path or None)]
    if has_stayed and len(lines) == len(part.lines):
        return part
    if not lines:
        return None
    ids, whole = {line.id for line in lines}, part.teams[0]
    days = [day for day in part.days if day.line in ids]
    used = [line for line in lines if line.kind == "usage" and line.charge == "gpus"]
    used_ids = {line.id for line in used}
    used_days = [day for day in days if day.line in used_ids]
    has_all_usage = all(line.id in ids for line in part.lines if line.kind == "usage")
    billed_gpu_hours = round(sum(line.billed_gpu_hours or 0.0 for line in used), 9)
    summary = TeamSummary(
        team=whole.team,
        number=whole.number,
        total=sum((line.amount for line in lines), Decimal()),
        held_gpu_hours=round(sum(line.held_gpu_hours or 0.0 for line in used), 9),
        busy_gpu_hours=whole.busy_gpu_hours if has_all_usage and used else None,
        effective_gpu_hours=known_sum(day.effective_gpu_hours for day in used_days),
        billed_gpu_hours=billed_gpu_hours,
        # The statement does not say on which days these two fell, so they are upper bounds.
        estimated_gpu_hours=min(whole.estimated_gpu_hours, billed_gpu_hours),
        unpriced_gpu_hours=whole.unpriced_gpu_hours if used else 0.0,
        coverage=mean_coverage((day.held_gpu_hours, day.coverage) for day in used_days),
        previous_total=None,
        previous_held_gpu_hours=None,
        top_workloads=whole.top_workloads if has_all_usage and used else [],
        reconciliation=whole.reconciliation,
    )
    return replace(part, total=summary.total, previous_total=None, lines=lines, teams=[summary], days=days)


def combine_reconciled(parts: Sequence[ReconciledPart]) -> ReconciledPart | None:
    """Combines several teams' reconciliation figures.

    The ratio is that of the worst team, and a break counts once for each team that it touches.
    """
    if not parts:
        return None
    return ReconciledPart(
        reconciled_ratio=min(part.reconciled_ratio for part in parts),
        within_tolerance=all(part.within_tolerance for part in parts),
        open_breaks=sum(part.open_breaks for part in parts),
        accepted_breaks=sum(part.accepted_breaks for part in parts),
        at_stake_gpu_hours=round(sum(part.at_stake_gpu_hours for part in parts), 9),
        at_stake_cost=_sum_known(part.at_stake_cost for part in parts),
    )


def _sum_known(amounts: Iterable[Decimal | None]) -> Decimal | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known, Decimal()) if known else None
