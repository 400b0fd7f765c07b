"""Reads usage rows as NumPy arrays, a batch at a time, and sums them by key. Millions of rows take little memory."""

import mmap
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.store import Snapshot
from gpuledger.model.readings import Ints, Mask

_MOST_CODES = 2**62
_LEAST_MAPPED_BYTES = 2**18


@dataclass(frozen=True)
class Text:
    """A column of text, stored as an index into its distinct values. Null is one of the values, if any row has it."""

    values: pa.Array
    codes: np.ndarray

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> "Text":
        # Joining the chunks of dictionaries makes one dictionary of theirs.
        whole = (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()).dictionary_encode()
        if not whole.null_count:
            return cls(whole.dictionary, whole.indices.to_numpy())
        values = pa.concat_arrays([whole.dictionary, pa.nulls(1, pa.string())])
        return cls(values, whole.indices.fill_null(len(whole.dictionary)).to_numpy())

    @classmethod
    def concat(cls, parts: Sequence["Text"]) -> "Text":
        """Returns the columns one after another, as one column."""
        if len(parts) == 1:
            return parts[0]
        distinct = pa.concat_arrays([part.values for part in parts]).dictionary_encode(null_encoding="encode")
        new_codes = np.split(distinct.indices.to_numpy(), np.cumsum([len(part.values) for part in parts[:-1]]))
        codes = [new[part.codes] for new, part in zip(new_codes, parts, strict=True)]
        return cls(distinct.dictionary, _concat_arrays(codes))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Ints | Mask | slice) -> "Text":
        return Text(self.values, self.codes[rows])

    def is_in(self, *wanted: str | None) -> Mask:
        return self.spread(pc.is_in(self.values, pa.array(wanted, pa.string())))

    def spread(self, by_value: pa.Array) -> np.ndarray:
        """Returns an element for each row, given an element for each distinct value."""
        spread: np.ndarray = by_value.to_numpy(zero_copy_only=False)[self.codes]
        return spread

    def with_blanks(self, rows: Mask) -> "Text":
        """Returns the column with "" in the chosen rows."""
        both = Text.concat([self, Text(pa.array([""]), np.zeros(1, np.int32))])
        return Text(both.values, np.where(rows, both.codes[-1], both.codes[:-1]))

    def to_arrow(self) -> pa.Array:
        return self.values.take(self.codes)

    def to_dictionary(self) -> pa.DictionaryArray:
        """Returns the column in Arrow's encoding, with only those values that some row has."""
        used = pa.array(self.codes, pa.int32(), mask=self.is_in(None)).dictionary_encode()
        return pa.DictionaryArray.from_arrays(used.indices, self.values.take(used.dictionary))


class Frame:
    """Named columns of the same length. Each is a NumPy array or a `Text`."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = dict(columns)

    @classmethod
    def of(cls, table: pa.Table) -> "Frame":
        """Converts an Arrow table. An absent number becomes 0."""

        def convert(column: pa.ChunkedArray) -> Text | np.ndarray:
            if pa.types.is_dictionary(column.type) or pa.types.is_string(column.type):
                return Text.of(column)
            values: np.ndarray = (column.fill_null(0) if column.null_count else column).to_numpy()
            return values.astype(np.int64, copy=False) if pa.types.is_integer(column.type) else values

        return cls({name: convert(table[name]) for name in table.column_names})

    @classmethod
    def concat(cls, frames: Sequence["Frame"]) -> "Frame":
        """Returns the frames one after another. It empties them as it goes, so only one column is ever held twice."""
        names = list(frames[0]._columns)
        return cls({name: _concat_columns([frame._columns.pop(name) for frame in frames]) for name in names})

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, name: str) -> np.ndarray:
        values: np.ndarray = self._columns[name]
        return values

    def __setitem__(self, name: str, values: np.ndarray | Text) -> None:
        self._columns[name] = values

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def text(self, name: str) -> Text:
        text: Text = self._columns[name]
        return text

    def only(self, names: Iterable[str], **more: np.ndarray | Text) -> "Frame":
        """Returns a frame with the named columns and with `more`. The arrays are shared, not copied."""
        return Frame({name: self._columns[name] for name in names} | more)

    def take(self, rows: Ints | Mask, names: Iterable[str] | None = None) -> "Frame":
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Frame({name: self._columns[name][rows] for name in (self._columns if names is None else names)})

    def to_list(self, name: str) -> list[Any]:
        column = self._columns[name]
        values: list[Any] = column.to_arrow().to_pylist() if isinstance(column, Text) else column.tolist()
        return values

    def to_arrow(self) -> pa.RecordBatch:
        columns = self._columns.items()
        return pa.record_batch({name: own.to_dictionary() if isinstance(own, Text) else own for name, own in columns})

    def number_groups(self, keys: Iterable[str]) -> tuple[Ints, int]:
        """Numbers the distinct keys from 0. Returns each row's number, and how many numbers there are."""
        code, bound = np.zeros(len(self), np.int64), 1
        for key in keys:
            column = self._columns[key]
            own, count = (column.codes, len(column.values)) if isinstance(column, Text) else _number_values(column)
            if count > 1:
                if bound * count >= _MOST_CODES:
                    code, bound = _number_values(code)
                code, bound = code * count + own, bound * count
        if bound > len(code):
            return _number_values(code)
        is_met = np.zeros(bound, bool)
        is_met[code] = True
        return (np.cumsum(is_met) - 1)[code], int(is_met.sum())

    def aggregate(self, keys: Sequence[str], how: Mapping[str, np.ufunc]) -> tuple["Frame", Ints]:
        """Groups the rows by the keys, and reduces each column in `how`, which is taken out of this frame.

        Returns a frame with a row for each group, and the group of each row of this frame.
        """
        result, (number,) = aggregate_all([self], keys, how)
        return result, number


def aggregate_all(
    frames: Sequence[Frame], keys: Sequence[str], how: Mapping[str, np.ufunc]
) -> tuple[Frame, list[Ints]]:
    """Does what `Frame.aggregate` does for the rows of several frames, without copying them into one."""
    keyed = frames[0] if len(frames) == 1 else Frame.concat([frame.only(keys) for frame in frames])
    number, count = keyed.number_groups(keys)
    result = keyed.take(examples_of(number, count), keys)
    numbers = np.split(number, np.cumsum([len(frame) for frame in frames[:-1]], dtype=np.int64))
    for name, reduce in how.items():
        parts = [frame._columns.pop(name) for frame in frames]
        result[name] = reduced = _zeros(count, parts[0].dtype)
        if not any(values.any() for values in parts):
            continue
        if reduce is not np.add:
            for own, values in zip(numbers, parts, strict=True):
                reduced[own] = values
        for own, values in zip(numbers, parts, strict=True):
            reduce.at(reduced, own, values)
    return result, numbers


def matches(left: Frame, right: Frame, keys: Sequence[str]) -> tuple[Ints, Ints]:
    """Returns the row numbers of every pair of a left row and a right row that agree on the keys."""
    number, count = Frame.concat([left.only(keys), right.only(keys)]).number_groups(keys)
    of_left, of_right = number[: len(left)], number[len(left) :]
    sizes = np.bincount(of_right, minlength=count)
    pairs = sizes[of_left]
    left_rows = np.repeat(np.arange(len(left)), pairs)
    nth = np.arange(len(left_rows)) - (np.cumsum(pairs) - pairs)[left_rows]
    return left_rows, np.argsort(of_right, kind="stable")[(np.cumsum(sizes) - sizes)[of_left[left_rows]] + nth]


def examples_of(number: Ints, count: int) -> Ints:
    """Returns, for each number below `count`, a row that has the number."""
    examples = np.empty(count, np.int64)
    examples[number] = np.arange(len(number))
    return examples


def _number_values(values: np.ndarray) -> tuple[Ints, int]:
    if not len(values) or (values[0] == values[-1] and (values == values[0]).all()):
        return np.zeros(len(values), np.int64), min(len(values), 1)
    encoded = pa.array(values.astype(np.int64, copy=False)).dictionary_encode()
    return encoded.indices.to_numpy().astype(np.int64), len(encoded.dictionary)


def _concat_columns(parts: Sequence[Any]) -> Text | np.ndarray:
    return Text.concat(parts) if isinstance(parts[0], Text) else _concat_arrays(parts)


def _concat_arrays(parts: Sequence[np.ndarray]) -> np.ndarray:
    whole, first = _zeros(sum(map(len, parts)), parts[0].dtype), 0
    for part in parts:
        if part.any():
            whole[first : first + len(part)] = part
        first += len(part)
    return whole


def _zeros(count: int, dtype: np.dtype) -> np.ndarray:
    """Returns an array of zeros. A large one is mapped, so unwritten parts take no memory and all is freed at once."""
    if count * dtype.itemsize < _LEAST_MAPPED_BYTES:
        return np.zeros(count, dtype)
    return np.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype)


T = TypeVar("T")
_BATCH_ROWS = 150_000
_THREADS = min(os.cpu_count() or 1, 3)


def scan(snapshot: Snapshot, during: Interval, columns: Sequence[str], work: Callable[[Frame], T]) -> Iterator[T]:
    """Yields the result of `work` on each batch of usage rows. The first batch is always an empty one."""
    yield work(no_rows(columns))
    usage = snapshot.catalog.files(FileKind.USAGE, during)
    yield from in_threads(lambda entry: scan_file(snapshot, entry, during, columns, work), usage)


def scan_file(
    snapshot: Snapshot, usage: FileEntry, during: Interval, columns: Sequence[str], work: Callable[[Frame], T]
) -> list[T]:
    """Returns the result of `work` on each batch of one file's rows in the interval."""
    results = []
    for batch in batches_of(snapshot.content(usage), usage.cluster_id, columns):
        inside = (batch["hour_ms"] >= during[0]) & (batch["hour_ms"] < during[1])
        results.append(work(batch if inside.all() else batch.take(inside)))
    return results


def batches_of(content: bytes, cluster_id: int, columns: Sequence[str]) -> Iterator[Frame]:
    """Yields a usage file's rows in batches, which have the named columns, `cluster_id`, `hour_ms` and `time_us`."""
    return (_batch_of(table, cluster_id) for table in parquet.usage_batches(content, _stored(columns), _BATCH_ROWS))


def no_rows(columns: Sequence[str]) -> Frame:
    """Returns an empty batch."""
    return _batch_of(parquet.no_usage().select(_stored(columns)), 0)


def in_threads(work: Callable[[FileEntry], list[T]], entries: Iterable[FileEntry]) -> Iterator[T]:
    """Yields the results for each file in turn, while the next few files are worked on."""
    with ThreadPoolExecutor(_THREADS, "gpuledger-scan") as pool:
        under_way: deque[Future[list[T]]] = deque()
        for entry in entries:
            under_way.append(pool.submit(work, entry))
            if len(under_way) > _THREADS:
                yield from under_way.popleft().result()
        for future in under_way:
            yield from future.result()


def _stored(columns: Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys(("hour_ms", "time_us", *columns)) if name != "cluster_id"]


def _batch_of(table: pa.Table, cluster_id: int) -> Frame:
    batch = Frame.of(table)
    batch["cluster_id"] = np.full(len(table), cluster_id)
    return batch
