"""The Fleet page shows where the GPU-hours and the money went."""

from collections.abc import Mapping
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from gpuledger.model.settings.schema import BILLING_MODELS
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages import charts
from gpuledger.web.pages.layout import Soon, filter_choices, month_of, show, whole_report
from gpuledger.web.pages.links import Links
from gpuledger.web.pages.scope import UsageScope
from gpuledger.web.tables import Column
from gpuledger.web.tables.usage_columns import key_column

router = APIRouter()

_TOP_BUDGETS = 6
_COMPARISON_COLUMNS = (
    key_column("team"),
    *(Column(f"{model}.cost", model.capitalize(), "money") for model in BILLING_MODELS),
    *(Column(f"{model}.billed_gpu_hours", kind="number") for model in BILLING_MODELS),
    *(Column(f"{model}.estimated_gpu_hours", kind="number") for model in BILLING_MODELS),
)


@router.get("/")
def fleet(
    request: Request,
    views: Scoped,
    soon: Soon,
    scope: UsageScope,
    stack: Literal["team", "gpu_model"] = "team",
) -> Response:
    if not views.caller.sees_fleet:
        return RedirectResponse(Links(request).to("/me" if views.caller.role == "user" else "/team"), 303)
    period, team, where = scope.period, scope.team, scope.where
    report = whole_report(views, period, "team", where, with_checks=True, team=team)
    choices = filter_choices(views, period)
    if not report.rows:
        return show(request, views, "fleet.html", report=report, choices=choices)
    by_model = views.report(period, by="gpu_model", where=where, team=team, with_checks=False)
    measure, step = "cost" if report.totals["cost"] else "held_gpu_hours", charts.step_of(report)
    colours = charts.colours_of(filter(None, (row[stack] for row in (report if stack == "team" else by_model).rows)))
    month = month_of(views, period)
    budget = soon(lambda: views.budget(month, team=team))
    budgets = sorted(
        budget.rows if budget else [], key=lambda row: (row["team"] is not None, -(row["spent_ratio"] or 0))
    )
    timed = soon(lambda: whole_report(views, period, f"{step},{stack}", where, team=team))
    comparison = soon(lambda: views.compare(period, where=where, team=team))
    return show(
        request,
        views,
        "fleet.html",
        report=report,
        choices=choices,
        gpu_models=by_model.rows,
        states=hours_by_state(report.totals),
        measure=measure,
        step=step,
        stack=stack,
        colours=colours,
        has_usage_chart=timed is not None,
        usage_chart=timed and charts.stacked_usage(timed, measure, colours, views.timezone),
        month=month,
        has_budgets=budget is not None,
        budgets=budgets[:_TOP_BUDGETS],
        other_budgets=budgets[_TOP_BUDGETS:],
        burn_chart=charts.burn(budgets[0], views.currency) if budgets else None,
        comparison=comparison,
        comparison_columns=_COMPARISON_COLUMNS,
    )


def hours_by_state(totals: Mapping[str, Any]) -> list[tuple[str, str, float]]:
    """Returns each state's colour, name and hours.

    The hours add up to capacity, or to the held hours where capacity is unknown.
    """
    held, busy = totals["held_gpu_hours"] or 0, totals["busy_gpu_hours"] or 0
    measured = held * (totals["coverage"] or 0)
    states = [
        ("busy", "Held and busy", busy),
        ("held", "Held, not busy", measured - busy),
        ("unmeasured", "Held, not measured", held - measured),
        *((name, name.capitalize(), totals[f"{name}_gpu_hours"] or 0) for name in ("free", "unavailable", "unknown")),
    ]
    return [state for state in states if state[2] > 1e-6]
