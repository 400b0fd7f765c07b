"""Finds the samples of a pod that two scrape jobs read under different labels, so that only one job counts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gpuledger.core.times import MINUTE_MS, Interval
from gpuledger.model.counters import SUMMED, Counters, CounterSeries
from gpuledger.model.readings import Ints, Mask

# Jobs whose samples fit a slot about equally well are taken in a fixed order, since a change of job costs exactness.
_EQUALLY_GOOD_MS = 2 * MINUTE_MS


def find_rivals(counters: Counters, interval: Interval, slot_ms: int) -> Iterator[tuple[Interval, list[list[int]]]]:
    """Yields each slot in which several jobs have the same figure of one server, with the series of each job."""
    streams: dict[str, set[str]] = defaultdict(set)
    # Without a pod, one address may be several processes.
    is_candidate = np.array([bool(one.server.pod) and one.figure in SUMMED for one in counters.series])
    for row in np.flatnonzero(is_candidate):
        streams[counters.series[row].target].add(counters.series[row].stream)
    is_candidate &= np.array([len(streams.get(one.target, ())) > 1 for one in counters.series])
    if not is_candidate.any():
        return
    own = counters.only(is_candidate[counters.row]).between(*interval)
    is_present = np.zeros((-((interval[0] - interval[1]) // slot_ms), len(counters.series)), bool)
    is_present[(own.times_ms - interval[0]) // slot_ms, own.row] = True
    rivals: dict[bytes, list[list[list[int]]]] = {}
    for slot, present in enumerate(is_present):
        if (known := present.tobytes()) not in rivals:
            rivals[known] = list(_group_by_job({row: counters.series[row] for row in np.flatnonzero(present).tolist()}))
        start_ms = interval[0] + slot * slot_ms
        yield from (((start_ms, start_ms + slot_ms), jobs) for jobs in rivals[known])


def _group_by_job(series: Mapping[int, CounterSeries]) -> Iterator[list[list[int]]]:
    """Streams that share a counter are one job here, because their samples are counted together anyway."""
    streams: dict[tuple[str, str], set[str]] = defaultdict(set)
    for one in series.values():
        streams[one.target, one.key].add(one.stream)
    linked: dict[tuple[str, str], frozenset[str]] = {}
    for target, sharing in {(target, frozenset(own)) for (target, _), own in streams.items()}:
        joined = sharing.union(*(linked.get((target, stream), ()) for stream in sharing))
        linked |= {(target, stream): joined for stream in joined}
    groups: dict[object, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, one in series.items():
        groups[one.target, one.server, one.figure][min(linked[one.target, one.stream])].append(row)
    return ([jobs[name] for name in sorted(jobs)] for jobs in groups.values() if len(jobs) > 1)


def choose_repeats(
    slot: Interval, jobs: Sequence[Ints], times_ms: Ints, gap_ms: Ints, has_past: Mask, is_continuous: Mask
) -> Ints:
    """Returns the samples that repeat those of the job that fits the slot best.

    Each job is given as the positions of its samples in the slot.
    """
    spans = [
        (int((times_ms[own] - np.where(has_past[own], gap_ms[own], 0)).min()), int(times_ms[own].max())) for own in jobs
    ]
    misfits_ms = [abs(start_ms - slot[0]) + slot[1] - end_ms for start_ms, end_ms in spans]
    best = next(number for number, own_ms in enumerate(misfits_ms) if own_ms <= min(misfits_ms) + _EQUALLY_GOOD_MS)
    step_ms = int(gap_ms[jobs[best]][is_continuous[jobs[best]]].max(initial=MINUTE_MS))
    others: Ints = np.concatenate([own for number, own in enumerate(jobs) if number != best])
    return others[(times_ms[others] >= spans[best][0] - step_ms) & (times_ms[others] <= spans[best][1] + step_ms)]
