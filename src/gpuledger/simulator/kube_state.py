"""Simulates kube-state-metrics, scraped with honorLabels: pods, their owners, namespaces and nodes.

A series lasts as long as its object. Empty labels are left out, as Prometheus leaves them out.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuledger.simulator import noise
from gpuledger.simulator.demand import Outcome, Owner
from gpuledger.simulator.hardware import Node
from gpuledger.simulator.schedule import Pod
from gpuledger.simulator.scrape import ExposedSeries
from gpuledger.simulator.teams import TEAMS
from gpuledger.simulator.world import World

_TARGET = "kube-state-metrics"
# Prometheus adds these wherever a series has no such label of its own, so node series name a pod too.
TARGET_LABELS = {
    "container": "kube-state-metrics",
    "endpoint": "http",
    "instance": "10.127.0.7:8080",
    "job": "kube-state-metrics",
    "namespace": "monitoring",
    "pod": "kube-state-metrics-7d9c6b8f54-x2lqp",
    "service": "kube-state-metrics",
}
_PHASES = ("Pending", "Running", "Succeeded", "Failed", "Unknown")
# Each kind has a metric that names its owner, and a label that names the object itself.
_OWNER_METRICS = {"ReplicaSet": ("kube_replicaset_owner", "replicaset"), "Job": ("kube_job_owner", "job_name")}
_IMAGE_PULL_SECONDS = 40
_GIB = 2**30


class Fact(NamedTuple):
    """A series that exists over the seconds [start, end).

    It has `value` throughout or, if `during` is given, has `value` in that interval and 0 elsewhere.
    """

    metric: str
    labels: dict[str, str]
    start: int
    end: int
    value: float = 1
    during: tuple[int, int] | None = None


@dataclass(frozen=True)
class PodObject:
    """A pod, with or without GPUs, as the API server has it."""

    identity: dict[str, str]
    labels: dict[str, str]
    owner: Owner
    priority_class: str
    container: str
    requests: tuple[tuple[str, str, float], ...]
    node: Node | None
    created: int
    scheduled: int
    ended: int
    removed: int
    outcome: Outcome


class KubeState:
    """The kube-state-metrics target of one simulated fleet."""

    def __init__(self, world: World) -> None:
        self._world = world
        pods = world.schedule.pods
        self._pod_lives = np.array([(pod.created, pod.removed) for pod in pods]).reshape(-1, 2)
        self._owners = _owner_facts(pods)
        self._owner_lives = np.array([(fact.start, fact.end) for fact in self._owners]).reshape(-1, 2)

    def expose(self, window: range, wanted: Callable[[str], bool]) -> Iterator[ExposedSeries]:
        spec = self._world.spec
        for fact in self._facts(window):
            if not wanted(fact.metric) or not (seen := spec.clip(fact.start, fact.end, window)):
                continue
            values = np.zeros(len(seen))
            values[self._world.positions(*fact.during, seen) if fact.during else slice(None)] = fact.value
            labels = {"__name__": fact.metric} | TARGET_LABELS | fact.labels
            yield ExposedSeries(_TARGET, labels, np.arange(seen.start, seen.stop, dtype=np.int64), values)

    def _facts(self, window: range) -> Iterator[Fact]:
        world, spec = self._world, self._world.spec
        start, end = window.start * spec.scrape_seconds, window.stop * spec.scrape_seconds
        for team in TEAMS:
            labels = {
                "namespace": team.namespace,
                "label_team": team.namespace,
                "label_cost_center": team.cost_center,
                "label_department": team.department,
            }
            yield Fact("kube_namespace_labels", labels, 0, spec.seconds)
        for node in world.nodes:
            yield from _node_facts(world, node)
        for index in np.flatnonzero((self._owner_lives[:, 0] < end) & (self._owner_lives[:, 1] > start)):
            yield self._owners[index]
        for index in np.flatnonzero((self._pod_lives[:, 0] < end) & (self._pod_lives[:, 1] > start)):
            pod = world.schedule.pods[index]
            yield from pod_facts(_gpu_pod(world, pod), spec.start_seconds)
            for number in range(spec.cpu_pods_per_gpu_pod):
                yield from pod_facts(_cpu_pod(world, pod, number), spec.start_seconds)


def _owner_labels(owner: Owner) -> dict[str, str]:
    return {"owner_kind": owner.kind, "owner_name": owner.name, "owner_is_controller": "true"}


def _owner_facts(pods: tuple[Pod, ...]) -> list[Fact]:
    lives: dict[tuple[str, tuple[Owner, ...]], tuple[int, int]] = {}
    for pod in pods:
        chain = (pod.namespace, pod.submission.owners)
        start, end = lives.get(chain, (pod.created, pod.removed))
        lives[chain] = (min(start, pod.created), max(end, pod.removed))
    facts = []
    for (namespace, (nearest, *above)), (start, end) in lives.items():
        if nearest.kind in _OWNER_METRICS:
            metric, name_label = _OWNER_METRICS[nearest.kind]
            labels = {"namespace": namespace, name_label: nearest.name} | (_owner_labels(above[0]) if above else {})
            facts.append(Fact(metric, labels, start, end))
    return facts


def _node_facts(world: World, node: Node) -> Iterator[Fact]:
    end = world.spec.seconds
    card = node.cards[0]
    replicas = card.devices[0].replicas
    labels = {
        "node": node.name,
        "label_nvidia_com_gpu_product": card.model.name.replace(" ", "-") + ("-SHARED" if replicas > 1 else ""),
        "label_nvidia_com_gpu_count": str(len(node.cards)),
        "label_nvidia_com_gpu_replicas": str(replicas),
    }
    yield Fact("kube_node_labels", labels, 0, end)

    # A node whose cards are all partitioned still advertises whole GPUs, as 0.
    gpus = {"nvidia_com_gpu": 0} | Counter(pool.resource for pool, _ in node.slots())
    resources = [("cpu", "core", 192, 2), ("memory", "byte", 2048 * _GIB, 16 * _GIB)]
    resources += [(resource, "integer", count, 0) for resource, count in gpus.items()]
    for resource, unit, amount, reserved in resources:
        labels = {"node": node.name, "resource": resource, "unit": unit}
        yield Fact("kube_node_status_capacity", labels, 0, end, amount)
        yield Fact("kube_node_status_allocatable", labels, 0, end, amount - reserved)

    cordon = world.incidents.cordon
    closed = (cordon.start, cordon.end) if cordon and cordon.node == node.index else (0, 0)
    yield Fact("kube_node_spec_unschedulable", {"node": node.name}, 0, end, during=closed)


def _gpu_pod(world: World, pod: Pod) -> PodObject:
    submission, pattern = pod.submission, pod.submission.pattern
    cards = submission.slots_per_pod * pattern.pool.share
    return PodObject(
        identity={"namespace": pod.namespace, "pod": pod.name, "uid": pod.uid},
        labels={"label_app": pattern.name, "label_team": pod.namespace, "label_project": pattern.project},
        owner=submission.owners[0],
        priority_class=submission.priority_class,
        container=pod.container,
        requests=(
            (pattern.pool.resource, "integer", submission.slots_per_pod),
            ("cpu", "core", round(14 * cards)),
            ("memory", "byte", round(112 * cards) * _GIB),
        ),
        node=world.nodes[pod.slots[0].node] if pod.slots else None,
        created=pod.created,
        scheduled=pod.scheduled,
        ended=pod.ended,
        removed=pod.removed,
        outcome=pod.outcome,
    )


def _cpu_pod(world: World, beside: Pod, number: int) -> PodObject:
    """Returns a pod without GPUs that lives exactly as long as `beside`, so that the ratio of CPU pods to GPU pods
    holds at every moment.
    """
    workers = f"workers-{noise.suffix(8, beside.uid)}"
    return PodObject(
        identity={"namespace": beside.namespace, "pod": f"{workers}-{number}", "uid": noise.uid(beside.uid, number)},
        labels={"label_app": "workers", "label_team": beside.namespace},
        owner=Owner("StatefulSet", workers),
        priority_class="batch",
        container="worker",
        requests=(("cpu", "core", 0.25), ("memory", "byte", _GIB)),
        node=world.nodes[noise.key(beside.uid, number) % len(world.nodes)],
        created=beside.created,
        scheduled=beside.created,
        ended=beside.removed,
        removed=beside.removed,
        outcome="Deleted",
    )


def pod_facts(pod: PodObject, origin_seconds: int) -> Iterator[Fact]:
    identity, life = pod.identity, (pod.created, pod.removed)
    yield Fact("kube_pod_owner", identity | _owner_labels(pod.owner), *life)
    yield Fact("kube_pod_labels", identity | pod.labels, *life)
    yield Fact("kube_pod_created", identity, *life, origin_seconds + pod.created)
    yield Fact("kube_pod_status_scheduled_time", identity, pod.scheduled, pod.removed, origin_seconds + pod.scheduled)
    yield Fact("kube_pod_completion_time", identity, pod.ended, pod.removed, origin_seconds + pod.ended)

    # A pod that has its node, and so its GPUs, stays Pending while the image is pulled.
    running = pod.scheduled + _IMAGE_PULL_SECONDS
    phases = {"Pending": (pod.created, running), "Running": (running, pod.ended), pod.outcome: (pod.ended, pod.removed)}
    for phase in _PHASES:
        yield Fact("kube_pod_status_phase", identity | {"phase": phase}, *life, during=phases.get(phase, (0, 0)))

    # Binding adds the node label, which ends these series and starts new ones.
    info = {
        "created_by_kind": pod.owner.kind,
        "created_by_name": pod.owner.name,
        "host_network": "false",
        "priority_class": pod.priority_class,
    }
    stages: list[tuple[dict[str, str], dict[str, str], int, int]] = [({}, info, pod.created, pod.scheduled)]
    if pod.node:
        stages.append(({"node": pod.node.name}, info | {"host_ip": pod.node.address}, pod.scheduled, pod.removed))
    for node, details, start, end in stages:
        yield Fact("kube_pod_info", identity | node | details, start, end)
        for resource, unit, amount in pod.requests:
            request = {"container": pod.container, "resource": resource, "unit": unit}
            yield Fact("kube_pod_container_resource_requests", identity | node | request, start, end, amount)
