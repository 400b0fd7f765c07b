"""The commands that set a Slurm site up."""

from pathlib import Path
from typing import Annotated

from typer import Option

import gpuledger
from gpuledger.cli import options


def inventory(
    cluster: Annotated[str | None, Option(metavar="NAME", help="Give the cluster's name in the ledger.")] = None,
    ledger: options.UnusedPath = None,
    config: options.UnusedPath = None,
) -> None:
    """Draft the settings' inventory from sinfo.

    Read it over, and add it to gpuledger.toml.
    """
    print(gpuledger.draft_inventory(cluster=cluster), end="")


def slurm_hooks(
    out: Annotated[Path, Option(metavar="DIR", help="Write prolog.sh and epilog.sh in this folder.")],
    health: Annotated[bool, Option("--health", help="Also write health.sh, which drains a faulty node.")] = False,
    ledger: options.UnusedPath = None,
    config: options.UnusedPath = None,
) -> None:
    """Write the prolog and epilog that label GPUs with their jobs."""
    for path in gpuledger.write_slurm_hooks(out, health=health):
        print(path)
