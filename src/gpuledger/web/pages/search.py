"""The Search page lists the teams, users, nodes and workloads whose names contain a text."""

from fastapi import APIRouter, Request, Response

from gpuledger.analysis.usage.search import MOST_NAMES
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import Soon, edges_of, filter_choices, show, show_pending
from gpuledger.web.pages.scope import UsageScope, exactly

router = APIRouter()


@router.get("/search")
def search(request: Request, views: Scoped, soon: Soon, scope: UsageScope, q: str = "") -> Response:
    result, during = None, views.interval(scope.period)
    where, team = scope.where, scope.team
    if views.caller.role == "user":
        # As on the person's own page, the team is only a filter.
        where, team = where | exactly(team=team), None
    if q.strip() and not (result := soon(lambda: views.search(q, scope.period, where=where, team=team))):
        return show_pending(request, views, "Search", during)
    return show(
        request,
        views,
        "search.html",
        result=result,
        period=edges_of(during),
        most_names=MOST_NAMES,
        choices=filter_choices(views, scope.period),
    )
