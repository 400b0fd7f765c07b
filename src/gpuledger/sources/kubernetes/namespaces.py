"""Turns a namespace into facts: its labels and annotations, and for `kube-system` also which cluster this is."""

from collections.abc import Iterator

from gpuledger.model.evidence import Kind, Subject, pairs
from gpuledger.model.object_metadata import BUILT_IN, annotation_detail
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.objects import Fact, Object, Resource, label_pairs
from gpuledger.sources.kubernetes.site_names import names_in

# Kubernetes has no name for a cluster. By custom, the uid of the namespace `kube-system` stands for one.
CLUSTER_IDENTITY = Subject(Kind.SCHEDULER, "identity")


def namespace_facts(namespace: Object, settings: Settings) -> Iterator[Fact]:
    subject = Subject(Kind.NAMESPACE, namespace.metadata.name)
    wanted = *names_in(settings).telemetry.annotations, *BUILT_IN.namespace_annotations
    yield Fact(subject, "labels", label_pairs(namespace.metadata.labels))
    yield Fact(subject, "annotations", annotation_detail(namespace.metadata.annotations, wanted))
    if namespace.metadata.name == "kube-system":
        yield Fact(CLUSTER_IDENTITY, "identity", pairs(uid=namespace.metadata.uid))


NAMESPACES = Resource("", ("v1",), "namespaces", Object, namespace_facts)
