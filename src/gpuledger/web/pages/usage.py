"""The Usage page groups usage by any key, and lists all of it."""

from functools import partial

from fastapi import APIRouter, Request, Response

from gpuledger.api.arguments import parse_by
from gpuledger.model.keys import PAGE_CHOICES, PREFIXES, REPORT_KEYS, Subject, key_named
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import Soon, filter_choices, report_for_table, show, show_pending
from gpuledger.web.pages.scope import UsageScope
from gpuledger.web.tables import Column
from gpuledger.web.tables.usage_columns import MEASURES, key_column, noun_of

router = APIRouter()

# A name of one of these keys is unique only together with some others.
_KEYS_OF_A_ROW = {key: choice.keys for key, choice in PAGE_CHOICES.items()} | {
    "owner": "cluster,namespace,owner,team",
    "gpu": "cluster,node,gpu",
}


@router.get("/usage")
def usage(request: Request, views: Scoped, soon: Soon, scope: UsageScope, by: str = "", label: str = "") -> Response:
    """`by` is as on the command line. The form for labels gives only the prefix there, and the rest in `label`."""
    by = by + label.strip() if by in PREFIXES else by
    chosen = parse_by(by or ("team" if views.caller.sees_fleet or views.caller.departments else "workload"))
    keys = parse_by([_KEYS_OF_A_ROW.get(key, key) for key in chosen])
    columns = [
        *map(key_column, chosen),
        *(key_column(key, spare=True) if key in ("team", "node") else Column(key) for key in keys if key not in chosen),
        *MEASURES,
    ]
    is_hardware = all(key_named(key).subject is Subject.HARDWARE for key in keys)
    ask = partial(views.report, scope.period, by=keys, where=scope.where, team=scope.team, lists_unheld=is_hardware)
    if not (report := soon(lambda: ask(**report_for_table(request, "usage", columns)))):
        return show_pending(request, views, "Usage", views.interval(scope.period))
    return show(
        request,
        views,
        "usage.html",
        report=report,
        by=",".join(chosen),
        noun=" and ".join(map(noun_of, chosen)),
        columns=columns,
        usual_keys={key: noun_of(key) for key in PAGE_CHOICES},
        all_keys={key: noun_of(key) for key in REPORT_KEYS},
        prefixes=PREFIXES,
        choices=filter_choices(views, scope.period),
    )
