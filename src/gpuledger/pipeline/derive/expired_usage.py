"""Amends the usage of expired days when scheduler records come late, are corrected, or are retracted.

The samples of an expired day are gone, so the day cannot be metered again. Its first amendment stores two originals:
the day's usage as the samples gave it, and the usage that the records of that time give with no samples. Every
amendment starts from these originals, so a wrong record never loses a reading for good.
"""

from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.progress import Progress
from gpuledger.core.times import DAY_MS, Interval, cut_at_multiples, union, within
from gpuledger.ledger.catalog import expiry
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.store import Snapshot, Store, Transaction
from gpuledger.metering.changes import Changes
from gpuledger.metering.expired import amendment
from gpuledger.metering.holdings import History
from gpuledger.metering.labels import job_histories
from gpuledger.model.evidence import TESTS, Subject
from gpuledger.pipeline.derive.cache import MeteringCache
from gpuledger.pipeline.derive.freshness import fingerprint
from gpuledger.pipeline.derive.index import possible_usage_time, whole_days
from gpuledger.pipeline.derive.rollups import put_usage
from gpuledger.pipeline.derive.tasks import ClusterMeter, meter_hours
from gpuledger.pipeline.derive.usage_files import from_ipc


class _Originals(NamedTuple):
    """A day as it was before its first amendment. The fields' names are stored, as the fingerprints of their files."""

    metered: pa.Table
    by_records: pa.Table


def amend_expired_days(
    store: Store, transaction: Transaction, cluster: ClusterMeter, changes: Changes, progress: Progress
) -> list[Interval]:
    """Amends the expired days that this transaction's changes touch, and returns the days whose usage has changed."""
    expired = expiry.expired(transaction, cluster.cluster_id)
    changed = within((interval for own in changes.by_node.values() for interval in own), expired) if expired else []
    if not changed:
        return []
    stored = transaction.catalog.files(FileKind.USAGE, cluster_id=cluster.cluster_id)
    possible = [*possible_usage_time(transaction, cluster.cluster_id), *(entry.interval for entry in stored)]
    days, amended = _days_in(within(changed, possible)), []
    # Until the transaction ends, a reader still sees the records as they were.
    with store.read() as earlier:
        metering_cache = MeteringCache(cluster.metering_cache.max_gap_ms)
        before = ClusterMeter(earlier, cluster.cluster_id, cluster.settings, metering_cache, cluster.workers)
        for done, day in enumerate(days):
            progress("Amending expired days", done / len(days))
            if _may_differ(before, cluster, day, changes) and _amend_day(transaction, before, cluster, day):
                amended.append(day)
    return union(amended)


def restore_lost_statuses(transaction: Transaction, cluster: ClusterMeter) -> None:
    """Repairs the expired days in which format 1 stored unheld time with no status, beside a certification's job."""
    tests = [(span.first_ms, span.last_ms + 1) for span in transaction.index(cluster.cluster_id).spans(TESTS)]
    for day in _days_in(within(tests, expiry.expired(transaction, cluster.cluster_id))):
        entries = transaction.catalog.files(FileKind.USAGE, day, cluster.cluster_id)
        if not any(map(transaction.damage, entries)) and _usage_in(transaction, entries)["status"].null_count:
            _amend_day(transaction, cluster, cluster, day)


def bill_late_runs(transaction: Transaction, cluster: ClusterMeter) -> None:
    """Amends the expired days for which format 1 stored late records of runs, and billed nothing."""
    catalog, cluster_id = transaction.catalog, cluster.cluster_id
    with_runs = [entry.interval for entry in catalog.files(FileKind.JOBS, cluster_id=cluster_id)]
    for day in _days_in(within(with_runs, expiry.expired(transaction, cluster_id))):
        entries = catalog.files(FileKind.USAGE, day, cluster_id)
        if any(map(transaction.damage, entries)) or catalog.files(FileKind.ORIGINALS, day, cluster_id):
            continue
        if _runs_in(_meter_without_samples(cluster, day, None)) - _runs_in(_usage_in(transaction, entries)):
            _amend_day(transaction, cluster, cluster, day)


def _runs_in(usage: pa.Table) -> set[str]:
    """Returns the names of the jobs that have a scheduler's record."""
    return set(pc.unique(usage["workload"].filter(pc.not_equal(usage["scheduler"], ""))).to_pylist())


def replace_lost_usage(transaction: Transaction, cluster: ClusterMeter, lost: list[Interval]) -> None:
    """Replaces expired usage files that an admin has given up, using the records, which still say who held what."""
    for interval in lost:
        _put(transaction, cluster, interval, _meter_without_samples(cluster, interval, None))
    for day in _days_in(lost):
        if transaction.catalog.files(FileKind.ORIGINALS, day, cluster.cluster_id):
            _amend_day(transaction, cluster, cluster, day)


def _days_in(intervals: list[Interval]) -> list[Interval]:
    return [day for interval in whole_days(intervals) for day in cut_at_multiples(*interval, DAY_MS)]


def _may_differ(before: ClusterMeter, after: ClusterMeter, day: Interval, changes: Changes) -> bool:
    """Returns False if metering only the changed nodes shows that the day needs no amendment.

    A new fact about one node, such as a new card, touches all of that node's past and seldom changes any of it.
    """
    nodes = {node for node, intervals in changes.by_node.items() if within(intervals, [day])}
    named = {node for node in nodes if node is not None}
    if nodes != named:
        return True
    return amendment.records_differ(
        _meter_without_samples(before, day, named), _meter_without_samples(after, day, named)
    )


def _amend_day(transaction: Transaction, before: ClusterMeter, after: ClusterMeter, day: Interval) -> bool:
    """Rewrites a day's usage under the records that `after` sees, and returns whether the usage changed."""
    catalog, cluster_id = transaction.catalog, after.cluster_id
    stored = catalog.files(FileKind.USAGE, day, cluster_id)
    kept = {entry.fingerprint: entry for entry in catalog.files(FileKind.ORIGINALS, day, cluster_id)}
    current, are_kept = _usage_in(transaction, stored), len(kept) == len(_Originals._fields)
    if are_kept:
        originals = _Originals(*(_usage_in(transaction, [kept[name]]) for name in _Originals._fields))
    else:
        originals = _Originals(current, amendment.billed_part(_meter_without_samples(before, day, None), current))
    rows, unsettled = amendment.amend(*originals, _meter_without_samples(after, day, None), _histories(after, day))
    expiry.set_unsettled(transaction, cluster_id, day, unsettled)
    if (rows := parquet.in_order(rows)) == parquet.in_order(current):
        return False
    catalog.remove_files(stored)
    _put(transaction, after, day, rows)
    if not are_kept:
        catalog.remove_files(kept.values())
        for name, table in originals._asdict().items():
            content = memoryview(parquet.usage_to_bytes(table, cluster_id))
            transaction.put(FileKind.ORIGINALS, cluster_id, day, len(table), content, name)
    elif rows == parquet.in_order(originals.metered) and not unsettled:
        catalog.remove_files(kept.values())
    return True


def _meter_without_samples(cluster: ClusterMeter, interval: Interval, nodes: set[str] | None) -> pa.Table:
    """Returns the usage that the records alone give."""
    # The samples that stay for the days on either side are left out too, so that it does not matter when they go.
    tasks = (replace(task, readings=[]) for task in cluster.tasks(interval, nodes))
    parts = (from_ipc(rows) for _, rows in cluster.workers.map(meter_hours, tasks))
    return pa.concat_tables([parquet.no_usage(), *parts])


def _histories(cluster: ClusterMeter, day: Interval) -> amendment.HistoryAt:
    by_end: dict[int, dict[Subject, History]] = {}
    for task in cluster.tasks(day, None):
        histories = by_end.setdefault(task.interval[1], {})
        histories |= {subject: cluster.metering_cache.history(subject, spans) for subject, spans in task.pods.items()}
        histories |= job_histories(task.runs, task.named_jobs)

    def history_at(subject: Subject, hour_ms: int) -> History | None:
        return next(own for end_ms, own in by_end.items() if hour_ms < end_ms).get(subject)

    return history_at


def _usage_in(snapshot: Snapshot, entries: list[FileEntry]) -> pa.Table:
    return pa.concat_tables([parquet.no_usage(), *(parquet.usage_from_bytes(snapshot.content(one)) for one in entries)])


def _put(transaction: Transaction, cluster: ClusterMeter, interval: Interval, rows: pa.Table) -> None:
    if len(rows):
        basis = fingerprint(interval[0], cluster.name, cluster.settings)
        for entry in put_usage(transaction.files.put, rows, cluster.cluster_id, interval, basis, cluster.settings):
            transaction.add(entry)
