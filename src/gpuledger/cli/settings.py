"""The commands that write, check and apply the settings."""

import os
import sys
from decimal import Decimal
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format
from gpuledger.cli.output import View, progress_bar, show
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import printable

if TYPE_CHECKING:
    from rich.console import Console

    from gpuledger.model.results.settings import SettingsChange, SettingsCheck

_MOST_ROWS_SHOWN = 50
_WIDEST_RULE = 56


def init(
    out: Annotated[Path, Option(metavar="FILE", help="Write to this file, or print the settings if it is -.")] = Path(
        "gpuledger.toml"
    ),
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Write a commented settings file from what the ledger holds.

    It never overwrites a file, and as written it changes no bill.
    """
    exists = InputError(f"{out} exists, and was left as it is. Name another file with --out, or print with --out -.")
    if str(out) != "-" and os.path.lexists(out):
        raise exists
    if (named := config or os.environ.get("GPULEDGER_CONFIG")) and Path(named).resolve() == out.resolve():
        # The file that is about to be written cannot be read yet.
        config = None
        os.environ.pop("GPULEDGER_CONFIG", None)
    with progress_bar() as progress:
        content = gpuledger.Ledger(ledger, config=config, progress=progress).draft_settings().encode()
    if str(out) == "-":
        sys.stdout.buffer.write(content)
        return
    try:
        file = out.open("xb")
    except FileExistsError:
        raise exists from None
    try:
        with file:
            file.write(content)
    except OSError:
        # Half of the settings would still be valid, and give other bills.
        out.unlink()
        raise
    message = f"Wrote {printable(str(out))}. Put your prices in, run `gpuledger check`, and then `gpuledger apply`."
    written = {"file": str(out)}
    show(View(written, ["file"], [written], lambda console: console.print(message, soft_wrap=True)), output)


def check(
    file: Annotated[
        Path | None,
        Argument(metavar="[FILE]", help="Read the settings from this file, as --config does.", show_default=False),
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """List the mistakes in the settings, and what each rule matches in the ledger.

    Exits with 1 if there is an error. Nothing is stored.
    """
    from gpuledger.api.setup import check_settings
    from gpuledger.model.results.settings import RuleUse

    with progress_bar() as progress:
        result = check_settings(file or config, ledger=ledger, progress=progress)
    rows = result.to_dict()["rows"]
    show(View(result, RuleUse.__struct_fields__, rows, lambda to: _print(to, result, rows), result.findings), output)
    if not result.ok:
        raise Exit(1)


def apply(
    file: Annotated[
        Path | None,
        Argument(metavar="[FILE]", help="Read the settings from this file, as --config does.", show_default=False),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would change, and store nothing.")] = False,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Make a file's settings the ledger's own, and show what that changes.

    It also upgrades a ledger that an earlier release made.
    """
    from gpuledger.model.results.settings import BillChange

    with progress_bar() as progress:
        result = gpuledger.Ledger(ledger, config=file or config, progress=progress).apply(dry_run=dry_run)
    rows = result.to_dict()["rows"]
    show(
        View(result, BillChange.__struct_fields__, rows, lambda to: _print_change(to, result), result.findings), output
    )


def _print_change(console: "Console", result: "SettingsChange") -> None:
    from msgspec.structs import asdict

    from gpuledger.cli.tables import Column, print_table, text_column
    from gpuledger.core.formatting import money

    def amounts(key: str, currency: str) -> Column:
        return Column(key, lambda row: "-" if row[key] is None else money(row[key], currency))

    for change in result.changes[:_MOST_ROWS_SHOWN]:
        console.print(printable(change), soft_wrap=True)
    if len(result.changes) > _MOST_ROWS_SHOWN:
        console.print(f"and {len(result.changes) - _MOST_ROWS_SHOWN:,} more; --format json has them all", style="dim")
    if result.rows:
        columns = [text_column("month"), text_column("status"), text_column("team")]
        columns += [amounts("before", result.currency_before), amounts("after", result.currency)]
        columns += [amounts("difference", result.currency)]
        # The newest months are those that someone is about to be billed for.
        rows = [asdict(row) for row in result.rows[-_MOST_ROWS_SHOWN:]]
        console.print()
        if len(result.rows) > len(rows):
            console.print(f"{len(result.rows) - len(rows):,} earlier rows; --format csv has them all", style="dim")
        print_table(console, columns, rows)
        console.print()
    console.print(printable(_describe_outcome(result)), style="bold", soft_wrap=True)


def _describe_outcome(result: "SettingsChange") -> str:
    from gpuledger.core.findings import counted
    from gpuledger.core.formatting import money

    differences = [row.difference for row in result.rows if row.difference is not None]
    effect = f"{counted(len(result.changes), 'change')}, to {counted(len(result.rows), 'bill')}"
    if differences:
        effect += f", net {money(sum(differences, Decimal()), result.currency)}"
    if not result.changes:
        effect = "no setting changes"
    if not result.applied:
        return f"{result.file or 'No settings file'}: {effect}. This was a dry run, and nothing was stored."
    return f"Applied {result.file}: {effect}." if result.file else "There is no settings file to apply."


def _print(console: "Console", result: "SettingsCheck", rows: list[dict[str, Any]]) -> None:
    from gpuledger.cli.tables import Column, number_column, print_table, text_column
    from gpuledger.core.findings import counted

    for section, group in groupby(rows, lambda row: row["section"]):
        own = list(group)
        columns = [
            text_column("rule", section.replace("_", " ")),
            Column("says", lambda row: _shorten(printable(row["says"])), numeric=False, drop_rank=1),
            text_column("matched", "GPU model" if section in ("rate", "pool", "asset", "cloud_node") else "team"),
            number_column("unused hours" if section == "reservation" else "held hours", "gpu_hours"),
        ]
        print_table(console, columns, own[:_MOST_ROWS_SHOWN])
        if len(own) > _MOST_ROWS_SHOWN:
            console.print(f"and {len(own) - _MOST_ROWS_SHOWN:,} more; --format csv has them all", style="dim")
        console.print()
    errors, warnings = (sum(one.severity == level for one in result.findings) for level in ("error", "warning"))
    name = printable(result.file or "No settings file; the ledger's own settings")
    console.print(f"{name}: {counted(errors, 'error')}, {counted(warnings, 'warning')}.", style="bold", soft_wrap=True)


def _shorten(text: str) -> str:
    """Shortens a rule's text in the middle, since its end says what the rule gives."""
    return text if len(text) <= _WIDEST_RULE else f"{text[: _WIDEST_RULE - 23]}...{text[-20:]}"
