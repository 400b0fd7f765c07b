"""Places the holders of fractions and of DRA claims on the devices that their schedulers name (rule 11).

A reservation pod gives way to its tenants here. What no scheduler names a card for is handed back, to be placed with
the node's other holdings (rule 10).
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from gpuledger.metering.holdings import Holding
from gpuledger.metering.nodes.fleet import DECLARED
from gpuledger.metering.nodes.node_state import Card
from gpuledger.metering.placement.device_allocations import (
    NEGLIGIBLE_SHARE,
    DeviceAllocation,
    NodeSnapshot,
    Placement,
    UnplacedHolding,
    share_out,
    take_in_order,
)
from gpuledger.metering.placement.part_sizes import PartSizer, Portion, holds_parts, load_of
from gpuledger.metering.pods.parts import Part
from gpuledger.metering.readings.timelines import Device
from gpuledger.model.reservation_pods import is_reservation_name
from gpuledger.model.usage import Workload

# Schedulers round memory, and a model's table may be a little off, so a load this much over a device still fits.
FITS_RATIO = 1.05
# Each item is a portion and the part of a card that it holds, after any scaling.
Amounts = list[tuple[Portion, float]]


class PartPlacer:
    """Places the parts in one snapshot."""

    def __init__(
        self,
        snapshot: NodeSnapshot,
        placement: Placement,
        cards: Sequence[Card],
        named: Mapping[Workload, Iterable[DeviceAllocation]],
        busy: Callable[[Device], float],
    ) -> None:
        """`named` has the devices on which labels name each workload."""
        self._snapshot, self._placement, self._named, self._busy = snapshot, placement, named, busy
        self._reserved = self._find_reservations_with_tenants()
        holdings = [self._name_cards(one) for one in snapshot.holdings if holds_parts(one, snapshot.state)]
        self.settled = {*self._reserved, *(holding.workload for holding in holdings)}
        """The workloads whose requests and labels count for nothing more."""
        self.divided: set[DeviceAllocation] = set()
        """The devices that have been given to parts."""
        state = snapshot.state
        # Anyone can put an annotation on a pod, also where there is no GPU to have a fraction of.
        has_gpus = bool(cards or state.advertised or state.product or self._reserved)
        portions = PartSizer(state, cards, snapshot.slice_counts).portions(holdings)
        self._portions = [one for one in portions if one.amount and (has_gpus or not one.part.is_tenant)]
        self.total = sum(portion.amount for portion in self._portions)
        self._placement.gpu_model = placement.gpu_model or min((one.gpu_model for one in portions), default="")

    def place(self) -> Amounts:
        """Places the parts whose card is known or reserved, and returns the others."""
        by_device: dict[tuple[str, str], list[Portion]] = {}
        unplaced: Amounts = []
        for portion in map(self._find_card, self._portions):
            part = portion.part
            if device := (part.device if portion.profile else portion.card) or part.device or part.group:
                by_device.setdefault((portion.card, device), []).append(portion)
            else:
                unplaced.append((portion, portion.amount))
        by_card: dict[tuple[str, str], Amounts] = {}
        uuids = {allocation.card.uuid for allocation in self._placement.allocations}
        # A card that only the inventory knows has no UUID, and may be any that no exporter shows.
        has_declared = any(uuid.startswith(DECLARED) for uuid in uuids)
        for (card, _), portions in sorted(by_device.items()):
            if card in uuids or (card and not has_declared):
                by_card.setdefault((card, portions[0].profile), []).extend(_scale_to_device(portions))
            else:
                unplaced += _scale_to_device(portions)
        for (card, profile), amounts in by_card.items():
            self._place_on_card(card, profile, amounts)
        return self._place_on_reserved_cards(unplaced)

    def _name_cards(self, holding: Holding) -> Holding:
        """Gives a holding's parts the cards that a gauge gives for its name, unless another pod has that name too."""
        name = holding.workload.name
        cards = [one.card for one in self._snapshot.cards_of_names if one.name == name]
        if len(cards) != len(holding.parts) or sum(one.workload.name == name for one in self._snapshot.holdings) > 1:
            return holding
        parts = zip(holding.parts, cards, strict=True)
        return holding._replace(parts=tuple(part._replace(card=part.card or card) for part, card in parts))

    def _find_reservations_with_tenants(self) -> dict[Workload, Part]:
        """Returns the reservation pods that have a known tenant, each with its card and group as far as known.

        Every reservation has a tenant, so a tenant with no known group accounts for one, whichever that is. One whose
        number of cards is not known either may account for them all.
        """
        if not (tenants := [part for _, parts in self._snapshot.tenants for part in parts]):
            return {}
        found = {one: Part() for one in self._named if is_reservation_name(one.namespace)}
        found |= {holding.workload: holding.reserves[0] for holding in self._snapshot.holdings if holding.reserves}
        groups, own_groups = {part.group for part in tenants} - {""}, {part.group for part in found.values()} - {""}
        matched = [workload for workload in sorted(found) if found[workload].group in groups]
        ungrouped = [workload for workload in sorted(found) if not found[workload].group][: len(groups - own_groups)]
        others = [workload for workload in sorted(found) if workload not in (*matched, *ungrouped)]
        if not any(part.may_span_cards for part in tenants):
            others = others[: sum(not part.group for part in tenants)]
        reserved = {}
        for workload in (*matched, *ungrouped, *others):
            cards = [allocation.card.uuid for allocation in self._named.get(workload, ())]
            card = found[workload].card if found[workload].card.startswith("GPU-") else min(cards, default="")
            reserved[workload] = found[workload]._replace(card=card)
        return reserved

    def _find_card(self, portion: Portion) -> Portion:
        """Gives a portion its reservation pod's card, or else the one on which labels name its pod."""
        if portion.card:
            return portion
        group, parts = portion.part.group, portion.holding.parts
        cards = [one.card for one in self._reserved.values() if group and one.group == group and one.card]
        # Where a scheduler divides cards, the device that the kubelet tells the exporter of is not the one in use.
        if not cards and len(parts) == 1 and not self._snapshot.state.is_divided:
            cards = [allocation.card.uuid for allocation in self._named.get(portion.holding.workload, ())]
        return portion._replace(card=cards[0]) if len(cards) == 1 else portion

    def _place_on_card(self, card: str, profile: str, amounts: Amounts) -> None:
        devices = [one for one in self._placement.allocations if one.card.uuid == card]
        if profile and any(one.device.slice_id for one in devices):
            devices = [one for one in devices if abs(one.share - amounts[0][0].device_share) < NEGLIGIBLE_SHARE]
        self.divided.update(devices)
        # A ResourceSlice does not have the id that an exporter gives a slice, so only a label tells like slices apart.
        wants = []
        for portion, amount in amounts:
            workload = portion.holding.workload
            own = devices if len(devices) == 1 else [one for one in devices if one in self._named.get(workload, ())]
            if roomy := [one for one in own if amount <= one.room + NEGLIGIBLE_SHARE]:
                roomy[0].claim(workload, amount)
            else:
                wants.append(UnplacedHolding(workload, amount, False))
        if wants:
            total = sum(want.amount for want in wants)
            devices.sort(key=lambda one: -self._busy(one.device))
            taken = take_in_order([(one, one.room) for one in devices], total)
            share_out(taken, wants)
            for want in wants:
                self._placement.add_without_card(want.workload, want.amount * (1 - sum(a for _, a in taken) / total))

    def _place_on_reserved_cards(self, unplaced: Amounts) -> Amounts:
        """Spreads the tenants that have no card over the reserved cards, if they fit. Returns what is still left."""
        tenants = [(portion, amount) for portion, amount in unplaced if portion.part.is_tenant]
        cards = {part.card for part in self._reserved.values()}
        devices = [one for one in self._placement.allocations if one.card.uuid in cards and one.room > NEGLIGIBLE_SHARE]
        room, total = sum(one.room for one in devices), sum(amount for _, amount in tenants)
        if not tenants or not devices or (total > room and ("" in cards or total > room * FITS_RATIO)):
            return unplaced
        self.divided.update(devices)
        wants = to_wants(tenants, min(1.0, room / total))
        if len(devices) == 1:
            for want in wants:
                devices[0].claim(want.workload, want.amount)
        else:
            share_out([(one, min(total, room) * one.room / room) for one in devices], wants)
        return [(portion, amount) for portion, amount in unplaced if not portion.part.is_tenant]


def to_wants(amounts: Amounts, scale: float) -> list[UnplacedHolding]:
    return [UnplacedHolding(portion.holding.workload, amount * scale, False) for portion, amount in amounts]


def scale_to_node(amounts: Amounts, room: float, holdings: Sequence[Holding]) -> float:
    """Returns the factor that makes parts with no known card fit the room that a node's other holdings leave."""
    newest_ms = max(holding.since_ms for holding in holdings)
    is_handover = any(holding.fading and holding.since_ms < newest_ms for holding in holdings)
    # What is too much at a handover is left as it is, so that the pod which has gone gives up its place.
    if room <= NEGLIGIBLE_SHARE or (is_handover and load_of(portion for portion, _ in amounts) > room * FITS_RATIO):
        return 1.0
    return min(1.0, room / sum(amount for _, amount in amounts))


def _scale_to_device(portions: list[Portion]) -> Amounts:
    """Scales the parts of one device down alike, if together they exceed it."""
    share = portions[0].device_share
    if load_of(portions) > share * FITS_RATIO:
        # A pod that was last seen before another took its place has made room.
        newest_ms = max(one.holding.since_ms for one in portions)
        portions = [one for one in portions if not (one.holding.fading and one.holding.since_ms < newest_ms)]
    scale = min(1.0, share / sum(portion.amount for portion in portions))
    return [(portion, portion.amount * scale) for portion in portions]
