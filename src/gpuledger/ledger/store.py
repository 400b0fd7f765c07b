"""Opens a ledger. A reader sees one moment of it, and a writer's changes are committed together or not at all.

Files are written and synced before the catalog lists them, and removed only when no reader is at work.
"""

import re
import secrets
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from gpuledger.core.errors import InputError, LedgerError, needing_extra
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.books import Records
from gpuledger.ledger.catalog.files import Catalog, FileEntry, FileKind
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.catalog.migrations import FORMAT_VERSION
from gpuledger.ledger.catalog.protocol import Database, Lease, Lock, Session, Sql
from gpuledger.ledger.catalog.sqlite import SqliteCatalog
from gpuledger.ledger.catalog.sqlite_copy import CatalogCopy, VersionedCache, version_of
from gpuledger.ledger.catalog.state import State
from gpuledger.ledger.storage.folder import Files, FolderFiles, LocalPaths, entry_for, is_intact

# This kind of state holds the files that a garbage collection has set out to remove, and when it did. No writer lists a
# file of such a name. "doomed-file" is the stored name for a pending deletion.
_PENDING_DELETION = "doomed-file"
# After this long, a garbage collection that lost its connection is taken to have ended.
_PENDING_DELETION_SECONDS = 86400
_CHECKS_AT_ONCE = 8
_THREADED_BYTES = 32 * 2**20


class Snapshot:
    """One moment of a ledger: its catalog, its books and its files."""

    def __init__(
        self, database: Database, session: Session, local_paths: LocalPaths, as_stored: Session | None = None
    ) -> None:
        self.name = database.name
        self.files = database.files
        self.catalog = Catalog(session)
        self.records = Records(session)
        self.state = State(session)
        self.local_path = local_paths
        """Gives DuckDB a file's absolute path, good while the snapshot is open. `require_intact` checks the content."""
        self._connection = session
        self.as_stored = as_stored or session
        """The catalog as it is stored. For a ledger in an older format, all else reads a migrated copy of it."""
        self._intact: set[str] = set()
        self._indexes: dict[int, Index] = {}

    @property
    def has_older_format(self) -> bool:
        return self.as_stored is not self._connection

    def index(self, cluster_id: int) -> Index:
        return self._indexes.setdefault(cluster_id, Index(self._connection, cluster_id))

    def damage(self, entry: FileEntry) -> str | None:
        return self.files.damage(entry)

    def content(self, entry: FileEntry) -> bytes:
        return self.files.content(entry)

    def require_intact(self, entries: Iterable[FileEntry]) -> None:
        """Checks the files that DuckDB is about to read. A transaction, such as a close, trusts no earlier check."""

        def require(entry: FileEntry) -> None:
            if not is_intact(path := self.local_path(entry), entry, afresh=isinstance(self, Transaction)):
                self.content(entry)
                raise LedgerError(f"The copy {path} was damaged. Check this host's disk, and run the command again.")

        new = sorted({entry for entry in entries if entry.path not in self._intact})
        is_little = isinstance(self.files, FolderFiles) and sum(entry.bytes for entry in new) < _THREADED_BYTES
        with ThreadPoolExecutor(_CHECKS_AT_ONCE) as threads:
            list((map if is_little else threads.map)(require, new))
        self._intact.update(entry.path for entry in new)

    def catalog_damage(self) -> list[str]:
        return self.as_stored.damage()


class Transaction(Snapshot):
    """A snapshot that can be changed. Only one is open on a ledger at a time."""

    def __init__(self, database: Database, session: Session, local_paths: LocalPaths) -> None:
        super().__init__(database, session, local_paths)
        self._is_shared = database.is_shared
        self._written: list[FileEntry] = []

    def put(
        self,
        kind: FileKind,
        cluster_id: int,
        interval: Interval,
        entries: int,
        content: memoryview,
        fingerprint: str = "",
    ) -> tuple[FileEntry, bool]:
        """Writes a file and lists it. Returns its entry, and whether it is new."""
        entry = self._to_list(entry_for(kind, cluster_id, interval, entries, content, fingerprint))
        is_new = self.catalog.add_file(entry)
        if fingerprint or self.damage(entry):
            if is_new:
                self._written.append(entry)
            self.files.write(entry.path, content)
        return entry, is_new

    def add(self, entry: FileEntry) -> tuple[FileEntry, bool]:
        """Lists a file that `Files.put` wrote. Returns it as it is listed, and whether it is new."""
        if self.files.size(entry.path) != entry.bytes:
            raise LedgerError(
                f"The file {entry.path} that a worker wrote is not in {self.files.location}. "
                "Check that every worker sees the same storage, and run the command again."
            )
        if entry.fingerprint:
            self._written.append(entry)
        if (listed := self._to_list(entry)).path != entry.path and self.damage(listed):
            self.files.write(listed.path, memoryview(self.content(entry)))
        return listed, self.catalog.add_file(listed)

    def _to_list(self, entry: FileEntry) -> FileEntry:
        """Returns the entry to list: that of equal evidence if there is any, and never a name that is being deleted."""
        if not entry.fingerprint and (same := self.catalog.same_evidence(entry)):
            return same
        if self._is_shared and self.state.get(_PENDING_DELETION, entry.path, float) is not None:
            return entry._replace(path=entry.path.replace(".parquet", f"-{secrets.token_hex(4)}.parquet"))
        return entry

    def _remove_written_files(self) -> None:
        """Removes the files of a failed transaction. Those that cannot safely go now are left to garbage collection."""
        with suppress(LedgerError, OSError):
            # Derived files go at once. Evidence is named by its content, so a worker or a later writer may be using it.
            for entry in self._written:
                if entry.fingerprint:
                    self.files.remove(entry.path)
            if self._written and not self._is_shared:
                with self._connection.alone(Lock.STAGING) as is_alone:
                    if is_alone:
                        for entry in self._written:
                            self.files.remove(entry.path)


class Store:
    """A ledger, in a folder or in PostgreSQL.

    A store can be pickled. The copy holds no secret, and reaches `files` without the catalog.
    """

    def __init__(self, location: Path | str, *, files: str | None = None, even_if_moved: bool = False) -> None:
        """`location` is a folder or a postgresql:// URL. `files` says where a new shared ledger will keep its files."""
        self._database: Database
        self.folder: Path | None = None
        """The ledger's folder, or None for a shared ledger."""
        if str(location).lstrip().startswith(("postgresql://", "postgres://")):
            with needing_extra("postgres", "A shared ledger"):
                from gpuledger.ledger.catalog.postgres import PostgresCatalog
            self._database = PostgresCatalog(str(location), files)
        elif re.match(r"\s*[A-Za-z][\w+]+:/|.*\b(password|dbname)=", str(location)):
            # What was given may hold a password, so it is not repeated.
            raise InputError("A ledger is a folder, or a URL given as text: postgresql://user@host:5432/database.")
        elif files is not None:
            raise InputError(f"--files is for a ledger in PostgreSQL. The folder {location} would keep its own files.")
        else:
            self.folder = Path(location).expanduser()
            self._database = SqliteCatalog(self.folder, even_if_moved)
        self.name = self._database.name
        """What messages call the ledger."""
        self._migrated_copy = VersionedCache[CatalogCopy]()

    @property
    def files(self) -> Files:
        return self._database.files

    def exists(self) -> bool:
        return self._database.exists()

    def is_writable(self) -> bool:
        return self._database.is_writable()

    @contextmanager
    def read(self) -> Iterator[Snapshot]:
        """Yields a snapshot. A ledger that does not exist yet reads as an empty one, and is not created."""
        with self._database.reading() as session, self.files.local_paths() as local_paths:
            if session.format_version() == FORMAT_VERSION:
                yield Snapshot(self._database, session, local_paths)
                return
            # Only a writer migrates, since that locks out the earlier release.
            copy = self._migrated_copy.get(version_of(session), lambda: CatalogCopy.of(session))
            with copy.connect() as migrated:
                yield Snapshot(self._database, migrated, local_paths, as_stored=session)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Waits for any other writer, and yields a transaction that is committed unless the block raises."""
        with self._database.writing() as session, self.files.local_paths() as local_paths:
            transaction = Transaction(self._database, session, local_paths)
            try:
                yield transaction
            except BaseException:
                transaction._remove_written_files()
                raise

    @contextmanager
    def as_one_write(self) -> Iterator["Store"]:
        """Yields a store all of whose reads and writes are one transaction, committed unless the block raises."""
        with self.write() as transaction:
            yield _StoreInTransaction(self, transaction)

    @contextmanager
    def receive(self) -> Iterator[Transaction]:
        """Makes a new ledger of what the block writes. It refuses a location that already has a ledger."""
        with self._database.receiving() as session, self.files.local_paths() as local_paths:
            yield Transaction(self._database, session, local_paths)

    def beside_writers(self) -> AbstractContextManager[Sql]:
        """Opens the table of the service's sessions, without waiting for the writer's lock."""
        return self._database.beside_writers()

    def schedule_lease(self) -> Lease:
        return self._database.lease()

    def staging(self) -> AbstractContextManager[None]:
        """Takes the staging lock. While anyone holds it, no file is removed, whether not yet listed or superseded."""
        return self._database.staging()

    def collect_garbage(self) -> None:
        """Removes superseded files, and those of a killed writer. If anyone is at work, it leaves them for a later
        call.
        """
        with self._database.writing() as session, session.alone(Lock.STAGING) as nobody_stages:
            # Readers that come after this instant see only listed files, so the lock need not be held.
            with session.alone(Lock.READERS) as nobody_reads:
                if not (nobody_stages and nobody_reads):
                    return
            self._database.require_own_files()
            # The catalog is asked after the files are found, since its answer shows that the locks were held until
            # then.
            unlisted = set(self.files.paths()) - {entry.path for entry in Catalog(session).files()}
            with (
                _mark_pending_deletion(session, unlisted)
                if self._database.is_shared
                else nullcontext(unlisted) as paths
            ):
                for path in paths:
                    self.files.remove(path)


class _StoreInTransaction(Store):
    """A store that is held to one open transaction. Its readers see what its writers have done so far."""

    def __init__(self, store: Store, transaction: Transaction) -> None:
        self._database, self.folder, self.name = store._database, store.folder, store.name
        self._transaction = transaction

    @contextmanager
    def read(self) -> Iterator[Snapshot]:
        yield Snapshot(self._database, self._transaction._connection, self._transaction.local_path)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        yield self._transaction

    def collect_garbage(self) -> None:
        """Leaves the files for a later call, since the transaction may yet be rolled back."""


@contextmanager
def _mark_pending_deletion(session: Session, unlisted: set[str]) -> Iterator[set[str]]:
    """Commits the names of the files to remove, yields them, and frees the names at the end.

    A process that has lost its locks goes on removing files, so no writer may use those names meanwhile.
    """
    state, now = State(session), time.time()
    earlier = state.all(_PENDING_DELETION, float)
    paths = {path for path in (*unlisted, *earlier) if now - earlier.get(path, 0) > _PENDING_DELETION_SECONDS}
    for path in paths:
        state.put(_PENDING_DELETION, path, now)
    session.commit_so_far()
    yield paths & unlisted
    for path in paths:
        state.remove(_PENDING_DELETION, path)
