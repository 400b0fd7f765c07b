"""A user sees that user's own workloads, in any team, and nothing else."""

import html
import re

import pytest

from gpuledger import InputError
from tests.web.conftest import OPEN, Served, serving
from tests.web.people import OTHERS, RATE, books_of_people
from tests.web.test_access_walk import page_paths, requests, text_of

PROXY = '[service.proxy]\naddresses = ["127.0.0.1"]\nteam_group_prefix = "team-"\nuser_groups = ["staff"]\n'


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    books = books_of_people(tmp_path_factory.mktemp("people") / "books").configure(RATE + PROXY)
    tokens = {user: books.ledger.create_token(user=user)[1] for user in ("ana", "a*", "nobody")}
    tokens["admin"] = books.ledger.create_token(admin=True)[1]
    with serving(books.ledger) as url:
        yield Served(books, tokens, url)


def test_a_report_has_the_users_own_workloads_in_every_team(people):
    report = people.get("ana", "report", by="team,workload")
    held = {(row["team"], row["workload"]): row["held_gpu_hours"] for row in report["rows"]}
    assert held == {("vision", "notebook"): 4, ("vision", "worker"): 4, ("nlp", "tuning"): 4, ("vision", "7001"): 2}
    assert (report["totals"]["cost"], report["totals"]["capacity_gpu_hours"]) == ("28.00", None)
    assert people.get("ana", "report", where="user=bo")["rows"] == people.get("nobody", "report")["rows"] == []
    assert [row["workload"] for row in people.get("a*", "report", by="workload")["rows"]] == ["starry"]


def test_advice_is_about_the_users_own_workloads(people):
    waste, job = people.get("ana", "waste"), people.get("ana", "job", name="notebook")
    for found in ([one for one in waste["findings"] if one["from"]], job["waste"]):
        assert [(one["code"], one["workload"], one["cost"]) for one in found] == [("held_idle", "notebook", "8.00")]
    assert waste["totals"]["gpu_hours"] == 4


@pytest.mark.parametrize("path", ["job", "timelines/workload"])
def test_a_teammates_workload_looks_like_none(people, path):
    assert people.get("ana", path, name="worker")["totals"]["held_gpu_hours"] == 4
    assert people.get("ana", path, name="7001")["totals"]["held_gpu_hours"] == 2
    none = people.get("ana", path, 404, name="no-such")["message"]
    for name in ("bos-secret", "7002", "speech/worker"):
        assert people.get("ana", path, 404, name=name)["message"].replace(name, "no-such") == none


def test_no_route_or_page_shows_a_user_anything_else(people):
    with people.client("admin") as client:
        everything = client.get("/api/v1/report?by=user,team,workload,gpu").text
        assert [one for one in OTHERS if one not in everything] == []
        paths = client.get("/openapi.json").json()["paths"]
    answered, refused = set(), set()
    with people.client("ana") as client:
        for path, query in requests(people, paths | page_paths(), months=[OPEN]):
            if path not in refused:
                response = client.get(path, params=query)
                assert response.status_code < 500, (path, query)
                assert [one for one in OTHERS if one in text_of(response)] == [], (path, query)
                if response.status_code == 403:
                    refused.add(path)
                else:
                    answered.add(path.removeprefix("/api/v1/"))
        changes = [path.format(month=OPEN) for path, methods in paths.items() if "post" in methods]
        assert {client.post(path, json={}).status_code for path in changes} == {403}
    pages = "/", "/me", "/workload", "/search"
    assert answered == {*pages, "me", "report", "queue", "waste", "job", "search", "timelines/workload"}


@pytest.mark.parametrize("groups", ["staff", "team-vision"])
def test_every_link_of_a_persons_pages_leads_somewhere(people, groups):
    """With `team-vision`, Ana may not see the team nlp, and still gets to the pod that she ran for it."""
    with people.client(follow_redirects=True) as client:
        client.headers.update({"X-Forwarded-User": "ana", "X-Forwarded-Groups": groups})
        page = client.get("/me").text
        assert "You held 14.0 GPU-hours, for $28.00" in page and "bos-secret" not in page
        assert re.search(r"\$8\.00</b><small>1 finding.*?Held and idle\.</b> Stop it", page, re.S)
        page += client.get("/workload?name=tuning").raise_for_status().text
        links = {html.unescape(link) for link in re.findall(r'<a [^>]*href="(/[^"#]*)', page) if ".sort=" not in link}
        assert any("name=tuning" in link for link in links)
        assert [link for link in links if client.get(link).status_code != 200] == []


def test_a_user_starts_on_their_own_page(people):
    with people.client("nobody", follow_redirects=True) as client:
        assert "You held no GPU in this period" in client.get("/").text


@pytest.mark.parametrize("asked", [{"user": " "}, {"user": "ana", "team": "nlp"}, {"user": "ana", "admin": True}])
def test_a_users_token_is_for_one_user_alone(books, asked):
    with pytest.raises(InputError, match="--user"):
        books.ledger.create_token(**asked)


def test_a_person_finds_only_their_own_by_search(people):
    def found(text):
        return {(one["name"], one["held_gpu_hours"]) for one in people.get("ana", "search", q=text)["matches"]}

    assert found("700") == {("7001", 2)} and found("worker") == {("worker", 4)}
    assert found("vision") == {("vision", 10)} and found("n1") == {("n1", 12)}
    assert found("7002") == found("bos-secret") == found("speech") == found("uid-3") == set()
    with people.client("ana") as client:
        assert "No matches" in client.get("/search?q=work&team=speech").raise_for_status().text
