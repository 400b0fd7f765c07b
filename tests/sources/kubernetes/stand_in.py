"""A stand-in for the API server with a scripted past, for scenarios of hours. Times are seconds from START."""

import json

import msgspec

from gpuledger.sources.kubernetes import client, watcher
from gpuledger.sources.kubernetes.client import Event, Expired, NotServed, Page
from tests.scenario import stop_clock, unix
from tests.sources.kubernetes.site import stamp


def at(seconds):
    return stamp(unix(seconds))


def stopped(seconds, exit_code=0, name="main"):
    """A container's status."""
    ended = {"exitCode": exit_code, "finishedAt": None if seconds is None else at(seconds)}
    return {"name": name, "state": {"terminated": ended}}


def pod(name, scheduled, gpus=1, *, node="n1", phase="Running", deleted=None, disrupted=None, **status):
    """`name` is `namespace/name`. A pod that is not `scheduled` has waited since 0."""
    namespace, name = name.split("/")
    metadata = {"namespace": namespace, "name": name, "uid": f"uid-{name}", "creationTimestamp": at(scheduled or 0)}
    if deleted is not None:
        metadata["deletionTimestamp"] = at(deleted)
    spec = {"containers": [{"name": "main", "resources": {"requests": {"nvidia.com/gpu": str(gpus)}}}]}
    conditions = []
    if scheduled is not None:
        spec["nodeName"] = node
        conditions.append({"type": "PodScheduled", "status": "True", "lastTransitionTime": at(scheduled)})
    if disrupted is not None:
        condition = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
        conditions.append(condition | {"lastTransitionTime": at(disrupted)})
    return {"metadata": metadata, "spec": spec, "status": {"phase": phase, "conditions": conditions, **status}}


def node(name="n1", gpus=8, *, ready="True", since=-86400, cordoned=False):
    units = {"nvidia.com/gpu": str(gpus)}
    condition = {"type": "Ready", "status": ready, "lastTransitionTime": at(since)}
    status = {"capacity": units, "allocatable": units, "conditions": [condition]}
    return {"metadata": {"name": name, "uid": name}, "spec": {"unschedulable": cordoned}, "status": status}


class ScriptedServer:
    """A resource version is the time of a change, so give at most one change of a resource in each second."""

    context, address = None, "https://stand-in"

    def __init__(self, monkeypatch, identity="one"):
        self.now, self._oldest, self._changes = 0, float("-inf"), []
        self.put(-1, "namespaces", {"metadata": {"name": "kube-system", "uid": identity}})
        monkeypatch.setattr(client, "ApiServer", lambda *_: self)
        monkeypatch.setattr(watcher, "_CATCH_UP_SECONDS", 0)

    def put(self, seconds, plural, manifest, event="MODIFIED"):
        written = {"resourceVersion": str(seconds), "managedFields": [{"time": at(seconds)}]}
        self._changes.append((seconds, plural, event, manifest | {"metadata": manifest["metadata"] | written}))
        self._changes.sort(key=lambda change: change[0])
        return self

    def delete(self, seconds, plural, manifest):
        return self.put(seconds, plural, manifest, "DELETED")

    def set_time(self, seconds, forgetting=False):
        """With `forgetting`, the server no longer has any earlier change."""
        self.now, self._oldest = seconds, seconds if forgetting else self._oldest
        stop_clock(unix(seconds))

    def read(self, books, *times, forgetting=False, **options):
        for seconds in times:
            self.set_time(seconds, forgetting)
            books.ledger.ingest("kubernetes", **options)
        return books

    def find_path(self, resource):
        if resource.is_optional:
            raise NotServed(resource.name)
        return resource.plural

    def list_pages(self, path, shape, version=""):
        latest = {}
        for event, manifest in self._between(path, float("-inf"), self._check(version or self.now)):
            latest[manifest["metadata"]["uid"]] = None if event == "DELETED" else manifest
        page = {"metadata": {"resourceVersion": version or str(self.now)}, "items": list(filter(None, latest.values()))}
        yield msgspec.json.decode(json.dumps(page), type=Page[shape])

    def newest_version(self, path):
        return str(self.now)

    def watch(self, path, shape, version, seconds):
        for event, manifest in self._between(path, self._check(version), self.now):
            yield Event(event, msgspec.json.decode(json.dumps(manifest), type=shape))

    def close(self):
        pass

    def _check(self, version):
        if int(version) < self._oldest:
            raise Expired("too old")
        return int(version)

    def _between(self, path, after, until):
        return [change[2:] for change in self._changes if change[1] == path and after < change[0] <= until]
