"""Each kind of server's counters are read, and nothing private is kept of their labels."""

import hashlib

import pyarrow.parquet as pq
import pytest

import gpuledger
from tests.metering.tokens.counting import all_rows, tokens
from tests.scenario import DAY, Recording, unix

# The samples then span 100 seconds.
SPAN = 0, 101, 10
POD = {"namespace": "ml", "pod": "a", "model_name": "m"}


@pytest.mark.parametrize(
    ("of_input", "of_output"),
    [
        ("vllm_prompt_tokens_total", "VLLM:generation_tokens"),
        ("ray_vllm_prompt_tokens_total", "kserve_vllm:generation_tokens_total"),
        ("sglang:prompt_tokens_total", "sglang_generation_tokens_total"),
        ("tgi_request_input_length_sum", "tgi_request_generated_tokens_sum"),
        ("nv_llm_input_token_len_sum", "nv_llm_output_token_len_sum"),
        ("trtllm_prompt_tokens_total", "trtllm_generation_tokens_total"),
        ("prompt_tokens_total", "generation_tokens_total"),
        ("dynamo_frontend_input_sequence_tokens_sum", "dynamo_frontend_output_tokens_total"),
    ],
)
def test_each_server_is_read(books, of_input, of_output):
    books.ingest(Recording().counter(of_input, POD, 3, *SPAN).counter(of_output, POD, 1, *SPAN))
    assert (tokens(books, "input_tokens"), tokens(books)) == ({"m": 300}, {"m": 100})


def test_settings_add_a_dialect_and_a_callers_label(books):
    books.configure(
        '[[telemetry.inference]]\nname = "sglang"\ncaller_labels = ["tenant"]\n'
        '[[telemetry.inference]]\nname = "own"\noutput = [\'own_tokens_total{kind="out"}\']\nmodel_labels = ["llm"]\n'
    )
    recording = Recording()
    for name, rate in (("in", 5), ("out", 2)):
        recording.counter("own_tokens_total", {"pod": "b", "llm": "x", "kind": name}, rate, *SPAN)
        recording.counter("sglang:generation_tokens_total", POD | {"tenant": name}, rate, *SPAN)
    books.ingest(recording)
    assert tokens(books) == {"m": 700, "x": 200}
    assert tokens(books, by="caller", of="called") == {"in": 500, "out": 200}


def test_a_label_that_is_usually_the_scrapes_can_tell_counters_apart(books):
    books.configure('[[telemetry.inference]]\nname = "litellm"\ncaller_labels = ["service"]')
    recording = Recording()
    for name in "xy":
        recording.litellm(None, "m", *SPAN, output=1, service=name)
        recording.counter("dynamo_frontend_requests_total", POD | {"endpoint": name}, 1, *SPAN)
    assert tokens(books.ingest(recording), by="caller", of="called") == {"x": 100, "y": 100}
    assert tokens(books, "requests") == {"m": 200}


def test_a_repeat_under_settings_that_name_the_caller_counts_once(books):
    recording = Recording().counter("sglang:generation_tokens_total", POD | {"tenant": "t"}, 1, *SPAN)
    books.ingest(recording).configure('[[telemetry.inference]]\nname = "sglang"\ncaller_labels = ["tenant"]')
    assert tokens(books.ingest(recording), by="caller") == {"t": 100}


def test_a_counter_with_no_pod_or_model_is_unknown(books):
    books.ingest(Recording().counter("tgi_request_generated_tokens_sum", {"instance": "h:80"}, 1, *SPAN))
    assert tokens(books) == tokens(books, by="pod") == {"(unknown)": 100}
    assert {one.code for one in books.last.findings} == {"counter_without_pod", "counter_without_model"}


def test_a_pods_label_names_the_model_of_a_server_that_does_not(books):
    recording = Recording().pod("ml/a", 0, 101, labels={"llm_d_ai_model": "m"})
    books.ingest(recording.counter("tgi_request_generated_tokens_sum", POD | {"model_name": None}, 1, *SPAN))
    assert tokens(books) == {"m": 100}


@pytest.mark.embedded
def test_nothing_private_is_kept_and_series_stay_apart(books):
    private = {"user_email": "{}@example.org", "client_ip": "10.1.2.{}", "hashed_api_key": "c0ffee{}", "user": "u-{}"}
    recording, secrets = Recording(), ["sk-secret", "9@example.org", "10.9.9.9"]
    for number, (label, pattern) in enumerate([*private.items(), *private.items()]):
        secrets.append(pattern.format(number))
        recording.litellm("search", "m", *SPAN, since=-DAY * number, output=1, **{label: secrets[-1]})
    for caller in secrets[:3]:
        recording.litellm(caller, "m", *SPAN, output=1, instance="10.9.9.9:4000")
    assert tokens(books.ingest(recording), by="caller", of="called") == {"search": 800, "": 300}
    stored = "".join(str(pq.ParquetFile(path).read().to_pylist()) for path in books.path.rglob("*.parquet"))
    stored += "".join(path.read_text("latin-1") for path in books.path.glob("catalog*"))
    assert "search" in stored
    for secret in secrets:
        assert secret not in stored and hashlib.sha256(secret.encode()).hexdigest()[:12] not in stored


def test_a_site_with_no_counters_keeps_no_trace_of_them(books):
    recording = (
        Recording().gpu(0, 0, 600, "a/p").series("process_start_time_seconds", {"instance": "h"}, unix(0), 0, 600)
    )
    recording.lines.append("process_start_time_seconds 1")
    books.ingest(recording.counter("request_success_total", {"instance": "h"}, 1, 0, 600))
    assert all_rows(books) == [[], []]
    assert books.last.ingest.samples == 20


def test_inspect_adds_up_engines_and_reasons(books):
    recording = Recording()
    for engine in "01":
        recording.vllm("ml/a", "m", *SPAN, input=3, requests=1, engine=engine)
        recording.series("vllm:num_requests_running", POD | {"engine": engine}, 2, *SPAN)
    (model,) = gpuledger.inspect(books.save(recording)).models
    assert (model.engines, model.input_tokens, model.requests, model.running, model.cached_tokens) == (
        2,
        600,
        200,
        4,
        None,
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vllm-v0", (120, "facebook/opt-125m", 5, 7, 1, 0.50343)),
        ("vllm-v1-idle", (395, "Qwen/Qwen2.5-0.5B-Instruct", 0, 0, 0, 0)),
        ("nim-1x", (111, "meta/llama-3.1-8b-instruct", 109, 174, 5, 2.46884)),
        ("tgi", (1888, "(unknown)", 662, 3423, 109, 541.214032)),
    ],
)
def test_inspect_reads_real_captures(field_data, name, expected):
    found = gpuledger.inspect(field_data / "inference" / f"{name}.prom")
    (one,) = found.models
    assert (
        found.samples,
        one.model,
        one.input_tokens,
        one.output_tokens,
        one.requests,
        one.request_seconds,
    ) == expected
