"""Keeps the files of token sums true to the counters. There is one for each cluster and UTC day."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.billing.pricing.token_sums import (
    count_tokens,
    counter_files,
    hours_needing_counters,
    models_with_lookalikes,
    token_fingerprint,
)
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.progress import Progress, quietly
from gpuledger.core.times import BEGINNING_MS, DAY_MS, FOREVER_MS, Interval, cut_at_multiples, union, within, without
from gpuledger.ledger.catalog import expiry
from gpuledger.ledger.catalog.damaged import awaiting_repair
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.storage.counter_files import sums_from_bytes, sums_to_bytes
from gpuledger.ledger.store import Snapshot, Transaction
from gpuledger.model.counters import SLOT_SCHEMA
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.blocked_time import format_intervals
from gpuledger.pipeline.derive.index import whole_days


def recount(
    transaction: Transaction,
    cluster_id: int,
    changed: Iterable[Interval],
    settings: Settings,
    progress: Progress = quietly,
) -> list[Finding]:
    """Counts again the hours that may depend on the `changed` samples. Expired days keep their sums.

    So do the days that need a damaged file, and the findings say which.
    """
    hours = without(union(map(hours_needing_counters, changed)), expiry.expired(transaction, cluster_id))
    findings = []
    for entry in awaiting_repair(transaction) if hours else ():
        if (entry.kind, entry.cluster_id) == (FileKind.COUNTERS, cluster_id):
            held_back = days_needing_counters(entry.interval)
            if within(hours, held_back):
                hours = without(hours, held_back)
                message = f"The tokens {format_intervals(held_back)} stay as they were, until {entry.path} is repaired."
                findings.append(Finding("awaiting_repair", "warning", entry.path, message, "Run `gpuledger verify`."))
    days = _days_with_tokens(transaction, cluster_id, (hours[0][0], hours[-1][1])) if hours else []
    for done, day in enumerate(days):
        progress("Counting tokens", done / len(days))
        if own := within(hours, [day]):
            _recount_day(transaction, cluster_id, day, own, settings)
    return findings


def recount_all(transaction: Transaction, cluster_id: int, settings: Settings, progress: Progress) -> None:
    days = _days_with_tokens(transaction, cluster_id, (BEGINNING_MS, FOREVER_MS))
    recount(transaction, cluster_id, days, settings, progress)


def recount_stale(transaction: Transaction, cluster_id: int, during: Interval, settings: Settings) -> None:
    """Counts again the days that other rules or another zone made. Until then, each reader counts them for itself."""
    for entry in expiry.unexpired(transaction, transaction.catalog.files(FileKind.TOKENS, during, cluster_id)):
        if entry.fingerprint != token_fingerprint(entry.start_ms, settings.zone):
            _recount_day(transaction, cluster_id, entry.interval, [entry.interval], settings)


def days_needing_counters(interval: Interval) -> list[Interval]:
    """Returns the days whose counting may read a file of this interval."""
    return whole_days([hours_needing_counters(interval)])


def days_with_wrong_sums(snapshot: Snapshot, cluster_id: int, settings: Settings) -> Iterator[Interval]:
    """Yields the unexpired days whose stored sums are not what their counters give."""
    expired = expiry.expired(snapshot, cluster_id)
    for day in _days_with_tokens(snapshot, cluster_id, (BEGINNING_MS, FOREVER_MS)):
        stored = snapshot.catalog.files(FileKind.TOKENS, day, cluster_id)
        if within([day], expired) or any(one.fingerprint != token_fingerprint(day[0], settings.zone) for one in stored):
            continue
        kept = sums_from_bytes(snapshot.content(stored[0])) if stored else SLOT_SCHEMA.empty_table()
        if not kept.equals(count_tokens(snapshot, cluster_id, day, settings.zone)):
            yield day


def lookalike_findings(snapshot: Snapshot, clusters: Iterable[str], during: Interval) -> Iterator[Finding]:
    """Warns of counters that may be one counter, read by two scrapers, where the samples cannot settle that."""
    cluster_ids = snapshot.catalog.cluster_ids()
    for cluster in sorted(clusters):
        if models := models_with_lookalikes(snapshot, cluster_ids[cluster], during):
            yield Finding(
                "counters_alike",
                "warning",
                cluster,
                f"Two token counters of {some_of(models)} rise in step, and both count. If two scrapers read one "
                "server and differ in a label of yours, its tokens count twice.",
                "If so, retract this ingest, and ingest the server's URL or a file with only one scraper's series.",
            )


def _days_with_tokens(snapshot: Snapshot, cluster_id: int, during: Interval) -> list[Interval]:
    entries = *counter_files(snapshot, cluster_id, during), *snapshot.catalog.files(FileKind.TOKENS, during, cluster_id)
    return [day for days in whole_days(one.interval for one in entries) for day in cut_at_multiples(*days, DAY_MS)]


def _recount_day(
    transaction: Transaction, cluster_id: int, day: Interval, hours: list[Interval], settings: Settings
) -> None:
    stored = transaction.catalog.files(FileKind.TOKENS, day, cluster_id)
    fingerprint, tables = token_fingerprint(day[0], settings.zone), []
    if stored and stored[0].fingerprint == fingerprint and not transaction.damage(stored[0]):
        kept = sums_from_bytes(transaction.content(stored[0]))
        for start_ms, end_ms in hours:
            kept = kept.filter(pc.or_(pc.less(kept["slot_ms"], start_ms), pc.greater_equal(kept["slot_ms"], end_ms)))
        tables.append(kept)
    else:
        hours = [day]
    tables += (count_tokens(transaction, cluster_id, interval, settings.zone) for interval in hours)
    sums = pa.concat_tables(tables).sort_by("slot_ms")
    transaction.catalog.remove_files(stored)
    if len(sums):
        transaction.put(FileKind.TOKENS, cluster_id, day, len(sums), memoryview(sums_to_bytes(sums)), fingerprint)
