"""The exact cost of priced usage, and that cost in whole minor units (rules 16 and 17)."""

import math
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import chain

from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.rules.apportion import apportion, as_money
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_US


def unit_costs(lines: Iterable[PricedUsage]) -> tuple[dict[int, int], int]:
    """Returns the cost of one of `priced_us`, in minor units, at each price that the usage has.

    The costs are numerators over one denominator, because adding integers is far quicker than adding fractions. They
    are filed under the `id` of their price, because a fraction is slow to hash.
    """
    examples = {id(line.unit_price): line for line in lines}
    common = math.lcm(*(line.unit_price.denominator for line in examples.values() if line.unit_price))
    numerators = {
        key: line.unit_price.numerator * (common // line.unit_price.denominator) * line.minor_units
        if line.unit_price
        else 0
        for key, line in examples.items()
    }
    return numerators, common * HOUR_US


def exact_costs(groups: Collection[Sequence[PricedUsage]]) -> tuple[list[int], int]:
    """Returns the cost of each group in minor units, as a list of numerators and their one denominator."""
    unit_cost_at, denominator = unit_costs(chain.from_iterable(groups))
    numerators = []
    for lines in groups:
        cost = 0
        for line in lines:
            cost += line.priced_us * unit_cost_at[id(line.unit_price)]
        numerators.append(cost)
    return numerators, denominator


def exact_cost(lines: Iterable[PricedUsage]) -> Fraction:
    """Returns the cost of the usage in minor units. Usage that has no price adds nothing."""
    (numerator,), denominator = exact_costs([list(lines)])
    return Fraction(numerator, denominator)


def mean_price(lines: Sequence[PricedUsage]) -> Fraction:
    """Returns the unit price of the usage on one line. Each cloud node has its own, so theirs is the mean."""
    if lines[0].supply.is_cloud and (priced_us := sum(line.priced_us for line in lines)):
        return exact_cost(lines) * HOUR_US / (priced_us * lines[0].minor_units)
    return lines[0].unit_price or Fraction()


def rounded_cost(lines: Iterable[PricedUsage]) -> int:
    """Returns the cost of the usage in whole minor units, rounded half to even."""
    return round(exact_cost(lines))


def shares_of_cost(groups: Collection[Sequence[PricedUsage]], cost: int | None = None) -> list[int]:
    """Returns each group's cost in whole minor units. They add up to `cost`, by default the groups' rounded sum."""
    numerators, denominator = exact_costs(groups)
    return apportion(numerators, cost, denominator)


def money_if_priced(minor_units: int, lines: Iterable[PricedUsage], currency: str) -> Decimal | None:
    """Returns the amount as money, or None if none of the usage has a price: such usage never costs 0."""
    if any(line.unit_price is not None for line in lines):
        return as_money(minor_units, minor_digits(currency))
    return None
