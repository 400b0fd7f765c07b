"""Sets one field of a Kubernetes object, such as `spec.suspend`, and later puts back exactly what it had."""

from typing import Any, NamedTuple

from gpuledger.actions.levers.annotations import is_marked, mark_of
from gpuledger.actions.levers.objects import (
    Clusters,
    Manifest,
    ObjectKind,
    other_managers,
    retry_on_conflict,
    value_at,
)
from gpuledger.actions.protocols import LeverError
from gpuledger.model.cases import Case, Change


class Switch(NamedTuple):
    """A field that stops an object, with the words that describe setting and resetting it."""

    kind: ObjectKind
    path: tuple[str, ...]
    value: Any
    action: str
    undo: str

    def plan(self, lever: str, manifest: Manifest, target: str) -> Change:
        data = {
            "kind": list(self.kind),
            "name": manifest["metadata"]["name"],
            "uid": manifest["metadata"]["uid"],
            "path": list(self.path),
            "before": value_at(manifest, self.path),
            "after": self.value,
        }
        return Change(lever=lever, action=self.action, undo=self.undo, target=target, data=data)


class SwitchLever:
    """Makes and undoes the changes that `Switch.plan` gives. One write sets the field and marks the object."""

    def __init__(self, clusters: Clusters) -> None:
        self._clusters = clusters

    def apply(self, case: Case) -> Change:
        assert case.change
        data = case.change.data

        def write() -> str:
            found = self._read(case)
            if not is_marked(found, case):
                if not found or value_at(found, data["path"]) != data["before"]:
                    raise LeverError(f"{case.subject.title} has just been changed or deleted, and was left alone.")
                self._patch(case, found, mark_of(case), _nest(data["path"], data["after"]))
            return ""

        retry_on_conflict(write)
        return case.change

    def has_applied(self, case: Case) -> bool:
        return is_marked(self._read(case), case)

    def undo(self, case: Case) -> str:
        assert case.change
        data, title, no_mark = case.change.data, case.subject.title, dict.fromkeys(mark_of(case))
        field = data["path"][-1]

        def write() -> str:
            if not (found := self._read(case)):
                return f"{title} is gone, so there was nothing to undo."
            if not is_marked(found, case):
                return f"{title} no longer has this change, and was left as it is."
            # Somebody who took the value off and set it again wants it for a reason of their own.
            if value_at(found, data["path"]) != data["after"] or any(other_managers(found, data["path"])):
                self._patch(case, found, no_mark, {})
                return f"Somebody else has since set {field} of {title}, and it was left as it is."
            self._patch(case, found, no_mark, _nest(data["path"], data["before"]))
            return self._say_restored(title, field)

        return retry_on_conflict(write)

    def _say_restored(self, title: str, field: str) -> str:
        return f"{title} has its {field} as it was before."

    def _read(self, case: Case) -> Manifest | None:
        assert case.change
        subject, data = case.subject, case.change.data
        kind = ObjectKind(*data["kind"])
        return self._clusters[subject.cluster].read_same(kind, subject.namespace, data["name"], data["uid"])

    def _patch(self, case: Case, seen: Manifest, mark: dict[str, Any], changes: Manifest) -> None:
        assert case.change
        annotations = mark | (value_at(changes, ("metadata", "annotations")) or {})
        kind = ObjectKind(*case.change.data["kind"])
        self._clusters[case.subject.cluster].patch(kind, seen, changes | {"metadata": {"annotations": annotations}})


def _nest(path: list[str], value: Any) -> Manifest:
    """Returns a merge patch that sets one field. A value of None removes the field."""
    return {path[0]: _nest(path[1:], value) if path[1:] else value}
