"""Drains a Slurm node with the case's id in its reason, and resumes it only while it has that reason."""

from collections.abc import Collection
from functools import cached_property

from gpuledger.actions.levers.failures import as_lever_error
from gpuledger.actions.levers.local_slurm import LocalSlurm
from gpuledger.actions.protocols import Actionable, Hold, LeverError, Spared
from gpuledger.core.formatting import printable
from gpuledger.core.hostlist import short_name
from gpuledger.model.cases import NODE, Case, Change, Subject
from gpuledger.model.health import repair_marked_in, with_repair_mark
from gpuledger.sources.slurm import drains

_LONGEST_REASON = 250


class DrainLever:
    name = "drain"

    def __init__(self, slurm: LocalSlurm, kubernetes_clusters: Collection[str] = ()) -> None:
        self._slurm, self._kubernetes_clusters = slurm, kubernetes_clusters

    def handles(self, subject: Subject) -> bool:
        if subject.kind != NODE or not self._slurm.may_be(subject.cluster):
            return False
        # Where a cluster has both schedulers, only Slurm can say whether a node is one of its own.
        return subject.cluster not in self._kubernetes_clusters or self._find_name(subject) is not None

    def look(self, subject: Subject) -> Actionable | Spared:
        name = self._find_name(subject)
        if not name or not (node := self._read(subject, name)):
            return Spared(f"The Slurm of this host does not list {subject.title}.")
        if node.reason and not drains.is_own_reason(node.reason):
            return Spared(f"Somebody else has taken {subject.title} out of service: {printable(node.reason)}")
        if self._find_reservation(name):
            return Spared(f"A certification is testing {subject.title}.")
        return Actionable(
            Change(lever=self.name, action="drain it", undo="resume it", target=name, data={"name": name})
        )

    def apply(self, case: Case) -> Change:
        assert case.change
        name = case.change.target
        # Slurm has no conditional update, so the reason is read once more just before it is set.
        node = self._read(case.subject, name)
        if not node or (node.reason and not drains.is_own_reason(node.reason)):
            raise LeverError(f"Somebody else has just drained or removed {case.subject.title}, and it was left alone.")
        # scontrol takes a double quote for the start or the end of the text.
        reason = f"{_mark_of(case)} {printable(case.reason)}".replace('"', "'")
        with as_lever_error():
            drains.drain(name, reason[:_LONGEST_REASON])
        return case.change

    def has_applied(self, case: Case) -> bool:
        return self.find_hold(case) == "ours"

    def find_hold(self, case: Case) -> Hold:
        assert case.change
        name = case.change.target
        # A test that ends between the two looks moves the node from its reservation back to its reason.
        for _ in range(2):
            if not (node := self._read(case.subject, name)):
                return "theirs"
            if node.reason.startswith(_mark_of(case)) or self._find_reservation(name):
                return "ours"
        return "theirs" if node and node.reason else "returned"

    def note_repair(self, case: Case, repaired_ms: int) -> None:
        assert case.change
        with as_lever_error():
            comment = drains.read_comment(case.change.target)
            if (repair_marked_in(comment) or 0) < repaired_ms:
                drains.set_comment(case.change.target, with_repair_mark(comment, repaired_ms))

    def undo(self, case: Case) -> str:
        assert case.change
        name, title = case.change.target, case.subject.title
        self._slurm.require(case.subject.cluster)
        if reservation := self._find_reservation(name):
            raise LeverError(
                f"A certification is testing {title} in the reservation {reservation}, and would drain it again. "
                "The policy cancels a run of its own in its next round. End any other with `gpuledger certify cancel`."
            )
        if not (node := self._read(case.subject, name)):
            return f"Slurm no longer lists {title}, so there was nothing to undo."
        if not node.reason:
            return f"Somebody else has already resumed {title}."
        if not node.reason.startswith(_mark_of(case)):
            return f"Somebody else has since given {title} a reason of their own, and it was left as it is."
        with as_lever_error():
            drains.resume(name)
        return f"Resumed {title}."

    @cached_property
    def _names(self) -> dict[str, str]:
        """Slurm's name for each node, by that name and by its short form."""
        with as_lever_error():
            names = list(drains.read_nodes())
        return {short_name(name): name for name in names} | {name: name for name in names}

    def _find_name(self, subject: Subject) -> str | None:
        """Returns a name that Slurm itself lists, so that no name in telemetry is ever taken for a list of hosts."""
        if not self._slurm.is_named(subject.cluster):
            return None
        return self._names.get(subject.name) or self._names.get(short_name(subject.name))

    def _read(self, subject: Subject, name: str) -> drains.NodeState | None:
        self._slurm.require(subject.cluster)
        with as_lever_error():
            return drains.read_nodes([name]).get(name)

    def _find_reservation(self, name: str) -> str | None:
        with as_lever_error():
            return next((own for own, nodes in drains.read_reservations().items() if name in nodes), None)


def _mark_of(case: Case) -> str:
    return f"{drains.CASE_REASON_PREFIX}{case.id}:"
