"""The source that bills a cluster stops while something is there to bill.

What could have been held in the silence is the size of each node, less the time that other evidence accounts for.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from gpuledger.books.reconciliation.doubts import WORKLOAD_COLUMNS, Cause, Doubt, workload_in
from gpuledger.books.reconciliation.minutes import MINUTE_US, TIME_IN_MASK, tabulate_masks
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.books.reconciliation.silences import Silence, Source, find_servers_read
from gpuledger.books.reconciliation.stops import Stop, find_stops
from gpuledger.core import times
from gpuledger.core.source_names import ingest_command
from gpuledger.core.times import MINUTE_MS, Interval
from gpuledger.ledger.query.rollups import UNOWNED
from gpuledger.model.usage import Status, Workload

# Usage is compared with a silence minute by minute, which can be off by a minute at each end.
_ROUNDING_US = 2 * MINUTE_US
_HAPPENED = {
    Source.KUBE_STATE_METRICS: "kube-state-metrics or a shard of it was silent, after showing GPU nodes or pods",
    Source.SACCT: "Slurm's records are missing, and jobs were still running at the end of the last ones",
    Source.EXPORTERS: "the GPU exporters were silent, and no scheduler's records stand in for them",
}


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in scope.clusters:
        stops = find_stops(scope, cluster_id)
        accounted = _read_usage(scope, cluster_id, [stop.silence.during for stop in stops])
        for number, stop in enumerate(stops):
            yield from _find_doubts(scope, cluster_id, stop, accounted[number])


def _read_usage(scope: Scope, cluster_id: int, intervals: Sequence[Interval]) -> dict[int, list[dict[str, Any]]]:
    """Returns the usage within each interval, by the interval's number.

    Free time is left out while a label names a workload whose record has stopped, as that may well have gone on. Where
    the card worked, `busy_without_holder` already has that time at stake.
    """
    by_number: dict[int, list[dict[str, Any]]] = defaultdict(list)
    if intervals:
        for row in scope.usage_within(cluster_id, intervals).rows(
            f"""
            SELECT number, node, status, {", ".join(WORKLOAD_COLUMNS)},
                   sum(greatest({TIME_IN_MASK} - greatest(disowned_us - {UNOWNED}, 0), 0))::BIGINT AS time_us
            FROM usage JOIN masks USING (hour_ms) WHERE status != 'unknown' GROUP BY ALL
            """,
            {"masks": tabulate_masks(intervals, scope.settings.zone)},
        ):
            by_number[row["number"]].append(row)
    return by_number


def _find_doubts(scope: Scope, cluster_id: int, stop: Stop, usage: Sequence[dict[str, Any]]) -> Iterator[Doubt]:
    silence, cluster = stop.silence, scope.clusters[cluster_id]
    # A card that no label names is known to be free only if its exporter does name those that are held.
    unlabelled = set() if silence.source is Source.EXPORTERS else find_nodes_without_labels(scope, cluster_id)
    accounted_us: Counter[str | None] = Counter()
    held_us: Counter[tuple[str | None, Workload | None]] = Counter()
    for row in usage:
        if row["status"] != Status.FREE or row["node"] not in unlabelled:
            accounted_us[row["node"]] += row["time_us"]
            held_us[row["node"], workload_in(row)] += row["time_us"]
    length_us = (silence.during[1] - silence.during[0]) * 1000
    cause = _describe_cause(scope, cluster_id, silence)
    doubt = Doubt(cause, cluster, None, silence.during, 0, subject=silence.source.name)
    unowned_us: Counter[str] = Counter()
    for name, node in stop.nodes.items():
        missing_us = round(node.gpus * length_us) - accounted_us[name]
        if missing_us <= node.gpus * _ROUNDING_US:
            continue
        for holder, gpus in sorted(node.holders.items()):
            own_us = min(missing_us, round(gpus * length_us) - held_us[name, holder])
            # The holder's share is known only roughly, so one that was billed for most of the silence is not named.
            if own_us > held_us[name, holder]:
                missing_us -= own_us
                yield doubt._replace(time_us=own_us, workload=holder, gpu_model=node.gpu_model)
        unowned_us[node.gpu_model] += missing_us
    yield from (doubt._replace(time_us=time_us, gpu_model=gpu_model) for gpu_model, time_us in unowned_us.items())


def find_nodes_without_labels(scope: Scope, cluster_id: int) -> set[str | None]:
    """Returns the nodes on which labels leave most held time unnamed. If they do in the cluster, that is all nodes."""
    held = (row for row in scope.holder_sums if row["status"] == Status.HELD and row["on_card"])
    in_cluster = [row for row in held if row["cluster_id"] == cluster_id]
    by_node = [row for row in scope.node_sums if row["cluster_id"] == cluster_id]
    if 2 * sum(row["unlabelled_us"] for row in in_cluster) >= sum(row["activity_measured_us"] for row in in_cluster):
        return {row["node"] for row in by_node}
    named_us: Counter[str | None] = Counter()
    unnamed_us: Counter[str | None] = Counter()
    for row in by_node:
        if row["status"] == Status.HELD and row["on_card"]:
            named_us[row["node"]] += row["time_us"] - row["unlabelled_us"]
            unnamed_us[row["node"]] += row["unlabelled_us"]
    # A node that nobody is known to have held has not shown that its exporter names anybody.
    unproven = {row["node"] for row in by_node if unnamed_us[row["node"]] >= named_us[row["node"]]}
    return unproven | _find_nodes_that_hide_pods(scope, cluster_id, by_node)


def _find_nodes_that_hide_pods(scope: Scope, cluster_id: int, node_sums: Sequence[dict[str, Any]]) -> set[str | None]:
    """Returns the nodes with time-sliced cards on which only one of several pods would be named."""
    if not any(row["status"] == Status.HELD and row["shared"] for row in node_sums):
        return set()
    rows = scope.usage(cluster_id).rows("SELECT DISTINCT node, gpu FROM usage WHERE status = 'held' AND shared_us > 0")
    one_name = scope.witnesses(cluster_id).find_cards_without_replica_labels(row["gpu"] for row in rows)
    return {row["node"] for row in rows if row["gpu"] in one_name}


def _describe_cause(scope: Scope, cluster_id: int, silence: Silence) -> Cause:
    start, end = (times.rfc3339(edge - edge % MINUTE_MS, scope.settings.zone) for edge in silence.during)
    witnesses, period = scope.witnesses(cluster_id), f"--from {start} --to {end}"
    if silence.source is Source.SACCT:
        remedy = f"Run `gpuledger ingest sacct {period}`, or ingest a saved file with that period."
    elif servers := find_servers_read(witnesses, silence.during):
        place = ingest_command(servers[0], "")[2]
        remedy = f"{place} had nothing for that time. Ingest it from a replica or a long-term store that has it."
    elif witnesses.servers_read:
        server = max(witnesses.servers_read, key=lambda name: (witnesses.servers_read[name][-1][1], name))
        command = ingest_command(server, scope.snapshot.catalog.given_cluster(server))
        remedy = f"Run `{shlex.join(command)} {period}`."
    else:
        remedy = "Ingest the samples of that time."
    remedy += " If the data is lost, or the cluster was off, accept this break."
    return Cause("missing_data", "silent_source", _HAPPENED[silence.source], remedy)
