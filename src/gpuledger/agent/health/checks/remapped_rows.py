"""The remapping of bad memory rows, which Ampere and later cards do. A row that is already remapped does no harm."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pynvml as nvml  # type: ignore[import-untyped]

from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.model.health import Action, Check, Status


class Rows(NamedTuple):
    correctable: int
    uncorrectable: int
    pending: int
    failed: int


def read_card(handle: Any) -> Rows:
    return Rows(*nvml.nvmlDeviceGetRemappedRows(handle))


def check(node: Node) -> Outcome:
    return node.judge_cards(Check.REMAPPED_ROWS, _find_faults, "No remapping is pending or has failed.")


def _find_faults(rows: Rows) -> Iterator[Fault]:
    evidence = f"Rows remapped: {rows.uncorrectable} for uncorrectable errors, {rows.correctable} for correctable ones."
    if rows.failed:
        yield Fault("remap_failed", Status.CRITICAL, Action.REPLACE, "A row could not be remapped", evidence)
    if rows.pending:
        yield Fault("remap_pending", Status.CRITICAL, Action.RESET_GPU, "A bad row waits to be remapped", evidence)
