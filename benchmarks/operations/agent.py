"""The node agent beside `gcm nvml_monitor`, on 8 busy stand-in GPUs with a Slurm job's process on each.

Both run at the same time, with the stdout sink, a sample every 10 s and windows of 60 s that follow each other. CPU is
counted from the end of the first window, so that starting up is left out, and includes children. The agent also runs
its health checks in each window, on this machine's own kernel log and sysfs.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import CACHE
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.progress import say
from benchmarks.harness.table import Row, at_most, ratio
from tests.agent.stand_in import Driver, compile_library

_GPUS, _WINDOWS, _WINDOW_SECONDS, _UTILIZATION = 8, 3, 60, 87
TITLE = f"{_GPUS} busy stand-in GPUs with Slurm jobs, {_WINDOWS} windows of {_WINDOW_SECONDS} s, to stdout"
# GCM fails on import with a newer OpenTelemetry, and brings an older binding under the same module name.
_GCM = ("gpucm==0.0.2", "opentelemetry-sdk==1.39.1", "opentelemetry-exporter-otlp==1.39.1")
_FLAGS = (
    "--sink=stdout",
    "--collect-interval=10",
    f"--push-interval={_WINDOW_SECONDS}",
    f"--interval={_WINDOW_SECONDS}",
)


class _Cost(NamedTuple):
    core_percent: float
    peak_mib: float


def measure(bench: Bench) -> list[Row]:
    if missing := [program for program in ("gcc", "sudo", "free") if not shutil.which(program)]:
        raise BenchmarkError(f"{missing[0]} is not installed. The stand-in needs gcc, and GCM needs sudo and free.")
    gcm = install_gcm()
    with tempfile.TemporaryDirectory() as name, _busy_node(folder := Path(name)) as environment:
        ours = [Path(sys.executable).with_name("gpuledger"), "agent", *_FLAGS, "--kubelet-socket=none", "--no-squeue"]
        ours += [f"--job-mapping-dir={folder / 'mapping'}", f"--config={os.devnull}"]
        ours += [f"--state-dir={folder / 'state'}", f"--health-config={os.devnull}"]
        theirs = [gcm, f"--config={os.devnull}", "nvml_monitor", *_FLAGS, f"--log-folder={folder}"]
        rounds = []
        for number in range(bench.repeat):
            say(f"Round {number + 1} of {bench.repeat}: both agents, for {_WINDOWS + 1} minutes")
            with ThreadPoolExecutor(2) as pool:
                rounds.append(list(pool.map(lambda command: _cost(command, environment), (ours, theirs))))
    cpu, memory = ([[costs[side][part] for costs in rounds] for side in (0, 1)] for part in (0, 1))
    return [
        Row("CPU of `gpuledger agent`", f"{median(cpu[0]):.3f}% of a core"),
        Row("CPU of `gcm nvml_monitor`", f"{median(cpu[1]):.3f}% of a core"),
        at_most("CPU / GCM's", ratio(*cpu), 0.25),
        Row("Peak memory of `gpuledger agent`", f"{median(memory[0]):.0f} MiB"),
        Row("Peak memory of `gcm nvml_monitor`", f"{median(memory[1]):.0f} MiB"),
        at_most("Memory / GCM's", ratio(*memory), 1),
    ]


def install_gcm() -> Path:
    home = CACHE / "gcm"
    marker = home / "installed"
    if not marker.exists() or marker.read_text() != " ".join(_GCM):
        say("Installing GCM, once")
        for command in ([sys.executable, "-m", "venv", "--clear", home], [home / "bin/pip", "install", "-q", *_GCM]):
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise BenchmarkError(f"Cannot install GCM:\n{done.stderr}")
        marker.write_text(" ".join(_GCM))
    return home / "bin/gcm"


@contextmanager
def _busy_node(folder: Path) -> Iterator[dict[str, str]]:
    """The environment in which an agent finds it. The processes are real, and have the variables that Slurm sets."""
    driver = Driver(compile_library(folder), folder / "driver", _GPUS)
    with ExitStack() as stack:
        for index, card in enumerate(driver.cards):
            own = {"ID": 100 + index, "USER": "ada", "ACCOUNT": "nlp", "PARTITION": "gpu", "NAME": "x", "GPUS": index}
            variables = {f"SLURM_JOB_{name}": str(value) for name, value in own.items()}
            variables |= {"GPU_DEVICE_ORDINAL": str(index), "SLURM_CPUS_ON_NODE": "8", "SLURM_NNODES": "1"}
            job = stack.enter_context(subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=variables))
            card.set(utilization=_UTILIZATION, occupancy=50, watts=600).run(job.pid, _UTILIZATION)
        yield driver.environment | {"PATH": os.environ["PATH"], "PYTHONUNBUFFERED": "1"}


def _cost(command: list[Path | str], environment: dict[str, str]) -> _Cost:
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as agent:
        try:
            marks = []
            for _ in range(_WINDOWS + 1):
                _check_window(command[0], [agent.stdout.readline() for _ in range(_GPUS + 1)])
                # So that each mark falls between two samples, for both.
                time.sleep(3)
                marks.append((time.monotonic(), _cpu_seconds(agent.pid)))
            peak_kib = int(Path(f"/proc/{agent.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
        finally:
            agent.terminate()
    return _Cost(100 * (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0]), peak_kib / 1024)


def _check_window(program: Path | str, lines: list[bytes]) -> None:
    found = [
        (record.get("job_id"), record.get("gpu_util")) for line in lines[:-1] if line for record in json.loads(line)
    ]
    if found != [(100 + index, _UTILIZATION) for index in range(_GPUS)]:
        raise BenchmarkError(f"{program} gave these jobs and utilizations: {found}. GCM needs sudo with no password.")
    if Path(program).name == "gpuledger" and not any(one.get("record") == "health" for one in json.loads(lines[-1])):
        raise BenchmarkError("The agent gave no health verdict.")


def _cpu_seconds(pid: int) -> float:
    """Of all its threads, and of the children that it has waited for."""
    user_and_system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    return sum(map(int, user_and_system)) / os.sysconf("SC_CLK_TCK")
