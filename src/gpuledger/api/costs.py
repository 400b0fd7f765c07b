"""The call of `Ledger` that says what the hardware cost."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuledger.api.arguments import Where, parse_where
from gpuledger.api.base import LedgerBase
from gpuledger.billing.pricing.keys import split_list
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.period import Period
from gpuledger.model.results.costs import BREAK_EVEN_KEYS, USUAL_OCCUPANCY, BreakEvenRates

if TYPE_CHECKING:
    from gpuledger.api.queries.costs import RatesQuery


class HardwareCosts(LedgerBase):
    def rates(
        self,
        period: Period | None = None,
        *,
        by: str | Iterable[str] = "gpu_model",
        where: Where = (),
        occupancy: float = USUAL_OCCUPANCY,
    ) -> BreakEvenRates:
        """Returns what each GPU model cost, and its break-even rate at the measured and at a stated occupancy."""
        return self._ask(make_rates_query(self._period_or_all(period), by, where, occupancy))


def make_rates_query(period: Period, by: str | Iterable[str], where: Where, occupancy: float) -> "RatesQuery":
    """Returns the query for these arguments, or raises InputError."""
    from gpuledger.api.queries.costs import RatesQuery

    keys, conditions = tuple(split_list(by)) or BREAK_EVEN_KEYS[:1], parse_where(where, BREAK_EVEN_KEYS[:2])
    for key in (*keys, *conditions.to_filter().keys):
        if key not in BREAK_EVEN_KEYS:
            hint = did_you_mean(key, BREAK_EVEN_KEYS)
            raise InputError(f"Costs are not known by the key {key!r}.{hint} Use {', '.join(BREAK_EVEN_KEYS)}.")
    if not 0 < occupancy <= 1:
        raise InputError(f"The occupancy cannot be {occupancy:g}. Give a fraction above 0 and up to 1, such as 0.8.")
    return RatesQuery(period, keys, conditions, occupancy)
