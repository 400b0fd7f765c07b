"""Holds many series in arrays: each once, whichever files its samples came in and however often (rule 6)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpuledger.model.evidence import Origin
from gpuledger.model.metrics import Signal
from gpuledger.model.readings import Ints, Mask, Readings, concatenate, gather_groups, offsets_of, series_after_filter

# All timelines lie on one axis, this many milliseconds apart. Twelve days is far more than is metered at once, so no
# gap reaches from one timeline into the next.
STRIDE = 2**30


@dataclass(frozen=True)
class SeriesArrays:
    """Many series at once. Series `i` has the samples `offsets[i]:offsets[i + 1]`: at least one, in time order."""

    origin: Ints
    metric: Ints
    offsets: Ints
    times: Ints
    """The samples' times, in milliseconds from `Timelines.zero_ms`."""
    values: Ints

    @classmethod
    def from_readings(
        cls,
        window: Sequence[Readings],
        origins: Mapping[Origin, int],
        metrics: Mapping[tuple[Signal, str], int],
        zero_ms: int,
    ) -> "SeriesArrays":
        """Gathers the series whose origin is in `origins`, in the order of metric and origin."""
        series = [one for part in window for one in part.series]
        origin = np.array([origins.get(one.origin, -1) for one in series], np.int64)
        metric = np.array([metrics[one.signal, one.metric] for one in series], np.int64)
        offsets = offsets_of(concatenate([np.diff(part.offsets) for part in window]))
        times, values = concatenate([part.times_ms for part in window]), concatenate([part.values for part in window])
        times -= zero_ms
        order = np.lexsort((times[offsets[:-1]], origin, metric))
        return cls(origin, metric, offsets, times, values).take(order[origin[order] >= 0])._join_pieces()

    def _join_pieces(self) -> "SeriesArrays":
        """Joins the pieces of each series, which are next to each other.

        Of two values for one instant the higher stays.
        """
        goes_on = (np.diff(self.origin) == 0) & (np.diff(self.metric) == 0)
        if not goes_on.any():
            return self
        first, seams = np.flatnonzero(np.append(True, ~goes_on)), self.offsets[1:-1][goes_on]
        offsets = np.append(self.offsets[first], len(self.times))
        joined = SeriesArrays(self.origin[first], self.metric[first], offsets, self.times, self.values)
        if np.all(self.times[seams - 1] < self.times[seams]):
            return joined
        at = joined.on_axis(np.arange(len(joined)))
        order = np.argsort(at, kind="stable")
        new = np.flatnonzero(np.diff(at[order], prepend=-1))
        highest = np.maximum.reduceat(self.values[order], new)
        return SeriesArrays(
            joined.origin, joined.metric, np.searchsorted(new, offsets), self.times[order[new]], highest
        )

    def __len__(self) -> int:
        return len(self.origin)

    def __add__(self, other: "SeriesArrays") -> "SeriesArrays":
        if not len(other):
            return self
        return SeriesArrays(
            concatenate([self.origin, other.origin]),
            concatenate([self.metric, other.metric]),
            concatenate([self.offsets, other.offsets[1:] + len(self.times)]),
            concatenate([self.times, other.times]),
            concatenate([self.values, other.values]),
        )

    def take(self, which: Ints) -> "SeriesArrays":
        if len(which) and np.all(np.diff(which) == 1):
            bounds = self.offsets[which[0] : which[-1] + 2]
            own = slice(bounds[0], bounds[-1])
            return SeriesArrays(
                self.origin[which], self.metric[which], bounds - bounds[0], self.times[own], self.values[own]
            )
        offsets, index = gather_groups(which, self.offsets)
        return SeriesArrays(self.origin[which], self.metric[which], offsets, self.times[index], self.values[index])

    def where(self, wanted: Mask) -> "SeriesArrays":
        return self.take(np.flatnonzero(wanted))

    def only_samples(self, keep: Mask) -> "SeriesArrays":
        kept, offsets = series_after_filter(self.offsets, keep)
        return SeriesArrays(self.origin[kept], self.metric[kept], offsets, self.times[keep], self.values[keep])

    def with_distinct_times(self) -> "SeriesArrays":
        """Returns one series for each origin and set of sample times.

        One scrape gives all of an origin's series the same times, so one series usually stands for all.
        """
        # Comparing the times as bytes keeps the loop over all series out of Python.
        short = self.times.astype(np.int32)
        as_bytes, bounds = short.tobytes(), (self.offsets * short.itemsize).tolist()
        keys = zip(self.origin.tolist(), map(as_bytes.__getitem__, map(slice, bounds, bounds[1:])), strict=True)
        distinct = np.array(list(dict(zip(keys, range(len(self)), strict=True)).values()), np.int64)
        return self.take(distinct[np.argsort(self.origin[distinct], kind="stable")])

    def on_axis(self, timelines: Ints) -> Ints:
        """Returns the samples as points on the axis, given the timeline of each series."""
        at = np.repeat(timelines * STRIDE, np.diff(self.offsets))
        at += self.times
        return at
