"""A node's cards are in the fleet but give no readings, and no scheduler says who held them."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from gpuledger.billing.pricing.capacity.declared_capacity import DeclaredCapacity, NodeHours
from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.minutes import TIME_IN_MASK, interval_of, tabulate_masks
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.books.reconciliation.stops import find_stops
from gpuledger.core import times
from gpuledger.model.usage import Status

SILENT_NODE = Cause(
    "missing_data",
    "silent_node",
    "cards gave no readings, and no scheduler's records say who held them",
    "Ingest that time from a source that has the scheduler's records or the node's samples. If the node was off, "
    "accept this break.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    yield from _check_cards(scope)
    if scope.settings.inventory:
        yield from _check_declared_nodes(scope)


def _check_cards(scope: Scope) -> Iterator[Doubt]:
    """Finds the cards that fell silent and came back."""
    for cluster_id in sorted({row["cluster_id"] for row in scope.node_sums if row["status"] == Status.UNKNOWN}):
        uncovered = times.without([scope.during], scope.witnesses(cluster_id).records)
        # Where the whole source stopped, that is one break, and not one for each node.
        uncovered = times.without(uncovered, (stop.silence.during for stop in find_stops(scope, cluster_id)))
        if not uncovered:
            continue
        for row in scope.usage_within(cluster_id, uncovered).rows(
            f"""
            SELECT node, gpu_model, sum({TIME_IN_MASK})::BIGINT AS time_us, count(DISTINCT gpu) AS cards,
                   min([hour_ms, minutes & mask]) AS first, max([hour_ms, minutes & mask]) AS last
            FROM usage JOIN masks USING (hour_ms)
            WHERE status = 'unknown' AND gpu IS NOT NULL AND (minutes & mask) != 0 GROUP BY ALL
            """,
            {"masks": tabulate_masks(uncovered, scope.settings.zone)},
        ):
            during = scope.clip(interval_of(*row["first"])[0], interval_of(*row["last"])[1])
            if during and row["time_us"] > row["cards"] * scope.settings.telemetry.max_gap_ms * 1000:
                place = scope.clusters[cluster_id], row["node"]
                yield Doubt(SILENT_NODE, *place, during, row["time_us"], gpu_model=row["gpu_model"] or "")


def _check_declared_nodes(scope: Scope) -> Iterator[Doubt]:
    """Finds nodes that are known only from the inventory, in the hours in which their cluster's other cards report."""
    hours_ms = times.hour_starts(*scope.during, scope.settings.zone)
    hours = list(pairwise([*hours_ms, scope.during[1]]))
    exposed: dict[str, list[int]] = {}
    for cluster_id, cluster in scope.clusters.items():
        witnesses = scope.witnesses(cluster_id)
        if times.without([scope.during], witnesses.records):
            by_labels_alone = times.without(witnesses.telemetry, witnesses.records)
            if numbers := [number for number, hour in enumerate(hours) if not times.without([hour], by_labels_alone)]:
                exposed[cluster] = numbers
    cluster_ids = {cluster: cluster_id for cluster_id, cluster in scope.clusters.items()}

    def read_node_hours(cluster: str) -> NodeHours:
        if cluster not in exposed:
            return []
        return scope.usage().node_hours(cluster_ids[cluster], scope.during, capacity.nodes_in(cluster))

    capacity, edges_ms = DeclaredCapacity(scope.snapshot, scope.settings), np.array([*hours_ms, scope.during[1]])
    for node in capacity.by_node(read_node_hours, edges_ms) if exposed else ():
        least_us = node.gpus * scope.settings.telemetry.max_gap_ms * 1000
        silent = [number for number in exposed.get(node.cluster, ()) if node.unknown_us[number] > least_us[number]]
        if silent and (during := scope.clip(hours[silent[0]][0], hours[silent[-1]][1])):
            time_us = int(node.unknown_us[silent].sum())
            yield Doubt(SILENT_NODE, node.cluster, node.node, during, time_us, gpu_model=node.gpu_model)
