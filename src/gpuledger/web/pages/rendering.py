"""Fills the templates. Every value is escaped, and a name that a template lacks is an error."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment

from gpuledger.core.findings import counted
from gpuledger.core.html.templates import FORMAT_FILTERS, create_environment
from gpuledger.model.measures import utilization_of_row
from gpuledger.model.results.usage import BUDGET_NOTE
from gpuledger.web.pages import formatting
from gpuledger.web.pages.links import PERIOD_KEYS, Links, parameter_of
from gpuledger.web.pages.navigation import navigation_for
from gpuledger.web.tables import ROWS_ON_A_PAGE, Column, usage_columns


@cache
def _environment() -> Environment:
    templates = create_environment("gpuledger.web")
    for function in FORMAT_FILTERS:
        templates.filters[function.__name__] = formatting.or_unknown(function)
    for helper in (formatting.share, formatting.day_name, formatting.month_name, formatting.with_code, counted):
        templates.filters[helper.__name__] = helper
    templates.filters["day_before"] = formatting.day_before
    templates.filters["utilization"] = utilization_of_row
    templates.globals |= {"period_name": formatting.period_name, "PERIOD_KEYS": PERIOD_KEYS, "budget_note": BUDGET_NOTE}
    templates.globals |= {"Column": Column, "ROWS_ON_A_PAGE": ROWS_ON_A_PAGE, "parameter_of": parameter_of}
    shared = "MEASURES", "FEW_MEASURES", "WORKLOAD_COLUMNS", "FINDING_COLUMNS", "key_column"
    templates.globals |= {name: getattr(usage_columns, name) for name in shared}
    templates.globals |= {"version": version("gpuledger"), "plotly_version": version("plotly")}
    return templates


def compile_templates() -> None:
    """Compiles all templates in advance, which takes longer than most pages do."""
    for name in _environment().list_templates():
        _environment().get_template(name)


def render(request: Request, template: str, values: Mapping[str, Any], status: int = 200) -> HTMLResponse:
    # An error can come before the request has been looked at. Jinja keeps the name `caller` for itself.
    reader, csrf_token = (getattr(request.state, name, None) for name in ("caller", "csrf_token"))
    frame: dict[str, Any] = {"links": Links(request), "reader": reader, "csrf_token": csrf_token, "updating": False}
    frame["applied_filters"] = getattr(request.state, "applied_filters", ())
    frame["navigation"] = reader and navigation_for(reader, values.get("features"), frame["links"].path)
    page = _environment().get_template(template).render({**frame, **values})
    return HTMLResponse(page.encode(errors="replace"), status)
