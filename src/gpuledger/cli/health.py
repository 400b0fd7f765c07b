"""The options and the help of the command that judges this node. `agent/health/command.py` does its work."""

from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Exit, Option
from typer.core import TyperCommand

from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.model.health import KERNEL_LOG, STATE_DIR, STATUS_NUMBERS, SYSFS, Check, Hook, Status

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


class NagiosCommand(TyperCommand):
    """A command whose usage errors exit with "unknown", since 2 would say that the node is broken."""

    def make_context(self, *arguments: Any, **more: Any) -> Any:
        try:
            return super().make_context(*arguments, **more)
        except _UsageError as error:
            error.exit_code = STATUS_NUMBERS[Status.UNKNOWN]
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
        options.Text, Option(metavar="NAME", help="As Slurm knows it. [default: $SLURMD_NODENAME, or the host's]")
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.UnusedPath = None,
    config: options.UnusedPath = None,
) -> None:
    """Check whether this node is fit for work.

    The exit status is 0 for ok, 1 for a warning, 2 for critical and 3 for unknown. With --slurm it is 0, unless Slurm
    has to keep a job off the node.
    """
    from gpuledger.agent.health.command import Request, run

    places = kernel_log, fabric_log, sysfs, proc_dir, state_dir, health_config
    raise Exit(run(Request(only or (), *places, repaired, slurm, node_name, output)))
