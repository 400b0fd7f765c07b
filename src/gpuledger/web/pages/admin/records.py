"""The Log page lists who changed the books, and the Tokens page who can sign in."""

from fastapi import APIRouter, Request, Response

from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import show

router = APIRouter()


@router.get("/log")
def log(request: Request, views: Scoped, action: str = "") -> Response:
    entries = views.log()[::-1]
    return show(
        request,
        views,
        "admin/log.html",
        about=[action or "all"],
        entries=[entry for entry in entries if action in ("", entry.action)],
        action=action,
        actions=sorted({entry.action for entry in entries}),
    )


@router.get("/tokens")
def tokens(request: Request, views: Scoped) -> Response:
    listed = sorted(views.tokens(), key=lambda token: (token.status == "active", token.created_at), reverse=True)
    return show(request, views, "admin/tokens.html", about=["all"], tokens=listed)
