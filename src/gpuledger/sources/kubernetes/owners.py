"""Turns the owners of pods into facts: what owns them in turn, who made them, and how long a Job was suspended."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial

from msgspec import field

from gpuledger.model.evidence import Facts, Kind, Subject, pairs
from gpuledger.model.hardware import label_key
from gpuledger.model.pod_attributes import NOTEBOOK_CREATOR, OWNER_LABELS
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.objects import Fact, Object, Part, Resource, to_ms

_KINDS_BY_LABEL = [(f"label_{label_key(row.label)}", row.kind) for row in OWNER_LABELS if row.kind]


class JobStatus(Part):
    start_time: datetime | None = None


class Job(Object):
    status: JobStatus = field(default_factory=JobStatus)


def owner_facts(kind: str, owned: Object, settings: Settings) -> Iterator[Fact]:
    if owner := owned.metadata.controller:
        yield Fact(_subject_of(owned, kind), "owner", pairs(owner=owner))


def notebook_facts(notebook: Object, settings: Settings) -> Iterator[Fact]:
    # Kubeflow copies a Notebook's annotations to its pod, but not this one.
    if user := notebook.metadata.annotations.get(NOTEBOOK_CREATOR):
        created_ms = to_ms(notebook.metadata.creation_timestamp)
        yield Fact(_subject_of(notebook, "Notebook"), "creator", pairs(user=user), since_ms=created_ms)


def job_facts(job: Job, settings: Settings) -> Iterator[Fact]:
    subject = _subject_of(job, "Job")
    if owner := job.metadata.controller:
        yield Fact(subject, "owner", pairs(owner=owner))
    for name, time in (("created", job.metadata.creation_timestamp), ("started", job.status.start_time)):
        if at_ms := to_ms(time):
            yield Fact(subject, name, pairs(at_ms=str(at_ms)))


def owners_named_in(facts: Facts) -> set[Subject]:
    """Returns the owners that workloads name, and their owners in turn. Only these are stored, as most own no GPU."""
    found: set[Subject] = set()
    owned = [subject for subject in facts if subject.kind != Kind.OWNER]
    while owned:
        subject = owned.pop()
        spans = facts.get(subject, ())
        names = {span.get("owner") for span in spans} - {""}
        for labels in (dict(span.detail) for span in spans if span.fact == "labels"):
            names |= {f"{kind}/{labels[label]}" for label, kind in _KINDS_BY_LABEL if label in labels}
        owners = {Subject(Kind.OWNER, f"{subject.name.partition('/')[0]}/{name}") for name in names} - found
        found |= owners
        owned += owners
    return found


def _subject_of(owner: Object, kind: str) -> Subject:
    return Subject(Kind.OWNER, f"{owner.metadata.namespace}/{kind}/{owner.metadata.name}")


REPLICA_SETS = Resource("apps", ("v1",), "replicasets", Object, partial(owner_facts, "ReplicaSet"))
JOBS = Resource("batch", ("v1",), "jobs", Job, job_facts)
JOB_SETS = Resource(
    "jobset.x-k8s.io", ("v1alpha2",), "jobsets", Object, partial(owner_facts, "JobSet"), is_optional=True
)
RAY_CLUSTERS = Resource("ray.io", ("v1",), "rayclusters", Object, partial(owner_facts, "RayCluster"), is_optional=True)
NOTEBOOKS = Resource("kubeflow.org", ("v1", "v1beta1"), "notebooks", Object, notebook_facts, is_optional=True)
