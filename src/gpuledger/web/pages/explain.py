"""The Explain page leads from a statement line down to its rules, holdings, cards, hours and gaps."""

from decimal import Decimal

from fastapi import APIRouter, Request, Response

from gpuledger.core.times import to_ms
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages import charts
from gpuledger.web.pages.layout import Soon, show, show_pending
from gpuledger.web.pages.scope import TeamScope
from gpuledger.web.views.base import ALL_ROWS

router = APIRouter()


@router.get("/explain")
def explain(request: Request, views: Scoped, soon: Soon, scope: TeamScope, line: str) -> Response:
    if not (explained := soon(lambda: views.explain(line, team=scope.team, limit=ALL_ROWS))):
        return show_pending(request, views, "A statement's line", None, charted=True)
    hours = explained.hours
    series = [
        charts.Series("held", [hour["held_gpu_hours"] for hour in hours], charts.HELD),
        charts.Series("busy", [hour["busy_gpu_hours"] for hour in hours], charts.BUSY),
    ]
    moments = [charts.local_time(hour["hour"], views.timezone) for hour in hours]
    return show(
        request,
        views,
        "explain.html",
        about=[(explained.line or {}).get("team"), line],
        explained=explained,
        amount=Decimal(explained.line["amount"]) if explained.line else explained.totals["cost"],
        month=line[:7],
        reconciled=views.statement(line[:7], team=(explained.line or {}).get("team")).reconciliation,
        hours_chart=charts.over_time(moments, series, "GPU-hours", height=220, stacked=False),
        # An adjustment or a refund is for usage in an earlier month, and that is where its links lead.
        during={"month": views.month_at(to_ms(explained.start))},
    )
