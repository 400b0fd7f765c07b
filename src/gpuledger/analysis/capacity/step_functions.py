"""Numbers of GPUs over time, as exact step functions. Intervals are half-open, so back-to-back ones never overlap."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from gpuledger.core import times
from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.ledger.query.frames import Frame
from gpuledger.model.readings import Floats, Ints, Mask

# This many GPUs count as none. It is less than any share of a card, and more than rounding leaves behind.
TRACE_GPUS = 1e-6
_DECIMALS = 7


class GpuIntervals(NamedTuple):
    """Intervals that each have a number of GPUs. Where intervals overlap, their GPUs add up."""

    start_ms: Ints
    end_ms: Ints
    gpus: Floats

    @classmethod
    def concat(cls, parts: Iterable["GpuIntervals"]) -> "GpuIntervals":
        nothing = cls(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    @classmethod
    def covering(cls, intervals: Sequence[Interval]) -> "GpuIntervals":
        edges = np.array(intervals, np.int64).reshape(-1, 2)
        return cls(edges[:, 0], edges[:, 1], np.ones(len(edges)))

    @classmethod
    def of(cls, pieces: Sequence[tuple[int, int, float]]) -> "GpuIntervals":
        """Returns the intervals of some pieces, each of which has a start, an end and a number of GPUs."""
        edges = cls.covering([(start, end) for start, end, _ in pieces])
        return edges._replace(gpus=np.array([gpus for _, _, gpus in pieces], np.float64))

    def intervals(self) -> list[Interval]:
        return list(zip(self.start_ms.tolist(), self.end_ms.tolist(), strict=True))

    def merged(self) -> "GpuIntervals":
        """Returns the same GPUs at every instant, as ordered intervals that do not overlap and so are quicker to work
        on.
        """
        instants, position = np.unique(np.concatenate([self.start_ms, self.end_ms]), return_inverse=True)
        level = np.cumsum(np.bincount(position, np.concatenate([self.gpus, -self.gpus])), dtype=np.float64)
        return GpuIntervals(instants[:-1], instants[1:], level[:-1])

    def take(self, chosen: Ints | Mask) -> "GpuIntervals":
        return GpuIntervals(self.start_ms[chosen], self.end_ms[chosen], self.gpus[chosen])


@dataclass(frozen=True)
class Hours:
    """The consecutive local hours of a time zone, given by their edges."""

    edges_ms: Ints
    zone: ZoneInfo

    @classmethod
    def of(cls, interval: Interval, zone: ZoneInfo) -> "Hours":
        return cls(np.array([*times.hour_starts(*interval, zone), interval[1]]), zone)

    def __len__(self) -> int:
        return len(self.edges_ms) - 1

    @property
    def interval(self) -> Interval:
        return int(self.edges_ms[0]), int(self.edges_ms[-1])

    @cached_property
    def lengths_ms(self) -> Ints:
        return np.diff(self.edges_ms)

    @cached_property
    def on_the_clock(self) -> Ints:
        """Hours since 1970 as the zone's clocks count them, so that 168 more is the same time next week."""
        moments = (times.to_datetime(edge_ms).astimezone(self.zone) for edge_ms in self.edges_ms[:-1].tolist())
        return np.array([(moment.toordinal() - EPOCH_ORDINAL) * 24 + moment.hour for moment in moments], np.int64)

    def index(self, instants_ms: Ints) -> Ints:
        return np.searchsorted(self.edges_ms, instants_ms, side="right") - 1

    def intervals(self, gpus: Floats) -> GpuIntervals:
        return GpuIntervals(self.edges_ms[:-1], self.edges_ms[1:], gpus)

    def means(self, intervals: GpuIntervals) -> Floats:
        axis = TimeAxis(self, intervals)
        return axis.hourly_means(axis.gpus_at(intervals))


EPOCH_ORDINAL = times.to_datetime(0).toordinal()


class TimeAxis:
    """Some hours, cut into pieces wherever one of the intervals begins or ends.

    A `level` is a step function on the axis: an array with the number of GPUs in each piece.
    """

    def __init__(self, hours: Hours, *intervals: GpuIntervals) -> None:
        self._hours = hours
        instants = np.concatenate(
            [hours.edges_ms, *(edges for one in intervals for edges in (one.start_ms, one.end_ms))]
        )
        instants = np.sort(np.clip(instants, *hours.interval))
        self.cuts_ms = instants[np.diff(instants, prepend=-1) > 0]
        self.lengths = np.diff(self.cuts_ms) / HOUR_MS
        self.hour = hours.index(self.cuts_ms[:-1])
        self._firsts = np.searchsorted(self.cuts_ms, hours.edges_ms[:-1])

    def gpus_at(self, intervals: GpuIntervals) -> Floats:
        """Returns the GPUs in each piece. The intervals must be whole hours, or ones that the axis was cut for."""
        size = len(self.cuts_ms)
        rises, falls = (
            np.bincount(np.minimum(np.searchsorted(self.cuts_ms, edges), size - 1), intervals.gpus, size)
            for edges in (intervals.start_ms, intervals.end_ms)
        )
        level = np.cumsum(rises - falls, dtype=np.float64)[:-1]
        return np.where(level < TRACE_GPUS, 0.0, level)

    def total(self, level: Floats | Mask) -> float:
        """Returns the integral of a level in GPU-hours, or the length of a mask in hours."""
        return float((level * self.lengths).sum())

    def hourly_means(self, level: Floats | Mask) -> Floats:
        means: Floats = np.add.reduceat(level * self.lengths, self._firsts) * (HOUR_MS / self._hours.lengths_ms)
        return means

    def hourly_peaks(self, level: Floats) -> Floats:
        return np.maximum.reduceat(level, self._firsts)

    def quantile(self, level: Floats, during: Mask, ratio: float) -> float:
        """Returns the least number of GPUs that is not exceeded for `ratio` of the time that `during` selects."""
        order = np.argsort(level[during])
        passed_ms = np.cumsum(np.diff(self.cuts_ms)[during][order])
        return float(level[during][order][np.searchsorted(passed_ms, ratio * passed_ms[-1])])


def split(table: Frame, keys: Sequence[str]) -> Iterator[tuple[tuple[Any, ...], Ints]]:
    """Yields each distinct value of some columns, with the indices of the rows that have it."""
    if not len(table):
        return
    code = table.number_groups(keys)[0]
    # NumPy sorts small integers by radix.
    order = np.argsort(code.astype(np.min_scalar_type(code.max())), kind="stable")
    firsts = np.flatnonzero(np.diff(code[order], prepend=-1))
    values = zip(*map(table.take(order[firsts], keys).to_list, keys), strict=True)
    yield from zip(values, np.split(order, firsts[1:]), strict=True)


def rounded(value: float) -> float:
    """Returns the value without the noise that rounding to microseconds leaves."""
    return round(float(value), _DECIMALS) + 0.0


def where_known(values: Floats, known: Mask) -> list[Any]:
    """Returns the values as plain floats, with None wherever `known` is false."""
    listed: list[Any] = np.where(known, np.round(values, _DECIMALS) + 0.0, np.array(None)).tolist()
    return listed
