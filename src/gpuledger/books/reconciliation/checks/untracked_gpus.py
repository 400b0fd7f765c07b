"""Slurm's records list jobs and do not count their GPUs, so nothing is billed for them."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.runs import make_doubts, read_suspect_runs
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core import times
from gpuledger.core.hostlist import expand
from gpuledger.core.times import DAY_MS, FOREVER_MS, Interval
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.metering.runs.run_records import codes, has_doubt, held_intervals, holding_during, ints
from gpuledger.model.evidence import Kind
from gpuledger.model.readings import Floats, Mask
from gpuledger.model.runs import RunDoubt

_NOT_TRACKED = Cause(
    "doubtful_source",
    "gpus_not_tracked",
    "Slurm's records gave no count of GPUs, so jobs that had some are not billed",
    "Save the records with AllocTRES, and have gres/gpu in AccountingStorageTRES in slurm.conf. Otherwise ingest "
    "telemetry with hpc_job labels. If these jobs had no GPUs, accept this break.",
)
# A file of one quiet day or weekend may name no GPU, although the cluster records them.
_LONGEST_QUIET_MS = 3 * DAY_MS


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in scope.clusters:
        # Where Slurm does not count GPUs, the labels do (rule 7).
        if scope.runs_slurm(cluster_id) and not scope.snapshot.index(cluster_id).has_any(Kind.JOB):
            runs = _find_untracked(scope, cluster_id)
            gpus = _guess_gpus(scope, cluster_id, runs)
            yield from make_doubts(scope, cluster_id, _NOT_TRACKED, runs, is_billed=False, gpus=gpus)


def _find_untracked(scope: Scope, cluster_id: int) -> pa.Table:
    """Returns the runs whose records do not count GPUs.

    Records that do count GPUs mark their time as covered. So a run with no GPUs in time that is not covered must have
    come from the other kind.
    """
    bare = read_suspect_runs(scope, cluster_id, lambda summary: summary.doubts & RunDoubt.NO_RESOURCES)
    found = [bare.filter(has_doubt(bare, RunDoubt.NO_RESOURCES))]
    job_files = JobFiles(scope.snapshot, cluster_id)
    for gap in times.without([(0, FOREVER_MS)], scope.witnesses(cluster_id).saved_records):
        during = scope.clip(*gap)
        if during and (untracked := _time_without_gpus(job_files, gap, during)):
            runs = job_files.select(partial(holding_during, interval=during), during)
            found.append(runs.filter(_lies_within(runs, untracked) & ~has_doubt(runs, RunDoubt.NO_RESOURCES)))
    runs = pa.concat_tables(found)
    return runs.filter(pc.and_(pc.equal(runs["table"], ""), pc.equal(runs["gres"], "")))


def _time_without_gpus(job_files: JobFiles, gap: Interval, during: Interval) -> Interval | None:
    """Returns the part of a gap before any run with GPUs starts in it, if that part has other runs."""
    first_gpus_ms, starts = gap[1], [np.zeros(0, np.int64)]
    for _, runs in job_files.columns(["start_ms", "gres"], during):
        start = ints(runs, "start_ms")
        in_gap = (start > 0) & (gap[0] <= start) & (start < gap[1])
        if in_gap.any():
            has_gpus = pc.not_equal(runs["gres"].cast(pa.string()), "").to_numpy()
            first_gpus_ms = int(start[in_gap & has_gpus & (start >= during[0])].min(initial=first_gpus_ms))
            starts.append(start[in_gap & ~has_gpus])
    others = np.concatenate(starts)
    others = others[others < first_gpus_ms]
    if not len(others) or (gap[0] and others.max() - gap[0] < _LONGEST_QUIET_MS):
        return None
    return gap[0], first_gpus_ms


def _lies_within(runs: pa.Table, interval: Interval) -> Mask:
    start, end = held_intervals(runs)
    return (interval[0] <= start) & (end <= interval[1])


def _guess_gpus(scope: Scope, cluster_id: int, runs: pa.Table) -> Floats:
    """Takes a job to have had one GPU on each of its nodes, except on those that an inventory leaves out."""
    inventory = scope.inventory(cluster_id, scope.during[1] - 1)
    which, hostlists = codes(runs["nodes"])
    counts = [
        sum(not (node and inventory.entries) or bool(inventory.on(node)) for node in expand(hostlist) or [""])
        for hostlist in hostlists
    ]
    return np.array(counts, float)[which]
