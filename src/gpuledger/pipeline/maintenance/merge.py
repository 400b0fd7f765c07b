"""Merges evidence files into compacted ones, in bounded memory, and swaps them for the originals in the catalog."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

from gpuledger.core.times import Interval, cut_at_multiples, overlap_ms, union
from gpuledger.ledger.catalog.files import COMPACTED, FileEntry, FileKind
from gpuledger.ledger.storage import counter_files, provenance, sample_provenance
from gpuledger.ledger.storage.folder import Files, entry_for
from gpuledger.ledger.storage.provenance import EvidenceFile, IngestSet, MergedFile
from gpuledger.ledger.storage.sample_provenance import SampleProvenance
from gpuledger.ledger.store import Transaction
from gpuledger.metering.runs.run_records import time_covered

# Metering holds a whole file in memory.
SAMPLES_A_FILE = 4_000_000
Claimed = tuple[FileEntry, IngestSet]


def merge_files(kind: str, files: Sequence[EvidenceFile]) -> Iterator[MergedFile]:
    """Yields the files' content merged into one file. Job records give one file for each unbroken interval."""
    if kind == FileKind.READINGS:
        yield sample_provenance.merge_samples(map(SampleProvenance.of, files)).pack()
    elif kind == FileKind.COUNTERS:
        yield from counter_files.merge_counters(files)
    elif kind == FileKind.FACTS:
        yield from provenance.merge_facts(files)
    else:
        # The intervals of these files are the time with runs, so none may cover more than its reads did.
        reads = [(time_covered(read[1]) or (0, 0), read) for file in files for read in provenance.reads_in(file)]
        for interval in union(own for own, _ in reads):
            yield provenance.merge_runs((read for own, read in reads if overlap_ms(own, interval) > 0), interval)


def merge_by_block(
    entries: Sequence[FileEntry], read: Callable[[FileEntry], EvidenceFile], block_ms: int
) -> Iterator[MergedFile]:
    """Merges files of readings, given in the order of their starts, into files that are cut at multiples of `block_ms`.

    Only the blocks that are being filled are held in memory, and they are held compressed.
    """
    blocks: dict[int, list[MergedFile]] = {}
    for entry in entries:
        for block in sorted(block for block in blocks if block < entry.start_ms // block_ms):
            yield from _merge_by_hosts(blocks.pop(block))
        for piece in _cut(MergedFile(read(entry), entry.interval, entry.entries), block_ms):
            blocks.setdefault(piece.interval[0] // block_ms, []).append(piece)
    for block in sorted(blocks):
        yield from _merge_by_hosts(blocks.pop(block))


def write_merged(files: Files, like: FileEntry, results: Iterable[MergedFile]) -> list[Claimed]:
    """Writes merged files with the kind and cluster of `like`. Returns each entry with the ingests that brought it."""
    return [
        (put_compacted(files, like, one.interval, one.entries, memoryview(one.file.content)), one.file.ingests)
        for one in results
    ]


def put_compacted(files: Files, like: FileEntry, interval: Interval, entries: int, content: memoryview) -> FileEntry:
    entry = entry_for(FileKind(like.kind), like.cluster_id, interval, entries, content, like.fingerprint)
    entry = entry._replace(path=entry.path.replace(".parquet", f"{COMPACTED}.parquet"))
    files.write(entry.path, content)
    return entry


def is_unchanged(transaction: Transaction, read: Iterable[Claimed]) -> bool:
    """Returns whether the files still belong to the same ingests, which shows that no writer has come between."""
    return all(tuple(transaction.catalog.ingests_of(entry)) == ingests for entry, ingests in read)


def replace(transaction: Transaction, old: Sequence[FileEntry], new: Iterable[Claimed]) -> None:
    """Removes the old files from the catalog, and lists each new file under its ingests."""
    for entry in old:
        transaction.catalog.unclaim(entry)
    transaction.catalog.remove_files(old)
    for entry, ingests in new:
        listed, _ = transaction.add(entry)
        for ingest_id in ingests:
            transaction.catalog.claim(ingest_id, listed)


def _cut(whole: MergedFile, block_ms: int) -> list[MergedFile]:
    blocks = list(cut_at_multiples(*whole.interval, block_ms))
    if len(blocks) == 1:
        return [whole]
    samples = SampleProvenance.of(whole.file)
    return [part.pack(zstd_level=1) for block in blocks if (part := samples.during([block]))]


def _merge_by_hosts(pieces: list[MergedFile]) -> Iterator[MergedFile]:
    """Merges one block. A large fleet is divided by host names, so that metering some nodes reads only some files."""
    total = sum(piece.entries for piece in pieces)
    if total <= SAMPLES_A_FILE:
        yield from merge_files(FileKind.READINGS, [piece.file for piece in pieces])
        return
    counts: Counter[str] = Counter()
    for piece in pieces:
        counts.update(SampleProvenance.of(piece.file).counts_by_host())
    hosts = sorted(counts)
    samples_before = accumulate((counts[host] for host in hosts), initial=0)
    group_of = {host: before * files_for(total) // total for host, before in zip(hosts, samples_before, strict=False)}
    # A piece can have hosts of every group, so it is dealt out once, and not read again for each of them.
    groups: dict[int, list[EvidenceFile]] = {}
    while pieces:
        for group, part in SampleProvenance.of(pieces.pop().file).split_by_host(group_of):
            groups.setdefault(group, []).append(part.pack(zstd_level=1).file)
    for group in sorted(groups):
        yield from merge_files(FileKind.READINGS, groups.pop(group))


def files_for(samples: int) -> int:
    """Returns how many files this many samples need."""
    return math.ceil(samples / SAMPLES_A_FILE)
