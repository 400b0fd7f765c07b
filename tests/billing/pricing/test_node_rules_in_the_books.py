"""Team rules and rates on nodes hold in statements, closes, budgets, checks and tenants' views."""

import pytest

from gpuledger.api.setup import check_settings
from tests.scenario import HOUR, Recording, Sacct, stop_clock, unix
from tests.web.conftest import Served, serving

SETTINGS = """
team = [{ name = "condo", match = { node = "s[01-01]" } }, { name_from = "account" }, { name_from = "namespace" }]
rate = [{ per_gpu_hour = 2, match = { "node_label:pool" = "spot" } }, { per_gpu_hour = 10 }]
budget = [{ name = "spot", amount = 100, match = { "node_label:pool" = "spot" } }]
"""


def labels(node):
    return Recording().node("labels", 1, 0, 2 * HOUR, node, label_pool="spot")


@pytest.fixture
def site(books):
    """A job has one GPU on the condo's node and one on another for an hour. Two pods hold two hours each."""
    stop_clock(unix(70 * 24 * HOUR))
    pods = labels("n1").pod("k/cheap", 0, 2 * HOUR, node="n1").pod("k/dear", 0, 2 * HOUR, node="n2")
    books.configure(SETTINGS).ingest(pods)
    return books.ingest(Sacct("hpc").run(7, 0, HOUR, 2, account="lab", nodes="s[01-02]"))


def test_the_statement_its_explanation_and_the_budget_agree(site):
    lines = site.ledger.statement("2026-11").lines
    assert sorted((line.team, line.amount) for line in lines) == [("condo", 10), ("k", 4), ("k", 20), ("lab", 10)]
    (cheap,) = (line for line in lines if line.amount == 4)
    assert [row["workload"] for row in site.ledger.explain(cheap.id).holdings] == ["cheap"]
    assert site.ledger.budget("2026-11").rows[0]["spent"] == 4


def test_check_counts_the_hours_of_each_rule(site):
    rows = check_settings(site.config, ledger=site.path).rows
    hours = {kind: [row.gpu_hours for row in rows if row.section == kind] for kind in ("team", "rate", "budget")}
    assert hours == {"team": [1, 1, 4], "rate": [2, 4], "budget": [2]}


def test_a_label_that_arrives_after_the_close_is_an_adjustment(site):
    site.ledger.close("2026-11", force="Only two hours were ingested")
    site.ingest(labels("n2"))
    adjustments = [line for line in site.ledger.statement("2026-12").lines if line.kind == "adjustment"]
    assert ({(line.team, line.cause) for line in adjustments}, sum(line.amount for line in adjustments)) == (
        {("k", "data")},
        -16,
    )


def test_each_tenant_sees_only_its_part_of_a_job_on_both_teams_nodes(site):
    tokens = {team: site.ledger.create_token(team=team)[1] for team in ("condo", "lab", "k")}
    with serving(site.ledger) as url:
        served = Served(site, tokens, url)
        for team, node in (("condo", "s01"), ("lab", "s02")):
            job = served.get(team, "job", name="7")
            assert (job["team"], [card["node"] for card in job["cards"]], job["totals"]["cost"]) == (
                team,
                [node],
                "10.00",
            )
            rows = served.get(team, "report", month="2026-11", by="node,queue")["rows"]
            assert [(row["node"], row["queue"]) for row in rows] == [(node, "gpu")]
        rows = served.get("k", "report", month="2026-11", by="node_label:pool")["rows"]
        assert {row["node_label:pool"]: row["cost"] for row in rows} == {"spot": "4.00", None: "20.00"}
        served.get("k", "job", 404, name="7")
