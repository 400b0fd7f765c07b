"""A bill that is spread by tokens is in doubt where the engines' counters are missing."""

import pytest

from tests.analysis.inference.serving import ALL, RATE, SPREAD, Site, codes
from tests.scenario import DAY, HOUR, stop_clock, unix

CAUSES = ("tokens_disagree", "tokens_not_counted", "model_not_known")


@pytest.fixture(autouse=True)
def january():
    stop_clock(unix(70 * DAY))


def at_stake(books, site, settings=SPREAD):
    breaks = books.configure(settings).ingest(site).ledger.reconcile(ALL).breaks
    return {one.cause: round(one.gpu_hours, 2) for one in breaks if one.cause in CAUSES}


@pytest.mark.parametrize(("util", "wanted"), [(50, {"tokens_not_counted": 1.67}), (0, {})])
def test_work_after_the_counters_stop_is_in_doubt_though_the_gateway_agrees(books, util, wanted):
    site = Site().worker("llm/a", 0, 4 * HOUR, util=util).engine("llm/a", "m", input=100)
    # Of the two unread hours, 20 minutes are allowed for the pod's start.
    assert at_stake(books, site.calls("search", "m", input=100)) == wanted


def test_a_gap_that_the_counter_spans_loses_no_tokens(books):
    site = Site().worker("llm/a", 0, 5 * HOUR).calls("search", "m", 0, 5 * HOUR, input=100)
    site.vllm("llm/a", "m", 0, HOUR, input=100).vllm("llm/a", "m", 4 * HOUR, 5 * HOUR, since=0, input=100)
    assert at_stake(books, site) == {}


@pytest.mark.parametrize(
    ("model", "provider", "wanted"),
    [("m", "hosted_vllm", {"model_not_known": 2}), ("m", "together_ai", {}), ("gpt-5", "openai", {})],
)
def test_pods_of_no_known_model_are_in_doubt_if_a_model_with_no_engine_was_called(books, model, provider, wanted):
    site = Site().worker("llm/a").worker("lab/train").calls("search", model, input=100, api_provider=provider)
    assert at_stake(books, site) == wanted


@pytest.mark.parametrize(("settings", "wanted"), [(SPREAD, {"model_not_known": 2}), (RATE, {})])
def test_a_month_with_no_counters_cannot_be_spread(books, settings, wanted):
    assert at_stake(books, Site().worker("llm/a").worker("llm/idle", util=0), settings) == wanted


def test_prefill_pods_alone_show_that_decode_pods_are_not_scraped(books):
    site = Site().replica("llm/p", "m", input=1000, role="prefill").worker("llm/d")
    found = at_stake(books, site.calls("search", "m", input=1000, output=10))
    assert (found["model_not_known"], "tokens_disagree" in found) == (2, True)


@pytest.mark.parametrize("role", [None, "prefill"])
def test_a_prefill_pool_with_no_role_is_reported(books, role):
    site = Site().replica("llm/p", "m", input=100, output=1, requests=1, prefill=0.05, role=role)
    site.replica("llm/d", "m", input=100, output=50, requests=1, decode=0.95)
    assert set(at_stake(books, site.calls("search", "m", input=100, output=50))) == (set() if role else {CAUSES[0]})
    assert ("pools_not_labelled" in codes(books.ledger.inference(ALL))) == (not role)
