"""Finds when nodes and cards were known to be faulty: after a failed certification, or after a fatal XID."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuledger.core import times
from gpuledger.core.hostlist import short_name
from gpuledger.core.times import DAY_MS, FOREVER_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.nodes.certification import time_failed
from gpuledger.metering.nodes.fleet import Fleet, build_fleet
from gpuledger.metering.spans import value_at
from gpuledger.model.evidence import Kind, Span, Subject
from gpuledger.model.results.faults import NodeEvent
from gpuledger.model.xids import FATAL_XIDS, describe_xid

# DCGM shows an XID until there is another, so the data does not say when the card recovered.
_LONGEST_XID_MS = DAY_MS


class Fault(NamedTuple):
    cluster_id: int
    node: str | None
    gpu: str | None
    """The faulty card, or None if the fault is of the whole node."""
    cause: str
    during: Interval


def find_faults(snapshot: Snapshot, max_gap_ms: int) -> Iterator[Fault]:
    """Yields all faults in the ledger. No time of a card is in two faults."""
    for cluster_id in snapshot.catalog.clusters():
        verdicts = _verdicts(snapshot, cluster_id)
        taken: dict[str, list[Interval]] = {}
        for node, spans in sorted(verdicts.items()):
            taken[node] = time_failed(spans)
            yield from (Fault(cluster_id, node, None, "a failed certification", during) for during in taken[node])
        for at_ms, own_node, gpu, code in sorted(_xids(snapshot, cluster_id, max_gap_ms), key=_by_time_and_card):
            if code in FATAL_XIDS:
                later = (one.first_ms for one in verdicts.get(own_node or "", ()) if one.first_ms > at_ms)
                end_ms = min(at_ms + _LONGEST_XID_MS, min(later, default=FOREVER_MS))
                for during in times.without([(at_ms, end_ms)], [*taken.get(own_node or "", ()), *taken.get(gpu, ())]):
                    taken.setdefault(gpu, []).append(during)
                    yield Fault(cluster_id, own_node, gpu, describe_xid(code), during)


def node_history(snapshot: Snapshot, node: str | None, cluster: str | None, max_gap_ms: int) -> list[NodeEvent]:
    """Returns the certification verdicts and the XIDs, fatal or not, with the newest first."""
    events = []
    for cluster_id, name in snapshot.catalog.clusters().items():
        if cluster in (None, name):
            events += [
                NodeEvent(
                    at=times.to_datetime(span.first_ms),
                    kind="passed" if span.get("passed") == "1" else "failed",
                    cluster=name,
                    node=own,
                    gpu=None,
                    detail=": ".join(filter(None, (span.get("certification"), span.get("reason")))),
                )
                for own, spans in _verdicts(snapshot, cluster_id).items()
                for span in spans
            ]
            events += [
                NodeEvent(
                    at=times.to_datetime(at_ms), kind="xid", cluster=name, node=own, gpu=gpu, detail=describe_xid(code)
                )
                for at_ms, own, gpu, code in _xids(snapshot, cluster_id, max_gap_ms)
            ]
    wanted = (event for event in events if node is None or short_name(event.node or "") == short_name(node))
    return sorted(wanted, key=lambda event: (event.at, event.node or "", event.gpu or ""), reverse=True)


def _by_time_and_card(xid: tuple[int, str | None, str, int]) -> tuple[int, str]:
    at_ms, _, gpu, _ = xid
    return at_ms, gpu


def _verdicts(snapshot: Snapshot, cluster_id: int) -> dict[str, list[Span]]:
    nodes = snapshot.index(cluster_id).facts_of_kind(Kind.NODE).items()
    found = {subject.name: [span for span in spans if span.fact == "verdict"] for subject, spans in nodes}
    return {node: spans for node, spans in found.items() if spans}


def _xids(snapshot: Snapshot, cluster_id: int, max_gap_ms: int) -> Iterator[tuple[int, str | None, str, int]]:
    """Yields the time, node, card and code of each XID."""
    index = snapshot.index(cluster_id)
    if errors := index.facts_of_kind(Kind.FAULT):
        facts = index.facts_of_kind(Kind.CARD, Kind.NODE)
        fleet = build_fleet(facts, index.host_votes(), index.demand_on, max_gap_ms)
        for subject, spans in errors.items():
            seen = [(span.first_ms, span.last_ms + 1) for span in facts.get(Subject(Kind.CARD, subject.name), ())]
            for span in _new_errors(spans, seen):
                yield span.first_ms, _node_of(fleet, subject.name, span.first_ms), subject.name, int(span.get("code"))


def _new_errors(spans: Sequence[Span], seen: Sequence[Interval]) -> Iterator[Span]:
    """Yields the spans that are new errors.

    DCGM keeps showing a code, so it is new only if the card was seen without it.
    """
    shown_until_ms: dict[str, int] = {}
    for span in sorted(spans, key=lambda span: span.first_ms):
        since_ms = shown_until_ms.get(span.get("code"), 0)
        if span.fact == "xid_event" or times.within([(since_ms + 1, span.first_ms)], seen):
            yield span
        shown_until_ms[span.get("code")] = max(since_ms, span.last_ms)


def _node_of(fleet: Fleet, gpu: str, at_ms: int) -> str | None:
    return next((node for node, cards in fleet.cards.items() if value_at(cards.get(gpu, []), at_ms)), None)
