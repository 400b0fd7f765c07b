"""What each error code of a GPU (XID) or an NVSwitch (SXid) means for its node.

The classes follow the actions in NVIDIA's Xid catalog of October 2025, and in its Fabric Manager guide.
"""

from enum import StrEnum
from typing import NamedTuple

from gpuledger.model.health import Action


class XidClass(StrEnum):
    FATAL = "fatal"
    """The hardware is unfit for work until it is reset or repaired."""
    SUSPECT = "suspect"
    """The hardware may be at fault, but the code alone does not say so. Every code that is not listed is suspect."""
    APPLICATION = "application"
    """The program is at fault, and the node is not."""
    HARMLESS = "harmless"


class Xid(NamedTuple):
    kind: XidClass
    action: Action = Action.NONE
    meaning: str = ""


def _each(codes: str, xid: Xid) -> dict[int, Xid]:
    """Gives one meaning to all the codes of a list such as "8 39-41"."""
    ranges = (item.split("-") for item in codes.split())
    return {code: xid for ends in ranges for code in range(int(ends[0]), int(ends[-1]) + 1)}


_UNLISTED = Xid(XidClass.SUSPECT, Action.INSPECT)
# The kernel log says of each of these whether it was fatal. A metric has only the code.
NVLINK_5_XIDS = range(144, 151)
# This code reports what the driver asks for after another one, which again only the kernel log spells out.
RECOVERY_ACTION_XID = 154

XIDS: dict[int, Xid] = {
    46: Xid(XidClass.FATAL, Action.RESET_GPU, "stopped processing"),
    48: Xid(XidClass.FATAL, Action.RESET_GPU, "double-bit ECC error"),
    54: Xid(XidClass.FATAL, Action.INSPECT, "auxiliary power not connected"),
    62: Xid(XidClass.FATAL, Action.RESET_GPU, "micro-controller halt"),
    64: Xid(XidClass.FATAL, Action.RESET_GPU, "failure to retire or remap memory"),
    74: Xid(XidClass.FATAL, Action.RESET_GPU, "NVLink error"),
    79: Xid(XidClass.FATAL, Action.REBOOT, "fallen off the bus"),
    95: Xid(XidClass.FATAL, Action.RESET_GPU, "uncontained ECC error"),
    110: Xid(XidClass.FATAL, Action.RESET_GPU, "security fault"),
    119: Xid(XidClass.FATAL, Action.RESET_GPU, "GSP time-out"),
    120: Xid(XidClass.FATAL, Action.RESET_GPU, "GSP error"),
    136: Xid(XidClass.FATAL, Action.RESET_GPU, "link training failure"),
    140: Xid(XidClass.FATAL, Action.RESET_GPU, "unrecovered ECC error"),
    143: Xid(XidClass.FATAL, Action.RESET_GPU, "initialization error"),
    151: Xid(XidClass.FATAL, Action.REBOOT, "key rotation error"),
    155: Xid(XidClass.FATAL, Action.RESET_GPU, "software-defined NVLink error"),
    156: Xid(XidClass.FATAL, Action.RESET_GPU, "resource retirement"),
    158: Xid(XidClass.FATAL, Action.RESET_GPU, "fatal time-out"),
    # The catalog only restarts the program, but it was the memory that failed.
    94: Xid(XidClass.SUSPECT, Action.NONE, "contained ECC error"),
    # The catalog resets the card, while NVIDIA's device plugin takes this for a program's fault.
    109: Xid(XidClass.SUSPECT, Action.RESET_GPU, "context switch time-out"),
    RECOVERY_ACTION_XID: Xid(XidClass.SUSPECT, Action.NONE, "recovery action changed"),
    **dict.fromkeys(NVLINK_5_XIDS, Xid(XidClass.SUSPECT, Action.NONE, "NVLink error")),
    **_each("8 11 13 25 31 32 37 39-41 43 45 60 68-72 75-77 80 82-86 88 89", Xid(XidClass.APPLICATION)),
    **_each("96-105 126-135 139", Xid(XidClass.APPLICATION)),
    **_each("14 38 44 63 66 67 92 93 106-108 121 137 141 152 153 157 160 161", Xid(XidClass.HARMLESS)),
}
FATAL_XIDS = {code: xid.meaning for code, xid in XIDS.items() if xid.kind is XidClass.FATAL}

# These stop the whole fabric. Any other SXid is fatal only if its line in the log says so.
SXIDS = _each("12020 22003 22011 23001-23017", Xid(XidClass.FATAL, Action.REBOOT, "fatal to the fabric"))


def classify_xid(code: int) -> Xid:
    return XIDS.get(code, _UNLISTED)


def classify_sxid(code: int, logged_as_fatal: bool) -> Xid:
    if code in SXIDS:
        return SXIDS[code]
    if logged_as_fatal:
        return Xid(XidClass.FATAL, Action.REBOOT, "fatal NVSwitch error")
    return Xid(XidClass.SUSPECT, Action.NONE, "non-fatal NVSwitch error")


def xids_of(kind: XidClass) -> list[int]:
    """Returns the listed codes of one class, in order."""
    return sorted(code for code, xid in XIDS.items() if xid.kind is kind)


def describe_xid(code: int) -> str:
    """Returns a text such as "XID 79 (fallen off the bus)"."""
    meaning = classify_xid(code).meaning
    return f"XID {code} ({meaning})" if meaning else f"XID {code}"
