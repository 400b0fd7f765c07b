"""Whether the driver lists as many GPUs as the node should have."""

from contextlib import suppress
from pathlib import Path

from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.core.findings import counted
from gpuledger.model.health import Action, Status

_NVIDIA = b"0x10de"
_DISPLAY_CONTROLLER = b"0x03"


def check(node: Node) -> Outcome:
    listed, expected = len(node.driver.cards), node.settings.gpus
    if node.driver.unread:
        # A card that has left the bus can keep the driver from starting. A node with none may just share the settings.
        if expected and 0 < (on_bus := _count_on_bus(node.places.sysfs)) < expected:
            summary = f"The PCI bus has {on_bus} of {expected} GPUs"
            fault = Fault("missing_gpu", Status.CRITICAL, Action.REBOOT, summary, f"gpus = {expected}")
            return Outcome([fault], [node.driver.unread])
        return Outcome(unread=[node.driver.unread])
    if expected is None:
        # A container or a job may be shown only some of the cards, so this alone does not make the node unfit.
        if listed < (on_bus := _count_on_bus(node.places.sysfs)):
            summary = f"The driver lists {listed} of the {on_bus} GPUs on the PCI bus"
            evidence = "Set `gpus` in health.toml to say how many this node should have."
            return Outcome([Fault("missing_gpu", Status.WARNING, Action.REBOOT, summary, evidence)])
    elif listed < expected:
        summary = f"The driver lists {listed} of {counted(expected, 'GPU')}"
        return Outcome([Fault("missing_gpu", Status.CRITICAL, Action.REBOOT, summary, f"gpus = {expected}")])
    elif listed > expected:
        summary = f"The driver lists {listed} GPUs, which is more than expected"
        return Outcome([Fault("extra_gpu", Status.WARNING, Action.INSPECT, summary, f"gpus = {expected}")])
    if not listed:
        return Outcome(unread=["The NVIDIA driver lists no GPU."])
    return Outcome(passed=f"The driver lists {counted(listed, 'GPU')}.")


def _count_on_bus(sysfs: Path) -> int:
    """Counts NVIDIA's GPUs on the bus, but for those that another driver has, such as that of a virtual machine."""
    count = 0
    with suppress(FileNotFoundError):
        for device in (sysfs / "bus/pci/devices").iterdir():
            if (device / "vendor").read_bytes().strip() == _NVIDIA:
                driver = device / "driver"
                is_ours = not driver.is_symlink() or driver.readlink().name == "nvidia"
                if is_ours and (device / "class").read_bytes().startswith(_DISPLAY_CONTROLLER):
                    count += 1
    return count
