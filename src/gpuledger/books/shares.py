"""Divides an amount on a team's statement among its cost centres and departments (rules 16 and 17).

Cost centres are rounded before departments, so a change to the tree of departments never moves a cent between them.
"""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from gpuledger.billing.pricing import costs
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.rules.apportion import apportion
from gpuledger.billing.rules.bookings import Booking, Centres


class Share(NamedTuple):
    """The part of an amount, in minor units, that goes to one cost centre and one department."""

    cost_centre: str | None
    department_path: str | None
    units: int
    ratios: dict[Booking, Fraction]
    """The bookings that the share comes from, each with the part of it that the cost centre takes."""


def group_by_booking(usages: Sequence[PricedUsage]) -> dict[Booking, Sequence[PricedUsage]]:
    # Most teams have one booking, and comparing is far quicker than hashing its fractions.
    if usages and all(usage.booking == usages[0].booking for usage in usages):
        return {usages[0].booking: usages}
    groups: dict[Booking, list[PricedUsage]] = {}
    for usage in usages:
        groups.setdefault(usage.booking, []).append(usage)
    return dict(groups)


def divide_cost(units: int, groups: Mapping[Booking, Sequence[PricedUsage]]) -> list[Share]:
    """Divides the rounded cost of some usage, so that each booking bears the cost of its own."""
    if len(groups) == 1:
        # This is nearly every line, and needs no exact cost.
        (booking,) = groups
        shares = zip(booking.centres, split_units(units, dict(booking.centres)), strict=True)
        return [Share(centre, booking.department_path, own, {booking: ratio}) for (centre, ratio), own in shares]
    return list(_divide(units, {booking: costs.exact_cost(own) for booking, own in groups.items()}))


def divide_in_proportion(units: int, weights: Mapping[Booking, Fraction | int]) -> list[Share]:
    """Divides an amount that has no usage of its own. A negative amount is divided as the positive one is."""
    whole, sign = sum(weights.values()), -1 if units < 0 else 1
    exact = {booking: Fraction(abs(units) * weight, whole) for booking, weight in weights.items() if weight}
    return [share._replace(units=sign * share.units) for share in _divide(abs(units), exact)]


def split_units(units: int, ratios: Mapping[Any, Fraction]) -> list[int]:
    """Splits an amount by the ratios. A negative amount is split as the positive one is, so that the two cancel."""
    sign = -1 if units < 0 else 1
    return [sign * share for share in apportion([abs(units) * ratio for ratio in ratios.values()])]


def _divide(units: int, exact: Mapping[Booking, Fraction]) -> Iterator[Share]:
    """Yields the shares of `units`, which is the rounded sum of the bookings' exact amounts."""
    by_centres: dict[Centres, Fraction] = {}
    for booking in sorted(exact, key=lambda one: [(name or "", ratio) for name, ratio in one.centres]):
        by_centres[booking.centres] = by_centres.get(booking.centres, 0) + exact[booking]
    units_of: dict[str | None, int] = {}
    for centres, own_units in zip(by_centres, apportion(list(by_centres.values()), units), strict=True):
        for (centre, _), share in zip(centres, split_units(own_units, dict(centres)), strict=True):
            units_of[centre] = units_of.get(centre, 0) + share
    for centre in sorted(units_of, key=lambda name: name or ""):
        by_path: dict[str | None, dict[Booking, Fraction]] = {}
        for booking in sorted(exact, key=lambda one: one.department_path or ""):
            if ratio := dict(booking.centres).get(centre):
                by_path.setdefault(booking.department_path, {})[booking] = ratio
        amounts = [sum((exact[one] * ratio for one, ratio in own.items()), Fraction()) for own in by_path.values()]
        for (path, ratios), share in zip(by_path.items(), apportion(amounts, units_of[centre]), strict=True):
            yield Share(centre, path, share, ratios)
