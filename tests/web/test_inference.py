"""A tenant sees its own calls and its own models, and nothing of other teams."""

import httpx
import pytest

from tests.analysis.inference.serving import SPREAD, Site
from tests.scenario import Books
from tests.web.conftest import serving

DEPARTMENTS = """
department = [{ name = "old", teams = "app", until = 2026-11-20 }, { name = "new", teams = "app", from = 2026-11-20 }]
"""


@pytest.fixture(scope="module")
def get(tmp_path_factory):
    site = Site().replica("llm/hidden-pod", "m", input=100).replica("search/own", "ranker", input=10)
    site.replica("secret/pod", "secret-model", input=10).calls("secret", "secret-api", input=5)
    site.calls("search", "m", input=25).calls("app", "m", input=5).calls("secret", "m", input=70).calls(
        "secret", "ranker", input=10
    )
    ledger = Books(tmp_path_factory.mktemp("inference") / "books", SPREAD + DEPARTMENTS).ingest(site).ledger
    tokens = {team: ledger.create_token(team=team)[1] for team in ("search", "platform", "app", "nobody")}
    tokens |= {name: ledger.create_token(department=name)[1] for name in ("old", "new")}
    with serving(ledger) as url:

        def ask(team, path="inference", /, **query):
            headers = {"Authorization": f"Bearer {tokens[team]}"}
            answer = httpx.get(f"{url}/api/v1/{path}", params=query, headers=headers, timeout=60)
            assert answer.status_code == 200, answer.text
            assert "secret" not in answer.text
            assert team == "platform" or "hidden" not in answer.text
            return answer.json()

        yield ask


def costs(report):
    return {tuple(row[key] for key in report["by"]): row["cost"] for row in report["rows"]}


def test_a_tenant_sees_its_own_models_and_calls(get):
    own = {("ranker", "search", "search"): "7.20", ("m", None, None): "1.80"}
    assert costs(get("search", by="model,team,namespace")) == own
    assert costs(get("search", by="model,caller")) == {("ranker", "(other teams)"): "7.20", ("m", "search"): "1.80"}
    assert costs(get("platform", by="caller,day")) == {("(other teams)", "2026-11-02"): "7.20"}
    assert get("nobody")["rows"] == []


def test_a_filter_finds_out_nothing_about_other_callers(get):
    assert get("platform", where="caller=sec*") == get("platform", where="caller=none*")


def test_a_callers_statement_and_its_explanation_name_no_other_caller(get):
    (line,) = (line for line in get("search", "statements/2026-11")["lines"] if line["charge"] == "shared")
    assert (line["amount"], line["input_tokens"]) == ("1.80", 180_000)
    assert any("180,000 input" in step for step in get("search", "explain", line=line["id"])["steps"])
    assert any("$1.80 is for" in step for step in get("search", "explain", month="2026-11", team="search")["steps"])


def test_a_team_that_only_calls_has_a_statement_and_an_explanation(get):
    assert get("app", "statements/2026-11")["total"] == "0.36"
    assert any("$0.36 is for" in step for step in get("app", "explain", month="2026-11", team="app")["steps"])


def test_a_department_sees_no_calls_from_before_a_team_joined_it(get):
    assert costs(get("old")) == {("m",): "0.36"}
    assert get("new", month="2026-11")["rows"] == []
