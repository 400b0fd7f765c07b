"""The Waste page shows what was held and not used, costliest first, with its remedy."""

from functools import partial

from fastapi import APIRouter, Request, Response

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

_FINDINGS_ON_A_PAGE = 15
CHECK_TITLES = {
    "idle_model": "Model that serves nothing",
    "hung_job": "Hung job",
    "crash_loop": "Crash loop",
    "idle_cloud_node": "Idle cloud node",
    "maybe_wrong_card": "May be on another card",
    "one_gpu_of_many": "One GPU used of many",
    "idle_start": "Idle at the start",
    "idle_tail": "Idle at the end",
    "held_idle": "Held and idle",
    "idle_holder_unknown": "Idle, holder unknown",
    "fits_smaller_slice": "Fits a smaller slice",
    "fits_cheaper_card": "Fits a cheaper card",
    "low_team_efficiency": "Low team efficiency",
    "busy_without_holder": "Busy with no holder",
    "unheld_card": "Cards that nobody held",
    "quiet_business_hours": "Quiet business hours",
    "fleet_occupancy": "Fleet occupancy",
    "shared_gpu_saturated": "Shared GPU saturated",
    "hot_card": "Hot card",
    "frozen_telemetry": "Frozen telemetry",
}


@router.get("/waste")
def waste(
    request: Request,
    views: Scoped,
    soon: Soon,
    period: ChosenPeriod,
    where: Hardware,
    team: str = "",
    check: str = "",
    page: PageNumber = 1,
) -> Response:
    paging = Paging(page, _FINDINGS_ON_A_PAGE)
    ask = partial(views.waste, period, where=where, team=team or None, limit=paging.size)
    listed = soon(lambda: ask(checks=check, offset=paging.offset))
    if not (report := listed and (soon(ask) if check else listed)):
        return show_pending(request, views, "Waste", views.interval(period))
    return show(
        request,
        views,
        "waste.html",
        report=report,
        listed=listed,
        reconciled=soon(lambda: views.reconciled_part(period, where=where, team=team or None)),
        check=check,
        titles=CHECK_TITLES,
        paging=paging,
        choices=team_choices(views) | hardware_choices(views, period),
    )
