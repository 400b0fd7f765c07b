"""Says which faults are open on which node and card, how fresh that is, and what ended each earlier fault."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from gpuledger.analysis.reliability.evidence import NodeEvidence, read_evidence
from gpuledger.analysis.reliability.faults import CERTIFICATION, FoundFault, find_faults, repairs_of
from gpuledger.analysis.reliability.observations import new_errors
from gpuledger.core import times
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.hostlist import short_name
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, MINUTE_MS, Interval, to_datetime
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.nodes.certification import areas_in
from gpuledger.model.evidence import SPAN_GAP_MS
from gpuledger.model.health import Check, Status
from gpuledger.model.results.faults import CertificationVerdict, Fault, HealthReport, NodeEvent, NodeHealth, Repair
from gpuledger.model.settings.schema import Settings
from gpuledger.model.xids import FATAL_XIDS, NVLINK_5_XIDS, RECOVERY_ACTION_XID, describe_xid

# A node that nothing has checked for this long is unknown, and no longer ok.
_FRESH_MS = 15 * MINUTE_MS
# The driver logs 45 and 154 in the wake of another error. The others are fatal or not by a word that metrics lack.
_MAY_HIDE_A_FATAL_XID = (45, RECOVERY_ACTION_XID, *NVLINK_5_XIDS)


def read_health(snapshot: Snapshot, settings: Settings, at_ms: int, since_ms: int = BEGINNING_MS) -> HealthReport:
    """Returns each GPU node's health as it was known at an instant, without what was over before `since_ms`."""
    nodes = read_evidence(snapshot, settings, at_ms)
    nodes = [node for node in nodes if node.cards or node.health or node.spans("verdict") or node.spans("repair")]
    by_node = defaultdict(list)
    for fault in find_faults(snapshot, nodes, settings, at_ms):
        if fault.end_ms >= since_ms:
            by_node[fault.node.cluster, fault.node.name].append(fault)
    return HealthReport(
        at=to_datetime(at_ms),
        nodes=[_node_health(node, by_node[node.cluster, node.name], (since_ms, at_ms)) for node in nodes],
        findings=list(hidden_xid_findings(nodes, (since_ms, at_ms + 1))),
    )


def _node_health(node: NodeEvidence, faults: list[FoundFault], period: Interval) -> NodeHealth:
    since_ms, at_ms = period
    still_open = [fault for fault in faults if fault.ended_by is None]
    runs = [*node.spans("checked"), *node.spans("gauge")]
    of_faults = (fault.last_seen_ms for fault in still_open if fault.symptom.check != CERTIFICATION)
    checked_ms = max([*(span.last_ms for span in runs), *of_faults], default=None)
    severities = {fault.symptom.severity for fault in still_open}
    newest = {span.get("check"): span for span in sorted(runs, key=lambda span: span.last_ms)}
    fresh = {span.get("status") for span in newest.values() if span.last_ms >= at_ms - _FRESH_MS}
    is_known = bool(fresh) and Status.UNKNOWN not in fresh
    return NodeHealth(
        cluster=node.cluster,
        node=node.name,
        gpus=node.count_cards(),
        status="critical" if "critical" in severities else "warning" if severities else "ok" if is_known else "unknown",
        checked=None if checked_ms is None else to_datetime(checked_ms),
        faults=[_as_result(fault) for fault in faults],
        repairs=[one for one in _repairs(node, at_ms) if times.to_ms(one.at) >= since_ms],
        certifications=[
            CertificationVerdict(
                at=to_datetime(span.first_ms),
                passed=span.get("passed") == "1",
                certification=span.get("certification"),
                tested=areas_in(span),
            )
            for span in node.spans("verdict")
            if span.first_ms >= since_ms
        ],
    )


def _as_result(fault: FoundFault) -> Fault:
    node, symptom = fault.node, fault.symptom
    identity = ascii([node.cluster_id, short_name(node.name), *map(str, symptom), fault.start_ms])
    return Fault(
        id=hashlib.sha256(identity.encode()).hexdigest()[:10],
        cluster=node.cluster,
        node=node.name,
        gpu=symptom.gpu or None,
        check=str(symptom.check),
        severity="critical" if symptom.severity == Status.CRITICAL else "warning",
        cause=fault.cause,
        action=str(fault.action),
        source=fault.source,
        areas=fault.areas,
        start=to_datetime(fault.start_ms),
        struck=to_datetime(fault.bad[-1][0] if fault.bad else fault.start_ms),
        last_seen=to_datetime(fault.last_seen_ms),
        end=to_datetime(fault.end_ms) if fault.ended_by else None,
        ended_by=fault.ended_by,
    )


def _repairs(node: NodeEvidence, at_ms: int) -> Iterator[Repair]:
    for repaired_ms, gpu, by, note in repairs_of(node, at_ms):
        yield Repair(
            at=to_datetime(repaired_ms), cluster=node.cluster, node=node.name, gpu=gpu or None, by=by or None, note=note
        )


def hidden_xid_findings(nodes: Iterable[NodeEvidence], period: Interval) -> Iterator[Finding]:
    """Warns of each node on which DCGM's gauge of the last XID may have replaced a fatal code between two readings."""
    for node in nodes:
        runs = (one for one in node.spans("checked") if one.get("check") == Check.XID)
        watched = [(one.first_ms, one.last_ms + SPAN_GAP_MS) for one in runs if one.get("status") != Status.UNKNOWN]
        doubts = []
        for uuid, card in node.cards.items():
            fatal_ms = [span.first_ms for span in card.errors if int(span.get("code")) in FATAL_XIDS]
            for span in (one for one in new_errors(card) if one.fact == "last_xid"):
                unwatched = times.without(times.within([(span.first_ms, span.first_ms + 1)], [period]), watched)
                is_explained = any(abs(at_ms - span.first_ms) <= SPAN_GAP_MS for at_ms in fatal_ms)
                if int(span.get("code")) in _MAY_HIDE_A_FATAL_XID and unwatched and not is_explained:
                    doubts.append(f"XID {span.get('code')} on {uuid} at {times.rfc3339(span.first_ms)}")
        if doubts:
            yield Finding(
                "xid_may_hide_fatal",
                "warning",
                node.name,
                f"{counted(len(doubts), 'error')} on {node.name} may have come with a fatal XID, since DCGM shows only "
                f"a card's last code: {some_of(doubts)}. Nothing is drained or refunded for that.",
                "Run `gpuledger health --only xid` on the node, which reads the kernel log. The agent misses no XID.",
            )


def node_history(snapshot: Snapshot, node: str | None, cluster: str | None, settings: Settings) -> list[NodeEvent]:
    """Returns the certification verdicts, the repairs and the XIDs, fatal or not, with the newest first."""
    wanted: Sequence[NodeEvidence] = [
        one
        for one in read_evidence(snapshot, settings, FOREVER_MS)
        if cluster in (None, one.cluster) and (node is None or short_name(one.name) == short_name(node))
    ]
    events = (event for one in wanted for event in _events(one))
    return sorted(events, key=lambda event: (event.at, event.node or "", event.gpu or ""), reverse=True)


def _events(node: NodeEvidence) -> Iterator[NodeEvent]:
    cluster, name = node.cluster, node.usage_name
    for span in node.spans("verdict"):
        yield NodeEvent(
            at=to_datetime(span.first_ms),
            kind="passed" if span.get("passed") == "1" else "failed",
            cluster=cluster,
            node=name,
            gpu=None,
            detail=": ".join(filter(None, (span.get("certification"), span.get("reason")))),
        )
    for one in _repairs(node, FOREVER_MS):
        yield NodeEvent(at=one.at, kind="repair", cluster=cluster, node=name, gpu=one.gpu, detail=one.note)
    for uuid, card in node.cards.items():
        for span in new_errors(card):
            detail = describe_xid(int(span.get("code")))
            yield NodeEvent(
                at=to_datetime(span.first_ms), kind="xid", cluster=cluster, node=name, gpu=uuid, detail=detail
            )
