"""Backs up a ledger while others write to it, and restores a ledger or its damaged files from a backup."""

from collections.abc import Iterator

from gpuledger.core.actor import user_name
from gpuledger.core.errors import LedgerError
from gpuledger.core.findings import Finding
from gpuledger.core.progress import Progress
from gpuledger.core.times import SECOND_MS, overlap_ms, rfc3339, to_datetime
from gpuledger.ledger import cases, tokens
from gpuledger.ledger.catalog import expiry
from gpuledger.ledger.catalog.files import FileEntry
from gpuledger.ledger.store import Snapshot, Store, Transaction
from gpuledger.model.results.usage import Backup
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.maintenance import backup_folder
from gpuledger.pipeline.maintenance.copy import copy_ledger
from gpuledger.pipeline.maintenance.repair import repair_files


def back_up(store: Store, folder: str, now_ms: int, progress: Progress) -> Backup:
    """Copies all of the ledger that can be read. Until the new catalog is in place, the earlier backup stays whole."""
    backup = backup_folder.Backup(folder)
    left_out: dict[FileEntry, Finding] = {}
    with store.read() as snapshot:
        with backup.read() as earlier:
            _require_continuation(snapshot, earlier)
            known = set(earlier.catalog.files())
        current = set(snapshot.catalog.files())

        def leave_out(entry: FileEntry, damage: str) -> None:
            if entry.is_evidence or expiry.is_expired_usage(snapshot, entry):
                _keep_the_last_good_copy(entry, damage, known - current, backup.name)
            message = f"{entry.path} {damage}, so the backup has everything but that file."
            remedy = "Run `gpuledger verify`, which says how to repair it, and then back up again."
            left_out[entry] = Finding("not_backed_up", "error", entry.path, message, remedy)

        copy_ledger(
            snapshot, backup, progress, lambda transaction: backup_folder.add_seal(transaction, now_ms), leave_out
        )
        new = len(current - known - left_out.keys())
        result = _result(snapshot, backup.name, now_ms, new, list(left_out.values()))
    backup.collect_garbage()
    return result


def _keep_the_last_good_copy(lost: FileEntry, damage: str, superseded: set[FileEntry], folder: str) -> None:
    """Raises if the earlier backup may hold the files that a lost file was compacted from.

    A new backup would remove those files, and with them the last good copy of the data.
    """
    for entry in superseded:
        if (entry.kind, entry.cluster_id) == (lost.kind, lost.cluster_id) and overlap_ms(entry.interval, lost.interval):
            raise LedgerError(
                f"{lost.path} {damage}, and the backup in {folder} may have the last good copy of its data, so that "
                "backup was kept. Back up into another folder, and run `gpuledger verify`."
            )


def restore(folder: str, store: Store, now_ms: int, progress: Progress, keep_tokens: bool) -> Backup:
    """Makes a new ledger of all that the backup still has.

    Unless `keep_tokens` is set, every token is revoked, since any of them may have been revoked after the backup.
    """
    findings: list[Finding] = []
    with _open_backup(folder).read() as backup:
        taken_ms = backup_folder.check_seal(backup).taken_ms

        def finish(transaction: Transaction) -> None:
            transaction.records.add_to_log(now_ms, user_name(), "restore", backup.name, f"as of {rfc3339(taken_ms)}")
            cases.cancel_countdowns(transaction, now_ms)
            if not keep_tokens:
                tokens.revoke_all(transaction, now_ms)

        def leave_out(entry: FileEntry, damage: str) -> None:
            message = f"The backup's {entry.path} {damage}, so the ledger has everything but that file."
            remedy = "Run `gpuledger verify` on the new ledger, which says how to repair it."
            findings.append(Finding("not_in_backup", "error", entry.path, message, remedy))

        try:
            copied = copy_ledger(backup, store, progress, finish, leave_out)
        except LedgerError as error:
            # The error's usual remedy is to restore, which is what has just failed.
            raise LedgerError(str(error).replace("Restore it from a backup.", "Restore into a new folder.")) from None
        restored = copied.files - len(findings)
        findings += _token_findings(backup, now_ms, keep_tokens)
        result = _result(backup, backup.name, taken_ms, restored, findings)
    store.collect_garbage()
    return result


def _token_findings(backup: Snapshot, now_ms: int, keep_tokens: bool) -> Iterator[Finding]:
    names = [token.name or token.id for token in tokens.listed(backup, now_ms) if token.status == "active"]
    if names and keep_tokens:
        message = f"These tokens work again, even if they were revoked after the backup: {', '.join(names)}."
        yield Finding("tokens_kept", "warning", "tokens", message, "Revoke them with `gpuledger token revoke NAME`.")
    elif names:
        message = f"A backup cannot know which tokens were revoked after it, so all are revoked: {', '.join(names)}."
        remedy = "Make new ones with `gpuledger token create`, or restore to a new place with --keep-tokens."
        yield Finding("tokens_revoked", "warning", "tokens", message, remedy)


def restore_damaged(folder: str, store: Store, settings: Settings, progress: Progress) -> Backup:
    """Replaces damaged files with the backup's. Only a file with the right checksum is taken, so any backup is safe."""
    findings, copied = [], 0
    with _open_backup(folder).read() as backup, store.read() as snapshot:
        entries = snapshot.catalog.files()
        for done, entry in enumerate(entries):
            progress("Checking files", done / len(entries))
            if not (damage := snapshot.damage(entry)):
                continue
            if backup.damage(entry):
                message = f"{entry.path} {damage}, and this backup has no good copy of it."
                remedy = "Try another backup, or run `gpuledger verify` for another way."
                findings.append(Finding("not_in_backup", "error", entry.path, message, remedy))
            else:
                store.files.write(entry.path, memoryview(backup.content(entry)))
                copied += 1
        result = _result(backup, backup.name, backup_folder.seal_of(backup).taken_ms, copied, findings)
    repair_files(store, settings, {})
    return result


def _open_backup(folder: str) -> Store:
    backup = backup_folder.Backup(folder)
    if not backup.exists():
        raise LedgerError(f"{backup.name} holds no finished backup. Name a folder that `gpuledger backup` has made.")
    return backup


def _require_continuation(snapshot: Snapshot, earlier: Snapshot) -> None:
    """Raises unless the ledger has all of the backup's history. A ledger begun after a loss must not replace its
    backup.
    """

    def history(side: Snapshot) -> set[object]:
        return {*((one.id, one.source, one.started_ms) for one in side.catalog.ingests()), *side.records.log()}

    if not history(earlier) <= history(snapshot):
        raise LedgerError(
            f"The backup in {earlier.name} is of another ledger, or has more than {snapshot.name} does. "
            "It was not touched. Name another folder."
        )


def _result(of: Snapshot, folder: str, taken_ms: int, copied: int, findings: list[Finding]) -> Backup:
    entries = of.catalog.files()
    return Backup(
        folder=folder,
        taken_at=to_datetime(taken_ms - taken_ms % SECOND_MS),
        files=len(entries),
        bytes=sum(entry.bytes for entry in entries),
        copied_files=copied,
        findings=findings,
    )
