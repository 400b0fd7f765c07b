"""Clocks that the hardware has cut. A power cap, or any other slowdown that only follows the load, is no fault."""

from collections.abc import Iterator

from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.agent.nvml_versions import read_clock_reasons
from gpuledger.model.health import Action, Check, Status

# A moment's slowdown also happens on sound cards, as when their clocks change.
_CRITICAL_AFTER_MS = 10 * 60_000
# These are bits of nvmlClocksEventReasons. The last is also set with each of the others.
_REASONS = {
    0x80: ("power_brake", "The power brake is on"),
    0x40: ("thermal_slowdown", "Heat has cut the clocks"),
    0x08: ("hardware_slowdown", "The hardware has cut the clocks"),
}

read_card = read_clock_reasons


def check(node: Node) -> Outcome:
    return node.judge_cards(Check.SLOWDOWN, _find_faults, "The hardware holds no GPU's clocks down.")


def _find_faults(mask: int) -> Iterator[Fault]:
    for bit, (cause, summary) in _REASONS.items():
        if mask & bit:
            evidence = f"The clocks' event reasons are {mask:#x}."
            yield Fault(cause, Status.WARNING, Action.INSPECT, summary, evidence, critical_after_ms=_CRITICAL_AFTER_MS)
            return
