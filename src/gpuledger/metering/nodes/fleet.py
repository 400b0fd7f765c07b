"""Works out the hardware of one cluster over time: each node's cards (rule 4), and what the scheduler said of it.

It also infers the time-slicing that no label states (rule 11).
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

from gpuledger.core.hostlist import short_name
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, Interval, union, within, without
from gpuledger.metering.listed_gpus import Listings, find_listings
from gpuledger.metering.nodes.membership import CardGroup, Groups, Listing, apply_listing, mark_stand_ins, most_cards
from gpuledger.metering.nodes.node_state import Card, NodeState, is_listing, is_reading, states_of, time_scraped
from gpuledger.metering.readings.slow_scrapes import Silences, bridge_slow_scrapes
from gpuledger.metering.shards import find_shard_outages
from gpuledger.metering.spans import Timeline, align_timelines, by_fact, extend, lasting_timeline, value_at
from gpuledger.model.evidence import RECORDS, Facts, Kind, Span, Subject
from gpuledger.model.hardware import SliceCounts, normalize_model_name, profile_in
from gpuledger.model.usage import Demand

# This prefix begins the id of a card that only the inventory knows.
DECLARED = "declared:"


@dataclass(frozen=True)
class Fleet:
    """The cards and node states of one cluster over all time, and the gaps in what was read of them."""

    cards: dict[str, dict[str, Timeline[Card]]]
    """The cards' timelines, by node and UUID. Each card is on exactly one node at every instant."""
    states: dict[str, Timeline[NodeState]]
    exporter_families: frozenset[str]
    """The families of pods that are known to be exporters, as `Origin.pod_family` names them."""
    outages: list[Interval] = field(default_factory=list)
    """The times in which kube-state-metrics was not being read, including before and after all of its samples."""
    silences: Silences = field(default_factory=dict)
    """The gaps between the scrapes of each card that was scraped more slowly than `max_gap`."""
    shard_outages: list[Interval] = field(default_factory=list)
    """The times in which one shard of kube-state-metrics was silent, while others went on."""
    listings: Listings = field(default_factory=Listings)
    """When the nodes that no exporter has shown were in the fleet. Only `with_listings` fills this in."""

    def cards_at(self, node: str, instant_ms: int) -> list[Card]:
        """Returns the cards that describe a node at an instant: those in the fleet, or else their stand-ins."""
        cards = (value_at(timeline, instant_ms) for timeline in self.cards.get(node, {}).values())
        return [card for card in cards if card and card.describes_node]

    def whole_gpus(self, node: str, slice_counts: SliceCounts = ()) -> Timeline[float]:
        """Returns how many cards' worth the scheduler says that a node has, for the time in which it says so."""
        states = self.states.get(node, [])
        edges = {FOREVER_MS, *(start for start, _, _ in states)}
        edges.update(edge for timeline in self.cards.get(node, {}).values() for piece in timeline for edge in piece[:2])
        counts: Timeline[float] = []
        for start, end in pairwise(sorted(edges)):
            state = value_at(states, start)
            if state and (count := state.whole_gpus(self.cards_at(node, start), slice_counts)):
                extend(counts, start, end, count)
        return counts


def build_fleet(
    facts: Facts, host_votes: Mapping[tuple[str, str], int], demand_on: Callable[[str, int], Demand], max_gap_ms: int
) -> Fleet:
    """Builds a cluster's fleet from the facts about its cards and nodes (rule 4).

    `host_votes` says for how long each exporter's host name went with each node name. `demand_on` is `Index.demand_on`,
    and is asked only about nodes that may share their cards.
    """
    nodes, cards_by_spans, families = _split_facts_by_kind(facts)
    cards_by_spans, silences = bridge_slow_scrapes(cards_by_spans, max_gap_ms)
    groups, shown_shared = _cards_by_node(cards_by_spans, NodeNames(set(nodes), host_votes), max_gap_ms)
    models = {card.gpu_model for own in groups.values() for timeline in own.values() for _, _, card in timeline}
    model_names = {normalize_model_name(model): model for model in sorted(models)}
    from_kubernetes = {
        node: [span for own in by_fact(spans, max_gap_ms).values() for span in own if is_reading(span)]
        for node, spans in nodes.items()
    }
    scraped = time_scraped([span for spans in from_kubernetes.values() for span in spans], max_gap_ms)
    states, cards = {}, {}
    for node in {*nodes, *groups}:
        spans, own = nodes.get(node, []), groups.get(node, {})
        memory = (facts.get(Subject(Kind.MEMORY, uuid), ()) for group in own for uuid in group.uuids)
        spans = [*spans, *(span for of_card in memory for span in of_card)]
        states[node] = [
            (
                start,
                end,
                state._replace(gpu_model=model_names.get(normalize_model_name(state.gpu_model), state.gpu_model)),
            )
            for start, end, state in states_of(spans, max_gap_ms)
        ]
        if not own:
            continue
        if node in shown_shared:
            states[node] = [(start, end, state._replace(time_sliced=True)) for start, end, state in states[node]]
        else:
            states[node] = _infer_sharing(node, states[node], own, lambda name: demand_on(name, max_gap_ms))
        if listings := [span for span in from_kubernetes.get(node, ()) if is_listing(span)]:
            own = apply_listing(own, Listing(listings, states[node], scraped, max_gap_ms))
        cards[node] = {
            uuid: [(start, end, Card(uuid, *card[1:])) for start, end, card in timeline]
            for group, timeline in mark_stand_ins(own, max_gap_ms).items()
            for uuid in group.uuids
        }
    outages = list(_find_outages(from_kubernetes, scraped, max_gap_ms))
    shard_outages = find_shard_outages(
        facts.get(RECORDS, ()), nodes, lambda node: _time_seen(groups.get(node, {})), max_gap_ms
    )
    return Fleet(cards, states, families, outages, silences, shard_outages)


def with_listings(fleet: Fleet, facts: Facts, max_gap_ms: int) -> Fleet:
    """Adds the nodes that Kubernetes lists with GPUs and that have never had a card (rule 4)."""
    nodes = {name: spans for (kind, name), spans in facts.items() if kind == Kind.NODE}
    # The cards of a host that cannot be matched to a node are probably those of a node that seems to have none.
    unmatched = (own for host, own in fleet.cards.items() if not any(map(is_listing, nodes.get(host, ()))))
    stays = (piece for own in unmatched for timeline in own.values() for piece in timeline if piece[2].in_fleet)
    unsure = ((start - 2 * max_gap_ms, end + 2 * max_gap_ms) for start, end, _ in stays)
    without_cards = {node: spans for node, spans in nodes.items() if node not in fleet.cards}
    listings = find_listings(without_cards, facts.get(RECORDS, ()), unsure, max_gap_ms)
    recorded = without(listings.recorded, fleet.shard_outages)
    return replace(fleet, listings=listings._replace(recorded=recorded))


def _time_seen(groups: Groups) -> list[Interval]:
    """Returns when any of a node's cards gave readings while it was in that node."""
    return union(
        seen for group, timeline in groups.items() for seen in within(group.seen, [stay[:2] for stay in timeline])
    )


def _split_facts_by_kind(
    facts: Facts,
) -> tuple[dict[str, list[Span]], dict[tuple[Span, ...], list[str]], frozenset[str]]:
    """Returns the spans of each node, the cards that have each set of spans, and the exporters' families."""
    by_kind: dict[str, dict[str, list[Span]]] = defaultdict(dict)
    for (kind, name), spans in facts.items():
        by_kind[kind][name] = spans
    cards_by_spans: dict[tuple[Span, ...], list[str]] = {}
    for uuid, spans in by_kind[Kind.CARD].items():
        cards_by_spans.setdefault(tuple(spans), []).append(uuid)
    return by_kind[Kind.NODE], cards_by_spans, frozenset(by_kind[Kind.EXPORTER])


def _cards_by_node(
    cards_by_spans: dict[tuple[Span, ...], list[str]], node_of: Callable[[str], str], max_gap_ms: int
) -> tuple[dict[str, Groups], set[str]]:
    """Returns each node's cards, in the fleet from first to last reading, and the nodes that have `vgpu` labels."""
    groups: dict[str, Groups] = {}
    shown_shared = set()
    for spans, uuids in cards_by_spans.items():
        known = by_fact(spans, max_gap_ms)
        first_ms, after_ms = min(span.first_ms for span in spans), max(span.last_ms for span in spans) + 1
        timelines = {fact: lasting_timeline(known.get(fact, []), max_gap_ms) for fact in ("host", "model", "profile")}
        seen = tuple(time_scraped(known["host"], max_gap_ms))
        for start, end, now in align_timelines(timelines, first_ms, after_ms):
            node = node_of(now["host"]["name"])
            model, profile = now["model"].get("name", ""), now["profile"].get("name", "")
            card = Card("", model, profile, in_fleet=first_ms <= start < after_ms)
            extend(groups.setdefault(node, {}).setdefault(CardGroup(tuple(uuids), seen), []), start, end, card)
            if "time_sliced" in known:
                shown_shared.add(node)
    return groups, shown_shared


def _infer_sharing(
    node: str, states: Timeline[NodeState], cards: Groups, demand_on: Callable[[str], Demand]
) -> Timeline[NodeState]:
    """Marks a node as time-sliced if nothing says so, but it advertises a multiple of its cards (rule 11)."""
    unexplained = [state for _, _, state in states if state.advertised and not (state.replicas or state.time_sliced)]
    whole = most_cards(cards, whole_only=True) if unexplained else 0
    # Sharing can be switched on and off, and while it is off the node advertises just its cards.
    unexplained = [state for state in unexplained if state.advertised != whole]
    is_multiple = [state.advertised > whole and state.advertised % whole == 0 for state in unexplained if whole]
    if not any(is_multiple):
        return states
    demand = demand_on(node)
    # More pods than cards can only be sharing them.
    if demand.most_pods > whole:
        return [(start, end, state._replace(time_sliced=True)) for start, end, state in states]
    # Otherwise the exporter may be showing only some of the cards.
    has_slices = any(card.profile for timeline in cards.values() for _, _, card in timeline) or any(
        state.profile or any(profile_in(units.resource) for units in state.units) for _, _, state in states
    )
    is_counted = any(state.devices for state in unexplained)
    if not all(is_multiple) or has_slices or is_counted or demand.largest_request > whole:
        return states
    return [
        (start, end, state._replace(time_sliced=True, guessed_cards=whole) if state in unexplained else state)
        for start, end, state in states
    ]


def _find_outages(nodes: dict[str, list[Span]], scraped: list[Interval], max_gap_ms: int) -> Iterator[Interval]:
    """Yields the outages of kube-state-metrics.

    Only the silence of nodes' own series shows one, since pods' series also stop when the last pod is deleted.
    """
    listings = [span for spans in nodes.values() for span in spans if is_listing(span)]
    firsts, lasts = {span.first_ms for span in listings}, {span.last_ms for span in listings}
    for start, end in without([(BEGINNING_MS, FOREVER_MS)], scraped):
        if any(0 <= start - last_ms <= max_gap_ms for last_ms in lasts) or end in firsts:
            yield start, end


class NodeNames:
    """Finds the scheduler's name for an exporter's host, by the pods seen there or by its name less the domain."""

    def __init__(self, nodes: set[str], host_votes: Mapping[tuple[str, str], int]) -> None:
        self._nodes = nodes
        self._voted = dict(sorted(host_votes, key=lambda link: (host_votes[link], link)))
        self._by_short_name: dict[str, list[str]] = {}
        for node in nodes:
            self._by_short_name.setdefault(short_name(node), []).append(node)

    def __call__(self, host: str) -> str:
        if host in self._nodes:
            return host
        matches = self._by_short_name.get(short_name(host), [])
        return self._voted.get(host) or (matches[0] if len(matches) == 1 else host)


def hosts_in(cards: Facts) -> set[str]:
    return {span.get("name") for spans in cards.values() for span in spans if span.fact == "host"}
