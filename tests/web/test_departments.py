"""A department's token sees a team only for the time in which the team was under the department."""

import json

import pytest
from starlette.datastructures import Headers

from gpuledger import InputError
from gpuledger.books.exports.html.statement_page import statement_html
from gpuledger.model.settings.sections.service import Proxy
from gpuledger.web.auth.access import caller_from_proxy
from tests.books.months import accept_all_breaks, errors, jobs
from tests.scenario import DAY, HOUR, Books, Sacct, stop_clock, unix
from tests.web.conftest import Served, serving
from tests.web.test_access_walk import page_paths, text_of

SETTINGS = """
rate = [{ per_gpu_hour = 2 }]
team = [{ name_from = "team" }]
department = [
    { name = "science" },
    { name = "physics", parent = "science", teams = "optics" },
    { name = "physics", teams = "mover", until = 2026-11-16 },
    { name = "arts", teams = "poetry" },
    { name = "arts", teams = "mover", from = 2026-11-16 },
    { name = "empty" },
]
budget = [
    { team = "*", amount = 500 },
    { department = "*", amount = 700 },
    { name = "whole-year", team = "mover", amount = 900, per = "period", from = 2026-10-01, until = 2027-10-01 },
]
"""
JOBS = (
    "laser optics 1 11-02 10",
    "first mover 1 10-05 1",
    "early mover 1 11-03 3",
    "across mover 1 11-15T20 10",
    "secret-late mover 1 11-20 100",
    "secret-ode poetry 1 11-04 7",
)
TRACES = ("secret", "poetry", "arts", "whole-year")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    stop_clock(unix(40 * 86400))
    books = Books(tmp_path_factory.mktemp("tree") / "books", SETTINGS).ingest(jobs(*JOBS))
    tokens = {name: books.ledger.create_token(department=name)[1] for name in ("science", "arts", "empty")}
    tokens["both"] = books.ledger.create_token(department="science", team="poetry")[1]
    tokens["finance"] = books.ledger.create_token(finance=True)[1]
    with serving(books.ledger) as url:
        yield Served(books, tokens, url)
    stop_clock(None)


@pytest.fixture(autouse=True)
def december():
    stop_clock(unix(40 * 86400))


def held(answer):
    return {row["team"]: row["held_gpu_hours"] for row in answer["rows"] if row["team"]}


@pytest.mark.parametrize(
    ("who", "hours"),
    [
        ("science", {"optics": 10, "mover": 7}),
        ("arts", {"poetry": 7, "mover": 106}),
        ("both", {"optics": 10, "mover": 7, "poetry": 7}),
        ("empty", {}),
    ],
)
def test_reports_and_statements_have_only_the_departments_own_time(served, who, hours):
    assert held(served.get(who, "report", month="2026-11")) == hours
    assert held(served.get(who, "departments", month="2026-11")) == hours
    assert served.get(who, "teams")["teams"] == sorted(hours)
    statement = served.get(who, "statements/2026-11", 200 if hours else 404)
    assert {one["team"]: one["held_gpu_hours"] for one in statement.get("teams", ())} == hours
    assert float(statement.get("total", 0)) == 2 * sum(hours.values())


def test_a_condition_lets_nothing_more_through(served):
    assert served.get("science", "report", month="2026-11", where="department=arts")["rows"] == []
    assert held(served.get("science", "report", month="2026-11", where="department=*")) == {"optics": 10, "mover": 7}
    served.get("science", "statements/2026-11", 404, department="arts")
    assert served.get("finance", "statements/2026-11", department="arts")["total"] == "226.00"


def test_a_job_that_runs_across_the_move_shows_each_department_its_part(served):
    for who, hours in (("science", 4), ("arts", 6)):
        shown = [served.get(who, path, name="across") for path in ("job", "timelines/workload")]
        shown.append(served.get(who, "explain", workload="across"))
        assert [one["totals"]["held_gpu_hours"] for one in shown] == [hours] * 3
        (line,) = (one for one in served.get(who, "statements/2026-11")["lines"] if one["team"] == "mover")
        assert served.get(who, "explain", line=line["id"])["totals"]["cost"] == line["amount"]
    real, none = (json.dumps(served.get("science", "job", 404, name=name)) for name in ("secret-late", "no-such"))
    assert real.replace("secret-late", "no-such") == none


def test_what_cannot_be_cut_is_given_only_for_a_time_wholly_inside(served):
    served.get("science", "month-to-date", 403, team="mover", month="2026-11")
    assert served.get("science", "timelines/team", name="mover", month="2026-11")["totals"]["held_gpu_hours"] == 7
    assert served.get("science", "timelines/team", name="mover", month="2026-10")["totals"]["held_gpu_hours"] == 1
    served.get("arts", "timelines/team", 404, name="optics", month="2026-10")
    budgets = served.get("science", "budget", month="2026-11")["rows"]
    assert {row["name"]: row["spent"] for row in budgets} == {"science": "34.00", "physics": "34.00", "optics": "20.00"}
    assert [row["team"] for row in served.get("science", "compare", month="2026-11")["rows"]] == ["optics"]


def test_no_route_or_page_has_a_trace_of_another_department(served):
    values = {"month": "2026-11", "team": "mover", "name": "mover", "by": "team,workload,department_path"}
    with served.client("science") as client:
        paths, answered = client.get("/openapi.json").json()["paths"] | page_paths(), 0
        for path, methods in paths.items():
            names = {one["name"] for one in methods.get("get", {}).get("parameters", [])}
            given = {name: value for name, value in values.items() if name in names and f"{{{name}}}" not in path}
            for query in (given, {name: given[name] for name in given.keys() - {"team"}}) if "get" in methods else ():
                response = client.get(path.replace("{month}", "2026-11"), params=query)
                assert response.status_code < 500, (path, query)
                text = text_of(response).replace("charts", "").replace("parts", "").replace("starts", "")
                assert [one for one in TRACES if one in text] == [], (path, query)
                answered += response.status_code == 200
    assert answered > 30


@pytest.mark.parametrize("query", ["kind=html", "kind=xlsx", "kind=csv&view=workloads", "kind=xlsx&team=mover"])
def test_a_file_has_only_the_workloads_of_the_departments_own_time(served, query):
    with served.client("science") as client:
        text = text_of(client.get(f"/api/v1/statements/2026-11/download?{query}"))
    assert "secret" not in text and "mover" in text


def test_a_token_needs_a_department_that_exists(served):
    with pytest.raises(InputError, match=r"no department 'phisics'. Did you mean 'physics'"):
        served.ledger.create_token(department="phisics")


def test_a_proxys_group_can_stand_for_a_department():
    proxy = Proxy(addresses=("127.0.0.1",), department_groups={"deans": "science"}, team_groups={"poets": "poetry"})
    caller = caller_from_proxy(proxy, Headers({"X-Forwarded-User": "ann", "X-Forwarded-Groups": "deans,poets"}))
    assert (caller.sees_fleet, caller.departments, caller.teams) == (False, ("science",), ("poetry",))


def test_changes_say_that_a_moved_team_is_left_out(served):
    answer = served.get("science", "changes", month="2026-11")
    assert [row["team"] for row in answer["rows"]] == ["optics"]
    assert [(one["code"], one["subject"]) for one in answer["findings"]] == [("moved_teams_left_out", "mover")]
    assert served.get("science", "changes", month="2026-11", team="optics")["findings"] == []


def test_a_filter_on_changes_narrows_what_the_caller_may_see(served):
    def teams(who, where):
        return [row["team"] for row in served.get(who, "changes", month="2026-11", where=where)["rows"]]

    assert teams("science", "team=*") == teams("finance", "team=opt*") == ["optics"]
    assert teams("science", "team!=optics") == []


def test_a_moved_teams_page_says_which_department_each_line_is_for(served):
    page = statement_html(served.books.ledger.statement("2026-11", team="mover"))
    assert "<small>science &gt; physics · " in page
    assert "<small>arts · " in page


@pytest.mark.parametrize(("who", "before"), [("science", "2.00"), ("arts", None)])
def test_last_month_is_the_departments_own(served, who, before):
    assert served.get(who, "statements/2026-11")["previous_total"] == before
    assert served.get("finance", "statements/2026-11", department=who)["previous_total"] == before


def test_the_pages_of_a_moved_team_show_the_departments_part_or_say_that_they_cannot(served):
    with served.client("science", params={"month": "2026-11", "team": "mover"}) as client:
        team, changes, inference, tree = (
            text_of(client.get(path).raise_for_status()) for path in ("/team", "/changes", "/inference", "/departments")
        )
    assert "mover held 7 GPU-hours, for $14.00" in team and "only a part of the month" in team and "$500" not in team
    assert "These figures leave out mover" in changes and "These figures leave out mover" in inference
    assert "$34.00 of $700.00" in tree


def test_a_node_has_a_moved_teams_time_in_the_department(books):
    runs = Sacct().run(1, DAY, DAY + 3 * HOUR, account="mover").run(2, 20 * DAY, 21 * DAY, account="mover")
    ledger = books.configure(SETTINGS.replace('name_from = "team"', 'name_from = "account"')).ingest(runs).ledger
    tokens = {"science": ledger.create_token(department="science")[1]}
    with serving(ledger) as url:
        node = Served(books, tokens, url).get("science", "timelines/node", name="n1", month="2026-11")
    assert [(one["workload"], one["held_gpu_hours"]) for one in node["holders"]] == [("1", 3)]


def test_a_moved_teams_adjustment_is_explained_without_the_other_departments_usage(books):
    books.configure(SETTINGS).ingest(jobs(*JOBS[2:]))
    accept_all_breaks(books)
    assert not errors(books.ledger.close("2026-11"))
    ledger = books.ingest(jobs("late mover 1 11-05 2")).ledger
    tokens = {"science": ledger.create_token(department="science")[1]}
    with serving(ledger) as url:
        served = Served(books, tokens, url)
        (line,) = served.get("science", "statements/2026-12")["lines"]
        explained = served.get("science", "explain", line=line["id"])
        with served.client("science") as client:
            page = client.get("/explain", params={"line": line["id"]}).raise_for_status().text
    assert (explained["line"]["amount"], explained["holdings"], explained["hours"]) == ("4.00", [], [])
    assert explained["steps"][0].startswith("This line corrects 2026-11, and is from changed data")
    assert "only a part of that month" in page and "secret" not in page + json.dumps(explained)


def test_a_period_before_a_team_came_is_empty_and_no_error(served):
    """The team used one GPU-hour in October, for the job `first`, while it was in another department."""
    routes = "report", "queue", "waste", "reconcile", "inference", "changes"
    with served.client("arts", params={"month": "2026-10", "team": "mover"}) as client:
        team, statement = (client.get(path).raise_for_status().text for path in ("/team", "/statements"))
        answers = [client.get(f"/api/v1/{route}").raise_for_status().json() for route in routes]
        assert {client.get(f"/api/v1/{route}").status_code for route in ("budget", "compare", "explain")} == {403}
    assert "mover has no usage in this period" in team and "No statement of mover" in statement
    assert not any(one.get("rows") or one.get("held_gpu_hours") for one in answers)
    assert not served.get("arts", "timelines/team", name="mover", month="2026-10")["totals"]["held_gpu_hours"]
    assert served.get("arts", "search", q="first", team="mover", month="2026-10")["matches"] == []
