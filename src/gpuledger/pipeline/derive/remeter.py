"""Keeps the usage files true to the evidence, and meters again only where something changed (rule 6)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby

from gpuledger.core.process import release_free_memory
from gpuledger.core.progress import Progress, quietly
from gpuledger.core.times import (
    BEGINNING_MS,
    DAY_MS,
    FOREVER_MS,
    Interval,
    cut_at_multiples,
    hour_end_ms,
    hour_start_ms,
    union,
    within,
    without,
)
from gpuledger.ledger.catalog import expiry
from gpuledger.ledger.catalog.damaged import DAMAGED
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.catalog.packed_facts import pack_facts
from gpuledger.ledger.catalog.revision import RENAMED
from gpuledger.ledger.store import Store, Transaction
from gpuledger.metering.changes import Changes
from gpuledger.metering.setting_changes import Reach, Renaming
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.cache import MeteringCache
from gpuledger.pipeline.derive.expired_usage import bill_late_runs, restore_lost_statuses
from gpuledger.pipeline.derive.freshness import INDEX_BASIS, basis_of, fingerprint, index_basis, is_fresh, stale_files
from gpuledger.pipeline.derive.index import possible_usage_time, read_facts, time_with_runs, update_index, whole_days
from gpuledger.pipeline.derive.jobs import nodes_in, read_all_runs, upsert_jobs
from gpuledger.pipeline.derive.other_settings import carry_over
from gpuledger.pipeline.derive.shards import samples_during
from gpuledger.pipeline.derive.tasks import ClusterMeter, MeteringTask, meter_hours
from gpuledger.pipeline.derive.tokens import recount_all
from gpuledger.pipeline.derive.usage_files import ChangedHours, UsageFileTask, file_intervals, write_usage
from gpuledger.pipeline.workers import Workers

# Writing a usage row again takes as long as metering this many samples.
_SAMPLES_A_ROW = 8


@dataclass(frozen=True)
class _DayPlan:
    """What must be metered again in one UTC day, and the usage files that this replaces."""

    changed_hours: ChangedHours
    file_tasks: list[UsageFileTask]
    """The tasks that write the replacements for `stored`, in the order of time. They do not have the new rows yet."""
    stored: list[FileEntry]


def remeter(transaction: Transaction, cluster: ClusterMeter, changes: Changes, progress: Progress = quietly) -> None:
    """Meters the changed nodes and hours again, and replaces the usage files that hold them."""
    reach = carry_over(transaction, cluster, whole_days(chain(*changes.by_node.values())))
    reach.changes.update(changes)
    _update_usage(transaction, cluster, reach, progress)


def _update_usage(transaction: Transaction, cluster: ClusterMeter, reach: Reach, progress: Progress) -> None:
    days, workers = list(_plan_days(transaction, cluster, reach)), cluster.workers
    if not days:
        return
    hours = union(interval for day in days for interval in (*day.changed_hours.everywhere, *day.changed_hours.on_nodes))
    during = days[0].file_tasks[0].interval[0], days[-1].file_tasks[-1].interval[1]
    readings = transaction.catalog.files(FileKind.READINGS, during, cluster.cluster_id)
    samples = sum(samples_during(one, part) for one in readings for part in within(hours, [one.interval]))
    renamed_rows = sum(entry.entries for day in days if day.changed_hours.renamings for entry in day.stored)
    workers.expect(samples + _SAMPLES_A_ROW * renamed_rows)

    def tasks() -> Iterator[MeteringTask]:
        for done, day in enumerate(days):
            changed_hours = day.changed_hours
            for interval in sorted([*changed_hours.everywhere, *changed_hours.on_nodes]):
                for task in cluster.tasks(
                    interval, changed_hours.nodes if interval in changed_hours.on_nodes else None
                ):
                    progress("Metering", (done + task.interval[0] % DAY_MS / DAY_MS) / len(days))
                    yield task

    planned = [file_task for day in days for file_task in day.file_tasks]
    file_tasks = _attach_rows(planned, workers.map(meter_hours, tasks()))
    for done, entries in enumerate(workers.map(write_usage, file_tasks)):
        if not hours:
            progress("Renaming models", done / len(planned))
        for entry in entries:
            transaction.add(entry)
    transaction.catalog.remove_files(entry for day in days for entry in day.stored)


def refresh(store: Store, during: Interval, settings: Settings, progress: Progress) -> None:
    """Meters again the days that other rules or settings made. It takes the writer's lock only if there are any."""
    with store.read() as snapshot:
        if is_fresh(snapshot, during, settings):
            return
    with store.write() as transaction:
        refresh_in(transaction, during, settings, progress)
    store.collect_garbage()


def refresh_index(
    transaction: Transaction, settings: Settings, progress: Progress = quietly, with_usage: bool = True
) -> None:
    """Rebuilds every cluster if other rules or another `max_gap` made its index."""
    if index_basis(transaction) != basis_of(settings):
        for cluster_id in transaction.catalog.clusters():
            rebuild(transaction, cluster_id, settings, progress, with_usage)
        transaction.state.put(*INDEX_BASIS, basis_of(settings))


def prepare_index(transaction: Transaction, settings: Settings, progress: Progress = quietly) -> None:
    """Brings the index up to today's rules.

    This must come before any change to the evidence, so that no index is a mix of two sets of rules.
    """
    if transaction.state.has_any(DAMAGED):
        # A rebuild would stop at the damaged file, and this change may be the one that repairs it.
        _forget_other_basis(transaction, settings)
    else:
        refresh_index(transaction, settings, progress)


def _forget_other_basis(transaction: Transaction, settings: Settings) -> None:
    """Marks an index of other rules as unknown. The next refresh rebuilds it, even if the settings are changed back."""
    if index_basis(transaction) != basis_of(settings):
        transaction.state.remove(*INDEX_BASIS)


def refresh_in(transaction: Transaction, during: Interval, settings: Settings, progress: Progress) -> None:
    """Does the work of `refresh` within the caller's transaction."""
    refresh_index(transaction, settings, progress)
    by_cluster: dict[int, list[Interval]] = {}
    for entry in stale_files(transaction, during, settings):
        by_cluster.setdefault(entry.cluster_id, []).append(entry.interval)
    with Workers() as workers:
        for cluster_id, stale in by_cluster.items():
            metering_cache = MeteringCache(settings.telemetry.max_gap_ms)
            cluster = ClusterMeter(transaction, cluster_id, settings, metering_cache, workers)
            _update_usage(transaction, cluster, carry_over(transaction, cluster, whole_days(stale)), progress)


def rebuild(
    transaction: Transaction, cluster_id: int, settings: Settings, progress: Progress, with_usage: bool = True
) -> None:
    """Makes a cluster's index and usage again, from its evidence files alone. Expired days keep their usage.

    Without `with_usage` the usage is left as it is, and the caller must meter all the time that it goes on to read.
    """
    index, catalog = transaction.index(cluster_id), transaction.catalog
    index.clear()
    _forget_other_basis(transaction, settings)
    catalog.remove_files(catalog.files(FileKind.JOBS, cluster_id=cluster_id))
    with Workers() as workers:
        facts = read_facts(transaction, cluster_id, progress, workers)
        for runs in read_all_runs(transaction, cluster_id):
            upsert_jobs(transaction, cluster_id, runs, Changes(), replace=True)
            facts.add(pack_facts(nodes_in(runs)))
        metering_cache = MeteringCache(settings.telemetry.max_gap_ms)
        update_index(transaction, cluster_id, facts, Changes(), metering_cache, workers)
        del facts
        cluster = ClusterMeter(transaction, cluster_id, settings, metering_cache, workers)
        restore_lost_statuses(transaction, cluster)
        bill_late_runs(transaction, cluster)
        if with_usage:
            catalog.remove_files(expiry.unexpired(transaction, catalog.files(FileKind.USAGE, cluster_id=cluster_id)))
            everything = Changes({None: [(BEGINNING_MS, FOREVER_MS)]})
            remeter(transaction, cluster, everything, progress)
            recount_all(transaction, cluster_id, settings, progress)
    if not catalog.files(cluster_id=cluster_id):
        catalog.remove_cluster(cluster_id)
        expiry.forget(transaction, cluster_id)
        transaction.state.remove(RENAMED, str(cluster_id))


def _plan_days(transaction: Transaction, cluster: ClusterMeter, reach: Reach) -> Iterator[_DayPlan]:
    """Yields a plan for each day that has changed and can have usage. Expired days are left out."""
    if not reach.changes.by_node and not reach.renamings:
        return
    stored = transaction.catalog.files(FileKind.USAGE, cluster_id=cluster.cluster_id)
    possible = union([*possible_usage_time(transaction, cluster.cluster_id), *(entry.interval for entry in stored)])
    possible = without(possible, expiry.expired(transaction, cluster.cluster_id))
    changed: dict[int, dict[str | None, list[Interval]]] = {}
    for node, intervals in reach.changes.by_node.items():
        for interval in within(intervals, possible):
            for start_ms, end_ms in cut_at_multiples(*interval, DAY_MS):
                changed.setdefault(start_ms - start_ms % DAY_MS, {}).setdefault(node, []).append((start_ms, end_ms))
    by_day = {day_ms: list(own) for day_ms, own in groupby(stored, lambda one: one.start_ms - one.start_ms % DAY_MS)}
    # Time with runs, or with a node that is listed or out of service, keeps its file. A change to the inventory
    # may give it rows.
    states = (piece for timeline in cluster.fleet.states.values() for piece in timeline)
    down = ((start, end) for start, end, state in states if state.unavailable)
    listed = (piece[:2] for timeline in cluster.fleet.listings.by_node.values() for piece in timeline)
    may_get_rows = union([*down, *listed, *time_with_runs(transaction, cluster.cluster_id)])
    for day_ms in sorted({*changed, *(one.during[0] - one.during[0] % DAY_MS for one in reach.renamings)}):
        day = day_ms, day_ms + DAY_MS
        renamings = [one for one in reach.renamings if day[0] <= one.during[0] < day[1]]
        yield _plan_day(cluster, day, changed.get(day_ms, {}), renamings, by_day.get(day_ms, []), may_get_rows)


def _plan_day(
    cluster: ClusterMeter,
    day: Interval,
    changed: dict[str | None, list[Interval]],
    renamings: list[Renaming],
    stored: list[FileEntry],
    may_get_rows: list[Interval],
) -> _DayPlan:
    """Widens a day's changes to whole hours, and chooses the usage files to write.

    `changed` has the changed time of each node, and under None the time that changed on all nodes.
    """
    files, settings, zone = cluster.snapshot.files, cluster.settings, cluster.settings.zone
    current = fingerprint(day[0], cluster.name, settings)

    def whole_hours(intervals: Iterable[Interval]) -> list[Interval]:
        hours = [(hour_start_ms(start, zone), hour_end_ms(end - 1, zone)) for start, end in union(intervals)]
        return within(hours, [day])

    is_stale = any(entry.fingerprint != current for entry in stored)
    everywhere = [day] if is_stale else whole_hours(changed.get(None, []))
    intervals_of_files = file_intervals(day, cluster.cards_during(day), settings)
    # Stored files may be cut elsewhere, from when the fleet had another size.
    renamed = (renaming.during for renaming in renamings)
    touched, before = whole_hours(chain(everywhere, renamed, *changed.values())), list[Interval]()
    while touched != before:
        wholes = (one for one in (*intervals_of_files, *(entry.interval for entry in stored)) if within([one], touched))
        touched, before = union(wholes), touched
    stored = [entry for entry in stored if within([entry.interval], touched)]
    damaged = [entry.interval for entry in stored if not is_stale and files.damage(entry)]
    everywhere = union([*everywhere, *damaged])
    nodes = {node for node, intervals in changed.items() if node is not None and without(intervals, everywhere)}
    on_nodes = without(whole_hours(interval for node in nodes for interval in changed[node]), everywhere)
    changed_hours, file_tasks = ChangedHours(everywhere, on_nodes, nodes, renamings), []
    for file_interval in (file_interval for file_interval in intervals_of_files if within([file_interval], touched)):
        kept = [entry for entry in stored if without(within([entry.interval], [file_interval]), everywhere)]
        is_kept = bool(within([file_interval], may_get_rows))
        file_tasks.append(
            UsageFileTask(files, settings, cluster.cluster_id, file_interval, current, changed_hours, kept, is_kept, [])
        )
    return _DayPlan(changed_hours, file_tasks, stored)


def _attach_rows(file_tasks: list[UsageFileTask], results: Iterator[tuple[Interval, bytes]]) -> Iterator[UsageFileTask]:
    """Gives each task its metered rows. Both come in the order of time, so only one file's rows are held at once."""
    held: list[tuple[Interval, bytes]] = []
    last_start_ms = BEGINNING_MS
    for file_task in file_tasks:
        start_ms, end_ms = file_task.interval
        # Results are taken until one begins after this file, since several shards can have the same interval.
        while last_start_ms < end_ms and (result := next(results, None)):
            held.append(result)
            (last_start_ms, _), _ = result
        # The workers need most memory while they write, and by now this process is done with the hours' pods.
        release_free_memory()
        rows = [rows for (first_ms, after_ms), rows in held if first_ms < end_ms and start_ms < after_ms]
        held = [((first_ms, after_ms), rows) for (first_ms, after_ms), rows in held if after_ms > end_ms]
        yield replace(file_task, rows=rows)
