"""The Statements page shows a month's bills, their lines and their downloads."""

from collections import defaultdict
from decimal import Decimal

from fastapi import APIRouter, Request, Response

from gpuledger.core.period import parse_month
from gpuledger.model.results.service import NotFound
from gpuledger.model.results.statements import describe_difference
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import PageNumber, Paging, Soon, month_of, show, show_pending

router = APIRouter()


@router.get("/statements")
def statements(
    request: Request, views: Scoped, soon: Soon, month: str = "", team: str = "", page: PageNumber = 1
) -> Response:
    month = parse_month(month) if month else month_of(views, None)
    try:
        statement = soon(lambda: views.statement(month, team=team or None))
    except NotFound:
        if team and team not in (*views.caller.teams, *views.teams()):
            raise
        return show(request, views, "statements.html", month=month, team=team, statement=None)
    if not statement:
        return show_pending(request, views, "Statements", None)
    corrections: dict[str, Decimal] = defaultdict(Decimal)
    for line in statement.lines:
        if line.kind != "usage":
            corrections[line.team] += line.amount
    return show(
        request,
        views,
        "statements.html",
        month=month,
        team=team,
        statement=statement,
        difference=describe_difference(statement),
        teams=sorted(statement.teams, key=lambda one: -one.total),
        corrections=dict(corrections),
        paging=Paging(page),
    )
