"""Samples as they came over the wire, before any dialect gives them a meaning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpuledger.model.readings import Floats, Ints, Mask, all_between, concatenate, offsets_of, series_after_filter

Labels = dict[str, str]

# The time of a sample that came without one, as an exporter's own page gives them.
NO_TIME = -1


@dataclass(frozen=True)
class Samples:
    """Series `i` has the samples `offsets[i]:offsets[i + 1]`: at least one, in time order. A label set may repeat."""

    labels: list[Labels]
    offsets: Ints
    times_ms: Ints
    values: Floats

    @classmethod
    def grouped(cls, labels: list[Labels], series: Ints, times_ms: Ints, values: Floats) -> "Samples":
        """Builds series from samples in any order, each with the index of its labels."""
        step, advance = np.diff(series), np.diff(times_ms)
        if not np.all((step > 0) | ((step == 0) & (advance > 0))):
            order = np.lexsort((values, times_ms, series))
            series, times_ms, values = series[order], times_ms[order], values[order]
            # Of two values for one instant the higher stays, as it does when they come in separate ingests.
            last = np.append((np.diff(series) != 0) | (np.diff(times_ms) != 0), True)
            first = np.flatnonzero(np.append(True, last[:-1]))
            series, times_ms, values = series[last], times_ms[last], np.fmax.reduceat(values, first)
        counts = np.bincount(series, minlength=len(labels))
        return cls(
            [labels[index] for index in np.flatnonzero(counts)], offsets_of(counts[counts > 0]), times_ms, values
        )

    @staticmethod
    def are_in_order(offsets: Ints, times_ms: Ints) -> bool:
        """Tells whether no series is empty, and time goes back only from one series to the next."""
        goes_back = np.flatnonzero(times_ms[1:] <= times_ms[:-1]) + 1
        return bool(np.diff(offsets).all() and np.isin(goes_back, offsets).all())

    @classmethod
    def concatenate(cls, parts: Sequence["Samples"]) -> "Samples":
        parts = [part for part in parts if len(part)]
        if len(parts) == 1:
            return parts[0]
        return cls(
            [labels for part in parts for labels in part.labels],
            offsets_of(concatenate([np.diff(part.offsets) for part in parts])),
            concatenate([part.times_ms for part in parts]),
            np.concatenate([np.empty(0), *(part.values for part in parts)]),
        )

    def __iter__(self) -> Iterator[tuple[Labels, Ints, Floats]]:
        bounds = self.offsets.tolist()
        for labels, start, stop in zip(self.labels, bounds, bounds[1:], strict=False):
            yield labels, self.times_ms[start:stop], self.values[start:stop]

    def __len__(self) -> int:
        return len(self.times_ms)

    def only(self, keep: Mask) -> "Samples":
        if keep.all():
            return self
        kept, offsets = series_after_filter(self.offsets, keep)
        return Samples([self.labels[index] for index in kept], offsets, self.times_ms[keep], self.values[keep])

    def only_series(self, wanted: Sequence[bool] | Mask) -> "Samples":
        kept = np.flatnonzero(wanted)
        if len(kept) == len(self.labels):
            return self
        first, stop = (int(kept[0]), int(kept[-1]) + 1) if len(kept) else (0, 0)
        if stop - first > len(kept):
            return self.only(np.repeat(np.asarray(wanted, bool), np.diff(self.offsets)))
        # Series of one kind mostly come side by side, and then need no copy.
        offsets = self.offsets[first : stop + 1]
        own = slice(offsets[0], offsets[-1])
        return Samples(self.labels[first:stop], offsets - offsets[0], self.times_ms[own], self.values[own])

    def between(self, start_ms: int, end_ms: int) -> "Samples":
        if not len(self) or all_between(self.offsets, self.times_ms, start_ms, end_ms):
            return self
        return self.only((self.times_ms >= start_ms) & (self.times_ms < end_ms))


def first_label(labels: Labels, names: Sequence[str]) -> str:
    for name in names:
        if value := labels.get(name):
            return value
    return ""


def stream_of(labels: Labels) -> str:
    """Returns a key that tells one scrape target, as one server sees it, from another."""
    return " ".join([labels[name] for name in _stream_labels(tuple(labels))])


@lru_cache(maxsize=256)
def _stream_labels(names: tuple[str, ...]) -> list[str]:
    return sorted(n for n in names if n in ("instance", "job", "prometheus") or n.endswith(("replica", "replica__")))
