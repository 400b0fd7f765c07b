"""Worker processes on this machine.

The standard library's pool would run the caller's `__main__` again, break as a whole when one process dies, and
outlive a parent that is killed. So each thread of an executor hands its tasks to a fresh interpreter of its own.
"""

import math
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from gpuledger.core.errors import GpuLedgerError, InputError
from gpuledger.core.process import memory_bytes, release_free_memory, tune_process
from gpuledger.pipeline.workers import protocol
from gpuledger.pipeline.workers.protocol import Pool

# Each one also sends queries, and Prometheus runs 20 at once for all of its users.
_MOST_BY_DEFAULT = 16
_BYTES_A_PROCESS = 750 * 2**20
_ATTEMPTS = 3
_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def processes_allowed(given: str | None) -> int:
    """Returns how many workers to start: the `given` number, or one for each core within a container's limits.

    Where there is room for only one worker it returns 0, since the tasks are then better run in this process.
    """
    if given:
        if not (given.isascii() and given.isdecimal() and len(given) < 4):
            raise InputError(f"GPULEDGER_WORKERS is {given[:20]!r}. Give a number of processes, or 0 for none.")
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [cores, _MOST_BY_DEFAULT, memory_bytes() // _BYTES_A_PROCESS - 1]
    # With no limit, this file is missing or says "max".
    with suppress(OSError, ValueError):
        quota, period = map(int, _CPU_LIMIT.read_text().split())
        limits.append(math.ceil(quota / period))
    return min(limits) if min(limits) > 1 and can_start_processes(given) else 0


def can_start_processes(given: str | None) -> bool:
    """Returns whether any work may go to another process. An embedded interpreter has no Python as its executable."""
    return processes_allowed(given) > 0 if given else Path(sys.executable or "").name.lower().startswith("python")


class LocalProcesses(Pool):
    def __init__(self, count: int, niceness: int = 0) -> None:
        """`niceness` is added to this process's own, and is passed on to any process that a worker starts."""
        self.count, self.runner, self._niceness = count, self._run, niceness
        self.executor = ThreadPoolExecutor(count, thread_name_prefix="worker")
        self._processes: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for process, _ in self._processes.values():
                process.kill()
        self.executor.shutdown(cancel_futures=True)
        for thread in list(self._processes):
            self._reap(thread)

    def _run(self, message: bytes) -> bytes:
        thread = threading.get_ident()
        for _ in range(_ATTEMPTS):
            with self._lock:
                if self._is_closed:
                    raise CancelledError
                if thread not in self._processes:
                    self._processes[thread] = _start_process(self._niceness)
                _, connection = self._processes[thread]
            with suppress(EOFError, OSError):
                connection.send_bytes(message)
                return connection.recv_bytes()
            status = self._reap(thread)
        ended = f"by signal {-status}" if status < 0 else f"with status {status}"
        raise GpuLedgerError(
            f"A worker process ended {_ATTEMPTS} times on one task, last {ended}. If memory ran out, set "
            f"GPULEDGER_WORKERS to less than {self.count}; with 0, all work is done in this process."
        )

    def _reap(self, thread: int) -> int:
        """Ends a thread's worker process, and returns the process's exit status."""
        with self._lock:
            process, connection = self._processes.pop(thread)
        with process, connection:
            process.kill()
        return process.returncode


def _start_process(niceness: int) -> tuple[subprocess.Popen[bytes], Connection]:
    try:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # The priority is lowered first, since the imports are much of a short task's work.
            program = f"import os; os.nice({niceness}); import {__name__} as local; local.serve({theirs.fileno()})"
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                # Ctrl-C is for the parent, which then ends its workers.
                process_group=0,
            )
            ours.setblocking(True)
            return process, Connection(ours.detach())
    except OSError as error:
        raise GpuLedgerError(
            f"Cannot start a worker process: {error.strerror}. Set GPULEDGER_WORKERS=0 to do all work in this one."
        ) from None


def serve(descriptor: int) -> None:
    """Runs the tasks that come over a socket until it closes. This is the main function of a worker process."""
    tune_process()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.set_blocking(descriptor, True)
    with suppress(EOFError, ConnectionError), Connection(descriptor) as connection:
        while True:
            connection.send_bytes(protocol.run(connection.recv_bytes()))
            release_free_memory()


def _end_with_parent() -> None:
    """Exits when standard input closes. The parent never writes to that pipe, which closes however the parent ends."""
    os.read(0, 1)
    os._exit(0)
