"""Judges a log that came without a plan, by what the log says of itself and what the user adds."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.certification.verdicts.judging import (
    Subject,
    count_hosts,
    describe_test,
    find_outliers,
    judge,
    judgement_of,
    least_busbw,
)
from gpuledger.certification.verdicts.thresholds import KEYS, Limits, check_keys, limits_for
from gpuledger.core.findings import Finding, some_of
from gpuledger.model.results.certification import Reason
from gpuledger.model.results.log_reading import LogReading
from gpuledger.model.results.measurements import Bandwidth, Diagnostics, Goodput, LogKind, Measurements, Outcome

_WORST_FIRST: tuple[Outcome, ...] = ("wrong_values", "error", "truncated", "complete")


class Given(NamedTuple):
    """The facts that the user adds, because a log may not state them."""

    gpu_model: str | None = None
    test: str | None = None
    nodes: int | None = None
    gpus: int | None = None
    racks: int | None = None


def judge_log(kind: LogKind | None, found: Measurements, given: Given, thresholds: Mapping[str, object]) -> LogReading:
    """Judges one log. A script's log may hold tests of several kinds, and then all of them must pass."""
    parts: dict[LogKind, object] = {"nccl": found.bandwidth, "training": found.goodput, "diag": found.diagnostics}
    kinds = [own for own, part in parts.items() if part]
    check_keys(tuple(dict.fromkeys(key for own in kinds or KEYS for key in KEYS[own])), thresholds)
    subject = Subject(kind or "nccl", given.test, given.gpu_model, given.nodes or 1, given.gpus, given.racks)
    reasons, findings = _judge_runs(found.runs, given, thresholds)
    for own in kinds or [subject.kind]:
        if own != "nccl" or not found.runs:
            reasons += judge(subject._replace(kind=own), found, thresholds).reasons
    if found.runs and found.launch_error:
        reasons.append(Reason("launch_error", f"A test did not start: {found.launch_error}"))
    limits = limits_for(thresholds, subject.gpu_model, subject.nodes)
    findings += _findings_of_training(found.goodput, limits) if found.goodput else ()
    findings += _findings_of_diagnostics(found.diagnostics, limits) if found.diagnostics else ()
    outcomes = [part.outcome for part in (*found.runs, found.goodput, found.diagnostics) if part]
    verdict, reasons = judgement_of(list(dict.fromkeys(reasons)))
    return LogReading(
        kind=kind,
        outcome=min(outcomes, key=_WORST_FIRST.index) if outcomes else "error",
        verdict=verdict,
        reasons=reasons,
        runs=found.runs,
        steps=found.goodput.steps if found.goodput else None,
        goodput_ratio=found.goodput.ratio if found.goodput else None,
        goodput=found.goodput,
        tests=found.diagnostics.tests if found.diagnostics else [],
        findings=list(dict.fromkeys(findings)),
    )


def _judge_runs(
    runs: list[Bandwidth], given: Given, thresholds: Mapping[str, object]
) -> tuple[list[Reason], list[Finding]]:
    """Judges each run of nccl-tests by itself, and then compares the runs that passed with each other."""
    reasons: dict[int, list[Reason]] = {}
    findings: list[Finding] = []
    passed: dict[int, tuple[Subject, Measurements]] = {}
    for index, run in enumerate(runs):
        subject = _subject_of(run, given)
        model, nodes = subject.gpu_model, subject.nodes
        alone = Measurements(bandwidth=replace(run, gpu_model=model))
        verdict, reasons[index] = judge(subject, alone, thresholds)
        if verdict == "passed":
            findings += _findings_of_run(subject, alone.runs[0], limits_for(thresholds, model, nodes))
            # Runs that name no test may be of different ones.
            if subject.nccl_test:
                passed[index] = subject, alone
    positions = list(passed)
    for position, reason in find_outliers(list(passed.values()), thresholds).items():
        reasons[positions[position]].append(reason)
    named = [
        Reason(reason.code, (f"{_run_name(index, runs[index])}: " if len(runs) > 1 else "") + reason.message)
        for index, own in reasons.items()
        for reason in own
    ]
    return named, findings


def _subject_of(run: Bandwidth, given: Given) -> Subject:
    """Returns what one run tested. The size that the user gives is what each run was meant to have."""
    # With gaps in the list of devices the number of nodes is unknown, and 0 fits no default.
    nodes = count_hosts(run) or given.nodes or (0 if run.lacks_devices else 1)
    is_only_nodes_given = given.nodes and not given.gpus and count_hosts(run) < given.nodes
    gpus = None if is_only_nodes_given else run.ranks or given.gpus
    test, model = given.test or run.test, given.gpu_model or run.gpu_model
    return Subject("nccl", test, model, nodes, gpus, given.racks, given.nodes or 0, given.gpus or 0)


def _run_name(index: int, run: Bandwidth) -> str:
    test = f", {run.test}" if run.test else ""
    hosts = f", on {some_of(run.hosts)}" if run.hosts else ""
    return f"Run {index + 1}{test}{hosts}"


def _findings_of_run(subject: Subject, run: Bandwidth, limits: Limits) -> Iterator[Finding]:
    name = subject.nccl_test or "the test"
    if least := least_busbw(subject, run, limits):
        message = f"The bus bandwidth of {name} meets {least.gbs:g} GB/s ({least.source})."
        yield Finding("threshold_met", "info", name, message, "")
    elif limits.min_algbw_gbs is None:
        lacking = [flag for flag, fact in (("--test", subject.nccl_test), ("--gpu-model", run.gpu_model)) if not fact]
        if not (run.ranks or subject.gpus):
            lacking += ["--nodes", "--gpus"]
        elif not subject.nodes:
            lacking.append("--nodes")
        remedy = "Give --threshold min_busbw_gbs=N" + (f", or try {', '.join(lacking)}" if lacking else "")
        message = f"The speed of {name} was not judged: no default fits this test, GPU model, scale and sweep."
        yield Finding("no_threshold", "warning", name, message, remedy + ".")
    if run.is_validated is False:
        message = f"Validation was off in {name}, so its footer's OK says nothing of the values."
        yield Finding("values_unchecked", "warning", name, message, "Run it with -c 1.")


def _findings_of_training(goodput: Goodput, limits: Limits) -> Iterator[Finding]:
    if not goodput.steps:
        return
    if (limits.min_goodput_ratio, limits.min_tflops_per_gpu, limits.max_step_seconds) == (None, None, None):
        message = "The speed of training was not judged: it depends on the model, and has no default."
        remedy = "Give --threshold with min_goodput_ratio, min_tflops_per_gpu or max_step_seconds."
        yield Finding("no_threshold", "warning", "training", message, remedy)
    if goodput.ratio is None and goodput.steps > 1:
        message = "Goodput is not known, since the log gives no time for its steps or for a checkpoint's save."
        remedy = "Have the program print a time on each line, or use `kubectl logs --timestamps`."
        yield Finding("goodput_unknown", "warning", "training", message, remedy)


def _findings_of_diagnostics(diagnostics: Diagnostics, limits: Limits) -> Iterator[Finding]:
    for test in diagnostics.tests:
        if test.status == "warn" and not limits.fail_on_warning:
            remedy = "To fail on it, give --threshold fail_on_warning=true."
            yield Finding("diag_warning", "warning", test.name, describe_test(test), remedy)
    if skipped := [test.name for test in diagnostics.tests if test.status == "skip"]:
        message = f"DCGM skipped {some_of(skipped, 8)}."
        yield Finding("diag_skipped", "info", "diag", message, "Its verbose output (-v) says why.")
