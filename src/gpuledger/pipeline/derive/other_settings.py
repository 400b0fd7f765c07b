"""Carries usage that other settings made over to today's, and leaves only what the change reaches to be metered.

A usage file's fingerprint is a hash, so the settings that made the file are looked for in the ledger's history. If they
are not there, or differ in something whose reach is not known, the whole day is metered again.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import pyarrow as pa

from gpuledger.core.times import HOUR_MS, Interval, within
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.store import Transaction
from gpuledger.metering.runs.run_records import held_intervals, needed_to_meter
from gpuledger.metering.setting_changes import (
    Allocation,
    ClusterFacts,
    MeteringTerms,
    Reach,
    find_reach,
    with_comparable_settings,
)
from gpuledger.model.evidence import Kind
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.freshness import day_of, fingerprint, inventories, stale_files
from gpuledger.pipeline.derive.tasks import ClusterMeter
from gpuledger.pipeline.derive.usage_files import has_rows_to_rename

# Usage that has not been read through this many changes of settings is metered again whole.
_MOST_EARLIER_SETTINGS = 100


class _Comparison(NamedTuple):
    """Some whole hours, in which neither the earlier settings' inventory nor today's changes."""

    during: Interval
    earlier: Settings
    before: Inventory
    after: Inventory


def carry_over(transaction: Transaction, cluster: ClusterMeter, days: list[Interval]) -> Reach:
    """Marks the stale files of some UTC days as current, and returns what must be done to make that true.

    The caller must do all of it in the same transaction.
    """
    reach, catalog, settings = Reach(), transaction.catalog, cluster.settings
    stale = stale_files(transaction, (days[0][0], days[-1][1]), settings, cluster.cluster_id) if days else []
    settings_with_id, comparisons = cache(transaction.records.settings), list[_Comparison]()
    for day in sorted(day for day in set(map(day_of, stale)) if within([day], days)):
        stored = catalog.files(FileKind.USAGE, day, cluster.cluster_id)
        current = fingerprint(day[0], cluster.name, settings)
        earlier = _find_settings_of(stored, cluster, settings_with_id)
        if earlier and fingerprint(day[0], cluster.name, with_comparable_settings(earlier, settings)) == current:
            _add_comparisons(comparisons, day, earlier, cluster)
            for entry in stored:
                catalog.set_fingerprint(entry, current)
            continue
        reach.changes.add(None, [day])
        # Under the new settings a reading may last longer, into a day that has no usage file to be found stale.
        if not catalog.files(FileKind.USAGE, next_hour := (day[1], day[1] + HOUR_MS), cluster.cluster_id):
            reach.changes.add(None, [next_hour])
    for during, earlier, before, after in comparisons:
        found = find_reach(_facts_of(cluster, during), MeteringTerms(earlier, before), MeteringTerms(settings, after))
        reach.changes.update(found.changes)
        reach.renamings += [
            renaming._replace(during=part)
            for renaming in found.renamings
            for entry in catalog.files(FileKind.USAGE, during, cluster.cluster_id)
            if has_rows_to_rename(transaction.files, entry, renaming)
            for part in within([during], [entry.interval])
        ]
    return reach


def _find_settings_of(
    stored: list[FileEntry], cluster: ClusterMeter, settings_with_id: Callable[[int], Settings]
) -> Settings | None:
    """Returns settings that give all of a day's files their fingerprint. The id 0 is that of the default settings."""
    fingerprints = {entry.fingerprint for entry in stored}
    ids = range(cluster.snapshot.records.settings_id() or 0, -1, -1)[:_MOST_EARLIER_SETTINGS]
    history = map(settings_with_id, ids)
    return next((one for one in history if {fingerprint(stored[0].start_ms, cluster.name, one)} == fingerprints), None)


def _add_comparisons(comparisons: list[_Comparison], day: Interval, earlier: Settings, cluster: ClusterMeter) -> None:
    """Adds the parts of a day. One that goes on from the last is joined to it, so that a month is compared once."""
    for old_part, before in inventories(day, cluster.name, earlier):
        for part, after in inventories(old_part, cluster.name, cluster.settings):
            last = comparisons[-1] if comparisons else None
            is_next = last and last.during[1] == part[0] and last.earlier is earlier
            if last and is_next and (last.before.entries, last.after.entries) == (before.entries, after.entries):
                comparisons[-1] = last._replace(during=(last.during[0], part[1]))
            else:
                comparisons.append(_Comparison(part, earlier, before, after))


def _facts_of(cluster: ClusterMeter, during: Interval) -> ClusterFacts:
    index = cluster.snapshot.index(cluster.cluster_id)
    has_pods = cache(lambda: bool(index.subjects_during(Kind.POD, during)))
    return ClusterFacts(during, cluster.fleet, list(_allocations_during(cluster, during)), has_pods)


def _allocations_during(cluster: ClusterMeter, during: Interval) -> Iterator[Allocation]:
    def distinct(runs: pa.Table) -> pa.Table:
        runs = needed_to_meter(runs, during)
        starts_ms, ends_ms = held_intervals(runs)
        held = pa.table({"nodes": runs["nodes"], "gres": runs["gres"], "start": starts_ms, "end": ends_ms})
        return held.group_by(["nodes", "gres"], use_threads=False).aggregate([("start", "min"), ("end", "max")])

    for row in cluster.job_files.select(distinct, during).to_pylist():
        yield Allocation(row["nodes"], row["gres"], (row["start_min"], row["end_max"]))
