"""Stands in for a `Ledger`, by asking a service's API. It loads none of the libraries that read a ledger."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import httpx
import msgspec

import gpuledger
from gpuledger.cli.options import NEEDS_LEDGER
from gpuledger.cli.service.routes import ROUTES, Route
from gpuledger.core.connection import Connection
from gpuledger.core.errors import InputError, SourceError
from gpuledger.core.period import Period, parse_month
from gpuledger.sources.credentials import is_loopback, tls_context_for
from gpuledger.web import limits

TOKEN_VARIABLE = "GPULEDGER_TOKEN"
_CONNECT_SECONDS = 10
# The service gives up on a query first, and says so.
_READ_SECONDS = limits.ANSWER_SECONDS + 30


class ServiceLedger:
    """Has the calls in `ROUTES`, which return what those of `Ledger` return."""

    def __init__(self, address: str) -> None:
        self._url, self._timezone = _parse_address(address), ""
        # An answer from before the newest ingest will not do, and neither will one that ignores an option.
        self._headers = {"Cache-Control": "no-cache", "Prefer": "handling=strict"}
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            if not (token.isascii() and token.isprintable()):
                raise InputError(f"${TOKEN_VARIABLE} has a line break or another character that no token has.")
            self._headers["Authorization"] = f"Bearer {token}"

    @property
    def timezone(self) -> str:
        if not self._timezone:
            self._get("me", {})
        return self._timezone

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in ROUTES:
            raise InputError(NEEDS_LEDGER)
        return partial(self._call, ROUTES[name])

    def _call(self, route: Route, *positional: Any, **named: Any) -> Any:
        arguments = dict(zip(route.positional[: len(positional)], positional, strict=True)) | named
        parameters = _as_parameters(arguments, route.renamed)
        path = route.path.format(month=parse_month(parameters.pop("month"))) if "{" in route.path else route.path
        document = self._get_pages(path, parameters, route.paged) if route.paged else self._get(path, parameters)[0]
        shape = getattr(gpuledger, route.result)
        if route.is_list:
            document, shape = document[route.paged], list[shape]  # type: ignore[valid-type]
        try:
            result = msgspec.convert(document, shape)
        except msgspec.ValidationError as error:
            raise SourceError(
                f"The answer of {self._url} cannot be read ({error}). Install its release here."
            ) from None
        _restore_rows(result, document)
        return result

    def _get_pages(self, path: str, parameters: dict[str, Any], field: str) -> Any:
        """Returns the last page, with the rows of all pages in `field`."""
        wanted, totals = parameters.pop("limit", None), None
        rows: list[Any] = []
        while True:
            size = limits.PAGE_ROWS if wanted is None else min(wanted - len(rows), limits.PAGE_ROWS)
            page, has_more = self._get(path, parameters | {"limit": size, "offset": len(rows)})
            if rows and page.get("totals") != totals:
                raise SourceError("The service took in new data while it was sending the rows. Ask again.")
            if not has_more or len(rows) + size == wanted:
                return page | {field: rows + page[field]}
            # A page of waste ends in the notes on the whole report, which are wanted only once.
            rows, totals = rows + page[field][:size], page.get("totals")

    def _get(self, path: str, parameters: Mapping[str, Any]) -> tuple[Any, bool]:
        """Returns the answer's JSON, and whether there is another page."""
        try:
            reply = httpx.get(
                f"{self._url}/api/v1/{path}",
                params=parameters,
                headers=self._headers,
                timeout=httpx.Timeout(_READ_SECONDS, connect=_CONNECT_SECONDS),
                verify=tls_context_for(Connection(), self._url.startswith("https:")),
                trust_env=not is_loopback(httpx.URL(self._url).host),
            )
        except httpx.HTTPError as error:
            raise SourceError(f"Cannot ask the service at {self._url}: {str(error).rstrip('.')}.") from None
        except (httpx.InvalidURL, UnicodeError):
            raise InputError("An option is too long for a service, or is not UTF-8 text.") from None
        if reply.status_code != 200 or "Gpuledger-Timezone" not in reply.headers:
            raise self._error_in(reply, parameters)
        self._timezone = reply.headers["Gpuledger-Timezone"]
        return msgspec.json.decode(reply.content), "next" in reply.links

    def _error_in(self, reply: httpx.Response, parameters: Mapping[str, Any]) -> Exception:
        try:
            message = msgspec.json.decode(reply.content, type=_Problem).message
        except msgspec.DecodeError:
            return SourceError(
                f"{self._url} answers with status {reply.status_code}, and not as a gpuledger service of this release "
                "does. Check the address with its path prefix, and that a proxy lets tokens through to /api/."
            )
        if reply.status_code == 401:
            cause = "is wrong, revoked or expired" if "Authorization" in self._headers else "is not set"
            return InputError(f"The service at {self._url} needs a token, and ${TOKEN_VARIABLE} {cause}.")
        flags = {f"`{name}`": f"--{name.replace('_', '-')}" for name in parameters}
        message = re.sub(r"`\w+`", lambda quoted: flags.get(quoted[0], quoted[0]), message)
        return InputError(message) if reply.is_client_error else SourceError(message)


class _Problem(msgspec.Struct):
    status: int
    message: str


def _parse_address(address: str) -> str:
    """Returns the address without a final slash. The error does not quote it, since it may hold a password."""
    try:
        url = httpx.URL(address.strip())
        if url.scheme in ("http", "https") and url.host and not re.search("[@?#]", address):
            return str(url).rstrip("/")
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise InputError(
        f"Write the service's address as https://gpus.example.org, and put the token in ${TOKEN_VARIABLE}."
    )


def _as_parameters(arguments: dict[str, Any], renamed: Mapping[str, str]) -> dict[str, Any]:
    """Returns the arguments that were given, with a period as its four parameters."""
    period: Period | None = arguments.pop("period", None)
    if period:
        arguments |= {"month": period.month, "last": period.last, "from": period.start, "to": period.end}
    # To the service an empty text is the same as none, so that a script's unset variable would ask for everything.
    if empty := [name for name, value in arguments.items() if value == ""]:
        raise InputError(f"The {empty[0].replace('_', ' ')} that you gave is empty.")
    given = {name: value for name, value in arguments.items() if value is not False and value not in (None, (), [])}
    return {renamed.get(name, name): value for name, value in given.items()}


def _restore_rows(result: Any, document: Any) -> None:
    """Gives each row its keys in their own order, among them those that its type cannot name, such as `label:app`."""
    if isinstance(result, msgspec.Struct):
        for name, key in zip(result.__struct_fields__, result.__struct_encode_fields__, strict=True):
            if isinstance(document.get(key), list | dict):
                _restore_rows(getattr(result, name), document[key])
    elif isinstance(result, list | tuple):
        for item, sent in zip(result, document, strict=True):
            _restore_rows(item, sent)
    elif isinstance(result, dict):
        row = document | result
        result.clear()
        result.update(row)
        for key, sent in document.items():
            if isinstance(sent, list | dict):
                _restore_rows(result[key], sent)
