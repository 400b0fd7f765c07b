"""Turns a pod into facts. Only pods that have to do with GPUs are kept."""

import re
from collections.abc import Iterator
from datetime import datetime

from msgspec import field

from gpuledger.model.evidence import Kind, Subject, pairs
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.exporters.kube_state import resource_pattern
from gpuledger.sources.kubernetes.objects import Condition, Fact, Object, Part, Resource, resource_key


class Requirements(Part):
    requests: dict[str, str] = {}
    """The server fills these in from the limits, so they are complete."""


class Container(Part):
    name: str = ""
    resources: Requirements = field(default_factory=Requirements)
    restart_policy: str = ""


class PodClaim(Part):
    """A DRA claim, as a pod's spec or status names it."""

    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class PodSpec(Part):
    node_name: str = ""
    priority_class_name: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()


class Termination(Part):
    finished_at: datetime | None = None


class ContainerState(Part):
    terminated: Termination | None = None


class ContainerStatus(Part):
    name: str = ""
    restart_count: int = 0
    state: ContainerState = field(default_factory=ContainerState)


class PodStatus(Part):
    phase: str = ""
    start_time: datetime | None = None
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()


class Pod(Object):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)


def is_gpu_pod(pod: Pod, settings: Settings) -> bool:
    is_gpu = re.compile(resource_pattern(settings.telemetry), re.IGNORECASE).fullmatch
    containers = (*pod.spec.containers, *pod.spec.init_containers)
    return any(is_gpu(resource_key(name)) for container in containers for name in container.resources.requests)


def pod_facts(pod: Pod, settings: Settings) -> Iterator[Fact]:
    subject = Subject(Kind.POD, f"{pod.metadata.namespace}/{pod.metadata.name}")
    yield Fact(subject, "info", pairs(node=pod.spec.node_name, uid=pod.metadata.uid))


PODS = Resource("", ("v1",), "pods", Pod, pod_facts, is_gpu_pod)
