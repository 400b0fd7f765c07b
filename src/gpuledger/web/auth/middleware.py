"""Every request passes here first: the Host check, limits of size, the path prefix, sign-in and security headers.

A path needs a sign-in unless it is listed here, so a new route is closed from the start. In the same way, it is closed
to those who may see only their own workloads.
"""

import logging
import re
import secrets
import socket
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address
from urllib.parse import urlsplit

import anyio
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpuledger.api.sessions import Person
from gpuledger.core.errors import GpuLedgerError
from gpuledger.ledger.tokens import digest
from gpuledger.model.settings.sections.service import CALLBACK_PATH
from gpuledger.web import limits
from gpuledger.web.auth.access import (
    ANYONE,
    ONLY_OWN_WORKLOADS,
    SESSION_COOKIE,
    VISITOR_COOKIE,
    Caller,
    Via,
    caller_from_proxy,
    caller_of_person,
    caller_of_token,
)
from gpuledger.web.auth.targets import redirect_to_sign_in
from gpuledger.web.responses import error_response, is_for_scripts, respond_to_error
from gpuledger.web.state import AppState
from gpuledger.web.views import Views

_log = logging.getLogger("gpuledger.service")
_PROBES = ("/healthz", "/readyz")
_PUBLIC = (
    "/sign-in",
    "/sign-in/provider",
    CALLBACK_PATH,
    "/sign-out",
    "/snooze",
    "/openapi.json",
    "/api/v1/openapi.json",
)
# All that a caller with the role `user` may ask for.
_FOR_USERS = (
    *("/", "/me", "/workload", "/search", "/api/v1/me", "/api/v1/report", "/api/v1/queue", "/api/v1/waste"),
    *("/api/v1/job", "/api/v1/search", "/api/v1/timelines/workload"),
)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "font-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_WAYS: tuple[Via, Via] = ("token", "cookie")
_BODY_SECONDS = 30
_THREADS_FOR_SIGN_IN = 4


class AccessMiddleware:
    def __init__(self, app: ASGIApp, app_state: AppState, prefix: str, host: str) -> None:
        self._app, self._app_state, self._prefix = app, app_state, prefix
        self._own_names = {"localhost", host.lower(), socket.gethostname().lower()}
        # Sign-in has threads of its own, so that requests which wait for a query hold up no others.
        self._threads = anyio.CapacityLimiter(_THREADS_FOR_SIGN_IN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, has_begun = self._prepare_request(scope), False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                self._add_headers(request, MutableHeaders(scope=message))
            await send(message)

        try:
            if redirect := await self._check_request(request):
                return await redirect(scope, receive, send_with_headers)
            return await self._app(scope, await _read_small_body(request, receive), send_with_headers)
        except (GpuLedgerError, HTTPException) as error:
            response = respond_to_error(request, error)
        except Exception:  # noqa: BLE001 - logged
            _log.exception("%s %r failed.", request.method, request.state.path)
            response = error_response(request, 500, "Something went wrong in the service. Its log says what.")
        if not has_begun:
            await response(scope, receive, send_with_headers)
        return None

    def _prepare_request(self, scope: Scope) -> Request:
        """Fills in the request's state, and takes off the path prefix, which routes never see.

        The prefix is optional, since some proxies take it off themselves.
        """
        if self._prefix and (scope["path"] + "/").startswith(self._prefix + "/"):
            scope["path"] = scope["path"].removeprefix(self._prefix) or "/"
        request, proxy = Request(scope), self._app_state.served.settings.service.proxy
        state, peer = request.state, request.client.host if request.client else ""
        state.prefix, state.path = self._prefix, scope["path"]
        state.caller = state.views = state.csrf_token = None
        state.from_proxy, state.new_visitor = proxy.is_at(peer), None
        forwarded = request.headers if state.from_proxy else {}
        state.address = forwarded.get("x-forwarded-for", "").rpartition(",")[2].strip()[:64] or peer
        state.is_secure = "https" in (scope["scheme"], forwarded.get("x-forwarded-proto"))
        # An ingress in front ends TLS, and need not be named as a proxy for the session's cookie to keep to HTTPS.
        if oidc := self._app_state.served.settings.service.oidc:
            state.is_secure |= oidc.redirect_url.lower().startswith(f"https://{request.headers.get('host')}/")
        return request

    async def _check_request(self, request: Request) -> Response | None:
        """Returns None if the request may go on, or a redirect to the sign-in page.

        Any other request raises an error.
        """
        path, query = request.state.path, request.scope["query_string"].decode("latin-1")
        if path in _PROBES:
            return None
        if len(path) + len(query) > limits.URL_CHARACTERS:
            raise HTTPException(414, f"The address has over {limits.URL_CHARACTERS:,} characters.")
        if sum(len(name) + len(value) for name, value in request.scope["headers"]) > limits.HEADER_BYTES:
            raise HTTPException(431, f"The headers have over {limits.HEADER_BYTES:,} bytes.")
        if "\0" in path or "%00" in query:
            raise HTTPException(400, "The address has a NUL character.")
        if not self._is_own_host(request.headers.get("host", "")) and not (
            path == "/metrics" and _bearer_token(request)
        ):
            raise HTTPException(400, "The service does not answer to this host name. Add it to service.hosts.")
        if path.startswith("/static/"):
            return None
        await anyio.to_thread.run_sync(self._identify, request, limiter=self._threads)
        if path in _PUBLIC:
            return None
        if caller := request.state.caller:
            if caller.role == "user" and path not in _FOR_USERS:
                raise HTTPException(403, ONLY_OWN_WORKLOADS)
            return None
        if is_for_scripts(request):
            raise HTTPException(401, "Sign in: send `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})
        return redirect_to_sign_in(request)

    def _is_own_host(self, header: str) -> bool:
        """Tells whether the Host header is an IP address or one of our names.

        Another website can point a name of its own at this address, but cannot pass for the address itself.
        """
        if not (match := re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d{1,5})?", header.lower())):
            return False
        name = (match[1] or match[2]).removesuffix(".")
        with suppress(ValueError):
            return bool(ip_address(name))
        service = self._app_state.served.settings.service
        if service.oidc and name == urlsplit(service.oidc.redirect_url).hostname:
            return True
        return name in self._own_names or any(fnmatchcase(name, glob.lower()) for glob in service.hosts)

    def _identify(self, request: Request) -> None:
        """Finds out who the caller is, and gives the request its views and its CSRF token."""
        app_state, state = self._app_state, request.state
        secret, session = _bearer_token(request), request.cookies.get(SESSION_COOKIE, "")
        holder = app_state.sessions.holder(session)
        hashes = [digest(secret) if secret else "", holder if isinstance(holder, str) else ""]
        request_state = app_state.begin_request(hashes)
        by_token, by_cookie = (
            Caller("admin (token from the environment)", "admin", (), via)
            if hashed == app_state.hashed_admin_token
            else token and caller_of_token(token, via)
            for hashed, token, via in zip(hashes, request_state.tokens, _WAYS, strict=True)
        )
        oidc = app_state.served.settings.service.oidc
        if isinstance(holder, Person) and oidc and holder.issuer == oidc.issuer:
            by_cookie = caller_of_person(holder.user, {*holder.groups}, oidc, "cookie")
        caller = by_token
        # On any other path, Prometheus' token is as good as a wrong one.
        if state.path == "/metrics" and hashes[0] == app_state.hashed_metrics_token:
            caller = Caller("metrics (token from the environment)", "finance", (), "token")
        # A proxy may pass on a bearer token of its own.
        if not caller and state.from_proxy:
            caller = caller_from_proxy(app_state.served.settings.service.proxy, request.headers)
        if not caller and secret and app_state.requires_sign_in:
            app_state.failed_sign_ins.note(state.address)
            raise HTTPException(401, "The token is wrong, revoked or expired.", {"WWW-Authenticate": "Bearer"})
        state.caller = caller = caller or by_cookie or (None if app_state.requires_sign_in else ANYONE)
        if caller:
            state.views = Views(
                app_state, request_state, caller, fresh="no-cache" in request.headers.get("cache-control", "")
            )
        if caller and caller.via != "open":
            state.csrf_token = app_state.sessions.csrf_token([caller.name, session if caller.via == "cookie" else ""])
        else:
            if not (visitor := request.cookies.get(VISITOR_COOKIE)):
                visitor = state.new_visitor = secrets.token_urlsafe(24)
            state.csrf_token = app_state.sessions.csrf_token([visitor])

    def _add_headers(self, request: Request, headers: MutableHeaders) -> None:
        state = request.state
        headers.update(_HEADERS)
        headers.setdefault("Cache-Control", "no-cache" if state.path.startswith("/static/") else "no-store")
        if state.is_secure:
            headers["Strict-Transport-Security"] = "max-age=31536000"
        if state.views and is_for_scripts(request):
            headers["Gpuledger-Timezone"] = state.views.timezone
        if state.views and state.views.is_stale:
            headers["Gpuledger-Stale"] = "true"
        if state.new_visitor and not is_for_scripts(request):
            flags = f"Path={self._prefix or '/'}; HttpOnly; SameSite=Lax{'; Secure' if state.is_secure else ''}"
            headers.append("Set-Cookie", f"{VISITOR_COOKIE}={state.new_visitor}; {flags}")


def _bearer_token(request: Request) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


async def _read_small_body(request: Request, receive: Receive) -> Receive:
    """Reads the body up to the limit, and returns a function that gives it out again."""
    if request.method in ("GET", "HEAD"):
        return receive
    body, more = b"", True
    with anyio.move_on_after(_BODY_SECONDS):
        while more and len(body) <= limits.BODY_BYTES:
            message = await receive()
            if message["type"] != "http.request":
                break
            body, more = body + message.get("body", b""), message.get("more_body", False)
    if len(body) > limits.BODY_BYTES:
        raise HTTPException(413, f"The body has over {limits.BODY_BYTES:,} bytes.")
    if more:
        raise HTTPException(408, "The body did not arrive whole.")
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return again
