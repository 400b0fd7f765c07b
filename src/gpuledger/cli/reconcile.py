"""The `reconcile` command, which lists the breaks and accepts them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format, Text
from gpuledger.cli.output import View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core import formatting
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import printable

if TYPE_CHECKING:
    from rich.console import Console

_BREAK_COLUMNS = ("id", "code", "cause", "cluster", "node", "from", "to", "gpu_hours", "cost", "accepted")
_ACCEPTANCE_COLUMNS = ("id", "code", "cluster", "nodes", "until", "gpu_hours", "reason", "user", "at")
_BREAKS_SHOWN = 10


def reconcile(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    where: options.Where = None,
    rate: options.Rate = None,
    every_break: Annotated[
        bool, Option("--all", help=f"Show every break, not only the {_BREAKS_SHOWN} costliest.")
    ] = False,
    accept: Annotated[
        list[str] | None,
        Option(
            metavar="ID", help="Accept the break with this id, or all breaks with this code in one place. Repeatable."
        ),
    ] = None,
    nodes: Annotated[
        Text, Option("--nodes", metavar="HOSTS", help="Accept the code on these nodes, such as login[1-2].")
    ] = None,
    cluster: Annotated[Text, Option("--cluster", metavar="NAME", help="Accept the code in this cluster.")] = None,
    until: Annotated[
        Text, Option("--until", metavar="DATE", help="Accept the code until this date, which is not included.")
    ] = None,
    withdraw: Annotated[Text, Option("--withdraw", metavar="ID", help="Withdraw the acceptance with this id.")] = None,
    reason: Annotated[
        Text,
        Option(
            "--reason",
            metavar="TEXT",
            help="Say why a break is accepted or an acceptance is withdrawn. The reason goes on record.",
        ),
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Check the sources against one another, and list where the bill is in doubt.

    Exits with 1 if more is at stake than billing.tolerance allows. With no period, it covers all that was ingested.
    """
    if bool(accept or withdraw) != (reason is not None) or (accept and withdraw):
        raise InputError("Give --reason together with either --accept or --withdraw.")
    if not accept and (nodes or cluster or until):
        raise InputError("--nodes, --cluster and --until go with --accept. To list some breaks only, use --where.")
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        if reason is None:
            result = books.reconcile(options.period_of(month, last, start, end), where=where or (), rate=rate)
            view = _view_breaks(result, books.timezone, every_break)
        elif withdraw:
            view = _view_acceptances([books.withdraw_acceptance(withdraw, reason=reason)], "Withdrew the acceptance of")
        else:
            view = _view_acceptances(_accept(books, accept or [], nodes, cluster, until, reason), "Accepted")
    show(view, output)
    if reason is None and not result.within_tolerance:
        raise Exit(1)


def _accept(
    books: "gpuledger.Ledger", names: list[str], nodes: Text, cluster: Text, until: Text, reason: str
) -> list["gpuledger.Acceptance"]:
    from gpuledger.model.results.reconciliation import BREAK_CODES

    if not (nodes or cluster or until or any(name in BREAK_CODES for name in names)):
        return books.accept_breaks(names, reason=reason)
    if len(names) > 1 or not until or names[0] not in BREAK_CODES:
        raise InputError(
            f"Accept either breaks by their ids alone, or one code ({', '.join(BREAK_CODES)}) with --until and "
            "--nodes or --cluster."
        )
    return [books.accept_code(names[0], nodes=nodes, cluster=cluster, until=until, reason=reason)]


def _view_acceptances(acceptances: Sequence["gpuledger.Acceptance"], verb: str) -> View:
    def table(console: "Console") -> None:
        for one in acceptances:
            extent = f"until {one.until}" if one.until else f"for {formatting.number(one.gpu_hours)} GPU-hours"
            place = f"on {one.nodes}" if one.nodes else f"in {one.cluster}"
            console.print(printable(f"{verb} {one.id}: {one.code} {place}, {extent}."), soft_wrap=True)

    return View({"acceptances": acceptances}, _ACCEPTANCE_COLUMNS, [one.to_dict() for one in acceptances], table)


def _view_breaks(result: "gpuledger.Reconciliation", zone: str, every_break: bool) -> View:
    from gpuledger.core.findings import counted

    def table(console: "Console") -> None:
        first, last = (formatting.moment(moment, zone) for moment in (result.start, result.end))
        console.print(f"Reconciliation, {first} to {last} {zone}", style="bold")
        console.print(printable(_state_verdict(result)), soft_wrap=True)
        shown = result.breaks if every_break else result.breaks[:_BREAKS_SHOWN]
        shown_remedies: set[str] = set()
        for one in shown:
            _print_break(console, one, result.currency, with_remedy=one.remedy not in shown_remedies)
            if not one.accepted:
                shown_remedies.add(one.remedy)
        if hidden := len(result.breaks) - len(shown):
            console.print(f"\n--all shows the other {counted(hidden, 'break')}.", style="dim")
        if not result.within_tolerance:
            console.print('\nTo bill despite a break: gpuledger reconcile --accept ID --reason "..."', style="dim")

    rows = [one.to_dict() for one in result.breaks]
    return View(result, (*_BREAK_COLUMNS, "message", "remedy"), rows, table)


def _state_verdict(result: "gpuledger.Reconciliation") -> str:
    from gpuledger.core.findings import some_of

    if not result.held_gpu_hours and not result.breaks:
        return "Nobody held a GPU in this period, and there is no break."
    verdict = result.describe(result.currency)
    if result.open_breaks:
        verdict += f" The tolerance is {formatting.number(result.tolerance_gpu_hours)} GPU-hours."
    if result.teams_over_tolerance:
        verdict += f" Over a team's own tolerance: {some_of(result.teams_over_tolerance)}."
    return verdict


def _print_break(console: "Console", one: "gpuledger.Break", currency: str, with_remedy: bool) -> None:
    from rich.padding import Padding
    from rich.text import Text

    cost = "" if one.cost is None else f"  {formatting.money(one.cost, currency)}"
    heading = Text.assemble("\n", (one.id, "bold"), "  ", (one.code, "green" if one.accepted else "yellow"))
    console.print(heading + f"  {formatting.number(one.gpu_hours)} GPU-hours{cost}", soft_wrap=True)
    lines = [Text(printable(one.message))]
    if one.acceptance:
        lines.append(Text(printable(f"Accepted by {one.acceptance.user}: {one.acceptance.reason}"), "green"))
    elif with_remedy:
        lines.append(Text(printable(one.remedy), "dim"))
    for line in lines:
        if console.is_terminal:
            console.print(Padding.indent(line, 2))
        else:
            console.print(Text("  ") + line, soft_wrap=True)
