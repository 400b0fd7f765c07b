import os
import random
from decimal import Decimal
from fractions import Fraction

import pytest

import gpuledger
from gpuledger.billing.pricing.costs import exact_cost
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.books.exports.html.statement_page import _usage_rows
from gpuledger.model.evidence import Kind, Span, Subject, pairs
from gpuledger.model.readings import Batch
from gpuledger.pipeline.ingest.commit import Window
from gpuledger.pipeline.ingest.sources import kinds
from gpuledger.setup.load import read_settings
from tests.books.cloud import STEP, Cloud
from tests.books.exports.statements import exported, sums
from tests.books.months import NOVEMBER, amounts, errors
from tests.pipeline.ingest.test_source_protocol import DrainLog
from tests.scenario import DAY, H100, HOUR, Recording, Sacct, period, unix


def price(supply, per_hour, more=""):
    match = f'{{ "node_label:supply" = "{supply}" }}'
    return f'[[cloud_node]]\nname = "{supply}"\nmatch = {match}\nper_hour = {per_hour}\n{more}\n'


ON_DEMAND = price("on-demand", 27.52)
PLATFORM = 'idle = "platform"\n'


def one_day(**more):
    """A node of 8 GPUs lives for 24 hours, in which team a holds 10 GPU-hours and team b 30."""
    cloud = Cloud().machine("n1", 0, DAY, "on-demand", **more)
    return cloud.job("a/p", HOUR, 11 * HOUR, 1, "n1").job("b/q", HOUR, 11 * HOUR, 3, "n1")


@pytest.mark.parametrize("cards_from", [0, HOUR, DAY], ids=["exporter", "late exporter", "no exporter"])
def test_a_node_costs_its_price_for_its_life_whoever_held_what(books, cards_from):
    books.configure(ON_DEMAND).ingest(one_day(cards_from=cards_from))
    assert amounts(books.ledger.statement("2026-11")) == {"a": "165.12", "b": "495.36"}
    books.configure(ON_DEMAND + PLATFORM)
    assert amounts(books.ledger.statement("2026-11")) == {"(platform)": "522.88", "a": "34.40", "b": "103.20"}
    totals = books.ledger.rates(NOVEMBER).totals
    assert (str(totals["cost"]), totals["capacity_gpu_hours"]) == ("660.48", 192)
    assert (str(totals["break_even_rate"]), str(totals["break_even_rate_at_occupancy"])) == ("16.512", "4.30")


def test_telemetry_alone_shows_a_nodes_life(books):
    books.configure('cloud_node = [{ nodes = "n1", per_hour = 27.52 }]').ingest(Recording().gpu(0, 0, 2 * HOUR, "a/p"))
    assert amounts(books.ledger.statement("2026-11")) == {"a": "55.04"}


def test_idle_gpus_go_to_the_teams_on_that_node_and_an_empty_node_to_the_platform(books):
    cloud = one_day().machine("n2", 0, 2 * HOUR, "on-demand").machine("n3", 0, HOUR, "on-demand")
    books.configure(ON_DEMAND).ingest(
        cloud.job("a/r", 0, HOUR, 8, "n2").node("labels", 1, 0, DAY, "cpu", label_supply="on-demand")
    )
    statement = books.ledger.statement("2026-11")
    assert amounts(statement) == {"(platform)": "27.52", "a": "220.16", "b": "495.36"}
    (line,) = [one for one in statement.lines if one.team == "a"]
    assert (line.rate_name, line.billed_gpu_hours, str(line.rate)) == ("on-demand", 18, "12.231111111111")
    assert books.ledger.explain(line.id).totals["cost"] == line.amount
    assert books.column("cost", "node") == {"n1": "660.48", "n2": "55.04"}


def test_the_fleets_page_has_one_row_for_the_teams_mean_rates(books):
    cloud = Cloud()
    for gpus in range(1, 5):
        cloud.machine(f"n{gpus}", 0, HOUR, "on-demand", 4).job(f"t{gpus}/p", 0, HOUR, gpus, f"n{gpus}")
    statement = books.configure(ON_DEMAND).ingest(cloud).ledger.statement("2026-11")
    (row,) = _usage_rows(statement, statement.lines)
    assert (len(statement.lines), row["notes"], row["billed"], row["rate"]) == (4, ["on-demand"], 10, None)


def test_a_name_that_returns_and_a_price_that_changes(books):
    cloud = Cloud().machine("n1", 0, 2 * HOUR, "on-demand", 1).machine("n1", 23 * HOUR, 26 * HOUR, "spot", 1)
    cloud.machine("owned", 0, 26 * HOUR, "owned", 1)
    books.configure(ON_DEMAND + price("spot", 10) + price("spot", 7, "from = 2026-11-03")).ingest(cloud)
    assert amounts(books.ledger.statement("2026-11"), by="rate_name") == {"on-demand": "55.04", "spot": "24.00"}


def test_a_refund_and_a_discount_stay_with_the_platform(books):
    rates = 'rate = [{ per_gpu_hour = 2 }, { name = "Half", match = { team = "b" }, per_gpu_hour = 1 }]\n'
    books.configure(rates + ON_DEMAND + PLATFORM).ingest(one_day()).ledger.reassign(
        "a/p", refund=True, reason="A fault."
    )
    statement = books.ledger.statement("2026-11")
    assert amounts(statement) == {"(platform)": "608.88", "a": "0.00", "b": "51.60"}
    assert statement.lines[-1].rate_name == "on-demand, Half"


def test_the_cost_reaches_budgets_waste_and_the_exports(books):
    settings = 'budget = [{ team = "b", amount = 1000 }]\nexport.journal.idle_account = "6900"\n'
    books.configure(settings + ON_DEMAND + PLATFORM).ingest(one_day(util=0, power=70))
    assert str(books.ledger.budget("2026-11").rows[0]["spent"]) == "103.20"
    (idle,) = [one for one in books.ledger.waste(NOVEMBER).findings if (one.code, one.subject) == ("held_idle", "b/q")]
    assert str(idle.cost) == "103.20"
    books.ledger.close("2026-11", force="It is one day.")
    focus, _ = exported(books.ledger, "focus", months="2026-11")
    assert sums(focus, "x_RateName", "BilledCost") == {"on-demand": "660.48"}
    journal, _ = exported(books.ledger, "journal", months="2026-11")
    assert sum(Decimal(row["debit"] or 0) for row in journal) == Decimal("660.48")


def test_a_teams_own_view_and_a_question_that_names_no_node(books):
    cloud = one_day().machine("n2", 0, 8 * HOUR, "spot")
    books.configure(ON_DEMAND + price("spot", 8)).ingest(cloud)
    start_ms, end_ms, now_ms = (round(unix(at) * 1000) for at in (0, DAY, 40 * DAY))
    pricing = Pricing(read_settings(books.config), None, None, now_ms)
    with books.ledger._store.read() as snapshot:
        biller = Biller(snapshot, pricing, teams=frozenset("a"))
        assert exact_cost(biller.lines((start_ms, end_ms), ["workload"])) == 16512
        # The capacity is 192 hours at 3.44, and 64 at 1.00.
        assert biller.hardware_price(start_ms, "default", H100) == Fraction("2.83")


class PowerLog(DrainLog):
    def windows(self, plan, workers, staging):
        event = Span("out_of_service", pairs(state="powered down"), "", *plan.period, 0)
        yield Window([Batch("default", facts={Subject(Kind.NODE, "n1"): [event]})], plan.period)


def test_a_node_that_slurm_powered_down_is_not_paid_for(books, monkeypatch):
    books.configure('cloud_node = [{ nodes = "n1", per_hour = 10 }]')
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p").gpu(0, 5 * HOUR, 6 * HOUR, "a/p"))
    assert books.ledger.statement("2026-11").total == 60
    monkeypatch.setattr(kinds, "SOURCES", (PowerLog, *kinds.SOURCES))
    books.ledger.ingest("drains", period(HOUR, 5 * HOUR))
    assert books.ledger.statement("2026-11").total == 20


def test_a_node_whose_life_is_not_known_has_no_price(books):
    books.configure('cloud_node = [{ nodes = "n1", per_hour = 5 }]').ingest(Sacct().run("1", 0, HOUR), period=NOVEMBER)
    assert books.column("cost") == {"a": None}
    assert errors(books.ledger.close("2026-11")) == ["cloud_node_unseen", "unpriced_usage"]


def test_a_price_that_can_never_apply_is_named(books):
    books.configure('[[cloud_node]]\ncluster = "eks"\nper_hour = 1\n' + price("spot", 2, 'cluster = "eks"'))
    (finding,) = [
        one for one in gpuledger.check_settings(books.config, ledger=books.path).findings if one.severity == "error"
    ]
    assert "line 4: cloud_node[2] can never apply" in finding.message


def test_nodes_that_are_summed_as_one_keep_their_rates(books):
    cloud = Cloud()
    for node, supply in enumerate(["spot", "spot", "spot", "owned", "owned"]):
        cloud.machine(f"n{node}", 0, 2 * HOUR, supply, 1).job(f"a/p{node}", 0, HOUR, 1, f"n{node}")
    books.configure("""
        rate = [{ per_gpu_hour = 1000 }, { match = { node = "n2" }, per_gpu_hour = 100 },
            { match = { "node_label:supply" = "spot" }, per_gpu_hour = 1 }]
        team = [{ name = "b", match = { node = "n4" } }, { name = "a" }]
    """).ingest(cloud)
    assert books.column("cost") == {"a": "1102.00", "b": "1000.00"}
    assert books.column("cost", "node_label:supply") == {"owned": "2000.00", "spot": "102.00"}
    assert {(line.rate, line.list_rate) for line in books.ledger.statement("2026-11").lines} == {
        (1, 1),
        (100, 100),
        (1000, 1000),
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEEDS", "4"))))
def test_all_that_is_paid_lands_somewhere(books, seed):
    rng, cloud, paid = random.Random(seed), Cloud(), Fraction()
    prices = {supply: Decimal(rng.randrange(1, 400_000)) / 10_000 for supply in ("spot", "on-demand")}
    for node in range(6):
        supply, gpus = "owned" if node < 2 else rng.choice([*prices]), rng.choice([1, 2, 3])
        start, end = sorted(STEP * (100 * edge + rng.randrange(90)) + 16 * HOUR for edge in (0, 1))
        cloud.machine(f"n{node}", start, end, supply, gpus)
        paid += Fraction(prices.get(supply, 0)) * (end - start) / HOUR
        for pod in range(rng.randint(node < 2, gpus)):
            first, last = sorted(rng.sample(range(start, end, STEP), 2))
            cloud.job(f"{rng.choice('abc')}/p{node}-{pod}", first, last, 1, f"n{node}")
    books.configure(f"""
        billing.idle = "{rng.choice(["shared", "platform"])}"
        rate = [{{ per_gpu_hour = 3 }}, {{ match = {{ team = "b" }}, per_gpu_hour = {rng.randrange(3)} }}]
        asset = [{{ match = {{ "node_label:supply" = "owned" }}, price = 999.99, from = 2026-11-01, life_months = 3 }}]
        pool = [{{ amount = 100.01 }}]
        {price("spot", prices["spot"], PLATFORM)}{price("on-demand", prices["on-demand"], 'idle = "shared"')}
    """).ingest(cloud)
    statement, paid = books.ledger.statement("2026-11"), paid + Fraction("333.33") + Fraction("100.01")
    assert abs(Fraction(statement.total) - paid) <= Fraction(1, 200)
    assert all(line.amount >= 0 for line in statement.lines)
    result = books.ledger.rates(NOVEMBER, by="supply")
    assert result.totals["cost"] == sum(row["cost"] for row in result.rows) == statement.total
    for key in ("team", "node", "day", "node_label:supply"):
        report = books.report(NOVEMBER, by=key)
        assert sum(row["cost"] for row in report.rows) + (report.totals["idle_cost"] or 0) == statement.total
    halves = [books.report(period(*edges)).totals for edges in ((-DAY, DAY), (DAY, 29 * DAY))]
    assert abs(sum((half["cost"] or 0) + (half["idle_cost"] or 0) for half in halves) - statement.total) <= Decimal(
        "0.01"
    )


def test_check_knows_a_price_whose_nodes_were_all_idle(books):
    books.configure(ON_DEMAND + price("spot", 1) + price("typo", 1)).ingest(one_day().machine("n2", 0, HOUR, "spot"))
    findings = gpuledger.check_settings(books.config, ledger=books.path).findings
    (message,) = [one.message for one in findings if one.code == "rule_matches_nothing"]
    assert "cloud_node[3]" in message


def test_the_platforms_line_is_explained_by_the_nodes_lives(books):
    ledger = books.configure(ON_DEMAND + PLATFORM).ingest(one_day()).ledger
    (line,) = [line for line in ledger.statement("2026-11").lines if line.charge == "idle"]
    expected = "cloud_node[1] costs $660.48 in 2026-11, for 24.0 node-hours of 1 node. Its usage bears $137.60, "
    assert ledger.explain(line.id).steps[1].startswith(expected)
