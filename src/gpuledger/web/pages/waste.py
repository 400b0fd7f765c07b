"""The Waste page shows what was held and not used, costliest first, with its remedy."""

from functools import partial

from fastapi import APIRouter, Request, Response

from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import Soon, filter_choices, findings_for_table, show, show_pending
from gpuledger.web.pages.scope import WasteScope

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
def waste(request: Request, views: Scoped, soon: Soon, scope: WasteScope, check: str = "") -> Response:
    period, page = scope.period, findings_for_table(request, _FINDINGS_ON_A_PAGE)
    ask = partial(views.waste, period, where=scope.where, team=scope.team)
    listed = soon(lambda: ask(checks=check, **page))
    if not (report := listed and (soon(lambda: ask(limit=_FINDINGS_ON_A_PAGE)) if check else listed)):
        return show_pending(request, views, "Waste", views.interval(period))
    return show(
        request,
        views,
        "waste.html",
        report=report,
        listed=listed,
        reconciled=soon(lambda: views.reconciled_part(period, where=scope.where, team=scope.team)),
        check=check,
        titles=CHECK_TITLES,
        is_page_of_findings="offset" in page,
        findings_on_a_page=_FINDINGS_ON_A_PAGE,
        choices=filter_choices(views, period),
    )
