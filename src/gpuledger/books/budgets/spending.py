"""Works out what counts against budgets, by holder and day. A holder is a team or a department.

As in a report, late data and credits count in the month in which the GPUs were used.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta
from fractions import Fraction
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from gpuledger.billing.pricing import costs
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.bookings import Booking
from gpuledger.billing.rules.rules import matches
from gpuledger.books.bill import Bill
from gpuledger.books.corrections.refunds import RefundedUsage, month_of_use
from gpuledger.books.shares import Share
from gpuledger.core import times
from gpuledger.core.globs import is_literal
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_US
from gpuledger.model.departments import levels_of
from gpuledger.model.keys import BOOKING_KEYS
from gpuledger.model.results.statements import Credit, LineDay, StatementLine
from gpuledger.model.settings.sections.budgets import Budget
from gpuledger.model.settings.types import Match

# An amount is in GPU-hours, in service units, or in the currency's minor unit. Whole units stay integers, which are far
# quicker.
Amount = Fraction | int
Daily = dict[date, Amount]
T = TypeVar("T")
_Values = tuple[tuple[str, str | None], ...]


@dataclass
class Account:
    """What one holder spent and was credited, by day."""

    spent: Daily = field(default_factory=dict)
    credited: Daily = field(default_factory=dict)
    """These amounts are negative, except for debits."""
    unknown: list[PricedUsage] = field(default_factory=list)
    """The usage whose amount is not known, because it lacks a rate or its service units."""

    def add(self, other: "Account", first: date, until: date) -> None:
        """Adds another account's days from `first` to before `until`."""
        for own, others in ((self.spent, other.spent), (self.credited, other.credited)):
            for day, amount in others.items():
                if first <= day < until:
                    own[day] = own.get(day, 0) + amount
        self.unknown += [usage for usage in other.unknown if first <= usage.day < until]

    @property
    def total(self) -> Amount:
        return sum(self.spent.values()) + sum(self.credited.values())


class _Entry(NamedTuple):
    team: str
    department_path: str | None
    day: date
    amount: Amount


class _Index(Generic[T]):
    """Finds the items that fit a `match`. A table of budgets may have a `match` for each of thousands of accounts."""

    def __init__(self, items: Iterable[tuple[Mapping[str, str | None], T]]) -> None:
        """Each item comes after its values of the keys."""
        self._items: dict[_Values, list[T]] = {}
        for values, item in items:
            self._items.setdefault(tuple(values.items()), []).append(item)
        self._having: dict[tuple[str, str | None], list[_Values]] = {}
        for case in self._items:
            for pair in case:
                self._having.setdefault(pair, []).append(case)

    def matching(self, match: Match) -> list[T]:
        cases: Iterable[_Values] = self._items
        for key, glob in match.items():
            # A department also fits those under it, and a node's name can be a host list.
            if isinstance(glob, str) and is_literal(glob) and key not in ("department", "node"):
                cases = self._having.get((key, glob), ())
        return [item for case in cases if matches(match, dict(case).get) for item in self._items[case]]


class Spending:
    """The spending in one snapshot. Budgets that differ only in their holders, dates and limits share the work."""

    def __init__(self, biller: Biller) -> None:
        self._biller, self._settings = biller, biller.pricing.settings
        self._minor_units = 10 ** minor_digits(self._settings.currency)
        self._bill = cache(lambda month: Bill(biller, month, daily=True))
        self._chargeable_by_day = cache(self._read_chargeable_by_day)
        self._usage = cache(self._read_usage)
        self._lines = cache(self._index_lines)
        self._days_with_usage = cache(self._find_days_with_usage)
        self._credits, self._refunded = biller.snapshot.records.credits(), RefundedUsage(biller)
        self._accounts: dict[object, dict[str, Account]] = {}

    def in_month(self, budget: Budget, month: str) -> dict[str, Account]:
        """Returns an account for each department, if the budget is for departments, and otherwise for each team."""
        case = month, budget.unit, bool(budget.department), repr(budget.match)
        if case not in self._accounts:
            self._accounts[case] = self._make_accounts(budget, month)
        return self._accounts[case]

    def _make_accounts(self, budget: Budget, month: str) -> dict[str, Account]:
        accounts: dict[str, Account] = {}

        def accounts_of(team: str, department_path: str | None) -> list[Account]:
            holders = levels_of(department_path) if budget.department else [team]
            return [accounts.get(holder) or accounts.setdefault(holder, Account()) for holder in holders]

        usages = self._usage_in_scope(budget, month)
        for usage in usages:
            if _is_unknown(budget, usage):
                for account in accounts_of(usage.team or "", usage.booking.department_path):
                    account.unknown.append(usage)
        spent = self._billed(budget, month) if _follows_statement(budget) else _used(budget, usages)
        for team, department_path, day, amount in spent:
            for account in accounts_of(team, department_path):
                account.spent[day] = account.spent.get(day, 0) + amount
        for credit in (one for one in self._credits if month_of_use(one) == month):
            for team, department_path, day, amount in self._credited(budget, credit):
                for account in accounts_of(team, department_path):
                    account.credited[day] = account.credited.get(day, 0) + amount
        return accounts

    def _usage_in_scope(self, budget: Budget, month: str) -> list[PricedUsage]:
        """Returns the usage that a budget counts. It is by day, unless the statement's days say all that is needed."""
        if not budget.match:
            whole = self._bill(month).chargeable
            return whole if _follows_statement(budget) else self._chargeable_by_day(month)
        return self._usage(month, tuple(sorted(budget.match))).matching(budget.match)

    def _read_chargeable_by_day(self, month: str) -> list[PricedUsage]:
        charges = self._biller.charges(self._bill(month).interval, ["day"])
        return [usage for usage in (*charges.held, *charges.unused) if usage.in_books]

    def _read_usage(self, month: str, keys: tuple[str, ...]) -> _Index[PricedUsage]:
        during = times.month_interval(times.first_day(month), self._settings.zone)
        usages = (usage for usage in self._biller.lines(during, ("day", *keys)) if usage.team and usage.in_books)
        return _Index(({key: own for key, own in one.values.items() if key != "day"}, one) for one in usages)

    def _index_lines(self, month: str) -> _Index[tuple[StatementLine, list[LineDay]]]:
        bill = self._bill(month)
        days: dict[str, list[LineDay]] = {line.id: [] for line in bill.lines}
        for day in bill.days:
            days[day.line].append(day)
        return _Index((_booking_values(line), (line, days[line.id])) for line in bill.lines)

    def _find_days_with_usage(self, month: str) -> list[date]:
        return sorted({day.day for day in self._bill(month).days}) or [times.first_day(month)]

    def _billed(self, budget: Budget, month: str) -> Iterator[_Entry]:
        """Yields the statement's amounts by day. An amount with no day is spread over the days that have usage."""
        for line, own_days in self._lines(month).matching(budget.match):
            department_path = line.department_path or None
            for own in own_days:
                numerator, denominator = own.amount.as_integer_ratio()
                yield _Entry(line.team, department_path, own.day, numerator * self._minor_units // denominator)
            if line.billed_gpu_hours is None:
                days = self._days_with_usage(month)
                a_day = Fraction(line.amount) * self._minor_units / len(days)
                yield from (_Entry(line.team, department_path, day, a_day) for day in days)

    def _credited(self, budget: Budget, credit: Credit) -> Iterator[_Entry]:
        """Yields a credit's parts. It refunds the same fraction of each piece of the usage that it is for."""
        if budget.unit != "money" and not credit.usage:
            return
        units = int(Fraction(credit.amount) * self._minor_units)
        follows_usage = credit.usage or not _follows_statement(budget)
        if follows_usage and (usages := self._refunded.of(credit, ("day", *budget.match))):
            part = units / costs.exact_cost(usages)
            # Money beyond what the usage cost refunds no further hours.
            part = part if budget.unit == "money" else max(part, Fraction(-1))
            own = [usage for usage in usages if matches(budget.match, usage.values.get)]
            yield from (entry._replace(amount=entry.amount * part) for entry in _used(budget, own))
        elif _follows_statement(budget):
            yield from self._spread_over_month(budget, credit, units)

    def _spread_over_month(self, budget: Budget, credit: Credit, units: int) -> Iterator[_Entry]:
        month = month_of_use(credit)
        first = times.first_day(month)
        days = (times.first_day(times.month_after(month)) - first).days
        for share in self._bill(month).book(credit.team, units):
            if matches(budget.match, _booking_values(share).get):
                for day in (first + timedelta(number) for number in range(days)):
                    yield _Entry(credit.team, share.department_path, day, Fraction(share.units, days))


def _follows_statement(budget: Budget) -> bool:
    """Tells whether a budget counts the statement's lines, which include unused reservations and shared cost."""
    return budget.unit == "money" and budget.match.keys() <= {*BOOKING_KEYS}


def _booking_values(booked: StatementLine | Share) -> dict[str, str | None]:
    return Booking(booked.department_path or None, ((booked.cost_centre, Fraction(1)),)).key_values()


def _is_unknown(budget: Budget, usage: PricedUsage) -> bool:
    if budget.unit == "service_units":
        is_slurms = usage.has_column("has_billing") and usage.scheduler == "slurm"
        return is_slurms and not usage.service_unit_known_us and not usage.is_refunded
    return budget.unit == "money" and usage.lacks_rate


def _used(budget: Budget, usages: list[PricedUsage]) -> Iterator[_Entry]:
    """Yields the amount of each piece of usage that has one in the budget's unit."""
    for usage in usages:
        amount: Amount | None
        if budget.unit == "money":
            amount = usage.cost
        elif budget.unit == "service_units":
            amount = Fraction(usage.service_unit_us, HOUR_US) if usage.service_unit_known_us else None
        else:
            amount = Fraction(usage.billed_us, HOUR_US)
        if amount is not None:
            yield _Entry(usage.team or "", usage.booking.department_path, usage.day, 0 if usage.is_refunded else amount)
