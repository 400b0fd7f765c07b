"""Stops a JupyterHub server through the Hub's API. If its pod were deleted, the Hub would take that for a crash."""

import ssl
from contextlib import closing
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote

import httpx
from msgspec import DecodeError, Struct, json

from gpuledger.actions.levers import objects
from gpuledger.actions.levers.annotations import annotations_of, find_snooze
from gpuledger.actions.levers.failures import as_lever_error
from gpuledger.actions.levers.owners import check_exemption
from gpuledger.actions.protocols import Actionable, LeverError, Spared
from gpuledger.model.cases import POD, Case, Change, Subject
from gpuledger.model.evidence import DEFAULT_CLUSTER
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.actions import Hub
from gpuledger.sources.access import connection_for
from gpuledger.sources.http import HttpClient

_USER_ANNOTATION, _SERVER_ANNOTATION = "hub.jupyter.org/username", "hub.jupyter.org/servername"
# The Hub notes a server's start and then makes its pod, which may first wait for an older pod or a volume.
_EARLIEST_POD, _LATEST_POD = timedelta(seconds=-5), timedelta(minutes=5)
# The Hub waits for up to 10 s for a server to stop, before it answers.
_TIMEOUT_SECONDS = 20


class _Server(Struct):
    started: datetime | None = None
    pending: str | None = None


class _User(Struct):
    servers: dict[str, _Server]


class _HubClient(HttpClient):
    def send(self, method: str, path: str) -> httpx.Response:
        return self._client.request(method, self.address + path)


class JupyterHubLever:
    name = "jupyterhub"

    def __init__(self, clusters: objects.Clusters, settings: Settings, folder: Path) -> None:
        self._clusters, self._settings, self._folder = clusters, settings, folder

    def handles(self, subject: Subject) -> bool:
        return subject.kind == POD and subject.cluster in self._clusters and self._hub_of(subject) is not None

    def look(self, subject: Subject) -> Actionable | Spared:
        title, live = subject.title, self._clusters[subject.cluster]
        if not (uid := subject.uid or next((member.uid for member in subject.members), "")):
            return Spared(f"The uid of {title} is not known, so it cannot be stopped safely.", may_warn=True)
        pod = live.read_same(objects.POD, subject.namespace, subject.name, uid)
        if not pod or "deletionTimestamp" in pod["metadata"]:
            return Spared(f"{title} is gone.")
        annotations = annotations_of(pod)
        if spared := check_exemption(live, subject, [annotations]):
            return spared
        user, name = annotations.get(_USER_ANNOTATION), annotations.get(_SERVER_ANNOTATION, "")
        server = self._read_server(subject, user, name) if user else None
        created = datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
        # A copy of a server's pod has the same annotations, and must not get the server itself stopped.
        if not server or not server.started or not _EARLIEST_POD <= created - server.started <= _LATEST_POD:
            return Spared(f"{title} is not the pod of a server that the Hub runs.", may_warn=True)
        if server.pending:
            return Spared(f"The Hub is starting or stopping {title}.")
        data = {"user": user, "server": name, "started": server.started.isoformat()}
        change = Change(lever=self.name, action="stop its JupyterHub server", undo=None, target=uid, data=data)
        return Actionable(change, find_snooze([annotations], self._settings.zone))

    def apply(self, case: Case) -> Change:
        assert case.change
        # The Hub has no conditional request, so this is the last look at which run of the server it is.
        if not self.has_applied(case):
            user, name = (quote(case.change.data[key], safe="") for key in ("user", "server"))
            self._send(case.subject, "DELETE", f"/users/{user}/servers/{name}" if name else f"/users/{user}/server")
        return case.change

    def has_applied(self, case: Case) -> bool:
        assert case.change
        data = case.change.data
        server = self._read_server(case.subject, data["user"], data["server"])
        return not (server and server.started and server.started.isoformat() == data["started"] and not server.pending)

    def undo(self, case: Case) -> str:
        return "Only its user can start a JupyterHub server again, on the Hub's home page."

    def _hub_of(self, subject: Subject) -> Hub | None:
        hubs = (hub for hub in self._settings.actions.hub if (hub.cluster or DEFAULT_CLUSTER) == subject.cluster)
        return next((hub for hub in hubs if fnmatchcase(subject.namespace, hub.namespace)), None)

    def _read_server(self, subject: Subject, user: str, name: str) -> _Server | None:
        reply = self._send(subject, "GET", f"/users/{quote(user, safe='')}")
        try:
            return json.decode(reply, type=_User).servers.get(name)
        except DecodeError:
            raise LeverError("The Hub listed no servers. Check its url, and that its token has read:servers.") from None

    def _send(self, subject: Subject, method: str, path: str) -> bytes:
        if not (hub := self._hub_of(subject)):
            raise LeverError(f"The settings have no [[actions.hub]] for the namespace {subject.namespace}.")
        with as_lever_error():
            client = _HubClient(hub.url, connection_for(hub, self._folder, _TIMEOUT_SECONDS))
        try:
            with closing(client):
                reply = client.send(method, path)
        except (httpx.RequestError, ssl.SSLError) as error:
            raise LeverError(f"Cannot reach the Hub at {client.address} ({type(error).__name__}).") from None
        # The Hub also answers 404 to a token that may not see the user, so that is a failure like any other.
        if not reply.is_success:
            raise LeverError(
                f"The Hub at {client.address} answered {reply.status_code} to {method} {path}. "
                "Check its url, and that its token has read:servers and delete:servers."
            )
        return reply.content
