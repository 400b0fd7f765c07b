"""What `gpuledger health` does. It exits as a Nagios plugin does, so its errors are 3 and never 2.

Loading the whole command line takes twice as long as the rest, and every job's prolog waits for this command. So plain
arguments are read here, and only help, completion and mistakes go through `cli/health.py`.
"""

import getopt
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gpuledger.agent.health.history import record_repair
from gpuledger.agent.health.once import check_once
from gpuledger.agent.health.output import FORMATS, show
from gpuledger.agent.health.settings import Places, read_settings
from gpuledger.agent.health.slurm_hook import run_hook
from gpuledger.agent.health.verdicts import Verdict
from gpuledger.core.errors import GpuLedgerError, InputError, did_you_mean
from gpuledger.core.formatting import printable
from gpuledger.model.health import KERNEL_LOG, STATE_DIR, STATUS_NUMBERS, SYSFS, Check, Hook, Status


class Request(NamedTuple):
    """The command's options, each under the name of its flag."""

    only: Sequence[str] = ()
    kernel_log: Path | None = None
    fabric_log: Path | None = None
    sysfs: Path | None = None
    proc_dir: Path = Path("/proc")
    state_dir: Path | None = None
    health_config: Path | None = None
    repaired: bool = False
    slurm: Hook | None = None
    node_name: str | None = None
    format: str = "table"


def read_request(arguments: list[str]) -> Request | None:
    """Returns the request that the arguments make, or None if the whole command line has to look at them."""
    flags = [name.replace("_", "-") + ("" if name == "repaired" else "=") for name in Request._fields]
    kinds: dict[str, Callable[[str], Any]] = {
        "repaired": lambda _: True,
        "slurm": Hook,
        "node_name": str,
        "format": str,
    }
    try:
        pairs, others = getopt.getopt(arguments, "", flags)
        given = [(flag[2:].replace("-", "_"), value) for flag, value in pairs]
        values = {name: kinds.get(name, Path)(value) for name, value in given if name != "only"}
    except (getopt.GetoptError, ValueError):
        return None
    request = Request([value for name, value in given if name == "only"], **values)
    # getopt also takes a flag that is cut short, which no other command does.
    is_spelled_out = {flag for flag, _ in pairs} <= {argument.partition("=")[0] for argument in arguments}
    return request if is_spelled_out and not others and request.format in FORMATS else None


def run(request: Request) -> int:
    """Checks the node, prints the verdict, and returns the exit status."""
    try:
        verdict, status = _judge(request)
    except GpuLedgerError as error:
        print("Error: " + "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        # A mistake in the settings must not drain a whole cluster.
        return 0 if request.slurm else STATUS_NUMBERS[Status.UNKNOWN]
    try:
        show(verdict, request.format)
    except OSError:
        # The status stands even if nobody reads the output, which Python would try to flush again as it exits.
        os._exit(status)
    return status


def _judge(request: Request) -> tuple[Verdict, int]:
    settings, codes = read_settings(request.health_config), _checks_in(request.only)
    state = request.state_dir or Path(STATE_DIR)
    if request.repaired:
        record_repair(state, time.time_ns() // 10**6)
    job = os.environ.get("SLURM_JOB_ID", "") if request.slurm == Hook.EPILOG else ""
    check = partial(check_once, settings, places_of(request), codes, int(job) if job.isdecimal() else None)
    if request.slurm is None:
        verdict = check()
        return verdict, STATUS_NUMBERS[verdict.status]
    may_resume = settings.resume and request.slurm == Hook.CHECK and not codes
    name = request.node_name or os.environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]
    verdict, is_out_of_service, note = run_hook(check, name, state, may_resume)
    if note:
        print(printable(note), file=sys.stderr)
    # A prolog must fail to keep its job from starting. Failing also makes Slurm drain a node that we could not.
    must_fail = verdict.status == Status.CRITICAL and (request.slurm == Hook.PROLOG or not is_out_of_service)
    return verdict, STATUS_NUMBERS[Status.CRITICAL] if must_fail else 0


def places_of(request: Request) -> Places:
    # Files that may come from another node must neither enter this node's history nor be judged by it.
    has_copies = request.kernel_log or request.fabric_log or request.sysfs
    is_own = request.slurm or request.repaired or request.state_dir or not has_copies
    state = (request.state_dir or Path(STATE_DIR)) if is_own else None
    kernel_log, sysfs = request.kernel_log or Path(KERNEL_LOG), request.sysfs or Path(SYSFS)
    return Places(kernel_log, sysfs, request.proc_dir, state, request.fabric_log)


def _checks_in(lists: Sequence[str]) -> list[Check]:
    names = [name.strip().lower() for one in lists for name in one.split(",") if name.strip()]
    for name in names:
        if name not in list(Check):
            choices = did_you_mean(name, map(str, Check)) or f" The checks are {', '.join(Check)}."
            raise InputError(f"There is no check {name!r}.{choices}")
    return [Check(name) for name in names]
