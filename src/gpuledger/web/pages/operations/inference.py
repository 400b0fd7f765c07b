"""The Inference page shows the tokens that models served, who called them, and what a million of them cost."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response

from gpuledger.model.results.inference import OTHER_TEAMS, InferenceReport
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages import charts
from gpuledger.web.pages.layout import Soon, filter_choices, show, show_pending
from gpuledger.web.pages.scope import PageScope, scope_with

router = APIRouter()

_Scope = Annotated[PageScope, scope_with(["team", "cluster", "gpu_model", "namespace", "owner"])]
_MOST_DAYS_BY_DAY = 190


@router.get("/inference")
def inference(request: Request, views: Scoped, soon: Soon, scope: _Scope) -> Response:
    def ask(by: str) -> InferenceReport | None:
        return soon(lambda: views.inference(scope.period, by=by, where=scope.where, team=scope.team))

    if not (report := ask("model")):
        return show_pending(request, views, "Inference", views.interval(scope.period), charted=True)
    step: Literal["day", "month"] = "day" if (report.end - report.start).days < _MOST_DAYS_BY_DAY else "month"
    timed = ask(f"{step},model") if report.rows else None
    return show(
        request,
        views,
        "operations/inference.html",
        report=report,
        # A gateway does not say which pod answered, so callers cannot be filtered on hardware.
        knows_callers=not scope.where,
        callers=ask("caller_team,model") if report.rows and not scope.where else None,
        other_teams=OTHER_TEAMS,
        step=step,
        is_chart_ready=timed is not None,
        chart=timed and _chart_tokens(timed, step, [row["model"] for row in report.rows]),
        choices=filter_choices(views, scope.period),
    )


def _chart_tokens(timed: InferenceReport, step: Literal["day", "month"], models: list[str]) -> charts.Chart | None:
    colours, moments = charts.colours_of(models), sorted({row[step] for row in timed.rows})
    millions: dict[str, dict[str, float]] = {name: {} for name in (*colours, "all others")}
    for row in timed.rows:
        if row["output_tokens"] is not None:
            own = millions[row["model"] if row["model"] in colours else "all others"]
            own[row[step]] = own.get(row[step], 0) + row["output_tokens"] / 1e6
    series = [
        charts.Series(name, [own.get(moment) for moment in moments], colours.get(name, charts.FREE))
        for name, own in millions.items()
    ]
    return charts.over_time(moments, series, "million tokens", height=220)
