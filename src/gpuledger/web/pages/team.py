"""The Team page shows what one team held, how well it used that, how long it waited, and what it pays."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from gpuledger.model.keys import PAGE_CHOICES, QUEUE_KEYS, WASTE_KEYS
from gpuledger.model.results.rows import QUEUE_MEASURES
from gpuledger.model.results.service import TooLarge
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages import charts
from gpuledger.web.pages.layout import Soon, findings_for_table, month_of, report_for_table, show, team_choices
from gpuledger.web.pages.links import Links
from gpuledger.web.pages.scope import PageScope, scope_with
from gpuledger.web.tables.usage_columns import WORKLOAD_COLUMNS

router = APIRouter()

_WORKLOADS_ON_A_PAGE, _FINDINGS_ON_A_PAGE = 10, 4
_Scope = Annotated[PageScope, scope_with([key for key in WASTE_KEYS if key in QUEUE_KEYS], labels=True)]


@router.get("/team")
def team_page(request: Request, views: Scoped, soon: Soon, scope: _Scope) -> Response:
    if not scope.team and not views.caller.teams:
        return RedirectResponse(Links(request).to("/usage"), 303)
    period, team, where = scope.period, scope.team or views.caller.teams[0], scope.where
    report, timeline = views.report(period, where=where, team=team), views.team_timeline(team, period, where=where)
    month, teams = month_of(views, period), team_choices(views).get("team", [])
    so_far = views.month_to_date(team, month) if views.sees_whole_month(team, month) else None
    budget = soon(lambda: views.budget(month, team=team)) if so_far else None
    budgets = budget.rows if budget else []
    waits = partial(views.queue, period, where=where, team=team)
    # With no usage, the headline is of the waits.
    queue = soon(waits) if report.rows else waits()
    page = report_for_table(request, "workloads", WORKLOAD_COLUMNS, _WORKLOADS_ON_A_PAGE)
    workloads = soon(lambda: views.report(period, by=PAGE_CHOICES["workload"].keys, where=where, team=team, **page))
    findings = findings_for_table(request, _FINDINGS_ON_A_PAGE)
    try:
        waste = soon(lambda: views.waste(period, where=where, team=team, **findings)) if report.rows else None
        no_waste = ""
    except TooLarge as error:
        waste, no_waste = None, str(error)
    return show(
        request,
        views,
        "team.html",
        about=[team, views.name_period(views.interval(period)), *where.values()],
        team=team,
        teams=teams,
        report=report,
        timeline=timeline,
        charts=charts.timeline_charts(timeline, views.timezone),
        queue=queue,
        waits=dict.fromkeys(QUEUE_MEASURES) | (queue.totals if queue else {}),
        month=month,
        so_far=so_far,
        has_budgets=budget is not None or so_far is None,
        budgets=budgets,
        burn_chart=charts.burn(budgets[0], views.currency) if budgets else None,
        waste=waste,
        no_waste=no_waste,
        is_page_of_findings="offset" in findings,
        workloads=workloads,
        findings_on_a_page=_FINDINGS_ON_A_PAGE,
        workloads_on_a_page=_WORKLOADS_ON_A_PAGE,
    )
