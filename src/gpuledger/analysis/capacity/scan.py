"""Reads from the usage files what capacity planning needs. A result can have a row for each node and hour."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuledger.analysis.waste.scan import FrozenMinutes, masked_time
from gpuledger.core.times import HOUR_US, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.query.frames import Frame, scan
from gpuledger.ledger.query.usage import UsageFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.model.usage import Status, Weighting

NODE_KEYS = ("cluster_id", "node", "gpu_model")
ASSIGNMENT_KEYS = ("cluster_id", "gpu", "slice_profile", "namespace", "workload", "uid")
"""The columns that name one holder on one device."""
_GROUP_HOUR = ("cluster_id", "gpu_model", "hour_ms")
_IDLE_COLUMNS = (*ASSIGNMENT_KEYS, "gpu_model", "status", "time_us", "shared_us", "minutes", "idle_minutes")
_WHOLE_HOUR = 2**60 - 1
_FIRST_AND_LAST_MINUTE = 2**59 + 1


class WorkloadTimes(Index):
    """Reads only the names and times of workloads from the index, since a month can have very many workloads."""

    def __init__(self, index: Index) -> None:
        super().__init__(index._connection, index.cluster_id)

    def of_pods(self, during: Interval) -> list[tuple[str, str, str, int, int]]:
        """Returns the namespace, name, uid, start and end of each pod that the scheduler has a record of."""
        return self._distinct("namespace, workload, uid, start_ms, end_ms", "scheduler", during)

    def known_by_labels(self, during: Interval) -> list[tuple[str, str]]:
        return self._distinct("namespace, workload", "labels", during)

    def _distinct(self, columns: str, basis: str, during: Interval) -> list[Any]:
        statement = (
            f"SELECT {columns} FROM workloads WHERE +cluster_id = ? AND basis = ? AND end_ms >= ? AND start_ms < ?"
        )
        return list(set(self._connection.execute(statement, [self.cluster_id, basis, *during])))


class IdleCriteria(NamedTuple):
    """How long an idle run must last, and the frozen minutes, which never count as idle."""

    least_minutes: int
    frozen: FrozenMinutes


class HourlyUse(NamedTuple):
    node_hours: Frame
    """The sums by node and hour.

    An hour may have several rows, which add up. `steady_us` was held for the whole hour.
    """
    partial_holdings: Frame
    """What workloads held in the hours that they did not fill. `name` is empty for a run, which its uid identifies."""
    idle_rows: Frame
    """The held rows that can be part of a long idle run."""
    disbelieved_hours: Frame
    """Held time whose readings were frozen, or said idle while another signal did not."""


class PlanningQueries:
    def __init__(self, snapshot: Snapshot, during: Interval) -> None:
        entries = snapshot.catalog.files(FileKind.USAGE, during)
        self.has_data = bool(entries)
        self._snapshot, self._during, self._files = snapshot, during, UsageFiles(snapshot, entries, during)

    def hourly_use(self, effective: Weighting, idle_criteria: IdleCriteria, by: Sequence[str]) -> HourlyUse:
        """Reads all parts of `HourlyUse` in one pass. `by` names further columns for the partial holdings."""
        keys = list(dict.fromkeys((*_GROUP_HOUR, "slice_profile", "namespace", "uid", *by)))

        def of_batch(rows: Frame) -> HourlyUse:
            _add_flags(rows, idle_criteria)
            return HourlyUse(
                _node_hours(rows, effective), _partial(rows, keys), _idle_rows(rows, idle_criteria), _disbelieved(rows)
            )

        signals = "activity_measured_us", "activity_us", effective.measured_column, effective.column
        columns = *_IDLE_COLUMNS, "node", "scheduler", "listed_us", "doubted_minutes", *signals, *by
        nodes, partial, idle, disbelieved = (
            Frame.concat(parts) for parts in zip(*scan(self._snapshot, self._during, columns, of_batch), strict=True)
        )
        holdings, _ = partial.aggregate([*keys, "name"], dict.fromkeys(("held_us", "rows", "whole_rows"), np.add))
        holdings["cards"] = holdings["rows"] * (holdings["whole_rows"] == holdings["rows"])
        return HourlyUse(nodes, holdings, idle, disbelieved.aggregate(_GROUP_HOUR, {"time_us": np.add})[0])

    def idle_rows(self, idle_criteria: IdleCriteria) -> Frame:
        batches = scan(
            self._snapshot,
            self._during,
            _IDLE_COLUMNS,
            lambda rows: _idle_rows(_add_flags(rows, idle_criteria), idle_criteria),
        )
        return Frame.concat(list(batches))

    def card_hours(self, nodes: pa.Table) -> Frame:
        """Returns the hourly activity of each card on the nodes, which are given as `cluster_id` and `node`."""
        statement = (
            "SELECT cluster_id, node, gpu_model, gpu, hour_ms, sum(activity_measured_us)::BIGINT AS read_us, "
            "sum(activity_us)::BIGINT AS load_us FROM usage SEMI JOIN nodes USING (cluster_id, node) "
            "WHERE gpu IS NOT NULL GROUP BY ALL"
        )
        return Frame.of(self._files.table(statement, {"nodes": nodes}))

    def held_hours(self, by: Sequence[str] = ()) -> Frame:
        statement = (
            f"SELECT {', '.join((*_GROUP_HOUR, *by))}, sum(time_us)::BIGINT AS held_us "
            "FROM usage WHERE status = 'held' GROUP BY ALL"
        )
        return Frame.of(self._files.table(statement))


def _add_flags(rows: Frame, idle_criteria: IdleCriteria) -> Frame:
    rows["held"], rows["on_card"] = rows.text("status").is_in(Status.HELD), ~rows.text("gpu").is_in(None)
    rows["frozen"] = idle_criteria.frozen.of(rows)
    return rows


def _node_hours(rows: Frame, effective: Weighting) -> Frame:
    time_us, read_us, load_us = rows["time_us"], rows["activity_measured_us"], rows["activity_us"]
    held, on_card, status = rows["held"], rows["on_card"], rows.text("status")
    sums = {
        "time_us": time_us,
        # GPUs that Kubernetes lists give the fleet's size as well as cards do.
        "on_cards_us": time_us * on_card + rows["listed_us"],
        "held_us": time_us * held,
        "free_us": time_us * status.is_in(Status.FREE),
        "unknown_us": time_us * status.is_in(Status.UNKNOWN),
        "steady_us": time_us * (held & (rows["minutes"] == _WHOLE_HOUR)),
        "effective_measured_us": rows[effective.measured_column] * held,
        "effective_us": rows[effective.column] * held,
        # A job table's utilization counts as busy time, but is no reading of a card.
        "measured_us": read_us * (held & on_card),
        "busy_measured_us": read_us * held,
        "busy_us": load_us * held,
        "read_us": read_us,
        "load_us": load_us,
    }
    keys, by_no_run = (*NODE_KEYS, "hour_ms"), held & rows.text("scheduler").is_in("")
    folds = dict.fromkeys(sums, np.add) | {"held_by_no_run": np.logical_or}
    return rows.only(keys, **sums, held_by_no_run=by_no_run).aggregate(keys, folds)[0]


def _partial(rows: Frame, keys: Sequence[str]) -> Frame:
    chosen = np.flatnonzero(rows["held"] & (~rows["on_card"] | (rows["time_us"] != HOUR_US)))
    partial = rows.take(chosen, keys)
    partial["name"] = rows.text("workload")[chosen].with_blanks(~rows.text("scheduler")[chosen].is_in(""))
    partial["held_us"], partial["rows"] = rows["time_us"][chosen], np.ones(len(chosen), np.int64)
    partial["whole_rows"] = partial["rows"] * (rows["on_card"][chosen] & (rows["shared_us"][chosen] == 0))
    return partial


def _idle_rows(rows: Frame, idle_criteria: IdleCriteria) -> Frame:
    idle = rows["idle_minutes"] & ~rows["frozen"]
    may_last = (idle & _FIRST_AND_LAST_MINUTE != 0) | (np.bitwise_count(idle) >= min(idle_criteria.least_minutes, 60))
    chosen = np.flatnonzero(rows["held"] & rows["on_card"] & (idle != 0) & may_last)
    found = rows.take(chosen, (*ASSIGNMENT_KEYS, "gpu_model", "hour_ms"))
    is_whole = (rows["shared_us"][chosen] == 0) & found.text("slice_profile").is_in(None)
    part = rows["time_us"][chosen] / (np.bitwise_count(rows["minutes"][chosen]).clip(1) * np.int64(HOUR_US // 60))
    found["idle"], found["share"] = idle[chosen], np.where(is_whole, 1.0, np.minimum(part, 1))
    return found


def _disbelieved(rows: Frame) -> Frame:
    bits = rows["doubted_minutes"] | rows["frozen"]
    chosen = np.flatnonzero(rows["held"] & rows["on_card"] & (bits != 0))
    found = rows.take(chosen, (*_GROUP_HOUR, "time_us", "minutes"))
    found["time_us"] = np.minimum(masked_time(bits[chosen], found), rows["activity_measured_us"][chosen])
    return found
