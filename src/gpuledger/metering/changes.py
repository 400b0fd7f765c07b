"""Finds the nodes and times whose usage has to be metered again, so that an ingest redoes only what it changed.

Any change that it misses makes usage depend on the order of ingests (rule 6).
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, Interval, union, within, without
from gpuledger.metering.exporter_pods import requests_gpus
from gpuledger.metering.holdings import History
from gpuledger.metering.listed_gpus import Listings
from gpuledger.metering.nodes.fleet import Fleet
from gpuledger.metering.nodes.node_state import Card, NodeState, times_not_ready
from gpuledger.metering.pods.ends import SURVIVAL_MS
from gpuledger.metering.readings.slow_scrapes import Silences
from gpuledger.metering.spans import SLOWEST_SCRAPE_MS, T, Timeline
from gpuledger.model.evidence import SPAN_GAP_MS


@dataclass
class Changes:
    """The time to meter again in one cluster. Each `add_` method compares one kind of evidence before and after."""

    by_node: dict[str | None, list[Interval]] = field(default_factory=dict)
    """The intervals to meter again, by node. The key None stands for every node."""
    changed_pod_lives: dict[str, list[Interval]] = field(default_factory=dict)
    """By node, the time in which the known life of a pod has changed. This matters only if the node was not Ready."""

    def update(self, other: "Changes") -> None:
        for node, intervals in other.by_node.items():
            self.add(node, intervals)
        for name, intervals in other.changed_pod_lives.items():
            self.changed_pod_lives.setdefault(name, []).extend(intervals)

    def add(self, node: str | None, intervals: Iterable[Interval]) -> None:
        if intervals := list(intervals):
            self.by_node.setdefault(node, []).extend(intervals)

    def add_readings(self, first_ms: int, last_ms: int, max_gap_ms: int) -> None:
        # A reading ends the one before it, and sets the interval that the one after it may last for.
        self.add(None, [(first_ms - max_gap_ms, last_ms + 2 * max_gap_ms + 1)])

    def add_history(self, before: History, after: History, max_gap_ms: int) -> None:
        """Adds the time that is affected by a change in the history of one pod's or job's name."""
        if before.holdings != after.holdings:
            for holding, intervals in differences(before.holdings, after.holdings):
                self.add(holding.node if holding.requests else None, intervals)
        # For a while after a pod's end, its cards' readings are kept from their next holder.
        if before.on_record or after.on_record:
            ends = [{end for _, end, _ in side.holdings} for side in (before, after)]
            for _, end, holding in (*before.holdings, *after.holdings):
                if not (end in ends[0] and end in ends[1]):
                    self.add(holding.node if holding.requests else None, [(end, end + max_gap_ms)])
        for holding, intervals in differences(before.tenancies, after.tenancies):
            self.add(holding.node, intervals)
        for card, intervals in differences(before.cards_of_name, after.cards_of_name):
            self.add(card.node, intervals)
        for _, intervals in differences(before.unrecorded, after.unrecorded):
            self.add(None, intervals)
        for pod in {*before.unbroken, *after.unbroken}:
            if changed := _either_but_not_both(before.unbroken.get(pod, []), after.unbroken.get(pod, [])):
                self.changed_pod_lives.setdefault(pod[1], []).extend(changed)
        for uid in {*before.on_record, *after.on_record}:
            self.add(None, _either_but_not_both(before.on_record.get(uid, []), after.on_record.get(uid, [])))
        # A request for a GPU shows that a pod which is named like an exporter is none.
        if before.on_record and requests_gpus(before) != requests_gpus(after):
            self.add(None, (interval for own in before.on_record.values() for interval in own))

    def add_slow_scrapes(self, before: Silences, after: Silences, max_gap_ms: int) -> None:
        """Adds the silences of slow scrapes that are affected.

        Call this last, since whatever changes a slow scrape also changes the silence that its readings last through.
        """
        if not before and not after:
            return
        slow = union({silence for own in after.values() for silence in own})
        for node, intervals in list(self.by_node.items()):
            near = within(((start, end + SPAN_GAP_MS) for start, end in intervals), slow)
            self.add(node, [(start, end + SLOWEST_SCRAPE_MS + max_gap_ms) for start, end in near])
        distinct = {one for card in {*before, *after} for one in {*before.get(card, ())} ^ {*after.get(card, ())}}
        self.add(None, [(start - max_gap_ms, end + 2 * max_gap_ms) for start, end in union(distinct)])

    def add_outages(self, before: Fleet, after: Fleet, pods_at: Callable[[int], Iterable[History]]) -> None:
        """Adds the time that is affected by a change in the outages of kube-state-metrics.

        Labels carry a holding on only from the edge of an outage. `pods_at` gives the pods that exist at an instant.
        """
        # The other shards' pods come and go in a shard's outage, so all of it counts, unless only its end has moved.
        ends_before, ends_after = dict(before.shard_outages), dict(after.shard_outages)
        for start in {*ends_before, *ends_after}:
            sooner, later = sorted((ends_before.get(start, start), ends_after.get(start, start)))
            self.add(None, [(sooner, later)] if sooner < later else [])
        for outage in set(before.outages) ^ set(after.outages):
            # In the usual order of ingests, the outage after the last sample is being metered anyway.
            with_cards = within([outage], [_time_with_cards(after)])
            if not without(with_cards, self.by_node.get(None, [])):
                continue
            for edge_ms in set(outage) - {BEGINNING_MS, FOREVER_MS}:
                pieces = ((start, end) for history in pods_at(edge_ms) for start, end, _ in history.unrecorded)
                self.add(None, within(pieces, [outage]))

    def add_fleet(
        self,
        before: Fleet,
        after: Fleet,
        max_gap_ms: int,
        time_held: Callable[[Iterable[str]], Mapping[str, Interval]],
        with_runs: list[Interval],
    ) -> None:
        """Adds the time in which a node's cards or state changed.

        `time_held` gives the time from each node's first holding to its last, and `with_runs` is the time that has
        runs.
        """
        for node, changed in self.changed_pod_lives.items():
            for start, end, ready_again_ms in times_not_ready(after.states.get(node, [])):
                if ready_again_ms and within(changed, [(start, ready_again_ms + SURVIVAL_MS)]):
                    self.add(node, [(start, end)])
        if before is after:
            return
        if before.exporter_families != after.exporter_families:
            self.add(None, [(BEGINNING_MS, FOREVER_MS)])
        self._add_listings(before.listings, after.listings)
        pending: dict[str, tuple[list[Interval], list[Interval]]] = {}
        for node in {*before.states, *after.states}:
            states = [fleet.states.get(node, []) for fleet in (before, after)]
            timelines = _distinct_cards(before.cards.get(node, {}), after.cards.get(node, {}))
            cards = [_in_fleet(side, max_gap_ms) for side in timelines]
            self.add(node, (interval for _, intervals in differences(*cards) for interval in intervals))
            lasting = differences(*map(_lasting_facts, states, timelines))
            if changed := [interval for _, intervals in lasting for interval in intervals]:
                in_use = [(start, end) for side in cards for start, end, _ in side]
                in_use += [(start, end) for side in states for start, end, state in side if state.unavailable]
                in_use += [piece[:2] for piece in after.listings.by_node.get(node, ())]
                pending[node] = changed, in_use
        # A node's state and its cards' models hold for all time, but matter only while it has cards or holdings, is
        # listed with GPUs, or is down.
        held = time_held(pending)
        for node, (changed, in_use) in pending.items():
            self.add(node, within(changed, [*in_use, *with_runs, held.get(node, (0, 0))]))

    def _add_listings(self, before: Listings, after: Listings) -> None:
        """Adds the time in which a node with no cards joined or left the fleet, or its unheld time became known."""
        newly_known = _either_but_not_both(list(before.recorded), list(after.recorded))
        for node in {*before.by_node, *after.by_node}:
            old, new = before.by_node.get(node, []), after.by_node.get(node, [])
            self.add(node, (interval for _, intervals in differences(old, new) for interval in intervals))
            self.add(node, within(newly_known, [piece[:2] for piece in new]))


def _time_with_cards(fleet: Fleet) -> Interval:
    """Returns the time from when the first card joined the fleet until the last one left."""
    stays = [piece for own in fleet.cards.values() for card in own.values() for piece in card if piece[2].in_fleet]
    return min((start for start, _, _ in stays), default=0), max((end for _, end, _ in stays), default=0)


def _distinct_cards(*sides: dict[str, Timeline[Card]]) -> list[Timeline[Card]]:
    """Returns a node's cards before and after, with one card for all that differ only in their UUIDs."""
    distinct = {
        tuple([tuple([(start, end, card[1:]) for start, end, card in side.get(uuid, ())]) for side in sides]): uuid
        for uuid in set().union(*sides)
    }
    return [[piece for uuid in distinct.values() for piece in side.get(uuid, ())] for side in sides]


def _in_fleet(cards: Timeline[Card], max_gap_ms: int) -> Timeline[object]:
    """Returns each card's time in the fleet, and the gap after it through which its last reading may last."""
    return [
        (start, stop, (card, is_tail))
        for first, end, card in cards
        if card.in_fleet
        for start, stop, is_tail in ((first, end, False), (end, end + max_gap_ms, True))
    ]


def _lasting_facts(states: Timeline[NodeState], cards: Timeline[Card]) -> Timeline[object]:
    """Returns what is known of a node whether or not it gives readings: its states, and the cards that describe it."""
    stated = [(start, end, state) for start, end, state in states if state != NodeState()]
    return [
        *stated,
        *((start, end, (card.uuid, card.gpu_model, card.profile)) for start, end, card in cards if card.describes_node),
    ]


def differences(before: Timeline[T], after: Timeline[T]) -> Iterator[tuple[T, list[Interval]]]:
    """Yields each value of two timelines, with the time in which only one of them has that value."""
    sides: dict[T, tuple[list[Interval], list[Interval]]] = {}
    for side, timeline in enumerate((before, after)):
        for start, end, value in timeline:
            sides.setdefault(value, ([], []))[side].append((start, end))
    for value, (old, new) in sides.items():
        yield value, _either_but_not_both(old, new)


def _either_but_not_both(old: list[Interval], new: list[Interval]) -> list[Interval]:
    if not old or not new:
        return old or new
    return [] if old == new else without([*old, *new], within(old, new))
