"""The Node page shows one machine over time, its cards, and who was on it."""

from fastapi import APIRouter, Request, Response

from gpuledger.core.period import Period
from gpuledger.model.results.service import NotFound, Timeline
from gpuledger.web.dependencies import ChosenPeriod, Scoped
from gpuledger.web.pages import charts
from gpuledger.web.pages.layout import Soon, edges_of, show
from gpuledger.web.pages.scope import OwnCluster, exactly
from gpuledger.web.views import Views

router = APIRouter()


@router.get("/node")
def node(request: Request, views: Scoped, soon: Soon, period: ChosenPeriod, name: str, cluster: OwnCluster) -> Response:
    timeline, during = _find_timeline(views, name, cluster, period), views.interval(period)
    where = exactly(node=name, cluster=cluster)
    return show(
        request,
        views,
        "node.html",
        about=[name, views.name_teams(None), views.name_period(during)],
        name=name,
        cluster=cluster,
        period=edges_of(during),
        timeline=timeline,
        reconciled=timeline and soon(lambda: views.reconciled_part(period, where=where)),
        charts=timeline and charts.timeline_charts(timeline, views.timezone),
    )


def _find_timeline(views: Views, name: str, cluster: str, period: Period | None) -> Timeline | None:
    """A period in which the reader has nothing on the node is an empty page, from which another can be chosen."""
    try:
        return views.node_timeline(name, period, cluster=cluster or None, all_cards=views.caller.sees_fleet)
    except NotFound:
        return None
