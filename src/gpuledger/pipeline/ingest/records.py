"""Reads and checks scheduler records for an ingest: saved sacct output, job tables, and what Slurm answers (rule 1)."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.errors import SourceError
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.times import BEGINNING_MS, DAY_MS, FOREVER_MS, MINUTE_MS, Interval, within
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.runs.run_records import ints, lives
from gpuledger.model.readings import Batch, Ints
from gpuledger.model.runs import RunDoubt, with_values
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.ingest.record_findings import record_findings
from gpuledger.sources import tables
from gpuledger.sources.formats.detect import may_hold_samples
from gpuledger.sources.run_options import Notes, RecordOptions
from gpuledger.sources.slurm import saved

_CLOCKS_MAY_DIFFER_MS = MINUTE_MS
_LONGEST_REREAD_MS = 31 * DAY_MS
# A file counts as one of another period only if the given period is this long, and this many jobs lie outside it.
_SHORTEST_JUDGED_PERIOD_MS = 7 * DAY_MS
_FEWEST_JOBS_ELSEWHERE = 20


def read_records(stream: IO[bytes], head: bytes, options: RecordOptions, notes: Notes) -> Iterator[Batch] | None:
    """Returns the batches of a file of scheduler records, or None if the file is of another kind."""
    if saved.recognises(head):
        return saved.read(stream, options, notes)
    if not may_hold_samples(head) and tables.recognises(head, options):
        return tables.read(stream, options, notes)
    return None


def where_to_resume(snapshot: Snapshot, cluster: str, read_until_ms: int) -> int:
    """Returns the time from which to read Slurm again: that of the last event in the ledger, if that is earlier.

    Only this machine's clock says how far the last read got. If it was ahead, that read covered time that was still to
    come, and the jobs of that time would never be asked for. The times of events come from Slurm's own clock.
    """
    cluster_id = snapshot.catalog.cluster_ids().get(cluster)
    if cluster_id is None:
        return read_until_ms
    earliest_ms = last_event_ms = read_until_ms - _LONGEST_REREAD_MS
    columns = ["submitted_ms", "start_ms", "end_ms", "finished"]
    for job_file, runs in JobFiles(snapshot, cluster_id).columns(columns, (earliest_ms, FOREVER_MS)):
        if job_file.fingerprint.startswith("slurm:"):
            ended_ms = ints(runs, "end_ms") * ints(runs, "finished")
            events_ms = ints(runs, "submitted_ms"), ints(runs, "start_ms"), ended_ms
            last_event_ms = max(last_event_ms, int(np.max(events_ms)))
    return min(read_until_ms, last_event_ms)


def check_records(
    batches: Iterable[Batch], options: RecordOptions, notes: Notes, settings: Settings, clock: Callable[[], int]
) -> Iterator[Batch]:
    """Yields the batches with only the runs that overlap the period. A run stays whole, but for any time after now.

    After the last batch it raises if rows could not be read, or if the file seems to be of another period.
    """
    found = kept = 0
    any_came = any_went = False
    for batch in batches:
        # Slurm counts a running job up to the moment of its answer, so the clock is read after each batch.
        period, now_ms = options.period or (BEGINNING_MS, FOREVER_MS), clock()
        runs = batch.runs
        if runs is not None and options.period:
            found += len(runs)
            first_ms, after_ms = lives(runs)
            any_came |= _any_well_within(first_ms, period)
            any_went |= _any_well_within(after_ms, period)
            runs = runs.filter((first_ms < period[1]) & (after_ms > period[0]))
        if runs:
            kept += len(runs)
            runs = _cut_at_now(runs, now_ms, notes)
            notes.findings += record_findings(runs, batch.cluster, settings)
        covered = within([batch.covered], [(period[0], min(period[1], now_ms))]) if batch.covered else []
        if not notes.bad_rows or options.skip_bad_rows:
            yield replace(batch, runs=runs, covered=covered[0] if covered else None, skipped_rows=notes.bad_rows)
    notes.settle(options)
    if found and not kept:
        raise SourceError(f"None of the {found:,} jobs in {notes.where} is in that period. Give another, or none.")
    is_long = options.period is not None and options.period[1] - options.period[0] >= _SHORTEST_JUDGED_PERIOD_MS
    if is_long and found - kept > max(kept, _FEWEST_JOBS_ELSEWHERE) and not (any_came and any_went):
        raise SourceError(
            f"{notes.where} seems to be of another period: of its {found:,} jobs, the {kept:,} in that one only run "
            "into it or out of it. Give the period for which it was saved, or none."
        )


def _any_well_within(times_ms: Ints, period: Interval) -> bool:
    """Returns whether any of the times is over a day inside the period.

    The day at each end is left out, since the next month's file may have been saved in another time zone.
    """
    return bool(((period[0] + DAY_MS < times_ms) & (times_ms < period[1] - DAY_MS)).any())


def _cut_at_now(runs: pa.Table, now_ms: int, notes: Notes) -> pa.Table:
    """Ends runs at the present, since nothing is held after now (rule 1).

    A run that was cut is stored as still running, for a later record to complete.
    """
    start, end = ints(runs, "start_ms"), ints(runs, "end_ms")
    ahead = (start > 0) & (end > now_ms)
    if not ahead.any():
        return runs
    if jobs := runs["job"].filter(ahead & (end > now_ms + _CLOCKS_MAY_DIFFER_MS)).to_pylist():
        notes.findings.append(
            Finding(
                "records_in_future",
                "warning",
                notes.where,
                f"The times of {counted(len(jobs), 'job')} ({some_of(jobs)}) reach into the future. "
                "Only what has passed is billed.",
                "If they are bookings, ingest them again once they are over. Otherwise check --timezone and the clock.",
            )
        )
    had_an_end = ahead & (ints(runs, "finished") > 0)
    return with_values(
        runs,
        end_ms=pc.if_else(ahead, np.maximum(start, now_ms), runs["end_ms"]),
        finished=pc.if_else(ahead, False, runs["finished"]),
        state=pc.if_else(had_an_end, "RUNNING", runs["state"]),
        time_limit_ms=pc.if_else(had_an_end, end - start, runs["time_limit_ms"]),
        doubts=pc.if_else(had_an_end, ints(runs, "doubts") | RunDoubt.CUT_AT_NOW.value, runs["doubts"]),
    )
