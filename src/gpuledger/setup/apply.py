"""Decides whether a settings file may become the ledger's own, and stores it. Only commands that write call this."""

import logging
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import printable
from gpuledger.ledger.catalog.books import without_secrets
from gpuledger.ledger.settings_history import (
    changes_between,
    in_one_line,
    own_file,
    record,
    require_same_books,
    set_own_file,
)
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.model.settings.schema import Settings
from gpuledger.setup.load import LoadedSettings

_MOST_CHANGES_LOGGED = 5
# Python prints a warning on stderr even where nobody has set up logging.
_log = logging.getLogger("gpuledger.settings")


@dataclass(frozen=True)
class GivenSettings:
    """A settings file, as it was when it was read."""

    file: Path
    settings: Settings
    is_named: bool
    """Whether the user named the file. It is False for a `gpuledger.toml` that merely lies in the current folder."""

    @property
    def full_path(self) -> Path:
        """The file's absolute path.

        Links are not followed, since Kubernetes repoints one whenever a ConfigMap changes.
        """
        return Path(os.path.abspath(self.file))  # noqa: PTH100


def apply_file(store: Store, given: GivenSettings | None, now_ms: int) -> None:
    """Stores the settings, upgrades an older format, and logs what changed. With nothing to do, it does not write."""
    with store.read() as snapshot:
        if not _is_to_be_stored(snapshot, given) and not snapshot.has_older_format:
            return
    is_first, changes = store_settings(store, given, now_ms)
    if given and changes and not is_first:
        message = in_one_line(changes, _MOST_CHANGES_LOGGED)
        _log.warning("%s", printable(f"Applied the settings in {given.full_path}: {message}"))


def store_settings(store: Store, given: GivenSettings | None, now_ms: int) -> tuple[bool, list[str]]:
    """Stores the settings, and returns whether they are the ledger's first, and how they differ from its last."""
    with store.write() as transaction:
        records = transaction.records
        is_first = records.settings_id() is None
        # This is asked again, since another writer may have come first.
        if not given or not _is_to_be_stored(transaction, given):
            return is_first, []
        changes = changes_between(records.current_settings(), given.settings)
        if changes:
            record(records, given.settings, str(given.full_path), now_ms)
        set_own_file(transaction, given.full_path)
    return is_first, changes


def remark_on_what_if(snapshot: Snapshot, given: GivenSettings) -> None:
    """Warns when a file that the user did not name differs from the ledger's settings.

    The user may not know that the file is in use, or that nobody else sees these figures.
    """
    if given.is_named or not snapshot.catalog.clusters():
        return
    if changes_between(snapshot.records.current_settings(), given.settings):
        message = f"This answer uses {given.full_path}, which differs from the ledger's settings."
        _log.warning("%s `gpuledger apply --dry-run` shows how.", printable(message))


def remark_on_older_format(snapshot: Snapshot) -> None:
    if snapshot.has_older_format:
        _log.warning("This ledger has an older format, so each answer is slow until `gpuledger apply` upgrades it.")


def readable_own_file(snapshot: Snapshot) -> Path | None:
    """Returns the ledger's own settings file, or None if it has none, or the file is gone or on another host."""
    file = own_file(snapshot)
    return file if file and os.access(file, os.R_OK) and file.is_file() else None


def unapplied_own_file(snapshot: Snapshot, in_use: Settings) -> Iterator[Finding]:
    """Yields a finding that blocks a close, if the ledger's own file has edits that the close would not use."""
    if not (file := readable_own_file(snapshot)):
        return
    written = LoadedSettings(file).settings
    known = (snapshot.records.current_settings(), without_secrets(in_use))
    if written is None or without_secrets(written) not in known:
        message = f"The ledger's settings file {file} has changed since it was applied, and this close does not use it."
        remedy = f"Run `gpuledger apply {shlex.quote(str(file))}`, or apply the file that has taken its place."
        yield Finding("settings_not_applied", "error", str(file), message, remedy)


def is_same_file(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _is_to_be_stored(snapshot: Snapshot, given: GivenSettings | None) -> bool:
    """Returns whether the ledger must store this file. It raises InputError for a file that may not be applied."""
    if given is None:
        return False
    own, stored = own_file(snapshot), snapshot.records.current_settings()
    is_own = own is not None and is_same_file(own, given.full_path)
    if own and not is_own and not given.is_named:
        # A plain copy does no harm. One with sources or receivers is never equal, since those are not stored.
        if given.settings == stored:
            return False
        raise InputError(
            f"This folder has a {given.file}, but the ledger's settings are from {own}. Nothing was changed. "
            "Run the command from another folder, or make this file the ledger's with `gpuledger apply`."
        )
    require_same_books(snapshot.records, given.settings)
    _require_departments_kept(stored, given)
    return not is_own or bool(changes_between(stored, given.settings))


def _require_departments_kept(stored: Settings, given: GivenSettings) -> None:
    """Refuses a file in which a mistake would cost the ledger its departments. A close would make that final."""
    if stored.department and not given.settings.department:
        for mistake in LoadedSettings(given.file).unread_columns[:1]:
            raise InputError(f"The ledger would lose its departments. {mistake.message} {mistake.remedy}")
