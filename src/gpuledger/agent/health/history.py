"""What a node remembers between checks: its faults, the counters of its ports, and its last repair.

The kernel log is a ring, so an XID can leave it long before anyone has mended the card. The agent, the hooks and the
command share one folder. Each replaces a whole file at once and takes no lock, so that none can block another.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.core.errors import InputError
from gpuledger.core.times import DAY_MS
from gpuledger.model.health import Check, Status, is_over

# An event that is only a warning is dropped when it has not recurred for this long.
_WARNING_EVENT_MS = DAY_MS


class CounterHistory(Struct, frozen=True):
    value: int
    read_ms: int
    rises: list[tuple[int, int]]
    """When the counter was seen to have risen, and by how much."""


class _Remembered(Struct):
    faults: dict[Check, list[Fault]] = {}
    counters: dict[str, CounterHistory] = {}


def record_repair(folder: Path, repaired_ms: int) -> None:
    """Notes that the node was repaired, which ends every fault that is not seen again."""
    try:
        _write(folder / "repaired", str(repaired_ms).encode())
    except OSError as error:
        raise InputError(f"Cannot record the repair in {folder}: {error.strerror}. Run as root.") from None


class History:
    """A node's memory. Without a folder that it can write, it lasts only as long as the process."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._remembered = _Remembered()
        self._ended_ms = 0
        self.counters: dict[str, CounterHistory] = {}
        self.repair_ms: int | None = None
        self.write_error: str | None = None

    def load(self, boot_ms: int) -> None:
        """Reads the folder, and forgets what a boot or a repair has ended. A damaged file counts as missing."""
        if self._folder:
            with suppress(OSError, ValueError):
                self.repair_ms = int((self._folder / "repaired").read_bytes())
            if not self.write_error:
                with suppress(OSError, msgspec.DecodeError):
                    content = (self._folder / "history.json").read_bytes()
                    self._remembered = msgspec.json.decode(content, type=_Remembered)
        self._ended_ms = max(boot_ms, self.repair_ms or 0)
        self._remembered.faults = {
            check: [fault for fault in faults if not is_over(fault.last_ms, self._ended_ms)]
            for check, faults in self._remembered.faults.items()
        }
        counters = self._remembered.counters.items()
        self.counters = {name: counter for name, counter in counters if counter.read_ms > self._ended_ms}

    def join(self, check: Check, outcome: Outcome, now_ms: int, uuids: dict[str, str]) -> Outcome:
        """Returns an outcome with the faults that still stand from earlier rounds, and with when each began.

        `uuids` has the cards by their PCI addresses, since some sources know a card by only one of the two.
        """
        earlier = {_key(fault): fault for fault in _named(self._remembered.faults.get(check, []), uuids)}
        # A critical fault is not gone merely because the check could not look.
        standing = {
            key: fault
            for key, fault in earlier.items()
            if fault.is_event or (fault.status == Status.CRITICAL and _was_unread(fault, outcome))
        }
        for fault in _named(outcome.faults, uuids):
            if not fault.last_ms:
                fault = replace(fault, first_ms=now_ms, last_ms=now_ms)
            elif is_over(fault.last_ms, self.repair_ms or 0):
                continue
            elif is_over(fault.first_ms, self.repair_ms or 0):
                fault = replace(fault, first_ms=fault.last_ms)
            key = _key(fault)
            if (before := standing.get(key) or earlier.get(key)) and before.job == fault.job:
                # An event keeps the evidence of its first observation, and any other fault has that of its latest.
                last_ms = max(before.last_ms, fault.last_ms)
                fault = replace(before if fault.is_event else fault, first_ms=before.first_ms, last_ms=last_ms)
            standing[key] = _escalated(fault)
        faults = [fault for fault in standing.values() if not (self._folder and _has_expired(fault, now_ms))]
        self._remembered.faults[check] = faults
        return replace(outcome, faults=faults)

    def save(self) -> None:
        self._remembered.counters = dict(self.counters)
        if self._folder:
            try:
                _write(self._folder / "history.json", msgspec.json.encode(self._remembered))
                self.write_error = None
            except OSError as error:
                self.write_error = f"Cannot write in {self._folder}: {error.strerror}. Faults are not remembered there."


def _key(fault: Fault) -> tuple[str, str | None, Status | None]:
    """Returns what makes two observations the same fault. One code can be logged both as fatal and as not."""
    return fault.cause, fault.part or fault.gpu_uuid, fault.status if fault.is_event else None


def _was_unread(fault: Fault, outcome: Outcome) -> bool:
    return bool(outcome.unread) and (fault.part or fault.gpu_uuid or fault.cause) not in outcome.seen


def _named(faults: list[Fault], uuids: dict[str, str]) -> list[Fault]:
    addresses = {uuid: address for address, uuid in uuids.items()}
    return [
        replace(
            fault,
            part=fault.part or addresses.get(fault.gpu_uuid or ""),
            gpu_uuid=fault.gpu_uuid or uuids.get(fault.part or ""),
        )
        for fault in faults
    ]


def _escalated(fault: Fault) -> Fault:
    if fault.critical_after_ms is None or fault.last_ms - fault.first_ms < fault.critical_after_ms:
        return fault
    return replace(fault, status=Status.CRITICAL)


def _has_expired(fault: Fault, now_ms: int) -> bool:
    return fault.is_event and fault.status == Status.WARNING and now_ms - fault.last_ms > _WARNING_EVENT_MS


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        # Slurm may run its hooks with any umask, and whoever can write here can drain the node.
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:  # noqa: PTH123
            file.write(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
