"""Stated limits, and the cache that keeps one slow query from holding up the others."""

import html
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuledger.api.queries.usage import QueueQuery
from gpuledger.web import limits
from gpuledger.web.cache import Cache, Work
from gpuledger.web.errors import Busy, TooMany
from tests.scenario import HOUR, START, Recording
from tests.web.conftest import CLOSED, FIRST, OPEN


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_periods_rows_addresses_and_bodies_have_limits(site, monkeypatch):
    assert "at most 1,100" in site.get("admin", "report", 400, **{"from": "2000-01-01"})["message"]
    site.get("admin", "report", 400, limit=limits.PAGE_ROWS + 1)
    site.get("admin", "report", 414, where="x" * limits.URL_CHARACTERS)
    with site.client("admin") as client:
        assert client.post("/api/v1/credits", content=b" " * (limits.BODY_BYTES + 1)).status_code == 413
        assert client.post("/sign-in", content=iter([b"x" * 10_000] * 2)).status_code == 413
        for size, status in ((limits.HEADER_BYTES - 1000, 200), (limits.HEADER_BYTES, 431)):
            assert client.get("/api/v1/me", headers={"X-Filler": "x" * size}).status_code == status
    monkeypatch.setattr("gpuledger.analysis.usage.team_scope.MOST_GROUPS", 20)
    assert "more than 20 groups" in site.get("admin", "report", 400, by="gpu,uid,hour")["message"]
    assert len(site.get("admin", "report", by="node,cluster")["rows"]) == 3


def test_the_first_pages_of_waste_are_those_of_the_whole_list(site, monkeypatch):
    monkeypatch.setattr("gpuledger.web.views.usage._FIRST_FINDINGS", 1)
    whole = site.get("admin", "waste", month=CLOSED)
    count = whole["totals"]["findings"]
    assert count > 1
    for offset in (0, 1):
        page = site.get("admin", "waste", month=CLOSED, limit=1, offset=offset)
        assert (page["findings"][0], page["totals"]) == (whole["findings"][offset], whole["totals"])
        assert page["omitted_findings"] == count - offset - 1


def test_wrong_tokens_are_limited_and_lock_nobody_out(own_site):
    with own_site() as site, site.client() as client:
        wrong = [client.get("/api/v1/me", headers={"Authorization": f"Bearer {n}"}) for n in range(12)]
        assert [one.status_code for one in wrong] == [401] * limits.FAILED_SIGN_INS + [429] * 2
        assert wrong[-1].headers["retry-after"] == "300"
        assert site.get("nlp", "me")["teams"] == ["nlp"]


def test_slow_queries_hold_up_nobody_else_and_run_once_for_all_who_wait(own_site, monkeypatch):
    release, calls, real = threading.Event(), [], QueueQuery.answer

    def waits(*arguments):
        calls.append(arguments)
        assert release.wait(60)
        return real(*arguments)

    monkeypatch.setattr(QueueQuery, "answer", waits)
    with own_site() as site, site.client("admin") as client, ThreadPoolExecutor(60) as pool:
        try:
            keys = ["team", "user", "qos"] * 20
            slow = [pool.submit(client.get, "/api/v1/queue", params={"by": key}) for key in keys]
            until(lambda: len(calls) == limits.SLOTS - 1)
            assert client.get("/healthz").status_code == 200
            assert site.get("nlp", "report")["rows"][0]["team"] == "nlp"
            assert not any(one.done() for one in slow)
        finally:
            release.set()
        assert {one.result().status_code for one in slow} == {200}
    assert len(calls) == 3


def test_a_large_ledger_answers_from_before_an_ingest_and_says_so(own_site, monkeypatch):
    with own_site() as site, site.client("nlp") as client:
        monkeypatch.setattr("gpuledger.web.background.usual_views", lambda _: ())
        monkeypatch.setattr(limits, "LARGE_LEDGER_ROWS", 1)

        def held(**headers):
            response = client.get(f"/api/v1/report?month={OPEN}", headers=headers)
            return response.json()["totals"]["held_gpu_hours"], "gpuledger-stale" in response.headers

        def ingest(hour):
            start = int((FIRST - START).total_seconds()) + hour * HOUR
            site.books.ingest(Recording().gpu("x", start, start + HOUR, "nlp/late", node="n9"))

        assert held() == (8, False)
        ingest(5)
        assert held() == (8, True)
        until(lambda: held() == (9, False))
        ingest(6)
        assert held(**{"Cache-Control": "no-cache"}) == (10, False)


def test_an_answer_is_renewed_only_once_in_a_while_during_a_round_of_the_schedule(own_site, monkeypatch):
    with own_site() as site, site.client("nlp") as client:
        monkeypatch.setattr("gpuledger.web.background.usual_views", lambda _: ())
        monkeypatch.setattr(limits, "LARGE_LEDGER_ROWS", 1)
        monkeypatch.setattr(limits, "RENEW_SECONDS", limits.STALE_SECONDS)
        monkeypatch.setattr("gpuledger.schedule.runner.Runner.is_ingesting", True)

        def held():
            return client.get(f"/api/v1/report?month={OPEN}").json()["totals"]["held_gpu_hours"]

        assert held() == 8
        start, begun, begin = int((FIRST - START).total_seconds()) + 5 * HOUR, [], Cache._start
        site.books.ingest(Recording().gpu("x", start, start + HOUR, "nlp/late", node="n9"))
        monkeypatch.setattr(Cache, "_start", lambda *arguments: begun.append(arguments) or begin(*arguments))
        assert held() == 8 and not begun
        monkeypatch.setattr(limits, "RENEW_SECONDS", 0)
        until(lambda: held() == 9)


def test_the_cache_keeps_to_its_size_and_keeps_no_failure():
    cache, runs = Cache(most_bytes=50_000), []

    def ask(key):
        return cache.answer(key, 1, Work(lambda: runs.append(key) or bytes(12_000)), "a").value()

    for key in "abcadab":
        ask(key)
    assert "".join(runs) == "abcdb"
    with pytest.raises(ZeroDivisionError):
        cache.answer("x", 1, Work(lambda: 1 / 0), "a")
    assert cache.answer("x", 1, Work(lambda: 2), "a").value() == 2


def test_large_work_runs_alone_a_callers_line_is_bounded_and_a_stop_answers_all(monkeypatch):
    monkeypatch.setattr(limits, "WAITING", 2)
    cache, release, started = Cache(), threading.Event(), []
    large = Work(lambda: (started.append(1), release.wait(60)), is_large=True)
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(cache.answer, key, 1, large, "a") for key in "xy"]
        until(lambda: len(cache._pending) == 2 and started)
        assert cache.answer("small", 1, Work(lambda: 1), "b").value() == 1
        with pytest.raises(TooMany):
            cache.answer("z", 1, large, "a")
        cache.close()
        assert [type(one.exception()) for one in waiting] == [Busy, Busy]
    release.set()
    assert started == [1]


def test_turns_go_round_the_callers_and_waiters_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "WAITING", 3)
    cache, release, order = Cache(), threading.Event(), []

    def ask(key, asker):
        return cache.answer(key, 1, Work(lambda: (order.append(key), release.wait(60)), is_large=True), asker)

    with ThreadPoolExecutor(4) as pool:
        try:
            for count, (key, asker) in enumerate([("a1", "a"), ("a2", "a"), ("a3", "a"), ("b1", "b")]):
                pool.submit(ask, key, asker)
                until(lambda count=count: order and len(cache._line) == count)
            with pytest.raises(TooMany):
                ask("a1", "a")
        finally:
            release.set()
    assert order == ["a1", "b1", "a2", "a3"]


def test_a_page_comes_without_its_slow_sections_and_links_to_itself_whole(large_site):
    line = large_site.ledger.statement(CLOSED).lines[0].id
    paths = "/?", "/team?team=nlp&", "/waste?check=held_idle&", "/capacity?", "/usage?by=node&", "/statements?"
    with large_site.client("finance") as large:
        for path in (*(f"{path}month={CLOSED}" for path in paths), f"/explain?line={line}"):
            (link,) = set(re.findall(r'class="empty pending".*?href="(.*?)"', large.get(path).text))
            assert html.unescape(link) == f"{path}&wait=1"
            whole = large.get(html.unescape(link)).raise_for_status().text
            assert "wait=1" not in whole and large.get(path).text == whole


def test_waste_that_would_not_fit_in_memory_is_refused_and_the_teams_page_still_shows(own_site, monkeypatch):
    monkeypatch.setattr("gpuledger.api.queries.planning.memory_bytes", lambda: 1000)
    with own_site() as site, site.client("nlp") as client:
        assert "half of the service's memory" in site.get("nlp", "waste", 400)["message"]
        page = client.get("/team").text
    assert "Too long a period" in page and "nlp held 8 GPU-hours" in page and "No waste" not in page
