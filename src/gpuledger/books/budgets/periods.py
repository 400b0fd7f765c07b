"""The months or the period for which a budget's limit holds, and the earlier ones that carry over into them."""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import NamedTuple

from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.budgets import Budget


class BudgetPeriod(NamedTuple):
    """The days for which a budget has one limit. `until` is not included."""

    budget: Budget
    first: date
    until: date

    def interval(self, settings: Settings) -> Interval:
        return times.dates_interval(self.first, self.until, settings.zone)


class BudgetPeriods:
    """The periods of the budgets in some settings."""

    def __init__(self, settings: Settings) -> None:
        self._budgets = settings.budget
        # Nothing is spent before the books begin, so nothing is left from then either.
        self._first_day = settings.books_start or times.local_date(times.EARLIEST_MS, settings.zone)
        self._predecessors = _find_predecessors(settings.budget)

    def in_force(self, month: str) -> list[tuple[int, list[BudgetPeriod]]]:
        """Returns the position of each budget that is in force in a month, with its periods.

        The last period is the one in force, and each of those before it carries over into the next.
        """
        periods = ((position, _period_in(budget, month)) for position, budget in enumerate(self._budgets, 1))
        return [(position, self._with_earlier(period)) for position, period in periods if period]

    def _with_earlier(self, period: BudgetPeriod) -> list[BudgetPeriod]:
        periods = [period]
        while period.first > self._first_day:
            budget = period.budget
            before = self._predecessors.get(id(budget)) if period.first == budget.start else budget
            if not before or not before.carry_over:
                break
            earlier = _period_in(before, times.month_name(period.first - timedelta(1)))
            assert earlier
            periods.append(period := earlier)
        return periods[::-1]


def _period_in(budget: Budget, month: str) -> BudgetPeriod | None:
    first = max(times.first_day(month), budget.start or date.min)
    until = min(times.first_day(times.month_after(month)), budget.until or date.max)
    if first >= until:
        return None
    if budget.per == "period" and budget.start and budget.until:
        return BudgetPeriod(budget, budget.start, budget.until)
    return BudgetPeriod(budget, first, until)


def _find_predecessors(budgets: Sequence[Budget]) -> dict[int, Budget]:
    """Returns, by the `id` of a budget, the one that carries over into it. None carries over into two."""
    starting: dict[object, list[Budget]] = {}
    for budget in budgets if any(one.carry_over for one in budgets) else ():
        starting.setdefault((budget.scope, budget.start), []).append(budget)
    found: dict[int, Budget] = {}
    ending = [budget for budget in budgets if budget.carry_over and budget.until]
    # Where one holder has several budgets at once, those with the same name belong together.
    for needs_name in (True, False):
        taken = {id(budget) for budget in found.values()}
        for budget in (one for one in ending if id(one) not in taken):
            following = (one for one in starting.get((budget.scope, budget.until), ()) if id(one) not in found)
            if successor := next((one for one in following if not needs_name or one.name == budget.name), None):
                found[id(successor)] = budget
    return found
