"""Commits one window of an ingest: its evidence, the index and the usage that follows, in one transaction."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pyarrow import Buffer

from gpuledger import __version__
from gpuledger.core.actor import user_name
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding
from gpuledger.core.process import release_free_memory
from gpuledger.core.progress import Progress, quietly
from gpuledger.core.times import Interval, within
from gpuledger.ledger.catalog import expiry, source_cards
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.catalog.packed_facts import GatheredFacts, Packed, pack_facts
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.store import Snapshot, Store, Transaction
from gpuledger.metering.changes import Changes
from gpuledger.metering.runs.run_records import time_covered
from gpuledger.model.evidence import DEFAULT_CLUSTER, Kind
from gpuledger.model.readings import Batch
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.blocked_time import exclude_blocked_time, samples_left_out, usage_amended
from gpuledger.pipeline.derive.cache import MeteringCache
from gpuledger.pipeline.derive.expired_usage import amend_expired_days
from gpuledger.pipeline.derive.index import update_index, whole_days
from gpuledger.pipeline.derive.jobs import nodes_in, upsert_jobs, with_order
from gpuledger.pipeline.derive.remeter import prepare_index, remeter
from gpuledger.pipeline.derive.tasks import ClusterMeter
from gpuledger.pipeline.derive.tokens import recount
from gpuledger.pipeline.ingest.checkpoints import Checkpoint, save_checkpoint
from gpuledger.pipeline.ingest.clusters import check_cluster
from gpuledger.pipeline.ingest.encode import EncodedBatch, EncodedFile, encode_batch
from gpuledger.pipeline.ingest.unnamed_servers import refuse_another_cluster
from gpuledger.pipeline.maintenance.repair import repair_files
from gpuledger.pipeline.workers import Workers


@dataclass(frozen=True)
class Window:
    """A part of a source's evidence that is committed in one transaction."""

    batches: Iterable[Batch | EncodedBatch]
    interval: Interval | None
    """The time that was read. None stands for the time that the batches cover."""
    replace: bool = False
    """A job table in this window may change stored rows."""
    shows_progress: bool = False
    """The commit reports its own progress, which suits a source that is one large window."""
    may_extend: Callable[[Snapshot, int], bool] | None = None
    """A further condition for adding this window to the checkpoint's ingest, whose id it is given."""
    on_commit: Callable[[Transaction], None] = lambda transaction: None
    """Further writes, which belong in the window's transaction."""


@dataclass
class Committed:
    """What the committed windows of an ingest have brought so far."""

    sampled: Interval | None = None
    """The time from the first sample to just after the last."""
    until_ms: int | None = None
    """The end of the last window."""
    has_records: bool = False
    has_counters: bool = False
    has_health: bool = False
    """Whether any window had verdicts or outages."""
    cards: set[tuple[int, str]] = field(default_factory=set)
    """Each card, with the id of its cluster."""
    clusters: set[str] = field(default_factory=set)


class IngestWriter:
    """Writes one ingest. The ingest enters the ledger with its first window."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        source: str,
        cluster: str,
        clock: Callable[[], int],
        *,
        checkpoint: Checkpoint | None = None,
        skips_expired: bool = False,
    ) -> None:
        """With a `checkpoint`, the writer extends that checkpoint's ingest if it may, and each window stores a new one.

        With `skips_expired`, samples of days past their retention are left out. Otherwise they are an error.
        """
        self.committed = Committed()
        self._store, self._settings, self._source, self._cluster, self._clock = store, settings, source, cluster, clock
        self._checkpoint, self._skips_expired = checkpoint, skips_expired
        self._ingest_id: int | None = None
        self._findings: dict[tuple[str, str], Finding] = {}
        self._started_ms = clock()
        self._metering_cache = MeteringCache(settings.telemetry.max_gap_ms)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint as of the last committed window, if the writer was given one."""
        return self._checkpoint

    def commit(self, window: Window, workers: Workers | None = None, progress: Progress = quietly) -> None:
        """Stores the window's evidence, updates the index and meters what changed, all in one transaction."""
        self._metering_cache.next_window()
        checkpoint, has_records = self._checkpoint, False
        with self._store.write() as transaction:
            ingest_id = self._ingest_id or self._begin(transaction, window)
            if transaction.catalog.is_retracted(ingest_id):
                raise InputError(f"Ingest {ingest_id} was retracted while it ran. Run it again if that was a mistake.")
            prepare_index(transaction, self._settings, progress)
            pending = _WindowCommit(
                transaction, ingest_id, self._settings, self._metering_cache, window.replace, self._skips_expired
            )
            for batch in window.batches:
                pending.add(encode_batch(batch) if isinstance(batch, Batch) else batch)
                has_records |= batch.runs is not None
            pending.record_cards(self._source, self._cluster)
            findings = pending.derive(self._store, progress, workers or Workers())
            sampled = _hull(pending.covered or pending.intervals)
            last_sample_ms = sampled[1] - 1 if sampled else None
            covered = window.interval or sampled or (self._started_ms, self._started_ms)
            transaction.catalog.add_window(
                ingest_id, covered, last_sample_ms, pending.samples, pending.dropped, pending.runs
            )
            window.on_commit(transaction)
            # A batch may carry a name that its cluster no longer has.
            clusters = {name for own, name in transaction.catalog.clusters().items() if own in pending.cluster_ids}
            if checkpoint:
                checkpoint = checkpoint.advance(ingest_id, self._started_ms, last_sample_ms)
                save_checkpoint(transaction, self._source, self._cluster, checkpoint)
        # The writer's own state changes only now, since the transaction could fail up to its last moment.
        self._ingest_id, self._checkpoint = ingest_id, checkpoint
        self._findings |= {(finding.code, finding.subject): finding for finding in findings}
        committed = self.committed
        committed.until_ms = covered[1]
        committed.sampled = _hull([interval for interval in (committed.sampled, sampled) if interval])
        committed.has_records |= has_records
        committed.has_counters |= pending.has_counters
        committed.has_health |= pending.has_health
        committed.cards |= pending.cards
        committed.clusters |= clusters

    def finish(self) -> tuple[int, list[Finding]]:
        """Marks the ingest as complete, and returns its id and the findings of its windows."""
        assert self._ingest_id is not None
        with self._store.write() as transaction:
            transaction.catalog.finish_ingest(self._ingest_id, self._clock())
        findings = repair_files(self._store, self._settings, self._findings)
        self._store.collect_garbage()
        return self._ingest_id, list(findings.values())

    def _begin(self, transaction: Transaction, window: Window) -> int:
        """Returns the id of the ingest that gets the first window: the checkpoint's ingest, or a new one."""
        checkpoint = self._checkpoint
        if (
            checkpoint
            and checkpoint.may_extend_ingest(transaction, self._started_ms)
            and (window.may_extend is None or window.may_extend(transaction, checkpoint.ingest_id))
        ):
            return checkpoint.ingest_id
        return transaction.catalog.add_ingest(self._source, self._cluster, user_name(), __version__, self._started_ms)


class _WindowCommit:
    """The work on one window inside its transaction: `add` each batch, then `record_cards`, then `derive`."""

    def __init__(
        self,
        transaction: Transaction,
        ingest_id: int,
        settings: Settings,
        metering_cache: MeteringCache,
        replace: bool,
        skips_expired: bool,
    ) -> None:
        self.covered: list[Interval] = []
        self._findings: list[Finding] = []
        self._left_out: dict[str, list[Interval]] = {}
        self._sampled: dict[int, list[Interval]] = {}
        self._counted: dict[int, list[Interval]] = {}
        self.has_counters = self.has_health = False
        self._replace, self._skips_expired = replace, skips_expired
        self.intervals: list[Interval] = []
        self.cards: set[tuple[int, str]] = set()
        self.cluster_ids: set[int] = set()
        self.samples = self.dropped = self.runs = 0
        self._transaction, self._ingest_id, self._settings, self._metering_cache = (
            transaction,
            ingest_id,
            settings,
            metering_cache,
        )
        self._max_gap_ms = settings.telemetry.max_gap_ms
        self._new_by_cluster: dict[int, tuple[GatheredFacts, Changes]] = {}

    def add(self, batch: EncodedBatch) -> None:
        """Stores a batch's files and job records, and notes what they change."""
        cluster_id = self._transaction.catalog.cluster_id(batch.cluster)
        self.cluster_ids.add(cluster_id)
        self.samples += batch.samples
        self.dropped += batch.impossible_samples
        if batch.covered:
            self.covered.append(batch.covered)
        expired = expiry.expired(self._transaction, cluster_id) if self._skips_expired else []
        for file in batch.files:
            if file.kind == FileKind.COUNTERS:
                self._add_counters(batch.cluster, cluster_id, file)
                continue
            facts = file.facts.decompress()
            self.has_health |= file.kind == FileKind.FACTS and any(kind == Kind.HEALTH for kind, _ in facts)
            if file.kind == FileKind.READINGS:
                self.cards.update((cluster_id, name) for kind, name in facts if kind == Kind.CARD)
                # A file of readings lies within one UTC day, and days expire whole.
                if within([file.interval], expired):
                    self.samples -= file.entries
                    self.intervals.append(file.interval)
                    self._left_out.setdefault(batch.cluster, []).append(file.interval)
                    continue
            if entry := self._store_file(file.kind, cluster_id, file.interval, file.entries, file.content):
                changes = self._note_facts(cluster_id, facts)
                if file.kind == FileKind.READINGS:
                    self._sampled.setdefault(cluster_id, []).append(file.interval)
                    changes.add_readings(*file.interval, self._max_gap_ms)
                if file.contents:
                    self._metering_cache.contents[entry] = file.contents
        if batch.runs is not None and (interval_of_runs := time_covered(batch.runs)):
            self.runs += len(batch.runs)
            self._store_file(
                FileKind.RUNS, cluster_id, interval_of_runs, len(batch.runs), parquet.runs_to_bytes(batch.runs)
            )
            # Records that the ledger already has are merged again, since as part of this ingest they may correct
            # others.
            changes = self._note_facts(cluster_id, pack_facts(nodes_in(batch.runs)))
            runs = with_order(batch.runs, self._ingest_id)
            self._findings += upsert_jobs(self._transaction, cluster_id, runs, changes, self._replace)

    def _add_counters(self, cluster: str, cluster_id: int, file: EncodedFile) -> None:
        """Stores a file of counters, unless its day is past its retention and so keeps the sums that it has."""
        self.has_counters = True
        if within([file.interval], expiry.expired(self._transaction, cluster_id)):
            self.samples -= file.entries
            self.intervals.append(file.interval)
            self._left_out.setdefault(cluster, []).append(file.interval)
        elif self._store_file(file.kind, cluster_id, file.interval, file.entries, file.content):
            self._counted.setdefault(cluster_id, []).append(file.interval)
            self._sampled.setdefault(cluster_id, []).append(file.interval)

    def _store_file(
        self, kind: FileKind, cluster_id: int, interval: Interval, entries: int, content: Buffer | bytes | FileEntry
    ) -> FileEntry | None:
        """Lists an evidence file as this ingest's. Returns its entry, or None if the ledger had it already."""
        if isinstance(content, FileEntry) and content.cluster_id == cluster_id:
            entry, is_new = self._transaction.add(content)
        else:
            data = self._transaction.content(content) if isinstance(content, FileEntry) else content
            entry, is_new = self._transaction.put(kind, cluster_id, interval, entries, memoryview(data))
        self._transaction.catalog.claim(self._ingest_id, entry)
        self.intervals.append(interval)
        return entry if is_new else None

    def record_cards(self, source: str, given_cluster: str) -> None:
        """Records the cards that the source has shown. It raises if they would mix two clusters that have no names."""
        names = self._transaction.catalog.clusters()
        # A file may hold any part of a node's series, so only a live source says which cards a node has.
        is_unnamed_server = not given_cluster and not source_cards.is_file(source)
        for cluster_id in self.cluster_ids:
            cards = {card for own_id, card in self.cards if own_id == cluster_id}
            if is_unnamed_server and names[cluster_id] == DEFAULT_CLUSTER and cluster_id in self._new_by_cluster:
                facts, _ = self._new_by_cluster[cluster_id]
                refuse_another_cluster(self._transaction, source, cluster_id, cards, facts)
            source_cards.add_cards(self._transaction, source, self._ingest_id, cluster_id, cards)

    def derive(self, store: Store, progress: Progress, workers: Workers) -> list[Finding]:
        """Updates the index with the new facts, meters the time that they change, and returns the window's findings."""
        transaction = self._transaction
        for cluster_id, (facts, changes) in self._new_by_cluster.items():
            update_index(transaction, cluster_id, facts, changes, self._metering_cache, workers)
        findings = [
            finding
            for cluster_id, (facts, _) in self._new_by_cluster.items()
            for finding in check_cluster(transaction, cluster_id, facts, self.runs > 0)
        ]
        for facts, _ in self._new_by_cluster.values():
            facts.pieces.clear()
        release_free_memory()
        for cluster_id, (_, changes) in self._new_by_cluster.items():
            findings += exclude_blocked_time(
                transaction, cluster_id, None if self._skips_expired else self._ingest_id, changes
            )
            cluster = ClusterMeter(transaction, cluster_id, self._settings, self._metering_cache, workers)
            remeter(transaction, cluster, changes, progress)
            if amended := amend_expired_days(store, transaction, cluster, changes, progress):
                findings.append(usage_amended(cluster.name, amended))
        for cluster_id, intervals in self._counted.items():
            findings += recount(transaction, cluster_id, intervals, self._settings, progress)
        for cluster_id, intervals in self._sampled.items():
            expiry.note_sampled(transaction, cluster_id, whole_days(intervals))
        findings += (samples_left_out(name, intervals) for name, intervals in self._left_out.items())
        return [*self._findings, *findings]

    def _note_facts(self, cluster_id: int, facts: Packed) -> Changes:
        known, changes = self._new_by_cluster.setdefault(cluster_id, (GatheredFacts(), Changes()))
        known.add(facts)
        return changes


def _hull(intervals: list[Interval]) -> Interval | None:
    """Returns the time from the first start to the last end, or None if there are no intervals."""
    return (min(start for start, _ in intervals), max(end for _, end in intervals)) if intervals else None
