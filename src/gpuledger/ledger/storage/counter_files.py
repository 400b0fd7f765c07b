"""Converts files of token counters, and of their sums, to and from bytes, and merges files of counters."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuledger.ledger.storage import parquet, provenance
from gpuledger.ledger.storage.provenance import INGEST_SET_COLUMN, EvidenceFile, IngestSet, MergedFile
from gpuledger.ledger.storage.sample_provenance import SampleProvenance, sort_without_copies
from gpuledger.model.counters import SLOT_SCHEMA, Counters, CounterSeries

_ENCODINGS = dict.fromkeys(("time_ms", "value"), "DELTA_BINARY_PACKED")
_SERIES = msgspec.json.Decoder(CounterSeries)


def counters_to_bytes(counters: Counters) -> pa.Buffer:
    return parquet.table_to_bytes(_to_table(counters), _ENCODINGS)


def counters_from_bytes(content: bytes) -> Counters:
    return _from_table(parquet.table_from_bytes(content, ["series"]))


def series_in(content: bytes) -> list[CounterSeries]:
    """Returns a file's series, without decoding its samples."""
    column = pq.ParquetFile(pa.BufferReader(content), read_dictionary=["series"]).read(["series"], use_threads=False)
    return [_SERIES.decode(text) for chunk in column["series"].chunks for text in chunk.dictionary.to_pylist()]


def sums_to_bytes(sums: pa.Table) -> pa.Buffer:
    return parquet.table_to_bytes(sums, {})


def sums_from_bytes(content: bytes) -> pa.Table:
    return parquet.table_from_bytes(content).cast(SLOT_SCHEMA)


def merge_counters(files: Sequence[EvidenceFile]) -> Iterator[MergedFile]:
    """Yields one file that has each sample once, with the ingests that brought it, or none if no sample is left."""
    parts, numbers, ingest_sets = [], [], list[IngestSet]()
    for file in files:
        table = parquet.table_from_bytes(file.content, ["series"])
        own_sets = provenance.ingest_sets_in(table, file.ingests)
        is_merged = INGEST_SET_COLUMN in table.column_names
        number = table[INGEST_SET_COLUMN].to_numpy() if is_merged else np.zeros(len(table), np.int32)
        is_claimed = np.array(list(map(bool, own_sets)))[number]
        parts.append(_from_table(table).only(is_claimed))
        numbers.append(number[is_claimed] + len(ingest_sets))
        ingest_sets += own_sets
    if not len(counters := Counters.concatenate(parts)):
        return
    samples = sort_without_copies(
        SampleProvenance(
            pa.table({}), ingest_sets, counters.row, counters.times_ms, counters.values, np.concatenate(numbers)
        )
    )
    used = sorted({samples.ingest_sets[number] for number in np.unique(samples.set_number)})
    position = {ingest_set: number for number, ingest_set in enumerate(used)}
    renumbered = np.array([position.get(ingest_set, 0) for ingest_set in samples.ingest_sets], np.int32)
    merged = Counters(counters.series, samples.row, samples.times_ms, samples.values.astype(np.int64))
    table = _to_table(merged).append_column(INGEST_SET_COLUMN, pa.array(renumbered[samples.set_number]))
    yield MergedFile(provenance.pack_evidence_file(table, used, _ENCODINGS), merged.interval, len(merged))


def _to_table(counters: Counters) -> pa.Table:
    # Parquet would keep a series that has no sample, and with it the names of what was retracted.
    is_used = np.bincount(counters.row, minlength=len(counters.series)) > 0
    texts = [msgspec.json.encode(one).decode() for one, used in zip(counters.series, is_used, strict=True) if used]
    row = (np.cumsum(is_used, dtype=np.int32) - 1)[counters.row]
    series = pa.DictionaryArray.from_arrays(pa.array(row), pa.array(texts, pa.string()))
    return pa.table({"series": series, "time_ms": counters.times_ms, "value": counters.values})


def _from_table(table: pa.Table) -> Counters:
    column = table["series"].combine_chunks()
    series = list(map(_SERIES.decode, column.dictionary.to_pylist()))
    return Counters(series, column.indices.to_numpy(), table["time_ms"].to_numpy(), table["value"].to_numpy())
