"""The page for an error. It needs no sign-in, and so shows nothing of the ledger."""

from http import HTTPStatus

from fastapi import Request
from fastapi.responses import HTMLResponse

from gpuledger.web.pages.rendering import render

_HEADLINES = {
    400: "That request cannot be answered",
    403: "This is not open to you",
    404: "Nothing here",
    503: "The ledger cannot be read just now",
}


def error_page(request: Request, status: int, message: str) -> HTMLResponse:
    headline = _HEADLINES.get(status) or HTTPStatus(status).phrase
    return render(request, "error.html", {"code": status, "headline": headline, "message": message}, status)
