"""Works out where a browser goes after it has signed in. That is always a page of this service."""

import re
from urllib.parse import parse_qs, quote, urlencode, urlsplit

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response


def local_target(request: Request, target: str) -> str:
    """Returns the target if it is a page of this service, or else the home page.

    So a link to the sign-in cannot lead elsewhere.
    """
    home = f"{request.state.prefix}/"
    is_local = target.startswith(home) and re.fullmatch(r"/(?!/)[!-\[\]-~]*", target)
    return target if is_local and not target.startswith((f"{home}sign-in", f"{home}sign-out")) else home


def redirect_to_sign_in(request: Request) -> Response:
    """Sends a browser to the sign-in page, and from there back to what it asked for.

    A form that was sent is not sent again, since someone else may sign in. The browser goes back to the form's page.
    """
    if request.method == "GET":
        path, query = request.state.prefix + quote(request.state.path), request.scope["query_string"].decode("latin-1")
        target = f"{path}?{query}" if query else path
    else:
        target = re.sub(r"^https?://[^/]*", "", request.headers.get("referer", ""))
    return RedirectResponse(f"{request.state.prefix}/sign-in?{urlencode({'next': target})}", 303)


def is_download(request: Request, target: str) -> bool:
    """Tells whether a local target is a file. A browser that is redirected to a file goes on showing its last page."""
    parts = urlsplit(target)
    return parts.path.startswith(f"{request.state.prefix}/api/") or "download" in parse_qs(parts.query)
