"""Reads every GPU workload's time in the queue, from whichever scheduler, into tables of one shape."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.analysis.usage.card_sizes import find_memory_requests, size_by_cards
from gpuledger.analysis.waits.backlog import Backlog, find_backlog, mark_partial_waits
from gpuledger.analysis.waits.node_sizes import largest_node_gpus
from gpuledger.analysis.waits.pod_waits import PodWaits, Wait
from gpuledger.analysis.waits.queue_records import QueueRecords
from gpuledger.billing.pricing.capacity.declared_capacity import fleet_of, time_with_records
from gpuledger.billing.pricing.lookup.key_lookup import KeyLookup
from gpuledger.core import times
from gpuledger.core.hostlist import expand
from gpuledger.core.times import FOREVER_MS, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.meter import model_seen
from gpuledger.metering.nodes.fleet import Fleet
from gpuledger.metering.runs.run_records import codes, ints
from gpuledger.model.evidence import Facts, Kind
from gpuledger.model.hardware import slice_share
from gpuledger.model.readings import Ints
from gpuledger.model.runs import gres_in, profile_of, without_profile
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings

_NUMBERS = pa.schema(
    [
        # When the wait began, or 0 where that is not known.
        ("queued_ms", pa.int64()),
        # When the workload started, or 0 if it has not.
        ("start_ms", pa.int64()),
        # When the wait ended, or FOREVER_MS if it was still going on when the data ended.
        ("left_ms", pa.int64()),
        # When the workload was ended by preemption, or 0 if it was not.
        ("preempted_ms", pa.int64()),
        # How many like workloads the row stands for, and the GPUs of each, which are NaN where they are not known.
        ("tasks", pa.int64()),
        ("gpus", pa.float64()),
        # Whether the workload's job may have waited before `queued_ms` as well.
        ("is_partial", pa.bool_()),
        ("fits_no_node", pa.bool_()),
    ]
)


class Waits:
    """The waits of one cluster."""

    def __init__(
        self,
        snapshot: Snapshot,
        cluster_id: int,
        settings: Settings,
        period: Interval,
        models: Mapping[str, str] | None = None,
    ) -> None:
        """`models` has the GPU models of some nodes, which then need not be worked out."""
        self._snapshot, self._cluster_id, self._period = snapshot, cluster_id, period
        self._index, self._cluster = snapshot.index(cluster_id), snapshot.catalog.clusters()[cluster_id]
        self._inventory = Inventory(settings, self._cluster, times.local_date(period[1] - 1, settings.zone))
        self._lookup = KeyLookup(snapshot, settings, period)
        self._attributes = self._lookup.attributes
        self._models, self._max_gap_ms = models or {}, settings.telemetry.max_gap_ms
        self._model_on = cache(self._find_model)
        self.queue_records = QueueRecords(self._index, period, self._max_gap_ms)
        reserving = {name for dialect in settings.telemetry.dialect for name in dialect.reservation_namespaces}
        self._pod_waits = PodWaits(self._index, self._attributes, self.queue_records, period, reserving)

    def tables(self, keys: Sequence[str]) -> Iterator[pa.Table]:
        """Yields the waits of pods, and then those of runs.

        Each key is a text column, with "" where the value is absent. The column `team` has only the team that a job
        table gave.
        """
        schema = pa.schema([*_NUMBERS, *((key, pa.string()) for key in keys)])
        mark_partial_waits(self._of_pods, self.backlog)
        yield pa.table(self._pods(self._of_pods, keys), schema)
        runs = JobFiles(self._snapshot, self._cluster_id).select(self._queued_in_period, self._period)
        yield pa.table(self._runs(runs, keys), schema)

    def data_end_ms(self) -> int:
        """Returns the end of the scheduler's records, after which nobody knows who waited."""
        files = self._snapshot.catalog.files(FileKind.RUNS, cluster_id=self._cluster_id)
        recorded = time_with_records(self._index, self._max_gap_ms)
        ends_ms = [*(end_ms for _, end_ms in recorded), *(entry.end_ms for entry in files)]
        return max([*ends_ms, self._pod_waits.last_seen_waiting_ms()])

    @cached_property
    def backlog(self) -> Backlog:
        """The waiting that only a scheduler's gauges show."""
        return find_backlog(self.queue_records, self._of_pods, self._pod_waits.job_of, self._max_gap_ms)

    @cached_property
    def _of_pods(self) -> list[Wait]:
        waits = self._pod_waits.waits(self.data_end_ms() - self._max_gap_ms)
        if requests := find_memory_requests(self._index, waits, self._max_gap_ms):
            size_by_cards(requests, self._fleet, self._hardware, self._inventory)
        return waits

    @cached_property
    def _largest_node(self) -> float:
        return largest_node_gpus(self._fleet, self._hardware, self._inventory)

    def _find_model(self, node: str, name: str) -> str:
        seen = node and (self._models.get(node) or model_seen(self._fleet, node, self._period[1]))
        return self._inventory.model_of(node, seen or name)

    @cached_property
    def _hardware(self) -> Facts:
        return self._index.facts_of_kind(Kind.CARD, Kind.NODE)

    @cached_property
    def _fleet(self) -> Fleet:
        return fleet_of(self._index, self._max_gap_ms)

    def _queued_in_period(self, runs: pa.Table) -> pa.Table:
        is_recent = np.maximum(_left_ms(runs), _preempted_ms(runs)) >= self._period[0]
        return runs.filter(pc.and_(pc.not_equal(runs["gres"], ""), pa.array(is_recent)))

    def _runs(self, runs: pa.Table, keys: Sequence[str]) -> dict[str, Any]:
        columns: dict[str, Any] = {
            "queued_ms": ints(runs, "eligible_ms"),
            "start_ms": ints(runs, "start_ms"),
            "left_ms": _left_ms(runs),
            "preempted_ms": _preempted_ms(runs),
            "tasks": ints(runs, "tasks", 1),
            "gpus": _by_distinct(runs["gres"], self._gpus_in, pa.float64()),
            "is_partial": pa.repeat(False, len(runs)),
            "fits_no_node": pa.repeat(False, len(runs)),
        }
        for key in keys:
            if key in runs.column_names:
                columns[key] = runs[key].fill_null("")
            elif key == "gpu_model":
                both = pc.binary_join_element_wise(runs["nodes"], runs["gres"], "\0")
                columns[key] = _by_distinct(both, lambda text: self._model_of_run(*text.split("\0", 1)), pa.string())
            elif key == "parent_account":
                columns[key] = _by_distinct(runs["account"], self._parent_of, pa.string())
            elif key == "queue":
                columns[key] = runs["partition"]
            elif key == "node":
                columns[key] = _by_distinct(runs["nodes"], lambda nodes: (expand(nodes) or ("",))[0], pa.string())
            elif key == "workload":
                columns[key] = runs["job"]
            else:
                columns[key] = pa.repeat(self._cluster if key == "cluster" else "", len(runs))
        return columns

    def _parent_of(self, account: str) -> str:
        return self._attributes.parent_account(self._cluster_id, account, self._period[1]) or ""

    def _gpus_in(self, gres: str) -> float:
        """Returns the GPUs that a job asks for.

        A waiting job has no node yet, so a shard is worth what it is on any declared node.
        """
        total = 0.0
        for kind, name, count in gres_in(gres):
            declared = (self._inventory.units_a_gpu(node, kind) for node in self._inventory.by_node)
            units_per_gpu = 1 if kind == "gpu" else next(filter(None, declared), 0)
            if units_per_gpu:
                share = slice_share(profile_of(name), name) if profile_of(name) else 1
                total += count / units_per_gpu * share
        return total

    def _model_of_run(self, nodes: str, gres: str) -> str:
        return self._model_on((expand(nodes) or ("",))[0], without_profile(gres_in(gres)[0][1]))

    def _pods(self, waits: Sequence[Wait], keys: Sequence[str]) -> dict[str, Any]:
        columns: dict[str, Any] = {
            "queued_ms": [wait.queued_ms for wait in waits],
            "start_ms": [wait.start_ms for wait in waits],
            "left_ms": [wait.left_ms for wait in waits],
            "preempted_ms": [wait.preempted_ms for wait in waits],
            "tasks": [wait.pods for wait in waits],
            "gpus": [np.nan if wait.row.gpus is None else wait.row.gpus for wait in waits],
            "is_partial": [wait.is_partial for wait in waits],
            "fits_no_node": list(map(self._fits_no_node, waits)),
        }
        for key in keys:
            if key == "gpu_model":
                columns[key] = [
                    self._model_on(one.row.node or "", "" if one.row.node else one.gpu_model) for one in waits
                ]
            elif key in ("cluster", "team", "account"):
                columns[key] = pa.repeat(self._cluster if key == "cluster" else "", len(waits))
            else:
                columns[key] = [
                    self._lookup.of_pod(key, self._cluster_id, one.row, one.queued_ms) or "" for one in waits
                ]
        return columns

    def _fits_no_node(self, wait: Wait) -> bool:
        gpus, has_started = wait.row.gpus or 0, wait.row.node or wait.start_ms
        return wait.fits_no_card or (not has_started and gpus > 1 and gpus > self._largest_node)


def _left_ms(runs: pa.Table) -> Ints:
    """Returns when each run left the queue, by starting or by ending unstarted."""
    return np.where(ints(runs, "start_ms") > 0, ints(runs, "start_ms"), ints(runs, "end_ms", FOREVER_MS))


def _preempted_ms(runs: pa.Table) -> Ints:
    was_preempted = pc.equal(runs["state"], "PREEMPTED").fill_null(False).to_numpy() & (ints(runs, "start_ms") > 0)
    return np.where(was_preempted, ints(runs, "end_ms"), 0)


def _by_distinct(column: pa.ChunkedArray, convert: Callable[[str], object], kind: pa.DataType) -> pa.Array:
    """Converts a column, calling `convert` only once for each distinct value."""
    which, distinct = codes(column)
    return pa.array([convert(value) for value in distinct], kind).take(which)
