"""The Actions page shows what the policies would do now, what they have done, and what that saved."""

from typing import Annotated

from fastapi import APIRouter, Request, Response

from gpuledger.core import times
from gpuledger.model.results.actions import ACTION_KEYS
from gpuledger.model.results.service import NotFound
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import Soon, show, team_choices
from gpuledger.web.pages.scope import PageScope, exactly, scope_with
from gpuledger.web.tables import Column

router = APIRouter()

_Scope = Annotated[PageScope, scope_with(ACTION_KEYS)]
_LAST_STEP = Column("last_step", "Last step", "time", value=lambda case: case.steps[-1].at, spare=True)


@router.get("/actions")
def actions(request: Request, views: Scoped, soon: Soon, scope: _Scope) -> Response:
    period, where = scope.period or views.default_period, scope.where | exactly(team=scope.team)
    start, end = map(times.to_datetime, views.interval(period))
    return show(
        request,
        views,
        "operations/actions.html",
        period={"start": start, "end": end},
        last_step=_LAST_STEP,
        now=views.actions(where),
        cases=views.action_log(period, where, None).actions[::-1],
        savings=soon(lambda: views.savings(period, where)),
        choices=team_choices(views),
    )


@router.get("/case")
def case(request: Request, views: Scoped, id: str) -> Response:
    if not id:
        raise NotFound("No case has that id.")
    (found,) = views.action_log(None, (), id).actions
    return show(request, views, "operations/case.html", about=["case", found.id], case=found)
