"""GPU samples in arrays: the form in which sources, the ledger and metering pass them to each other."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuledger.core.times import Interval
from gpuledger.model.counters import Counters
from gpuledger.model.evidence import SPAN_GAP_MS, Facts, Origin
from gpuledger.model.metrics import Signal

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# This marks an impossible sample in memory, where arrays have no null. Every possible value is zero or more.
DROPPED = -1


class Series(NamedTuple):
    origin: Origin
    metric: str
    signal: Signal


@dataclass(frozen=True)
class Readings:
    """The samples of many series, end to end.

    Series `i` has the samples `offsets[i]:offsets[i + 1]`. It has at least one, they are in time order, and their
    values are in the stored steps of the signal's unit.
    """

    series: list[Series]
    offsets: Ints
    times_ms: Ints
    values: Ints

    @classmethod
    def of(cls, series: list[Series], times_ms: Sequence[Ints], values: Sequence[Ints]) -> "Readings":
        return cls(series, offsets_of([len(times) for times in times_ms]), concatenate(times_ms), concatenate(values))

    @classmethod
    def from_series(cls, found: Iterable[tuple[Series, Ints, Ints]]) -> "Readings":
        """Returns the readings of those series that have any samples."""
        kept = [(series, times_ms, values) for series, times_ms, values in found if len(times_ms)]
        return cls.of([series for series, _, _ in kept], [ms for _, ms, _ in kept], [values for _, _, values in kept])

    def __iter__(self) -> Iterator[tuple[Series, Ints, Ints]]:
        bounds = self.offsets.tolist()
        for series, start, stop in zip(self.series, bounds, bounds[1:], strict=False):
            yield series, self.times_ms[start:stop], self.values[start:stop]

    def __len__(self) -> int:
        return len(self.times_ms)

    def between(self, start_ms: int, end_ms: int) -> "Readings":
        if not len(self) or all_between(self.offsets, self.times_ms, start_ms, end_ms):
            return self
        keep = (self.times_ms >= start_ms) & (self.times_ms < end_ms)
        kept, offsets = series_after_filter(self.offsets, keep)
        return Readings([self.series[index] for index in kept], offsets, self.times_ms[keep], self.values[keep])


@dataclass
class Batch:
    """All that one read of a source says about one cluster."""

    cluster: str
    readings: Readings = field(default_factory=lambda: Readings.of([], [], []))
    facts: Facts = field(default_factory=dict)
    """The facts from scheduler records. What the readings' own labels say is worked out later, from the readings."""
    impossible_samples: int = 0
    runs: pa.Table | None = None
    """The records of runs, with the columns of `RUN_SCHEMA`."""
    covered: Interval | None = None
    """The time for which the source lists every run, so that what no run held was free."""
    skipped_rows: int = 0
    """How many rows of that time could not be read, and were left out at the user's wish."""
    counters: Counters | None = None
    """The samples of token counters."""


def all_between(offsets: Ints, times_ms: Ints, start_ms: int, end_ms: int) -> bool:
    """Tells whether every sample of every series is in the interval."""
    return bool(start_ms <= times_ms[offsets[:-1]].min() and times_ms[offsets[1:] - 1].max() < end_ms)


def concatenate(arrays: Sequence[Ints]) -> Ints:
    return np.concatenate(arrays) if len(arrays) else np.empty(0, np.int64)


def offsets_of(lengths: Sequence[int] | Ints) -> Ints:
    """Returns where each of some groups starts when they are put end to end, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spread(groups: Ints, bounds: Ints) -> tuple[Ints, Ints]:
    """Returns, for each member of the chosen groups, its group's position in `groups` and its own index.

    Group `g` has the indexes `bounds[g]:bounds[g + 1]`.
    """
    offsets, index = gather_groups(groups, bounds)
    return np.repeat(np.arange(len(groups)), np.diff(offsets)), index


def gather_groups(groups: Ints, bounds: Ints) -> tuple[Ints, Ints]:
    """Returns the offsets of the chosen groups when they are put end to end, and the index of each member."""
    counts = bounds[groups + 1] - bounds[groups]
    offsets = offsets_of(counts)
    index = np.repeat(bounds[groups] - offsets[:-1], counts)
    index += np.arange(len(index))
    return offsets, index


def series_after_filter(offsets: Ints, keep: Mask) -> tuple[list[int], Ints]:
    """Returns the series that still have samples after a filter, and their new offsets."""
    # Filters mostly keep nearly all or nearly nothing, and the few are quicker to count.
    if 2 * np.count_nonzero(keep) < len(keep):
        counts = np.diff(np.searchsorted(np.flatnonzero(keep), offsets))
    else:
        counts = np.diff(offsets - np.searchsorted(np.flatnonzero(~keep), offsets))
    kept = np.flatnonzero(counts)
    return kept.tolist(), offsets_of(counts[kept])


def unbroken_runs(offsets: Ints, times_ms: Ints, values: Floats | None = None) -> Iterator[tuple[int, ...]]:
    """Yields (series, index of first sample, first time, last time, last step) for each run with no gap or change."""
    if not len(times_ms):
        return iter(())
    starts_run = np.ones(len(times_ms), bool)
    np.greater(np.diff(times_ms), SPAN_GAP_MS, out=starts_run[1:])
    if values is not None:
        starts_run[1:] |= values[1:] != values[:-1]
    starts_run[offsets[:-1]] = True
    first = np.flatnonzero(starts_run)
    last = np.append(first[1:], len(times_ms)) - 1
    step = times_ms[last] - times_ms[np.maximum(first, last - 1)]
    series = np.searchsorted(offsets, first, side="right") - 1
    return zip(*(column.tolist() for column in (series, first, times_ms[first], times_ms[last], step)), strict=True)
