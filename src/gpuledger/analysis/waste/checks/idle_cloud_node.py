"""Finds cloud nodes that are paid for by the hour while nobody holds any of their GPUs."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from gpuledger.analysis.waste.context import CheckContext, Detection
from gpuledger.analysis.waste.messages import describe_gpus, format_minutes, hardware_evidence
from gpuledger.analysis.waste.minute_runs import merge_masks, number_hours
from gpuledger.billing.rules.supplies import Supplies
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.times import MINUTE_MS
from gpuledger.ledger.query.frames import examples_of
from gpuledger.model.readings import Ints, Mask


def check(context: CheckContext) -> Iterator[Detection]:
    if not context.settings.cloud_node:
        return
    groups = context.groups
    bits = context.keep_long_runs(_vacant(context), context.waste.idle_node_for, groups.node)
    bits = np.where(_is_cloud(context, bits), bits, 0)
    for occurrence in context.claim(bits, groups.node):
        node = groups.host(occurrence.group)
        finding = Finding(
            "idle_cloud_node",
            "warning",
            node,
            f"The cloud node {node} was paid for while nobody held any of its {describe_gpus(context, occurrence)}, "
            f"for up to {format_minutes(occurrence.longest_minutes)} at a time.",
            "Find what keeps the autoscaler from removing it: the pool's minimum size, or a pod that needs no GPU.",
        )
        yield Detection(finding, occurrence, hardware_evidence(context, occurrence), about="hardware")


def _vacant(context: CheckContext) -> Ints:
    """Returns each row's mask of the minutes in which no card of its node was held, at work or unaccounted for."""
    groups, rows, taken = context.groups, context.rows, context.taken_nodes
    own = np.flatnonzero(~(groups.held | groups.unknown)[rows.group])
    node_hour, node_hours = number_hours(
        groups.node[np.concatenate([rows.group[own], taken["group"]])],
        np.concatenate([rows.hour[own], taken["hour_minute"]]),
    )
    in_use = np.concatenate([(context.unowned_work | rows.frozen)[own], taken["minutes"]])
    bits = np.zeros(len(rows.group), np.int64)
    bits[own] = rows.minutes[own] & ~merge_masks(in_use, node_hour, node_hours)[node_hour[: len(own)]]
    return bits


def _is_cloud(context: CheckContext, bits: Ints) -> Mask:
    """Says of each row with minutes whether a [[cloud_node]] covers it, even if one rate replaces all prices."""
    groups, rows, zone = context.groups, context.rows, context.settings.zone
    supplies = Supplies(context.settings, context.biller.pricing.rules)
    day_of = cache(lambda at_ms: times.local_date(at_ms, zone))

    def is_covered(row: int) -> bool:
        group, at_ms = int(rows.group[row]), int(rows.hour[row]) * MINUTE_MS
        cluster, node = groups.cluster(group), groups.text("node", group)
        known = {"cluster": cluster, "node": node}

        def value_of(key: str) -> str | None:
            return known[key] if key in known else context.node_labels.value(cluster, node, key, at_ms)

        return supplies.cloud_place(day_of(at_ms), value_of) is not None

    own, is_cloud = np.flatnonzero(bits), np.zeros(len(bits), bool)
    node_hour, node_hours = number_hours(groups.node[rows.group[own]], rows.hour[own])
    covered = [is_covered(row) for row in own[examples_of(node_hour, node_hours)].tolist()]
    is_cloud[own] = np.array(covered, bool)[node_hour]
    return is_cloud
