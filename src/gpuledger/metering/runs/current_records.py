"""Decides which of several records of a run is the current one (rule 6)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import BEGINNING_MS, DAY_MS, FOREVER_MS, MINUTE_MS, Interval
from gpuledger.metering.runs.run_records import ORDER, codes, has_doubt, held_intervals, ints, lives
from gpuledger.model.readings import Ints, Mask
from gpuledger.model.runs import OPTIONAL_COLUMNS, RunDoubt, with_values

# These columns say how a job table's row was ingested, and not what its job did.
_PROVENANCE_COLUMNS = [ORDER, "doubts", "listed_from_ms", "listed_until_ms"]


def merge_records(current: pa.Table, new: pa.Table) -> pa.Table:
    """Returns the current records of a job file after a further ingest (rule 6).

    A finished record beats a running one, and one that is further along beats one that is less far. Then one that
    says which GPUs the job got beats one that does not, as does one that names its account, and then the later ingest
    wins. Where the winner's source lacks an optional column, the best record that has the column supplies it.
    """
    records = pa.concat_tables([current, new])
    if not len(records):
        return records
    is_table = bool(records["table"][0].as_py())
    records = records if is_table else separate_resized_runs(records)
    job = codes(records["raw_id"])[0]
    start, end, order = ints(records, "start_ms"), ints(records, "end_ms"), ints(records, ORDER)
    finished, submitted = ints(records, "finished"), ints(records, "submitted_ms")
    progress = end + ints(records, "suspended_ms") + (ints(records, "eligible_ms") > 0) - ints(records, "tasks")
    progress = np.where(finished, 0, progress)
    # A record of format 1 may have been read from an empty AllocTRES, so a new read of that row must replace it.
    may_be_a_request = has_doubt(records, RunDoubt.REQUESTED_ONLY | RunDoubt.NOT_RECORDED)
    certainty = np.select([has_doubt(records, RunDoubt.NO_RESOURCES), may_be_a_request], [0, 1], 2)
    if is_table:
        keep = _rows_not_replaced(records, job, np.arange(len(records)) >= len(current))
    else:
        # Output that was saved without the Account column is no correction of the account.
        certainty = 2 * certainty + pc.not_equal(records["account"].fill_null(""), "").to_numpy()
        # A job that has not started is known by its submission, and has left the queue if that has a run.
        submission = np.unique(job * 2**42 + submitted, return_inverse=True)[1]
        keep = (start > 0) | (np.bincount(submission, start > 0)[submission] == 0)
    # Each size of a resized job has its own Submit, though Slurm may give the last one the Start of the first.
    began = np.where(start > 0, np.maximum(start, submitted), -submitted)
    choice = _Choice(records)
    choice.narrow((job, began), (end, order, certainty, progress, finished, keep))
    choice.keep(keep)
    # Another record of the same run may come from output that has no Submit.
    if ((began > start) & (start > 0))[choice.best].any():
        began = np.where(start > 0, start, -submitted)
        choice.narrow((job, began), (end, order, certainty, finished))
    # Output with no JobIDRaw knows an array's task only by the id that users know.
    has_raw = pc.not_equal(records["job"], records["raw_id"]).to_numpy()
    if has_raw.any():
        choice.narrow((codes(records["job"])[0], began), (order, has_raw, certainty, progress, finished))
    return _flag_duplicates(choice.records())


class _Choice:
    """The records that are still candidates, each with the record that supplies each of its optional columns."""

    def __init__(self, records: pa.Table) -> None:
        self._records = records
        self.best: Ints = np.arange(len(records))
        partly_known = (name for name in OPTIONAL_COLUMNS if 0 < records[name].null_count < len(records))
        self._suppliers = dict.fromkeys(partly_known, self.best)

    def narrow(self, identity: tuple[Ints, ...], ranks: tuple[Ints | Mask, ...]) -> None:
        """Keeps the candidate that ranks highest for each identity. Each array has a value for every record."""
        identity, ranks = tuple(own[self.best] for own in identity), tuple(own[self.best] for own in ranks)
        for name, suppliers in self._suppliers.items():
            has_value = self._records[name].is_valid().to_numpy()[suppliers]
            self._suppliers[name] = suppliers[_pick_best(identity, (*ranks, has_value))]
        self.best = self.best[_pick_best(identity, ranks)]

    def keep(self, wanted: Mask) -> None:
        kept = wanted[self.best]
        self.best = self.best[kept]
        self._suppliers = {name: suppliers[kept] for name, suppliers in self._suppliers.items()}

    def records(self) -> pa.Table:
        order = np.argsort(self.best)
        supplied = {name: self._records[name].take(suppliers[order]) for name, suppliers in self._suppliers.items()}
        return with_values(self._records.take(self.best[order]), **supplied)


def in_order_of_ingests(records: pa.Table) -> Iterator[pa.Table]:
    """Yields the records in the parts to merge in turn.

    Slurm's records can be merged all at once. A table corrects what was there before it, so each ingest is a part.
    """
    if pc.all(pc.equal(records["table"], ""), min_count=0).as_py():
        yield records
    else:
        order = ints(records, ORDER)
        yield from (records.filter(order == ingest_id) for ingest_id in np.unique(order).tolist())


def replay(records: pa.Table) -> pa.Table:
    """Returns the current records that a job file has after all of these records were ingested."""
    current = records.slice(0, 0)
    for part in in_order_of_ingests(records):
        current = merge_records(current, part)
    return current


def _pick_best(identity: tuple[Ints, ...], ranks: tuple[Ints | Mask, ...]) -> Ints:
    """Returns, for each distinct identity, the index of the record that ranks highest. The last rank counts most."""
    order = np.lexsort((*ranks, *identity))
    differs = np.any([np.diff(column[order]) != 0 for column in identity], axis=0)
    highest: Ints = order[np.append(differs, True)]
    return highest


def separate_resized_runs(records: pa.Table) -> pa.Table:
    """Makes each size of a resized job start where the one before it ends (rule 8).

    Slurm closes a record as RESIZING and opens another. When the job completes, that other record can get the Start
    of the whole job, so that the two overlap.
    """
    closed = pc.equal(records["state"], "RESIZING").to_numpy()
    if not closed.any():
        return records
    job, start, submitted = codes(records["raw_id"])[0], ints(records, "start_ms"), ints(records, "submitted_ms")
    left = ints(records, "end_ms") + ints(records, "suspended_ms")
    resizes: dict[int, list[int]] = {}
    for index in np.flatnonzero(closed & (start > 0)).tolist():
        resizes.setdefault(int(job[index]), []).append(int(left[index]))
    new_start = start.copy()
    for index in np.flatnonzero(np.isin(job, list(resizes)) & (start > 0)).tolist():
        # A record is not cut by its own resize, but two resizes can fall in one second.
        is_own = closed[index] and submitted[index] != left[index]
        last_ms = left[index] - 1 if is_own else left[index]
        new_start[index] = max([start[index], *(at for at in resizes[job[index]] if at <= last_ms)])
    moved = new_start > start
    return with_values(
        records,
        start_ms=pc.if_else(moved, new_start, records["start_ms"]),
        end_ms=pc.if_else(moved, np.maximum(new_start, ints(records, "end_ms")), records["end_ms"]),
        suspended_ms=pc.if_else(moved, left - np.maximum(new_start, ints(records, "end_ms")), records["suspended_ms"]),
    )


def _rows_not_replaced(records: pa.Table, job: Ints, is_new: Mask) -> Mask:
    """Marks the rows of a job table that stay when new rows are ingested.

    A correction may move a job in time, so a table replaces the stored rows of each job that it lists. A table that was
    given a period replaces only the rows in that period. Two rows with one start are both kept here, since they are of
    one run, and the better record is chosen afterwards.
    """
    start = ints(records, "start_ms")
    is_waiting = (start == 0) & (ints(records, "finished") == 0)
    listed_from, listed_until = _periods_listed(records)
    first_ms, after_ms = lives(records)
    newest = np.argmax(is_new)
    is_old = ~is_new & (first_ms < listed_until[newest]) & (listed_from[newest] < after_ms)

    def of_jobs_with(rows: Mask) -> Mask:
        return np.bincount(job, rows)[job] > 0

    # A table in which a job only waits was saved before one in which it ran.
    is_stale = of_jobs_with(is_old & ~is_waiting) & ~of_jobs_with(is_new & ~is_waiting)
    run = job * 2**42 + start
    is_replaced = is_old & of_jobs_with(is_new) & ((start == 0) | ~np.isin(run, run[is_new]))
    keep: Mask = np.where(is_stale, ~is_new, ~is_replaced)
    return keep


def _periods_listed(rows: pa.Table) -> tuple[Ints, Ints]:
    return ints(rows, "listed_from_ms", BEGINNING_MS), ints(rows, "listed_until_ms", FOREVER_MS)


def changed_table_jobs(stored: pa.Table, new: pa.Table) -> list[str]:
    """Returns the jobs whose stored rows a table would change, other than by a job's starting or finishing."""
    new = new.filter(~_is_stored_as_it_is(stored, new))
    old_jobs, new_jobs = _rows_by_job(stored, new), _rows_by_job(new, stored)
    changed = []
    for job, new_rows in new_jobs.items():
        old, rows = _within_periods(old_jobs[job], new_rows), _within_periods(new_rows, old_jobs[job])
        if old and (len(old) != len(rows) or any(map(_contradicts, old, rows))):
            changed.append(job)
    return changed


def _is_stored_as_it_is(stored: pa.Table, new: pa.Table) -> Mask:
    """Marks the rows that are their job's only one on both sides, and equal. Most rows of a newer export are such."""
    if not len(stored):
        return np.zeros(len(new), bool)
    job = codes(pa.chunked_array([*stored["job"].chunks, *new["job"].chunks]))[0]
    old_job, new_job = job[: len(stored)], job[len(stored) :]
    old_rows, new_rows = (np.bincount(own, minlength=len(job))[new_job] for own in (old_job, new_job))
    is_same: Mask = (old_rows == 1) & (new_rows == 1)
    position = np.zeros(len(job), np.int64)
    position[old_job] = np.arange(len(stored))
    for name in new.drop_columns(_PROVENANCE_COLUMNS).column_names:
        old = stored[name].take(position[new_job])
        is_same &= pc.coalesce(pc.equal(old, new[name]), pc.and_(old.is_null(), new[name].is_null())).to_numpy()
    return is_same


class _Row(NamedTuple):
    """A table's row, with the life of its job and the period that its table was given."""

    values: dict[str, Any]
    life: Interval
    listed: Interval


def _rows_by_job(rows: pa.Table, others: pa.Table) -> dict[str, list[_Row]]:
    """Returns the rows of the jobs that `others` has too, in the order of their starts."""
    rows = rows.filter(pc.is_in(rows["job"], others["job"])).sort_by("start_ms")
    lived, listed = (
        zip(*(edge.tolist() for edge in edges), strict=True) for edges in (lives(rows), _periods_listed(rows))
    )
    by_job: dict[str, list[_Row]] = {}
    for row in map(_Row, rows.drop_columns(_PROVENANCE_COLUMNS).to_pylist(), lived, listed):
        row.values["team"] = row.values["team"].casefold()
        by_job.setdefault(row.values["job"], []).append(row)
    return by_job


def _within_periods(rows: list[_Row], others: list[_Row]) -> list[dict[str, Any]]:
    """Returns the rows of a job that lie in the time for which the other side lists that job's runs."""
    periods = {other.listed for other in others}
    return [row.values for row in rows if any(row.life[0] < end and start < row.life[1] for start, end in periods)]


def _contradicts(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Returns whether two rows of a run disagree. If either is unfinished, only what cannot change is compared."""
    if old["finished"] and new["finished"]:
        return old != new
    keys = ("start_ms", "submitted_ms", "team", "gres")
    return any(old[key] != new[key] for key in keys if old[key] and new[key])


def _flag_duplicates(runs: pa.Table) -> pa.Table:
    """Sets the doubts of the runs that seem to be recorded twice: in two time zones, or with overlapping times."""
    doubts = ints(runs, "doubts") & ~(RunDoubt.IN_TWO_ZONES | RunDoubt.OVERLAPS).value
    duplicates = _find_zone_duplicates(runs)
    doubts[duplicates] |= RunDoubt.IN_TWO_ZONES.value
    doubts[np.setdiff1d(_find_overlapping_runs(runs), duplicates)] |= RunDoubt.OVERLAPS.value
    return with_values(runs, doubts=pa.array(doubts, mask=doubts == 0))


def _find_overlapping_runs(runs: pa.Table) -> Ints:
    """Returns the index of each run that starts within another of its job. Slurm never runs a job twice at once."""
    ingest = ints(runs, ORDER)
    if ingest.min() == ingest.max() or runs["table"][0].as_py():
        return np.zeros(0, np.int64)
    start, end = held_intervals(runs)
    job = codes(runs["raw_id"])[0]
    order = np.flatnonzero((np.bincount(job)[job] > 1) & (start < end))
    order = order[np.lexsort((start[order], job[order]))]
    earlier, later = order[:-1], order[1:]
    overlaps = (job[earlier] == job[later]) & (start[later] + MINUTE_MS < end[earlier])
    found: Ints = later[overlaps & (ingest[earlier] != ingest[later])]
    return found


def _find_zone_duplicates(runs: pa.Table) -> Ints:
    """Finds one run that was read in two time zones, and returns the index of the later of its two records.

    The two records have the same length and the same wait, and are a whole number of quarter hours apart.
    """
    ingest = ints(runs, ORDER)
    if ingest.min() == ingest.max():
        return np.zeros(0, np.int64)
    start, end = held_intervals(runs)
    job, submitted = codes(runs["raw_id"])[0], ints(runs, "submitted_ms")
    # A job's runs of one length come next to each other, whatever lies between them in time.
    order = np.lexsort((start, end - start, job))
    earlier, later = order[:-1], order[1:]
    shift = start[later] - start[earlier]
    is_duplicate = (job[earlier] == job[later]) & (end[later] - end[earlier] == shift) & (start[earlier] < end[earlier])
    is_duplicate &= (shift % (15 * MINUTE_MS) == 0) & (shift < DAY_MS) & (ingest[earlier] != ingest[later])
    is_duplicate &= (
        (submitted[later] - submitted[earlier] == shift) | (submitted[later] == 0) | (submitted[earlier] == 0)
    )
    # A job that is requeued after a round time may well run as long again, but then it ends in another state.
    state = codes(runs["state"])[0]
    is_duplicate &= state[earlier] == state[later]
    found: Ints = later[is_duplicate]
    return found
