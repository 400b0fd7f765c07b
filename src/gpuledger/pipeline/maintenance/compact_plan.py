"""Chooses the evidence files to merge: by hour in the current UTC day, and by day in all others."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuledger.core.times import DAY_MS, HOUR_MS, Interval, cut_at_multiples, overlap_ms, union
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.pipeline.maintenance import merge

_BLOCK_HOURS = (24, 12, 8, 6, 4, 3, 2, 1)
_ROWS_A_FILE = 1_000_000
# Spans are joined as Python objects, which take nearly 2 kB each.
_SPANS_A_FILE = 400_000


class Merge(NamedTuple):
    """A set of evidence files that compaction merges."""

    entries: list[FileEntry]
    """The files, which are of one kind and cluster, in the order of their starts."""
    block_ms: int = 0
    """The merged readings are cut at multiples of this length. It is 0 for other kinds of file."""


def plan_merges(entries: Iterable[FileEntry], now_ms: int) -> Iterator[Merge]:
    """Yields the merges for files that are sorted by their starts. Files that end in this hour are left out."""
    days: dict[tuple[int, int, str], list[FileEntry]] = {}
    for entry in entries:
        if entry.is_evidence and not entry.fingerprint and (entry.end_ms - 1) // HOUR_MS != now_ms // HOUR_MS:
            days.setdefault(((entry.end_ms - 1) // DAY_MS, entry.cluster_id, entry.kind), []).append(entry)
    for (day, _, kind), own in sorted(days.items()):
        is_running = day == now_ms // DAY_MS
        if kind == FileKind.READINGS:
            yield from _plan_readings(own, HOUR_MS if is_running else _block_ms(own))
            continue
        blocks: dict[int, list[FileEntry]] = {}
        for entry in own:
            blocks.setdefault((entry.end_ms - 1) // HOUR_MS if is_running else day, []).append(entry)
        for block in blocks.values():
            yield from _plan_rows(block)


def _block_ms(entries: list[FileEntry]) -> int:
    """Returns the longest part of a day whose samples fit one file, or else an hour."""
    samples, length_ms = sum(one.entries for one in entries), max(one.end_ms for one in entries) - entries[0].start_ms
    lengths = (hours * HOUR_MS for hours in _BLOCK_HOURS)
    fitting = (one for one in lengths if samples * min(one, length_ms) <= merge.SAMPLES_A_FILE * length_ms)
    return next(fitting, HOUR_MS)


def _plan_readings(entries: list[FileEntry], block_ms: int) -> Iterator[Merge]:
    # A file that lies across the edge of two blocks ties them into one merge.
    tied: list[list[FileEntry]] = []
    last_block = -1
    for entry in entries:
        if entry.start_ms // block_ms > last_block:
            tied.append([])
        tied[-1].append(entry)
        last_block = max(last_block, (entry.end_ms - 1) // block_ms)
    for own in tied:
        are_cut = all(one.is_compacted and len(list(cut_at_multiples(*one.interval, block_ms))) == 1 for one in own)
        if not are_cut or len(own) > merge.files_for(sum(one.entries for one in own)):
            yield Merge(own, block_ms)


def _plan_rows(entries: list[FileEntry]) -> Iterator[Merge]:
    groups: list[list[FileEntry]] = [[]]
    rows, most = 0, _SPANS_A_FILE if entries[0].kind == FileKind.FACTS else _ROWS_A_FILE
    for entry in entries:
        if rows + entry.entries > most and groups[-1]:
            groups.append([])
            rows = 0
        if entry.entries <= most:
            groups[-1].append(entry)
            rows += entry.entries
    for group in filter(None, groups):
        if group[0].kind == FileKind.RUNS:
            unbroken = (_during(group, interval) for interval in union(one.interval for one in group))
            yield from (Merge(own) for own in unbroken if len(own) > 1)
        elif len(group) > 1 or not group[0].is_compacted:
            yield Merge(group)


def _during(entries: list[FileEntry], interval: Interval) -> list[FileEntry]:
    return [entry for entry in entries if overlap_ms(entry.interval, interval) > 0]
