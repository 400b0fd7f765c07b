"""Finds the errors of GPUs and NVSwitches in the kernel's log, which is /dev/kmsg or a saved file.

Users can get text into that log, such as the name of a process that crashed. So a line counts only if the driver's
words are the very start of a message from the kernel, and never if they come later in it or on a continuation line.
"""

import os
import re
import stat
import time
from collections.abc import Iterator
from datetime import datetime
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.agent.health.error_codes import pci_address, sxid_fault, xid_fault
from gpuledger.agent.health.saved_logs import LONGEST_LINE_CHARACTERS, read_lines
from gpuledger.agent.health.verdicts import Fault
from gpuledger.core.times import DAY_MS
from gpuledger.model.health import Check

_FALLEN_OFF_THE_BUS = 79
# A priority above 7 marks a message that a program wrote, and not the kernel.
_HIGHEST_KERNEL_PRIORITY = 7
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")

_RECORD = re.compile(r"(?P<priority>\d+),\d+,(?P<microseconds>\d+),[^;]*;")
_ISO_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
# This is what dmesg, journalctl and syslog put before a message. Each part is optional.
_PREFIX = re.compile(
    r"(?:<(?P<priority>\d+)>|kern +:\w+ *: )?"
    rf"(?:(?P<date>{_ISO_TIME}|[A-Z][a-z]{{2}} [ \d]\d \d\d:\d\d:\d\d(?:\.\d+)?) (?:\S+ kernel: )?)?"
    r"(?:\[(?P<stamp>[^\]]{1,40})\](?:\[ *[TC]\d+\])? (?:\S+ kernel: )?)?"
)
_CALENDAR_TIME = re.compile(rf"(?:\w{{3}} )?({'|'.join(_MONTHS)}) +(\d+) (\d\d):(\d\d):(\d\d)(?:\.\d+)?(?: (\d{{4}}))?")
_BOOT = re.compile(r"Linux version \d+\.\d+\S* \(")
_PCI = r"(?:PCI:)?((?:[0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.\d)?"
_XID = re.compile(rf"NVRM: Xid \({_PCI}[^)]*\): (\d{{1,4}})\b(.*)")
_SXID = re.compile(rf"nvidia-nvswitch\d+: SXid \({_PCI}\): (\d{{1,6}}), (?!Severity|Data)(Fatal)?")
_UUID = re.compile(rf"NVRM: GPU at {_PCI}: (GPU-[0-9a-f-]+)")
_FALLEN = re.compile(rf"NVRM: GPU (?:at )?{_PCI}:? (?:GPU )?has fallen off the bus")
# A card that is gone when the driver loads gets no XID, but a message of several lines that starts so.
_PROBE = re.compile(rf"NVRM: The NVIDIA GPU {_PCI}")


class Message(NamedTuple):
    text: str
    stamp: str
    """The time as the log writes it, or "" if it has none."""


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
                self._faults, self._has_messages = {}, False
                with self._path.open("rb") as file:
                    self._take(read_messages(file), boot_ms, min(status.st_mtime_ns // 10**6, _now_ms()))
                self._file_version = version
            if not self._has_messages:
                unread = f"{self._path} has no kernel messages. Save the output of dmesg or of journalctl --dmesg."
        except OSError as error:
            remedy = " Run as root, or in a privileged container." if isinstance(error, PermissionError) else ""
            unread = f"Cannot read {self._path}: {error.strerror}.{remedy}"
        faults: dict[Check, list[Fault]] = {Check.XID: [], Check.SXID: []}
        for (check, *_), fault in self._faults.items():
            faults[check].append(replace(fault, gpu_uuid=self._uuids.get(fault.part or "")))
        return LoggedFaults(faults, unread)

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
            if message := _parse_line(record.decode(errors="replace").partition("\n")[0]):
                yield message

    def _take(self, messages: Iterator[Message], zero_ms: int, latest_ms: int) -> None:
        for message in messages:
            self._has_messages = self._has_messages or bool(message.stamp) or message.text.startswith("NVRM: ")
            if _BOOT.match(message.text):
                self._faults, self._has_messages = {}, True
            elif named := _UUID.match(message.text):
                self._uuids[pci_address(named[1])] = named[2]
            elif found := fault_in(message.text):
                check, fault = found
                at_ms = _time_ms(message.stamp, zero_ms, latest_ms)
                key = check, fault.cause, fault.part, fault.status
                first = self._faults.get(key) or replace(fault, evidence=message.text, first_ms=at_ms)
                self._faults[key] = replace(first, last_ms=max(first.last_ms, at_ms))
                self._has_messages = True


def fault_in(text: str) -> tuple[Check, Fault] | None:
    """Returns the fault that one message of the kernel reports, if it reports one."""
    if not text.startswith(("NVRM: ", "nvidia-nvswitch")):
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
    is_stamped = False
    for line in read_lines(file):
        message = _parse_line(line)
        is_stamped = is_stamped or bool(message and message.stamp)
        is_continuation = line[:1].isspace() or (message and is_stamped and not message.stamp)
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


def _parse_line(line: str) -> Message | None:
    """Splits a line into its time and its message. Returns None if its priority shows that a program wrote it."""
    if prefix := _RECORD.match(line):
        stamp = f"{prefix['microseconds'][:20]}e-6"
    else:
        prefix = _PREFIX.match(line)
        assert prefix is not None
        stamp = prefix["date"] or prefix["stamp"] or ""
    is_kernels = int((prefix["priority"] or "0")[:9]) <= _HIGHEST_KERNEL_PRIORITY
    return Message(line[prefix.end() :], stamp.strip()) if is_kernels else None


def _time_ms(stamp: str, zero_ms: int, latest_ms: int) -> int:
    """Returns the time of a stamp. One that is missing, unreadable or in the future counts as `latest_ms`."""
    try:
        if re.fullmatch(r"[\d.]+(e-6)?", stamp):
            at_ms = zero_ms + round(float(stamp) * 1000)
        elif calendar := _CALENDAR_TIME.fullmatch(stamp):
            month, *numbers, year = calendar.groups()
            day, hour, minute, second = map(int, numbers)
            # Syslog leaves the year out, so it is the latest one that does not put the message in the future.
            this_year = time.localtime(latest_ms / 1000).tm_year
            years = [int(year)] if year else [this_year, this_year - 1]
            fields = ((one, _MONTHS.index(month) + 1, day, hour, minute, second, 0, 0, -1) for one in years)
            times_ms = [round(time.mktime(one) * 1000) for one in fields]
            at_ms = times_ms[0] if times_ms[0] <= latest_ms + DAY_MS else times_ms[-1]
        else:
            at_ms = round(datetime.fromisoformat(stamp).timestamp() * 1000)
    except (ValueError, OverflowError):
        return latest_ms
    return min(at_ms, latest_ms) if at_ms > 0 else latest_ms


def _now_ms() -> int:
    return time.time_ns() // 10**6
