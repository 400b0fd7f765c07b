"""Finds the time of reserved GPUs that nobody is billed for, which their owners then pay (rule 16).

Usage is hourly, and a job table names no node. Wherever that leaves a doubt, it is settled in the owner's favour.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from gpuledger.billing.pricing.capacity.declared_capacity import DeclaredCapacity
from gpuledger.billing.pricing.capacity.reservations import Claim, claims_during
from gpuledger.billing.pricing.lookup.node_labels import NodeLabels
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.reader import NO_SUMS, Pricing, UsageReader
from gpuledger.billing.rules import models
from gpuledger.core import times
from gpuledger.core.hostlist import expand, short_name
from gpuledger.core.money import minor_digits
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.usage import BUCKET, UsageFiles, UsageQuery
from gpuledger.ledger.store import Snapshot
from gpuledger.model.keys import NODE_LABEL_PREFIX
from gpuledger.model.usage import Status


class _Place(NamedTuple):
    """The cards of one model on one node. All time on no named node is in `_Place(cluster, "", None)`."""

    cluster: str
    node: str
    gpu_model: str | None


@dataclass
class _NodeTime:
    capacity_us: int = 0
    free_us: int = 0


def read_unused_usage(snapshot: Snapshot, pricing: Pricing, during: Interval) -> list[PricedUsage]:
    """Returns the unused reserved time at its rates, by node and by day or hour.

    `during` must lie in one month. Where two claims cover the same time, the first one counts.
    """
    claims = list(claims_during(snapshot, pricing, during))
    return list(_Unused(snapshot, pricing, during, claims).lines()) if claims else []


class _Unused:
    """Works out one month's unused reserved time, by day or, where a day is too coarse, by hour."""

    def __init__(self, snapshot: Snapshot, pricing: Pricing, during: Interval, claims: Sequence[Claim]) -> None:
        self._snapshot, self._pricing, self._during, self._claims = snapshot, pricing, during, claims
        self._clusters, settings = snapshot.catalog.clusters(), pricing.settings
        self._payers = pricing.payers(snapshot)
        self._terms = models.terms_on(settings.billing, times.local_date(during[0], settings.zone), pricing.model)
        self._files = UsageFiles(snapshot, snapshot.catalog.files(FileKind.USAGE, during), during)
        self._hours_ms = times.hour_starts(*during, settings.zone)
        self._claimed = {short_name(node) for nodes in {claim.nodes for claim in claims} for node in expand(nodes)}
        seen = self._files.groups(UsageQuery(during, ["node"], ["time_us"]))
        self._has_nodeless = any(group["node"] is None and group["status"] == Status.HELD for group in seen)
        self._nodes = [name for name in {group["node"] for group in seen} if name and short_name(name) in self._claimed]
        days = {
            times.midnight_ms(times.local_date(hour_ms, settings.zone), settings.zone) for hour_ms in self._hours_ms
        }
        days = {*during, *(day_ms for day_ms in days if day_ms > during[0])}
        self._hourly = self._has_nodeless or any(one.gpus or not days.issuperset(one.during) for one in claims)
        self._labels = NodeLabels(snapshot, settings.zone, settings.telemetry.max_gap_ms)
        self._label_keys = [key for key in pricing.supplies.node_keys if key.startswith(NODE_LABEL_PREFIX)]
        relabelled = (at_ms for key in self._label_keys for at_ms in self._labels.changes_ms(key))
        self._hourly |= any(during[0] < at_ms < during[1] for at_ms in relabelled)
        self._edges = [*self._hours_ms, during[1]] if self._hourly else sorted(days)
        self._times: dict[tuple[str, str, int], dict[_Place, _NodeTime]] = {}
        """The time on the claimed nodes, by cluster, short node name and start of interval."""
        self._cluster_free: Counter[tuple[str, int]] = Counter()
        self._held: Counter[tuple[str, _Place, int]] = Counter()
        self._billed: Counter[tuple[str, _Place, int]] = Counter()
        """Held and billed time are both by team, place and start of interval."""
        self._taken: dict[_Place, list[Interval]] = {}
        """The time for which earlier claims on whole nodes have each place."""

    def lines(self) -> Iterator[PricedUsage]:
        self._read_nodes()
        if self._has_nodeless or models.weighting_of(self._terms) or any(claim.gpus for claim in self._claims):
            self._read_holders()
        for claim in self._claims:
            nodes, places = dict.fromkeys(map(short_name, expand(claim.nodes))), set[_Place]()
            for interval in (own for own in pairwise(self._edges) if times.overlap_ms(own, claim.during)):
                found = (self._times.get((claim.cluster, node, interval[0]), {}) for node in nodes)
                own = {
                    place: time
                    for at in found
                    for place, time in at.items()
                    if claim.gpu_model in (None, place.gpu_model)
                }
                places |= own.keys()
                yield from self._charge(claim, interval, own)
            if claim.gpus is None:
                for place in places:
                    self._taken[place] = times.union([*self._taken.get(place, ()), claim.during])

    def _charge(self, claim: Claim, interval: Interval, nodes: dict[_Place, _NodeTime]) -> Iterator[PricedUsage]:
        """Yields what a claim leaves unused in one interval, and takes that out of the nodes' free time."""
        at_ms, length_ms, unused = interval[0], interval[1] - interval[0], {}
        nowhere = claim.team, _Place(claim.cluster, "", None), at_ms
        own_places = [nowhere, *((claim.team, place, at_ms) for place in nodes)]
        for place in sorted(nodes, key=lambda place: repr(tuple(place))):
            time, own = nodes[place], (claim.team, place, at_ms)
            open_ms = sum(
                times.overlap_ms(interval, one) for one in times.without([claim.during], self._taken.get(place, ()))
            )
            # The owner also pays for what it held here and was not billed for. Otherwise, under a usage-based
            # model, holding its own nodes idle would be a way not to pay.
            unbilled_us = self._held[own] - self._billed[own]
            unused[place] = max(0, time.free_us + unbilled_us - time.capacity_us * (length_ms - open_ms) // length_ms)
        left_us = sum(unused.values())
        if claim.gpus is not None:
            reserved_us = claim.gpus * times.overlap_ms(interval, claim.during) * 1000
            left_us = min(left_us, reserved_us - sum(self._billed[claim.team, place, at_ms] for place in nodes))
        if self._has_nodeless:
            # The owner's work is taken to have run here first, and that of others only if there was no other room.
            room_us = self._cluster_free[claim.cluster, at_ms] + sum(
                self._held[k] - self._billed[k] for k in own_places
            )
            taken_us = min(max(left_us, 0), self._billed[nowhere])
            self._billed[nowhere] -= taken_us
            self._held[nowhere] -= taken_us
            left_us = min(left_us - taken_us, room_us)
        for place, unused_us in unused.items():
            if (unused_us := min(unused_us, left_us)) > 0:
                left_us -= unused_us
                nodes[place].free_us -= unused_us
                self._cluster_free[claim.cluster, at_ms] -= unused_us
                yield self._line(claim, place, at_ms, unused_us)

    def _line(self, claim: Claim, place: _Place, at_ms: int, unused_us: int) -> PricedUsage:
        settings = self._pricing.settings
        where = place._asdict()
        sums = {"status": Status.FREE, "billed_us": unused_us, BUCKET: at_ms}
        day = times.local_date(at_ms, settings.zone)
        labels = {key: self._labels.value(place.cluster, place.node, key, at_ms) for key in self._label_keys}
        line = PricedUsage(
            columns=NO_SUMS | where | sums,
            values=where,
            day=day,
            terms=self._terms,
            minor_units=10 ** minor_digits(settings.currency),
            ruling=self._payers.rule(claim.team, None, day, (where | labels).get),
        )
        line.supply = self._pricing.supplies.of(day, (where | labels).get)
        line.reservation = claim.place
        return line

    def _interval_start(self, at_ms: int) -> int:
        return self._edges[bisect_right(self._edges, at_ms) - 1]

    def _read_nodes(self) -> None:
        buckets = {hour_ms: self._interval_start(hour_ms) for hour_ms in self._hours_ms}
        by = ["cluster_id", "node", "gpu_model", BUCKET]
        for group in self._files.groups(UsageQuery(self._during, by, ["time_us"], buckets, nodes=self._nodes)):
            self._add(group | {"cluster": self._clusters[group["cluster_id"]]})
        declared = DeclaredCapacity(self._snapshot, self._pricing.settings)
        for group in declared.groups(self._files, self._during, buckets, on_nodes_only=True):
            self._add(group)
        if self._has_nodeless:
            groups = self._files.groups(UsageQuery(self._during, ["cluster_id", BUCKET], ["time_us"], buckets))
            for group in (*groups, *declared.groups(self._files, self._during, buckets)):
                cluster = group.get("cluster") or self._clusters[group["cluster_id"]]
                if group["status"] == Status.FREE:
                    self._cluster_free[cluster, group[BUCKET]] += group["time_us"]

    def _add(self, group: dict[str, Any]) -> None:
        if group["node"] and (node := short_name(group["node"])) in self._claimed:
            places = self._times.setdefault((group["cluster"], node, group[BUCKET]), {})
            time = places.setdefault(_Place(group["cluster"], group["node"], group["gpu_model"]), _NodeTime())
            time.capacity_us += group["time_us"]
            if group["status"] == Status.FREE:
                time.free_us += group["time_us"]

    def _read_holders(self) -> None:
        reader = UsageReader(self._snapshot, self._pricing, self._during, ["node", "hour" if self._hourly else "day"])
        for line in reader.read(nodes=self._nodes):
            if line.team is not None:
                cluster, node = line.cluster, line.node
                place = _Place(cluster, node, line.gpu_model) if node else _Place(cluster, "", None)
                own = line.team, place, self._interval_start(line.bucket_ms)
                self._held[own] += line.time_us
                self._billed[own] += line.billed_us
