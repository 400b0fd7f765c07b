"""A node for the real agent to run on: the stand-in driver, and a /proc that is made of plain files."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from gpuledger import Period
from tests.agent.stand_in import Driver

QUICK = ("--collect-interval", "0.2", "--push-interval", "0.4")
# No user has it, so names come from the environment, as they do in a container.
UID = 54321
_WAIT_SECONDS = 60


def eventually(condition, what=lambda: ""):
    deadline = time.monotonic() + _WAIT_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, what()
        time.sleep(0.05)
    return found


def job_variables(job, account="nlp", user="ada", **more):
    own = {"ID": job, "ACCOUNT": account, "USER": user, "UID": UID, "PARTITION": "gpu", "QOS": "normal"}
    return {f"SLURM_JOB_{name}": value for name, value in own.items()} | more


class FakeProc:
    def __init__(self, root: Path):
        self.root = root
        root.mkdir()
        (root / "meminfo").write_text("MemTotal:  1000 kB\nMemFree:  100 kB\nMemAvailable:  750 kB\n")

    def add(self, pid, variables=None, *, parent=1, cgroup="/", uid=UID, name="python", title="python"):
        folder = self.root / "new"
        folder.mkdir()
        (folder / "stat").write_text(f"{pid} ({name}) S {parent}{' 0' * 17} {pid} 0 0\n")
        (folder / "status").write_text(f"Name:\t{name}\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n")
        (folder / "cgroup").write_text(f"0::{cgroup}\n")
        (folder / "cmdline").write_text(f"{title}\0")
        (folder / "environ").write_text("".join(f"{key}={value}\0" for key, value in (variables or {}).items()))
        folder.rename(self.root / str(pid))
        return pid

    def job(self, job, pid, step="batch", **variables):
        """A step's first process, and its slurmstepd with the id before it."""
        self.add(pid - 1, uid=0, name="slurmstepd", title=f"slurmstepd: [{job}.{step}]")
        return self.add(pid, job_variables(job, **variables), parent=pid - 1)

    def end(self, *pids):
        for pid in pids:
            shutil.rmtree(self.root / str(pid))


class Node:
    def __init__(self, library: Path, folder: Path, cards=2):
        self.folder, self.file, self.mapping = folder, folder / "records.jsonl", folder / "mapping"
        self.driver, self.proc = Driver(library, folder / "driver", cards), FakeProc(folder / "proc")
        self.cards = self.driver.cards
        self.environment = self.driver.environment | {"PATH": os.environ["PATH"]}
        self.own_files = ["--proc-dir", self.proc.root, "--job-mapping-dir", self.mapping, "--config", os.devnull]
        self.own_files += ["--kubelet-socket", "none", "--pod-logs-dir", folder / "pods"]
        # A squeue that happens to be installed must not look for a controller.
        self.own_files += ["--no-squeue"]
        self.kernel_log, self.sysfs, self.state = folder / "kmsg", folder / "sys", folder / "state"
        self.kernel_log.write_text("6,1,0,-;Linux version 6.8.0 (builder@host) #1 SMP\n")
        (self.sysfs / "class").mkdir(parents=True)
        self.health_config = folder / "health.toml"
        self.health_config.touch()
        self.health_files = ["--kernel-log", self.kernel_log, "--sysfs", self.sysfs, "--state-dir", self.state]
        self.health_files += ["--health-config", self.health_config]
        self.own_files += self.health_files
        self.to_file = ("--sink", "file", "-o", f"file_path={self.file}")
        self._log = folder / "agent.log"

    def log_kernel(self, text):
        """Adds a message of this moment to the kernel log."""
        with self.kernel_log.open("a") as log:
            log.write(f"4,2,{time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000},-;{text}\n")

    def command(self, *arguments):
        agent = [sys.executable, "-m", "gpuledger", "agent", "--node-name", "n1", *QUICK, *self.own_files]
        return list(map(str, (*agent, *arguments)))

    def once(self, *arguments, expect=0, before=(), **variables):
        command, environment = [*before, *self.command("--once", *arguments)], self.environment | variables
        done = subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, timeout=60)
        assert (done.returncode, "Traceback" in done.stderr) == (expect, False), done.stderr
        return done

    def window(self, *arguments, **options):
        """The records of one window's cards and host."""
        self.file.unlink(missing_ok=True)
        self.once(*self.to_file, *arguments, **options)
        return [one for one in self.records() if one["record"] in ("gpu", "host")]

    @contextmanager
    def running(self, *arguments, **variables):
        """It also writes to the file, and has finished a window. It must then end well on SIGTERM."""
        with self._log.open("w") as log:
            process = subprocess.Popen(
                self.command(*self.to_file, *arguments), env=self.environment | variables, stderr=log
            )
        try:
            eventually(lambda: self.records() or process.poll() is not None, self.log)
            assert process.poll() is None, self.log()
            yield process
            process.terminate()
            assert (process.wait(30), "Traceback" in self.log()) == (0, False), self.log()
        finally:
            process.kill()
            process.wait()

    def log(self):
        return self._log.read_text()

    def page_address(self):
        return re.search(r"Serving /metrics on (\S+)\.", self.log())[1]

    def records(self, **wanted):
        lines = self.file.read_text().split("\n")[:-1] if self.file.exists() else []
        return [one for one in map(json.loads, lines) if all(one.get(key) == value for key, value in wanted.items())]

    def period(self):
        """Whole hours around all records."""
        hours = [one["start_ms"] // 3_600_000 for one in self.records()]
        start, end = (datetime.fromtimestamp(hour * 3600, UTC) for hour in (min(hours) - 1, max(hours) + 2))
        return Period(start=start, end=end)

    def next(self, **wanted):
        """The first such record that begins after this call."""
        now_ms = time.time() * 1000
        found = eventually(lambda: [one for one in self.records(**wanted) if one["start_ms"] > now_ms], self.log)
        return found[0]


def assert_no_gap(records):
    spans = sorted({(one["start_ms"], one["end_ms"]) for one in records})
    assert len(spans) > 1
    assert [end for _, end in spans[:-1]] == [start for start, _ in spans[1:]]


def subset(record, expected):
    assert {key: record.get(key) for key in expected} == expected
