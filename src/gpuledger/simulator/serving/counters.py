"""Simulates the counters of vLLM, SGLang and a LiteLLM gateway, and their scrapes.

The first scraper comes at the start of the even steps and the second at the start of the odd ones. A scrape sees the
calls of all earlier steps, so the calls of a process's last step are never seen.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuledger.simulator import noise
from gpuledger.simulator.noise import Floats, Integers
from gpuledger.simulator.scrape import Series
from gpuledger.simulator.serving.story import NAMESPACE, Model, Process, ServingSpec, Story
from gpuledger.simulator.serving.traffic import OUTSIDE_MODEL, STEPS_IN_A_TICK, Calls, Counts, step_at
from gpuledger.simulator.spec import MINUTE

PREFILL_SECONDS_A_TOKEN = 0.0005
DECODE_SECONDS_A_TOKEN = 0.002
_OUTAGE_SECONDS = 20 * MINUTE


class _Counter(NamedTuple):
    """A series of one process, which exists from the step `first` on.

    `values` has one element for each step of the process from `first` to its end, unless the series is constant.
    """

    labels: dict[str, str]
    first: int
    values: Floats | float


class _Totals(NamedTuple):
    """What a process has counted, as each of its steps begins."""

    requests: Floats
    input_tokens: Floats
    cached_tokens: Floats
    output_tokens: Floats


def list_scrapes(spec: ServingSpec, process: Process, scraper: int) -> Integers:
    """Returns the steps at whose start a scraper reads a process. The first of a pair is down for a while each day."""
    steps = np.arange(step_at(spec, process.up + process.unscraped_seconds), step_at(spec, process.end))
    steps = steps[steps % STEPS_IN_A_TICK == scraper]
    for second in spec.each_day(0.65) if spec.scrapers == 2 and scraper == 0 else ():
        steps = steps[(steps < step_at(spec, second)) | (steps >= step_at(spec, second + _OUTAGE_SECONDS))]
    return np.asarray(steps)


def counter_series(
    story: Story, traffic: Sequence[Calls], start_ms: int, end_ms: int, wanted: Callable[[str], bool]
) -> Iterator[Series]:
    """Yields the samples in [start_ms, end_ms). A pod's series go on across the restarts of its process."""
    spec = story.spec
    parts: dict[tuple[tuple[str, str], ...], list[tuple[Integers, Floats]]] = {}
    for process, job, counters in _list_targets(story, traffic, start_ms, end_ms):
        for scraper in range(spec.scrapers):
            steps = list_scrapes(spec, process, scraper)
            times_ms = _stamp(spec, process.pod, scraper, steps)
            inside = slice(*times_ms.searchsorted((start_ms, end_ms)))
            steps, times_ms, target = steps[inside], times_ms[inside], _target_labels(spec, process, job, scraper)
            for labels, first, values in counters:
                shown = steps.searchsorted(first)
                if wanted(labels["__name__"]) and shown < len(steps):
                    own = steps[shown:] - first
                    read = values[own] if isinstance(values, np.ndarray) else np.full(len(own), values)
                    parts.setdefault(tuple((labels | target).items()), []).append((times_ms[shown:], read))
    for key, runs in parts.items():
        yield Series(dict(key), np.concatenate([run[0] for run in runs]), np.concatenate([run[1] for run in runs]))


def _stamp(spec: ServingSpec, pod: str, scraper: int, steps: Integers) -> Integers:
    offset_ms = 10 + noise.key(spec.seed, pod, scraper) % 200
    return spec.clock.start_seconds * 1000 + steps * (spec.scrape_seconds * 1000 // STEPS_IN_A_TICK) + offset_ms


def _target_labels(spec: ServingSpec, process: Process, job: str, scraper: int) -> dict[str, str]:
    address = noise.key(process.pod)
    labels = {
        "cluster": spec.cluster,
        "container": job,
        "endpoint": "http",
        "instance": f"10.130.{address % 250}.{address // 250 % 250 + 2}:{4000 if job == 'litellm' else 8000}",
        "job": f"{NAMESPACE}/{job}",
        "namespace": NAMESPACE,
        "pod": process.pod,
    }
    return labels | ({"prometheus_replica": f"prometheus-k8s-{scraper}"} if spec.scrapers > 1 else {})


def _list_targets(
    story: Story, traffic: Sequence[Calls], start_ms: int, end_ms: int
) -> Iterator[tuple[Process, str, list[_Counter]]]:
    """Yields each process that runs in [start_ms, end_ms), with its job and its counters."""
    spec = story.spec
    start, end = (at_ms / 1000 - spec.clock.start_seconds for at_ms in (start_ms, end_ms))
    for model in story.models:
        own = [calls for calls in traffic if calls.model is model]
        for number, process in enumerate(model.processes):
            if process.up < end and process.end > start:
                taken = [(calls, calls.prefill if process.role == "prefill" else calls.engine) for calls in own]
                count = _vllm_counters if model.engine == "vllm" else _sglang_counters
                yield process, model.engine, list(count(spec, model, process, _add_up(spec, process, number, taken)))
    for number, process in enumerate(story.gateways):
        if process.up < end and process.end > start:
            counters = [_process_start(spec, process)]
            for calls in traffic:
                totals = _add_up(spec, process, number, [(calls, calls.gateway)])
                counters += _litellm_counters(spec, calls, process, totals)
            yield process, "litellm", counters


def _add_up(spec: ServingSpec, process: Process, number: int, taken: Sequence[tuple[Calls, Counts]]) -> _Totals:
    """Sums the calls that went to the process with this number."""
    steps = slice(step_at(spec, process.up), step_at(spec, process.end) - 1)
    sums = np.zeros((len(_Totals._fields), steps.stop - steps.start + 1))
    for calls, chosen in taken:
        own = np.flatnonzero(chosen[steps] == number)
        for row, field in zip(sums, _Totals._fields, strict=True):
            row[own + 1] += getattr(calls, field)[steps][own]
    return _Totals(*sums.cumsum(axis=1))


def _process_start(spec: ServingSpec, process: Process) -> _Counter:
    return _Counter({"__name__": "process_start_time_seconds"}, 0, spec.clock.start_seconds + process.started + 0.37)


def _vllm_counters(spec: ServingSpec, model: Model, process: Process, totals: _Totals) -> Iterator[_Counter]:
    """vLLM's counters are there from the start, at 0."""
    requests, inputs, cached, outputs = totals
    prefill_seconds, decode_seconds = inputs * PREFILL_SECONDS_A_TOKEN, outputs * DECODE_SECONDS_A_TOKEN
    if process.role == "prefill":
        # A prefill pod is asked for one token, which is thrown away.
        outputs, decode_seconds = requests, np.zeros(len(requests))
    elif process.role == "decode":
        # A decode pod counts the prompt again, and takes all of it for cached, since it was handed over.
        cached, prefill_seconds = inputs, np.zeros(len(requests))
    first, labels = step_at(spec, process.up), {"model_name": model.name, "engine": "0"}
    for name, values in {
        "prompt_tokens_total": inputs,
        "prompt_tokens_cached_total": cached,
        "generation_tokens_total": outputs,
        "request_prefill_time_seconds_sum": prefill_seconds.round(4),
        "request_decode_time_seconds_sum": decode_seconds.round(4),
    }.items():
        yield _Counter({"__name__": f"vllm:{name}"} | labels, first, values)
    cut_short = requests // 10
    for reason, values in (("stop", requests - cut_short), ("length", cut_short)):
        yield _Counter({"__name__": "vllm:request_success_total", "finished_reason": reason} | labels, first, values)
    yield _process_start(spec, process)


def _sglang_counters(spec: ServingSpec, model: Model, process: Process, totals: _Totals) -> Iterator[_Counter]:
    """SGLang's counters appear with their first request. Only a gauge shows that it was scraped before."""
    labels = {"model_name": model.name, "engine_type": "unified"}
    yield _Counter({"__name__": "sglang:num_running_reqs", "tp_rank": "0", "pp_rank": "0"} | labels, 0, 0.0)
    streaming = {"is_streaming": "true"}
    for name, more, values in (
        ("num_requests_total", streaming, totals.requests),
        ("prompt_tokens_total", streaming, totals.input_tokens),
        ("cached_tokens_total", {"cache_source": "device"}, totals.cached_tokens),
        ("generation_tokens_total", streaming, totals.output_tokens),
    ):
        yield _from_first_rise(spec, process, {"__name__": f"sglang:{name}"} | labels | more, values)


def _litellm_counters(spec: ServingSpec, calls: Calls, process: Process, totals: _Totals) -> Iterator[_Counter]:
    """LiteLLM's counters appear with their first request, and their labels hold addresses and keys."""
    team, model = calls.team, calls.model
    labels = {
        "team": noise.uid("team", team) if team else "None",
        "team_alias": team or "None",
        "user": "None",
        "user_email": f"{team or 'someone'}@example.org",
        "end_user": "None",
        "hashed_api_key": hashlib.sha256(f"key of {team}".encode()).hexdigest(),
        "api_key_alias": f"{team}-key" if team else "None",
        "requested_model": model.alias if model else OUTSIDE_MODEL,
        "model_id": noise.uid("model", model and model.name),
        "api_provider": "hosted_vllm" if model else "openai",
    }
    of_tokens = labels | {"model": model.name if model else OUTSIDE_MODEL}
    for name, own, values in (
        ("proxy_total_requests", labels | {"status_code": "200", "client_ip": "192.0.2.17"}, totals.requests),
        ("input_tokens", of_tokens, totals.input_tokens),
        ("input_cached_tokens", of_tokens, totals.cached_tokens),
        ("output_tokens", of_tokens, totals.output_tokens),
    ):
        counter = _from_first_rise(spec, process, {"__name__": f"litellm_{name}_metric_total"} | own, values)
        created = spec.clock.start_seconds + (counter.first - 0.5) * spec.scrape_seconds / STEPS_IN_A_TICK
        yield counter
        yield _Counter({"__name__": f"litellm_{name}_metric_created"} | own, counter.first, created)


def _from_first_rise(spec: ServingSpec, process: Process, labels: dict[str, str], values: Floats) -> _Counter:
    quiet = int(values.searchsorted(0, side="right"))
    return _Counter(labels, step_at(spec, process.up) + quiet, values[quiet:])
