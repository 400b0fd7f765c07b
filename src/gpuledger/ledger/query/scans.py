"""Gives a query a connection to DuckDB, on which it reads the ledger's files once they have been checked."""

import glob
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, pairwise
from typing import Any

import duckdb
import pyarrow as pa

from gpuledger.core.errors import LedgerError
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.files import FileEntry
from gpuledger.ledger.query import duckdb as engine
from gpuledger.ledger.query.frames import Text
from gpuledger.ledger.query.rollup_cache import ROLLUP_CACHE
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.store import Snapshot

_FEW = 8


class Scan:
    """One query's connection, and the SQL that reads a snapshot's files on it."""

    def __init__(self, snapshot: Snapshot, connection: duckdb.DuckDBPyConnection) -> None:
        self._snapshot, self.connection = snapshot, connection
        self._numbers = count()

    def usage(self, entries: Sequence[FileEntry]) -> str:
        """Returns the SQL to write after FROM to read the rows of these usage files."""
        return parquet.usage_sql(self._checked_paths(entries))

    def rollups(self, entries: Sequence[FileEntry], grain: str) -> str:
        """Returns the SQL to write after FROM to read one grain of these rollups, from memory if they are cached."""
        if (rows := ROLLUP_CACHE.rows(self._snapshot, entries, grain)) is not None:
            self.register({(name := f"cached_{next(self._numbers)}"): rows})
            return name
        source = f"read_parquet([{self._checked_paths(entries)}], hive_partitioning = false)"
        return f"(SELECT * FROM {source} WHERE grain = '{grain}')"

    def register(self, tables: Mapping[str, pa.Table]) -> None:
        for name, table in tables.items():
            self.connection.register(name, table)

    def rows(self, statement: str) -> list[dict[str, Any]]:
        result = self.connection.execute(statement)
        # The names become attributes of priced usage, which Python finds quicker if they are interned.
        names = [sys.intern(column[0]) for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

    def rows_with_arrays(self, statement: str, column: str) -> list[dict[str, Any]]:
        """Returns rows as `rows` does. One column is a list of structs, whose fields each become an array or `Text`."""
        table = pa.table(self.connection.sql(statement))
        if not len(table):
            return []
        lists = table[column].combine_chunks()
        fields = {one.name: lists.values.field(one.name) for one in lists.values.type}
        arrays = {
            name: Text.of(pa.chunked_array([field])) if pa.types.is_string(field.type) else field.to_numpy()
            for name, field in fields.items()
        }
        columns = {sys.intern(name): table[name].to_pylist() for name in table.column_names if name != column}
        columns[column] = [
            {name: array[start:stop] for name, array in arrays.items()}
            for start, stop in pairwise(lists.offsets.to_pylist())
        ]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _checked_paths(self, entries: Sequence[FileEntry]) -> str:
        self._snapshot.require_intact(entries)
        return ", ".join(literal(glob.escape(str(self._snapshot.local_path(entry)))) for entry in entries)


@contextmanager
def scanning(snapshot: Snapshot) -> Iterator[Scan]:
    """Opens a scan, and turns DuckDB's errors into errors that say what to do."""
    try:
        with engine.cursor() as connection:
            yield Scan(snapshot, connection.execute("SET enable_progress_bar = false"))
    except duckdb.OutOfMemoryException as error:
        raise LedgerError(
            f"The query needs more memory than it may have ({_cause(error)}). Ask for a shorter period or fewer keys, "
            "or set TMPDIR to a disk with room for it to spill."
        ) from None
    except (duckdb.ConversionException, duckdb.OutOfRangeException) as error:
        raise LedgerError(
            f"A sum is out of range, as over 2.5 billion GPU-hours are ({_cause(error)}). Ask for a shorter period, "
            "or retract the ingest that has too many GPUs."
        ) from None
    except duckdb.IOException as error:
        raise LedgerError(
            f"Cannot query the ledger: {_cause(error)}. Try a shorter period, or `gpuledger verify`."
        ) from None


def literal(text: str) -> str:
    """Returns text as a SQL string, whatever characters it has."""
    return "('" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "')"


def one_of(column: str, values: Collection[str]) -> str:
    """Returns a SQL test that a column has one of the values, in which "" also stands for null.

    The values are constants, so DuckDB can pass over rows as it reads them.
    """
    if not values:
        return "false"
    listed = f"IN ({', '.join(map(literal, values))})"
    if "" not in values:
        return f"{column} {listed}"
    # Beside an OR, DuckDB compares each row with one value after another.
    return f"({column} {listed} OR {column} IS NULL)" if len(values) <= _FEW else f"coalesce({column}, '') {listed}"


def hours_in(interval: Interval) -> str:
    return f"hour_ms >= {interval[0]:d} AND hour_ms < {interval[1]:d}"


def _cause(error: Exception) -> str:
    return str(error).splitlines()[0]
