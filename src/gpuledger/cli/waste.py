"""The `waste` command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import Row, View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import printable, time_range

if TYPE_CHECKING:
    from rich.console import Console

    from gpuledger.model.results.waste import WasteAcceptance, WasteFinding, WasteReport

_COLUMNS = (
    "code",
    "severity",
    "subject",
    "team",
    "cluster",
    "namespace",
    "workload",
    "from",
    "to",
    "gpu_hours",
    "cost",
)
_ACCEPTANCE_COLUMNS = ("id", "code", "subject", "until", "reason", "user", "at")
_SHOWN_IN_A_TABLE = 15


def waste(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    where: options.Where = None,
    check: Annotated[
        list[str] | None, Option(metavar="CODES", help="Show only these checks, such as held_idle,unheld_card.")
    ] = None,
    rate: options.Rate = None,
    limit: Annotated[
        int | None,
        Option(
            metavar="N", help=f"List only the N costliest findings. [default: {_SHOWN_IN_A_TABLE} in a table, else all]"
        ),
    ] = None,
    accept: Annotated[
        list[str] | None,
        Option(metavar="ID", help="Take the finding with this id out of the totals and the notifications. Repeatable."),
    ] = None,
    until: Annotated[
        str | None, Option(metavar="DATE", help="Accept the finding until this date, which is not included.")
    ] = None,
    withdraw: Annotated[str | None, Option(metavar="ID", help="Count the accepted finding with this id again.")] = None,
    reason: Annotated[
        str | None, Option(metavar="TEXT", help="Say why you accept or withdraw. The reason goes on record.")
    ] = None,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Find wasted GPU-hours, with their owner, cost and remedy."""
    if bool(accept or withdraw) != (reason is not None) or bool(accept) != bool(until) or (accept and withdraw):
        raise InputError("Give --accept with --until and --reason, or --withdraw with --reason.")
    if reason is not None and (where or check):
        raise InputError("--where and --check only choose what is listed. Findings are accepted by their ids.")
    if limit is None and output == Format.TABLE:
        limit = _SHOWN_IN_A_TABLE
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        period = options.period_of(month, last, start, end)
        if reason is None:
            result = books.waste(period, where=where or (), rate=rate, checks=check or (), limit=limit)
            view = _view_report(result, output, books.timezone)
        elif withdraw:
            withdrawn = books.withdraw_waste_acceptance(withdraw, reason=reason)
            view = _view_acceptances([withdrawn], "Withdrew the acceptance of")
        else:
            accepted = books.accept_waste(accept or (), period, until=until or "", reason=reason)
            view = _view_acceptances(accepted, "Accepted")
    show(view, output, all_findings)


def _view_acceptances(acceptances: Sequence["WasteAcceptance"], verb: str) -> View:
    def table(console: "Console") -> None:
        for one in acceptances:
            console.print(
                printable(f"{verb} {one.id}: {one.code} of {one.subject}, until {one.until}."), soft_wrap=True
            )

    return View({"acceptances": acceptances}, _ACCEPTANCE_COLUMNS, [one.to_dict() for one in acceptances], table)


def _view_report(result: "WasteReport", output: Format, zone: str) -> View:
    found = [finding for finding in result.findings if finding.start]
    rows = result.to_dict()["findings"][: len(found)] if output == Format.CSV else []
    columns, coverage_findings = [*_COLUMNS, "message", "remedy", "owner", "user", "id"], result.findings[len(found) :]

    def table(console: "Console") -> None:
        _print(console, result, found, zone)
        if result.accepted:
            console.print("\nAccepted, and not counted above", style="bold")
            print_findings(console, result.accepted, result.currency)

    return View(result, columns, rows, table, coverage_findings)


def _print(console: "Console", result: "WasteReport", found: Sequence["WasteFinding"], zone: str) -> None:
    from gpuledger.cli.tables import Column, bar, number_column, print_table, text_column
    from gpuledger.core.formatting import money, number, percent

    totals: Row = result.totals
    console.print(f"Waste, {time_range(result.start, result.end, zone)}", style="bold")
    if not found:
        console.print("Nothing could be judged." if totals["gpu_hours"] is None else "No waste found.")
        return
    if (judged := totals["judged_gpu_hours"]) and totals["gpu_hours"]:
        wasted = totals["wasted_held_gpu_hours"]
        unheld = totals["gpu_hours"] - wasted
        console.print(
            f"{number(wasted)} of {number(judged)} held and measured GPU-hours were wasted: {percent(wasted / judged)}."
            + (f" {number(unheld)} more had no holder." if unheld > 0.05 else "")
        )
    console.print()
    measure = "cost" if totals["cost"] else "gpu_hours"
    cost = Column("cost", lambda row: money(row["cost"] or None, result.currency), style="bold")
    columns = [
        text_column("code", "check"),
        number_column("findings", "findings", drop_rank=1, decimals=0),
        Column("GPU-hours", lambda row: number(row["gpu_hours"] or None)),
        *([cost] if measure == "cost" else []),
        Column(" ", lambda row: bar(float(row[measure] / totals[measure])) if row[measure] else "", False, 2, "yellow"),
    ]
    print_table(console, columns, result.checks, totals)
    console.print()
    print_findings(console, found, result.currency)
    if result.omitted_findings:
        console.print(f"\nand {result.omitted_findings:,} more; see --limit, --check and --where.", style="dim")


def print_findings(console: "Console", found: Sequence["WasteFinding"], currency: str) -> None:
    """Prints the findings as a table. Each remedy is given once, with the first finding that it is for."""
    from rich.table import Table
    from rich.text import Text

    from gpuledger.core.formatting import money, number

    priced, remedies = any(finding.cost for finding in found), set()
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in ["cost", "GPU-hours"] if priced else ["GPU-hours"]:
        table.add_column(title, justify="right", no_wrap=True, style="bold" if title == "cost" else "")
    table.add_column("team", overflow="fold", max_width=20)
    table.add_column("finding", overflow="fold")
    for finding in found:
        message = Text(printable(finding.message))
        user = f"user {finding.user}, " if finding.user else ""
        message.append(printable(f" ({user}id {finding.id})"), "dim")
        if accepted := finding.acceptance:
            message.append(printable(f" Accepted by {accepted.user} until {accepted.until}: {accepted.reason}"), "dim")
        elif finding.remedy not in remedies:
            remedies.add(finding.remedy)
            message.append(f"\n> {printable(finding.remedy)}", "dim")
        hours = number(finding.gpu_hours or None)
        figures = [money(finding.cost or None, currency), hours] if priced else [hours]
        table.add_row(*figures, Text(printable(finding.team or "(fleet)")), message)
    console.print(table)
