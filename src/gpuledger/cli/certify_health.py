"""The `certify` commands that tie hardware health to the books."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, progress_bar, show
from gpuledger.cli.service import open_ledger
from gpuledger.core import formatting

if TYPE_CHECKING:
    from rich.console import Console

_MOST_EXPLAINED = 20


def credits(
    month: options.Month = None,
    last: options.Last = None,
    start: options.From = None,
    end: options.To = None,
    accept: Annotated[
        list[str] | None, Option(metavar="ID", help="Accept the proposal with this id, or `all`. Repeatable.")
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
    service: options.Service = None,
) -> None:
    """Propose and accept credits for lost work, and for hours on faulty hardware."""
    from msgspec.structs import fields

    from gpuledger.model.results.faults import ProposedCredit

    period = options.period_of(month, last, start, end)
    with progress_bar() as progress:
        books = open_ledger(ledger, config, service, progress)
        added = books.accept_credits(accept, period) if accept else None
        result = books.proposed_credits(period)
    names = {field.encode_name: field.name for field in fields(ProposedCredit) if field.name != "jobs"}
    rows = [
        {key: getattr(row, name) for key, name in names.items()} | {"workloads": " ".join(row.workloads)}
        for row in result.rows
    ]

    def table(console: "Console") -> None:
        from gpuledger.cli.tables import Column, money_column, number_column, print_table, text_column

        columns = [
            *(text_column(key) for key in ("id", "team", "node")),
            text_column("cause", drop_rank=1),
            Column("from", lambda row: formatting.moment(row["from"], books.timezone), numeric=False, drop_rank=2),
            number_column("held", "held_gpu_hours", drop_rank=3),
            *(
                money_column(key, key, result.currency, drop_rank)
                for key, drop_rank in (("cost", 4), ("credited", 4), ("due", 0))
            ),
        ]
        if rows:
            print_table(console, columns, rows)
            console.print()
        for row in result.rows[:_MOST_EXPLAINED]:
            console.print(formatting.printable(f"{row.id} is for {row.explanation}."), markup=False)
        if len(rows) > _MOST_EXPLAINED:
            console.print("--format json explains the others too, job by job.", style="dim")
        if added is not None:
            console.print(f"\nCredits added: {len(added):,}.")
        elif any(row.due for row in result.rows):
            console.print("\nTo give them, add --accept ID, or --accept all.", style="dim")

    show(View(result, list(names), rows, table, result.findings), output)


def history(
    node: Annotated[str | None, Argument(metavar="[NODE]", help="List only the events of this node.")] = None,
    cluster: Annotated[str | None, Option(metavar="NAME", help="List only the events of this cluster.")] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """List the verdicts, repairs and XID errors of one node, or of all nodes."""
    books = gpuledger.Ledger(ledger, config=config)
    rows = [event.to_dict() for event in books.node_history(node, cluster=cluster)]

    def table(console: "Console") -> None:
        from gpuledger.cli.tables import Column, print_table, text_column

        when = Column("at", lambda row: formatting.moment(row["at"], books.timezone), numeric=False)
        columns = [text_column("cluster", drop_rank=1), text_column("node"), text_column("gpu", "card", 2)]
        if rows:
            print_table(console, [when, *columns, text_column("kind", "event"), text_column("detail")], rows)
        else:
            console.print("No verdict, repair or XID error is on record.")

    show(View({"events": rows}, gpuledger.NodeEvent.__struct_fields__, rows, table), output)


COMMANDS: tuple[Callable[..., None], ...] = (credits, history)
