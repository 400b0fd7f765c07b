"""Finds the GPU nodes of a period, and for which time some source would have shown their outages."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpuledger.analysis.reliability.evidence import NodeEvidence
from gpuledger.billing.pricing.capacity.declared_capacity import DeclaredCapacity
from gpuledger.core import times
from gpuledger.core.hostlist import expand, short_name
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.usage import UsageFiles, UsageQuery
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.nodes.node_state import is_listing
from gpuledger.metering.spans import by_fact, end_of
from gpuledger.model.evidence import RECORDS, Kind, Span
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import InventoryEntry, Settings


@dataclass(frozen=True, eq=False)
class Member:
    """A GPU node of the fleet."""

    node: NodeEvidence
    gpu_model: str | None
    rack: str | None
    gpus: int | None
    existed: list[Interval]
    watched: list[Interval]
    """The time in which an outage of the node would have been noticed."""
    scheduled: list[Interval]
    """The time for which Slurm was read, or in which Kubernetes listed the node."""
    is_only_in_table: bool

    @property
    def keys(self) -> dict[str, str | None]:
        return {"cluster": self.node.cluster, "node": self.node.name, "gpu_model": self.gpu_model, "rack": self.rack}


def find_members(
    snapshot: Snapshot, settings: Settings, nodes: Sequence[NodeEvidence], period: Interval
) -> Iterator[Member]:
    """Yields the nodes that have GPUs by any source, or by the inventory. Slurm and Kubernetes list others too."""
    declared, used = _declared(snapshot, settings, period), _models_in_use(snapshot, period)
    known = {(node.cluster_id, short_name(node.name)) for node in nodes}
    clusters, max_gap_ms = snapshot.catalog.clusters(), settings.telemetry.max_gap_ms
    tables = {node.cluster_id: node.outage_tables for node in nodes}
    unseen = [
        NodeEvidence(cluster_id, clusters[cluster_id], name, outage_tables=tables.get(cluster_id, []))
        for (cluster_id, short), (name, _) in declared.items()
        if (cluster_id, short) not in known
    ]
    with_events = {node.cluster_id for node in nodes if any(map(_is_slurm_event, node.spans("out_of_service")))}
    slurm = {cluster_id: _read_from_slurm(snapshot, cluster_id, cluster_id in with_events) for cluster_id in clusters}
    day = times.local_date(period[1] - 1, settings.zone)
    inventories = {cluster_id: Inventory(settings, name, day) for cluster_id, name in clusters.items()}
    for node in (*nodes, *unseen):
        _, entries = declared.get((node.cluster_id, short_name(node.name)), ("", []))
        model = min((card.gpu_model for card in node.cards.values() if card.gpu_model), default="")
        in_use = used.get((node.cluster_id, node.name))
        if not (entries or node.cards or node.health or node.spans("verdict") or in_use is not None):
            continue
        seen, existed = _time_seen(node, max_gap_ms), [(BEGINNING_MS, FOREVER_MS)]
        if entries:
            existed = times.union(times.dates_interval(one.start, one.until, settings.zone) for one in entries)
        elif seen and not slurm[node.cluster_id]:
            # A cloud node that has gone is neither up nor down.
            existed = [(seen[0][0], seen[-1][1])]
        newest = [one for one in entries if one.in_force(day)] or entries[-1:]
        listed = [(int(one.get("since_ms")), int(one.get("until_ms"))) for one in node.outage_tables]
        model = inventories[node.cluster_id].model_of(node.name, model or in_use or "")
        yield Member(
            node=node,
            gpu_model=model or (newest[0].gpu_model if newest else None),
            rack=newest[0].rack if newest else None,
            gpus=sum(one.gpus_per_node for one in newest) or node.count_cards(),
            existed=existed,
            watched=times.within([*seen, *slurm[node.cluster_id], *listed], existed),
            scheduled=times.union([*slurm[node.cluster_id], *_lasting(filter(is_listing, node.scheduler), max_gap_ms)]),
            is_only_in_table=not (entries or seen or node.scheduler),
        )


def _declared(
    snapshot: Snapshot, settings: Settings, period: Interval
) -> dict[tuple[int, str], tuple[str, list[InventoryEntry]]]:
    """Returns each declared node's name and entries, by the cluster that bills have it in and by its short name."""
    ids = snapshot.catalog.cluster_ids()
    found: dict[tuple[int, str], tuple[str, list[InventoryEntry]]] = {}
    for cluster, entry in DeclaredCapacity(snapshot, settings).entries():
        if cluster in ids and times.overlap_ms(times.dates_interval(entry.start, entry.until, settings.zone), period):
            for name in expand(entry.nodes):
                found.setdefault((ids[cluster], short_name(name)), (name, []))[1].append(entry)
    return found


def _models_in_use(snapshot: Snapshot, period: Interval) -> dict[tuple[int, str], str]:
    """Returns the GPU model of each node that has usage, or "" where that is not known."""
    entries = snapshot.catalog.files(FileKind.USAGE, period)
    query = UsageQuery(period, ["cluster_id", "node", "gpu_model"], ["time_us"])
    groups = UsageFiles(snapshot, entries, period).groups(query) if entries else []
    in_order = sorted(groups, key=lambda group: (bool(group["gpu_model"]), group["time_us"]))
    return {(group["cluster_id"], group["node"]): group["gpu_model"] or "" for group in in_order}


def _is_slurm_event(span: Span) -> bool:
    return span.get("state") != "certification"


def _read_from_slurm(snapshot: Snapshot, cluster_id: int, has_events: bool) -> list[Interval]:
    """Returns the time for which Slurm was read. Only a live read has nodes' events, and it brings accounts too."""
    index = snapshot.index(cluster_id)
    if not has_events and not index.has_any(Kind.ACCOUNT):
        return []
    return times.union((span.first_ms, span.last_ms + 1) for span in index.spans(RECORDS) if not span.stream)


def _time_seen(node: NodeEvidence, max_gap_ms: int) -> list[Interval]:
    """Returns when the node's cards gave readings, its agent gave verdicts, or Kubernetes listed it."""
    lasting = _lasting([*filter(is_listing, node.scheduler), *node.spans("checked")], max_gap_ms)
    return times.union([*lasting, *(read for card in node.cards.values() for read in card.read)])


def _lasting(spans: Iterable[Span], max_gap_ms: int) -> list[Interval]:
    return [(span.first_ms, end_of(span, max_gap_ms)) for own in by_fact(spans, max_gap_ms).values() for span in own]
