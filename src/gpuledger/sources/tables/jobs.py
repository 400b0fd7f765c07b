"""Turns the values of a job table into runs, and rejects each row that makes no sense, with its cause.

It works on whole columns, in which a time of 0 stands for none. Only bad rows are looked at one by one.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.times import DAY_MS, Interval, local_date, midnight_ms, rfc3339
from gpuledger.model.evidence import DEFAULT_CLUSTER
from gpuledger.model.readings import Ints, Mask
from gpuledger.model.runs import RUN_SCHEMA, RunDoubt, gres_text, with_values
from gpuledger.sources.run_options import LONGEST_RUN_DAYS, Notes, RecordOptions
from gpuledger.sources.tables.cells import has_no_value, quoted, text_of
from gpuledger.sources.tables.clusters import cluster_names
from gpuledger.sources.tables.job_values import JobValues, read_values
from gpuledger.sources.tables.rows import Columns

_UNDER_WAY = ("RUNNING", "SUSPENDED")
_ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "OUT_OF_MEMORY")
_NAME_COLUMNS = ("job", "user", "account", "team", "partition", "qos")


class _Lives(NamedTuple):
    """What each row's times and state say together."""

    submitted_ms: Ints
    start_ms: Ints
    end_ms: Ints
    finished: Mask
    state: pa.Array

    @property
    def is_open(self) -> Mask:
        is_open: Mask = (self.start_ms > 0) & (self.end_ms == 0)
        return is_open


def read_jobs(columns: Columns, options: RecordOptions, notes: Notes) -> dict[str, pa.Table]:
    """Returns the runs of a table's good rows, in RUN_SCHEMA, for each cluster that has any."""
    values, faults = read_values(columns, options, notes)
    lives = _work_out_lives(values)
    clusters = _clusters_of(values, options.cluster, notes)
    for is_faulty, describe in _checks(values, lives, clusters, options.zone):
        faults = {index: describe(index) for index in np.flatnonzero(is_faulty).tolist()} | faults
    is_kept, is_repeat = _find_repeats(values, lives, clusters, columns, faults)
    for index in sorted(faults):
        notes.reject(columns.location(index), faults[index])
    _reject_days_without_length(values, lives, is_kept, columns, options.zone, notes)
    moments = np.concatenate([own[is_kept] for own in (lives.submitted_ms, lives.start_ms, lives.end_ms)])
    # A booking that is still to come says nothing about how long another job has run.
    latest_ms = int(moments[moments <= options.now_ms].max(initial=0))
    noticed = {oddity: has_it & is_kept for oddity, has_it in _oddities(values, lives)} | {"repeated": is_repeat}
    notes.findings += _findings(noticed, columns, rfc3339(latest_ms, options.zone), notes.where)
    doubts = (lives.is_open & ~_is_in(values.state, _UNDER_WAY)) * RunDoubt.NO_END.value
    if _has_ambiguous_scale(columns):
        doubts |= (values.utilization > 0) * RunDoubt.AMBIGUOUS_SCALE.value
    lives = lives._replace(end_ms=np.where(lives.is_open, np.maximum(lives.start_ms, latest_ms), lives.end_ms))
    runs = _unify_team_case(_build_runs(values, lives, doubts, options).filter(is_kept), notes)
    clusters = clusters.filter(is_kept)
    return {name: runs.filter(pc.equal(clusters, name)) for name in clusters.unique().to_pylist()}


def covered_by(runs: pa.Table, zone: ZoneInfo) -> Interval | None:
    """Returns the zone's whole days in which jobs ran (rule 6). An end at midnight opens no new day."""
    times = runs.select(["start_ms", "end_ms"]).drop_null()
    if not len(times):
        return None
    start_ms, end_ms = (column.to_numpy() for column in times.columns)
    first, last = (local_date(int(at), zone) for at in (start_ms.min(), np.maximum(start_ms, end_ms - 1).max()))
    return midnight_ms(first, zone), midnight_ms(last + timedelta(days=1), zone)


def _is_in(texts: pa.Array, wanted: tuple[str, ...]) -> Mask:
    return np.asarray(pc.is_in(texts, pa.array(wanted)).to_numpy(zero_copy_only=False), bool)


def _clusters_of(values: JobValues, given: str | None, notes: Notes) -> pa.Array:
    """Returns each row's cluster, which is "" if only other rows name one. A given name takes the column's place."""
    column = values.cluster.dictionary_encode()
    spellings = column.dictionary.to_pylist()
    if given and len({name.casefold() for name in spellings if name}) > 1:
        message = f"The table names the clusters {some_of(filter(None, spellings))}, and all its rows went to {given}."
        remedy = "To keep them apart, retract this ingest and repeat it without --cluster."
        notes.findings.append(Finding("table_clusters_joined", "warning", notes.where, message, remedy))
    if given or not any(spellings):
        return pa.repeat(given or DEFAULT_CLUSTER, len(column))
    names = cluster_names(spellings, notes.where)
    return pa.array([names.get(name.casefold(), "") for name in spellings]).take(column.indices)


def _work_out_lives(values: JobValues) -> _Lives:
    submitted_ms = values.submitted[:, 0]
    start_ms = _not_before(values.start, submitted_ms)
    has_started, says_ended = start_ms > 0, _is_in(values.state, _ENDED)
    end_ms = _not_before(values.end, np.where(has_started, start_ms, submitted_ms))
    # Such a job left the queue at some unknown time, and must not be seen to wait for ever.
    end_ms = np.where(~has_started & says_ended & (end_ms == 0), submitted_ms, end_ms)
    finished = np.where(has_started, (end_ms > 0) & ~_is_in(values.state, _UNDER_WAY), (end_ms > 0) | says_ended)
    implied = pc.if_else(
        has_started, pc.if_else(finished, "COMPLETED", "RUNNING"), pc.if_else(finished, "CANCELLED", "PENDING")
    )
    state = pc.if_else(pc.equal(values.state, ""), implied, values.state)
    left_queue_ms = np.where(has_started, start_ms, end_ms)
    is_submitted_late = (left_queue_ms > 0) & (submitted_ms > left_queue_ms)
    return _Lives(np.where(is_submitted_late, 0, submitted_ms), start_ms, end_ms, finished, state)


def _not_before(moments: Ints, earlier_ms: Ints) -> Ints:
    """Returns the first instant of each time that keeps its row in order, where the clocks showed that time twice."""
    first_ms, other_ms = moments[:, 0], moments[:, 1]
    return np.where((first_ms < earlier_ms) & (earlier_ms <= other_ms), other_ms, first_ms)


def _checks(
    values: JobValues, lives: _Lives, clusters: pa.Array, zone: ZoneInfo
) -> Iterator[tuple[Mask, Callable[[int], str]]]:
    """Yields the rows that make no sense in some way, with what words the cause. A row's first cause is reported."""
    has_started, length_ms = lives.start_ms > 0, lives.end_ms - lives.start_ms

    def start(index: int) -> str:
        return rfc3339(int(lives.start_ms[index]), zone)

    def end(index: int) -> str:
        return rfc3339(int(lives.end_ms[index]), zone)

    yield _is_in(values.job, ("",)), lambda _: "job is empty"
    yield _is_in(clusters, ("",)), lambda _: "cluster is empty, though other rows name one"
    yield has_started & np.isnan(values.gpus), lambda _: "gpus is empty; write 0 for a job without GPUs"
    yield lives.is_open & _is_in(lives.state, _ENDED), lambda at: f"end is empty, but the state is {lives.state[at]}"
    yield ~lives.is_open & (length_ms < 0), lambda at: f"end {end(at)} is before start {start(at)}"
    yield (
        has_started & (length_ms > LONGEST_RUN_DAYS * DAY_MS),
        lambda at: f"end {end(at)} is over {LONGEST_RUN_DAYS:,} days after start; check the years",
    )


def _find_repeats(
    values: JobValues, lives: _Lives, clusters: pa.Array, columns: Columns, faults: dict[int, str]
) -> tuple[Mask, Mask]:
    """Marks the first good row of each run, and the rows that repeat it. Any other row of the run joins `faults`."""
    count = len(columns.numbers)
    good = np.delete(np.arange(count), list(faults))
    job = pc.binary_join_element_wise(clusters, values.job, "\n")
    run = job.dictionary_encode().indices.to_numpy().astype(np.int64) * 2**42 + lives.start_ms
    _, firsts, which = np.unique(run[good], return_index=True, return_inverse=True)
    first, fingerprints = good[firsts][which], np.array(columns.fingerprints, np.int64)
    is_same = fingerprints[good] == fingerprints[first]
    for index, other in zip(good[~is_same].tolist(), first[~is_same].tolist(), strict=True):
        name = quoted(values.job[index].as_py())
        faults[index] = f"job {name} has the same start on {columns.location(other)}, with other values"
    is_kept, is_repeat = np.zeros((2, count), bool)
    is_kept[good], is_repeat[good] = good == first, (good != first) & is_same
    return is_kept, is_repeat


def _reject_days_without_length(
    values: JobValues, lives: _Lives, is_kept: Mask, columns: Columns, zone: ZoneInfo, notes: Notes
) -> None:
    """Rejects jobs that start and end on one day, if the table has only dates. They would be billed nothing."""
    lacks_length = is_kept & (values.gpus > 0) & (lives.start_ms > 0) & (lives.start_ms == lives.end_ms)
    if not lacks_length.any():
        return
    moments = np.unique([lives.start_ms[is_kept], lives.end_ms[is_kept]]).tolist()
    if not all(at == midnight_ms(local_date(at, zone), zone) for at in moments if at):
        return
    cause = "start and end are one date, with no time of day; add the times, or give the day after the last as each end"
    for index in np.flatnonzero(lacks_length).tolist():
        notes.reject(columns.location(index), cause)


def _build_runs(values: JobValues, lives: _Lives, doubts: Ints, options: RecordOptions) -> pa.Table:
    """Returns a run for every row, good or bad."""
    numbers = {"submitted_ms": lives.submitted_ms, "start_ms": lives.start_ms, "end_ms": lives.end_ms, "doubts": doubts}
    given = {name: pa.array(own, mask=own == 0) for name, own in numbers.items()}
    given |= {name: getattr(values, name) for name in _NAME_COLUMNS}
    given |= {"raw_id": values.job, "eligible_ms": given["submitted_ms"], "gres": _gres_of(values)}
    given |= {"finished": lives.finished, "state": lives.state}
    given["utilization"] = pa.array(values.utilization, from_pandas=True).cast(pa.int64())
    same = {"table": options.table, "time_limit_ms": None, "reservation": "", "nodes": "", "tasks": 1}
    listed_from_ms, listed_until_ms = options.period or (None, None)
    same |= {"suspended_ms": None, "listed_from_ms": listed_from_ms, "listed_until_ms": listed_until_ms}
    same |= dict.fromkeys(("job_name", "wckey", "billing"))
    repeated = {name: pa.repeat(pa.scalar(same[name], RUN_SCHEMA.field(name).type), len(doubts)) for name in same}
    return pa.table(given | repeated, RUN_SCHEMA)


def _gres_of(values: JobValues) -> pa.Array:
    """Returns each row's `gres`, which is written once for each distinct model and count."""
    models = values.gpu_model.dictionary_encode()
    counts, count = np.unique(np.nan_to_num(values.gpus), return_inverse=True)
    cases, case = np.unique(models.indices.to_numpy().astype(np.int64) * len(counts) + count, return_inverse=True)
    names, pairs = models.dictionary.to_pylist(), (divmod(one, len(counts)) for one in cases.tolist())
    return pa.array([gres_text({("gpu", names[model]): counts[own]}) for model, own in pairs], pa.string()).take(case)


def _unify_team_case(runs: pa.Table, notes: Notes) -> pa.Table:
    """Gives one name to teams whose names differ only in letter case. The form in most rows wins, or else the first."""
    usual: dict[str, str] = {}
    others: dict[str, str] = {}
    rows_of = Counter({one["values"]: one["counts"] for one in pc.value_counts(runs["team"]).to_pylist()})
    for team, _ in rows_of.most_common():
        if usual.setdefault(team.casefold(), team) != team:
            others[team] = usual[team.casefold()]
    if not others:
        return runs
    changes = some_of(f"{quoted(other)} as {quoted(team)}" for other, team in others.items())
    message = f"Some teams are spelled in two letter cases. Read {changes}."
    remedy = "If they are different teams, give them different names, and ingest again with --replace."
    notes.findings.append(Finding("table_team_spellings", "info", notes.where, message, remedy))
    respelled = pa.array(list(others.values())).take(pc.index_in(runs["team"], pa.array(list(others))))
    return with_values(runs, team=pc.coalesce(respelled, runs["team"]))


def _oddities(values: JobValues, lives: _Lives) -> Iterator[tuple[str, Mask]]:
    yield "running", lives.is_open
    yield "submitted late", (values.submitted[:, 0] > 0) & (lives.submitted_ms == 0)
    yield "clock change", (values.start[:, 0] != values.start[:, 1]) | (values.end[:, 0] != values.end[:, 1])


def _findings(marked: dict[str, Mask], columns: Columns, latest: str, where: str) -> Iterator[Finding]:
    noticed = {oddity: np.flatnonzero(has_it).tolist() for oddity, has_it in marked.items() if has_it.any()}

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
