"""Admits Jobs as Kueue does. Each namespace has a queue, all queues are one cohort, and quota that was lent is
reclaimed by preemption. A preempted Job is suspended, loses its pods, and starts afresh when it is admitted again.
"""

import random

from gpuledger.simulator import noise
from gpuledger.simulator.schedulers.story import (
    NAMESPACES,
    Ask,
    Card,
    QueuedJob,
    SchedulerSpec,
    Story,
    Tenant,
    build_cards,
)
from gpuledger.simulator.spec import MINUTE

_JOBS_PER_NODE_HOUR = 5
_QUOTAS_PER_NODE = (4, 2, 2)


def admit_jobs(spec: SchedulerSpec) -> Story:
    clock, dice = spec.clock, random.Random(f"kueue {spec.seed}")
    jobs = []
    for number in range(_JOBS_PER_NODE_HOUR * spec.nodes * spec.hours):
        pods, gpus = dice.choice([(1, 1), (1, 2), (2, 1), (2, 2)])
        seconds = clock.next_round(dice.randint(30, 100) * MINUTE)
        created = clock.next_round(dice.uniform(0, clock.seconds - 20 * MINUTE))
        jobs.append(QueuedJob(dice.choice(NAMESPACES), f"train-{number}", pods, gpus, seconds, created))
    quotas = {name: gpus * spec.nodes for name, gpus in zip(NAMESPACES, _QUOTAS_PER_NODE, strict=True)}
    story = Story(spec, build_cards(spec), [], jobs=sorted(jobs, key=lambda job: job.created), quotas=quotas)
    for second in range(0, clock.seconds - spec.shortest_run_seconds + 1, clock.round_seconds):
        for job in story.jobs:
            if job.created == second:
                job.waits.append((second, clock.seconds))
        for job in [job for job in story.jobs if job.waits and job.waits[-1][1] > second]:
            _try_to_admit(story, job, second)
    return story


def _try_to_admit(story: Story, job: QueuedJob, second: int) -> None:
    running = [other for other in story.jobs if other.runs and other.runs[-1][0].ended > second]
    victims: list[QueuedJob] = []
    may_reclaim = _used(running, job.namespace) + job.gpus <= story.quotas[job.namespace]
    while not (places := _find_cards(story, running, job)):
        borrowers = [
            other
            for other in running
            if _used(running, other.namespace) > story.quotas[other.namespace]
            and other.runs[-1][0].scheduled + story.spec.shortest_run_seconds <= second
        ]
        if not (may_reclaim and borrowers):
            return
        victims.append(max(borrowers, key=lambda other: other.runs[-1][0].scheduled))
        running.remove(victims[-1])
    end = story.spec.clock.seconds
    for victim in victims:
        victim.waits.append((second, end))
        for pod in victim.runs[-1]:
            pod.ended, pod.is_preempted = second, True
    job.waits[-1] = job.waits[-1][0], second
    job.runs.append([])
    for cards in places:
        name = f"{job.name}-{noise.suffix(5, story.spec.seed, job.name, second, cards)}"
        ended = min(end, second + job.seconds)
        job.runs[-1].append(Tenant(job.namespace, name, job.name, Ask(len(cards)), 0.8, second, second, ended, cards))
    story.tenants.extend(job.runs[-1])


def _used(running: list[QueuedJob], namespace: str) -> int:
    return sum(job.gpus for job in running if job.namespace == namespace)


def _find_cards(story: Story, running: list[QueuedJob], job: QueuedJob) -> list[tuple[Card, ...]]:
    """Returns the cards of each of the job's pods, or nothing unless all of them fit."""
    taken = {card for other in running for pod in other.runs[-1] for card in pod.cards}
    places = []
    for own in story.cards.values():
        free = [card for card in own if card not in taken]
        while len(free) >= job.gpus_per_pod:
            places.append(tuple(free[: job.gpus_per_pod]))
            free = free[job.gpus_per_pod :]
    return places[: job.pods] if len(places) >= job.pods else []
