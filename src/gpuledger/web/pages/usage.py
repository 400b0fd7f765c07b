"""The Usage page lists every team, workload or node, sorted and a page at a time."""

from typing import TYPE_CHECKING, Literal

from fastapi import APIRouter, Request, Response

from gpuledger.model.keys import PAGE_CHOICES
from gpuledger.web.dependencies import ChosenPeriod, Scoped
from gpuledger.web.pages.layout import (
    Hardware,
    PageNumber,
    Paging,
    Soon,
    hardware_choices,
    show,
    show_pending,
    team_choices,
)

router = APIRouter()

# FastAPI checks and documents the choices of a Literal. A type checker cannot read one that is made at run time.
if TYPE_CHECKING:
    Grouping = str
else:
    Grouping = Literal[*PAGE_CHOICES]


@router.get("/usage")
def usage(
    request: Request,
    views: Scoped,
    soon: Soon,
    period: ChosenPeriod,
    where: Hardware,
    by: Grouping | None = None,
    sort: Literal["cost", "held", "busy", "name"] = "cost",
    team: str = "",
    page: PageNumber = 1,
) -> Response:
    key, paging = by or ("team" if views.caller.sees_fleet or views.caller.departments else "workload"), Paging(page)
    order = {"cost": [], "name": [key]}.get(sort, [sort])
    keys = PAGE_CHOICES[key].keys
    report = soon(
        lambda: views.report(
            period, by=keys, where=where, team=team or None, sort=order, limit=paging.size, offset=paging.offset
        )
    )
    if not report:
        return show_pending(request, views, "Usage", views.interval(period))
    choices = team_choices(views) | hardware_choices(views, period)
    return show(
        request,
        views,
        "usage.html",
        report=report,
        by=key,
        sort=sort,
        groupings=PAGE_CHOICES,
        paging=paging,
        choices=choices,
    )
