"""Memory errors since each GPU was last reset."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pynvml as nvml  # type: ignore[import-untyped]

from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.model.health import Action, Check, Status

# Corrected errors do no harm, and only a flood of them points to failing memory.
_MOST_CORRECTED = 50_000_000


class Errors(NamedTuple):
    corrected: int
    uncorrected: int


def read_card(handle: Any) -> Errors:
    kinds = (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    return Errors(*(nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC) for kind in kinds))


def check(node: Node) -> Outcome:
    return node.judge_cards(Check.ECC, _find_faults, "No GPU has an uncorrected error.")


def _find_faults(errors: Errors) -> Iterator[Fault]:
    evidence = f"Since the last reset: {errors.uncorrected:,} uncorrected, {errors.corrected:,} corrected."
    if errors.uncorrected:
        yield Fault("uncorrected_errors", Status.CRITICAL, Action.RESET_GPU, "Uncorrected ECC errors", evidence)
    if errors.corrected > _MOST_CORRECTED:
        yield Fault("corrected_errors", Status.WARNING, Action.INSPECT, "A flood of corrected ECC errors", evidence)
