"""Reads what the ledger knows of one cluster's queues, and of the jobs that Kueue admits to them."""

from functools import cache, cached_property

from gpuledger.core.times import FOREVER_MS, Interval, union
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.catalog.packed_facts import unpack_facts
from gpuledger.metering.queues.admissions import Admission, admissions_of
from gpuledger.metering.queues.figures import Queue, queues_in
from gpuledger.metering.spans import latest
from gpuledger.model.evidence import Facts, Kind, Subject
from gpuledger.model.queue_gauges import KUEUE


class QueueRecords:
    """The queues and admissions from the start of a period on. Each part is read when it is first needed."""

    def __init__(self, index: Index, period: Interval, max_gap_ms: int) -> None:
        self._index, self._period, self._max_gap_ms = index, period, max_gap_ms
        self.model_of_queue = cache(self._find_model_of_queue)
        self._name_in = cache(self._find_name_in)

    @cached_property
    def queues(self) -> list[Queue]:
        return queues_in(self._facts(Kind.QUEUE, self._period), self._max_gap_ms)

    @cached_property
    def admissions(self) -> list[Admission]:
        facts = self._facts(Kind.ADMISSION, (self._period[0], FOREVER_MS))
        return [admission for subject, spans in facts.items() for admission in admissions_of(subject, spans)]

    @cached_property
    def time_with_workloads(self) -> list[Interval]:
        """The time in which Kueue's Workloads were being read, which say more than its gauges do."""
        # A reader may be allowed to list the queues and not the Workloads.
        if not self._index.has_any(Kind.ADMISSION):
            return []
        return union(interval for queue in self.queues for interval in queue.time_listed())

    def model_of_flavor(self, flavor: str) -> str:
        """Returns the GPU model that a flavor's node labels name, or "" if they name none."""
        return self._name_in(Subject(Kind.FLAVOR, flavor))

    def cluster_queue_of(self, namespace: str, local_queue: str) -> str:
        return self._name_in(Subject(Kind.LOCAL_QUEUE, f"{namespace}/{local_queue}"))

    def _find_model_of_queue(self, cluster_queue: str) -> str:
        """Returns the GPU model of all the flavors of a ClusterQueue, or "" if they differ."""
        facts = self._index.facts_about([Subject(Kind.QUEUE, f"{KUEUE}/{cluster_queue}")])
        flavors = [flavor for queue in queues_in(facts, self._max_gap_ms) for flavor in queue.flavors]
        models = set(map(self.model_of_flavor, flavors))
        return models.pop() if len(models) == 1 else ""

    def _find_name_in(self, subject: Subject) -> str:
        span = latest(self._index.spans(subject))
        return span.get("name") if span else ""

    def _facts(self, kind: Kind, during: Interval) -> Facts:
        return unpack_facts(self._index.packed_during(kind, during)) if self._index.has_any(kind) else {}
