"""The Month end page lists what stands between the oldest open month and its close, each with its form."""

from fastapi import APIRouter, Request, Response

from gpuledger.core.period import Period
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import Soon, show

router = APIRouter()


@router.get("/admin")
def month_end(request: Request, views: Scoped, soon: Soon) -> Response:
    views.require_fleet("The end of the month")
    month = views.month_to_close() or views.this_month
    closed = [one.month for one in views.months() if one.status == "closed"]
    return show(
        request,
        views,
        "admin/month_end.html",
        about=[month],
        month=month,
        statement=soon(lambda: views.statement(month)),
        refunds=soon(lambda: views.proposed_credits(Period(month=month))),
        closed=closed,
        late_refunds=soon(lambda: views.proposed_credits(Period(month=closed[-1]))) if closed else None,
        reassignments=views.reassignments()[::-1],
    )
