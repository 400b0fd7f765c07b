"""Whether each GPU that the driver lists still answers."""

from typing import Any

import pynvml as nvml  # type: ignore[import-untyped]
from msgspec.structs import replace

from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.model.health import Action, Check, Status

# A card that has left the bus often answers with nothing better than "unknown error".
_DEAD_CARD_ERRORS = {
    nvml.NVML_ERROR_GPU_IS_LOST: ("lost", Action.REBOOT, "The GPU is lost"),
    nvml.NVML_ERROR_UNKNOWN: ("lost", Action.REBOOT, "The GPU is lost"),
    nvml.NVML_ERROR_RESET_REQUIRED: ("reset_required", Action.RESET_GPU, "The GPU needs a reset"),
    nvml.NVML_ERROR_IRQ_ISSUE: ("interrupts", Action.REBOOT, "The GPU's interrupts fail"),
    nvml.NVML_ERROR_INSUFFICIENT_POWER: ("power_cable", Action.INSPECT, "A power cable is not attached"),
    nvml.NVML_ERROR_CORRUPTED_INFOROM: ("corrupted_inforom", Action.INSPECT, "The infoROM is corrupted"),
}


def read_card(handle: Any) -> bool:
    """Makes a call that every working card answers."""
    try:
        nvml.nvmlDeviceGetMemoryInfo(handle)
    except (nvml.NVMLError_NoPermission, nvml.NVMLError_NotSupported):
        # A partitioned card tells its memory only to a privileged process, and some cards have none of their own.
        nvml.nvmlDeviceGetUUID(handle)
    return True


def check(node: Node) -> Outcome:
    faults = []
    for card in node.driver.cards:
        if (error := card.errors.get(Check.GPU_LOST)) and error.value in _DEAD_CARD_ERRORS:
            cause, action, summary = _DEAD_CARD_ERRORS[error.value]
            # A card that was lost before the checks began has given neither its address nor its UUID.
            part = card.address or f"GPU {card.index}"
            evidence = f"NVML answers for GPU {card.index}: {error}."
            faults.append(Fault(cause, Status.CRITICAL, action, summary, evidence, part, card.uuid))
    return replace(node.judge_cards(Check.GPU_LOST, lambda _: (), "Every GPU answers."), faults=faults)
