"""Runs another program, such as a scheduler's client, and turns any failure into one clear error."""

import subprocess
from collections.abc import Sequence

from gpuledger.core.errors import SourceError


def run_program(
    command: Sequence[str], seconds: int, stdin: bytes = b"", failure: type[SourceError] = SourceError
) -> bytes:
    """Returns the program's output. It raises `failure` if the program fails, or takes longer than `seconds`."""
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=seconds)
    except OSError as error:
        raise failure(f"Cannot run {command[0]}: {error.strerror}. Install it, or put it on PATH.") from None
    except subprocess.TimeoutExpired:
        raise failure(f"{command[0]} gave no answer in {seconds} s. Check its server.") from None
    if done.returncode:
        # scontrol prints some of its errors as output.
        said = (done.stderr or done.stdout).decode(errors="replace")
        raise failure(f"{command[0]} failed: {' '.join(said.split())[-400:]}")
    return done.stdout
