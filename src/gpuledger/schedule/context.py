"""What every task of the schedule works with: the ledger, the secrets in the settings, and the stop signal."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from gpuledger.core.connection import Connection
from gpuledger.core.period import Period
from gpuledger.core.progress import Progress
from gpuledger.ledger.catalog.protocol import Lease
from gpuledger.ledger.store import Store
from gpuledger.model.results.exports import ExportResult
from gpuledger.model.results.inference import InferenceReport
from gpuledger.model.results.reconciliation import Reconciliation
from gpuledger.model.results.statements import Statement
from gpuledger.model.results.usage import BudgetReport, Report
from gpuledger.model.results.waste import WasteReport
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.schedule import Access, Mail
from gpuledger.schedule.delivery import MailServer
from gpuledger.sources.access import connection_for, path_in, read_secret


class Questions(Protocol):
    """The part of the public API that tasks call. It is a protocol, since this package may not import the API."""

    def report(self, period: Period) -> Report: ...
    def reconcile(self, period: Period) -> Reconciliation: ...
    def budget(self, month: str) -> BudgetReport: ...
    def waste(self, period: Period) -> WasteReport: ...
    def inference(self, period: Period) -> InferenceReport: ...
    def statement(self, month: str) -> Statement: ...
    def export(self, kind: str) -> ExportResult: ...


class Stopped(BaseException):
    """Unwinds a task, and with it any open transaction, when the schedule stops. It is not a failure."""


class StopSignal:
    """Tells every thread of the schedule to stop, and closes the connections that they wait on."""

    def __init__(self) -> None:
        self.event = threading.Event()
        self._lock = threading.Lock()
        self._closers: list[Callable[[], None]] = []
        self._blocked = set[threading.Thread]()

    def set(self) -> None:
        with self._lock:
            self.event.set()
            closers = list(self._closers)
        for close in closers:
            close()

    def check(self, task: str = "", finished: float = 0.0) -> None:
        """Raises Stopped once the signal is set. It takes a Progress's arguments, so long work calls it as it goes."""
        if self.event.is_set():
            raise Stopped

    @contextmanager
    def closing_on_stop(self, close: Callable[[], None]) -> Iterator[None]:
        """Calls `close` when the block ends, and also when the signal is set during the block."""
        with self._lock:
            self._closers.append(close)
        try:
            self.check()
            yield
        finally:
            with self._lock:
                self._closers.remove(close)
            close()

    @contextmanager
    def blocking(self) -> Iterator[None]:
        """Marks a call that cannot be interrupted and changes nothing. A stop does not wait for a thread in such a
        call.
        """
        self._blocked.add(threading.current_thread())
        try:
            yield
        finally:
            self._blocked.discard(threading.current_thread())
            self.check()

    def is_blocked(self, thread: threading.Thread) -> bool:
        return thread in self._blocked


@dataclass(frozen=True)
class WorkContext:
    """What the work of a task needs, which is all that it has when it runs in another process."""

    store: Store
    settings: Settings
    folder: Path
    """The folder of the settings file. Relative paths in the settings start there."""
    clock: Callable[[], int]
    progress: Progress
    """Reports progress, and raises Stopped once the stop signal is set."""
    stop_signal: StopSignal

    def path(self, name: str) -> Path:
        return path_in(self.folder, name)

    def secret(self, file: str | None, variable: str | None) -> str | None:
        """Returns the secret in a file or variable. It is read at each use, so a new secret needs no restart."""
        return read_secret(self.folder, file, variable)

    def connection(self, access: Access, timeout_seconds: float) -> Connection:
        return connection_for(access, self.folder, timeout_seconds)


@dataclass(frozen=True)
class TaskContext(WorkContext):
    """What all tasks of one runner share."""

    questions: Questions
    save_settings: Callable[[], None]
    """Stores the settings in the ledger. It is called after each task, since a task may be what creates the ledger."""
    lease: Lease
    """The lock whose holder runs the schedule."""
    reread_settings: Callable[[], Settings]
    """Returns the settings as their file has them now, or raises an InputError."""
    location: str = field(repr=False)
    """The ledger's folder or URL, with any password."""
    apart_from_rows: int | None
    """From this many usage rows on, heavy work runs in another process. It is None where nobody waits for pages."""


def open_mail_server(mail: Mail, folder: Path) -> MailServer:
    """Returns the mail server with its password read. Relative paths start in `folder`."""
    password = read_secret(folder, mail.password_file, mail.password_env)
    return MailServer(mail, password, str(path_in(folder, mail.ca_file)) if mail.ca_file else None)


def number_repeats(names: Iterable[str]) -> list[str]:
    """Returns the names made unique: a second "a" becomes "a 2"."""
    unique: dict[str, None] = {}
    for name in names:
        own, number = name, 1
        while own in unique:
            number += 1
            own = f"{name} {number}"
        unique[own] = None
    return list(unique)
