"""Puts the service's routes, pages and middleware together into one application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import anyio
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles

from gpuledger.core.errors import GpuLedgerError
from gpuledger.web import openapi, pages
from gpuledger.web.auth import sign_in
from gpuledger.web.auth.middleware import AccessMiddleware
from gpuledger.web.background import BackgroundTasks
from gpuledger.web.dependencies import Scoped, refuse_unknown_parameters
from gpuledger.web.forms import routes as forms
from gpuledger.web.responses import as_json, respond_to_error
from gpuledger.web.routes import actions, decisions, hardware, reading
from gpuledger.web.state import AppState

# Each request that waits for a query holds a thread.
_THREADS = 256
_probes = APIRouter(include_in_schema=False)


def create_app(app_state: AppState, *, prefix: str = "", host: str = "localhost") -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        anyio.to_thread.current_default_thread_limiter().total_tokens = _THREADS
        tasks = BackgroundTasks(app_state)
        tasks.start()
        try:
            yield
        finally:
            await anyio.to_thread.run_sync(tasks.stop)

    app = FastAPI(
        openapi_url=None, lifespan=lifespan, redirect_slashes=False, dependencies=[Depends(refuse_unknown_parameters)]
    )
    app.state.app_state, app.state.document = app_state, cache(lambda: openapi.build_document(app, prefix))
    of_api = (reading.router, decisions.router, actions.router, hardware.router)
    for router in (_probes, *of_api, sign_in.router, pages.router, forms.router):
        app.include_router(router)
    static = StaticFiles(directory=Path(__file__).with_name("static"), check_dir=False)
    app.mount("/static", static)
    for kind in (GpuLedgerError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, respond_to_error)
    app.add_middleware(AccessMiddleware, app_state=app_state, prefix=prefix, host=host)
    return app


@_probes.api_route("/healthz", methods=["GET", "HEAD"])
async def healthz() -> Response:
    """Tells that the process answers. It touches no file and waits for no thread."""
    return as_json({"status": "ok"})


@_probes.api_route("/readyz", methods=["GET", "HEAD"])
def readyz(request: Request) -> Response:
    """Tells that the ledger can be read. A failing source is no reason to take the pages away."""
    request.app.state.app_state.served.read_request_state()
    return as_json({"status": "ready"})


@_probes.get("/metrics")
def metrics(views: Scoped) -> Response:
    return Response(views.metrics(), media_type="text/plain; version=0.0.4; charset=utf-8")


@_probes.get("/openapi.json")
@_probes.get("/api/v1/openapi.json")
def openapi_document(request: Request) -> Response:
    return as_json(request.app.state.document())


@_probes.get("/static/plotly.min.js")
def plotly_script() -> Response:
    spec = find_spec("plotly")
    assert spec and spec.origin
    script = Path(spec.origin).with_name("package_data") / "plotly.min.js"
    return FileResponse(script, media_type="text/javascript", headers={"Cache-Control": "max-age=86400"})
