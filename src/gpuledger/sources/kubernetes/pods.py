"""Turns a pod into facts, with its exact start and end (rule 8). Only pods that have to do with GPUs are kept."""

from collections.abc import Iterator
from datetime import datetime

from msgspec import field

from gpuledger.model.evidence import UNSIZED, Kind, Pairs, Subject, pairs
from gpuledger.model.hardware import NOT_A_GPU
from gpuledger.model.object_metadata import annotation_detail
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.exporters.fractions import FractionReader
from gpuledger.sources.exporters.kube_state import FINISHED_PHASES, looks_like_gpu
from gpuledger.sources.kubernetes.objects import (
    Condition,
    Fact,
    Object,
    Part,
    Resource,
    find_condition,
    label_pairs,
    parse_quantity,
    resource_key,
    to_ms,
)
from gpuledger.sources.kubernetes.site_names import SiteNames, names_in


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
    exit_code: int = 0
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
    containers = (*pod.spec.containers, *pod.spec.init_containers)
    resources = [name for container in containers for name in container.resources.requests]
    vocabulary, metadata = names_in(settings).vocabulary, pod.metadata
    # Only the claim itself can tell what it is for.
    return bool(pod.spec.resource_claims) or vocabulary.is_gpu_pod(resources, metadata.labels, metadata.annotations)


def pod_facts(pod: Pod, settings: Settings) -> Iterator[Fact]:
    """Yields the pod's facts. Those of a finished pod end with it, so it costs nothing while it stays listed."""
    subject, uid, ended_ms = _subject_of(pod), pairs(uid=pod.metadata.uid), _find_end(pod)
    # One span covers the pod's whole life, so that series without a uid are known to be about this pod.
    created_ms = to_ms(pod.metadata.creation_timestamp)
    for name, detail in _describe(pod, names_in(settings), ended_ms):
        yield Fact(subject, name, detail + uid, created_ms if name == "created" else None, ended_ms)
        if name in ("claim", "unknown_request"):
            yield Fact(UNSIZED, name, until_ms=ended_ms)
    yield from _fraction_facts(pod, names_in(settings).fractions, ended_ms)
    if pod.spec.node_name:
        yield Fact(Subject(Kind.NODE, pod.spec.node_name), "pods", until_ms=ended_ms)


def facts_of_deleted_pod(pod: Pod, at_ms: int) -> Iterator[Fact]:
    """Yields the end of a pod that was deleted unfinished, as by force. The scheduler then gives its GPUs to others."""
    if pod.status.phase not in FINISHED_PHASES and not _find_end(pod):
        yield Fact(_subject_of(pod), "ended", pairs(at_ms=str(at_ms), uid=pod.metadata.uid), until_ms=at_ms)


def _fraction_facts(pod: Pod, reader: FractionReader, ended_ms: int | None) -> Iterator[Fact]:
    subject, metadata, spec = _subject_of(pod), pod.metadata, pod.spec
    named = {f"label_{name}": text for name, text in metadata.labels.items()}
    named |= {f"annotation_{name}": text for name, text in metadata.annotations.items()}
    found = list(reader.read_metadata(subject, metadata.uid, named))
    for is_init, containers in ((False, spec.containers), (True, spec.init_containers)):
        for container in containers:
            place = subject, metadata.uid, spec.node_name, container.name
            for name, quantity in container.resources.requests.items():
                found += reader.read_request(*place, name, parse_quantity(quantity), is_init)
    return (Fact(*fact, until_ms=ended_ms) for fact in dict.fromkeys(found))


def _subject_of(pod: Pod) -> Subject:
    return Subject(Kind.POD, f"{pod.metadata.namespace}/{pod.metadata.name}")


def _describe(pod: Pod, names: SiteNames, ended_ms: int | None) -> Iterator[tuple[str, Pairs]]:
    metadata, spec, status = pod.metadata, pod.spec, pod.status
    yield "info", pairs(node=spec.node_name, priority_class=spec.priority_class_name)
    yield "labels", label_pairs(metadata.labels)
    yield "annotations", annotation_detail(metadata.annotations, names.telemetry.annotations)
    if owner := metadata.controller:
        yield "owner", pairs(owner=owner)
    yield from _describe_requests(spec, names)
    if _may_claim_gpus(pod):
        yield "claim", ()
    scheduled = find_condition(status.conditions, "PodScheduled")
    instants = {
        "created": to_ms(metadata.creation_timestamp),
        "scheduled": to_ms(scheduled.last_transition_time) if scheduled.status == "True" else None,
        "started": to_ms(status.start_time),
        "ended": ended_ms,
    }
    yield from ((name, pairs(at_ms=str(at_ms))) for name, at_ms in instants.items() if at_ms)
    if status.phase in FINISHED_PHASES:
        yield "finished", pairs(phase=status.phase)
    elif status.phase == "Running":
        yield "running", ()
    for container in status.container_statuses:
        if container.restart_count:
            yield "restarts", pairs(container=container.name, count=repr(float(container.restart_count)))
    if (disruption := find_condition(status.conditions, "DisruptionTarget")).status == "True":
        yield "disrupted", pairs(reason=disruption.reason, at_ms=str(to_ms(disruption.last_transition_time) or ""))


def _describe_requests(spec: PodSpec, names: SiteNames) -> Iterator[tuple[str, Pairs]]:
    for fact, containers in (("request", spec.containers), ("init_request", spec.init_containers)):
        for container in containers:
            for name, quantity in container.resources.requests.items():
                resource = resource_key(name)
                if resource.lower() in names.vocabulary.amount_resources:
                    continue
                is_understood = names.is_gpu_resource(resource)
                if (is_understood or looks_like_gpu(resource)) and (count := parse_quantity(quantity)):
                    detail = pairs(container=container.name, resource=resource, count=repr(count), node=spec.node_name)
                    yield (fact if is_understood else "unknown_request"), detail
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            yield "sidecar", pairs(container=container.name)


def _may_claim_gpus(pod: Pod) -> bool:
    return any(
        not NOT_A_GPU.search(f"{claim.name} {claim.resource_claim_template_name}") for claim in pod.spec.resource_claims
    )


def _find_end(pod: Pod) -> int | None:
    """Returns when the pod's last container stopped for good, if that has happened and the kubelet has said when.

    It has not said when for a pod that it refused, or for one that was failed in its absence.
    """
    status = pod.status
    if status.phase not in FINISHED_PHASES and not pod.metadata.deletion_timestamp:
        return None
    ends = [_stopped_ms(container) for container in status.container_statuses]
    init_ends = [_stopped_ms(container) for container in status.init_container_statuses]
    has_run = bool(ends) and all(ends)
    # The other containers never start after an init container has failed.
    failed_early = status.phase == "Failed" and not any(ends) and any(map(_has_failed, status.init_container_statuses))
    if failed_early or (has_run and (status.phase in FINISHED_PHASES or all(init_ends))):
        return max(filter(None, [*ends, *init_ends]), default=None)
    return None


def _stopped_ms(container: ContainerStatus) -> int | None:
    return to_ms(container.state.terminated.finished_at) if container.state.terminated else None


def _has_failed(container: ContainerStatus) -> bool:
    return bool(container.state.terminated and container.state.terminated.exit_code)


PODS = Resource("", ("v1",), "pods", Pod, pod_facts, is_gpu_pod, facts_when_deleted=facts_of_deleted_pod)
