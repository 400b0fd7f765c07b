"""Finds idle cards whose holders may be at work on another card of the node.

A label says which card a workload was given, and not where its processes run. A container that sees every device, a
Slurm job without `ConstrainDevices` and a client of MPS can all use another one.
"""

import numpy as np

from gpuledger.analysis.waste.minute_runs import merge_masks, number_hours, split_by
from gpuledger.analysis.waste.scan import MaskedRows
from gpuledger.analysis.waste.usage_groups import UsageGroups
from gpuledger.billing.pricing.node_labels import NodeLabels
from gpuledger.core.times import MINUTE_MS
from gpuledger.metering.readings.minute_masks import bits_between
from gpuledger.model.readings import Ints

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


def beside_work_under_mps(groups: UsageGroups, rows: MaskedRows, idle: Ints, labels: NodeLabels) -> Ints:
    """Returns each idle row's mask of the minutes in which another card of its node was in use, if the node runs MPS.

    The minutes of cards at work are not kept, so a card is in use from a holder's first work on it to its last.
    """
    beside, shared = np.zeros(len(idle), np.int64), np.flatnonzero((idle != 0) & rows.shared)
    if not len(shared):
        return beside
    for own in split_by(shared, groups.node[rows.group]):
        group, hour = rows.group[own], rows.hour[own].astype(np.int64)
        place, instants_ms = (groups.cluster(group[0]), groups.text("node", group[0])), hour[[0, -1]] * MINUTE_MS
        strategies = (labels.value(*place, key, int(at_ms)) or "" for key in _STRATEGY_KEYS for at_ms in instants_ms)
        if "mps" not in map(str.lower, strategies):
            continue
        for other in np.flatnonzero((groups.node == groups.node[group[0]]) & (groups["stop_work_minute"] > 0)):
            in_use = bits_between(groups["first_work_minute"][other] - hour, groups["stop_work_minute"][other] - hour)
            beside[own] |= np.where(groups.card[group] != groups.card[other], in_use, 0)
    return beside
