"""Each GPU's temperatures, against the card's own limits. Heat that cuts the clocks is for `slowdown` to judge."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pynvml as nvml  # type: ignore[import-untyped]

from gpuledger.agent.health.cards import if_supported
from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.agent.nvml_versions import read_temperature
from gpuledger.model.health import Action, Check, Status


class Sensor(NamedTuple):
    name: str
    celsius: int
    limit_celsius: int


def read_card(handle: Any) -> list[Sensor] | None:
    """Returns the sensors that have a limit, or None if none has."""

    def limit(threshold: int) -> Any:
        return if_supported(nvml.nvmlDeviceGetTemperatureThreshold, handle, threshold)

    sensors = []
    if most := limit(nvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX) or limit(nvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN):
        sensors.append(Sensor("core", read_temperature(handle), most))
    if most := limit(nvml.NVML_TEMPERATURE_THRESHOLD_MEM_MAX):
        (memory,) = nvml.nvmlDeviceGetFieldValues(handle, [nvml.NVML_FI_DEV_MEMORY_TEMP])
        if memory.nvmlReturn == nvml.NVML_SUCCESS:
            sensors.append(Sensor("memory", memory.value.uiVal, most))
        elif memory.nvmlReturn != nvml.NVML_ERROR_NOT_SUPPORTED:
            raise nvml.NVMLError(memory.nvmlReturn)
    return sensors or None


def check(node: Node) -> Outcome:
    return node.judge_cards(Check.TEMPERATURE, _find_faults, "No GPU is above its limits.")


def _find_faults(sensors: list[Sensor]) -> Iterator[Fault]:
    for name, celsius, limit_celsius in sensors:
        if celsius > limit_celsius:
            evidence = f"It is at {celsius} C, and its limit is {limit_celsius} C."
            yield Fault(f"hot_{name}", Status.WARNING, Action.INSPECT, f"The {name} is too hot", evidence)
