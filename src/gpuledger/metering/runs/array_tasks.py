"""Matches `hpc_job` labels to the array tasks whose records have no raw id (rule 7).

sacct calls a task 12_3, and without JobIDRaw nothing says that this is job 15, as a label calls it. A label that no
record explains would bill the task's cards a second time. So if such a task was on the label's node at the time, the
label is taken to be that task's.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from gpuledger.core.hostlist import expand
from gpuledger.metering.placement.device_allocations import Named
from gpuledger.metering.runs.run_records import LABEL_LAG_MS, held_intervals, lacks_raw_id, workloads_of
from gpuledger.metering.spans import Nearby
from gpuledger.model.usage import Workload


class _Task(NamedTuple):
    array_id: int
    start_ms: int
    end_ms: int
    workload: Workload
    has_gpu_count: bool


class TasksWithoutRawIds:
    """Finds the array task, if any, that a label with an unknown job id stands for."""

    def __init__(self, runs: pa.Table, named_jobs: Mapping[str, bool]) -> None:
        """`named_jobs` maps each job id that labels name to whether a record has that id."""
        self._unexplained = {job: int(job) for job, known in named_jobs.items() if not known and _is_raw_id(job)}
        runs = runs.filter(lacks_raw_id(runs)) if self._unexplained else runs.slice(0, 0)
        by_node: dict[str, list[tuple[int, int, _Task]]] = {}
        columns = [edges.tolist() for edges in held_intervals(runs)] + [runs[c].to_pylist() for c in ("nodes", "gres")]
        for workload, start_ms, end_ms, nodes, gres in zip(workloads_of(runs), *columns, strict=True):
            task = _Task(int(re.split("[_+]", workload.name)[0][:15]), start_ms, end_ms, workload, bool(gres))
            for node in expand(nodes):
                by_node.setdefault(node, []).append((start_ms - LABEL_LAG_MS, end_ms + LABEL_LAG_MS, task))
        self._near = {
            node: Nearby([(first, after, (first, after, task)) for first, after, task in own])
            for node, own in by_node.items()
        }

    def resolve(self, node: str, start_ms: int, end_ms: int, seen: object) -> Iterator[tuple[int, int, object]]:
        """Yields an observation on a node, with any unexplained job label resolved. Other observations are unchanged.

        If only one task fits, the label names that task. If several do, the label is dropped, and rule 10 places them.
        """
        if not (isinstance(seen, Named) and node in self._near and self._is_unexplained(seen.workload)):
            yield start_ms, end_ms, seen
            return
        # No task has a lower raw id than its array.
        raw_id = self._unexplained[seen.workload.name]
        near = [piece for piece in self._near[node](start_ms, end_ms) if piece[2].array_id <= raw_id]
        edges = {at for first, after, task in near for at in (first, task.start_ms, task.end_ms, after)}
        for from_ms, until_ms in pairwise(sorted({start_ms, end_ms, *(at for at in edges if start_ms < at < end_ms)})):
            fitting = [task for first, after, task in near if first <= from_ms < after]
            # Where Slurm does not count GPUs, only the labels say what was held.
            if not any(task.has_gpu_count for task in fitting):
                yield from_ms, until_ms, seen
            elif len(fitting) == 1 and fitting[0].start_ms <= from_ms < fitting[0].end_ms:
                yield from_ms, until_ms, Named(seen.device, fitting[0].workload, seen.replica, True)

    def _is_unexplained(self, workload: Workload) -> bool:
        return not workload.namespace and not workload.scheduler and workload.name in self._unexplained


def _is_raw_id(job: str) -> bool:
    return job.isascii() and job.isdecimal() and len(job) < 16
