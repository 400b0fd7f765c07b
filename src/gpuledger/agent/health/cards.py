"""Reads the cards through NVML. Each card has a thread of its own, so one that hangs holds up no other."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pynvml as nvml  # type: ignore[import-untyped]

from gpuledger.agent.health.error_codes import pci_address
from gpuledger.agent.workers import Worker
from gpuledger.model.health import Check

_MOST_XIDS_A_READ = 1000
# A check's reader takes a card's handle, and returns what the check will judge. It may raise NVMLError.
ReadCard = Callable[[Any], Any]


class XidReports(NamedTuple):
    """When NVML's first and last reports of one XID were collected. An event has no time of its own."""

    first_ms: int
    last_ms: int
    after_ms: int
    """The last one happened after this time, when the queue was still empty."""


@dataclass
class Card:
    """What one round read of one card. A check that is in neither `values` nor `errors` got no answer in time."""

    index: int
    uuid: str | None = None
    address: str | None = None
    values: dict[Check, Any] = field(default_factory=dict)
    errors: dict[Check, Any] = field(default_factory=dict)
    """The NVMLError of each check whose call failed."""
    xids: dict[int, XidReports] = field(default_factory=dict)
    """The XIDs that NVML has reported. Only a process that stays running gets these reports."""


@dataclass(frozen=True)
class Driver:
    """All cards that the driver lists, or else why it cannot be used."""

    cards: list[Card]
    unread: str | None = None


class _CardReader:
    def __init__(self, index: int, watch_xids: bool) -> None:
        self.worker = Worker[bool](f"health-gpu-{index}")
        self.card = Card(index)
        self._watch_xids = watch_xids
        self._handle: Any = None
        self._events: Any = None
        self._collected_ms = 0

    def read(self, readers: Mapping[Check, ReadCard], values: dict[Check, Any], errors: dict[Check, Any]) -> bool:
        """Fills in `values` and `errors` as it goes, so that what it read before a hang is not lost."""
        self._collect_xids()
        try:
            handle = self._handle or self._identify()
        except nvml.NVMLError as error:
            errors.update(dict.fromkeys(readers, error))
            return False
        for check, read in readers.items():
            try:
                values[check] = read(handle)
            except nvml.NVMLError as error:
                errors[check] = error
        if Check.GPU_LOST in errors:
            # After a reset the card needs a new handle.
            self._handle = None
        return True

    def _identify(self) -> Any:
        handle = nvml.nvmlDeviceGetHandleByIndex(self.card.index)
        self.card.uuid = nvml.nvmlDeviceGetUUID(handle)
        with suppress(nvml.NVMLError):
            pci = nvml.nvmlDeviceGetPciInfo(handle)
            self.card.address = pci_address(f"{pci.domain:x}:{pci.bus:02x}:{pci.device:02x}")
        if self._watch_xids:
            # Without these events, the kernel log still has the XIDs.
            with suppress(nvml.NVMLError):
                self._events = self._events or nvml.nvmlEventSetCreate()
                nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, self._events)
        self._handle = handle
        return handle

    def _collect_xids(self) -> None:
        now_ms = time.time_ns() // 10**6
        # A time-out ends the queue. A lost card shows in the calls that follow.
        with suppress(nvml.NVMLError):
            for _ in range(_MOST_XIDS_A_READ if self._events else 0):
                code = nvml.nvmlEventSetWait(self._events, 0).eventData
                first_ms = self.card.xids[code].first_ms if code in self.card.xids else now_ms
                self.card.xids[code] = XidReports(first_ms, now_ms, self._collected_ms)
        self._collected_ms = now_ms


class DriverReader:
    """Reads all cards, round after round. A driver that cannot be started is tried again in the next round."""

    def __init__(self, watch_xids: bool) -> None:
        self._watch_xids = watch_xids
        self._starter = Worker[int | str]("health-nvml")
        self._is_started = False
        self._readers: list[_CardReader] = []

    def read(self, readers: Mapping[Check, ReadCard], deadline: float) -> Driver:
        """Returns what could be read by `deadline`, on the monotonic clock."""
        self._starter.submit(self._count_cards)
        count = self._starter.result(deadline)
        if not isinstance(count, int):
            return Driver([], count or "The NVIDIA driver does not answer.")
        self._readers += [_CardReader(index, self._watch_xids) for index in range(len(self._readers), count)]
        rounds = [(reader, Card(index)) for index, reader in enumerate(self._readers[:count])]
        for reader, filling in rounds:
            reader.worker.submit(partial(reader.read, readers, filling.values, filling.errors))
        cards = []
        for reader, filling in rounds:
            reader.worker.result(deadline)
            # These are copies, since a thread that is late goes on writing.
            known, values, errors = reader.card, dict(filling.values), dict(filling.errors)
            cards.append(Card(known.index, known.uuid, known.address, values, errors, dict(known.xids)))
        return Driver(cards)

    def _count_cards(self) -> int | str:
        try:
            if not self._is_started:
                nvml.nvmlInit()
                self._is_started = True
            return int(nvml.nvmlDeviceGetCount())
        except nvml.NVMLError as error:
            return f"The NVIDIA driver cannot be used ({error})."


def is_unsupported(error: Any) -> bool:
    """Returns whether an NVMLError only says that the card or the driver lacks a feature."""
    return error.value in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def if_supported(call: Callable[..., Any], *arguments: Any) -> Any:
    """Makes an NVML call, and returns None if the card or the driver lacks it."""
    try:
        return call(*arguments)
    except nvml.NVMLError as error:
        if is_unsupported(error):
            return None
        raise
