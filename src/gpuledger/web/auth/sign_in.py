"""The routes that sign a browser in with a token, and out again."""

import re
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Depends, Form, Request
from starlette.responses import RedirectResponse, Response

from gpuledger.ledger.tokens import digest
from gpuledger.web import limits, pages
from gpuledger.web.auth.access import SESSION_COOKIE
from gpuledger.web.dependencies import require_csrf
from gpuledger.web.state import AppState

router = APIRouter(include_in_schema=False)


@router.get("/sign-in")
def sign_in_form(request: Request, next: str = "") -> Response:
    if request.state.caller and request.state.caller.via == "open":
        return RedirectResponse(_local_target(request, next), 303)
    return pages.sign_in_page(request, request.state.csrf_token, None, _local_target(request, next))


@router.post("/sign-in", dependencies=[Depends(require_csrf)])
def sign_in(request: Request, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "") -> Response:
    app_state: AppState = request.app.state.app_state
    hashed = digest(token.strip())
    if hashed != app_state.hashed_admin_token and not app_state.begin_request([hashed]).tokens[0]:
        app_state.failed_sign_ins.note(request.state.address)
        message = "That token is wrong, revoked or expired."
        page = pages.sign_in_page(request, request.state.csrf_token, message, _local_target(request, next))
        page.status_code = 401
        return page
    app_state.sessions.end(request.cookies.get(SESSION_COOKIE, ""))
    response = RedirectResponse(_local_target(request, next), 303)
    response.set_cookie(
        SESSION_COOKIE, app_state.sessions.begin(hashed), limits.SESSION_SECONDS, **_cookie_flags(request)
    )
    return response


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    if request.state.caller:
        await require_csrf(request)
    await anyio.to_thread.run_sync(request.app.state.app_state.sessions.end, request.cookies.get(SESSION_COOKIE, ""))
    response = RedirectResponse(f"{request.state.prefix}/sign-in", 303)
    if request.state.caller:
        response.delete_cookie(SESSION_COOKIE, **_cookie_flags(request))
    return response


def _cookie_flags(request: Request) -> dict[str, Any]:
    return {"path": request.state.prefix or "/", "secure": request.state.is_secure, "httponly": True, "samesite": "lax"}


def _local_target(request: Request, target: str) -> str:
    """Returns the target if it is a page of this service, or else the home page.

    So a link to the sign-in cannot lead elsewhere.
    """
    home = f"{request.state.prefix}/"
    return target if target.startswith(home) and re.fullmatch(r"/(?!/)[!-\[\]-~]*", target) else home
