"""Rounds a report that involves departments, so that a department costs exactly what its teams do (rule 17)."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from gpuledger.billing.pricing import costs, measures
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.row_sums import RowSums


def involves_departments(keys: Sequence[str]) -> bool:
    return not {"department", "department_path"}.isdisjoint(keys)


def cost_of_rows(fleet_held: Sequence[PricedUsage], where: Filter, by: Sequence[str]) -> Counter[measures.Key]:
    """Returns the cost of each row that the filter lets through, in minor units.

    The fleet's total is divided among the teams, as in a report by team. Each team's part is then divided among the
    departments that it was in, and only then by the other keys.
    """
    found, filter_keys = Counter[measures.Key](), where.keys
    for of_team, team_units in _divide(fleet_held, lambda usage: (usage.team,), None):
        for of_department, units in _divide(of_team, lambda usage: (usage.booking.department_path,), team_units):
            for chosen, chosen_units in _divide(of_department, lambda usage: usage.values_of(filter_keys), units):
                if where.admits(chosen[0].values):
                    rows = RowSums(chosen, by)
                    found.update(dict(zip(rows.keys, rows.shares_of_cost(chosen_units), strict=True)))
    return found


def _divide(
    usages: Sequence[PricedUsage], key: Callable[[PricedUsage], measures.Key], units: int | None
) -> Iterator[tuple[list[PricedUsage], int]]:
    groups: dict[measures.Key, list[PricedUsage]] = {}
    for usage in usages:
        groups.setdefault(key(usage), []).append(usage)
    ordered = [groups[value] for value in measures.in_key_order(groups)]
    return zip(ordered, costs.shares_of_cost(ordered, units), strict=True)
