"""Lets a new ingest take the place of a damaged evidence file, and says which ingest that would be."""

import shlex
from collections.abc import Sequence
from contextlib import suppress

from gpuledger.core.errors import LedgerError
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.source_names import has_history, ingest_command
from gpuledger.core.times import SECOND_MS, rfc3339, within
from gpuledger.ledger.catalog.damaged import DAMAGED, awaiting_repair, hours_needing
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.store import Snapshot, Store, Transaction
from gpuledger.metering.changes import Changes
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.cache import MeteringCache
from gpuledger.pipeline.derive.remeter import remeter
from gpuledger.pipeline.derive.tasks import ClusterMeter
from gpuledger.pipeline.derive.tokens import days_needing_counters, recount
from gpuledger.pipeline.maintenance import merge, replacement

FindingsByKey = dict[tuple[str, str], Finding]


class _Incomplete(Exception):
    """Rolls back a repair in which a file's replacement turned out to lack something."""

    def __init__(self, path: str, lack: str) -> None:
        self.path, self.lack = path, lack


def commands_for(snapshot: Snapshot, entry: FileEntry) -> list[str]:
    """Returns the commands that ingest an evidence file's content again, in order, or none if a source cannot be
    reread.
    """
    catalog = snapshot.catalog
    ingests = catalog.ingests_of(entry)
    if entry.kind == FileKind.RUNS:
        # The repeat would overrule the corrections that came after it.
        overlapping = catalog.files(FileKind.RUNS, entry.interval, entry.cluster_id)
        ingests = sorted({one for other in overlapping for one in catalog.ingests_of(other) if one >= min(ingests)})
    sources = list(dict.fromkeys(map(catalog.source_of, ingests[::-1])))[::-1]
    can_be_read = all(source.startswith("/") or has_history(source) for source, _ in sources)
    if not can_be_read or replacement.is_beyond_ingests(snapshot, entry):
        return []
    start_ms, end_ms = entry.start_ms - entry.start_ms % SECOND_MS, entry.end_ms + -entry.end_ms % SECOND_MS
    commands = []
    for source, cluster in sources:
        is_file = source.startswith("/")
        period = ["--from", rfc3339(start_ms), "--to", rfc3339(end_ms)]
        words = ingest_command(source, cluster)
        words += period if entry.kind in (FileKind.READINGS, FileKind.COUNTERS) or not is_file else []
        commands.append(shlex.join([*words, "--ledger", snapshot.name]))
    return commands


def await_repair(store: Store, entries: Sequence[FileEntry]) -> None:
    """Marks files as damaged. An ingest then leaves the usage that needs them as it is, where it would have failed."""
    # Whoever may only read the ledger can still verify it.
    with suppress(LedgerError), store.write() as transaction:
        known = transaction.state.all(DAMAGED, int)
        for entry in entries:
            if entry.path not in known and transaction.catalog.is_listed(entry):
                transaction.state.put(DAMAGED, entry.path, transaction.catalog.last_ingest_id())


def repair_files(store: Store, settings: Settings, findings: FindingsByKey) -> FindingsByKey:
    """Unmarks each damaged file that is intact again, or replaces it if its time has been ingested since.

    Returns the given findings, which are by code and subject, brought up to date.
    """
    newer = {(one.code, one.subject): one for one in _try_repairs(store, settings)}
    return {key: one for key, one in findings.items() if ("file_repaired", one.subject) not in newer} | newer


def _try_repairs(store: Store, settings: Settings) -> list[Finding]:
    with store.read() as snapshot:
        if not snapshot.state.has_any(DAMAGED):
            return []
    # This holds what each file's replacement lacks. One that falls short must not keep other files from being repaired.
    lacks: dict[str, str] = {}
    while True:
        try:
            with store.write() as transaction:
                repaired = _repair_in(transaction, settings, lacks)
        except _Incomplete as incomplete:
            lacks[incomplete.path] = incomplete.lack
        else:
            return [*repaired, *(_not_repaired(path, lack) for path, lack in lacks.items())]


def _not_repaired(path: str, lack: str) -> Finding:
    message = f"{path} is not repaired: what was ingested again {lack}."
    remedy = "Ingest its other sources, if it has any. Otherwise run `gpuledger verify` for what is left to do."
    return Finding("awaiting_repair", "warning", path, message, remedy)


def _repair_in(transaction: Transaction, settings: Settings, lacks: dict[str, str]) -> list[Finding]:
    """Repairs the damaged files that can be repaired.

    Files that are in `lacks` are left alone, and a file whose replacement falls short is added to `lacks`.
    """
    since, waiting = transaction.state.all(DAMAGED, int), awaiting_repair(transaction)
    broken = [entry for entry in waiting if transaction.damage(entry)]
    replacements: dict[FileEntry, list[FileEntry]] = {}
    for entry in broken:
        if entry.path not in lacks and (later := replacement.replacements_for(transaction, entry, since[entry.path])):
            if lack := replacement.what_is_lacking(transaction, entry, later, settings.telemetry.max_gap_ms):
                lacks[entry.path] = lack
            else:
                replacements[entry] = later
    still = [entry for entry in broken if entry not in replacements]
    # Metering one file's hours again needs its neighbours.
    while blocked := [entry for entry in waiting if entry not in still and any(_needs(entry, one) for one in still)]:
        still += blocked
    repaired = [entry for entry in waiting if entry not in still]
    for path in since.keys() - {entry.path for entry in still}:
        transaction.state.remove(DAMAGED, path)
    for entry in filter(replacements.__contains__, repaired):
        # The earlier ingests get the new files too, so that retracting the repair does not take away what they had
        # brought.
        ingests = tuple(transaction.catalog.ingests_of(entry))
        merge.replace(
            transaction,
            [entry],
            [(later_file, ingests) for later_file in replacements[entry] if not later_file.is_compacted],
        )
    _meter_again(
        transaction, [entry for entry in repaired if entry.kind == FileKind.READINGS], set(replacements), settings
    )
    for entry in repaired:
        if entry.kind == FileKind.COUNTERS:
            recount(transaction, entry.cluster_id, days_needing_counters(entry.interval), settings)
    return [Finding("file_repaired", "info", one.path, f"{one.path} is repaired.", "") for one in repaired]


def _needs(entry: FileEntry, other: FileEntry) -> bool:
    """Returns whether metering the hours of one file of readings may need the other file."""
    are_readings = entry.kind == other.kind == FileKind.READINGS and entry.cluster_id == other.cluster_id
    return are_readings and bool(within([hours_needing(entry)], [hours_needing(other)]))


def _meter_again(
    transaction: Transaction, readings: list[FileEntry], replaced: set[FileEntry], settings: Settings
) -> None:
    """Meters the hours around repaired files, and raises if a replaced file's cards now have less measured time."""
    before = {entry: replacement.measured_time(transaction, entry) for entry in readings if entry in replaced}
    for entry in readings:
        cluster = ClusterMeter(transaction, entry.cluster_id, settings, MeteringCache(settings.telemetry.max_gap_ms))
        remeter(transaction, cluster, Changes({None: [hours_needing(entry)]}))
    for entry, measured in before.items():
        if cards := replacement.cards_measured_less(measured, replacement.measured_time(transaction, entry)):
            raise _Incomplete(entry.path, f"has less measured time of {some_of(cards)} than the ledger had")
