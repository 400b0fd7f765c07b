"""The NVML calls that newer drivers have replaced. Each tries the new call, and falls back to the deprecated one."""

from ctypes import byref
from typing import Any

import pynvml as nvml  # type: ignore[import-untyped]


def read_temperature(handle: Any) -> int:
    """Returns the temperature of the GPU's core, in degrees Celsius."""
    try:
        return int(nvml.nvmlDeviceGetTemperatureV(handle, nvml.NVML_TEMPERATURE_GPU))
    except nvml.NVMLError_FunctionNotFound:
        return int(nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU))


def read_clock_reasons(handle: Any) -> int:
    """Returns the reasons that hold the clocks down, as the bits of nvmlClocksEventReasons."""
    try:
        return int(nvml.nvmlDeviceGetCurrentClocksEventReasons(handle))
    except nvml.NVMLError_FunctionNotFound:
        return int(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle))


def read_fabric_info(handle: Any) -> Any:
    """Returns the `state` and `status` of the GPU's registration with the NVLink fabric."""
    try:
        info = nvml.c_nvmlGpuFabricInfoV_t()
        nvml.nvmlDeviceGetGpuFabricInfoV(handle, byref(info))
    except (nvml.NVMLError_FunctionNotFound, nvml.NVMLError_ArgumentVersionMismatch):
        info = nvml.c_nvmlGpuFabricInfo_t()
        nvml.nvmlDeviceGetGpuFabricInfo(handle, byref(info))
    return info
