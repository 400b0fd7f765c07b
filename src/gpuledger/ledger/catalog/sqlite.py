"""The catalog of a ledger that is one folder: SQLite in WAL mode, and locks that end with their process."""

import fcntl
import os
import shutil
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from gpuledger.core.errors import LedgerError
from gpuledger.ledger.catalog.migrations import (
    require_known,
)
from gpuledger.ledger.catalog.protocol import Lock, Session, Sql
from gpuledger.ledger.catalog.schema import APPLICATION_ID, SESSIONS_TABLE
from gpuledger.ledger.catalog.sqlite_copy import CatalogCopy, VersionedCache
from gpuledger.ledger.catalog.sqlite_session import SqliteSession, connect, hold_lock, new_catalog
from gpuledger.ledger.storage.folder import (
    CATALOG_FILE,
    OWNER_FILE,
    FolderFiles,
    explain_errors,
    no_space,
    sync,
    write_durably,
)

MOVED_FILE = "MOVED"
BACKUP_FILE = "BACKUP"
_ARRIVING = f"{CATALOG_FILE}.arriving"
_COPY_ATTEMPTS = 20
_SESSIONS_LOCK = threading.Lock()


class SqliteCatalog:
    """The `Database` of a ledger in a folder."""

    is_shared = False

    def __init__(self, folder: Path, even_if_moved: bool = False, files: FolderFiles | None = None) -> None:
        self.name = str(folder)
        self.files = files or FolderFiles(folder)
        self._readable_copy = VersionedCache[CatalogCopy | None]()
        self.folder = self.files.folder
        self._even_if_moved = even_if_moved
        self._sessions: sqlite3.Connection | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": None}

    def exists(self) -> bool:
        """Returns whether the folder holds a ledger. It raises for a folder that must not be used as one."""
        with self._explain_errors():
            if self.folder.exists() and not self.folder.is_dir():
                raise LedgerError(f"{self.name} is a file, and a ledger is a folder. Check --ledger.")
            if not self._even_if_moved and (note := self.files.read(MOVED_FILE)) is not None:
                first_line = note.decode(errors="replace").partition("\n")[0]
                raise LedgerError(f"The ledger in {self.name} is no longer in use. {first_line}")
            if (self.folder / BACKUP_FILE).is_file():
                raise LedgerError(f"{self.name} is a backup. Make a ledger of it elsewhere with `gpuledger restore`.")
            if (self.folder / CATALOG_FILE).exists():
                return True
            if (self.folder / OWNER_FILE).exists():
                raise LedgerError(f"{self.name} holds a shared ledger's files. Give --ledger its postgresql:// URL.")
            if (self.folder / _ARRIVING).exists():
                raise LedgerError(f"The ledger in {self.name} has not fully arrived. Repeat the command that began it.")
            # A new catalog would list none of these files, and the next garbage collection would remove them.
            if any(self.files.paths()) and not (self.folder / CATALOG_FILE).exists():
                raise LedgerError(f"{self.name} has ledger files but no {CATALOG_FILE}. Restore it from a backup.")
            return (self.folder / CATALOG_FILE).exists()

    def is_writable(self) -> bool:
        return all(os.access(path, os.W_OK) for path in (self.folder, self.folder / CATALOG_FILE))

    @contextmanager
    def reading(self) -> Iterator[Session]:
        """Opens a transaction for reading.

        A ledger that does not exist yet reads as an empty one, and is not created.
        """
        if not self.exists():
            with closing(sqlite3.connect(":memory:", factory=SqliteSession)) as session:
                session.executescript(new_catalog())
                yield session
            return
        opening = self._connect if self.is_writable() else self._connect_read_only
        with self._explain_errors(), hold_lock(self.folder, Lock.READERS, fcntl.LOCK_SH), opening() as session:
            if not session.in_transaction:
                session.execute("BEGIN")
            yield session

    @contextmanager
    def writing(self) -> Iterator[Session]:
        with self._explain_errors():
            if not self.exists():
                self.folder.mkdir(parents=True, exist_ok=True)
            with hold_lock(self.folder, Lock.WRITER, fcntl.LOCK_EX):
                if not self.exists():
                    self._create()
                with self._connect() as session:
                    session.execute("BEGIN IMMEDIATE")
                    session.migrate()
                    yield session
                    session.execute("COMMIT")

    @contextmanager
    def staging(self) -> Iterator[None]:
        # The catalog is created first, since files without one would look like a ledger that has lost its catalog.
        with self.reading() if self.exists() else self.writing():
            pass
        with ExitStack() as stack:
            with self._explain_errors():
                stack.enter_context(hold_lock(self.folder, Lock.STAGING, fcntl.LOCK_SH))
            yield

    @contextmanager
    def receiving(self) -> Iterator[Session]:
        arriving = self.folder / _ARRIVING
        with self._explain_errors():
            self._require_free()
            self.folder.mkdir(parents=True, exist_ok=True)
            with hold_lock(self.folder, Lock.WRITER, fcntl.LOCK_EX):
                self._require_free()
                arriving.write_bytes(b"")
                sync(self.folder)
                with connect(arriving, self.folder) as session:
                    session.executescript(
                        f"PRAGMA journal_mode = OFF; PRAGMA foreign_keys = ON; {new_catalog()}; BEGIN"
                    )
                    yield session
                    session.execute("COMMIT")
                sync(arriving)
                # The log of a catalog that was once here would be played into this one.
                for ending in ("-wal", "-shm"):
                    self.files.remove(CATALOG_FILE + ending)
                arriving.replace(self.folder / CATALOG_FILE)
                sync(self.folder)

    @contextmanager
    def beside_writers(self) -> Iterator[Sql]:
        """Yields the table of sessions, which is in memory since only one process serves a folder."""
        with _SESSIONS_LOCK:
            if self._sessions is None:
                self._sessions = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
                self._sessions.executescript(SESSIONS_TABLE)
                weakref.finalize(self, self._sessions.close)
            yield self._sessions

    def lease(self) -> "_Lease":
        return _Lease(self)

    def require_own_files(self) -> None:
        """Checks nothing, since the files are in the catalog's own folder."""

    def _require_free(self) -> None:
        is_resumed = (self.folder / _ARRIVING).exists() and not (self.folder / CATALOG_FILE).exists()
        if not is_resumed and self.exists():
            raise LedgerError(f"{self.name} holds a ledger already, and was not touched. Name another folder.")

    def _create(self) -> None:
        for left_by_a_kill in self.folder.glob(f"{CATALOG_FILE}.*.part"):
            left_by_a_kill.unlink()
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.executescript(new_catalog())
            write_durably(self.folder / CATALOG_FILE, memoryview(connection.serialize()))

    @contextmanager
    def _connect(self) -> Iterator[SqliteSession]:
        with connect(self.folder / CATALOG_FILE, self.folder) as session:
            self._require_own_format(session)
            if session.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
                # SQLite does not wait for this lock. If this opener cannot have it, the next will.
                with suppress(sqlite3.OperationalError):
                    session.execute("PRAGMA journal_mode = WAL")
            # A month's workloads are read in the order of an index. With the usual 2 MB, each page is read many times.
            session.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA cache_size = -16000")
            yield session

    @contextmanager
    def _connect_read_only(self) -> Iterator[SqliteSession]:
        """Reads the catalog in place if a writer has left its shared-memory file, and otherwise reads a copy."""
        for _ in range(_COPY_ATTEMPTS):
            with ExitStack() as stack:
                session = self._begin_in_place(stack)
                if not session and (copy := self._readable_copy.get(self._file_versions(), self._copy_files)):
                    session = stack.enter_context(copy.connect())
                if session:
                    self._require_own_format(session)
                    yield session
                    return
            time.sleep(0.1)
        raise LedgerError(f"The catalog in {self.name} kept changing while it was copied. Run the command again.")

    def _begin_in_place(self, stack: ExitStack) -> SqliteSession | None:
        # SQLite would make these files if it could, and they would then not belong to the ledger's owner.
        if not (self.folder / f"{CATALOG_FILE}-shm").exists():
            return None
        try:
            session = stack.enter_context(connect(self.folder / CATALOG_FILE, self.folder, "mode=ro"))
            session.execute("BEGIN")
            session.execute("SELECT count(*) FROM clusters").fetchall()
        except sqlite3.OperationalError:
            return None
        return session

    def _copy_files(self) -> CatalogCopy | None:
        """Copies the catalog's files, or returns None if a writer changed them meanwhile."""
        before, copy = self._file_versions(), CatalogCopy()
        with suppress(FileNotFoundError):
            for name in before:
                shutil.copyfile(self.folder / name, copy.folder / name)
        return copy if self._file_versions() == before else None

    def _file_versions(self) -> dict[str, tuple[int, ...]]:
        versions: dict[str, tuple[int, ...]] = {}
        for name in (CATALOG_FILE, f"{CATALOG_FILE}-wal"):
            with suppress(FileNotFoundError):
                status = (self.folder / name).stat()
                versions[name] = status.st_ino, status.st_size, status.st_mtime_ns
        return versions

    def _require_own_format(self, session: SqliteSession) -> None:
        if session.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise LedgerError(
                f"{self.folder / CATALOG_FILE} is not a gpuledger catalog. Check --ledger, or restore it."
            )
        require_known(session.format_version(), self.name)

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            with explain_errors(self.name):
                yield
        except sqlite3.DatabaseError as error:
            if isinstance(error, sqlite3.ProgrammingError | sqlite3.IntegrityError):
                raise
            if "full" in str(error):
                raise LedgerError(no_space(self.name)) from None
            if "readonly" in str(error):
                raise LedgerError(
                    f"The ledger in {self.name} is read-only for this user, and was not changed. "
                    "Run the command as its owner, and check that its disk is mounted for writing."
                ) from None
            raise LedgerError(
                f"Cannot use the catalog in {self.name}: {error}. Check the disk's free space and the folder's "
                "permissions; if the catalog is damaged, restore it from a backup."
            ) from None


class _Lease:
    def __init__(self, database: SqliteCatalog) -> None:
        self._database = database
        self._held: ExitStack | None = None

    def hold(self) -> bool:
        if self._held is None:
            folder, stack = self._database.folder, ExitStack()
            try:
                if not self._database.exists():
                    folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(hold_lock(folder, Lock.SCHEDULE, fcntl.LOCK_EX | fcntl.LOCK_NB))
            except BlockingIOError:
                return False
            except OSError as error:
                raise LedgerError(f"Cannot run the schedule in {folder}: {error.strerror}. Check its rights.") from None
            self._held = stack
        return True

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            held.close()
