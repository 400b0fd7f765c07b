"""The input and output of placement: a node while nothing changes on it, and how much of each device its holders have.

The helpers that share devices among holders that no label places (rule 10) are here too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from gpuledger.metering.holdings import CardOfName, Holding
from gpuledger.metering.listed_gpus import ListedGpus
from gpuledger.metering.nodes.node_state import Card, NodeState
from gpuledger.metering.pods.parts import Parts
from gpuledger.metering.readings.timelines import Device
from gpuledger.model.hardware import SliceCounts, gives_size, slice_share
from gpuledger.model.usage import Workload

# Shares are floats, so a smaller part of a card than this is only a rounding error.
NEGLIGIBLE_SHARE = 1e-9
# A device is active when its activity is above this ratio.
ACTIVE_ABOVE = 0.05


class Named(NamedTuple):
    """A label that names a workload on a device, after the scheduler's records have been applied to it."""

    device: Device
    workload: Workload
    replica: str
    by_request: bool
    """Whether the workload's request gives the quantity, so that the label gives only the device."""


class NodeSnapshot(NamedTuple):
    """All that is true of one node during an interval in which none of it changes."""

    state: NodeState
    cards: Sequence[Card]
    seen: frozenset[str]
    """The UUIDs of the cards that gave readings."""
    slices: Sequence[Device]
    named: Sequence[Named]
    holdings: Sequence[Holding]
    slice_counts: SliceCounts
    expected: Sequence[Named]
    """Labels that were there a moment ago or will be in a moment, as an exporter lags behind the scheduler."""
    inside: Sequence[Named]
    """Labels that name a Slurm job beside the pod that it runs in."""
    mislabelled: frozenset[Device]
    """The devices whose label names a workload that, by its record, does not hold them."""
    vacated: frozenset[Device]
    """The mislabelled devices whose workload has only just ended."""
    tenants: Sequence[tuple[Workload, Parts]] = ()
    """The pods for which a reservation pod holds a card now, held one a moment ago, or will in a moment."""
    cards_of_names: Sequence[CardOfName] = ()
    listed: ListedGpus | None = None
    """What Kubernetes lists for a node that has never had a card."""


class DeviceAllocation(Struct, eq=False, gc=False):
    """A device, which is a card or a slice, with the part of it that each holder has.

    All amounts are parts of a card.
    """

    card: Card
    device: Device
    share: float
    """The size of the device."""
    seen: bool
    room: float
    """The part that no holder has claimed."""
    claims: dict[Workload, float] = {}
    pooled: frozenset[Workload] = frozenset()
    """The holders that are spread over several devices together, as nothing says which has which."""
    unlabelled: frozenset[Workload] = frozenset()
    """The holders that were put here though no label names them here."""
    unmeasured: frozenset[Workload] = frozenset()
    """The holders for which the device's reading is still, or already, that of another workload."""
    unhealthy: float = 0.0
    """The part of the room that the device plugin does not offer."""
    overruled: bool = False
    """Whether a label names a pod that has no record, and for which the records leave no room."""

    @property
    def sliced(self) -> bool:
        return bool(self.device.slice_id or (self.card.profile and not self.seen))

    def claim(self, workload: Workload, amount: float) -> None:
        self.claims[workload] = self.claims.get(workload, 0.0) + amount
        self.room = self.share - sum(self.claims.values())

    def release(self, workload: Workload) -> float:
        amount = self.claims.pop(workload)
        self.room = self.share - sum(self.claims.values())
        return amount

    def scale_to_fit(self) -> None:
        """Scales all claims down alike, if together they exceed the device (rule 11)."""
        if self.room < -NEGLIGIBLE_SHARE:
            scale = self.share / sum(self.claims.values())
            self.claims = {workload: amount * scale for workload, amount in self.claims.items()}
            self.room = self.share - sum(self.claims.values())


@dataclass
class Placement:
    """Who holds each device of a node."""

    allocations: list[DeviceAllocation]
    gpu_model: str
    without_card: dict[Workload, float] = field(default_factory=dict)
    """By workload, the amount that it holds and that fits on no known card (rule 4)."""

    def add_without_card(self, workload: Workload, amount: float) -> None:
        if amount > NEGLIGIBLE_SHARE:
            self.without_card[workload] = self.without_card.get(workload, 0.0) + amount


class UnplacedHolding(NamedTuple):
    """What is left of a holding when its labels have placed what they can."""

    workload: Workload
    amount: float
    has_label: bool


def empty_allocations(snapshot: NodeSnapshot) -> dict[Device, DeviceAllocation]:
    """Returns an allocation with no holders for each device of a snapshot."""
    slices: dict[str, list[Device]] = {}
    for device in snapshot.slices:
        slices.setdefault(device.card, []).append(device)
    allocations: dict[Device, DeviceAllocation] = {}
    for card in snapshot.cards:
        if own := slices.get(card.uuid):
            profiles = [device.profile if gives_size(device.profile) else snapshot.state.profile for device in own]
            shares = [slice_share(profile, card.gpu_model, snapshot.slice_counts) for profile in profiles]
            # Old and new slices overlap for a moment when a card is partitioned anew.
            excess = sum(shares) if sum(shares) > 1 + NEGLIGIBLE_SHARE else 1.0
            for device, share in zip(own, shares, strict=True):
                allocations[device] = DeviceAllocation(card, device, share / excess, seen=True, room=share / excess)
        elif card.in_fleet or card.uuid in snapshot.seen:
            device = _whole(card.uuid)
            allocations[device] = DeviceAllocation(card, device, 1.0, seen=card.uuid in snapshot.seen, room=1.0)
    return allocations


@lru_cache(maxsize=256)
def _whole(uuid: str) -> Device:
    return Device(uuid, "", "")


def take_in_order(rooms: list[tuple[DeviceAllocation, float]], total: float) -> list[tuple[DeviceAllocation, float]]:
    """Takes the room of each device in turn until it has the total, and returns the amount taken from each."""
    taken = []
    for allocation, room in rooms:
        if total > NEGLIGIBLE_SHARE and room > NEGLIGIBLE_SHARE:
            taken.append((allocation, min(total, room)))
            total -= room
    return taken


def share_out(taken: list[tuple[DeviceAllocation, float]], wants: list[UnplacedHolding]) -> None:
    """Gives parts of devices to holders that no label places (rule 10).

    Nothing says which holder has which device, so each gets some of all.
    """
    total = sum(want.amount for want in wants)
    if not any(allocation.seen for allocation, _ in taken):
        _fill_in_turn(taken, wants, min(1.0, sum(amount for _, amount in taken) / total))
        return
    workloads = {want.workload for want in wants}
    for allocation, amount in taken:
        for want in wants:
            allocation.claim(want.workload, amount * want.amount / total)
        allocation.unlabelled |= workloads
        if len(wants) > 1:
            allocation.pooled |= workloads


def _fill_in_turn(
    taken: list[tuple[DeviceAllocation, float]], wants: list[UnplacedHolding], placed_part: float
) -> None:
    """Fills devices with one holder after another.

    Silent devices have no readings to pool, so each can have its own.
    """
    waiting = [(want.workload, want.amount * placed_part) for want in reversed(wants)]
    for allocation, room in taken:
        while waiting and room > NEGLIGIBLE_SHARE:
            workload, amount = waiting.pop()
            allocation.claim(workload, min(amount, room))
            if amount - room > NEGLIGIBLE_SHARE:
                waiting.append((workload, amount - room))
            room -= amount
