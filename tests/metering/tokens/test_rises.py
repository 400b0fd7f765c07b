"""Rule 20: each counter's rises are counted from its raw samples."""

import random
from itertools import pairwise

import pytest

from gpuledger.billing.pricing import token_sums
from tests.metering.tokens.counting import all_rows, tokens
from tests.scenario import DAY, HOUR, Books, Recording, unix

OUTPUT, CREATED = "vllm:generation_tokens_total", "vllm:generation_tokens_created"
STARTED = "process_start_time_seconds"
TARGET = {"namespace": "ml", "pod": "a"}
POD = TARGET | {"model_name": "m"}


def samples(by_time, metric=OUTPUT, labels=POD, into=None):
    recording = into or Recording()
    for at, value in by_time.items():
        recording.series(metric, labels, value, at, at + 1)
    return recording


def test_a_rise_goes_to_the_hour_of_its_later_sample(books):
    books.ingest(Recording().vllm("ml/a", "m", 0, 2 * HOUR, output=2, prefill=0.25))
    assert tokens(books, by="hour") == {0: 7140, 1: 7200}
    assert tokens(books, "prefill_seconds", "hour") == {0: 892.5, 1: 900}
    assert tokens(books, "seen_seconds", "hour") == {0: 3570, 1: 3600}
    assert not books.last.findings


def test_an_idle_hour_has_a_row_and_an_unscraped_hour_has_none(books):
    books.ingest(Recording().vllm("ml/a", "m", 0, HOUR).vllm("ml/a", "m", 2 * HOUR, 3 * HOUR))
    assert tokens(books, by="hour") == {0: 0, 2: 0}


def test_resets_are_found_for_each_engine(books):
    recording = samples({0: 900, 30: 1000, 60: 40, 90: 70}, labels=POD | {"engine": "0"})
    samples({0: 5000, 30: 5001, 60: 5002, 90: 5003}, labels=POD | {"engine": "1"}, into=recording)
    assert tokens(books.ingest(recording)) == {"m": 100 + 40 + 30 + 3}


@pytest.mark.parametrize(("metric", "labels"), [(CREATED, POD), (STARTED, TARGET)])
def test_a_start_shows_a_reset_that_climbs_past_the_old_value(books, metric, labels):
    recording = samples({0: unix(-DAY), 30: unix(-DAY) + 1, 60: unix(35)}, metric, labels)
    assert tokens(books.ingest(samples({0: 10, 30: 20, 60: 500}, into=recording))) == {"m": 510}


@pytest.mark.parametrize(("began", "counted"), [(None, 5), (-DAY, 5), (-20, 1005)])
@pytest.mark.parametrize(("metric", "labels"), [(CREATED, POD), (STARTED, TARGET)])
def test_a_first_value_counts_only_if_the_series_has_just_begun(books, metric, labels, began, counted):
    recording = samples({0: 1000, 30: 1005})
    if began:
        recording.series(metric, labels, unix(began), 0, 60)
    assert tokens(books.ingest(recording)) == {"m": counted}


def test_a_series_that_joins_a_scraped_target_is_all_new(books):
    recording = Recording().litellm("old", "m", 0, 630, since=-DAY, output=1)
    books.ingest(recording.litellm("new", "m", 300, 630, since=290, output=1))
    assert tokens(books, by="caller", of="called") == {"old": 600, "new": 310}


def test_the_first_request_of_a_process_counts(books):
    recording = Recording().series("sglang_num_running_reqs", POD, 0, 0, 120)
    assert tokens(books.ingest(samples({60: 7, 90: 9}, "sglang_generation_tokens_total", into=recording))) == {"m": 9}


def test_a_target_that_gets_a_new_label_is_not_counted_from_zero(books):
    recording = Recording().vllm("ml/a", "m", 0, 300, since=-DAY, output=1).series(STARTED, TARGET, unix(-DAY), 0, 600)
    books.ingest(recording.vllm("ml/a", "m", 300, 600, since=-DAY, output=1, tier="gold"))
    assert tokens(books) == {"m": 540}


def test_a_gap_in_scraping_loses_nothing(books):
    books.ingest(samples({DAY + 5 * HOUR: 900}), samples({DAY - HOUR: 100}))
    assert tokens(books, by="hour") == {23: 0, 29: 800}


@pytest.mark.parametrize("replica", [None, "b"])
def test_two_scrapers_count_once_even_where_one_overtakes_the_other(books, replica):
    one = samples({0: 1000, 30: 1035, 60: 1060})
    other = samples({1: 1001, 31: 1031, 61: 1061}, labels=POD | {"prometheus_replica": replica})
    assert tokens(books.ingest(one, other)) == {"m": 61}


def test_impossible_values_are_dropped_and_are_no_reset(books):
    assert tokens(books.ingest(samples({0: 100, 30: "NaN", 60: -1, 90: "+Inf", 120: 130}))) == {"m": 30}
    assert books.last.ingest.dropped_samples == 3


def test_hours_follow_the_zone(books):
    books.ingest(Recording().vllm("ml/a", "m", 0, HOUR, output=1))
    assert tokens(books.configure('timezone = "Asia/Kolkata"'), by="hour") == {-0.5: 1770, 0.5: 1800}


def eventful(rng):
    """Returns samples around midnight with restarts, gaps and late series, and the tokens that they show."""
    recording, total = Recording(), 0
    for pod in "abc":
        target, at = {"namespace": "ml", "pod": pod}, DAY - rng.randrange(3 * HOUR)
        began, value = at - 10, 0
        for _ in range(40):
            if rng.random() < 0.1:
                began, value = at - 10, 0
            rise = rng.choice([0, 5, 3000])
            value, total = value + rise, total + rise
            samples({at: value}, labels=target | {"model_name": "m"}, into=recording)
            samples({at: unix(began)}, STARTED, target, recording)
            samples({at: 0}, "vllm:prompt_tokens_total", target | {"model_name": "m"}, recording)
            at += rng.choice([30, 30, 30, 300, 2 * HOUR])
    return recording, total


@pytest.mark.parametrize("seed", range(4))
def test_any_split_order_or_repeat_gives_the_same_hours(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    recording, total = eventful(rng)
    whole = Books(tmp_path / "whole").ingest(recording)
    assert tokens(whole) == {"m": total}
    lines = recording.lines
    if seed % 2:
        lines = sorted(lines, key=lambda line: line.split()[-1])
        cuts = [0, *sorted(rng.sample(range(3, len(lines), 3), 4)), len(lines)]
        parts = [lines[start:stop] for start, stop in pairwise(cuts)]
    else:
        lines = rng.sample(lines, len(lines))
        parts = [lines[start::4] for start in range(4)]
    parts.append(rng.sample(lines, 100))
    rng.shuffle(parts)
    monkeypatch.setattr(token_sums, "_SAMPLES_AT_ONCE", 10)
    split = Books(tmp_path / "split").ingest(*map(Recording, parts))
    assert all_rows(split) == all_rows(whole)
    assert split.ledger.verify(deep=True).ok


def two_jobs(first=((0, 3 * HOUR),), second=((7, 3 * HOUR),)):
    recording = Recording()
    for spans, labels in ((first, {"job": "pods"}), (second, {"job": "monitor", "tier": "gold"})):
        for start, end in spans:
            for engine in "01":
                recording.vllm("ml/a", "m", start, end, since=-DAY, output=1, engine=engine, **labels)
    return recording


def test_two_jobs_count_once_though_one_adds_a_label(books):
    assert tokens(books.ingest(two_jobs())) == {"m": 2 * (3 * HOUR - 30)}


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    "spans",
    [
        ([(0, 3 * HOUR)], [(7, 1200), (2 * HOUR + 300, 3 * HOUR)]),
        ([(0, 3 * HOUR)], [(5000, 3 * HOUR)]),
        ([(0, 5400)], [(5377, 3 * HOUR)]),
    ],
)
def test_where_one_of_two_jobs_has_a_gap_the_other_stands_in(books, spans, swap):
    counted = tokens(books.ingest(two_jobs(*(reversed(spans) if swap else spans))))["m"]
    assert counted == pytest.approx(2 * (3 * HOUR - 30), abs=2 * 60)


def scraped_by(scrapers, metric=OUTPUT, own="engine"):
    """Two counters of one pod rise by 1 and 2 a second. Each scraper has a start and an end."""
    recording = Recording()
    for site, (start, end) in enumerate(scrapers):
        for rate in (1, 2):
            labels = POD | {"job": "pods", "collector": f"site-{site}", own: str(rate)}
            recording.counter(metric, labels, rate, start, end, since=-DAY)
    return recording


@pytest.mark.parametrize(
    ("metric", "own", "offsets"),
    [
        (OUTPUT, "engine", (0, 7)),
        (OUTPUT, "engine", (0, 0)),
        (OUTPUT, "engine", (0, 7, 19)),
        ("sglang:generation_tokens_total", "tenant", (0, 7)),
        ("litellm_output_tokens_metric_total", "end_user", (0, 7)),
    ],
)
def test_scrapers_that_differ_only_in_a_label_of_the_sites_count_once(books, metric, own, offsets):
    books.ingest(scraped_by([(offset, 3 * HOUR) for offset in offsets], metric, own))
    assert tokens(books, of="called" if own == "end_user" else "served") == {"m": 3 * (3 * HOUR - 30)}
    assert books.ledger.verify(deep=True).ok


@pytest.mark.parametrize("spans", [[(0, 3 * HOUR), (5000, 3 * HOUR)], [(0, 5400), (4807, 3 * HOUR)]])
def test_such_a_scraper_stands_in_for_the_other(books, spans):
    assert tokens(books.ingest(scraped_by(spans)))["m"] == pytest.approx(3 * (3 * HOUR - 30), abs=3 * 60)


@pytest.mark.parametrize("offset", [0, 7])
def test_counters_that_an_unknown_label_tells_apart_and_that_do_not_keep_step_both_count(books, offset):
    recording = Recording().counter(OUTPUT, POD | {"stage": "0"}, 1, 0, HOUR, since=-DAY)
    recording.counter(OUTPUT, POD | {"stage": "1"}, 2, offset, HOUR, since=-DAY)
    assert tokens(books.ingest(recording)) == {"m": 3 * (HOUR - 30)}


def test_servers_with_no_pod_and_one_address_are_not_taken_for_one(books):
    recording = Recording()
    for site in "ab":
        recording.vllm(None, "m", 0, 630, output=1, instance="localhost:8000", prometheus=site, site=site)
    assert tokens(books.ingest(recording)) == {"m": 1200}
    assert "counters_alike" in {one.code for one in books.last.findings}


@pytest.mark.parametrize(("offset", "since", "expected"), [(0, 0, 600), (7, 0, 600), (0, -DAY, 1200)])
def test_scrapers_of_a_server_with_no_pod_count_once_if_they_keep_step(books, offset, since, expected):
    recording = Recording().vllm(None, "m", 0, 630, output=1, instance="h:8000", site="a")
    recording.vllm(None, "m", offset, 630, output=1, since=since, instance="h:8000", site="b")
    assert tokens(books.ingest(recording)) == {"m": expected}
    assert "counters_alike" not in {one.code for one in books.last.findings}


@pytest.mark.parametrize(
    ("metric", "lead", "expected", "is_in_doubt"),
    [
        ("nv_llm_output_token_len_sum", 7, 600, False),
        ("dynamo_frontend_output_tokens_total", 7, 600, False),
        ("llm_d_epp_request_output_tokens_sum", 7, 600, False),
        ("sglang:generation_tokens_total", 7, 1200, True),
        ("litellm_output_tokens_metric_total", 7, 1200, True),
        ("litellm_output_tokens_metric_total", DAY, 1200, False),
    ],
)
def test_two_scrapers_in_a_range_query_count_once_or_are_warned_of(books, metric, lead, expected, is_in_doubt):
    recording = Recording().counter(metric, POD | {"site": "a"}, 1, 0, 630)
    books.ingest(recording.counter(metric, POD | {"site": "b"}, 1, 0, 630, since=-lead))
    assert (tokens(books) or tokens(books, of="called")) == {"m": expected}
    assert ("counters_alike" in {one.code for one in books.last.findings}) == is_in_doubt


@pytest.mark.parametrize(("metric", "figure"), [("cached", "cached_tokens"), ("generation", "output_tokens")])
def test_an_old_metric_that_is_newly_let_through_counts_from_then_on(books, metric, figure):
    recording = Recording().counter("sglang:prompt_tokens_total", POD, 100, 0, 630, since=-DAY)
    books.ingest(recording.counter(f"sglang:{metric}_tokens_total", POD, 1, 300, 630, since=-DAY))
    assert tokens(books, figure) == {"m": 300}


def test_a_first_value_that_no_server_reaches_between_two_scrapes_is_old(books):
    recording = Recording().series("sglang_num_running_reqs", POD, 0, 0, 630)
    recording.counter("sglang:prompt_tokens_total", POD, 200, 300, 630, since=-DAY)
    books.ingest(recording.counter("sglang:generation_tokens_total", POD, 1, 300, 630, since=-DAY))
    assert (tokens(books, "input_tokens"), tokens(books)) == ({"m": 60_000}, {"m": 300})
