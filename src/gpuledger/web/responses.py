"""Makes the responses: JSON as the commands print it, and errors as JSON for scripts or as a page for people."""

import logging
from collections.abc import Mapping

import msgspec
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from gpuledger.core.errors import GpuLedgerError
from gpuledger.web import limits
from gpuledger.web.errors import status_and_message

_log = logging.getLogger("gpuledger.service")
_RETRY_SECONDS = {429: limits.FAILED_SIGN_IN_SECONDS, 503: 10}
_LONGEST_MESSAGE = 2000


class Problem(msgspec.Struct):
    status: int
    message: str


def as_json(document: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status, media_type="application/json")


def is_for_scripts(request: Request) -> bool:
    """Tells whether errors go out as JSON. Someone who follows a link to a file of the API gets pages instead."""
    if "application/xhtml+xml" in request.headers.get("accept", "") and "authorization" not in request.headers:
        return False
    path: str = request.state.path
    return path.startswith("/api/") or path in ("/metrics", "/healthz", "/readyz", "/openapi.json")


def error_response(request: Request, status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    from gpuledger.web import pages

    message = message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
    if is_for_scripts(request):
        response = as_json(Problem(status, message), status)
    else:
        response = pages.error_page(request, status, message)
        response.status_code = status
    response.headers.update(headers or {})
    if status in _RETRY_SECONDS:
        response.headers["Retry-After"] = str(_RETRY_SECONDS[status])
    return response


def respond_to_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(request, error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        messages = (f"`{'.'.join(map(str, one['loc'][1:])) or 'body'}`: {one['msg']}." for one in error.errors())
        return error_response(request, 400, " ".join(messages))
    if isinstance(error, GpuLedgerError) and (known := status_and_message(error)):
        return error_response(request, *known)
    _log.error("%s", error)
    caller = request.state.caller
    message = str(error) if caller and caller.sees_fleet else "The ledger cannot be read. The service's log says why."
    return error_response(request, 503, message)
