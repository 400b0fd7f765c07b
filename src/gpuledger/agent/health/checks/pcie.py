"""The width of each GPU's PCIe link. Its speed is not judged, since an idle card lowers that to save power."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import pynvml as nvml  # type: ignore[import-untyped]

from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.model.health import Action, Check, Status


class Width(NamedTuple):
    lanes: int
    most_lanes: int


def read_card(handle: Any) -> Width:
    return Width(nvml.nvmlDeviceGetCurrPcieLinkWidth(handle), nvml.nvmlDeviceGetMaxPcieLinkWidth(handle))


def check(node: Node) -> Outcome:
    return node.judge_cards(Check.PCIE, partial(_find_faults, node.settings.pcie_width), "No link has lost lanes.")


def _find_faults(expected: int | None, width: Width) -> Iterator[Fault]:
    if width.lanes < (wanted := expected or width.most_lanes):
        # Some servers give a card a narrower slot, so only the setting shows that lanes were lost.
        status = Status.CRITICAL if expected else Status.WARNING
        evidence = f"The link is x{width.lanes}, and the card can do x{width.most_lanes}."
        yield Fault("narrow_link", status, Action.INSPECT, f"PCIe has {width.lanes} of {wanted} lanes", evidence)
