"""Turns a namespace into facts: its labels, and for `kube-system` also which cluster this is."""

from collections.abc import Iterator

from gpuledger.model.evidence import Kind, Subject, pairs
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.objects import Fact, Object, Resource, label_pairs

# Kubernetes has no name for a cluster. By custom, the uid of the namespace `kube-system` stands for one.
CLUSTER_IDENTITY = Subject(Kind.SCHEDULER, "identity")


def namespace_facts(namespace: Object, settings: Settings) -> Iterator[Fact]:
    yield Fact(Subject(Kind.NAMESPACE, namespace.metadata.name), "labels", label_pairs(namespace.metadata.labels))
    if namespace.metadata.name == "kube-system":
        yield Fact(CLUSTER_IDENTITY, "identity", pairs(uid=namespace.metadata.uid))


NAMESPACES = Resource("", ("v1",), "namespaces", Object, namespace_facts)
