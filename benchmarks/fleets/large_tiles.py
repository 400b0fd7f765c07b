"""A month of a fleet many times the large one, for the benchmarks of reports. It is made once, and kept.

Metering it would take hours. So the large ledger's hourly rows and job records are copied under new names, and written
by the ledger's own writers, cut into files as `compact` cuts them. Its evidence stays that of one copy.
The first copy loses its readings for an hour of each day, so that billing by use has gaps to fill.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.fleets.large_ledger import copy_of, kept, large_ledger
from benchmarks.harness.progress import say
from gpuledger.core.process import tune_process
from gpuledger.core.times import HOUR_MS
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.query import rollups
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.storage.folder import Files
from gpuledger.ledger.store import Store, Transaction
from gpuledger.metering.runs import run_records
from gpuledger.model.settings.schema import Settings
from gpuledger.model.usage import SUM_COLUMNS
from gpuledger.pipeline.derive.rollups import MOST_JOINED_ROWS, put_usage

_SILENT_HOUR = 12
_READ_COLUMNS = SUM_COLUMNS[1 : SUM_COLUMNS.index("pooled_us")]


def tiled_ledger(copies: int) -> Path:
    source = large_ledger()
    return kept(f"{source.name}-times-{copies}-rollups-{rollups.VERSION}", partial(_build, source, copies))


def _build(source: Path, copies: int, folder: Path) -> None:
    store = Store(copy_of(source, folder))
    workers = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), initializer=tune_process)
    with store.staging(), workers, store.write() as transaction:
        days = transaction.catalog.files(FileKind.USAGE)
        transaction.catalog.remove_files(days)
        for done, entries in enumerate(workers.map(partial(_tiled_day, store.files, copies), days), 1):
            say(f"Tiling the large ledger {copies} times, once: day {done} of {len(days)}")
            for entry in entries:
                transaction.add(entry)
        _tile_jobs(transaction, copies)
    store.collect_garbage()


def _tiled_day(files: Files, copies: int, day: FileEntry) -> list[FileEntry]:
    usage, settings, entries = parquet.usage_from_bytes(files.content(day)), Settings(), []
    hours = max(1, MOST_JOINED_ROWS * 24 // max(1, copies * day.entries))
    for stretch in pairwise([*range(day.start_ms, day.end_ms, hours * HOUR_MS), day.end_ms]):
        rows = usage.filter((pc.field("hour_ms") >= stretch[0]) & (pc.field("hour_ms") < stretch[1]))
        tiles = [_renamed(rows, copy, "node", "gpu", "workload", "uid") for copy in range(1, copies)]
        whole = pa.concat_tables([_with_a_gap(rows, day.start_ms), *tiles])
        entries += put_usage(files.put, whole, day.cluster_id, stretch, day.fingerprint, settings)
    return entries


def _with_a_gap(rows: pa.Table, day_ms: int) -> pa.Table:
    is_silent = pc.equal(rows["hour_ms"], day_ms + _SILENT_HOUR * HOUR_MS)
    return pa.table(
        {
            name: pc.if_else(is_silent, 0, rows[name]) if name in _READ_COLUMNS else rows[name]
            for name in rows.column_names
        }
    )


def _tile_jobs(transaction: Transaction, copies: int) -> None:
    shelves = transaction.catalog.files(FileKind.JOBS)
    runs = pa.concat_tables(parquet.runs_from_bytes(transaction.content(shelf)) for shelf in shelves)
    interval = min(one.start_ms for one in shelves), max(one.end_ms for one in shelves)
    for copy in range(1, copies):
        for shelf, own in run_records.split_by_job_file(_renamed(runs, copy, "job", "raw_id", "nodes")):
            content = memoryview(parquet.runs_to_bytes(own))
            transaction.put(FileKind.JOBS, shelves[0].cluster_id, interval, len(own), content, shelf)


def _renamed(rows: pa.Table, copy: int, *columns: str) -> pa.Table:
    """The copy's number goes in front, so job ids stay numbers."""
    for name in columns:
        renamed = pc.binary_join_element_wise(str(copy), rows[name], "")
        rows = rows.set_column(rows.column_names.index(name), name, renamed)
    return rows
