"""The Data health page shows how far a period's figures can be trusted, and how fresh the data is."""

from fastapi import APIRouter, Request, Response

from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages import charts
from gpuledger.web.pages.layout import Soon, filter_choices, show
from gpuledger.web.pages.scope import UsageScope

router = APIRouter()


@router.get("/data-health")
def data_health(request: Request, views: Scoped, soon: Soon, scope: UsageScope) -> Response:
    health = views.data_health(scope.period, where=scope.where, team=scope.team)
    coverage = charts.Series("held time with an activity reading", [day.coverage for day in health.days], charts.BUSY)
    return show(
        request,
        views,
        "health.html",
        health=health,
        reconciled=soon(lambda: views.reconciled_part(scope.period, where=scope.where, team=scope.team)),
        failing=[source for source in health.sources if source.last_error],
        sources=sorted(
            health.sources,
            key=lambda one: (not one.last_error, not one.scheduled, one.lag_seconds is None, one.lag_seconds or 0),
        ),
        coverage_chart=charts.over_time([str(day.day) for day in health.days], [coverage], "%", height=220),
        choices=filter_choices(views, scope.period),
    )
