"""Process-wide settings that suit this work. The Python API leaves them to the program that calls it."""

import ctypes
import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

# Parameters of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
# A worker's ordinary tasks fit in this, and are quicker if each finds the last one's memory.
_BYTES_WORTH_KEEPING = 450 * 2**20


def memory_bytes() -> int:
    """Returns the machine's memory, or the container's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    # With no limit, this file is missing or says "max".
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def tune_service() -> None:
    """Tunes the interpreter for the web service. Call it once all modules are imported."""
    # The service collects garbage after its queries, which need not look at the modules each time.
    gc.freeze()
    # Rendering a page releases the GIL hundreds of times. Beside a long query, each would cost it 5 ms.
    sys.setswitchinterval(0.0005)


def tune_process() -> None:
    """Tunes memory allocation and threads for ingests. Call it before NumPy and PyArrow are imported."""
    # No linear algebra is done here, and OpenBLAS would start a thread for every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # httpx would import its own command line, and with it much of Rich and Pygments. It does without if that fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # An ingest makes millions of small objects, and few cycles.
    gc.set_threshold(200_000, 20, 20)
    # All threads and libraries share one heap, so that the next window of an ingest reuses what the last one freed.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_ARENA_MAX, 1)
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_TRIM_THRESHOLD, 256 * 2**20)


def release_free_memory() -> None:
    """Gives the heap's free pages back to the system, if the process has grown large."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        # A chroot may have no /proc.
        with suppress(OSError):
            resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
            if resident_pages * os.sysconf("SC_PAGE_SIZE") > _BYTES_WORTH_KEEPING:
                malloc_trim(0)
