"""Served models: their ingest against the bare fetch, and a month's `inference` against `report`."""

import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.fleets.datasets import FULL_NODES, UTILIZATION, Dataset
from benchmarks.fleets.large_ledger import kept, large_copy
from benchmarks.harness.baselines import GPU_METRICS, KUBE_STATE, fetch_and_discard
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.checks import period_of, require_close
from benchmarks.harness.commands import Cost, fresh_ledger, run, run_on
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.progress import say
from benchmarks.harness.table import Row, at_most, megabytes, ratio, seconds
from gpuledger import Ledger, Period
from gpuledger.core.process import tune_process
from gpuledger.core.times import DAY_MS
from gpuledger.ledger.catalog.migrations import FORMAT_VERSION
from gpuledger.simulator import Series, ServingCluster, ServingSpec, simulate_serving, write_api_reply
from gpuledger.simulator.serving.counters import list_scrapes
from gpuledger.simulator.serving.traffic import STEPS_IN_A_TICK
from tests.simulator.serving_truth import serving_truth_of

TITLE = "served models behind a gateway"
_ENGINES, _CALLERS = 200, 100
_START, _MONTH, _MONTH_HOURS = datetime(2025, 4, 1, tzinfo=UTC), "2025-04", 720
_INGEST_HOURS = 12
_SETTINGS = """
rate = [{ per_gpu_hour = "3.50" }]
team = [{ name = "platform", match = { namespace = "serving" }, spread = "tokens" }]
"""
# An ingest reads every series that the simulated engines and gateway have.
_COUNTERS = '{__name__=~"vllm:.*|sglang:.*|litellm_.*|process_start_time_seconds"}'
# Queries read hourly sums, whose number does not depend on the samples. So the month has few metrics and few samples.
_RECORDS_OF_THE_MONTH = (
    UTILIZATION,
    "kube_pod_info",
    "kube_pod_container_resource_requests",
    "kube_replicaset_owner",
    "kube_pod_labels",
)
_COUNTERS_OF_THE_MONTH = (
    *(f"{engine}:{kind}_tokens_total" for engine in ("vllm", "sglang") for kind in ("prompt", "generation")),
    *(f"vllm:request_{phase}_time_seconds_sum" for phase in ("prefill", "decode")),
    *(f"litellm_{kind}_tokens_metric_total" for kind in ("input", "output")),
    "sglang:num_running_reqs",
    "process_start_time_seconds",
)
_TICKS_BETWEEN_RECORDS, _TICKS_BETWEEN_COUNTS = 2, 5
_DAYS_IN_A_FILE = 5
# One call is so short that a hiccup would decide it.
_CALLS_A_ROUND = 3


@dataclass(frozen=True, kw_only=True)
class _ServingDataset(Dataset):
    serving: ServingSpec

    @cached_property
    def fleet(self) -> ServingCluster:  # type: ignore[override]
        return simulate_serving(self.serving)

    def __str__(self) -> str:
        own = self.serving
        return f"{own.engines} replicas and {own.callers} callers x {own.hours} h at {own.scrape_seconds} s"


def measure(bench: Bench) -> list[Row]:
    nodes = bench.datasets["ingest"].spec.nodes
    engines, callers = (max(10, count * nodes // FULL_NODES) for count in (_ENGINES, _CALLERS))
    spec = ServingSpec(_START, _INGEST_HOURS, scrapers=1, engines=engines, callers=callers)
    dataset = _ServingDataset("inference", replace(spec.clock, nodes=nodes), serving=spec)
    return [
        *_measure_ingest(bench, dataset),
        *_measure_month(bench, replace(spec, hours=_MONTH_HOURS, scrape_seconds=120)),
    ]


def _measure_ingest(bench: Bench, dataset: _ServingDataset) -> Iterator[Row]:
    with served(dataset) as server:
        fetches, runs = bench.interleaved(
            {
                "fetch": lambda: [
                    fetch_and_discard(server.url, dataset, selector)
                    for selector in (GPU_METRICS, KUBE_STATE, _COUNTERS)
                ],
                "ingest": partial(_ingest_and_check, server.url, dataset),
            }
        )
    baseline, ingests = [sum(one.seconds for one in own) for own in fetches], [cost.seconds for cost in runs]
    yield Row(f"Ingest of {dataset}", seconds(ingests))
    yield Row("Its peak memory", megabytes([cost.peak_bytes for cost in runs]))
    yield Row(
        f"Fetch of the same samples, {sum(one.reply_bytes for one in fetches[0]) / 1e6:,.0f} MB", seconds(baseline)
    )
    yield at_most("Ingest / fetch of the same samples", ratio(ingests, baseline), 1.5)


def _ingest_and_check(url: str, dataset: _ServingDataset) -> Cost:
    with fresh_ledger() as ledger:
        cost = run(ledger, dataset.period(), "ingest", url)
        _require_true_tokens(ledger, period_of(dataset.period()), dataset.fleet)
        return cost


def _measure_month(bench: Bench, spec: ServingSpec) -> Iterator[Row]:
    # As the command and the service do.
    tune_process()
    cluster, period = simulate_serving(spec), Period(month=_MONTH)
    with large_copy(_month_ledger(cluster)) as (folder, config):
        config.write_text(_SETTINGS)
        ledger = Ledger(folder, config=config)
        _require_true_tokens(ledger, period, cluster)
        if ledger.inference(period).totals["cost"] != ledger.report(period).totals["cost"]:
            raise BenchmarkError("The models do not cost what the report says.")
        command = partial(run_on, folder, config)
        reports, by_model, by_caller, report_calls, inference_calls = bench.interleaved(
            {
                "gpuledger report": lambda: command("report", "--month", _MONTH).seconds,
                "gpuledger inference": lambda: command("inference", "--month", _MONTH).seconds,
                "by caller": lambda: command("inference", "--month", _MONTH, "--by", "model,caller_team").seconds,
                "Ledger.report": partial(_time_calls, partial(ledger.report, period)),
                "Ledger.inference": partial(_time_calls, partial(ledger.inference, period)),
            }
        )
    yield Row("`gpuledger report` for 30 days", seconds(reports))
    for words, taken in (("inference", by_model), ("inference --by model,caller_team", by_caller)):
        yield Row(f"`gpuledger {words}`", seconds(taken))
        yield at_most(f"`{words}` / `report`", ratio(taken, reports), 2)
    yield Row("`Ledger.report`, in a warm process", seconds(report_calls))
    yield Row("`Ledger.inference`", f"{seconds(inference_calls)}, {ratio(inference_calls, report_calls):.1f}x")


def _time_calls(call: Callable[[], object]) -> float:
    taken = []
    for _ in range(_CALLS_A_ROUND):
        started = time.perf_counter()
        call()
        taken.append(time.perf_counter() - started)
    return median(taken)


def _require_true_tokens(ledger: Ledger, period: Period, cluster: ServingCluster) -> None:
    """Requires each model's and each caller's tokens to be exactly those that the scrapes saw."""
    truth, names = serving_truth_of(cluster), ("input_tokens", "output_tokens")
    of_models, of_callers = (ledger.inference(period, by=by).rows for by in ("model", "model,caller"))
    found = {(row["model"], row.get("caller")): [row[name] for name in names] for row in of_models}
    found |= {(row["model"], row["caller"]): [row[name] for name in names] for row in of_callers if row["caller"]}
    true = {(model, None): [truth.seen(model)[name] for name in names] for model in truth.held_gpu_hours}
    true |= {key: [own[name] for name in names] for key, own in truth.called.items() if key[1]}
    if wrong := [key for key in true.keys() | found.keys() if found.get(key) != true.get(key)]:
        raise BenchmarkError(
            f"The ledger has {found.get(wrong[0])} tokens for {wrong[0]}, and not {true.get(wrong[0])}."
        )
    held = {row["model"]: row["held_gpu_hours"] for row in of_models}
    require_close("The models' held hours", {"all": sum(held.values())}, {"all": sum(truth.held_gpu_hours.values())})


def _month_ledger(cluster: ServingCluster) -> Path:
    # The last samples are in the key, so that a changed simulator does not meet old data.
    last = b"".join(one.values.tobytes() for one in cluster.series(cluster.end_ms - 120_000))
    key = hashlib.sha256(repr((cluster.spec, _COUNTERS_OF_THE_MONTH)).encode() + last).hexdigest()[:10]
    return kept(f"serving-month-{key}-format-{FORMAT_VERSION}", partial(_build_month, cluster))


def _build_month(cluster: ServingCluster, folder: Path) -> None:
    (config := folder.with_name("serving.toml")).write_text(_SETTINGS)
    ledger, reply = Ledger(folder, config=config), folder.with_name("reply.json")
    ticks = np.arange(cluster.spec.clock.ticks)
    has_record, has_count = ticks % _TICKS_BETWEEN_RECORDS == 0, ticks % _TICKS_BETWEEN_COUNTS == 0
    # With each process's first and last scrape, no token is lost by leaving out the others.
    for process in (*cluster.story.gateways, *(one for model in cluster.story.models for one in model.processes)):
        has_count[list_scrapes(cluster.spec, process, 0)[[0, -1]] // STEPS_IN_A_TICK] = True
    for start_ms in range(cluster.start_ms, cluster.end_ms, _DAYS_IN_A_FILE * DAY_MS):
        say(f"Building a month of served models, once: day {(start_ms - cluster.start_ms) // DAY_MS + 1} of 30")
        thinned = (
            _thin(one, cluster, is_kept)
            for metrics, is_kept in ((_RECORDS_OF_THE_MONTH, has_record), (_COUNTERS_OF_THE_MONTH, has_count))
            for one in cluster.series(start_ms, start_ms + _DAYS_IN_A_FILE * DAY_MS, metrics)
        )
        write_api_reply(thinned, reply)
        ledger.ingest(reply)
    ledger.compact()


def _thin(series: Series, cluster: ServingCluster, is_kept: np.ndarray) -> Series:
    """Returns the samples of the ticks that are kept."""
    chosen = is_kept[(series.times_ms - cluster.start_ms) // (cluster.spec.scrape_seconds * 1000)]
    return Series(series.labels, series.times_ms[chosen], series.values[chosen])
