"""The page of a person's own workloads, with the advice that the waste checks have for them."""

from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from gpuledger.model.keys import PAGE_CHOICES
from gpuledger.model.results.service import TooLarge
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import Soon, filter_choices, show, show_pending
from gpuledger.web.pages.links import Links
from gpuledger.web.pages.scope import WasteScope, exactly
from gpuledger.web.pages.waste import CHECK_TITLES
from gpuledger.web.tables import Column
from gpuledger.web.tables.usage_columns import MEASURES, key_column
from gpuledger.web.views.base import ALL_ROWS

router = APIRouter()

_COLUMNS = [
    key_column("workload"),
    key_column("team", spare=True),
    *map(Column, ("cluster", "namespace", "job_name")),
    *MEASURES,
]


@router.get("/me")
def own_work(request: Request, views: Scoped, soon: Soon, scope: WasteScope) -> Response:
    if not views.caller.user:
        return RedirectResponse(Links(request).to("/"), 303)
    views = request.state.views = views.personal()
    # The team is only a filter here, since the scope may name one for which this person has run nothing.
    where = scope.where | exactly(team=scope.team)
    ask = partial(views.report, scope.period, where=where, with_checks=False)
    if not (report := soon(lambda: ask(by=[PAGE_CHOICES["workload"].keys, "job_name"], limit=ALL_ROWS))):
        return show_pending(request, views, "My work", views.interval(scope.period))
    try:
        waste, no_waste = soon(lambda: views.waste(scope.period, where=where, limit=ALL_ROWS)), ""
    except TooLarge as error:
        waste, no_waste = None, str(error)
    return show(
        request,
        views,
        "person.html",
        user=views.caller.user,
        report=report,
        columns=_COLUMNS,
        titles=CHECK_TITLES,
        waste=waste,
        no_waste=no_waste,
        choices=filter_choices(views, scope.period),
    )
