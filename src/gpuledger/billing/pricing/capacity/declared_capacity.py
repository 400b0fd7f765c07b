"""Works out the capacity that the inventory declares and that no usage row accounts for (rule 4).

Such time is free if a scheduler's records cover it and the node has no telemetry to say more. Otherwise it is unknown.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuledger.core import times
from gpuledger.core.hostlist import expand, short_name
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.query.usage import BUCKET, UsageFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.nodes.fleet import Fleet, build_fleet, hosts_in
from gpuledger.metering.spans import by_fact, end_of
from gpuledger.model.evidence import DEFAULT_CLUSTER, RECORDS, Kind
from gpuledger.model.readings import Ints
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import InventoryEntry, Settings
from gpuledger.model.usage import Status

NodeHours = Iterable[Mapping[str, Any]]


class DeclaredNode(NamedTuple):
    """The GPUs that one inventory entry declares on one node. Each array has an element for each hour."""

    cluster: str
    node: str
    gpu_model: str
    gpus: Ints
    free_us: Ints
    unknown_us: Ints


def time_with_records(index: Index, max_gap_ms: int) -> list[Interval]:
    """Returns the time that a scheduler's records cover.

    A scrape of kube-state-metrics counts until the next one is due. Slurm's records have no stream, and an exact end.
    """
    spans = index.spans(RECORDS)
    scraped = [span for own in by_fact([one for one in spans if one.stream], max_gap_ms).values() for span in own]
    exact = [(span.first_ms, span.last_ms + 1) for span in spans if not span.stream]
    return times.union([*exact, *((span.first_ms, end_of(span, max_gap_ms)) for span in scraped)])


def fleet_of(index: Index, max_gap_ms: int, *, with_memory: bool = False) -> Fleet:
    """Returns a cluster's cards and the states of its nodes, and if asked, the memory that was measured on cards."""
    kinds = Kind.CARD, Kind.NODE, *([Kind.MEMORY] if with_memory and index.has_any(Kind.MEMORY) else [])
    return index.once(
        ("fleet", kinds, max_gap_ms),
        lambda: build_fleet(index.facts_of_kind(*kinds), index.host_votes(), index.demand_on, max_gap_ms),
    )


class _Declared(NamedTuple):
    """One node of an inventory entry."""

    node: str
    """The node's name as the ledger's rows have it."""
    entry: InventoryEntry


class DeclaredCapacity:
    """The inventory's nodes, matched to the clusters and nodes of one snapshot."""

    def __init__(self, snapshot: Snapshot, settings: Settings) -> None:
        self._snapshot, self._settings = snapshot, settings
        self._ids = {name: cluster_id for cluster_id, name in snapshot.catalog.clusters().items()}

    def groups(
        self, files: UsageFiles, during: Interval, buckets: Mapping[int, int], on_nodes_only: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Yields the unaccounted time by cluster, node, model and bucket, in the shape that `UsageFiles.groups` has.

        The time is worked out by the hour, so all groupings agree. With `on_nodes_only`, usage that names no node takes
        up no capacity.
        """

        def node_hours(cluster: str) -> NodeHours:
            rows = files.node_hours(self._ids.get(cluster, 0), during, self.nodes_in(cluster))
            return [row for row in rows if row["node"] or not on_nodes_only]

        hours_ms = times.hour_starts(*during, self._settings.zone)
        bucket_ms, bucket_of_hour = np.unique([buckets.get(hour, during[0]) for hour in hours_ms], return_inverse=True)
        first_hours = np.flatnonzero(np.diff(bucket_of_hour, prepend=-1))
        buckets_ms = bucket_ms[bucket_of_hour[first_hours]].tolist()
        edges_ms = np.array([*hours_ms, during[1]])
        for one in self.by_node(node_hours, edges_ms):
            for status, by_hour in ((Status.FREE, one.free_us), (Status.UNKNOWN, one.unknown_us)):
                for at_ms, time_us in zip(buckets_ms, np.add.reduceat(by_hour, first_hours).tolist(), strict=True):
                    if time_us:
                        yield {
                            "status": status.value,
                            "cluster": one.cluster,
                            "node": one.node,
                            "gpu_model": one.gpu_model,
                            BUCKET: at_ms,
                            "time_us": time_us,
                        }

    def nodes_in(self, cluster: str) -> set[str]:
        """Returns a cluster's declared nodes, by the names that the ledger's rows have for them."""
        return {one.node for one in self._by_cluster.get(cluster, ())}

    def entries(self) -> list[tuple[str, InventoryEntry]]:
        """Returns each inventory entry with the cluster that it belongs to."""
        found = {id(one.entry): (cluster, one.entry) for cluster, own in self._by_cluster.items() for one in own}
        return list(found.values())

    def by_node(self, node_hours: Callable[[str], NodeHours], edges_ms: Ints) -> Iterator[DeclaredNode]:
        """Yields every declared node. `node_hours` gives a cluster's usage, as `UsageFiles.node_hours` does."""
        for cluster, declared in self._by_cluster.items():
            inventory = Inventory(self._settings, cluster, times.local_date(int(edges_ms[0]), self._settings.zone))
            models = [inventory.alias_of(one.entry.gpu_model) for one in declared]
            rest = self._unaccounted(node_hours(cluster), cluster, declared, models, edges_ms)
            for one, model, gpus, free_us, unknown_us in zip(declared, models, *rest, strict=True):
                yield DeclaredNode(cluster, one.node, model, gpus, free_us, unknown_us)

    def _unaccounted(
        self, usage: NodeHours, cluster: str, declared: list[_Declared], models: list[str], edges_ms: Ints
    ) -> tuple[Ints, Ints, Ints]:
        """Returns the GPUs, the free microseconds and the unknown microseconds, each by declared node and hour."""
        days = [times.local_date(hour_ms, self._settings.zone) for hour_ms in edges_ms[:-1].tolist()]
        dated = {id(one.entry): one.entry for one in declared}
        counts = {
            key: np.array([one.gpus_per_node if one.in_force(day) else 0 for day in days]) for key, one in dated.items()
        }
        gpus = np.array([counts[id(one.entry)] for one in declared])
        (used, on_cards, silent, seen_free), on_no_node = self._usage(usage, declared, gpus, edges_ms)
        left = gpus * np.diff(edges_ms) * 1000 - used
        free = np.clip(gpus * self._covered_ms(cluster, edges_ms) * 1000 - used, 0, None) * (on_cards == 0)
        # The inventory overrides: silent cards that it does not count are not in the fleet.
        unknown = np.maximum(left - free, -silent)
        # A run is spread evenly over its nodes. If that overfills one node, the run had the excess on another.
        overfull = np.minimum(np.clip(-left - silent, 0, None), used - on_cards) * (gpus > 0)
        for model in set(models):
            over = overfull[np.array(models) == model].sum(axis=0)
            on_no_node[model] = on_no_node.get(model, 0) + over
        free += seen_free * (gpus > 0)
        # Time on no named node takes up free time before unknown time, and cards of its own model before others.
        for own_model_only in (True, False):
            for model, wanted in sorted(on_no_node.items(), reverse=True):
                suitable = np.array([model == own or not own_model_only for own in models])[:, None]
                for spare_us in (free, unknown):
                    room = np.clip(spare_us, 0, None) * suitable
                    taken = np.clip(wanted - (np.cumsum(room, axis=0) - room), 0, room)
                    spare_us -= taken
                    wanted -= taken.sum(axis=0)
        return gpus, free - seen_free * (gpus > 0), unknown

    def _usage(
        self, usage: NodeHours, declared: list[_Declared], gpus: Ints, edges_ms: Ints
    ) -> tuple[Ints, dict[str, Ints]]:
        """Returns the usage on declared nodes, and the time on no named node by GPU model and hour.

        The first is four arrays by node and hour: all time, time on known cards, unknown time and free time.
        """
        sums = np.zeros((4, *gpus.shape), np.int64)
        on_no_node: dict[str, Ints] = {}
        rows_of: dict[str, list[int]] = {}
        for row, one in enumerate(declared):
            rows_of.setdefault(one.node, []).append(row)
        for group in usage:
            hours = np.searchsorted(edges_ms, group["hour_ms"])
            values = np.array([group[name] for name in ("time_us", "on_cards_us", "unknown_us", "free_us")], np.int64)
            if group["node"] is None:
                on_no_node.setdefault(group["gpu_model"] or "", np.zeros(gpus.shape[1], np.int64))[hours] += values[0]
            elif rows := rows_of.get(group["node"]):
                # The usage goes to an entry of the node that is in force, and among those to one of the same model.
                same_model = np.array([declared[row].entry.gpu_model == group["gpu_model"] for row in rows])
                best = np.argmax(2 * (gpus[rows][:, hours] > 0) + same_model[:, None], axis=0)
                sums[:, np.array(rows)[best], hours] += values
        return sums, on_no_node

    def _covered_ms(self, cluster: str, edges_ms: Ints) -> Ints:
        """Returns how much of each hour the scheduler's records cover."""
        index, covered = self._snapshot.index(self._ids.get(cluster, 0)), np.zeros(len(edges_ms), np.int64)
        for start_ms, end_ms in time_with_records(index, self._settings.telemetry.max_gap_ms):
            covered += np.clip(edges_ms, start_ms, end_ms)
        return np.diff(covered)

    @cached_property
    def _by_cluster(self) -> dict[str, list[_Declared]]:
        """The declared nodes of each cluster."""
        known = {name: self._nodes_of(cluster_id) for name, cluster_id in self._ids.items()}
        # A cluster that has only a table of outages, or whose ingests were retracted, must not draw the fleet to it.
        known = {name: nodes for name, nodes in known.items() if nodes or self._has_records(self._ids[name])} or known
        by_cluster: dict[str, list[_Declared]] = {}
        for entry in self._settings.inventory:
            nodes = expand(entry.nodes)
            cluster = _cluster_of(entry, nodes, known)
            own = known.get(cluster, {})
            by_cluster.setdefault(cluster, []).extend(
                _Declared(own.get(n) or own.get(short_name(n), n), entry) for n in nodes
            )
        return by_cluster

    def _has_records(self, cluster_id: int) -> bool:
        has_cover = self._snapshot.index(cluster_id).has_any(Kind.SCHEDULER)
        return has_cover or bool(self._snapshot.catalog.files(FileKind.RUNS, cluster_id=cluster_id))

    def _nodes_of(self, cluster_id: int) -> dict[str, str]:
        """Returns a map from each name that the inventory may use for a node to the node's name in the ledger."""
        index = self._snapshot.index(cluster_id)
        names = [
            *sorted(hosts_in(index.facts_of_kind(Kind.CARD))),
            *sorted(s.name for s in index.facts_of_kind(Kind.NODE)),
        ]
        return {short_name(name): name for name in names} | {name: name for name in names}


def _cluster_of(entry: InventoryEntry, nodes: Sequence[str], known: Mapping[str, Mapping[str, str]]) -> str:
    """Returns the cluster that an inventory entry is for. `known` has the nodes that each cluster has seen."""
    if entry.cluster is None:
        # It is the cluster that knows most of the nodes. Of those that know none, one with no nodes at all comes first.
        return max(
            sorted(known),
            key=lambda name: (sum(short_name(node) in known[name] for node in nodes), not known[name]),
            default=DEFAULT_CLUSTER,
        )
    # Data that names no cluster still meets an entry that names one, by its nodes.
    if entry.cluster not in known and any(short_name(node) in known.get(DEFAULT_CLUSTER, ()) for node in nodes):
        return DEFAULT_CLUSTER
    return entry.cluster
