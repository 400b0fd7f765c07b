"""Cordons a Kubernetes node. No pod is evicted: what runs there comes to its own end."""

from gpuledger.actions.levers.annotations import annotations_of, is_exempt, is_marked
from gpuledger.actions.levers.objects import ObjectKind, other_managers, value_at
from gpuledger.actions.levers.switches import Switch, SwitchLever
from gpuledger.actions.protocols import Actionable, Hold, Spared
from gpuledger.model.cases import NODE, Case, Subject

NODE_KIND = ObjectKind(NODE, "", "nodes")
_CORDON = Switch(NODE_KIND, ("spec", "unschedulable"), True, "cordon it", "uncordon it")


class CordonLever(SwitchLever):
    name = "cordon"

    def handles(self, subject: Subject) -> bool:
        return subject.kind == NODE and subject.cluster in self._clusters

    def look(self, subject: Subject) -> Actionable | Spared:
        if not (node := self._clusters[subject.cluster].read(NODE_KIND, "", subject.name)):
            return Spared(f"The API server does not list {subject.title}.")
        if is_exempt(annotations_of(node)):
            return Spared("Its annotation exempts it.")
        if value_at(node, _CORDON.path):
            return Spared(f"Somebody else has cordoned {subject.title}.")
        return Actionable(_CORDON.plan(self.name, node, node["metadata"]["uid"]))

    def find_hold(self, case: Case) -> Hold:
        if not (node := self._read(case)):
            return "theirs"
        if not value_at(node, _CORDON.path):
            return "returned"
        return "ours" if is_marked(node, case) and not any(other_managers(node, _CORDON.path)) else "theirs"

    def note_repair(self, case: Case, repaired_ms: int) -> None:
        """Does nothing, since no hook on a Kubernetes node would refuse work over an old fault."""

    def _say_restored(self, title: str, field: str) -> str:
        return f"Uncordoned {title}."
