"""The launcher for Slurm. Each launch is one batch job, which is found again by its name.

The run's folder must be on a file system that the nodes share.
"""

import os
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpuledger.certification.launchers import slurm_drained
from gpuledger.certification.launchers.protocol import (
    Launch,
    Node,
    Observation,
    StillRunning,
    Workload,
    number_in,
    run_client,
    written_ms,
)
from gpuledger.certification.plan import Launching
from gpuledger.sources.slurm.drains import is_own_reason

# The script is the same for every job, since the folder and the command come as arguments. Slurm forgets a job
# minutes after its end, so the script leaves the files that a resumed run needs.
_SCRIPT = """#!/bin/sh
folder=$1; shift
trap 'exit 143' TERM
: >"$folder/started"
"$@" >>"$folder/output.log" 2>&1
echo $? >"$folder/exit"
"""
# This leaves a file that distinguishes a test that failed from an srun that never started it.
_TASK = ': >"$0/task"; exec "$@"'
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"}
_ENDED_BY_THE_TEST = {"COMPLETED", "FAILED", "OUT_OF_MEMORY"}
_UNUSABLE = re.compile(r"down|drain|fail|inval|unknown|future")
_GPUS = re.compile(r"\bgpu:(?:([^:,()]+):)?(\d+)")
# The engine's own time-out comes first. Slurm's is later, and ends a job that no engine watches.
_SPARE_MINUTES = 5
_STOP_SECONDS = 180
# How long a shared file system may take to show a new file.
_FILE_DELAY_SECONDS = 90


class _SlurmJob(NamedTuple):
    id: str
    state: str


class Slurm:
    def __init__(self, settings: Launching, on_drained: bool = False) -> None:
        self._settings, self._on_drained = settings, on_drained
        self._unseen_since: dict[str, float] = {}

    def fleet(self) -> list[Node] | None:
        listed = run_client(["sinfo", "--all", "--noheader", "--Node", "--format=%N|%T|%G|%R|%f|%E"])
        nodes: dict[str, Node] = {}
        for line in listed.decode(errors="replace").splitlines():
            if line.count("|") < 5:
                continue
            name, state, gres, partition, features, why = line.split("|", 5)
            if name not in nodes:
                gpus = _GPUS.findall(gres)
                problem = _problem_in(state)
                nodes[name] = Node(
                    name=name,
                    gpu_model=next((model for model, _ in gpus), None) or None,
                    gpus=sum(int(count) for _, count in gpus),
                    labels=_labels(features),
                    problems=[problem if why == "none" else f"{problem} ({why})"] if problem else [],
                    is_set_aside=problem == "drained" and is_own_reason(why),
                )
            nodes[name].labels[f"partition/{partition}"] = "true"
        return list(nodes.values())

    def leader(self, launch: Launch) -> str:
        return launch.nodes[0]

    def preview_command(self, launch: Launch, workload: Workload) -> list[str]:
        return self._sbatch(launch, workload._replace(env=dict.fromkeys(workload.env, "...")))

    def start(self, launch: Launch, workload: Workload) -> None:
        (launch.folder / "job.sh").write_text(_SCRIPT)
        reservation = slurm_drained.open_for_test(launch) if self._on_drained else None
        reply = run_client(self._sbatch(launch, workload, reservation))
        launch.known_as.write_bytes(reply.strip().partition(b";")[0])
        (launch.folder / "submitted").write_bytes(reply)

    def observe(self, launches: Sequence[Launch]) -> list[Observation]:
        states = self._states()
        for launch in launches:
            if launch.token in states and not launch.known_as.exists():
                # The process that submitted the job was killed before it could note this.
                launch.known_as.write_text(states[launch.token].id)
        return [
            self._observe_launch(launch, states[launch.token].state if launch.token in states else "")
            for launch in launches
        ]

    def stop(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            slurm_drained.drain_again(launch)
        self._cancel_and_wait(launches)
        for launch in launches:
            slurm_drained.end_reservation(launch)

    def _cancel_and_wait(self, launches: Sequence[Launch]) -> None:
        tokens, deadline, is_cancelled = {launch.token for launch in launches}, time.monotonic() + _STOP_SECONDS, False
        while ids := [id_ for name, (id_, state) in self._states().items() if name in tokens and not _has_ended(state)]:
            if not is_cancelled:
                run_client(["scancel", "--quiet", *ids])
                is_cancelled = True
            if time.monotonic() > deadline:
                raise StillRunning(f"Slurm's job {ids[0]} is still ending after {_STOP_SECONDS} s.")
            time.sleep(min(self._settings.poll_seconds, 2))

    def _sbatch(self, launch: Launch, workload: Workload, reservation: str | None = None) -> list[str]:
        count = len(launch.nodes)
        each = (workload.gpus_per_node or 1) if workload.ranks == "gpu" else 1
        tasks = ["--nodes=1", "--ntasks=1"] if workload.ranks == "once" else [f"--ntasks={count * each}"]
        task = ["sh", "-c", _TASK, str(launch.folder), "env", *map("=".join, workload.env.items()), *workload.command]
        return [
            *("sbatch", "--parsable", "--exclusive", "--no-requeue", "--output=/dev/null"),
            f"--time={workload.timeout_seconds // 60 + _SPARE_MINUTES}",
            *([f"--gres=gpu:{workload.gpus_per_node}"] if workload.gpus_per_node else []),
            *self._settings.options,
            *([f"--reservation={reservation}"] if reservation else []),
            *(f"--job-name={launch.token}", f"--nodelist={','.join(launch.nodes)}"),
            *(f"--nodes={count}", f"--ntasks-per-node={each}"),
            *(str(launch.folder / "job.sh"), str(launch.folder)),
            *("srun", "--kill-on-bad-exit=1", *tasks, *self._settings.mpi_options, *task),
        ]

    def _states(self) -> dict[str, _SlurmJob]:
        """Returns the id and state of each of the user's jobs, by the job's name."""
        command = ["squeue", "--all", "--noheader", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%j"]
        rows = (line.split("|", 2) for line in run_client(command).decode(errors="replace").splitlines())
        return {name: _SlurmJob(job_id, state) for job_id, state, name in (row for row in rows if len(row) == 3)}

    def _observe_launch(self, launch: Launch, state: str) -> Observation:
        folder = launch.folder
        started_ms, code = written_ms(folder / "started"), number_in(folder / "exit")
        if state and not _has_ended(state):
            return Observation("running", started_ms) if started_ms else Observation("queued")
        if not state and not started_ms and not (folder / "submitted").exists():
            return Observation("absent")
        ended_ms = written_ms(folder / "exit") or written_ms(launch.log) or started_ms
        if state and state not in _ENDED_BY_THE_TEST:
            return Observation("lost", started_ms, ended_ms, cause=f"Slurm ended it as {state}.")
        if code is None:
            since = self._unseen_since.setdefault(launch.token, time.monotonic())
            if state and time.monotonic() - since < _FILE_DELAY_SECONDS:
                return Observation("running", started_ms) if started_ms else Observation("queued")
            cause = f"It left no result in {folder}. The nodes must be able to write there: see --folder."
            return Observation("lost", started_ms, ended_ms, cause=cause)
        if code and not (folder / "task").exists():
            return Observation("lost", started_ms, ended_ms, cause="srun could not start the test.")
        return Observation("exited", started_ms, ended_ms, code)


def _problem_in(state: str) -> str | None:
    """Returns why Slurm starts nothing on a node, from its state as sinfo prints it."""
    is_drained = state.startswith("drain")
    # To resume such a node would call off its reboot, or make Slurm take the reboot for a crash.
    if state.startswith("reboot") or state.endswith("^") or (is_drained and state.endswith("@")):
        return "due to reboot, or rebooting"
    problem = "drained" if is_drained else state.rstrip("*")
    if state.endswith("*"):
        return f"{problem}, not responding"
    return problem if _UNUSABLE.match(state) else None


def _has_ended(state: str) -> bool:
    return state in _ENDED or state in _ENDED_BY_THE_TEST


def _labels(features: str) -> dict[str, str]:
    """Returns a node's Slurm features as labels.

    The feature `rack:a` or `rack=a` is that label, and the feature `ib` is the label ib = true.
    """
    pairs = (re.split("[:=]", feature, maxsplit=1) for feature in features.split(",") if feature != "(null)")
    return {pair[0]: pair[1] if len(pair) > 1 else "true" for pair in pairs}
