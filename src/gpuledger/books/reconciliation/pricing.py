"""Gives each doubt the team and the price that its time has on the bill, or would have."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache, cached_property
from typing import Any, NamedTuple

from gpuledger.billing.pricing.costs import exact_cost
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.measures import with_status
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.books.reconciliation.doubts import WORKLOAD_COLUMNS, Doubt
from gpuledger.core import times
from gpuledger.core.times import HOUR_US, Interval
from gpuledger.ledger.query.usage import BUCKET
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.usage import KEY_COLUMNS, Status


class Stake(NamedTuple):
    """A doubt, or one team's part of it."""

    doubt: Doubt
    time_us: int
    team: str | None
    price: Fraction | None
    """The price of one GPU-hour, or None where no rate applies."""
    is_chosen: bool
    """Whether the report's filter keeps this stake."""


class StakePricer:
    def __init__(self, biller: Biller, period: Interval, where: Filter) -> None:
        self._biller, self._period, self._where = biller, period, where
        self._keys = ["team", "cluster", *where.keys]
        self._settings = settings = biller.pricing.settings
        self._cluster_ids = {name: cluster_id for cluster_id, name in biller.snapshot.catalog.clusters().items()}
        self._inventory = cache(lambda cluster, day: Inventory(settings, cluster, day))
        self._mean_price = cache(self._find_mean_price)
        self._parts_of_teams = cache(self._divide_cluster)

    @cached_property
    def held(self) -> list[PricedUsage]:
        """All that was held in the period and is in the books. It is read only when a doubt makes that necessary."""
        priced = with_status(self._biller.lines(self._period, self._keys), Status.HELD)
        return [usage for usage in priced if usage.in_books]

    def price(self, doubts: Sequence[Doubt]) -> Iterator[Stake]:
        priced = self._biller.price_groups(self._period, self._keys, map(self._as_usage, doubts))
        for doubt, usage in zip(doubts, priced, strict=True):
            if doubt.workload:
                price = self._mean_price(usage.team, usage.rate) if usage.lacks_service_units else usage.price
                yield Stake(doubt, doubt.time_us, usage.team, price, self._admits_any_part(usage))
                continue
            supply = usage.supply if doubt.node else None
            price = self._biller.hardware_price(doubt.during[0], doubt.cluster, usage.gpu_model, supply)
            # Missing data could be anybody's, so each team of the cluster bears a part of the doubt.
            parts = self._parts_of_teams(doubt.cluster) if doubt.cause.code == "missing_data" else {}
            for (team, is_chosen), part in parts.items():
                is_chosen = is_chosen if self._where.picks_holders else self._where.admits(usage.values)
                yield Stake(doubt, round(doubt.time_us * part), team, price, is_chosen)
            if not parts:
                yield Stake(doubt, doubt.time_us, None, price, self._where.admits(usage.values))

    def _admits_any_part(self, usage: PricedUsage) -> bool:
        """Tells whether the filter keeps the usage. A doubt touches each cost centre that the usage is split over."""
        return any(self._where.admits(usage.values | {"cost_centre": name}) for name, _ in usage.booking.centres)

    def _find_mean_price(self, team: str | None, rate: Decimal | None) -> Fraction | None:
        """Returns what a team's GPU-hour came to at a rate for service units, of which a doubt has none."""
        alike = (one for one in self.held if one.in_service_units and (one.team, one.rate) == (team, rate))
        priced = [one for one in alike if one.unit_price is not None]
        billed_us = sum(one.billed_us for one in priced)
        return exact_cost(priced) * HOUR_US / (billed_us * priced[0].minor_units) if billed_us else None

    def _divide_cluster(self, cluster: str) -> Mapping[tuple[str | None, bool], Fraction]:
        """Returns the parts of a cluster's held time, by team and by whether the filter lets them through."""
        held_us: dict[tuple[str | None, bool], int] = {}
        for usage in self.held:
            if usage.cluster == cluster and usage.time_us:
                key = usage.team, self._where.admits(usage.values)
                held_us[key] = held_us.get(key, 0) + usage.time_us
        total_us = sum(held_us.values())
        return {key: Fraction(time_us, total_us) for key, time_us in held_us.items()}

    def _as_usage(self, doubt: Doubt) -> dict[str, Any]:
        """Returns the doubt in the shape of a group of usage rows, which the billing rules can be asked about."""
        start_ms = doubt.during[0]
        inventory = self._inventory(doubt.cluster, times.local_date(start_ms, self._settings.zone))
        group: dict[str, Any] = dict.fromkeys(KEY_COLUMNS)
        group.update(zip(WORKLOAD_COLUMNS, doubt.workload or (), strict=False))
        return group | {
            "status": Status.HELD if doubt.workload else Status.FREE,
            "cluster": doubt.cluster,
            "cluster_id": self._cluster_ids.get(doubt.cluster, 0),
            "node": doubt.node,
            "gpu_model": inventory.model_of(doubt.node or "", doubt.gpu_model) or None,
            BUCKET: start_ms,
        }
