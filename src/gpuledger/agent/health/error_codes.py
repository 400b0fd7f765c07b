"""Turns an XID or an SXid into a fault, wherever it was reported."""

import re

from gpuledger.agent.health.verdicts import Fault
from gpuledger.model.health import Action, Status
from gpuledger.model.xids import NVLINK_5_XIDS, RECOVERY_ACTION_XID, XidClass, classify_sxid, classify_xid, describe_xid

_STATUSES = {XidClass.FATAL: Status.CRITICAL, XidClass.SUSPECT: Status.WARNING}
# The name of a process comes before the driver's own words, so both patterns take the last match in the line.
_NVLINK_SEVERITY = re.compile(r".*\b(Fatal|Nonfatal)\s+XC")
_RECOVERY_ACTION = re.compile(r".* to 0x([0-9a-fA-F]+) \([^()]*\)\s*$")
# These are the numbers of nvmlDeviceGpuRecoveryAction_t. The words for them differ from one driver to the next.
_RECOVERIES = {
    0: (XidClass.HARMLESS, Action.NONE),
    **dict.fromkeys((1, 4, 6), (XidClass.FATAL, Action.RESET_GPU)),
    **dict.fromkeys((2, 7), (XidClass.FATAL, Action.REBOOT)),
}


def pci_address(text: str) -> str:
    """Returns an address in the one form that XIDs use, `0000:9b:00`. Other sources pad it, or add a function."""
    *domain, bus, device = text.lower().partition(".")[0].split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{device}"


def xid_fault(code: int, part: str | None, details: str = "") -> Fault | None:
    """Returns the fault that an XID shows, or None if it blames no node. `details` is the rest of its logged line."""
    kind, action, _ = classify_xid(code)
    if code in NVLINK_5_XIDS and (severity := _NVLINK_SEVERITY.match(details)) and severity[1] == "Fatal":
        kind, action = XidClass.FATAL, Action.RESET_GPU
    elif code == RECOVERY_ACTION_XID and (recovery := _RECOVERY_ACTION.match(details)):
        kind, action = _RECOVERIES.get(int(recovery[1], 16), (kind, action))
    if kind not in _STATUSES:
        return None
    return Fault(f"xid_{code}", _STATUSES[kind], action, describe_xid(code), part=part, is_event=True)


def sxid_fault(code: int, part: str, logged_as_fatal: bool) -> Fault:
    kind, action, meaning = classify_sxid(code, logged_as_fatal)
    return Fault(f"sxid_{code}", _STATUSES[kind], action, f"SXid {code} ({meaning})", part=part, is_event=True)
