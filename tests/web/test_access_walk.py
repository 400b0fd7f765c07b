"""Walks every route of the OpenAPI document and every page as one tenant, and looks for traces of the others."""

import html
import io
import json
import zipfile

import pyarrow.parquet as pq
import pytest

from gpuledger.model.keys import REPORT_KEYS
from gpuledger.web import pages
from gpuledger.web.views.books import DOWNLOADS
from tests.scenario import HOUR, Recording, period
from tests.web.conftest import CLOSED, GLOB, OPEN, Served, serving

# All that belongs to the other teams, and to the fleet.
TRACES = ("nlp", "bert-secret", "r&d", "<i>pod", "research", "comet", "starry", "GPU-30", "GPU-50", "whole-fleet")
# Beside these, which are good, each parameter is tried with the values below, one at a time.
GOOD = {"name": ("vision", "worker", "n1"), "month": (OPEN,), "team": ("vision",)}
TRIED = {
    "month": (CLOSED, "2020-01"),
    "by": (*(",".join(REPORT_KEYS[n::3]) for n in range(3)), "label:app", "team", "node", "workload", "size"),
    "where": ("team!=vision", "node=*-node", "workload=bert*,gpu=x"),
    "team": ("*", "nl", "vision"),
    "name": ("bert-secre", "*", "n2", "uid-2-" + OPEN[-2:]),
    "workload": ("worker", "bert-secre"),
    "model": ("blend",),
    "kind": tuple(DOWNLOADS),
    "view": ("days", "teams", "months", "workloads"),
    "check": ("held_idle", "unheld_card"),
}


def text_of(response):
    content = response.content
    if content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as book:
            content = b"".join(map(book.read, book.namelist()))
    elif content.startswith(b"PAR1"):
        content = str(pq.read_table(io.BytesIO(content)).to_pylist()).encode()
    # An address such as `by=user&download=` has the name r&d in it, by chance.
    content = content.replace(b"&amp;download=", b" download=")
    text = html.unescape(content.decode(errors="replace") + str(response.headers.get("location")))
    return text.replace("\\u003c", "<").replace("\\u003e", ">").replace("\\u0026", "&")


def requests(site, paths, months=(CLOSED, OPEN)):
    lines = [line.id for month in months for line in site.ledger.statement(month).lines]
    for path, methods in paths.items():
        parameters = methods.get("get", {}).get("parameters", [])
        names = {one["name"] for one in parameters}
        needed = {one["name"]: GOOD.get(one["name"], ("x",)) for one in parameters if one.get("required")}
        tried = [{}, *({name: value} for name, values in (TRIED | {"line": lines}).items() for value in values)]
        tried += [{name: value} for name, values in needed.items() for value in values]
        for more in (one for one in tried if "get" in methods and {*one} <= names):
            given = {name: values[0] for name, values in needed.items()} | more
            yield path.format(**given), {name: value for name, value in given.items() if f"{{{name}}}" not in path}


def page_paths():
    from fastapi import FastAPI
    from fastapi.openapi.utils import get_openapi

    def routes_of(router):
        for route in router.routes:
            yield from routes_of(inner) if (inner := getattr(route, "original_router", None)) else [route]

    app = FastAPI()
    for route in routes_of(pages.router):
        app.add_api_route(route.path, route.endpoint, methods=route.methods)
    return get_openapi(title="pages", version="0", routes=app.routes)["paths"]


@pytest.mark.parametrize("part", ["api", "pages"])
def test_a_tenant_finds_no_trace_of_another(site, part):
    with site.client("vision") as client:
        paths = client.get("/openapi.json").json()["paths"] if part == "api" else page_paths()
        assert len(paths) >= 8
        asked, answered = set(), set()
        for path, query in requests(site, paths):
            response = client.get(path, params=query)
            assert response.status_code < 500, (path, query)
            found = [one for one in (*TRACES, str(site.books.folder)) if one in text_of(response)]
            assert not found, (path, query, response.text[:2000])
            asked.add(path)
            answered |= {path} if response.status_code < 400 else set()
    closed_to_tenants = {"/api/v1/capacity", "/api/v1/log", "/api/v1/rates", "/capacity"}
    closed_to_tenants |= {"/admin", "/log", "/tokens", "/case", "/hardware", "/certification"}
    closed_to_tenants |= {"/api/v1/faults", "/api/v1/faults/credits", "/api/v1/reliability"}
    assert {path for path in asked - answered if "2020-01" not in path} <= closed_to_tenants


def test_the_traces_are_there_to_be_found(site):
    with site.client("admin") as client:
        text = "".join(text_of(client.get(f"/api/v1/{path}")) for path in ("report?by=team,workload,gpu", "budget"))
        text += text_of(client.get("/api/v1/report?by=namespace")) + text_of(client.get("/api/v1/report?where=gpu=x"))
        text += text_of(client.get("/api/v1/waste"))
        workbook = text_of(client.get(f"/api/v1/statements/{CLOSED}/download?kind=xlsx"))
    assert [one for one in TRACES if one not in text] == [] and "r&d" in workbook


@pytest.mark.parametrize(
    ("path", "theirs"),
    [
        *((f"{path}=", "bert-secret") for path in ("job?name", "timelines/workload?name", "explain?workload")),
        *((f"{path}=", "nlp") for path in ("timelines/team?name", "report?team", "report?where=team", "budget?team")),
        ("month-to-date?team=", "nlp"),
        ("job?name=", "nlp/worker"),
        ("timelines/node?name=", "nlp-node"),
        ("waste?where=workload=", "bert-secret"),
        ("compare?where=team=", "nlp"),
        ("queue?where=team=", "nlp"),
    ],
)
def test_what_is_anothers_looks_like_what_does_not_exist(site, path, theirs):
    with site.client("vision") as client:
        real, none = (client.get(f"/api/v1/{path}{name}") for name in (theirs, "no-such"))
    assert (real.status_code, real.text.replace(theirs, "no-such")) == (none.status_code, none.text)


def test_anothers_statement_line_looks_like_none(site):
    line = site.ledger.statement(CLOSED, team="nlp").lines[0].id
    assert site.get("vision", "explain", 404, line=line) == site.get("vision", "explain", 404, line=line[:8] + "0" * 12)
    assert site.get("nlp", "explain", line=line)["line"]["id"] == line


def test_a_name_with_a_glob_and_a_comma_is_only_a_name(site):
    for path in ("report", "queue", "compare"):
        assert [row["team"] for row in site.get(GLOB, path)["rows"]] == [GLOB]
    assert site.get(GLOB, "budget")["rows"] == []
    assert [one["team"] for one in site.get(GLOB, "waste")["findings"] if one["team"] not in (None, GLOB)] == []


def test_a_workload_that_moved_between_teams_shows_each_its_own_part(books):
    rules = '[[team]]\nname = "old"\nmatch = { namespace = "a" }\nuntil = 2026-11-02\n[[team]]\nname = "new"\n'
    books.configure(rules + 'match = { namespace = "a" }\n')
    books.ingest(Recording().gpu(0, -2 * HOUR, 3 * HOUR, "a/job", step=120))
    assert books.ledger.job("job", period(-2 * HOUR, 3 * HOUR)).team == "new, old"
    tokens = {team: books.ledger.create_token(team=team)[1] for team in ("old", "new")}
    with serving(books.ledger) as url:
        for team, hours in (("old", 2), ("new", 3)):
            site = Served(books, tokens, url)
            shown = [site.get(team, path, name="job") for path in ("job", "timelines/workload")]
            shown.append(site.get(team, "explain", workload="job"))
            assert [one["totals"]["held_gpu_hours"] for one in shown] == [hours] * 3
            assert {"old": '"new"', "new": '"old"'}[team] not in json.dumps(shown)
