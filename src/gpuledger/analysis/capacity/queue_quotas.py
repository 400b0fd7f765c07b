"""Sets what each queue of Kueue, KAI or Volcano used against the quota that the scheduler gave it."""

from collections.abc import Iterator

import numpy as np

from gpuledger.analysis.capacity.demand import group_named
from gpuledger.analysis.capacity.groups import GpuGroups
from gpuledger.analysis.capacity.step_functions import TRACE_GPUS, GpuIntervals, TimeAxis, rounded
from gpuledger.analysis.waits.queue_records import QueueRecords
from gpuledger.metering.queues.figures import Queue
from gpuledger.metering.spans import Timeline
from gpuledger.model.queue_gauges import KUEUE, Figure
from gpuledger.model.readings import Floats
from gpuledger.model.results.capacity import QueueUse


def read_queue_uses(groups: GpuGroups) -> list[QueueUse]:
    """Returns a row for each queue and flavor, with those that used the most of their quota first."""
    uses = [use for cluster_id, name in groups.cluster_names.items() for use in _of_cluster(groups, cluster_id, name)]
    return sorted(uses, key=lambda use: (-(use.use_ratio or 0), use.cluster, use.queue, use.flavor or ""))


def _of_cluster(groups: GpuGroups, cluster_id: int, cluster: str) -> Iterator[QueueUse]:
    records = QueueRecords(
        groups.snapshot.index(cluster_id), groups.hours.interval, groups.settings.telemetry.max_gap_ms
    )
    admitted: dict[tuple[str, str], Timeline[float]] = {}
    for admission in records.admissions:
        for start_ms, end_ms, (name, flavor, gpus) in admission.in_use:
            admitted.setdefault((name, flavor), []).append((start_ms, end_ms, gpus))
    own_groups = [group for group in groups.by_key.values() if group.cluster.name == cluster]
    for queue in records.queues:
        watched = GpuIntervals.covering(records.time_with_workloads if queue.scheduler == KUEUE else [])
        for flavor in queue.flavors:
            named = records.model_of_flavor(flavor)
            model = group.gpu_model if (group := group_named(named, own_groups)) else named or None
            levels = _Levels(groups, queue, flavor, GpuIntervals.of(admitted.get((queue.name, flavor), [])), watched)
            if groups.admits(cluster, model) and levels.has_gpus():
                yield levels.use(cluster, model)


class _Levels:
    """One flavor of a queue at each instant. A figure is NaN where it is not known, and infinite for no limit."""

    def __init__(
        self, groups: GpuGroups, queue: Queue, flavor: str, admitted: GpuIntervals, watched: GpuIntervals
    ) -> None:
        """`admitted` has the GPUs of the queue's Workloads, which stand in for its gauge while they are `watched`."""
        self._queue, self._flavor = queue, flavor
        figures = Figure.QUOTA, Figure.MAY_BORROW, Figure.LIMIT, Figure.USED
        values = [GpuIntervals.of(queue.values(figure, flavor)) for figure in figures]
        self._axis = axis = TimeAxis(groups.hours, *values, admitted, watched)
        self._quota, may_borrow, limit, used = map(self._level, values)
        self._limit = np.where(np.isnan(limit), self._quota + may_borrow, limit)
        self._used = np.where(axis.gpus_at(watched) > 0, axis.gpus_at(admitted), used)

    def _level(self, values: GpuIntervals) -> Floats:
        is_finite, count = np.isfinite(values.gpus), values._replace(gpus=np.ones(len(values.gpus)))
        level = np.where(self._axis.gpus_at(count) > 0, self._axis.gpus_at(values.take(is_finite)), np.nan)
        return np.where(self._axis.gpus_at(count.take(~is_finite)) > 0, np.inf, level)

    def has_gpus(self) -> bool:
        """Tells whether the queue had or used any GPUs. KAI and Volcano have a quota of them for every queue."""
        return bool((self._quota > 0).any() or (self._used > 0).any())

    def use(self, cluster: str, gpu_model: str | None) -> QueueUse:
        axis, known = self._axis, np.isfinite(self._used) & ~np.isnan(self._quota)
        length, limited = axis.total(known), known & np.isfinite(self._quota)
        used, quota = np.where(known, self._used, 0), np.where(limited, self._quota, 0)
        borrowed = np.where(limited & (used > quota + TRACE_GPUS), used - quota, 0)

        def if_known(value: float) -> float | None:
            return rounded(value) if length else None

        return QueueUse(
            scheduler=self._queue.scheduler,
            cluster=cluster,
            queue=self._queue.name,
            cohort=self._queue.cohort or None,
            flavor=self._flavor or None,
            gpu_model=gpu_model,
            quota_gpus=_last_if_finite(self._quota),
            limit_gpus=_last_if_finite(self._limit),
            observed_hours=rounded(length),
            mean_used_gpus=if_known(axis.total(used) / (length or 1)),
            peak_used_gpus=if_known(used.max()),
            use_ratio=rounded(axis.total(used * limited) / axis.total(quota)) if axis.total(quota) else None,
            hours_at_quota=if_known(axis.total(limited & (used > 0) & (used > quota - TRACE_GPUS))),
            borrowed_gpu_hours=if_known(axis.total(borrowed)),
            unused_gpu_hours=if_known(axis.total(np.maximum(quota - used, 0))),
        )


def _last_if_finite(level: Floats) -> float | None:
    known = level[~np.isnan(level)]
    return rounded(known[-1]) if len(known) and np.isfinite(known[-1]) else None
