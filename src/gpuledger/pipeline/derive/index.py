"""Merges new facts into a cluster's index, and finds the nodes and hours that they change (rule 6).

The index is the part of the catalog that keeps the merged facts about each pod, job, node and card.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from gpuledger.core.progress import Progress
from gpuledger.core.times import BEGINNING_MS, DAY_MS, FOREVER_MS, HOUR_MS, Interval, union, within
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.catalog.packed_facts import GatheredFacts, Packed, pack, pack_facts, spans_in, unpack
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.storage.folder import Files
from gpuledger.ledger.store import Snapshot, Transaction
from gpuledger.metering.changes import Changes
from gpuledger.metering.holdings import History, name_of
from gpuledger.metering.label_facts import label_facts_in
from gpuledger.metering.nodes.certification import time_failed
from gpuledger.metering.nodes.node_state import CAPACITY, UNAVAILABLE_FACTS
from gpuledger.metering.spans import SLOWEST_SCRAPE_MS, bridge_gaps
from gpuledger.model.evidence import RECORDS, TESTS, Kind, Span, Subject
from gpuledger.model.fractions import GAUGED_AMOUNT, WORKS_ON
from gpuledger.model.usage import WorkloadRow
from gpuledger.pipeline.derive.cache import MeteringCache
from gpuledger.pipeline.workers import Workers

_SUBJECTS_AT_ONCE = 5_000
_WORKLOAD_KINDS = (Kind.POD, Kind.JOB)


@dataclass(frozen=True)
class _MergeTask:
    """The task of merging the new facts about some subjects with the facts that the index has about them."""

    metering_cache: MeteringCache
    stored: Packed
    new: dict[Subject, list[bytes]]
    replacing: bool


@dataclass
class _MergeResult:
    """What a merge task wants written to the index, and the time that must then be metered again."""

    entries: list[tuple[Subject, bytes, Interval | None]] = field(default_factory=list)
    removed: list[Subject] = field(default_factory=list)
    replaced: list[tuple[str, str]] = field(default_factory=list)
    rows: list[WorkloadRow] = field(default_factory=list)
    votes: dict[Subject, dict[tuple[str, str], int]] = field(default_factory=dict)
    changes: Changes = field(default_factory=Changes)


def time_with_runs(snapshot: Snapshot, cluster_id: int) -> list[Interval]:
    return union((one.start_ms, one.end_ms) for one in snapshot.catalog.files(FileKind.RUNS, cluster_id=cluster_id))


def possible_usage_time(snapshot: Snapshot, cluster_id: int) -> list[Interval]:
    """Returns all the time in which the cluster can have usage."""
    index = snapshot.index(cluster_id)
    failed = [interval for _, own in _failed_nodes(index) for interval in own]
    records = index.spans(RECORDS)
    with_failed = whole_days(within(failed, _days_of(records))) if failed else []
    # The GPUs that Kubernetes lists have usage before their first holder and after their last.
    read = [span for span in records if span.stream]
    listed = [(min(s.first_ms for s in read), max(s.last_ms for s in read) + SLOWEST_SCRAPE_MS)] if read else []
    return union([*index.time_range(), *time_with_runs(snapshot, cluster_id), *with_failed, *listed])


def _days_of(spans: Iterable[Span]) -> list[Interval]:
    return whole_days((span.first_ms, span.last_ms + 1) for span in spans)


def whole_days(intervals: Iterable[Interval]) -> list[Interval]:
    """Returns the UTC days that the intervals touch, with consecutive days joined."""
    return union((start_ms - start_ms % DAY_MS, end_ms + -end_ms % DAY_MS) for start_ms, end_ms in intervals)


def update_index(
    transaction: Transaction,
    cluster_id: int,
    facts: GatheredFacts,
    changes: Changes,
    metering_cache: MeteringCache,
    workers: Workers,
    replacing: bool = False,
) -> None:
    """Merges facts into the index, and adds the time that must be metered again to `changes`.

    With `replacing`, the given spans take the place of all that the index has about their subjects.
    """
    index, with_runs = transaction.index(cluster_id), time_with_runs(transaction, cluster_id)
    fleet_before = metering_cache.fleet(index)
    batches = _split_into_batches(facts)
    for result in workers.map(
        _merge_facts, (_MergeTask(metering_cache, index.packed_about(new), new, replacing) for new in batches)
    ):
        # Each batch is saved in a few statements, since the catalog may be across a network.
        index.save(result.entries)
        index.remove(result.removed)
        index.save_workloads(result.replaced, result.rows)
        index.save_host_votes(result.votes)
        changes.update(result.changes)
        # A Slurm job may run inside a pod, under a node name of its own.
        if with_runs:
            for intervals in result.changes.by_node.values():
                changes.add(None, within(intervals, with_runs))

    def pods_at(instant_ms: int) -> Iterator[History]:
        pods = index.packed_during(Kind.POD, (instant_ms, instant_ms + 1))
        return (metering_cache.history(subject, spans) for subject, spans in pods.items())

    fleet = metering_cache.fleet(index)
    changes.add_fleet(fleet_before, fleet, metering_cache.max_gap_ms, index.time_held, with_runs)
    changes.add_outages(fleet_before, fleet, pods_at)
    if with_runs and index.has_any(Kind.POD):
        changes.add(None, within((one for own in changes.by_node.values() for one in own), with_runs))
    # A node that failed stays unavailable, also in the time that has just become known.
    if known := _days_of(facts.get(RECORDS, ())):
        for node, failed in _failed_nodes(index):
            changes.add(node, within(failed, known))
    changes.add_slow_scrapes(fleet_before.silences, fleet.silences, metering_cache.max_gap_ms)


def _split_into_batches(facts: GatheredFacts) -> Iterator[dict[Subject, list[bytes]]]:
    remaining = iter(facts.pieces.items())
    while batch := dict(islice(remaining, _SUBJECTS_AT_ONCE)):
        yield batch


def _failed_nodes(index: Index) -> Iterator[tuple[str, list[Interval]]]:
    return ((subject.name, time_failed(unpack(spans))) for subject, spans in index.packed_of_kind(Kind.NODE).items())


def _merge_facts(task: _MergeTask) -> _MergeResult:
    result, metering_cache = _MergeResult(), task.metering_cache
    for subject, pieces in task.new.items():
        before = task.stored.get(subject)
        spans = spans_in([before, *pieces] if before and not task.replacing else pieces)
        spans = bridge_gaps(subject, spans, metering_cache.max_gap_ms)
        if (after := pack(spans)) == before:
            continue
        history = None
        if subject.kind in _WORKLOAD_KINDS:
            history_before = metering_cache.history(subject, before) if before else History()
            history = metering_cache.history(subject, after, spans) if spans else History()
            result.changes.add_history(history_before, history, metering_cache.max_gap_ms)
            if history.rows != history_before.rows:
                result.replaced += [name_of(subject)] if before else []
                result.rows += history.rows
            if history.host_votes or history_before.host_votes:
                result.votes[subject] = history.host_votes
        elif subject == TESTS:
            tests = spans_in([before] if before and task.replacing else pieces)
            result.changes.add(None, [(span.first_ms, span.last_ms) for span in tests])
        if spans:
            result.entries.append((subject, after, _time_range(subject, spans, history)))
        else:
            result.removed.append(subject)
    return result


def read_facts(
    transaction: Transaction,
    cluster_id: int,
    progress: Progress,
    workers: Workers,
    during: Interval = (BEGINNING_MS, FOREVER_MS),
) -> GatheredFacts:
    """Returns the facts in a cluster's evidence files that overlap the interval, with those that GPU labels imply."""
    facts, kinds = GatheredFacts(), (FileKind.READINGS, FileKind.FACTS)
    entries = [entry for kind in kinds for entry in transaction.catalog.files(kind, during, cluster_id)]
    workers.expect(sum(entry.entries for entry in entries))
    for done, stated in enumerate(workers.map(_read_file_facts, ((transaction.files, entry) for entry in entries))):
        progress("Reading the evidence", done / len(entries))
        facts.add(stated)
    return facts


def _read_file_facts(task: tuple[Files, FileEntry]) -> Packed:
    files, entry = task
    if entry.kind == FileKind.FACTS:
        return pack_facts(parquet.facts_from_bytes(files.content(entry)))
    return pack_facts(label_facts_in(parquet.readings_from_bytes(files.content(entry))))


def _can_cause_usage(span: Span) -> bool:
    is_unavailable = span.fact in UNAVAILABLE_FACTS and span.get("value") != "0"
    return span.fact == "named" or span.fact.startswith(CAPACITY) or is_unavailable


def _time_range(subject: Subject, spans: list[Span], history: History | None) -> Interval | None:
    """Returns the time in which a subject can cause usage, or None if it can cause none.

    Queues and admissions cause none, and neither do a scheduler's gauges of a pod. They have their time so that a
    report can find those of its period.
    """
    if subject.kind not in (Kind.CARD, Kind.QUEUE, Kind.ADMISSION):
        spans = [span for span in spans if _can_cause_usage(span) or span.fact in (GAUGED_AMOUNT, WORKS_ON)]
    starts, ends = [span.first_ms for span in spans], [span.last_ms for span in spans]
    if history:
        for start, end, _ in (*history.holdings, *history.tenancies, *history.cards_of_name):
            starts.append(start)
            ends.append(end)
    # No setting lets a series' last reading last for more than an hour.
    return (min(starts), max(ends) + HOUR_MS) if starts else None
