"""Cuts and merges files of readings. A sample is stored once, with the set of all the ingests that brought it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpuledger.core.times import Interval
from gpuledger.ledger.storage import parquet, provenance
from gpuledger.ledger.storage.provenance import INGEST_SET_COLUMN, ZSTD_LEVEL, EvidenceFile, IngestSet, MergedFile
from gpuledger.model.readings import DROPPED, Ints, Mask, offsets_of

# These take half the memory of the usual integers, and have room for any value, row or set number.
SmallInts = NDArray[np.int32]
_NAMES = ["card", "origin", "metric", "signal"]


@dataclass(frozen=True)
class SampleProvenance:
    """Samples with the ingests that brought them. Each array has one element for each sample.

    `row` is the sample's row in `series`, and `set_number` is the position of its set in `ingest_sets`.
    """

    series: pa.Table
    ingest_sets: list[IngestSet]
    row: SmallInts
    times_ms: Ints
    values: NDArray[np.signedinteger[Any]]
    set_number: SmallInts

    @classmethod
    def of(cls, file: EvidenceFile) -> "SampleProvenance":
        table = parquet.table_from_bytes(file.content, _NAMES).combine_chunks()
        times, ingest_sets = table["time_ms"].chunk(0), provenance.ingest_sets_in(table, file.ingests)
        row = np.repeat(np.arange(len(table), dtype=np.int32), np.diff(times.offsets.to_numpy()))
        set_number = (
            table[INGEST_SET_COLUMN].chunk(0).values.to_numpy()
            if INGEST_SET_COLUMN in table.column_names
            else np.zeros(len(row), np.int32)
        )
        values = table["value"].chunk(0).values.cast(pa.int32()).fill_null(DROPPED).to_numpy()
        samples = cls(table.select(_NAMES), ingest_sets, row, times.values.to_numpy(), values, set_number)
        return samples if all(ingest_sets) else samples._only(np.array(list(map(bool, ingest_sets)))[set_number])

    def __len__(self) -> int:
        return len(self.row)

    def during(self, intervals: Sequence[Interval]) -> "SampleProvenance":
        """Returns the samples in the intervals, which must be sorted and must not overlap."""
        return self._only(np.searchsorted(np.ravel(intervals), self.times_ms, side="right") % 2 == 1)

    def split_by_host(self, group_of: Mapping[str, int]) -> Iterator[tuple[int, "SampleProvenance"]]:
        """Yields each group that has samples, with those samples. `group_of` has every host that has any."""
        hosts, origin = _hosts(self.series)
        groups = np.array([group_of.get(host, 0) for host in hosts], np.int32)[origin][self.row]
        order = np.argsort(groups, kind="stable")
        for group, (start, stop) in enumerate(pairwise(offsets_of(np.bincount(groups)))):
            if start < stop:
                yield group, self._only(order[start:stop])

    def counts_by_host(self) -> Counter[str]:
        hosts, origin = _hosts(self.series)
        counts: Counter[str] = Counter()
        for host, count in zip(hosts, np.bincount(origin[self.row], minlength=len(hosts)).tolist(), strict=True):
            counts[host] += count
        return +counts

    def pack(self, zstd_level: int = ZSTD_LEVEL) -> MergedFile:
        """Encodes the samples as a file. There must be some, and those of a row must be together and in time order."""
        first = np.flatnonzero(np.diff(self.row, prepend=-1))
        offsets = pa.array(np.append(first, len(self)), pa.int32())
        series, is_used = (
            self.series.take(self.row[first]),
            np.bincount(self.set_number, minlength=len(self.ingest_sets)) > 0,
        )
        columns = {name: _without_unused(series[name].combine_chunks()) for name in _NAMES}
        lists = {
            "time_ms": pa.array(self.times_ms),
            "value": pa.array(self.values, mask=self.values == DROPPED).cast(pa.int64()),
            INGEST_SET_COLUMN: pa.array((np.cumsum(is_used, dtype=np.int32) - 1)[self.set_number]),
        }
        columns |= {name: pa.ListArray.from_arrays(offsets, values) for name, values in lists.items()}
        used = [ingest_set for ingest_set, wanted in zip(self.ingest_sets, is_used, strict=True) if wanted]
        encodings = parquet.SAMPLE_ENCODINGS | {f"{INGEST_SET_COLUMN}.list.element": "BYTE_STREAM_SPLIT"}
        file = provenance.pack_evidence_file(pa.table(columns, metadata=parquet.SCALES), used, encodings, zstd_level)
        return MergedFile(file, (int(self.times_ms.min()), int(self.times_ms.max()) + 1), len(self))

    def _only(self, chosen: Mask | Ints) -> "SampleProvenance":
        return replace(
            self, **{name: getattr(self, name)[chosen] for name in ("row", "times_ms", "values", "set_number")}
        )


def merge_samples(parts: Iterable[SampleProvenance]) -> SampleProvenance:
    """Merges samples so that a series is one row. Where sources differ on a value, the lower ones get further rows."""
    samples = _in_rows_of_rising_times(sort_without_copies(_concatenate(list(parts))))
    distinct = {ingest_set: number for number, ingest_set in enumerate(sorted(set(samples.ingest_sets)))}
    numbers = np.array([distinct[ingest_set] for ingest_set in samples.ingest_sets], np.int32)
    return replace(samples, ingest_sets=list(distinct), set_number=numbers[samples.set_number])


def sort_without_copies(samples: SampleProvenance) -> SampleProvenance:
    """Sorts samples by row and time, and keeps one of equal samples, with all their ingests."""
    order, shares_instant = _order(samples)
    samples = samples._only(order)
    del order
    return _without_copies(samples, shares_instant) if shares_instant.any() else samples


def _concatenate(parts: list[SampleProvenance]) -> SampleProvenance:
    series = pa.concat_tables([part.series for part in parts]).combine_chunks()
    first_rows = offsets_of([len(part.series) for part in parts]).tolist()
    first_sets = offsets_of([len(part.ingest_sets) for part in parts]).tolist()
    _, first_of_series, number = np.unique(_ranks(series), return_index=True, return_inverse=True)
    row = number.astype(np.int32)
    return SampleProvenance(
        series.take(first_of_series),
        [ingest_set for part in parts for ingest_set in part.ingest_sets],
        np.concatenate([row[part.row + first] for part, first in zip(parts, first_rows, strict=False)]),
        np.concatenate([part.times_ms for part in parts]),
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.set_number + first for part, first in zip(parts, first_sets, strict=False)]),
    )


def _order(samples: SampleProvenance) -> tuple[Ints, Mask]:
    """Returns the order by row, time and falling value, and which samples then share a row and time with the next."""
    position = samples.times_ms - samples.times_ms.min()
    position += samples.row * (position.max() + 1)
    order = np.argsort(position, kind="stable")
    shares_instant = np.diff(position[order]) == 0
    if (shares_instant & (np.diff(samples.values[order]) != 0)).any():
        order = np.lexsort((-samples.values, position))
    return order, shares_instant


def _ranks(series: pa.Table) -> Ints:
    """Returns a number that is equal for rows of one series.

    The numbers rise by host first, because one host's series have the same times and compress well together.
    """
    hosts, origin = _hosts(series)
    columns = (series[name].chunk(0) for name in ("metric", "signal", "origin"))
    rank = _rank(pa.array(hosts))[origin]
    for column in columns:
        own = _rank(column.dictionary)[column.indices.to_numpy()]
        rank = np.unique(rank * len(column.dictionary) + own, return_inverse=True)[1]
    return rank


def _rank(texts: pa.Array) -> Ints:
    return np.asarray(pc.rank(texts, tiebreaker="dense").to_numpy() - 1, np.int64)


def _hosts(series: pa.Table) -> tuple[list[str], Ints]:
    """Returns the host of each distinct origin, and the number of each row's origin."""
    origins = series["origin"].combine_chunks()
    return [parquet.origin_in(text).host for text in origins.dictionary.to_pylist()], origins.indices.to_numpy()


def _without_copies(samples: SampleProvenance, shares_instant: Mask) -> SampleProvenance:
    """Keeps one of each run of equal samples, and gives it the union of their ingest sets."""
    is_copy = np.append(False, shares_instant & (np.diff(samples.values) == 0))
    original = np.flatnonzero(~is_copy)
    kept, counts, known = samples._only(original), np.diff(original, append=len(samples)), list(samples.ingest_sets)
    copied = np.arange(len(original))
    for nth in range(1, counts.max()):
        copied, width = copied[counts[copied] > nth], np.int64(len(known))
        pairs, pair = np.unique(
            kept.set_number[copied] * width + samples.set_number[original[copied] + nth], return_inverse=True
        )
        known += [provenance.union_of([known[one // int(width)], known[one % int(width)]]) for one in pairs.tolist()]
        kept.set_number[copied] = width + pair
    return replace(kept, ingest_sets=known)


def _in_rows_of_rising_times(samples: SampleProvenance) -> SampleProvenance:
    """Moves the second and later samples of an instant into rows of their own, so that times rise in every row."""
    begins_instant = np.append(True, (np.diff(samples.row) != 0) | (np.diff(samples.times_ms) != 0))
    if begins_instant.all():
        return samples
    position = np.arange(len(samples))
    nth = position - np.maximum.accumulate(position * begins_instant)
    width = nth.max() + 1
    rows, row = np.unique(samples.row * width + nth, return_inverse=True)
    in_rows = replace(samples, series=samples.series.take(rows // width), row=row.astype(np.int32))
    return in_rows._only(np.argsort(row, kind="stable"))


def _without_unused(column: Any) -> pa.Array:
    """Drops a dictionary's unused values. Parquet would keep them, and with them the labels of what was retracted."""
    used = pc.dictionary_encode(column.indices)
    return pa.DictionaryArray.from_arrays(used.indices, column.dictionary.take(used.dictionary))
