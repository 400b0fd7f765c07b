"""The `job` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.cli.waste import print_findings
from gpuledger.core import formatting
from gpuledger.core.formatting import printable

if TYPE_CHECKING:
    from rich.console import Console


def job(
    name: Annotated[
        str,
        Argument(
            metavar="ID",
            help="Give a pod's name or uid, a job id, or an owner such as PyTorchJob/NAME, alone or as NAMESPACE/ID.",
        ),
    ],
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    cluster: Annotated[str | None, Option(metavar="NAME", help="Look in this cluster only.")] = None,
    model: options.Model = None,
    rate: options.Rate = None,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show what one workload held, used and cost."""
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        result = books.job(name, options.period_of(month, last, start, end), cluster=cluster, model=model, rate=rate)
    columns = list(result.runs[0]) if result.runs else ["workload"]
    show(
        View(result, columns, result.runs, lambda console: _print(console, result, books.timezone), result.findings),
        output,
        all_findings,
    )


def _print(console: "Console", result: "gpuledger.Job", zone: str) -> None:
    from gpuledger.cli import tables
    from gpuledger.cli.tables import Column, number_column, text_column
    from gpuledger.core.findings import counted

    owners = sorted({run["owner"] for run in result.runs if run["owner"]})
    parts = [counted(len(result.runs), "pod")] if result.owner else owners[:3]
    known = {"name": result.job_name, "user": result.user, "team": result.team, "cluster": result.cluster}
    about = [*(f"{title} {value}" for title, value in known.items() if value), *parts]
    console.print(printable("/".join(filter(None, (result.namespace, result.owner or result.workload)))), style="bold")
    console.print(printable(f"{', '.join(about)}. In GPU-hours; times in {zone}.") + "\n", style="dim")
    usage = tables.usage_columns(result.model, result.currency, result.totals)
    edges = [Column(key, lambda row, key=key: formatting.moment(row[key], zone), False) for key in ("start", "end")]  # type: ignore[misc]
    brief = [column for column in usage if column.title in ("held", "util", "billed", "cost")]
    tables.print_table(
        console, [text_column("workload"), text_column("state", drop_rank=2), *edges, *brief], result.runs
    )
    if result.cards:
        console.print()
        hardware = [
            text_column("node"),
            text_column("gpu", drop_rank=3),
            text_column("gpu_model", "model", drop_rank=8),
        ]
        peaks = [
            number_column("peak MiB", "memory_peak_mib", drop_rank=2, decimals=0),
            number_column("peak °C", "temperature_peak_celsius", drop_rank=7, decimals=0),
        ]
        cards = [card | {"gpu": card["gpu"] and card["gpu"][:12]} for card in result.cards]
        measured = [column for column in usage if column.title not in ("billed", "estimated", "cost")]
        billed = usage[len(measured) :]
        tables.print_table(console, [*hardware, *measured, *peaks, *billed], cards, result.totals)
    if result.waste:
        console.print()
        print_findings(console, result.waste, result.currency)
