"""Gives usage its final price: its rate, or its part of the pools, which are divided over whole months (rule 16)."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from datetime import date
from fractions import Fraction
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

from gpuledger.billing.pricing.capacity.node_lives import read_node_lives
from gpuledger.billing.pricing.capacity.unused import read_unused_usage
from gpuledger.billing.pricing.costs import exact_cost
from gpuledger.billing.pricing.lookup.attributes import WorkloadId
from gpuledger.billing.pricing.measures import with_status
from gpuledger.billing.pricing.pooling import IdleKey, idle_cost, kind_fields, sum_uses
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.reader import Pricing, UsageReader
from gpuledger.billing.rules import pools
from gpuledger.billing.rules.pools import Division, Kind, NodeLife
from gpuledger.billing.rules.supplies import PoolId, Supply, monthly_entries
from gpuledger.core import times
from gpuledger.core.money import minor_digits
from gpuledger.core.result_cache import SharedResults
from gpuledger.core.times import HOUR_US, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.planner import HOLDER_COLUMNS, RowFilter
from gpuledger.ledger.store import Snapshot
from gpuledger.model.usage import Status

# Priced usage is always told apart by these keys, so grouping by them costs nothing more.
_IMPLIED_KEYS = ("team", "cluster", "gpu_model")


@dataclass(frozen=True)
class Charges:
    """The priced usage of the whole fleet over one period, with what the pools leave to the platform."""

    fleet: list[PricedUsage]
    """The usage of every status: held, free, unavailable and unknown."""
    unused: list[PricedUsage]
    """The reserved time that was not used."""
    idle: dict[IdleKey, Fraction]
    """What no team pays of the pools, in minor units."""
    divisions: list[tuple[str, Division]]
    """The pools that set the period's prices, each with its month."""
    unpooled: list[tuple[str, Division]]
    """The assets that set no price, each with its month."""
    declared: list[PricedUsage]
    """In a period with no data, the capacity that the inventory declares."""

    @cached_property
    def held(self) -> list[PricedUsage]:
        return with_status(self.fleet, Status.HELD)


class _PooledPrice(NamedTuple):
    """The price of a billed GPU-hour in all the pools that cover it."""

    price: Fraction | None
    lacks_rate: bool
    """Whether one of the pools has no price for the hour, because the hour has no rate to be weighted by."""


class Biller:
    """Prices the usage in one snapshot.

    With `teams`, it reads in detail only the rows of those teams. Their prices and their rounding still depend on all
    the others, so it reads the rest of the fleet too, but only by team and by `filter_keys`. With `shared`, it takes
    such coarse readings from a cache, so that the service makes them once for all teams.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        pricing: Pricing,
        shared: SharedResults | None = None,
        teams: frozenset[str] | None = None,
        filter_keys: Sequence[str] = (),
    ) -> None:
        self.shared, self._teams = shared, teams
        self._coarse_keys = sorted({"team", *filter_keys})
        self._coarse_charges: dict[Interval, Charges] = {}
        self.snapshot, self.pricing, self._settings = snapshot, pricing, pricing.settings
        self._divided: dict[str, dict[PoolId, Division]] = {}
        self._fleet_usage = cache(partial(self._read_usage_and_inventory, keys=_IMPLIED_KEYS))
        self._unused = cache(self._read_unused)
        self._pool_price = cache(self._sum_of_pools)
        self._pool_price_on = cache(self._sum_of_pools_on)
        self._mean_price = cache(self._mean_price_of)
        self._capacity_by_supply = cache(self._read_capacity_by_supply)
        # Capacity does not run into the future, though data may, by a moment.
        self._until_ms = times.hour_end_ms(
            max(pricing.now_ms, (snapshot.catalog.all_data() or (0, 0))[1]), self._settings.zone
        )

    def lines(
        self,
        during: Interval,
        keys: Sequence[str],
        more_sums: Sequence[str] = (),
        workloads: Sequence[WorkloadId] | None = None,
        nodes: Sequence[str] | None = None,
        part_keys: Sequence[str] = (),
    ) -> Iterator[PricedUsage]:
        """Yields the priced usage of the stored rows, without the capacity that only the inventory declares."""
        reader = UsageReader(self.snapshot, self.pricing, during, keys, self.row_filter(during), part_keys)
        lines = reader.read(more_sums, workloads, nodes)
        if self._teams is not None:
            lines = (line for line in lines if line.team in self._teams)
        return self._apply_pools(lines)

    def row_filter(self, during: Interval) -> RowFilter | None:
        """Returns a filter that lets through all rows of the teams, and perhaps some others. The fleet has none."""
        if self._teams is None:
            return None
        own = [line for line in self._charges_by_team(during).held if line.team in self._teams]
        return {column: {line.column(column) or "" for line in own} for column in HOLDER_COLUMNS}

    def price_groups(
        self, during: Interval, keys: Sequence[str], groups: Iterable[dict[str, Any]]
    ) -> Iterator[PricedUsage]:
        """Yields each group as priced usage, with the team and the price that such usage has or would have."""
        return self._apply_pools(map(UsageReader(self.snapshot, self.pricing, during, keys).price_unstored, groups))

    def usage_of_costliest(self, month: Interval, keys: Sequence[str], count: int) -> Iterator[PricedUsage]:
        """Yields all the usage of each team's `count` costliest workloads, and that of a few other workloads."""
        row_filter = UsageReader(self.snapshot, self.pricing, month, ()).costliest_workloads(count, self._apply_pools)
        return self._apply_pools(UsageReader(self.snapshot, self.pricing, month, keys, row_filter).read())

    def charges(self, during: Interval, keys: Sequence[str], part_keys: Sequence[str] = ()) -> Charges:
        """Returns the whole fleet's charges. With `teams`, only the usage of those teams is grouped by `keys`."""
        if self._teams is None:
            return self._read_charges(during, keys, part_keys)
        coarse = self._charges_by_team(during)
        if {*keys} <= {*self._coarse_keys} and not part_keys:
            return coarse
        others = [line for line in coarse.fleet if line.team not in self._teams]
        return replace(coarse, fleet=[*others, *self.lines(during, keys, part_keys=part_keys)])

    def unknown_time(self, during: Interval, keys: Sequence[str]) -> list[PricedUsage]:
        """Returns the fleet's unknown time in a period that has data, without reading its other usage by the keys."""
        stored = UsageReader(self.snapshot, self.pricing, during, keys, {"status": [Status.UNKNOWN.value]}).read()
        declared = UsageReader(self.snapshot, self.pricing, during, keys).read_declared(self._until_ms)
        return with_status([*stored, *declared], Status.UNKNOWN)

    def _charges_by_team(self, during: Interval) -> Charges:
        if during not in self._coarse_charges:
            self._coarse_charges[during] = self._read_charges(during, self._coarse_keys)
        return self._coarse_charges[during]

    def _read_charges(self, during: Interval, keys: Sequence[str], part_keys: Sequence[str] = ()) -> Charges:
        zone = self._settings.zone
        fleet = self._read_usage_and_inventory(during, keys, part_keys) if part_keys else self._read_fleet(during, keys)
        bounded = max(during[0], times.EARLIEST_MS), min(during[1], self._until_ms)
        unused: list[PricedUsage] = []
        divisions: list[tuple[str, Division]] = []
        for month in times.months_over(*bounded, zone):
            name = times.month_name(times.local_date(month[0], zone))
            unused += self._unused((max(month[0], during[0]), min(month[1], during[1])))
            divisions += ((name, one) for one in self._divisions(name, fleet if month == during else None).values())
        fleet, unused = list(self._apply_pools(fleet)), list(self._apply_pools(unused))
        # A period with no data has no capacity to show, and still has its part of the month's idle cost.
        declared = []
        if divisions and not fleet:
            declared = list(UsageReader(self.snapshot, self.pricing, during, ()).read_declared(self._until_ms))
        charged = [(month, one) for month, one in divisions if one.is_charged]
        unpooled = [(month, one) for month, one in divisions if not one.is_charged]
        minor_units = 10 ** minor_digits(self._settings.currency)
        idle = idle_cost([*fleet, *declared, *unused], charged, during)
        # A refund comes out of the platform's pocket, and not out of the other teams'.
        for line in fleet if charged else ():
            if line.refunded_price and self.pools_for(line):
                key = IdleKey(line.cluster, line.gpu_model, None, None)
                idle[key] = idle.get(key, Fraction()) + line.refunded_price * line.billed_us / HOUR_US
        in_minor_units = {key: amount * minor_units for key, amount in idle.items()}
        return Charges(fleet, unused, in_minor_units, charged, unpooled, declared)

    def hardware_price(
        self, at_ms: int, cluster: str, gpu_model: str | None, supply: Supply | None = None
    ) -> Fraction | None:
        """Returns what a billed GPU-hour would cost a holder that no rate's `match` picks out.

        A caller that knows the node passes its `supply`. Without one, where the price differs from node to node, it is
        the mean over that month's capacity of the model.
        """
        day, supplies = times.local_date(at_ms, self._settings.zone), self.pricing.supplies
        if day < (self._settings.books_start or day):
            return Fraction()
        if supply is None and supplies.node_keys and (mean := self._mean_price(day, cluster, gpu_model)) is not None:
            return mean
        supply = supply or supplies.of(day, {"cluster": cluster, "gpu_model": gpu_model}.get)
        return self._price_of_supply(day, cluster, gpu_model, supply)

    def pools_for(self, line: PricedUsage) -> list[Division]:
        """Returns the pools that some usage pays a part of."""
        return self._pools_of(line.day, line.supply)

    def _mean_price_of(self, day: date, cluster: str, gpu_model: str | None) -> Fraction | None:
        capacity_us = self._capacity_by_supply(times.month_name(day)).get((cluster, gpu_model or None), Counter())
        prices = ((self._price_of_supply(day, cluster, gpu_model, own), us) for own, us in capacity_us.items())
        if not (known := [(price, time_us) for price, time_us in prices if price is not None]):
            return None
        return sum((price * time_us for price, time_us in known), Fraction()) / sum(time_us for _, time_us in known)

    def _price_of_supply(self, day: date, cluster: str, gpu_model: str | None, supply: Supply) -> Fraction | None:
        if not (divisions := self._pools_of(day, supply)):
            return None if supply.hardware_rate is None else Fraction(supply.hardware_rate)
        kind = Kind(cluster, gpu_model, supply.hardware_rate, supply)
        # The few hours that bear a whole cloud node's cost say nothing of what its other hours are worth.
        prices = [one.capacity_price(kind) if one.life else one.price(kind) for one in divisions]
        known = [price for price in prices if price is not None]
        return sum(known, Fraction()) if known else None

    def _read_capacity_by_supply(self, month: str) -> dict[tuple[str, str | None], Counter[Supply]]:
        """Returns a month's capacity by cluster and GPU model, and then by supply."""
        fleet = self._read_fleet(times.month_interval(times.first_day(month), self._settings.zone), ())
        self._divisions(month, fleet)
        capacity_us: dict[tuple[str, str | None], Counter[Supply]] = {}
        for line in fleet:
            if line.time_us > 0:
                capacity_us.setdefault((line.cluster, line.gpu_model), Counter())[line.supply] += line.time_us
        return capacity_us

    def _pools_of(self, day: date, supply: Supply) -> list[Division]:
        divided = self._divisions(times.month_name(day)) if supply.pools else {}
        return [divided[pool] for pool in supply.pools if pool in divided and divided[pool].is_charged]

    def _divisions(self, month: str, fleet: Sequence[PricedUsage] | None = None) -> dict[PoolId, Division]:
        """Returns a month's pools, divided. A caller that has the whole month's usage passes it as `fleet`."""
        if month not in self._divided:
            self._divided[month] = {}
            supplies, zone = self.pricing.supplies, self._settings.zone
            if supplies.cloud or any(monthly_entries(supplies.settings, month)):
                whole = times.month_interval(times.first_day(month), zone)
                uses = sum_uses([*(self._read_fleet(whole, ()) if fleet is None else fleet), *self._unused(whole)])
                until_ms = times.hour_end_ms(self.pricing.now_ms, zone)
                divisions = pools.divide(supplies, month, until_ms, uses, self._read_lives(whole))
                self._divided[month] = {division.id: division for division in divisions}
        return self._divided[month]

    def _read_lives(self, month: Interval) -> dict[PoolId, NodeLife]:
        if not self.pricing.supplies.cloud:
            return {}
        read = partial(read_node_lives, self.snapshot, self.pricing.supplies, month)
        return read() if self.shared is None else self.shared.get(("lives of cloud nodes", month), read)

    def _read_fleet(self, during: Interval, keys: Sequence[str]) -> list[PricedUsage]:
        if not {*keys} <= {*_IMPLIED_KEYS}:
            return self._read_usage_and_inventory(during, keys)
        if self.shared is None:
            # Each reader gets copies, since the pools' prices are set on them.
            return list(map(copy, self._fleet_usage(during)))
        # Usage is read by the month, so periods can share whole months. What an inventory adds depends on the period.
        pieces = [during]
        if not self._settings.inventory:
            months = times.months_over(*during, self._settings.zone)
            pieces = [(max(start_ms, during[0]), min(end_ms, during[1])) for start_ms, end_ms in months]
        lines: list[PricedUsage] = []
        for piece in pieces:
            key = "fleet usage", self.pricing.model, self.pricing.rate, piece
            lines += self.shared.get(key, partial(self._read_usage_and_inventory, piece, _IMPLIED_KEYS))
        return lines

    def _read_usage_and_inventory(
        self, during: Interval, keys: Sequence[str], part_keys: Sequence[str] = ()
    ) -> list[PricedUsage]:
        reader = UsageReader(self.snapshot, self.pricing, during, keys, part_keys=part_keys)
        lines = list(reader.read())
        if lines or times.within([during], self.snapshot.catalog.ingested()):
            lines += reader.read_declared(self._until_ms)
        return lines

    def _read_unused(self, during: Interval) -> list[PricedUsage]:
        during = during[0], min(during[1], self._until_ms)
        if not self._settings.reservation or during[0] >= during[1]:
            return []
        known = times.within([during], self.snapshot.catalog.ingested())
        if not known and not self.snapshot.catalog.files(FileKind.USAGE, during):
            return []
        return read_unused_usage(self.snapshot, self.pricing, during)

    def _apply_pools(self, lines: Iterable[PricedUsage]) -> Iterator[PricedUsage]:
        """Yields the usage, with the pools' price in place of the rate wherever a pool covers it."""
        for line in lines:
            chargeable = line.supply.pools and line.team is not None and line.in_books
            if chargeable and (pooled := self._pool_price_on(line.day, *kind_fields(line))):
                line.set_price(*pooled)
                if line.is_refunded:
                    line.waive_price()
            yield line

    def _sum_of_pools_on(self, day: date, *kind: Any) -> _PooledPrice | None:
        return self._pool_price(day.replace(day=1), Kind(*kind))

    def _sum_of_pools(self, first_day: date, kind: Kind) -> _PooledPrice | None:
        """Returns the price of a billed hour in all its pools together, or None if the hour is in no pool."""
        prices = [division.price(kind) for division in self._pools_of(first_day, kind.supply)]
        if not prices:
            return None
        known = [price for price in prices if price is not None]
        return _PooledPrice(sum(known, Fraction()) if known else None, lacks_rate=len(known) < len(prices))


def rounded_totals(charges: Charges) -> tuple[int, int, int]:
    """Returns the minor units for held GPUs, for unused reserved GPUs, and for the platform.

    The running sums are rounded, and not each part, so that a pool is spent exactly.
    """
    exact = exact_cost(charges.held), exact_cost(charges.unused), sum(charges.idle.values(), Fraction())
    held, with_unused, whole = map(round, accumulate(exact))
    return held, with_unused - held, whole - with_unused
