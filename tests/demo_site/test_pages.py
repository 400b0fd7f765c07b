"""The pages that need a site with departments, tokens, policies and faults, which the demo has."""

import shutil
from types import SimpleNamespace

import pytest

import gpuledger
from gpuledger import Period
from gpuledger.core.formatting import money, rate
from tests.demo_site.conftest import NEW_YEAR
from tests.demo_site.test_story import DECEMBER
from tests.scenario import stop_clock
from tests.web.conftest import Served, serving
from tests.web.forms.visitor import visiting

# Replaying the policies over a whole month would take most of these tests' time.
TWO_DAYS = {"from": "2026-12-14", "to": "2026-12-16"}
PAGES = ("/reconciliation", "/changes", "/departments", "/inference", "/actions")
TEAMS = {"climate", "physics", "chemistry", "genomics", "teaching", "search", "recsys", "vision", "llm-research"}


@pytest.fixture(scope="module")
def served(built_demo, tmp_path_factory):
    stop_clock(NEW_YEAR)
    books = SimpleNamespace(path=tmp_path_factory.mktemp("served") / "ledger", config=None)
    shutil.copytree(built_demo.folder, books.path)
    ledger = books.ledger = gpuledger.Ledger(books.path)
    holders = {"admin": {"admin": True}, "science": {"department": "science"}, "recsys": {"team": "recsys"}}
    tokens = {who: ledger.create_token(**holder)[1] for who, holder in holders.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpuledger.web.background.usual_views", lambda _: ())
        with serving(ledger) as url:
            yield Served(books, tokens, url)


def open_page(visit, path):
    return visit(path, wait=1, **(TWO_DAYS if path == "/actions" else {"month": "2026-12"}))


def usd(amount):
    return money(amount, "USD")


def test_each_page_shows_the_figures_of_its_command(demo, served):
    ledger = demo.ledger
    changes, tokens = ledger.changes("2026-12").totals, ledger.inference(DECEMBER).totals
    science = next(row for row in ledger.departments(DECEMBER).rows if row.department == "science" and not row.team)
    expected = {
        "/reconciliation": [usd(ledger.reconcile(DECEMBER).at_stake_cost), "unowned work"],
        "/changes": [f"from {usd(changes.total_before)} to {usd(changes.total_after)}", usd(changes.rate)],
        "/departments": [usd(science.cost)],
        "/inference": [f"cost {rate(tokens['cost_per_million_tokens'], 'USD')}", usd(tokens["cost"])],
        "/actions": [
            usd(ledger.savings(Period(start=TWO_DAYS["from"], end=TWO_DAYS["to"])).would_save["totals"]["cost"]),
            "would act",
        ],
        "/admin": [usd(changes.total_after), "moved to teaching", "1 open break"],
        "/hardware": [
            *(usd(row.due) for row in ledger.proposed_credits(DECEMBER).rows),
            f"{ledger.reliability(DECEMBER).totals.availability:.2%}"[:4],
        ],
        "/usage": ["physics science", "vision ai-lab"],
        "/statements": ["research > science"],
        "/log": ["the demo", "It was a demonstration for a course"],
    }
    with visiting(served, "admin") as visit:
        for path, texts in expected.items():
            page = open_page(visit, path)
            assert [text for text in texts if text not in page.text] == [], path


@pytest.mark.parametrize(
    ("who", "own"),
    [("recsys", {"recsys"}), ("science", {"climate", "physics", "chemistry", "genomics"})],
)
def test_a_tenant_sees_no_other_teams_name(demo, served, who, own):
    with visiting(served, who) as visit:
        pages = {path: open_page(visit, path) for path in PAGES}
    for path, page in pages.items():
        # The word "research" names a department above science, and has "search" in it.
        text = page.text.replace("llm-research", "LLM").replace("research", "").replace("LLM", "llm-research")
        assert page.response.status_code == 200 and {team for team in TEAMS if team in text} <= own, path
    assert all(team in pages["/changes"].text for team in own)
    assert usd(demo.ledger.inference(DECEMBER).totals["cost"]) not in pages["/inference"].text


def test_refunds_are_posted_once(demo, served):
    due = {row.team: row.due for row in demo.ledger.proposed_credits(DECEMBER).rows}
    with visiting(served, "admin") as visit:
        first, second = (visit("/forms/refunds").submit() for _ in range(2))
        assert {name: change for name, _, change, _ in first.effect} == {
            f"{team}, December 2026": usd(-amount) for team, amount in due.items()
        }
        assert first.confirm().headline.startswith(f"Done: refund {usd(sum(due.values()))}")
        assert "No refund is due" in second.confirm().text
    assert demo.ledger.statement("2026-12").total - served.ledger.statement("2026-12").total == sum(due.values())
