"""A GPU group is the GPUs of one model in one cluster, which can stand in for one another."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from gpuledger.analysis.capacity.forecast import HISTORY_WEEKS
from gpuledger.analysis.capacity.step_functions import GpuIntervals, Hours, split
from gpuledger.billing.pricing.capacity.declared_capacity import time_with_records
from gpuledger.billing.pricing.keys import Filter
from gpuledger.core import times
from gpuledger.core.times import DAY_MS, Interval
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.query.frames import Frame
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.readings.slow_scrapes import bridge_slow_scrapes
from gpuledger.metering.spans import end_of
from gpuledger.model.evidence import Kind
from gpuledger.model.readings import Floats, Ints
from gpuledger.model.settings.schema import Settings


@dataclass
class Cluster:
    name: str
    recorded: list[Interval]
    """The times that a scheduler's records cover."""
    observed: list[Interval]
    """The times that records cover or in which any card was read. At other times the cluster's demand is unknown."""
    ingested: list[Interval]
    """The same as `observed`, without the times that `GpuGroups.fall_back_on_holdings` adds."""
    waits_known: bool = False
    has_holders_without_runs: bool = False
    has_work_without_node: bool = False
    """Some work names no node, so what is free on each node cannot be told."""
    unsized_waiting: list[Interval] = field(default_factory=list)
    """The times in which work waited for an unknown number of GPUs."""
    oversized_pods: list[tuple[int, float]] = field(default_factory=list)
    """The pods that waited in the period and fit no node, as their number and the GPUs that each asked for."""


@dataclass(eq=False)
class GpuGroup:
    cluster: Cluster
    gpu_model: str | None
    gpus: dict[str, Floats]
    """The mean number of GPUs in each hour of the period, by measure, such as "held" or "free"."""
    fragments: dict[int, Floats]
    """The hourly means of free GPUs, by the most GPUs that their node can have had free at once."""
    earlier_held: Floats
    """The mean number of GPUs held in each hour of the history before the period."""
    node_gpus: int = 0
    held_within_hours: list[GpuIntervals] = field(default_factory=list)
    """The corrections that, added to the hourly means, give what was held at each instant."""
    idle: list[GpuIntervals] = field(default_factory=list)
    waiting: list[GpuIntervals] = field(default_factory=list)
    needs: list[int] = field(default_factory=list)
    """For each item of `waiting`, the whole GPUs that one of its jobs needs on a node."""


class GpuGroups:
    """All GPU groups of the fleet, since one is needed to tell what is free in another. `chosen` applies the filter."""

    def __init__(self, snapshot: Snapshot, settings: Settings, hours: Hours, where: Filter, now_ms: int) -> None:
        self.snapshot, self.settings, self.hours, self._where = snapshot, settings, hours, where
        self.cluster_names = snapshot.catalog.clusters()
        self.clusters = {name: self._cluster(number, name, now_ms) for number, name in self.cluster_names.items()}
        self.by_key: dict[tuple[str, str | None], GpuGroup] = {}
        seen = times.within((one for own in self.clusters.values() for one in own.observed), [hours.interval])
        end_ms = times.hour_end_ms(seen[-1][1] - 1, hours.zone) if seen else hours.interval[0]
        start_ms = times.hour_start_ms(end_ms - HISTORY_WEEKS * 7 * DAY_MS, hours.zone)
        self.history = Hours.of((start_ms, end_ms), hours.zone)
        """The hours that the forecast is made from. They end with the last observed hour of the period."""

    def get(self, cluster: str, gpu_model: str | None) -> GpuGroup:
        if (cluster, gpu_model) not in self.by_key:
            self.by_key[cluster, gpu_model] = GpuGroup(
                self.clusters.setdefault(cluster, Cluster(cluster, [], [], [])),
                gpu_model,
                defaultdict(self._zeros),
                defaultdict(self._zeros),
                np.zeros(len(self.history)),
            )
        return self.by_key[cluster, gpu_model]

    def rows_of(self, table: Frame) -> Iterator[tuple[GpuGroup, Ints]]:
        """Yields each GPU group that the table has rows of, with the indices of those rows."""
        for (cluster_id, gpu_model), rows in split(table, ("cluster_id", "gpu_model")):
            yield self.get(self.cluster_names[cluster_id], gpu_model), rows

    def admits(self, cluster: str, gpu_model: str | None) -> bool:
        return self._where.admits({"cluster": cluster, "gpu_model": gpu_model})

    def chosen(self) -> list[GpuGroup]:
        return [group for key, group in self.by_key.items() if self.admits(*key)]

    def fall_back_on_holdings(self, now_ms: int) -> None:
        """Takes the hours with holdings as observed, in clusters for which none of the period was ingested.

        Such a period is known only from runs that lasted into later records.
        """
        for group in self.by_key.values():
            if not times.within(group.cluster.ingested, [self.hours.interval]):
                held = self.hours.intervals(group.gpus["held"]).take(group.gpus["held"] > 0)
                known = times.within(zip(held.start_ms.tolist(), held.end_ms.tolist(), strict=True), [(0, now_ms)])
                group.cluster.observed = times.union([*group.cluster.observed, *known])

    def _zeros(self) -> Floats:
        return np.zeros(len(self.hours))

    def _cluster(self, cluster_id: int, name: str, now_ms: int) -> Cluster:
        index, max_gap_ms = self.snapshot.index(cluster_id), self.settings.telemetry.max_gap_ms
        recorded = time_with_records(index, max_gap_ms)
        read = time_with_readings(index, max_gap_ms)
        observed = times.within([*recorded, *read], [(0, now_ms)])
        return Cluster(name, times.within(recorded, [(0, now_ms)]), observed, observed)


def time_with_readings(index: Index, max_gap_ms: int) -> list[Interval]:
    """Returns the time in which any card of a cluster was read."""
    alike = {tuple(spans): [card.name] for card, spans in index.facts_of_kind(Kind.CARD).items()}
    cards, _ = bridge_slow_scrapes(alike, max_gap_ms)
    return times.union(
        (span.first_ms, end_of(span, max_gap_ms)) for spans in cards for span in spans if span.fact == "host"
    )
