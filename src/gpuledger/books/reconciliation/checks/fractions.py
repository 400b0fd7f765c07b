"""A pod's part of a card has no known size, or a card's parts need more than the card has (rule 11)."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from gpuledger.billing.pricing.capacity.declared_capacity import fleet_of
from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.times import HOUR_MS, HOUR_US, Interval, union, within
from gpuledger.ledger.query.scans import one_of
from gpuledger.metering.holdings import Holding, build_history
from gpuledger.metering.nodes.fleet import Fleet
from gpuledger.metering.nodes.node_state import NodeState
from gpuledger.metering.placement.part_placement import FITS_RATIO
from gpuledger.metering.placement.part_sizes import PartSizer, Portion, holds_parts, load_of
from gpuledger.metering.pods.parts import PART_FACTS
from gpuledger.metering.spans import Nearby, Timeline, value_at
from gpuledger.model.evidence import FRACTIONS, Facts, Kind, Subject
from gpuledger.model.fractions import CLAIMED_DEVICE, MEMORY_MIB
from gpuledger.model.hardware import gives_size

MALFORMED = Cause(
    "unknown_share",
    "fraction_malformed",
    "pods asked for a fraction of a card with a value that cannot be one, so they are not billed",
    "Correct the pods' manifest. If the value is in another unit, describe it under [[telemetry.dialect]]. "
    "Settle the past by the scheduler's own records, and then accept this break.",
)
MEMORY_UNKNOWN = Cause(
    "unknown_share",
    "card_memory_unknown",
    "pods asked for an amount of a card's memory, and nothing says how much the card has, so that is not billed",
    "Add nvidia.com/gpu.memory to the nodes in kube-state-metrics' --metric-labels-allowlist, or enable "
    "DCGM_FI_DEV_FB_TOTAL. Either also settles the past. If the node's cards differ, scrape the scheduler's gauges.",
)
DEVICE_UNKNOWN = Cause(
    "unknown_share",
    "device_not_sized",
    "pods had DRA devices whose size no ResourceSlice gives, so they are not billed",
    "Let gpuledger list and watch resourceslices, and read the API server again. That also settles the past.",
)
OVERBOOKED = Cause(
    "overbooked",
    "fractions_overbooked",
    "pods had more memory or cores than the cards have, so their shares were scaled down",
    "If the scheduler oversubscribes memory, scrape its gauges, which say how much it divides. Otherwise look for "
    "pods that were listed after they ended, and check the unit of memory under [[telemetry.dialect]].",
)


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in scope.clusters:
        index = scope.snapshot.index(cluster_id)
        # A pod holds from its scheduled time, which can be long before the first sample.
        signs = [span for span in index.spans(FRACTIONS) if span.last_ms + HOUR_MS > scope.during[0]]
        if not signs:
            continue
        max_gap_ms = scope.settings.telemetry.max_gap_ms
        fleet = fleet_of(index, max_gap_ms, with_memory=True)
        stated = {span.fact for span in signs}
        suspects = {node: [scope.during] for node in fleet.states if _may_lack_sizes(scope, fleet, node, stated)}
        suspects = _find_full_hours(scope, cluster_id) | suspects
        malformed = {span.get("pod") for span in signs if span.fact == "malformed"}
        for node, holdings in sorted(_read_nodes_with_parts(scope, cluster_id, suspects, malformed).items()):
            yield from _check_node(scope, cluster_id, fleet, node, holdings)


def _read_nodes_with_parts(
    scope: Scope, cluster_id: int, suspects: dict[str, list[Interval]], more_pods: set[str]
) -> dict[str, Timeline[Holding]]:
    """Returns the holdings of the pods that ran at the suspect times, on each node on which any of them had parts.

    Most nodes with full cards are only time-sliced, so a pod's history is built only if it or a neighbour has parts.
    """
    index, max_gap_ms = scope.snapshot.index(cluster_id), scope.settings.telemetry.max_gap_ms
    holdings = index.holdings_on(suspects, scope.during)
    near = {node: Nearby([(*during, during) for during in own]) for node, own in suspects.items()}
    pods = more_pods | {pod for node, pod, *life in holdings if within([(life[0], life[1])], near[node](*life))}

    def build_holdings(facts: Facts) -> dict[Subject, Timeline[Holding]]:
        return {subject: build_history(subject, spans, max_gap_ms).holdings for subject, spans in facts.items()}

    built = build_holdings(index.facts_mentioning((Subject(Kind.POD, pod) for pod in pods), PART_FACTS))
    by_node: dict[str, Timeline[Holding]] = {one.node: [] for own in built.values() for _, _, one in own if one.parts}
    neighbours = pods & {pod for _, pod, _, _ in index.holdings_on(by_node, scope.during)}
    built |= build_holdings(index.facts_about({Subject(Kind.POD, pod) for pod in neighbours} - built.keys()))
    for subject in sorted(built):
        for piece in built[subject]:
            if piece[2].node in by_node:
                by_node[piece[2].node].append(piece)
    return by_node


def _may_lack_sizes(scope: Scope, fleet: Fleet, node: str, stated: set[str]) -> bool:
    """Tells whether a node lacks what would size the kinds of part that the cluster's pods have."""
    for start_ms, end_ms in _cut_at_changes(scope, fleet, node, []):
        state, cards = value_at(fleet.states[node], start_ms) or NodeState(), fleet.cards_at(node, end_ms - 1)
        has_gpus = cards or state.advertised or state.product or state.is_divided
        if MEMORY_MIB in stated and has_gpus and PartSizer(state, cards, ()).memory_mib() is None:
            return True
        devices = state.offer.devices
        if CLAIMED_DEVICE in stated and (not devices or any(d.profile and not gives_size(d.profile) for d in devices)):
            return True
    return False


def _find_full_hours(scope: Scope, cluster_id: int) -> dict[str, list[Interval]]:
    """Returns, by node, the hours in which a divided card may have been full. Only then can shares have been scaled."""
    hours: dict[str, list[Interval]] = {}
    shared = {row["node"] for row in scope.node_sums if row["cluster_id"] == cluster_id and row["shared"]} - {None, ""}
    for row in scope.usage(cluster_id).rows(
        f"""
        SELECT DISTINCT node, hour_ms FROM usage WHERE {one_of("node", shared)} AND gpu IS NOT NULL
        GROUP BY node, gpu, hour_ms
        HAVING sum(if(status = 'held', shared_us, 0)) > 0
           AND bit_or(if(status = 'held', minutes, 0)) & ~bit_or(if(status = 'held', 0, minutes)) != 0
           AND sum(if(status = 'held', time_us, 0)) > {HOUR_US // 60}
        """
    ):
        hours.setdefault(row["node"], []).append((row["hour_ms"], row["hour_ms"] + HOUR_MS))
    return {node: union(own) for node, own in hours.items()}


def _cut_at_changes(scope: Scope, fleet: Fleet, node: str, holdings: Timeline[Holding]) -> Iterator[Interval]:
    timelines: list[Timeline[Any]] = [holdings, fleet.states.get(node, []), *fleet.cards.get(node, {}).values()]
    edges = sorted({edge for timeline in timelines for piece in timeline for edge in piece[:2]})
    return filter(None, (scope.clip(*interval) for interval in pairwise(edges)))


def _check_node(scope: Scope, cluster_id: int, fleet: Fleet, node: str, pieces: Timeline[Holding]) -> Iterator[Doubt]:
    near = Nearby([(piece[0], piece[1], piece) for piece in pieces])
    overbooked: list[Doubt] = []
    for during in _cut_at_changes(scope, fleet, node, pieces):
        holdings = [holding for start_ms, end_ms, holding in near(*during) if start_ms <= during[0] < end_ms]
        state = value_at(fleet.states.get(node, []), during[0]) or NodeState()
        cards, slice_counts = fleet.cards_at(node, during[0]), scope.inventory(cluster_id, during[0]).slice_counts
        portions = PartSizer(state, cards, slice_counts).portions([one for one in holdings if holds_parts(one, state)])
        place, length_us = (scope.clusters[cluster_id], node, during), (during[1] - during[0]) * 1000
        model = min((card.gpu_model for card in cards if card.gpu_model), default=state.gpu_model)
        has_gpus = bool(cards or state.advertised or state.product)
        for one in portions:
            if not one.is_sized and (has_gpus or not one.part.is_tenant):
                cause = MALFORMED if one.part.malformed else DEVICE_UNKNOWN if one.part.device else MEMORY_UNKNOWN
                # The part may have been as large as the card.
                time_us = round((1 - one.amount) * length_us)
                yield Doubt(cause, *place, time_us, one.holding.workload, model, subject=one.part.malformed)
        whole = [one for one in holdings if not (holds_parts(one, state) or one.reserves or one.fading)]
        gpus = max(len(cards), state.whole_gpus(cards, slice_counts) or 0)
        units = [(state.unit_size(name, cards, slice_counts) or 0, n) for one in whole for name, n in one.requests]
        room = max(0.0, gpus - sum(size * count for size, count in units)) if gpus else None
        for one, excess in _find_excess([one for one in portions if one.amount and not one.holding.fading], room):
            time_us = round(excess * length_us)
            overbooked.append(Doubt(OVERBOOKED, *place, time_us, one.holding.workload, model, is_billed=True))
    # One pod's last moments may overlap the next one's first.
    max_gap_ms = scope.settings.telemetry.max_gap_ms
    lasting = [(start, end) for start, end in union(doubt.during for doubt in overbooked) if end - start > max_gap_ms]
    yield from (doubt for doubt in overbooked if within([doubt.during], lasting))


def _find_excess(portions: list[Portion], room: float | None) -> Iterator[tuple[Portion, float]]:
    """Yields each portion's part of what does not fit its device or, where all devices are in order, its node."""
    by_device: dict[str, list[Portion]] = {}
    for one in portions:
        if device := one.part.device or one.card or one.part.group:
            by_device.setdefault(device, []).append(one)
    crowded = [(own, own[0].device_share) for own in by_device.values()]
    crowded = [(own, size) for own, size in crowded if load_of(own) > size * FITS_RATIO]
    if not crowded and room is not None and load_of(portions) > room * FITS_RATIO:
        crowded = [(portions, room)]
    for own, size in crowded:
        total = sum(one.amount for one in own)
        yield from ((one, (load_of(own) - size) * one.amount / total) for one in own)
