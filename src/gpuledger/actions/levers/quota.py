"""Holds a namespace with a ResourceQuota of our own, which allows no GPUs. The server then refuses new GPU pods.

A quota evicts nothing, and a pod must pass every quota of its namespace, so the site's own quotas are never edited.
"""

import re

from msgspec import field

from gpuledger.actions.levers.annotations import annotations_of, is_exempt, is_marked, mark_of
from gpuledger.actions.levers.objects import NAMESPACE, Clusters, LiveObjects, Manifest, ObjectKind, retry_on_conflict
from gpuledger.actions.protocols import Actionable, LeverError, Spared
from gpuledger.model.cases import Case, Change, Subject
from gpuledger.model.fractions import DIALECTS
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.actions import EXEMPT_ANNOTATION
from gpuledger.sources.kubernetes.claims import CLAIMS, is_gpu_driver
from gpuledger.sources.kubernetes.objects import Object, Part
from gpuledger.sources.kubernetes.site_names import names_in

# The chart lets gpuledger read and delete only the quotas of this name.
QUOTA_NAME = "gpuledger-budget"
QUOTA = ObjectKind("ResourceQuota", "", "resourcequotas")
_NODE = ObjectKind("Node", "", "nodes")
_DEVICE_CLASS = ObjectKind("DeviceClass", CLAIMS.group, "deviceclasses", CLAIMS.versions)
# A pool that has scaled to zero has no node that offers these.
_USUAL_RESOURCES = ("nvidia.com/gpu", "nvidia.com/gpu.shared", "amd.com/gpu")
_DRIVER = re.compile(r"""device\.driver\s*==\s*["']([^"']+)["']""")


class _NodeStatus(Part):
    capacity: dict[str, str] = field(default_factory=dict)


class _Node(Object):
    status: _NodeStatus = field(default_factory=_NodeStatus)


class _Expression(Part):
    expression: str = ""


class _Selector(Part):
    cel: _Expression = field(default_factory=_Expression)


class _ClassSpec(Part):
    selectors: tuple[_Selector, ...] = ()


class _DeviceClass(Object):
    spec: _ClassSpec = field(default_factory=_ClassSpec)


class QuotaLever:
    name = "quota"

    def __init__(self, clusters: Clusters, settings: Settings) -> None:
        self._clusters, self._settings = clusters, settings
        self._limits: dict[str, list[str]] = {}

    def handles(self, subject: Subject) -> bool:
        return subject.kind == NAMESPACE.name and subject.cluster in self._clusters

    def look(self, subject: Subject) -> Actionable | Spared:
        objects = self._clusters[subject.cluster]
        namespace = objects.read(NAMESPACE, "", subject.name)
        if not namespace or "deletionTimestamp" in namespace["metadata"]:
            return Spared(f"{subject.title} is gone.")
        if is_exempt(annotations_of(namespace)):
            return Spared(f"{subject.title} is exempt by the annotation {EXEMPT_ANNOTATION}.")
        if objects.read(QUOTA, subject.name, QUOTA_NAME):
            return Spared(f"{subject.title} already has a ResourceQuota {QUOTA_NAME}.")
        if subject.cluster not in self._limits:
            self._limits[subject.cluster] = _list_limits(objects, self._settings)
        change = Change(
            lever=self.name,
            action="refuse new GPU pods in it, with a ResourceQuota",
            undo=f"delete the ResourceQuota {QUOTA_NAME}",
            target=namespace["metadata"]["uid"],
            data={"limits": self._limits[subject.cluster]},
        )
        return Actionable(change)

    def apply(self, case: Case) -> Change:
        assert case.change
        objects, namespace = self._clusters[case.subject.cluster], case.subject.name
        if not self.has_applied(case):
            if not objects.read_same(NAMESPACE, "", namespace, case.change.target):
                raise LeverError(f"{case.subject.title} has just been deleted.")
            metadata = {"name": QUOTA_NAME, "namespace": namespace, "annotations": mark_of(case)}
            objects.create(QUOTA, {"apiVersion": "v1", "kind": QUOTA.name, "metadata": metadata, "spec": _spec(case)})
        return case.change

    def has_applied(self, case: Case) -> bool:
        return is_marked(self._read(case), case)

    def undo(self, case: Case) -> str:
        quota_title = f"ResourceQuota {QUOTA_NAME} in {case.subject.name}"

        def write() -> str:
            quota = self._read(case)
            if not quota or not is_marked(quota, case):
                return f"The {quota_title} had already been deleted."
            if quota["spec"] != _spec(case):
                return f"Somebody else has since changed the {quota_title}, and it was left as it is."
            self._clusters[case.subject.cluster].delete(QUOTA, quota)
            return f"The {quota_title} was deleted."

        return retry_on_conflict(write)

    def _read(self, case: Case) -> Manifest | None:
        return self._clusters[case.subject.cluster].read(QUOTA, case.subject.name, QUOTA_NAME)


def _spec(case: Case) -> Manifest:
    assert case.change
    return {"hard": dict.fromkeys(case.change.data["limits"], "0")}


def _list_limits(objects: LiveObjects, settings: Settings) -> list[str]:
    """Returns a quota's name for each way in which a pod of this cluster can request GPUs."""
    vocabulary, telemetry = names_in(settings).vocabulary, settings.telemetry
    offered = {name for node in objects.list(_NODE, "", _Node) for name in node.status.capacity}
    resources = {name for name in offered if vocabulary.is_gpu_pod([name], {}, {})}
    resources |= {name for dialect in (*DIALECTS, *telemetry.dialect) for name in dialect.resources}
    resources |= {*_USUAL_RESOURCES, *telemetry.gpu_resources}
    classes = [one.metadata.name for one in objects.list(_DEVICE_CLASS, "", _DeviceClass) if _has_gpus(one, settings)]
    return sorted(
        [
            # The settings may also name a driver, or spell a resource as Prometheus does.
            *(f"requests.{name}" for name in resources if "/" in name),
            *(f"{name}.deviceclass.resource.k8s.io/devices" for name in classes),
        ]
    )


def _has_gpus(device_class: _DeviceClass, settings: Settings) -> bool:
    """Tells whether a class selects a GPU driver's devices, as `mig.nvidia.com` does, or else is named for GPUs."""
    drivers = [name for selector in device_class.spec.selectors for name in _DRIVER.findall(selector.cel.expression)]
    return any(is_gpu_driver(name, settings) for name in drivers or [device_class.metadata.name])
