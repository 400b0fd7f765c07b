"""The routes that read usage and the books."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from msgspec import Struct
from starlette.responses import Response

from gpuledger.model.results.capacity import CapacityReport
from gpuledger.model.results.changes import Changes
from gpuledger.model.results.costs import USUAL_OCCUPANCY, BreakEvenRates
from gpuledger.model.results.departments import DepartmentTree
from gpuledger.model.results.inference import InferenceReport
from gpuledger.model.results.reconciliation import Reconciliation
from gpuledger.model.results.search import SearchResult
from gpuledger.model.results.service import DataHealth, MonthStatus, MonthToDate, Role, Timeline
from gpuledger.model.results.statements import LogEntry, Statement
from gpuledger.model.results.usage import BudgetReport, Comparison, Explanation, Job, QueueReport, Report
from gpuledger.model.results.waste import WasteReport
from gpuledger.model.settings.schema import BillingModel
from gpuledger.web import limits
from gpuledger.web.auth.access import Via
from gpuledger.web.dependencies import ChosenPeriod, Scoped
from gpuledger.web.openapi import describe_list, describe_responses
from gpuledger.web.responses import as_json
from gpuledger.web.routes.parameters import By, Cluster, Department, Month, Team, Texts, Where, Workload
from gpuledger.web.tables.files import as_attachment
from gpuledger.web.tables.lists import Listed, Paged
from gpuledger.web.views.base import ALL_ROWS
from gpuledger.web.views.books import DOWNLOADS

router = APIRouter(prefix="/api/v1", generate_unique_id_function=lambda route: route.name)


class Me(Struct):
    name: str
    role: Role
    teams: tuple[str, ...]
    via: Via
    csrf_token: str
    departments: tuple[str, ...]
    user: str | None


class TeamList(Struct):
    teams: list[str]


class MonthList(Struct):
    months: list[MonthStatus]


class Log(Struct):
    entries: list[LogEntry]


@router.get("/me", responses=describe_responses(Me))
def me(request: Request, views: Scoped) -> Response:
    """Who the service takes you for."""
    caller = views.caller
    csrf_token = request.state.csrf_token
    return as_json(Me(caller.name, caller.role, caller.teams, caller.via, csrf_token, caller.departments, caller.user))


@router.get("/teams", responses=describe_list(TeamList))
def teams(views: Scoped, listed: Listed) -> Response:
    """Your teams; or for the fleet's readers, those with usage in the newest two months."""
    return listed.respond(TeamList(views.teams()), "teams")


@router.get("/report", responses=describe_list(Report))
def report(
    views: Scoped,
    paged: Paged,
    period: ChosenPeriod,
    by: By = None,
    where: Where = None,
    model: BillingModel | Literal[""] = "",
    sort: Annotated[Texts, Query()] = None,
    team: Team = None,
) -> Response:
    """Usage and cost. With no period, of all that was ingested."""
    chosen: dict[str, Any] = {"by": by or "team", "where": where or (), "sort": sort or (), "model": model or None}
    result = views.report(period or views.whole_period, **chosen, limit=paged.limit, offset=paged.offset, team=team)
    return paged.respond_with_page(result, "rows", result.omitted_rows)


@router.get("/departments", responses=describe_list(DepartmentTree))
def departments(
    views: Scoped,
    listed: Listed,
    period: ChosenPeriod,
    where: Where = None,
    statement: Annotated[bool, Query(description="Add up the statement of `month`, in place of its usage.")] = False,
) -> Response:
    """The tree of departments and teams, with subtotals. A tenant's subtotals have only what it may see."""
    return listed.respond(
        views.departments(period or views.whole_period, where=where or (), statement=statement), "rows"
    )


@router.get("/reconcile", responses=describe_list(Reconciliation))
def reconcile(
    views: Scoped,
    paged: Paged,
    period: ChosenPeriod,
    where: Where = None,
    team: Team = None,
) -> Response:
    """Where the sources disagree, and what is at stake. A tenant sees the breaks that touch its own bill."""
    result = views.reconcile(period or views.whole_period, where=where or (), team=team)
    return paged.respond_with_cut(result, "breaks")


@router.get("/compare", responses=describe_list(Comparison))
def compare(views: Scoped, listed: Listed, period: ChosenPeriod, where: Where = None, team: Team = None) -> Response:
    """Each team's bill under the four billing models."""
    return listed.respond(views.compare(period or views.whole_period, where=where or (), team=team), "rows")


@router.get("/budget", responses=describe_list(BudgetReport))
def budget(views: Scoped, listed: Listed, month: str | None = None, team: Team = None) -> Response:
    """Spending against the budgets in force in a month, by default this one."""
    return listed.respond(views.budget(month, team=team), "rows")


@router.get("/month-to-date", responses=describe_responses(MonthToDate))
def month_to_date(
    views: Scoped, team: Annotated[str, Query(description="By its exact name.")], month: str | None = None
) -> Response:
    """A team's GPU-hours and cost in a month, by default this one, and while it runs their forecast."""
    return as_json(views.month_to_date(team, month))


@router.get("/queue", responses=describe_list(QueueReport))
def queue(
    views: Scoped,
    paged: Paged,
    period: ChosenPeriod,
    by: By = None,
    where: Where = None,
    team: Team = None,
) -> Response:
    """Waits for GPUs."""
    result = views.queue(period or views.whole_period, by=by or "team", where=where or (), team=team)
    return paged.respond_with_cut(result, "rows")


@router.get("/capacity", responses=describe_list(CapacityReport))
def capacity(
    views: Scoped,
    listed: Listed,
    period: ChosenPeriod,
    by: Annotated[Texts, Query(description="cluster, gpu_model or both.")] = None,
    where: Where = None,
    headroom: float | None = None,
) -> Response:
    """Supply, demand and a forecast, by default of the ledger's last 90 days. Not for tenants."""
    return listed.respond(
        views.capacity(period or views.last_days(90), by=by or (), where=where or (), headroom=headroom), "rows"
    )


@router.get("/rates", responses=describe_list(BreakEvenRates))
def rates(
    views: Scoped,
    listed: Listed,
    period: ChosenPeriod,
    by: Annotated[Texts, Query(description="Any of gpu_model, cluster and supply.")] = None,
    where: Where = None,
    occupancy: float = USUAL_OCCUPANCY,
) -> Response:
    """What each GPU model cost, and the rate at which it breaks even. Not for tenants."""
    return listed.respond(
        views.rates(period or views.whole_period, by=by or (), where=where or (), occupancy=occupancy), "rows"
    )


@router.get("/inference", responses=describe_list(InferenceReport))
def inference(
    views: Scoped,
    listed: Listed,
    period: ChosenPeriod,
    by: Annotated[Texts, Query(description="Keys to group by, such as model,caller.")] = None,
    where: Where = None,
    api_price: Annotated[str | None, Query(description="An API's price for a million tokens: IN/OUT.")] = None,
    team: Team = None,
) -> Response:
    """The tokens that models served, and their cost. A tenant sees its own models and its own calls."""
    period = period or views.whole_period
    return listed.respond(
        views.inference(period, by=by or (), where=where or (), api_price=api_price, team=team), "rows"
    )


@router.get("/waste", responses=describe_list(WasteReport))
def waste(
    views: Scoped,
    paged: Paged,
    period: ChosenPeriod,
    where: Where = None,
    check: Annotated[Texts, Query(description="Only findings with these codes.")] = None,
    team: Team = None,
) -> Response:
    """What was wasted, costliest first."""
    period = period or views.whole_period
    result = views.waste(
        period, where=where or (), checks=check or (), limit=paged.limit, offset=paged.offset, team=team
    )
    return paged.respond_with_page(result, "findings", result.omitted_findings)


@router.get("/statements", responses=describe_list(MonthList))
def statements(views: Scoped, listed: Listed) -> Response:
    """The months that have a statement."""
    return listed.respond(MonthList(views.months()), "months")


@router.get("/statements/{month}", responses=describe_list(Statement))
def statement(
    views: Scoped, listed: Listed, month: Month, team: Team = None, department: Department = None
) -> Response:
    """A closed month's never changes. An open month's is what closing it now would give."""
    return listed.respond(views.statement(month, team=team, department=department), "lines")


@router.get(
    "/statements/{month}/download",
    response_class=Response,
    responses=describe_responses(None, {media_type for _, media_type in DOWNLOADS.values()}),
)
def download(
    views: Scoped,
    month: Month,
    kind: Literal["html", "csv", "xlsx", "parquet", "focus", "journal"] = "csv",
    team: Team = None,
    department: Department = None,
    view: Literal["lines", "days", "teams", "months", "workloads"] | None = None,
) -> Response:
    """The statement as a file. The journal is not for tenants."""
    file = views.download(month, kind, team=team, department=department, view=view)
    return as_attachment(*file)


@router.get("/changes", responses=describe_list(Changes))
def changes(
    views: Scoped, listed: Listed, month: str | None = None, where: Where = None, team: Team = None
) -> Response:
    """Why each team's statement differs from the one before. The month is by default the last that ended."""
    return listed.respond(views.changes(month, where=where or (), team=team), "rows")


@router.get("/explain", responses=describe_list(Explanation))
def explain(
    views: Scoped,
    listed: Listed,
    period: ChosenPeriod,
    line: Annotated[str | None, Query(description="A statement line's id.")] = None,
    team: Team = None,
    workload: str | None = None,
    cluster: Cluster = None,
    limit: Annotated[int | None, Query(ge=1, le=limits.PAGE_ROWS, description="The most rows in each list.")] = None,
) -> Response:
    """A statement line, a workload or a team, down to holdings, cards and hours."""
    period = period or (views.whole_period if line is None and workload is None else None)
    limit = limit or (ALL_ROWS if listed.is_csv else limits.PAGE_ROWS)
    return listed.respond(
        views.explain(line, period, team=team, workload=workload, cluster=cluster, limit=limit), "holdings"
    )


@router.get("/job", responses=describe_list(Job))
def job(views: Scoped, listed: Listed, period: ChosenPeriod, name: Workload, cluster: Cluster = None) -> Response:
    """One workload. With no period, over its whole life."""
    return listed.respond(views.job(name, period, cluster=cluster), "runs")


@router.get("/timelines/team", responses=describe_list(Timeline))
def team_timeline(views: Scoped, listed: Listed, period: ChosenPeriod, name: str) -> Response:
    """A team's GPUs, utilization, memory, temperature and power. With no period, in the newest month."""
    return listed.respond(views.team_timeline(name, period), "points")


@router.get("/timelines/workload", responses=describe_list(Timeline))
def workload_timeline(
    views: Scoped, listed: Listed, period: ChosenPeriod, name: Workload, cluster: Cluster = None
) -> Response:
    """The same of a workload. With no period, over its whole life."""
    return listed.respond(views.workload_timeline(name, period, cluster=cluster), "points")


@router.get("/timelines/node", responses=describe_list(Timeline))
def node_timeline(views: Scoped, listed: Listed, period: ChosenPeriod, name: str, cluster: Cluster = None) -> Response:
    """The same of a node, and who held it. A tenant sees only its own holdings there."""
    return listed.respond(views.node_timeline(name, period, cluster=cluster), "points")


@router.get("/search", responses=describe_list(SearchResult))
def search(
    views: Scoped,
    paged: Paged,
    period: ChosenPeriod,
    q: Annotated[str, Query(description="A part of a name, in any letter case.")],
    where: Where = None,
    team: Team = None,
) -> Response:
    """The teams, users, nodes and workloads whose names contain a text. With no period, in the newest month."""
    return paged.respond_with_cut(views.search(q, period, where=where or (), team=team), "matches")


@router.get("/data-health", responses=describe_list(DataHealth))
def data_health(
    views: Scoped, listed: Listed, period: ChosenPeriod, where: Where = None, team: Team = None
) -> Response:
    """Each cluster's gaps and coverage, by default in the newest month. A tenant sees its clusters, and no sources."""
    return listed.respond(views.data_health(period, where=where or (), team=team), "clusters")


@router.get("/log", responses=describe_list(Log))
def log(views: Scoped, paged: Paged) -> Response:
    """Who changed the settings, closed a month or gave a credit, oldest first. Not for tenants."""
    return paged.respond_with_cut(Log(views.log()), "entries")
