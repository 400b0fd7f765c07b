"""Makes and reads partial results: what an analysis takes from the hourly rows of one usage file.

A *recipe* turns a batch of rows into a few tables, which the analysis then joins with those of the other batches. The
tables of a large file are stored beside it. For any other file, the same recipe makes them when they are asked for.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.query.frames import Frame, Text, batches_of, in_threads, no_rows, scan_file
from gpuledger.ledger.store import Snapshot

# Raise this when any recipe comes to give other tables.
# Queries pass over partial results of another version, and `compact` makes them again.
VERSION = 3
_ZSTD_LEVEL = 3
_SOURCES = b"gpuledger.columns"
_SCHEMA = pa.schema({"recipe": pa.string(), "batch": pa.int32(), "name": pa.string(), "content": pa.binary()})

Tables = dict[str, Frame]


class Recipe(NamedTuple):
    """How an analysis gets its tables from a batch of usage rows."""

    name: str
    columns: Sequence[str]
    make: Callable[[Frame], Tables]
    """A stored table may have more columns than this gives. If it was grouped by those, it also has more rows."""
    terms: str = ""
    """All that the tables' values depend on, apart from the rows."""


class Label(msgspec.Struct, frozen=True):
    """What a file of partial results holds. Its fingerprint is its usage file's path, a space and this."""

    version: int
    first_hour_ms: int
    last_hour_ms: int
    terms: dict[str, str]
    """The terms of each recipe, by its name."""


class Stored(NamedTuple):
    entry: FileEntry
    label: Label


def read(
    snapshot: Snapshot, during: Interval, recipe: Recipe, cuts: Iterable[int] = (), special_hours: Iterable[int] = ()
) -> Iterator[Tables]:
    """Yields the recipe's tables for each batch of the interval's rows. The first batch is always an empty one.

    A file's stored tables are passed over if one of the `cuts` divides its hours, or if it has one of the
    `special_hours`, in which the recipe goes by more than the rows and its terms.
    """
    usage = snapshot.catalog.files(FileKind.USAGE, during)
    stored, edges, special = stored_for(snapshot, usage), sorted({*during, *cuts}), sorted(special_hours)
    blank = recipe.make(no_rows(recipe.columns))
    wanted = {name: table.names for name, table in blank.items()}

    def serves(label: Label) -> bool:
        first_ms, last_ms = label.first_hour_ms, label.last_hour_ms
        return (
            label.terms.get(recipe.name) == recipe.terms
            and during[0] <= first_ms < during[1]
            and bisect_right(edges, first_ms) == bisect_right(edges, last_ms)
            and bisect_left(special, first_ms) == bisect_right(special, last_ms)
        )

    def of_file(entry: FileEntry) -> list[Tables]:
        if (own := stored.get(entry.path)) and serves(own.label):
            batches = _from_bytes(snapshot.content(own.entry), recipe.name)
            if all({*names} <= {*batch[name].names} for batch in batches for name, names in wanted.items()):
                return [{name: batch[name].only(names) for name, names in wanted.items()} for batch in batches]
        return scan_file(snapshot, entry, during, recipe.columns, recipe.make)

    yield blank
    yield from in_threads(of_file, usage)


def joined(batches: Iterable[Tables]) -> Tables:
    """Returns each table with the rows of all the batches."""
    listed = list(batches)
    return {name: Frame.concat([batch.pop(name) for batch in listed]) for name in list(listed[0])}


def stored_for(snapshot: Snapshot, usage: Sequence[FileEntry]) -> dict[str, Stored]:
    """Returns the partial results of some usage files, by the usage file's path, unless they are of another version."""
    if not usage:
        return {}
    found, during = {}, (min(entry.start_ms for entry in usage), max(entry.end_ms for entry in usage))
    for entry in snapshot.catalog.files(FileKind.PARTIALS, during):
        path, _, label = entry.fingerprint.partition(" ")
        if label.startswith(f'{{"version":{VERSION},'):
            found[path] = Stored(entry, msgspec.json.decode(label, type=Label))
    return found


def fingerprint(usage: FileEntry, label: Label) -> str:
    return f"{usage.path} {msgspec.json.encode(label).decode()}"


def terms_of(recipes: Iterable[Recipe]) -> dict[str, str]:
    return {recipe.name: recipe.terms for recipe in recipes}


def make_file(usage: FileEntry, content: bytes, recipes: Sequence[Recipe]) -> tuple[Label, pa.Buffer]:
    """Returns the partial results of a usage file that has some rows, as a Parquet file with a row for each table.

    Each table is a compressed Arrow stream, which is read in half the time that Parquet's own columns would take.
    """
    rows: dict[str, list[tuple[str, int, str, bytes]]] = {recipe.name: [] for recipe in recipes}
    hours_ms, columns = list[int](), [name for recipe in recipes for name in recipe.columns]
    for number, batch in enumerate(batches_of(content, usage.cluster_id, columns)):
        hours_ms += int(batch["hour_ms"].min()), int(batch["hour_ms"].max())
        for recipe in recipes:
            tables = recipe.make(batch.only(batch.names))
            rows[recipe.name] += [(recipe.name, number, name, _to_stream(table)) for name, table in tables.items()]
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink, _SCHEMA, compression="none", use_dictionary=False, write_statistics=["recipe"], store_schema=False
    ) as writer:
        for own in rows.values():
            writer.write_table(pa.table(list(zip(*own, strict=True)), schema=_SCHEMA))
    return Label(VERSION, min(hours_ms), max(hours_ms), terms_of(recipes)), sink.getvalue()


def have_equal_tables(content: bytes, other: bytes, recipe: str) -> bool:
    """Tells whether two files of partial results hold the same for a recipe, however their tables are encoded."""
    first, second = (
        [{name: table.to_arrow() for name, table in batch.items()} for batch in _from_bytes(own, recipe)]
        for own in (content, other)
    )
    return first == second


def _from_bytes(content: bytes, recipe: str) -> list[Tables]:
    """Returns a recipe's tables for each batch. Each recipe has a row group of its own, so no other is read."""
    file = pq.ParquetFile(pa.BufferReader(content))
    names = [file.metadata.row_group(number).column(0).statistics.min for number in range(file.num_row_groups)]
    batches: dict[int, Tables] = {}
    for row in file.read_row_group(names.index(recipe), use_threads=False).to_pylist():
        batches.setdefault(row["batch"], {})[row["name"]] = _from_stream(row["content"])
    return list(batches.values())


def _to_stream(frame: Frame) -> bytes:
    """Encodes a table. Many columns are equal to another, such as all those that are 0, and are stored only once."""
    table, sink = frame.to_arrow(), pa.BufferOutputStream()
    columns = dict(zip(table.column_names, table.columns, strict=True))
    sources = {name: next(first for first in columns if columns[first].equals(own)) for name, own in columns.items()}
    table = table.select(list(dict.fromkeys(sources.values())))
    table = table.replace_schema_metadata({_SOURCES: msgspec.json.encode(sources)})
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", _ZSTD_LEVEL), use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_batch(table)
    return bytes(sink.getvalue())


def _from_stream(content: bytes) -> Frame:
    """Returns a table with the types that it was made with. Its arrays cannot be written to."""
    table = pa.ipc.open_stream(content, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    columns = {
        name: Text.of(column) if pa.types.is_dictionary(column.type) else column.to_numpy()
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    sources = msgspec.json.decode(table.schema.metadata[_SOURCES], type=dict[str, str])
    return Frame({name: columns[source] for name, source in sources.items()})
