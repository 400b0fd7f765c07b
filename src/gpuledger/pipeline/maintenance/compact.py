"""Makes the ledger smaller and quicker, and changes no figure.

Files are read and written without the writer's lock, which is taken only to swap them in the catalog.
"""

from dataclasses import dataclass, field

import pyarrow as pa

from gpuledger.core.errors import LedgerError
from gpuledger.core.findings import Finding
from gpuledger.core.progress import Progress
from gpuledger.core.times import DAY_MS
from gpuledger.ledger.catalog.damaged import awaiting_repair
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.storage.provenance import EvidenceFile
from gpuledger.ledger.store import Store
from gpuledger.model.results.usage import Compaction
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive import partials
from gpuledger.pipeline.derive import rollups as rolling
from gpuledger.pipeline.maintenance import merge as merging
from gpuledger.pipeline.maintenance import repair, retention
from gpuledger.pipeline.maintenance.compact_plan import Merge, plan_merges

# Copies of a sample count towards a file's size until they are merged, so a second pass can merge more.
_MOST_PASSES = 3


def compact(store: Store, settings: Settings, now_ms: int, progress: Progress) -> Compaction:
    run = _Run(store, settings, now_ms, progress)
    before = run.listed()
    repair.repair_files(store, settings, {})
    expired_samples, findings = retention.expire(store, settings, now_ms, progress)
    for _ in range(_MOST_PASSES):
        if not run.merge_evidence():
            break
    run.encode_usage()
    with store.write() as transaction:
        transaction.catalog.join_windows()
        # The schedule adds to an ingest for a day, so only older ingests are summarised.
        transaction.catalog.summarise_ingests(now_ms - 2 * DAY_MS)
    store.collect_garbage()
    after = run.listed()
    return Compaction(
        files_before=len(before),
        files_after=len(after),
        bytes_before=sum(entry.bytes for entry in before),
        bytes_after=sum(entry.bytes for entry in after),
        expired_samples=expired_samples,
        findings=[*run.damaged.values(), *findings],
    )


@dataclass
class _Run:
    """One compaction, with the damaged files that it has met."""

    store: Store
    settings: Settings
    now_ms: int
    progress: Progress
    damaged: dict[str, Finding] = field(default_factory=dict)

    def listed(self) -> list[FileEntry]:
        with self.store.read() as snapshot:
            return snapshot.catalog.files()

    def merge_evidence(self) -> bool:
        """Merges small evidence files, and returns whether there were any to merge."""
        with self.store.read() as snapshot:
            # Some hours wait to be metered until a damaged file is repaired, so that file must not vanish in a merge.
            waiting = awaiting_repair(snapshot)
            # Files that may replace a damaged one must stay unmerged, since a repair gives only such files to its
            # ingests.
            beside = [
                other
                for entry in waiting
                for other in snapshot.catalog.files(FileKind(entry.kind), entry.interval, entry.cluster_id)
            ]
        self._note_damage(waiting)
        left = {*self.damaged, *(entry.path for entry in beside)}
        planned = list(plan_merges((entry for entry in self.listed() if entry.path not in left), self.now_ms))
        for done, merge in enumerate(planned):
            with self.store.staging():
                try:
                    self._merge(merge, done / len(planned))
                except LedgerError:
                    if not self._note_damage(merge.entries):
                        raise
        return bool(planned)

    def encode_usage(self) -> None:
        """Joins and compresses the usage files of past days, and writes the summaries that are lacking."""
        with self.store.read() as snapshot:
            usage = snapshot.catalog.files(FileKind.USAGE)
            lacking = set(rolling.lacking_rollups(snapshot, usage, self.settings))
            lacking.update(partials.lacking_partials(snapshot, usage, self.settings))
        # Today's files are not compacted, since the next ingest will write them again.
        running = [one for one in usage if one.start_ms // DAY_MS == self.now_ms // DAY_MS]
        groups = rolling.group_joinable({*usage} - {*running})
        planned = [(group, len(group) > 1 or not group[0].is_compacted) for group in groups]
        planned += [([one], False) for one in running]
        planned = [(group, rewrite) for group, rewrite in planned if rewrite or group[0] in lacking]
        for done, (group, rewrite) in enumerate(planned):
            self.progress("Compacting usage", done / len(planned))
            with self.store.staging():
                if all(map(self._is_listed, group)) and not self._note_damage(group):
                    self._encode(group, rewrite)

    def _merge(self, merge: Merge, finished: float) -> None:
        with self.store.read() as snapshot:
            claims = {entry: tuple(snapshot.catalog.ingests_of(entry)) for entry in merge.entries}
        if not all(claims.values()):
            return

        def read(entry: FileEntry) -> EvidenceFile:
            self.progress("Merging evidence", finished)
            return EvidenceFile(self.store.files.content(entry), claims[entry])

        if merge.block_ms:
            results = merging.merge_by_block(merge.entries, read, merge.block_ms)
        else:
            results = merging.merge_files(merge.entries[0].kind, list(map(read, merge.entries)))
        new = merging.write_merged(self.store.files, merge.entries[0], results)
        with self.store.write() as transaction:
            if merging.is_unchanged(transaction, claims.items()):
                merging.replace(transaction, merge.entries, new)

    def _encode(self, old: list[FileEntry], rewrite: bool) -> None:
        """Writes new summaries for the old files. With `rewrite`, it first makes one compacted file of them."""
        files, usage = self.store.files, old[0]
        rows = pa.concat_tables(parquet.usage_from_bytes(files.content(entry)) for entry in old)
        if rewrite:
            content = memoryview(parquet.compacted_usage_to_bytes(rows, usage.cluster_id))
            usage = merging.put_compacted(files, usage, (usage.start_ms, old[-1].end_ms), len(rows), content)
        summaries = rolling.put_rollup(files.put, usage, rows, self.settings)
        summaries += partials.put_partials(files.put, usage, files.content(usage), self.settings)
        with self.store.write() as transaction:
            if all(map(transaction.catalog.is_listed, old)):
                # What a failed transaction has added is deleted, so a file that stays must not be added again.
                transaction.catalog.remove_files(old if rewrite else ())
                transaction.catalog.remove_summaries(usage)
                for entry in (usage, *summaries) if rewrite else summaries:
                    transaction.add(entry)

    def _is_listed(self, entry: FileEntry) -> bool:
        with self.store.read() as snapshot:
            return snapshot.catalog.is_listed(entry)

    def _note_damage(self, entries: list[FileEntry]) -> bool:
        """Records which of the files are damaged, and returns whether any was not known to be."""
        known = len(self.damaged)
        for entry in entries:
            if damage := self.store.files.damage(entry):
                message = f"{entry.path} {damage}, and was left as it is."
                remedy = "Run `gpuledger verify`, which says how to repair it."
                self.damaged[entry.path] = Finding("not_compacted", "error", entry.path, message, remedy)
        return len(self.damaged) > known
