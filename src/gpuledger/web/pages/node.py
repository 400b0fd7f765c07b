"""The Node page shows one machine over time, and who was on it."""

from fastapi import APIRouter, Request, Response

from gpuledger.web.dependencies import ChosenPeriod, Scoped
from gpuledger.web.pages import charts
from gpuledger.web.pages.layout import PageNumber, Paging, Soon, show
from gpuledger.web.pages.scope import OwnCluster, exactly

router = APIRouter()

_WORKLOADS_ON_A_PAGE = 20


@router.get("/node")
def node(
    request: Request,
    views: Scoped,
    soon: Soon,
    period: ChosenPeriod,
    name: str,
    cluster: OwnCluster,
    page: PageNumber = 1,
) -> Response:
    timeline = views.node_timeline(name, period, cluster=cluster or None)
    return show(
        request,
        views,
        "node.html",
        name=name,
        cluster=cluster,
        timeline=timeline,
        reconciled=soon(lambda: views.reconciled_part(period, where=exactly(node=name, cluster=cluster))),
        charts=charts.timeline_charts(timeline, views.timezone),
        paging=Paging(page, _WORKLOADS_ON_A_PAGE),
    )
