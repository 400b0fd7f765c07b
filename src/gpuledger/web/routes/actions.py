"""The routes about policies, and the page behind the link in a warning.

The link needs no sign-in, since its key is the proof. Mail scanners follow links, so only the page's form snoozes.
"""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Form, Query, Request
from msgspec import Struct
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from gpuledger.actions.notices import SNOOZE_PATH
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import moment
from gpuledger.model.results.actions import ActionLog, ActionRound, CaseRecord
from gpuledger.model.results.savings import Savings
from gpuledger.web.dependencies import ChosenPeriod, Scoped, require_csrf
from gpuledger.web.openapi import describe_list, describe_responses
from gpuledger.web.pages.rendering import render
from gpuledger.web.responses import as_json
from gpuledger.web.routes.parameters import Where
from gpuledger.web.state import AppState
from gpuledger.web.tables.lists import Listed, Paged

router = APIRouter(generate_unique_id_function=lambda route: route.name)
CaseId = Annotated[str, Field(max_length=100, examples=["9c478eac12"])]
_CHANGES = [Depends(require_csrf)]


class SnoozeRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    id: CaseId
    length: str | None = Field(None, max_length=40, examples=["4h"])


class ReasonRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    reason: str = Field(min_length=1)


class UndoActionRequest(ReasonRequest):
    id: CaseId


class BreakerReset(Struct):
    had_tripped: bool


@router.get("/api/v1/actions", responses=describe_list(ActionRound))
def actions(views: Scoped, listed: Listed, where: Where = None) -> Response:
    """What the policies would do now. A tenant sees its own subjects."""
    return listed.respond(views.actions(where or ()), "actions")


@router.get("/api/v1/actions/log", responses=describe_list(ActionLog))
def action_log(
    views: Scoped, paged: Paged, period: ChosenPeriod, where: Where = None, id: str | None = None
) -> Response:
    """What the policies have done, and why, oldest first. A tenant sees its own cases."""
    return paged.respond_with_cut(views.action_log(period, where or (), id), "actions")


@router.get("/api/v1/actions/saved", responses=describe_list(Savings))
def savings(
    views: Scoped,
    listed: Listed,
    period: ChosenPeriod,
    where: Where = None,
    table: Annotated[Literal["saved", "would_save"], Query(description="The table that CSV has.")] = "saved",
) -> Response:
    """An estimate of what the policies saved, or would have, by default in the last 30 days. A tenant sees its own."""
    return listed.respond(views.savings(period, where or ()), f"{table}.rows")


@router.post("/api/v1/actions/reset", dependencies=_CHANGES, responses=describe_responses(BreakerReset))
def reset_breaker(views: Scoped, asked: ReasonRequest) -> Response:
    """Resets the breaker, so that the actions which tripped it go ahead. For admins."""
    return as_json(BreakerReset(views.reset_breaker(asked.reason)))


@router.post("/api/v1/actions/snooze", dependencies=_CHANGES, responses=describe_responses(CaseRecord))
def snooze(views: Scoped, asked: SnoozeRequest) -> Response:
    """Puts off the action that a warning announced. For admins, and for the subject's team."""
    return as_json(views.snooze(asked.id, asked.length))


@router.post("/api/v1/actions/undo", dependencies=_CHANGES, responses=describe_responses(CaseRecord))
def undo_action(views: Scoped, asked: UndoActionRequest) -> Response:
    """Takes back what a policy did. For admins."""
    return as_json(views.undo_action(asked.id, asked.reason))


@router.get(SNOOZE_PATH, include_in_schema=False)
def snooze_form(request: Request, key: str = "") -> Response:
    app_state: AppState = request.app.state.app_state
    return _snooze_page(request, app_state.served.ledger._case_of_link(key), key)


@router.post(SNOOZE_PATH, dependencies=_CHANGES, include_in_schema=False)
def snooze_by_link(request: Request, key: Annotated[str, Form()] = "") -> Response:
    app_state: AppState = request.app.state.app_state
    ledger = app_state.served.ledger
    case = ledger._case_of_link(key)
    try:
        return _snooze_page(request, ledger._snooze_by_link(key), key, is_snoozed=True)
    except InputError:
        return _snooze_page(request, case, key, status=409)


def _snooze_page(request: Request, case: CaseRecord, key: str, is_snoozed: bool = False, status: int = 200) -> Response:
    app_state: AppState = request.app.state.app_state
    settings = app_state.served.settings
    values = {
        "case": case,
        "key": key,
        "is_snoozed": is_snoozed,
        "due": f"{moment(case.due_at, settings.timezone)} {settings.timezone}",
        "limit": moment(case.snooze_limit, settings.timezone),
        "may_snooze": status == 200 and case.due_at != case.snooze_limit,
        "length": settings.actions.snooze_for,
    }
    return render(request, "snooze.html", values, status)
