"""Says when each source of a cluster was giving data, and how many GPUs its scheduler says that a node has."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from gpuledger.billing.pricing.capacity.declared_capacity import fleet_of
from gpuledger.core import times
from gpuledger.core.source_names import is_kubernetes
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.packed_facts import unpack
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.nodes.fleet import Fleet, build_fleet
from gpuledger.metering.readings.slow_scrapes import bridge_slow_scrapes
from gpuledger.metering.shards import find_last_scrapes, find_vanishings
from gpuledger.metering.spans import by_fact, end_of, value_at
from gpuledger.model.evidence import RECORDS, Kind, Span, Subject, is_watched
from gpuledger.model.fractions import DIVIDED
from gpuledger.model.hardware import profile_in, slice_share


class Witnesses:
    """The sources of one cluster, each with the times that it covers."""

    def __init__(self, snapshot: Snapshot, cluster_id: int, max_gap_ms: int) -> None:
        self._snapshot, self._cluster_id, self._max_gap_ms = snapshot, cluster_id, max_gap_ms
        self._index = snapshot.index(cluster_id)
        records = self._index.spans(RECORDS)
        scraped = self._time_seen(span for span in records if span.stream)
        self.scraped_records = times.without(scraped, self._find_shard_outages(records))
        """The time in which the API server was watched, or kube-state-metrics was read with all of its shards."""
        self.watch_ends = {span.last_ms + 1 for span in records if is_watched(span)}
        """The instants at which a watch of the API server broke off."""
        self.saved_records = times.union((span.first_ms, span.last_ms + 1) for span in records if not span.stream)
        """The time that sacct or a job table covers."""
        self.records = times.union([*self.scraped_records, *self.saved_records])

    @cached_property
    def telemetry(self) -> list[Interval]:
        """The time in which any card gave readings."""
        # The cards of one node mostly have the very same spans.
        distinct = set(self._index.packed_of_kind(Kind.CARD).values())
        return times.union(
            seen for spans in distinct for seen in self._time_seen(one for one in unpack(spans) if one.fact == "host")
        )

    @cached_property
    def any_data(self) -> list[Interval]:
        return times.union([*self.records, *self.telemetry])

    @cached_property
    def servers_read(self) -> dict[str, list[Interval]]:
        """The time for which each of the cluster's servers was read, whether or not it returned anything."""
        return {
            source: windows
            for source, (brought, windows) in self._snapshot.catalog.sources().items()
            if "://" in source
            and not source.startswith("/")
            and not is_kubernetes(source)
            and any(own == self._cluster_id for own, _ in brought)
        }

    def count_listed_gpus(self, during: Interval, nodes: Iterable[str] | None = None) -> dict[str, float]:
        """Returns the most GPUs that the scheduler listed for each node at some time in the interval.

        A slice counts as its part of a card. A time-slice replica counts as a card, so the count is never too low.
        The units of a node whose cards a scheduler divides count only if its cards are not known.
        """
        if nodes is None:
            facts = self._index.facts_of_kind(Kind.NODE)
        else:
            facts = self._index.facts_about(Subject(Kind.NODE, node) for node in nodes)
        counts = {subject.name: self._count_gpus(spans, during) for subject, spans in facts.items()}
        for subject, spans in facts.items():
            if any(span.fact == DIVIDED for span in spans) and (
                cards := self._count_divided_cards(subject.name, during)
            ):
                counts[subject.name] = min(counts[subject.name], cards)
        return {node: gpus for node, gpus in counts.items() if gpus}

    def count_listed_cards(self, during: Interval) -> dict[str, float]:
        """Returns what `count_listed_gpus` does, but with each replica of known size as its part of a card."""
        counts = self.count_listed_gpus(during)
        for node, most in counts.items():
            known = self._fleet.whole_gpus(node)
            cards = (count for start, end, count in known if start < during[1] and during[0] < end)
            counts[node] = min(most, max(cards, default=most))
        return counts

    def find_unit_size(self, node: str, at_ms: int) -> float:
        """Returns the part of a card that one requested GPU was on a node, or 1 if nothing says that it was less."""
        state = value_at(self._fleet.states.get(node, []), at_ms)
        if not state or state.is_divided:
            return 1.0
        cards = self._fleet.cards_at(node, at_ms)
        sizes = (state.unit_size(one.resource, cards) or 1.0 for one in state.units if not profile_in(one.resource))
        return min(sizes, default=1.0)

    def find_cards_without_replica_labels(self, uuids: Iterable[str]) -> set[str]:
        """Returns the cards that never had a `vgpu` label.

        Their exporter names one pod, however many share the card.
        """
        facts = self._index.facts_about(Subject(Kind.CARD, uuid) for uuid in uuids)
        return {card.name for card, spans in facts.items() if not any(span.fact == "time_sliced" for span in spans)}

    def find_slow_intervals(self, uuids: Iterable[str]) -> dict[str, int]:
        """Returns the longest scrape interval of each of these cards that is scraped more slowly than `max_gap`."""
        alike: dict[tuple[Span, ...], list[str]] = {}
        for card, spans in self._index.facts_about(Subject(Kind.CARD, uuid) for uuid in uuids).items():
            alike.setdefault(tuple(spans), []).append(card.name)
        _, silences = bridge_slow_scrapes(alike, self._max_gap_ms)
        return {uuid: max(end - start for start, end in own) for uuid, own in silences.items()}

    def _find_shard_outages(self, records: list[Span]) -> list[Interval]:
        """Returns the times in which a shard of kube-state-metrics was silent.

        The fleet is worked out only if a node vanished along with a scrape target, which a mere restart does not cause.
        """
        index, max_gap_ms = self._index, self._max_gap_ms
        last_scrapes = find_last_scrapes(records, max_gap_ms)
        nodes = index.facts_of_kind(Kind.NODE) if last_scrapes else {}
        if not any(find_vanishings(spans, last_scrapes, max_gap_ms) for spans in nodes.values()):
            return []
        facts = nodes | index.facts_of_kind(Kind.CARD) | {RECORDS: records}
        return build_fleet(facts, index.host_votes(), index.demand_on, max_gap_ms).shard_outages

    @property
    def _fleet(self) -> Fleet:
        return fleet_of(self._index, self._max_gap_ms)

    def _count_divided_cards(self, node: str, during: Interval) -> float:
        """Returns the most cards that a node can have had, or 0 if they are unknown or were not always divided."""
        states = [state for start, end, state in self._fleet.states[node] if start < during[1] and during[0] < end]
        if not all(state.is_divided for state in states):
            return 0
        return max([len(self._fleet.cards.get(node, ())), *(state.whole_gpus(()) or 0 for state in states)])

    def _count_gpus(self, spans: Iterable[Span], during: Interval) -> float:
        units: Counter[str] = Counter()
        for span in spans:
            fact, _, resource = span.fact.partition(" ")
            is_current = span.first_ms < during[1] and during[0] < end_of(span, self._max_gap_ms)
            if fact in ("capacity", "allocatable") and is_current:
                units[resource] = max(units[resource], int(span.get("count") or 0))
        shares = {resource: slice_share(profile_in(resource), "") for resource in units if profile_in(resource)}
        return sum(count * shares.get(resource, 1.0) for resource, count in units.items())

    def _time_seen(self, spans: Iterable[Span]) -> list[Interval]:
        joined = (span for same_fact in by_fact(spans, self._max_gap_ms).values() for span in same_fact)
        return times.union((span.first_ms, end_of(span, self._max_gap_ms)) for span in joined)
