"""Counts the tokens of some hours from a ledger's files of counters (rule 20)."""

import math
from collections.abc import Iterator
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from gpuledger.core.times import DAY_MS, HOUR_MS, Interval, cut_at_multiples, hour_starts, union, within
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.storage.counter_files import counters_from_bytes, series_in
from gpuledger.ledger.store import Snapshot
from gpuledger.metering import RULES_VERSION
from gpuledger.metering.tokens.rises import LONGEST_GAP_MS, MARGIN_MS, keys_without_past, sum_rises
from gpuledger.metering.tokens.twins import find_lookalikes
from gpuledger.model.counters import SLOT_SCHEMA, UNKNOWN, Counters

_SAMPLES_AT_ONCE = 2_000_000


def slot_length_ms(day_ms: int, zone: ZoneInfo) -> int:
    """Returns the longest slot of which both UTC's hours and the zone's hours are made on this day."""
    return math.gcd(HOUR_MS, *hour_starts(day_ms, day_ms + DAY_MS, zone))


def token_fingerprint(day_ms: int, zone: ZoneInfo) -> str:
    return f"rules {RULES_VERSION} slots {slot_length_ms(day_ms, zone)}"


def counter_files(snapshot: Snapshot, cluster_id: int | None, during: Interval) -> list[FileEntry]:
    """Returns the files of counters, without the empty ones that stand for samples which retention has dropped."""
    return [entry for entry in snapshot.catalog.files(FileKind.COUNTERS, during, cluster_id) if entry.entries]


def hours_needing_counters(interval: Interval) -> Interval:
    """Returns the whole hours whose sums may depend on the samples of an interval."""
    return _whole_hours((interval[0], interval[1] + LONGEST_GAP_MS))


def count_tokens(snapshot: Snapshot, cluster_id: int, hours: Interval, zone: ZoneInfo) -> pa.Table:
    """Returns the sums of some whole hours of one UTC day, in the order of their slots."""
    slot_ms = slot_length_ms(hours[0] - hours[0] % DAY_MS, zone)
    tables = [SLOT_SCHEMA.empty_table()]
    for part in _parts(counter_files(snapshot, cluster_id, hours), hours):
        near_ms = part[0] - MARGIN_MS
        near, before = (near_ms, part[1]), (part[0] - LONGEST_GAP_MS, near_ms)
        counters = _read(snapshot, counter_files(snapshot, cluster_id, near), near)
        if keys := keys_without_past(counters, part[0]):
            earlier = _read(snapshot, counter_files(snapshot, cluster_id, before), before, keys)
            counters = Counters.concatenate([earlier, counters])
        tables.append(sum_rises(counters, part, slot_ms))
    return pa.concat_tables(tables)


def models_with_lookalikes(snapshot: Snapshot, cluster_id: int, during: Interval) -> set[str]:
    """Returns the models whose tokens may count twice, because two of a server's counters look like one."""
    # An ingest goes on beside a damaged file, whose hours wait for its repair.
    intact = [one for one in counter_files(snapshot, cluster_id, during) if not snapshot.files.damage(one)]
    models = set()
    for part in _parts(intact, _whole_hours(during)):
        counters = _read(snapshot, [one for one in intact if within([one.interval], [part])], part)
        models |= {server.model or UNKNOWN for server in find_lookalikes(counters)}
    return models


def _whole_hours(interval: Interval) -> Interval:
    return interval[0] - interval[0] % HOUR_MS, interval[1] + -interval[1] % HOUR_MS


def _parts(entries: list[FileEntry], hours: Interval) -> Iterator[Interval]:
    """Yields the hours that have samples, in parts that fit in memory."""
    samples = sum(entry.entries for entry in entries)
    for interval in within(union(_whole_hours(entry.interval) for entry in entries), [hours]):
        length = max(1, (interval[1] - interval[0]) * _SAMPLES_AT_ONCE // (samples * HOUR_MS))
        yield from cut_at_multiples(*interval, length * HOUR_MS)


def _read(snapshot: Snapshot, entries: list[FileEntry], during: Interval, keys: set[str] | None = None) -> Counters:
    """Reads the files' samples of an interval, or only those of the counters with these keys."""
    parts = []
    for entry in entries:
        content = snapshot.content(entry)
        if keys is None:
            parts.append(counters_from_bytes(content).between(*during))
        elif any(one.key in keys for one in series_in(content)):
            counters = counters_from_bytes(content).between(*during)
            parts.append(counters.only(np.array([one.key in keys for one in counters.series])[counters.row]))
    return Counters.concatenate(parts)
