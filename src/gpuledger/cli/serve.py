"""The commands that run the service and manage its tokens."""

import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

import gpuledger
from gpuledger.cli import options
from gpuledger.cli.options import Format, Text
from gpuledger.cli.output import View, show
from gpuledger.core.formatting import printable
from gpuledger.core.process import tune_service

if TYPE_CHECKING:
    from rich.console import Console

    from gpuledger.model.results.service import Token

TOKEN_COLUMNS = (
    "id",
    "name",
    "role",
    "teams",
    "status",
    "created_at",
    "created_by",
    "expires_at",
    "revoked_at",
    "departments",
    "user",
)
Listen = Annotated[
    Text, Option("--listen", metavar="HOST:PORT", help="Listen on this address. [default: 127.0.0.1:8080]")
]
token = Typer(name="token", help="Make, list and revoke the service's tokens.", no_args_is_help=True)


def serve(
    listen: Listen = None,
    path_prefix: Annotated[Text, Option("--path-prefix", metavar="/gpus", help="Serve under this path.")] = None,
    tls_cert: Annotated[
        Path | None, Option("--tls-cert", metavar="FILE", help="Serve HTTPS with this certificate.")
    ] = None,
    tls_key: Annotated[
        Path | None, Option("--tls-key", metavar="FILE", help="Read the certificate's private key from this file.")
    ] = None,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Serve the pages, the API and /metrics, and ingest on a schedule."""
    books = gpuledger.Ledger(ledger, config=config)
    run_service(books, listen=listen, path_prefix=path_prefix, tls_cert=tls_cert, tls_key=tls_key)


def run_service(
    books: "gpuledger.Ledger",
    *,
    listen: Text = None,
    path_prefix: Text = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
) -> None:
    """Runs the service, logging to stderr, until SIGTERM or Ctrl-C."""
    from gpuledger.web import server

    def announce(url: str) -> None:
        print(printable(f"Serving {books.path} at {url}/ (Ctrl-C stops it)"), file=sys.stderr, flush=True)

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gpuledger").setLevel(logging.INFO)
    _import_queries()
    tune_service()
    if not server.serve(
        books, listen=listen, path_prefix=path_prefix, tls_cert=tls_cert, tls_key=tls_key, on_ready=announce
    ):
        # A query cannot be interrupted, and Python cannot end cleanly around one. The ledger is safe against a kill.
        logging.shutdown()
        os._exit(0)


@token.command()
def create(
    team: Annotated[
        list[str] | None,
        Option("--team", metavar="TEAM", help="Let the token see this team's rows and no others. Repeatable."),
    ] = None,
    department: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Let the token see what teams used while under this department. Repeatable."),
    ] = None,
    user: Annotated[
        Text, Option("--user", metavar="NAME", help="Let the token see this user's own workloads and nothing else.")
    ] = None,
    admin: Annotated[
        bool, Option("--admin", help="Let the token see everything, close months and give credits.")
    ] = False,
    finance: Annotated[bool, Option("--finance", help="Let the token see everything and change nothing.")] = False,
    name: Annotated[
        Text, Option("--name", metavar="NAME", help="Name the token's owner, for the list and the log.")
    ] = None,
    expires: Annotated[
        Text,
        Option("--expires", metavar="90d", help="Let the token expire after this length of time, or on this date."),
    ] = None,
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Make a token and print it, this once. From then on the service needs a sign-in."""
    books = gpuledger.Ledger(ledger, config=config)
    # This comes first, so that nothing can fail once there is a token.
    warnings = books._doubts_about_teams(team or ())
    made, secret = books.create_token(
        team=team or (),
        department=department or (),
        user=user,
        admin=admin,
        finance=finance,
        name=name,
        expires=expires,
    )
    document = made.to_dict() | {"token": secret}
    show(View(document, list(document), [_row(made) | {"token": secret}], lambda _: print(secret)), output)
    print(f"Made token {made.id}. Only its hash is kept, so it cannot be shown again.", file=sys.stderr)
    for warning in warnings:
        print(printable(f"warning: {warning}"), file=sys.stderr)


@token.command("list")
def list_tokens(
    output: options.Output = Format.TABLE, ledger: options.LedgerPath = None, config: options.Config = None
) -> None:
    """List the tokens, without their secrets."""
    books = gpuledger.Ledger(ledger, config=config)
    show(_view(books.tokens(), books), output)


@token.command()
def revoke(
    which: Annotated[
        str,
        Argument(metavar="ID", help="Give the token's id from `gpuledger token list`, its name, or the token itself."),
    ],
    output: options.Output = Format.TABLE,
    ledger: options.LedgerPath = None,
    config: options.Config = None,
) -> None:
    """Revoke a token, and so sign out the browsers that used it."""
    books = gpuledger.Ledger(ledger, config=config)
    show(_view([books.revoke_token(which)], books), output)


def _row(one: "Token") -> dict[str, object]:
    return one.to_dict() | {"teams": ", ".join(one.teams) or None, "departments": ", ".join(one.departments) or None}


def _view(listed: "list[Token]", books: "gpuledger.Ledger") -> View:
    rows = [_row(one) for one in listed]

    def table(console: "Console") -> None:
        from gpuledger.cli.tables import Column, print_table, text_column
        from gpuledger.core.formatting import moment

        columns = [
            *(text_column(key) for key in ("id", "name", "role", "teams")),
            *([text_column("departments")] if any(one.departments for one in listed) else []),
            *([text_column("user")] if any(one.user for one in listed) else []),
            text_column("status"),
            Column("created", lambda row: moment(row["created_at"], books.timezone), False, 1),
            Column("expires", lambda row: moment(row["expires_at"], books.timezone) if row["expires_at"] else "never"),
        ]
        if rows:
            print_table(console, columns, rows)
        else:
            console.print("There are no tokens. `gpuledger token create --admin` makes the first.")

    return View({"tokens": [one.to_dict() for one in listed]}, TOKEN_COLUMNS, rows, table)


def _import_queries() -> None:
    """Imports what a command loads only when it needs it. Otherwise threads would race to, and a page would wait."""
    from importlib import import_module
    from pkgutil import walk_packages

    for package in map(import_module, ("gpuledger.analysis", "gpuledger.api.queries")):
        for module in walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
