"""Finds the usage behind a statement line, a team or a workload."""

import glob
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from gpuledger.analysis.inference.counters import months_with_counters
from gpuledger.analysis.usage.job import FoundWorkload
from gpuledger.analysis.usage.usage import part_of_fleet_cost
from gpuledger.billing.pricing.costs import exact_cost
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import as_money, round_to_money
from gpuledger.books.adjustments import biller_as_closed, describe_charge, key_of, posted_for, sums_of
from gpuledger.books.bill import Bill, variant_of
from gpuledger.books.explain.explanation import Subject
from gpuledger.books.explain.pools import describe_idle_cost
from gpuledger.books.relation import relate_to_statement
from gpuledger.books.statement import OpenMonth
from gpuledger.core import times
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import money, number
from gpuledger.core.money import minor_digits
from gpuledger.core.times import Interval
from gpuledger.model.results.statements import StatementLine

_SHARED = (
    "A shared team's cost is spread over the others as its rule says: by their own cost, evenly, by percentages, "
    "or by tokens."
)
_IDLE = (
    "This is the part of the pools, assets and cloud nodes that no team pays: capacity that was not billed, a cost "
    "that had no usage, a refund, or a write-off."
)

_CAUSES = {
    "data": "changed data, at the earlier settings",
    "settings": "changed settings or a renamed cluster",
    "rules": "corrected accounting rules and any late data, at the earlier settings",
    "reassignment": "workloads that were reassigned or refunded",
}


def month_of_line(line_id: str) -> str:
    if not (match := re.fullmatch(r"(20\d\d-(?:0[1-9]|1[0-2]))-[0-9a-f]{12}", line_id)):
        raise InputError(
            f"{line_id!r} is not a statement line's id, such as 2026-11-5f2c9a1e07b3. "
            "For a team or a workload, use --team or --workload."
        )
    return match[1]


def of_team(biller: Biller, team: str, during: Interval) -> Subject:
    charges, settings = biller.charges(during, ["team"]), biller.pricing.settings
    teams, for_tokens = (
        {usage.team or "" for usage in (*charges.held, *charges.unused)},
        describe_token_lines(biller, team, during),
    )
    if team not in teams and not for_tokens:
        raise InputError(f"{team!r} held no GPU in this period.{did_you_mean(team, teams)}")
    own = Filter({"team": [glob.escape(team)]}, {})
    units, steps = part_of_fleet_cost(charges.held, own), []
    if unused := [usage for usage in charges.unused if usage.team == team]:
        extra = money(round_to_money(exact_cost(unused), minor_digits(settings.currency)), settings.currency)
        steps.append(f"Its statement also has {extra} for reserved GPUs that it did not use, on lines of their own.")
    if any(rule.spread for rule in settings.team):
        steps.append("This is its own usage. Its statement may also have shared cost, on lines of their own.")
    steps += for_tokens
    cost = as_money(units, minor_digits(settings.currency))
    steps += filter(None, [relate_to_statement(biller.snapshot, biller.pricing, during, own, cost)])
    return Subject(team, during, lambda usage: usage.team == team, units=units, steps=steps)


def describe_token_lines(biller: Biller, team: str, during: Interval) -> list[str]:
    """Returns a sentence for each of the team's lines for tokens, in the months whose data is all in the period."""
    snapshot, settings, steps = biller.snapshot, biller.pricing.settings, []
    is_spread = any(rule.spread == "tokens" for rule in settings.team)
    left_out = times.without(filter(None, [snapshot.catalog.all_data()]), [during]) if is_spread else []
    for start_ms, _ in months_with_counters(snapshot, settings, during) if is_spread else ():
        first_day = times.local_date(start_ms, settings.zone)
        if times.within(left_out, [times.month_interval(first_day, settings.zone)]):
            continue
        # A team's own biller reads too little of the other teams to price their models.
        bill = Bill(Biller(snapshot, biller.pricing, biller.shared), times.month_name(first_day), strict=False)
        for line in bill.lines:
            if line.team == team and line.served_model:
                steps.append(f"In {bill.month}, {money(line.amount, settings.currency)} is for {line.description}.")
    return steps


def of_workload(biller: Biller, found: FoundWorkload, during: Interval | None, team: str | None) -> Subject:
    if during is None:
        zone, (start_ms, end_ms) = biller.pricing.settings.zone, found.lifetime()
        during = times.hour_start_ms(start_ms, zone), times.hour_end_ms(end_ms, zone)
    return Subject(found.name, during, lambda usage: team in (None, usage.team), found.workloads())


def of_line(biller: Biller, line_id: str, team: str | None) -> tuple[Biller, Subject]:
    """Returns the usage behind a statement line, and the biller to explain it with.

    For a closed month, that biller has the settings that the month was closed with.
    """
    records, month = biller.snapshot.records, month_of_line(line_id)
    biller = biller_as_closed(biller, month)
    lines = records.lines(month) if month in records.closed() else OpenMonth(biller, month, daily=False).lines
    line = next((one for one in lines if one.id == line_id and team in (None, one.team)), None)
    if line is None:
        raise InputError(f"No statement has a line {line_id}. `gpuledger statement {month} --lines` lists the ids.")
    if line.kind == "credit":
        # This loads all of faults and of tables, which no statement and no other line needs.
        from gpuledger.books.explain.credits import of_credit

        return biller, of_credit(biller, month, line)
    return biller, _of_charge(Bill(biller, line.corrects or month, strict=False), line, lines)


def without_usage(subject: Subject) -> Subject:
    """Returns the subject for a correction of a team that moved, with only what its department may see."""
    assert subject.line is not None
    line, steps = subject.line, []
    if line.kind == "adjustment":
        steps.append(f"This line corrects {line.corrects}, and is from {_CAUSES[line.cause or 'data']}.")
    steps.append(
        f"{line.team} was in your department for only a part of that month, so the usage behind this line is not "
        "shown. The usage report has your part of the month, and an admin can explain the whole line."
    )
    return Subject(subject.name, subject.during, lambda _: False, [], line=line, steps=steps)


def _of_charge(bill: Bill, line: StatementLine, statement_lines: Sequence[StatementLine]) -> Subject:
    currency, part = bill.settings.currency, bill.parts.get(line.id)
    adjusts = line.kind == "adjustment"
    fresh = [one for one in bill.lines if (key_of(one) == key_of(line) if adjusts else one.id == line.id)]
    renamed = not adjusts and not fresh
    if renamed:
        known = {one.id for one in statement_lines}
        fresh = [one for one in bill.lines if one.id not in known and _charge_and_payer(one) == _charge_and_payer(line)]
        fresh = [one for one in fresh if one.gpu_model == line.gpu_model] or fresh
    parts = [bill.parts[one.id] for one in fresh]
    kinds = {(one.cluster, one.gpu_model, one.variant) for one in parts}
    bookings = {source.booking for one in parts for source in one.sources}

    def is_own(usage: PricedUsage) -> bool:
        if usage.booking not in bookings:
            return False
        kind = usage.cluster, usage.gpu_model or None, variant_of(usage)
        return usage.team == line.team and usage.in_books and kind in kinds

    now = sum((one.amount for one in fresh), line.amount * 0)
    steps = list(_adjustment_steps(bill, line, now, statement_lines)) if adjusts else []
    if renamed and fresh:
        steps.append("Its cluster or GPU model has another name today, under which it is shown.")
    for_tokens = [one.for_tokens for one in parts if one.for_tokens]
    steps += dict.fromkeys(step for share in for_tokens for step in share.steps)
    is_only_for_tokens = line.served_model or (parts and len(for_tokens) == len(parts))
    if line.charge in ("shared", "idle") and not is_only_for_tokens:
        steps.append(_SHARED if line.charge == "shared" else _IDLE)
    if line.charge == "idle":
        steps += describe_idle_cost(bill, parts)
    if part and line.cost_centre and abs(part.units) != abs(now.scaleb(minor_digits(currency))):
        steps.append(f"The line is the part of the cost below that goes to the cost centre {line.cost_centre}.")
    findings = []
    if not adjusts and now != line.amount:
        message = f"The line was closed at {money(line.amount, currency)}. Today's data gives {money(now, currency)}."
        remedy = "What is shown is today's. The difference is an adjustment on a later statement."
        findings.append(Finding("changed_since_close", "info", line.id, message, remedy))
    return Subject(
        line.id,
        bill.interval,
        is_own,
        None if line.charge == "gpus" else [],
        [source for one in parts for source in one.sources] if line.charge == "unused" else (),
        sum(one.units for one in parts),
        line,
        steps,
        findings,
    )


def _charge_and_payer(line: StatementLine) -> tuple[str, str, str | None]:
    key = key_of(line)
    return key.charge, key.team, key.cost_centre


def _adjustment_steps(
    bill: Bill, line: StatementLine, now: Decimal, statement_lines: Sequence[StatementLine]
) -> Iterator[str]:
    records, currency, month = bill.biller.snapshot.records, bill.settings.currency, month_of_line(line.id)
    earlier = {own: records.lines(own) for own in records.closed() if bill.month <= own < month}
    posted = [one for one in posted_for(bill.month, earlier) if one.team == line.team]
    before, total = sums_of(posted).get(key_of(line)), sum((one.amount for one in posted), now * 0)
    hours = f" for {number(before.billed_gpu_hours, 4)} GPU-hours" if before and before.billed_gpu_hours else ""
    part = f"{money(before.amount, currency)}{hours}" if before else "none"
    centre = f" in the cost centre {line.cost_centre}" if line.cost_centre else ""
    yield f"Statements before {month} billed {line.team} {money(total, currency)} for {bill.month}."
    yield (
        f"Of that, {part} was under this line's charge, {describe_charge(key_of(line))}{centre}. "
        f"A fresh pricing of that charge gives {money(now, currency)}."
    )
    for own in (one for one in statement_lines if one.kind == "adjustment" and one.corrects == line.corrects):
        if key_of(own) == key_of(line):
            why = _CAUSES[own.cause or "data"]
            note = " (this line)" if own == line else ""
            yield f"Of the difference, {money(own.amount, currency)} is from {why}{note}."
