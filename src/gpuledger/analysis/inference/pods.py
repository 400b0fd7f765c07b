"""Finds the pods that work for served models: those with counters, their workers, and their other replicas."""

import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from gpuledger.analysis.inference.counters import Counters, PodName
from gpuledger.billing.pricing.lookup.attributes import Attributes, WorkloadId
from gpuledger.core import times
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, HOUR_MS, MINUTE_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.settings.schema import Settings
from gpuledger.model.usage import WorkloadRow

# Under these owners, several pods make one replica of a model, and only one of them has its counters.
_OWNERS_OF_WORKERS = ("LeaderWorkerSet", "RayCluster", "RayService")
# Under these, each pod is a replica. Any other owner, such as a workflow, may also have pods that do other work.
_OWNERS_OF_REPLICAS = ("ReplicaSet", "Deployment", "StatefulSet", "DaemonSet", "Revision", "InferenceService", "Job")
# A leader that holds no GPU may have no record, and is then known by the name that its controller gives it.
_LEADER_SUFFIXES = {"LeaderWorkerSet": r"-\d+", "RayCluster": r"-head(-\w+)?"}
# A pod loads its model before it has counters, and its scrapes never quite line up with its holding.
_START_UP_MS = 20 * MINUTE_MS

Owner = tuple[int, str, str]


class ServingPod(NamedTuple):
    """A pod whose cost belongs to one or more models."""

    id: WorkloadId
    owner: str | None
    life: Interval
    models: tuple[str, ...]
    sources: tuple[PodName, ...]
    """The pods whose counters say which models it works for. A pod with counters is its own source."""
    is_counted: bool
    """Whether the sources count its work. That is false for a replica whose own counters were never read."""
    start_up_part: float
    """The part of its time in which it may be starting, and so have no counters."""


def find_serving_pods(snapshot: Snapshot, settings: Settings, counters: Counters) -> dict[WorkloadId, ServingPod]:
    """Returns the pods that work for a model at some time around the counters' month."""
    return {pod.id: pod for pod in _PodFinder(snapshot, settings, counters).find()}


class _PodFinder:
    def __init__(self, snapshot: Snapshot, settings: Settings, counters: Counters) -> None:
        self._counted, self._entries = counters.pods, [one for one in settings.inference.model if one.pods]
        self._records: dict[WorkloadId, list[WorkloadRow]] = {}
        self._names: dict[tuple[int, str], list[PodName]] = {}
        for name in self._counted:
            self._names.setdefault(name[:2], []).append(name)
        for cluster_id in snapshot.catalog.clusters():
            index, namespaces = snapshot.index(cluster_id), {own for where, own in self._names if where == cluster_id}
            # The settings may name pods in any namespace.
            during = counters.during
            for row in index.workloads_during(during) if self._entries else index.workloads_in(namespaces, during):
                if row.namespace:
                    self._records.setdefault((cluster_id, row.namespace, row.workload, row.uid), []).append(row)
        attributes = Attributes(snapshot, (BEGINNING_MS, FOREVER_MS), settings.telemetry.max_gap_ms)
        self._owners = {
            pod: max((attributes.owners(pod[0], row) for row in rows), key=len) for pod, rows in self._records.items()
        }
        self._counted_under: dict[Owner, set[PodName]] = {}
        for pod in filter(self._has_counters, self._records):
            for owner in self._owners[pod]:
                self._counted_under.setdefault((*pod[:2], owner), set()).add(pod[:3])

    def find(self) -> Iterator[ServingPod]:
        for pod, owners in self._owners.items():
            sources, is_counted = self._find_sources(pod, owners)
            models = sorted({model for source in sources for model in self._counted[source]})
            if not self._has_counters(pod) and (named := self._models_named_for(pod)):
                models, is_counted = named, True
                sources = [name for name, own in self._counted.items() if own.keys() & named]
            if models:
                owner, life = owners[-1] if owners else None, self._life_of(pod)
                start_up_part = _START_UP_MS / max(life[1] - life[0], 2 * _START_UP_MS)
                yield ServingPod(pod, owner, life, tuple(models), tuple(sorted(sources)), is_counted, start_up_part)

    def _find_sources(self, pod: WorkloadId, owners: Sequence[str]) -> tuple[Sequence[PodName], bool]:
        """Returns the pods whose counters tell what a pod works for, and whether they count its work."""
        if self._has_counters(pod):
            return [pod[:3]], True
        cluster_id, namespace, name, _ = pod
        # A LeaderWorkerSet's workers are a StatefulSet that has the name of their leader.
        leader = cluster_id, namespace, name.rpartition("-")[0]
        has_leader = any(one == f"StatefulSet/{leader[2]}" or one.startswith("LeaderWorkerSet/") for one in owners)
        if has_leader and leader in self._counted:
            return [leader], True
        for owner in owners:
            kind, _, owner_name = owner.partition("/")
            if kind in (*_OWNERS_OF_WORKERS, *_OWNERS_OF_REPLICAS):
                found = self._counted_under.get((cluster_id, namespace, owner)) or self._leaders_of(pod, owner)
                if found:
                    # A pod of a numbered group that got this far is in a group whose leader was not read.
                    is_of_other_group = re.fullmatch(rf"{re.escape(owner_name)}(-\d+)+", name)
                    return list(found), kind in _OWNERS_OF_WORKERS and not is_of_other_group
        return [], False

    def _leaders_of(self, pod: WorkloadId, owner: str) -> set[PodName]:
        kind, _, name = owner.partition("/")
        if kind not in _LEADER_SUFFIXES:
            return set()
        pattern = re.escape(name) + _LEADER_SUFFIXES[kind]
        return {other for other in self._names.get(pod[:2], ()) if re.fullmatch(pattern, other[2])}

    def _models_named_for(self, pod: WorkloadId) -> list[str]:
        name = f"{pod[1]}/{pod[2]}"
        return sorted(one.name for one in self._entries if any(fnmatchcase(name, glob) for glob in one.pods))

    def _has_counters(self, pod: WorkloadId) -> bool:
        """Tells whether counters with the pod's name were read in its time, since names are used again."""
        read: Mapping[str, Interval] = self._counted.get(pod[:3], {})
        return any(times.overlap_ms((first, last + HOUR_MS), self._life_of(pod)) for first, last in read.values())

    def _life_of(self, pod: WorkloadId) -> Interval:
        rows = self._records[pod]
        return min(row.start_ms or FOREVER_MS for row in rows), max(row.end_ms or 0 for row in rows)
