"""The words of a node's health: the checks, their statuses, the recommended actions, and when a fault is over.

Every job's prolog imports this module, so it imports almost nothing itself.
"""

import re
from collections.abc import Iterable
from enum import StrEnum


class Check(StrEnum):
    """The code of a health check. These are stored in the ledger and used in alerts, so they never change."""

    GPU_COUNT = "gpu_count"
    GPU_LOST = "gpu_lost"
    XID = "xid"
    SXID = "sxid"
    ECC = "ecc"
    REMAPPED_ROWS = "remapped_rows"
    RETIRED_PAGES = "retired_pages"
    SLOWDOWN = "slowdown"
    TEMPERATURE = "temperature"
    NVLINK = "nvlink"
    FABRIC = "fabric"
    PCIE = "pcie"
    INFINIBAND = "infiniband"
    PROCESSES = "processes"
    SITE = "site"


class Status(StrEnum):
    """The verdict of one check, or of a whole node. Only a critical one makes a node unfit for work."""

    NOT_APPLICABLE = "not_applicable"
    OK = "ok"
    UNKNOWN = "unknown"
    WARNING = "warning"
    CRITICAL = "critical"


# These are Nagios' numbers. They are the command's exit status, and the values of the agent's series.
STATUS_NUMBERS = {Status.OK: 0, Status.WARNING: 1, Status.CRITICAL: 2, Status.UNKNOWN: 3}


def worst(statuses: Iterable[Status]) -> Status:
    """Returns the gravest status, in the order in which `Status` lists them. Where there is none, nothing is known."""
    return max(statuses, key=list(Status).index, default=Status.UNKNOWN)


class Action(StrEnum):
    """What to do about a fault. They are listed from the least to the most drastic."""

    NONE = "none"
    END_PROCESSES = "end_processes"
    RESET_GPU = "reset_gpu"
    REBOOT = "reboot"
    INSPECT = "inspect"
    REPLACE = "replace"


ADVICE = {
    Action.NONE: "Nothing needs to be done unless it recurs.",
    Action.END_PROCESSES: "End the processes.",
    Action.RESET_GPU: "Reset the GPU, or reboot the node.",
    Action.REBOOT: "Reboot the node.",
    Action.INSPECT: "Inspect the node.",
    Action.REPLACE: "Have the card replaced.",
}


def is_over(last_seen_ms: int, boot_or_repair_ms: int) -> bool:
    """Returns whether a boot or a repair has ended a fault. A fault that was seen again afterwards still stands."""
    return last_seen_ms <= boot_or_repair_ms


class Hook(StrEnum):
    """The ways in which Slurm runs the checks. The first is its HealthCheckProgram."""

    CHECK = "check"
    PROLOG = "prolog"
    EPILOG = "epilog"


# A node's checks look in these places, unless they are told otherwise.
KERNEL_LOG, SYSFS, STATE_DIR = "/dev/kmsg", "/sys", "/var/lib/gpuledger-health"
# The reason with which Slurm's hooks drain a node starts with this. They leave any other reason alone.
HOOK_REASON_PREFIX = "gpuledger health: "
# A node does not read the ledger, so a repair reaches Slurm's hooks as this word in the node's Comment.
_REPAIR_MARK = re.compile(r"\bgpuledger-repaired=(\d{1,11}(?:\.\d{1,3})?)\b")


def with_repair_mark(comment: str, repaired_ms: int) -> str:
    """Returns a Slurm node's comment with the time of its latest repair, and with the site's own text kept."""
    return f"{_REPAIR_MARK.sub('', comment).strip()} gpuledger-repaired={repaired_ms / 1000:.3f}".lstrip()


def repair_marked_in(comment: str) -> int | None:
    """Returns the time of the repair that a Slurm node's comment notes, in milliseconds."""
    mark = _REPAIR_MARK.search(comment)
    return round(float(mark[1]) * 1000) if mark else None
