"""The dashboards' panels over a month, on recorded series, against the same question asked of the raw ones.

Evaluating a month of rules twice a minute would take hours. So they are evaluated once an hour, and each result that a
panel reads is written at its group's real interval. A raw query reads each sample once, and none merges duplicates,
weighs slices or drops blanks, as the rules do.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.fleets.datasets import UTILIZATION, Dataset
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import served
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.progress import say
from benchmarks.harness.table import Row, ratio, seconds
from gpuledger.core.times import parse_duration_ms
from gpuledger.monitoring.stack.dashboards import dashboards
from gpuledger.monitoring.stack.options import Options
from gpuledger.monitoring.stack.rules import rule_groups
from gpuledger.simulator import Series
from tests.monitoring.stack.history import TAKES_OLD_SAMPLES, ask, draw, ended, panels_of, recorded, write
from tests.monitoring.stack.promtool import RECORDED, all_rules, needed_for
from tests.testbed import Server, prometheus

TITLE = "30 days of the report's data; raw series, then recorded ones"
_TIMES_FASTER = 10
_HOUR, _DAY = 3600, 86400
# Of GPU-hours. The rules see the fleet only once an hour.
_TOLERANCE = 0.02
_HELD = f'{UTILIZATION}{{exported_namespace!=""}}'
_OWN = f'{UTILIZATION}{{exported_namespace="$namespace"}}'
_RAW = {
    ("fleet", "Utilization over 30 days"): f"avg(avg_over_time({UTILIZATION}[30d]))",
    ("fleet", "Utilization, mean and peak"): f"avg(avg_over_time({UTILIZATION}[$__interval]))",
    ("fleet", "GPUs held, mean and peak"): f"sum(count_over_time({_HELD}[$__interval]))",
    ("fleet", "Utilization by GPU model"): f"avg by (modelName) (avg_over_time({UTILIZATION}[$__interval]))",
    ("fleet", "GPUs held by GPU model"): f"sum by (modelName) (count_over_time({_HELD}[$__interval]))",
    ("fleet", "Utilization by GPU"): f"avg by (Hostname, gpu) (avg_over_time({UTILIZATION}[$__interval]))",
    ("fleet", "Utilization by tenant"): f"avg by (exported_namespace) (avg_over_time({_HELD}[$__interval]))",
    ("cost", "GPU-hours by tenant"): f"sum by (exported_namespace) (count_over_time({_HELD}[$__range]))",
    ("cost", "GPU-hours a day, by tenant and GPU model"): (
        f"sum by (exported_namespace, modelName) (count_over_time({_HELD}[$__interval]))"
    ),
    ("tenant", "GPU-hours"): f"sum(count_over_time({_OWN}[$__range]))",
    ("tenant", "GPUs held"): f"count by (modelName) ({_OWN})",
    ("tenant", "Utilization and SM occupancy"): f"avg({_OWN})",
}
# One call on recorded series is so short that a hiccup would decide it.
_CALLS_A_ROUND = 3


def measure(bench: Bench) -> list[Row]:
    dataset, boards = bench.datasets["report"], dashboards(Options())
    panels = {key: panels_of(boards[key[0]])[key[1]] for key in _RAW}
    start, end = dataset.spec.start_seconds, dataset.spec.start_seconds + dataset.spec.seconds
    with (
        served(dataset) as raw,
        tempfile.TemporaryDirectory() as folder,
        prometheus(Path(folder), flags=TAKES_OLD_SAMPLES) as derived,
    ):
        _record(raw, derived, [target["expr"] for panel in panels.values() for target in panel["targets"]], start, end)
        show = partial(draw, start=start, end=end, cluster=".*", node=".*")
        (tenants,) = show(derived, panels["cost", "GPU-hours by tenant"])
        _require_true_hours(tenants, dataset)
        show = partial(show, namespace=tenants[0].labels["namespace"])
        rows = []
        for (board, title), panel in panels.items():
            same = panel | {"targets": [panel["targets"][0] | {"expr": _RAW[board, title]}]}
            slow, fast = bench.interleaved(
                {
                    f"{title}, raw": partial(_seconds, partial(show, raw, same), 1),
                    f"{title}, recorded": partial(_seconds, partial(show, derived, panel), _CALLS_A_ROUND),
                }
            )
            faster = ratio(slow, fast)
            value = f"{seconds(slow)}, {seconds(fast)}: {faster:.0f}x"
            rows.append(Row(f"{board}: {title}", value, f"at least {_TIMES_FASTER}x", faster >= _TIMES_FASTER))
    return [Row("The fleet", str(dataset)), *rows]


def _record(raw: Server, derived: Server, queries: list[str], start: int, end: int) -> None:
    # The heatmap reads only one hour of the cards' activity, which is not worth a month of samples.
    read = set(RECORDED.findall(" ".join(queries))) - {"gpu:card_activity:ratio"}
    groups = rule_groups(Options())
    intervals_ms = {
        rule.get("record"): parse_duration_ms(group["interval"]) for group in groups for rule in group["rules"]
    }
    rules = needed_for(queries, all_rules(Options()))
    for day in range(start, end, _DAY):
        say(f"Evaluating the rules: day {(day - start) // _DAY + 1}")
        # Not on the hour, at which the simulated fleet holds 1% less than on average.
        hours = range(day + 601, day + _DAY, _HOUR)
        write(derived, ask(raw, UTILIZATION, hours))
        for rule in rules:
            lines = recorded(derived, rule, hours)
            if rule["record"] in read:
                lines = (_dense(line, intervals_ms[rule["record"]], hours[-1] + _HOUR) for line in lines)
            write(derived, lines)


def _dense(line: Series, interval_ms: int, end: int) -> Series:
    """With noise in the last digits, since a repeated value is quicker to read than a real one."""
    offsets_ms = np.arange(0, _HOUR * 1000, interval_ms)
    times_ms = np.add.outer(line.times_ms, offsets_ms).ravel()
    values = line.values.repeat(len(offsets_ms)) * np.random.default_rng(0).uniform(1, 1 + 1e-6, len(times_ms))
    return ended(Series(line.labels, times_ms, values), interval_ms, end * 1000 - interval_ms)


def _seconds(show: Callable[[], list[list[Series]]], calls: int) -> float:
    taken = []
    for _ in range(calls):
        started = time.perf_counter()
        if not show()[0]:
            raise BenchmarkError("A panel has no data.")
        taken.append(time.perf_counter() - started)
    return float(np.median(taken))


def _require_true_hours(tenants: list[Series], dataset: Dataset) -> None:
    found = sum(line.values[0] for line in tenants)
    # MIG instances have no utilization, and so no series in this data.
    sliced = (pod for pod in dataset.fleet.world.schedule.pods if "mig" in pod.submission.pattern.pool.resource)
    unseen = sum(
        len(pod.slots)
        * pod.submission.pattern.pool.share
        * max(0, min(pod.ended, dataset.spec.seconds) - pod.scheduled)
        for pod in sliced
    )
    expected = sum(team.held_gpu_hours for team in dataset.truth.teams.values()) - unseen / _HOUR
    say(f"The panel has {found:,.0f} GPU-hours, of {expected:,.0f}")
    if abs(found / expected - 1) > _TOLERANCE:
        raise BenchmarkError(f"The panel has {found:,.0f} GPU-hours, and the truth is {expected:,.0f}.")
