"""The Capacity page shows supply against demand, and whether to buy or reclaim."""

from datetime import timedelta
from statistics import fmean

from fastapi import APIRouter, Request, Response

from gpuledger.books.exports.html import charts
from gpuledger.core.html.chart_theme import Figure
from gpuledger.model.results.capacity import ACTIONS, CapacityHour, CapacityReport, Heatmap
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.charts import Chart, local_time
from gpuledger.web.pages.layout import Soon, hardware_choices, show, show_pending
from gpuledger.web.pages.links import Links
from gpuledger.web.pages.scope import HardwareScope
from gpuledger.web.tables import Column

router = APIRouter()

_MOST_CHARTED_GROUPS = 6
_HOUR_COLUMNS = (
    Column("hour", "Hour", "time"),
    *(Column(f"{name}_gpus", name.capitalize(), "number") for name in ("capacity", "held", "busy", "idle", "waiting")),
    Column("peak_held_gpus", "Peak held", "number"),
)


@router.get("/capacity")
def capacity(request: Request, views: Scoped, soon: Soon, scope: HardwareScope) -> Response:
    period, where = scope.period, scope.where
    if not (report := soon(lambda: views.capacity(period, where=where))):
        return show_pending(request, views, "Capacity", views.interval(period), charted=True)
    ranked = sorted(report.rows, key=lambda row: (ACTIONS.index(row.verdict.action), -(row.mean_waiting_gpus or 0)))
    groups = [row for row in ranked if row.capacity_gpus or row.peak_held_gpus]
    with_forecast = [row for row in groups if row.forecast][:_MOST_CHARTED_GROUPS]
    return show(
        request,
        views,
        "capacity.html",
        report=report,
        groups=groups,
        reconciled=soon(lambda: views.reconciled_part(period, where=where)),
        choices=hardware_choices(views, period),
        supply_chart=_supply_chart(report) if groups else None,
        week_chart=Chart(charts.hour_of_week(report)) if groups else None,
        heatmap=_heatmap(report.heatmap, report, Links(request)) if report.heatmap else None,
        outlooks=[(row, Chart(charts.demand_outlook(row, report.timezone))) for row in with_forecast],
    )


def _supply_chart(report: CapacityReport) -> Chart:
    figure = charts.supply_and_demand(report, report.timezone)
    for trace in figure["data"]:
        if trace["name"] == "peak held":
            trace["visible"] = True
    return Chart(_cut_at_end_of_data(figure, report), columns=_HOUR_COLUMNS, rows=_observed_hours(report))


def _observed_hours(report: CapacityReport) -> list[CapacityHour]:
    """Returns the hours that the chart shows, which leaves out those that were observed for only a moment."""
    return [hour for hour, held in zip(report.hours, report.series("held_gpus"), strict=True) if held is not None]


def _heatmap(grid: Heatmap, report: CapacityReport, links: Links) -> Chart:
    """Returns the heatmap. The script makes each of its rows a link, and its table has the same links."""
    figure = _cut_at_end_of_data(charts.heatmap(grid, report.timezone), report)
    figure["rowLinks"] = [
        links.node(node, cluster) if node else links.to("/usage", by="node", cluster=cluster)
        for cluster, node in grid.places
    ]
    rows = [
        {"row": name, "cluster": cluster, "node": node, "mean": fmean(known) if known else None}
        for name, (cluster, node), ratios in zip(grid.rows, grid.places, grid.ratios, strict=True)
        for known in [[ratio for ratio in ratios if ratio is not None]]
    ]
    columns = [
        Column("row", "Row"),
        Column("node", "Node", "name"),
        Column("cluster", "Cluster", "name", spare=True),
        Column("mean", "Mean of its cells", "percent", bar=grid.measure),
    ]
    return Chart(figure, columns=columns, rows=rows)


def _cut_at_end_of_data(figure: Figure, report: CapacityReport) -> Figure:
    """Ends the time axis where the data does, since the rest of a running month would be blank."""
    if observed := [hour.hour for hour in report.hours if hour.observed_ratio]:
        edges = report.start, observed[-1] + timedelta(hours=1)
        figure["layout"]["xaxis"]["range"] = [local_time(edge, report.timezone) for edge in edges]
    return figure
