"""More is held than there is, by every witness of the hardware.

Metering puts what fits on no card into rows that have no card, so only nodes with such rows can be overbooked.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gpuledger.books.reconciliation.doubts import WORKLOAD_COLUMNS, Cause, Doubt, workload_in
from gpuledger.books.reconciliation.minutes import EACH_MINUTE, GPUS, MINUTE_US, TIME_IN_MASK
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.books.reconciliation.spread_runs import NodeHour, SpreadRuns
from gpuledger.core import times
from gpuledger.core.times import DAY_MS, HOUR_MS, HOUR_US
from gpuledger.ledger.query.scans import one_of
from gpuledger.model.readings import Floats
from gpuledger.model.usage import Status

_NODE_HAPPENED = "more GPUs were held than the node has"
_ON_KUBERNETES = Cause(
    "overbooked",
    "node_overbooked",
    _NODE_HAPPENED,
    "If its GPUs are shared, add nvidia.com/gpu.replicas to kube-state-metrics' --metric-labels-allowlist. If it has "
    "more than were seen, declare it under [[inventory]]. Otherwise look for pods that were listed after they ended.",
)
_ON_SLURM = Cause(
    "overbooked",
    "node_overbooked",
    _NODE_HAPPENED,
    "Check the node's [[inventory]] entry against sinfo, and look for runaway jobs or for a file that was "
    "ingested in two time zones.",
)
_IN_A_CLUSTER = Cause(
    "overbooked",
    "cluster_overbooked",
    "the rows of a job table made more GPUs held than the cluster has",
    "If the table repeats work that another source bills, retract it (`gpuledger ingests`). If it is of other "
    "machines, ingest it with a --cluster of its own, or declare them under [[inventory]].",
)
# One holder's last moments may overlap the next one's first. This much for each GPU of the node is such a handover.
_HANDOVER_US = MINUTE_US
_NEARBY_MS = 3 * HOUR_MS
# With more overbooked hours than this, a closer look would be slow, and would change nobody's decision.
_MOST_HOURS_BY_MINUTE = 5_000
# `unplaced_us` is the held time that had no card while all the node's cards were in the fleet, less their free time.
_SUSPECT_HOURS = f"""
    WITH cardless AS (
        SELECT node, hour_ms FROM usage SEMI JOIN sizes USING (node) WHERE status = 'held' AND gpu IS NULL
    ),
    own AS (SELECT * FROM usage SEMI JOIN cardless USING (node, hour_ms)),
    by_card AS (
        SELECT node, hour_ms, gpu, sum(if(status = 'held', time_us, 0)) AS held_us,
               bit_or(if(gpu IS NOT NULL OR status = 'held', minutes, 0)) AS minutes
        FROM own GROUP BY ALL
    ),
    hours AS (
        SELECT node, hour_ms, count(gpu) AS cards, sum(held_us)::BIGINT AS held_us,
               if(0 < count(gpu) AND count(gpu) < count(*), bit_and(minutes), 0) AS mask
        FROM by_card GROUP BY ALL
    ),
    unplaced AS (
        SELECT node, hour_ms, sum(if(status = 'held', (gpu IS NULL)::INTEGER, -1) * ({TIME_IN_MASK})) AS unplaced_us
        FROM own JOIN hours USING (node, hour_ms) WHERE mask != 0 GROUP BY ALL
    )
    SELECT node, hour_ms, cards, held_us, coalesce(unplaced_us, 0)::BIGINT AS unplaced_us
    FROM hours JOIN sizes USING (node) LEFT JOIN unplaced USING (node, hour_ms)
    WHERE (unplaced_us > cards * {_HANDOVER_US} AND cards >= least_cards)
       OR held_us > greatest(least_gpus * {HOUR_US}, greatest(cards, least_cards) * {HOUR_US + _HANDOVER_US})
"""
# The time by which a node, or with None the whole cluster, is overbooked in an hour.
Excess = Mapping[NodeHour, int] | Mapping[tuple[str | None, int], int]


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in scope.clusters:
        sums = [row for row in scope.node_sums if row["cluster_id"] == cluster_id]
        cardless = [
            row for row in sums if row["status"] == Status.HELD and not row["on_card"] and row["time_us"] > _HANDOVER_US
        ]
        with_cards = {row["node"] for row in sums if row["on_card"]}
        if suspects := {row["node"] for row in cardless if row["node"]}:
            excess_us = _find_excess_on_nodes(scope, cluster_id, suspects, with_cards)
            cause = _ON_SLURM if scope.runs_slurm(cluster_id) else _ON_KUBERNETES
            yield from _divide_among_holders(scope, cluster_id, cause, excess_us)
        if any(row["scheduler"] == "table" for row in cardless) and (with_cards or scope.settings.inventory):
            yield from _divide_among_holders(
                scope, cluster_id, _IN_A_CLUSTER, _find_excess_in_cluster(scope, cluster_id)
            )


def _find_excess_on_nodes(scope: Scope, cluster_id: int, suspects: set[str], with_cards: set[str]) -> Excess:
    witnesses = scope.witnesses(cluster_id)
    listed = witnesses.count_listed_gpus(scope.during, suspects) if witnesses.scraped_records else {}
    # The least that each node is known to have lets the query pass over the hours that are plainly in order.
    least_gpus = {node: listed.get(node, 0.0) for node in suspects if node in listed or node in with_cards}
    days = times.cut_at_multiples(*scope.during, DAY_MS) if scope.settings.inventory else ()
    inventories = (scope.inventory(cluster_id, at_ms) for day in days for at_ms in (day[0], day[1] - 1))
    for inventory in {tuple(map(id, one.entries)): one for one in inventories}.values():
        for node in suspects:
            if declared := inventory.gpus_on(node, ""):
                least_gpus[node] = min(least_gpus.get(node, declared), declared)
    if not least_gpus:
        return {}
    least_cards = _count_least_cards(scope, cluster_id)
    sizes = pa.table(
        {
            "node": list(least_gpus),
            "least_gpus": pa.array(least_gpus.values(), pa.float64()),
            "least_cards": pa.array([least_cards.get(node, 0) for node in least_gpus], pa.int64()),
        }
    )
    excess_us: dict[NodeHour, int] = {}
    usage = scope.usage_of_days_with(cluster_id, least_gpus, "NOT on_card AND time_us > 0")
    rows = usage.rows(_SUSPECT_HOURS, {"sizes": sizes})
    most_cards = _count_most_cards(scope, cluster_id, [row for row in rows if row["node"] in with_cards])
    for row in rows:
        node, hour_ms = row["node"], row["hour_ms"]
        gpus = max(most_cards.get(node, 0), listed.get(node, 0), _count_declared(scope, cluster_id, node, hour_ms))
        over_us = row["held_us"] - round(gpus * HOUR_US)
        if row["cards"] >= gpus:
            # All of the node's cards were in view, so even a part of the hour shows whether they were enough.
            over_us = max(over_us, row["unplaced_us"])
        if gpus and over_us > gpus * _HANDOVER_US:
            excess_us[node, hour_ms] = over_us
    left_us = _spread_runs_better(scope, cluster_id, excess_us)
    # An hour's sum lets its free minutes hide its overbooked ones, so the time around an excess is looked at closely.
    nearby = {
        (node, hour_ms + shift_ms)
        for node, hour_ms in left_us
        if node not in with_cards
        for shift_ms in range(-_NEARBY_MS, _NEARBY_MS + 1, HOUR_MS)
    }
    if 0 < len(nearby) <= _MOST_HOURS_BY_MINUTE:
        for node_hour, over_us in _find_excess_by_minute(scope, cluster_id, nearby, listed):
            left_us[node_hour] = max(left_us.get(node_hour, 0), over_us)
    return left_us


def _count_least_cards(scope: Scope, cluster_id: int) -> dict[str, int]:
    """Returns a lower bound on `_count_most_cards` that needs no hourly row: each node's mean number of cards."""
    on_cards_us: dict[str, int] = defaultdict(int)
    for row in scope.node_sums:
        if row["cluster_id"] == cluster_id and row["on_card"]:
            on_cards_us[row["node"]] += row["time_us"]
    scope_us = (scope.during[1] - scope.during[0]) * 1000
    # The shares of a card are rounded, and may add up to a trace more than the card.
    return {node: math.ceil(time_us / scope_us - 0.001) for node, time_us in on_cards_us.items()}


def _count_most_cards(scope: Scope, cluster_id: int, suspect_hours: Sequence[dict[str, Any]]) -> dict[str, int]:
    """Returns the most cards that the node of each suspect hour showed in any one hour of the whole scope."""
    most: dict[str, int] = {}
    for row in suspect_hours:
        most[row["node"]] = max(most.get(row["node"], 0), row["cards"])

    def count_cards(nodes: Collection[str], by: str) -> dict[str, int]:
        cards = f"SELECT DISTINCT {by}, gpu FROM usage WHERE {one_of('node', nodes)}"
        counts = f"SELECT {by}, count(gpu) AS cards FROM ({cards}) GROUP BY ALL"
        statement = f"SELECT node, max(cards) AS cards FROM ({counts}) GROUP BY ALL"
        return {row["node"]: row["cards"] for row in scope.usage(cluster_id).rows(statement)} if nodes else {}

    # Counting by the hour is slow, and needless where a suspect hour shows all the cards that the node ever had.
    with_other_cards = [node for node, cards in count_cards(most, "node").items() if cards > most[node]]
    return most | count_cards(with_other_cards, "node, hour_ms")


def _find_excess_by_minute(
    scope: Scope, cluster_id: int, node_hours: set[NodeHour], listed: Mapping[str, float]
) -> Iterator[tuple[NodeHour, int]]:
    """Yields by how much each node is overbooked in those hours, however its runs are spread."""
    hours_ms = sorted({hour_ms for _, hour_ms in node_hours if scope.during[0] <= hour_ms < scope.during[1]})
    spread = SpreadRuns(scope, cluster_id, hours_ms)
    joined = {node_hour: spread.joined_nodes(*node_hour) for node_hour in sorted(node_hours)}
    wanted = {(node, hour_ms) for (_, hour_ms), nodes in joined.items() for node in nodes}
    excess_gpus: dict[NodeHour, Floats] = {}
    for row in scope.usage(cluster_id).rows(
        f"""
        SELECT node, hour_ms, list(minute) AS minutes, list(gpus) AS gpus
        FROM (SELECT node, hour_ms, minute, sum({GPUS}) AS gpus
              FROM usage SEMI JOIN wanted USING (node, hour_ms) {EACH_MINUTE} WHERE status = 'held' GROUP BY ALL)
        GROUP BY ALL
        """,
        {"wanted": _tabulate(wanted)},
    ):
        node, hour_ms = row["node"], row["hour_ms"]
        # A node of unknown size could have had any number.
        gpus = max(listed.get(node, 0), _count_declared(scope, cluster_id, node, hour_ms)) or math.inf
        excess_gpus[node, hour_ms] = np.full(60, -float(gpus))
        excess_gpus[node, hour_ms][row["minutes"]] += row["gpus"]
    for (node, hour_ms), others in joined.items():
        if (own := excess_gpus.get((node, hour_ms))) is None:
            continue
        for other in sorted(others - {node}):
            if (theirs := excess_gpus.get((other, hour_ms))) is not None:
                moved = np.minimum(own, -theirs).clip(min=0)
                own -= moved
                theirs += moved
        # Less than half a GPU comes from rounding runs to whole minutes.
        if (over_us := round(own[own > 0.5].sum() * MINUTE_US)) > _HANDOVER_US:
            yield (node, hour_ms), over_us


def _spread_runs_better(scope: Scope, cluster_id: int, excess_us: dict[NodeHour, int]) -> dict[NodeHour, int]:
    """Takes off each excess what its runs could have had on their other nodes."""
    spread = SpreadRuns(scope, cluster_id, {hour_ms for _, hour_ms in excess_us})
    others = {(other, hour_ms) for node, hour_ms in excess_us for other in spread.joined_nodes(node, hour_ms) - {node}}
    if not others:
        return excess_us
    room_us: dict[NodeHour, float] = {}
    for row in _sum_by_node_and_hour(scope, cluster_id, others):
        node, hour_ms = row["node"], row["hour_ms"]
        # A node of unknown size could have had any number.
        gpus = max(row["cards"], _count_declared(scope, cluster_id, node, hour_ms)) or math.inf
        room_us[node, hour_ms] = max(gpus * HOUR_US - row["held_us"], 0)
    left_us: dict[NodeHour, int] = {}
    for (node, hour_ms), over_us in sorted(excess_us.items()):
        movable_us = min(over_us, spread.held_us(node, hour_ms))
        for other in sorted(spread.joined_nodes(node, hour_ms) - {node}):
            moved_us = int(min(movable_us, room_us[other, hour_ms]))
            room_us[other, hour_ms] -= moved_us
            movable_us, over_us = movable_us - moved_us, over_us - moved_us
        if over_us > _HANDOVER_US:
            left_us[node, hour_ms] = over_us
    return left_us


def _find_excess_in_cluster(scope: Scope, cluster_id: int) -> Excess:
    room_us: dict[int, int] = defaultdict(int)
    table_us: dict[int, int] = {}
    hours_with_cards = set()
    for row in _sum_by_node_and_hour(scope, cluster_id):
        node, hour_ms = row["node"], row["hour_ms"]
        declared = _count_declared(scope, cluster_id, node, hour_ms)
        # Declared GPUs are added below, whether or not their node has any usage.
        room_us[hour_ms] += max(max(row["cards"], declared) * HOUR_US - row["held_us"], 0) - declared * HOUR_US
        if row["cards"]:
            hours_with_cards.add(hour_ms)
        if row["table_us"]:
            table_us[hour_ms] = row["table_us"]
    excess_us: dict[tuple[str | None, int], int] = {}
    for hour_ms, held_us in table_us.items():
        by_node = scope.inventory(cluster_id, hour_ms).by_node
        declared = sum(entry.gpus_per_node for entries in by_node.values() for entry in entries)
        over_us = held_us - room_us[hour_ms] - declared * HOUR_US
        if (declared or hour_ms in hours_with_cards) and over_us > _HANDOVER_US:
            excess_us[None, hour_ms] = over_us
    return excess_us


def _sum_by_node_and_hour(scope: Scope, cluster_id: int, wanted: Collection[NodeHour] = ()) -> list[dict[str, Any]]:
    """Sums the wanted hours of nodes or, if none is given, every node in the hours that have rows of a job table."""
    chosen = "WHERE hour_ms IN (SELECT hour_ms FROM usage WHERE scheduler = 'table')"
    if wanted:
        chosen = "SEMI JOIN wanted USING (node, hour_ms)"
    return scope.usage(cluster_id).rows(
        f"""
        SELECT node, hour_ms, count(DISTINCT gpu) AS cards,
               sum(if(scheduler = 'table', time_us, 0))::BIGINT AS table_us,
               sum(if(status = 'held' AND scheduler != 'table', time_us, 0))::BIGINT AS held_us
        FROM usage {chosen} GROUP BY ALL
        """,
        {"wanted": _tabulate(wanted)} if wanted else None,
    )


def _tabulate(node_hours: Collection[NodeHour]) -> pa.Table:
    return pa.table(list(zip(*node_hours, strict=True)), names=["node", "hour_ms"])


def _count_declared(scope: Scope, cluster_id: int, node: str | None, at_ms: int) -> int:
    return (node and scope.inventory(cluster_id, at_ms).gpus_on(node, "")) or 0


def _divide_among_holders(scope: Scope, cluster_id: int, cause: Cause, excess_us: Excess) -> Iterator[Doubt]:
    """Yields a doubt for each holder on an overbooked node, in proportion to the time that it held.

    Nothing says which holding is the wrong one, so each bears its part of an hour's excess.
    """
    if not excess_us:
        return
    nodes, hours_ms = zip(*excess_us, strict=True)
    excess = pa.table({"place": pa.array(nodes, pa.string()), "hour_ms": hours_ms, "excess_us": [*excess_us.values()]})
    for row in scope.usage_within(cluster_id, [(hour_ms, hour_ms + HOUR_MS) for hour_ms in hours_ms]).rows(
        f"""
        SELECT node, gpu_model, {", ".join(WORKLOAD_COLUMNS)}, round(sum(own_us))::BIGINT AS time_us,
               min(hour_ms) AS first_hour_ms, max(hour_ms) AS last_hour_ms
        FROM (SELECT *, excess_us * (time_us / sum(time_us) OVER (PARTITION BY node, hour_ms)) AS own_us
              FROM usage JOIN excess USING (hour_ms) WHERE status = 'held' AND node IS NOT DISTINCT FROM place)
        GROUP BY ALL
        """,
        {"excess": excess},
    ):
        if during := scope.clip(row["first_hour_ms"], row["last_hour_ms"] + HOUR_MS):
            place = scope.clusters[cluster_id], row["node"]
            yield Doubt(cause, *place, during, row["time_us"], workload_in(row), row["gpu_model"] or "", is_billed=True)
