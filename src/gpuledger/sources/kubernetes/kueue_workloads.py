"""Turns Kueue's Workloads into facts. Kueue makes one for each job that it admits, whatever the job's kind.

A Workload shows only its latest state, so `metering/queues/admissions.py` puts its history together from what was
seen. Of its pod templates, only the GPUs, the labels and the wanted annotations are kept.
"""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec import field

from gpuledger.model.evidence import Kind, Pairs, Subject, pairs
from gpuledger.model.hardware import GPU_LIKE_PATTERN, NOT_A_GPU, resource_share
from gpuledger.model.object_metadata import annotation_detail
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.kueue_queues import GROUP, VERSIONS, Quantity, is_gpu_resource, model_named_by
from gpuledger.sources.kubernetes.objects import (
    Condition,
    Fact,
    Metadata,
    Object,
    Part,
    Resource,
    find_condition,
    label_pairs,
    parse_quantity,
    resource_key,
    to_ms,
)
from gpuledger.sources.kubernetes.site_names import names_in

# With these reasons for having no quota, a Workload would not start however many GPUs were free.
_HELD_BECAUSE = ("Inadmissible", "Misconfigured", "Suspended", "OnHold", "AdmissionGated")


class _Requirements(Part):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}


class _Container(Part):
    resources: _Requirements = field(default_factory=_Requirements)
    restart_policy: str = ""

    @property
    def requests(self) -> dict[str, Quantity]:
        """The requests that the pod will have. A template is not given them from its limits, as a pod is."""
        return self.resources.limits | self.resources.requests


class _Claim(Part):
    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class _TemplateSpec(Part):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    resource_claims: tuple[_Claim, ...] = ()
    node_selector: dict[str, str] = {}
    priority_class_name: str = ""


class _Template(Part):
    metadata: Metadata = field(default_factory=Metadata)
    spec: _TemplateSpec = field(default_factory=_TemplateSpec)


class _PodSet(Part):
    name: str = "main"
    count: int = 1
    template: _Template = field(default_factory=_Template)


class _Spec(Part):
    pod_sets: tuple[_PodSet, ...] = ()
    queue_name: str = ""
    active: bool = True


class _Assignment(Part):
    name: str = "main"
    count: int = 0
    flavors: dict[str, str] = {}
    resource_usage: dict[str, Quantity] = {}


class _Admission(Part):
    cluster_queue: str = ""
    pod_set_assignments: tuple[_Assignment, ...] = ()


class _Count(Part):
    name: str = ""
    count: int = 0


class _Statistics(Part):
    evictions: tuple[_Count, ...] = ()


class _Status(Part):
    conditions: tuple[Condition, ...] = ()
    admission: _Admission | None = None
    reclaimable_pods: tuple[_Count, ...] = ()
    """The pods that have finished, and need no quota any more."""
    scheduling_stats: _Statistics = field(default_factory=_Statistics)


class Workload(Object):
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    def condition(self, name: str) -> Condition:
        return find_condition(self.status.conditions, name)

    def since_ms(self, name: str, status: str = "True") -> int | None:
        """Returns since when a condition has had this status, or None if it does not have it."""
        condition = self.condition(name)
        return to_ms(condition.last_transition_time) if condition.status == status else None

    def finished_pods(self, pod_set: str) -> int:
        return sum(pods.count for pods in self.status.reclaimable_pods if pods.name == pod_set)


def _is_worth_keeping(workload: Workload, settings: Settings) -> bool:
    # Kueue can try several flavors at once, each with a copy that the job's own Workload owns.
    is_copy = workload.metadata.controller.startswith("Workload/")
    return not is_copy and any(_gpus_of(one.template.spec, settings) != 0 for one in workload.spec.pod_sets)


def _workload_facts(workload: Workload, settings: Settings) -> Iterator[Fact]:
    metadata = workload.metadata
    subject, uid = Subject(Kind.ADMISSION, f"{metadata.namespace}/{metadata.name}"), pairs(uid=metadata.uid)
    created_ms = to_ms(metadata.creation_timestamp) or 0
    ended_ms = workload.since_ms("Finished") or to_ms(metadata.deletion_timestamp)
    for name, detail in _describe(workload, settings):
        yield Fact(subject, name, detail + uid, created_ms, ended_ms)
    for name, detail, since_ms in _state(workload, created_ms):
        # A Workload that had ended before it was first seen was in its last state until it ended.
        yield Fact(subject, name, detail + uid, since_ms or (ended_ms and ended_ms - 1), ended_ms)
    if ended_ms:
        yield Fact(subject, "ended", pairs(at_ms=str(ended_ms)) + uid, ended_ms - 1, ended_ms)
    elif workload.since_ms("Admitted"):
        yield from (Fact(subject, "using", detail + uid) for detail in _quota_in_use(workload, settings))
    else:
        for pods in workload.status.reclaimable_pods:
            yield Fact(subject, "finished_pods", pairs(name=pods.name, count=str(pods.count)) + uid)


def _describe(workload: Workload, settings: Settings) -> Iterator[tuple[str, Pairs]]:
    metadata, queue = workload.metadata, workload.spec.queue_name
    owners = [f"{owner.kind}/{owner.name}" for owner in metadata.owner_references if owner.kind != "Pod"]
    yield "job", pairs(owner=owners[0] if owners else "", local_queue=queue)
    yield from (("member", pairs(pod=owner.name)) for owner in metadata.owner_references if owner.kind == "Pod")
    wanted = names_in(settings).telemetry.annotations
    for pod_set in workload.spec.pod_sets:
        template = pod_set.template
        if (gpus := _gpus_of(template.spec, settings)) == 0:
            continue
        detail = pairs(
            name=pod_set.name,
            count=str(pod_set.count),
            gpus="" if gpus is None else repr(gpus),
            gpu_model=model_named_by(template.spec.node_selector),
            priority_class=template.spec.priority_class_name,
        )
        # Kueue gives the pods this label when it admits them.
        labels = metadata.labels | template.metadata.labels | {f"{GROUP}/local-queue-name": queue}
        yield "pod_set", detail + label_pairs(labels) + annotation_detail(template.metadata.annotations, wanted)


def _state(workload: Workload, created_ms: int) -> Iterator[tuple[str, Pairs, int | None]]:
    """Yields whether the Workload is admitted, held or waiting, and its last eviction. Each has its start, if known."""
    evicted_ms, requeued_ms = workload.since_ms("Evicted"), workload.since_ms("Requeued")
    # An admission overwrites the condition Evicted, while Requeued keeps the reason.
    name, at_ms = ("Evicted", evicted_ms) if evicted_ms else ("Requeued", requeued_ms)
    was_evicted_once = sum(one.count for one in workload.status.scheduling_stats.evictions) == 1
    if at_ms and (evicted_ms or was_evicted_once):
        yield "evicted", pairs(at_ms=str(at_ms), reason=workload.condition(name).reason), at_ms
    reservation = workload.condition("QuotaReserved")
    if admitted_ms := workload.since_ms("Admitted"):
        # Requeued stays true through later evictions, with the time of the first, so it tells only of a second stay.
        if requeued_ms:
            queued_ms = requeued_ms if was_evicted_once and not evicted_ms else None
        else:
            queued_ms = None if workload.since_ms("Evicted", "False") else created_ms
        yield "admitted", pairs(at_ms=str(admitted_ms), queued_ms=str(queued_ms or "")), admitted_ms
    elif not workload.spec.active or reservation.reason in _HELD_BECAUSE or workload.since_ms("Requeued", "False"):
        yield "held", (), workload.since_ms("Requeued", "False")
    else:
        # An evicted Workload stays admitted until its pods have stopped.
        released_ms = workload.since_ms("Admitted", "False") if workload.condition("Evicted").status else None
        queued_ms = max(created_ms, evicted_ms or 0, requeued_ms or 0, released_ms or 0)
        yield "waiting", pairs(queued_ms=str(queued_ms)), None


def _quota_in_use(workload: Workload, settings: Settings) -> Iterator[Pairs]:
    """Yields the GPUs of each flavor that an admitted Workload has of its ClusterQueue."""
    admission, admitted_ms = workload.status.admission, workload.since_ms("Admitted")
    if not admission:
        return
    by_flavor: dict[str, float] = {}
    for assignment in admission.pod_set_assignments:
        finished = workload.finished_pods(assignment.name) / assignment.count if assignment.count else 0
        for name, gpus in _gpus_by_resource(assignment.resource_usage, settings).items():
            flavor = assignment.flavors.get(name, "")
            by_flavor[flavor] = by_flavor.get(flavor, 0) + gpus * max(0, 1 - finished)
    for flavor, gpus in by_flavor.items():
        yield pairs(queue=admission.cluster_queue, flavor=flavor, gpus=repr(gpus), admitted_ms=str(admitted_ms))


def _gpus_of(spec: _TemplateSpec, settings: Settings) -> float | None:
    """Returns the GPUs that one pod asks for (rule 8), or None if it asks for some in a way that gives no number."""
    names = {name for container in (*spec.containers, *spec.init_containers) for name in container.requests}
    unsized = [
        name
        for name in names
        if re.fullmatch(GPU_LIKE_PATTERN, resource_key(name), re.IGNORECASE) and not is_gpu_resource(name, settings)
    ]
    unsized += [
        f"{one.name} {one.resource_claim_name}{one.resource_claim_template_name}" for one in spec.resource_claims
    ]
    if any(not NOT_A_GPU.search(name) for name in unsized):
        return None
    together: Counter[str] = Counter()
    for container in (*spec.containers, *(one for one in spec.init_containers if one.restart_policy == "Always")):
        together.update(_gpus_by_resource(container.requests, settings))
    for container in spec.init_containers:
        together |= Counter(_gpus_by_resource(container.requests, settings))
    return float(together.total())


def _gpus_by_resource(quantities: dict[str, Quantity], settings: Settings) -> dict[str, float]:
    return {
        name: (parse_quantity(quantity) or 0) * resource_share(resource_key(name))
        for name, quantity in quantities.items()
        if is_gpu_resource(name, settings)
    }


WORKLOADS = Resource(GROUP, VERSIONS, "workloads", Workload, _workload_facts, _is_worth_keeping, is_optional=True)
