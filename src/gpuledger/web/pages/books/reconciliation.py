"""The Reconciliation page shows where the sources disagree, and how much of the bill that leaves in doubt."""

from fastapi import APIRouter, Request, Response

from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import Soon, filter_choices, show, show_pending
from gpuledger.web.pages.scope import UsageScope

router = APIRouter()


@router.get("/reconciliation")
def reconciliation(request: Request, views: Scoped, soon: Soon, scope: UsageScope) -> Response:
    if not (result := soon(lambda: views.reconcile(scope.period, where=scope.where, team=scope.team))):
        return show_pending(request, views, "Reconciliation", views.interval(scope.period))
    choices = filter_choices(views, scope.period)
    return show(request, views, "books/reconciliation.html", result=result, team=scope.team, choices=choices)
