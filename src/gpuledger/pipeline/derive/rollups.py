"""Writes usage files with their summaries, and finds the rollups that are missing, outdated or wrong."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import pyarrow as pa

from gpuledger.billing.rules import models
from gpuledger.core import times
from gpuledger.core.times import DAY_MS, Interval
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.query import rollups
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.store import Snapshot
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.partials import Put, is_filled, put_partials

# A joined file has at most this many rows, since a late record makes one worker write the whole file again.
MOST_JOINED_ROWS = 500_000


def put_usage(
    put: Put, rows: pa.Table, cluster_id: int, interval: Interval, fingerprint: str, settings: Settings
) -> list[FileEntry]:
    """Writes a usage file and, if it is large, its summaries. Returns their entries in that order."""
    content = memoryview(parquet.usage_to_bytes(rows, cluster_id))
    usage = put(FileKind.USAGE, cluster_id, interval, len(rows), content, fingerprint)
    partials = put_partials(put, usage, content, settings) if is_filled(usage, rows) else []
    return [usage, *put_rollup(put, usage, rows, settings), *partials]


def put_rollup(put: Put, usage: FileEntry, rows: pa.Table, settings: Settings) -> list[FileEntry]:
    """Writes the rollup of a usage file whose rows are `rows`. A small file gets no rollup."""
    if usage.entries < rollups.FEWEST_ROWS:
        return []
    label, grains = rollups.roll_up(rows, usage.cluster_id, _terms(usage, settings))
    content, interval = memoryview(rollups.to_bytes(grains)), (usage.start_ms, usage.end_ms)
    count, fingerprint = sum(map(len, grains)), rollups.fingerprint(usage, label)
    return [put(FileKind.ROLLUPS, usage.cluster_id, interval, count, content, fingerprint)]


def lacking_rollups(snapshot: Snapshot, usage: Sequence[FileEntry], settings: Settings) -> list[FileEntry]:
    """Returns the large usage files that have no rollup for the settings' time zone and billing terms."""
    found = {path: one.label.terms for path, one in rollups.rollups_of(snapshot, usage).items()}
    return [one for one in usage if one.entries >= rollups.FEWEST_ROWS and found.get(one.path) != _terms(one, settings)]


def group_joinable(usage: Iterable[FileEntry]) -> Iterator[list[FileEntry]]:
    """Yields groups of consecutive usage files of one day that can become one. Fewer files make quicker rollups."""
    for _, of_a_day in groupby(sorted(usage, key=lambda one: (_day_of(one), one.start_ms)), _day_of):
        group: list[FileEntry] = []
        for entry in of_a_day:
            is_next = group and (group[-1].end_ms, group[-1].fingerprint) == (entry.start_ms, entry.fingerprint)
            if group and not (is_next and sum(one.entries for one in (*group, entry)) <= MOST_JOINED_ROWS):
                yield group
                group = []
            group.append(entry)
        yield group


def has_wrong_rollup(snapshot: Snapshot, usage: FileEntry) -> bool:
    """Returns whether a usage file has a rollup that its rows do not give. Both files must be undamaged."""
    if not (found := rollups.rollups_of(snapshot, [usage]).get(usage.path)):
        return False
    rows, stored = parquet.usage_from_bytes(snapshot.content(usage)), rollups.from_bytes(snapshot.content(found.entry))
    label, grains = rollups.roll_up(rows, usage.cluster_id, found.label.terms)
    return label != found.label or not rollups.concat_grains(grains).equals(stored)


def _day_of(usage: FileEntry) -> tuple[int, int]:
    return usage.cluster_id, usage.start_ms // DAY_MS


def _terms(usage: FileEntry, settings: Settings) -> rollups.Terms:
    """Returns the billing terms for a file's rollup. A file with hours of two months follows the later month."""
    terms = models.terms_on(settings.billing, times.local_date(usage.end_ms - 1, settings.zone), None)
    return rollups.terms_for(usage, settings.zone, replace(models.effective(terms), floor=terms.floor))
