"""Reads and writes single Kubernetes objects. Each write holds only for the very version that was read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from gpuledger.actions.levers.failures import as_lever_error
from gpuledger.actions.protocols import LeverError
from gpuledger.ledger.store import Store
from gpuledger.model.evidence import DEFAULT_CLUSTER
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.access import path_in
from gpuledger.sources.kubernetes.client import FIELD_MANAGER, ApiServer, NotServed, Outdated
from gpuledger.sources.kubernetes.namespaces import CLUSTER_IDENTITY
from gpuledger.sources.kubernetes.objects import Shape

Manifest = dict[str, Any]
TIMEOUT_SECONDS = 15
_WRITE_ATTEMPTS = 5


class ObjectKind(NamedTuple):
    name: str
    group: str
    plural: str
    versions: tuple[str, ...] = ("v1",)
    """The first of these that the server has is used."""


NAMESPACE = ObjectKind("Namespace", "", "namespaces")
POD = ObjectKind("Pod", "", "pods")


class Conflict(LeverError):
    """The object has changed since it was read, or one of that name exists already (409)."""


class LiveObjects:
    """The objects on one API server. Any failure is a `LeverError`."""

    def __init__(self, server: ApiServer) -> None:
        self._server = server

    def read(self, kind: ObjectKind, namespace: str, name: str) -> Manifest | None:
        replies = (self._send("GET", _path(kind, version, namespace, name)) for version in kind.versions)
        return next(filter(None, replies), None)

    def read_same(self, kind: ObjectKind, namespace: str, name: str, uid: str) -> Manifest | None:
        """Returns the object unless it is gone, or another has taken its name."""
        found = self.read(kind, namespace, name)
        return found if found and found["metadata"]["uid"] == uid else None

    def list(self, kind: ObjectKind, namespace: str, shape: type[Shape]) -> Sequence[Shape]:
        """Returns the objects of a kind, which are none if the server does not have that kind."""
        with as_lever_error():
            for version in kind.versions:
                with suppress(NotServed):
                    pages = self._server.list_pages(_path(kind, version, namespace), shape)
                    return [item for page in pages for item in page.items or ()]
        return []

    def create(self, kind: ObjectKind, manifest: Manifest) -> None:
        namespace = manifest["metadata"]["namespace"]
        if self._send("POST", _path(kind, kind.versions[0], namespace), manifest) is None:
            raise LeverError(f"The namespace {namespace} is gone.")

    def patch(self, kind: ObjectKind, seen: Manifest, changes: Manifest, subresource: str = "") -> None:
        """Merges changes into an object, or raises `Conflict` if it is no longer as it was seen."""
        body = changes | {"metadata": changes.get("metadata", {}) | _identity(seen)}
        if self._send("PATCH", _path_of(kind, seen) + subresource, body) is None:
            raise Conflict(f"{kind.name} {seen['metadata']['name']} has just been deleted.")

    def delete(self, kind: ObjectKind, seen: Manifest) -> None:
        self._send("DELETE", _path_of(kind, seen), {"preconditions": _identity(seen)})

    def close(self) -> None:
        self._server.close()

    def _send(self, method: str, path: str, body: Manifest | None = None) -> Manifest | None:
        """Returns the server's reply, or None if there is no such object."""
        with as_lever_error():
            try:
                return self._server.send(method, path, body)
            except Outdated as error:
                raise Conflict(str(error)) from None


class Clusters:
    """The API servers of the settings' sources, by the cluster's name. Each is connected to when it is first used."""

    def __init__(self, store: Store, settings: Settings, folder: Path) -> None:
        self._store, self._folder = store, folder
        self._sources = {source.cluster or DEFAULT_CLUSTER: source for source in settings.source if source.kubernetes}
        self._connected: dict[str, LiveObjects] = {}

    def __contains__(self, cluster: str) -> bool:
        return cluster in self._sources

    def __getitem__(self, cluster: str) -> LiveObjects:
        if cluster not in self._connected:
            self._connected[cluster] = self._connect(cluster)
        return self._connected[cluster]

    def close(self) -> None:
        for objects in self._connected.values():
            objects.close()

    def _connect(self, cluster: str) -> LiveObjects:
        if not (source := self._sources.get(cluster)):
            raise LeverError(f"The settings have no [[source]] with kubernetes = true for the cluster {cluster}.")
        kubeconfig = path_in(self._folder, source.kubeconfig) if source.kubeconfig else None
        with as_lever_error():
            server = ApiServer(source.context, kubeconfig, TIMEOUT_SECONDS)
        objects = LiveObjects(server)
        try:
            # A kubeconfig's current context may have moved on to a cluster that has namespaces of the same names.
            system = objects.read(NAMESPACE, "", "kube-system")
            if not system or system["metadata"]["uid"] not in self._read_identities(cluster):
                raise LeverError(
                    f"{server.address} is not the cluster that the ledger has read as {cluster}. "
                    "Give its [[source]] the right context, and let it be read first."
                )
        except LeverError:
            objects.close()
            raise
        return objects

    def _read_identities(self, cluster: str) -> set[str]:
        with self._store.read() as snapshot:
            cluster_id = snapshot.catalog.cluster_ids().get(cluster)
            spans = snapshot.index(cluster_id).spans(CLUSTER_IDENTITY) if cluster_id else ()
            return {span.get("uid") for span in spans}


def retry_on_conflict(read_and_write: Callable[[], str]) -> str:
    """Reads, decides and writes again if the object changed in between, as it does whenever its status is updated."""
    for _ in range(_WRITE_ATTEMPTS - 1):
        with suppress(Conflict):
            return read_and_write()
    return read_and_write()


def value_at(manifest: Manifest, path: Sequence[str]) -> Any:
    """Returns a nested field's value, or None if it is absent."""
    value: Any = manifest
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def other_managers(manifest: Manifest, path: Sequence[str]) -> Iterator[str]:
    """Yields the clients, apart from gpuledger, that the server has on record as having set a field to its value."""
    for entry in manifest["metadata"].get("managedFields", ()):
        # The server folds the oldest entries, which may have been ours, into one of the second name.
        is_other = entry.get("manager") not in (FIELD_MANAGER, "ancient-changes")
        if is_other and value_at(entry, ["fieldsV1", *(f"f:{key}" for key in path)]) is not None:
            yield entry.get("manager", "")


def _identity(seen: Manifest) -> Manifest:
    return {key: seen["metadata"][key] for key in ("uid", "resourceVersion")}


def _path_of(kind: ObjectKind, seen: Manifest) -> str:
    metadata = seen["metadata"]
    return _path(kind, seen["apiVersion"].rpartition("/")[2], metadata.get("namespace", ""), metadata["name"])


def _path(kind: ObjectKind, version: str, namespace: str, name: str = "") -> str:
    root = ["apis", kind.group] if kind.group else ["api"]
    parts = [*root, version, *(["namespaces", namespace] if namespace else []), kind.plural, name]
    return "".join(f"/{quote(part, safe='')}" for part in parts if part)
