"""The Statements page shows a month's bills, their lines and their downloads."""

from collections import defaultdict
from decimal import Decimal

from fastapi import APIRouter, Request, Response
from msgspec.structs import asdict

from gpuledger.model.results.service import NotFound
from gpuledger.model.results.statements import describe_difference
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import Soon, month_of, show, show_pending
from gpuledger.web.pages.scope import TeamScope

router = APIRouter()


@router.get("/statements")
def statements(request: Request, views: Scoped, soon: Soon, scope: TeamScope) -> Response:
    month, team = month_of(views, scope.period), scope.team
    try:
        statement = soon(lambda: views.statement(month, team=team))
    except NotFound:
        if team and not views.caller.departments and team not in (*views.caller.teams, *views.teams()):
            raise
        return show(request, views, "statements.html", month=month, team=team, statement=None)
    if not statement:
        return show_pending(request, views, "Statements", None)
    corrections: dict[str, Decimal] = defaultdict(Decimal)
    departments: dict[str, set[str]] = defaultdict(set)
    for line in statement.lines:
        if line.department_path:
            departments[line.team].add(line.department_path)
        if line.kind != "usage":
            corrections[line.team] += line.amount
    teams = sorted(statement.teams, key=lambda one: -one.total)
    return show(
        request,
        views,
        "statements.html",
        about=[views.name_teams(team), month],
        month=month,
        team=team,
        statement=statement,
        difference=describe_difference(statement),
        teams=[
            asdict(one) | {"corrections": corrections.get(one.team), "department": sorted(departments[one.team])}
            for one in teams
        ],
        has_corrections=bool(corrections),
    )
