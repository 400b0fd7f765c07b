"""Finds the nodes that no rule tells apart, so that their usage can be summed as one node's.

A rate for a node label needs usage by node, and a large fleet has far too many pairs of a node and a holder to price
one by one. It has only a few kinds of node.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import pairwise

from gpuledger.billing.pricing.node_labels import NodeLabels
from gpuledger.billing.rules.supplies import Supplies
from gpuledger.core.times import Interval
from gpuledger.metering.spans import value_at
from gpuledger.model.keys import NODE_LABEL_PREFIX

# A cluster's name and a node's.
Node = tuple[str, str]


def node_values(
    labels: NodeLabels, cluster: str, node: str, keys: Iterable[str], during: Interval, cuts_ms: Iterable[int] = ()
) -> Iterator[tuple[Interval, dict[str, str | None]]]:
    """Yields the parts of a period, each with a node's cluster, its name, and its labels among `keys` in that part."""
    timelines = {key: labels.timeline(cluster, node, key) for key in keys if key.startswith(NODE_LABEL_PREFIX)}
    changes_ms = {*cuts_ms, *(start_ms for timeline in timelines.values() for start_ms, _, _ in timeline)}
    for piece in pairwise(sorted({*during, *(at_ms for at_ms in changes_ms if during[0] < at_ms < during[1])})):
        values = {key: value_at(timeline, piece[0]) for key, timeline in timelines.items()}
        yield piece, values | {"cluster": cluster, "node": node}


def find_stand_ins(
    nodes: Iterable[Node], labels: NodeLabels, keys: Collection[str], supplies: Supplies, during: Interval
) -> dict[Node, str]:
    """Returns, for each node that is like an earlier one in its cluster, the name of that one.

    Alike nodes have the same labels among `keys` throughout the period. A cloud node has a price of its own, and is
    like no other.
    """
    first_alike: dict[Hashable, str] = {}
    stand_ins = {}
    for cluster, node in sorted(nodes):
        pieces = list(node_values(labels, cluster, node, keys, during))
        if not any(supplies.cloud_place(None, values.get) for _, values in pieces):
            dated = tuple((piece, *(values | {"node": None}).values()) for piece, values in pieces)
            if (first := first_alike.setdefault((dated, supplies.likeness_of_name(node)), node)) != node:
                stand_ins[cluster, node] = first
    return stand_ins
