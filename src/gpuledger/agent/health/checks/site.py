"""The site's own commands, which all run at once. Each exits as a Nagios plugin does."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from typing import IO

from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.core.findings import counted
from gpuledger.model.health import Action, Status

_STATUSES = {1: Status.WARNING, 2: Status.CRITICAL}
EVIDENCE_BYTES = 500


def check(node: Node) -> Outcome:
    faults, unread, seen = [], [], set()
    with ExitStack() as stack:
        running = []
        for command in node.settings.command:
            # With a pipe, a child that the command left running would keep us waiting for the end of the output.
            output = stack.enter_context(os.fdopen(os.memfd_create(command.name), "rb"))
            try:
                running.append((command.name, _start(command.run, output), output))
            except (OSError, ValueError) as error:
                unread.append(f"The command {command.name} cannot be run: {getattr(error, 'strerror', error)}.")
        for name, process, output in running:
            status = _wait(process, node.deadline)
            said = os.pread(output.fileno(), EVIDENCE_BYTES, 0).decode(errors="replace").strip().partition("\n")[0]
            if status in (0, *_STATUSES):
                seen.add(name)
            if status is None:
                unread.append(f"The command {name} takes too long.")
            elif status in _STATUSES:
                faults.append(Fault(name, _STATUSES[status], Action.INSPECT, f"The command {name} failed", said))
            elif status:
                unread.append(f"The command {name} ended with status {status}. {said}".strip())
    count = len(node.settings.command)
    return Outcome(faults, unread, f"Passed: {counted(count, 'command')}." if count else None, seen)


def _start(arguments: tuple[str, ...], output: IO[bytes]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0)


def _wait(process: "subprocess.Popen[bytes]", deadline: float) -> int | None:
    """Returns the exit status. A command that is still running at the deadline is killed, with its children."""
    try:
        return process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        with suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(0.1)
        return None
