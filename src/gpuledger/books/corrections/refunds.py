"""Finds the usage that a credit refunds, so that the credit reaches that usage's budgets and cost centres."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.bookings import Booking
from gpuledger.books.shares import Share, divide_in_proportion
from gpuledger.core import times
from gpuledger.core.money import minor_digits
from gpuledger.ledger.store import Snapshot, Transaction
from gpuledger.model.results.statements import Credit

# The references of the credits and debits that a reassignment makes begin with this.
MOVED_PREFIX = "moved-with-workload-"
# This kind of state has the shares of each debit that takes back a credit of a closed statement, under its id.
_BOOKINGS = "credit-booking"


def fix_booking(transaction: Transaction, debit: Credit, parts: Sequence[tuple[PricedUsage, Fraction]]) -> None:
    """Books a debit where some usage was booked until now, since the team will no longer have that usage."""
    weights: dict[Booking, Fraction] = defaultdict(Fraction)
    for usage, part in parts:
        weights[usage.booking] += part
    shares = divide_in_proportion(int(debit.amount.scaleb(minor_digits(debit.currency))), weights)
    transaction.state.put(
        _BOOKINGS, str(debit.id), [(one.cost_centre, one.department_path, one.units) for one in shares]
    )


def fixed_booking(snapshot: Snapshot, credit: Credit) -> list[Share]:
    """Returns the shares that `fix_booking` stored, or none."""
    stored = snapshot.state.get(_BOOKINGS, str(credit.id), list[tuple[str | None, str | None, int]])
    return [Share(*one, ratios={}) for one in stored or ()]


def month_of_use(credit: Credit) -> str:
    return credit.corrects or credit.month


class RefundedUsage:
    """Reads a month's usage once for all credits that name the same keys."""

    def __init__(self, biller: Biller) -> None:
        self._biller = biller
        self._by_team: dict[tuple[str, tuple[str, ...]], dict[str | None, list[PricedUsage]]] = {}

    def of(self, credit: Credit, keys: Sequence[str] = ()) -> list[PricedUsage]:
        """Returns the team's usage in the credit's month that has a cost and fits `credit.usage`, by some keys."""
        where = Filter(dict(credit.usage), {})
        case = month, all_keys = month_of_use(credit), tuple(sorted({*keys, *where.keys}))
        if case not in self._by_team:
            by_team = self._by_team[case] = {}
            during = times.month_interval(times.first_day(month), self._biller.pricing.settings.zone)
            for usage in self._biller.lines(during, all_keys):
                if usage.unit_price and usage.priced_us:
                    by_team.setdefault(usage.team, []).append(usage)
        return [usage for usage in self._by_team[case].get(credit.team, ()) if where.admits(usage.values)]
