"""The options that several commands share."""

import os
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from gpuledger.core.errors import InputError
from gpuledger.core.period import Period

SERVICE_VARIABLE = "GPULEDGER_SERVICE"
NEEDS_LEDGER = "A service cannot be asked to do this, so run it where the ledger is, with --ledger."


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def completing(*words: str) -> Callable[[str], list[str]]:
    """Returns a shell completer of these words. In a list such as `team,da`, it completes the last item."""

    def complete(incomplete: str) -> list[str]:
        before, comma, last = incomplete.rpartition(",")
        return [before + comma + word for word in words if word.startswith(last)]

    return complete


def _refuse_to_ignore_service(context: Context, ledger: str | None) -> str | None:
    """Keeps a command that no service can answer from using a local ledger, when the user means the service's."""
    can_ask_service = any(parameter.name == "service" for parameter in context.command.params)
    if not ledger and os.environ.get(SERVICE_VARIABLE) and not can_ask_service and not context.resilient_parsing:
        raise InputError(NEEDS_LEDGER.replace("A service", f"The service in ${SERVICE_VARIABLE}"))
    return ledger


Text = str | None
File = Path | None

LedgerPath = Annotated[
    Text,
    Option(
        "--ledger",
        metavar="PLACE",
        help="Use the ledger in this folder, or at this postgresql:// URL. "
        "[default: $GPULEDGER_LEDGER, or your data folder]",
        callback=_refuse_to_ignore_service,
    ),
]
Service = Annotated[
    Text,
    Option(
        "--service",
        metavar="URL",
        help=f"Ask the service at this address, with the token in $GPULEDGER_TOKEN. [default: ${SERVICE_VARIABLE}]",
    ),
]
Config = Annotated[
    File,
    Option(
        "--config",
        metavar="FILE",
        help="Read the settings from this file. [default: $GPULEDGER_CONFIG, ./gpuledger.toml, or the ledger's own]",
    ),
]
# A command that needs no ledger or settings still takes --ledger and --config, so that a script can pass them to every
# command.
UnusedPath = Annotated[File, Option(hidden=True)]
Output = Annotated[Format, Option("--format", case_sensitive=False, help="Print the result in this format.")]
AllFindings = Annotated[bool, Option("--all-findings", help="Show every finding, not only the most serious.")]

Month = Annotated[Text, Option("--month", metavar="2026-11", help="Cover this calendar month.")]
Last = Annotated[
    Text, Option("--last", metavar="7d", help="Cover this length of time, up to the end of the hour now running.")
]
From = Annotated[
    Text,
    Option("--from", metavar="TIME", help="Start at this date in the settings' time zone, or at this RFC 3339 time."),
]
To = Annotated[Text, Option("--to", metavar="TIME", help="End at this date or time, which is not included.")]

Where = Annotated[
    list[str] | None,
    Option("--where", metavar="KEY=GLOB", help="Keep only what matches. KEY!=GLOB leaves it out instead. Repeatable."),
]
Team = Annotated[Text, Option("--team", metavar="TEAM", help="Show only this team.")]
Model = Annotated[
    Text,
    Option(
        "--model",
        metavar="MODEL",
        help="Bill by held, active, effective or blend hours. [default: the settings', or held]",
        autocompletion=completing("held", "active", "effective", "blend"),
    ),
]
Rate = Annotated[
    Text, Option("--rate", metavar="PRICE", help="Use this one price for a GPU-hour, in place of the settings' rates.")
]


def period_of(month: Text, last: Text, start: Text, end: Text) -> Period | None:
    given = any(value is not None for value in (month, last, start, end))
    return Period(month=month, last=last, start=start, end=end) if given else None
