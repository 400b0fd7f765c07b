"""A small ledger of four teams, and real servers on loopback."""

import gc
import shutil
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import httpx
import pytest

import gpuledger
from gpuledger.web import limits
from gpuledger.web.server import Server
from tests.scenario import A100, H100, HOUR, START, Books, Recording, stop_clock

MARKUP, GLOB = "<b>r&d</b>", "v*,nlp"
TEAMS = ("vision", "nlp", MARKUP, GLOB)
FIRST = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
FIRST_BEFORE = (FIRST - timedelta(days=1)).replace(day=1)
OPEN, CLOSED = f"{FIRST:%Y-%m}", f"{FIRST_BEFORE:%Y-%m}"
SETTINGS = f"""
[[rate]]
per_gpu_hour = "1.3333"
[[rate]]
gpu_model = "*H100*"
per_gpu_hour = "3.50"
match = {{ team = ["vision", "nlp"] }}

[[team]]
name = "{MARKUP}"
match = {{ namespace = "research" }}
[[team]]
name = "{GLOB}"
match = {{ namespace = "starry" }}

[[budget]]
team = "vision"
amount = "500.00"
[[budget]]
team = "nlp"
amount = "10.00"
[[budget]]
name = "whole-fleet"
amount = "1000.00"
"""
# In the first four hours of both months: holder, node, model, cards, utilization. Two teams have a pod `worker`.
PODS = (
    ("vision/resnet", "n1", H100, 2, 80),
    ("vision/worker", "n2", A100, 1, 0),
    ("nlp/bert-secret", "n1", H100, 1, 60),
    ("nlp/worker", "nlp-node", A100, 1, 0),
    ("research/<i>pod", "n2", A100, 1, 40),
    ("starry/comet", "n2", A100, 1, 30),
)


def fleet(first):
    start = int((first - START).total_seconds())
    end, recording = start + 4 * HOUR, Recording()
    for number, (holder, node, model, cards, util) in enumerate(PODS):
        for card in range(cards):
            readings = {
                "util": util,
                "occupancy": util / 200,
                "memory": 400 * util,
                "temperature": 35 + util // 2,
                "power": lambda at, util=util: 55 + 5 * util + at // 120 % 2 * 2,
            }
            recording.gpu(f"{number}{card}", start, end, holder, node=node, model=model, step=120, **readings)
        uid = f"uid-{number}-{first:%m}"
        recording.pod(holder, start, end, cards, node=node, uid=uid)
        own = dict(zip(("namespace", "pod"), holder.split("/"), strict=True)) | {"uid": uid}
        recording.series("kube_pod_created", own, first.timestamp() - 60 * (number + 1), start, end, 120)
    return recording.gpu("free", start, end, node="n1", step=120, util=0, power=60)


@contextmanager
def running(ledger, **options):
    ready = threading.Event()
    server = Server(ledger, **{"listen": "127.0.0.1:0", **options}, on_ready=lambda _: ready.set())
    thread = threading.Thread(target=server.run, daemon=True)
    # A busy service collects garbage every few seconds, and would each time walk all that the test run has in memory.
    gc.freeze()
    thread.start()
    try:
        assert ready.wait(60)
        yield server
    finally:
        server.should_exit = True
        thread.join(60)
        gc.unfreeze()


@contextmanager
def serving(ledger, **options):
    with running(ledger, **options) as server:
        yield server.url


class Served:
    def __init__(self, books, tokens, url):
        self.books, self.tokens, self.url = books, tokens, url
        self.ledger, self.path, self.config = books.ledger, books.path, books.config

    def client(self, who=None, **options):
        headers = {"Authorization": f"Bearer {self.tokens[who]}"} if who else {}
        return httpx.Client(base_url=self.url, headers=headers, **{"timeout": 120, "verify": False, **options})

    def get(self, who, path, expect=200, **parameters):
        with self.client(who) as client:
            response = client.get(f"/api/v1/{path}", params=parameters)
        assert response.status_code == expect, response.text
        return response.json()


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    books = Books(tmp_path_factory.mktemp("web") / "books", SETTINGS).ingest(fleet(FIRST_BEFORE), fleet(FIRST))
    ledger = books.ledger
    assert ledger.close(CLOSED, force="Only four hours were recorded.").outcome == "closed"
    ledger.credit("nlp", "1.50", reason="Outage of nlp-node", month=OPEN)
    tokens = {team: ledger.create_token(team=team)[1] for team in TEAMS}
    tokens["admin"] = ledger.create_token(admin=True, name="ops")[1]
    tokens["finance"] = ledger.create_token(finance=True)[1]
    return books, tokens


@pytest.fixture(scope="session")
def site(prepared):
    """Shared by all tests, so none may change its ledger."""
    with serving(prepared[0].ledger) as url:
        yield Served(*prepared, url)


@pytest.fixture
def own_site(prepared, tmp_path):
    """Serves a copy, with more settings if need be: `with own_site("[service]...") as site`."""

    @contextmanager
    def serve(more_settings="", **options):
        books = Books(tmp_path / "copy", SETTINGS + more_settings)
        with gpuledger.Ledger(prepared[0].path)._store.write():
            shutil.copytree(prepared[0].path, books.path, ignore=shutil.ignore_patterns("*-shm"))
        with running(books.ledger, **options) as server:
            served = Served(books, dict(prepared[1]), server.url)
            served.server = server
            yield served

    return serve


@pytest.fixture
def large_site(own_site, monkeypatch):
    """On which no section is ready in time, and no new hour makes an answer stale."""
    stop_clock(time.time())
    monkeypatch.setattr("gpuledger.web.background.usual_views", lambda _: ())
    monkeypatch.setattr(limits, "LARGE_LEDGER_ROWS", 1)
    monkeypatch.setattr(limits, "PAGE_SECONDS", 0)
    with own_site() as site:
        yield site
