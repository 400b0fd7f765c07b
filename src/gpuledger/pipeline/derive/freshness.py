"""Tells whether the index and the usage were made under today's rules and some given settings.

Every query asks this first, and the answer is nearly always yes. So this module loads none of the code that meters.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cache

from gpuledger.core.times import DAY_MS, Interval, hour_starts, local_date, midnight_ms, months_over, union
from gpuledger.ledger.catalog import expiry
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.store import Snapshot
from gpuledger.metering import RULES_VERSION
from gpuledger.metering.readings.mask_basis import basis_of_masks
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings

# This entry of the state holds the version of the rules, and the `max_gap`, that every cluster's index was made under.
INDEX_BASIS = "index", "basis"


def fingerprint(instant_ms: int, cluster: str, settings: Settings) -> str:
    """Returns a hash of all that decides the usage of the instant's UTC day, besides the evidence.

    Time zones with the same whole hours share a fingerprint. It is stored with each usage file, so any change to the
    order or types of what is hashed makes every ledger's usage stale.
    """
    day_ms = instant_ms - instant_ms % DAY_MS
    hours = hour_starts(day_ms, day_ms + DAY_MS, settings.zone)
    basis = RULES_VERSION, settings.telemetry.max_gap_ms, sorted(settings.telemetry.exporter_pods), hours
    declared = [
        (
            start_ms,
            [(e.nodes, e.gpu_model, e.gpus_per_node, e.shards_per_gpu, e.mps_per_gpu) for e in inventory.entries],
        )
        for (start_ms, _), inventory in inventories((day_ms, day_ms + DAY_MS), cluster, settings)
    ]
    marks = basis_of_masks(settings.waste)
    models = settings.model_aliases, settings.slices_per_card
    return hashlib.sha256(repr((basis, declared, models, marks)).encode()).hexdigest()[:16]


def inventories(interval: Interval, cluster: str, settings: Settings) -> Iterator[tuple[Interval, Inventory]]:
    """Yields the inventory for a part of a UTC day. The part is cut at local midnight if the inventory changes then."""
    days = [local_date(instant_ms, settings.zone) for instant_ms in (interval[0], interval[1] - 1)]
    first, last = (Inventory(settings, cluster, day) for day in days)
    if first.entries == last.entries:
        yield interval, first
    else:
        change_ms = midnight_ms(days[1], settings.zone)
        yield from (((interval[0], change_ms), first), ((change_ms, interval[1]), last))


def stale_files(
    snapshot: Snapshot, during: Interval, settings: Settings, cluster_id: int | None = None
) -> list[FileEntry]:
    """Returns the usage files that other rules or settings made, leaving out those of expired days."""
    names = snapshot.catalog.clusters()
    current = cache(lambda day_ms, own_id: fingerprint(day_ms, names[own_id], settings))
    entries = expiry.unexpired(snapshot, snapshot.catalog.files(FileKind.USAGE, during, cluster_id))
    return [entry for entry in entries if entry.fingerprint != current(day_of(entry)[0], entry.cluster_id)]


def day_of(usage: FileEntry) -> Interval:
    """Returns the UTC day that a usage file is of."""
    start_ms = usage.start_ms - usage.start_ms % DAY_MS
    return start_ms, start_ms + DAY_MS


def is_fresh(snapshot: Snapshot, during: Interval, settings: Settings) -> bool:
    """Returns whether the index and the interval's usage were made under today's rules and these settings."""
    return not is_index_stale(snapshot, settings) and not stale_files(snapshot, during, settings)


def meter_alike(snapshot: Snapshot, during: Interval, one: Settings, other: Settings) -> bool:
    """Returns whether two settings give the same index and usage. Prices and teams, for example, play no part."""
    names = snapshot.catalog.clusters()
    days = {(entry.start_ms, names[entry.cluster_id]) for entry in snapshot.catalog.files(FileKind.USAGE, during)}
    same_days = all(fingerprint(*day, one) == fingerprint(*day, other) for day in days)
    return same_days and basis_of(one) == basis_of(other)


def is_index_stale(snapshot: Snapshot, settings: Settings) -> bool:
    return index_basis(snapshot) != basis_of(settings) and bool(snapshot.catalog.clusters())


def index_basis(snapshot: Snapshot) -> tuple[int, int] | None:
    """Returns the version of the rules, and the `max_gap`, that the index was made under."""
    return snapshot.state.get(*INDEX_BASIS, tuple[int, int])


def basis_of(settings: Settings) -> tuple[int, int]:
    """Returns what `index_basis` would be for an index that was made now, under these settings."""
    return RULES_VERSION, settings.telemetry.max_gap_ms


def whole_months(intervals: Sequence[Interval], settings: Settings) -> list[Interval]:
    """Returns the months that the intervals touch. Gaps are filled with a month's means, so any answer needs them
    whole.
    """
    return union(month for interval in intervals for month in months_over(*interval, settings.zone))
