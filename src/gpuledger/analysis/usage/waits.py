"""Reads every GPU workload's time in the queue, from whichever scheduler, into tables of one shape."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.billing.pricing.attributes import Attributes
from gpuledger.billing.pricing.declared_capacity import time_with_records
from gpuledger.billing.pricing.key_lookup import KeyLookup
from gpuledger.core import times
from gpuledger.core.hostlist import expand
from gpuledger.core.times import FOREVER_MS, MINUTE_MS, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.fleet import Fleet, build_fleet
from gpuledger.metering.meter import model_seen
from gpuledger.metering.run_records import codes, ints
from gpuledger.metering.spans import latest
from gpuledger.model.evidence import Kind, Subject
from gpuledger.model.hardware import slice_share
from gpuledger.model.readings import Ints
from gpuledger.model.runs import gres_in, profile_of, without_profile
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings
from gpuledger.model.usage import WorkloadRow

# A Job's controller makes its pods within seconds of being allowed to.
_AT_ONCE_MS = 2 * MINUTE_MS
# `queued_ms` is 0 where it is not known, `start_ms` is 0 if it has not started, and `left_ms` is when the wait ended.
# A wait that was still going on when the data ended has FOREVER_MS there.
_NUMBERS = pa.schema(
    [(name, pa.int64()) for name in ("queued_ms", "start_ms", "left_ms", "tasks")] + [("gpus", pa.float64())]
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
        self._attributes = Attributes(snapshot, period, settings.telemetry.max_gap_ms)
        self._lookup = KeyLookup(snapshot, settings, period)
        self._models, self._max_gap_ms = models or {}, settings.telemetry.max_gap_ms
        self._model_on = cache(self._find_model)
        self._job_times = cache(self._times_of_job)

    def tables(self, keys: Sequence[str]) -> Iterator[pa.Table]:
        """Yields the waits of pods, and then those of runs.

        Each key is a text column, with "" where the value is absent. The column `team` has only the team that a job
        table gave.
        """
        schema = pa.schema([*_NUMBERS, *((key, pa.string()) for key in keys)])
        yield pa.Table.from_pylist([self._pod(row, keys) for row in self._pods], schema)
        runs = JobFiles(self._snapshot, self._cluster_id).select(self._queued_in_period, self._period)
        yield pa.table(self._runs(runs, keys), schema)

    def data_end_ms(self) -> int:
        """Returns the end of the scheduler's records, after which nobody knows who waited."""
        files = self._snapshot.catalog.files(FileKind.RUNS, cluster_id=self._cluster_id)
        recorded = time_with_records(self._index, self._max_gap_ms)
        # A pod that has no node yet may be all that kube-state-metrics shows.
        pending = [row.known_until_ms or 0 for row in self._pods if row.state == "Pending"]
        return max([*(end_ms for _, end_ms in recorded), *(entry.end_ms for entry in files), *pending], default=0)

    @cached_property
    def _pods(self) -> list[WorkloadRow]:
        rows = self._index.workloads_not_started_by(self._period[0])
        return list({(row.namespace, row.workload, row.uid): row for row in rows}.values())

    def _find_model(self, node: str, name: str) -> str:
        seen = node and (self._models.get(node) or model_seen(self._fleet, node, self._period[1]))
        return self._inventory.model_of(node, seen or name)

    @cached_property
    def _fleet(self) -> Fleet:
        hardware = self._index.facts_of_kind(Kind.CARD, Kind.NODE)
        return build_fleet(hardware, self._index.host_votes(), self._index.demand_on, self._max_gap_ms)

    def _queued_in_period(self, runs: pa.Table) -> pa.Table:
        return runs.filter(pc.and_(pc.not_equal(runs["gres"], ""), pa.array(_left_ms(runs) >= self._period[0])))

    def _runs(self, runs: pa.Table, keys: Sequence[str]) -> dict[str, Any]:
        columns: dict[str, Any] = {
            "queued_ms": ints(runs, "eligible_ms"),
            "start_ms": ints(runs, "start_ms"),
            "left_ms": _left_ms(runs),
            "tasks": ints(runs, "tasks", 1),
            "gpus": _by_distinct(runs["gres"], self._gpus_in, pa.float64()),
        }
        for key in keys:
            if key in runs.column_names:
                columns[key] = runs[key]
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

    def _pod(self, row: WorkloadRow, keys: Sequence[str]) -> dict[str, Any]:
        gone = self._attributes.state(self._cluster_id, row) != "Pending"
        queued_ms = self._queued_ms(row)
        own = {"cluster": self._cluster, "gpu_model": self._model_on(row.node or "", ""), "team": ""}
        return {
            "queued_ms": queued_ms,
            "start_ms": row.start_ms or 0,
            "left_ms": row.start_ms or (row.known_until_ms if gone else FOREVER_MS),
            "tasks": 1,
            "gpus": row.gpus,
        } | {
            key: own[key] if key in own else self._lookup.of_pod(key, self._cluster_id, row, queued_ms) or ""
            for key in keys
        }

    def _queued_ms(self, row: WorkloadRow) -> int:
        """Returns when a pod's wait began.

        Kueue keeps a Job suspended, with no pods, until there is room, so the Job's first pods waited all that time.
        """
        if not row.created_ms or not row.owner or not row.owner.startswith("Job/"):
            return row.created_ms or 0
        created_ms, resumed_ms = self._job_times(row.namespace, row.owner)
        was_suspended = created_ms and resumed_ms - created_ms > MINUTE_MS // 2
        return created_ms if was_suspended and abs(row.created_ms - resumed_ms) <= _AT_ONCE_MS else row.created_ms

    def _times_of_job(self, namespace: str, owner: str) -> tuple[int, int]:
        """Returns when a Kubernetes Job was created and when it first started, with 0 for unknown."""
        spans = self._index.spans(Subject(Kind.OWNER, f"{namespace}/{owner}"))
        created = latest(span for span in spans if span.fact == "created")
        created_ms = int(created.get("at_ms")) if created else 0
        if not created_ms:
            return 0, 0
        starts = [int(span.get("at_ms")) for span in spans if span.fact == "started"]
        first_start_ms = min((at_ms for at_ms in starts if at_ms >= created_ms), default=None)
        return created_ms, first_start_ms or self._index.first_created_ms(namespace, owner) or 0


def _left_ms(runs: pa.Table) -> Ints:
    """Returns when each run left the queue, by starting or by ending unstarted."""
    return np.where(ints(runs, "start_ms") > 0, ints(runs, "start_ms"), ints(runs, "end_ms", FOREVER_MS))


def _by_distinct(column: pa.ChunkedArray, convert: Callable[[str], object], kind: pa.DataType) -> pa.Array:
    """Converts a column, calling `convert` only once for each distinct value."""
    which, distinct = codes(column)
    return pa.array([convert(value) for value in distinct], kind).take(which)
