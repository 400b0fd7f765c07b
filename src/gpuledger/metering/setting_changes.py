"""Finds the usage that other settings would meter differently, so that the rest need not be metered again.

It compares, node by node and run by run, the answers that `meter` gets from each of the two settings. Whoever makes
metering ask them something new must add that question here. Otherwise usage depends on the settings' history (rule 6).
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.core.hostlist import expand
from gpuledger.core.times import Interval, within, without
from gpuledger.metering.changes import Changes, differences
from gpuledger.metering.meter import listed_gpus, time_with_cards
from gpuledger.metering.nodes.fleet import Fleet
from gpuledger.metering.nodes.node_state import Card
from gpuledger.metering.readings.mask_basis import basis_of_masks
from gpuledger.metering.spans import T, Timeline
from gpuledger.model.hardware import configured_slices, idle_watts_of, slice_share
from gpuledger.model.runs import gres_in, profile_of, without_profile
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings


class Allocation(NamedTuple):
    """The nodes and GPUs that some runs had, with the time from the first one's start to the last one's end."""

    hostlist: str
    gres: str
    during: Interval


class Renaming(NamedTuple):
    """New names for the GPU models in the usage rows of some whole hours, which change in no other way."""

    during: Interval
    names: Mapping[tuple[str, str], str]
    """The new name, by node and old name. A row that has no node or no model has "" there."""


@dataclass
class Reach:
    """What a change of settings does to the usage of one cluster."""

    changes: Changes = field(default_factory=Changes)
    renamings: list[Renaming] = field(default_factory=list)


@dataclass(frozen=True)
class ClusterFacts:
    """What decides the reach of a change of settings in an interval, besides the settings."""

    during: Interval
    fleet: Fleet
    allocations: Sequence[Allocation]
    has_pods: Callable[[], bool]


class MeteringTerms:
    """One of the two settings, with its inventory for the interval."""

    def __init__(self, settings: Settings, inventory: Inventory) -> None:
        self.inventory, self.max_gap_ms = inventory, settings.telemetry.max_gap_ms
        self.gpus_on = cache(inventory.gpus_on)
        self.idle_watts = cache(lambda model: idle_watts_of(model, settings.waste.idle_watts))
        thresholds = basis_of_masks(replace(settings.waste, idle_watts={}))
        self.for_readings = repr((thresholds, sorted(settings.telemetry.exporter_pods)))


def with_comparable_settings(base: Settings, other: Settings) -> Settings:
    """Returns `base`, with the values that `other` has for each setting whose reach `find_reach` knows."""
    return replace(
        base,
        inventory=other.inventory,
        model_aliases=other.model_aliases,
        slices_per_card=other.slices_per_card,
        waste=other.waste,
        telemetry=replace(base.telemetry, exporter_pods=other.telemetry.exporter_pods),
    )


def find_reach(facts: ClusterFacts, before: MeteringTerms, after: MeteringTerms) -> Reach:
    """Returns what turns the usage that was metered under `before` into that under `after`."""
    changes, names = Changes(), dict[tuple[str, str], str]()
    gres_types: dict[str, set[str]] = defaultdict(set)
    for allocation in facts.allocations:
        nodes = expand(allocation.hostlist) or ("",)
        for node in nodes:
            gres_types[node].update(name for _, name, _ in gres_in(allocation.gres))
        if list(_sizing_terms(nodes, allocation.gres, before)) != list(_sizing_terms(nodes, allocation.gres, after)):
            # A Slurm node can be a pod, whose runs are metered on the pod's node.
            for host in [None] if facts.has_pods() else nodes:
                changes.add(host or None, within([allocation.during], [facts.during]))
    for name in {*facts.fleet.states, *gres_types}:
        own = _Node(name, facts, gres_types.get(name, set()), before)
        renamed = {(before.inventory.model_of(name, one), after.inventory.model_of(name, one)) for one in own.models}
        # Rows that had one name cannot be given two.
        if len(dict(renamed)) < len(renamed):
            changed = [facts.during]
        else:
            changed = [one for _, part in differences(own.terms(before), own.terms(after)) for one in part]
        # The rows of runs that name no node cannot be metered apart from the others.
        changes.add(name or None, changed)
        if without([facts.during], changed):
            names |= {(name, old): new for old, new in renamed if old != new}
    return Reach(changes, [Renaming(facts.during, names)] if names else [])


def _sizing_terms(nodes: Sequence[str], gres: str, terms: MeteringTerms) -> Iterator[object]:
    """Yields what `RunAllocations` takes from the inventory to divide a run over its nodes and to size its units."""
    for kind, name, _ in gres_in(gres):
        room = [terms.gpus_on(node, without_profile(name)) for node in nodes]
        yield room if None not in room and len(set(room)) > 1 else None
        if kind != "gpu":
            yield [terms.inventory.units_a_gpu(node, kind) for node in nodes]


class _Node:
    """One node in the interval, with every name that its sources can give to the model in one of its rows."""

    def __init__(self, name: str, facts: ClusterFacts, gres_types: set[str], before: MeteringTerms) -> None:
        self._name, self._fleet, self._during, self._gres_types = name, facts.fleet, facts.during, gres_types
        self._states = self._clip(facts.fleet.states.get(name, []))
        cards = [piece for timeline in facts.fleet.cards.get(name, {}).values() for piece in self._clip(timeline)]
        self._cards = {card for _, _, card in cards}
        # Other sources name the model only while no card does.
        named = [(start, end) for start, end, card in cards if card.describes_node and card.gpu_model]
        has_gaps = bool(without([facts.during], named))
        stated = {state.gpu_model for _, _, state in self._states}
        stated.update(device.gpu_model for _, _, state in self._states for device in state.offer.devices)
        of_cards = {card.gpu_model for card in (*self._cards, *(card for _, _, card in self._stand_ins(before)))}
        self._on_cards = sorted(of_cards | ({"", *stated} if has_gaps and name else set()))
        self._sized = sorted({*self._on_cards, *filter(None, stated)})
        self.models = sorted({*self._on_cards, *(map(without_profile, gres_types) if has_gaps else ())})

    def terms(self, terms: MeteringTerms) -> Timeline[object]:
        """Returns the answers that metering gets about this node from some settings, each for the time it matters."""
        declared = terms.gpus_on(self._name, "")
        return [
            *self._stand_ins(terms),
            *listed_gpus(self._fleet, self._name, terms.inventory, self._during),
            *((start, end, state.given(declared)) for start, end, state in self._states),
            (*self._during, tuple(self._lasting_terms(terms))),
        ]

    def _lasting_terms(self, terms: MeteringTerms) -> Iterator[object]:
        inventory, counts = terms.inventory, terms.inventory.slice_counts
        if self._cards:
            yield terms.for_readings
        yield from (terms.idle_watts(card.gpu_model) for card in self._cards)
        # A card of no known model is taken for an A30 if it has one's slices.
        yield from (configured_slices(name, counts) for model in self._sized for name in (model, model or "A30"))
        # A run's slices are sized by the model's new name.
        profiles = {*map(profile_of, self._gres_types), *(card.profile for card in self._cards)} - {""}
        for profile in sorted(profiles) if self._gres_types else ():
            yield from (slice_share(profile, inventory.model_of(self._name, model), counts) for model in self.models)
        # A run's billing is rounded over its rows in the order of their models' names, with no name coming last.
        renamed = [(not name, name) for name in (inventory.model_of(self._name, model) for model in self._on_cards)]
        yield from map(sorted(set(renamed)).index, renamed)

    def _stand_ins(self, terms: MeteringTerms) -> Timeline[Card]:
        if self._name not in self._fleet.states:
            return []
        return time_with_cards(self._fleet, self._name, terms.inventory, self._during, terms.max_gap_ms)[1]

    def _clip(self, timeline: Timeline[T]) -> Timeline[T]:
        first_ms, after_ms = self._during
        overlapping = (piece for piece in timeline if piece[0] < after_ms and first_ms < piece[1])
        return [(max(start, first_ms), min(end, after_ms), value) for start, end, value in overlapping]
