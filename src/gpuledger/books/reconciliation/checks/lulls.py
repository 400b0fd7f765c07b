"""Saved records have no jobs for far longer than is usual in their cluster.

A file does not say what it leaves out. But an export lists every job that touches its period, so one that was cut
short, or saved for too short a period, lacks exactly those jobs that came and went in the remaining time. A lull is a
time in which no job came and went.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.runs import count_gpus
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.books.reconciliation.silences import Source, find_silences
from gpuledger.books.reconciliation.stops import find_stops
from gpuledger.core import times
from gpuledger.core.times import DAY_MS, FOREVER_MS, HOUR_MS, LATEST_MS, Interval
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.metering.runs.run_records import held_intervals, holding_during, ints

# What is usual is learnt from the month itself and from this time before it.
_LEARNT_FROM_MS = 31 * DAY_MS
# Fewer lulls than this do not show what is usual.
_FEWEST_LULLS = 20
# The longest few may all be gaps in the data, so the next one stands for the longest usual lull.
_UNUSUAL_LULLS = 3
_TIMES_THE_USUAL = 6
# The end of a month is where files fall short, and few lulls lie there by chance.
_TIMES_THE_USUAL_AT_MONTH_END = 4
# This is a little under a day, so that a missing last day is found.
_SHORTEST_MS = 20 * HOUR_MS
# A cluster that is used in bursts is not judged. This share of its ordinary time must be in shorter lulls than that.
_STEADY_SHARE = 2 / 3
# Until four weekends have been seen, a lull must be longer than a long weekend.
_FOUR_WEEKENDS_MS = 28 * DAY_MS
_LONG_WEEKEND_MS = 4 * DAY_MS
# The cluster's size and its queue are taken from this time before a lull.
_LOOK_BACK_MS = 7 * DAY_MS

_HAPPENED = (
    "the saved records have no job that both began and ended. So long a lull is unusual, and jobs may be missing"
)
_IF_QUIET = " If the cluster was closed or unused, accept this break."
_IN_SACCT = Cause(
    "missing_data",
    "records_missing",
    _HAPPENED,
    "Run `gpuledger ingest sacct` for that time, or save it again: a file may have been cut short, and sacct's "
    "--endtime must be the day after the last." + _IF_QUIET,
)
_IN_A_TABLE = Cause("missing_data", "records_missing", _HAPPENED, "Ingest the job table of that time." + _IF_QUIET)


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in scope.clusters:
        witnesses = scope.witnesses(cluster_id)
        if not witnesses.saved_records:
            continue
        silences = [one.during for one in find_silences(scope, witnesses) if one.source is Source.SACCT]
        claimed = times.union([*witnesses.saved_records, *silences])
        doubtful = times.without(times.within(claimed, [scope.during]), _time_read_from_slurm(scope, cluster_id))
        if not doubtful:
            continue
        for lull in _find_long_lulls(scope, cluster_id, min(claimed[-1][1], scope.now_ms)):
            # Telemetry shows whether the cards worked, and a stop with jobs still running is a break already.
            stops = [stop.silence.during for stop in find_stops(scope, cluster_id)]
            parts = times.without(times.within(doubtful, [lull]), [*witnesses.telemetry, *stops])
            # A lull reaches a little past the gap that makes it, and those edges are no break of their own.
            if 2 * _sum_lengths(parts) > _sum_lengths(times.within([lull], [scope.during])):
                yield from _doubt_lull(scope, cluster_id, lull, parts)


def _time_read_from_slurm(scope: Scope, cluster_id: int) -> list[Interval]:
    """Returns the time for which sacct itself was asked. Its answer is whole, however few jobs it has."""
    return times.union(
        window
        for source, (brought, windows) in scope.snapshot.catalog.sources().items()
        if source.startswith("sacct") and any(own == cluster_id for own, _ in brought)
        for window in windows
    )


def _find_long_lulls(scope: Scope, cluster_id: int, until_ms: int) -> list[Interval]:
    zone = scope.settings.zone
    month = times.month_interval(times.local_date(scope.during[0], zone).replace(day=1), zone)
    # A lull that is cut by the month's end is judged by what follows it too.
    during = month[0] - _LEARNT_FROM_MS, min(until_ms, month[1] + _LONG_WEEKEND_MS)
    lulls = _divide_into_lulls(JobFiles(scope.snapshot, cluster_id), during)
    if len(lulls) < _FEWEST_LULLS:
        return []
    usual_ms = sorted(end_ms - start_ms for start_ms, end_ms in lulls)[-1 - _UNUSUAL_LULLS]
    knows_weekends = lulls[-1][0] - lulls[0][0] >= _FOUR_WEEKENDS_MS

    def is_long(lull: Interval) -> bool:
        factor = _TIMES_THE_USUAL_AT_MONTH_END if lull[0] < month[1] <= lull[1] else _TIMES_THE_USUAL
        return lull[1] - lull[0] > max(factor * usual_ms, _SHORTEST_MS if knows_weekends else _LONG_WEEKEND_MS)

    ordinary = [lull for lull in lulls if not is_long(lull)]
    short = [lull for lull in ordinary if lull[1] - lull[0] <= _SHORTEST_MS]
    if _sum_lengths(short) < _STEADY_SHARE * _sum_lengths(ordinary):
        return []
    return [lull for lull in lulls if is_long(lull) and scope.clip(*lull)]


def _sum_lengths(intervals: list[Interval]) -> int:
    return sum(end_ms - start_ms for start_ms, end_ms in intervals)


def _divide_into_lulls(job_files: JobFiles, during: Interval) -> list[Interval]:
    """Cuts the time after the first job into whole hours, at each point where another job has come and gone."""
    hours = -((during[0] - during[1]) // HOUR_MS)
    if hours <= 0:
        return []
    # For each hour, this is the earliest end of a job that came in it.
    first_end_ms = np.full(hours, FOREVER_MS)
    for _, runs in job_files.columns(["submitted_ms", "start_ms", "end_ms", "finished"], during):
        came_ms = np.minimum(ints(runs, "submitted_ms", LATEST_MS), ints(runs, "start_ms", LATEST_MS))
        end_ms = ints(runs, "end_ms")
        whole = (ints(runs, "finished") > 0) & (during[0] <= came_ms) & (came_ms <= end_ms) & (end_ms < during[1])
        np.minimum.at(first_end_ms, (came_ms[whole] - during[0]) // HOUR_MS, end_ms[whole])
    next_end_ms = np.minimum.accumulate(first_end_ms[::-1])[::-1].tolist()
    edges_ms, hour = [], 0
    while hour < hours:
        hour = min(hours, (next_end_ms[hour] - during[0]) // HOUR_MS + 1)
        edges_ms.append(min(during[0] + hour * HOUR_MS, during[1]))
    return list(pairwise(edges_ms))


def _doubt_lull(scope: Scope, cluster_id: int, lull: Interval, parts: list[Interval]) -> Iterator[Doubt]:
    """Yields doubts for the most GPUs that the cluster held at once before the lull, less what is billed in it."""
    before = lull[0] - _LOOK_BACK_MS, lull[0]
    runs = JobFiles(scope.snapshot, cluster_id).select(lambda own: own, (before[0], lull[1]))
    earlier = holding_during(runs, before)
    if not len(earlier) or _was_queue_held(runs, lull):
        return
    cause = _IN_A_TABLE if earlier["table"][0].as_py() else _IN_SACCT
    most_gpus, gpus = _count_most_gpus(earlier), count_gpus(runs)
    start, end = held_intervals(runs)
    for part in parts:
        billed_ms = (gpus * (end.clip(*part) - start.clip(*part))).sum()
        if (missing_us := round((most_gpus * (part[1] - part[0]) - billed_ms) * 1000)) > 0:
            yield Doubt(cause, scope.clusters[cluster_id], None, part, missing_us)


def _was_queue_held(runs: pa.Table, lull: Interval) -> bool:
    """Tells whether jobs waited through the middle of the lull while none started, as they do in maintenance."""
    quarter_ms = (lull[1] - lull[0]) // 4
    from_ms, until_ms = lull[0] + quarter_ms, lull[1] - quarter_ms
    start, eligible = ints(runs, "start_ms"), ints(runs, "eligible_ms")
    left_queue = np.where(start > 0, start, ints(runs, "end_ms", LATEST_MS))
    # A job that had waited for long already may be one that can never run.
    waited = (lull[0] - _LOOK_BACK_MS < eligible) & (eligible < from_ms) & (left_queue > until_ms)
    return bool(waited.any() and not ((from_ms < start) & (start < until_ms)).any())


def _count_most_gpus(runs: pa.Table) -> float:
    gpus = count_gpus(runs)
    changes = np.concatenate([gpus, -gpus])
    order = np.lexsort((changes, np.concatenate(held_intervals(runs))))
    return float(changes[order].cumsum().max())
