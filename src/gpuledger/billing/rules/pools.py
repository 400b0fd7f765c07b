"""Divides a pool, which is a sum of money for a month, over the usage that it covers (rule 16).

A pool is typed in the settings, is the cost of an asset, or is the cost of one cloud node.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Literal, NamedTuple

from gpuledger.billing.rules import assets, models
from gpuledger.billing.rules.supplies import PoolId, Supplies, Supply, monthly_entries
from gpuledger.core import times
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_MS, HOUR_US, Interval
from gpuledger.model.settings.sections.costs import Asset, CloudNode, Idle, NodeCost

CostPart = Literal["write_down", "support", "energy", "cloud", "pools"]
# Every cloud node has a price of its own, and the common denominator of thousands of exact prices would have thousands
# of digits. So those prices are cut to this many parts of the currency's unit, which is far below what rounding sees.
_CLOUD_PRICE_PARTS = 10**24


class Kind(NamedTuple):
    """All that decides whether an hour is in a pool, and how much the hour weighs there."""

    cluster: str
    gpu_model: str | None
    rate: Decimal | None
    supply: Supply


class Use(NamedTuple):
    """Time of one kind."""

    kind: Kind
    billed_us: int | None
    """Under a rate for service units, this counts those. It is None for time that nobody pays for."""
    capacity_us: int
    power_measured_us: int
    energy_joules: int


class NodeLife(NamedTuple):
    """The time in a month for which a cloud node existed at one price."""

    during: Sequence[Interval]
    gpus: float
    gpu_model: str | None


@dataclass(frozen=True)
class Division:
    """One pool, divided over one month."""

    id: PoolId
    entry: NodeCost
    parts: Mapping[CostPart, Fraction]
    """The money that is due, by what it is for."""
    due: Sequence[Interval]
    """The time that the money is for."""
    is_running: bool
    idle: Idle
    uses: Sequence[Use] = field(repr=False)
    life: NodeLife | None = None
    is_write_off: bool = False

    @cached_property
    def amount(self) -> Fraction:
        return sum(self.parts.values(), Fraction())

    @property
    def is_charged(self) -> bool:
        """Whether the pool sets a price. An asset that is not pooled only counts towards the break-even rate."""
        return not isinstance(self.entry, Asset) or self.entry.pooled

    @property
    def is_unseen(self) -> bool:
        """Whether this is a cloud node whose life, and so whose cost, is not known."""
        return isinstance(self.entry, CloudNode) and self.life is None

    @cached_property
    def weighted_capacity_hours(self) -> Fraction:
        """The weight of all the capacity. A cloud node has its GPUs for all its life, also before any is seen."""
        weighted_us = sum((use.capacity_us * self.capacity_weight(use.kind) for use in self.uses), Fraction())
        seen_us = sum(use.capacity_us for use in self.uses)
        if life_us := self.life_gpu_us((times.BEGINNING_MS, times.FOREVER_MS)):
            weighted_us *= Fraction(max(seen_us, life_us), seen_us or 1)
        return weighted_us / HOUR_US

    @cached_property
    def weighted_hours(self) -> Fraction:
        """The weight of the time that the pool is divided over."""
        if self.idle == "platform":
            return self.weighted_capacity_hours
        weighted_us = ((use.billed_us or 0) * (self._billed_weight(use.kind) or Fraction()) for use in self.uses)
        return sum(weighted_us, Fraction()) / HOUR_US

    def life_gpu_us(self, during: Interval) -> int:
        """Returns the GPU time that a cloud node had in a period. Any other pool has none."""
        return round(self.life.gpus * _length_ms(times.within(self.due, [during])) * 1000) if self.life else 0

    def amount_in(self, during: Interval) -> Fraction:
        """Returns the part of the money that falls in a period, by time alone."""
        return self.amount * _length_ms(times.within(self.due, [during])) / (_length_ms(self.due) or 1)

    def price(self, kind: Kind) -> Fraction | None:
        """Returns the price of a billed hour, or None if the hour has no rate while others in the pool have one."""
        weight = self._billed_weight(kind)
        return None if weight is None or self.is_unseen else self._price(weight, self.weighted_hours)

    def capacity_price(self, kind: Kind) -> Fraction:
        """Returns what an hour of capacity costs, whether or not anybody held it."""
        return self._price(self.capacity_weight(kind), self.weighted_capacity_hours)

    def capacity_weight(self, kind: Kind) -> Fraction:
        """Returns the weight of an hour of capacity. One team's discount does not lower it, or others would pay."""
        if not (highest := self._highest_rates):
            return Fraction(1)
        known = [rate for rate in (kind.rate, kind.supply.hardware_rate) if rate is not None]
        return Fraction(max(known) if known else highest.get(kind.gpu_model, max(highest.values())))

    def _price(self, weight: Fraction, weighted_hours: Fraction) -> Fraction:
        price = weight * self.amount / weighted_hours if weighted_hours else Fraction()
        return Fraction(int(price * _CLOUD_PRICE_PARTS), _CLOUD_PRICE_PARTS) if self.life else price

    def _billed_weight(self, kind: Kind) -> Fraction | None:
        if not self._highest_rates:
            return Fraction(1)
        return None if kind.rate is None else Fraction(kind.rate)

    @cached_property
    def _highest_rates(self) -> dict[str | None, Decimal]:
        """The highest rate of each GPU model in the pool. If this is empty, all hours weigh the same."""
        highest: dict[str | None, Decimal] = {}
        for kind in (use.kind for use in self.uses if use.billed_us is not None):
            if kind.rate is not None:
                highest[kind.gpu_model] = max(kind.rate, highest.get(kind.gpu_model, kind.rate))
        return highest


def by_pool(uses: Iterable[Use]) -> dict[PoolId, list[Use]]:
    """Returns the time that each pool covers."""
    found: dict[PoolId, list[Use]] = {}
    for use in uses:
        for pool in use.kind.supply.pools:
            found.setdefault(pool, []).append(use)
    return found


def divide(
    supplies: Supplies, month: str, until_ms: int, uses: Iterable[Use], lives: Mapping[PoolId, NodeLife]
) -> Iterator[Division]:
    """Yields the division of each of a month's pools. Only the part from `books_start` to `until_ms` is due."""
    settings, first_day, covered = supplies.settings, times.first_day(month), by_pool(uses)
    whole = times.month_interval(first_day, settings.zone)
    books_start_ms, _ = times.dates_interval(settings.books_start, None, settings.zone)
    due, is_running = times.within([whole], [(books_start_ms, max(until_ms, books_start_ms))]), until_ms < whole[1]
    part_due = Fraction(_length_ms(due), whole[1] - whole[0])
    idle, minor_units = models.terms_on(settings.billing, first_day, None).idle, 10 ** minor_digits(settings.currency)
    for place, entry in monthly_entries(settings, month):
        own = covered.get(PoolId(place), [])
        parts: dict[CostPart, Fraction]
        if isinstance(entry, Asset):
            joules = sum(use.energy_joules for use in own)
            parts = {
                "write_down": assets.write_down(entry, month, minor_units) * part_due,
                "support": Fraction(entry.monthly) * part_due,
                "energy": assets.energy_cost(joules, assets.energy_terms(settings.energy, first_day)),
            }
            if left := assets.write_off(entry, month, minor_units) * part_due:
                write_off = PoolId(f"{place}.until")
                yield Division(write_off, entry, {"write_down": left}, due, is_running, idle, [], is_write_off=True)
        else:
            parts = {"pools": Fraction(entry.amount) * part_due}
        yield Division(PoolId(place), entry, parts, due, is_running, idle, own)
    for pool in sorted({*lives, *(pool for pool in covered if pool.node)}):
        node, life = supplies.cloud[pool.place], lives.get(pool)
        paid = times.within(life.during, due) if life else []
        parts = {"cloud": Fraction(node.per_hour) * _length_ms(paid) / HOUR_MS}
        yield Division(pool, node, parts, paid, is_running, node.idle or idle, covered.get(pool, []), life)


def _length_ms(intervals: Iterable[Interval]) -> int:
    return sum(end_ms - start_ms for start_ms, end_ms in intervals)
