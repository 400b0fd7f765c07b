"""Finds the errors of GPUs and NVSwitches in the kernel's log, which is /dev/kmsg or a saved file.

Users can get text into that log, such as the name of a process that crashed. So a line counts only if the driver's
words are the very start of a message from the kernel, and never if they come later in it or on a continuation line.
"""

import os
import re
import stat
import time
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.agent.health.error_codes import pci_address, sxid_fault, xid_fault
from gpuledger.agent.health.log_lines import Message, parse_line, time_of
from gpuledger.agent.health.saved_logs import LONGEST_LINE_CHARACTERS, read_lines
from gpuledger.agent.health.verdicts import Fault
from gpuledger.model.health import Check

_FALLEN_OFF_THE_BUS = 79
_DRIVERS = ("NVRM: ", "nvidia-nvswitch")

_BOOT = re.compile(r"Linux version \d+\.\d+\S* \(")
_JOURNAL_BOOT = re.compile(r"-- (Reboot|Boot [0-9a-f]{32}) --")
_DRIVERS_WORDS = re.compile(r"NVRM: Xid \(|: SXid \(|fallen off the bus")
_PCI = r"(?:PCI:)?((?:[0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.\d)?"
_XID = re.compile(rf"NVRM: Xid \({_PCI}[^)]*\): (\d{{1,4}})\b(.*)")
_SXID = re.compile(rf"nvidia-nvswitch\d+: SXid \({_PCI}\): (\d{{1,6}}), (?!Severity|Data)(Fatal)?")
_UUID = re.compile(rf"NVRM: GPU at {_PCI}: (GPU-[0-9a-f-]+)")
_FALLEN = re.compile(rf"NVRM: GPU (?:at )?{_PCI}:? (?:GPU )?has fallen off the bus")
# A card that is gone when the driver loads gets no XID, but a message of several lines that starts so.
_PROBE = re.compile(rf"NVRM: The NVIDIA GPU {_PCI}")


class LoggedFaults(NamedTuple):
    faults: dict[Check, list[Fault]]
    unread: str | None = None
    """Why the log could not be read, if it could not."""


class KernelLog:
    """Reads a log again and again. From /dev/kmsg, each read takes only what is new."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._device: int | None = None
        self._file_version: tuple[int, int] | None = None
        self._has_messages = False
        self._doubt: str | None = None
        self._faults: dict[tuple[Check, str, str | None, str], Fault] = {}
        self._uuids: dict[str, str] = {}

    def read(self, boot_ms: int) -> LoggedFaults:
        """Returns the faults since the last boot that the log shows."""
        unread = None
        try:
            status = self._path.stat()
            if stat.S_ISCHR(status.st_mode):
                # The kernel's stamps, unlike the time of boot, leave out any time that the machine was suspended.
                self._take(self._device_messages(), _now_ms() - time.monotonic_ns() // 10**6, _now_ms())
            elif (version := (status.st_mtime_ns, status.st_size)) != self._file_version:
                self._read_file(boot_ms, min(status.st_mtime_ns // 10**6, _now_ms()))
                self._file_version = version
            if not self._has_messages:
                unread = f"{self._path} has no kernel messages. Save the output of dmesg or of journalctl --dmesg."
            unread = self._doubt or unread
        except OSError as error:
            remedy = " Run as root, or in a privileged container." if isinstance(error, PermissionError) else ""
            unread = f"Cannot read {self._path}: {error.strerror}.{remedy}"
        faults: dict[Check, list[Fault]] = {Check.XID: [], Check.SXID: []}
        for (check, *_), fault in self._faults.items():
            faults[check].append(replace(fault, gpu_uuid=self._uuids.get(fault.part or "")))
        return LoggedFaults(faults, unread)

    def _read_file(self, boot_ms: int, latest_ms: int) -> None:
        self._faults, self._has_messages, self._doubt = {}, False, None
        with self._path.open("rb") as file:
            self._take(self._vet(read_messages(file), latest_ms), boot_ms, latest_ms)

    def _vet(self, messages: Iterator[Message], latest_ms: int) -> Iterator[Message]:
        """Passes a saved log's messages on, and notes anything for which a fault in them could be missed."""
        hosts, first_date, last_date, has_boot = set(), "", "", False
        for message in messages:
            has_boot = has_boot or _is_boot(message)
            if message.host:
                hosts.add(message.host.partition(".")[0])
            if ":" in message.stamp:
                first_date, last_date = first_date or message.stamp, message.stamp
            if _is_in_unknown_form(message):
                self._doubt = f"{self._path} has an error after a prefix that is not known. Save plain dmesg output."
            yield message
        # A node calls itself localhost until it has read its name.
        if len(hosts - {"localhost"}) > 1:
            self._doubt = f"{self._path} has the messages of several hosts. Save those of one."
        elif has_boot and time_of(first_date, 0, latest_ms) > time_of(last_date, 0, latest_ms):
            self._faults = {}
            self._doubt = f"{self._path} has its newest messages first. Save it with the oldest first."

    def _device_messages(self) -> Iterator[Message]:
        if self._device is None:
            self._device = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        while True:
            try:
                record = os.read(self._device, LONGEST_LINE_CHARACTERS)
            except BlockingIOError:
                return
            except BrokenPipeError:
                # The kernel has overwritten the next record, and the next read gives the oldest that is left.
                continue
            if not record[:1].isdigit():
                return
            if message := parse_line(record.decode(errors="replace").partition("\n")[0]):
                yield message

    def _take(self, messages: Iterator[Message], zero_ms: int, latest_ms: int) -> None:
        for message in messages:
            self._has_messages = self._has_messages or bool(message.stamp) or message.text.startswith("NVRM: ")
            if _is_boot(message):
                self._faults, self._has_messages = {}, True
            elif named := _UUID.match(message.text):
                self._uuids[pci_address(named[1])] = named[2]
            elif found := fault_in(message.text):
                check, fault = found
                at_ms = time_of(message.stamp, zero_ms, latest_ms)
                key = check, fault.cause, fault.part, fault.status
                first = self._faults.get(key) or replace(fault, evidence=message.text, first_ms=at_ms)
                self._faults[key] = replace(first, last_ms=max(first.last_ms, at_ms))
                self._has_messages = True


def _is_boot(message: Message) -> bool:
    return bool(_BOOT.match(message.text) or (not message.stamp and _JOURNAL_BOOT.fullmatch(message.text)))


def _is_in_unknown_form(message: Message) -> bool:
    """Returns whether a line may be the driver's, behind what some other tool has put before it."""
    is_bare = not message.stamp and message.host is None
    return is_bare and not message.text.startswith(_DRIVERS) and bool(_DRIVERS_WORDS.search(message.text))


def fault_in(text: str) -> tuple[Check, Fault] | None:
    """Returns the fault that one message of the kernel reports, if it reports one."""
    if not text.startswith(_DRIVERS):
        return None
    if sxid := _SXID.match(text):
        return Check.SXID, sxid_fault(int(sxid[2]), pci_address(sxid[1]), logged_as_fatal=bool(sxid[3]))
    if xid := _XID.match(text):
        fault = xid_fault(int(xid[2]), pci_address(xid[1]), details=xid[3])
    elif fallen := _FALLEN.match(text) or ("fallen off the bus" in text and _PROBE.match(text)):
        fault = xid_fault(_FALLEN_OFF_THE_BUS, pci_address(fallen[1]))
    else:
        return None
    return (Check.XID, fault) if fault else None


def read_messages(file: BufferedReader) -> Iterator[Message]:
    """Yields the kernel's messages in a saved log. Lines that continue a message are joined to it."""
    pending: Message | None = None
    is_stamped = is_journal = False
    for line in read_lines(file):
        message = parse_line(line)
        is_journal = is_journal or bool(message and message.host is not None)
        is_stamped = is_stamped or bool(message and message.stamp)
        # journalctl indents every continuation, so its own mark of a boot cannot be one.
        stands_alone = message and (_is_in_unknown_form(message) or (is_journal and _JOURNAL_BOOT.fullmatch(line)))
        is_continuation = line[:1].isspace() or (message and is_stamped and not message.stamp and not stands_alone)
        # Syslog gives each line a stamp of its own, also those of the driver's message about a failed probe.
        ends_probe = pending and message and _PROBE.match(pending.text) and _continues_probe(message.text)
        if pending and message and (is_continuation or ends_probe):
            if _PROBE.match(pending.text):
                pending = pending._replace(text=f"{pending.text} {message.text.strip()}"[:LONGEST_LINE_CHARACTERS])
        elif not is_continuation:
            if pending:
                yield pending
            pending = message
    if pending:
        yield pending


def _continues_probe(text: str) -> bool:
    return text.lstrip().startswith(("NVRM: (PCI ID", "NVRM: fallen off", "NVRM: system has fallen off"))


def _now_ms() -> int:
    return time.time_ns() // 10**6
