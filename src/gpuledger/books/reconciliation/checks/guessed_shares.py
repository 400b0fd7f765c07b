"""The size of a time-slice replica or of a MIG slice is a guess (rule 11)."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

from gpuledger.billing.pricing.capacity.declared_capacity import fleet_of
from gpuledger.books.reconciliation.doubts import WORKLOAD_COLUMNS, Cause, Doubt, workload_in
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.times import HOUR_MS, Interval, hour_starts, within
from gpuledger.ledger.catalog.packed_facts import unpack
from gpuledger.ledger.query.scans import one_of
from gpuledger.metering.nodes.fleet import Fleet
from gpuledger.metering.nodes.node_state import CAPACITY, NodeState, states_of, time_scraped
from gpuledger.metering.spans import value_at
from gpuledger.model.evidence import Kind, Span, Subject
from gpuledger.model.hardware import gives_size, slices_in_card
from gpuledger.model.usage import Status

_ALLOW_LABELS = "nvidia.com/gpu.replicas and nvidia.com/gpu.count to kube-state-metrics' --metric-labels-allowlist"
REPLICAS_GUESSED = Cause(
    "unknown_share",
    "replicas_guessed",
    "the node advertised a multiple of the cards that were seen, and only that says it is time-sliced",
    f"Declare the node's cards under [[inventory]], which also settles the past. Or add {_ALLOW_LABELS}. "
    "If the node runs HAMi, scrape HAMi's scheduler instead, or read the API server.",
)
UNITS_AMBIGUOUS = Cause(
    "unknown_share",
    "units_ambiguous",
    "the node was billed as time-sliced, but it may have run HAMi, whose units are whole cards",
    "If it is time-sliced, add nvidia.com/gpu.replicas to kube-state-metrics' --metric-labels-allowlist, and accept "
    "this break. If it runs HAMi, scrape HAMi's scheduler or read the API server, which also settles the past.",
)
REPLICAS_UNKNOWN = Cause(
    "unknown_share",
    "replicas_unknown",
    "cards were time-sliced into an unknown number of replicas, so those who were named shared each card equally",
    f"Ingest kube-state-metrics with kube_node_status_capacity, and add {_ALLOW_LABELS}.",
)
SLICE_SIZE_UNKNOWN = Cause(
    "unknown_share",
    "slice_size_unknown",
    "MIG slices had no readable profile, and were billed as the smallest slice",
    "Restart or upgrade the exporter, and keep its GPU_I_PROFILE label. The scheduler's records settle the past, "
    "if they name the slices' type.",
)
SLICES_UNNUMBERED = Cause(
    "unknown_share",
    "slices_unnumbered",
    "MIG slices had no instance id, so a card's slices of one size were billed as one",
    "Keep the exporter's GPU_I_ID label. The scheduler's records settle the past, if they name the slices' type.",
)
# Two holders that share a card for longer than this in an hour are not just handing it over.
_HANDOVER_MINUTES = 5
# HAMi advertises this many units for each card, unless it is told otherwise.
_USUAL_HAMI_UNITS = 10


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in sorted({row["cluster_id"] for row in scope.node_sums if row["on_card"]}):
        index = scope.snapshot.index(cluster_id)
        cards = index.packed_of_kind(Kind.CARD)
        # The cards of one node mostly have the very same spans.
        spans_of = {
            packed: [span for span in unpack(packed) if scope.clip(span.first_ms, span.last_ms + 1)]
            for packed in set(cards.values())
        }
        profiles = {span.get("name") for spans in spans_of.values() for span in spans if span.fact == "profile"}
        with_replicas = {packed for packed, spans in spans_of.items() if any(s.fact == "time_sliced" for s in spans)}
        sliced_cards = {subject.name for subject, packed in cards.items() if packed in with_replicas}
        unreadable = {profile for profile in profiles if profile and not gives_size(profile)}
        if unnumbered := [span for spans in spans_of.values() for span in spans if span.fact == "unnumbered_slices"]:
            own = {packed for packed, spans in spans_of.items() if any(s.fact == "unnumbered_slices" for s in spans)}
            uuids = {subject.name for subject, packed in cards.items() if packed in own}
            yield from _check_unnumbered(scope, cluster_id, uuids, unnumbered)
        suspects = _find_suspect_nodes(scope, cluster_id, bool(sliced_cards))
        counted = _find_nodes_with_only_a_count(scope, cluster_id)
        if not (suspects or counted or unreadable):
            continue
        fleet = fleet_of(index, scope.settings.telemetry.max_gap_ms)
        yield from _check_replicas(scope, cluster_id, fleet, suspects, sliced_cards)
        yield from _check_units(scope, cluster_id, fleet, counted)
        if unreadable:
            yield from _check_slices(scope, cluster_id, fleet, unreadable)


def _find_suspect_nodes(scope: Scope, cluster_id: int, has_replica_labels: bool) -> set[str]:
    """Finds the nodes that may be time-sliced with no label to give the count, without working out the fleet."""
    sums = [row for row in scope.node_sums if row["cluster_id"] == cluster_id and row["node"] and row["on_card"]]
    held = [row for row in sums if row["status"] == Status.HELD and not row["scheduler"]]
    nodes = {row["node"] for row in held if row["shared"] or has_replica_labels}
    card_time_us: Counter[str] = Counter()
    for row in sums:
        card_time_us[row["node"]] += row["time_us"]
    facts = scope.snapshot.index(cluster_id).facts_about(Subject(Kind.NODE, node) for node in nodes)
    return {
        node
        for node in nodes
        if _may_lack_count(scope, facts.get(Subject(Kind.NODE, node), []), card_time_us[node], has_replica_labels)
    }


def _may_lack_count(scope: Scope, spans: list[Span], card_time_us: int, has_replica_labels: bool) -> bool:
    max_gap_ms = scope.settings.telemetry.max_gap_ms
    states = [state for start, end, state in states_of(spans, max_gap_ms) if scope.clip(start, end)]
    states = [state for state in states if not state.replicas]
    if any(not state.units and (state.time_sliced or has_replica_labels) for state in states):
        return True
    listed = within(time_scraped([s for s in spans if s.fact.startswith(CAPACITY)], max_gap_ms), [scope.during])
    listed_us = sum(end_ms - start_ms for start_ms, end_ms in listed) * 1000
    # A guess needs at least twice as many units as cards.
    units = max((state.advertised for state in states if not state.devices), default=0)
    return units > 1 and (not listed_us or units * listed_us > 1.5 * card_time_us)


def _check_replicas(
    scope: Scope, cluster_id: int, fleet: Fleet, suspects: set[str], sliced_cards: set[str]
) -> Iterator[Doubt]:
    """Yields doubts about replicas of unknown size. `sliced_cards` are the cards whose readings have a `vgpu` label."""
    nodes = {
        node
        for node in suspects
        for start, end, state in fleet.states.get(node, ())
        if scope.clip(start, end) and (state.guessed_cards or _has_no_count(state))
    }
    if not nodes:
        return
    guessed = {node for node in nodes if any(state.guessed_cards for _, _, state in fleet.states[node])}
    shown_shared = _find_nodes_with_two_on_a_card(scope, cluster_id, guessed) if guessed else set()

    @cache
    def states_during(node: str, during: Interval) -> list[NodeState]:
        declared = scope.inventory(cluster_id, during[0]).gpus_on(node, "")
        return [state.given(declared) for start, end, state in fleet.states[node] if within([during], [(start, end)])]

    for row, during in _held_by_day(scope, cluster_id, one_of("node", nodes)):
        node, states = row["node"], states_during(row["node"], during)
        place = scope.clusters[cluster_id], node, during
        holder, gpu_model = workload_in(row), row["gpu_model"] or ""
        replicas = max((state.advertised // state.guessed_cards for state in states if state.guessed_cards), default=0)
        if replicas and node not in shown_shared:
            # If the exporter shows only some of the cards, each unit was a whole one.
            yield Doubt(REPLICAS_GUESSED, *place, row["time_us"] * (replicas - 1), holder, gpu_model)
        elif any(map(_has_no_count, states)) and (
            row["gpu"] in sliced_cards or sliced_cards.isdisjoint(fleet.cards.get(node, ()))
        ):
            yield Doubt(REPLICAS_UNKNOWN, *place, row["time_us"], holder, gpu_model, is_billed=True)


def _count_unexplained_units(state: NodeState) -> int:
    """Returns the units for each card, if a label counts the cards and nothing says how they are shared, or else 0."""
    if state.replicas or state.time_sliced or not state.devices or state.advertised % state.devices:
        return 0
    return units if (units := state.advertised // state.devices) > 1 else 0


def _find_nodes_with_only_a_count(scope: Scope, cluster_id: int) -> set[str]:
    """Finds the nodes that are billed as time-sliced only because of their count of cards."""
    sums = (row for row in scope.node_sums if row["cluster_id"] == cluster_id and row["status"] == Status.HELD)
    nodes = {Subject(Kind.NODE, row["node"]) for row in sums if row["node"] and row["shared"] and not row["scheduler"]}
    return {
        node.name
        for node, spans in scope.snapshot.index(cluster_id).facts_about(nodes).items()
        for start, end, state in states_of(spans, scope.settings.telemetry.max_gap_ms)
        if scope.clip(start, end) and _count_unexplained_units(state)
    }


def _check_units(scope: Scope, cluster_id: int, fleet: Fleet, nodes: set[str]) -> Iterator[Doubt]:
    """Yields doubts about nodes that advertise as many units for each card as HAMi does, here or by default."""
    if not nodes:
        return
    divided = (
        state for states in fleet.states.values() for _, _, state in states if state.is_divided and state.devices
    )
    like_hami = {_USUAL_HAMI_UNITS, *(state.advertised // state.devices for state in divided)} - {0}
    shown_shared = _find_nodes_with_two_on_a_card(scope, cluster_id, nodes)
    for row, during in _held_by_day(scope, cluster_id, one_of("node", nodes)):
        states = [state for start, end, state in fleet.states[row["node"]] if within([during], [(start, end)])]
        units = max(like_hami.intersection(map(_count_unexplained_units, states)), default=0)
        if units and row["node"] not in shown_shared:
            place, holder = (scope.clusters[cluster_id], row["node"], during), workload_in(row)
            yield Doubt(UNITS_AMBIGUOUS, *place, row["time_us"] * (units - 1), holder, row["gpu_model"] or "")


def _has_no_count(state: NodeState) -> bool:
    return state.time_sliced and not (state.replicas or state.units or state.advertised)


def _find_nodes_with_two_on_a_card(scope: Scope, cluster_id: int, nodes: set[str]) -> set[str]:
    rows = scope.usage(cluster_id).rows(
        f"""
        SELECT DISTINCT node FROM usage
        WHERE {one_of("node", nodes)} AND status = 'held' AND activity_measured_us > 0 AND unlabelled_us < time_us / 2
        GROUP BY node, gpu, hour_ms
        HAVING sum(bit_count(minutes)) > bit_count(bit_or(minutes)) + {_HANDOVER_MINUTES}
        """
    )
    return {row["node"] for row in rows}


def _check_slices(scope: Scope, cluster_id: int, fleet: Fleet, unreadable: set[str]) -> Iterator[Doubt]:
    sized = _find_pods_with_sized_slices(scope, cluster_id)
    for row, during in _held_by_day(scope, cluster_id, one_of("slice_profile", unreadable)):
        holder, gpu_model = workload_in(row), row["gpu_model"] or ""
        state = value_at(fleet.states.get(row["node"], []), during[0])
        if not (state and state.profile) and not (holder and (holder.namespace, holder.name, holder.uid) in sized):
            # The slice may have been as large as the card.
            slices = slices_in_card(gpu_model, scope.inventory(cluster_id, during[0]).slice_counts)
            place = scope.clusters[cluster_id], row["node"], during
            yield Doubt(SLICE_SIZE_UNKNOWN, *place, row["time_us"] * (slices - 1), holder, gpu_model)


def _check_unnumbered(scope: Scope, cluster_id: int, uuids: set[str], spans: list[Span]) -> Iterator[Doubt]:
    sized = _find_pods_with_sized_slices(scope, cluster_id)
    hours = {hour_ms for span in spans for hour_ms in hour_starts(span.first_ms, span.last_ms + 1, scope.settings.zone)}
    condition = f"{one_of('gpu', uuids)} AND hour_ms IN ({', '.join(map(str, sorted(hours)))})"
    for row, during in _held_by_day(scope, cluster_id, f"{condition} AND slice_profile IS NOT NULL"):
        holder, gpu_model = workload_in(row), row["gpu_model"] or ""
        if holder and (
            row["is_shared"] or not ((holder.namespace, holder.name, holder.uid) in sized or holder.scheduler)
        ):
            # What was billed as one slice may have been as large as the card.
            slices = slices_in_card(gpu_model, scope.inventory(cluster_id, during[0]).slice_counts)
            place = scope.clusters[cluster_id], row["node"], during
            yield Doubt(SLICES_UNNUMBERED, *place, row["time_us"] * (slices - 1), holder, gpu_model)


def _find_pods_with_sized_slices(scope: Scope, cluster_id: int) -> set[tuple[str, str, str]]:
    # A request for a slice of some size shows as a fraction of a GPU.
    pods = scope.snapshot.index(cluster_id).workloads_during(scope.during)
    return {(row.namespace, row.workload, row.uid) for row in pods if row.gpus and row.gpus % 1}


def _held_by_day(scope: Scope, cluster_id: int, condition: str) -> Iterator[tuple[dict[str, Any], Interval]]:
    """Yields what each workload held of each card in each UTC day, as a node's labels and inventory can change."""
    for row in scope.usage(cluster_id).rows(
        f"""
        SELECT node, gpu, gpu_model, {", ".join(WORKLOAD_COLUMNS)}, hour_ms // {24 * HOUR_MS} AS day,
               sum(time_us)::BIGINT AS time_us, bool_or(shared_us > 0) AS is_shared,
               min(hour_ms) AS first_hour_ms, max(hour_ms) AS last_hour_ms
        FROM usage WHERE status = 'held' AND {condition} GROUP BY ALL
        """
    ):
        if during := scope.clip(row["first_hour_ms"], row["last_hour_ms"] + HOUR_MS):
            yield row, during
