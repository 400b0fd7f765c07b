"""Counts the GPUs of each node and of the whole fleet, by which the breaker judges how much is due."""

from collections.abc import Sequence
from typing import Any

from gpuledger.analysis.reliability.evidence import read_evidence
from gpuledger.core.times import HOUR_MS, MINUTE_MS, Interval, local_date
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.usage import UsageFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.model.evidence import Kind
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings

_HOURS_OF_FLEET_SIZE = 3


class NodeSizes:
    """The GPUs of each node, as of the last few hours of the ledger's data."""

    def __init__(self, snapshot: Snapshot, settings: Settings, now_ms: int) -> None:
        self._cluster_ids, day = snapshot.catalog.cluster_ids(), local_date(now_ms, settings.zone)
        self._inventories = {cluster: Inventory(settings, cluster, day) for cluster in self._cluster_ids}
        self._in_usage = _count_gpus(snapshot, ("cluster_id", "node"))

    def in_usage(self, cluster: str, node: str) -> float:
        return self._in_usage.get((self._cluster_ids[cluster], node), 0.0)

    def size_of(self, cluster: str, node: str, cards: int | None) -> float:
        """Returns a node's GPUs. One of unknown size has at least one, and must not slip past the breaker."""
        declared = sum(entry.gpus_per_node for entry in self._inventories[cluster].on(node))
        return max(self.in_usage(cluster, node), cards or declared, 1.0)


def count_fleet_gpus(snapshot: Snapshot, settings: Settings, now_ms: int) -> float:
    """Returns the most GPUs that the fleet had, on average, in any of the last few hours of its data.

    A node whose agent gives only verdicts is in no usage. It counts for as much as its drain would.
    """
    in_usage, during = _count_gpus(snapshot, ()).get((), 0.0), _last_hours(snapshot)
    if not during or not any(snapshot.index(one).has_any(Kind.HEALTH) for one in snapshot.catalog.clusters()):
        return in_usage
    sizes = NodeSizes(snapshot, settings, now_ms)
    return in_usage + sum(
        sizes.size_of(node.cluster, node.name, node.count_cards()) - sizes.in_usage(node.cluster, node.name)
        for node in read_evidence(snapshot, settings, now_ms)
        if any(span.last_ms >= during[0] for span in node.spans("checked"))
    )


def _last_hours(snapshot: Snapshot) -> Interval | None:
    data = snapshot.catalog.all_data()
    return (data[1] - _HOURS_OF_FLEET_SIZE * HOUR_MS, data[1]) if data else None


def _count_gpus(snapshot: Snapshot, by: Sequence[str]) -> dict[tuple[Any, ...], float]:
    if not (during := _last_hours(snapshot)):
        return {}
    hours = UsageFiles(snapshot, snapshot.catalog.files(FileKind.USAGE, during), during).rows(
        f"SELECT {', '.join(['hour_ms', *by])}, sum(time_us)::BIGINT AS time_us, "
        "bit_count(bit_or(minutes)) AS minutes FROM usage GROUP BY ALL"
    )
    # A last hour that has barely begun has too few minutes to divide by.
    most: dict[tuple[Any, ...], tuple[int, int]] = {}
    for hour in hours:
        time_us, minutes = most.get(key := tuple(hour[column] for column in by), (0, 0))
        most[key] = max(time_us, hour["time_us"]), max(minutes, hour["minutes"] or 0)
    return {
        key: round(time_us / (minutes * MINUTE_MS * 1000), 1) for key, (time_us, minutes) in most.items() if minutes
    }
