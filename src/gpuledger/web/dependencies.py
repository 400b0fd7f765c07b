"""The dependencies that routes and pages ask FastAPI for: the caller's views, the period, and the CSRF check."""

import hmac
from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.dependencies.utils import get_flat_params

from gpuledger.core.errors import InputError
from gpuledger.core.period import Period
from gpuledger.web.errors import Forbidden
from gpuledger.web.views import Views

CSRF_HEADER = "X-CSRF-Token"


async def _views(request: Request) -> Views:
    views: Views | None = request.state.views
    if views is None:
        raise Forbidden("Sign in first.")
    return views


async def _period(
    start: Annotated[
        str | None,
        Query(alias="from", description="A date in the settings' zone, or an RFC 3339 time.", examples=["2026-11-01"]),
    ] = None,
    end: Annotated[str | None, Query(alias="to", description="The end, which is not included.")] = None,
    month: Annotated[str | None, Query(description="A calendar month, such as 2026-11.")] = None,
    last: Annotated[str | None, Query(description="A length such as 7d, to the end of the hour now running.")] = None,
) -> Period | None:
    return read_period(start, end, month, last)


def read_period(start: str | None, end: str | None, month: str | None, last: str | None) -> Period | None:
    # A "+" that was not escaped arrives as a space.
    start, end = (text[:11] + text[11:].strip().replace(" ", "+") if text else None for text in (start, end))
    return (
        Period(month=month or None, last=last or None, start=start, end=end) if any((start, end, month, last)) else None
    )


async def refuse_unknown_parameters(request: Request) -> None:
    """Refuses a parameter that the route would ignore, if the client sends `Prefer: handling=strict` (RFC 7240)."""
    if "handling=strict" in request.headers.get("prefer", ""):
        known = {parameter.alias for parameter in get_flat_params(request.scope["route"].dependant)}
        if unknown := [name for name in request.query_params if name not in known]:
            raise InputError(f"The service cannot answer with `{unknown[0]}`, which needs the ledger itself.")


async def is_own_form(request: Request) -> bool:
    """Tells whether a request that changes something is surely not sent by another website.

    A browser sends cookies and passes the proxy by itself, but never adds a bearer token. The CSRF token in an older
    tab is that of an earlier session, so the browser's own word on where the request comes from counts too.
    """
    if request.state.caller and request.state.caller.via == "token":
        return True
    # Over plain HTTP, browsers give only the origin.
    own_origin = f"{'https' if request.state.is_secure else 'http'}://{request.headers.get('host')}"
    site = request.headers.get("sec-fetch-site")
    if site == "same-origin" or (site is None and request.headers.get("origin") == own_origin):
        return True
    given = request.headers.get(CSRF_HEADER) or (await request.form()).get("csrf_token")
    return hmac.compare_digest(str(given).encode(errors="replace"), request.state.csrf_token.encode())


async def require_csrf(request: Request) -> None:
    if not await is_own_form(request):
        raise Forbidden("This form is out of date, or is not from this service. Load the page again.")


Scoped = Annotated[Views, Depends(_views)]
ChosenPeriod = Annotated[Period | None, Depends(_period)]
