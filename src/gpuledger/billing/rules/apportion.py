"""Rounds money (rule 17). Until it is rounded here, an amount is an exact fraction of the currency's minor unit."""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

_RATE_DECIMALS = 12


def apportion(amounts: Sequence[Fraction] | Sequence[int], total: int | None = None, per: int = 1) -> list[int]:
    """Returns a whole number for each amount, so that they add up to the total.

    The largest remainders are rounded up, and a tie goes to the earlier amount. The total is by default the amounts'
    sum, rounded half to even. An amount of zero stays zero. The amounts count in units of 1 / `per`, since integers
    over one denominator are far quicker than fractions.
    """
    shares, remainders = [amount // per for amount in amounts], [-(amount % per) for amount in amounts]
    left = (round(Fraction(sum(amounts), per)) if total is None else total) - sum(shares)
    order = sorted((i for i, amount in enumerate(amounts) if amount), key=remainders.__getitem__)
    # A total that was itself apportioned can be further from the sum than rounding would put it.
    while left > 0 and order:
        for index in order[:left]:
            shares[index] += 1
        left = max(0, left - len(order))
    while left < 0:
        for index in [index for index in reversed(order) if shares[index]][:-left]:
            shares[index] -= 1
            left += 1
    return shares


def apportion_many(amounts: Sequence[Fraction]) -> list[int]:
    """Returns what `apportion` does, several times quicker for thousands of amounts with few distinct denominators."""
    numerators = Counter[int]()
    for amount in amounts:
        numerators[amount.denominator] += amount.numerator
    total = round(sum((Fraction(numerator, denominator) for denominator, numerator in numerators.items()), Fraction()))
    # Two remainders that differ do so by at least 1 / `per`, so cutting them to that precision keeps their order.
    per = max(numerators, default=1) ** 2
    return apportion([amount.numerator * per // amount.denominator for amount in amounts], total, per)


def as_money(minor_units: int, digits: int) -> Decimal:
    """Returns whole minor units as money: 150 with 2 digits is 1.50."""
    return Decimal(f"{minor_units}E-{digits}")


def round_minor_units(minor_units: Fraction | int) -> int:
    """Returns an exact number of minor units as a whole one, rounded half to even."""
    return round(minor_units)


def round_forecast(amount: Decimal) -> Decimal:
    """Returns a forecast in whole units of the currency, since its cents would claim a precision that it lacks."""
    return round(amount, 0)


def round_to_money(minor_units: Fraction | int, digits: int) -> Decimal:
    """Returns an exact number of minor units as money, rounded half to even."""
    return as_money(round_minor_units(minor_units), digits)


def as_rate(price: Fraction, digits: int) -> Decimal:
    """Returns a price with the currency's decimals, and as many more as the price needs, up to 12."""
    units, decimals = round(price * 10**_RATE_DECIMALS), _RATE_DECIMALS
    while decimals > digits and not units % 10:
        units, decimals = units // 10, decimals - 1
    return as_money(units, decimals)
