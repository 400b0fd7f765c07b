"""The Departments page shows the tree of departments and teams, with a subtotal at every level."""

from fastapi import APIRouter, Request, Response
from msgspec.structs import asdict

from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import Soon, hardware_choices, month_of, show, show_pending
from gpuledger.web.pages.scope import UsageScope, exactly
from gpuledger.web.tables import Column

router = APIRouter()

_COLUMNS = (
    Column("name", "Department or team", value=lambda row: row.team or row.department),
    Column("department_path"),
    Column("team"),
    Column("held_gpu_hours", "Held h", "number"),
    Column("billed_gpu_hours", "Billed h", "number", spare=True),
    Column("cost", "Cost", "money", missing="no rate"),
)


@router.get("/departments")
def departments(request: Request, views: Scoped, soon: Soon, scope: UsageScope) -> Response:
    if not (tree := soon(lambda: views.departments(scope.period, where=scope.where | exactly(team=scope.team)))):
        return show_pending(request, views, "Departments", views.interval(scope.period))
    budget_month = month_of(views, scope.period)
    budget = soon(lambda: views.budget(budget_month))
    return show(
        request,
        views,
        "books/departments.html",
        tree=tree,
        month=(scope.period or views.default_period).month,
        budget_month=budget_month,
        budgets=budget and [row for row in budget.rows if row["department"]],
        columns=_COLUMNS,
        totals=asdict(tree.totals),
        choices=hardware_choices(views, scope.period),
    )
