"""Turns the teams' workload patterns into submissions: what was asked for and when, before any scheduling."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from gpuledger.simulator import noise
from gpuledger.simulator.hardware import Node
from gpuledger.simulator.spec import DAY, HOUR, MINUTE, FleetSpec
from gpuledger.simulator.teams import PATTERNS, CronJob, Jobs, Notebooks, Service, WorkloadPattern

Outcome = Literal["Succeeded", "Failed", "Deleted"]

_LONGEST_WAIT_SECONDS = 8 * HOUR


class Owner(NamedTuple):
    kind: str
    name: str


@dataclass(frozen=True)
class Submission:
    """A request for pods that start together or not at all.

    A job runs for `run_seconds` once it starts, and is withdrawn if it has not started by `deadline`. A service or a
    notebook has no `run_seconds`, and is deleted at `deadline`. `owners` runs from the nearest to the topmost.
    """

    pattern: WorkloadPattern
    owners: tuple[Owner, ...]
    pod_names: tuple[str, ...]
    slots_per_pod: int
    priority_class: str
    created: int
    deadline: int
    run_seconds: int | None = None
    outcome: Outcome = "Deleted"


def submissions(spec: FleetSpec, nodes: Sequence[Node]) -> list[Submission]:
    """Returns everything that is submitted in the period, oldest first."""
    pool_nodes = Counter(pool for node in nodes for pool in {pool for pool, _ in node.slots()})
    found: list[Submission] = []
    for pattern in PATTERNS:
        rng = random.Random(noise.key(spec.seed, pattern.team.namespace, pattern.name))
        if isinstance(pattern, Jobs) and pool_nodes[pattern.pool]:
            found += _jobs(spec, pattern, pool_nodes[pattern.pool], rng)
        for copy in range(pool_nodes[pattern.pool]):
            name = f"{pattern.name}-{copy + 1}" if copy else pattern.name
            if isinstance(pattern, CronJob):
                found += _cron_runs(spec, pattern, name, rng)
            elif isinstance(pattern, Service):
                found += _replicas(spec, pattern, name, rng)
            elif isinstance(pattern, Notebooks):
                for user in range(copy * pattern.users, (copy + 1) * pattern.users):
                    found += _notebook_runs(spec, pattern, f"{pattern.name}-{user + 1}", rng)
    return sorted((one for one in found if one.created < spec.seconds), key=lambda one: one.created)


def _midnights(spec: FleetSpec) -> range:
    """Returns the second of each midnight in the period, beginning with the last one at or before the start."""
    return range(-(spec.start_seconds % DAY), spec.seconds, DAY)


def _job(
    pattern: WorkloadPattern,
    owners: tuple[Owner, ...],
    shape: tuple[int, int],
    created: int,
    run_seconds: int,
    outcome: Outcome,
) -> Submission:
    pods, slots = shape
    job = owners[0].name
    stems = [job] if pods == 1 else [f"{job}-{rank}" for rank in range(pods)]
    names = tuple(f"{stem}-{noise.suffix(5, stem, created)}" for stem in stems)
    deadline = created + _LONGEST_WAIT_SECONDS
    return Submission(pattern, owners, names, slots, "batch", created, deadline, run_seconds, outcome)


def _jobs(spec: FleetSpec, pattern: Jobs, nodes: int, rng: random.Random) -> Iterator[Submission]:
    shapes = [shape for shape in pattern.shapes if shape[0] <= nodes]
    mean_slots = fmean(pods * slots for pods, slots in shapes)
    running = pattern.slots * nodes / mean_slots
    mean_gap = fmean(pattern.minutes) * spec.job_length * MINUTE / running

    # The fleet fills in the first minute, and a rush in the last hour leaves a queue at the end.
    arrivals = [(rng.randrange(1, MINUTE), shapes[index % len(shapes)]) for index in range(max(1, round(running)))]
    second = rng.expovariate(1 / mean_gap)
    while second < spec.seconds:
        arrivals.append((int(second), rng.choice(shapes)))
        second += rng.expovariate(1 / mean_gap)
    if pattern.shapes[0][0] > 1:
        arrivals += [(spec.seconds - rng.randrange(10 * MINUTE, 40 * MINUTE), shapes[0]) for _ in range(nodes + 1)]

    for number, (created, shape) in enumerate(sorted(arrivals), start=101):
        failed = rng.random() < pattern.failure_ratio
        shortest, longest = pattern.minutes
        minutes = rng.randint(shortest, (shortest + longest) // 2 if failed else longest) * spec.job_length
        owners = (Owner("Job", f"{pattern.name}-{number}"),)
        yield _job(pattern, owners, shape, created, minutes * MINUTE, "Failed" if failed else "Succeeded")


def _cron_runs(spec: FleetSpec, pattern: CronJob, name: str, rng: random.Random) -> Iterator[Submission]:
    for created in range(rng.randrange(5, 30) * MINUTE, spec.seconds, pattern.every_hours * HOUR):
        # The CronJob controller names a Job after its scheduled minute.
        owners = (Owner("Job", f"{name}-{(spec.start_seconds + created) // MINUTE}"), Owner("CronJob", name))
        yield _job(pattern, owners, (1, pattern.slots), created, rng.randint(*pattern.minutes) * MINUTE, "Succeeded")


def _replicas(spec: FleetSpec, pattern: Service, name: str, rng: random.Random) -> Iterator[Submission]:
    # Releases go out at night, when only the permanent replicas run.
    nights = [midnight + 2 * HOUR + rng.randrange(HOUR) for midnight in _midnights(spec) if rng.random() < 0.4]
    releases = [rng.randrange(1, MINUTE), *(night for night in nights if night > HOUR), spec.seconds + 2 * DAY]
    for released, replaced in itertools.pairwise(releases):
        replica_set = f"{name}-{noise.suffix(10, spec.seed, name, released)}"
        owners = (Owner("ReplicaSet", replica_set), Owner("Deployment", name))
        lives = [(released, replaced)] * pattern.night_replicas
        for midnight, extra in itertools.product(
            _midnights(spec), range(pattern.day_replicas - pattern.night_replicas)
        ):
            up = max(released, midnight + (7 + extra) * HOUR + rng.randrange(HOUR))
            down = min(replaced, midnight + (21 - extra) * HOUR + rng.randrange(HOUR))
            if down - up > HOUR:
                lives.append((up, down))
        for number, (up, down) in enumerate(lives):
            pod = f"{replica_set}-{noise.suffix(5, replica_set, number)}"
            yield Submission(pattern, owners, (pod,), 1, "production", up, down)


def _notebook_runs(spec: FleetSpec, pattern: Notebooks, name: str, rng: random.Random) -> Iterator[Submission]:
    created = rng.randrange(1, 20 * MINUTE)
    while created < spec.seconds:
        forgotten = rng.random() < 0.25
        deleted = created + int(HOUR * (rng.uniform(14, 60) if forgotten else rng.uniform(2, 8)))
        yield Submission(pattern, (Owner("StatefulSet", name),), (f"{name}-0",), 1, "interactive", created, deleted)
        created = deleted + rng.randrange(30 * MINUTE, 3 * HOUR)
        since_morning = (spec.start_seconds + created - 8 * HOUR) % DAY
        if since_morning > 11 * HOUR:
            created += DAY - since_morning + rng.randrange(2 * HOUR)
