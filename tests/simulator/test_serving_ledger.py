"""Through a real Prometheus, the ledger has every token that a scrape saw, and callers pay what the models cost."""

from collections import Counter
from datetime import timedelta
from decimal import Decimal
from itertools import pairwise
from typing import NamedTuple

import pytest

from gpuledger import Period
from gpuledger.simulator import ServingSpec, simulate_serving
from gpuledger.simulator.serving.counters import DECODE_SECONDS_A_TOKEN, PREFILL_SECONDS_A_TOKEN
from tests.metering.tokens.counting import all_rows
from tests.scenario import START, Books
from tests.simulator.serving_truth import COUNTS, ServingTruth, serving_truth_of
from tests.testbed import prometheus

HOURS = 4
# The period passes midnight, where the ledger's files are cut.
FIRST = START + timedelta(hours=22)
PERIOD = Period(start=FIRST, end=FIRST + timedelta(hours=HOURS))
RATE = 3.6
SETTINGS = f"""
rate = [{{ per_gpu_hour = {RATE} }}]
team = [{{ name = "platform", match = {{ namespace = "serving" }}, spread = "tokens" }}]
"""
IDLE_MODEL = "mistralai/Mistral-7B-Instruct-v0.3"
# The simulated SGLang has no times, so the default weight stands for it.
UNTIMED_MODEL, DEFAULT_WEIGHT = "Qwen/Qwen3-Coder-30B-A3B-Instruct", 2.5


class Site(NamedTuple):
    books: Books
    truth: ServingTruth
    url: str


@pytest.fixture(scope="module", params=[2, 1], ids=["a pair of scrapers", "one scraper"])
def site(request, tmp_path_factory):
    cluster = simulate_serving(ServingSpec(FIRST, HOURS, seed=request.param, scrape_seconds=60, scrapers=request.param))
    with prometheus(tmp_path_factory.mktemp("prometheus")) as server:
        server.load_fleet(cluster, stale_markers=True)
        books = Books(tmp_path_factory.mktemp("books"), SETTINGS)
        assert books.ledger.ingest(server.url, period=PERIOD).findings == []
        yield Site(books, serving_truth_of(cluster), server.url)


def test_each_models_tokens_are_exact_but_for_those_that_no_scrape_saw(site):
    rows, truth = site.books.ledger.inference(PERIOD).rows, site.truth
    found = {row["model"]: {name: row[name] or 0 for name in COUNTS} for row in rows}
    assert found == {model: truth.seen(model) for model in truth.held_gpu_hours}
    for model in found.keys() - {IDLE_MODEL}:
        assert 0 < truth.lost[model]["output_tokens"] < 0.02 * truth.served[model]["output_tokens"]


def test_each_callers_tokens_are_exact(site):
    rows = site.books.ledger.inference(PERIOD, by="model,caller").rows
    names = "input_tokens", "output_tokens"
    found = {(row["model"], row["caller"]): [row[name] for name in names] for row in rows if row["caller"]}
    assert found == {key: [own[name] for name in names] for key, own in site.truth.called.items() if key[1]}


def test_a_model_costs_all_its_pods_with_their_workers_and_their_loading(site):
    costs = {row["model"]: float(row["cost"]) for row in site.books.ledger.inference(PERIOD).rows}
    assert costs == pytest.approx({model: RATE * own for model, own in site.truth.held_gpu_hours.items()}, abs=0.011)
    assert sum(costs.values()) == pytest.approx(float(site.books.report(PERIOD).totals["cost"]), abs=0.001)


def test_the_callers_lines_and_what_the_owner_keeps_add_up_to_each_models_cost(site):
    ledger, truth = site.books.ledger, site.truth
    costs = {row["model"]: row["cost"] for row in ledger.inference(PERIOD).rows}
    lines = ledger.statement(f"{FIRST:%Y-%m}").lines
    paid = {(line.served_model, line.team): line.amount for line in lines if line.served_model}
    assert paid.keys() == {(model, team or "platform") for model, team in truth.called} | {
        (model, "platform") for model in costs.keys() - {IDLE_MODEL}
    }
    kept = Counter({model: cost + paid.get((model, "platform"), 0) for model, cost in costs.items()})
    for model, cost in costs.items():
        of_callers = [amount for (own, team), amount in paid.items() if own == model and team != "platform"]
        assert kept[model] >= 0 and sum(of_callers, Decimal()) + kept[model] == cost
    assert kept[IDLE_MODEL] == costs[IDLE_MODEL]
    assert sum(line.amount for line in lines if line.team == "platform") == kept.total()

    for (model, team), own in truth.called.items():
        weight = DEFAULT_WEIGHT if model == UNTIMED_MODEL else DECODE_SECONDS_A_TOKEN / PREFILL_SECONDS_A_TOKEN
        called = sum((tokens for key, tokens in truth.called.items() if key[0] == model), Counter())
        counted = Counter(truth.seen(model)) | called
        part = weighed(own, weight) / weighed(counted, weight)
        assert not team or float(paid[model, team]) == pytest.approx(part * float(costs[model]), abs=0.011)


def weighed(tokens, output_weight):
    return tokens["input_tokens"] + output_weight * tokens["output_tokens"]


def test_only_the_model_that_nobody_calls_is_idle_and_nothing_is_a_break(site):
    ledger = site.books.ledger
    report = ledger.inference(PERIOD)
    assert [row["model"] for row in report.rows if row["cost_per_million_tokens"] is None] == [IDLE_MODEL]
    assert [one.code for one in report.findings if one.severity != "info"] == ["idle_model"]
    assert ledger.reconcile(PERIOD).breaks == []


def test_ingests_that_are_cut_anywhere_and_come_backwards_give_the_same_tokens(site, books):
    edges = [FIRST + timedelta(seconds=second) for second in (HOURS * 3600, 9001, 3150, 0)]
    for end, start in pairwise(edges):
        books.ledger.ingest(site.url, period=Period(start=start, end=end))
    assert all_rows(books) == all_rows(site.books)
