"""The `reassign` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, progress_bar, show
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import printable

if TYPE_CHECKING:
    from rich.console import Console

_OUTCOMES = {
    "reassigned": "{what} is {change}. This is reassignment {id}.",
    "would_reassign": "{what} would be {change}. This was a dry run, and nothing has changed.",
    "undone": "Reassignment {id}, of {what}, is undone.",
    "would_undo": "Reassignment {id}, of {what}, would be undone. This was a dry run, and nothing has changed.",
    "unchanged": "That was done already, for reassignment {id} of {what}. Nothing has changed.",
}


def reassign(
    reason: Annotated[
        str, Option("--reason", metavar="TEXT", help="Say why. The reason goes on record, and the teams see it.")
    ],
    workload: Annotated[
        str | None,
        Argument(
            metavar="[WORKLOAD]",
            help="Give a job's or an array's id, a pod's name or uid, or an owner such as PyTorchJob/x, "
            "alone or after NAMESPACE/.",
        ),
    ] = None,
    team: Annotated[str | None, Option("--team", metavar="TEAM", help="Have this team pay for the workload.")] = None,
    grant: Annotated[str | None, Option(metavar="NAME", help="Charge the workload to this grant.")] = None,
    refund: Annotated[bool, Option("--refund", help="Have nobody pay for the workload.")] = False,
    undo: Annotated[int | None, Option(metavar="NUMBER", help="Take back the reassignment with this number.")] = None,
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    cluster: Annotated[str | None, Option(metavar="NAME", help="Look in this cluster only.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would move, and change nothing.")] = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Move one workload's cost to another team or grant, or refund it.

    With a period, only the workload's usage in that period moves. For a closed month, the change is an adjustment on
    the next open statement.
    """
    from msgspec.structs import asdict

    period = options.period_of(month, last, start, end)
    with progress_bar() as progress:
        books = gpuledger.Ledger(ledger, config=config, progress=progress)
        if undo is not None:
            if any((workload, team, grant, refund, period, cluster)):
                raise InputError("--undo takes only a reassignment's number and --reason. Leave the rest out.")
            result = books.undo_reassignment(undo, reason=reason, dry_run=dry_run)
        elif workload is None or refund == bool(team or grant):
            raise InputError("Name a workload, and give either --refund, or --team, --grant or both.")
        else:
            result = books.reassign(
                workload, period, reason=reason, team=team, grant=grant, refund=refund, cluster=cluster, dry_run=dry_run
            )
    columns, rows = (
        ["month", "team", "cost_centre", "before", "after", "statement"],
        [asdict(row) for row in result.rows],
    )
    show(View(result, columns, rows, lambda console: _print(console, result), result.findings), output)


def _print(console: "Console", result: "gpuledger.ReassignResult") -> None:
    from msgspec.structs import asdict

    from gpuledger.cli.tables import money_column, print_table, text_column
    from gpuledger.core.findings import counted
    from gpuledger.model.results.reassignments import describe_change

    what = f"{'/'.join(filter(None, (result.namespace, result.workload)))} ({counted(result.runs, 'run')})"
    change = describe_change(result.team, result.grant, result.refund)
    headline = _OUTCOMES[result.outcome].format(what=what, change=change, id=result.id)
    console.print(printable(headline), style="bold", soft_wrap=True)
    if result.rows and result.outcome != "unchanged":
        console.print()
        amounts = [money_column(key, key, result.currency) for key in ("before", "after")]
        columns = [text_column("month"), text_column("team")]
        if any(row.cost_centre for row in result.rows):
            columns.append(text_column("cost_centre", "cost centre"))
        columns += [*amounts, text_column("statement", "on the statement of")]
        print_table(console, columns, [asdict(row) for row in result.rows])
