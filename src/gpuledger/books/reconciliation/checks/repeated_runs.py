"""One run is in a cluster's records twice: in two time zones, under two ids, or in two tables."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.runs import count_gpus, make_doubts, read_suspect_runs
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.times import MINUTE_MS
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.metering.runs.run_records import ORDER, codes, has_doubt, ints
from gpuledger.model.evidence import DEFAULT_CLUSTER
from gpuledger.model.readings import Ints, Mask
from gpuledger.model.runs import RunDoubt

_IN_TWO_ZONES = Cause(
    "counted_twice",
    "run_in_two_zones",
    "runs were in the ledger twice, a whole number of quarter hours apart, as if one source was read in the wrong zone",
    "Retract the wrong ingest (`gpuledger ingests`), and repeat it with --timezone.",
)
_OVERLAPS = Cause(
    "counted_twice",
    "runs_overlap",
    "two ingests had one job running at the same time with different starts, and both are billed",
    "Retract the wrong ingest (`gpuledger ingests`). Save it again without --truncate, and check its --timezone.",
)
_REPEATED_ROWS = Cause(
    "counted_twice",
    "rows_repeated",
    "rows of a job table repeated runs that another ingest has, under other ids or in another table",
    "Retract one of the two ingests (`gpuledger ingests`). If they are different jobs, accept this break.",
)
_IDENTITY = ["job", "start_ms", "end_ms"]


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in scope.clusters:
        runs = read_suspect_runs(
            scope, cluster_id, lambda summary: summary.doubts & (RunDoubt.IN_TWO_ZONES | RunDoubt.OVERLAPS)
        )
        for doubt, cause in ((RunDoubt.IN_TWO_ZONES, _IN_TWO_ZONES), (RunDoubt.OVERLAPS, _OVERLAPS)):
            yield from make_doubts(scope, cluster_id, cause, runs.filter(has_doubt(runs, doubt)), is_billed=True)
        job_files = JobFiles(scope.snapshot, cluster_id)
        if any(summary.is_table for _, summary in job_files.summaries(scope.during)):
            yield from _check_tables(scope, cluster_id, job_files)
            yield from _check_other_clusters(scope, cluster_id)


def _check_other_clusters(scope: Scope, cluster_id: int) -> Iterator[Doubt]:
    """Finds table rows that repeat another cluster's Slurm runs, or the rows of a table that named no cluster."""
    for other_id in sorted(scope.clusters.keys() - {cluster_id}):
        others = JobFiles(scope.snapshot, other_id)
        parts = [
            part
            for entry, part in others.columns(_IDENTITY, scope.during)
            if entry.fingerprint.startswith("slurm:") or scope.clusters[other_id] == DEFAULT_CLUSTER
        ]
        if not parts:
            continue
        runs = pa.concat_tables(parts)
        rows = read_suspect_runs(scope, cluster_id, lambda summary: summary.is_table)
        runs = runs.filter(pc.is_in(runs["job"], rows["job"]))
        if len(runs):
            both = pa.concat_tables([rows.select(_IDENTITY), runs.select(_IDENTITY)])
            # A spreadsheet drops the seconds.
            same = _group(codes(both["job"])[0], ints(both, "start_ms") // MINUTE_MS, ints(both, "end_ms") // MINUTE_MS)
            repeated = rows.filter(np.isin(same[: len(rows)], same[len(rows) :]))
            yield from make_doubts(scope, cluster_id, _REPEATED_ROWS, repeated, is_billed=True)


def _check_tables(scope: Scope, cluster_id: int, job_files: JobFiles) -> Iterator[Doubt]:
    """Finds rows that repeat another ingest's.

    Only times are read at first, since few rows share both start and end.
    """
    parts = list(job_files.columns(["start_ms", "end_ms", ORDER], scope.during))
    times = pa.concat_tables([part for _, part in parts])
    start, end, ingest = (ints(times, column) for column in ("start_ms", "end_ms", ORDER))
    rows = np.flatnonzero((start > 0) & (start < end) & (start < scope.during[1]) & (end > scope.during[0]))
    if not len(rows) or ingest[rows].min() == ingest[rows].max():
        return
    rows_of_ingests = np.bincount(ingest[rows])
    # Two different pairs of times seldom give one key, and a row that is taken by chance is only looked at in vain.
    same_times = np.unique(start[rows] * 1_000_003 + end[rows], return_inverse=True)[1]
    rows = rows[np.isin(same_times, same_times[ingest[rows] != _first_ingest(same_times, ingest[rows])])]
    if len(rows):
        runs = pa.concat_tables([job_files.whole(entry) for entry, _ in parts]).take(rows)
        repeated = _find_repeats(runs, ingest[rows], rows_of_ingests)
        yield from make_doubts(scope, cluster_id, _REPEATED_ROWS, runs.filter(repeated), is_billed=True)


def _find_repeats(runs: pa.Table, ingest: Ints, rows_of_ingests: Ints) -> Mask:
    """Marks the runs that repeat one of an earlier ingest. The tasks of a sweep are alike too, but have other ids."""
    gpus = np.rint(count_gpus(runs) * 1000).astype(np.int64)
    held = _group(ints(runs, "start_ms"), ints(runs, "end_ms"), gpus)
    in_slurm = pc.equal(runs["table"], "").to_numpy()
    team = codes(pc.utf8_lower(runs["team"]))[0]
    # 1041, 1041.0, 01041 and J-1041 all come to 1041.
    digits = pc.replace_substring_regex(runs["job"], r"[.,]0+$", "")
    digits = pc.replace_substring_regex(pc.replace_substring_regex(digits, r"^\D+(\d)", r"\1"), r"^0+", "")
    same_job = _group(held, codes(digits)[0])
    repeated: Mask = ~in_slurm & (ingest != _first_ingest(_group(same_job, team), ingest))
    # Slurm's records have no team, and a table's row is the repeat whichever came first.
    repeated |= ~in_slurm & np.isin(same_job, same_job[in_slurm])
    # With quite other ids, an export is a repeat if most of it, or most of the earlier one, is in both.
    alike = _group(held, team, codes(runs["user"])[0])
    first = _first_ingest(alike, ingest)
    is_later = (ingest != first) & ~in_slurm & ~np.isin(alike, alike[in_slurm])
    for earlier, later in set(zip(first[is_later].tolist(), ingest[is_later].tolist(), strict=True)):
        own = is_later & (first == earlier) & (ingest == later)
        is_most = 2 * own.sum() > min(rows_of_ingests[earlier], rows_of_ingests[later])
        if is_most and len(np.unique(alike[own])) > 1:
            repeated |= own
    return repeated


def _group(*columns: Ints) -> Ints:
    """Numbers the distinct combinations of the columns' values."""
    order = np.lexsort(columns)
    begins = np.any([np.diff(column[order]) != 0 for column in columns], axis=0)
    numbers = np.zeros(len(order), np.int64)
    numbers[order[1:]] = np.cumsum(begins)
    return numbers


def _first_ingest(group: Ints, ingest: Ints) -> Ints:
    """Returns for each row the earliest ingest in its group."""
    first = np.full(group.max() + 1, ingest.max())
    np.minimum.at(first, group, ingest)
    return first[group]
