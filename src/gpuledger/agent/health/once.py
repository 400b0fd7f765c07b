"""Runs the checks once, in a child process.

A thread that is stuck in the driver cannot be killed, and its process cannot end until the call returns. Whoever waits
for that process, such as a job's prolog, would wait as long. So only a child calls the driver, and it can be left
behind.
"""

import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Collection
from contextlib import suppress

import msgspec

from gpuledger.agent.health.checker import GRACE_SECONDS, Checker
from gpuledger.agent.health.settings import HealthSettings, Places
from gpuledger.agent.health.verdicts import Verdict
from gpuledger.core.errors import SourceError
from gpuledger.model.health import Check

_EXIT_SECONDS = 1


class _Answer(msgspec.Struct):
    verdict: Verdict | None
    problem: str | None


def check_once(
    settings: HealthSettings, places: Places, only: Collection[Check], ending_job: int | None = None
) -> Verdict:
    """Returns the node's verdict. Call it only from a process that has started no threads."""
    readable, writable = os.pipe()
    if not (child := os.fork()):
        try:
            _answer(writable, settings, places, only, ending_job)
        finally:
            os._exit(0)
    os.close(writable)
    content, deadline = b"", time.monotonic() + settings.timeout_seconds + 2 * GRACE_SECONDS
    while select.select([readable], [], [], max(0, deadline - time.monotonic()))[0]:
        if not (block := os.read(readable, 2**16)):
            os.waitpid(child, 0)
            break
        content += block
        if content.endswith(b"\n"):
            deadline = time.monotonic() + _EXIT_SECONDS
    else:
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
    os.close(readable)
    answer = msgspec.json.decode(content, type=_Answer) if content.endswith(b"\n") else _Answer(None, None)
    if answer.verdict is None:
        raise SourceError(answer.problem or "The checks crashed or hung, and gave no verdict.")
    if answer.problem:
        print(answer.problem, file=sys.stderr)
    return answer.verdict


def _answer(
    pipe: int, settings: HealthSettings, places: Places, only: Collection[Check], ending_job: int | None
) -> None:
    # The caller's reader would wait for the end of our output too. Standard input stays, since it may be the log.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)
    try:
        checker = Checker(settings, places, only)
        answer = _Answer(checker.check(ending_job), checker.history.write_error)
        content = msgspec.json.encode(answer)
    except Exception:  # noqa: BLE001
        content = msgspec.json.encode(_Answer(None, f"The checks failed:\n{traceback.format_exc()}"))
    # The pipe stays open, so that its end tells the parent that this process is gone.
    with open(pipe, "wb", closefd=False) as file:
        file.write(content + b"\n")
