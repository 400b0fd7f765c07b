"""Works out how much of a card each part of a device is, on a particular node (rule 11)."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuledger.metering.holdings import Holding
from gpuledger.metering.nodes.node_state import Card, NodeState
from gpuledger.metering.pods.parts import Part
from gpuledger.model.hardware import SliceCounts, gives_size, memory_mib_of, profile_of_device, slice_share

# Two cards of one model can report a little more or less memory.
_SAME_MEMORY_RATIO = 0.98
# A pod that asked for all of the memory has it if it was given this much, as a scheduler keeps a little back.
_ALL_MEMORY_RATIO = 0.9
_WHOLE_DEVICE = re.compile(r".*/gpu-\d+")


class Portion(NamedTuple):
    """A part of a device with its size. Its amounts are parts of a whole card."""

    holding: Holding
    part: Part
    card: str
    memory: float
    compute: float
    is_sized: bool = True
    """Whether the size is known. If it is not, the amounts are only what the pod is known to have at least."""
    profile: str = ""
    device_share: float = 1.0
    gpu_model: str = ""
    unreserved: float = 0.0
    """What the pod may use without having reserved any of it, so that it is never too much for the device."""

    @property
    def amount(self) -> float:
        """The larger of the two shares, which is what the pod holds."""
        return min(self.device_share, max(self.memory, self.compute, self.unreserved))


def load_of(portions: Iterable[Portion]) -> float:
    """Returns how many cards some portions need, by the resource of which they need most."""
    amounts = [(portion.memory, portion.compute) for portion in portions]
    return max(sum(memory for memory, _ in amounts), sum(compute for _, compute in amounts))


def holds_parts(holding: Holding, state: NodeState) -> bool:
    """Tells whether a holding goes by its parts, and not by its requests."""
    return bool(holding.parts) and (state.is_divided or not holding.parts[0].is_unconfirmed)


class PartSizer:
    """Sizes the parts on one node, at a time in which its state and its cards do not change."""

    def __init__(self, state: NodeState, cards: Sequence[Card], slice_counts: SliceCounts) -> None:
        self._state, self._offer, self._slice_counts = state, state.offer, slice_counts
        self._models = {card.uuid: card.gpu_model or state.gpu_model for card in cards}
        self._devices = {device.name: device for device in state.offer.devices}

    def portions(self, holdings: Sequence[Holding]) -> list[Portion]:
        """Returns all parts of the holdings with their sizes. Pods that have one claim together divide it equally."""
        pairs = [(holding, part) for holding in holdings for part in holding.parts]
        sharers = Counter((part.claim, part.device) for _, part in pairs)
        return [
            self._size_device(holding, part, sharers[part.claim, part.device])
            if part.device
            else self._size_fraction(holding, part)
            for holding, part in pairs
        ]

    def memory_mib(self, card: str = "") -> float | None:
        """Returns the memory of a card, or with no card that of all the node's cards if they have the same."""
        offered, measured = dict(self._offer.offered_memory), dict(self._offer.measured_memory)
        sizes = [
            offered.get(uuid)
            or measured.get(uuid)
            or self._offer.labelled_memory_mib
            or memory_mib_of(self._models.get(uuid) or self._state.gpu_model)
            or 0
            for uuid in ([card] if card else self._models or offered or [""])
        ]
        return max(sizes) if min(sizes) > max(sizes) * _SAME_MEMORY_RATIO else None

    def _size_fraction(self, holding: Holding, part: Part) -> Portion:
        if part.malformed:
            return Portion(holding, part, part.card, 0.0, 0.0, is_sized=False)
        card_mib = self.memory_mib(part.card) if part.memory_mib else None
        memory = max(part.memory_ratio, part.memory_mib / card_mib if card_mib else 0.0)
        if part.has_all_memory and not 0 < memory < _ALL_MEMORY_RATIO:
            memory = 1.0
        is_sized = bool(card_mib) or part.has_all_memory or not part.memory_mib
        return Portion(holding, part, part.card, memory, part.compute_ratio, is_sized)

    def _size_device(self, holding: Holding, part: Part, sharers: int) -> Portion:
        """Sizes a DRA device by its ResourceSlice, or else by its name."""
        device = self._devices.get(part.device)
        card, profile = (device.card, device.profile) if device else ("", profile_of_device(part.device))
        is_known = gives_size(profile) if profile else bool(device or _WHOLE_DEVICE.fullmatch(part.device))
        capacity = dict(device.capacity) if device else {}
        consumed = {name: amount for name, amount in part.consumed if amount}
        if not (is_known and all(capacity.get(name) for name in consumed)):
            return Portion(holding, part, card, 0.0, 0.0, is_sized=False)
        stated_model = device.gpu_model if device else ""
        model = self._models.get(card) or stated_model or min(self._models.values(), default=self._state.gpu_model)
        share = slice_share(profile, model, self._slice_counts) if profile else 1.0
        # A claim that consumes nothing has the run of the device, together with the other claims on it.
        ratio = max((amount / capacity[name] for name, amount in consumed.items()), default=1.0)
        amount = share * ratio / sharers
        needed = 0.0 if part.consumed and not consumed else amount
        return Portion(holding, part, card, needed, needed, True, profile, share, model, amount - needed)
