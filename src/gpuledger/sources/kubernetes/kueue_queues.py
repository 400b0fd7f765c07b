"""Turns Kueue's ClusterQueues, LocalQueues and ResourceFlavors into facts. A quota becomes the fact of its gauge."""

import re
from collections.abc import Iterator

from msgspec import field

from gpuledger.model.evidence import Kind, Subject, pairs
from gpuledger.model.hardware import resource_share
from gpuledger.model.queue_gauges import KUEUE, Figure
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.exporters.queue_gauges import gauge_resource_pattern
from gpuledger.sources.kubernetes.objects import Fact, Object, Part, Resource, parse_quantity, resource_key

GROUP, VERSIONS = "kueue.x-k8s.io", ("v1beta2", "v1beta1")
_MODEL_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator", "karpenter.k8s.aws/instance-gpu-name")

# A custom resource keeps a quantity as it was written, which may be as a number.
Quantity = str | float


class _Quota(Part):
    name: str = ""
    nominal_quota: Quantity = 0
    borrowing_limit: Quantity | None = None


class _FlavorQuotas(Part):
    name: str = ""
    resources: tuple[_Quota, ...] = ()


class _ResourceGroup(Part):
    flavors: tuple[_FlavorQuotas, ...] = ()


class _ClusterQueueSpec(Part):
    resource_groups: tuple[_ResourceGroup, ...] = ()
    cohort_name: str = ""
    cohort: str = ""
    """The name of `cohort_name` in v1beta1."""


class ClusterQueue(Object):
    spec: _ClusterQueueSpec = field(default_factory=_ClusterQueueSpec)


class _LocalQueueSpec(Part):
    cluster_queue: str = ""


class LocalQueue(Object):
    spec: _LocalQueueSpec = field(default_factory=_LocalQueueSpec)


class _FlavorSpec(Part):
    node_labels: dict[str, str] = {}


class ResourceFlavor(Object):
    spec: _FlavorSpec = field(default_factory=_FlavorSpec)


def is_gpu_resource(name: str, settings: Settings) -> bool:
    return bool(re.fullmatch(gauge_resource_pattern(settings.telemetry), name, re.IGNORECASE))


def model_named_by(node_labels: dict[str, str]) -> str:
    """Returns the GPU model that a selector of nodes asks for, or "" if it names none."""
    return next((node_labels[name] for name in _MODEL_LABELS if name in node_labels), "")


def _cluster_queue_facts(queue: ClusterQueue, settings: Settings) -> Iterator[Fact]:
    subject, cohort = Subject(Kind.QUEUE, f"{KUEUE}/{queue.metadata.name}"), queue.spec.cohort_name or queue.spec.cohort
    yield Fact(subject, "listed")
    for flavor in (flavor for group in queue.spec.resource_groups for flavor in group.flavors):
        for quota in (quota for quota in flavor.resources if is_gpu_resource(quota.name, settings)):
            resource = resource_key(quota.name).lower()
            for figure, quantity in ((Figure.QUOTA, quota.nominal_quota), (Figure.MAY_BORROW, quota.borrowing_limit)):
                units = None if quantity is None else parse_quantity(quantity)
                value = "inf" if units is None else repr(round(units * resource_share(resource), 9))
                detail = pairs(value=value, resource=resource, flavor=flavor.name, cohort=cohort)
                yield Fact(subject, figure.value, detail)


def _local_queue_facts(queue: LocalQueue, _settings: Settings) -> Iterator[Fact]:
    subject = Subject(Kind.LOCAL_QUEUE, f"{queue.metadata.namespace}/{queue.metadata.name}")
    yield Fact(subject, "cluster_queue", pairs(name=queue.spec.cluster_queue))


def _flavor_facts(flavor: ResourceFlavor, _settings: Settings) -> Iterator[Fact]:
    if model := model_named_by(flavor.spec.node_labels):
        yield Fact(Subject(Kind.FLAVOR, flavor.metadata.name), "gpu_model", pairs(name=model))


CLUSTER_QUEUES = Resource(GROUP, VERSIONS, "clusterqueues", ClusterQueue, _cluster_queue_facts, is_optional=True)
LOCAL_QUEUES = Resource(GROUP, VERSIONS, "localqueues", LocalQueue, _local_queue_facts, is_optional=True)
RESOURCE_FLAVORS = Resource(GROUP, VERSIONS, "resourceflavors", ResourceFlavor, _flavor_facts, is_optional=True)
