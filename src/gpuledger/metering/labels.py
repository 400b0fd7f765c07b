"""Weighs the labels on readings against the scheduler's records.

Where a record covers a label, the label says only which device the workload had (rule 7). Elsewhere the label names the
holder (rule 9). Labels that lag at a handover are allowed for (rule 10).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, Interval, within, without
from gpuledger.metering.exporter_pods import ExporterPods
from gpuledger.metering.holdings import History, Holding, Unrecorded
from gpuledger.metering.placement.device_allocations import Named
from gpuledger.metering.pods.records import same_pod
from gpuledger.metering.readings.timelines import Naming, Timelines
from gpuledger.metering.runs.run_records import held_intervals, workloads_of
from gpuledger.metering.spans import Nearby, Timeline
from gpuledger.model.evidence import Kind, Origin, Subject
from gpuledger.model.usage import Workload

_NO_HISTORY = History()
# An observation is the name of a part of a NodeSnapshot, a start, an end, and a value that the part has meanwhile.
Observation = tuple[str, int, int, object]


def holder_named(origin: Origin, exporters: ExporterPods) -> Workload | None:
    """Returns the pod that a series' labels name, unless it is an exporter's, or else the job (rule 9)."""
    if origin.pod and not exporters.named_in(origin):
        return Workload(origin.namespace, origin.pod, origin.pod_uid)
    return job_named(origin)


def job_named(origin: Origin) -> Workload | None:
    if not origin.job:
        return None
    return Workload(
        "", origin.job, "", account=origin.account, user=origin.user, partition=origin.partition, qos=origin.qos
    )


def job_histories(runs: pa.Table, named_jobs: Mapping[str, bool]) -> dict[Subject, History]:
    """Returns the history of each Slurm job that labels name.

    A label may have a run's raw id or the id that users know. Unlike pods' names, neither id is reused.
    """
    histories = {
        Subject(Kind.JOB, job): History(on_record={"": [(BEGINNING_MS, FOREVER_MS)] if known else []})
        for job, known in named_jobs.items()
    }
    ids = pa.array(list(named_jobs), pa.string())
    runs = runs.filter(pc.or_(pc.is_in(runs["job"], ids), pc.is_in(runs["raw_id"], ids)))
    columns = [edges.tolist() for edges in held_intervals(runs)] + [runs[c].to_pylist() for c in ("raw_id", "gres")]
    for workload, start_ms, end_ms, raw_id, gres in zip(workloads_of(runs), *columns, strict=True):
        for job in {workload.name, raw_id} & named_jobs.keys():
            history = histories[Subject(Kind.JOB, job)]
            # Here it matters only whether the record counts GPUs, and not how many.
            requests = (("gpu", 1),) if gres else ()
            history.holdings.append((start_ms, end_ms, Holding(workload, "", requests, start_ms, fading=False)))
            history.on_record[""].append((start_ms, end_ms))
    return histories


@dataclass
class Records:
    """What the schedulers know of the workloads that labels name."""

    histories: Mapping[Subject, History]
    outages: list[Interval]
    """The times in which kube-state-metrics, or a shard of it, was silent."""
    handover_ms: int
    """The time by which a label may lag behind the scheduler."""
    _holdings: dict[Subject, Nearby[tuple[int, int, Holding]]] = field(default_factory=dict)

    def history_of(self, workload: Workload) -> History:
        return self.histories.get(self._subject(workload), _NO_HISTORY)

    def holdings_near(self, workload: Workload, start: int, end: int) -> Timeline[Holding]:
        """Returns the workload's holdings that are within a handover of an interval, and perhaps some others."""
        subject = self._subject(workload)
        if subject not in self._holdings:
            pieces = self.history_of(workload).holdings
            self._holdings[subject] = Nearby([(piece[0], piece[1], piece) for piece in pieces])
        near = self._holdings[subject](start - self.handover_ms, end + self.handover_ms)
        return [piece for piece in near if same_pod(workload.uid, piece[2].workload.uid)]

    def _subject(self, workload: Workload) -> Subject:
        pod = Subject(Kind.POD, f"{workload.namespace}/{workload.name}")
        return pod if workload.namespace or pod in self.histories else Subject(Kind.JOB, workload.name)


def observations(timelines: Timelines, records: Records) -> Iterator[tuple[str, str, int, int, object]]:
    """Yields all that the readings show of devices and their holders, with the records applied (rule 7).

    Each item is a card's UUID, followed by the fields of an Observation.
    """
    for start, end, uuid in timelines.cards_seen():
        yield uuid, "seen", start, end, uuid
    for start, end, device in timelines.slices_seen():
        yield device.card, "slices", start, end, device
    for start, end, naming in timelines.namings():
        holdings = records.holdings_near(naming.workload, start, end)
        for observation in _apply_records(naming, start, end, records, holdings):
            yield naming.device.card, *observation
        for observation in _expect_around_label(naming, start, end, timelines, records.handover_ms, holdings):
            yield naming.device.card, *observation


def jobs_in_pods(timelines: Timelines, records: Records) -> Iterator[tuple[str, str, int, int, object]]:
    """Yields items like those of `observations`, for the Slurm jobs that labels name beside a pod."""
    for start, end, (device, job, replica) in timelines.namings():
        for held_from, held_until, holding in records.holdings_near(job, start, end):
            named = Named(device, holding.workload, replica, True)
            yield device.card, "inside", max(start, held_from), min(end, held_until), named


def _apply_records(
    naming: Naming, start: int, end: int, records: Records, holdings: Timeline[Holding]
) -> Iterator[Observation]:
    """Yields what one label counts for.

    Outside the holding that its record gives, a label charges nothing, unless the record's source was silent.
    """
    device, workload, replica = naming
    history = records.history_of(workload)
    on_record = within([(start, end)], history.on_record.get(workload.uid, []))
    for from_ms, until_ms in without([(start, end)], on_record):
        yield "named", from_ms, until_ms, Named(device, workload, replica, False)
    carried = list(_carried_through_outages(history.unrecorded, workload, records.outages))
    for from_ms, until_ms in on_record:
        held = []
        for number, (held_from, held_until, holding) in enumerate([*carried, *holdings]):
            if held_from < until_ms and from_ms < held_until:
                held.append((max(from_ms, held_from), min(until_ms, held_until)))
                yield "named", *held[-1], Named(device, holding.workload, replica, bool(holding.requests))
                if number < len(carried) and holding.requests:
                    yield "holdings", *held[-1], holding
        mislabelled = without([(from_ms, until_ms)], held)
        for piece in mislabelled:
            yield "mislabelled", *piece, device
        # A run that ended before the time being metered is not at hand, so only pods are followed past their end.
        ends = [held_until for _, held_until, holding in holdings if mislabelled and not holding.workload.scheduler]
        for piece in within([(at_ms, at_ms + records.handover_ms) for at_ms in ends], mislabelled):
            yield "vacated", *piece, device


def _carried_through_outages(
    unrecorded: Timeline[Unrecorded], workload: Workload, outages: list[Interval]
) -> Iterator[tuple[int, int, Holding]]:
    """Yields the holdings that labels carry on through an outage of kube-state-metrics."""
    for start, end, (edge_ms, holding) in unrecorded:
        for outage_start, outage_end in outages:
            if outage_start <= edge_ms < outage_end and same_pod(workload.uid, holding.workload.uid):
                yield from ((*piece, holding) for piece in within([(start, end)], [(outage_start, outage_end)]))


def _expect_around_label(
    naming: Naming, start: int, end: int, timelines: Timelines, handover_ms: int, holdings: Timeline[Holding]
) -> Iterator[Observation]:
    """Expects a workload on its device just before its label appears, and just after a reading drops the label."""
    device, _, replica = naming
    for held_from, held_until, holding in holdings:
        if not holding.requests:
            continue
        expected = Named(device, holding.workload, replica, True)
        if held_from < start:
            yield "expected", max(held_from, start - handover_ms), min(held_until, start), expected
        if end < held_until and timelines.has_reading_at(device, end):
            yield "expected", max(held_from, end), min(held_until, end + handover_ms), expected
