"""Usage with its team and its exact price, which is what reports, statements and budgets are all made from."""

from collections.abc import Mapping, Sequence
from copy import copy
from datetime import date
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from gpuledger.billing.rules.bookings import Booking
from gpuledger.billing.rules.supplies import Supply
from gpuledger.core.times import HOUR_US
from gpuledger.model.results.reassignments import Reassignment
from gpuledger.model.settings.schema import Billing, Rate, TeamRule
from gpuledger.model.usage_group import UsageGroup


class PartValues(NamedTuple):
    """One key's value for each part, as positions in a list. The groups of a query may all share one such list."""

    choices: Sequence[str | None]
    positions: np.ndarray

    def to_list(self) -> list[str | None]:
        return [self.choices[position] for position in self.positions.tolist()]


class Parts(NamedTuple):
    """A group's held time, split by some keys that make no difference to its team or its price."""

    values: Mapping[str, PartValues]
    """Each of those keys has a value for each part."""
    sums: Mapping[str, np.ndarray]
    """Each sum that a holder's measures need has a value for each part: an int64, or any number in Python."""


class Ruling(NamedTuple):
    """What the rules in the settings decide about some usage. `PricedUsage` has each of these fields."""

    team: str | None = None
    """The team that pays. It is None for time that is neither held nor reserved."""
    team_rule: TeamRule | None = None
    rate_rule: Rate | None = None
    rate: Decimal | None = None
    price: Fraction | None = None
    """This becomes the usage's `unit_price`."""
    lacks_rate: bool = False
    booking: Booking = Booking()

    @classmethod
    def at_rate(cls, team: str, team_rule: TeamRule | None, rate: Rate | None) -> Self:
        if rate is None:
            return cls(team, team_rule, lacks_rate=True)
        return cls(team, team_rule, rate, rate.price, _as_fraction(rate.price))


class Reassigned(NamedTuple):
    """What an admin's reassignments decide about some usage, over the heads of the rules."""

    by: tuple[Reassignment, ...]
    """The reassignments that cover the usage, oldest first."""
    team: str | None
    grant: str | None
    refund: bool
    former: Ruling
    """What the rules alone would have decided."""

    @classmethod
    def under(cls, reassignments: Sequence[Reassignment], former: Ruling) -> Self:
        """Applies the reassignments in turn. A move ends an earlier refund, and a new team an earlier grant."""
        team, grant = former.team, None
        for one in reassignments:
            if not one.refund:
                team, grant = one.team or team, one.grant
        return cls(tuple(reassignments), team, grant, reassignments[-1].refund, former)


# Usage at one rate shares one fraction, by which `costs.unit_costs` tells prices apart quickly.
@lru_cache(maxsize=4096)
def _as_fraction(rate: Decimal) -> Fraction:
    return Fraction(rate)


class PricedUsage(UsageGroup):
    """A group of usage rows that all have the same team and the same price."""

    supply: Supply
    """How the hardware is paid for."""
    reservation: str | None = None
    """For reserved time that went unused, the reservation's place in the settings, such as `reservation[2]`."""
    reassigned: Reassigned | None = None
    refunded_price: Fraction | None = None
    """For refunded usage, whose `price` is 0, the price that it would have had."""
    parts: Parts | None = None
    """Held time has this if parts were asked for."""
    in_service_units = False
    """Whether the rate is for a service unit, and not for a billed GPU-hour."""

    def __init__(
        self,
        columns: dict[str, Any],
        values: dict[str, str | None],
        day: date,
        terms: Billing,
        minor_units: int,
        ruling: Ruling,
        has_signal: bool = True,
        in_books: bool = True,
    ) -> None:
        """`columns` has the attributes that `UsageGroup` lists. The caller must not use that dict again."""
        # The dict is adopted and not copied, because a report by workload has a hundred thousand of them.
        self.__dict__ = columns
        self.values = values
        """The group's value of each report key that was asked for."""
        self.day = day
        """The first of the group's days. The same rules are in force on all of its days."""
        self.terms = terms
        self.minor_units = minor_units
        """How many minor units, such as cents, make one unit of the currency."""
        self.team, self.team_rule, self.rate_rule, self.rate, price, self.lacks_rate, self.booking = ruling
        self.unit_price = price
        """The price of what the rate is for. It is the rate, until `Biller` puts the pools' price in its place."""
        self.has_signal = has_signal
        """False if the billing model needs a signal that this GPU model never gave."""
        self.in_books = in_books
        """False before `books_start`, when nothing is charged."""
        if ruling.rate_rule is not None and ruling.rate_rule.per_service_unit is not None:
            # Slurm charges for all that it allocates, so the billing model plays no part.
            self.in_service_units = self.has_signal = True
            self.billed_us, self.estimated_us = self.time_us, 0
            self.set_price(price, lacks_rate=False)

    @property
    def priced_us(self) -> int:
        """The amount of what the rate is for: billed time, or service units."""
        return self.service_unit_us if self.in_service_units else self.billed_us

    @property
    def priced_sum(self) -> str:
        """The name of the sum that `priced_us` is."""
        return "service_unit_us" if self.in_service_units else "billed_us"

    @property
    def price(self) -> Fraction | None:
        """The price of a billed GPU-hour. Under a rate for service units, it is this group's own mean."""
        if self.in_service_units and self.unit_price:
            return self.unit_price * Fraction(self.service_unit_us, self.billed_us or 1)
        return self.unit_price

    @property
    def lacks_service_units(self) -> bool:
        """Whether the usage has no price because its service units are not known. At a rate of 0 that is no matter."""
        return self.in_service_units and not self.service_unit_known_us and bool(self.rate)

    def set_price(self, unit_price: Fraction | None, lacks_rate: bool) -> None:
        self.unit_price, self.lacks_rate = (None, True) if self.lacks_service_units else (unit_price, lacks_rate)

    @property
    def cost(self) -> Fraction | None:
        """The exact cost, in the currency's minor unit."""
        return (
            None if self.unit_price is None else self.unit_price * Fraction(self.priced_us * self.minor_units, HOUR_US)
        )

    @property
    def is_refunded(self) -> bool:
        """Whether nobody pays. The usage keeps its billed hours and its rate, so that nobody else pays more."""
        return self.reassigned is not None and self.reassigned.refund

    def waive_price(self) -> None:
        self.refunded_price, self.unit_price, self.lacks_rate = self.price, _as_fraction(Decimal()), False

    @property
    def price_name(self) -> str:
        """What a statement calls the price, or "" if it has no name."""
        if self.is_refunded:
            return "refunded"
        rate_name = self.rate_rule and self.rate_rule.name
        return f"{self.supply.name}, {rate_name}" if self.supply.name and rate_name else rate_name or self.supply.name

    @property
    def price_key(self) -> str:
        """What tells this price from another on the same hardware and at the same rate."""
        key = self.price_name + self.supply.places
        return f"{key} service units" if self.in_service_units else key

    def values_of(self, keys: Sequence[str]) -> tuple[str | None, ...]:
        return tuple([self.values[key] for key in keys])

    def with_keys(self, keys: Sequence[str]) -> Self:
        """Returns a copy whose `values` are of exactly these keys, with None for a key that was not asked for."""
        other = copy(self)
        other.values = {key: self.values.get(key) for key in keys}
        return other

    def cut_to(self, part: int, whole: int) -> Self:
        """Returns a copy with `part / whole` of the held time, billed time and service units, and no other sum cut."""
        smaller = copy(self)
        smaller.time_us = self.time_us * part // whole
        smaller.billed_us = self.billed_us * part // whole
        smaller.service_unit_us = self.service_unit_us * part // whole
        return smaller
