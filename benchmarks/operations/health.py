"""`gpuledger health` beside GCM's `health_checks check-nvidia-smi`, on 8 sound stand-in GPUs, from start to exit.

The cards are Ampere's, which in the stand-in have both retired pages and remapped rows, so that every check has work.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.bench import Bench
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Row, at_most, ratio, seconds
from benchmarks.operations.agent import install_gcm
from tests.agent.stand_in import Driver, compile_library

_GPUS = 8
TITLE = f"the passive checks of {_GPUS} stand-in GPUs"
# These are our checks that GCM's command has too, each with GCM's names for it.
_SHARED = {
    "gpu_count": ["gpu_num"],
    "ecc": ["ecc_uncorrected_volatile_total", "ecc_corrected_volatile_total"],
    "remapped_rows": ["row_remap"],
    "retired_pages": ["gpu_retired_pages"],
    "temperature": ["gpu_temperature"],
    "processes": ["running_procs"],
}
_KERNEL_LOG_LINES = 5000
_CRITICAL = 2


class _Time(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


def measure(bench: Bench) -> list[Row]:
    gcm = install_gcm().with_name("health_checks")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        driver = Driver(compile_library(folder), folder / "driver", _GPUS)
        for card in driver.cards:
            card.ampere = 1
        (folder / "health.toml").write_text(f"gpus = {_GPUS}\n")
        lines = (f"6,{number},{number},-;eth0: link becomes ready\n" for number in range(_KERNEL_LOG_LINES))
        (folder / "kmsg").write_text("".join(lines))
        (folder / "sys/class").mkdir(parents=True)
        everything = [sys.executable, "-m", "gpuledger", "health", f"--health-config={folder}/health.toml"]
        everything += [f"--kernel-log={folder}/kmsg", f"--sysfs={folder}/sys", f"--state-dir={folder}/state"]
        theirs = [gcm, f"--config={os.devnull}", "check-nvidia-smi", "lab", "app", f"--log-folder={folder}"]
        theirs += ["--gpu_temperature_threshold=87", *(f"-c{one}" for names in _SHARED.values() for one in names)]
        commands = {"the same checks": [*everything, "--only", ",".join(_SHARED)], "all": everything, "GCM": theirs}
        run = partial(_time, driver.environment | {"PATH": os.environ["PATH"]})
        # Each must first find a planted fault, which also warms the caches.
        driver.cards[-1].uncorrected = 1
        for command in commands.values():
            run(command, _CRITICAL)
        driver.cards[-1].uncorrected = 0
        times = bench.interleaved({name: partial(run, command, 0) for name, command in commands.items()})
    (same, same_cpu), (every, _), (peer, peer_cpu) = (zip(*own, strict=True) for own in times)
    return [
        Row("`gpuledger health`, with the same checks", seconds(same)),
        Row(f"`gpuledger health`, with all checks and a log of {_KERNEL_LOG_LINES:,} lines", seconds(every)),
        Row("`health_checks check-nvidia-smi`", seconds(peer)),
        at_most("Time / GCM's", ratio(same, peer), 0.5),
        at_most("CPU / GCM's", ratio(same_cpu, peer_cpu), 0.5),
    ]


def _time(environment: dict[str, str], command: list[Path | str], status: int) -> _Time:
    started, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    ended, after = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != status:
        raise BenchmarkError(f"{command[0]} exited with {done.returncode}, not {status}:\n{done.stdout}{done.stderr}")
    return _Time(ended - started, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
