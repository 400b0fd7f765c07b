"""Slurm counts units of GPUs, and nothing says what part of a card one of them is."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np
import pyarrow.compute as pc

from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.runs import make_doubts, read_suspect_runs
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core import hostlist, times
from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.ledger.catalog.packed_facts import unpack
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.metering.runs.run_records import codes, held_intervals, holding_during, with_gres
from gpuledger.model.evidence import Kind, Span
from gpuledger.model.runs import gres_in, is_unsized_slice, profile_of

_SHARDS = Cause(
    "unknown_share",
    "gpu_share_unknown",
    "jobs held gres/shard or gres/mps, and are not billed because the part of a GPU that this means is not known",
    "Declare the node under [[inventory]], with shards_per_gpu or mps_per_gpu. `gpuledger inventory` drafts that.",
)
_UNTYPED = Cause(
    "unknown_share",
    "untyped_mig",
    "jobs held GPUs with no type on a node that has MIG slices, so each could be a slice or a whole card",
    "List each of the node's GPU types in AccountingStorageTRES in slurm.conf, as in gres/gpu:1g.10gb. For the past, "
    "ingest the node's telemetry with hpc_job labels, or accept this break.",
)
_UNSIZED = Cause(
    "unknown_share",
    "slice_size_unknown",
    "jobs held GPUs whose type names a MIG slice but not its size, and each is billed as a whole card",
    "Give each type its whole profile in gres.conf and slurm.conf, as in a100_3g.40gb. For the past, write that into "
    "saved sacct output and ingest it again, or accept this break.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in scope.clusters:
        summaries = JobFiles(scope.snapshot, cluster_id).summaries(scope.during)
        gres = {entry for _, summary in summaries if not summary.is_table for entry in summary.gres}
        if any(kind != "gpu" for kind, _ in gres):
            yield from _check_shards(scope, cluster_id)
        if any(kind == "gpu" and is_unsized_slice(name) for kind, name in gres):
            yield from _check_unsized_slices(scope, cluster_id)
        if ("gpu", "") in gres:
            yield from _check_untyped(scope, cluster_id, any(profile_of(name) for _, name in gres))


def _check_shards(scope: Scope, cluster_id: int) -> Iterator[Doubt]:
    runs = read_suspect_runs(scope, cluster_id, lambda summary: any(kind != "gpu" for kind, _ in summary.gres))
    runs = with_gres(holding_during(runs, scope.during), lambda kind, _: kind != "gpu")

    @cache
    def count_undeclared(nodes: str, gres: str, hour_ms: int) -> int:
        inventory = scope.inventory(cluster_id, max(hour_ms, scope.during[0]))
        kinds = {kind for kind, _, _ in gres_in(gres)} - {"gpu"}
        return sum(not all(inventory.units_a_gpu(n, kind) for kind in kinds) for n in hostlist.expand(nodes) or [""])

    hours_ms = (held_intervals(runs)[0] // HOUR_MS * HOUR_MS).tolist()
    # A job's shards on one node are at most one GPU.
    gpus = np.array(list(map(count_undeclared, runs["nodes"].to_pylist(), runs["gres"].to_pylist(), hours_ms)), float)
    yield from make_doubts(scope, cluster_id, _SHARDS, runs, is_billed=False, gpus=gpus, by_node=True)


def _check_unsized_slices(scope: Scope, cluster_id: int) -> Iterator[Doubt]:
    runs = read_suspect_runs(scope, cluster_id, lambda summary: not summary.is_table)
    runs = with_gres(runs, lambda kind, name: kind == "gpu" and is_unsized_slice(name))
    yield from make_doubts(scope, cluster_id, _UNSIZED, runs, is_billed=True, by_node=True)


def _check_untyped(scope: Scope, cluster_id: int, has_typed_slices: bool) -> Iterator[Doubt]:
    settled = _time_settled_on_mig_nodes(scope, cluster_id)
    if not settled and not has_typed_slices:
        return
    runs = holding_during(read_suspect_runs(scope, cluster_id, lambda summary: not summary.is_table), scope.during)
    sliced = with_gres(runs, lambda _, name: bool(profile_of(name)))
    for nodes in pc.unique(sliced["nodes"]).to_pylist():
        # A run on several nodes does not say which of them has the slices.
        if len(names := hostlist.expand(nodes)) == 1:
            settled.setdefault(hostlist.short_name(names[0]), [])
    runs = with_gres(runs, lambda kind, name: (kind, name) == ("gpu", ""))
    which, hostlists = codes(runs["nodes"])
    mig_nodes = [settled.keys() & set(map(hostlist.short_name, hostlist.expand(nodes))) for nodes in hostlists]
    rows, starts, ends, gpus = [], [], [], []
    start, end = held_intervals(runs)
    for row in np.flatnonzero(np.array([bool(own) for own in mig_nodes], bool)[which]).tolist():
        untyped = sum(count for kind, name, count in gres_in(runs["gres"][row].as_py()) if (kind, name) == ("gpu", ""))
        for node in sorted(mig_nodes[which[row]]):
            for from_ms, until_ms in times.without([(int(start[row]), int(end[row]))], settled[node]):
                rows.append(row)
                starts.append(from_ms)
                ends.append(until_ms)
                gpus.append(untyped / hostlist.count(hostlists[which[row]]))
    if rows:
        times_ms = np.array(starts), np.array(ends)
        yield from make_doubts(
            scope,
            cluster_id,
            _UNTYPED,
            runs.take(rows),
            is_billed=True,
            gpus=np.array(gpus),
            times_ms=times_ms,
            by_node=True,
        )


def _time_settled_on_mig_nodes(scope: Scope, cluster_id: int) -> dict[str, list[Interval]]:
    """Returns the nodes on which telemetry shows slices, each with the time in which it also shows what a job had.

    It does so where all of a node's slices are alike, or where labels name the jobs.
    """
    index, max_gap_ms = scope.snapshot.index(cluster_id), scope.settings.telemetry.max_gap_ms
    seen: dict[str, list[Span]] = defaultdict(list)
    # The cards of one node mostly have the very same spans.
    for spans in map(unpack, set(index.packed_of_kind(Kind.CARD).values())):
        for host in {span.get("name") for span in spans if span.fact == "host"}:
            seen[hostlist.short_name(host)] += [span for span in spans if span.fact == "profile"]
    settled = {}
    for node, spans in seen.items():
        spans = [span for span in spans if span.first_ms < scope.during[1] and scope.during[0] <= span.last_ms] or spans
        profiles = {span.get("name") for span in spans}
        if any(profiles):
            is_plain = len(profiles) == 1 or index.has_any(Kind.JOB)
            first_ms, last_ms = min(span.first_ms for span in spans), max(span.last_ms for span in spans)
            settled[node] = [(first_ms - max_gap_ms, last_ms + max_gap_ms)] if is_plain else []
    return settled
