"""The command that bills a simulated fleet."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import progress_bar, show
from gpuledger.cli.report import report_view
from gpuledger.cli.serve import Listen, run_service
from gpuledger.core.formatting import printable


def demo(
    seed: Annotated[int, Option(metavar="N", min=0, max=2**31, help="Another seed gives another fleet.")] = 1,
    serve: Annotated[bool, Option("--serve", help="Then serve its web pages, until Ctrl-C.")] = False,
    listen: Listen = None,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: Annotated[
        options.Text,
        Option(metavar="PATH", help="Keep the simulated ledger in this new folder, to try other commands on."),
    ] = None,
    config: options.UnusedPath = None,
) -> None:
    """Simulate a fleet, ingest it, and show its chargeback.

    Your own ledger and settings are never used.
    """
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(prefix="gpuledger-demo-") as scratch:
        folder = ledger or f"{scratch}/ledger"
        with progress_bar() as progress:
            result = gpuledger.demo(keep=folder, seed=seed, progress=progress)
        show(report_view(result, "UTC", "GPU chargeback of a simulated fleet"), output, all_findings)
        print(printable(_what_next(folder, bool(ledger), serve)), file=sys.stderr)
        if serve:
            run_service(gpuledger.Ledger(folder, config=Path(folder, "gpuledger.toml")), listen=listen)


def _what_next(folder: str, is_kept: bool, is_served: bool) -> str:
    """Says how to go on. Without `--ledger`, the commands in the notes would use the reader's own ledger."""
    own = f"--ledger {shlex.quote(folder)}"
    token = f"`gpuledger token create --admin --name you {own}`"
    if is_served:
        return f"To close the month in the browser, run {token} in another terminal, and sign in with that token."
    if is_kept:
        return f"Add `{own}` to any command. `gpuledger serve {own}` shows the pages, and {token} opens their forms."
    return "`gpuledger demo --serve` shows this as web pages. With `--ledger demo` it is kept for other commands."
