"""Turns the facts about one pod's or job's name into its holdings, and the time in which records overrule its labels.

This prepares for rule 7, which `labels` applies.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, Interval, union, within
from gpuledger.metering.pods.object_labels import by_key, labels_and_annotations, merge_labels
from gpuledger.metering.pods.parts import Part, Parts, estimate_gpus, find_parts
from gpuledger.metering.pods.records import LABEL_FACTS, PodRecord, records_of, same_pod
from gpuledger.metering.pods.requests import Requests
from gpuledger.metering.spans import Nearby, Timeline, by_fact, end_of, lasting_timeline
from gpuledger.model.evidence import Kind, Span, Subject
from gpuledger.model.fractions import CARD_OF_NAME, CLAIMED_DEVICE, SIDE_FACTS
from gpuledger.model.hardware import resource_share
from gpuledger.model.reservation_pods import is_reservation_name
from gpuledger.model.usage import Workload, WorkloadRow

NO_POD = Workload("", "", "")


class Holding(NamedTuple):
    """A workload's having some GPUs on one node. The timeline that contains it gives its start and end."""

    workload: Workload
    node: str
    requests: Requests
    """The units of each resource. It is empty where the record has no GPU quantity, which the labels then give."""
    since_ms: int
    """The instant at which the whole holding began."""
    fading: bool
    """Whether this part of the holding is inferred, as it comes after the scheduler last showed the workload."""
    counted: bool = True
    """Whether the scheduler gave the quantity. Labels give that of a DRA claim, which several pods can share."""
    pod: Workload = NO_POD
    """The pod that a Slurm job runs in."""
    parts: Parts = ()
    """The parts of devices that a fraction or a DRA claim gives. They say more than the requests, and replace them."""
    reserves: Parts = ()
    """For a reservation pod, one part with what is known of its card."""


class CardOfName(NamedTuple):
    """A card that a scheduler's gauge gives for a pod's name, in whichever namespace that pod is."""

    node: str
    name: str
    card: str


class Unrecorded(NamedTuple):
    """A holding that may go on after its record breaks off, or before its record begins, as labels name its pod then.

    The pod did hold its GPUs then if the record's edge is that of an outage of its source (rule 7).
    """

    edge_ms: int
    """An instant just outside the record."""
    holding: Holding


@dataclass(slots=True)
class History:
    """What is known of all workloads that have had one name."""

    holdings: Timeline[Holding] = field(default_factory=list)
    on_record: dict[str, list[Interval]] = field(default_factory=dict)
    """By the label's uid, the time in which a record covers the label, which then decides only the cards."""
    unrecorded: Timeline[Unrecorded] = field(default_factory=list)
    tenancies: Timeline[Holding] = field(default_factory=list)
    """A tenant's holdings with some time around each, since its reservation pod comes first and goes last."""
    cards_of_name: Timeline[CardOfName] = field(default_factory=list)
    unbroken: dict[tuple[Workload, str], list[Interval]] = field(default_factory=dict)
    """By pod and node, the time in which the pod was alive, cut at each restart."""
    rows: list[WorkloadRow] = field(default_factory=list)
    """The attributes of the workloads, for reports to look up."""
    host_votes: dict[tuple[str, str], int] = field(default_factory=dict)
    """By an exporter's host name and a scheduler's node name, the milliseconds for which the two went together."""


def build_history(subject: Subject, spans: list[Span], max_gap_ms: int) -> History:
    """Builds the history of one pod's or job's name from the scheduler's facts and the labels' (rule 7)."""
    namespace, name = name_of(subject)
    records = records_of(spans, max_gap_ms)
    labels = [span for span in spans if span.fact in LABEL_FACTS]
    namings: dict[str, list[Span]] = {}
    for span in labels:
        if span.fact == "named":
            namings.setdefault(span.get("uid"), []).append(span)
    history, is_on_record = History(), _record_checker(records)
    for uid, own in sorted(namings.items()):
        named = union([(span.first_ms, span.last_ms + max_gap_ms) for span in own])
        history.on_record[uid] = [run for run in named if is_on_record(uid, run)]
        if history.on_record[uid] != named:
            history.rows += _label_rows(Workload(namespace, name, uid), own, max_gap_ms)
    labels_near = Nearby([(span.first_ms, span.last_ms, span) for span in labels])
    if not namespace:
        for span in by_fact(spans, max_gap_ms).get(CARD_OF_NAME, ()):
            card = CardOfName(span.get("node"), name, span.get("card"))
            history.cards_of_name.append((span.first_ms, end_of(span, max_gap_ms), card))
    beside = Nearby([(span.first_ms, span.last_ms, span) for span in spans if span.fact in SIDE_FACTS])
    claims_of: dict[str, list[Span]] = {}
    for span in spans:
        if span.fact == CLAIMED_DEVICE and span.get("uid"):
            claims_of.setdefault(span.get("uid"), []).append(span)
    for number, record in enumerate(records):
        workload = Workload(namespace, name, record.uid)
        near = labels_near(record.start_ms, record.end_ms)
        # A claim can be read a moment after its pod has ended.
        own = [s for s in beside(record.start_ms, record.end_ms + max_gap_ms) if same_pod(s.get("uid"), record.uid)]
        # One that names the pod by its uid is the pod's own, however late it is read.
        own += claims_of.get(record.uid, ())
        parts = find_parts(record.asked, record.requests, own, (record.start_ms, record.end_ms), max_gap_ms)
        if record.requests or parts or namings:
            holding = _add_record(history, workload, record, parts, near, max_gap_ms)
            for edge_ms, beyond in _beyond_record(records, number):
                _add_unrecorded(history, Unrecorded(edge_ms, holding), beyond, record, labels_near, max_gap_ms)
        elif record.unsized:
            history.rows += _record_rows(workload, record, near)
        for span in near:
            if (host := span.get("host")) and record.node not in ("", host) and _overlap_ms(span, record) > 0:
                link = host, record.node
                history.host_votes[link] = history.host_votes.get(link, 0) + _overlap_ms(span, record)
    return history


def _add_record(
    history: History, workload: Workload, record: PodRecord, parts: Parts, labels: list[Span], max_gap_ms: int
) -> Holding:
    """Adds a pod's record to a history, and returns its holding."""
    if parts and not record.requests:
        record = replace(record, requests=(("gpu", float(len(parts))),))
    counted = bool(record.requests)
    record = record if counted else replace(record, requests=_infer_dra_requests(record, labels, max_gap_ms))
    rows = _record_rows(workload, record, labels)
    is_sized_by_parts = parts and not parts[0].is_unconfirmed
    history.rows += [row._replace(gpus=estimate_gpus(parts) or None) for row in rows] if is_sized_by_parts else rows
    holding = Holding(
        workload, record.node, record.requests, record.start_ms, fading=False, counted=counted, parts=parts
    )
    if (asked := record.asked).reserves or is_reservation_name(workload.namespace):
        holding = holding._replace(reserves=(Part(card=asked.reserved_card, group=min(asked.groups, default="")),))
    if record.node:
        if parts and parts[0].is_tenant:
            history.tenancies.append((record.start_ms - max_gap_ms, record.end_ms + max_gap_ms, holding))
        history.unbroken.setdefault((workload, record.node), []).extend(record.unbroken)
        if record.start_ms < record.last_seen_ms:
            history.holdings.append((record.start_ms, record.last_seen_ms, holding))
        if record.last_seen_ms < record.end_ms:
            history.holdings.append((record.last_seen_ms, record.end_ms, holding._replace(fading=True)))
    return holding


def _beyond_record(records: list[PodRecord], number: int) -> Iterator[tuple[int, Interval]]:
    """For each edge of a record that is only that of its series, yields an instant outside and the time beyond."""
    record = records[number]
    if record.node and not record.has_start:
        yield record.start_ms - 1, (records[number - 1].end_ms if number else BEGINNING_MS, record.start_ms)
    if not record.has_ended:
        yield record.end_ms, (record.end_ms, records[number + 1].start_ms if number + 1 < len(records) else FOREVER_MS)


def _add_unrecorded(
    history: History, unrecorded: Unrecorded, beyond: Interval, record: PodRecord, labels: Nearby[Span], max_gap_ms: int
) -> None:
    """Adds to a history the parts of `beyond` in which labels name the record's pod."""
    named = [
        (span.first_ms, span.last_ms + max_gap_ms)
        for span in labels(*beyond)
        if span.fact == "named"
        and same_pod(span.get("uid"), record.uid)
        and span.first_ms < beyond[1]
        and beyond[0] <= span.last_ms
    ]
    pieces = within(named, [beyond]) if named else []
    history.unrecorded += [(start, end, unrecorded) for start, end in pieces]
    if pieces:
        # A report of only that time still has to find the pod's owner and labels.
        rows = _record_rows(unrecorded.holding.workload, record, labels(record.start_ms, record.end_ms))
        start_ms, end_ms = pieces[0][0], pieces[-1][1]
        history.rows += [
            row._replace(basis="labels", node=None, gpus=None, start_ms=start_ms, end_ms=end_ms) for row in rows
        ]


def _overlap_ms(span: Span, record: PodRecord) -> int:
    return min(span.last_ms + 1, record.end_ms) - max(span.first_ms, record.start_ms)


def name_of(subject: Subject) -> tuple[str, str]:
    """Returns a pod's or job's namespace and name."""
    namespace, _, name = subject.name.partition("/") if subject.kind == Kind.POD else ("", "", subject.name)
    return namespace, name


def _record_checker(records: list[PodRecord]) -> Callable[[str, Interval], bool]:
    """Returns a function that tells whether any record covers a label, given the label's uid and when it was there."""
    placed = [record for record in records if record.node or record.requests]
    uids, known_near = {record.uid for record in placed}, Nearby([(*record.known, record) for record in placed])

    def is_on_record(uid: str, named: Interval) -> bool:
        # Names are reused, so without uids a record covers only the labels that were there during its life.
        return bool(uid and uid in uids) or any(
            not (uid and record.uid) and named[0] < record.known[1] and record.known[0] < named[1]
            for record in known_near(*named)
        )

    return is_on_record


def _infer_dra_requests(record: PodRecord, spans: list[Span], max_gap_ms: int) -> Requests:
    """Returns what a DRA pod holds, from the devices that labels name.

    Such a pod has its devices for life, so they also count for the time in which the labels were silent.
    """
    named_ms: Counter[tuple[str, str]] = Counter()
    for span in spans:
        if span.fact == "claimed" and same_pod(span.get("uid"), record.uid):
            named_ms[span.get("device"), span.get("profile")] += max(0, _overlap_ms(span, record))
    # A device that is named only briefly was that of the pod which had this name before.
    least_ms = min(max_gap_ms, max(named_ms.values(), default=0) / 2)
    profiles = Counter(profile for (_, profile), length_ms in named_ms.items() if length_ms > least_ms)
    return tuple(sorted((f"mig_{profile}" if profile else "gpu", float(count)) for profile, count in profiles.items()))


def _record_rows(workload: Workload, record: PodRecord, labels: list[Span]) -> list[WorkloadRow]:
    during = [s for s in labels if s.fact == "named" and s.first_ms < record.end_ms and record.start_ms <= s.last_ms]
    from_exporter = by_key(max(during, key=lambda span: (span.last_ms, span.detail)).detail) if during else {}
    start_ms, end_ms = (record.start_ms, record.end_ms) if record.node else (None, None)
    return [
        WorkloadRow(
            workload.namespace,
            workload.name,
            workload.uid,
            from_ms=from_ms,
            until_ms=until_ms,
            node=record.node or None,
            start_ms=start_ms,
            end_ms=end_ms,
            created_ms=record.created_ms,
            basis="scheduler",
            state=record.state,
            owner=record.owner,
            priority_class=record.priority_class,
            gpus=sum(count * resource_share(resource) for resource, count in record.requests) or None,
            known_until_ms=record.known[1] if record.state == "Pending" else record.end_ms,
            labels=json.dumps(from_exporter | own),
        )
        for from_ms, until_ms, own in labels_and_annotations(record.labels, record.annotations)
    ]


def _label_rows(workload: Workload, namings: list[Span], max_gap_ms: int) -> list[WorkloadRow]:
    return [
        WorkloadRow(
            workload.namespace,
            workload.name,
            workload.uid,
            from_ms=from_ms,
            until_ms=until_ms,
            node=None,
            start_ms=min(span.first_ms for span in namings),
            end_ms=max(span.last_ms for span in namings),
            created_ms=None,
            basis="labels",
            state=None,
            owner=None,
            priority_class=None,
            gpus=None,
            known_until_ms=None,
            labels=json.dumps(by_key(detail)),
        )
        for from_ms, until_ms, detail in lasting_timeline(namings, max_gap_ms)
    ]


def dated_labels(spans: list[Span], max_gap_ms: int) -> Timeline[dict[str, str]]:
    """Returns a namespace's or a node's labels and annotations over time."""
    labels, annotations = ([span for span in spans if span.fact == fact] for fact in ("labels", "annotations"))
    return labels_and_annotations(merge_labels(labels, max_gap_ms), merge_labels(annotations, max_gap_ms))
