"""Drops the samples of closed months once they are older than the settings keep them. Usage and records stay."""

from collections.abc import Iterator
from itertools import groupby

from gpuledger.core import times
from gpuledger.core.actor import user_name
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.progress import Progress
from gpuledger.core.times import BEGINNING_MS, DAY_MS, FOREVER_MS, SECOND_MS, Interval, union, within, without
from gpuledger.ledger.catalog import expiry
from gpuledger.ledger.catalog.damaged import awaiting_repair, hours_needing
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.catalog.packed_facts import GatheredFacts, pack_facts
from gpuledger.ledger.storage import parquet, provenance, sample_provenance
from gpuledger.ledger.storage.provenance import EvidenceFile
from gpuledger.ledger.storage.sample_provenance import SampleProvenance
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.metering.label_facts import label_facts_in
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.blocked_time import format_intervals
from gpuledger.pipeline.derive.freshness import fingerprint
from gpuledger.pipeline.derive.index import whole_days
from gpuledger.pipeline.derive.remeter import refresh_in
from gpuledger.pipeline.derive.tokens import days_needing_counters, recount_stale
from gpuledger.pipeline.maintenance import merge
from gpuledger.pipeline.maintenance.counter_retention import drop_counters


def expire(store: Store, settings: Settings, now_ms: int, progress: Progress) -> tuple[int, list[Finding]]:
    """Drops old samples, and returns their number and any findings.

    A day is marked as expired before its samples go, so a stop half way loses no usage.
    """
    findings: list[Finding] = []
    with store.read() as snapshot:
        clusters = snapshot.catalog.clusters()
    if settings.retention.samples:
        until_ms = now_ms - times.parse_duration_ms(settings.retention.samples)
        for cluster_id in clusters:
            findings += _mark_expired(store, cluster_id, settings, until_ms, now_ms, progress)
        with store.read() as snapshot:
            findings += _open_months(snapshot, settings, until_ms)
    return sum(_drop_samples(store, own, progress) + drop_counters(store, own) for own in clusters), findings


def _sample_files(snapshot: Snapshot, during: Interval, cluster_id: int | None = None) -> list[FileEntry]:
    kinds = FileKind.READINGS, FileKind.COUNTERS
    return [entry for kind in kinds for entry in snapshot.catalog.files(kind, during, cluster_id) if entry.entries]


def _settled_time(snapshot: Snapshot, settings: Settings) -> list[Interval]:
    """Returns the closed months and, once there is one, the time before the books began, which can never be closed."""
    months = [times.month_interval(times.first_day(month), settings.zone) for month in snapshot.records.closed()]
    if months and settings.books_start and (as_closed := _settings_at_last_close(snapshot).books_start):
        months.append((BEGINNING_MS, times.month_interval(min(settings.books_start, as_closed), settings.zone)[0]))
    return union(months)


def _settings_at_last_close(snapshot: Snapshot) -> Settings:
    return snapshot.records.settings([*snapshot.records.closed().values()][-1].settings_id)


def _changed_since_close(
    snapshot: Snapshot, cluster_id: int, days: list[Interval], settings: Settings
) -> list[Interval]:
    """Returns the days that other settings or late samples have changed since the last close.

    Such a change may be an error, and expiry would make it permanent.
    """
    catalog, accepted = snapshot.catalog, _settings_at_last_close(snapshot)
    name, changed = catalog.clusters()[cluster_id], within(expiry.sampled_since_close(snapshot, cluster_id), days)
    # Format 1 kept no note of the days that got samples after a close.
    closed_at = max(entry.at for entry in snapshot.records.log() if entry.action == "close")
    late = {one.id for one in catalog.ingests() if one.started_ms // SECOND_MS > closed_at.timestamp()}
    for day in (day for interval in days for day in times.cut_at_multiples(*interval, DAY_MS)):
        ingests = (one for entry in _sample_files(snapshot, day, cluster_id) for one in catalog.ingests_of(entry))
        if fingerprint(day[0], name, settings) != fingerprint(day[0], name, accepted) or not late.isdisjoint(ingests):
            changed.append(day)
    return union(changed)


def _open_months(snapshot: Snapshot, settings: Settings, until_ms: int) -> Iterator[Finding]:
    """Yields a finding if samples are past their retention in a month that is not closed."""
    old = [entry.interval for entry in _sample_files(snapshot, (BEGINNING_MS, until_ms))]
    months = {
        times.month_name(times.local_date(start_ms, settings.zone))
        for interval in without(old, _settled_time(snapshot, settings))
        for start_ms, end_ms in times.months_over(*interval, settings.zone)
        if end_ms <= until_ms
    }
    if months:
        message = f"The samples of {some_of(months)} are past their retention, and stay until the month is closed."
        yield Finding("retention_waits", "info", min(months), message, f"Run `gpuledger close {min(months)}`.")


def _mark_expired(
    store: Store, cluster_id: int, settings: Settings, until_ms: int, now_ms: int, progress: Progress
) -> Iterator[Finding]:
    """Marks a cluster's settled days before `until_ms` as expired, and yields findings about days that must wait."""
    with store.read() as snapshot:
        old = within(_settled_time(snapshot, settings), [(BEGINNING_MS, until_ms)])
        allowed = union((start_ms + -start_ms % DAY_MS, end_ms - end_ms % DAY_MS) for start_ms, end_ms in old)
        readings = _sample_files(snapshot, (BEGINNING_MS, until_ms), cluster_id)
        days = within(whole_days(expiry.around(entry.interval) for entry in readings), allowed)
        days = without(days, expiry.expired(snapshot, cluster_id))
        name = snapshot.catalog.clusters().get(cluster_id, "")
        changed = _changed_since_close(snapshot, cluster_id, days, settings) if days else []
    if changed:
        message = (
            f"Old samples {format_intervals(changed)} stay: settings or samples have changed since the last close."
        )
        yield Finding("retention_waits", "info", name, message, "They go once the next month is closed.")
    for interval in without(days, changed):
        with store.read() as snapshot:
            files = snapshot.catalog.files(None, expiry.around(interval), cluster_id)
            damaged = [entry.path for entry in files if snapshot.damage(entry)]
            # An ingest holds back usage further from a damaged file than this margin, and that usage would expire
            # outdated.
            damaged = damaged or [
                entry.path
                for entry in awaiting_repair(snapshot)
                if entry.cluster_id == cluster_id and within(_time_needing(entry), [interval])
            ]
        if damaged:
            message = f"Old samples stay while {some_of(damaged)} cannot be read, since a repair may need them."
            yield Finding("retention_waits", "error", damaged[0], message, "Run `gpuledger verify`.")
            continue
        with store.write() as transaction:
            names = transaction.catalog.clusters()
            if cluster_id in names and not _changed_since_close(transaction, cluster_id, [interval], settings):
                # This is the last time that these days can follow the settings.
                refresh_in(transaction, interval, settings, progress)
                recount_stale(transaction, cluster_id, interval, settings)
                expiry.add_expired(transaction, cluster_id, [interval])
                detail = "samples from {} to {}".format(*map(times.rfc3339, interval))
                transaction.records.add_to_log(now_ms, user_name(), "expire", names[cluster_id], detail)


def _time_needing(entry: FileEntry) -> list[Interval]:
    if entry.kind == FileKind.COUNTERS:
        return days_needing_counters(entry.interval)
    return [hours_needing(entry)] if entry.kind == FileKind.READINGS else []


def _drop_samples(store: Store, cluster_id: int, progress: Progress) -> int:
    """Drops the samples of a cluster's expired days, and returns their number."""
    with store.read() as snapshot:
        gone = expiry.without_samples(snapshot, cluster_id)
        entries = [entry for one in gone for entry in snapshot.catalog.files(FileKind.READINGS, one, cluster_id)]
    days = [list(dict.fromkeys(own)) for _, own in groupby(entries, lambda entry: entry.start_ms // DAY_MS)]
    dropped = 0
    for done, own in enumerate(days):
        progress("Dropping old samples", done / len(days))
        with store.staging():
            dropped += _drop_day(store, own, gone)
    return dropped


def _drop_day(store: Store, entries: list[FileEntry], gone: list[Interval]) -> int:
    """Drops one day's samples. What their labels said is kept as facts, so that the index can still be rebuilt."""
    with store.read() as snapshot:
        claims = {entry: tuple(snapshot.catalog.ingests_of(entry)) for entry in entries}
    claims = {entry: ingests for entry, ingests in claims.items() if ingests and not store.files.damage(entry)}
    facts, new, dropped = GatheredFacts(), list[merge.Claimed](), 0
    for entry, ingests in list(claims.items()):
        content = store.files.content(entry)
        if without([entry.interval], gone):
            margin = SampleProvenance.of(EvidenceFile(content, ingests)).during(
                without([(BEGINNING_MS, FOREVER_MS)], gone)
            )
            # A file with both margins of a single day lies across the time that is gone, and has none of it.
            if len(margin) == entry.entries:
                del claims[entry]
                continue
            new += merge.write_merged(
                store.files, entry, [sample_provenance.merge_samples([margin]).pack()] if margin else []
            )
            dropped -= len(margin)
        facts.add(pack_facts(label_facts_in(parquet.readings_from_bytes(content))))
        dropped += entry.entries
    if not claims:
        return 0
    label_facts = EvidenceFile(parquet.facts_to_bytes(dict(facts)).to_pybytes(), provenance.union_of(claims.values()))
    like = entries[0]._replace(kind=FileKind.FACTS.value, fingerprint=expiry.LABEL_FACTS_FILE)
    new += merge.write_merged(store.files, like, provenance.merge_facts([label_facts]))
    with store.write() as transaction:
        if not merge.is_unchanged(transaction, claims.items()):
            return 0
        merge.replace(transaction, list(claims), new)
    return dropped
