"""The Workload page shows one job or pod, over its whole life unless a period is given."""

import glob

from fastapi import APIRouter, Request, Response

from gpuledger.core.period import Period
from gpuledger.web.dependencies import ChosenPeriod, Scoped
from gpuledger.web.pages import charts
from gpuledger.web.pages.layout import Soon, show
from gpuledger.web.pages.scope import OwnCluster, exactly

router = APIRouter()


@router.get("/workload")
def workload(
    request: Request,
    views: Scoped,
    soon: Soon,
    period: ChosenPeriod,
    name: str,
    cluster: OwnCluster,
    namespace: str = "",
) -> Response:
    called = f"{namespace}/{name}" if namespace else name
    views = request.state.views = views.of_workload(called, cluster or None)
    job = views.job(called, period, cluster=cluster or None)
    timeline = views.workload_timeline(called, period, cluster=cluster or None)
    runs = {"workload": [glob.escape(run["workload"]) for run in job.runs]}
    where = {**exactly(cluster=job.cluster, namespace=job.namespace), **runs}
    life = Period(start=timeline.start, end=timeline.end)
    return show(
        request,
        views,
        "workload.html",
        about=[job.workload, job.team, views.name_period(views.interval(life))],
        job=job,
        reconciled=soon(lambda: views.reconciled_part(life, where=where))
        if job.cards and views.caller.role != "user"
        else None,
        known_team=job.team in views.teams(),
        timeline=timeline,
        charts=charts.timeline_charts(timeline, views.timezone),
        # Without a period, the links from this page lead to the time of the workload's life.
        during={} if period else {"from": timeline.start.isoformat(), "to": timeline.end.isoformat()},
        default_period={},
    )
