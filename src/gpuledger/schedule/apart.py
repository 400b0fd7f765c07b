"""Runs the schedule's heavy work in a process of its own and at a low priority, so that requests go ahead of it.

A thread would not do. It shares the interpreter's lock with the requests, and at a low priority would hold it longer.
A stop kills the process, which like any killed writer leaves the ledger as it was after its last commit.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from gpuledger.core.errors import GpuLedgerError
from gpuledger.core.progress import quietly
from gpuledger.ledger.catalog.revision import revision_of
from gpuledger.ledger.store import Store
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.workers import Workers
from gpuledger.pipeline.workers.local import can_start_processes
from gpuledger.schedule.context import StopSignal, TaskContext, WorkContext
from gpuledger.schedule.tasks import log_fault

T = TypeVar("T")
# Beside one busy thread of the service, the process still gets a tenth of a core.
_NICENESS = 10


@dataclass(frozen=True, repr=False)
class _Errand(Generic[T]):
    """Some work, with all that another process needs to do it."""

    work: Callable[[WorkContext], T]
    location: str
    settings: Settings
    folder: Path
    clock: Callable[[], int]


def run_apart(context: TaskContext, work: Callable[[WorkContext], T]) -> T:
    """Does the work, which must be picklable. A small ledger's is done here, since it is not worth a process."""
    if not _is_worth_a_process(context):
        return work(context)
    with Workers(check=context.stop_signal.check) as workers:
        workers.start_background_process(_NICENESS)
        return workers.run(_run, _Errand(work, context.location, context.settings, context.folder, context.clock))


def _is_worth_a_process(context: TaskContext) -> bool:
    if context.apart_from_rows is None or not can_start_processes(os.environ.get("GPULEDGER_WORKERS")):
        return False
    with context.store.read() as snapshot:
        return revision_of(snapshot).usage_rows >= context.apart_from_rows


def _run(errand: _Errand[T]) -> T:
    context = WorkContext(Store(errand.location), errand.settings, errand.folder, errand.clock, quietly, StopSignal())
    try:
        return errand.work(context)
    except GpuLedgerError:
        raise
    except Exception as error:  # noqa: BLE001 - Only this process knows where the fault was.
        raise GpuLedgerError(log_fault(error)) from None
