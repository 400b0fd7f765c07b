"""Stops a Notebook or an InferenceService, suspends a job, or deactivates the job's Workload in Kueue."""

from datetime import UTC, datetime

from gpuledger.actions.levers.objects import Clusters, ObjectKind, value_at
from gpuledger.actions.levers.owners import OWNER_KINDS, Owner, find_owner
from gpuledger.actions.levers.switches import Switch, SwitchLever
from gpuledger.actions.protocols import Actionable, Spared
from gpuledger.model.cases import Subject
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes import kueue_queues
from gpuledger.sources.kubernetes.objects import Object

WORKLOAD = ObjectKind("Workload", kueue_queues.GROUP, "workloads", kueue_queues.VERSIONS)
_DEACTIVATE = Switch(WORKLOAD, ("spec", "active"), False, "deactivate its Workload", "activate its Workload again")
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_STOP_ANNOTATIONS = {"Notebook": "kubeflow-resource-stopped", "InferenceService": "serving.kserve.io/stop"}
SUSPEND_FIELDS = {
    **dict.fromkeys(("Job", "JobSet", "TrainJob", "RayJob"), ("spec", "suspend")),
    "PyTorchJob": ("spec", "runPolicy", "suspend"),
}


class _OwnerSwitchLever(SwitchLever):
    def __init__(self, clusters: Clusters, settings: Settings) -> None:
        super().__init__(clusters)
        self._settings = settings

    def _find_owner(self, subject: Subject) -> Owner | Spared:
        return find_owner(self._clusters[subject.cluster], subject, self._settings)


class StopLever(_OwnerSwitchLever):
    """Sets the annotation on which the controller of a Notebook or an InferenceService removes its pods."""

    name = "stop"

    def handles(self, subject: Subject) -> bool:
        return subject.kind in _STOP_ANNOTATIONS and subject.cluster in self._clusters

    def look(self, subject: Subject) -> Actionable | Spared:
        if isinstance(owner := self._find_owner(subject), Spared):
            return owner
        path = "metadata", "annotations", _STOP_ANNOTATIONS[subject.kind]
        before = value_at(owner.manifest, path)
        # Any value stops a Notebook, and Kubeflow's pages show it as the time of the stop.
        if subject.kind == "Notebook":
            is_stopped, value = before is not None, f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        else:
            is_stopped, value = str(before).lower() == "true", "true"
        if is_stopped:
            return Spared(f"{subject.title} has already been stopped.")
        switch = Switch(OWNER_KINDS[subject.kind].kind, path, value, "stop it", "start it again")
        return Actionable(switch.plan(self.name, owner.manifest, owner.uid), owner.snoozed_until_ms)


class SuspendLever(_OwnerSwitchLever):
    """Suspends a job. Kueue would resume a job that it has admitted, so there the Workload is deactivated."""

    name = "suspend"

    def handles(self, subject: Subject) -> bool:
        return subject.kind in SUSPEND_FIELDS and subject.cluster in self._clusters

    def look(self, subject: Subject) -> Actionable | Spared:
        if isinstance(owner := self._find_owner(subject), Spared):
            return owner
        objects, job, title = self._clusters[subject.cluster], owner.manifest, subject.title
        if value_at(job, SUSPEND_FIELDS[subject.kind]):
            return Spared(f"{title} has already been suspended.")
        workloads = [
            one.metadata
            for one in objects.list(WORKLOAD, subject.namespace, Object)
            if any(reference.uid == owner.uid for reference in one.metadata.owner_references)
        ]
        if workloads or _QUEUE_LABEL in job["metadata"].get("labels", {}):
            if len(workloads) != 1:
                return Spared(f"{title} is in a Kueue queue, and has no single Workload to deactivate.", may_warn=True)
            workload = objects.read_same(WORKLOAD, subject.namespace, workloads[0].name, workloads[0].uid)
            if not workload or value_at(workload, _DEACTIVATE.path) is False:
                return Spared(f"The Workload of {title} is no longer active.")
            return Actionable(_DEACTIVATE.plan(self.name, workload, owner.uid), owner.snoozed_until_ms)
        if subject.kind == "RayJob" and not value_at(job, ("spec", "shutdownAfterJobFinishes")):
            return Spared(f"KubeRay cannot suspend {title}, which lacks shutdownAfterJobFinishes.", may_warn=True)
        switch = Switch(OWNER_KINDS[subject.kind].kind, SUSPEND_FIELDS[subject.kind], True, "suspend it", "resume it")
        return Actionable(switch.plan(self.name, job, owner.uid), owner.snoozed_until_ms)
