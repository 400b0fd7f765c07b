"""A fractional scheduler says that a pod had a part of a card, and the ledger has no holding for it (rule 11)."""

from collections.abc import Iterator

from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.times import DAY_MS, Interval, union, within, without
from gpuledger.metering.holdings import build_history, name_of
from gpuledger.metering.pods.parts import estimate_gpus
from gpuledger.metering.pods.records import same_pod
from gpuledger.metering.spans import by_fact, end_of
from gpuledger.model.evidence import FRACTIONS, Facts, Kind, Span, Subject
from gpuledger.model.fractions import CARD_OF_NAME, GAUGED_AMOUNT, GPU_GROUP, OFFERED_MEMORY, WORKS_ON
from gpuledger.model.reservation_pods import SHOW_TENANTS, is_reservation_name
from gpuledger.model.usage import Workload

TENANT_NOT_SIZED = Cause(
    "unknown_share",
    "tenant_not_sized",
    "pods had the label of a shared card, and no annotation says how much of it, so they are not billed",
    f"{SHOW_TENANTS} Settle the past by the scheduler's own records, and then accept this break.",
)
FRACTIONS_NOT_EXPORTED = Cause(
    "unknown_share",
    "fractions_not_exported",
    "no pod's fraction was exported, so a shared card may have had other tenants than those that were still there "
    "when fractions were",
    f"{SHOW_TENANTS} Settle the past by the scheduler's own records, and then accept this break.",
)
GAUGE_WITHOUT_RECORD = Cause(
    "missing_data",
    "gauge_without_record",
    "a scheduler's gauges had pods on cards, and no record of those pods covers that time, so it is not billed",
    "Ingest kube-state-metrics' series for that time. If they are lost, go by the gauges, and accept this break.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in scope.clusters:
        yield from _check_tenants(scope, cluster_id)
        yield from _check_time_without_fractions(scope, cluster_id)
        if intervals := _find_unrecorded_time(scope, cluster_id):
            yield from _check_gauges(scope, cluster_id, intervals)


def _check_tenants(scope: Scope, cluster_id: int) -> Iterator[Doubt]:
    """While no pod at all has a fraction, the reservation pods hold the cards, and that is a break already."""
    index = scope.snapshot.index(cluster_id)
    if not (sized := within(_time_seen(scope, index.spans(FRACTIONS)), [scope.during])):
        return
    rows = [row for row in index.workloads_without_gpus(scope.during) if not is_reservation_name(row.namespace)]
    facts = index.facts_about({Subject(Kind.POD, f"{row.namespace}/{row.workload}") for row in rows})
    lives = {
        (Workload(row.namespace, row.workload, row.uid), row.node, (row.start_ms, row.end_ms))
        for row in rows
        if row.node and row.start_ms and row.end_ms
    }
    for pod, node, life in sorted(lives):
        subject = Subject(Kind.POD, f"{pod.namespace}/{pod.name}")
        own = [span for span in facts[subject] if same_pod(span.get("uid"), pod.uid)]
        groups = {span.get("group") for span in own if span.fact == GPU_GROUP}
        if not groups or not within([life], sized) or not (during := scope.clip(*life)):
            continue
        # A malformed fraction is a part that holds nothing, and has a break of its own.
        if not any(
            one.parts for _, _, one in build_history(subject, own, scope.settings.telemetry.max_gap_ms).holdings
        ):
            # The part may have been as large as the card.
            time_us = len(groups) * (during[1] - during[0]) * 1000
            yield Doubt(TENANT_NOT_SIZED, scope.clusters[cluster_id], node, during, time_us, pod)


def _check_time_without_fractions(scope: Scope, cluster_id: int) -> Iterator[Doubt]:
    """A tenant has its fraction for life, so it also displaces its reservation pod while other tenants are hidden."""
    index, max_gap_ms = scope.snapshot.index(cluster_id), scope.settings.telemetry.max_gap_ms
    if not (signs := index.spans(FRACTIONS)):
        return
    for blind in _lasting(scope, without([scope.during], _time_seen(scope, signs))):
        rows = index.workloads_during(blind) if any(map(is_reservation_name, index.namespaces())) else []
        nodes = {row.node for row in rows if row.node and is_reservation_name(row.namespace)}
        pods = {Subject(Kind.POD, f"{row.namespace}/{row.workload}") for row in rows if row.node in nodes}
        # For each card, these are the times in which a tenant was listed, and what that tenant is billed.
        by_card: dict[tuple[str, str], list[tuple[Interval, float]]] = {}
        for subject, spans in sorted(index.facts_about(pods).items()):
            listed = within(_time_seen(scope, [span for span in spans if span.fact == "info"]), [blind])
            for start_ms, end_ms, holding in build_history(subject, spans, max_gap_ms).holdings:
                for number, part in enumerate(part for part in holding.parts if part.is_tenant):
                    own = by_card.setdefault((holding.node, part.group or f"{subject.name}/{number}"), [])
                    own += [(during, estimate_gpus((part,))) for during in within(listed, [(start_ms, end_ms)])]
        for (node, _), own in sorted(by_card.items()):
            for during in _lasting(scope, union(during for during, _ in own)):
                billed_ms = sum((end - start) * gpus for one, gpus in own for start, end in within([one], [during]))
                if (time_us := round((during[1] - during[0] - billed_ms) * 1000)) > 0:
                    yield Doubt(FRACTIONS_NOT_EXPORTED, scope.clusters[cluster_id], node, during, time_us)


def _find_unrecorded_time(scope: Scope, cluster_id: int) -> list[Interval]:
    """Returns the time in which the pods on a node whose cards a scheduler has offered may have gone unrecorded."""
    working = {row["node"] for row in scope.node_sums if row["cluster_id"] == cluster_id and row["unowned_us"]}
    index, found = scope.snapshot.index(cluster_id), []
    if not (working or index.spans(FRACTIONS)):
        return []
    for node, spans in index.facts_of_kind(Kind.NODE).items():
        if offered := _time_seen(scope, [span for span in spans if span.fact.startswith(OFFERED_MEMORY)]):
            listed = _time_seen(scope, [span for span in spans if span.fact.startswith("capacity ")])
            found += offered if node.name in working else without(offered, listed)
            cards = {span.fact.removeprefix(OFFERED_MEMORY) for span in spans if span.fact.startswith(OFFERED_MEMORY)}
            gone = without([(offered[0][0], scope.during[1])], union([*offered, *listed]))
            for during in _lasting(scope, within(gone, [scope.during])):
                if _is_in_use(scope, cluster_id, cards, during):
                    found.append(during)
    return _lasting(scope, within(union(found), [scope.during]))


def _is_in_use(scope: Scope, cluster_id: int, cards: set[str], gone: Interval) -> bool:
    """Tells whether a node's monitor, whose gauges name only cards, shows pods while all else has lost the node.

    Most such nodes have simply left, so for speed only the first day is looked at.
    """
    first_day = gone[0], min(gone[1], gone[0] + DAY_MS)
    index = scope.snapshot.index(cluster_id)
    facts = index.facts_about(Subject(Kind.POD, name) for name in index.names_during(Kind.POD, first_day))
    gauged = (
        [span for span in spans if span.fact == WORKS_ON and span.get("card") in cards] for spans in facts.values()
    )
    return bool(_lasting(scope, within(union(one for own in gauged for one in _time_seen(scope, own)), [first_day])))


def _check_gauges(scope: Scope, cluster_id: int, intervals: list[Interval]) -> Iterator[Doubt]:
    index, max_gap_ms = scope.snapshot.index(cluster_id), scope.settings.telemetry.max_gap_ms
    names = {name for during in intervals for name in index.names_during(Kind.POD, during)}
    facts: Facts = index.facts_about(Subject(Kind.POD, name) for name in names)
    # Volcano's gauge has no namespace, so a holding of that name in any namespace explains it.
    held: dict[str, list[Interval]] = {}
    for subject, spans in facts.items():
        pieces = build_history(subject, spans, max_gap_ms).holdings
        for name in {subject.name, f"/{name_of(subject)[1]}"}:
            held.setdefault(name, []).extend((start_ms, end_ms) for start_ms, end_ms, _ in pieces)
    for subject, spans in sorted(facts.items()):
        gauged = [span for span in spans if span.fact in (GAUGED_AMOUNT, WORKS_ON, CARD_OF_NAME)]
        cards = len({span.get("card") for span in gauged})
        unheld = without(within(_time_seen(scope, gauged), intervals), union(held[subject.name]))
        for during in filter(None, (scope.clip(*one) for one in _lasting(scope, unheld))):
            namespace, name = name_of(subject)
            pod, time_us = Workload(namespace, name, "") if namespace else None, cards * (during[1] - during[0]) * 1000
            yield Doubt(GAUGE_WITHOUT_RECORD, scope.clusters[cluster_id], None, during, time_us, pod)


def _time_seen(scope: Scope, spans: list[Span]) -> list[Interval]:
    max_gap_ms = scope.settings.telemetry.max_gap_ms
    joined = (span for same_fact in by_fact(spans, max_gap_ms).values() for span in same_fact)
    return union((span.first_ms, end_of(span, max_gap_ms)) for span in joined)


def _lasting(scope: Scope, intervals: list[Interval]) -> list[Interval]:
    """Leaves out what a gauge's lag behind the pod's record can explain."""
    return [(start, end) for start, end in intervals if end - start > scope.settings.telemetry.max_gap_ms]
