"""Says who pays for each usage group, and at what price."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuledger.analysis.waste.scan import OUTSIDE, Focus, pricing_period_of
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.supplies import reads_node
from gpuledger.core.times import Interval, overlap_ms
from gpuledger.ledger.query.frames import Frame, Text, examples_of, matches
from gpuledger.ledger.reassignments import reassignments_in_force
from gpuledger.model.readings import Ints
from gpuledger.model.settings.schema import Billing
from gpuledger.model.usage import KEY_COLUMNS, Status

_WORKLOAD = ("workload", "uid")


class Payer(NamedTuple):
    """The team, price and billing terms of the usage groups that are billed alike."""

    team: str | None
    price: Fraction | None
    terms: Billing
    wanted: bool
    """Whether the report's filter keeps this usage."""


class Payers:
    """Finds payers in the bill's own priced usage, so that waste has the same teams and prices as the bill."""

    def __init__(self, biller: Biller, during: Interval, where: Filter, focus: Focus | None) -> None:
        self._biller, self._during, self._where, self._focus = biller, during, where, focus
        keys, self._part_keys = self._choose_keys()
        self._usage = list(self._read_usage(keys))
        self.period_starts_ms = [*sorted({max(usage.bucket_ms, during[0]) for usage in self._usage}), during[1]]
        """The start of each pricing period, and the end of the last."""
        columns = (key for key in ("cluster_id", *KEY_COLUMNS) if key not in self._part_keys)
        self.keys = [key for key in columns if self._usage and self._usage[0].has_column(key)]
        """The usage columns that the priced usage is grouped by."""

    def assign_to(self, groups: Frame) -> tuple[list[Payer], Ints]:
        """Returns the payers, and each group's index among them. The first payer stands for time outside the period."""
        numbers, keys = {Payer(None, None, Billing(), False): 0}, ["pricing_period", *self.keys]
        if not self._usage:
            return list(numbers), np.zeros(len(groups), np.int64)
        payer = np.array([numbers.setdefault(self._payer_of(usage), len(numbers)) for usage in self._usage], np.int64)
        priced = Frame({key: self._column(key) for key in keys} | {"payer": payer})
        if self._part_keys:
            priced, groups, keys = self._by_part(priced), _with_part_keys(groups, keys), [*keys, *self._part_keys]
        combination, count = groups.number_groups(keys)
        distinct = groups.take(examples_of(combination, count), keys)
        own, found = matches(distinct, priced, keys)
        payers = np.zeros(count, np.int64)
        payers[own] = priced["payer"][found]
        # With a focus, the other usage on its nodes has no payer.
        assert self._focus or np.bincount(own, minlength=count)[distinct["pricing_period"] != OUTSIDE].all()
        return list(numbers), payers[combination]

    def _column(self, key: str) -> np.ndarray | Text:
        if key == "pricing_period":
            starts_ms = np.array([usage.bucket_ms for usage in self._usage], np.int64)
            return pricing_period_of(self.period_starts_ms, starts_ms)
        values = [usage.column(key) for usage in self._usage]
        return np.array(values, np.int64) if key == "cluster_id" else Text.of(pa.chunked_array([values], pa.string()))

    def _by_part(self, priced: Frame) -> Frame:
        """Returns the row of each priced usage once for each of its workloads. Unheld usage has "" for its only one."""
        names: dict[str, list[str | None]] = {key: [] for key in self._part_keys}
        counts = []
        for usage in self._usage:
            for key, own in names.items():
                own += usage.parts.values[key].to_list() if usage.parts else [""]
            counts.append(len(usage.parts.sums["time_us"]) if usage.parts else 1)
        parts = priced.take(np.repeat(np.arange(len(counts)), counts))
        for key, own in names.items():
            parts[key] = Text.of(pa.chunked_array([own], pa.string()).fill_null(""))
        return parts

    def _choose_keys(self) -> tuple[list[str], Sequence[str]]:
        """Returns the keys to price by, and the keys of the parts that each priced usage is to have."""
        snapshot, pricing, keys = self._biller.snapshot, self._biller.pricing, list(self._where.keys)
        needed = {*keys, *pricing.payers(snapshot).keys}
        columns = pricing.key_lookup(snapshot, self._during).columns(needed)
        # Nodes that are priced alike are otherwise summed as one, and a payer is found by its exact columns.
        if pricing.supplies.node_keys or any(map(reads_node, keys)):
            keys.append("node")
        is_reassigned = any(overlap_ms(one.during_ms, self._during) for one in reassignments_in_force(snapshot))
        is_by_workload = is_reassigned or "workload" in columns
        # Under a rate for service units, each workload's GPU-hour has a price of its own.
        has_own_prices = any(rate.per_service_unit is not None for rate in pricing.settings.rate)
        if self._focus or needed & {*_WORKLOAD} or (is_by_workload and has_own_prices):
            return [*keys, *_WORKLOAD], ()
        # Workloads that are billed alike are priced as one, and come along as its parts.
        return keys, _WORKLOAD if is_by_workload else ()

    def _read_usage(self, keys: Sequence[str]) -> Iterable[PricedUsage]:
        settings = self._biller.pricing.settings
        if self._focus:
            return self._biller.lines(self._during, keys, (), self._focus.workloads)
        # Pools are divided over the whole fleet's month, which `charges` then reads only once.
        if settings.pool and not (settings.inventory or settings.reservation):
            return self._biller.charges(self._during, keys, self._part_keys).fleet
        return self._biller.lines(self._during, keys, part_keys=self._part_keys)

    def _payer_of(self, usage: PricedUsage) -> Payer:
        price = usage.price
        held = usage.status == Status.HELD
        if not held:
            price = self._biller.hardware_price(usage.bucket_ms, usage.cluster, usage.gpu_model, usage.supply)
        wanted = self._where.admits(usage.values) and (held or not self._where.picks_holders)
        return Payer(usage.team, price, usage.terms, wanted and (not self._focus or self._focus.is_own(usage)))


def _with_part_keys(groups: Frame, keys: Sequence[str]) -> Frame:
    """Returns the groups' keys, with "" for a workload's name and uid wherever the priced usage has none."""
    is_unheld, texts = ~groups.text("status").is_in(Status.HELD), {key: groups.text(key) for key in _WORKLOAD}
    return groups.only(keys, **{key: text.with_blanks(is_unheld | text.is_in(None)) for key, text in texts.items()})
