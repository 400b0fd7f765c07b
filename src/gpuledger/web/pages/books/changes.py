"""This page shows why a month's bill differs from that of the month before."""

from fastapi import APIRouter, Request, Response
from msgspec.structs import asdict

from gpuledger.model.results.changes import GPU_PARTS, OTHER_PARTS, explain_change
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import Soon, month_of, show, show_pending
from gpuledger.web.pages.scope import TeamScope
from gpuledger.web.tables import Column

router = APIRouter()

# Each part of a difference, with its heading and what it means.
_PARTS = {
    "volume": ("Volume", "More or fewer GPU-hours"),
    "mix": ("Mix", "Dearer or cheaper GPU models"),
    "rate": ("Rate", "Other prices for the same models"),
    "moved": ("Moved", "Usage that changed hands"),
    "unused": ("Unused", "Reserved GPUs that were not held"),
    "shared": ("Shared", "Parts of other teams' cost"),
    "idle": ("Idle", "What no team pays of a pool"),
    "adjustments": ("Adjustments", "Corrections to closed months"),
    "credits": ("Credits", "Credits, debits and refunds"),
}
_OF_WORKLOADS = (
    Column("team", "Team", "name"),
    Column("largest", "Largest part", spare=True),
    Column("workloads", "Workloads", value=lambda row: [one.name for one in row.workloads]),
)


@router.get("/changes")
def changes(request: Request, views: Scoped, soon: Soon, scope: TeamScope) -> Response:
    month = month_of(views, scope.period)
    if not (result := soon(lambda: views.changes(month, team=scope.team))):
        return show_pending(request, views, "Why it changed", None)
    present = (name for name in (*GPU_PARTS, *OTHER_PARTS) if any(getattr(row, name) for row in result.rows))
    return show(
        request,
        views,
        "books/changes.html",
        about=[views.name_teams(scope.team), month],
        result=result,
        team=scope.team,
        has_net_part=any(getattr(result.totals, name) for name in _PARTS),
        sums=asdict(result.totals),
        columns_of_workloads=_OF_WORKLOADS,
        parts={name: _PARTS[name] for name in present},
        summary=explain_change(result.totals, month, result.currency, result.provisional),
    )
