"""Holds a LocalQueue of Kueue. With `Hold`, the queue admits nothing more and lets what runs come to its end.

A ClusterQueue is never held, since any namespace that it selects can come to use it.
"""

from gpuledger.actions.levers.objects import ObjectKind, value_at
from gpuledger.actions.levers.owners import check_exemption
from gpuledger.actions.levers.switches import Switch, SwitchLever
from gpuledger.actions.places import LOCAL_QUEUE
from gpuledger.actions.protocols import Actionable, Spared
from gpuledger.model.cases import Subject
from gpuledger.sources.kubernetes.kueue_queues import GROUP, VERSIONS

QUEUE = ObjectKind(LOCAL_QUEUE, GROUP, "localqueues", VERSIONS)
_HOLD = Switch(QUEUE, ("spec", "stopPolicy"), "Hold", "hold new work in it", "let it admit work again")


class LocalQueueLever(SwitchLever):
    name = "kueue"

    def handles(self, subject: Subject) -> bool:
        return subject.kind == LOCAL_QUEUE and subject.cluster in self._clusters

    def look(self, subject: Subject) -> Actionable | Spared:
        objects = self._clusters[subject.cluster]
        queue = objects.read(QUEUE, subject.namespace, subject.name)
        # A queue of the same name that feeds another ClusterQueue may be another team's.
        if not queue or [value_at(queue, ("spec", "clusterQueue"))] != [member.name for member in subject.members]:
            return Spared(f"{subject.title} is gone.")
        if value_at(queue, _HOLD.path) not in (None, "None"):
            return Spared(f"Somebody else already holds {subject.title}.")
        change = _HOLD.plan(self.name, queue, queue["metadata"]["uid"])
        return check_exemption(objects, subject, []) or Actionable(change)
