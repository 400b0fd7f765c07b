"""Prints a statement on the terminal."""

from collections.abc import Sequence
from decimal import Decimal

from msgspec.structs import asdict
from rich.console import Console

from gpuledger.cli.output import Row
from gpuledger.cli.tables import Column, money_column, number_column, print_reconciled_part, print_table, text_column
from gpuledger.core import formatting
from gpuledger.core.formatting import printable
from gpuledger.model.results.statements import (
    Statement,
    TeamSummary,
    describe_difference,
    has_moved_team,
    split_by_team,
)


def print_statement(console: Console, statement: Statement, every_line: bool) -> None:
    """Prints a statement. A reader of several teams gets each team's own, under its own name and number."""
    is_joined = statement.team is not None and len(statement.teams) > 1
    for index, part in enumerate(split_by_team(statement).values() if is_joined else [statement]):
        if index:
            console.print()
        _print_part(console, part, every_line)


def _print_part(console: Console, statement: Statement, every_line: bool) -> None:
    own = statement.teams[0] if statement.team else None
    title = (
        f"Statement {own.number if own and own.number else f'for {statement.month}'}{f', {own.team}' if own else ''}"
    )
    if statement.department:
        title += f", department {statement.department}"
    console.print(printable(title), style="bold")
    console.print(printable(f"{_status(statement)} Billed by {statement.basis}.") + "\n", style="dim")
    if difference := describe_difference(statement):
        console.print(difference + "\n")
    if not statement.lines:
        console.print("It has no lines.")
    elif every_line:
        _print_lines(console, statement)
    else:
        _print_teams(console, statement)
    if own:
        for note in own.reassignments or ():
            console.print(printable(note), soft_wrap=True)
        _print_spenders(console, own, statement.currency)
        console.print(
            f"\nLast month: {formatting.money(own.previous_total, statement.currency)}. "
            f"{formatting.percent(own.coverage, 1)} of held time has an activity reading; "
            f"{formatting.number(own.estimated_gpu_hours)} billed hours are estimated."
        )
        if own.unpriced_gpu_hours:
            console.print(f"{formatting.number(own.unpriced_gpu_hours)} GPU-hours have no rate, and are in no line.")
    if statement.reconciliation and (statement.lines or statement.reconciliation.open_breaks):
        if not own:
            console.print()
        print_reconciled_part(console, statement.reconciliation, statement.currency)
    for one in statement.breaks or ():
        if one.acceptance:
            console.print(
                printable(f"{one.id} was accepted by {one.acceptance.user}: {one.acceptance.reason}"), style="dim"
            )
    if statement.checksum:
        console.print(f"\nChecksum {statement.checksum}", style="dim", soft_wrap=True)


def _print_spenders(console: Console, own: TeamSummary, currency: str) -> None:
    held, cost = number_column("held", "held_gpu_hours"), money_column("cost", "cost", currency)
    for title, spenders in (("users", own.users), ("jobs", own.jobs)):
        rows = [asdict(one) | {"name": one.name or "(others)", "users": ", ".join(one.users)} for one in spenders or ()]
        count = number_column("workloads", "workloads", drop_rank=1, decimals=0)
        _print_filled(console, [text_column("name", title), text_column("users", drop_rank=2), count, held, cost], rows)
    names = [text_column("workload", "top workloads"), text_column("namespace", drop_rank=2)]
    names += [text_column("job_name", "name", drop_rank=3), text_column("user", drop_rank=4)]
    busy = number_column("busy", "busy_gpu_hours", drop_rank=1)
    _print_filled(console, [*names, held, busy, cost], [asdict(one) for one in own.top_workloads])


def _print_filled(console: Console, columns: Sequence[Column], rows: Sequence[Row]) -> None:
    """Prints a table after an empty line, if it has any rows."""
    if rows:
        console.print()
        print_table(console, _filled(columns, rows), rows)


def _filled(columns: Sequence[Column], rows: Sequence[Row]) -> list[Column]:
    """Returns the columns that have a value in some row."""
    return [column for column in columns if any(column.cell(row) != formatting.UNKNOWN for row in rows)]


def _status(statement: Statement) -> str:
    if statement.status == "open":
        return "Open, and provisional until the month ends." if statement.provisional else "Open: it can still change."
    forced = f", forced: {statement.forced_reason}" if statement.forced_reason else ""
    return f"Closed {formatting.moment(statement.closed_at, statement.timezone)} by {statement.closed_by}{forced}."


def _print_lines(console: Console, statement: Statement) -> None:
    columns = [text_column("id", "line")]
    if statement.team is None:
        columns.append(text_column("team"))
    columns.append(text_column("description"))
    if any(line.cost_centre for line in statement.lines):
        columns.append(text_column("cost_centre", "cost centre", 2))
    if has_moved_team(statement.lines):
        columns.append(text_column("department_path", "department", 2))
    columns += [
        number_column("hours", "billed_gpu_hours", drop_rank=1, decimals=2),
        Column("rate", lambda row: formatting.rate(row["rate"], statement.currency), drop_rank=1),
        money_column("amount", "amount", statement.currency, style="bold"),
    ]
    total = {"billed_gpu_hours": None, "rate": None, "amount": statement.total}
    rows = [asdict(line) | {"department_path": line.department_path or None} for line in statement.lines]
    print_table(console, _filled(columns, rows), rows, total)


def _print_teams(console: Console, statement: Statement) -> None:
    rows, total = {one.team: asdict(one) for one in statement.teams}, asdict(statement)
    titles = {"gpus": "GPUs", "unused": "unused", "shared": "shared", "idle": "idle"}
    titles |= {"adjustment": "adjustments", "credit": "credits"}
    for line in statement.lines:
        key = line.charge if line.kind == "usage" and line.charge else line.kind
        for row in (rows[line.team], total):
            row[key] = row.get(key, Decimal()) + line.amount
    for team in rows.keys() - {line.team for line in statement.lines}:
        rows[team]["total"] = None
    total |= {key: sum(row[key] for row in rows.values()) for key in ("held_gpu_hours", "billed_gpu_hours")}
    parts = [money_column(title, key, statement.currency, drop_rank=2) for key, title in titles.items() if key in total]
    columns = [
        text_column("team"),
        *([text_column("number", "statement", drop_rank=5)] if statement.status == "closed" else []),
        number_column("held", "held_gpu_hours", drop_rank=1),
        *([number_column("billed", "billed_gpu_hours", drop_rank=3)] if statement.model != "held" else []),
        *(parts if len(parts) > 1 else []),
        money_column("total", "total", statement.currency, style="bold"),
        money_column("last month", "previous_total", statement.currency, drop_rank=4),
    ]
    print_table(
        console,
        _filled(columns, [*rows.values(), total]),
        sorted(rows.values(), key=lambda row: -(row["total"] or 0)),
        total,
    )
