"""The parts that all pages have around their content: the period, the filters, late sections and downloads."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache, partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request, Response

from gpuledger.core import times
from gpuledger.core.period import Period
from gpuledger.core.times import Interval
from gpuledger.model.results.service import NotFound
from gpuledger.model.results.usage import Report
from gpuledger.web.dependencies import Scoped, read_period
from gpuledger.web.pages.links import Links
from gpuledger.web.pages.rendering import render
from gpuledger.web.tables import ROWS_ON_A_PAGE, Arrangement, Column, Tables
from gpuledger.web.tables.files import download_table
from gpuledger.web.tables.usage_columns import FINDING_COLUMNS
from gpuledger.web.views import Views
from gpuledger.web.views.base import ALL_ROWS

T = TypeVar("T")


class Sections:
    """Gets the sections of a page that may be slow, or None for one that is not ready.

    A page that lacks a section asks for itself again, with `wait`.
    """

    def __init__(self, views: Scoped, wait: bool = False, download: str = "") -> None:
        self._views, self._wait = views, wait or bool(download)

    def __call__(self, ask: Callable[[], T]) -> T | None:
        return ask() if self._wait else self._views.if_ready(ask)


Soon = Annotated[Sections, Depends()]


def whole_report(
    views: Views,
    period: Period | None,
    by: str,
    where: dict[str, str],
    with_checks: bool = False,
    team: str | None = None,
) -> Report:
    """Returns a report with all of its rows."""
    return views.report(period, by=by, where=where, team=team, limit=ALL_ROWS, with_checks=with_checks)


def hardware_choices(views: Views, period: Period | None) -> dict[str, list[str]]:
    rows = views.report(period, by="cluster,gpu_model", with_checks=False).rows
    return {key: sorted({value for row in rows if (value := row[key])}) for key in ("cluster", "gpu_model")}


def team_choices(views: Views) -> dict[str, list[str]]:
    teams = views.teams()
    return {"team": teams} if len(teams) > 1 else {}


def filter_choices(views: Views, period: Period | None) -> dict[str, list[str]]:
    """Returns the teams, clusters and GPU models that the form for filters offers."""
    return team_choices(views) | hardware_choices(views, period)


def month_of(views: Views, period: Period | None) -> str:
    """Returns the month whose statement and budgets go with a period, which is the month that it ends in."""
    start_ms, end_ms = views.interval(period)
    # Dates that run on into the future go with the present month.
    return max(views.month_at(start_ms), min(views.month_at(end_ms - 1), views.this_month))


def edges_of(interval: Interval) -> dict[str, datetime]:
    """Returns a period as a heading takes it, for a page that has no result to take it from."""
    return {"start": times.to_datetime(interval[0]), "end": times.to_datetime(interval[1])}


def report_for_table(
    request: Request, name: str, columns: Sequence[Column], size: int = ROWS_ON_A_PAGE
) -> dict[str, Any]:
    """Returns the arguments with which a report does a table's sorting and paging, as it is quicker at both."""
    order = Arrangement.read(request.query_params, name, columns, size)
    sort = [f"{order.column.key}:{'desc' if order.descends else 'asc'}"] if order.column else []
    return {"sort": sort, "limit": ALL_ROWS if order.is_download else size, "offset": order.offset}


def findings_for_table(request: Request, size: int) -> dict[str, Any]:
    """Returns the arguments for the waste that the table `findings` needs: one page, or all if it has to sort them."""
    order = Arrangement.read(request.query_params, "findings", FINDING_COLUMNS, size)
    return {"limit": ALL_ROWS} if order.column or order.is_download else {"limit": size, "offset": order.offset}


def show_pending(request: Request, views: Views, name: str, interval: Interval | None, **values: Any) -> Response:
    """Renders the placeholder for a page of which nothing is ready."""
    return show(request, views, "pending.html", name=name, period=interval and edges_of(interval), **values)


def show(
    request: Request, views: Views, template: str, *, about: Sequence[str | None] = (), **values: object
) -> Response:
    """Renders a page, with the values that the frame around every page needs, or else the table that it is asked for.

    A download is named after its table, the teams and the period. `about` replaces the last two.
    """
    presets = {
        "This month": {"month": views.this_month},
        "Last month": {"month": times.month_after(views.this_month, -1)},
    }
    presets |= {"24 h": {"last": "24h"}, "7 d": {"last": "7d"}, "30 d": {"last": "30d"}}
    frame = {
        "zone": views.timezone,
        "currency": views.currency,
        "months": views.months()[::-1],
        "presets": presets,
        "default_period": {"month": views.default_period.month},
        "choices": {},
        "features": views.features(),
        "departments_of_teams": cache(partial(_find_departments, request, views)),
        "updating": views.is_stale,
    }
    tables = Tables(request.query_params)
    page = render(request, template, frame | values | {"page_tables": tables})
    if not (asked := request.query_params.get("download")):
        return page
    if tables.download is None:
        raise NotFound("This page has no such table, or the table has no rows in this period.")
    about = about or _describe_scope(request, views)
    return download_table(tables.download, asked.rpartition(".")[2], about, views.currency)


def _find_departments(request: Request, views: Views) -> dict[str, str]:
    """Returns the departments that each team was in during the page's period. Only a page that names a team asks."""
    if not views.features().departments or views.caller.role == "user":
        return {}
    tree, names = views.if_ready(lambda: views.departments(_period_of(request))), dict[str, list[str]]()
    for row in tree.rows if tree else ():
        if row.team and row.department:
            names.setdefault(row.team, []).append(row.department)
    return {team: ", ".join(own) for team, own in names.items()}


def _period_of(request: Request) -> Period | None:
    return read_period(*map(Links(request).period.get, ("from", "to", "month", "last")))


def _describe_scope(request: Request, views: Views) -> list[str | None]:
    """Returns the teams, the period and the filters that the page's figures keep to."""
    links = Links(request)
    applied = {key: name for key, name in links.filters.items() if key in getattr(request.state, "applied_filters", ())}
    period = views.name_period(views.interval(_period_of(request)))
    return [views.name_teams(applied.pop("team", None)), period, *applied.values()]
