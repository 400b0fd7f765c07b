"""Rule 20: a token that several servers count is counted once."""

import pytest

from tests.metering.tokens.counting import tokens
from tests.scenario import Recording

# The samples then span 100 seconds.
SPAN = 0, 101, 10


def of_pod(pod, **labels):
    return {"namespace": "ml", "pod": pod} | labels


def test_one_layer_serves_and_one_layer_names_callers(books):
    recording = Recording().vllm("ml/a", "m", *SPAN, output=2).vllm("ml/b", "m", *SPAN, output=1)
    recording.litellm("search", "hosted_vllm/m", *SPAN, output=2).litellm(None, "hosted_vllm/m", *SPAN, output=1)
    for model in ("m", "unscraped"):
        recording.counter("dynamo_frontend_output_tokens_total", of_pod("front", model=model), 3, *SPAN)
        for metric in ("llm_d_epp_request_output_tokens_sum", "inference_objective_output_tokens_sum"):
            recording.counter(metric, of_pod("router", target_model_name=model, fairness_id=f"of-{model}"), 3, *SPAN)
    books.ingest(recording)
    assert tokens(books, by="pod") == {"a": 200, "b": 100, "front": 300}
    assert tokens(books, by="caller", of="called") == {"search": 200, "": 100, "of-unscraped": 300}


def test_a_gateway_of_another_cluster_stands_before_the_router(books):
    recording = Recording().vllm("ml/a", "m", *SPAN, output=3)
    recording.counter("llm_d_epp_request_output_tokens_sum", of_pod("r", model_name="m", fairness_id="x"), 3, *SPAN)
    books.ingest(recording).ingest(Recording().litellm("search", "m", *SPAN, output=3), cluster="edge")
    assert tokens(books, by="caller", of="called") == {"search": 300}


@pytest.mark.parametrize("on_pod", [False, True])
def test_prefill_and_decode_pools_count_once(books, on_pod):
    recording = Recording()
    for role, rates in (("prefill", (8, 2, 1, 1)), ("decode", (10, 8, 5, 2))):
        figures = dict(zip(("input", "cached", "output", "requests"), rates, strict=True))
        recording.vllm(f"ml/{role}", "m", *SPAN, **figures, llm_d_ai_role=None if on_pod else role)
        recording.pod(f"ml/{role}", 0, 101, labels={"llm_d_ai_role": role} if on_pod else None)
    books.ingest(recording)
    totals = [tokens(books, name)["m"] for name in ("input_tokens", "cached_tokens", "output_tokens", "requests")]
    assert totals == [1000, 200, 500, 200]
    assert tokens(books, "seen_seconds", "role") == {"prefill": 100, "decode": 100}


def test_an_ensemble_counts_once_and_a_model_without_tokens_not_at_all(books):
    recording = Recording().counter("nv_inference_request_success", of_pod("vision", model="resnet"), 1, *SPAN)
    for model in ("ensemble", "preprocessing", "tensorrt_llm", "postprocessing"):
        recording.counter("nv_inference_request_success", of_pod("t", model=model), 1, *SPAN)
    for model in ("ensemble", "tensorrt_llm"):
        recording.counter("nv_llm_output_token_len_sum", of_pod("t", model=model), 4, *SPAN)
    books.ingest(recording)
    assert (tokens(books), tokens(books, "requests")) == ({"tensorrt_llm": 400}, {"tensorrt_llm": 100})


def test_a_pod_with_two_dialects_counts_once(books):
    recording = Recording().vllm("ml/a", "m", *SPAN, output=2)
    books.ingest(recording.counter("generation_tokens_total", of_pod("a", model_name="m"), 2, *SPAN))
    assert tokens(books) == {"m": 200}
