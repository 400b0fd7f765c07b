"""Finds for how long each cloud node existed, which is what is paid for (rule 16)."""

from collections.abc import Iterator

from gpuledger.billing.pricing.lookup.alike_nodes import node_values
from gpuledger.billing.pricing.lookup.node_labels import NodeLabels
from gpuledger.billing.rules.pools import NodeLife
from gpuledger.billing.rules.supplies import PoolId, Supplies
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.nodes.fleet import Fleet, build_fleet
from gpuledger.metering.nodes.node_state import is_listing
from gpuledger.metering.spans import by_fact, end_of, value_at
from gpuledger.model.evidence import Facts, Kind, Subject
from gpuledger.model.settings.inventory import Inventory


def read_node_lives(snapshot: Snapshot, supplies: Supplies, month: Interval) -> dict[PoolId, NodeLife]:
    """Returns the life in a month of each node that has GPUs and a price, for each price that it had."""
    settings = supplies.settings
    zone, max_gap_ms = settings.zone, settings.telemetry.max_gap_ms
    labels = NodeLabels(snapshot, zone, max_gap_ms)
    dates = (day for entry in settings.cloud_node for day in (entry.start, entry.until) if day)
    price_changes_ms = {times.midnight_ms(day, zone) for day in dates}
    lives: dict[PoolId, NodeLife] = {}
    for cluster_id, cluster in snapshot.catalog.clusters().items():
        index = snapshot.index(cluster_id)
        facts = _seen_around(index.facts_of_kind(Kind.CARD, Kind.NODE), month)
        fleet = build_fleet(facts, index.host_votes(), index.demand_on, max_gap_ms)
        inventory = Inventory(settings, cluster, times.local_date(month[0], zone))
        for node in fleet.states:
            existed = times.within(_time_alive(node, fleet, facts, max_gap_ms), [month])
            by_place: dict[str, list[Interval]] = {}
            for piece, values in node_values(labels, cluster, node, supplies.node_keys, month, price_changes_ms):
                place = supplies.cloud_place(times.local_date(piece[0], zone), values.get)
                if place and (during := times.within(existed, [piece])):
                    by_place.setdefault(place, []).extend(during)
            for place, during in by_place.items():
                if gpus := _most_gpus(node, fleet, during, inventory):
                    model = inventory.model_of(node, _model_at(node, fleet, during[-1][1] - 1))
                    lives[PoolId(place, cluster, node)] = NodeLife(times.union(during), gpus, model or None)
    return lives


def _seen_around(facts: Facts, month: Interval) -> Facts:
    """Leaves out the cards and nodes that were gone before the month or came after it, which in a cloud are most."""
    start_ms, end_ms = month[0] - times.DAY_MS, month[1] + times.DAY_MS
    return {
        subject: spans
        for subject, spans in facts.items()
        if any(span.first_ms < end_ms for span in spans) and any(span.last_ms >= start_ms for span in spans)
    }


def _time_alive(node: str, fleet: Fleet, facts: Facts, max_gap_ms: int) -> list[Interval]:
    """Returns when Kubernetes listed a node or it had a card in the fleet (rule 4), and it was not powered down."""
    spans = facts.get(Subject(Kind.NODE, node), [])
    listings = (span for own in by_fact(filter(is_listing, spans), max_gap_ms).values() for span in own)
    listed = [(span.first_ms, end_of(span, max_gap_ms)) for span in listings]
    switched_off = [(span.first_ms, span.last_ms) for span in spans if span.get("state") == "powered down"]
    return times.without(times.union([*listed, *_time_with_cards(node, fleet, facts, max_gap_ms)]), switched_off)


def _time_with_cards(node: str, fleet: Fleet, facts: Facts, max_gap_ms: int) -> Iterator[Interval]:
    for uuid, timeline in fleet.cards.get(node, {}).items():
        stays = [(start_ms, end_ms) for start_ms, end_ms, card in timeline if card.in_fleet]
        yield from stays
        # A stay ends at the card's last reading, which lasts for one more interval (rule 1).
        for span in facts.get(Subject(Kind.CARD, uuid), ()):
            if span.fact == "host" and times.within(stays, [(span.last_ms, span.last_ms + 1)]):
                yield span.last_ms, end_of(span, max_gap_ms)


def _most_gpus(node: str, fleet: Fleet, during: list[Interval], inventory: Inventory) -> float:
    """Returns the most GPUs that the node had at once, by its cards or by what it advertised."""
    advertised = fleet.whole_gpus(node, inventory.slice_counts)
    counts = [count for start_ms, end_ms, count in advertised if times.within(during, [(start_ms, end_ms)])]
    stays = [piece[:2] for timeline in fleet.cards.get(node, {}).values() for piece in timeline if piece[2].in_fleet]
    for at_ms in {start_ms for stay in set(stays) for start_ms, _ in times.within(during, [stay])}:
        counts.append(sum(start_ms <= at_ms < end_ms for start_ms, end_ms in stays))
    return max(counts, default=0)


def _model_at(node: str, fleet: Fleet, at_ms: int) -> str:
    state = value_at(fleet.states[node], at_ms)
    return min((card.gpu_model for card in fleet.cards_at(node, at_ms)), default=state.gpu_model if state else "")
