"""Whether each GPU has joined the NVLink fabric. On a node with NVSwitches, no program can start until it has."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import pynvml as nvml  # type: ignore[import-untyped]

from gpuledger.agent.health.node import START_MS, Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.agent.nvml_versions import read_fabric_info
from gpuledger.model.health import Action, Check, Status


class Registration(NamedTuple):
    state: int
    status: int


def read_card(handle: Any) -> Registration | None:
    info = read_fabric_info(handle)
    return None if info.state == nvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED else Registration(info.state, info.status)


def check(node: Node) -> Outcome:
    find = partial(find_faults, node.now_ms - node.boot_ms)
    return node.judge_cards(Check.FABRIC, find, "Every GPU has joined the fabric.")


def find_faults(uptime_ms: int, registration: Registration) -> Iterator[Fault]:
    evidence = f"The fabric's state is {registration.state}, and its status {registration.status}."
    if registration.state != nvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        status = Status.WARNING if uptime_ms < START_MS else Status.CRITICAL
        summary = "The GPU has not joined the fabric"
        yield Fault("not_joined", status, Action.INSPECT, summary, f"{evidence} Is Fabric Manager running?")
    elif registration.status != nvml.NVML_SUCCESS:
        yield Fault("join_failed", Status.CRITICAL, Action.REBOOT, "The GPU failed to join the fabric", evidence)
