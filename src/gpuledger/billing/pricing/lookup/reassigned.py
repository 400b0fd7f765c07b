"""Finds the reassignments that apply to a group of usage rows (rule 13)."""

from collections.abc import Iterable

from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.billing.pricing.lookup.key_lookup import Group
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.ledger.query.usage import BUCKET
from gpuledger.model.results.reassignments import ReassignedRun, Reassignment


class ReassignedWorkloads:
    """The workloads that some reassignments cover in one period."""

    def __init__(self, reassignments: Iterable[Reassignment], during: Interval, attributes: Attributes) -> None:
        self._attributes = attributes
        self._reassignments = [one for one in reassignments if times.overlap_ms(one.during_ms, during)]
        self._runs: dict[tuple[str, str, str], list[tuple[Reassignment, ReassignedRun]]] = {}
        for one in self._reassignments:
            for run in one.runs:
                self._runs.setdefault((one.cluster, one.namespace or "", run.workload), []).append((one, run))

    def __bool__(self) -> bool:
        return bool(self._reassignments)

    def names_during(self, during: Interval) -> set[str]:
        """Returns the names of the pods and runs that are reassigned in a part of the period."""
        touching = (one for one in self._reassignments if times.overlap_ms(one.during_ms, during))
        return {run.workload for one in touching for run in one.runs}

    def changes_ms(self) -> set[int]:
        """Returns the instants at which a reassignment starts or stops covering its workload."""
        return {edge_ms for one in self._reassignments for edge_ms in one.during_ms}

    def covering(self, group: Group) -> list[Reassignment]:
        """Returns the reassignments of a group's workload at the group's time, oldest first."""
        named = self._runs.get((group["cluster"], group["namespace"] or "", group.get("workload") or ""), ())
        covering = {
            one.id: one
            for one, run in named
            if one.during_ms[0] <= group[BUCKET] < one.during_ms[1] and self._is_same_run(run, group)
        }
        return list(covering.values())

    def _is_same_run(self, run: ReassignedRun, group: Group) -> bool:
        """Tells whether a group with the run's name is that run.

        Better data can change a uid: a pod that only labels named gets one, and a job's start can be corrected. Such
        a run is recognised by its time.
        """
        uid = group["uid"] or ""
        if uid == run.uid:
            return True
        is_another_pod = uid and run.uid and not group["scheduler"]
        if is_another_pod or run.start_ms is None or run.end_ms is None:
            return False
        workload = group["cluster_id"], group["namespace"] or "", group["workload"], uid
        start_ms, end_ms, _ = self._attributes.holding(workload, group["scheduler"])
        if start_ms is None or end_ms is None:
            return False
        return 2 * times.overlap_ms((start_ms, end_ms), (run.start_ms, run.end_ms)) > run.end_ms - run.start_ms
