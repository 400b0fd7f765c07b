"""A run's own record leaves its bill in doubt."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.billing.rules.models import weighting_of
from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.runs import make_doubts, read_suspect_runs
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.times import DAY_MS, HOUR_MS, LATEST_MS
from gpuledger.metering.runs.run_records import has_doubt, held_intervals, ints, is_runaway
from gpuledger.model.runs import RunDoubt

_REQUESTED_ONLY = Cause(
    "doubtful_source",
    "requested_gpus_only",
    "jobs are billed for the GPUs that they asked for, because their records do not say which they got",
    "Ingest that time again, from `gpuledger ingest sacct` or from a file saved with AllocTRES.",
)
_AMBIGUOUS_SCALE = Cause(
    "doubtful_source",
    "ambiguous_scale",
    "a job table's header gave utilization in percent, although no value is over 1",
    "If 1 means 100%, take % off the header. Otherwise write % in each cell. Then ingest the table with --replace.",
)
_RUNAWAY = Cause(
    "doubtful_source",
    "runaway_job",
    "Slurm still had jobs open over a day past their time limit, and each is billed up to that limit",
    "Close them with `sacctmgr show runawayjobs`, and ingest their time again.",
)
_PAST_LIMIT = Cause(
    "doubtful_source",
    "past_time_limit",
    "jobs are billed for over a day more than their time limit, as if Slurm lost them and closed them much later",
    "Look up their real ends in slurmd's log. Correct End and Elapsed in saved sacct output and ingest that, or give a "
    "credit and accept this break. If OverTimeLimit let them run, accept it.",
)
_LEFT_OPEN = Cause(
    "doubtful_source",
    "job_left_open",
    "jobs that were running when they were last read are missing from Slurm's later records",
    "Ingest the time in which they ended, from `gpuledger ingest sacct` or from a file with every user's jobs.",
)
_NO_END = Cause(
    "doubtful_source",
    "open_ended_job",
    "rows of a job table had no end, or one that was still to come when the table was read",
    "Ingest the table again once it has their ends. If they are still running, say RUNNING in a `state` column.",
)
_CUT_AT_NOW = Cause(
    "doubtful_source",
    "records_in_future",
    "Slurm's records had times that were still to come when they were read",
    "Check this machine's clock and the file's --timezone. Retract that ingest, and repeat it.",
)
# A running job is counted up to the moment of its own record, which may be a little before the end of that ingest.
_READ_TOGETHER_MS = HOUR_MS
# A run that was left open last month may have gone on into this one. An older one had its break in an earlier month.
_LOOK_BACK_MS = 31 * DAY_MS


def check(scope: Scope) -> Iterator[Doubt]:
    wanted = RunDoubt.REQUESTED_ONLY | RunDoubt.PAST_LIMIT
    if weighting_of(scope.terms):
        # Under held billing, utilization changes no bill.
        wanted |= RunDoubt.AMBIGUOUS_SCALE
    for cluster_id in scope.clusters:
        runs = read_suspect_runs(scope, cluster_id, lambda summary: summary.doubts & wanted)
        for doubt, cause in ((RunDoubt.REQUESTED_ONLY, _REQUESTED_ONLY), (RunDoubt.AMBIGUOUS_SCALE, _AMBIGUOUS_SCALE)):
            own = runs.filter(has_doubt(runs, doubt & wanted))
            yield from make_doubts(scope, cluster_id, cause, own, is_billed=True)
        late = runs.filter(has_doubt(runs, RunDoubt.PAST_LIMIT))
        past_limit = ints(late, "start_ms") + ints(late, "time_limit_ms"), ints(late, "end_ms")
        yield from make_doubts(scope, cluster_id, _PAST_LIMIT, late, is_billed=True, times_ms=past_limit)
        runs = read_suspect_runs(
            scope, cluster_id, lambda summary: summary.has_open_runs, since_ms=scope.during[0] - _LOOK_BACK_MS
        )
        runs = runs.filter(pc.invert(runs["finished"]))
        in_slurm = pc.equal(runs["table"], "")
        yield from _check_open_runs(scope, cluster_id, runs.filter(in_slurm))
        yield from _check_open_rows(scope, cluster_id, runs.filter(pc.invert(in_slurm)))


def _check_open_runs(scope: Scope, cluster_id: int, runs: pa.Table) -> Iterator[Doubt]:
    if not len(runs):
        return
    runaway, was_cut = is_runaway(runs), has_doubt(runs, RunDoubt.CUT_AT_NOW)
    yield from make_doubts(scope, cluster_id, _RUNAWAY, runs.filter(runaway), is_billed=True)
    yield from _doubt_what_follows(scope, cluster_id, _CUT_AT_NOW, runs.filter(was_cut), LATEST_MS)
    # Where the records simply stop, the check for silent sources raises the doubt.
    covered = scope.witnesses(cluster_id).saved_records
    covered_until_ms = covered[-1][1] if covered else 0
    last_read_ms = ints(runs, "end_ms") + ints(runs, "suspended_ms")
    left_open = ~runaway & ~was_cut & (last_read_ms + _READ_TOGETHER_MS < min(covered_until_ms, scope.now_ms))
    yield from _doubt_what_follows(scope, cluster_id, _LEFT_OPEN, runs.filter(left_open), covered_until_ms)


def _check_open_rows(scope: Scope, cluster_id: int, rows: pa.Table) -> Iterator[Doubt]:
    """Yields doubts for the rows of a job table that have no end.

    Such a job may have ended at any time since its start, or may be running still.
    """
    if not len(rows):
        return
    yield from make_doubts(scope, cluster_id, _NO_END, rows.filter(has_doubt(rows, RunDoubt.NO_END)), is_billed=True)
    # With no period, the time after the last record puts nothing at stake.
    until_ms = scope.period_end_ms or int(ints(rows, "end_ms").max())
    yield from _doubt_what_follows(scope, cluster_id, _NO_END, rows, until_ms)


def _doubt_what_follows(scope: Scope, cluster_id: int, cause: Cause, runs: pa.Table, until_ms: int) -> Iterator[Doubt]:
    """Yields the time from where each run is billed to, as far as its time limit lets it go."""
    start, end = held_intervals(runs)
    longest = np.minimum(start + ints(runs, "time_limit_ms", LATEST_MS), until_ms)
    return make_doubts(scope, cluster_id, cause, runs, is_billed=False, times_ms=(end, longest))
