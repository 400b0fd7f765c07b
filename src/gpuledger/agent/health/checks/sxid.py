"""Errors of the NVSwitches, from the kernel log and from Fabric Manager's log."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from gpuledger.agent.health.error_codes import pci_address, sxid_fault
from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.model.health import Check, is_over

_OWN_FABRIC_LOG = Path("/var/log/fabricmanager.log")
# That log grows by a few lines with each job, and the node's history keeps what earlier rounds found.
FABRIC_LOG_TAIL_BYTES = 2**20
_ERROR = re.compile(
    rb"^\[(\w{3} \d\d \d{4} \d\d:\d\d:\d\d)\] \[ERROR\] \[tid \d+\] "
    rb"(detected NVSwitch (fatal|non-fatal) error (\d{1,6}) [^\n]{0,80}? "
    rb"pci bus id ((?:[0-9a-fA-F]+:){2}\w\w)[^\r\n]*)",
    re.MULTILINE,
)


def check(node: Node) -> Outcome:
    faults = list(node.log.faults.get(Check.SXID, ()))
    unread = [node.log.unread] if node.log.unread else []
    if copy := node.places.fabric_log:
        try:
            faults += _read_fabric_log(copy)
        except OSError as error:
            unread.append(f"Cannot read {copy}: {error.strerror}.")
    elif node.places.state:
        # Most nodes have no such log, and it only repeats what the kernel log said. Unlike that, it outlives a boot.
        with suppress(OSError):
            faults += (one for one in _read_fabric_log(_OWN_FABRIC_LOG) if not is_over(one.last_ms, node.boot_ms))
    return Outcome(faults, unread, "No NVSwitch reported an error.")


def _read_fabric_log(path: Path) -> Iterator[Fault]:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - FABRIC_LOG_TAIL_BYTES))
        tail = file.read(FABRIC_LOG_TAIL_BYTES)
    for error in _ERROR.finditer(tail) if b"detected NVSwitch" in tail else ():
        when, text, severity, code, address = (group.decode(errors="replace") for group in error.groups())
        with suppress(ValueError):
            at_ms = round(time.mktime(time.strptime(when, "%b %d %Y %H:%M:%S")) * 1000)
            fault = sxid_fault(int(code), pci_address(address), logged_as_fatal=severity == "fatal")
            yield replace(fault, evidence=text, first_ms=at_ms, last_ms=at_ms)
