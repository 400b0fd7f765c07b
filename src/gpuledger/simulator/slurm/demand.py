"""Generates the submitted jobs: a random stream, and a few scripted jobs that every period must have."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import mean

from gpuledger.simulator import noise
from gpuledger.simulator.hardware import CARDS_PER_NODE
from gpuledger.simulator.slurm.cluster import PATTERNS, Node, SlurmSpec, WorkloadPattern
from gpuledger.simulator.spec import HOUR, MINUTE

_LOAD_RATIO = 0.66
_CPU_JOB_EVERY_SECONDS = 2 * HOUR
_FIRST_ID = 48_001


@dataclass(frozen=True)
class Request:
    """One job, or one task of an array. Times are seconds since the start."""

    pattern: WorkloadPattern
    user: str
    gpus_per_node: int
    submitted: int
    eligible: int | None
    """The time from which the job may start, or None for a job that is held."""
    seconds: int
    limit_seconds: int
    outcome: str = "COMPLETED"
    cancelled: int | None = None
    """The time at which the user cancels the job, if it has not started by then."""
    raw_id: int = 0
    array_id: int | None = None
    task: int | None = None

    @property
    def job(self) -> str:
        return str(self.raw_id) if self.array_id is None else f"{self.array_id}_{self.task}"

    @property
    def gpus(self) -> int:
        return self.gpus_per_node * self.pattern.nodes


def build_requests(spec: SlurmSpec, nodes: tuple[Node, ...]) -> list[Request]:
    rng = random.Random(noise.key(spec.seed, "slurm"))
    drafts = list(_scripted_requests(spec, nodes))
    for partition, size in (Counter(node.partition for node in nodes) | Counter(cpu=1)).items():
        patterns = [pattern for pattern in PATTERNS if pattern.partition == partition and pattern.nodes <= size]
        weights = [pattern.weight for pattern in patterns]
        work = sum(h.weight * mean(h.gpus_per_node) * h.nodes * h.tasks * h.minutes * MINUTE for h in patterns)
        gap = (work / sum(weights) / (size * CARDS_PER_NODE * _LOAD_RATIO) or _CPU_JOB_EVERY_SECONDS) * spec.job_length
        second = rng.uniform(0, 10 * MINUTE)
        while second < spec.clock.seconds:
            drafts.append(_draw_request(spec, rng, rng.choices(patterns, weights)[0], int(second)))
            second += rng.expovariate(1 / gap)
    requests: list[Request] = []
    for draft in sorted(drafts, key=lambda draft: draft.submitted):
        first_id, tasks = _FIRST_ID + len(requests), draft.pattern.tasks
        if tasks == 1:
            requests.append(replace(draft, raw_id=first_id))
        else:
            # Slurm splits tasks off an array as they start, so it is the last that keeps the array's own id.
            requests += [
                replace(draft, raw_id=first_id + (task + 1) % tasks, array_id=first_id, task=task)
                for task in range(tasks)
            ]
    return requests


def _draw_request(spec: SlurmSpec, rng: random.Random, pattern: WorkloadPattern, submitted: int) -> Request:
    seconds = spec.clock.next_round(pattern.minutes * spec.job_length * MINUTE * rng.uniform(0.3, 1.7))
    outcome = rng.choices(("COMPLETED", "FAILED", "TIMEOUT"), (17, 2, 1))[0]
    limit_seconds = seconds if outcome == "TIMEOUT" else (seconds // HOUR + 2) * HOUR
    # Some jobs are submitted with --begin.
    eligible = submitted + (20 * MINUTE if rng.random() < 0.08 else 0)
    user, gpus = rng.choice(pattern.users), rng.choice(pattern.gpus_per_node)
    return Request(pattern, user, gpus, submitted, eligible, seconds, limit_seconds, outcome)


def _scripted_requests(spec: SlurmSpec, nodes: tuple[Node, ...]) -> Iterator[Request]:
    named = {pattern.name: pattern for pattern in PATTERNS}
    size = sum(node.partition == "h100" for node in nodes)

    def request(pattern: WorkloadPattern, second: int, minutes: int) -> Request:
        return Request(pattern, pattern.users[0], pattern.gpus_per_node[0], second, second, minutes * MINUTE, 4 * HOUR)

    yield replace(request(named["downscale"], 0, 10), outcome="REQUEUED")
    if size > 1:
        yield request(named["forecast"]._replace(qos="high"), 5, 20)
    # This job is cancelled between two rounds of the scheduler, so it never starts.
    yield replace(request(named["lattice"], 10 * MINUTE + 5, 60), cancelled=10 * MINUTE + 50)
    yield replace(request(named["lattice"], spec.clock.seconds // 2, 60), eligible=None)
    # This array is larger than the cluster, so that the period ends with jobs that run and jobs that wait.
    sweep = named["basecall"]._replace(tasks=size * CARDS_PER_NODE + 4)
    yield request(sweep, spec.clock.seconds - 15 * MINUTE - 20, 60)
