"""Several months of the large fleet, for the benchmark of the service. They are made once, and kept.

Metering them would take half an hour. So the large ledger's hourly rows and job records are repeated later in time,
under new job ids, and written by the ledger's own writers as `compact` leaves them. Only the first month has samples.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.fleets.large_fleet import START
from benchmarks.fleets.large_ledger import MONTH_DAYS, copy_of, kept, large_ledger
from benchmarks.harness.progress import say
from gpuledger.core.times import DAY_MS
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.query import partials, rollups
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.store import Store, Transaction
from gpuledger.metering.runs import run_records
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.freshness import fingerprint
from gpuledger.pipeline.derive.partials import put_partials
from gpuledger.pipeline.derive.rollups import put_rollup

_START_MS = int(START.astype("datetime64[ms]").astype(np.int64))
_MONTH_MS = MONTH_DAYS * DAY_MS
# More than the month has jobs.
_IDS_A_MONTH = 2**17


def repeated_ledger(months: int) -> Path:
    source = large_ledger()
    versions = f"rollups-{rollups.VERSION}-partials-{partials.VERSION}"
    return kept(f"{source.name}-for-{months}-months-{versions}", partial(_build, source, months))


def _build(source: Path, months: int, folder: Path) -> None:
    store = Store(copy_of(source, folder))
    with store.write() as transaction:
        catalog, end_ms = transaction.catalog, _START_MS + months * _MONTH_MS
        days = catalog.files(FileKind.USAGE, (_START_MS, _START_MS + _MONTH_MS))
        catalog.remove_files([entry for entry in catalog.files(FileKind.USAGE) if entry not in days])
        for done, day in enumerate(days, 1):
            say(f"Repeating the large ledger for {months} months, once: day {done} of {len(days)}")
            _repeat_day(transaction, day, months)
        _repeat_jobs(transaction, months)
        for ingest in catalog.ingests()[0], catalog.ingests()[-1]:
            catalog.add_window(ingest.id, (_START_MS + _MONTH_MS, end_ms), end_ms - 1, 0, 0, 0)
    store.collect_garbage()


def _repeat_day(transaction: Transaction, day: FileEntry, months: int) -> None:
    usage, settings = parquet.usage_from_bytes(transaction.content(day)), Settings()
    cluster = transaction.catalog.clusters()[day.cluster_id]
    for month in range(1, months):
        rows = _later(usage, month, ["hour_ms"], ["workload", "uid"])
        interval = day.start_ms + month * _MONTH_MS, day.end_ms + month * _MONTH_MS
        content = memoryview(parquet.compacted_usage_to_bytes(rows, day.cluster_id))
        made_by = fingerprint(interval[0], cluster, settings)
        entry, _ = transaction.put(FileKind.USAGE, day.cluster_id, interval, len(rows), content, made_by)
        put_rollup(lambda *file: transaction.put(*file)[0], entry, rows, settings)
        put_partials(lambda *file: transaction.put(*file)[0], entry, content, settings)


def _repeat_jobs(transaction: Transaction, months: int) -> None:
    shelves = transaction.catalog.files(FileKind.JOBS)
    runs = pa.concat_tables(parquet.runs_from_bytes(transaction.content(shelf)) for shelf in shelves)
    transaction.catalog.remove_files(shelves)
    for month in range(months):
        # Only the last month ends with a queue.
        own = runs if month == months - 1 else runs.filter(pc.is_valid(runs["start_ms"]))
        later = _later(own, month, ["submitted_ms", "eligible_ms", "start_ms", "end_ms"], ["job", "raw_id"])
        for name, shelf in run_records.split_by_job_file(later):
            first_ms, after_ms = run_records.lives(shelf)
            interval, content = (int(first_ms.min()), int(after_ms.max())), memoryview(parquet.runs_to_bytes(shelf))
            transaction.put(FileKind.JOBS, shelves[0].cluster_id, interval, len(shelf), content, name)


def _later(rows: pa.Table, month: int, times: list[str], ids: list[str]) -> pa.Table:
    def renumbered(job: str) -> str:
        """A run's uid is its id, @ and the second at which it started."""
        steps = _IDS_A_MONTH, _MONTH_MS // 1000
        return job and "@".join(
            str(int(part) + month * step) for part, step in zip(job.split("@"), steps, strict=False)
        )

    columns = {name: rows[name] for name in rows.column_names}
    columns |= {name: pc.add(rows[name], month * _MONTH_MS) for name in times}
    for name in ids:
        encoded = rows[name].combine_chunks().dictionary_encode()
        columns[name] = pa.array(map(renumbered, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
    return pa.table(columns)
