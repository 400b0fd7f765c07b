"""Kueue's objects, as its controller writes them. Times are seconds from START."""

import copy
from datetime import timedelta

from gpuledger.model.evidence import RECORDS, WATCHED, Span
from gpuledger.model.readings import Batch
from gpuledger.pipeline.ingest.commit import Window
from gpuledger.pipeline.ingest.sources import kinds
from gpuledger.pipeline.ingest.sources.protocol import AddressedSource
from gpuledger.sources.kubernetes.kueue_queues import CLUSTER_QUEUES, LOCAL_QUEUES, RESOURCE_FLAVORS
from gpuledger.sources.kubernetes.kueue_workloads import WORKLOADS
from gpuledger.sources.kubernetes.tracker import Tracker
from tests.scenario import START, period, unix
from tests.sources.kubernetes.manifests import facts_of

PASSWORD = "open-sesame"
GPU = "nvidia.com/gpu"
RESOURCES = {
    "Workload": WORKLOADS,
    "ClusterQueue": CLUSTER_QUEUES,
    "LocalQueue": LOCAL_QUEUES,
    "ResourceFlavor": RESOURCE_FLAVORS,
}


def stamp(seconds):
    return f"{START + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"


def manifest(kind, name, spec, **metadata):
    return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def queue_objects(namespace="b", name="research", quota=2, product="NVIDIA-H100-80GB-HBM3"):
    """A flavor, a ClusterQueue that may borrow four GPUs, and the LocalQueue `main` that leads to it."""
    resources = [{"name": "cpu", "nominalQuota": "64"}, {"name": GPU, "nominalQuota": quota, "borrowingLimit": "4"}]
    group = {"coveredResources": ["cpu", GPU], "flavors": [{"name": f"{name}-gpus", "resources": resources}]}
    return [
        manifest("ResourceFlavor", f"{name}-gpus", {"nodeLabels": {"nvidia.com/gpu.product": product}}),
        manifest("ClusterQueue", name, {"cohortName": "all", "resourceGroups": [group]}),
        manifest("LocalQueue", "main", {"clusterQueue": name}, namespace=namespace),
    ]


def pod_set(name="main", count=1, gpus=2, labels=None, **spec):
    container = {
        "name": "main",
        "image": "train",
        "command": ["train", PASSWORD],
        "env": [{"name": "PASSWORD", "value": PASSWORD}],
        "resources": {"limits": {GPU: gpus} if gpus else {"cpu": "1"}},
    }
    metadata = {"labels": labels or {}, "annotations": {"example.org/manifest": PASSWORD}}
    return {
        "name": name,
        "count": count,
        "template": {"metadata": metadata, "spec": {"containers": [container]} | spec},
    }


class Workload:
    """A Workload, and each state that it has been in."""

    def __init__(self, created, *pod_sets, owners=("PyTorchJob/ft",), namespace="b", name="job-1", uid=None):
        references = [
            {"apiVersion": "v1", "kind": kind, "name": own, "uid": f"uid-{own}"}
            for kind, own in (owner.split("/") for owner in owners)
        ]
        metadata = {"namespace": namespace, "uid": uid or f"uid-{name}", "creationTimestamp": stamp(created)}
        spec = {"queueName": "main", "podSets": list(pod_sets or [pod_set()])}
        self.now = manifest("Workload", name, spec, ownerReferences=references, **metadata)
        self.now["status"] = self.status = {"conditions": []}
        self.states = []
        self._set(created, QuotaReserved=(False, "Pending"))

    def admit(self, at, queue="research"):
        assignments = [
            {"name": one["name"], "count": one["count"], "flavors": {GPU: f"{queue}-gpus"}}
            | {"resourceUsage": {GPU: str(one["count"] * _gpus_in(one))}}
            for one in self.now["spec"]["podSets"]
        ]
        self.status["admission"] = {"clusterQueue": queue, "podSetAssignments": assignments}
        reset = {"Evicted": (False, "QuotaReserved")} if "schedulingStats" in self.status else {}
        return self._set(at, QuotaReserved=(True, "QuotaReserved"), Admitted=(True, "Admitted"), **reset)

    def evict(self, at, reason="Preempted"):
        """Its pods stop at once. Only a preempted Workload is queued again straight away."""
        evictions = self.status.setdefault("schedulingStats", {"evictions": []})["evictions"]
        evictions.append({"reason": reason, "underlyingCause": str(len(evictions)), "count": 1})
        self._set(at, Evicted=(True, reason))
        self.status.pop("admission", None)
        released = {"QuotaReserved": (False, "Pending"), "Admitted": (False, "NoReservation")}
        return self._set(at, Requeued=(reason == "Preempted", reason), **released)

    def requeue(self, at):
        return self._set(at, Requeued=(True, "BackoffFinished"))

    def activate(self, at, is_active):
        self.now["spec"]["active"] = is_active
        return self._set(at)

    def finish(self, at):
        return self._set(at, Finished=(True, "Succeeded"))

    def delete(self, at):
        self.now["metadata"]["deletionTimestamp"] = stamp(at)
        self._set(at).states.append((at, {"kind": "Workload", "metadata": self.now["metadata"]}))
        return self

    def _set(self, at, **conditions):
        """As in Kubernetes, a condition keeps its time unless its status changes."""
        known = {one["type"]: one for one in self.status["conditions"]}
        for name, (status, reason) in conditions.items():
            is_same = known.get(name, {}).get("status") == str(status)
            since = known[name]["lastTransitionTime"] if is_same else stamp(at)
            known[name] = {"type": name, "status": str(status), "reason": reason, "message": ""}
            known[name]["lastTransitionTime"] = since
        self.status["conditions"] = list(known.values())
        self.states.append((at, copy.deepcopy(self.now)))
        return self


def _gpus_in(one):
    return one["template"]["spec"]["containers"][0]["resources"]["limits"].get(GPU, 0)


def watch(books, monkeypatch, start, end, *workloads, cuts=()):
    """Ingests what a watch from `start` to `end` would see, in a window for each cut. It lags by 0.2 s."""
    states = [(start, one) for one in queue_objects()]
    for workload in workloads:
        states += [(start, one) for at, one in workload.states if at <= start][-1:]
        states += [(at + 0.2, one) for at, one in workload.states if start < at < end]
    tracker, windows, from_ms = Tracker(), [], round(unix(start) * 1000)
    for at, state in sorted([*states, *((cut, None) for cut in (*cuts, end))], key=lambda pair: pair[0]):
        at_ms = round(unix(at) * 1000)
        if state:
            uid = state["metadata"].get("uid") or state["kind"] + state["metadata"]["name"]
            tracker.see(uid, facts_of(RESOURCES[state["kind"]], state), at_ms, at_ms)
        else:
            facts = {**tracker.take(at_ms), RECORDS: [Span("complete", (), WATCHED, from_ms, at_ms - 1, 1)]}
            windows.append(Window([Batch("default", facts=facts)], (from_ms, at_ms)))
            from_ms = at_ms

    class Replay(AddressedSource):
        name = "replay"
        recognises = staticmethod(lambda address: address == "replay")
        open = classmethod(lambda cls, context, request: cls(context))

        def windows(self, plan, workers, staging):
            yield from windows

    with monkeypatch.context() as patch:
        patch.setattr(kinds, "SOURCES", (Replay, *kinds.SOURCES))
        books.ledger.ingest("replay", period(start, end))
    return books
