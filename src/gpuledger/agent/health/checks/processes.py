"""Processes that are still on a GPU after their Slurm job has ended.

A job is running on this node for as long as it has a slurmstepd. A process outside any job, such as a pod's or a
service's, is never a leftover.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import pynvml as nvml  # type: ignore[import-untyped]
from msgspec.structs import replace

from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.agent.procfs import Proc, Process
from gpuledger.model.health import Action, Check, Status

# A large process takes a while to exit, and an epilog can run before it has.
_CRITICAL_AFTER_MS = 5 * 60_000
_MOST_ANCESTORS = 100


def read_card(handle: Any) -> list[int]:
    return [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)]


def check(node: Node) -> Outcome:
    search = _Search(Proc(node.places.proc), node.ending_job)
    outcome = node.judge_cards(Check.PROCESSES, search.find_faults, "No process has outlived its job.")
    if search.missing and not search.found:
        search.unread.append(f"The GPUs' processes are not in {node.places.proc}. In a pod, set hostPID.")
    return replace(outcome, unread=[*outcome.unread, *search.unread])


class _Search:
    def __init__(self, proc: Proc, ending_job: int | None) -> None:
        self._proc, self._ending_job = proc, ending_job
        self.found = self.missing = 0
        self.unread: list[str] = []

    def find_faults(self, pids: list[int]) -> Iterator[Fault]:
        leftovers, certain_jobs = [], []
        for pid in pids:
            try:
                process = self._proc.process(pid)
                in_cgroup, pod = self._proc.cgroups(pid)
                named = "" if in_cgroup or pod else self._proc.slurm_variables(pid).get("SLURM_JOB_ID", "")
                job = in_cgroup or (int(named) if named.isdecimal() else None)
                if job is not None and self._has_ended(job, process):
                    leftovers.append(f"{pid} of job {job}")
                    certain_jobs += [job] if in_cgroup else []
                self.found += 1
            except (FileNotFoundError, ProcessLookupError):
                self.missing += 1
            except PermissionError:
                self.unread.append("Other users' processes cannot be read. Run as root.")
        if leftovers:
            # A user can put any job in a process's environment, and must not be able to drain a node with that.
            summary, evidence = "A process has outlived its job", f"Process {', '.join(leftovers)}."
            fault = Fault("leftover", Status.WARNING, Action.END_PROCESSES, summary, evidence)
            yield replace(fault, critical_after_ms=_CRITICAL_AFTER_MS, job=min(certain_jobs)) if certain_jobs else fault

    def _has_ended(self, job: int, process: Process) -> bool:
        if job == self._ending_job:
            return True
        # Most processes run under their step, which saves looking at every process of the node.
        with suppress(OSError):
            for _ in range(_MOST_ANCESTORS):
                process = self._proc.process(process.parent)
                if self._proc.step_of_daemon(process):
                    return False
        return job not in self._running_jobs

    @cached_property
    def _running_jobs(self) -> set[int]:
        jobs = set()
        for pid in self._proc.entries():
            with suppress(FileNotFoundError, ProcessLookupError):
                if step := self._proc.step_of_daemon(self._proc.process(int(pid))):
                    jobs.add(step.job_id)
        return jobs
