"""Splits the metering of one cluster into tasks. Each task carries all that it needs from the catalog."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.hostlist import expand, short_name
from gpuledger.core.times import Interval, hour_starts
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.catalog.packed_facts import Packed, unpack
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.storage.folder import Files
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.holdings import name_of
from gpuledger.metering.meter import Evidence, meter, readings_needed
from gpuledger.metering.nodes.certification import mark_tests_unavailable
from gpuledger.metering.nodes.fleet import Fleet
from gpuledger.metering.runs.allocations import mark_suspensions_unavailable
from gpuledger.metering.runs.run_records import LABEL_LAG_MS, job_files_for_label, needed_to_meter, started
from gpuledger.model.evidence import TESTS, Kind, Span, Subject
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.cache import MeteringCache
from gpuledger.pipeline.derive.freshness import inventories
from gpuledger.pipeline.derive.shards import (
    SAMPLES_A_CARD_HOUR,
    Contents,
    contents_of,
    samples_during,
    select_cards,
    split_into_shards,
)
from gpuledger.pipeline.derive.usage_files import from_ipc, to_ipc
from gpuledger.pipeline.workers import Workers

_SAMPLES_AT_ONCE = 3_000_000
_PODS_AT_ONCE = 5_000


@dataclass(frozen=True)
class MeteringTask:
    """The task of metering some nodes, or all, over whole hours of one UTC day."""

    files: Files
    metering_cache: MeteringCache
    settings: Settings
    interval: Interval
    inventory: Inventory
    tests: list[Span]
    nodes: set[str] | None
    fleet: Fleet
    readings: list[FileEntry]
    pods: Packed
    runs: pa.Table
    named_jobs: dict[str, bool]


def meter_hours(task: MeteringTask) -> tuple[Interval, bytes]:
    """Meters a task, and returns its interval and its usage rows in the form of `to_ipc`. It runs on a worker."""
    metering_cache = task.metering_cache
    readings = (metering_cache.readings(task.files, entry) for entry in task.readings)
    if task.nodes is not None:
        cards = {card for own in task.fleet.cards.values() for card in own}
        readings = (select_cards(whole, cards) for whole in readings)
    histories = {subject: metering_cache.history(subject, spans) for subject, spans in task.pods.items()}
    evidence = Evidence(readings, task.fleet, histories, task.runs, task.named_jobs, task.inventory)
    tables = [
        mark_tests_unavailable(rows, task.tests) for rows in meter(evidence, task.interval, task.nodes, task.settings)
    ]
    tables = [mark_suspensions_unavailable(rows, task.runs) for rows in tables]
    return task.interval, to_ipc(pa.concat_tables(tables or [parquet.no_usage()]))


def _read_contents(task: tuple[Files, FileEntry]) -> Contents:
    files, entry = task
    return contents_of(parquet.readings_from_bytes(files.content(entry)))


@dataclass
class ClusterMeter:
    """Makes the metering tasks of one cluster from a snapshot of the ledger."""

    snapshot: Snapshot
    cluster_id: int
    settings: Settings
    metering_cache: MeteringCache
    workers: Workers = field(default_factory=Workers)

    @cached_property
    def fleet(self) -> Fleet:
        return self.metering_cache.fleet(self.snapshot.index(self.cluster_id))

    @cached_property
    def name(self) -> str:
        return self.snapshot.catalog.clusters()[self.cluster_id]

    @cached_property
    def job_files(self) -> JobFiles:
        return JobFiles(self.snapshot, self.cluster_id)

    @cached_property
    def _tests(self) -> list[Span]:
        return self.snapshot.index(self.cluster_id).spans(TESTS)

    def rows(self, interval: Interval, nodes: set[str] | None = None) -> Iterator[pa.Table]:
        """Meters whole hours of one UTC day, and yields the usage in parts of bounded size."""
        return (from_ipc(rows) for _, rows in self.workers.map(meter_hours, self.tasks(interval, nodes)))

    def tasks(self, interval: Interval, nodes: set[str] | None) -> Iterator[MeteringTask]:
        """Yields the tasks for whole hours of one UTC day, in the order of time. `nodes` is None for all nodes."""
        for with_one_inventory, inventory in inventories(interval, self.name, self.settings):
            for part, load in self._parts(with_one_inventory):
                whole = self._task(part, inventory)
                if load > _SAMPLES_AT_ONCE:
                    yield from self._in_shards(whole, nodes)
                else:
                    whole = replace(whole, pods=self.snapshot.index(self.cluster_id).packed_during(Kind.POD, part))
                    yield whole if nodes is None else replace(whole, nodes=nodes, fleet=_part_of(self.fleet, nodes))

    def cards_during(self, interval: Interval) -> int:
        """Returns how many cards were in the fleet during the interval. A node with no known card counts as one."""
        start_ms, end_ms = interval
        return sum(first < end_ms and start_ms < after for first, after in self._stays) + self._nodes_without_cards

    @cached_property
    def _stays(self) -> list[Interval]:
        """Each card's time on a node, from its first moment in the fleet to its last."""
        timelines = (timeline for own in self.fleet.cards.values() for timeline in own.values())
        pieces = ([(start, end) for start, end, card in timeline if card.in_fleet] for timeline in timelines)
        return [(own[0][0], own[-1][1]) for own in pieces if own]

    @cached_property
    def _nodes_without_cards(self) -> int:
        return len(self.fleet.states.keys() - self.fleet.cards.keys())

    def _task(self, part: Interval, inventory: Inventory) -> MeteringTask:
        """Returns the task for all nodes, as yet without its pods. Those of a large fleet are read for each shard."""
        index = self.snapshot.index(self.cluster_id)
        needed = readings_needed(part, self.settings.telemetry.max_gap_ms, self.fleet.silences)
        self.metering_cache.forget_contents_before(needed[0])
        with_lag = part[0] - LABEL_LAG_MS, part[1] + LABEL_LAG_MS
        return MeteringTask(
            files=self.snapshot.files,
            metering_cache=self.metering_cache,
            settings=self.settings,
            interval=part,
            inventory=inventory,
            tests=[test for test in self._tests if test.first_ms < part[1] and part[0] < test.last_ms],
            nodes=None,
            fleet=self.fleet,
            readings=self.snapshot.catalog.files(FileKind.READINGS, needed, self.cluster_id),
            pods={},
            runs=self.job_files.select(lambda runs: needed_to_meter(runs, part), with_lag),
            named_jobs=self._recorded([subject.name for subject in index.subjects_during(Kind.JOB, needed)]),
        )

    def _in_shards(self, whole: MeteringTask, nodes: set[str] | None) -> Iterator[MeteringTask]:
        """Splits a task by nodes. A shard gets the pods and runs that were on its nodes or that its files name."""
        contents = {entry: own for entry in whole.readings if (own := self.metering_cache.contents.get(entry))}
        unread = [entry for entry in whole.readings if entry not in contents]
        contents |= zip(unread, self.workers.map(_read_contents, ((whole.files, one) for one in unread)), strict=True)
        self.metering_cache.contents |= contents
        index = self.snapshot.index(self.cluster_id)
        all_pods = index.subjects_during(Kind.POD, whole.interval)
        pods_on, pods_of_interval = _pods_by_node(index, all_pods), set(all_pods)
        hostlists_of: dict[str, list[str]] = {}
        for hostlist in pc.unique(whole.runs["nodes"]).to_pylist():
            for node in expand(hostlist) or ("",):
                hostlists_of.setdefault(node, []).append(hostlist)
        nodes_called: dict[str, list[str]] = {}
        for node in hostlists_of:
            nodes_called.setdefault(short_name(node), []).append(node)
        pods_called: dict[str, list[Subject]] = {}
        if hostlists_of:
            for subject in all_pods:
                pods_called.setdefault(name_of(subject)[1], []).append(subject)
        nodes = {*self.fleet.states, *hostlists_of} if nodes is None else nodes
        # Several shards are metered at once, so each is smaller than a whole task: about one share of a fetch.
        for shard in split_into_shards(nodes, self.fleet, contents, whole.interval, _SAMPLES_AT_ONCE * 2 / 3):
            pods = {Subject(Kind.POD, name) for entry in shard.files for name in contents[entry].pods}
            pods.update(subject for node in shard.nodes for subject in pods_on.get(node, ()))
            jobs = {job for entry in shard.files for job in contents[entry].jobs if job in whole.named_jobs}
            # A Slurm node can be a pod, and then the node and the pod must be metered together.
            pods.update(subject for node in shard.nodes for subject in pods_called.get(short_name(node), ()))
            inside = (node for subject in pods for node in nodes_called.get(name_of(subject)[1], ()))
            hostlists = {hostlist for node in (*shard.nodes, *inside) for hostlist in hostlists_of.get(node, ())}
            yield replace(
                whole,
                nodes=shard.nodes,
                fleet=_part_of(self.fleet, shard.nodes),
                readings=[entry for entry in whole.readings if entry in shard.files],
                pods=index.packed_about(sorted(pods & pods_of_interval)),
                runs=_with_any(whole.runs, nodes=hostlists, job=jobs, raw_id=jobs),
                named_jobs={job: whole.named_jobs[job] for job in sorted(jobs)},
            )

    def _recorded(self, jobs: list[str]) -> dict[str, bool]:
        """Returns, for each job that a GPU label names, whether a scheduler's record says that the job started."""
        by_job_file: dict[str, list[str]] = {}
        for job in jobs:
            for job_file in job_files_for_label(job):
                by_job_file.setdefault(job_file, []).append(job)
        known = {
            job
            for job_file, own in by_job_file.items()
            for runs in map(started, self.job_files.called([job_file]))
            for column in (runs["job"], runs["raw_id"])
            for job in column.filter(pc.is_in(column, pa.array(own))).to_pylist()
        }
        return {job: job in known for job in jobs}

    def _parts(self, interval: Interval) -> Iterator[tuple[Interval, float]]:
        """Yields runs of whole hours, each with its load in samples. A run too large for one task has one busy hour."""
        files = self.snapshot.catalog.files(FileKind.READINGS, interval, self.cluster_id)
        least = SAMPLES_A_CARD_HOUR * self.cards_during(interval)
        start_ms, load, busiest = interval[0], 0.0, 0.0
        for hour in pairwise([start_ms, *hour_starts(*interval, self.settings.zone)[1:], interval[1]]):
            more = least + sum(samples_during(entry, hour) for entry in files)
            # The first minutes of the next hour are in the same files, which are then read only once.
            if load and load + more > max(_SAMPLES_AT_ONCE, 1.3 * max(busiest, more)):
                yield (start_ms, hour[0]), load
                start_ms, load, busiest = hour[0], 0.0, 0.0
            load, busiest = load + more, max(busiest, more)
        yield (start_ms, interval[1]), load


def _pods_by_node(index: Index, pods: list[Subject]) -> dict[str, list[Subject]]:
    """Returns the pods whose records name each node."""
    found: dict[str, list[Subject]] = {}
    for start in range(0, len(pods), _PODS_AT_ONCE):
        packed = index.packed_about(some := pods[start : start + _PODS_AT_ONCE])
        for pod in some:
            for node in {span.get("node") for span in unpack(packed[pod])} - {""}:
                found.setdefault(node, []).append(pod)
    return found


def _part_of(fleet: Fleet, nodes: set[str]) -> Fleet:
    cards = {node: fleet.cards[node] for node in nodes if node in fleet.cards}
    states = {node: fleet.states[node] for node in nodes if node in fleet.states}
    listed = {node: fleet.listings.by_node[node] for node in nodes if node in fleet.listings.by_node}
    return replace(fleet, cards=cards, states=states, listings=fleet.listings._replace(by_node=listed))


def _with_any(runs: pa.Table, **values: set[str]) -> pa.Table:
    """Returns the runs in which any of the named columns has one of the values given for it."""
    matches = (pc.is_in(runs[column], pa.array(list(own), pa.string())) for column, own in values.items())
    return runs.filter(reduce(pc.or_, matches))
