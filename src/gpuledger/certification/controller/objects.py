"""All that the controller reads from the API server and writes to it, apart from its lease and the tests' Jobs."""

from typing import Any

from gpuledger.core.errors import SourceError
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.exporters.kube_state import FINISHED_PHASES
from gpuledger.sources.kubernetes.client import ApiServer, Outdated
from gpuledger.sources.kubernetes.pods import Pod, is_gpu_pod

Manifest = dict[str, Any]
API_VERSION = "gpuledger.io/v1alpha1"
FINALIZER = "gpuledger.io/stop-jobs"
CERTIFICATION_LABEL = "gpuledger.io/certification"


class Objects:
    """The objects of one cluster. A write raises `Outdated` if its object has changed since it was read."""

    def __init__(self, server: ApiServer) -> None:
        self._server = server
        self.context = server.context

    def list_all(self, plural: str) -> list[Manifest]:
        """Returns the `certifications` or the `workflows` of all namespaces, oldest first."""
        if (listed := self._server.send("GET", f"/apis/{API_VERSION}/{plural}")) is None:
            raise SourceError(f"The cluster has no {plural}.gpuledger.io. Install the chart with controller.enabled.")
        return sorted(listed["items"], key=lambda one: one["metadata"]["creationTimestamp"])

    def read_cluster_uid(self) -> str:
        """Returns the uid of `kube-system`, which tells one cluster from another."""
        return str((self._read_namespace("kube-system") or {})["metadata"]["uid"])

    def is_namespace_deleted(self, name: str) -> bool:
        namespace = self._read_namespace(name)
        return not namespace or "deletionTimestamp" in namespace["metadata"]

    def find_occupied_nodes(self, settings: Settings) -> set[str]:
        """Returns the nodes on which a pod holds a GPU, or any part of one."""
        pods = (pod for page in self._server.list_pages("/api/v1/pods", Pod) for pod in page.items or ())
        return {
            pod.spec.node_name for pod in pods if pod.status.phase not in FINISHED_PHASES and is_gpu_pod(pod, settings)
        }

    def read_taints(self) -> dict[str, list[Manifest]]:
        """Returns the taints of each node."""
        nodes = (self._server.send("GET", "/api/v1/nodes") or {})["items"]
        return {node["metadata"]["name"]: node.get("spec", {}).get("taints", []) for node in nodes}

    def set_finalizer(self, certification: Manifest, is_wanted: bool) -> None:
        """Adds or removes our finalizer, and brings the given manifest up to date."""
        metadata = certification["metadata"]
        finalizers = metadata.get("finalizers", [])
        if (FINALIZER in finalizers) != is_wanted:
            finalizers = [*finalizers, FINALIZER] if is_wanted else [one for one in finalizers if one != FINALIZER]
            changes = {"finalizers": finalizers, "resourceVersion": metadata["resourceVersion"]}
            certification |= self._write("PATCH", _path_of(certification), {"metadata": changes})

    def set_status(self, manifest: Manifest, status: Manifest) -> None:
        if manifest.get("status") != status:
            self._write("PUT", f"{_path_of(manifest)}/status", manifest | {"status": status})

    def ensure_workflow(self, certification: Manifest, name: str, spec: Manifest, found: Manifest | None) -> Manifest:
        """Returns a Certification's Workflow. One that an earlier Certification of its name has left is taken over."""
        parent = certification["metadata"]
        owner = {"apiVersion": API_VERSION, "kind": "Certification", "name": parent["name"], "uid": parent["uid"]}
        metadata = {"labels": {CERTIFICATION_LABEL: parent["name"]}, "ownerReferences": [owner | {"controller": True}]}
        if not found:
            workflow = {"apiVersion": API_VERSION, "kind": "Workflow", "metadata": metadata | {"name": name}}
            path = f"/apis/{API_VERSION}/namespaces/{parent['namespace']}/workflows"
            return self._write("POST", path, workflow | {"spec": spec})
        if found["metadata"].get("ownerReferences") != metadata["ownerReferences"]:
            return self._write("PATCH", _path_of(found), {"metadata": metadata, "spec": spec})
        return found

    def _read_namespace(self, name: str) -> Manifest | None:
        return self._server.send("GET", f"/api/v1/namespaces/{name}")

    def _write(self, method: str, path: str, body: Manifest) -> Manifest:
        if (written := self._server.send(method, path, body)) is None:
            raise Outdated(f"{path} has just been deleted.")
        return written


def _path_of(manifest: Manifest) -> str:
    metadata = manifest["metadata"]
    return f"/apis/{API_VERSION}/namespaces/{metadata['namespace']}/{manifest['kind'].lower()}s/{metadata['name']}"
