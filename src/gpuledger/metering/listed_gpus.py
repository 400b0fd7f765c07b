"""Puts the GPUs of a node that Kubernetes lists, and that no exporter has ever shown, in the fleet (rule 4).

They are only a number, so holders are placed as on any node with no cards, and what is left over is counted here.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpuledger.core.times import Interval, union, within, without
from gpuledger.metering.nodes.node_state import ALLOCATABLE, CAPACITY, NodeState, is_listing
from gpuledger.metering.spans import Timeline, align_timelines, by_fact, end_of, extend, observed_timeline, value_at
from gpuledger.model.evidence import Pairs, Span, is_watched
from gpuledger.model.fractions import OFFERED_DEVICE, OFFERED_MEMORY
from gpuledger.model.hardware import SliceCounts

_COUNTING_FACTS = (CAPACITY, ALLOCATABLE, OFFERED_DEVICE, OFFERED_MEMORY)
# These are the names of the facts that count a node's GPUs at one time. A node's state also keeps those of other
# times, such as the slices that its cards were only later cut into.
Stated = frozenset[str]


class ListedGpus(NamedTuple):
    """What a node with no known card has, in cards' worth."""

    gpus: float
    unhealthy: float
    gpu_model: str
    is_recorded: bool
    """Whether the scheduler's records are complete, so that a GPU which they give to nobody is free."""


class Listings(NamedTuple):
    """When the nodes of one cluster that have no cards were in the fleet."""

    by_node: Mapping[str, Timeline[Stated]] = {}
    recorded: Sequence[Interval] = ()
    """The time in which Kubernetes' records of pods are complete."""

    def gpus_of(
        self, node: str, states: Timeline[NodeState], during: Interval, slice_counts: SliceCounts
    ) -> Timeline[ListedGpus]:
        """Returns the node's GPUs over an interval, wherever their number is known."""
        stated = [piece for piece in self.by_node.get(node, ()) if piece[0] < during[1] and during[0] < piece[1]]
        if not stated:
            return []
        recorded = [(start, end, True) for start, end in within(self.recorded, [during])]
        edges = {edge for piece in (*stated, *states, *recorded) for edge in piece[:2] if during[0] < edge < during[1]}
        found: Timeline[ListedGpus] = []
        for start, end in pairwise(sorted({*during, *edges})):
            facts, state = value_at(stated, start), value_at(states, start)
            if facts and state and (counted := _count(_as_stated(state, facts), slice_counts)):
                extend(found, start, end, counted._replace(is_recorded=bool(value_at(recorded, start))))
        return found


def find_listings(
    nodes: Mapping[str, list[Span]], records: Sequence[Span], unsure: Iterable[Interval], max_gap_ms: int
) -> Listings:
    """Finds when each of the nodes, which have no cards, was listed with GPUs.

    In the time that is `unsure`, their GPUs may already be counted under another name.
    """
    counted = {node: spans for node, spans in nodes.items() if any(s.fact.startswith(_COUNTING_FACTS) for s in spans)}
    recorded = _time_of([span for span in records if span.stream], max_gap_ms) if counted else []
    if not recorded:
        return Listings()
    # Slurm's runs and a table's rows may be on these nodes too, and do not always say so.
    with_runs = [(span.first_ms, span.last_ms + 1) for span in records if not span.stream]
    sure = without([(recorded[0][0], recorded[-1][1])], [*unsure, *with_runs])
    by_node = {node: _find_stated(spans, recorded, sure, max_gap_ms) for node, spans in counted.items()}
    return Listings(by_node, recorded)


def _find_stated(
    spans: list[Span], recorded: list[Interval], sure: list[Interval], max_gap_ms: int
) -> Timeline[Stated]:
    def time_through_outages(own: list[Span]) -> list[Interval]:
        seen = _time_of(own, max_gap_ms)
        return union([*seen, *_outages_between(seen, recorded, max_gap_ms)])

    # A ResourceSlice can outlast its node.
    listed = within(time_through_outages([span for span in spans if is_listing(span)]), sure)
    facts = by_fact((span for span in spans if span.fact.startswith(_COUNTING_FACTS)), max_gap_ms)
    timelines: dict[str, Timeline[Pairs]] = {
        fact.lower(): [(start, end, (("is", "stated"),)) for start, end in within(time_through_outages(own), listed)]
        for fact, own in facts.items()
    }
    stated: Timeline[Stated] = []
    for start, end, now in align_timelines(timelines):
        if names := frozenset(fact for fact, detail in now.items() if detail):
            extend(stated, start, end, names)
    return stated


def _time_of(spans: list[Span], max_gap_ms: int) -> list[Interval]:
    """Returns the time that the spans cover. A scrape lasts until the next, and a watch has exact ends."""
    watched = [(span.first_ms, end_of(span, max_gap_ms)) for span in spans if is_watched(span)]
    scraped = by_fact((span for span in spans if not is_watched(span)), max_gap_ms).values()
    return union([*watched, *(piece[:2] for own in scraped for piece in observed_timeline(own, max_gap_ms))])


def _outages_between(seen: list[Interval], recorded: list[Interval], max_gap_ms: int) -> Iterator[Interval]:
    """Yields the gaps in `seen` in which Kubernetes was not read. In the others, it went on without the thing."""
    gaps = [(end, start) for (_, end), (start, _) in pairwise(seen)]
    starts, recorded_ms = [start for start, _ in gaps], Counter[int]()
    for start, end in within(recorded, gaps) if gaps else ():
        recorded_ms[bisect_right(starts, start) - 1] += end - start
    # Nodes and pods are read apart, so an outage does not begin and end for both at the same instant.
    return (gap for number, gap in enumerate(gaps) if recorded_ms[number] < min(gap[1] - gap[0], max_gap_ms))


def _as_stated(state: NodeState, facts: Stated) -> NodeState:
    """Returns the state with only the resources and devices that the node has at the time."""
    offer = state.offer
    units = tuple(one for one in state.units if facts & {CAPACITY + one.resource, ALLOCATABLE + one.resource})
    devices = tuple(one for one in offer.devices if (OFFERED_DEVICE + one.name).lower() in facts)
    memory = tuple(one for one in offer.offered_memory if (OFFERED_MEMORY + one[0]).lower() in facts)
    return state._replace(units=units, offer=offer._replace(devices=devices, offered_memory=memory))


def _count(state: NodeState, slice_counts: SliceCounts) -> ListedGpus | None:
    if not (gpus := state.whole_gpus([], slice_counts)):
        return None
    if not state.units:
        # A label still counts the cards of a node whose device plugin has stopped offering them.
        unhealthy = 0.0 if state.offer.devices else gpus
    elif state.is_divided:
        unhealthy = gpus * max(one.unhealthy / one.total for one in state.units)
    else:
        unhealthy = sum(one.unhealthy * (state.unit_size(one.resource, [], slice_counts) or 0) for one in state.units)
    models = (device.gpu_model for device in state.offer.devices if device.gpu_model)
    return ListedGpus(gpus, unhealthy, state.gpu_model or min(models, default=""), is_recorded=False)
