"""Takes an ingest's evidence out of the ledger. The work is in proportion to that ingest, and not to the history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
from msgspec.structs import replace

from gpuledger.core.errors import InputError
from gpuledger.core.progress import Progress
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, Interval, union, within
from gpuledger.ledger.catalog import expiry
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.catalog.packed_facts import GatheredFacts
from gpuledger.ledger.storage import parquet, provenance
from gpuledger.ledger.storage.provenance import EvidenceFile
from gpuledger.ledger.store import Store, Transaction
from gpuledger.metering.changes import Changes
from gpuledger.metering.label_facts import label_facts_in
from gpuledger.metering.runs import run_records
from gpuledger.metering.runs.current_records import replay
from gpuledger.model.evidence import SPAN_GAP_MS, Facts, Kind, Span, Subject, join_spans
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.blocked_time import format_intervals
from gpuledger.pipeline.derive.cache import MeteringCache
from gpuledger.pipeline.derive.expired_usage import amend_expired_days
from gpuledger.pipeline.derive.index import read_facts, update_index, whole_days
from gpuledger.pipeline.derive.jobs import nodes_in, read_ordered_runs, upsert_jobs
from gpuledger.pipeline.derive.remeter import prepare_index, rebuild, remeter
from gpuledger.pipeline.derive.tasks import ClusterMeter
from gpuledger.pipeline.derive.tokens import recount
from gpuledger.pipeline.maintenance import merge
from gpuledger.pipeline.workers import Workers


@dataclass
class _Removed:
    """The evidence that a retraction has removed from one cluster."""

    subjects: set[Subject] = field(default_factory=set)
    spanned: list[Interval] = field(default_factory=list)
    """The time of the removed facts and samples."""
    runs: list[pa.Table] = field(default_factory=list)
    is_known: bool = True
    """This is False if some evidence was in a damaged file, so that the other fields are incomplete."""

    def time(self) -> list[Interval]:
        return union([*self.spanned, *filter(None, map(run_records.time_covered, self.runs))])


def remove_evidence(
    store: Store, transaction: Transaction, ingest_id: int, settings: Settings, progress: Progress
) -> None:
    """Removes what only this ingest brought, updates the index and job files, and meters the changed time again."""
    prepare_index(transaction, settings, progress)
    by_cluster: dict[int, _Removed] = {}
    files = transaction.catalog.files_of(ingest_id)
    for done, entry in enumerate(files):
        progress("Removing evidence", done / len(files))
        if entry.kind in (FileKind.READINGS, FileKind.COUNTERS) or entry.fingerprint == expiry.LABEL_FACTS_FILE:
            _refuse_if_expired(transaction, entry.cluster_id, [entry.interval], ingest_id)
        _remove_from_file(transaction, entry, ingest_id, by_cluster.setdefault(entry.cluster_id, _Removed()))
    for cluster_id, removed in by_cluster.items():
        counters = (one for one in files if (one.kind, one.cluster_id) == (FileKind.COUNTERS, cluster_id))
        recount(transaction, cluster_id, (one.interval for one in counters), settings, progress)
        has_evidence = any(entry.is_evidence for entry in transaction.catalog.files(cluster_id=cluster_id))
        metering_cache, changes = MeteringCache(settings.telemetry.max_gap_ms), Changes()
        if not (removed.is_known and has_evidence):
            rebuild(transaction, cluster_id, settings, progress)
            changes.add(None, (expiry.around(entry.interval) for entry in files if entry.cluster_id == cluster_id))
            cluster = ClusterMeter(transaction, cluster_id, settings, metering_cache)
            amend_expired_days(store, transaction, cluster, changes, progress)
            continue
        with Workers() as workers:
            facts = _facts_left(transaction, cluster_id, removed, metering_cache.max_gap_ms, progress, workers)
            if removed.runs:
                runs = pa.concat_tables(removed.runs)
                _rebuild_job_files(transaction, cluster_id, runs, changes)
                _forget_nodes(transaction, cluster_id, runs, facts)
            update_index(
                transaction, cluster_id, GatheredFacts(facts), changes, metering_cache, workers, replacing=True
            )
            changes.add(None, whole_days(map(expiry.around, removed.time())))
            cluster = ClusterMeter(transaction, cluster_id, settings, metering_cache, workers)
            remeter(transaction, cluster, changes, progress)
            amend_expired_days(store, transaction, cluster, changes, progress)


def _refuse_if_expired(transaction: Transaction, cluster_id: int, changed: list[Interval], ingest_id: int) -> None:
    if expired := within(changed, expiry.expired_since(transaction, cluster_id, ingest_id)):
        raise InputError(
            f"Ingest {ingest_id} cannot be retracted: the usage {format_intervals(expired)} rests on its samples, "
            "which retention has dropped. Nothing was changed. Correct a bill with `gpuledger credit`."
        )


def _remove_from_file(transaction: Transaction, entry: FileEntry, ingest_id: int, removed: _Removed) -> None:
    """Takes the ingest's part out of one file, and notes that part in `removed`."""
    others = tuple(one for one in transaction.catalog.ingests_of(entry) if one != ingest_id)
    if others and not entry.is_compacted and entry.kind != FileKind.RUNS:
        transaction.catalog.unclaim(entry, ingest_id)
        return
    if not others and transaction.damage(entry):
        removed.is_known = False
    else:
        # Records that stay count too: they go back to their earlier place in the order of corrections.
        _note_removed(removed, entry, EvidenceFile(transaction.content(entry), (ingest_id,)))
    if others and not entry.is_compacted:
        transaction.catalog.unclaim(entry, ingest_id)
    else:
        rest = merge.merge_files(entry.kind, [EvidenceFile(transaction.content(entry), others)]) if others else ()
        merge.replace(transaction, [entry], merge.write_merged(transaction.files, entry, rest))


def _note_removed(removed: _Removed, entry: FileEntry, own: EvidenceFile) -> None:
    if entry.kind == FileKind.COUNTERS:
        return
    if entry.kind == FileKind.RUNS:
        removed.runs += [runs for _, runs in provenance.reads_in(own)]
        return
    parts = (
        merge.merge_files(entry.kind, [own]) if entry.is_compacted else [provenance.MergedFile(own, entry.interval, 0)]
    )
    for (content, _), interval, _ in parts:
        is_facts = entry.kind == FileKind.FACTS
        facts = parquet.facts_from_bytes(content) if is_facts else label_facts_in(parquet.readings_from_bytes(content))
        removed.subjects.update(facts)
        removed.spanned.append(interval)


def _facts_left(
    transaction: Transaction, cluster_id: int, removed: _Removed, max_gap_ms: int, progress: Progress, workers: Workers
) -> Facts:
    """Returns all the spans that each affected subject still has.

    Joined spans cannot be taken apart, so the evidence near the removed time is read again.
    """
    if not removed.spanned:
        return {}
    gone = min(start for start, _ in removed.spanned), max(end for _, end in removed.spanned)
    read = expiry.around(gone, 3 * max(SPAN_GAP_MS, max_gap_ms))
    nearby = read_facts(transaction, cluster_id, progress, workers, read)
    stored = transaction.index(cluster_id).facts_about(removed.subjects)
    return {
        subject: join_spans(_spans_left(spans, nearby.get(subject, []), gone, read))
        for subject, spans in stored.items()
    }


def _spans_left(stored: Sequence[Span], nearby: Sequence[Span], gone: Interval, read: Interval) -> Iterator[Span]:
    """Yields the spans that were read again, and the parts of the stored spans that lie outside the time that is
    `gone`.
    """
    yield from nearby
    for span in stored:
        if span.last_ms < gone[0] or span.first_ms >= gone[1]:
            yield span
            continue
        # This span's ends rest on files that were not read again. They are joined to the spans that were, well outside
        # the time that is gone.
        if span.first_ms < read[0]:
            same = (
                one for one in nearby if (one.fact, one.detail, one.stream) == (span.fact, span.detail, span.stream)
            )
            tied = next((one for one in same if one.last_ms >= read[0]), replace(span, last_ms=read[0]))
            yield replace(tied, first_ms=span.first_ms)
        if span.last_ms >= read[1]:
            yield replace(span, first_ms=read[1])


def _rebuild_job_files(transaction: Transaction, cluster_id: int, removed: pa.Table, changes: Changes) -> None:
    """Makes the job files that held the removed records again, from the evidence that is left."""
    catalog, index = transaction.catalog, transaction.index(cluster_id)
    job_files = {entry.fingerprint: entry for entry in catalog.files(FileKind.JOBS, cluster_id=cluster_id)}
    for job_file, own in run_records.split_by_job_file(removed):
        entry = job_files[job_file]
        before = parquet.runs_from_bytes(transaction.content(entry))
        # A table's correction may have moved a job in time. Slurm's records of one run always meet.
        during = (BEGINNING_MS, FOREVER_MS) if job_file.startswith("table:") else expiry.around(entry.interval)
        records = [before.slice(0, 0)]
        for evidence in catalog.files(FileKind.RUNS, during, cluster_id):
            records += [
                runs
                for name, runs in run_records.split_by_job_file(read_ordered_runs(transaction, evidence))
                if name == job_file
            ]
        after = replay(pa.concat_tables(records))
        changes.add(None, run_records.changed_time(before, after))
        # Labels that name these jobs are billed again, if no record of them is left.
        changes.add(None, index.time_ranges(Kind.JOB, {*own["job"].to_pylist(), *own["raw_id"].to_pylist()}))
        catalog.remove_files([entry])
        if len(after):
            upsert_jobs(transaction, cluster_id, after, Changes(), replace=True)


def _forget_nodes(transaction: Transaction, cluster_id: int, removed: pa.Table, facts: Facts) -> None:
    """Adds to `facts` the nodes that no run names any more."""
    unnamed = nodes_in(removed)
    for entry in reversed(transaction.catalog.files(FileKind.RUNS, cluster_id=cluster_id)):
        if not unnamed:
            break
        for subject in nodes_in(parquet.runs_from_bytes(transaction.content(entry))):
            unnamed.pop(subject, None)
    for subject, spans in transaction.index(cluster_id).facts_about(unnamed).items():
        facts[subject] = [span for span in facts.get(subject, spans) if span not in unnamed[subject]]
