"""Finds idle cards whose holders may be at work on another card of the node.

A label says which card a workload was given, and not where its processes run. A container that sees every device, a
Slurm job without `ConstrainDevices` and a client of MPS can all use another one. Also, an exporter may
name only one pod on each time-sliced card, so a pod with several replicas can have a card that no label shows.
"""

from collections.abc import Iterable

import numpy as np

from gpuledger.analysis.waste.minute_runs import merge_masks, number_hours, split_by
from gpuledger.analysis.waste.scan import MaskedRows
from gpuledger.analysis.waste.usage_groups import UsageGroups
from gpuledger.billing.pricing.lookup.node_labels import NodeLabels
from gpuledger.core.times import MINUTE_MS
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.readings.minute_masks import bits_between
from gpuledger.model.readings import Ints
from gpuledger.model.usage import WorkloadRow

_STRATEGY_KEYS = (
    "node_label:nvidia.com/gpu.sharing-strategy",
    "node_label:cloud.google.com/gke-gpu-sharing-strategy",
)


def beside_unowned_work(groups: UsageGroups, rows: MaskedRows, unowned_work: Ints) -> Ints:
    """Returns each row's mask of the minutes in which a card of its node worked with no holder."""
    beside = np.zeros(len(rows.group), np.int64)
    if len(working := np.flatnonzero(unowned_work)):
        node = groups.node[rows.group]
        own = np.flatnonzero(np.isin(node, node[working]))
        node_hour, node_hours = number_hours(node[own], rows.hour[own])
        beside[own] = merge_masks(unowned_work[own], node_hour, node_hours)[node_hour]
    return beside


def may_have_more_devices(records: Iterable[WorkloadRow], devices: int) -> bool:
    """Tells whether a pod on shared devices has more replicas than it was seen on devices."""
    return any((record.gpus or 0) > devices for record in records)


def beside_work_on_shared_cards(
    groups: UsageGroups, rows: MaskedRows, idle: Ints, labels: NodeLabels, snapshot: Snapshot
) -> Ints:
    """Returns each idle row's mask of the minutes in which another card that its holder may use was in use.

    That is any card of the node under MPS, and for a pod with replicas that no label places. The minutes of cards at
    work are not kept, so a card is in use from a holder's first work on it to its last.
    """
    beside, shared = np.zeros(len(idle), np.int64), np.flatnonzero((idle != 0) & rows.shared)
    if not len(shared):
        return beside
    unplaced = _holders_with_unplaced_replicas(groups, np.unique(rows.group[shared]), snapshot)
    for own in split_by(shared, groups.node[rows.group]):
        group, hour = rows.group[own], rows.hour[own].astype(np.int64)
        place, instants_ms = (groups.cluster(group[0]), groups.text("node", group[0])), hour[[0, -1]] * MINUTE_MS
        strategies = (labels.value(*place, key, int(at_ms)) or "" for key in _STRATEGY_KEYS for at_ms in instants_ms)
        may_roam = np.isin(groups.holder[group], unplaced) | ("mps" in map(str.lower, strategies))
        if not may_roam.any():
            continue
        for other in np.flatnonzero((groups.node == groups.node[group[0]]) & (groups["stop_work_minute"] > 0)):
            in_use = bits_between(groups["first_work_minute"][other] - hour, groups["stop_work_minute"][other] - hour)
            beside[own] |= np.where(may_roam & (groups.card[group] != groups.card[other]), in_use, 0)
    return beside


def _holders_with_unplaced_replicas(groups: UsageGroups, shared: Ints, snapshot: Snapshot) -> list[int]:
    """Returns those holders of the groups in `shared` that may have more devices than they were seen on."""
    records: dict[tuple[int, str | None, str | None, str], list[WorkloadRow]] = {}
    for own in split_by(shared, groups["cluster_id"]):
        cluster_id, names = int(groups["cluster_id"][own[0]]), {groups.text("workload", group) or "" for group in own}
        for row in snapshot.index(cluster_id).workloads_named(names):
            records.setdefault((cluster_id, row.namespace, row.workload, row.uid), []).append(row)
    found = []
    lasting = np.flatnonzero(np.isin(groups.holder, groups.holder[shared]) & ~groups.fleeting)
    for own in split_by(lasting, groups.holder):
        namespace, name, uid = (groups.text(column, own[0]) for column in ("namespace", "workload", "uid"))
        own_records = records.get((int(groups["cluster_id"][own[0]]), namespace, name, uid or ""), ())
        if may_have_more_devices(own_records, len(np.unique(groups.card[own]))):
            found.append(int(groups.holder[own[0]]))
    return found
