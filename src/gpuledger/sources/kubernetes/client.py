"""Reads and writes objects on an API server. The official client signs in and connects, and msgspec decodes."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Generic, NamedTuple

import urllib3
from kubernetes import client, config
from kubernetes.client import Configuration
from msgspec import DecodeError, Raw, field, json
from yaml import YAMLError

from gpuledger.core.errors import InputError, SourceError, did_you_mean
from gpuledger.sources.kubernetes.objects import Object, Part, Resource, Shape

# Under this name, the server records which fields gpuledger was the last to change.
FIELD_MANAGER = "gpuledger"
_PAGE_SIZE = 500
_CONNECT_SECONDS = 10
# A watch that has not ended this long after it should have is taken for dead.
_WATCH_GRACE_SECONDS = 15
_METADATA_ONLY = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"
_RETRIES = urllib3.Retry(2, redirect=False, status_forcelist=[429], backoff_factor=0.5, raise_on_status=False)

# urllib3 warns of each retry of each resource, and a request that fails in the end is reported anyway.
logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)


class Expired(SourceError):
    """The server no longer has the changes since a resource version (410)."""


class Forbidden(SourceError):
    """The account may not read a resource (403)."""


class NotServed(SourceError):
    """The server does not have a resource (404)."""


class Outdated(SourceError):
    """The object has changed since it was read, or one of that name exists already (409)."""


class _ListMetadata(Part):
    resource_version: str = ""
    next_page: str = field(default="", name="continue")


class Page(Part, Generic[Shape]):
    metadata: _ListMetadata
    items: list[Shape] | None = None


class _Status(Part):
    code: int = 0
    message: str = ""


class _Served(Part):
    name: str


class _Discovery(Part):
    resources: tuple[_Served, ...] = ()


class _RawEvent(Part):
    type: str
    object: Raw


class Event(NamedTuple):
    type: str
    """`ADDED`, `MODIFIED`, `DELETED`, or `BOOKMARK`, whose object has only a resource version."""
    object: Object


class ApiServer:
    """One cluster's API server, found as kubectl finds it. Several threads may use it at once."""

    def __init__(self, context: str | None, kubeconfig: Path | None = None, timeout_seconds: float = 120) -> None:
        self._kubeconfig = _find_kubeconfig(kubeconfig, context)
        self.context = context
        """The kubeconfig's context, or None inside the cluster."""
        self._timeout_seconds, self._lock = timeout_seconds, threading.Lock()
        self._client: client.ApiClient | None = None
        self.address: str = self.client.configuration.host

    @property
    def client(self) -> client.ApiClient:
        with self._lock:
            self._client = self._client or client.ApiClient(self._sign_in())
            return self._client

    def close(self) -> None:
        """Drops the connections. A later request signs in afresh, and so finds a renewed certificate or token."""
        with self._lock:
            closing, self._client = self._client, None
        if closing:
            closing.rest_client.close()

    def find_path(self, resource: Resource[Any]) -> str:
        """Returns the path of a resource's list, in the first of its versions that the server has."""
        root = f"/apis/{resource.group}" if resource.group else "/api"
        for version in resource.versions:
            # Without this question, a resource that is not installed would seem to be forbidden.
            if not resource.is_optional or resource.plural in self._find_plurals(f"{root}/{version}"):
                return f"{root}/{version}/{resource.plural}"
        raise NotServed(f"{self.address} has no {resource.name}.")

    def list_pages(self, path: str, shape: type[Shape], version: str = "") -> Iterator[Page[Shape]]:
        """Yields the pages of all objects as they are now, or as they were at an earlier resource version."""
        query = {"resourceVersion": version, "resourceVersionMatch": "Exact"} if version else {}
        while True:
            with self.get(path, {"limit": _PAGE_SIZE, **query}, _accept(shape, "List")) as reply:
                page: Page[Shape] = _decoder(Page[shape]).decode(reply.data)  # type: ignore[valid-type]
            yield page
            if not page.metadata.next_page:
                return
            query = {"continue": page.metadata.next_page}

    def newest_version(self, path: str) -> str:
        with self.get(path, {"limit": 1}, _accept(Object, "List")) as reply:
            return json.decode(reply.data, type=Page[Object]).metadata.resource_version

    def watch(self, path: str, shape: type[Object], version: str, seconds: int) -> Iterator[Event]:
        """Yields the changes after a resource version, until the server ends the watch after about this long."""
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": seconds, "allowWatchBookmarks": "true"}
        with self.get(path, query, _accept(shape, ""), seconds + _WATCH_GRACE_SECONDS) as reply:
            for line in reply:
                event = _decoder(_RawEvent).decode(line)
                if event.type == "ERROR":
                    raise self._error_for(json.decode(event.object, type=_Status))
                yield Event(event.type, _decoder(Object if event.type == "BOOKMARK" else shape).decode(event.object))

    @contextmanager
    def get(
        self, path: str, query: dict[str, Any], accept: str = "application/json", seconds: float | None = None
    ) -> Iterator[urllib3.HTTPResponse]:
        """Gives the unread reply to a request. Any failure, also in reading and decoding it, is a `SourceError`."""
        api, timeouts = self.client, (_CONNECT_SECONDS, seconds or self._timeout_seconds)
        try:
            request = api.param_serialize("GET", path, None, query, {"Accept": accept}, auth_settings=["BearerToken"])
            with api.call_api(*request, _request_timeout=timeouts).response as reply:
                if reply.status != 200:
                    raise self._error_for(_Status(reply.status, _message_in(reply.data)))
                yield reply
        except (urllib3.exceptions.HTTPError, client.ApiException, config.ConfigException, OSError) as error:
            self.close()
            cause = getattr(error, "reason", None) or error
            raise SourceError(f"Cannot read from the API server {self.address}: {cause}") from None
        except DecodeError as error:
            raise SourceError(f"{self.address}{path} did not answer as an API server does: {error}") from None

    def send(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """Returns the server's reply to one request, or None if there is no such object. A PATCH is a merge."""
        query = {"fieldManager": FIELD_MANAGER} if method in ("POST", "PUT", "PATCH") else {}
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        api, headers = self.client, {"Accept": "application/json", "Content-Type": content_type}
        try:
            request = api.param_serialize(method, path, None, query, headers, body, auth_settings=["BearerToken"])
            with api.call_api(*request, _request_timeout=self._timeout_seconds).response as reply:
                status = reply.status
                document = None if status == 404 else json.decode(reply.data, type=dict[str, Any])
        except (urllib3.exceptions.HTTPError, client.ApiException, config.ConfigException, OSError) as error:
            cause = getattr(error, "reason", None) or error
            raise SourceError(f"Cannot reach the API server {self.address}: {cause}") from None
        except DecodeError:
            raise SourceError(f"{self.address} did not answer as an API server does.") from None
        if document is None or status < 300:
            return document
        failure = Outdated if status == 409 else SourceError
        raise failure(f"The API server {self.address} answered {status}: {document.get('message', '')[:400]}")

    def _find_plurals(self, path: str) -> list[str]:
        try:
            with self.get(path, {}) as reply:
                return [served.name for served in json.decode(reply.data, type=_Discovery).resources]
        except NotServed:
            return []

    def _error_for(self, status: _Status) -> SourceError:
        if status.code == 401:
            self.close()
            return SourceError(f"The API server {self.address} refused the credentials. Check them with kubectl.")
        kind = {403: Forbidden, 404: NotServed, 410: Expired}.get(status.code, SourceError)
        return kind(f"The API server {self.address} answered {status.code}: {status.message[:300]}")

    def _sign_in(self) -> Configuration:
        configuration = Configuration()
        configuration.retries = _RETRIES
        # Each resource has a watch of its own.
        configuration.connection_pool_maxsize = 32
        place = f"the kubeconfig {self._kubeconfig}" if self._kubeconfig else "the pod's service account"
        try:
            if not self._kubeconfig:
                config.load_incluster_config(configuration)
                return configuration
            # The context is settled once, so that `kubectl config use-context` cannot turn a watch to another cluster.
            self.context = _choose_context(self._kubeconfig, self.context)
            config.load_kube_config(self._kubeconfig, self.context, configuration, persist_config=False)
        except (config.ConfigException, OSError) as error:
            raise InputError(f"Cannot use {place}: {error}") from None
        except (YAMLError, AttributeError, KeyError, TypeError, ValueError):
            # Their own messages quote the file, which holds secrets.
            raise InputError(f"Cannot use {place}: it is not a valid kubeconfig. Check it with kubectl.") from None
        return configuration


def _find_kubeconfig(given: Path | None, context: str | None) -> str | None:
    """Returns the paths of the kubeconfig, or None for the service account of the pod that this runs in."""
    named = str(given) if given else os.environ.get("KUBECONFIG")
    paths = named or "~/.kube/config"
    if any(os.path.isfile(os.path.expanduser(path)) for path in paths.split(os.pathsep)):  # noqa: PTH111, PTH113
        return paths
    if not named and not context and os.environ.get("KUBERNETES_SERVICE_HOST"):
        return None
    raise InputError(f"There is no kubeconfig at {paths}. Name one in $KUBECONFIG, or run inside the cluster.")


def _choose_context(paths: str, wanted: str | None) -> str:
    """Returns the wanted context or else the current one. Of several files, the first that names one decides."""
    files = config.kube_config.KubeConfigMerger(paths)
    known = [context["name"] for context in files.config.value["contexts"]]
    name = wanted or next(filter(None, (own.get("current-context") for own in files.config_files.values())), "")
    if name not in known:
        lack = f"no context {name!r}.{did_you_mean(name, known)}" if name else "no current context. Pass --context."
        raise InputError(f"The kubeconfig {paths} has {lack}")
    return name


def _accept(shape: type[Object], suffix: str) -> str:
    return _METADATA_ONLY.format(suffix) if shape is Object else "application/json"


def _message_in(body: bytes) -> str:
    try:
        return json.decode(body, type=_Status).message
    except DecodeError:
        return "it gave no reason"


@cache
def _decoder(shape: Any) -> json.Decoder[Any]:
    return json.Decoder(shape)
