"""Finds the waiting that a scheduler's gauges show, beyond the waits that are known one by one."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import isfinite
from typing import NamedTuple

import numpy as np

from gpuledger.analysis.capacity.step_functions import TRACE_GPUS, GpuIntervals
from gpuledger.analysis.waits.pod_waits import Wait, is_suspended_kind
from gpuledger.analysis.waits.queue_records import QueueRecords
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.metering.queues.admissions import AT_ONCE_MS
from gpuledger.metering.spans import Nearby, Timeline
from gpuledger.model.queue_gauges import KUEUE, Figure


class Backlog(NamedTuple):
    """The waiting that only the gauges show."""

    gpus: GpuIntervals
    """The GPUs that were waited for, where a gauge gives their number."""
    unsized: list[Interval]
    """The time in which more jobs waited than are known, for an unknown number of GPUs."""
    watched: list[Interval]
    """The time in which Kueue's gauges or Workloads were read, and so would have shown a wait."""

    def time(self) -> list[Interval]:
        return times.union([*self.unsized, *self.gpus.intervals()])


def find_backlog(
    records: QueueRecords, waits: Sequence[Wait], job_of: Callable[[Wait], tuple[str, str]], max_gap_ms: int
) -> Backlog:
    """`job_of` names what a gauge of waiting jobs counts as one."""
    gpus: Timeline[float] = []
    jobs: Timeline[float] = []
    schedulers = set()
    watched = list(records.time_with_workloads)
    knows_quotas = any(queue.flavors for queue in records.queues if queue.scheduler == KUEUE)
    for queue in records.queues:
        # Where Kueue's quotas of GPUs are known, the jobs of a queue that has none wait for something else.
        if queue.scheduler == KUEUE and knows_quotas and not queue.flavors:
            continue
        known = records.time_with_workloads if queue.scheduler == KUEUE else []
        sized, counted = queue.values(Figure.PENDING_GPUS), queue.values(Figure.PENDING_JOBS)
        if sized or counted:
            schedulers.add(queue.scheduler)
        if queue.scheduler == KUEUE:
            watched += [(start, end) for start, end, _ in (*sized, *counted)]
        gpus += _outside(sized, known)
        jobs += _outside(counted, [*known, *((start, end) for start, end, _ in sized)])
    if not gpus and not jobs:
        return Backlog(GpuIntervals.concat([]), [], watched)
    if schedulers == {KUEUE}:
        waits = _before_admission(waits)
    waits = [wait for wait in waits if 0 < wait.queued_ms < wait.left_ms]
    by_job: dict[tuple[str, str], list[Interval]] = {}
    for wait in waits:
        by_job.setdefault(job_of(wait), []).append((wait.queued_ms, wait.left_ms))
    gpus += [(wait.queued_ms, wait.left_ms, -(wait.row.gpus or 0) * wait.pods) for wait in waits]
    jobs += [(start, end, -1) for own in by_job.values() for start, end in times.union(own)]
    unsized = times.union(_lasting_excess(jobs, max_gap_ms).intervals())
    return Backlog(_lasting_excess(gpus, max_gap_ms), unsized, watched)


def _before_admission(waits: Sequence[Wait]) -> list[Wait]:
    """Cuts each wait to the part that Kueue's gauges can have counted, so that no other wait explains them.

    A job that Kueue suspends has pods only once it is admitted. Any other pod is counted only if it is in a queue,
    which is not known where no pod has Kueue's labels.
    """
    shows_labels = any(wait.is_in_kueue for wait in waits)

    def cut(wait: Wait) -> Wait:
        may_be_gated = not is_suspended_kind(wait.row.owner) and (wait.is_in_kueue or not shows_labels)
        if may_be_gated or not wait.row.created_ms:
            return wait
        return replace(wait, left_ms=min(wait.left_ms, wait.row.created_ms))

    return list(map(cut, waits))


def mark_partial_waits(waits: Iterable[Wait], backlog: Backlog) -> None:
    """Marks the pods whose own wait may be only the end of their job's.

    Such a pod appeared while work was in the backlog, or came through Kueue while nothing showed what waited there.
    """
    unexplained, watched = backlog.time(), times.union(backlog.watched)
    for wait in waits:
        if wait.may_have_been_held:
            is_unchecked = not _just_covers(watched, wait.queued_ms) and wait.is_in_kueue
            wait.is_partial |= is_unchecked or _just_covers(unexplained, wait.queued_ms)


def _just_covers(intervals: Sequence[Interval], at_ms: int) -> bool:
    """Tells whether one of some sorted intervals has an instant in it, or ends just before."""
    before = bisect_right(intervals, at_ms, key=lambda interval: interval[0]) - 1
    return before >= 0 and at_ms <= intervals[before][1] + AT_ONCE_MS


def _outside(values: Timeline[float], intervals: Sequence[Interval]) -> Timeline[float]:
    """Returns the parts of a figure that are above 0, and lie outside the intervals."""
    near = Nearby([(*interval, interval) for interval in times.union(intervals)])
    return [
        (*part, value)
        for start, end, value in values
        if value and isfinite(value)
        for part in times.without([(start, end)], near(start, end))
    ]


def _lasting_excess(pieces: Timeline[float], max_gap_ms: int) -> GpuIntervals:
    """Returns the sum of the pieces, wherever it stays above 0 for longer than a gauge can lag behind the records."""
    total = GpuIntervals.of(pieces).merged()
    is_over = total.gpus > TRACE_GPUS
    run = np.cumsum(~is_over)
    lasted_ms = np.bincount(run, (total.end_ms - total.start_ms) * is_over)[run]
    return total.take(is_over & (lasted_ms > max_gap_ms))
