"""Errors of the NVSwitches, from the kernel log and from Fabric Manager's log."""

import os
import re
import time
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from msgspec.structs import replace

from gpuledger.agent.health.error_codes import pci_address, sxid_fault
from gpuledger.agent.health.node import Node
from gpuledger.agent.health.saved_logs import read_lines
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.model.health import Check, is_over

OWN_FABRIC_LOG = Path("/var/log/fabricmanager.log")
# That log grows by a few lines with each job, and the node's history keeps what earlier rounds found.
FABRIC_LOG_TAIL_BYTES = 2**20
_RECORD = re.compile(r"\[(\w{3} \d\d \d{4} \d\d:\d\d:\d\d)\] \[\w+\] \[tid \d+\] (.*)")
_ERROR = re.compile(r"detected NVSwitch (fatal|non-fatal) error (\d{1,6}) .*? pci bus id ((?:[0-9a-fA-F]+:){2}\w\w)")


def check(node: Node) -> Outcome:
    faults = list(node.log.faults.get(Check.SXID, ()))
    unread = [node.log.unread] if node.log.unread else []
    if copy := node.places.fabric_log:
        try:
            with copy.open("rb") as file:
                found = _read_faults(file)
            faults += found or ()
            if found is None:
                unread.append(f"{copy} has no records of Fabric Manager.")
        except OSError as error:
            unread.append(f"Cannot read {copy}: {error.strerror}.")
    elif node.places.state:
        # Most nodes have no such log, and it only repeats what the kernel log said. Unlike that, it outlives a boot.
        with suppress(OSError):
            faults += _read_own_log(node.boot_ms)
    return Outcome(faults, unread, "No NVSwitch reported an error.")


def _read_own_log(boot_ms: int) -> list[Fault]:
    with OWN_FABRIC_LOG.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - FABRIC_LOG_TAIL_BYTES))
        if b"detected NVSwitch" not in file.read():
            return []
        file.seek(start)
        return _read_faults(file, boot_ms) or []


def _read_faults(file: BufferedReader, boot_ms: int = 0) -> list[Fault] | None:
    """Returns each error in a log with its first and last times, or None if the file is no log of Fabric Manager."""
    faults: dict[Fault, Fault] = {}
    has_records = False
    for record in filter(None, map(_RECORD.match, read_lines(file))):
        has_records = True
        if error := _ERROR.match(record[2]):
            with suppress(ValueError):
                at_ms = round(time.mktime(time.strptime(record[1], "%b %d %Y %H:%M:%S")) * 1000)
                if is_over(at_ms, boot_ms):
                    continue
                fault = sxid_fault(int(error[2]), pci_address(error[3]), logged_as_fatal=error[1] == "fatal")
                first = faults.get(fault) or replace(fault, evidence=record[2], first_ms=at_ms)
                faults[fault] = replace(first, last_ms=at_ms)
    return list(faults.values()) if has_records else None
