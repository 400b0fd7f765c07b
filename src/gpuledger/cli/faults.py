"""The `faults` and `repair` commands."""

from typing import TYPE_CHECKING, Annotated

import typer

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import Row, View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core import formatting

if TYPE_CHECKING:
    from rich.console import Console


def faults(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="KEY=GLOB", help="Keep only some clusters or nodes.")
    ] = None,
    open_only: Annotated[bool, typer.Option("--open", help="Leave out the faults that have ended.")] = False,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """List the hardware faults, and what ended each. Exits 1 if a critical one is open."""
    from gpuledger.model.results.faults import Fault

    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        result = books.faults(options.period_of(month, last, start, end), where=where or (), open_only=open_only)
    listed = (fault for node in result.to_dict()["nodes"] for fault in node["faults"])
    rows = [fault | {"areas": " ".join(fault["areas"])} for fault in listed]
    rows.sort(key=lambda row: (row["to"] is None, row["from"]), reverse=True)

    def table(console: "Console") -> None:
        _print_faults(console, result, rows, books.timezone)

    show(View(result, Fault.__struct_encode_fields__, rows, table, result.findings), output, all_findings)
    if any(node.status == "critical" for node in result.nodes):
        raise typer.Exit(1)


def _print_faults(console: "Console", result: "gpuledger.HealthReport", rows: list[Row], zone: str) -> None:
    from gpuledger.cli.tables import Column, print_table, text_column

    def time_column(title: str, key: str, drop_rank: int = 0) -> Column:
        return Column(title, lambda row: formatting.moment(row[key], zone), numeric=False, drop_rank=drop_rank)

    statuses = [node.status for node in result.nodes]
    counts = [f"{statuses.count(one):,} {one}" for one in ("critical", "warning", "ok", "unknown") if one in statuses]
    heading = f"Nodes at {formatting.moment(result.at, zone)} {zone}: {', '.join(counts)}\n"
    if counts:
        console.print(heading, style="bold")
    columns = [
        text_column("node"),
        text_column("gpu", "card", 1),
        text_column("severity", drop_rank=4),
        text_column("cause"),
        time_column("from", "from"),
        time_column("last seen", "last_seen", 2),
        time_column("to", "to", 3),
        Column("ended by", lambda row: row["ended_by"] or "still open", numeric=False),
    ]
    if rows:
        print_table(console, columns, rows)
    else:
        console.print("There is no fault to list.")


def repair(
    nodes: Annotated[list[str], typer.Argument(metavar="NODE...", help="The nodes, or a host list such as gpu[1-4].")],
    note: Annotated[str, typer.Option(metavar="TEXT", help="What was done. It goes in the log.")],
    gpu: Annotated[str | None, typer.Option(metavar="UUID", help="End the faults of this card only.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="When it was done, if not just now.")] = None,
    cluster: Annotated[str | None, typer.Option(metavar="NAME", help="Where the node is in several clusters.")] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Record that a node or a card was repaired, which ends its earlier faults."""
    from gpuledger.core.findings import counted, some_of

    books = gpuledger.Ledger(ledger, config=config)
    rows = [one.to_dict() for one in books.repair(nodes, note=note, gpu=gpu, cluster=cluster, at=at)]

    def table(console: "Console") -> None:
        names, when = some_of(row["node"] for row in rows), formatting.moment(rows[0]["at"], books.timezone)
        console.print(formatting.printable(f"Recorded the repair of {names}, at {when}."), markup=False)
        repaired = {(row["cluster"], row["node"]) for row in rows}
        still_open = [
            f"{fault.cause} on {fault.node}"
            for node in books.faults(open_only=True).nodes
            for fault in node.faults
            if (node.cluster, node.node) in repaired
        ]
        if still_open:
            text = f"That leaves {counted(len(still_open), 'fault')} open: {some_of(still_open)}."
            console.print(formatting.printable(text), markup=False)

    show(View({"repairs": rows}, gpuledger.Repair.__struct_fields__, rows, table), output)
