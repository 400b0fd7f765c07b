"""Reads from the usage files what capacity planning needs. A result can have a row for each node and hour."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuledger.analysis.waste.freezes import FrozenMinutes
from gpuledger.analysis.waste.scan import masked_time
from gpuledger.billing.rules.models import signals_of
from gpuledger.core.times import HOUR_US, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.query import partials
from gpuledger.ledger.query.frames import Frame, scan
from gpuledger.ledger.query.partials import Recipe, Tables
from gpuledger.ledger.query.usage import UsageFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.model.settings.schema import Billing
from gpuledger.model.usage import Status

NODE_KEYS = ("cluster_id", "node", "gpu_model")
ASSIGNMENT_KEYS = ("cluster_id", "gpu", "slice_profile", "namespace", "workload", "uid")
"""The columns that name one holder on one device."""
_GROUP_HOUR = ("cluster_id", "gpu_model", "hour_ms")
_IDLE_COLUMNS = (*ASSIGNMENT_KEYS, "gpu_model", "status", "time_us", "shared_us", "minutes", "idle_minutes")
_HOLDING_KEYS = (*_GROUP_HOUR, "slice_profile", "namespace", "uid", "name")
_HOLDING_SUMS = dict.fromkeys(("held_us", "rows", "whole_rows"), np.add)
_WHOLE_HOUR = 2**60 - 1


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
    """What planning takes from the usage. In each table, an hour may have several rows, which add up."""

    node_hours: list[Frame]
    """The sums by node and hour, in several parts. `steady_us` was held for the whole hour."""
    group_hours: Frame
    """The readings of held time, by GPU group and hour."""
    partial_holdings: Frame
    """What workloads held in the hours that they did not fill. `name` is empty for a run, which its uid identifies."""
    idle_rows: Frame
    """The held rows that can be part of a long idle run."""
    disbelieved_hours: Frame
    """Held time whose readings were frozen, or said idle while another signal did not."""


def hourly_use_recipe(billing: Billing, idle_criteria: IdleCriteria, by: Sequence[str]) -> Recipe:
    """Returns the recipe for `HourlyUse`. `by` names further columns for the partial holdings."""
    keys = list(dict.fromkeys((*_HOLDING_KEYS, *by)))
    signals = [f"{signal}{measured}_us" for signal in signals_of(billing) for measured in ("", "_measured")]

    def make(rows: Frame) -> Tables:
        _add_flags(rows, idle_criteria)
        return {
            "node_hours": _node_hours(rows),
            "group_hours": _group_hours(rows, signals),
            "partial_holdings": _partial(rows, keys),
            "idle_rows": _idle_rows(rows, idle_criteria),
            "disbelieved_hours": _disbelieved(rows),
        }

    columns = *_IDLE_COLUMNS, "node", "scheduler", "listed_us", "doubted_minutes", "activity_measured_us", "activity_us"
    return Recipe("capacity", (*columns, *signals, *by), make, repr((min(idle_criteria.least_minutes, 60), signals)))


def held_hours_recipe(by: Sequence[str] = ()) -> Recipe:
    """Returns the recipe for the held time by GPU group, hour and the columns of `by`."""
    keys = list(dict.fromkeys((*_GROUP_HOUR, *by)))

    def make(rows: Frame) -> Tables:
        held = rows.only(keys, held_us=rows["time_us"]).take(rows.text("status").is_in(Status.HELD))
        return {"hours": held.aggregate(keys, {"held_us": np.add})[0]}

    return Recipe("held", (*keys, "status"), make)


class PlanningQueries:
    def __init__(self, snapshot: Snapshot, during: Interval) -> None:
        entries = snapshot.catalog.files(FileKind.USAGE, during)
        self.has_data = bool(entries)
        self._snapshot, self._during, self._files = snapshot, during, UsageFiles(snapshot, entries, during)

    def hourly_use(self, billing: Billing, idle_criteria: IdleCriteria, by: Sequence[str]) -> HourlyUse:
        recipe, frozen_hours = hourly_use_recipe(billing, idle_criteria, by), idle_criteria.frozen.hours_ms
        batches = list(partials.read(self._snapshot, self._during, recipe, special_hours=frozen_hours))
        nodes, tables = [batch.pop("node_hours") for batch in batches], partials.joined(batches)
        holdings, _ = tables["partial_holdings"].aggregate(list(dict.fromkeys((*_HOLDING_KEYS, *by))), _HOLDING_SUMS)
        holdings["cards"] = holdings["rows"] * (holdings["whole_rows"] == holdings["rows"])
        disbelieved, _ = tables["disbelieved_hours"].aggregate(_GROUP_HOUR, {"time_us": np.add})
        return HourlyUse(nodes, tables["group_hours"], holdings, tables["idle_rows"], disbelieved)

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
        hours = partials.joined(partials.read(self._snapshot, self._during, held_hours_recipe(by)))["hours"]
        return hours.aggregate(list(dict.fromkeys((*_GROUP_HOUR, *by))), {"held_us": np.add})[0]


def _add_flags(rows: Frame, idle_criteria: IdleCriteria) -> Frame:
    rows["held"], rows["on_card"] = rows.text("status").is_in(Status.HELD), ~rows.text("gpu").is_in(None)
    rows["frozen"] = idle_criteria.frozen.of(rows)
    return rows


def _node_hours(rows: Frame) -> Frame:
    time_us, held, status = rows["time_us"], rows["held"], rows.text("status")
    sums = {
        "time_us": time_us,
        # GPUs that Kubernetes lists give the fleet's size as well as cards do.
        "on_cards_us": time_us * rows["on_card"] + rows["listed_us"],
        "held_us": time_us * held,
        "free_us": time_us * status.is_in(Status.FREE),
        "unknown_us": time_us * status.is_in(Status.UNKNOWN),
        "steady_us": time_us * (held & (rows["minutes"] == _WHOLE_HOUR)),
        "read_us": rows["activity_measured_us"],
        "load_us": rows["activity_us"],
    }
    keys = (*NODE_KEYS, "hour_ms")
    return rows.only(keys, **sums).aggregate(keys, dict.fromkeys(sums, np.add))[0]


def _group_hours(rows: Frame, signals: Sequence[str]) -> Frame:
    held, read_us = rows["held"], rows["activity_measured_us"]
    sums = {
        **{name: rows[name] * held for name in signals},
        # A job table's utilization counts as busy time, but is no reading of a card.
        "measured_us": read_us * (held & rows["on_card"]),
        "busy_measured_us": read_us * held,
        "busy_us": rows["activity_us"] * held,
    }
    hours = rows.only(_GROUP_HOUR, **sums, held_by_no_run=held & rows.text("scheduler").is_in(""))
    return hours.aggregate(_GROUP_HOUR, dict.fromkeys(sums, np.add) | {"held_by_no_run": np.logical_or})[0]


def _partial(rows: Frame, keys: Sequence[str]) -> Frame:
    chosen = np.flatnonzero(rows["held"] & (~rows["on_card"] | (rows["time_us"] != HOUR_US)))
    partial = rows.take(chosen, (key for key in keys if key != "name"))
    partial["name"] = rows.text("workload")[chosen].with_blanks(~rows.text("scheduler")[chosen].is_in(""))
    partial["held_us"], partial["rows"] = rows["time_us"][chosen], np.ones(len(chosen), np.int64)
    partial["whole_rows"] = partial["rows"] * (rows["on_card"][chosen] & (rows["shared_us"][chosen] == 0))
    return partial.aggregate(keys, _HOLDING_SUMS)[0]


def _idle_rows(rows: Frame, idle_criteria: IdleCriteria) -> Frame:
    idle, minutes = rows["idle_minutes"] & ~rows["frozen"], rows["minutes"]
    # A run can go on in another row, even within the hour: where the zone is off UTC's hours, two files share one.
    edges = minutes & ~((minutes << 1) & (minutes >> 1))
    may_last = (idle & edges != 0) | (np.bitwise_count(idle) >= min(idle_criteria.least_minutes, 60))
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
