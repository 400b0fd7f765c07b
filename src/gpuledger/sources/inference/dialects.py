"""The table of the metrics by which each kind of server counts tokens, and how a metric's name is looked up in it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec import structs

from gpuledger.model.counters import Figure
from gpuledger.model.settings.sections.token_counters import TokenDialect

PROCESS_START = "process_start_time_seconds"


def _router(name: str, tokens: str, requests: str) -> TokenDialect:
    return TokenDialect(
        name=name,
        layer="router",
        input=(f"{tokens}_input_tokens_sum",),
        cached=(f"{tokens}_cached_tokens_sum",),
        output=(f"{tokens}_output_tokens_sum",),
        requests=(requests,),
        model_labels=("target_model_name", "model_name"),
        caller_labels=("fairness_id",),
    )


DIALECTS = (
    TokenDialect(
        name="vllm",
        input=("vllm:prompt_tokens_total",),
        cached=("vllm:prompt_tokens_cached_total",),
        output=("vllm:generation_tokens_total",),
        requests=("vllm:request_success_total",),
        prefill_seconds=("vllm:request_prefill_time_seconds_sum",),
        decode_seconds=("vllm:request_decode_time_seconds_sum",),
    ),
    TokenDialect(
        name="sglang",
        input=("sglang:prompt_tokens_total",),
        cached=("sglang:cached_tokens_total",),
        output=("sglang:generation_tokens_total",),
        requests=("sglang:num_requests_total",),
        prefill_seconds=('sglang:forward_execution_seconds_total{category="extend|forward_extend"}',),
        decode_seconds=('sglang:forward_execution_seconds_total{category="decode|forward_decode"}',),
        running=("sglang:num_running_reqs",),
    ),
    TokenDialect(
        name="tgi",
        input=("tgi_request_input_length_sum",),
        output=("tgi_request_generated_tokens_sum",),
        requests=("tgi_request_success",),
        prefill_seconds=('tgi_batch_forward_duration_sum{method="prefill"}',),
        decode_seconds=('tgi_batch_forward_duration_sum{method="decode"}',),
        running=("tgi_batch_current_size",),
    ),
    TokenDialect(
        name="triton",
        input=("nv_llm_input_token_len_sum",),
        output=("nv_llm_output_token_len_sum",),
        requests=("nv_inference_request_success",),
    ),
    TokenDialect(
        name="trtllm",
        input=("trtllm_prompt_tokens_total",),
        cached=("trtllm_prompt_cached_tokens_total",),
        output=("trtllm_generation_tokens_total",),
        requests=("trtllm_request_success_total",),
        prefill_seconds=("trtllm_request_prefill_time_seconds_sum",),
        decode_seconds=("trtllm_request_decode_time_seconds_sum",),
        running=("trtllm_num_requests_running",),
    ),
    TokenDialect(
        name="nim",
        input=("prompt_tokens_total",),
        output=("generation_tokens_total",),
        requests=("request_success_total",),
    ),
    TokenDialect(
        name="dynamo",
        layer="frontend",
        input=("dynamo_frontend_input_sequence_tokens_sum",),
        cached=("dynamo_frontend_cached_tokens_sum",),
        output=("dynamo_frontend_output_tokens_total",),
        requests=("dynamo_frontend_requests_total",),
        running=("dynamo_frontend_active_requests", "dynamo_frontend_inflight_requests"),
    ),
    # The router has had three sets of names, and some releases export two. As dialects of their own they count once.
    _router("llm-d", "llm_d_epp_request", "llm_d_epp_request_total"),
    _router("llm-d-objective", "inference_objective", "inference_objective_request_total"),
    _router("llm-d-model", "inference_model", "inference_model_request_total"),
    TokenDialect(
        name="litellm",
        layer="gateway",
        input=("litellm_input_tokens_metric_total",),
        cached=("litellm_input_cached_tokens_metric_total",),
        output=("litellm_output_tokens_metric_total",),
        requests=("litellm_proxy_total_requests_metric_total",),
        model_labels=("model", "requested_model"),
        caller_labels=("team_alias", "team"),
    ),
)

_FIGURES = {
    "input": Figure.INPUT,
    "cached": Figure.CACHED,
    "output": Figure.OUTPUT,
    "requests": Figure.REQUESTS,
    "prefill_seconds": Figure.PREFILL,
    "decode_seconds": Figure.DECODE,
    "running": Figure.PRESENT,
}
# Ray and KServe put these before vLLM's names.
_WRAPPER_PREFIX = re.compile(r"^(ray|kserve)_(?=vllm_)")


class Meaning(NamedTuple):
    """What the series of a metric give, if they have one of `values` for `label`."""

    dialect: TokenDialect
    figure: Figure
    family: str
    """The name that a counter shares with its `_created` series."""
    label: str
    values: tuple[str, ...]


class Vocabulary:
    """The built-in dialects, and those of the settings."""

    def __init__(self, of_site: tuple[TokenDialect, ...]) -> None:
        self._meanings: dict[str, list[Meaning]] = {}
        self.usual_names: list[str] = []
        """The names to ask a server for, if it will not list those that it has."""
        for dialect in _with_site(of_site):
            for name, meaning in _meanings_in(dialect):
                self.usual_names.append(name)
                self._meanings.setdefault(plain_name(name), []).insert(0, meaning)

    def meanings(self, metric: str) -> list[Meaning]:
        return self._meanings.get(plain_name(metric), [])

    def meaning(self, labels: dict[str, str]) -> Meaning | None:
        fitting = (one for one in self.meanings(labels["__name__"]) if labels.get(one.label, "") in one.values)
        return next(fitting, None)

    def shows_a_model(self, metric: str) -> bool:
        """Tells whether only a server of tokens has this metric. Other programs may count requests by the same name."""
        return any(one.figure in (Figure.INPUT, Figure.OUTPUT, Figure.PRESENT) for one in self.meanings(metric))


@lru_cache(maxsize=8)
def vocabulary_for(of_site: tuple[TokenDialect, ...]) -> Vocabulary:
    return Vocabulary(of_site)


@lru_cache(maxsize=16_384)
def plain_name(metric: str) -> str:
    """Returns a name without what collectors change: its letter case, its colons, its prefix and its `_total`."""
    return _WRAPPER_PREFIX.sub("", metric.lower().replace(":", "_")).removesuffix("_total")


def _with_site(of_site: tuple[TokenDialect, ...]) -> list[TokenDialect]:
    dialects = {dialect.name: dialect for dialect in DIALECTS}
    for own in of_site:
        known = dialects.get(own.name.lower(), TokenDialect(name=own.name))
        lists = {
            field: tuple(dict.fromkeys((*getattr(own, field), *getattr(known, field))))
            for field in (*_FIGURES, "model_labels", "caller_labels")
        }
        dialects[own.name.lower()] = structs.replace(known, layer=own.layer or known.layer, **lists)
    return list(dialects.values())


def _meanings_in(dialect: TokenDialect) -> Iterator[tuple[str, Meaning]]:
    for field, figure in _FIGURES.items():
        for text in getattr(dialect, field):
            name, _, condition = text.removesuffix('"}').partition("{")
            label, _, values = condition.partition('="')
            meaning = Meaning(dialect, figure, plain_name(name).removesuffix("_sum"), label, tuple(values.split("|")))
            yield name, meaning
            if figure != Figure.PRESENT:
                yield re.sub("_(total|sum)$", "", name) + "_created", meaning._replace(figure=Figure.CREATED)
