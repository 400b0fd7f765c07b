"""Decides whether what a test measured is good enough. A missing measurement never passes."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from gpuledger.certification.verdicts.thresholds import (
    KEYS,
    LEAST_JUDGED_BYTES,
    Limits,
    check_keys,
    default_for,
    limits_for,
)
from gpuledger.core.findings import counted, some_of
from gpuledger.model.results.certification import Reason, Verdict
from gpuledger.model.results.log_reading import size_name
from gpuledger.model.results.measurements import (
    Bandwidth,
    Diagnostics,
    DiagTest,
    Goodput,
    LogError,
    LogKind,
    Measurements,
)

# These reasons fail a test. Any other says nothing of the hardware, and makes the test inconclusive.
FAULTS = frozenset(
    ("wrong_values", "test_error", "below_threshold", "bandwidth_collapse", "tcp_fallback", "diag_failed", "outlier")
)
LEAST_PEERS = 3
# Below this size a curve still wavers between NCCL's protocols.
_LEAST_COLLAPSED_BYTES = 32 << 20


class Subject(NamedTuple):
    """What was tested."""

    kind: LogKind
    nccl_test: str | None
    gpu_model: str | None
    nodes: int
    gpus: int | None
    racks: int | None
    """How many racks the nodes are in, if that is known."""
    least_hosts: int = 0
    """How many hosts each run of nccl-tests was meant to span, or 0 if a run may be of any size."""
    least_ranks: int = 0


class BandwidthThreshold(NamedTuple):
    gbs: float
    source: str


class Judgement(NamedTuple):
    verdict: Verdict
    reasons: list[Reason]


def check_thresholds(kind: LogKind, thresholds: Mapping[str, object]) -> None:
    """Raises InputError for a key that is unknown or means nothing for this kind, or for a wrong value."""
    check_keys(KEYS[kind], thresholds)


def judge(subject: Subject, measurements: Measurements, thresholds: Mapping[str, object]) -> Judgement:
    """Judges a job's measurements, whatever its exit code was. The plan's `thresholds` override the defaults."""
    limits = limits_for(thresholds, subject.gpu_model, subject.nodes)
    reasons: list[Reason] = []
    if subject.kind == "nccl" and measurements.bandwidth:
        reasons = [reason for run in measurements.runs for reason in _check_run(subject, run, limits)]
    elif subject.kind == "training" and measurements.goodput:
        reasons = list(_check_training(measurements.goodput, limits))
    elif subject.kind == "diag" and measurements.diagnostics:
        reasons = list(_check_diagnostics(measurements.diagnostics, limits))
    elif not measurements.launch_error:
        reasons = [Reason("no_measurement", "The log holds no measurement.")]
    if measurements.launch_error and (reasons or not _has_result(measurements)):
        reasons.insert(0, Reason("launch_error", f"The test did not start: {measurements.launch_error}"))
    if measurements.unread:
        reasons.append(Reason("log_unread", f"The log {measurements.unread}, and was not read to its end."))
    return judgement_of(reasons)


def judgement_of(reasons: list[Reason]) -> Judgement:
    """Returns the verdict that the reasons add up to, with the faults listed first."""
    faults = [reason for reason in reasons if reason.code in FAULTS]
    others = [reason for reason in reasons if reason.code not in FAULTS]
    if faults:
        return Judgement("failed", faults + others)
    return Judgement("inconclusive" if others else "passed", others)


def least_busbw(subject: Subject, run: Bandwidth, limits: Limits) -> BandwidthThreshold | None:
    """Returns a run's threshold for bus bandwidth and where that comes from, or None if it has none."""
    if limits.min_busbw_gbs is not None:
        return BandwidthThreshold(limits.min_busbw_gbs, "the threshold")
    # The subject has the last word on the test, since a loopback runs all_reduce_perf with NVLink turned off.
    test = (subject.nccl_test or run.test or "").replace("_", "").replace("-", "").partition("perf")[0]
    if test != "allreduce" or not run.sizes or run.sizes[-1].size_bytes < LEAST_JUDGED_BYTES:
        return None
    # The published figures are for one collective over all ranks.
    if run.groups > 1:
        return None
    model, gpus = run.gpu_model or subject.gpu_model, run.ranks or subject.gpus
    default = default_for(model, count_hosts(run) or subject.nodes, gpus, subject.racks)
    return default and BandwidthThreshold(default.busbw_gbs, f"the default for {default.model}, from {default.source}")


def count_hosts(run: Bandwidth) -> int:
    """Returns how many hosts a run had, or 0 if its log does not list them all."""
    return 0 if run.lacks_devices else len(run.hosts)


def find_outliers(jobs: Sequence[tuple[Subject, Measurements]], thresholds: Mapping[str, object]) -> dict[int, Reason]:
    """Returns a reason, by position, for each job that is far slower than the median of the jobs of its shape."""
    shapes: dict[tuple[Hashable, str], dict[int, float]] = {}
    for position, (subject, measurements) in enumerate(jobs):
        if speed := _speed(measurements):
            value, unit, sweep = speed
            shape = subject._replace(racks=subject.racks and min(subject.racks, 2)), sweep
            shapes.setdefault((shape, unit), {})[position] = value
    found = {}
    for (_, unit), values in shapes.items():
        subject, middle = jobs[next(iter(values))][0], median(values.values())
        least = middle * limits_for(thresholds, subject.gpu_model, subject.nodes).outlier_ratio
        for position, value in values.items():
            if len(values) >= LEAST_PEERS and value < least:
                peers = f"the median of {len(values):,} like tests, {middle:.5g}"
                found[position] = Reason("outlier", f"{value:.5g} {unit} is {value / middle:.0%} of {peers}.")
    return found


def _has_result(measurements: Measurements) -> bool:
    return bool(measurements.bandwidth or measurements.goodput or measurements.diagnostics)


def _speed(measurements: Measurements) -> tuple[float, str, Hashable] | None:
    """Returns a figure of which more is better, its unit, and what else a test must share to be compared with it."""
    if (run := measurements.bandwidth) and run.sizes:
        return max(size.busbw_gbs for size in run.sizes), "GB/s", (run.sizes[-1].size_bytes, run.groups)
    if (goodput := measurements.goodput) and goodput.avg_step_time_seconds:
        return 1 / goodput.avg_step_time_seconds, "steps a second", None
    if goodput and goodput.avg_tflops_per_gpu is not None:
        return goodput.avg_tflops_per_gpu, "TFLOP/s a GPU", None
    return None


def _reason_for_error(error: LogError | None) -> Reason:
    if error is None or error.blames_hardware:
        return Reason("test_error", f"The test failed: {error.message}" if error else "The test failed.")
    return Reason("setup_error", f"The test stopped, for a reason that need not be the hardware: {error.message}")


def _check_run(subject: Subject, run: Bandwidth, limits: Limits) -> Iterator[Reason]:
    if run.outcome == "wrong_values":
        where = f"in {counted(run.wrong_rows, 'row')}" if run.wrong_rows else "by its footer"
        yield Reason("wrong_values", f"The test found wrong values, {where}.")
    elif run.outcome == "error":
        yield _reason_for_error(run.error)
    elif too_small := _why_too_small(subject, run):
        remedy = "If more were started, they did not find each other: build nccl-tests with MPI=1, and give srun its"
        yield Reason("setup_error", f"{too_small} {remedy} --mpi option.")
    elif run.outcome == "truncated":
        yield Reason("truncated", f"The log stops after {counted(run.rows, 'row')}, with no footer.")
    elif not any(size.algbw_gbs or size.busbw_gbs for size in run.sizes):
        yield Reason("no_measurement", "The log has no row with any bandwidth.")
    elif run.lacks_rows:
        yield Reason("truncated", "Rows of the sweep are missing or garbled.")
    else:
        yield from _check_sweep(subject, run, limits)
    if run.used_tcp and not limits.allow_tcp:
        yield Reason("tcp_fallback", "NCCL sent its data over TCP sockets. If that is the fabric, set allow_tcp.")


def _why_too_small(subject: Subject, run: Bandwidth) -> str | None:
    """Says how a run falls short of the test that was meant. Its figures then say nothing of the links it left out."""
    if not run.ranks:
        return None
    if run.ranks == run.groups and not run.lacks_devices:
        each = " in each group" if run.groups > 1 else ""
        return f"The test ran with one rank{each}, so no data left the GPU."
    if run.ranks < subject.least_ranks and not run.lacks_devices:
        return f"The test ran with {counted(run.ranks, 'rank')}, and was meant to have {subject.least_ranks:,}."
    # Containers on several nodes can have one host name, so a run that has all of its ranks is believed.
    has_all_ranks = subject.gpus is not None and run.ranks >= subject.gpus
    if 0 < count_hosts(run) < subject.least_hosts and not has_all_ranks:
        return f"The test ran on {counted(count_hosts(run), 'node')}, and was meant to span {subject.least_hosts:,}."
    return None


def _check_sweep(subject: Subject, run: Bandwidth, limits: Limits) -> Iterator[Reason]:
    """Yields what is wrong with a complete sweep over message sizes: too little bandwidth, or a collapse at its end."""
    peak, last = max(run.sizes, key=lambda size: size.busbw_gbs), run.sizes[-1]
    if (least := least_busbw(subject, run, limits)) and peak.busbw_gbs < least.gbs:
        message = f"Bus bandwidth peaks at {peak.busbw_gbs:g} GB/s, below {least.gbs:g} ({least.source})."
        yield Reason("below_threshold", message)
    algbw_gbs = max(size.algbw_gbs for size in run.sizes)
    yield from _compare("Algorithm bandwidth", algbw_gbs, " GB/s", least=limits.min_algbw_gbs)
    if last.size_bytes >= _LEAST_COLLAPSED_BYTES and last.busbw_gbs < peak.busbw_gbs * limits.collapse_ratio:
        fall = [f"{size.busbw_gbs:g} GB/s at {size_name(size.size_bytes)}" for size in (peak, last)]
        yield Reason("bandwidth_collapse", f"Bus bandwidth falls from {fall[0]} to {fall[1]}.")


def _check_training(goodput: Goodput, limits: Limits) -> Iterator[Reason]:
    if goodput.outcome == "wrong_values":
        yield Reason("wrong_values", "The last loss or gradient is not a finite number.")
    elif goodput.outcome == "error":
        yield _reason_for_error(goodput.error)
    elif goodput.ratio is None and goodput.avg_step_time_seconds is None:
        message = f"The log has {counted(goodput.steps, 'step')}, which gives neither goodput nor a step time."
        yield Reason("no_measurement", message)
    elif goodput.outcome == "truncated":
        yield Reason("truncated", f"The log stops at step {goodput.last_step or 0:,}, before the last that is due.")
    else:
        yield from _compare("Goodput", goodput.ratio, "", least=limits.min_goodput_ratio)
        yield from _compare("Throughput", goodput.avg_tflops_per_gpu, " TFLOP/s a GPU", limits.min_tflops_per_gpu)
        yield from _compare("Step time", goodput.avg_step_time_seconds, " s", most=limits.max_step_seconds)


def _compare(
    name: str, value: float | None, unit: str, least: float | None = None, most: float | None = None
) -> Iterator[Reason]:
    if value is None:
        if least is not None or most is not None:
            yield Reason("no_measurement", f"{name} has a threshold, but the log does not give it.")
    elif least is not None and value < least:
        yield Reason("below_threshold", f"{name} is {value:g}{unit}, below the threshold of {least:g}.")
    elif most is not None and value > most:
        yield Reason("below_threshold", f"{name} is {value:g}{unit}, above the threshold of {most:g}.")


def _check_diagnostics(diagnostics: Diagnostics, limits: Limits) -> Iterator[Reason]:
    tests = diagnostics.tests
    for test in tests:
        if test.status == "fail" or (test.status == "warn" and limits.fail_on_warning):
            yield Reason("node_setting" if test.is_setting else "diag_failed", describe_test(test))
    if diagnostics.outcome == "error":
        yield _reason_for_error(diagnostics.error)
    elif diagnostics.outcome == "truncated":
        yield Reason("truncated", "DCGM's report is cut short or damaged.")
    elif not_run := [test.name for test in tests if test.status == "not_run"]:
        yield Reason("no_measurement", f"DCGM did not run {some_of(not_run)}.")
    elif all(test.status == "skip" for test in [test for test in tests if test.category != "Deployment"] or tests):
        yield Reason("no_measurement", "DCGM skipped every test of the hardware, or reports none.")
    elif diagnostics.untested_gpus:
        yield Reason("no_measurement", f"DCGM ran no test of the hardware on {some_of(diagnostics.untested_gpus, 8)}.")


def describe_test(test: DiagTest) -> str:
    places = [*filter(None, [test.host]), *([some_of(test.devices, 8)] if test.devices else [])]
    outcome = ("failed" if test.status == "fail" else "warned") + (f" on {', '.join(places)}" if places else "")
    cause = ", over a setting of the node" if test.is_setting else ""
    return f"DCGM's test {test.name} {outcome}{cause}" + (f": {test.messages[0]}" if test.messages else ".")
