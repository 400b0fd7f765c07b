"""Converts each kind of Parquet file to and from bytes. docs/concepts/ledger.md describes their versioned format."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpuledger.model.evidence import Facts, Origin, Pairs, Span, Subject
from gpuledger.model.metrics import UNITS, Signal
from gpuledger.model.readings import DROPPED, Readings, Series
from gpuledger.model.runs import with_all_columns
from gpuledger.model.usage import (
    BILLING_COLUMNS,
    KEY_COLUMNS,
    MEASURED_COLUMNS,
    MINUTE_COLUMNS,
    PEAK_COLUMNS,
    SUM_COLUMNS,
    USAGE_COLUMNS,
)

# The series of one scrape have the same times, which zstd finds only where they are left as they are.
SAMPLE_ENCODINGS = {"time_ms.list.element": "PLAIN", "value.list.element": "BYTE_STREAM_SPLIT"}
SCALES = {
    "gpuledger.scales": msgspec.json.encode(
        {signal.value: {"unit": unit.name, "steps": unit.steps} for signal, unit in UNITS.items()}
    )
}
_SPAN_TIMES = ("first_ms", "last_ms", "step_ms")
_DETAILS = msgspec.json.Decoder(Pairs)
_USAGE_ORDER = ("node", "workload", "hour_ms", "gpu")
_USAGE_ROWS_A_GROUP = 16_384
_USAGE_ZSTD_LEVEL = 15
# This number does not follow the catalog's format. Evidence is named by its content, so a repeat must give the same
# bytes.
_FILE_FORMAT = "1"
_STATISTICS = ("hour_ms", "card", "node", "still_minutes", "doubted_minutes")


def readings_to_bytes(readings: Readings) -> pa.Buffer:
    offsets = pa.array(readings.offsets, pa.int32())
    dropped = readings.values == DROPPED
    values = pa.array(readings.values, mask=dropped if dropped.any() else None)
    origins = {origin: msgspec.json.encode(origin).decode() for origin in {one.origin for one in readings.series}}
    columns = {
        "card": [series.origin.card for series in readings.series],
        "origin": [origins[series.origin] for series in readings.series],
        "metric": [series.metric for series in readings.series],
        "signal": [str(series.signal) for series in readings.series],
        "time_ms": pa.ListArray.from_arrays(offsets, pa.array(readings.times_ms)),
        "value": pa.ListArray.from_arrays(offsets, values),
    }
    return table_to_bytes(pa.table(columns, metadata=SCALES), SAMPLE_ENCODINGS)


def readings_from_bytes(content: bytes, cards: Collection[str] | None = None) -> Readings:
    """Returns all of a file's readings, or only those of some cards."""
    table = table_from_bytes(content, ["origin", "metric", "signal"])
    if cards is not None:
        table = table.filter(pc.is_in(table["card"], pa.array(cards, pa.string())))
        if not len(table):
            return Readings.of([], [], [])
    table = table.combine_chunks()
    meanings: dict[str, Callable[[str], Any]] = {"origin": origin_in, "metric": str, "signal": Signal}
    series = list(map(Series, *(_decode(table[name].chunk(0), meaning) for name, meaning in meanings.items())))
    times, values = table["time_ms"].chunk(0), table["value"].chunk(0)
    offsets = times.offsets.to_numpy().astype(np.int64)
    return Readings(series, offsets, times.values.to_numpy(), values.values.fill_null(DROPPED).to_numpy())


def _decode(column: pa.DictionaryArray, meaning: Callable[[str], Any]) -> list[Any]:
    """Returns a column's values, calling `meaning` only once for each distinct text."""
    distinct = [meaning(text) for text in column.dictionary.to_pylist()]
    return [distinct[index] for index in column.indices.to_numpy().tolist()]


def facts_to_bytes(facts: Facts) -> pa.Buffer:
    return table_to_bytes(facts_to_table(facts), {})


def facts_from_bytes(content: bytes) -> Facts:
    return facts_from_table(table_from_bytes(content))


def facts_to_table(facts: Facts) -> pa.Table:
    rows = [(subject, span) for subject in sorted(facts) for span in facts[subject]]
    columns = {
        "kind": [str(subject.kind) for subject, _ in rows],
        "name": [subject.name for subject, _ in rows],
        "fact": [span.fact for _, span in rows],
        "detail": [msgspec.json.encode(span.detail).decode() for _, span in rows],
        "stream": [span.stream for _, span in rows],
    }
    return pa.table(columns | {name: [getattr(span, name) for _, span in rows] for name in _SPAN_TIMES})


def facts_from_table(table: pa.Table) -> Facts:
    facts: Facts = {}
    columns = (table[name].to_pylist() for name in ("kind", "name", "fact", "detail", "stream", *_SPAN_TIMES))
    for kind, name, fact, detail, *rest in zip(*columns, strict=True):
        facts.setdefault(Subject(kind, name), []).append(Span(fact, _DETAILS.decode(detail), *rest))
    return facts


def runs_to_bytes(runs: pa.Table) -> pa.Buffer:
    return table_to_bytes(runs, run_encodings(runs))


def run_encodings(runs: pa.Table) -> dict[str, str]:
    rising = [
        name for name in runs.column_names if name.endswith("_ms") and name not in ("time_limit_ms", "suspended_ms")
    ]
    return dict.fromkeys(rising, "DELTA_BINARY_PACKED") | dict.fromkeys(("job", "raw_id"), "DELTA_BYTE_ARRAY")


def runs_from_bytes(content: bytes) -> pa.Table:
    return with_all_columns(table_from_bytes(content).replace_schema_metadata())


def usage_to_bytes(rows: pa.Table, cluster_id: int) -> pa.Buffer:
    noisy = ("activity_us", "occupancy_us", "sm_activity_us", "bandwidth_us", "energy_joules", "memory_mib_seconds")
    encodings = dict.fromkeys((*noisy, "temperature_celsius_seconds"), "DELTA_BINARY_PACKED")
    return table_to_bytes(_of_cluster(rows, cluster_id), encodings)


def compacted_usage_to_bytes(rows: pa.Table, cluster_id: int) -> pa.Buffer:
    """Encodes usage in 60% of the size that `usage_to_bytes` gives, for ten times the work.

    The rows are sorted by node, so that a query for one node reads one row group. A measured time that equals the row's
    whole time is stored as null.
    """
    rows = rows.sort_by([(name, "ascending") for name in _USAGE_ORDER])
    columns = {name: rows[name] for name in USAGE_COLUMNS}
    for name in MEASURED_COLUMNS:
        columns[name] = pc.if_else(pc.equal(rows[name], rows["time_us"]), None, rows[name])
    # BYTE_STREAM_SPLIT would do a little better than 32 bits, but DuckDB 1 cannot read integers in it.
    for name in (*SUM_COLUMNS, *PEAK_COLUMNS):
        with suppress(pa.ArrowInvalid):
            columns[name] = columns[name].cast(pa.uint32())
    plain = dict.fromkeys((*SUM_COLUMNS, *PEAK_COLUMNS, *MINUTE_COLUMNS), "PLAIN")
    groups = max(1, math.ceil(len(rows) / _USAGE_ROWS_A_GROUP))
    table = _of_cluster(pa.table(columns), cluster_id)
    return table_to_bytes(table, plain, _USAGE_ZSTD_LEVEL, len(rows) // groups + 1)


def usage_from_bytes(content: bytes) -> pa.Table:
    rows = _with_usage_columns(table_from_bytes(content), USAGE_COLUMNS).cast(no_usage().schema)
    for name in MEASURED_COLUMNS:
        rows = rows.set_column(USAGE_COLUMNS.index(name), name, pc.coalesce(rows[name], rows["time_us"]))
    return rows.replace_schema_metadata()


def usage_sql(listed_paths: str) -> str:
    """Returns DuckDB's SQL for the rows of usage files, compacted or not. `listed_paths` is string literals with
    commas.
    """
    types = {name: "VARCHAR" if name in KEY_COLUMNS else "BIGINT" for name in USAGE_COLUMNS} | {"cluster_id": "INTEGER"}
    schema = ", ".join(
        f"'{name}': {{name: '{name}', type: '{own}', default_value: NULL}}" for name, own in types.items()
    )
    newer = *BILLING_COLUMNS, "split_us", "listed_us"
    defaults = dict.fromkeys(MEASURED_COLUMNS, "time_us") | dict.fromkeys(newer, "0")
    filled = ", ".join(f"coalesce({name}, {default}) AS {name}" for name, default in defaults.items())
    source = f"read_parquet([{listed_paths}], hive_partitioning = false, schema = MAP {{{schema}}})"
    return f"(SELECT * REPLACE ({filled}) FROM {source})"


def usage_batches(content: bytes, columns: Sequence[str], most_rows: int) -> Iterator[pa.Table]:
    """Yields some columns of a usage file, which must include `time_us`, in batches.

    Text comes as dictionaries, and integers may have any width.
    """
    metadata = pq.read_metadata(pa.BufferReader(content))
    stored = [name for name in columns if name in metadata.schema.names]
    texts = [name for name in stored if name in KEY_COLUMNS]
    file = pq.ParquetFile(pa.BufferReader(content), metadata=metadata, read_dictionary=texts)
    step = max(1, most_rows * file.num_row_groups // max(file.metadata.num_rows, 1))
    for first in range(0, file.num_row_groups, step):
        rows = file.read_row_groups(range(file.num_row_groups)[first : first + step], stored, use_threads=False)
        rows = _with_usage_columns(rows, columns)
        for name in (name for name in columns if name in MEASURED_COLUMNS and rows[name].null_count):
            is_whole = rows[name].null_count == len(rows)
            measured = rows["time_us"] if is_whole else pc.coalesce(rows[name], rows["time_us"])
            rows = rows.set_column(rows.column_names.index(name), name, measured)
        yield from (rows.slice(start, most_rows) for start in range(0, len(rows), most_rows))


def _with_usage_columns(rows: pa.Table, columns: Sequence[str]) -> pa.Table:
    """Returns these columns of some usage. A key that is newer than the rows' file is null, and a newer sum is 0."""
    for name in columns:
        if name not in rows.column_names:
            blank = pa.scalar(None, pa.string()) if name in KEY_COLUMNS else pa.scalar(0, pa.int64())
            column = pa.repeat(blank, len(rows))
            rows = rows.append_column(name, column.dictionary_encode() if name in KEY_COLUMNS else column)
    return rows.select(columns)


def no_usage() -> pa.Table:
    """Returns an empty table with the columns of usage."""
    return pa.schema(
        [(name, pa.string() if name in KEY_COLUMNS else pa.int64()) for name in USAGE_COLUMNS]
    ).empty_table()


def in_order(usage: pa.Table) -> pa.Table:
    """Returns usage sorted by all of its columns, so that two tables can be compared."""
    return usage.sort_by([(name, "ascending") for name in USAGE_COLUMNS])


@lru_cache(maxsize=4096)
def origin_in(text: str) -> Origin:
    return msgspec.json.decode(text, type=Origin)


def _of_cluster(rows: pa.Table, cluster_id: int) -> pa.Table:
    return rows.append_column("cluster_id", pa.array(np.full(len(rows), cluster_id, np.int32)))


def table_to_bytes(
    table: pa.Table, encodings: dict[str, str], zstd_level: int = 1, rows_a_group: int | None = None
) -> pa.Buffer:
    encoded = {path.partition(".")[0] for path in encodings}
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression="zstd",
        compression_level=zstd_level,
        use_dictionary=[name for name in table.column_names if name not in encoded],
        column_encoding=encodings or None,
        write_statistics=[name for name in table.column_names if name in _STATISTICS],
        store_schema=False,
    ) as writer:
        writer.write_table(table, rows_a_group)
        writer.add_key_value_metadata({**(table.schema.metadata or {}), b"gpuledger.format": _FILE_FORMAT})
    return sink.getvalue()


def table_from_bytes(content: bytes, as_dictionary: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content), read_dictionary=as_dictionary).read(use_threads=False)
