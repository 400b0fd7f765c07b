"""Decides when the cards of one node are in the fleet, though they give no readings (rule 4)."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from math import ceil
from typing import NamedTuple

from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, Interval, union, within, without
from gpuledger.metering.nodes.node_state import CAPACITY, Card, NodeState, time_scraped
from gpuledger.metering.spans import Timeline, end_of, extend, value_at
from gpuledger.model.evidence import Span


class CardGroup(NamedTuple):
    """Cards that were always seen together, as those of a node mostly are. They are worked out as one."""

    uuids: tuple[str, ...]
    seen: tuple[Interval, ...]
    """The time from the first of each run of readings to just after the last, on any node."""

    def one_by_one(self) -> list["CardGroup"]:
        return [CardGroup((uuid,), self.seen) for uuid in self.uuids]


# Each group's timeline covers the time in which its cards belong to this node.
Groups = dict[CardGroup, Timeline[Card]]


class Listing(NamedTuple):
    """What Kubernetes said of the node."""

    spans: list[Span]
    states: Timeline[NodeState]
    source_read: list[Interval]
    max_gap_ms: int

    def time_of(self, spans: list[Span]) -> list[Interval]:
        """Returns the time that some of the node's spans cover, with one more scrape interval after each."""
        last_intervals = [(span.last_ms, end_of(span, self.max_gap_ms)) for span in spans]
        return union([*time_scraped(spans, self.max_gap_ms), *last_intervals])


def most_cards(groups: Groups, whole_only: bool = False) -> int:
    """Returns the most cards that the node had in the fleet at once."""
    changes = []
    for group, timeline in groups.items():
        for start, end, card in timeline:
            if card.in_fleet and not (whole_only and card.profile):
                changes += [(start, len(group.uuids)), (end, -len(group.uuids))]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def apply_listing(groups: Groups, listing: Listing) -> Groups:
    """Keeps silent cards in the fleet while their node is listed with GPUs, and no longer once it leaves (rule 4)."""
    groups = {
        group: _set_in_fleet(timeline, list(_time_away(group, timeline, listing)), in_fleet=False)
        for group, timeline in groups.items()
    }
    with_gpus = listing.time_of([span for span in listing.spans if span.fact.startswith(CAPACITY)])
    unread = {
        group: within([(start, end) for start, end, card in timeline if not card.in_fleet], with_gpus)
        for group, timeline in groups.items()
    }
    # Two sources never begin or end at the same instant, so a brief gap is not a silence. The card still takes room.
    brief = {
        group: [(start, end) for start, end in own if end - start <= 2 * listing.max_gap_ms]
        for group, own in unread.items()
    }
    silent = {group: without(own, brief[group]) for group, own in unread.items()}
    if not any(silent.values()):
        return groups
    # The node may have room for only some cards of a group.
    silent = {one: own for group, own in silent.items() for one in group.one_by_one()}
    brief = {one: own for group, own in brief.items() for one in group.one_by_one()}
    groups = {one: timeline for group, timeline in groups.items() for one in group.one_by_one()}
    kept: dict[CardGroup, list[Interval]] = {group: [] for group in groups}
    present = {group: _set_in_fleet(timeline, brief[group], in_fleet=True) for group, timeline in groups.items()}
    edges = {edge for own in silent.values() for interval in own for edge in interval}
    edges.update(edge for timeline in present.values() for start, end, _ in timeline for edge in (start, end))
    edges.update(start for start, _, _ in listing.states)
    most = most_cards(groups)
    for start, end in pairwise(sorted(edges)):
        if waiting := [group for group, own in silent.items() if within(own, [(start, end)])]:
            for group in _still_there(waiting, present, value_at(listing.states, start), start, most):
                kept[group].append((start, end))
    return {group: _set_in_fleet(timeline, kept[group], in_fleet=True) for group, timeline in groups.items()}


def _time_away(group: CardGroup, timeline: Timeline[Card], listing: Listing) -> Iterator[Interval]:
    """Yields the parts of each silence between two readings in which the node had left the cluster.

    A node has left if the scheduler went on answering without it, or if the card next turns up on another node.
    """
    if len(group.seen) < 2:
        return
    listed = listing.time_of(listing.spans)
    for (_, start), (end, _) in pairwise(group.seen):
        if listed[0][0] < start:
            unlisted = without([(start, end)], listed)
            yield from within(unlisted, listing.source_read) if value_at(timeline, end) else unlisted


def _still_there(
    silent: list[CardGroup], groups: Groups, state: NodeState | None, at_ms: int, most_at_once: int
) -> Iterator[CardGroup]:
    """Yields the silent cards that the node has room for. The others were removed, or are yet to be put in."""
    cards = {group: card for group, timeline in groups.items() if (card := value_at(timeline, at_ms))}
    count = state.whole_gpus(list(cards.values())) if state else None
    room = min(ceil(count or most_at_once), most_at_once)
    room -= sum(card.in_fleet for card in cards.values())

    def nearness(group: CardGroup) -> tuple[bool, int, CardGroup]:
        """Cards that the node last had come before those that it has next."""
        first_ms, last_ms = group.seen[0][0], group.seen[-1][1]
        return (True, first_ms, group) if at_ms < first_ms else (False, -last_ms, group)

    for group in sorted(silent, key=nearness):
        # A node whose device plugin has given up advertises nothing. That is no sign of cards that it has yet to get.
        if room > 0 and (count or group.seen[0][0] <= at_ms):
            room -= 1
            yield group


def _set_in_fleet(timeline: Timeline[Card], intervals: list[Interval], in_fleet: bool) -> Timeline[Card]:
    if not intervals:
        return timeline
    pieces = []
    for start, end, card in timeline:
        pieces += [(*part, card._replace(in_fleet=in_fleet)) for part in within([(start, end)], intervals)]
        pieces += [(*part, card) for part in without([(start, end)], intervals)]
    result: Timeline[Card] = []
    for piece in sorted(pieces):
        extend(result, *piece)
    return result


def mark_stand_ins(cards: Groups, max_gap_ms: int) -> Groups:
    """Marks the cards that describe the node while it has none in the fleet: those that it last had, or first has.

    Other cards do not: a replaced card says nothing about the time after it, nor its replacement about the time before.
    """
    stays = {group: [(start, end) for start, end, card in own if card.in_fleet] for group, own in cards.items()}
    empty = without([(BEGINNING_MS, FOREVER_MS)], (stay for own in stays.values() for stay in own))
    nearest = [
        (end, end + max_gap_ms) if start == BEGINNING_MS else (start - max_gap_ms, start) for start, end in empty
    ]
    result: Groups = {}
    for group, timeline in cards.items():
        stand_in_time = [
            gap
            for gap, near in zip(empty, nearest, strict=True)
            if any(s < near[1] and near[0] < e for s, e in stays[group])
        ]
        pieces = [piece for piece in timeline if piece[2].in_fleet]
        for start, end, card in timeline:
            if not card.in_fleet:
                pieces += [(*part, card._replace(is_stand_in=True)) for part in within([(start, end)], stand_in_time)]
                pieces += [(*part, card) for part in without([(start, end)], stand_in_time)]
        result[group] = sorted(pieces)
    return result
