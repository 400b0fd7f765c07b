"""The routes that sign a browser in, with a token or through the site's OpenID provider, and out again.

What a sign-in through the provider has to remember is in a cookie of its own, so any replica can finish it.
"""

from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

import anyio
from fastapi import APIRouter, Form, Request
from starlette.responses import RedirectResponse, Response

from gpuledger.core.times import SECOND_MS, parse_duration_ms
from gpuledger.ledger.tokens import digest
from gpuledger.model.results.service import NotFound
from gpuledger.model.settings.sections.service import CALLBACK_PATH, Oidc
from gpuledger.web import limits
from gpuledger.web.auth.access import NO_ACCESS, SESSION_COOKIE, caller_of_person
from gpuledger.web.auth.oidc import Attempt, Provider, SignInFailed
from gpuledger.web.auth.targets import is_download, local_target
from gpuledger.web.dependencies import is_own_form
from gpuledger.web.pages.rendering import render
from gpuledger.web.state import AppState

router = APIRouter(include_in_schema=False)

# The cookie's name ends in the attempt's state, so that two tabs can sign in at once.
_ATTEMPT_COOKIE = "gpuledger_attempt_"
_ATTEMPT_SECONDS = 600
# A browser drops a cookie of over 4,096 bytes.
_LONGEST_ATTEMPT = 3800
_OUT_OF_DATE = "That form was out of date, or was not from this service. Try again here."


@router.get("/sign-in")
def sign_in_form(request: Request, next: str = "", signed_out: bool = False) -> Response:
    # By now the browser may have signed in through a proxy, or in another tab.
    if request.state.caller and (next or request.state.caller.via == "open"):
        return _go_on(request, next)
    provider_sign_out = None
    if signed_out and _app_state(request).served.settings.service.oidc:
        with suppress(SignInFailed):
            provider_sign_out = _provider(request)[1].sign_out_url()
    return _sign_in_page(request, next, signed_out=signed_out, provider_sign_out=provider_sign_out)


@router.post("/sign-in")
def sign_in(request: Request, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "") -> Response:
    if not anyio.from_thread.run(is_own_form, request):
        return _sign_in_page(request, next, _OUT_OF_DATE, 403)
    app_state, hashed = _app_state(request), digest(token.strip())
    if hashed != app_state.hashed_admin_token and not app_state.begin_request([hashed]).tokens[0]:
        app_state.failed_sign_ins.note(request.state.address)
        return _sign_in_page(request, next, "That token is wrong, revoked or expired.", 401)
    return _enter(request, app_state.sessions.begin(hashed), limits.SESSION_SECONDS, next)


@router.get("/sign-in/provider")
def go_to_provider(request: Request, next: str = "") -> Response:
    try:
        address, attempt = _provider(request)[1].begin()
    except SignInFailed as error:
        return _sign_in_page(request, next, str(error), 502)
    secrets = urlencode({"nonce": attempt.nonce, "verifier": attempt.code_verifier})
    kept = f"{secrets}&{urlencode({'next': local_target(request, next)})}"
    response = RedirectResponse(address, 303)
    value = kept if len(kept) <= _LONGEST_ATTEMPT else secrets
    response.set_cookie(_ATTEMPT_COOKIE + attempt.state, value, _ATTEMPT_SECONDS, **_cookie_flags(request))
    return response


@router.get(CALLBACK_PATH)
def return_from_provider(request: Request, state: str = "", code: str = "", error: str = "") -> Response:
    settings, provider = _provider(request)
    kept = dict(parse_qsl(request.cookies.get(_ATTEMPT_COOKIE + state, "")))
    if not (state.isalnum() and kept.get("nonce") and kept.get("verifier")):
        return _sign_in_page(request, "", "That sign-in took too long, or began in another browser. Try again.", 400)
    target = kept.get("next", "")
    try:
        if error or not code:
            raise SignInFailed(f"The provider did not sign you in ({error[:60] or 'it sent no code'}).")
        person = provider.finish(Attempt(state, kept["nonce"], kept["verifier"]), code)
        if not caller_of_person(person.user, {*person.groups}, settings, "cookie"):
            raise SignInFailed(NO_ACCESS.format(user=person.user))
        seconds = parse_duration_ms(settings.session) // SECOND_MS
        response = _enter(request, _app_state(request).sessions.begin(person, seconds), seconds, target)
    except SignInFailed as failure:
        response = _sign_in_page(request, target, str(failure), 403)
    response.delete_cookie(_ATTEMPT_COOKIE + state, **_cookie_flags(request))
    return response


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    if request.state.caller and not anyio.from_thread.run(is_own_form, request):
        return _sign_in_page(request, "", "That form was out of date. To sign out, use the button on this page.", 403)
    _app_state(request).sessions.end(request.cookies.get(SESSION_COOKIE, ""))
    response = RedirectResponse(f"{request.state.prefix}/sign-in?signed_out=1", 303)
    if request.state.caller:
        response.delete_cookie(SESSION_COOKIE, **_cookie_flags(request))
    return response


def _enter(request: Request, session: str, seconds: int, target: str) -> Response:
    """Gives the browser a new session in place of any that it had, and sends it on to its target."""
    _app_state(request).sessions.end(request.cookies.get(SESSION_COOKIE, ""))
    response = _go_on(request, target)
    response.set_cookie(SESSION_COOKIE, session, seconds, **_cookie_flags(request))
    return response


def _go_on(request: Request, target: str) -> Response:
    if not is_download(request, target := local_target(request, target)):
        return RedirectResponse(target, 303)
    response = render(request, "signed_in.html", {"target": target, "reader": None})
    response.headers["Refresh"] = f"0; url={target}"
    return response


def _sign_in_page(request: Request, target: str, message: str = "", status: int = 200, **more: object) -> Response:
    oidc = _app_state(request).served.settings.service.oidc
    values = {"message": message, "next": local_target(request, target), "account": oidc and oidc.name}
    return render(request, "sign_in.html", {"signed_out": False, "failed": True} | values | more, status)


def _app_state(request: Request) -> AppState:
    app_state: AppState = request.app.state.app_state
    return app_state


def _provider(request: Request) -> tuple[Oidc, Provider]:
    served = _app_state(request).served
    if not (settings := served.settings.service.oidc) or not served.settings_file:
        raise NotFound("This service has no provider to sign in with. Sign in with a token.")
    return settings, Provider(settings, served.settings_file.parent)


def _cookie_flags(request: Request) -> dict[str, Any]:
    return {"path": request.state.prefix or "/", "secure": request.state.is_secure, "httponly": True, "samesite": "lax"}
