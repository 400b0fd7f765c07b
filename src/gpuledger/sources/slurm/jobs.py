"""Turns columns of sacct's text into runs. Python sees each distinct value once, never a row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import DAY_MS, HOUR_MS, LATEST_MS, SECOND_MS
from gpuledger.model.evidence import DEFAULT_CLUSTER
from gpuledger.model.readings import Ints, Mask
from gpuledger.model.runs import RUN_SCHEMA, RunDoubt
from gpuledger.sources.run_options import LONGEST_RUN_DAYS, Notes, RecordOptions
from gpuledger.sources.slurm import fields
from gpuledger.sources.slurm.instants import (
    ABSENT,
    UNREADABLE,
    Instants,
    as_mask,
    choose_start,
    first_from,
    read_instants,
)

# The fields of sacct that are read.
COLUMNS = (
    *("JobID", "JobIDRaw", "Cluster", "User", "Account", "Partition", "QOS", "Reservation", "State", "NodeList"),
    *("Submit", "Eligible", "Start", "End", "Elapsed", "ElapsedRaw", "Suspended", "Timelimit", "TimelimitRaw"),
    *("AllocTRES", "ReqTRES", "AllocGRES", "JobName", "WCKey"),
)
# Users type these, so they may hold anything.
NAME_COLUMNS = ("JobName", "WCKey")
_LONGEST_NAME = 256
GPU_COLUMNS = ("AllocTRES", "ReqTRES", "AllocGRES")
# Each is a row of usage. 25,000 nodes for a year are 219 million.
MOST_NODE_HOURS_A_RUN = 250_000_000
_HOLDING_STATES = ("RUNNING", "SUSPENDED")


@dataclass(frozen=True)
class Records:
    """Job records as text, by the names in COLUMNS. There is always a JobID and a Start."""

    columns: dict[str, pa.Array]
    unit: str
    numbers: Ints
    """The location of each record, which with `unit` reads as "line 7"."""
    step_ids: pa.Array | None = None
    """The ids of the job steps that were among the records."""


class Runs(NamedTuple):
    """A table of runs, with arrays that say more about each of its rows."""

    table: pa.Table
    """The runs. An open run whose length is not given has a null end_ms."""
    clusters: pa.Array
    names_gpus: Mask
    latest_ms: Ints
    """The last time that each record shows to have passed."""
    node_counts: Ints


class _Times(NamedTuple):
    submitted_ms: Ints
    eligible_ms: Ints
    start_ms: Ints
    end_ms: Ints
    finished: Mask
    latest_ms: Ints
    suspended_ms: Ints


def to_runs(records: Records, options: RecordOptions, notes: Notes) -> Runs:
    """Turns records into runs (rule 8), and rejects in `notes` each record that cannot be read."""
    reader = _Reader(records, options)
    job = reader.job_ids("JobID")
    state = reader.parse_column("State", fields.state, pa.string())
    node_counts = np.asarray(reader.parse_column("NodeList", fields.node_count, pa.int64()).to_numpy())
    nodes = pc.if_else(node_counts > 0, reader.text("NodeList"), "")
    times = reader.times(state, nodes)
    gres, names_gpus, doubts = reader.gres(times.start_ms > 0)
    limit_ms = reader.duration_ms("TimelimitRaw", fields.minutes_ms, "Timelimit")
    reader.refuse_boundless(times, limit_ms, node_counts)
    overran = (times.start_ms > 0) & (limit_ms > 0) & (times.end_ms - times.start_ms > limit_ms + DAY_MS)
    # A job times out far past its limit if an operator lowered that while it ran.
    doubts = doubts | np.where(overran & times.finished & ~_is_one_of(state, "TIMEOUT"), RunDoubt.PAST_LIMIT.value, 0)
    doubts = doubts | np.where(times.suspended_ms > 0, RunDoubt.SUSPENDED.value, 0)
    nothing = pa.repeat("", len(job))
    columns = {
        "table": nothing,
        "job": job,
        "raw_id": _or_else(reader.job_ids("JobIDRaw"), job),
        **{name: _nullable(getattr(times, name)) for name in ("submitted_ms", "eligible_ms", "start_ms", "end_ms")},
        "finished": times.finished,
        "time_limit_ms": _nullable(limit_ms),
        "state": state,
        **{name.lower(): reader.text(name) for name in ("User", "Account", "Partition", "QOS")},
        "reservation": reader.optional_text("Reservation"),
        "job_name": _tidy_names(reader.optional_text("JobName")),
        # sacct puts a star before a key that the job got by default.
        "wckey": _tidy_names(pc.ascii_ltrim(reader.optional_text("WCKey"), "*")),
        "billing": reader.parse_column("AllocTRES", fields.billing, pa.int64()),
        "team": nothing,
        "nodes": nodes,
        "gres": gres,
        "tasks": _tasks(job),
        "suspended_ms": _nullable(times.suspended_ms),
        "doubts": _nullable(doubts),
        **dict.fromkeys(("utilization", "listed_from_ms", "listed_until_ms"), pa.nulls(len(job), pa.int64())),
    }
    table = pa.table(columns, schema=RUN_SCHEMA)
    named = pa.repeat(options.cluster, len(job)) if options.cluster else reader.text("Cluster")
    clusters = _or_else(named, DEFAULT_CLUSTER)
    if not reader.causes:
        return Runs(table, clusters, names_gpus, times.latest_ms, node_counts)
    good = np.ones(len(job), bool)
    for index, cause in sorted(reader.causes.items(), key=lambda item: records.numbers[item[0]]):
        notes.reject(f"{records.unit} {records.numbers[index]}", cause)
        good[index] = False
    return Runs(table.filter(good), clusters.filter(good), names_gpus[good], times.latest_ms[good], node_counts[good])


class _Reader:
    """Parses the columns of some records. `causes` gathers the first fault of each bad record, by its index."""

    def __init__(self, records: Records, options: RecordOptions) -> None:
        self.causes: dict[int, str] = {}
        self._columns = records.columns
        self._length = len(records.numbers)
        self._zone = options.zone
        self._encoded: dict[str, pa.DictionaryArray] = {}

    def text(self, name: str) -> pa.Array:
        return self._columns[name] if name in self._columns else pa.repeat("", self._length)

    def optional_text(self, name: str) -> pa.Array:
        return self._columns[name] if name in self._columns else pa.nulls(self._length, pa.string())

    def job_ids(self, name: str) -> pa.Array:
        ids = self.text(name)
        wrong = ~as_mask(pc.ascii_is_decimal(ids)) & (name == "JobID" or _filled(ids))
        wrong[wrong] = ~as_mask(pc.match_substring_regex(ids.filter(wrong), f"^{fields.JOB_ID}$"))
        self._refuse(wrong, name, "is not a job id such as 12, 12_3 or 12+1")
        return ids

    def parse_column(self, name: str, read: Callable[[str], Any], kind: pa.DataType) -> pa.Array:
        if name not in self._columns:
            return pa.repeat(pa.scalar(read(""), kind), self._length)
        if name not in self._encoded:
            self._encoded[name] = self._columns[name].dictionary_encode()
        encoded = self._encoded[name]
        values, causes = [], {}
        for code, text in enumerate(encoded.dictionary.to_pylist()):
            try:
                values.append(read(text))
            except ValueError as error:
                values.append(read(""))
                causes[code] = f"{name} {text[:60]!r} {error}"
        if causes:
            codes = encoded.indices.to_numpy()
            for index in np.flatnonzero(np.isin(codes, list(causes))).tolist():
                self.causes.setdefault(index, causes[codes[index]])
        return pa.array(values, kind).take(encoded.indices)

    def duration_ms(self, raw_name: str, read_raw: Callable[[str], int | None], name: str) -> Ints:
        if raw_name not in self._columns:
            return self._numbers(name, fields.duration_ms)
        texts = self._columns[raw_name]
        if raw_name == "ElapsedRaw" and self._length and _all_short_numbers(texts):
            return np.asarray(texts.cast(pa.int64()).to_numpy() * SECOND_MS)
        return self._numbers(raw_name, read_raw)

    def gres(self, started: Mask) -> tuple[pa.Array, Mask, Ints]:
        """Returns each run's GPUs, whether its record names any, and its doubts."""
        given = _or_else(
            self.parse_column("AllocTRES", fields.tres, pa.string()),
            self.parse_column("AllocGRES", fields.old_gres, pa.string()),
        )
        asked = self.parse_column("ReqTRES", fields.tres, pa.string())
        # A run that has started has at least CPUs, so an empty AllocTRES is missing, whereas AllocGRES may be empty.
        says_what_was_given = _filled(self.text("AllocTRES")) | ("AllocGRES" in self._columns)
        gres = pc.if_else(started & says_what_was_given, given, _or_else(asked, given))
        doubts = np.select(
            [~started | says_what_was_given, _filled(asked), ~_filled(self.text("ReqTRES"))],
            [0, RunDoubt.REQUESTED_ONLY.value, RunDoubt.NO_RESOURCES.value],
        )
        return gres, _filled(given) | _filled(asked), doubts

    def times(self, state: pa.Array, nodes: pa.Array) -> _Times:
        submit, start, end = self._instants("Submit"), self._instants("Start"), self._instants("End")
        eligible = self._instants("Eligible") if "Eligible" in self._columns else submit
        elapsed_ms = self.duration_ms("ElapsedRaw", fields.seconds_ms, "Elapsed")
        suspended_ms = self._numbers("Suspended", fields.duration_ms).clip(0)
        lasted_ms = np.where(elapsed_ms >= 0, elapsed_ms + suspended_ms, ABSENT)
        eligible_ms = first_from(eligible, submit.early_ms)
        start_ms = choose_start(start, end, lasted_ms, np.maximum(submit.early_ms, eligible_ms))
        left_ms = first_from(end, np.maximum(start_ms + elapsed_ms.clip(0), submit.early_ms))

        waiting, holding = _is_one_of(state, "PENDING"), _is_one_of(state, *_HOLDING_STATES)
        took_no_time = np.where(elapsed_ms >= 0, elapsed_ms == 0, start_ms == left_ms)
        # A waiting job's Start is a forecast, and Slurm before 22.05 gives a cancelled one its End as Start.
        started = (start_ms > 0) & ~waiting & ~(took_no_time & ~holding & self._given_nothing(state, nodes))
        self._refuse((start_ms < 0) & ~waiting & (elapsed_ms > 0), "Start", "is no time, though the job ran")
        self._refuse(
            started & (left_ms > 0) & (left_ms < start_ms) & ~took_no_time,
            "End",
            "is before Start (is --timezone right?)",
        )
        self._refuse(started & (start_ms + lasted_ms >= LATEST_MS), "Start", "plus Elapsed is after 2050")

        finished = ~holding & (left_ms > 0 if "End" in self._columns else ~waiting)
        end_ms = np.where(started & (elapsed_ms >= 0), start_ms + elapsed_ms, left_ms)
        start_ms = np.where(started, start_ms, ABSENT)
        ran_until_ms = np.where(started, start_ms + lasted_ms.clip(0), ABSENT)
        latest_ms = np.maximum.reduce([submit.early_ms, left_ms, ran_until_ms])
        if "Suspended" not in self._columns:
            # Elapsed is the time from Start to End, less any suspension.
            suspended_ms = left_ms - end_ms
        suspended_ms = np.where(started & (elapsed_ms >= 0), suspended_ms, 0)
        return _Times(submit.early_ms, eligible_ms, start_ms, end_ms, finished, latest_ms, suspended_ms)

    def refuse_boundless(self, times: _Times, limit_ms: Ints, node_counts: Ints) -> None:
        held_ms = np.where(times.start_ms > 0, times.end_ms + times.suspended_ms.clip(0) - times.start_ms, 0)
        # A run that Slurm lost stays open for years, and is billed only up to its time limit.
        held_ms = np.where(~times.finished & (limit_ms > 0), np.minimum(held_ms, limit_ms), held_ms)
        self._refuse(held_ms > LONGEST_RUN_DAYS * DAY_MS, "Start", f"begins a run of over {LONGEST_RUN_DAYS:,} days")
        too_wide = held_ms / HOUR_MS * node_counts > MOST_NODE_HOURS_A_RUN
        self._refuse(too_wide, "NodeList", f"is held for over {MOST_NODE_HOURS_A_RUN:,} node-hours")

    def _given_nothing(self, state: pa.Array, nodes: pa.Array) -> Mask:
        if "NodeList" in self._columns:
            return ~_filled(nodes)
        if "AllocTRES" in self._columns:
            return ~_filled(self._columns["AllocTRES"])
        return _is_one_of(state, "CANCELLED")

    def _numbers(self, name: str, read: Callable[[str], int | None]) -> Ints:
        return np.asarray(self.parse_column(name, read, pa.int64()).fill_null(ABSENT).to_numpy())

    def _instants(self, name: str) -> Instants:
        instants = read_instants(self.text(name), self._zone)
        cause = (
            "is not a time from 2015 to 2049 such as 2026-01-31T23:59:59 "
            "(run sacct without SLURM_TIME_FORMAT, and do not save its output from a spreadsheet)"
        )
        self._refuse(instants.early_ms == UNREADABLE, name, cause)
        return instants

    def _refuse(self, wrong: Mask, name: str, cause: str) -> None:
        if wrong.any():
            for index, text in zip(np.flatnonzero(wrong), self.text(name).filter(wrong).to_pylist(), strict=True):
                self.causes.setdefault(int(index), f"{name} {text[:60]!r} {cause}")


def _tidy_names(names: pa.Array) -> pa.Array:
    """Cuts very long names short, and turns control characters into spaces, so that a name is safe to show."""
    # Nearly all names are plain, and finding the others is far quicker than rewriting each.
    is_odd = pc.or_(pc.invert(pc.ascii_is_printable(names)), pc.greater(pc.binary_length(names), _LONGEST_NAME))
    if not pc.any(is_odd).as_py():
        return names
    is_odd = is_odd.fill_null(False)
    short = pc.utf8_slice_codeunits(names.filter(is_odd), 0, _LONGEST_NAME)
    return pc.replace_with_mask(names, is_odd, pc.replace_substring_regex(short, r"\p{Cc}", " "))


def _tasks(job: pa.Array) -> Ints:
    tasks = np.ones(len(job), np.int64)
    ranges = as_mask(pc.match_substring(job, "["))
    tasks[ranges] = [fields.tasks(text) for text in job.filter(ranges).to_pylist()]
    return tasks


def _all_short_numbers(texts: pa.Array) -> bool:
    return bool(pc.all(pc.ascii_is_decimal(texts)).as_py() and pc.max(pc.binary_length(texts)).as_py() < 10)


def _filled(texts: pa.Array) -> Mask:
    return np.asarray(pc.binary_length(texts).to_numpy() > 0)


def _is_one_of(texts: pa.Array, *values: str) -> Mask:
    return as_mask(pc.is_in(texts, pa.array(values)))


def _or_else(texts: pa.Array, other: pa.Array | str) -> pa.Array:
    return pc.if_else(_filled(texts), texts, other)


def _nullable(values_ms: Ints) -> pa.Array:
    return pa.array(values_ms, mask=values_ms <= 0)
