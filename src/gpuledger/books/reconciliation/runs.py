"""Lets the checks find the few doubtful ones among a month's Slurm runs and table rows, and turn them into doubts."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.hostlist import expand
from gpuledger.ledger.query.jobs import JobFiles, JobFileSummary
from gpuledger.metering.runs.run_records import codes, held_intervals, workloads_of
from gpuledger.model.hardware import slice_share
from gpuledger.model.readings import Floats, Ints
from gpuledger.model.runs import RUN_SCHEMA, gres_in, profile_of, without_profile

# Each doubt is priced by itself. Past this many runs, those with the same payer and place become one doubt.
_MOST_RUNS_APART = 1000
_PAYER_COLUMNS = ["table", "account", "team", "user", "partition", "qos", "gres"]


def read_suspect_runs(
    scope: Scope, cluster_id: int, is_suspect: Callable[[JobFileSummary], object], since_ms: int | None = None
) -> pa.Table:
    """Returns the started runs in those job files of the scope whose summary gives a reason to read them."""
    job_files = JobFiles(scope.snapshot, cluster_id)
    during = scope.during[0] if since_ms is None else since_ms, scope.during[1]
    parts = [job_files.whole(entry) for entry, summary in job_files.summaries(during) if is_suspect(summary)]
    runs = pa.concat_tables([RUN_SCHEMA.empty_table(), *parts])
    return runs.filter(runs["start_ms"].is_valid())


def count_gpus(runs: pa.Table) -> Floats:
    """Returns the cards that each run holds. Shards and MPS units are left out."""
    which, texts = codes(runs["gres"])
    counts = [sum(count * _share_of(name) for kind, name, count in gres_in(text) if kind == "gpu") for text in texts]
    return np.array(counts, float)[which]


def _share_of(gres_type: str) -> float:
    return slice_share(profile_of(gres_type), without_profile(gres_type)) if profile_of(gres_type) else 1.0


def make_doubts(
    scope: Scope,
    cluster_id: int,
    cause: Cause,
    runs: pa.Table,
    *,
    is_billed: bool,
    gpus: Floats | None = None,
    times_ms: tuple[Ints, Ints] | None = None,
    by_node: bool = False,
) -> Iterator[Doubt]:
    """Yields doubts about the runs' time in the scope. By default that is all that they hold.

    With `by_node`, each doubt is placed on the first node of its run.
    """
    if not len(runs):
        return
    start, end = times_ms or held_intervals(runs)
    start, end = np.maximum(start, scope.during[0]), np.minimum(end, min(scope.during[1], scope.now_ms))
    time_us = np.rint((count_gpus(runs) if gpus is None else gpus) * (end - start) * 1000).astype(np.int64)
    rows = np.flatnonzero((start < end) & (time_us > 0))
    rows = rows[np.argsort(-time_us[rows], kind="stable")]
    hostlist, hostlists = codes(runs["nodes"])
    first_nodes = pa.array([next(iter(expand(one)), None) if by_node else None for one in hostlists], pa.string())
    stakes = runs.select(_PAYER_COLUMNS).take(rows)
    stakes = stakes.append_column("node", first_nodes.take(hostlist[rows]))
    # The costliest runs each have a group of their own, so that a break can name them.
    group_numbers = np.minimum(np.arange(len(rows)), _MOST_RUNS_APART)
    numbers = {"group": group_numbers, "row": rows, "start": start[rows], "end": end[rows], "time_us": time_us[rows]}
    for name, values in numbers.items():
        stakes = stakes.append_column(name, pa.array(values))
    sums = [("row", "first"), ("start", "min"), ("end", "max"), ("time_us", "sum")]
    groups = stakes.group_by(["group", "node", *_PAYER_COLUMNS], use_threads=False).aggregate(sums)
    for group, workload in zip(groups.to_pylist(), workloads_of(runs.take(groups["row_first"])), strict=True):
        gpu_model = next((without_profile(name) for _, name, _ in gres_in(group["gres"])), "")
        during = group["start_min"], group["end_max"]
        place = scope.clusters[cluster_id], group["node"]
        yield Doubt(cause, *place, during, group["time_us_sum"], workload, gpu_model, is_billed)
