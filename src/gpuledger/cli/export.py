"""The `export` command."""

import io
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Annotated

from typer import Argument, Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, progress_bar, show
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import printable

_TEXT_KINDS = ("journal", "csv", "focus")


def export(
    kind: Annotated[
        str,
        Argument(
            metavar="KIND",
            help="Choose the kind of export: journal, csv, xlsx, parquet, focus or warehouse.",
            autocompletion=options.completing("journal", "csv", "xlsx", "parquet", "focus", "warehouse"),
        ),
    ],
    months: Annotated[
        list[str] | None,
        Option(
            "--month",
            metavar="2026-11",
            help="Export this month, or a range such as 2026-01..2026-11. Repeatable. [default: every month]",
        ),
    ] = None,
    team: Annotated[options.Text, Option("--team", metavar="TEAM", help="Export only this team's statements.")] = None,
    department: Annotated[
        options.Text, Option("--department", metavar="NAME", help="Export only this department's lines.")
    ] = None,
    view: Annotated[
        options.Text,
        Option(
            "--view",
            metavar="VIEW",
            help="Choose the table for csv and parquet: lines (default), days, teams, months or workloads.",
        ),
    ] = None,
    out: Annotated[
        options.Text,
        Option(
            "--out", metavar="FILE", help="Write to this file. [default: standard output, for journal, csv and focus]"
        ),
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Export statements for finance: a journal, tables, FOCUS or a PostgreSQL warehouse.

    \b
      gpuledger export journal --month 2026-11 --out journal.csv
      gpuledger export xlsx --month 2026-01..2026-11 --out gpus.xlsx
      GPULEDGER_WAREHOUSE_URL=postgresql://etl@db/finance gpuledger export warehouse
    """
    from gpuledger.core.findings import counted

    path = None if out == "-" else out
    piped = path is None and kind in _TEXT_KINDS
    if piped and output == Format.JSON:
        raise InputError(f"The {kind} export is CSV, and --format json is for its summary. Name a file with --out.")
    # The export is held back until the progress bar has gone, since both may be on one terminal.
    stream = io.BytesIO()
    with progress_bar() as progress:
        books = gpuledger.Ledger(ledger, config=config, progress=progress)
        result = books.export(
            kind, stream if piped else path, months=months or (), team=team, department=department, view=view
        )
    sys.stdout.buffer.write(stream.getbuffer())
    sys.stdout.flush()

    span = result.months[0] if len(result.months) == 1 else counted(len(result.months), "month")
    message = printable(f"Wrote {counted(result.rows, 'row')} for {span} to {result.destination or 'standard output'}.")
    row = result.to_dict() | {"months": " ".join(result.months), "open_months": " ".join(result.open_months)}
    columns = ("kind", "destination", "months", "open_months", "rows")
    summary = View(result, columns, [row], lambda console: console.print(message, soft_wrap=True), result.findings)
    with redirect_stdout(sys.stderr) if piped else nullcontext():
        show(summary, Format.TABLE if piped else output)
