"""Finds the live owner of an idle subject, and checks that stopping it takes only the pods that were judged.

The ledger knows an owner only by its name, and partly from labels that anyone can copy. So the proof is the chain of
owner references from each live pod, whose uids cannot be reused.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from gpuledger.actions.levers.annotations import Annotations, annotations_of, find_snooze, is_exempt
from gpuledger.actions.levers.objects import NAMESPACE, POD, LiveObjects, Manifest, ObjectKind
from gpuledger.actions.protocols import Spared
from gpuledger.core.findings import some_of
from gpuledger.model.cases import Member, Subject
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.actions import EXEMPT_ANNOTATION
from gpuledger.sources.exporters.kube_state import FINISHED_PHASES
from gpuledger.sources.kubernetes.pods import Pod, is_gpu_pod

_LONGEST_CHAIN = 8


class OwnerKind(NamedTuple):
    """A kind of object that users submit."""

    kind: ObjectKind
    made_of: tuple[ObjectKind, ...] = ()
    """The kinds that may stand between it and its pods."""


_REPLICA_SET = ObjectKind("ReplicaSet", "apps", "replicasets")
_DEPLOYMENT = ObjectKind("Deployment", "apps", "deployments")
_STATEFUL_SET = ObjectKind("StatefulSet", "apps", "statefulsets")
_JOB = ObjectKind("Job", "batch", "jobs")
_JOB_SET = ObjectKind("JobSet", "jobset.x-k8s.io", "jobsets", ("v1alpha2",))
_KNATIVE = [
    ObjectKind(name, "serving.knative.dev", f"{name.lower()}s") for name in ("Revision", "Configuration", "Service")
]
# The chart's templates/_levers.tpl grants what each of these needs, and a test compares the two.
OWNER_KINDS = {
    row.kind.name: row
    for row in (
        OwnerKind(_DEPLOYMENT, (_REPLICA_SET,)),
        OwnerKind(_STATEFUL_SET),
        OwnerKind(ObjectKind("LeaderWorkerSet", "leaderworkerset.x-k8s.io", "leaderworkersets"), (_STATEFUL_SET, POD)),
        OwnerKind(ObjectKind("Notebook", "kubeflow.org", "notebooks", ("v1", "v1beta1")), (_STATEFUL_SET,)),
        OwnerKind(
            ObjectKind("InferenceService", "serving.kserve.io", "inferenceservices", ("v1beta1",)),
            (_REPLICA_SET, _DEPLOYMENT, *_KNATIVE),
        ),
        OwnerKind(_JOB),
        OwnerKind(_JOB_SET, (_JOB,)),
        OwnerKind(ObjectKind("TrainJob", "trainer.kubeflow.org", "trainjobs", ("v1alpha1",)), (_JOB, _JOB_SET)),
        OwnerKind(ObjectKind("PyTorchJob", "kubeflow.org", "pytorchjobs")),
        OwnerKind(ObjectKind("RayJob", "ray.io", "rayjobs"), (_JOB, ObjectKind("RayCluster", "ray.io", "rayclusters"))),
    )
}


class Owner(NamedTuple):
    manifest: Manifest
    snoozed_until_ms: int | None

    @property
    def uid(self) -> str:
        return str(self.manifest["metadata"]["uid"])


def find_owner(objects: LiveObjects, subject: Subject, settings: Settings) -> Owner | Spared:
    """Returns the subject's live object, if the pods that were judged are its only holders of GPUs."""
    row, title = OWNER_KINDS[subject.kind], subject.title
    owner = objects.read(row.kind, subject.namespace, subject.name)
    if not owner or "deletionTimestamp" in owner["metadata"]:
        return Spared(f"{title} is gone.")
    if not all(member.uid for member in subject.members):
        return Spared(f"The uids of the pods of {title} are not known, so it cannot be stopped safely.", may_warn=True)
    pods = _find_holders(objects, row, owner, settings)
    if not pods:
        return Spared(f"{title} owns none of the pods that were idle.")
    if others := {Member(pod.metadata.name, pod.metadata.uid) for pod in pods} - {*subject.members}:
        return Spared(f"{title} has pods that were not seen to be idle: {some_of(sorted(one.name for one in others))}.")
    annotated = [annotations_of(owner), *(pod.metadata.annotations for pod in pods)]
    if spared := check_exemption(objects, subject, annotated):
        return spared
    if above := _controller_of(owner):
        controller = f"{above['kind']}/{above['name']}"
        return Spared(f"{title} is run by {controller}, which would start it again.", may_warn=True)
    return Owner(owner, find_snooze(annotated, settings.zone))


def check_exemption(objects: LiveObjects, subject: Subject, annotated: Sequence[Annotations]) -> Spared | None:
    """Spares a subject if its namespace has the annotation, or any of its own objects."""
    if any(map(is_exempt, [*annotated, annotations_of(objects.read(NAMESPACE, "", subject.namespace))])):
        return Spared(f"{subject.title} is exempt by the annotation {EXEMPT_ANNOTATION}.")
    return None


def _find_holders(objects: LiveObjects, row: OwnerKind, owner: Manifest, settings: Settings) -> list[Pod]:
    namespace, between = owner["metadata"]["namespace"], {kind.name: kind for kind in row.made_of}

    @cache
    def leads_to_owner(kind: str, name: str, uid: str, depth: int) -> bool:
        if uid == owner["metadata"]["uid"]:
            return True
        if kind not in between or depth == _LONGEST_CHAIN:
            return False
        found = objects.read_same(between[kind], namespace, name, uid)
        above = _controller_of(found) if found else None
        return above is not None and leads_to_owner(above["kind"], above["name"], above["uid"], depth + 1)

    def is_owned(pod: Pod) -> bool:
        references = pod.metadata.owner_references
        return any(one.controller and leads_to_owner(one.kind, one.name, one.uid, 0) for one in references)

    placed = (pod for pod in objects.list(POD, namespace, Pod) if pod.spec.node_name)
    live = (pod for pod in placed if pod.status.phase not in FINISHED_PHASES and not pod.metadata.deletion_timestamp)
    return [pod for pod in live if is_gpu_pod(pod, settings) and is_owned(pod)]


def _controller_of(manifest: Manifest) -> Mapping[str, str] | None:
    return next((one for one in manifest["metadata"].get("ownerReferences", ()) if one.get("controller")), None)
