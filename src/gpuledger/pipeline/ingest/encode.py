"""Turns a batch into evidence files and the facts that they state. This needs no catalog, so any worker can do it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from gpuledger.core.times import DAY_MS, HOUR_MS, Interval, cut_at_multiples
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.catalog.packed_facts import CompressedFacts
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.storage.counter_files import counters_to_bytes
from gpuledger.ledger.storage.folder import Files
from gpuledger.ledger.store import Store
from gpuledger.metering.label_facts import label_facts_in
from gpuledger.model.counters import Counters
from gpuledger.model.evidence import RECORDS, SKIPPED_ROWS, Span
from gpuledger.model.readings import Batch, Readings
from gpuledger.pipeline.derive.shards import Contents, contents_of

_SAMPLES_A_FILE = 4_000_000
_COUNTER_SAMPLES_A_FILE = 500_000


class Destination(NamedTuple):
    """Where a worker writes evidence files. The caller must hold the staging lock until the catalog lists them."""

    files: Files
    cluster_ids: Mapping[str, int]


class Staging:
    """Lets workers write files ahead of their commit. From its first use until it is closed, no file is removed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = ExitStack()
        self._is_locked = False

    def destination(self) -> Destination:
        if not self._is_locked:
            self._lock.enter_context(self._store.staging())
            self._is_locked = True
        with self._store.read() as snapshot:
            return Destination(snapshot.files, snapshot.catalog.cluster_ids())

    def close(self) -> None:
        self._lock.close()


@dataclass(frozen=True)
class EncodedFile:
    """An evidence file that is ready to be committed, with the facts that it states."""

    kind: FileKind
    interval: Interval
    entries: int
    content: bytes | FileEntry
    """The file's bytes, or its entry if a worker has already written the file."""
    facts: CompressedFacts
    contents: Contents | None = None


@dataclass(frozen=True)
class EncodedBatch:
    """A batch whose readings and facts have become files. Its job records are still a table."""

    cluster: str
    files: list[EncodedFile]
    samples: int
    impossible_samples: int
    runs: pa.Table | None
    covered: Interval | None


def encode_batch(batch: Batch, destination: Destination | None = None, is_share: bool = False) -> EncodedBatch:
    """Encodes a batch, and writes its files at once if there is a `destination`.

    `is_share` means that the batch is one part of a large window, which will be metered in shards. Each file's cards,
    pods and jobs are then noted here, so that the file need not be read again to learn them.
    """

    def content(kind: FileKind, interval: Interval, entries: int, buffer: pa.Buffer) -> bytes | FileEntry:
        if destination:
            # A new cluster gets its id when its first window is committed. If this guess is wrong, the file is copied.
            next_id = 1 + max(destination.cluster_ids.values(), default=0)
            cluster_id = destination.cluster_ids.get(batch.cluster, next_id)
            return destination.files.put(kind, cluster_id, interval, entries, memoryview(buffer))
        return bytes(buffer)

    files = []
    for readings in _split_into_files(batch.readings):
        interval = int(readings.times_ms.min()), int(readings.times_ms.max()) + 1
        label_facts = CompressedFacts(label_facts_in(readings))
        contents = contents_of(readings) if is_share else None
        stored = content(FileKind.READINGS, interval, len(readings), parquet.readings_to_bytes(readings))
        files.append(EncodedFile(FileKind.READINGS, interval, len(readings), stored, label_facts, contents))
    for counters in _split_counters(batch.counters) if batch.counters else ():
        stored = content(FileKind.COUNTERS, counters.interval, len(counters), counters_to_bytes(counters))
        files.append(EncodedFile(FileKind.COUNTERS, counters.interval, len(counters), stored, CompressedFacts({})))
    facts = batch.facts
    if batch.covered:
        # Equal spans are joined in the index, so the start is there to keep the counts of two files apart.
        skipped = (("from_ms", str(batch.covered[0])), (SKIPPED_ROWS, str(batch.skipped_rows)))
        detail = skipped if batch.skipped_rows else ()
        facts = facts | {RECORDS: [Span("complete", detail, "", batch.covered[0], batch.covered[1] - 1, 0)]}
    if spans := [span for own in facts.values() for span in own]:
        interval = min(span.first_ms for span in spans), max(span.last_ms for span in spans) + 1
        stored = content(FileKind.FACTS, interval, len(spans), parquet.facts_to_bytes(facts))
        files.append(EncodedFile(FileKind.FACTS, interval, len(spans), stored, CompressedFacts(facts)))
    samples = len(batch.readings) + len(batch.counters or ())
    return EncodedBatch(batch.cluster, files, samples, batch.impossible_samples, batch.runs, batch.covered)


def _split_into_files(readings: Readings) -> Iterator[Readings]:
    """Yields the readings of each file. They are cut at UTC midnight, and a large day is cut at whole hours too."""
    if not len(readings):
        return
    for day in cut_at_multiples(int(readings.times_ms.min()), int(readings.times_ms.max()) + 1, DAY_MS):
        of_day = readings.between(*day)
        hours = max(1, (day[1] - day[0]) * _SAMPLES_A_FILE // (max(1, len(of_day)) * HOUR_MS))
        for interval in cut_at_multiples(*day, hours * HOUR_MS) if len(of_day) > _SAMPLES_A_FILE else [day]:
            if len(part := of_day.between(*interval)):
                yield part


def _split_counters(counters: Counters) -> Iterator[Counters]:
    """Yields the counters of each file. They are cut as readings are, into smaller files."""
    for day in cut_at_multiples(*counters.interval, DAY_MS):
        of_day = counters.between(*day)
        hours = max(1, (day[1] - day[0]) * _COUNTER_SAMPLES_A_FILE // (max(1, len(of_day)) * HOUR_MS))
        for interval in cut_at_multiples(*day, hours * HOUR_MS) if len(of_day) > _COUNTER_SAMPLES_A_FILE else [day]:
            if len(part := of_day.between(*interval)):
                yield part
