"""The API gives the commands' figures, and refuses bad input with a message."""

import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from decimal import Decimal
from glob import escape

import openpyxl
import pytest

from gpuledger import Period
from gpuledger.api.queries.books import StatementQuery
from gpuledger.api.served_ledger import ServedLedger
from gpuledger.web import limits
from gpuledger.web.auth.access import Caller
from gpuledger.web.redaction import redact_result, redact_waste
from gpuledger.web.state import AppState
from gpuledger.web.views import Views
from tests.scenario import HOUR, START, Recording, stop_clock
from tests.web.conftest import CLOSED, FIRST, GLOB, MARKUP, OPEN, TEAMS, fleet

FLEET_TOTALS = ("capacity_gpu_hours", "free_gpu_hours", "unavailable_gpu_hours", "unknown_gpu_hours")
POOL = '[[pool]]\namount = "1000.01"\n'


@pytest.fixture(autouse=True)
def still_clock():
    """Some findings say what time it is."""
    stop_clock(time.time())


def views_of(site, *teams):
    return Views(site, site.begin_request(), Caller("someone", "team" if teams else "finance", teams, "token"))


def test_the_report_is_the_commands_json(site, run):
    period = {"from": f"{OPEN}-01", "to": f"{OPEN}-01T03:00:00Z", "by": "team,hour", "model": "effective"}
    flags = [part for name, value in period.items() for part in (f"--{name}", value)]
    printed = run("report", *flags, "--format", "json", "--ledger", site.path, "--config", site.config).stdout
    assert site.get("admin", "report", **period) == json.loads(printed)


@pytest.mark.parametrize("name", ["report", "compare", "queue", "capacity", "waste", "rates"])
def test_with_no_period_a_route_gives_what_its_command_does(site, name):
    assert site.get("finance", name) == getattr(site.ledger, name)().to_dict()


@pytest.mark.parametrize("team", TEAMS)
def test_a_tenants_totals_are_its_row_of_the_fleets_report(site, team):
    (row,) = (one for one in site.get("admin", "report", month=OPEN)["rows"] if one["team"] == team)
    own = site.get(team, "report", month=OPEN)
    assert own["rows"] == [row]
    assert {name: own["totals"][name] for name in row if name != "team"} | {"team": team} == row
    assert [own["totals"][name] for name in (*FLEET_TOTALS, "fleet_energy_kwh", "idle_cost")] == [None] * 6
    by_hour = site.get(team, "report", month=OPEN, by="hour,gpu")["rows"]
    assert sum(Decimal(one["cost"]) for one in by_hour) == Decimal(row["cost"])


@pytest.mark.parametrize("model", ["held", "blend"])
def test_the_short_ways_to_a_teams_figures_give_what_the_whole_fleets_reading_does(books, model):
    books.configure(f'{POOL}[billing]\nmodel = "{model}"\n').ingest(fleet(FIRST))
    ledger, period = books.ledger, Period(month=OPEN)
    direct = AppState(ledger)
    for team in ("vision", "nlp"):
        where, own = {"team": escape(team)}, views_of(direct, team)
        expected = ledger.report(period, by="workload,hour", where=where)
        assert own.report(period, by="workload,hour") == redact_result(expected)
        on_node = where | {"node": "n1"}
        assert own.report(period, by="gpu", where="node=n1") == redact_result(
            ledger.report(period, by="gpu", where=on_node)
        )
        assert own.waste(period) == redact_waste(ledger.waste(period, where=where), frozenset([team]))
        assert own.waste(period).totals["cost"] > 0
        assert own.waste(period, checks="held_idle") == redact_waste(
            ledger.waste(period, where=where, checks="held_idle"), frozenset([team])
        )
        assert own.queue(period) == redact_result(ledger.queue(period, where=where))
        assert own.explain(None, period).holdings == ledger.explain(None, period, team=team).holdings


def test_a_tenants_books_are_those_that_the_commands_give_for_its_team(site):
    for month in (CLOSED, OPEN):
        assert site.get("nlp", f"statements/{month}") == site.ledger.statement(month, team="nlp").to_dict()
    assert site.get("nlp", "budget", month=CLOSED) == redact_result(site.ledger.budget(CLOSED, team="nlp")).to_dict()
    assert site.get("finance", "budget", month=CLOSED) == site.ledger.budget(CLOSED).to_dict()
    assert site.get("nlp", "job", name="worker") == redact_result(site.ledger.job("nlp/worker")).to_dict()
    compared = site.get("nlp", "compare", month=OPEN)
    assert compared["totals"]["held"]["cost"] == site.get("nlp", "report", month=OPEN)["totals"]["cost"]


def test_timelines_show_what_the_cards_read(site):
    hours = {"from": f"{OPEN}-01", "to": f"{OPEN}-01T06:00"}
    points = site.get("vision", "timelines/team", name="vision", **hours)["points"]
    # Two cards at 80% and 75 degrees, and one idle at 35.
    assert {name: points[1][name] for name in ("held_gpus", "busy_gpus", "temperature_peak_celsius")} == {
        "held_gpus": 3,
        "busy_gpus": 1.6,
        "temperature_peak_celsius": 75,
    }
    assert points[1]["utilization_ratio"] == pytest.approx(1.6 / 3, abs=1e-5)
    assert points[1]["power_mean_watts_per_gpu"] == pytest.approx((2 * 456 + 56) / 3, abs=0.1)
    assert (len(points), points[5]["held_gpus"]) == (6, None)
    assert site.get("vision", "timelines/workload", name="resnet", **hours)["points"][1]["memory_peak_mib"] == 32000
    whole, own = (site.get(who, "timelines/node", name="n1", **hours) for who in ("admin", "nlp"))
    assert [(one["points"][1]["held_gpus"], one["points"][1]["free_gpus"]) for one in (whole, own)] == [
        (3, 1),
        (1, None),
    ]
    assert [one["workload"] for one in whole["holders"]] == ["resnet", "bert-secret"]


def test_pages_of_rows_follow_their_links_to_the_whole(site):
    whole, rows, path = site.get("admin", "report", by="workload,hour"), [], "/api/v1/report?by=workload,hour&limit=17"
    with site.client("admin") as client:
        while path:
            response = client.get(path)
            rows += response.json()["rows"]
            assert response.json()["omitted_rows"] == len(whole["rows"]) - len(rows)
            path = response.links.get("next", {}).get("url")
    assert rows == whole["rows"] and len(rows) > 34


def test_downloads_are_the_teams_statement_with_markup_as_text(site):
    with site.client(MARKUP) as client:
        page, book = (client.get(f"/api/v1/statements/{CLOSED}/download?kind={kind}") for kind in ("html", "xlsx"))
    assert "&lt;b&gt;r&amp;d" in page.text and MARKUP not in page.text
    assert book.headers["content-disposition"] == f'attachment; filename="statement-b-r-d-b-{CLOSED}.xlsx"'
    cells = {cell for sheet in openpyxl.load_workbook(io.BytesIO(book.content)) for row in sheet.values for cell in row}
    assert MARKUP in cells and not cells & {"vision", "nlp", GLOB}


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("report?from=yesterday", 400, "`from` 'yesterday' is not a time"),
        ("report?from=2026-11-02&to=2026-11-01", 400, "The period is empty"),
        ("report?from=2026-11-01T00:30:00Z&to=2026-11-02", 400, "not a whole hour"),
        ("report?by=teem", 400, "Did you mean 'team'?"),
        ("report?model=cheap", 400, "`model"),
        ("report?where=team", 400, "KEY=VALUE"),
        ("report?limit=0", 400, "`limit`"),
        ("report?last=99999999999999999999d", 400, "ast"),
        ("capacity?headroom=nan", 400, "`headroom`"),
        ("waste?check=nothing", 400, "`check`"),
        ("statements/2026-13", 400, "2026-11"),
        ("explain", 400, "Say what to explain"),
        ("explain?line=2026-11-000000000000", 404, "No statement has that line"),
        ("job?name=nothing", 404, "no workload"),
        ("job", 400, "`name`"),
        ("nothing", 404, "Not Found"),
    ],
)
def test_a_bad_parameter_gets_a_message(site, path, status, said):
    with site.client("admin") as client:
        response = client.get(f"/api/v1/{path}")
    assert response.status_code == status and said in response.json()["message"]


def test_new_data_and_new_settings_show_at_once_and_broken_settings_change_nothing(own_site):
    with own_site() as site:

        def cost():
            return site.get(GLOB, "report", month=OPEN)["totals"]["cost"]

        assert cost() == "5.33"
        settings = site.config.read_text().replace("1.3333", "2.00")
        site.books.configure(settings)
        assert cost() == "8.00"
        start = int((FIRST - START).total_seconds()) + 5 * HOUR
        site.books.ingest(Recording().gpu("x", start, start + HOUR, "starry/late", node="n9"))
        assert cost() == "10.00"
        site.books.configure(settings + "[[rate")
        assert cost() == "10.00"
        assert site.get("admin", "data-health")["findings"][0]["code"] == "settings_not_loaded"
        assert "settings" not in json.dumps(site.get(GLOB, "data-health"))
        site.books.configure(settings.replace("2.00", "3.0"))
        assert cost() == "15.00"
        assert "settings_not_loaded" not in json.dumps(site.get("admin", "data-health"))


@pytest.mark.parametrize(("wait_seconds", "expected"), [(60, ("8.00", False)), (0, ("4.00", True))])
def test_a_request_waits_for_the_thread_that_takes_up_new_settings_or_says_that_it_is_stale(
    books, monkeypatch, wait_seconds, expected
):
    books.configure('[[rate]]\nper_gpu_hour = "1.00"').ingest(fleet(FIRST))
    site, has_begun, may_end = AppState(books.ledger), threading.Event(), threading.Event()
    apply_settings = ServedLedger.apply_settings

    def apply_slowly(served):
        has_begun.set()
        assert may_end.wait(60)
        apply_settings(served)

    def cost():
        views = views_of(site, "starry")
        return str(views.report(Period(month=OPEN)).totals["cost"]), views.is_stale

    assert cost() == ("4.00", False)
    monkeypatch.setattr(limits, "SETTINGS_WAIT_SECONDS", wait_seconds)
    monkeypatch.setattr(ServedLedger, "apply_settings", apply_slowly)
    books.configure('[[rate]]\nper_gpu_hour = "2.0"')
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(cost)
        assert has_begun.wait(60)
        second = pool.submit(cost)
        wait([second], timeout=0.3 if wait_seconds else 60)
        may_end.set()
    assert (first.result(), second.result()) == (("8.00", False), expected)


def test_a_query_that_ignores_teams_cannot_be_asked_for_a_team(site):
    with pytest.raises(ValueError, match="only for the whole fleet"):
        AppState(site.ledger).served.ask(StatementQuery(OPEN), frozenset(["nlp"]))


def test_a_credit_names_the_usage_that_it_refunds(own_site):
    with own_site() as site, site.client("admin") as client:
        asked = {"team": "vision", "amount": "2.50", "reason": "Outage", "month": OPEN}
        assert client.post("/api/v1/credits", json=asked | {"where": ["user!=ana"]}).status_code == 400
        credit = client.post("/api/v1/credits", json=asked | {"where": ["namespace=vision"]}).json()
        assert credit["usage"] == {"namespace": ["vision"]}


def test_an_admins_credit_is_logged_under_its_name_and_a_close_can_be_refused(own_site):
    with own_site() as site, site.client("admin") as client:
        before = Decimal(site.get("vision", f"statements/{OPEN}")["total"])
        asked = {"team": "vision", "amount": "2.50", "reason": "Outage", "month": OPEN, "reference": "t-1"}
        assert [client.post("/api/v1/credits", json=asked).json()["amount"] for _ in range(2)] == ["-2.50"] * 2
        assert Decimal(site.get("vision", f"statements/{OPEN}")["total"]) == before - Decimal("2.50")
        assert site.ledger.log()[-1].user.startswith("ops (token ")
        refused = client.post(f"/api/v1/statements/{OPEN}/close")
        assert (refused.status_code, refused.json()["outcome"]) == (409, "refused")
        closed = client.post(f"/api/v1/statements/{OPEN}/close", json={"force": "Leaving early."}).json()
        assert closed["statement"]["closed_by"].startswith("ops (token ")
        assert site.get("vision", f"statements/{OPEN}")["status"] == "closed"
