"""Reads one card through NVML.

What the card does not support is left out silently, and any other failure is a fault.
"""

import re
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

import pynvml as nvml  # type: ignore[import-untyped]

from gpuledger.agent.gpm import Profiler
from gpuledger.agent.nvml_versions import read_clock_reasons, read_temperature
from gpuledger.agent.observations import CardSample, Device, Fault, FaultCode, Reading
from gpuledger.agent.workers import Worker
from gpuledger.core.errors import SourceError

_START_SECONDS = 60
_MOST_XIDS_A_SAMPLE = 100
_ALL_LINKS = 2**32 - 1
_UNSUPPORTED = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_LOST = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
# These are the bits of nvmlClocksEventReasons, from the lowest.
_THROTTLE_REASONS = (
    "idle",
    "application_clocks",
    "power_cap",
    "hardware_slowdown",
    "sync_boost",
    "software_thermal",
    "hardware_thermal",
    "power_brake",
    "display_clocks",
)
_REMAPPED_ROWS = tuple(f"remapped_rows_{kind}" for kind in ("correctable", "uncorrectable", "pending", "failed"))
# We call the versioned functions, since the plain ones raise another kind of exception when a driver lacks them.
_PROCESS_LISTS = (
    nvml.nvmlDeviceGetComputeRunningProcesses_v3,
    nvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
    nvml.nvmlDeviceGetMPSComputeRunningProcesses_v3,
)

# A query has a field, the call that reads it, the call's arguments after the handle, and the factor to the field's
# unit.
_Query = tuple[str, Callable[..., Any], tuple[int, ...], float]
_LEVELS: tuple[_Query, ...] = (
    ("power_watts", nvml.nvmlDeviceGetPowerUsage, (), 1e-3),
    ("temperature_celsius", read_temperature, (), 1),
    ("sm_clock_hertz", nvml.nvmlDeviceGetClockInfo, (nvml.NVML_CLOCK_SM,), 1e6),
    ("memory_clock_hertz", nvml.nvmlDeviceGetClockInfo, (nvml.NVML_CLOCK_MEM,), 1e6),
)
_PCIE: tuple[_Query, ...] = (
    ("pcie_transmit_bytes_per_second", nvml.nvmlDeviceGetPcieThroughput, (nvml.NVML_PCIE_UTIL_TX_BYTES,), 1024),
    ("pcie_receive_bytes_per_second", nvml.nvmlDeviceGetPcieThroughput, (nvml.NVML_PCIE_UTIL_RX_BYTES,), 1024),
)
_CORRECTED = (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_VOLATILE_ECC)
_UNCORRECTED = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
_TOTALS: tuple[_Query, ...] = (
    ("power_limit_watts", nvml.nvmlDeviceGetEnforcedPowerLimit, (), 1e-3),
    ("energy_joules", nvml.nvmlDeviceGetTotalEnergyConsumption, (), 1e-3),
    ("ecc_corrected_errors", nvml.nvmlDeviceGetTotalEccErrors, _CORRECTED, 1),
    ("ecc_uncorrected_errors", nvml.nvmlDeviceGetTotalEccErrors, _UNCORRECTED, 1),
)
_RETIRED_PAGES = {
    "retired_pages_count_single_bit": nvml.NVML_PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS,
    "retired_pages_count_double_bit": nvml.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR,
}
_NVLINK_KIB = {
    "nvlink_transmit_bytes_per_second": (nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, _ALL_LINKS),
    "nvlink_receive_bytes_per_second": (nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, _ALL_LINKS),
}


def count_cards() -> int:
    """Starts NVML and returns the number of cards. NVML is never shut down, since that call can hang like any other."""

    def start() -> int:
        nvml.nvmlInit()
        return int(nvml.nvmlDeviceGetCount())

    remedy = "run the agent where nvidia-smi works (in a container, with NVIDIA_VISIBLE_DEVICES=all)."
    worker: Worker[int] = Worker("nvml")
    worker.submit(start)
    try:
        count = worker.result(time.monotonic() + _START_SECONDS)
    except nvml.NVMLError as error:
        raise SourceError(f"The NVIDIA driver cannot be used ({error}), so {remedy}") from None
    if not count:
        cause = f"did not answer in {_START_SECONDS} s" if count is None else "has no GPU"
        raise SourceError(f"The NVIDIA driver {cause}, so {remedy}")
    return count


class CardReader:
    """Reads one card and its slices. Only one thread at a time may use a reader."""

    def __init__(self, index: int) -> None:
        self.card: Device | None = None
        self._index = index
        self._handle: Any = None
        self._events: Any = None
        self._profiler: Profiler | None = None
        self._slices: list[Device] | None = None
        self._nvlink: dict[str, tuple[float, int]] = {}
        self._processes_seen_us = 0
        self._partitioned = False
        self._faults: list[Fault] = []

    def sample(self, with_totals: bool) -> CardSample:
        """Reads the card once. The totals are optional because they change slowly, and some are slow to read."""
        self._faults, readings = [], {}
        xids: list[int] = []
        try:
            card = self.card if self.card and self._handle else self._identify()
            self._collect_xids(xids)
            readings = self._read(card, with_totals)
        except nvml.NVMLError as error:
            # After a reset the card needs a new handle, and its counters start again.
            self._handle, self._nvlink = None, {}
            code = FaultCode.NVML_ERROR if error.value == nvml.NVML_ERROR_NO_PERMISSION else FaultCode.GPU_LOST
            self._faults = [Fault(code, f"GPU {self._index} cannot be read: {error}. Look for an XID in dmesg.")]
            # The XID that says why may have arrived since the queue was read above.
            self._collect_xids(xids)
        return CardSample(self.card, readings, xids, self._faults)

    def _call(self, call: Callable[..., Any], *arguments: Any, absent: int | None = None) -> Any:
        """Makes an NVML call, and returns None if it fails.

        Raises only if the card is lost.

        A failure is noted as a fault unless the call is unsupported, or the error is the expected one in `absent`.
        """
        try:
            return call(*arguments)
        except nvml.NVMLError as error:
            if error.value in _LOST:
                raise
            if error.value not in _UNSUPPORTED and error.value != absent:
                message = f"{call.__name__} failed on GPU {self._index}: {error}. Its values are left out."
                self._faults.append(Fault(FaultCode.NVML_ERROR, message))
            return None

    def _identify(self) -> Device:
        handle = nvml.nvmlDeviceGetHandleByIndex(self._index)
        uuid, model = nvml.nvmlDeviceGetUUID(handle), _name_of(handle)
        self.card = Device(uuid, self._index, self._call(nvml.nvmlDeviceGetMinorNumber, handle), model)
        self._events = self._events or self._call(nvml.nvmlEventSetCreate)
        if self._events:
            self._call(nvml.nvmlDeviceRegisterEvents, handle, nvml.nvmlEventTypeXidCriticalError, self._events)
        if self._profiler:
            self._profiler.keep_only(())
        support = self._call(nvml.nvmlGpmQueryDeviceSupport, handle)
        self._profiler = Profiler(handle) if support and support.isSupportedDevice else None
        self._handle = handle
        return self.card

    def _collect_xids(self, xids: list[int]) -> None:
        try:
            while self._events and len(xids) < _MOST_XIDS_A_SAMPLE:
                xids.append(nvml.nvmlEventSetWait(self._events, 0).eventData)
        except nvml.NVMLError:
            # A time-out ends the queue. A lost card shows in the calls that follow.
            return

    def _read(self, card: Device, with_totals: bool) -> dict[Device, Reading]:
        handle, own = self._handle, Reading(levels=self._query(_LEVELS))
        if self._faults and not own.levels:
            # A dead card may answer all calls with "unknown error" or "reset required". This one then raises.
            nvml.nvmlDeviceGetMemoryInfo(handle)
        # One failed call must not turn slices into a whole card.
        if mode := self._call(nvml.nvmlDeviceGetMigMode, handle):
            self._partitioned = mode[0] == nvml.NVML_DEVICE_MIG_ENABLE
        partitioned = self._partitioned
        slices = self._read_slices(card) if partitioned else {}
        readings = {card: own} | slices
        self._note_layout(list(slices))
        self._read_memory(handle, own)
        if not partitioned:
            if (rates := self._call(nvml.nvmlDeviceGetUtilizationRates, handle)) is not None:
                percents = {"utilization_ratio": rates.gpu, "memory_copy_ratio": rates.memory}
                own.levels |= {name: percent / 100 for name, percent in percents.items() if percent <= 100}
            own.processes, with_mps = self._processes([handle])
            # NVML gives the work of all MPS clients to their server, which may run in one holder's job.
            own.process_utilization = None if with_mps else self._process_utilization()
        if self._profiler:
            profiled = list(slices) if partitioned else [card]
            self._profiler.keep_only(profiled)
            for device in profiled:
                readings[device].means = self._call(self._profiler.profile, device) or {}
        if partitioned or not self._profiler:
            own.levels |= self._query(_PCIE)
            own.means |= self._nvlink_rates()
        if (mask := self._call(read_clock_reasons, handle)) is not None:
            own.throttled = tuple(reason for bit, reason in enumerate(_THROTTLE_REASONS) if mask >> bit & 1)
        if with_totals:
            own.totals |= self._totals()
        return readings

    def _query(self, queries: tuple[_Query, ...]) -> dict[str, float]:
        return {
            name: value * scale
            for name, call, arguments, scale in queries
            if (value := self._call(call, self._handle, *arguments)) is not None
        }

    def _totals(self) -> dict[str, float]:
        totals = self._query(_TOTALS)
        for name, cause in _RETIRED_PAGES.items():
            if (pages := self._call(nvml.nvmlDeviceGetRetiredPages, self._handle, cause)) is not None:
                totals[name] = len(pages)
        rows = self._call(nvml.nvmlDeviceGetRemappedRows, self._handle)
        return totals | dict(zip(_REMAPPED_ROWS, rows or (), strict=False))

    def _read_memory(self, handle: Any, reading: Reading) -> None:
        # Version 1 of this call counts what the driver reserves as used, which nvidia-smi and DCGM do not.
        memory = self._call(
            nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2, absent=nvml.NVML_ERROR_NO_PERMISSION
        )
        if memory is not None:
            reading.levels["memory_used_bytes"], reading.totals["memory_total_bytes"] = memory.used, memory.total

    def _processes(self, handles: list[Any]) -> tuple[dict[int, int | None] | None, bool]:
        """Returns the memory of each process, or None if they cannot be listed, and whether any is a client of MPS."""
        lists = [[self._call(call, handle) for call in _PROCESS_LISTS] for handle in handles]
        memory = {process.pid: process.usedGpuMemory for own in lists for kind in own for process in kind or ()}
        listed = all(compute is not None for compute, _, _ in lists)
        return memory if listed else None, any(clients for _, _, clients in lists)

    def _process_utilization(self) -> dict[int, float] | None:
        """Returns each process's mean utilization since the previous call, or None if NVML does not tell."""
        samples = self._call(_samples_of_processes, self._handle, self._processes_seen_us)
        if samples is None:
            return None
        ratios: dict[int, list[float]] = {}
        for sample in samples:
            if sample.pid and sample.smUtil <= 100:
                self._processes_seen_us = max(self._processes_seen_us, sample.timeStamp)
                ratios.setdefault(sample.pid, []).append(sample.smUtil / 100)
        # A time in the future, from a stray sample or a clock that was set back, would hide all samples until then.
        self._processes_seen_us = min(self._processes_seen_us, time.time_ns() // 1000)
        return {pid: fmean(own) for pid, own in ratios.items()}

    def _nvlink_rates(self) -> dict[str, float]:
        values = self._call(nvml.nvmlDeviceGetFieldValues, self._handle, list(_NVLINK_KIB.values())) or ()
        previous, now = self._nvlink, time.monotonic()
        self._nvlink, rates = {}, {}
        for name, value in zip(_NVLINK_KIB, values, strict=False):
            if value.nvmlReturn != nvml.NVML_SUCCESS:
                continue
            kib = value.value.ullVal
            self._nvlink[name] = now, kib
            if name in previous:
                then, previous_kib = previous[name]
                if kib >= previous_kib:
                    rates[name] = (kib - previous_kib) * 1024 / (now - then)
        return rates

    def _read_slices(self, card: Device) -> dict[Device, Reading]:
        """Reads each MIG slice of a card. A slice can vanish between any two calls, so handles are never kept."""
        instances: dict[tuple[int, str], dict[str, Any]] = {}
        for number in range(self._call(nvml.nvmlDeviceGetMaxMigDeviceCount, self._handle) or 0):
            if found := self._call(_find_slice, self._handle, number, absent=nvml.NVML_ERROR_NOT_FOUND):
                instance_id, profile, uuid, handle = found
                instances.setdefault((instance_id, profile), {})[uuid] = handle
        readings = {}
        for (instance_id, profile), handles in instances.items():
            device = card._replace(slice_id=instance_id, slice_profile=profile, slice_uuids=tuple(handles))
            processes, _ = self._processes(list(handles.values()))
            readings[device] = Reading(processes=processes)
            # The compute instances of one GPU instance share its memory.
            self._read_memory(handles[device.slice_uuids[0]], readings[device])
        return readings

    def _note_layout(self, slices: list[Device]) -> None:
        if self._slices is not None and slices != self._slices:
            layout = ", ".join(str(device.slice_profile) for device in slices) or "no slices"
            self._faults.append(Fault(FaultCode.MIG_CHANGED, f"GPU {self._index} was partitioned anew: {layout}."))
        self._slices = slices


def _samples_of_processes(handle: Any, since_us: int) -> Any:
    try:
        return nvml.nvmlDeviceGetProcessUtilization(handle, since_us)
    except nvml.NVMLError as error:
        # Both mean that nothing ran: the binding raises for a success that has no samples.
        if error.value in (nvml.NVML_ERROR_NOT_FOUND, nvml.NVML_SUCCESS):
            return []
        raise


def _name_of(handle: Any) -> str:
    try:
        return str(nvml.nvmlDeviceGetName(handle))
    except UnicodeDecodeError:
        # Some drivers give stray bytes.
        return ""


def _find_slice(card_handle: Any, number: int) -> tuple[int, str, str, Any]:
    """Returns a MIG device's GPU instance id, profile, UUID and handle."""
    handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card_handle, number)
    if named := re.search(r"\d+g\.\d+gb\S*", _name_of(handle)):
        profile = named[0]
    else:
        sizes = nvml.nvmlDeviceGetAttributes(handle)
        profile = f"{sizes.gpuInstanceSliceCount}g.{-(-sizes.memorySizeMB // 1024)}gb"
    return nvml.nvmlDeviceGetGpuInstanceId(handle), profile, nvml.nvmlDeviceGetUUID(handle), handle
