"""Turns the cells of a job table into runs, and rejects each row that makes no sense, with its cause."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, timedelta
from functools import partial
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import pyarrow as pa

from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.times import DAY_MS, Interval, local_date, midnight_ms, rfc3339
from gpuledger.model.runs import RUN_SCHEMA, RunDoubt, gres_text
from gpuledger.sources.run_options import LONGEST_RUN_DAYS, MAX_GPUS, Notes, RecordOptions
from gpuledger.sources.tables import conventions
from gpuledger.sources.tables.cells import (
    BadCell,
    Cell,
    has_control_character,
    has_no_value,
    is_error,
    number_in,
    quoted,
    text_of,
)
from gpuledger.sources.tables.dates import Moment, moment_in
from gpuledger.sources.tables.header import STANDARD_COLUMNS, TIME_COLUMNS
from gpuledger.sources.tables.rows import Columns

_RATIO_STEPS = 10_000
_UNDER_WAY = ("RUNNING", "SUSPENDED")
_ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "OUT_OF_MEMORY")
_STATE_SYNONYMS = {"CANCELED": "CANCELLED", "COMPLETE": "COMPLETED", "QUEUED": "PENDING"}


class _Values(NamedTuple):
    """One row, with each cell read by itself."""

    job: str
    team: str
    gpus: float | None
    start: Moment | None
    end: Moment | None
    user: str
    gpu_model: str
    submitted: Moment | None
    utilization: int | None
    partition: str
    qos: str
    account: str
    state: str


class Job(NamedTuple):
    """The columns of RUN_SCHEMA that a table can fill."""

    job: str
    submitted_ms: int | None
    start_ms: int | None
    end_ms: int | None
    finished: bool
    state: str
    user: str
    account: str
    team: str
    partition: str
    qos: str
    gres: str
    utilization: int | None
    doubts: int | None


def read_jobs(columns: Columns, options: RecordOptions, notes: Notes) -> list[Job]:
    jobs: list[Job] = []
    first_rows: dict[tuple[str, int | None], int] = {}
    noticed: dict[str, list[int]] = defaultdict(list)
    gres: dict[tuple[str, float | None], str] = {}
    for index, values in _readable_rows(columns, options, notes):
        if (request := (values.gpu_model, values.gpus)) not in gres:
            gres[request] = gres_text({("gpu", values.gpu_model): values.gpus or 0})
        job = _build_job(values, gres[request])
        if cause := _fault(job, values, options.zone):
            notes.reject(columns.location(index), cause)
        elif (first := first_rows.setdefault((job.job, job.start_ms), index)) == index:
            jobs.append(job)
            for oddity in _oddities(job, values):
                noticed[oddity].append(index)
        elif columns.fingerprints[first] == columns.fingerprints[index]:
            noticed["repeated"].append(index)
        else:
            cause = f"job {quoted(job.job)} has the same start on {columns.location(first)}, with other values"
            notes.reject(columns.location(index), cause)
    _reject_days_without_length(jobs, first_rows, columns, options.zone, notes)
    # A booking that is still to come says nothing about how long another job has run.
    moments = (at for job in jobs for at in (job.submitted_ms, job.start_ms, job.end_ms) if at and at <= options.now_ms)
    latest_ms = max(moments, default=0)
    notes.findings += _findings(noticed, columns, rfc3339(latest_ms, options.zone), notes.where)
    for index, job in enumerate(jobs):
        if job.start_ms and job.end_ms is None:
            jobs[index] = job._replace(end_ms=max(job.start_ms, latest_ms))
    if _has_ambiguous_scale(columns):
        scale = RunDoubt.AMBIGUOUS_SCALE.value
        jobs = [job._replace(doubts=(job.doubts or 0) | scale) if job.utilization else job for job in jobs]
    return _unify_team_case(jobs, notes)


def _reject_days_without_length(
    jobs: list[Job], rows: dict[tuple[str, int | None], int], columns: Columns, zone: ZoneInfo, notes: Notes
) -> None:
    """Rejects jobs that start and end on one day, if the table has only dates. They would be billed nothing."""
    moments = (at for job in jobs for at in (job.start_ms, job.end_ms) if at)
    if not all(at == midnight_ms(local_date(at, zone), zone) for at in moments):
        return
    cause = "start and end are one date, with no time of day; add the times, or give the day after the last as each end"
    for job in jobs:
        if job.gres and job.start_ms and job.start_ms == job.end_ms:
            notes.reject(columns.location(rows[job.job, job.start_ms]), cause)


def _unify_team_case(jobs: list[Job], notes: Notes) -> list[Job]:
    """Gives one name to teams whose names differ only in letter case. The form in most rows wins, or else the first."""
    usual: dict[str, str] = {}
    others: dict[str, str] = {}
    for team, _ in Counter(job.team for job in jobs).most_common():
        if usual.setdefault(team.casefold(), team) != team:
            others[team] = usual[team.casefold()]
    if not others:
        return jobs
    changes = some_of(f"{quoted(other)} as {quoted(team)}" for other, team in others.items())
    message = f"Some teams are spelled in two letter cases. Read {changes}."
    remedy = "If they are different teams, give them different names, and ingest again with --replace."
    notes.findings.append(Finding("table_team_spellings", "info", notes.where, message, remedy))
    return [job._replace(team=others[job.team]) if job.team in others else job for job in jobs]


def run_table(jobs: list[Job], options: RecordOptions) -> pa.Table:
    given = {name: [job[position] for job in jobs] for position, name in enumerate(Job._fields)}
    given |= {"raw_id": given["job"], "eligible_ms": given["submitted_ms"]}
    same = {"table": options.table, "time_limit_ms": None, "reservation": "", "nodes": "", "tasks": 1}
    listed_from_ms, listed_until_ms = options.period or (None, None)
    same |= {"suspended_ms": None, "listed_from_ms": listed_from_ms, "listed_until_ms": listed_until_ms}
    same |= dict.fromkeys(("job_name", "wckey", "billing"))
    repeated = {name: pa.repeat(pa.scalar(same[name], RUN_SCHEMA.field(name).type), len(jobs)) for name in same}
    return pa.table(given | repeated, RUN_SCHEMA)


def covered_by(jobs: list[Job], zone: ZoneInfo) -> Interval | None:
    """Returns the zone's whole days in which jobs ran (rule 6). An end at midnight opens no new day."""
    runs = [(job.start_ms, max(job.start_ms, job.end_ms - 1)) for job in jobs if job.start_ms and job.end_ms]
    if not runs:
        return None
    first, last = local_date(min(start for start, _ in runs), zone), local_date(max(end for _, end in runs), zone)
    return midnight_ms(first, zone), midnight_ms(last + timedelta(days=1), zone)


def _readable_rows(columns: Columns, options: RecordOptions, notes: Notes) -> Iterator[tuple[int, _Values]]:
    readers = _readers(columns, options, notes)
    faults: dict[int, str] = {}
    by_column = []
    for name in STANDARD_COLUMNS:
        cells = columns.cells.get(name) or [""] * len(columns.numbers)
        values: dict[Cell, Any] = {}
        causes: dict[Cell, str] = {}
        reader = readers.get(name, _name)
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = reader(cell)
            except BadCell as error:
                causes[cell] = f"{name} {quoted(text_of(cell))} {error}"
        if causes:
            faults = {index: causes[cell] for index, cell in enumerate(cells) if cell in causes} | faults
        by_column.append(list(map(values.get, cells)))
    for index, row in enumerate(zip(*by_column, strict=True)):
        if index in faults:
            notes.reject(columns.location(index), faults[index])
        else:
            yield index, _Values._make(row)


def _readers(columns: Columns, options: RecordOptions, notes: Notes) -> dict[str, Callable[[Cell], Any]]:
    header, order = columns.header, options.date_order or conventions.date_order(columns, notes)
    readers: dict[str, Callable[[Cell], Any]] = {
        name: partial(moment_in, UTC if header.says_utc(name) else options.zone, order) for name in TIME_COLUMNS
    }
    readers["job"] = partial(_job_id, conventions.id_formatting(columns))
    readers["gpus"] = partial(_gpus, decimal_mark=conventions.decimal_mark(columns, notes))
    readers["utilization"] = partial(_utilization, in_percent=header.says_percent("utilization"))
    readers["state"] = _state
    return readers


def _name(cell: Cell) -> str:
    text = text_of(cell)
    if is_error(text):
        raise BadCell("is a spreadsheet's error")
    if has_control_character(text):
        raise BadCell("has a control character")
    return text


def _job_id(formatting: re.Pattern[str] | None, cell: Cell) -> str:
    text = _name(cell)
    if "E+" in text and re.fullmatch(r"\d([.,]\d+)?E\+\d+", text):
        raise BadCell("was rounded by a spreadsheet; format the column as text")
    return formatting.sub("", text) if formatting else text


def _gpus(cell: Cell, decimal_mark: str | None) -> float | None:
    if has_no_value(cell):
        return None
    gpus = number_in(cell, decimal_mark)
    if not 0 <= gpus <= MAX_GPUS:
        raise BadCell(f"is not between 0 and {MAX_GPUS:,}")
    return gpus


def _utilization(cell: Cell, in_percent: bool) -> int | None:
    if has_no_value(cell):
        return None
    if isinstance(cell, str) and cell.endswith("%"):
        cell, in_percent = cell[:-1].rstrip(), True
    number = number_in(cell)
    ratio = number / 100 if in_percent else number
    if not in_percent and 1.00005 < number <= 100:
        raise BadCell(f"is over 1; write {number / 100:g} or {number:g}%, or call the column 'utilization %'")
    if not 0 <= ratio <= 1.00005:
        raise BadCell("is not between 0 and 100%")
    return min(round(ratio * _RATIO_STEPS), _RATIO_STEPS)


def _state(cell: Cell) -> str:
    state = "_".join(re.findall(r"\w+", _name(cell).upper().partition(" BY ")[0]))
    return _STATE_SYNONYMS.get(state, state)


def _build_job(values: _Values, gres: str) -> Job:
    submitted_ms = values.submitted[0] if values.submitted else None
    start_ms = _not_before(values.start, submitted_ms)
    end_ms = _not_before(values.end, start_ms or submitted_ms)
    if start_ms is None:
        if end_ms is None and values.state in _ENDED:
            # It left the queue at some unknown time, and must not be seen to wait for ever.
            end_ms = submitted_ms
        finished = end_ms is not None or values.state in _ENDED
        state = values.state or ("CANCELLED" if finished else "PENDING")
    else:
        finished = end_ms is not None and values.state not in _UNDER_WAY
        state = values.state or ("COMPLETED" if finished else "RUNNING")
    if submitted_ms and submitted_ms > (start_ms or end_ms or submitted_ms):
        submitted_ms = None
    names = values.user, values.account, values.team, values.partition, values.qos
    doubts = RunDoubt.NO_END.value if start_ms and end_ms is None and values.state not in _UNDER_WAY else None
    return Job(values.job, submitted_ms, start_ms, end_ms, finished, state, *names, gres, values.utilization, doubts)


def _not_before(moment: Moment | None, earlier_ms: int | None) -> int | None:
    """Returns the first instant of a time that keeps the row in order, where the clocks showed that time twice."""
    if moment is None:
        return None
    first_ms, other_ms = moment
    return other_ms if earlier_ms and first_ms < earlier_ms <= other_ms else first_ms


def _fault(job: Job, values: _Values, zone: ZoneInfo) -> str | None:
    """Returns why a row makes no sense, or None if it does."""
    if not job.job:
        return "job is empty"
    if job.start_ms is None:
        return None
    if values.gpus is None:
        return "gpus is empty; write 0 for a job without GPUs"
    if job.end_ms is None:
        return f"end is empty, but the state is {job.state}" if job.state in _ENDED else None
    if job.end_ms < job.start_ms:
        return f"end {rfc3339(job.end_ms, zone)} is before start {rfc3339(job.start_ms, zone)}"
    if job.end_ms - job.start_ms > LONGEST_RUN_DAYS * DAY_MS:
        return f"end {rfc3339(job.end_ms, zone)} is over {LONGEST_RUN_DAYS:,} days after start; check the years"
    return None


def _oddities(job: Job, values: _Values) -> Iterator[str]:
    if job.start_ms and job.end_ms is None:
        yield "running"
    if values.submitted and job.submitted_ms is None:
        yield "submitted late"
    if (values.start and values.start[0] != values.start[1]) or (values.end and values.end[0] != values.end[1]):
        yield "clock change"


def _findings(noticed: dict[str, list[int]], columns: Columns, latest: str, where: str) -> Iterator[Finding]:
    def rows(oddity: str) -> str:
        indices = noticed[oddity]
        locations = ", ".join(columns.location(index) for index in indices[:3]) + (", ..." if len(indices) > 3 else "")
        return f"{counted(len(indices), 'row')} ({locations})"

    again = "and ingest again with --replace."
    if "repeated" in noticed:
        message = f"Left out {rows('repeated')} that only repeated an earlier row."
        yield Finding("table_repeated_rows", "warning", where, message, "If they are other jobs, give them other ids.")
    if "running" in noticed:
        message = (
            f"Took {rows('running')} with no end as still running, and billed up to {latest}, the table's last time."
        )
        yield Finding("table_running_jobs", "warning", where, message, "Ingest the table again once it has their ends.")
    if "submitted late" in noticed:
        message = f"In {rows('submitted late')}, submitted is after the start or end, so the wait is unknown."
        yield Finding("table_submitted_late", "warning", where, message, f"Correct the times, {again}")
    if "clock change" in noticed:
        message = f"In {rows('clock change')}, a time falls in a change of the clocks, and may be an hour off."
        yield Finding("table_clock_change", "warning", where, message, f"Add the offset, such as +01:00, {again}")
    if _has_ambiguous_scale(columns):
        message = "The header gives utilization in %, and it was read so, but no value is over 1."
        yield Finding(
            "table_low_percent", "warning", where, message, f"If 1 means 100%, take % off the header, {again}"
        )


def _has_ambiguous_scale(columns: Columns) -> bool:
    """Tells whether the header says percent while every value looks like a ratio."""
    cells = columns.cells["utilization"] if columns.header.says_percent("utilization") else []
    texts = {text_of(cell) for cell in set(cells) if not has_no_value(cell)} - {"0"}
    return bool(texts) and all(re.fullmatch(r"0?[.,]\d+|1([.,]0+)?", text) for text in texts)
