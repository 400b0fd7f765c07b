"""Answers questions about the records of Slurm runs and table rows.

These are which job file a record belongs in, for how long its run holds (rule 8), and what time a new record changes.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import DAY_MS, LATEST_MS, Interval
from gpuledger.metering.readings.steps import merge_intervals
from gpuledger.model.evidence import SPAN_GAP_MS
from gpuledger.model.readings import Ints, Mask
from gpuledger.model.runs import RunDoubt, gres_in, with_values
from gpuledger.model.usage import Workload

# This column has the id of the ingest that brought a record. A later ingest corrects an earlier one.
ORDER = "ingest_id"
_IDS_PER_JOB_FILE = 2**16
_HOLDER_ATTRIBUTES = ("account", "team", "user", "partition", "qos")
_BILLED = ("table", "job", "raw_id", "start_ms", "user", "account", "team", "partition", "qos", "nodes", "gres")
# This is the state of the entries that `with_suspensions` adds. No record has it, since Slurm's states are in capitals.
SUSPENSION = "suspension"
# A label may name a job for this long before its start and after its end.
LABEL_LAG_MS = SPAN_GAP_MS


def ints(runs: pa.Table, column: str, null: int = 0) -> Ints:
    """Returns a column as an array of integers, with `null` in place of each null."""
    return np.asarray(runs[column].cast(pa.int64()).fill_null(null).to_numpy(), np.int64)


def codes(column: pa.ChunkedArray) -> tuple[Ints, list[str]]:
    """Returns each value's index among the column's distinct values, and those values."""
    encoded = pc.dictionary_encode(column.combine_chunks())
    return encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist()


def slurm_job_file(raw_id: int) -> str:
    return f"slurm:{raw_id // _IDS_PER_JOB_FILE}"


def job_files_for_label(job: str) -> list[str]:
    """Returns the job files that can have the job which a label names.

    An array's tasks get raw ids after the array's own.
    """
    number = job.replace("+", "_").partition("_")[0]
    # As in `split_by_job_file`, only the first digits of an overlong id count.
    return [slurm_job_file(int(number[:15]) + ahead) for ahead in (0, _IDS_PER_JOB_FILE)] if number.isdecimal() else []


def table_job_file(table: str) -> str:
    """Returns the name of the job file that holds all rows of a job table."""
    return f"table:{table}"


def without_removed_rows(runs: pa.Table) -> pa.Table:
    """Leaves out a job table's rows with no GPUs, which is how a job is removed from a cluster."""
    return runs.filter(pc.or_(pc.equal(runs["table"], ""), pc.not_equal(runs["gres"], "")))


def split_by_job_file(runs: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    """Yields the name of each job file with the runs that belong in it.

    All records of a job go in one file. Slurm's ids rise with time, so a file also covers an interval of time.
    """
    for name in pc.unique(runs["table"]).to_pylist():
        own = runs.filter(pc.equal(runs["table"], name))
        if name:
            yield table_job_file(name), own
            continue
        digits = own["raw_id"]
        if not pc.all(pc.ascii_is_decimal(digits)).as_py() or pc.max(pc.binary_length(digits)).as_py() > 15:
            digits = pc.replace_substring_regex(digits, r"(?s)^(\d{0,15}).*", r"0\1")
        numbers = digits.cast(pa.int64()).to_numpy() // _IDS_PER_JOB_FILE
        for number in np.unique(numbers).tolist():
            yield slurm_job_file(number * _IDS_PER_JOB_FILE), own.filter(numbers == number)


def has_doubt(runs: pa.Table, doubt: RunDoubt) -> Mask:
    found: Mask = ints(runs, "doubts") & doubt.value != 0
    return found


def with_gres(runs: pa.Table, is_wanted: Callable[[str, str], bool]) -> pa.Table:
    """Returns the runs that have any GPUs of a wanted kind and type."""
    texts = pc.unique(runs["gres"]).to_pylist()
    wanted = [text for text in texts if any(is_wanted(kind, name) for kind, name, _ in gres_in(text))]
    return runs.filter(pc.is_in(runs["gres"], pa.array(wanted, pa.string())))


def lacks_raw_id(runs: pa.Table) -> Mask:
    """Marks the parts of arrays and heterogeneous jobs that are known only by ids such as 12_3 and 12+1."""
    found = pc.and_(pc.equal(runs["table"], ""), pc.invert(pc.ascii_is_decimal(runs["raw_id"])))
    return np.asarray(found.to_numpy(), bool)


def is_runaway(runs: pa.Table) -> Mask:
    """Marks the runs that are still open a day past their time limit."""
    start, limit = ints(runs, "start_ms"), ints(runs, "time_limit_ms")
    limited: Mask = (ints(runs, "finished") == 0) & (start > 0) & (limit > 0)
    return limited & (ints(runs, "end_ms") > start + limit + DAY_MS)


def held_intervals(runs: pa.Table) -> tuple[Ints, Ints]:
    """Returns the start and the end of each run's holding (rule 8). Both are 0 for a job that has not started."""
    start = ints(runs, "start_ms")
    end = np.where(is_runaway(runs), start + ints(runs, "time_limit_ms"), ints(runs, "end_ms"))
    return start, np.where(start > 0, np.maximum(start, end), 0)


def started(runs: pa.Table) -> pa.Table:
    return runs.filter(pc.is_valid(runs["start_ms"]))


def holding_during(runs: pa.Table, interval: Interval) -> pa.Table:
    start, end = held_intervals(runs)
    return runs.filter((start < interval[1]) & (end > interval[0]) & (start < end))


def with_suspensions(runs: pa.Table) -> pa.Table:
    """Adds an entry for the time that each run was suspended. Slurm gives only its length, so it follows the run."""
    if runs["suspended_ms"].null_count == len(runs):
        return runs
    paused = runs.filter((ints(runs, "suspended_ms") > 0) & ~is_runaway(runs))
    start = ints(paused, "end_ms")
    pauses = with_values(
        paused,
        start_ms=start,
        end_ms=start + ints(paused, "suspended_ms"),
        finished=np.ones(len(paused), bool),
        state=[SUSPENSION] * len(paused),
        billing=[None] * len(paused),
    )
    return pa.concat_tables([runs, pauses])


def _times_of_effect(runs: pa.Table) -> tuple[Ints, Ints]:
    """Returns when each run can change usage.

    A run that lacks its raw id also explains labels just before and after it.
    """
    start, end = held_intervals(runs)
    margin = np.where(lacks_raw_id(runs) & (start < end), LABEL_LAG_MS, 0)
    return start - margin, end + margin


def needed_to_meter(runs: pa.Table, interval: Interval) -> pa.Table:
    """Returns the runs and suspensions on which the usage of an interval depends."""
    # A job file may span months, so the runs that are plainly of another time are left out first.
    near = pc.and_(
        pc.less(runs["start_ms"], interval[1] + LABEL_LAG_MS),
        pc.greater(pc.add(runs["end_ms"], runs["suspended_ms"].fill_null(0)), interval[0] - LABEL_LAG_MS),
    )
    runs = with_suspensions(runs.filter(near))
    start, end = _times_of_effect(runs)
    return runs.filter((start < interval[1]) & (end > interval[0]) & (start < end))


def lives(runs: pa.Table) -> tuple[Ints, Ints]:
    """Returns the time from each job's submission to just after its end.

    A job that still waits lives until LATEST_MS, and one with no times only begins then.
    """
    start, end = held_intervals(runs)
    first = np.min(
        [ints(runs, column, LATEST_MS) for column in ("submitted_ms", "eligible_ms", "start_ms", "end_ms")], 0
    )
    return first, np.where(start > 0, end + ints(runs, "suspended_ms"), ints(runs, "end_ms", LATEST_MS)) + 1


def time_covered(runs: pa.Table) -> Interval | None:
    """Returns the time from the first instant in the records to just after the last, or None if they have no times."""
    first, after = lives(runs)
    timed = first < LATEST_MS
    last = np.where(after > LATEST_MS, first + 1, after)
    return (int(first[timed].min()), int(last[timed].max())) if timed.any() else None


def uids(runs: pa.Table) -> pa.ChunkedArray:
    """Returns the uid of each run. A requeued job keeps its id, so the uid has the run's start as well."""
    start = pc.divide(pc.coalesce(runs["start_ms"], runs["submitted_ms"], 0), 1000).cast(pa.string())
    table = pc.if_else(pc.equal(runs["table"], ""), "", pc.binary_join_element_wise(runs["table"], "", ":"))
    return pc.binary_join_element_wise(table, runs["raw_id"], "@", start, "")


def changed_time(before: pa.Table, after: pa.Table) -> list[Interval]:
    """Returns the time whose usage can differ between two sets of records.

    A run that only went on for longer changes only the time that it adds.
    """
    before, after = with_suspensions(before), with_suspensions(after)
    both = pa.concat_tables([before, after])
    start, end = _times_of_effect(both)
    if len(before):
        texts = [both[column].cast(pa.string()).fill_null("") for column in (*_BILLED, "utilization", "billing")]
        texts.append(pc.equal(both["state"], SUSPENSION).cast(pa.string()))
        same = pc.dictionary_encode(pc.binary_join_element_wise(*texts, "\0").combine_chunks()).indices.to_numpy()
        ends = np.zeros((2, len(both)), np.int64)
        ends[:, same] = start
        ends[(np.arange(len(both)) >= len(before)).astype(int), same] = end
        start, end = ends.min(axis=0), ends.max(axis=0)
    order = np.flatnonzero(start < end)
    order = order[np.argsort(start[order])]
    return list(zip(*(edges.tolist() for edges in merge_intervals(start[order], end[order])), strict=True))


def workloads_of(runs: pa.Table) -> list[Workload]:
    return [Workload(*values) for values in zip(*(one.to_pylist() for one in workload_columns(runs)), strict=True)]


def workload_columns(runs: pa.Table) -> list[pa.ChunkedArray]:
    """Returns a column for each field of the runs' `Workload`."""
    scheduler = pc.if_else(pc.equal(runs["table"], ""), "slurm", "table")
    return [pa.repeat("", len(runs)), runs["job"], uids(runs), scheduler, *(runs[name] for name in _HOLDER_ATTRIBUTES)]
