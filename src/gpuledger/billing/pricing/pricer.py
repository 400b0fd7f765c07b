"""Gives usage its final price: its rate, or its part of the pools, which are divided over whole months (rule 16)."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal
from fractions import Fraction
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

from gpuledger.billing.pricing.attributes import WorkloadId
from gpuledger.billing.pricing.costs import exact_cost
from gpuledger.billing.pricing.measures import with_status
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.reader import Pricing, UsageReader
from gpuledger.billing.pricing.unused import read_unused_usage
from gpuledger.billing.rules import models, pools
from gpuledger.billing.rules.pools import Division, Kind, Use
from gpuledger.core import times
from gpuledger.core.findings import Finding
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
    idle: dict[tuple[str | None, str | None], Fraction]
    """What no team pays of the pools, in minor units, by cluster and GPU model."""
    divisions: list[tuple[str, Division]]
    """The pools of the period, each with its month."""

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
        self._divided: dict[str, list[Division]] = {}
        self._unused = cache(self._read_unused)
        self._pool_price = cache(self._sum_of_pools)
        self._pooled_price = cache(self._pooled_price_of)
        self._kind = cache(self._kind_of)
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
    ) -> Iterator[PricedUsage]:
        """Yields the priced usage of the stored rows, without the capacity that only the inventory declares."""
        reader = UsageReader(self.snapshot, self.pricing, during, keys, self.row_filter(during))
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
        row_filter = UsageReader(self.snapshot, self.pricing, month, ()).costliest_workloads(count)
        return self._apply_pools(UsageReader(self.snapshot, self.pricing, month, keys, row_filter).read())

    def charges(self, during: Interval, keys: Sequence[str]) -> Charges:
        """Returns the whole fleet's charges. With `teams`, only the usage of those teams is grouped by `keys`."""
        if self._teams is None:
            return self._read_charges(during, keys)
        coarse = self._charges_by_team(during)
        if {*keys} <= {*self._coarse_keys}:
            return coarse
        others = [line for line in coarse.fleet if line.team not in self._teams]
        return replace(coarse, fleet=[*others, *self.lines(during, keys)])

    def _charges_by_team(self, during: Interval) -> Charges:
        if during not in self._coarse_charges:
            self._coarse_charges[during] = self._read_charges(during, self._coarse_keys)
        return self._coarse_charges[during]

    def _read_charges(self, during: Interval, keys: Sequence[str]) -> Charges:
        fleet, zone = self._read_fleet(during, keys), self._settings.zone
        bounded = max(during[0], times.EARLIEST_MS), min(during[1], self._until_ms)
        unused: list[PricedUsage] = []
        divisions: list[tuple[str, Division]] = []
        for month in times.months_over(*bounded, zone):
            name = times.month_name(times.local_date(month[0], zone))
            unused += self._unused((max(month[0], during[0]), min(month[1], during[1])))
            divisions += ((name, one) for one in self.divisions(name, fleet if month == during else None))
        fleet, unused = list(self._apply_pools(fleet)), list(self._apply_pools(unused))
        # A period with no data has no capacity to show, and still has its part of the month's idle cost.
        declared = (
            ()
            if fleet or not divisions
            else UsageReader(self.snapshot, self.pricing, during, ()).read_declared(self._until_ms)
        )
        return Charges(fleet, unused, self._idle([*fleet, *declared, *unused], divisions, during), divisions)

    def hardware_price(self, at_ms: int, cluster: str, gpu_model: str | None) -> Fraction | None:
        """Returns what a billed GPU-hour would cost a holder that no rate's `match` picks out."""
        day = times.local_date(at_ms, self._settings.zone)
        if day < (self._settings.books_start or day):
            return Fraction()
        kind = self._kind(day, cluster, gpu_model, None)
        pooled = self._pool_price(times.month_name(day), kind._replace(rate=kind.hardware_rate))
        if pooled:
            return pooled.price
        return None if kind.hardware_rate is None else Fraction(kind.hardware_rate)

    def divisions(self, month: str, fleet: Sequence[PricedUsage] | None = None) -> list[Division]:
        """Returns a month's pools, divided. A caller that has the whole month's usage passes it as `fleet`."""
        if month not in self._divided:
            self._divided[month] = []
            if self.pricing.rate is None and pools.pools_of(self._settings, month):
                day, zone = times.first_day(month), self._settings.zone
                whole = times.month_interval(day, zone)
                lines = [*(self._read_fleet(whole, ()) if fleet is None else fleet), *self._unused(whole)]
                idle = models.terms_on(self._settings.billing, day, None).idle
                until_ms = times.hour_end_ms(self.pricing.now_ms, zone)
                self._divided[month] = list(pools.divide(self._settings, month, idle, until_ms, self._uses(lines)))
        return self._divided[month]

    def pools_for(self, line: PricedUsage) -> list[Division]:
        """Returns the pools that some usage pays a part of."""
        kind = self._kind_of_line(line)
        return [one for one in self.divisions(times.month_name(line.day)) if one.covers(kind)]

    def _read_fleet(self, during: Interval, keys: Sequence[str]) -> list[PricedUsage]:
        if self.shared is None or not {*keys} <= {*_IMPLIED_KEYS}:
            return self._read_usage_and_inventory(during, keys)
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

    def _read_usage_and_inventory(self, during: Interval, keys: Sequence[str]) -> list[PricedUsage]:
        reader = UsageReader(self.snapshot, self.pricing, during, keys)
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
        has_pools = bool(self._settings.pool)
        for line in lines:
            chargeable = has_pools and line.team is not None and line.in_books
            if chargeable and (pooled := self._pooled_price(*_pricing_facts(line))):
                line.set_price(*pooled)
                if line.is_refunded:
                    line.waive_price()
            yield line

    def _pooled_price_of(
        self, day: date, cluster: str, gpu_model: str | None, rate: Decimal | None
    ) -> _PooledPrice | None:
        return self._pool_price(times.month_name(day), self._kind(day, cluster, gpu_model, rate))

    def _sum_of_pools(self, month: str, kind: Kind) -> _PooledPrice | None:
        """Returns the price of a billed hour in all its pools together, or None if the hour is in no pool."""
        prices = [division.price(kind) for division in self.divisions(month) if division.covers(kind)]
        if not prices:
            return None
        known = [price for price in prices if price is not None]
        return _PooledPrice(sum(known, Fraction()) if known else None, lacks_rate=len(known) < len(prices))

    def _kind_of_line(self, line: PricedUsage) -> Kind:
        return self._kind(*_pricing_facts(line))

    def _kind_of(self, day: date, cluster: str, gpu_model: str | None, rate: Decimal | None) -> Kind:
        rule = self.pricing.rules.hardware_rate(day, cluster, gpu_model)
        return Kind(cluster, gpu_model, rate, rule.per_gpu_hour if rule else None)

    def _uses(self, lines: Iterable[PricedUsage]) -> list[Use]:
        """Sums the usage in the books by all that decides its weight in a pool."""
        billed_us, capacity_us = Counter[tuple[Kind, bool]](), Counter[tuple[Kind, bool]]()
        for line in lines:
            if line.in_books:
                key = self._kind_of_line(line), line.team is not None
                billed_us[key] += line.priced_us
                capacity_us[key] += line.time_us
        return [
            Use(kind, billed_us[kind, is_paid] if is_paid else None, time_us)
            for (kind, is_paid), time_us in capacity_us.items()
        ]

    def _idle(
        self, lines: Sequence[PricedUsage], divisions: Sequence[tuple[str, Division]], during: Interval
    ) -> dict[tuple[str | None, str | None], Fraction]:
        """Returns what no team pays of the pools in the period, in minor units, by cluster and GPU model."""
        idle: dict[tuple[str | None, str | None], Fraction] = {}
        for month, division in divisions:
            parts: list[tuple[tuple[str | None, str | None], Fraction]] = []
            if division.amount and not division.weighted_hours:
                length_ms = division.due[1] - division.due[0]
                parts.append(((None, None), division.amount * times.overlap_ms(during, division.due) / length_ms))
            elif division.idle == "platform":
                first, following = times.first_day(month), times.first_day(times.month_after(month))
                for kind, billed_us, capacity_us in self._uses(one for one in lines if first <= one.day < following):
                    if division.covers(kind):
                        paid = (billed_us or 0) * (division.price(kind) or 0)
                        parts.append(
                            (
                                (kind.cluster, kind.gpu_model),
                                (capacity_us * division.capacity_price(kind) - paid) / HOUR_US,
                            )
                        )
            for key, amount in parts:
                idle[key] = idle.get(key, Fraction()) + amount * 10 ** minor_digits(self._settings.currency)
        # A refund comes out of the platform's pocket, and not out of the other teams'.
        for line in lines if divisions else ():
            if line.refunded_price and self.pools_for(line):
                key, refund = (line.cluster, line.gpu_model), line.refunded_price * line.billed_us / HOUR_US
                idle[key] = idle.get(key, Fraction()) + refund * line.minor_units
        return {key: amount for key, amount in idle.items() if amount}


def _pricing_facts(line: PricedUsage) -> tuple[date, str, str | None, Decimal | None]:
    return line.day, line.cluster, line.gpu_model, line.rate


def rounded_totals(charges: Charges) -> tuple[int, int, int]:
    """Returns the minor units for held GPUs, for unused reserved GPUs, and for the platform.

    The running sums are rounded, and not each part, so that a pool is spent exactly.
    """
    exact = exact_cost(charges.held), exact_cost(charges.unused), sum(charges.idle.values(), Fraction())
    held, with_unused, whole = map(round, accumulate(exact))
    return held, with_unused - held, whole - with_unused


def pool_findings(charges: Charges, declared: bool) -> Iterator[Finding]:
    """Yields warnings about pools that could not be divided as meant. `declared` says that there is an inventory."""
    for month, division in charges.divisions:
        if division.amount and not division.weighted_hours:
            yield Finding(
                "pool_without_usage",
                "warning",
                division.place,
                f"{division.place} has no usage to divide it over in {month}, so all of it is the platform's.",
                "Ingest that month, or check the pool's month, cluster and gpu_model, and that not all rates are 0.",
            )
    unsized = (line for line in charges.held if line.scheduler and not line.on_card)
    if not declared and any(one.idle == "platform" for _, one in charges.divisions) and any(unsized):
        yield Finding(
            "idle_needs_capacity",
            "warning",
            "billing.idle",
            "Idle cost is to stay with the platform, but the size of the fleet is not known, so the teams pay for it.",
            "Declare the nodes under [[inventory]] in the settings; `gpuledger inventory` drafts that from sinfo.",
        )
