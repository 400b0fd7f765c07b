"""The API's routes and the whole pages. Each is the first request to a new service, which has nothing cached."""

import asyncio
import html
from functools import partial

import httpx
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts

from benchmarks.harness.commands import Cost, fresh_ledger
from benchmarks.harness.errors import BenchmarkError
from benchmarks.pages.service import PENDING
from benchmarks.wide.site import Case, Site, require_all, time_call
from gpuledger.web.app import create_app
from gpuledger.web.state import AppState

_OF_A_MONTH = (
    *("actions/log", "actions/saved", "budget", "capacity", "changes", "compare", "data-health", "departments"),
    *("faults", "faults/credits", "inference", "queue", "rates", "reconcile", "reliability", "report", "waste"),
)
_ROUTES = (
    *(f"{name}?month={{month}}" for name in _OF_A_MONTH),
    *("actions", "log", "me", "openapi.json", "statements", "teams"),
    "explain?line={line}",
    "job?name={pod}",
    "month-to-date?month={month}&team={team}",
    "search?month={month}&q=detector-1",
    "statements/{month}",
    "statements/{month}/download?kind=html&team={team}",
    "timelines/node?month={month}&name={node}",
    "timelines/team?month={month}&name={team}",
    "timelines/workload?name={pod}",
)
_PAGES_OF_A_MONTH = (
    *("/", "/actions", "/capacity", "/changes", "/data-health", "/departments", "/hardware", "/inference", "/me"),
    *("/reconciliation", "/statements", "/usage", "/waste"),
)
_GETS = (
    *(f"/api/v1/{route}" for route in _ROUTES),
    *(f"{path}?month={{month}}" for path in _PAGES_OF_A_MONTH),
    *("/admin", "/healthz", "/log", "/metrics", "/openapi.json", "/readyz", "/tokens"),
    "/explain?line={line}",
    "/node?month={month}&name={node}",
    "/search?month={month}&q=detector-1",
    "/team?month={month}&team={team}",
    "/usage?month={month}&by=workload",
    "/workload?name={pod}",
)
# A form's fields stand in the place of a query.
_PREVIEWS = (
    "/forms/close?month={month}&force=Timing",
    "/forms/credit?team={team}&kind=credit&amount=10&month={month}&reason=Timing",
    "/forms/reassign?workload={pod}&payer=search&reason=Timing",
)
# These show one stored record or none. A form is timed by its preview, which also draws up its fields.
_LEFT_OUT = (
    *("/case", "/certification", "/receipt", "/snooze", "/forms/{name}", "/static/plotly.min.js"),
    *("/sign-in", "/sign-in/provider", "/sign-in/callback"),
)


def list_cases() -> list[Case]:
    with fresh_ledger() as ledger:
        routes = iter_route_contexts(create_app(AppState(ledger)).routes)
        paths = [route.path for route in routes if "GET" in (route.methods or ())]
    require_all("routes", paths, (address.partition("?")[0] for address in _GETS), _LEFT_OUT)
    requests = [*(("GET", address) for address in _GETS), *(("POST", address) for address in _PREVIEWS)]
    return [Case(" ".join(request), partial(_run, *request)) for request in requests]


def _run(method: str, template: str, site: Site) -> Cost:
    ledger, address = site.open(), site.fill(template)
    role = {"user": site.user} if address.startswith("/me?") else {"admin": True}
    token, app = ledger.create_token(**role)[1], create_app(AppState(ledger))
    return time_call(lambda: asyncio.run(_request(app, token, method, address)))


async def _request(app: FastAPI, token: str, method: str, address: str) -> None:
    transport, headers = httpx.ASGITransport(app), {"Authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers) as client:
        if method == "POST":
            url = httpx.URL(address)
            reply = await client.post(url.path, data=dict(url.params))
        elif link := PENDING.search((reply := await client.get(address)).text):
            reply = await client.get(html.unescape(link[1]))
    if reply.status_code != 200:
        raise BenchmarkError(f"{method} {address} failed with {reply.status_code}:\n{reply.text[-3000:]}")
