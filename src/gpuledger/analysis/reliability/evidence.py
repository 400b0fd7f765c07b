"""Gathers all that the ledger knows of each node's health, under the name that the node's usage has."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from gpuledger.billing.pricing.capacity.declared_capacity import DeclaredCapacity
from gpuledger.core import times
from gpuledger.core.hostlist import expand, short_name
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.nodes.fleet import NodeNames
from gpuledger.metering.nodes.node_state import time_scraped
from gpuledger.metering.spans import end_of, latest
from gpuledger.model.evidence import DEFAULT_CLUSTER, NAMELESS_HOST, OUTAGE_TABLES, SPAN_GAP_MS, Facts, Kind, Span
from gpuledger.model.settings.schema import Settings


@dataclass
class CardEvidence:
    """One card, for the time that it was in one node."""

    gpu_model: str
    seen: list[Interval]
    """When the card gave readings, up to just after the last of each run."""
    read: list[Interval] = field(default_factory=list)
    """The same, with each last reading lasting for its interval (rule 1)."""
    gap_ms: int = SPAN_GAP_MS
    """The longest time between two scrapes of one run."""
    errors: list[Span] = field(default_factory=list)
    """Its XID errors."""


@dataclass
class NodeEvidence:
    cluster_id: int
    cluster: str
    name: str
    scheduler: list[Span] = field(default_factory=list)
    """What the scheduler and certifications say of the node."""
    health: list[Span] = field(default_factory=list)
    """What the agent, exporters and tables of outages say of it."""
    cards: dict[str, CardEvidence] = field(default_factory=dict)
    outage_tables: list[Span] = field(default_factory=list)
    """The tables of outages of its cluster, whether or not they name this node."""

    @property
    def usage_name(self) -> str | None:
        """The name in usage rows and results, which a host with no usable name does not have."""
        return None if self.name.startswith(NAMELESS_HOST) else self.name

    def spans(self, fact: str) -> list[Span]:
        return self._by_fact.get(fact, [])

    @cached_property
    def _by_fact(self) -> dict[str, list[Span]]:
        by_fact = defaultdict(list)
        for span in sorted((*self.scheduler, *self.health), key=lambda span: span.first_ms):
            by_fact[span.fact].append(span)
        return by_fact

    def cards_seen(self) -> list[Interval]:
        return times.union(seen for card in self.cards.values() for seen in card.seen)

    def count_cards(self) -> int | None:
        """Returns how many cards the node has. One that has gone counts until a new card takes its place."""
        replaced = sum(self.replaced_ms(uuid) is not None for uuid in self.cards)
        return len(self.cards) - replaced if self.cards_seen() else None

    def replaced_ms(self, uuid: str) -> int | None:
        """Returns when a new card took the place of one that was never seen in the node again."""
        return self._replacements.get(uuid)

    @cached_property
    def _replacements(self) -> dict[str, int]:
        stays = {uuid: (card.seen[0][0], card.seen[-1][1]) for uuid, card in self.cards.items() if card.seen}
        arrivals = sorted((start_ms for start_ms, _ in stays.values()), reverse=True)
        found = {}
        for left_ms, uuid in sorted((end_ms, uuid) for uuid, (_, end_ms) in stays.items()):
            while arrivals and arrivals[-1] < left_ms:
                arrivals.pop()
            if arrivals:
                found[uuid] = arrivals.pop()
        return found


def read_evidence(snapshot: Snapshot, settings: Settings, until_ms: int) -> list[NodeEvidence]:
    """Returns every node that any source names, with what was known of it at an instant."""
    nodes: dict[tuple[str, str], NodeEvidence] = {}
    tables: dict[str, list[Span]] = {}
    for cluster_id, cluster in snapshot.catalog.clusters().items():
        index = snapshot.index(cluster_id)
        facts = index.facts_of_kind(Kind.NODE, Kind.CARD, Kind.FAULT, Kind.HEALTH)
        tables[cluster] = facts.pop(OUTAGE_TABLES, [])
        gatherer = _Gatherer(cluster_id, cluster, facts, index.host_votes(), until_ms)
        nodes |= {
            (cluster, node.name): node for node in gatherer.gather(max(settings.telemetry.max_gap_ms, SPAN_GAP_MS))
        }
    _join_spellings(snapshot, nodes, tables)
    for cluster in _place_outages(snapshot, settings, nodes):
        tables[cluster] += tables[DEFAULT_CLUSTER]
    for node in nodes.values():
        node.outage_tables = tables[node.cluster]
    return [nodes[key] for key in sorted(nodes)]


class _Gatherer:
    """Sorts one cluster's facts by node."""

    def __init__(
        self, cluster_id: int, cluster: str, facts: Facts, host_votes: dict[tuple[str, str], int], until_ms: int
    ) -> None:
        self._cluster, self._facts, self._votes, self._until_ms = (cluster_id, cluster), facts, host_votes, until_ms
        self._nodes: dict[str, NodeEvidence] = {}

    def gather(self, gap_ms: int) -> Iterable[NodeEvidence]:
        for name, spans in self._of_kind(Kind.NODE):
            self._node(name).scheduler = spans
        node_of_host = NodeNames(set(self._nodes), self._votes)
        stays: dict[str, list[tuple[int, str]]] = {}
        for uuid, spans in self._of_kind(Kind.CARD):
            by_node = defaultdict(list)
            for span in (span for span in spans if span.fact == "host"):
                by_node[node_of_host(span.get("name"))].append(span)
            model = latest(span for span in spans if span.fact == "model")
            for name, own in by_node.items():
                read = times.union((span.first_ms, end_of(span, gap_ms)) for span in own)
                card = CardEvidence(model.get("name") if model else "", time_scraped(own, gap_ms), read, gap_ms)
                self._node(name).cards[uuid] = card
            stays[uuid] = sorted((span.first_ms, name) for name, own in by_node.items() for span in own)
        for uuid, spans in self._of_kind(Kind.FAULT):
            own_stays = stays.get(uuid) or [(0, NAMELESS_HOST + uuid)]
            for span in spans:
                _, name = max((stay for stay in own_stays if stay[0] <= span.first_ms), default=own_stays[0])
                self._node(name).cards.setdefault(uuid, CardEvidence("", [])).errors.append(span)
        node_of_name, spellings = NodeNames(set(self._nodes), self._votes), dict[str, str]()
        for name, spans in sorted(self._of_kind(Kind.HEALTH), reverse=True):
            if (own_name := node_of_name(name)) not in self._nodes:
                # A table that people typed may spell one node in two letter cases, of which the lower is kept.
                own_name = spellings.setdefault(name.lower(), name)
            self._node(own_name).health += spans
        return self._nodes.values()

    def _node(self, name: str) -> NodeEvidence:
        return self._nodes.setdefault(name, NodeEvidence(*self._cluster, name))

    def _of_kind(self, kind: Kind) -> Iterator[tuple[str, list[Span]]]:
        """Yields each subject of a kind, with its spans cut at the instant. An outage's times are in its detail."""
        until_ms = self._until_ms
        for subject, spans in self._facts.items():
            if subject.kind == kind:
                begun = (span for span in spans if span.first_ms <= until_ms or span.fact == "outage")
                yield (
                    subject.name,
                    [one if one.last_ms <= until_ms else replace(one, last_ms=until_ms) for one in begun],
                )


def _join_spellings(
    snapshot: Snapshot, nodes: dict[tuple[str, str], NodeEvidence], tables: dict[str, list[Span]]
) -> None:
    """Moves the outages of a cluster that only tables name to the cluster of that name in another letter case."""
    if not any(tables.values()):
        return
    ids = snapshot.catalog.cluster_ids()
    with_data = {name for name in ids if not tables[name]}
    with_data |= {one.cluster for one in nodes.values() if one.scheduler or one.cards}
    for typed in sorted(ids.keys() - with_data):
        if len(homes := [name for name in with_data if name.casefold() == typed.casefold()]) != 1:
            continue
        home = homes[0]
        tables[home] += tables[typed]
        known = {short_name(name): name for cluster, name in nodes if cluster == home}
        for key in [key for key in nodes if key[0] == typed]:
            name = known.get(short_name(key[1]), key[1])
            nodes.setdefault((home, name), NodeEvidence(ids[home], home, name)).health += nodes.pop(key).health


def _place_outages(snapshot: Snapshot, settings: Settings, nodes: dict[tuple[str, str], NodeEvidence]) -> set[str]:
    """Moves the outages of a table that named no cluster to the one cluster that has the node. Returns those clusters.

    This is not done at the ingest, since the table may come before the cluster's own data (rule 6).
    """
    strays = [one for one in nodes.values() if one.cluster == DEFAULT_CLUSTER and not one.scheduler and not one.cards]
    if not strays:
        return set()
    seen, declared = defaultdict(set), defaultdict(set)
    for cluster, name in (key for key in nodes if key[0] != DEFAULT_CLUSTER):
        seen[short_name(name)].add((cluster, name))
    # A node that has been down since its delivery is known only to the inventory.
    for cluster, entry in DeclaredCapacity(snapshot, settings).entries():
        for name in expand(entry.nodes):
            declared[short_name(name)].add((cluster, name))
    ids = {name: cluster_id for cluster_id, name in snapshot.catalog.clusters().items()}
    clusters = set()
    for node in strays:
        homes = seen[short_name(node.name)] or declared[short_name(node.name)]
        if len(homes) == 1 and (home := min(homes))[0] in ids.keys() - {DEFAULT_CLUSTER}:
            del nodes[node.cluster, node.name]
            nodes.setdefault(home, NodeEvidence(ids[home[0]], *home)).health += node.health
            clusters.add(home[0])
    return clusters
