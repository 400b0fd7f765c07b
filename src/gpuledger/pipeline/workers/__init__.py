"""Runs tasks in this process, in local processes if the work pays for starting them, or on a Dask cluster.

A task is a function of one value. It never uses the catalog, and may run twice, so a lost worker costs a retry.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from itertools import chain, islice
from typing import Self, TypeVar

from gpuledger.core.errors import LedgerError
from gpuledger.pipeline.workers import protocol
from gpuledger.pipeline.workers.local import LocalProcesses, processes_allowed
from gpuledger.pipeline.workers.protocol import Pool

Task = TypeVar("Task")
Result = TypeVar("Result")

# A process takes half a second to start, and this many samples take several seconds to read or to meter.
_SAMPLES_WORTH_PROCESSES = 4_000_000
_CHECK_EVERY_SECONDS = 0.25


class Workers:
    """Runs tasks for any number of threads. Outside a `with` block, it runs every task in the calling thread."""

    def __init__(self, scheduler: str | None = None, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called during every wait, and raises to give up."""
        self._scheduler, self._check = scheduler, check
        self._pool: Pool | None = None
        self._is_open = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        if self._scheduler is not None:
            from gpuledger.pipeline.workers.dask import DaskCluster

            self._pool = DaskCluster(self._scheduler)
        self._is_open = True
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_open = False
        if self._pool:
            self._pool.close()

    @property
    def count(self) -> int:
        """How many tasks can run at once on workers. It is 0 while tasks run in this process."""
        return self._pool.count if self._pool else 0

    def expect(self, samples: float) -> None:
        """Starts local processes, if work on so many samples pays for them."""
        with self._lock:
            if self._is_open and not self._pool and samples >= _SAMPLES_WORTH_PROCESSES:
                count = processes_allowed(os.environ.get("GPULEDGER_WORKERS"))
                self._pool = LocalProcesses(count) if count else None

    def start_background_process(self, niceness: int) -> None:
        """Has all tasks run in one local process of a lower priority, however little work they are."""
        self._pool = LocalProcesses(1, niceness)

    def run(self, function: Callable[[Task], Result], task: Task) -> Result:
        return next(self._spread(self._pool, function, [task])) if self._pool else function(task)

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """Yields the results in order. It runs only a few tasks ahead, so memory does not grow with their number."""
        if not (pool := self._pool):
            return map(function, tasks)
        first = list(islice(tasks := iter(tasks), 2))
        # This process would only wait for a single task, and local workers have the next windows to fetch.
        if len(first) < 2 and self._scheduler is None:
            return map(function, first)
        return self._spread(pool, function, chain(first, tasks))

    def _spread(self, pool: Pool, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        running: deque[tuple[Task, Future[bytes]]] = deque()
        for task in tasks:
            running.append((task, pool.executor.submit(pool.runner, protocol.pack_task(function, task))))
            while running and (len(running) > 2 * pool.count or running[0][1].done()):
                yield self._result(pool, function, *running.popleft())
        while running:
            yield self._result(pool, function, *running.popleft())

    def _result(self, pool: Pool, function: Callable[[Task], Result], task: Task, future: Future[bytes]) -> Result:
        while not wait([future], _CHECK_EVERY_SECONDS).done and not future.cancelled():
            if not self._is_open:
                raise CancelledError
            self._check()
            pool.watch()
        try:
            result: Result = protocol.unpack_result(pool.reply(future))
        except LedgerError as error:
            if self._scheduler is None:
                raise
            # If the files themselves are at fault, this fails too, and says so.
            function(task)
            raise LedgerError(
                f"A Dask worker cannot use the ledger's files, though this machine can: {str(error).split('. ')[0]}. "
                "Give every worker the same storage: the same folder at the same path, or the bucket's credentials."
            ) from None
        return result
