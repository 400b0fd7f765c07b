"""Turns ReplicaSets and Jobs into facts: what owns them in turn, and for how long a Job was suspended."""

from collections.abc import Iterator
from datetime import datetime

from msgspec import field

from gpuledger.model.evidence import Facts, Kind, Subject, pairs
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.objects import Fact, Object, Part, Resource, to_ms


class JobStatus(Part):
    start_time: datetime | None = None


class Job(Object):
    status: JobStatus = field(default_factory=JobStatus)


def replica_set_facts(replica_set: Object, settings: Settings) -> Iterator[Fact]:
    if owner := replica_set.metadata.controller:
        yield Fact(_subject_of(replica_set, "ReplicaSet"), "owner", pairs(owner=owner))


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
        names = {span.get("owner") for span in facts.get(subject, ())} - {""}
        owners = {Subject(Kind.OWNER, f"{subject.name.partition('/')[0]}/{name}") for name in names} - found
        found |= owners
        owned += owners
    return found


def _subject_of(owner: Object, kind: str) -> Subject:
    return Subject(Kind.OWNER, f"{owner.metadata.namespace}/{kind}/{owner.metadata.name}")


REPLICA_SETS = Resource("apps", ("v1",), "replicasets", Object, replica_set_facts)
JOBS = Resource("batch", ("v1",), "jobs", Job, job_facts)
