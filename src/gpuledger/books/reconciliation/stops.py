"""Finds out what a cluster had at the moment when a source fell silent. If it had nothing, nothing is missing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow.compute as pc

from gpuledger.books.reconciliation.doubts import WORKLOAD_COLUMNS, workload_in
from gpuledger.books.reconciliation.minutes import EACH_MINUTE, GPUS, MINUTE_US, tabulate_masks
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.books.reconciliation.silences import Silence, Source, find_servers_read, find_silences
from gpuledger.core.times import DAY_MS, MINUTE_MS
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.metering.runs.run_records import held_intervals, holding_during, ints, uids
from gpuledger.model.usage import Workload

# Slurm's records show a node only while it has jobs, so its size is the most that it was seen to hold in this time.
_SLURM_LOOK_BACK_MS = 7 * DAY_MS
# That peak is looked for minute by minute, in this many of the node's fullest hours.
_FULLEST_HOURS = 8


@dataclass
class StoppedNode:
    gpus: float = 0
    gpu_model: str = ""
    holders: dict[Workload, float] = field(default_factory=dict)
    """The GPUs of each holding that was still open."""


@dataclass
class Stop:
    """A silence, with the nodes and holders that the cluster had when it began."""

    silence: Silence
    open_runs: set[str]
    """The uids of Slurm's runs that were still open."""
    nodes: dict[str | None, StoppedNode] = field(default_factory=lambda: defaultdict(StoppedNode))


def find_stops(scope: Scope, cluster_id: int) -> list[Stop]:
    """Returns the silences that began while something was there to bill."""
    witnesses = scope.witnesses(cluster_id)
    stops = [Stop(one, _find_open_runs(scope, cluster_id, one)) for one in find_silences(scope, witnesses)]
    stops = [stop for stop in stops if stop.open_runs or stop.silence.source is not Source.SACCT]
    if not stops:
        return []
    _add_sizes(scope, cluster_id, stops)
    _add_holders(scope, cluster_id, stops)
    return [
        stop
        for stop in stops
        if stop.silence.source is not Source.EXPORTERS
        or any(node.holders for node in stop.nodes.values())
        or find_servers_read(witnesses, stop.silence.during)
    ]


def _find_open_runs(scope: Scope, cluster_id: int, silence: Silence) -> set[str]:
    if silence.source is not Source.SACCT:
        return set()
    max_gap_ms = scope.settings.telemetry.max_gap_ms
    near = silence.stopped_ms - max_gap_ms, silence.stopped_ms
    runs = JobFiles(scope.snapshot, cluster_id).select(lambda own: holding_during(own, near), near)
    is_open = (ints(runs, "finished") == 0) | (held_intervals(runs)[1] > silence.stopped_ms + max_gap_ms)
    is_slurm = pc.equal(runs["table"], "").to_numpy()
    return set(uids(runs.filter(is_open & is_slurm)).to_pylist())


def _add_sizes(scope: Scope, cluster_id: int, stops: Sequence[Stop]) -> None:
    look_backs = [
        (stopped_ms - (_SLURM_LOOK_BACK_MS if source is Source.SACCT else MINUTE_MS), stopped_ms)
        for source, stopped_ms, _ in (stop.silence for stop in stops)
    ]
    for row in scope.usage_within(cluster_id, look_backs).rows(
        f"""
        WITH own AS (SELECT * FROM usage JOIN masks USING (hour_ms) WHERE (minutes & mask) != 0),
        hours AS (
            SELECT number, node, hour_ms, min(gpu_model) AS gpu_model, count(DISTINCT gpu) AS cards,
                   sum(time_us) / bit_count(bit_or(minutes)) / {MINUTE_US} AS mean_gpus
            FROM own GROUP BY ALL
        ),
        fullest_hours AS (
            FROM hours WHERE cards = 0
            QUALIFY row_number() OVER (PARTITION BY number, node ORDER BY mean_gpus DESC, hour_ms) <= {_FULLEST_HOURS}
        ),
        peaks AS (
            SELECT number, node, hour_ms, max(gpus) AS peak_gpus
            FROM (SELECT number, node, hour_ms, minute, sum({GPUS}) AS gpus
                  FROM own SEMI JOIN fullest_hours USING (number, node, hour_ms) {EACH_MINUTE} GROUP BY ALL)
            GROUP BY ALL
        )
        SELECT number, node, min(gpu_model) AS gpu_model,
               max(greatest(cards, round(mean_gpus), round(peak_gpus), 1)) AS gpus
        FROM hours LEFT JOIN peaks USING (number, node, hour_ms) GROUP BY ALL
        """,
        {"masks": tabulate_masks(look_backs, scope.settings.zone)},
    ):
        stop = stops[row["number"]]
        declared = scope.inventory(cluster_id, stop.silence.stopped_ms).gpus_on(row["node"] or "", "")
        stop.nodes[row["node"]] = StoppedNode(max(row["gpus"], declared or 0), row["gpu_model"] or "")
    for stop, last_minute in zip(stops, look_backs, strict=True):
        if stop.silence.source is Source.KUBE_STATE_METRICS:
            # All of a node with no exporter could be held.
            with_cards = {row["node"] for row in scope.node_sums if row["cluster_id"] == cluster_id and row["on_card"]}
            for name, gpus in scope.witnesses(cluster_id).count_listed_cards(last_minute).items():
                if name not in with_cards or name not in stop.nodes:
                    stop.nodes[name].gpus = max(stop.nodes[name].gpus, gpus)


def _add_holders(scope: Scope, cluster_id: int, stops: Sequence[Stop]) -> None:
    last_minutes = [(stop.silence.stopped_ms - MINUTE_MS, stop.silence.stopped_ms) for stop in stops]
    for row in scope.usage_within(cluster_id, last_minutes).rows(
        f"""
        SELECT number, node, {", ".join(WORKLOAD_COLUMNS)}, sum(time_us / bit_count(minutes)) / {MINUTE_US} AS gpus
        FROM usage JOIN masks USING (hour_ms) WHERE status = 'held' AND (minutes & mask) != 0 GROUP BY ALL
        """,
        {"masks": tabulate_masks(last_minutes, scope.settings.zone)},
    ):
        stop, holder = stops[row["number"]], workload_in(row)
        if holder and (holder.uid in stop.open_runs if holder.scheduler else stop.silence.source is not Source.SACCT):
            stop.nodes[row["node"]].holders[holder] = row["gpus"]
