"""Works out the waits of a Kubernetes cluster, whose jobs can wait before they have any pods.

A pod waits from its creation until it has a node. If its job was held back, the job's first pods take over that wait,
and the job has a wait of its own only for the pods that it did not get. So no time is counted twice.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from gpuledger.analysis.waits.queue_records import QueueRecords
from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.billing.pricing.lookup.owners import owners_in
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, SECOND_MS, Interval
from gpuledger.ledger.catalog.index import Index
from gpuledger.metering.pods.object_labels import labels_and_annotations
from gpuledger.metering.queues.admissions import AT_ONCE_MS, Admission, PodSet, Stay
from gpuledger.model.evidence import UNSIZED
from gpuledger.model.hardware import label_key
from gpuledger.model.reservation_pods import is_reservation_name
from gpuledger.model.usage import WorkloadRow

# A Job that starts this soon after its creation was not held back.
_UNHELD_MS = 30 * SECOND_MS
# Two controllers' times can be this far out of order. That of a Job makes its pods before it notes its start.
_SKEW_MS = 10 * SECOND_MS
# Kueue holds back these kinds, and any whose name ends in "Job", by suspending them. They then have no pods.
_SUSPENDED_KINDS = ("Job", "JobSet", "RayCluster", "RayService", "AppWrapper", "SparkApplication")
_POD_GROUP_KEY = "label:kueue.x-k8s.io/pod-group-name"
_CLUSTER_QUEUE_LABEL = "kueue.x-k8s.io/cluster-queue-name"
_KUEUE_PREFIX = label_key("kueue.x-k8s.io/")
PodId = tuple[str, str, str]


@dataclass(slots=True)
class Wait:
    """The wait of one pod, or of some like pods that a job is yet to get."""

    row: WorkloadRow
    queued_ms: int
    """When the wait began, or 0 if that is not known."""
    start_ms: int
    """When the pod got its node, or 0 if it did not."""
    left_ms: int
    """When the wait ended, or FOREVER_MS if it was still going on when the data ended."""
    pods: int = 1
    gpu_model: str = ""
    """The model that a job without a node asks for, where that is known."""
    may_have_been_held: bool = False
    """Whether the pod's job is of a kind that Kueue suspends, and no record says for how long it was."""
    is_partial: bool = False
    """Whether the job is known to have waited before `queued_ms` as well."""
    preempted_ms: int = 0
    """When the run that followed this wait was ended by preemption, or 0 if it was not."""
    fits_no_card: bool = False
    """Whether the pod asks for more memory than any card that the cluster can have."""

    @property
    def is_in_kueue(self) -> bool:
        """Whether the pod has one of the labels that Kueue gives to the pods of its jobs."""
        labels = self.row.labels
        return _KUEUE_PREFIX in labels and any(name.startswith(_KUEUE_PREFIX) for name in json.loads(labels))


class PodWaits:
    """The waits of the pods and jobs of one cluster that had not ended when a period began."""

    def __init__(
        self, index: Index, attributes: Attributes, records: QueueRecords, period: Interval, reserving: Collection[str]
    ) -> None:
        """`reserving` has the namespaces that the settings give for reservation pods."""
        self._index, self._attributes, self._records = index, attributes, records
        rows = [row for row in index.workloads_during((period[0], period[0])) if row.gpus is not None]
        rows += index.workloads_not_started_by(period[0])
        if index.spans(UNSIZED):
            rows += index.waiting_pods_without_gpus(period[0])
        # A reservation pod is nobody's work. It only holds a card for tenants, who have waits of their own.
        rows = [row for row in rows if not (row.namespace in reserving or is_reservation_name(row.namespace))]
        self._of_pods = {_id_of(row): self._own_wait(row) for row in rows}

    def last_seen_waiting_ms(self) -> int:
        """Returns the last time at which anything was seen to wait. That may be all that the records show."""
        pods = [wait.row.known_until_ms or 0 for wait in self._of_pods.values() if wait.row.state == "Pending"]
        jobs = [stay.left_ms for one in self._records.admissions for stay, _ in one.stays if stay.is_open]
        return max([*pods, *jobs], default=0)

    def waits(self, current_from_ms: int) -> list[Wait]:
        """Returns all the waits. A job that was seen waiting at `current_from_ms` or later is still waiting.

        Call it only once, since it changes the pods' own waits.
        """
        of_pods = dict(self._of_pods)
        of_jobs = defaultdict(list)
        for wait in of_pods.values():
            if wait.row.owner and wait.row.owner.startswith("Job/"):
                of_jobs[wait.row.namespace, wait.row.owner].append(wait)
        for (namespace, owner), waits in of_jobs.items():
            self._add_suspensions(namespace, owner, waits)
        if not self._records.admissions:
            return list(of_pods.values())
        by_job = self._by_job(of_pods.values())
        admitted: list[Wait] = []
        for admission in self._records.admissions:
            names = [f"Pod/{name}" for name in admission.members] + [f"Workload/{admission.name}"]
            # Several Workloads can share an owner, such as a LeaderWorkerSet, and then each names its own pods.
            names += [] if admission.members else [admission.owner]
            pods = {_id_of(wait.row): wait for name in names for wait in by_job.get((admission.namespace, name), ())}
            _note_evictions(admission, pods.values())
            unclaimed = [wait for pod, wait in pods.items() if pod in of_pods]
            own = list(self._waits_of_admission(admission, unclaimed, current_from_ms))
            gated = [wait for wait in unclaimed if admission.is_held and admission.members and not wait.start_ms]
            for wait in (*own, *gated):
                of_pods.pop(_id_of(wait.row), None)
            admitted += own
        return [*of_pods.values(), *admitted]

    def job_of(self, wait: Wait) -> tuple[str, str]:
        """Names what a scheduler's gauge of waiting jobs counts as one, such as a JobSet with all its Jobs."""
        owners = self._attributes.owners(self._index.cluster_id, wait.row)
        # Each Job of a CronJob is queued by itself.
        jobs = [owner for owner in owners if is_suspended_kind(owner) and not owner.startswith("CronJob/")]
        return wait.row.namespace, jobs[-1] if jobs else wait.row.workload

    def _own_wait(self, row: WorkloadRow) -> Wait:
        state = self._attributes.state(self._index.cluster_id, row)
        return Wait(
            row,
            queued_ms=row.created_ms or 0,
            start_ms=row.start_ms or 0,
            left_ms=row.start_ms or (FOREVER_MS if state == "Pending" else row.known_until_ms or 0),
            may_have_been_held=is_suspended_kind(row.owner),
            preempted_ms=(row.end_ms or 0) if state == "Preempted" else 0,
        )

    def _add_suspensions(self, namespace: str, owner: str, waits: list[Wait]) -> None:
        """Gives a Job's pods the time for which the Job was suspended, as its times of creation and start tell.

        A Job has a new start each time that it is resumed, and a name has a new creation each time that it is reused.
        """
        if not (spans := [span for span in owners_in(self._index).spans_of(namespace, owner) if span.fact != "owner"]):
            return
        creations_ms, starts_ms = (
            sorted({int(span.get("at_ms")) for span in spans if span.fact == fact}) for fact in ("created", "started")
        )
        if not creations_ms:
            return
        for wait in waits:
            wait.may_have_been_held = False
        if len(creations_ms) == len(starts_ms) == 1 and starts_ms[0] - creations_ms[0] <= _UNHELD_MS:
            return
        # The Job may have lost its earlier pods before the period began.
        of_pods = {_id_of(row): self._own_wait(row) for row in self._index.workloads_owned_by(namespace, owner)}
        of_pods |= {_id_of(wait.row): wait for wait in waits}
        pods = [wait for wait in of_pods.values() if wait.row.created_ms]
        for created_ms, reused_ms in pairwise([*creations_ms, FOREVER_MS]):
            own = [wait for wait in pods if created_ms <= _created_ms(wait) < reused_ms]
            own_starts_ms = [at_ms for at_ms in starts_ms if created_ms <= at_ms < reused_ms]
            _add_resumptions(own, created_ms, own_starts_ms or sorted(map(_created_ms, own))[:1])

    def _by_job(self, waits: Iterable[Wait]) -> dict[tuple[str, str], list[Wait]]:
        """Returns the pods' waits under their namespace and each name by which a Workload may know them."""
        found = defaultdict(list)
        for wait in waits:
            row, cluster_id = wait.row, self._index.cluster_id
            names = {f"Pod/{row.workload}", *self._attributes.owners(cluster_id, row)}
            if group := self._attributes.own_label(_POD_GROUP_KEY, row):
                names.add(f"Workload/{group}")
            for name in names:
                found[row.namespace, name].append(wait)
        return found

    def _waits_of_admission(self, admission: Admission, pods: list[Wait], current_from_ms: int) -> Iterator[Wait]:
        """Yields the waits of a Workload: those of its pods, and those for the pods that it did not have."""
        pods = sorted(pods, key=lambda wait: (_created_ms(wait), _id_of(wait.row)))
        cluster_queue = self._records.cluster_queue_of(admission.namespace, admission.local_queue)
        queue_model = self._records.model_of_queue(cluster_queue)
        for stay, pod_sets in admission.stays:
            left_ms = FOREVER_MS if stay.is_open and stay.left_ms >= current_from_ms else stay.left_ms
            missing = Counter({number: pod_set.pods for number, pod_set in enumerate(pod_sets)})
            first_pods = [wait for wait in pods if _was_waiting_in(wait, stay)][: missing.total()]
            for wait in first_pods:
                number = min(+missing, key=lambda number: abs((pod_sets[number].gpus or 0) - (wait.row.gpus or 0)))
                missing[number] -= 1
                yield replace(_during(wait, stay, admission), gpu_model=pod_sets[number].gpu_model or queue_model)
            if stay.was_admitted:
                taken = {_id_of(wait.row) for wait in first_pods}
                pods = [wait for wait in pods if _id_of(wait.row) not in taken]
            # A job whose pods were never seen counts as started when it was admitted.
            start_ms = left_ms if stay.was_admitted and not first_pods else 0
            for number, count in (+missing).items():
                row = _row_of_pod_set(admission, pod_sets[number], cluster_queue, is_waiting=left_ms == FOREVER_MS)
                yield Wait(row, stay.queued_ms, start_ms, left_ms, count, pod_sets[number].gpu_model or queue_model)


def _add_resumptions(pods: list[Wait], created_ms: int, starts_ms: list[int]) -> None:
    """Lets the first pods after each start of a Job wait from when the Job was created, or lost its earlier pods."""
    for before_ms, start_ms in pairwise([created_ms, *starts_ms]):
        earlier = [wait for wait in pods if before_ms - _SKEW_MS <= _created_ms(wait) < start_ms - _SKEW_MS]
        queued_ms = min(start_ms, max([before_ms, *map(_gone_ms, earlier)]))
        for wait in earlier:
            if wait.start_ms and wait.row.state != "Succeeded" and _gone_ms(wait) >= queued_ms - AT_ONCE_MS:
                wait.preempted_ms = _gone_ms(wait)
        first = [wait for wait in pods if -_SKEW_MS <= _created_ms(wait) - start_ms <= AT_ONCE_MS]
        # A pod that replaces one which failed at once did not wait for the Job.
        first_end_ms = min(map(_gone_ms, first), default=0)
        for wait in first:
            if start_ms - queued_ms > _UNHELD_MS and _created_ms(wait) < first_end_ms:
                wait.queued_ms = queued_ms


def _note_evictions(admission: Admission, pods: Iterable[Wait]) -> None:
    """Marks the pods that Kueue preempted. Its reason overrules what a Job's suspension suggests."""
    for wait in pods:
        for at_ms, reason in admission.evictions:
            has_succeeded = wait.row.state == "Succeeded" and _gone_ms(wait) < at_ms
            if 0 < wait.start_ms < at_ms <= _gone_ms(wait) + AT_ONCE_MS and not has_succeeded:
                is_preempted = reason == "Preempted" or wait.row.state == "Preempted"
                wait.preempted_ms = _gone_ms(wait) if is_preempted else 0


def _was_waiting_in(wait: Wait, stay: Stay) -> bool:
    """Tells whether a pod waited during a stay of its job, or was made when the stay ended in admission."""
    if stay.was_admitted:
        return _created_ms(wait) <= stay.left_ms + AT_ONCE_MS and wait.left_ms >= stay.left_ms - _SKEW_MS
    # After a Workload was last seen, a Job's own times can still tell how its wait ended.
    since_ms = wait.queued_ms if stay.is_open and wait.queued_ms else _created_ms(wait)
    return since_ms <= stay.left_ms and wait.left_ms > stay.queued_ms


def _during(wait: Wait, stay: Stay, admission: Admission) -> Wait:
    """Returns a pod's wait as a part of its job's stay. It goes on after admission, until the pod has a node."""
    if not stay.queued_ms:
        # The job has run before, so a wait that reaches back to its creation would have that run in it.
        if wait.may_have_been_held or wait.queued_ms <= admission.created_ms:
            return replace(wait, queued_ms=wait.row.created_ms or 0, is_partial=True)
        return wait
    wait = replace(wait, queued_ms=stay.queued_ms, may_have_been_held=False)
    if stay.was_admitted or stay.is_open:
        return wait
    return replace(wait, start_ms=0, left_ms=min(wait.left_ms, stay.left_ms), preempted_ms=0)


def _row_of_pod_set(admission: Admission, pod_set: PodSet, cluster_queue: str, is_waiting: bool) -> WorkloadRow:
    """Returns a record for pods that do not exist, so that their team and other keys are found as for any pod."""
    always = [(BEGINNING_MS, FOREVER_MS, pod_set.metadata)]
    ((_, _, labels),) = labels_and_annotations(always, always)
    if cluster_queue:
        labels[label_key(_CLUSTER_QUEUE_LABEL)] = cluster_queue
    return WorkloadRow(
        admission.namespace,
        admission.owner.partition("/")[2] or admission.name,
        admission.uid,
        from_ms=BEGINNING_MS,
        until_ms=FOREVER_MS,
        node=None,
        start_ms=None,
        end_ms=None,
        created_ms=None,
        basis="scheduler",
        state="Pending" if is_waiting else None,
        owner=admission.owner or None,
        priority_class=pod_set.priority_class or None,
        gpus=pod_set.gpus,
        known_until_ms=None,
        labels=json.dumps(labels),
    )


def is_suspended_kind(owner: str | None) -> bool:
    """Tells whether Kueue holds back an owner of this kind by suspending it."""
    return (owner or "").partition("/")[0].endswith(_SUSPENDED_KINDS)


def _id_of(row: WorkloadRow) -> PodId:
    return row.namespace, row.workload, row.uid


def _created_ms(wait: Wait) -> int:
    return wait.row.created_ms or wait.start_ms


def _gone_ms(wait: Wait) -> int:
    """Returns when a pod ended, or when it was last seen."""
    return wait.row.known_until_ms or 0
