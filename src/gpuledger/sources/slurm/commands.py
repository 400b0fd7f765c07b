"""Runs Slurm's own commands, so that what they print does not depend on the user's environment."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from gpuledger.core.errors import SourceError
from gpuledger.core.times import to_datetime

TIMEOUT_SECONDS = 120
_DROPPED = (
    *("SACCT_", "SACCTMGR_", "SINFO_", "SQUEUE_", "SCONTROL_", "SCANCEL_"),
    *("SLURM_CLUSTERS", "SLURM_JSON", "SLURM_YAML"),
)
# Without the last, sacct cuts an array's list of waiting tasks at 64 characters.
_SET = {"TZ": "UTC", "LC_ALL": "C", "SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
_TOO_MUCH = re.compile(r"too large|size limit|too wide|timed out|insane message length", re.IGNORECASE)
# Some versions exit with 0 after these, while other errors, about slurm.conf, do no harm.
_FAILED = re.compile(
    r"error:.*(slurmdbd|database|connection|permission denied|too large|size limit|too wide)", re.IGNORECASE
)


class TooMuch(SourceError):
    """Slurm refused or timed out, but may answer a query for less."""


@contextmanager
def output_of(program: str, *arguments: str) -> Iterator[IO[bytes]]:
    """Runs a command, and gives its whole output if it succeeded. The output is in a file, since it can be large."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)} | _SET
    with tempfile.TemporaryFile() as output:
        try:
            done = subprocess.run(
                [program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                env=environment,
                timeout=TIMEOUT_SECONDS,
            )
        except FileNotFoundError:
            raise SourceError(
                f"There is no {program} on the PATH. Run this where Slurm's commands are, such as on a login node."
            ) from None
        except OSError as error:
            raise SourceError(f"Cannot run {program}: {error.strerror}. Check Slurm's installation.") from None
        except subprocess.TimeoutExpired:
            raise TooMuch(f"{program} gave no answer in {TIMEOUT_SECONDS} s. {_remedy(program)}") from None
        stderr_text = done.stderr.decode(errors="replace").strip()
        if done.returncode or _FAILED.search(stderr_text):
            cause = (
                stderr_text.splitlines()[-1].removeprefix(f"{program}: ").removeprefix("error: ") if stderr_text else ""
            )
            failure = TooMuch if _TOO_MUCH.search(stderr_text) else SourceError
            raise failure(
                f"{program} failed: {cause[:300].rstrip('.') or f'status {done.returncode}'}. {_remedy(program)}"
            )
        output.seek(0)
        yield output


def lines_of(program: str, *arguments: str) -> list[str]:
    with output_of(program, *arguments) as output:
        return [line for line in output.read().decode(errors="backslashreplace").split("\n") if line.strip()]


def listing(entity: str, columns: str, *conditions: str) -> list[list[str]]:
    """Returns the rows that sacctmgr shows. Only the last column may hold free text, of which one line is kept."""
    lines = lines_of("sacctmgr", "--noheader", "--parsable2", "show", entity, *conditions, f"format={columns}")
    rows = (line.split("|", columns.count(",")) for line in lines)
    return [row for row in rows if len(row) == columns.count(",") + 1]


def configuration(program: str) -> dict[str, str]:
    """Returns slurmctld's settings from scontrol, or slurmdbd's from sacctmgr, or none if the command fails."""
    try:
        lines = lines_of(program, "show", "config")
    except SourceError:
        return {}
    # sacctmgr prints slurm.conf's settings first, so slurmdbd's own replace them.
    return {name.strip(): value.strip() for name, _, value in (line.partition("=") for line in lines)}


def slurm_time(instant_ms: int) -> str:
    return f"{to_datetime(instant_ms):%Y-%m-%dT%H:%M:%S}"


def _remedy(program: str) -> str:
    daemon = "slurmdbd" if program.startswith("sacct") else "slurmctld"
    return f"Check that {daemon} is up and that `{program}` works on this host, then run this again."
