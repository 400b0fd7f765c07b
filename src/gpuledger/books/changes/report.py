"""Makes the report of `gpuledger changes`: each team's parts, and the workloads behind the largest of them."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction

from msgspec.structs import asdict, replace

from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import round_to_money
from gpuledger.books.adjustments import biller_as_closed
from gpuledger.books.changes.moves import BilledMonth, Move, find_moves
from gpuledger.books.changes.parts import Model, Prices, TeamMonth, Use, split_change, sum_by_team
from gpuledger.books.statement import OpenMonth
from gpuledger.books.workload_costs import workload_costs_of
from gpuledger.core import times
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.formatting import number
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_US
from gpuledger.model.measures import as_hours
from gpuledger.model.results.changes import (
    GPU_PARTS,
    Change,
    ChangedWorkload,
    ChangeRow,
    Changes,
    add_changes,
    explain_change,
)
from gpuledger.model.results.workload_costs import WorkloadCost, name_of_job

_MOST_WORKLOADS = 3
_NAMING_KEYS = ("workload", "job_name", "owner")


def build_changes(biller: Biller, month: str) -> Changes:
    currency, findings = biller.pricing.settings.currency, list[Finding]()
    digits = minor_digits(currency)
    before, after = (_read_month(biller, own, findings) for own in (times.month_after(month, -1), month))
    old_moves, new_moves = find_moves(before, after, _NAMING_KEYS)
    old, new = sum_by_team(before.lines, old_moves, digits), sum_by_team(after.lines, new_moves, digits)
    old_jobs = _jobs_that_stayed(workload_costs_of(biller, before.month).rows, old_moves.moves, digits)
    new_jobs = _jobs_that_stayed(workload_costs_of(biller, month).rows, new_moves.moves, digits)
    moved, stored = _cost_of_moves(old_moves.moves, new_moves.moves, digits), _stored_changes(biller, month)
    provisional = month not in biller.snapshot.records.closed() and biller.pricing.now_ms < after.interval[1]
    rows = []
    for team in sorted({line.team for line in (*before.lines, *after.lines)}):
        months = old.get(team, TeamMonth()), new.get(team, TeamMonth())
        change = split_change(*months, digits)
        if (own := stored.get(team)) and (own.before, own.total_before) == (change.before, change.total_before):
            change = own
        largest = _largest_part(change)
        if largest is None:
            amounts: Mapping[str, Fraction] = {}
        elif largest == "moved":
            amounts = moved[team]
        else:
            amounts = _contributions(largest, Prices(*months), old_jobs[team], new_jobs[team])
        rows.append(
            ChangeRow(
                team=team,
                **asdict(change),
                largest=largest,
                workloads=_leading(amounts, largest is not None and getattr(change, largest) > 0, digits),
                summary=explain_change(change, month, currency, provisional),
            )
        )
    return Changes(
        month=month,
        previous_month=before.month,
        provisional=provisional,
        currency=currency,
        rows=sorted(rows, key=lambda row: -abs(row.total_after - row.total_before)),
        totals=add_changes(rows),
        findings=findings,
    )


def keep_teams(changes: Changes, teams: Iterable[str], moved: Collection[str] = ()) -> Changes:
    """Returns the report of some teams, which holds nothing of the others or of the fleet.

    `moved` are the teams that a department had for only a part of the two months. A finding says that they are missing.
    """
    findings = name_moved_teams(moved, "the two months")
    wanted = set(teams)
    rows = [row for row in changes.rows if row.team in wanted]
    return replace(changes, rows=rows, totals=add_changes(rows), findings=findings)


def name_moved_teams(moved: Collection[str], period: str) -> list[Finding]:
    """Returns the warning that these teams are left out of a department's figures, if there are any."""
    if not moved:
        return []
    names = some_of(sorted(moved))
    message = f"These figures leave out {names}, which the department had for only a part of {period}."
    return [Finding("moved_teams_left_out", "warning", names, message, "The statements have the department's part.")]


def _largest_part(change: Change) -> str | None:
    name = max(GPU_PARTS, key=lambda name: abs(getattr(change, name)))
    return name if getattr(change, name) else None


def _read_month(biller: Biller, month: str, findings: list[Finding]) -> BilledMonth:
    """Returns a month as its statement has it, and adds to `findings` what makes it a poor one to compare."""
    records = biller.snapshot.records
    if month in records.closed():
        return BilledMonth(month, records.lines(month), biller_as_closed(biller, month))
    draft = OpenMonth(biller, month, daily=False)
    if not draft.lines:
        message = f"The statement for {month} has no lines."
        findings.append(Finding("month_empty", "warning", month, message, "Check the month, its data and its rates."))
    if draft.bill.unpriced_us:
        message = f"{number(as_hours(draft.bill.unpriced_us))} GPU-hours of {month} have no rate, and are in no part."
        findings.append(Finding("unpriced_usage", "warning", month, message, "Add a [[rate]] for them."))
    return BilledMonth(month, draft.lines, biller)


def _stored_changes(biller: Biller, month: str) -> dict[str, Change]:
    """Returns the parts that a closed statement gave, which late data must not contradict."""
    records = biller.snapshot.records
    teams = records.statement(month).teams if month in records.closed() else []
    return {summary.team: summary.change for summary in teams if summary.change}


def _jobs_that_stayed(
    workloads: Sequence[WorkloadCost], moves: Sequence[Move], digits: int
) -> Mapping[str, dict[tuple[str, Model], Use]]:
    """Returns each team's usage by the job's name and the GPU model, as if nothing had changed hands."""
    jobs: dict[str, dict[tuple[str, Model], Use]] = defaultdict(lambda: defaultdict(Use))
    for one in workloads:
        if one.cost is not None:
            hours, cost = Fraction(one.billed_gpu_hours), Fraction(one.cost) * 10**digits
            units = None if one.billed_service_units is None else Fraction(one.billed_service_units)
            jobs[one.team][one.job, one.gpu_model].add(hours, cost, units)
    for move in moves:
        jobs[move.team][_job_of(move), move.usage.gpu_model].add_move(move, 10**digits, -1 if move.is_billed else 1)
    return jobs


def _cost_of_moves(before: Sequence[Move], after: Sequence[Move], digits: int) -> Mapping[str, dict[str, Fraction]]:
    """Returns what each job contributes to each team's `moved`, in minor units."""
    amounts: dict[str, dict[str, Fraction]] = defaultdict(lambda: defaultdict(Fraction))
    for sign, moves in ((-1, before), (1, after)):
        for move in moves:
            cost = move.price * Fraction(move.usage.billed_us, HOUR_US) * 10**digits
            amounts[move.team][_job_of(move)] += sign * cost if move.is_billed else -sign * cost
    return amounts


def _job_of(move: Move) -> str:
    usage = move.usage
    return name_of_job(usage.namespace, usage.workload, usage.values["job_name"], usage.values["owner"])


def _contributions(
    part: str, prices: Prices, before: Mapping[tuple[str, Model], Use], after: Mapping[tuple[str, Model], Use]
) -> dict[str, Fraction]:
    """Returns what each job contributes to any part but `moved`, in minor units."""
    amounts: dict[str, Fraction] = defaultdict(Fraction)
    for key in {*before, *after}:
        name, model = key
        old, new = before.get(key, Use()), after.get(key, Use())
        parts = prices.split(model, old, new)
        # A job that has ended says nothing about this month's rates and service units.
        if part != "rate" or key in after:
            amounts[name] += parts[part]
        if part == "mix" and key in after:
            amounts[name] += parts["mix_of_service_units"]
    return amounts


def _leading(amounts: Mapping[str, Fraction], is_rise: bool, digits: int) -> list[ChangedWorkload]:
    """Returns the jobs that push furthest in the direction of the part."""
    sign = 1 if is_rise else -1
    ordered = heapq.nsmallest(_MOST_WORKLOADS, amounts.items(), lambda item: (-sign * item[1], item[0]))
    leaders = (ChangedWorkload(name=name, amount=round_to_money(units, digits)) for name, units in ordered)
    return [one for one in leaders if sign * one.amount > 0]
