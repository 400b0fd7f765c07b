"""The report on how long work waits for GPUs. By rule 1, a wait is counted only as far as the data goes."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import timedelta
from math import ceil
from typing import cast

import numpy as np
import pyarrow as pa

from gpuledger.analysis.waits.waits import Waits
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.measures import Key, in_key_order
from gpuledger.billing.pricing.payers import read_departments
from gpuledger.billing.rules.bookings import Booking
from gpuledger.billing.rules.departments import Departments
from gpuledger.billing.rules.rules import Rules, classify_values
from gpuledger.core import times
from gpuledger.core.findings import Finding, counted
from gpuledger.core.formatting import number
from gpuledger.core.times import FOREVER_MS, HOUR_MS, SECOND_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.runs.run_records import codes, ints
from gpuledger.model.keys import BOOKING_KEYS
from gpuledger.model.readings import Ints, concatenate
from gpuledger.model.results.rows import QueueMeasures, QueueRow
from gpuledger.model.results.usage import QueueReport
from gpuledger.model.settings.schema import Settings

# Each class of size has the most GPUs that belong to it, and its name.
_SIZES = ((0.999, "<1"), (1, "1"), (4, "2-4"), (8, "5-8"), (32, "9-32"), (128, "33-128"), (np.inf, ">128"))
# An unknown size sorts last, and has no name.
_SIZE_NAMES = [*(name for _, name in _SIZES), None]
# These name the team where no rule does.
_NAME_TEAMS = ("team", "namespace", "account")


def team_keys(settings: Settings) -> set[str]:
    """Returns all the keys that the team rules ask about."""
    return {key for rule in settings.team for key in (*rule.match, rule.name_from) if key}


class Queues:
    """The waits of a period, in groups."""

    def __init__(
        self,
        snapshot: Snapshot,
        settings: Settings,
        period: Interval,
        by: Sequence[str],
        where: Filter,
        objective_ms: int,
        now_ms: int,
    ) -> None:
        self._settings, self._period = settings, period
        self._by, self._objective_ms = by, objective_ms
        stored = {*_NAME_TEAMS, *by, *where.keys, *team_keys(settings)}
        keys = sorted(stored - {"size", "day", "month", *BOOKING_KEYS})
        tables = []
        self._of_fleet: list[Finding] = []
        for cluster_id, cluster in snapshot.catalog.clusters().items():
            waits = Waits(snapshot, cluster_id, settings, period)
            data_end_ms = waits.data_end_ms()
            for table in waits.tables(keys):
                tables.append(table.append_column("data_end_ms", pa.repeat(data_end_ms, len(table))))
            # The gauges are of whole queues, so no filter can choose a part of them and no tenant may hear of them.
            if not where.keys and (backlog := times.within(waits.backlog.time(), [period])):
                self._of_fleet.append(_waits_missing(cluster, backlog))
        so_far = period[0], min(period[1], now_ms)
        self._queue = _Queue(pa.concat_tables(tables), so_far, objective_ms) if tables else None
        needs_tree = stored & {*BOOKING_KEYS}
        tree = read_departments(snapshot, settings, Rules(settings)) if needs_tree else None
        self.groups = self._queue.groups(keys, by, where, settings, tree) if self._queue else {}

    def report(self, groups: Mapping[Key, Ints] | None = None) -> QueueReport:
        """Reports on some of the groups, by default on all."""
        of_fleet = self._of_fleet if groups is None else []
        by, queue, groups = self._by, self._queue, self.groups if groups is None else groups
        order = sorted(
            in_key_order(groups),
            key=lambda key: [_SIZE_NAMES.index(v) for k, v in zip(by, key, strict=True) if k == "size"],
        )
        rows = [
            cast(QueueRow, {**dict(zip(by, key, strict=True)), **queue.measures(groups[key])}) for key in order if queue
        ]
        everyone = concatenate(list(groups.values()))
        findings = list(queue.findings(everyone, self._settings)) if queue and rows else [_empty_period()]
        return QueueReport(
            start=times.to_datetime(self._period[0]),
            end=times.to_datetime(self._period[1]),
            by=list(by),
            objective_seconds=self._objective_ms / SECOND_MS,
            rows=rows,
            totals=queue.measures(everyone) if queue and rows else {},
            findings=[*of_fleet, *findings],
        )


class _Queue:
    """All waits of a period, as arrays with one element for each row of the table of waits."""

    def __init__(self, waits: pa.Table, period: Interval, objective_ms: int) -> None:
        self._waits, self._period, self._objective_ms = waits, period, objective_ms
        self._queued_ms, start_ms, left_ms = (ints(waits, name) for name in ("queued_ms", "start_ms", "left_ms"))
        self._tasks, self._gpus = ints(waits, "tasks"), waits["gpus"].to_numpy()
        self._known = self._queued_ms > 0
        self._is_whole = self._known & ~waits["is_partial"].to_numpy()
        self._fits_no_node = waits["fits_no_node"].to_numpy()
        preempted_ms = ints(waits, "preempted_ms")
        self._preempted = (preempted_ms >= period[0]) & (preempted_ms < period[1])
        self._preempted_gpu_ms = (preempted_ms - start_ms) * self._preempted * np.nan_to_num(self._gpus)
        self._started = (start_ms >= period[0]) & (start_ms < period[1])
        self._waiting = self._known & (self._queued_ms < period[1]) & (left_ms >= period[1])
        # Waiting stops where the data does (rule 1). What still waited then is counted, with its wait so far.
        self._data_end_ms = ints(waits, "data_end_ms")
        left_ms = np.where(left_ms == FOREVER_MS, self._data_end_ms, left_ms)
        self._waiting &= left_ms > period[0]
        self._wait_ms = np.maximum(np.minimum(left_ms, period[1]) - self._queued_ms, 0)
        in_period_ms = np.clip(left_ms, *period) - np.clip(self._queued_ms, *period)
        self._in_period = self._known & (in_period_ms > 0)
        self._gpu_ms = in_period_ms * self._in_period * np.nan_to_num(self._gpus) * self._tasks
        self._counted_ms = np.minimum(left_ms, period[1] - 1)

    def groups(
        self, keys: Sequence[str], by: Sequence[str], where: Filter, settings: Settings, tree: Departments | None
    ) -> dict[Key, Ints]:
        """Returns the numbers of each group's rows.

        The team rules are applied once to each distinct set of attributes, as of the day that the wait ended.
        """
        rows = np.flatnonzero(self._started | self._waiting | self._in_period | self._preempted)
        if not len(rows):
            return {}
        days = [times.local_date(self._period[0], settings.zone)]
        while times.midnight_ms(days[-1] + timedelta(days=1), settings.zone) < self._period[1]:
            days.append(days[-1] + timedelta(days=1))
        by_day = {"day", "month"} & {*by, *where.keys} or any(rule.start or rule.until for rule in settings.team)
        by_day = by_day or bool(tree and tree.dates)
        midnights_ms = [times.midnight_ms(day, settings.zone) for day in days[1:]] if by_day else []
        columns = {key: self._waits[key].take(rows) for key in keys}
        for key in {*keys} - {*by, *where.keys, *_NAME_TEAMS}:
            columns[key] = _join_alike(columns[key], classify_values(settings, key))
        table = pa.table(columns | {"row": rows})
        table = table.append_column("day", pa.array(np.searchsorted(midnights_ms, self._counted_ms[rows], "right")))
        table = table.append_column("size", pa.array(np.searchsorted([most for most, _ in _SIZES], self._gpus[rows])))
        alike = table.group_by([*keys, "day", "size"], use_threads=False).aggregate([("row", "list")])
        groups: dict[Key, list[Ints]] = {}
        rules = Rules(settings)
        for found, members in zip(alike.drop_columns("row_list").to_pylist(), alike["row_list"], strict=True):
            day = days[found["day"]]
            values: dict[str, str | None] = {key: found[key] or None for key in keys}
            values |= {"day": day.isoformat(), "month": day.isoformat()[:7], "size": _SIZE_NAMES[found["size"]]}
            values["team"] = team = rules.team(day, values.get)[0]
            if tree:
                values |= Booking(tree.path_of(team, day)).key_values()
            if where.admits(values):
                groups.setdefault(tuple(values[key] for key in by), []).append(members.values.to_numpy())
        return {key: concatenate(parts) for key, parts in groups.items()}

    def measures(self, rows: Ints) -> QueueMeasures:
        waited = self._wait_ms[rows[self._started[rows] & self._is_whole[rows]]] / SECOND_MS
        waiting = rows[self._waiting[rows]]
        p50, p95, longest = np.percentile(waited, [50, 95, 100]).round(3).tolist() if len(waited) else [None] * 3
        return {
            "started": int(self._tasks[rows[self._started[rows]]].sum()),
            "waiting": int(self._tasks[waiting].sum()),
            "wait_p50_seconds": p50,
            "wait_p95_seconds": p95,
            "wait_max_seconds": longest,
            "longest_waiting_seconds": int(self._wait_ms[waiting].max()) / SECOND_MS if len(waiting) else None,
            "waiting_gpu_hours": round(float(self._gpu_ms[rows].sum()) / HOUR_MS, 6)
            if (self._known[rows] & ~np.isnan(self._gpus[rows])).any()
            else None,
            "met_objective_ratio": float(np.mean(waited * SECOND_MS <= self._objective_ms)) if len(waited) else None,
            "preempted": int(self._preempted[rows].sum()),
            "preempted_gpu_hours": round(float(self._preempted_gpu_ms[rows].sum()) / HOUR_MS, 6),
        }

    def findings(self, rows: Ints, settings: Settings) -> Iterator[Finding]:
        started = rows[self._started[rows]]
        if unknown := int(self._tasks[started[~self._is_whole[started]]].sum()):
            yield Finding(
                "wait_unknown",
                "warning",
                "queue",
                f"The wait of {counted(unknown, 'started workload')} is not known, and is in no percentile.",
                "It needs kube_pod_created, sacct's Eligible or Submit column, or a table's `submitted`. "
                "For a job that Kueue holds back, it needs the API server.",
            )
        waited = rows[self._in_period[rows]]
        if unsized := int(self._tasks[waited[np.isnan(self._gpus[waited])]].sum()):
            yield Finding(
                "waiting_unsized",
                "warning",
                "queue",
                f"The GPUs of {counted(unsized, 'waiting workload')} are not known, and are in no GPU-hours.",
                "A claim's GPUs are known once it is allocated. Name any other resource in telemetry.gpu_resources.",
            )
        if len(oversized := waited[self._fits_no_node[waited]]):
            yield fits_no_node(int(self._tasks[oversized].sum()), float(self._gpus[oversized].max()))
        until_ms = int(self._data_end_ms[rows[self._waiting[rows]]].min(initial=FOREVER_MS))
        if until_ms < self._period[1] - HOUR_MS:
            yield Finding(
                "queue_not_current",
                "warning",
                "queue",
                f"The scheduler's records end at {times.rfc3339(until_ms, settings.zone)}. What was waiting then is "
                "counted as still waiting, with its wait up to that time.",
                "Ingest again, or end the period there.",
            )


def _join_alike(column: pa.ChunkedArray, classify: Callable[[str | None], Hashable]) -> pa.Array:
    """Replaces each value with the first of its class. Pods have very many owners, and rules tell few of them apart."""
    which, distinct = codes(column)
    firsts: dict[Hashable, str] = {}
    return pa.array([firsts.setdefault(classify(value or None), value) for value in distinct], pa.string()).take(which)


def fits_no_node(pods: int, most_gpus: float) -> Finding:
    return Finding(
        "fits_no_node",
        "warning",
        "queue",
        f"{counted(pods, 'pod')} asked for more GPUs than any node has had, or for more memory than any card. "
        f"The largest asked for {counted(ceil(most_gpus), 'GPU')}. "
        "More nodes would not start such a pod, so `capacity` does not count it as demand.",
        "Find it with `gpuledger queue --by namespace,workload,size`, and split it or correct its request.",
    )


def _waits_missing(cluster: str, backlog: Sequence[Interval]) -> Finding:
    hours = sum(end - start for start, end in backlog) / HOUR_MS
    return Finding(
        "waits_missing",
        "warning",
        cluster,
        f"For {number(hours)} hours, the scheduler's gauges in {cluster} show more waiting than is reported here. "
        "A job that is held back has no pods, and no series names it.",
        "For Kueue, read its Workloads with `gpuledger ingest kubernetes`, or let the service watch them.",
    )


def _empty_period() -> Finding:
    return Finding(
        "empty_period",
        "warning",
        "period",
        "No GPU workload that the ledger knows of started or waited in this period.",
        "Waits come from kube-state-metrics, sacct or a job table. Check the period, --where, and what was ingested.",
    )
