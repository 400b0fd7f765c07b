"""Treats readings as step functions of time, many at once on one axis, with exact integer integrals.

A reading lasts until the next (rule 1), readings of one instant are averaged (rule 2), and a dropped value is seen but
not measured (rule 3).

Timeline `n` at instant `t` is the point `n * STRIDE + t`, where `t` counts from `Timelines.zero_ms`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuledger.metering.readings.series import STRIDE, SeriesArrays
from gpuledger.metering.spans import DEFAULT_STEP_MS
from gpuledger.model.readings import DROPPED, Ints, Mask, gather_groups, offsets_of


@dataclass(frozen=True)
class Steps:
    """Steps that never overlap. A step whose value is DROPPED was seen, and not measured."""

    starts: Ints
    ends: Ints
    values: Ints

    @classmethod
    def from_series(cls, series: SeriesArrays, timelines: Ints, max_gap_ms: int) -> "Steps":
        """Makes each sample a step that lasts until the next sample of its timeline (rule 1).

        `timelines` gives the timeline of each series. Samples that share an instant are averaged.
        """
        by_series = series.on_axis(timelines)
        if not len(series):
            return cls(by_series, by_series, by_series)
        order = np.argsort(by_series, kind="stable")
        at, values = by_series[order], series.values[order]
        ends = np.append(at[1:], at[-1] + STRIDE)
        gap = ends - at
        # A sample that nothing follows lasts as long as the gap before it in its own series. Of several such samples at
        # one instant, the longest gap counts.
        last = np.flatnonzero(gap > max_gap_ms)
        bounds, copies = _ranges(np.searchsorted(at, at[last]), last + 1)
        sample = order[copies]
        own_step = by_series[sample] - by_series[sample - 1]
        begins_series = series.offsets[np.searchsorted(series.offsets, sample)] == sample
        own_step[begins_series | (own_step > max_gap_ms)] = DEFAULT_STEP_MS
        ends[last] = at[last] + np.maximum.reduceat(own_step, bounds[:-1])
        stays = gap > 0
        if stays.all():
            return cls(at, ends, values)
        _average_copies(values, np.flatnonzero(~stays))
        return cls(at[stays], ends[stays], values[stays])

    def __len__(self) -> int:
        return len(self.starts)

    def or_else(self, other: "Steps") -> "Steps":
        """Returns these steps where they have a measurement, and the other's elsewhere."""
        if not len(other) or not len(self):
            return self if len(self) else other
        if np.array_equal(self.starts, other.starts) and np.array_equal(self.ends, other.ends):
            return Steps(self.starts, self.ends, np.where(self.values == DROPPED, other.values, self.values))
        edges = np.concatenate([self.starts, other.starts, self.runs()[1], other.runs()[1]])
        edges.sort(kind="stable")
        edges = edges[np.diff(edges, prepend=-1) > 0]
        own = self._values_at(edges[:-1])
        return Steps(edges[:-1], edges[1:], np.where(own == DROPPED, other._values_at(edges[:-1]), own))

    def change_values(self, starts: Ints, ends: Ints, change: Callable[[Ints], Ints]) -> "Steps":
        """Returns these steps with other values in some intervals, which are in order and do not overlap."""
        if not len(starts) or not len(self):
            return self
        edges = np.unique(np.concatenate([self.starts, self.ends, starts, ends]))
        values = self._values_at(edges[:-1])
        inside = Steps(starts, ends, np.ones(len(starts), np.int64))._values_at(edges[:-1]) == 1
        values[inside] = change(values[inside])
        return Steps(edges[:-1], edges[1:], values)

    def runs(self) -> tuple[Ints, Ints]:
        """Returns the starts and ends of the runs of steps that have no gap."""
        breaks = np.flatnonzero(~self.meets_next)
        return np.append(self.starts[:1], self.starts[breaks + 1]), np.append(self.ends[breaks], self.ends[-1:])

    def integrals(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """Returns, for each interval, the milliseconds measured and the sum of value times milliseconds."""
        if not len(self):
            return np.zeros(len(starts), np.int64), np.zeros(len(starts), np.int64)
        upto = []
        for edge in (starts, ends):
            index = np.maximum(np.searchsorted(self.starts, edge, side="right") - 1, 0)
            inside = np.clip(edge, self.starts[index], self.ends[index]) - self.starts[index]
            inside *= self.values[index] != DROPPED
            upto.append((self._sums[0][index] + inside, self._sums[1][index] + inside * self.values[index]))
        return upto[1][0] - upto[0][0], upto[1][1] - upto[0][1]

    def above(self, threshold: int) -> "Steps":
        """Returns steps that are 1 where the value is above the threshold, and 0 where it is not."""
        return Steps(self.starts, self.ends, np.where(self.values == DROPPED, DROPPED, self.values > threshold))

    def peaks(self, starts: Ints, ends: Ints) -> Ints:
        """Returns the highest value in each interval, or DROPPED if it has none."""
        first, stop = np.searchsorted(self.ends, starts, side="right"), np.searchsorted(self.starts, ends)
        # reduceat also reduces what lies between the intervals, which is little only if they are in order.
        order = np.argsort(first, kind="stable")
        bounds = np.column_stack([first[order], stop[order]]).ravel()
        peaks = np.empty(len(starts), np.int64)
        peaks[order] = np.maximum.reduceat(np.append(self.values, DROPPED), bounds)[::2]
        return np.where(first < stop, peaks, DROPPED)

    @cached_property
    def meets_next(self) -> Mask:
        """For each step but the last, whether the next begins where it ends."""
        meets: Mask = self.ends[:-1] == self.starts[1:]
        return meets

    @cached_property
    def _sums(self) -> tuple[Ints, Ints]:
        """The running totals, before each step, of measured milliseconds and of value times milliseconds."""
        measured = self.ends - self.starts
        measured[self.values == DROPPED] = 0
        return offsets_of(measured), offsets_of(measured * self.values)

    def _values_at(self, points: Ints) -> Ints:
        index = np.searchsorted(self.starts, points, side="right") - 1
        return np.where((index >= 0) & (points < self.ends[index]), self.values[index], DROPPED)


def _ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Returns the offset of each range, and all indexes from each start up to its stop."""
    return gather_groups(2 * np.arange(len(starts)), np.column_stack([starts, stops]).ravel())


def _average_copies(values: Ints, with_next: Ints) -> None:
    """Gives the last sample of each instant the mean of all.

    `with_next` has the samples whose instant the next one shares.
    """
    first, last = merge_intervals(with_next, with_next + 1)
    bounds, copies = _ranges(first, last + 1)
    valid = values[copies] != DROPPED
    count = np.add.reduceat(valid, bounds[:-1], dtype=np.int64)
    total = np.add.reduceat(values[copies] * valid, bounds[:-1])
    values[last] = np.where(count > 0, (2 * total + count) // np.maximum(2 * count, 1), DROPPED)


def merge_intervals(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Joins intervals that overlap or meet. They must come in the order of their starts."""
    if not len(starts):
        return starts, ends
    reach = np.maximum.accumulate(ends)
    first = np.flatnonzero(np.append(True, starts[1:] > reach[:-1]))
    return starts[first], reach[np.append(first[1:], len(starts)) - 1]
