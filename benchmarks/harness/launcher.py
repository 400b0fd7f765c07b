"""Runs a command, and prints its wall seconds, its CPU seconds and its peak resident bytes, its workers included.

A process inherits the memory peak of the one that starts it, so commands are started from this small script.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

_LOOK_EVERY_SECONDS = 0.05


def _watch(root: int, peaks: list[int]) -> None:
    """Libraries count once for each process, so the sum is a little high. Without /proc there is only the largest."""
    family, strangers = {root}, set[int]()
    while Path("/proc/self/stat").exists():
        pages = 0
        for pid in sorted({int(name) for name in os.listdir("/proc") if name.isdecimal()} - strangers):  # noqa: PTH208
            with suppress(OSError, IndexError):
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                (family if pid in family or int(fields[1]) in family else strangers).add(pid)
                # Until it has started its program, a child shows its parent's memory.
                is_own = pid == root or _command(pid) != _command(int(fields[1]))
                pages += int(fields[21]) if pid in family and is_own else 0
        peaks[0] = max(peaks[0], pages * os.sysconf("SC_PAGE_SIZE"))
        time.sleep(_LOOK_EVERY_SECONDS)


def _command(pid: int) -> bytes:
    return Path(f"/proc/{pid}/cmdline").read_bytes()


if __name__ == "__main__":
    quiet, peaks = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)], [0]
    started = time.perf_counter()
    child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
    threading.Thread(target=_watch, args=(child, peaks), daemon=True).start()
    _, status, usage = os.wait4(child, 0)
    largest = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, max(largest, peaks[0]))
    sys.exit(os.waitstatus_to_exitcode(status))
