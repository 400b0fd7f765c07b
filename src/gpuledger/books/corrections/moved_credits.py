"""Makes a credit follow its workload when that is reassigned, so that no team keeps a refund of what it does not pay.

A credit is never changed. The team that had it gets a debit, and the new payer a credit at its own price. While a
workload is refunded whole, its credit is set aside, and comes back if somebody pays for the workload again.
"""

import glob
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from gpuledger.analysis.reliability.evidence import NodeEvidence, read_evidence
from gpuledger.analysis.reliability.faults import find_faults
from gpuledger.analysis.reliability.holders import Holder
from gpuledger.analysis.reliability.losses import Losses
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import as_money
from gpuledger.books.corrections.credits import add_credit
from gpuledger.books.corrections.given_credits import GivenCredits, Payee, Traced, holder_of, record_trace
from gpuledger.books.corrections.refunds import MOVED_PREFIX, fix_booking, month_of_use
from gpuledger.core import times
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.formatting import money
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_US, Interval
from gpuledger.ledger.store import Transaction
from gpuledger.model.results.statements import Credit

# One hour of one pod or run.
_Hour = tuple[Holder, int]
_Hours = dict[_Hour, list[PricedUsage]]


@dataclass
class _Move:
    """What becomes of one credit. Amounts are in the currency's minor unit."""

    traced: Traced
    taken: Counter[Payee] = field(default_factory=Counter)
    taken_from: list[tuple[PricedUsage, Fraction]] = field(default_factory=list)
    given: dict[str | None, Counter[Payee]] = field(default_factory=lambda: defaultdict(Counter))
    """By team, and under None for usage that nobody pays for."""
    workloads: set[str] = field(default_factory=set)


class MovedCredits:
    """What a change of the reassignments does to one month's credits for some usage."""

    def __init__(self, before: Biller, after: Biller, month: str, usages: Sequence[PricedUsage]) -> None:
        self._after, self._month, self._settings = after, month, before.pricing.settings
        self._closed, self._cluster = before.snapshot.records.closed(), usages[0].cluster
        self._moves: list[_Move] = []
        self._is_credited = False
        self.traced: list[Traced] = []
        if not any(month_of_use(credit) == month for credit in before.snapshot.records.credits()):
            return
        during = times.month_interval(times.first_day(month), self._settings.zone)
        nodes = read_evidence(before.snapshot, self._settings, before.pricing.now_ms)
        self.traced = GivenCredits(before, nodes, during).trace()
        payees = {Payee.of(holder_of(usage)) for usage in usages}
        if not (payees := payees.intersection(payee for one in self.traced for payee in one.amounts)):
            return
        self._is_credited = True
        # A requeued job is credited as one, though only one of its runs may be reassigned.
        holders = {holder_of(usage) for usage in before.lines(during, ["workload"]) if usage.team is not None}
        own = sorted(holder for holder in holders if Payee.of(holder) in payees)
        self._old, self._new = _read_hours(before, during, own), _read_hours(after, during, own)
        self._room = _find_room(before, nodes, during, self._old)
        debited: Counter[tuple[str | None, Payee]] = Counter()
        for one in self.traced:
            debited.update({(one.team, payee): -amount for payee, amount in one.amounts.items() if amount < 0})
        for one in self.traced:
            move = _Move(one)
            for payee in sorted(payees.intersection(+one.amounts)):
                withdrawn = min(one.amounts[payee], debited[one.team, payee])
                debited[one.team, payee] -= withdrawn
                self._follow(move, payee, one.amounts[payee] - withdrawn)
            if move.taken.total():
                self._moves.append(move)

    def findings(self, name: str) -> Iterator[Finding]:
        for move in self._moves:
            parts = [f"{self._format(own.total())} goes to {team}" for team, own in move.given.items() if team]
            if move.traced.team:
                parts.insert(0, f"{self._format(move.taken.total())} is taken back from {move.traced.team}")
            if parts:
                message = f"Credit {move.traced.credit.id} follows {name}: {', and '.join(parts)}."
                yield Finding("credit_moved", "info", name, message, "The statements show that as credits and debits.")

    def post(self, transaction: Transaction, reason: str) -> None:
        # Credits by hand and of format 1 are traced through their team's usage, which is about to change.
        for one in self.traced if self._is_credited else ():
            record_trace(transaction, one)
        for move in self._moves:
            old, workloads = move.traced, some_of(move.workloads)
            left, waived = old.amounts.copy(), move.given.get(None, Counter())
            left.subtract(move.taken)
            if old.team is None:
                left.update(waived)
            else:
                text = f"{workloads}, whose credit {old.credit.id} is taken back with its cost ({reason})"
                debit = self._add(transaction, old.team, move.taken.total(), text, old.credit.usage)
                record_trace(transaction, Traced(debit, None, waived))
                # On one statement, the two lines are booked alike, and so cancel.
                if old.credit.month in self._closed:
                    fix_booking(transaction, debit, move.taken_from)
            record_trace(transaction, old._replace(amounts=left))
            usage = {"cluster": [glob.escape(self._cluster)], "workload": sorted(map(glob.escape, move.workloads))}
            for team, amounts in move.given.items():
                if team and amounts.total():
                    text = f"{workloads}, whose credit follows its cost ({reason})"
                    credit = self._add(transaction, team, -amounts.total(), text, usage)
                    record_trace(transaction, Traced(credit, team, amounts))

    def _follow(self, move: _Move, payee: Payee, amount: int) -> None:
        """Adds to a move the part of a workload's credit that is for hours whose payer changes."""
        # A credit on an open statement follows a change of cost centre by itself.
        by_centre = move.traced.credit.month in self._closed
        taken, given = Fraction(), defaultdict[str | None, Fraction](Fraction)
        for hour, part in _spread(amount, self._room[move.traced.team, payee]).items():
            old, new = self._old[hour], self._new.get(hour, [])
            if _payers(old, by_centre) == _payers(new, by_centre):
                continue
            ratio = part / sum(map(_value, old))
            taken += part
            move.taken_from += [(usage, ratio * _value(usage)) for usage in old]
            move.workloads.add(hour[0].name)
            for usage in new:
                given[_payer(usage)] += ratio * _value(usage)
        move.taken[payee] = round(taken)
        for team, exact in given.items():
            move.given[team][payee] = round(exact)

    def _add(self, transaction: Transaction, team: str, units: int, text: str, usage: dict[str, list[str]]) -> Credit:
        amount = as_money(units, minor_digits(self._settings.currency))
        reference = f"{MOVED_PREFIX}{len(transaction.records.credits()) + 1}"
        pricing = self._after.pricing
        return add_credit(transaction, pricing, team, amount, text, self._month, reference, usage, is_from_usage=True)

    def _format(self, units: int) -> str:
        return money(as_money(units, minor_digits(self._settings.currency)), self._settings.currency)


def _read_hours(biller: Biller, during: Interval, holders: Sequence[Holder]) -> _Hours:
    hours: _Hours = defaultdict(list)
    for usage in biller.lines(during, ("team", "hour", "workload"), (), holders):
        if usage.team is not None and usage.in_books:
            hours[holder_of(usage), usage.bucket_ms].append(usage)
    return hours


def _find_room(
    biller: Biller, nodes: Sequence[NodeEvidence], during: Interval, hours: _Hours
) -> dict[tuple[str | None, Payee], list[dict[_Hour, Fraction]]]:
    """Returns the cost that credits can be for, by payer and workload: first what faults cost, and then the rest."""
    faults = find_faults(biller.snapshot, nodes, biller.pricing.settings, biller.pricing.now_ms)
    room: dict[tuple[str | None, Payee], list[dict[_Hour, Fraction]]]
    room = defaultdict(lambda: [defaultdict(Fraction), defaultdict(Fraction)])
    for hour, usages in hours.items():
        for usage in usages:
            room[_payer(usage), Payee.of(hour[0])][1][hour] += _value(usage)
    for loss in Losses(biller, nodes, faults, during):
        if (hour := (loss.holder, loss.usage.bucket_ms)) in hours:
            lost, rest = room[_payer(loss.usage), Payee.of(loss.holder)]
            part = min(_value(loss.usage), rest[hour])
            lost[hour] += part
            rest[hour] -= part
    return room


def _spread(amount: int, rooms: Sequence[dict[_Hour, Fraction]]) -> dict[_Hour, Fraction]:
    """Spreads an amount evenly over each room in turn, and uses that up. What exceeds all cost is for no hour."""
    parts: dict[_Hour, Fraction] = defaultdict(Fraction)
    left = Fraction(amount)
    for room in rooms:
        if left and (whole := sum(room.values())) > 0:
            # The amount was rounded, and may be up to one minor unit more than the cost that it was for.
            ratio = left / whole if left <= whole + 1 else Fraction(1)
            left -= ratio * whole
            for hour, cost in room.items():
                parts[hour] += ratio * cost
                room[hour] = max(cost - ratio * cost, Fraction())
    return {hour: part for hour, part in parts.items() if part}


def _payer(usage: PricedUsage) -> str | None:
    return None if usage.is_refunded else usage.team


def _payers(usages: Sequence[PricedUsage], by_centre: bool) -> set[object]:
    return {(usage.team, usage.is_refunded, usage.booking.centres if by_centre else None) for usage in usages}


def _value(usage: PricedUsage) -> Fraction:
    """Returns what usage costs in minor units, or would cost if it were not refunded."""
    if usage.is_refunded:
        return (usage.refunded_price or 0) * Fraction(usage.billed_us * usage.minor_units, HOUR_US)
    return usage.cost or Fraction()
