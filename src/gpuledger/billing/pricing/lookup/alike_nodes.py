"""Finds the nodes that no rule tells apart, so that their usage can be summed as one node's.

A rate for a node label needs usage by node, and a large fleet has far too many pairs of a node and a holder to price
one by one. It has only a few kinds of node.
"""

from collections.abc import Hashable, Iterable, Iterator
from itertools import pairwise

from gpuledger.billing.pricing.lookup.node_labels import NodeLabels
from gpuledger.billing.rules.supplies import Supplies
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.usage import UsageFiles, UsageQuery
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.spans import value_at
from gpuledger.model.keys import NODE_LABEL_PREFIX


def node_values(
    labels: NodeLabels, cluster: str, node: str, keys: Iterable[str], during: Interval, cuts_ms: Iterable[int] = ()
) -> Iterator[tuple[Interval, dict[str, str | None]]]:
    """Yields the parts of a period, each with a node's cluster, its name, and its labels among `keys` in that part."""
    timelines = {key: labels.timeline(cluster, node, key) for key in keys if key.startswith(NODE_LABEL_PREFIX)}
    changes_ms = {*cuts_ms, *(start_ms for timeline in timelines.values() for start_ms, _, _ in timeline)}
    for piece in pairwise(sorted({*during, *(at_ms for at_ms in changes_ms if during[0] < at_ms < during[1])})):
        values = {key: value_at(timeline, piece[0]) for key, timeline in timelines.items()}
        yield piece, values | {"cluster": cluster, "node": node}


class AlikeNodes:
    """The nodes of one snapshot, as the settings tell them apart."""

    def __init__(self, snapshot: Snapshot, supplies: Supplies) -> None:
        self._snapshot, self._supplies, settings = snapshot, supplies, supplies.settings
        self.labels = NodeLabels(snapshot, settings.zone, settings.telemetry.max_gap_ms)
        self._found: dict[tuple[Interval, tuple[str, ...]], dict[tuple[int, str], str]] = {}

    def stand_ins(self, during: Interval, keys: tuple[str, ...]) -> dict[tuple[int, str], str]:
        """Returns, by cluster id and name, each node that is like an earlier one, with the name of that one.

        Alike nodes are in one cluster, and have the same labels among `keys` throughout the period. A cloud node has a
        price of its own, and is like no other.
        """
        if (during, keys) not in self._found:
            self._found[during, keys] = dict(self._find_stand_ins(during, keys))
        return self._found[during, keys]

    def _find_stand_ins(self, during: Interval, keys: tuple[str, ...]) -> Iterator[tuple[tuple[int, str], str]]:
        catalog, clusters = self._snapshot.catalog, self._snapshot.catalog.clusters()
        files = UsageFiles(self._snapshot, catalog.files(FileKind.USAGE, during), during)
        seen = files.groups(UsageQuery(during, ["cluster_id", "node"], ["time_us"]))
        first_alike: dict[Hashable, str] = {}
        for cluster_id, node in sorted({(group["cluster_id"], group["node"]) for group in seen if group["node"]}):
            pieces = list(node_values(self.labels, clusters[cluster_id], node, keys, during))
            if not any(self._supplies.cloud_place(None, values.get) for _, values in pieces):
                dated = tuple((piece, *(values | {"node": None}).values()) for piece, values in pieces)
                if (first := first_alike.setdefault((dated, self._supplies.likeness_of_name(node)), node)) != node:
                    yield (cluster_id, node), first
