"""Acts on a verdict as Slurm's HealthCheckProgram, prolog or epilog.

Only a critical verdict drains the node. A node that is already out of service keeps its reason, and is never resumed
unless this module drained it. A node with no critical fault does not call Slurm at all, unless it may be resumed.
"""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpuledger.agent.health.history import record_repair
from gpuledger.agent.health.verdicts import Verdict
from gpuledger.core.errors import InputError, SourceError
from gpuledger.core.programs import run_program
from gpuledger.model.health import HOOK_REASON_PREFIX, Status, repair_marked_in

_SCONTROL_SECONDS = 10
_OUT_OF_SERVICE = {"DRAIN", "DOWN", "FAIL", "REBOOT_ISSUED"}
# A repair that is dated later than this would hide faults that have not happened yet.
_CLOCK_SKEW_MS = 60_000


class _SlurmNode(NamedTuple):
    states: set[str]
    reason: str
    comment: str


class HookResult(NamedTuple):
    verdict: Verdict
    is_out_of_service: bool = False
    """Whether Slurm is known to keep jobs off a critical node."""
    note: str | None = None
    """What was done, or why it could not be."""


def run_hook(check: Callable[[], Verdict], node_name: str, state: Path, may_resume: bool) -> HookResult:
    verdict = check()
    if verdict.status != Status.CRITICAL and not may_resume:
        return HookResult(verdict)
    try:
        node = _show(node_name)
        if _learn_of_repair(node, verdict, state):
            verdict = check()
        if verdict.status == Status.CRITICAL:
            if node.states & _OUT_OF_SERVICE:
                return HookResult(verdict, is_out_of_service=True)
            reason = HOOK_REASON_PREFIX + verdict.headline
            _scontrol("update", f"NodeName={node_name}", "State=DRAIN", f"Reason={reason}")
            return HookResult(verdict, is_out_of_service=True, note=f"Drained {node_name}.")
        is_ours = node.states & _OUT_OF_SERVICE == {"DRAIN"} and node.reason.startswith(HOOK_REASON_PREFIX)
        if may_resume and is_ours and all(one.status != Status.UNKNOWN for one in verdict.checks):
            _scontrol("update", f"NodeName={node_name}", "State=UNDRAIN")
            return HookResult(verdict, note=f"Resumed {node_name}.")
    except SourceError as error:
        return HookResult(verdict, note=str(error))
    return HookResult(verdict)


def _learn_of_repair(node: _SlurmNode, verdict: Verdict, state: Path) -> bool:
    """Records the repair that the node's comment notes, and returns whether it was news."""
    marked_ms, now_ms = repair_marked_in(node.comment), time.time_ns() // 10**6
    if marked_ms is None or not (verdict.repair_ms or 0) < marked_ms <= now_ms + _CLOCK_SKEW_MS:
        return False
    try:
        record_repair(state, min(marked_ms, now_ms))
    except InputError:
        # The checks have already said that the folder cannot be written. The fault then stands.
        return False
    return True


def _show(node_name: str) -> _SlurmNode:
    text = _scontrol("show", "node", node_name)

    def field(name: str) -> str:
        found = re.search(rf"^\s*{name}=(.*)", text, re.MULTILINE)
        return found[1] if found else ""

    if not (state := field("State").partition(" ")[0]):
        raise SourceError(f"Slurm has no node {node_name}. Give its name with --node-name.")
    return _SlurmNode(set(re.findall(r"[A-Z_]+", state)), field("Reason"), field("Comment"))


def _scontrol(*arguments: str) -> str:
    return run_program(["scontrol", *arguments], _SCONTROL_SECONDS).decode(errors="replace")
