"""The `act` command, which shows or runs the policies, and its subcommands."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option, Typer

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, progress_bar, show
from gpuledger.cli.savings import saved
from gpuledger.cli.service import open_ledger
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import moment, printable

if TYPE_CHECKING:
    from rich.console import Console

    from gpuledger.model.results.actions import ActionLog, ActionRound, CaseRecord

CaseId = Annotated[str, Argument(metavar="ID", help="Give the id of a case, as `gpuledger act log` lists it.")]
_ABOUT = ("id", "policy", "subject", "step", "applied", "cluster", "namespace", "team", "user", "gpus")
_CASE_COLUMNS = (*_ABOUT, "stage", "reason", "action", "undo", "due_at")

act = Typer(name="act", short_help="Show what the policies would do, or do it.")


@act.callback(invoke_without_command=True)
def run_policies(
    context: Context,
    apply: Annotated[
        bool, Option("--apply", help="Read the sources, and let the policies that are enforced warn and act.")
    ] = False,
    where: options.Where = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Show what the policies would do, or do it.

    `gpuledger serve` runs them by itself. Exits with 1 if the breaker has tripped, or a lever or a message failed.
    """
    if context.invoked_subcommand:
        # To ignore --ledger here would have the subcommand change another ledger.
        if apply or where or ledger or config or service or output != Format.TABLE:
            raise InputError(f"Give the options after `{context.invoked_subcommand}`, and not before it.")
        return
    with progress_bar() as progress:
        result = open_ledger(ledger, config, service, progress).act(apply=apply, where=where or ())
    rows, columns = [one.to_dict() for one in result.actions], (*_ABOUT, "enforced", "detail")
    show(View(result, columns, rows, lambda console: _print_round(console, result, apply), result.findings), output)
    if any(finding.severity == "error" for finding in result.findings):
        raise Exit(1)


@act.command()
def log(
    case_id: Annotated[
        str | None, Argument(metavar="[ID]", help="Show this case, with its evidence and steps.")
    ] = None,
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    where: options.Where = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """List what the policies have done, and why."""
    books = open_ledger(ledger, config, service)
    result = books.action_log(options.period_of(month, last, start, end), where=where or (), case_id=case_id)

    def print_log(console: "Console") -> None:
        if case_id and result.actions:
            _print_case(console, result.actions[0], books.timezone)
        else:
            _print_cases(console, result, books.timezone)

    show(View(result, _CASE_COLUMNS, [one.to_dict() for one in result.actions], print_log), output)


act.command()(saved)


@act.command()
def snooze(
    case_id: CaseId,
    length: Annotated[
        str | None, Option("--for", metavar="4h", help="Put it off by this long. [default: actions.snooze_for]")
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Put off the action that a warning announced, within its policy's limit."""
    books = gpuledger.Ledger(ledger, config=config)
    _show_case(books.snooze(case_id, length), books.timezone, output)


@act.command()
def undo(
    case_id: CaseId,
    reason: Annotated[str | None, Option("--reason", metavar="TEXT", help="Say why, for the record.")] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Take back what a policy did. What others have changed since is left alone."""
    books = gpuledger.Ledger(ledger, config=config)
    case = books.undo_action(case_id) if reason is None else books.undo_action(case_id, reason=reason)
    _show_case(case, books.timezone, output)


@act.command()
def reset(
    reason: Annotated[str, Option("--reason", metavar="TEXT", help="Say why the actions may go on, for the record.")],
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Reset the breaker. The actions that tripped it go ahead in the next round, if they are still due."""
    had_tripped = gpuledger.Ledger(ledger, config=config).reset_breaker(reason=reason)
    print("The breaker is reset." if had_tripped else "The breaker had not tripped. Nothing has changed.")


def _show_case(case: "CaseRecord", zone: str, output: Format) -> None:
    show(View(case, _CASE_COLUMNS, [case.to_dict()], lambda console: _print_case(console, case, zone)), output)


def _print_round(console: "Console", result: "ActionRound", is_applied: bool) -> None:
    from itertools import groupby

    if not result.actions:
        console.print("No policy has anything to do.")
    for (policy, is_enforced), actions in groupby(result.actions, lambda one: (one.policy, one.enforced)):
        console.print(printable(policy) + ("" if is_enforced else " (not enforced)"), style="bold")
        for one in actions:
            is_foreseen = not one.applied and one.step in ("warn", "act", "cancel", "lift", "undo")
            step = f"would {one.step}" if is_foreseen else one.step.replace("_", " ")
            about = one.detail if one.subject.lower() in one.detail.lower() else f"{one.subject}: {one.detail}"
            console.print(printable(f"  {step:<12}  {one.id or '':<10}  {about}"), soft_wrap=True)
    if result.actions and not is_applied:
        console.print("\nNothing has changed. A round also checks the live objects and the newest readings.")


def _print_cases(console: "Console", result: "ActionLog", zone: str) -> None:
    from gpuledger.cli.tables import number_column, print_table, text_column

    if not result.actions:
        console.print("No policy has warned or acted.")
        return
    rows = [one.to_dict() | {"last step": moment(one.steps[-1].at, zone)} for one in result.actions]
    columns = [text_column("id"), text_column("last step", drop_rank=1), text_column("policy", drop_rank=2)]
    columns += [text_column("subject"), text_column("team", drop_rank=3), number_column("GPUs", "gpus", drop_rank=4)]
    print_table(console, [*columns, text_column("stage")], rows)


def _print_case(console: "Console", case: "CaseRecord", zone: str) -> None:
    console.print(printable(f"{case.id}: {case.subject}, by the policy {case.policy!r}: {case.stage}"), style="bold")
    lines = [case.reason]
    for name, value in case.evidence.items():
        parts = [f"{key} {own}" for key, own in value.items()] if isinstance(value, dict) else value
        lines.append(f"  {name}: {', '.join(map(str, parts)) if isinstance(parts, list) else parts}")
    lines.append("")
    for step in case.steps:
        lines.append(f"{moment(step.at, zone)}  {step.step:<11}  {step.detail}{f' ({step.by})' if step.by else ''}")
    if case.due_at:
        limit = moment(case.snooze_limit, zone)
        lines += ["", f"The action is due at {moment(case.due_at, zone)}, and can be put off until {limit}."]
    if case.applied:
        lines += ["", f"`gpuledger act undo {case.id}` will {case.undo}." if case.undo else "It cannot be undone."]
    for line in lines:
        console.print(printable(line), soft_wrap=True)
