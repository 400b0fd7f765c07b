"""The serving cluster has the traps that it promises."""

from datetime import UTC, datetime

import numpy as np
import pytest

from gpuledger.simulator import ServingSpec, simulate_serving
from tests.simulator.serving_truth import serving_truth_of

START = datetime(2025, 3, 3, 9, tzinfo=UTC)


@pytest.fixture(scope="module")
def cluster():
    return simulate_serving(ServingSpec(START, 4))


def samples_of(series):
    found = {}
    for one in series:
        found.setdefault(frozenset(one.labels.items()), []).extend(zip(one.times_ms, one.values, strict=True))
    return found


def test_the_samples_are_the_same_however_the_period_is_cut(cluster):
    cut_ms, names = cluster.start_ms + 5_000_123, ["vllm:prompt_tokens_total", "litellm_input_tokens_metric_total"]
    names += ["DCGM_FI_DEV_POWER_USAGE", "kube_pod_info"]
    halves = [*cluster.series(None, cut_ms, names), *cluster.series(cut_ms, None, names)]
    assert samples_of(halves) == samples_of(cluster.series(metrics=names))


def test_counters_fall_begin_above_zero_and_differ_between_the_scrapers(cluster):
    for metric in ("vllm:prompt_tokens_total", "sglang:prompt_tokens_total", "litellm_input_tokens_metric_total"):
        series = list(cluster.series(metrics=[metric]))
        assert all((np.diff(one.times_ms) > 0).all() for one in series)
        assert any((np.diff(one.values) < 0).any() for one in series) and any(one.values[0] for one in series)
        first, second = (one for one in series if without_scraper(one) == without_scraper(series[0]))
        assert len(first.values) < len(second.values) and first.values[-1] <= second.values[-1]


def test_one_reset_shows_no_fall(cluster):
    crashing = cluster.story.models[0].seats[1].pods[0].name
    tokens, starts = (
        next(one.values for one in cluster.series(metrics=[metric]) if one.labels["pod"] == crashing)
        for metric in ("vllm:prompt_tokens_total", "process_start_time_seconds")
    )
    assert (np.diff(starts) > 0).sum() == 2 and (np.diff(tokens) < 0).sum() == 1


def without_scraper(one):
    return one.labels | {"prometheus_replica": ""}


def test_a_steady_engine_ends_at_what_the_truth_says_was_seen(cluster):
    truth, model = serving_truth_of(cluster), "Qwen/Qwen3-235B-A22B"
    own = [one for one in cluster.series(metrics=["vllm:generation_tokens_total"]) if one.labels["model_name"] == model]
    assert {one.labels["pod"] for one in own} == {"large-0"} and truth.held_gpu_hours[model] == 32
    assert max(one.values[-1] for one in own) == truth.seen(model)["output_tokens"]
    assert 0 < truth.lost[model]["output_tokens"] < 0.01 * truth.served[model]["output_tokens"]


def test_the_numbers_of_engines_and_callers_are_as_asked():
    cluster = simulate_serving(ServingSpec(START, 3, scrape_seconds=120, scrapers=1, engines=30, callers=12))
    names = ["vllm:prompt_tokens_total", "sglang:prompt_tokens_total", "litellm_input_tokens_metric_total"]
    labels = [one.labels for one in cluster.series(metrics=names)]
    assert len({one["pod"] for one in labels if "model_name" in one}) == 30
    assert len({one["team_alias"] for one in labels if "team_alias" in one} - {"None"}) == 12
