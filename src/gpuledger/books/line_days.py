"""Divides a statement line among the days of its usage (rule 17)."""

from collections.abc import Iterator, Sequence
from copy import copy
from datetime import date
from fractions import Fraction

from gpuledger.billing.pricing.measures import measure_columns
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.row_sums import RowSums
from gpuledger.billing.rules.apportion import apportion, as_money
from gpuledger.model.measures import holder_measures_in
from gpuledger.model.results.statements import LineDay

_MEASURES = holder_measures_in(LineDay.__struct_fields__)


class UsageByDay:
    """Some usage, summed by day. Each group is either split into parts by `day`, or counts on its own `day`."""

    def __init__(self, usages: Sequence[PricedUsage]) -> None:
        rows = RowSums([usage if usage.parts else _with_day(usage) for usage in usages], ["day"])
        self._days = [date.fromisoformat(day or "") for day in rows.columns["day"]]
        self._used = {name: list(column) for name, column in measure_columns(_MEASURES, rows).items()}
        self._costs, self._denominator = rows.exact_costs()

    def divide_line(self, line_id: str, units: int, ratio: Fraction, digits: int) -> Iterator[LineDay]:
        """Yields the days of a line that has `ratio` of the usage, and that comes to `units` minor units."""
        costs = [cost * ratio.numerator for cost in self._costs]
        shares = apportion(costs, units, self._denominator * ratio.denominator)
        hours = [self._used[name] for name in ("held_gpu_hours", "billed_gpu_hours", "effective_gpu_hours")]
        if ratio != 1:
            hours = [[own and round(own * float(ratio), 9) for own in column] for column in hours]
        for day, held, billed, effective, coverage, share in zip(
            self._days, *hours, self._used["coverage"], shares, strict=True
        ):
            yield LineDay(
                line=line_id,
                day=day,
                held_gpu_hours=held,
                billed_gpu_hours=billed,
                effective_gpu_hours=effective,
                coverage=coverage,
                amount=as_money(share, digits),
            )


def _with_day(usage: PricedUsage) -> PricedUsage:
    dated = copy(usage)
    dated.values = {"day": usage.day.isoformat()}
    return dated
