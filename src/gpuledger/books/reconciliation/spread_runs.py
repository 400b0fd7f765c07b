"""Slurm records only a run's total of GPUs, so the ledger's split of it over the run's nodes may be wrong.

A disagreement on one node is therefore no break if another split would remove it.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.times import HOUR_MS

NodeHour = tuple[str, int]


class SpreadRuns:
    """The runs of one cluster that had several nodes, in some hours."""

    def __init__(self, scope: Scope, cluster_id: int, hours_ms: Iterable[int]) -> None:
        self._rows_on: dict[NodeHour, list[dict[str, Any]]] = defaultdict(list)
        self._nodes_of: dict[tuple[str, int], list[str]] = defaultdict(list)
        hours_ms = sorted(set(hours_ms))
        if not hours_ms or not scope.runs_slurm(cluster_id):
            return
        usage = scope.usage_within(cluster_id, [(hour_ms, hour_ms + HOUR_MS) for hour_ms in hours_ms])
        for row in usage.rows(
            f"""
            WITH spread AS (SELECT uid FROM usage WHERE scheduler = 'slurm' GROUP BY uid HAVING min(node) != max(node))
            SELECT * FROM (
                SELECT hour_ms, node, uid, sum(time_us)::BIGINT AS time_us, sum(active_us)::BIGINT AS active_us,
                       sum(if(gpu IS NULL, time_us, unlabelled_us))::BIGINT AS unplaced_us
                FROM usage SEMI JOIN spread USING (uid)
                WHERE scheduler = 'slurm' AND node IS NOT NULL AND hour_ms IN ({str(hours_ms)[1:-1]})
                GROUP BY ALL
            ) QUALIFY count(*) OVER (PARTITION BY hour_ms, uid) > 1
            """
        ):
            self._rows_on[row["node"], row["hour_ms"]].append(row)
            self._nodes_of[row["uid"], row["hour_ms"]].append(row["node"])

    def joined_nodes(self, node: str, hour_ms: int) -> frozenset[str]:
        """Returns the node, with all that it could trade GPUs with in that hour through a chain of such runs."""
        found, waiting, seen_runs = {node}, [node], set()
        while waiting:
            for row in self._rows_on.get((waiting.pop(), hour_ms), ()):
                if row["uid"] not in seen_runs:
                    seen_runs.add(row["uid"])
                    waiting += [other for other in self._nodes_of[row["uid"], hour_ms] if other not in found]
                    found.update(self._nodes_of[row["uid"], hour_ms])
        return frozenset(found)

    def held_us(self, node: str, hour_ms: int) -> int:
        """Returns the time that such runs are taken to have held on the node."""
        return sum(row["time_us"] for row in self._rows_on.get((node, hour_ms), ()))

    def misplaced_us(self, node: str, hour_ms: int) -> int:
        """Returns how much of that time neither a label nor any work shows to have been on this node."""
        rows = self._rows_on.get((node, hour_ms), ())
        return sum(min(row["unplaced_us"], row["time_us"] - row["active_us"]) for row in rows)
