"""Reads each GPU group's hours from the usage and the inventory, a month at a time, as `report` does."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuledger.analysis.capacity.groups import GpuGroup, GpuGroups
from gpuledger.analysis.capacity.heatmap import NodeLoads
from gpuledger.analysis.capacity.scan import NODE_KEYS, HourlyUse, PlanningQueries
from gpuledger.analysis.capacity.step_functions import TRACE_GPUS, Hours
from gpuledger.billing.pricing.capacity.declared_capacity import DeclaredCapacity
from gpuledger.core import times
from gpuledger.core.times import HOUR_US, Interval
from gpuledger.ledger.query.frames import Frame, aggregate_all
from gpuledger.model.readings import Floats, Ints
from gpuledger.model.usage import Weighting

_GROUP_MEASURES = ("time", "on_cards", "held", "free", "unknown")
_NODE_MEASURES = ("steady", "read", "load")
NodeKey = tuple[str, str | None, str | None]
"""A node's cluster, name and GPU model."""


@dataclass
class _Month:
    hours: Hours
    first: int
    """The index of the month's first hour among the hours of the period."""
    nodes: dict[NodeKey, dict[str, Ints]]
    """Each node's usage columns, with a value for every hour."""

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + len(self.hours))

    def gpus(self, microseconds: Ints) -> Floats:
        return microseconds / (self.hours.lengths_ms * 1000)


def months_of(interval: Interval, groups: GpuGroups) -> Iterator[Interval]:
    for start_ms, end_ms in times.months_over(*interval, groups.settings.zone):
        yield max(start_ms, interval[0]), min(end_ms, interval[1])


class Supply:
    def __init__(self, groups: GpuGroups, declared_until_ms: int) -> None:
        self._groups, self._declared_until_ms = groups, declared_until_ms
        self._declared = DeclaredCapacity(groups.snapshot, groups.settings)
        self.loads = NodeLoads(groups)
        self.models: dict[str, dict[str, str]] = {}
        """The GPU model of each node, by cluster and node name."""

    def read(self, during: Interval, use: HourlyUse, effective: Weighting) -> None:
        settings, edges_ms = self._groups.settings, self._groups.hours.edges_ms
        first, stop = np.searchsorted(edges_ms, during).tolist()
        month = _Month(Hours(edges_ms[first : stop + 1], settings.zone), first, {})
        self._read_nodes(month, use.node_hours)
        declared = self._add_declared(month)
        by_group: dict[GpuGroup, list[dict[str, Ints]]] = {}
        for key, sums in month.nodes.items():
            self._add_node(month, key, sums, declared.get(key))
            by_group.setdefault(self._groups.get(key[0], key[2]), []).append(sums)
        for group, nodes in by_group.items():
            for name in _GROUP_MEASURES:
                if own := [sums[column] for sums in nodes if (column := f"{name}_us") in sums]:
                    group.gpus[name][month.span] = month.gpus(np.sum(own, axis=0))
        self._read_readings(month, use.group_hours, effective)

    def read_earlier(self, during: Interval) -> None:
        """Reads the history before the period, of which only the held time matters."""
        queries, history = PlanningQueries(self._groups.snapshot, during), self._groups.history
        if during[0] < during[1] and queries.has_data:
            table = queries.held_hours()
            hour, held_us = history.index(table["hour_ms"]), table["held_us"]
            for group, rows in self._groups.rows_of(table):
                group.earlier_held[hour[rows]] += held_us[rows] / (history.lengths_ms[hour[rows]] * 1000)

    def _read_nodes(self, month: _Month, parts: list[Frame]) -> None:
        (nodes, numbers), width = aggregate_all(parts, NODE_KEYS, {}), len(month.hours)
        sums = {f"{name}_us": np.zeros((len(nodes), width), np.int64) for name in (*_GROUP_MEASURES, *_NODE_MEASURES)}
        for part, node in zip(parts, numbers, strict=True):
            position = node * width + month.hours.index(part["hour_ms"])
            for name, column in sums.items():
                np.add.at(column.reshape(-1), position, part[name])
        names = self._groups.cluster_names
        for number, (cluster_id, *key) in enumerate(zip(*map(nodes.to_list, NODE_KEYS), strict=True)):
            month.nodes[names[cluster_id], key[0], key[1]] = {name: column[number] for name, column in sums.items()}

    def _read_readings(self, month: _Month, table: Frame, effective: Weighting) -> None:
        columns = {name: f"{name}_us" for name in ("measured", "busy_measured", "busy")}
        columns |= {"effective": effective.column, "effective_measured": effective.measured_column}
        hour = month.hours.index(table["hour_ms"])
        for group, rows in self._groups.rows_of(table):
            group.cluster.has_holders_without_runs |= bool(table["held_by_no_run"][rows].any())
            for name, column in columns.items():
                sums = np.zeros(len(month.hours), np.int64)
                np.add.at(sums, hour[rows], table[column][rows])
                group.gpus[name][month.span] = month.gpus(sums)
            group.gpus["effective"][month.span] /= effective.calibration

    def _add_declared(self, month: _Month) -> dict[NodeKey, Ints]:
        """Adds what the inventory has beyond the usage, and returns each node's declared GPUs by hour."""
        count = int(np.searchsorted(month.hours.edges_ms[:-1], self._declared_until_ms))
        if not count or not self._groups.settings.inventory:
            return {}
        edges_ms = month.hours.edges_ms[: count + 1]

        def node_hours(cluster: str) -> Iterator[dict[str, Any]]:
            for (own_cluster, node, model), sums in month.nodes.items():
                if own_cluster == cluster:
                    by_hour = {name: column[:count] for name, column in sums.items()}
                    yield by_hour | {"node": node, "gpu_model": model, "hour_ms": edges_ms[:-1]}

        declared: dict[NodeKey, Ints] = {}
        for one in list(self._declared.by_node(node_hours, edges_ms)):
            key = one.cluster, one.node, one.gpu_model
            if one.gpus.any() or one.free_us.any() or one.unknown_us.any():
                sums = month.nodes.setdefault(key, {})
                more = {"free_us": one.free_us, "unknown_us": one.unknown_us, "time_us": one.free_us + one.unknown_us}
                for name, column in more.items():
                    sums.setdefault(name, np.zeros(len(month.hours), np.int64))[:count] += column
                declared.setdefault(key, np.zeros(len(month.hours), np.int64))[:count] += one.gpus
        return declared

    def _add_node(self, month: _Month, key: NodeKey, sums: dict[str, Ints], declared: Ints | None) -> None:
        cluster, node, model = key
        group, nothing = self._groups.get(cluster, model), np.zeros(len(month.hours), np.int64)
        if declared is not None:
            group.gpus["declared"][month.span] += declared
        if node is None:
            group.cluster.has_work_without_node |= bool((sums["time_us"] > sums["on_cards_us"]).any())
            return
        if model:
            self.models.setdefault(cluster, {})[node] = model
        on_cards = np.ceil(sums.get("on_cards_us", nothing).max() / HOUR_US - TRACE_GPUS)
        size = int(max(on_cards, 0 if declared is None else declared.max()))
        group.node_gpus = max(group.node_gpus, size)
        room = np.floor(size - month.gpus(sums.get("steady_us", nothing)) + TRACE_GPUS).astype(np.int64).clip(0)
        free = month.gpus(sums["free_us"])
        for most in set(room[free > 0].tolist()):
            group.fragments[most][month.span] += free * (room == most)
        if self._groups.admits(cluster, model):
            self.loads.add(cluster, node, model, size, month.span, sums)
