"""Finds the usage that a credit refunds, so that the credit reaches that usage's budgets and cost centres."""

from collections.abc import Sequence

from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core import times
from gpuledger.model.results.statements import Credit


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
