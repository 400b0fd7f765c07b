"""Scales a Deployment, a StatefulSet or a LeaderWorkerSet to zero.

It writes only to the `scale` subresource, because the right to patch a Deployment is the right to run anything in its
namespace. That leaves no mark, so the object's generation, which each change of its spec raises, tells what happened.
"""

from gpuledger.actions.levers.objects import Clusters, Manifest, retry_on_conflict, value_at
from gpuledger.actions.levers.owners import OWNER_KINDS, find_owner
from gpuledger.actions.protocols import Actionable, LeverError, Spared
from gpuledger.core.findings import counted
from gpuledger.model.cases import Case, Change, Subject
from gpuledger.model.settings.schema import Settings

SCALED_KINDS = ("Deployment", "StatefulSet", "LeaderWorkerSet")
_WHEN_SCALED = "persistentVolumeClaimRetentionPolicy", "whenScaled"
_RETENTION_FIELDS = ("spec", *_WHEN_SCALED), ("spec", "leaderWorkerTemplate", *_WHEN_SCALED)


class ScaleLever:
    name = "scale"

    def __init__(self, clusters: Clusters, settings: Settings) -> None:
        self._clusters, self._settings = clusters, settings

    def handles(self, subject: Subject) -> bool:
        return subject.kind in SCALED_KINDS and subject.cluster in self._clusters

    def look(self, subject: Subject) -> Actionable | Spared:
        if isinstance(owner := find_owner(self._clusters[subject.cluster], subject, self._settings), Spared):
            return owner
        if not (replicas := _replicas_of(owner.manifest)):
            return Spared(f"{subject.title} has already been scaled to 0.")
        if any(value_at(owner.manifest, path) == "Delete" for path in _RETENTION_FIELDS):
            return Spared(f"Scaling {subject.title} down would delete its volumes.", may_warn=True)
        change = Change(
            lever=self.name,
            action=f"scale it from {counted(replicas, 'replica')} to 0",
            undo=f"scale it back to {counted(replicas, 'replica')}",
            target=owner.uid,
            data={"replicas": replicas, "generation": owner.manifest["metadata"]["generation"]},
        )
        return Actionable(change, owner.snoozed_until_ms)

    def apply(self, case: Case) -> Change:
        def write() -> str:
            found = self._read(case)
            if found and _changes_since(case, found) == 0:
                self._scale(case, found, 0)
            elif not found or _replicas_of(found):
                raise LeverError(f"{case.subject.title} has just been changed or deleted, and was left alone.")
            return ""

        retry_on_conflict(write)
        assert case.change
        return case.change

    def has_applied(self, case: Case) -> bool:
        found = self._read(case)
        return found is not None and not _replicas_of(found)

    def undo(self, case: Case) -> str:
        assert case.change
        title, replicas = case.subject.title, case.change.data["replicas"]

        def write() -> str:
            if not (found := self._read(case)):
                return f"{title} is gone, so there was nothing to undo."
            if now := _replicas_of(found):
                return f"{title} has {counted(now, 'replica')} again, and was left as it is."
            if _changes_since(case, found) != 1:
                return f"Somebody else has since changed {title}, and it was left at 0 replicas."
            self._scale(case, found, replicas)
            return f"{title} was scaled back to {counted(replicas, 'replica')}."

        return retry_on_conflict(write)

    def _read(self, case: Case) -> Manifest | None:
        assert case.change
        subject, kind = case.subject, OWNER_KINDS[case.subject.kind].kind
        return self._clusters[subject.cluster].read_same(kind, subject.namespace, subject.name, case.change.target)

    def _scale(self, case: Case, seen: Manifest, replicas: int) -> None:
        kind = OWNER_KINDS[case.subject.kind].kind
        self._clusters[case.subject.cluster].patch(kind, seen, {"spec": {"replicas": replicas}}, "/scale")


def _replicas_of(manifest: Manifest) -> int:
    return int(manifest["spec"].get("replicas", 1))


def _changes_since(case: Case, manifest: Manifest) -> int:
    """Returns how often the object's spec has changed since `look` saw it."""
    assert case.change
    return int(manifest["metadata"]["generation"] - case.change.data["generation"])
