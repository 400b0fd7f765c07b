"""Reads what a pod does not tell: who owns its JobSet or its RayCluster, and who made its Notebook."""

from collections.abc import Iterator
from functools import partial

from gpuledger.model.evidence import Kind, Subject, pairs
from gpuledger.model.pod_attributes import NOTEBOOK_CREATOR
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.objects import Fact, Object, Resource, to_ms


def _subject(kind: str, found: Object) -> Subject:
    return Subject(Kind.OWNER, f"{found.metadata.namespace}/{kind}/{found.metadata.name}")


def _owner_facts(kind: str, found: Object, _settings: Settings) -> Iterator[Fact]:
    if owner := found.metadata.controller:
        yield Fact(_subject(kind, found), "owner", pairs(owner=owner))


def _creator_facts(notebook: Object, _settings: Settings) -> Iterator[Fact]:
    # Kubeflow copies a Notebook's annotations to its pod, but not this one.
    if user := notebook.metadata.annotations.get(NOTEBOOK_CREATOR):
        created_ms = to_ms(notebook.metadata.creation_timestamp)
        yield Fact(_subject("Notebook", notebook), "creator", pairs(user=user), since_ms=created_ms)


JOB_SETS = Resource(
    "jobset.x-k8s.io", ("v1alpha2",), "jobsets", Object, partial(_owner_facts, "JobSet"), is_optional=True
)
RAY_CLUSTERS = Resource("ray.io", ("v1",), "rayclusters", Object, partial(_owner_facts, "RayCluster"), is_optional=True)
NOTEBOOKS = Resource("kubeflow.org", ("v1", "v1beta1"), "notebooks", Object, _creator_facts, is_optional=True)
