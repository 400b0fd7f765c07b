"""The command that judges this node. It exits as a Nagios plugin does, so its errors are 3 and never 2."""

import os
import socket
import sys
import time
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Exit, Option
from typer.core import TyperCommand

from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.core.errors import GpuLedgerError, InputError, did_you_mean
from gpuledger.core.formatting import printable
from gpuledger.model.health import STATUS_NUMBERS, Check, Status

if TYPE_CHECKING:
    from gpuledger.agent.health.verdicts import Verdict

KERNEL_LOG, SYSFS, STATE_DIR = Path("/dev/kmsg"), Path("/sys"), Path("/var/lib/gpuledger-health")
_UNKNOWN, _CRITICAL = STATUS_NUMBERS[Status.UNKNOWN], STATUS_NUMBERS[Status.CRITICAL]
# Typer exports this class only through its subclass.
_UsageError: Any = BadParameter.__base__

# The agent takes these options too.
KernelLog = Annotated[
    options.File, Option(metavar="FILE", help=f"The kernel's log, or a saved copy of it. [default: {KERNEL_LOG}]")
]
Sysfs = Annotated[options.File, Option(metavar="DIR", help=f"The host's sysfs, or a copy of it. [default: {SYSFS}]")]
StateDir = Annotated[
    options.File, Option(metavar="DIR", help=f"Where the node keeps its faults and repairs. [default: {STATE_DIR}]")
]
HealthConfig = Annotated[
    options.File,
    Option(metavar="FILE", help="What the checks expect. [default: /etc/gpuledger/health.toml, if it exists]"),
]


class Hook(StrEnum):
    CHECK = "check"
    PROLOG = "prolog"
    EPILOG = "epilog"


class NagiosCommand(TyperCommand):
    """A command whose usage errors exit with "unknown", since 2 would say that the node is broken."""

    def make_context(self, *arguments: Any, **more: Any) -> Any:
        try:
            return super().make_context(*arguments, **more)
        except _UsageError as error:
            error.exit_code = _UNKNOWN
            raise


def health(
    only: Annotated[
        list[str] | None,
        Option(
            metavar="CHECK,...",
            help=f"Run only these of {', '.join(Check)}.",
            autocompletion=options.completing(*Check),
        ),
    ] = None,
    kernel_log: KernelLog = None,
    fabric_log: Annotated[options.File, Option(metavar="FILE", help="A saved copy of Fabric Manager's log.")] = None,
    sysfs: Sysfs = None,
    proc_dir: Annotated[Path, Option(metavar="DIR", help="The host's processes.")] = Path("/proc"),
    state_dir: StateDir = None,
    health_config: HealthConfig = None,
    repaired: Annotated[bool, Option("--repaired", help="Record that the node was repaired, then check it.")] = False,
    slurm: Annotated[
        Hook | None,
        Option(case_sensitive=False, help="Run as this hook of Slurm, and drain the node if it is critical."),
    ] = None,
    node_name: Annotated[
        options.Text, Option(metavar="NAME", envvar="SLURMD_NODENAME", help="As Slurm knows it. [default: the host's]")
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.UnusedPath = None,
    config: options.UnusedPath = None,
) -> None:
    """Check whether this node is fit for work.

    The exit status is 0 for ok, 1 for a warning, 2 for critical and 3 for unknown. With --slurm it is 0, unless Slurm
    has to keep a job off the node.
    """
    from gpuledger.agent.health.history import record_repair
    from gpuledger.agent.health.once import check_once
    from gpuledger.agent.health.settings import Places, read_settings

    # Files that may come from another node must neither enter this node's history nor be judged by it.
    is_own = slurm or repaired or state_dir or not (kernel_log or fabric_log or sysfs)
    state = state_dir or STATE_DIR
    places = Places(kernel_log or KERNEL_LOG, sysfs or SYSFS, proc_dir, state if is_own else None, fabric_log)
    try:
        settings, codes = read_settings(health_config), _checks_in(only or [])
        if repaired:
            record_repair(state, time.time_ns() // 10**6)
        job = os.environ.get("SLURM_JOB_ID", "") if slurm == Hook.EPILOG else ""
        check = partial(check_once, settings, places, codes, int(job) if job.isdecimal() else None)
        if slurm is None:
            verdict = check()
            status = STATUS_NUMBERS[verdict.status]
        else:
            from gpuledger.agent.health.slurm_hook import run_hook

            may_resume = settings.resume and slurm == Hook.CHECK and not codes
            name = node_name or socket.gethostname().partition(".")[0]
            verdict, is_out_of_service, note = run_hook(check, name, state, may_resume)
            if note:
                print(printable(note), file=sys.stderr)
            # A prolog must fail to keep its job from starting. Failing also makes Slurm drain a node that we could not.
            must_fail = verdict.status == Status.CRITICAL and (slurm == Hook.PROLOG or not is_out_of_service)
            status = _CRITICAL if must_fail else 0
    except GpuLedgerError as error:
        print("Error: " + "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        # A mistake in the settings must not drain a whole cluster.
        raise Exit(0 if slurm else _UNKNOWN) from None
    try:
        _show(verdict, output)
    except OSError:
        # The verdict's status stands, even if nobody reads the output. Python would try to flush it again.
        os._exit(status)
    raise Exit(status)


def _checks_in(lists: list[str]) -> list[Check]:
    names = [name.strip().lower() for one in lists for name in one.split(",") if name.strip()]
    for name in names:
        if name not in list(Check):
            choices = did_you_mean(name, map(str, Check)) or f" The checks are {', '.join(Check)}."
            raise InputError(f"There is no check {name!r}.{choices}")
    return [Check(name) for name in names]


def _show(verdict: "Verdict", output: Format) -> None:
    from gpuledger.core.times import rfc3339

    if output == Format.TABLE:
        # The library that draws the other commands' tables takes longer to import than all the checks take to run.
        lines = [f"{verdict.status.upper()}: {verdict.headline}", ""]
        for check in verdict.checks:
            lines.append(f"{check.code:<15}{check.status.replace('_', ' '):<16}{check.message}")
            lines += [f"{'':<31}Since {rfc3339(fault.first_ms)}: {fault.evidence}" for fault in check.faults]
        sys.stdout.buffer.write("".join(f"{printable(line)}\n" for line in lines).encode())
        sys.stdout.flush()
        return
    from gpuledger.cli.output import View, show

    columns = ("code", "status", "message", "action")
    rows = [{column: getattr(check, column) for column in columns} for check in verdict.checks]
    for row, check in zip(rows, verdict.checks, strict=True):
        row["faults"] = [
            {name: getattr(fault, name) for name in ("cause", "status", "action", "part", "gpu_uuid", "evidence")}
            | {"first_seen": rfc3339(fault.first_ms), "last_seen": rfc3339(fault.last_ms)}
            for fault in check.faults
        ]
    repaired = rfc3339(verdict.repair_ms) if verdict.repair_ms else None
    document = {"status": verdict.status, "at": rfc3339(verdict.at_ms), "repaired": repaired, "checks": rows}
    show(View(document, columns, rows, lambda _: None), output)
