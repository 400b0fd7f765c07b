"""Works out what the scheduler said of one node over time.

That is its GPUs, how it shares them (rule 11), and whether it was in service (rule 4).
"""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.core.times import Interval, union, within
from gpuledger.metering.nodes.certification import time_failed
from gpuledger.metering.nodes.node_offers import OFFER_FACTS, Offer, build_offer, offer_timelines
from gpuledger.metering.pods.object_labels import merge_labels
from gpuledger.metering.spans import Timeline, align_timelines, by_fact, extend, lasting_timeline, observed_timeline
from gpuledger.model.evidence import Pairs, Span, is_watched
from gpuledger.model.fractions import DIVIDED, OFFERED_MODEL
from gpuledger.model.hardware import SliceCounts, profile_in, slice_share

UNAVAILABLE_FACTS = ("cordoned", "down", "out_of_service")
# These begin the names of facts that count units. The resource's name follows.
CAPACITY, ALLOCATABLE = "capacity ", "allocatable "
_REPLICAS_LABEL = re.compile(r"label_nvidia_com_(gpu|mig_.+)_replicas")
_GKE = "label_cloud_google_com_gke_"
_NO_OFFER = Offer()


class Card(NamedTuple):
    """One physical GPU, as it was for some time."""

    uuid: str
    gpu_model: str
    profile: str
    """The profile of its slices when they were last seen, or "" for a whole card."""
    in_fleet: bool
    """Whether the card counts towards capacity (rule 4)."""
    is_stand_in: bool = False
    """Whether the card describes a node that has none in the fleet, as one that the node last had or else first has."""

    @property
    def describes_node(self) -> bool:
        return self.in_fleet or self.is_stand_in


class Units(NamedTuple):
    """What a node advertises of one resource. A unit is a card, a slice, or a replica of either."""

    resource: str
    total: int
    unhealthy: int


class NodeState(NamedTuple):
    """What the scheduler says of a node at one time. The "plain resource" is one such as `nvidia.com/gpu`."""

    unavailable: bool = False
    product: str = ""
    advertised: int = 0
    """The units of the plain resource: cards, slices or replicas. While the node has none, those that it last had."""
    devices: int = 0
    """The cards or slices behind those units, where a node label says."""
    replicas: tuple[tuple[str, int], ...] = ()
    """The replicas per device that node labels give, by slice profile. The profile "" is the plain resource."""
    time_sliced: bool = False
    renames_shared: bool = False
    """Whether replicas are offered as `gpu.shared`, so that a plain `gpu` is a whole device."""
    guessed_cards: int = 0
    """The number of cards seen, if time-slicing is only guessed from the node's advertising a multiple of them."""
    profile: str = ""
    """The slice that a unit of the plain resource is, where a node label says."""
    gpu_model: str = ""
    """The product, under the name that the cluster's exporters give it."""
    units: tuple[Units, ...] = ()
    not_ready_since_ms: int | None = None
    ready_again_ms: int | None = None
    """For a node that is not Ready, the instant at which it was next seen Ready, if it was."""
    is_divided: bool = False
    """Whether a scheduler such as HAMi divides the cards. A unit is then a whole device, however many there are."""
    offer: Offer = _NO_OFFER

    def given(self, declared_gpus: int | None) -> "NodeState":
        """Returns this state with any guess of time-slicing settled by the number of GPUs that the inventory declares.

        The node is then time-sliced only if it advertises more units than it has cards.
        """
        if not (self.guessed_cards and declared_gpus):
            return self
        return self._replace(time_sliced=False, devices=max(declared_gpus, self.guessed_cards), guessed_cards=0)

    def whole_gpus(self, cards: Sequence[Card], slice_counts: SliceCounts = ()) -> float | None:
        """Returns how many cards' worth the scheduler says that the node has, or None if it does not say.

        `cards` are those that describe the node at the time. They tell what a unit is where no label does.
        """
        if self.is_divided or (self.offer.devices and not self.units):
            offered = {card for card, _ in self.offer.offered_memory} | {one.card for one in self.offer.devices}
            # What was once offered stays known, so a card that has been replaced is still among those.
            return self.devices or (0 if cards else len(offered - {""})) or None
        sizes = [self.unit_size(units.resource, cards, slice_counts) for units in self.units]
        if None in sizes:
            return None
        total = sum(units.total * size for units, size in zip(self.units, sizes, strict=True) if size)
        return round(total or self.devices * self._device_size("", cards, slice_counts), 9) or None

    def unit_size(self, resource: str, cards: Sequence[Card], slice_counts: SliceCounts = ()) -> float | None:
        """Returns the part of a card that a unit of a resource is (rule 11), or None for a replica of unknown size."""
        profile, labelled = profile_in(resource), dict(self.replicas)
        size = self._device_size(profile, cards, slice_counts)
        if profile:
            return size / labelled.get(profile, 1)
        if self.renames_shared and not resource.endswith("_shared"):
            return size
        if "" in labelled:
            return size / labelled[""]
        if not (self.devices or self.time_sliced):
            return size
        alike = sum(bool(card.profile) == (size < 1) for card in cards)
        devices = self.devices or alike * int(round(1 / size, 9))
        return size / max(1.0, self.advertised / devices) if devices else None

    def _device_size(self, profile: str, cards: Sequence[Card], slice_counts: SliceCounts) -> float:
        """Returns a device's part of a card.

        The plain resource's device is a slice only if every card is partitioned.
        """
        profile = profile or self.profile or min((card.profile for card in cards), default="")
        model = min((card.gpu_model for card in cards if card.gpu_model), default=self.gpu_model)
        return slice_share(profile, model, slice_counts) if profile else 1.0


def states_of(spans: list[Span], max_gap_ms: int) -> Timeline[NodeState]:
    """Returns the node's state at every instant, from the facts about it."""
    facts = by_fact([_in_lower_case(span) for span in spans], max_gap_ms)
    timelines = {
        fact: lasting_timeline(facts[fact], max_gap_ms) for fact in facts if fact.startswith((CAPACITY, ALLOCATABLE))
    }
    timelines |= offer_timelines(facts, max_gap_ms)
    timelines["labels"] = merge_labels(facts.get("labels", []), max_gap_ms)
    timelines["cordoned"] = observed_timeline(facts.get("cordoned", []), max_gap_ms)
    timelines["down"] = _add_outage_edges(observed_timeline(facts.get("down", []), max_gap_ms))
    # Slurm's events have exact ends, where a scraped fact lasts one more interval.
    events = [(span.first_ms, span.last_ms) for span in spans if span.fact == "out_of_service"]
    timelines["out_of_service"] = [
        (start, end, (("value", "1"),)) for start, end in union([*events, *time_failed(spans)])
    ]
    states: Timeline[NodeState] = []
    for start, end, now in align_timelines(timelines):
        state = _build_state(now)
        extend(states, start, end, _keep_size_of_units(state, states[-1][2]) if states else state)
    return _mark_divided(states, facts[DIVIDED], max_gap_ms) if DIVIDED in facts else states


def _in_lower_case(span: Span) -> Span:
    is_as_wanted = span.fact.islower() or span.fact.startswith(OFFER_FACTS)
    return span if is_as_wanted else replace(span, fact=span.fact.lower())


def _mark_divided(states: Timeline[NodeState], signs: list[Span], max_gap_ms: int) -> Timeline[NodeState]:
    """Marks the node as divided for as long as it advertises what it did while there was a sign of that.

    So a whole card costs the same whether or not a fraction is beside it, and earlier time-slicing stays what it was.
    """
    marked: Timeline[NodeState] = []
    for (advertised, is_sliced), alike in groupby(states, lambda piece: (piece[2].advertised, _is_sliced(piece[2]))):
        pieces = list(alike)
        # A register of cards stays in the node's annotations after its device plugin has been replaced.
        times = [(s.first_ms, s.last_ms + 1) for s in signs if s.get("units") in ("", str(advertised))]
        # A sign can come a scrape before the node's new units do, or stay a scrape longer.
        is_divided = not is_sliced and any(
            end - start > min(max_gap_ms, (time[1] - time[0]) / 2)
            for time in times
            for start, end in within([time], [(pieces[0][0], pieces[-1][1])])
        )
        for start, end, state in pieces:
            marked.append((start, end, state._replace(is_divided=True, replicas=(("", 1),)) if is_divided else state))
    return marked


def _is_sliced(state: NodeState) -> bool:
    return state.time_sliced or dict(state.replicas).get("", 1) > 1


def _keep_size_of_units(state: NodeState, before: NodeState) -> NodeState:
    """Keeps the earlier number of units while the device plugin is down, since pods keep their replicas meanwhile."""
    if state.units or not before.advertised:
        return state
    return state._replace(
        advertised=before.advertised,
        time_sliced=state.time_sliced or before.renames_shared,
        renames_shared=before.renames_shared,
    )


def _add_outage_edges(down: Timeline[Pairs]) -> Timeline[Pairs]:
    """Returns the times in which the node was not Ready, each with its start and when the node was next seen Ready."""
    found: Timeline[Pairs] = []
    ready_again = ""
    for start, end, detail in reversed(down):
        if dict(detail).get("value") == "0":
            ready_again = str(start)
        else:
            found.append((start, end, (*detail, ("since_ms", str(start)), ("ready_again_ms", ready_again))))
    return found[::-1]


def _build_state(now: dict[str, dict[str, str]]) -> NodeState:
    labels, units = now["labels"], _units(now)
    plain = [one for one in units if not profile_in(one.resource)]
    shared_units = sum(one.total for one in plain if one.resource.endswith("_shared"))
    product = labels.get("label_nvidia_com_gpu_product", "")
    is_shared = bool(shared_units) or product.upper().endswith("-SHARED")
    product = re.sub("(?i)-shared$", "", product)
    strategy = labels.get("label_nvidia_com_gpu_sharing_strategy") or labels.get(_GKE + "gpu_sharing_strategy", "none")
    replicas = {
        profile_in(key): _parse_count(value)
        for key, value in labels.items()
        if _REPLICAS_LABEL.fullmatch(key) and _parse_count(value)
    }
    # GKE shares cards with its own device plugin, so NVIDIA's label says 1 there.
    if clients := _parse_count(labels.get(_GKE + "max_shared_clients_per_gpu")):
        replicas[""] = clients
    since, ready_again = (now["down"].get(key) for key in ("since_ms", "ready_again_ms"))
    return NodeState(
        unavailable=any(now[fact].get("value", "0") != "0" for fact in UNAVAILABLE_FACTS),
        product=product,
        advertised=shared_units or sum(one.total for one in plain),
        devices=_parse_count(labels.get("label_nvidia_com_gpu_count")),
        replicas=tuple(sorted(replicas.items())),
        time_sliced=is_shared or strategy.lower() != "none",
        renames_shared=bool(shared_units),
        profile=profile_in(product) or profile_in("mig-" + labels.get(_GKE + "gpu_partition_size", "")),
        gpu_model=re.sub("(?i)-mig-.*", "", product) or now.get(OFFERED_MODEL, {}).get("name", ""),
        units=units,
        not_ready_since_ms=int(since) if since else None,
        ready_again_ms=int(ready_again) if ready_again else None,
        offer=build_offer(now),
    )


def _units(now: dict[str, dict[str, str]]) -> tuple[Units, ...]:
    """Returns what the node advertises. An unhealthy device stays in the capacity, and is no longer allocatable."""
    found = []
    for resource in sorted({fact.partition(" ")[2] for fact in now if fact.startswith((CAPACITY, ALLOCATABLE))}):
        counts = [
            _parse_count(now[kind + resource].get("count"))
            for kind in (CAPACITY, ALLOCATABLE)
            if kind + resource in now
        ]
        if max(counts):
            found.append(Units(resource, max(counts), max(0, counts[0] - counts[-1])))
    return tuple(found)


def _parse_count(text: str | None) -> int:
    return int(text) if text and text.isdecimal() and len(text) < 8 else 0


def times_not_ready(states: Timeline[NodeState]) -> Timeline[int | None]:
    """Returns the times in which the node was not Ready, each with when it was next seen Ready."""
    found: dict[int, tuple[int, int, int | None]] = {}
    for _, end, state in states:
        if state.not_ready_since_ms is not None:
            found[state.not_ready_since_ms] = state.not_ready_since_ms, end, state.ready_again_ms
    return list(found.values())


def is_listing(span: Span) -> bool:
    """Returns whether a span comes from a series of the node itself, and so shows that Kubernetes listed the node."""
    if span.fact.startswith(OFFER_FACTS):
        return False
    # The API server dates a condition back to its last change, long before the node was read.
    return bool(span.stream) and span.fact != "pods" and not (span.fact == "down" and is_watched(span))


def is_reading(span: Span) -> bool:
    """Returns whether a span about a node shows that Kubernetes was being read for all of its time."""
    return is_listing(span) if is_watched(span) else bool(span.stream) and not span.fact.startswith(OFFER_FACTS)


def time_scraped(spans: Sequence[Span], max_gap_ms: int) -> list[Interval]:
    """Returns the time from the first sample of each run of scrapes to just after its last."""
    runs = union({(span.first_ms, span.last_ms + max_gap_ms) for span in spans})
    return [(start, end - max_gap_ms + 1) for start, end in runs]
