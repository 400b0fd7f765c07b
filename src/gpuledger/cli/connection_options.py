"""The one set of options with which a command reaches a Prometheus-compatible server."""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, cast

from typer import Option

from gpuledger.cli.options import File, Text
from gpuledger.core.connection import Cloud, Connection
from gpuledger.core.errors import InputError

Command = Callable[..., None]

TokenFile = Annotated[
    File,
    Option(
        "--bearer-token-file",
        metavar="FILE",
        help="Read a bearer token from this file, or set $GPULEDGER_BEARER_TOKEN.",
    ),
]
User = Annotated[Text, Option("--user", metavar="NAME", help="Sign in as this user, with basic auth.")]
PasswordFile = Annotated[
    File,
    Option(
        "--password-file", metavar="FILE", help="Read the user's password from this file, or set $GPULEDGER_PASSWORD."
    ),
]
CloudName = Annotated[
    Text,
    Option(
        "--cloud",
        metavar="NAME",
        help="Sign in with this machine's identity at aws, google or azure. [default: told by the address]",
    ),
]
CaFile = Annotated[File, Option("--ca-file", metavar="FILE", help="Trust the private CA that has this certificate.")]
CertFile = Annotated[File, Option("--cert-file", metavar="FILE", help="Present this client certificate.")]
KeyFile = Annotated[
    File, Option("--key-file", metavar="FILE", help="Read the client certificate's private key from this file.")
]
Tenant = Annotated[
    Text, Option("--tenant", metavar="ID", help="Send this tenant as X-Scope-OrgID, for Mimir and Cortex.")
]
Headers = Annotated[
    list[str] | None, Option("--header", metavar="NAME:VALUE", help="Send this HTTP header too. Repeatable.")
]
Selector = Annotated[
    Text,
    Option(
        "--selector", metavar="MATCHERS", help="""Add these label matchers to every query, such as 'cluster="prod"'."""
    ),
]
Timeout = Annotated[
    float, Option("--timeout", metavar="SECONDS", min=0.01, max=86400, help="Wait this long for each request.")
]
Retries = Annotated[
    int, Option("--retries", metavar="N", min=0, max=100, help="Retry a failed request this many times, with backoff.")
]
Compress = Annotated[
    bool | None,
    Option("--compress/--no-compress", show_default=False, help="Ask for gzip. [default: unless the server is local]"),
]
NoRemoteRead = Annotated[
    bool, Option("--no-remote-read", help="Read samples through the query API, even if the server has remote read.")
]


def with_connection_options(*, timeout_seconds: int, retries: int) -> Callable[[Command], Command]:
    """Gives a command the connection options, with these defaults, in place of its keyword `connection`."""
    defaults = {"timeout_seconds": timeout_seconds, "retries": retries, "no_remote_read": False}
    options = {
        name: option.replace(default=defaults.get(name))
        for name, option in inspect.signature(_build_connection).parameters.items()
    }

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in options}
            command(**arguments, connection=_build_connection(**given))

        # Typer makes a command's options from its signature, and has no way to share a group of them.
        parameters: list[inspect.Parameter] = []
        for name, parameter in inspect.signature(command).parameters.items():
            parameters += options.values() if name == "connection" else [parameter]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return run

    return decorate


def _build_connection(
    *,
    token_file: TokenFile,
    user: User,
    password_file: PasswordFile,
    cloud: CloudName,
    ca_file: CaFile,
    cert_file: CertFile,
    key_file: KeyFile,
    tenant: Tenant,
    headers: Headers,
    selector: Selector,
    timeout_seconds: Timeout,
    retries: Retries,
    compress: Compress,
    no_remote_read: NoRemoteRead,
) -> Connection:
    if token_file and user:
        raise InputError("Give --bearer-token-file or --user, not both.")
    split_headers = [header.partition(":") for header in headers or ()]
    if not all(colon for _, colon, _ in split_headers):
        raise InputError("A --header has no colon. Write it as 'Name: value'.")
    return Connection(
        bearer_token=_read_secret(token_file, "GPULEDGER_BEARER_TOKEN"),
        username=user,
        password=_read_secret(password_file, "GPULEDGER_PASSWORD"),
        cloud=cast(Cloud | None, cloud),
        ca_file=ca_file,
        cert_file=cert_file,
        key_file=key_file,
        tenant=tenant,
        headers={name.strip(): value.strip() for name, _, value in split_headers},
        selector=selector,
        timeout_seconds=timeout_seconds,
        retries=retries,
        compress=compress,
        remote_read=not no_remote_read,
    )


def _read_secret(path: File, variable: str) -> Text:
    """Reads a secret from a file or the environment. A flag's value would show in the list of processes."""
    if path is None:
        return os.environ.get(variable)
    try:
        return path.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save the secret alone in it, as UTF-8.") from None
