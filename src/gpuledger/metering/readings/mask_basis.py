"""Lists the settings on which the minute masks depend. Every query checks them, and need not load the masks' code."""

from gpuledger.model.hardware import CARD_KINDS
from gpuledger.model.settings.sections.waste import Waste


def basis_of_masks(waste: Waste) -> object:
    """Returns all that decides the masks, besides the evidence. The usage fingerprint hashes the value's `repr`."""
    watts = [*waste.idle_watts.items(), *((kind.pattern, kind.idle_watts) for kind in CARD_KINDS)]
    return waste.idle_below, waste.saturated_above, waste.hot_celsius, waste.frozen_for, watts
