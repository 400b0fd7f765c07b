"""`spread = "tokens"` moves each model's cost to the teams that called it."""

import csv
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from gpuledger import Period
from tests.analysis.inference.serving import ALL, RATE, SPREAD, Site, codes, figures, totals_of
from tests.scenario import DAY, HOUR, period, stop_clock, unix

MONTH = "2026-11"


@pytest.fixture(autouse=True)
def january():
    stop_clock(unix(70 * DAY))


def engines():
    site = Site().replica("llm/a", "meta/Llama", input=800, output=200, prefill=0.25, decode=0.75)
    return site.replica("llm/b", "embed", input=100)


def gateway():
    site = Site().calls("search", "llama", input=400, output=50).calls("chat", "llama", input=400, output=100)
    site.calls("search", "meta/Llama", input=5000, api_provider="together_ai")
    return site.calls(None, "llama", output=50).calls("search", "embed", input=100).calls("chat", "gpt-5", input=9000)


def breaks(books, during=ALL):
    return [one for one in books.ledger.reconcile(during).breaks if one.cause == "tokens_disagree"]


def test_each_model_is_divided_by_its_own_tokens(books):
    ledger = books.configure(SPREAD).ingest(engines(), gateway()).ledger
    statement = ledger.statement(MONTH)
    # Of the first model's 7.20, input bears 1.80 and output 5.40.
    lines = {(one.team, one.served_model): one for one in statement.lines if one.charge == "shared"}
    assert {key: (str(one.amount), one.input_tokens, one.output_tokens) for key, one in lines.items()} == {
        ("search", "meta/Llama"): ("2.25", 2_880_000, 360_000),
        ("chat", "meta/Llama"): ("3.60", 2_880_000, 720_000),
        ("platform", "meta/Llama"): ("-5.85", -5_760_000, -1_080_000),
        ("search", "embed"): ("7.20", 720_000, 0),
        ("platform", "embed"): ("-7.20", -720_000, 0),
    }
    assert totals_of(statement) == {"search": 9.45, "chat": 3.6, "platform": 1.35}
    by_caller = ledger.inference(ALL, by="caller_team")
    assert figures(by_caller, "cost") == {"search": 9.45, "chat": 3.6, None: 1.35}
    assert (codes(by_caller), breaks(books)) == ({"outside_models"}, [])
    steps = " ".join(ledger.explain(lines["chat", "meta/Llama"].id).steps)
    assert all(text in steps for text in ("2,880,000 input", "$0.3125", "$3.75", "measured"))
    assert "search" not in steps
    assert any("$3.60 is for" in step for step in ledger.explain(None, Period(month=MONTH), team="chat").steps)


def test_settings_map_callers_and_names_and_the_lines_reach_budgets_changes_and_exports(books, tmp_path):
    settings = """
        budget = [{ team = "product", amount = 100 }]
        cost_centre = [{ team = "product", split = { a = 50, b = 50 } }]
        inference.model = [{ name = "m", aliases = ["Chat-*"] }]
        inference.caller = [{ name = "app-*", team = "product" }]
    """
    site = Site().replica("llm/a", "m", input=100).calls("app-1", "chat-fast", input=50)
    site.calls("app-2", "m", input=25).calls("platform", "m", input=25)
    ledger = books.configure(SPREAD + settings).ingest(site).ledger
    assert totals_of(ledger.statement(MONTH)) == {"product": 5.4, "platform": 1.8}
    assert ledger.budget(MONTH).rows[0]["spent"] == Decimal("5.40")
    assert {row.team: str(row.shared) for row in ledger.changes(MONTH).rows} == {"product": "5.40", "platform": "-5.40"}
    for kind in ("csv", "focus", "parquet", "xlsx", "journal"):
        ledger.export(kind, tmp_path / kind, months=MONTH)
    rows = [row for row in csv.DictReader((tmp_path / "csv").open(encoding="utf-8-sig")) if row["team"] == "product"]
    assert [(row["served_model"], row["input_tokens"], row["amount"]) for row in rows] == [("m", "270000", "2.70")] * 2


def test_calls_are_booked_to_the_grant_of_their_time(books):
    grants = """cost_centre = [
        { team = "lab", name = "ended", until = 2026-11-03 }, { team = "lab", name = "next", from = 2026-11-03 }
    ]"""
    site = Site().replica("llm/a", "m", DAY - HOUR, DAY + 3 * HOUR, input=100)
    books.configure(SPREAD + grants).ingest(site.calls("lab", "m", DAY - HOUR, DAY + 3 * HOUR, input=100))
    paid = {line.cost_centre: float(line.amount) for line in books.ledger.statement(MONTH).lines if line.team == "lab"}
    # What the counters rose by in the last two minutes before midnight is read at midnight.
    assert paid == {"ended": 3.48, "next": 10.92}


def test_late_counters_and_changed_callers_adjust_a_closed_month(books):
    books.configure(SPREAD).ingest(engines())
    assert books.ledger.close(MONTH, force="The gateway's data is late").outcome == "closed"
    assert totals_of(books.ledger.statement(MONTH)) == {"platform": 14.4}
    books.ingest(gateway())
    december = books.ledger.statement("2026-12")
    assert totals_of(december) == {"search": 9.45, "chat": 3.6, "platform": -13.05}
    assert {(line.kind, line.cause) for line in december.lines} == {("adjustment", "data")}
    assert any("called meta/Llama" in step for step in books.ledger.explain(december.lines[0].id).steps)
    books.configure(SPREAD + 'inference.caller = [{ name = "chat", team = "search" }]')
    assert "settings" in {line.cause for line in books.ledger.statement("2026-12").lines}


def test_a_private_copy_and_the_time_before_the_rule_have_no_part_in_it(books):
    site = Site().replica("lab/own", "m", DAY, DAY + HOUR, input=900)
    site.replica("llm/a", "m", 0, HOUR, input=100).calls("early", "m", 0, HOUR, input=100)
    site.replica("llm/b", "m", DAY, DAY + HOUR, input=100).calls("late", "m", DAY, DAY + HOUR, input=100)
    books.configure(SPREAD.replace('"tokens"', '"tokens", from = 2026-11-03')).ingest(site)
    assert totals_of(books.ledger.statement(MONTH)) == {"lab": 3.6, "llm": 3.6, "late": 3.6, "platform": 0}
    assert breaks(books) == []


def test_a_gateway_and_a_router_with_two_names_for_a_model_count_once(books):
    site = Site().replica("llm/a", "meta/Llama", input=100).calls("search", "llama", input=100)
    labels = {"namespace": "llm", "pod": "router", "model_name": "meta/Llama", "fairness_id": "flow"}
    books.configure(SPREAD).ingest(site.counter("llm_d_epp_request_input_tokens_sum", labels, 100, 0, 2 * HOUR))
    assert totals_of(books.ledger.statement(MONTH)) == {"search": 7.2, "platform": 0}


@pytest.mark.parametrize(
    ("called", "paid", "at_stake"),
    [(100, 7.2, 0), (95, 6.84, 0), (125, 7.2, 0), (80, 5.76, 0.4), (50, 3.6, 1), (400, 7.2, 1.5)],
)
def test_totals_that_disagree_by_more_than_caches_and_retries_are_a_break(books, called, paid, at_stake):
    books.configure(SPREAD).ingest(Site().replica("llm/a", "m", input=100).calls("search", "m", input=called))
    assert totals_of(books.ledger.statement(MONTH))["search"] == paid
    assert sum(one.gpu_hours for one in breaks(books)) == pytest.approx(at_stake)
    assert sum(one.gpu_hours for one in breaks(books, period(0, HOUR))) == at_stake / 2
    books.configure(RATE)
    assert breaks(books) == []
    assert ("tokens_disagree" in codes(books.ledger.inference(ALL))) == bool(at_stake)


def test_idle_models_health_checks_and_other_pods_stay_with_the_owner_and_are_no_break(books):
    site = Site().replica("llm/a", "idle").replica("llm/b", "probed", input=0.05).worker("llm/notebook")
    statement = books.configure(SPREAD).ingest(site).ledger.statement(MONTH)
    assert (totals_of(statement), breaks(books)) == ({"platform": 21.6}, [])
    assert "$7.20" in next(one.message for one in statement.findings if one.code == "cost_without_model")


@pytest.mark.parametrize("seed", range(6))
def test_callers_lines_add_up_to_each_models_cost_to_the_cent(books, seed):
    chance, site, wanted = random.Random(seed), Site(), {}
    price = Decimal(chance.randrange(1, 10**5)) / 997
    for model in "xyz":
        rates = {f"team-{n}": (chance.randrange(1, 900), chance.randrange(90)) for n in range(chance.randrange(1, 8))}
        for caller, (of_input, of_output) in rates.items():
            site.calls(caller, model, 0, 1200, input=of_input, output=of_output)
        of_input, of_output = map(sum, zip(*rates.values(), strict=True))
        site.replica(f"llm/{model}", model, 0, 1200, input=of_input, output=of_output)
        whole = 2 * of_input + 5 * of_output
        wanted |= {(team, model): Fraction(2 * own[0] + 5 * own[1], whole) for team, own in rates.items()}
    statement = books.configure(SPREAD.replace("3.6", f"{price:.4f}")).ingest(site).ledger.statement(MONTH)
    assert totals_of(statement)["platform"] == 0
    paid = {(line.team, line.served_model): line.amount for line in statement.lines if line.served_model}
    for model in "xyz":
        assert sum(amount for (_, own), amount in paid.items() if own == model) == 0
        assert abs(-paid["platform", model] - price / 3) < Decimal("0.0101")
    for (team, model), part in wanted.items():
        assert abs(Fraction(paid[team, model]) + part * Fraction(paid["platform", model])) < Fraction(1, 100)


def unknown_callers(books, month=MONTH):
    closing = books.ledger.close(month)
    assert closing.outcome != "closed"
    return {one.subject: one.remedy for one in closing.findings if one.code == "unmapped_usage"}


def test_a_caller_that_is_no_known_team_refuses_the_close(books):
    teams = SPREAD.removesuffix("]\n") + ", "
    teams += '{ name = "search", match = { namespace = "s" } }, { name_from = "namespace" }]\n'
    site = Site().replica("llm/a", "m", input=100).worker("vision/p")
    for caller in ("search", "Search", "vision", "7f3a-19c2", "platform"):
        site.calls(caller, "m", input=20)
    remedies = unknown_callers(books.configure(teams).ingest(site))
    assert remedies.keys() == {"Search", "7f3a-19c2"}
    assert remedies["Search"].endswith('name = "Search"\nteam = "search"')
    entries = "".join(remedy.partition("\n")[2] + "\n" for remedy in remedies.values())
    assert unknown_callers(books.configure(teams + entries)) == {}


def test_late_counters_of_an_unknown_caller_refuse_the_next_close(books):
    books.configure(SPREAD).ingest(engines()).ledger.close(MONTH, force="The gateway's data is late")
    assert unknown_callers(books.ingest(gateway()), "2026-12").keys() == {"search", "chat"}
