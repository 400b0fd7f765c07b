"""The `certify` commands that run a plan of burn-in tests and find the bad nodes."""

import shlex
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

import gpuledger
from gpuledger.cli import certify_controller, certify_health, certify_logs, options
from gpuledger.cli.options import File, Format, Text
from gpuledger.cli.output import View, progress_bar, show
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import printable

if TYPE_CHECKING:
    from rich.console import Console

    from gpuledger.model.results.certification import Certification, DryRun

certify = Typer(name="certify", help="Burn in nodes, and judge what their tests print.", no_args_is_help=True)
_MOST_NODES_SHOWN = 30


@certify.command()
def run(
    plan: Annotated[Path, Argument(metavar="PLAN", help="Run the plan in this TOML file.", show_default=False)],
    dry_run: Annotated[bool, Option("--dry-run", help="Show the groups and commands, and launch nothing.")] = False,
    folder: Annotated[
        File, Option("--folder", metavar="DIR", help="Keep the logs in this folder. [default: in the ledger]")
    ] = None,
    listen: Annotated[Text, Option("--listen", metavar="[HOST:]PORT", help="Serve /metrics during the run.")] = None,
    tls_cert: Annotated[File, Option("--tls-cert", metavar="FILE", help="Serve HTTPS with this certificate.")] = None,
    tls_key: Annotated[
        File, Option("--tls-key", metavar="FILE", help="Read the certificate's private key from this file.")
    ] = None,
    token_file: Annotated[
        File, Option("--token-file", metavar="FILE", help="Require scrapes to send the token in this file.")
    ] = None,
    linger: Annotated[
        float, Option("--linger", metavar="SECONDS", min=0, max=86400, help="Serve /metrics this long after the end.")
    ] = 120,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Run a plan, or resume it. Ctrl-C cancels it. Exits with 1 unless it passes."""
    if not listen and (tls_cert or tls_key or token_file):
        raise InputError("--tls-cert, --tls-key and --token-file are for /metrics. Give --listen too.")
    books = gpuledger.Ledger(ledger, config=config)
    if dry_run:
        show(_view_preview(books.preview_certification(plan, folder=folder)), output)
        return
    with ExitStack() as stack:
        if listen:
            from gpuledger.certification.metrics_server import Endpoint, serving

            endpoint = Endpoint(listen, _read_token(token_file), tls_cert, tls_key)
            print(f"Serving {stack.enter_context(serving(endpoint, books._readiness_metrics))}", file=sys.stderr)
        with progress_bar() as progress:
            record = gpuledger.Ledger(ledger, config=config, progress=progress).certify(plan, folder=folder)
        show(_view_outcome(record), output)
        if listen and linger:
            print(f"Serving the result for {linger:g} s more (Ctrl-C stops it)", file=sys.stderr)
            with suppress(KeyboardInterrupt):
                time.sleep(linger)
    if record.status != "passed":
        raise Exit(1)


@certify.command()
def cancel(
    name: Annotated[
        Text,
        Argument(
            metavar="[RUN]",
            help="Cancel the run with this id, or the run of the plan with this name.",
            show_default=False,
        ),
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """End an unfinished run, and wait until its jobs have stopped."""
    with progress_bar() as progress:
        record = gpuledger.Ledger(ledger, config=config, progress=progress).cancel_certification(name)
    show(_view_outcome(record), output)


@certify.command()
def isolate(
    results: Annotated[
        Path,
        Argument(
            metavar="FILE", help="Read the results of tests on pairs of nodes from this CSV file.", show_default=False
        ),
    ],
    outlier_ratio: Annotated[
        float, Option("--outlier-ratio", metavar="RATIO", help="A pair is bad below this share of the median.")
    ] = 0.8,
    output: options.Output = Format.TABLE,
    ledger: options.UnusedPath = None,
    config: options.UnusedPath = None,
) -> None:
    """Find bad nodes and links in an all-pairs result. Exits with 1 if there are any."""
    from gpuledger.api.certification import isolate_pairs
    from gpuledger.core.findings import counted

    found = isolate_pairs(results, outlier_ratio=outlier_ratio)
    rows = [
        {"setting": one.setting, "fault": fault, "node": node, "other_node": other}
        for one in found.sets
        for fault, node, other in (
            *(("node", node, None) for node in one.bad_nodes),
            *(("link", *link.one_side, *link.other_side) for link in one.bad_links),
        )
    ]

    def table(console: "Console") -> None:
        for one in found.sets:
            counts = f"{one.bad_pairs:,} bad of {counted(one.pairs, 'pair')}, and {one.missing_pairs:,} with no result"
            console.print(printable(f"{one.setting or results.name}: {counts}"), style="bold")
            if one.bad_nodes:
                console.print(printable(f"  Bad nodes: {', '.join(one.bad_nodes)}"))
            if links := [f"{link.one_side[0]}/{link.other_side[0]}" for link in one.bad_links]:
                console.print(printable(f"  Bad links: {', '.join(links)}"))

    show(View(found, ("setting", "fault", "node", "other_node"), rows, table), output)
    if rows:
        raise Exit(1)


for _command in (certify_controller.controller, *certify_logs.COMMANDS, *certify_health.COMMANDS):
    certify.command()(_command)


def _read_token(path: File) -> Text:
    try:
        token = path.read_text(errors="replace").strip() if path else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --token-file.") from None
    if token is not None and not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{path} holds no token. Write one line of ASCII, such as from `openssl rand -hex 32`.")
    return token


def _view_preview(preview: "DryRun") -> View:
    from gpuledger.core.findings import counted
    from gpuledger.core.hostlist import compress

    rows = [
        {"workflow": job.workflow, "job": job.name, "nodes": compress(job.nodes), "command": shlex.join(job.command)}
        for job in preview.jobs
    ]

    def table(console: "Console") -> None:
        nodes = counted(len(preview.nodes), "node")
        console.print(f"{preview.name}: {nodes}, by {preview.launcher}. Each workflow's first round:", style="bold")
        for row in rows:
            console.print("\n" + printable(f"{row['job']} on {row['nodes']}"), style="cyan")
            console.print("  " + printable(row["command"]), soft_wrap=True)

    return View(preview, ("workflow", "job", "nodes", "command"), rows, table, preview.findings)


def _view_outcome(record: "Certification") -> View:
    from collections import Counter

    from gpuledger.core.findings import counted
    from gpuledger.core.hostlist import compress

    rows = [
        {"node": one.name, "rack": one.rack, "verdict": one.verdict, "why": " ".join(r.message for r in one.reasons)}
        for one in record.nodes
    ]
    styles = {"passed": "green", "failed": "red"}

    def table(console: "Console") -> None:
        counts = ", ".join(f"{n:,} {verdict}" for verdict, n in Counter(row["verdict"] for row in rows).most_common())
        heading = f"{record.id}: {record.status}. Of {counted(len(rows), 'node')}, {counts}."
        console.print(heading, style=f"bold {styles.get(record.status, 'yellow')}")
        for workflow in record.workflows:
            console.print(f"  {workflow.name}: {workflow.status}, {counted(len(workflow.jobs), 'job')}")
        alike: dict[tuple[str, str], list[str]] = {}
        for node, row in zip(record.nodes, rows, strict=True):
            if node.verdict != "passed":
                alike.setdefault((str(node.verdict), str(row["why"])), []).append(node.name)
        for (verdict, why), nodes in sorted(alike.items())[:_MOST_NODES_SHOWN]:
            console.print(printable(f"{compress(nodes)}: {verdict}. {why}"), style=styles.get(verdict, "yellow"))
        if alike:
            console.print("For every job and its log: gpuledger certify report", style="dim")

    return View(record, ("node", "rack", "verdict", "why"), rows, table, record.findings)
