"""Gives a month's statement: the stored one if the month is closed, and otherwise what a close would store now."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any
from zoneinfo import ZoneInfo

from msgspec import UNSET
from msgspec.structs import replace

from gpuledger.analysis.usage import findings
from gpuledger.analysis.usage.places import add_places
from gpuledger.analysis.usage.reassignment_notes import describe_by_team
from gpuledger.analysis.usage.run_findings import run_findings
from gpuledger.analysis.usage.usage import not_ingested
from gpuledger.billing.pricing import costs, measures
from gpuledger.billing.pricing.lookup.exported_metadata import find_unseen_keys
from gpuledger.billing.pricing.pool_findings import energy_findings, pool_findings
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import as_money
from gpuledger.books.adjustments import Correction, biller_as_closed, find_corrections
from gpuledger.books.bill import Bill, line_id
from gpuledger.books.changes.moves import BilledMonth
from gpuledger.books.changes.parts import split_changes
from gpuledger.books.corrections.refunds import RefundedUsage, fixed_booking
from gpuledger.books.reconciliation.reconciler import Reconciler, reconcile_month
from gpuledger.core import times
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.findings import Finding
from gpuledger.core.money import minor_digits
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.store import Snapshot
from gpuledger.model.measures import as_hours, holder_measures_in
from gpuledger.model.results.statements import Statement, StatementLine, TeamSummary, TopWorkload, split_by_team

_TOP_WORKLOADS = 10
_WORKLOAD_MEASURES = holder_measures_in(TopWorkload.__struct_fields__)
_WORKLOAD_KEYS = ("cluster", "namespace", "workload")


class OpenMonth:
    """An open month's lines: its own usage, the adjustments to closed months before it, and its credits."""

    def __init__(self, biller: Biller, month: str, *, daily: bool = True) -> None:
        self.bill = Bill(biller, month, daily=daily)
        self.corrections: list[Correction] = list(find_corrections(biller, month))
        adjustments = (line for correction in self.corrections for line in correction.lines)
        credits = credit_lines(self.bill, self.corrections)
        self.lines = sorted([*self.bill.lines, *adjustments, *credits], key=lambda line: line.team)

    @cached_property
    def reconciler(self) -> Reconciler:
        return reconcile_month(self.bill.biller, self.bill.month)

    @cached_property
    def statement(self) -> Statement:
        bill, settings = self.bill, self.bill.settings
        reconciled = self.reconciler.weigh(self.reconciler.breaks)
        own_findings = add_places(self._findings(), bill.biller.snapshot, bill.interval, settings.timezone)
        previous = _previous(bill)
        zero = as_money(0, minor_digits(settings.currency))
        return Statement(
            month=bill.month,
            status="open",
            provisional=bill.biller.pricing.now_ms < bill.interval[1],
            start=times.to_datetime(bill.interval[0]),
            end=times.to_datetime(bill.interval[1]),
            timezone=settings.timezone,
            model=bill.terms.model,
            currency=settings.currency,
            issuer=settings.export.issuer,
            total=sum((line.amount for line in self.lines), zero),
            previous_total=sum((line.amount for line in previous.lines), zero) if previous else None,
            lines=self.lines,
            teams=list(self._summarize_teams(previous, zero)),
            days=bill.days,
            findings=self.reconciler.add_to_findings(own_findings, reconciled),
            reconciliation=reconciled,
            breaks=self.reconciler.breaks,
        )

    def _summarize_teams(self, previous: BilledMonth | None, zero: Decimal) -> Iterator[TeamSummary]:
        totals, top = _totals(self.lines), _top_workloads(self.bill)
        by_team: dict[str, list[PricedUsage]] = {team: [] for team in totals}
        for usage in self.bill.chargeable:
            by_team.setdefault(usage.team or "", []).append(usage)
        reassignments = describe_by_team(self.bill.held)
        before = _totals(previous.lines if previous else ())
        this = BilledMonth(self.bill.month, self.lines, self.bill.biller)
        changes = split_changes(previous, this, by_team) if previous else {}
        for team, usages in sorted(by_team.items()):
            used = measures.holder_measures([usage for usage in usages if not usage.reservation])
            previous_total, previous_hours = before.get(team, (None, None))
            yield TeamSummary(
                team=team,
                number=None,
                total=totals[team][0] if team in totals else zero,
                held_gpu_hours=used["held_gpu_hours"],
                busy_gpu_hours=used["busy_gpu_hours"],
                effective_gpu_hours=used["effective_gpu_hours"],
                billed_gpu_hours=used["billed_gpu_hours"],
                estimated_gpu_hours=used["estimated_gpu_hours"],
                coverage=used["coverage"],
                unpriced_gpu_hours=as_hours(sum(one.billed_us for one in usages if one.lacks_rate)),
                previous_total=previous_total,
                previous_held_gpu_hours=previous_hours,
                top_workloads=top.get(team, []),
                reconciliation=self.reconciler.weigh_team(team),
                change=changes.get(team, UNSET),
                reassignments=reassignments.get(team, UNSET),
            )

    def _findings(self) -> Iterator[Finding]:
        bill, biller = self.bill, self.bill.biller
        declared = bool(bill.settings.inventory)
        so_far = bill.interval[0], min(bill.interval[1], biller.pricing.now_ms)
        if not bill.charges.fleet:
            message = f"The ledger has no usage in {bill.month}."
            yield Finding("empty_period", "warning", "period", message, "If the fleet ran then, ingest that month.")
        else:
            yield from not_ingested(biller.snapshot, biller.pricing, so_far)
        yield from findings.holder_findings(bill.held)
        yield from findings.unpriced_usage(bill.charges.unused)
        yield from findings.fleet_findings(biller.snapshot, bill.charges.fleet, declared)
        yield from run_findings(biller.snapshot, bill.interval)
        yield from pool_findings(bill.charges, declared)
        yield from energy_findings(bill.charges.divisions, bill.settings)
        if bill.held:
            yield from find_unseen_keys(biller.snapshot, bill.settings, bill.interval)
        yield from bill.findings


def statement_of(biller: Biller, month: str) -> Statement:
    records = biller.snapshot.records
    return records.statement(month) if month in records.closed() else OpenMonth(biller, month).statement


def team_part(statement: Statement, team: str) -> Statement:
    parts = split_by_team(statement)
    if team not in parts:
        raise InputError(
            f"The statement of {statement.month} has nothing for {team!r}.{did_you_mean(team, parts)} "
            f"`gpuledger statement {statement.month}` lists its teams."
        )
    return parts[team]


def add_numbers(statement: Statement, prefix: str) -> Statement:
    """Returns the statement with a number for each team's part, as a close gives them."""
    teams = [replace(one, number=f"{prefix}{statement.month}-{n:03}") for n, one in enumerate(statement.teams, 1)]
    return replace(statement, teams=teams)


def known_months(snapshot: Snapshot, zone: ZoneInfo) -> list[str]:
    """Returns the months that have usage, a close or a credit."""
    days = times.union((entry.start_ms, entry.end_ms) for entry in snapshot.catalog.files(FileKind.USAGE))
    data = times.within(days, filter(None, [snapshot.catalog.all_data()]))
    starts = {month[0] for interval in data for month in times.months_over(*interval, zone)}
    months = {times.month_name(times.local_date(start_ms, zone)) for start_ms in starts}
    return sorted({*months, *snapshot.records.closed(), *(credit.month for credit in snapshot.records.credits())})


def credit_lines(bill: Bill, corrections: Sequence[Correction]) -> Iterator[StatementLine]:
    """Yields the month's credits. Each goes back to where the cost of the month that it is for was booked."""
    digits, corrected = minor_digits(bill.settings.currency), {one.bill.month: one.bill for one in corrections}
    refunded = RefundedUsage(bill.biller)
    for credit in bill.biller.snapshot.records.credits():
        if credit.month == bill.month:
            own_bill = corrected.get(credit.corrects or "", bill)
            usages = refunded.of(credit) if credit.usage else ()
            fixed = fixed_booking(bill.biller.snapshot, credit)
            for share in fixed or own_bill.book(credit.team, int(credit.amount.scaleb(digits)), usages):
                key = "credit", credit.id, share.cost_centre
                yield StatementLine(
                    id=line_id(bill.month, *key, department_path=share.department_path),
                    kind="credit",
                    team=credit.team,
                    cost_centre=share.cost_centre,
                    department_path=share.department_path or UNSET,
                    description=credit.reason,
                    amount=as_money(share.units, digits),
                    corrects=credit.corrects,
                )


def _totals(lines: Iterable[StatementLine]) -> dict[str, tuple[Decimal, float]]:
    """Returns each team's amount, and the hours that it held in the month."""
    totals: dict[str, tuple[Decimal, float]] = {}
    for line in lines:
        amount, hours = totals.get(line.team, (Decimal(), 0.0))
        held = (line.held_gpu_hours or 0) if line.kind == "usage" else 0
        totals[line.team] = amount + line.amount, round(hours + held, 6)
    return totals


def _previous(bill: Bill) -> BilledMonth | None:
    """Returns the month before as its statement has it, or None if it has nothing to compare with."""
    month, records = times.month_after(bill.month, -1), bill.biller.snapshot.records
    if month in records.closed():
        lines = records.lines(month)
        return BilledMonth(month, lines, biller_as_closed(bill.biller, month)) if lines else None
    try:
        previous = OpenMonth(bill.biller, month, daily=False)
    except InputError:
        # Last month is only shown for comparison, and one that cannot be priced must not hold this one up.
        return None
    has_something = previous.lines and (previous.bill.charges.fleet or previous.corrections)
    return BilledMonth(month, previous.lines, bill.biller) if has_something else None


def _top_workloads(bill: Bill) -> dict[str, list[TopWorkload]]:
    """Returns each team's costliest workloads. Each cost is rounded by itself, and is not part of any sum."""
    by_team: dict[str, dict[tuple[str | None, ...], list[PricedUsage]]] = {}
    for usage in bill.biller.usage_of_costliest(bill.interval, _WORKLOAD_KEYS, _TOP_WORKLOADS) if bill.held else ():
        if usage.team is not None and usage.in_books:
            by_team.setdefault(usage.team, {}).setdefault(tuple(usage.values.values()), []).append(usage)
    return {
        team: [
            _workload(usages, bill.settings.currency)
            for _, usages in heapq.nsmallest(_TOP_WORKLOADS, own.items(), _rank)
        ]
        for team, own in by_team.items()
    }


def _rank(workload: tuple[tuple[str | None, ...], Sequence[PricedUsage]]) -> tuple[float, int, list[str]]:
    key, usages = workload
    cost = math.fsum(float(usage.price or 0) * usage.billed_us for usage in usages)
    return -cost, -measures.total(usages, "time_us"), [part or "" for part in key]


def _workload(usages: Sequence[PricedUsage], currency: str) -> TopWorkload:
    row: dict[str, Any] = usages[0].values | measures.compute_measures(_WORKLOAD_MEASURES, usages)
    row["cost"] = costs.money_if_priced(costs.rounded_cost(usages), usages, currency)
    return TopWorkload(**{name: row[name] for name in TopWorkload.__struct_fields__ if name in row})
