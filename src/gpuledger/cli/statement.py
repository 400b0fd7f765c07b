"""The commands that show a month, close it and correct it."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core import formatting
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import printable

if TYPE_CHECKING:
    from rich.console import Console

MonthArgument = Annotated[str, Argument(metavar="MONTH", help="Give the month, such as 2026-11.")]
Reason = Annotated[
    str | None, Option("--reason", metavar="TEXT", help="Say why the close is forced. The reason goes on record.")
]
_OUTCOMES = {
    "closed": "{month} is closed.",
    "already_closed": "{month} was closed already, and its statement has not changed.",
    "would_close": "{month} can be closed. This was a dry run, and nothing has changed.",
    "refused": "{month} was not closed. Fix what is listed below, or pass --force with a --reason.",
}


def statement(
    month: MonthArgument,
    team: options.Team = None,
    department: Annotated[
        str | None, Option(metavar="NAME", help="Show only the lines of this department and of those under it.")
    ] = None,
    lines: Annotated[
        bool, Option("--lines", help="List every line of the statement, in place of the teams' totals.")
    ] = False,
    html: Annotated[Path | None, Option(metavar="PATH", help="Write a printable page, in place of the table.")] = None,
    each_team: Annotated[
        bool, Option("--each-team", help="Write a page for each team, into the folder that --html names.")
    ] = False,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show what is owed for a month.

    A closed month's statement never changes.
    """
    if each_team and not html:
        raise InputError("--each-team writes pages. Name their folder with --html.")
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        if html:
            paths = books.write_statement(month, html, team=team, department=department, each_team=each_team)
            rows = [{"file": str(path)} for path in paths]
            message = printable(f"Wrote {len(rows):,} pages into {html}" if each_team else f"Wrote {html}")
            view = View(
                {"files": [row["file"] for row in rows]}, ["file"], rows, lambda console: console.print(message)
            )
        else:
            result = books.statement(month, team=team, department=department)
            view = _view(result, result, result.findings, lambda console: _print(console, result, lines or bool(team)))
    show(view, output, all_findings)


def close(
    month: MonthArgument,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the lines and the verdict, and change nothing.")] = False,
    accept_repricing: Annotated[
        bool, Option("--accept-repricing", help="Let changed settings or rules adjust months that are closed.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Close the month although a close check fails. This needs --reason.")
    ] = False,
    reason: Reason = None,
    mail: Annotated[
        bool, Option("--mail", help="Then mail each team its statement. A repeat mails only those who lack it.")
    ] = False,
    all_findings: options.AllFindings = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Freeze a month's statement for good.

    Exits with 1 if a close check or a mail fails. Later changes become adjustments in the next open month.
    """
    from msgspec.structs import replace

    if force != (reason is not None):
        raise InputError("--force and --reason go together: say why the month is closed despite the refusal.")
    with progress_bar() as progress:
        books = gpuledger.Ledger(ledger, config=config, progress=progress)
        result = books.close(month, dry_run=dry_run, force=reason, accept_repricing=accept_repricing, mail=mail)
    rules_to_paste = [one.remedy.split("\n")[1:] for one in result.findings if one.code == "unmapped_usage"]
    findings = [
        replace(one, remedy="") if one.code == "unmapped_usage" and "\n" in one.remedy else one
        for one in result.findings
    ]
    findings += result.mailing.findings if result.mailing else ()

    def table(console: "Console") -> None:
        if dry_run or result.outcome != "refused":
            _print(console, result.statement, dry_run)
            console.print()
        console.print(_OUTCOMES[result.outcome].format(month=result.statement.month), style="bold")
        if result.settings:
            console.print(printable(f"It was priced with {result.settings}."), soft_wrap=True)
        if result.mailing:
            console.print(_describe_mailing(result.mailing))
        if rules := dict.fromkeys("\n".join(map(printable, rule)) for rule in rules_to_paste if rule):
            console.print("\nFor the usage with no team, add these after the other entries of their kind:\n")
            console.print("\n\n".join(rules), soft_wrap=True)

    show(_view(result, result.statement, findings, table), output, all_findings)
    if result.outcome == "refused" or (result.mailing and result.mailing.has_failed):
        raise Exit(1)


def credit(
    team: Annotated[str, Option("--team", metavar="TEAM", help="Add the line to this team's statement.")],
    amount: Annotated[str, Option("--amount", metavar="AMOUNT", help="Lower the bill by this amount.")],
    reason: Annotated[str, Option("--reason", metavar="TEXT", help="Show this text on the statement's line.")],
    month: Annotated[
        str | None,
        Option(
            metavar="2026-11",
            help="Credit this month or, if it is closed, the next open one. "
            "[default: the month after the last closed one, or this month]",
        ),
    ] = None,
    debit: Annotated[bool, Option("--debit", help="Raise the bill instead, such as to take a credit back.")] = False,
    reference: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="Name the credit. A repeat adds nothing, unless it has a new reference.",
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        Option(metavar="KEY=GLOB", help="Name the usage that is refunded, so that its budgets get the credit."),
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Add a line to a team's statement by hand."""
    books = gpuledger.Ledger(ledger, config=config)
    result = books.credit(team, amount, reason=reason, month=month, debit=debit, reference=reference, where=where or ())
    message = printable(
        f"The statement of {result.month} has {formatting.money(result.amount, result.currency)} for {result.team}"
        f"{f', to correct {result.corrects}' if result.corrects else ''}: {result.reason}"
    )
    row = {name: getattr(result, name) for name in result.__struct_fields__}
    row["usage"] = " ".join(f"{key}={','.join(globs)}" for key, globs in result.usage.items())
    show(View(result, list(row), [row], lambda console: console.print(message, soft_wrap=True)), output)


def log(
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show who changed the settings, closed a month or gave a credit."""
    books = open_ledger(ledger, config, service)
    rows = [entry.to_dict() for entry in books.log()]

    def table(console: "Console") -> None:
        for row in rows:
            when = formatting.moment(row["at"], books.timezone)
            console.print(printable(f"{when}  {row['user']}  {row['action']}  {row['subject']}"), style="bold")
            console.print(printable(f"  {row['detail']}"), soft_wrap=True)
        if not rows:
            console.print("Nothing is on record yet.")

    show(View({"entries": rows}, gpuledger.LogEntry.__struct_fields__, rows, table), output)


def _describe_mailing(mailing: "gpuledger.Mailing") -> str:
    counts = Counter[str](row.outcome for row in mailing.rows)
    labels = {"sent": "sent", "already_sent": "sent before", "failed": "failed"}
    return (
        "Statements by mail: "
        + (", ".join(f"{counts[key]:,} {labels[key]}" for key in labels if key in counts) or "none")
        + "."
    )


def _view(
    document: object,
    result: "gpuledger.Statement",
    findings: "list[gpuledger.Finding]",
    table: "Callable[[Console], None]",
) -> View:
    from msgspec import UNSET
    from msgspec.structs import asdict

    from gpuledger.model.results.statements import StatementLine

    rows = [{"month": result.month, "currency": result.currency} | asdict(line) for line in result.lines]
    rows = [{name: None if value is UNSET else value for name, value in row.items()} for row in rows]
    return View(document, ["month", *StatementLine.__struct_fields__, "currency"], rows, table, findings)


def _print(console: "Console", result: "gpuledger.Statement", every_line: bool) -> None:
    from gpuledger.cli import statement_tables

    statement_tables.print_statement(console, result, every_line)
