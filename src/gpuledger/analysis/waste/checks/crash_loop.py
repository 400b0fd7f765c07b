"""Finds work that fails and starts again, over and over, in runs too short for the other checks to notice."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpuledger.analysis.waste.context import CheckContext, Detection, Occurrence
from gpuledger.analysis.waste.messages import describe_holding, hardware_evidence, holder_name
from gpuledger.analysis.waste.minute_runs import split_by
from gpuledger.analysis.waste.usage_groups import MINUTE_US
from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.core.findings import Finding
from gpuledger.core.times import MINUTE_MS
from gpuledger.metering.readings.minute_masks import bits_between
from gpuledger.model.evidence import Kind, Subject
from gpuledger.model.readings import Ints
from gpuledger.model.settings.sections.waste import minutes_in

_LONGEST_RUN_MINUTES = 60
_LONGEST_PAUSE_MINUTES = 30
# A run whose GPUs were idle for this part of its time did little before it failed.
_IDLE_PART = 0.5
_FAILED = {"FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "REQUEUED"}


class _Run(NamedTuple):
    """The life of a pod or of a job's run, or the time between two restarts of a pod, in minutes since 1970."""

    first: int
    stop: int
    group: int
    """Any one of its usage groups."""


class _Loop(NamedTuple):
    runs: list[_Run]
    failures: int
    """The failures in a row. Pods that ran side by side fail as one."""


def check(context: CheckContext) -> Iterator[Detection]:
    groups, rows = context.groups, context.rows
    idle = context.idle_minutes & ~context.maybe_elsewhere
    idle_us = groups.of_holder(context.time_of(idle))
    loops = [*_loops_of_runs(context, idle_us), *_loops_of_restarts(context, idle, idle_us)]
    if not loops:
        return
    holder, bits, failures = groups.holder[rows.group], np.zeros(len(idle), np.int64), dict[int, int]()
    rows_of = _rows_by_holder(holder, [groups.holder[run.group] for loop in loops for run in loop.runs])
    # Pods get a finding each, which are later joined by owner. The runs of a Slurm job have no owner to join them.
    finding_of = np.arange(groups.holder.max() + 1)
    for loop in loops:
        for run in loop.runs:
            number = int(groups.holder[run.group])
            own = rows_of[number]
            bits[own] |= idle[own] & _minutes_of(run, rows.hour[own])
            if not groups.text("namespace", run.group):
                finding_of[number] = groups.holder[loop.runs[0].group]
            failures[number] = max(failures.get(number, 0), loop.failures)
    for occurrence in context.claim(bits, finding_of[groups.holder]):
        yield _describe(context, occurrence, failures[int(groups.holder[occurrence.group])])


def _describe(context: CheckContext, occurrence: Occurrence, failures: int) -> Detection:
    subject, name = context.groups.workload(occurrence.group), holder_name(context, occurrence)
    if len(context.groups.texts("workload", occurrence.groups)) > 1:
        subject = _array_of(subject)
        name = f"Job {subject}"
    finding = Finding(
        "crash_loop",
        "warning",
        subject,
        f"{name} held {describe_holding(context, occurrence)}, mostly idle, in a loop of {failures:,} failures.",
        "Read the log of the last run. Limit the retries, with backoffLimit or sbatch --no-requeue.",
    )
    return Detection(finding, occurrence, hardware_evidence(context, occurrence) | {"failures": failures})


def _loops_of_runs(context: CheckContext, idle_us: Ints) -> Iterator[_Loop]:
    """Yields the loops in which each failure ends a pod of one owner, or a run of one Slurm job or array."""
    groups, snapshot = context.groups, context.biller.snapshot
    first, stop = groups.holder_first_minute, groups.holder_stop_minute
    is_short = (stop > first) & (stop - first <= _LONGEST_RUN_MINUTES)
    chosen = np.flatnonzero(groups.held & groups.on_card & is_short & (idle_us >= groups.holder_us * _IDLE_PART))
    runs = [_Run(int(first[one]), int(stop[one]), int(one)) for one in _one_of_each_holder(context, chosen)]
    attributes = Attributes(snapshot, context.around, context.settings.telemetry.max_gap_ms)
    pods = {groups.workload_id(run.group): run for run in runs if groups.text("namespace", run.group)}
    by_owner: dict[object, list[_Run]] = {}
    for cluster_id in {pod[0] for pod in pods}:
        for row in snapshot.index(cluster_id).workloads_named({pod[2] for pod in pods if pod[0] == cluster_id}):
            pod = cluster_id, row.namespace, row.workload, row.uid
            if (row.state or "").upper() in _FAILED and pod in pods:
                owner = attributes.owner(cluster_id, row) or row.workload
                by_owner.setdefault((cluster_id, row.namespace, owner), []).append(pods.pop(pod))
    for own in by_owner.values():
        yield from _find_loops(context, own)
    by_job: dict[object, list[_Run]] = {}
    for run in runs:
        cluster_id, namespace, job, _ = groups.workload_id(run.group)
        if not namespace:
            by_job.setdefault((cluster_id, _array_of(job)), []).append(run)

    def has_failed(run: _Run) -> bool:
        return attributes.of_run("state", groups.workload_id(run.group), run.first * MINUTE_MS) in _FAILED

    for own in by_job.values():
        # The states of all runs are read at once, and only if some job may be in a loop.
        if len(own) >= context.waste.crash_loop_failures:
            yield from _find_loops(context, filter(has_failed, own))


def _loops_of_restarts(context: CheckContext, idle: Ints, idle_us: Ints) -> Iterator[_Loop]:
    """Yields the loops in which a pod lives on, and its container is restarted."""
    groups, rows = context.groups, context.rows
    # Most idle time is in long intervals, which other checks count, so that few pods' records have to be read.
    missed_us = idle_us - groups.of_holder(context.time_of(context.idle))
    is_notable = missed_us >= minutes_in(context.waste.idle_for) * MINUTE_US * np.minimum(groups.holder_gpus, 1)
    chosen = _one_of_each_holder(context, np.flatnonzero(groups.held & (missed_us > 0) & is_notable))
    pods = [group for group in chosen.tolist() if groups.text("namespace", group)]
    loops = [loop for runs in _restarts_of(context, pods) for loop in _find_loops(context, runs)]
    if not loops:
        return
    rows_of = _rows_by_holder(groups.holder[rows.group], [groups.holder[loop.runs[0].group] for loop in loops])
    for loop in loops:
        whole = _Run(loop.runs[0].first, loop.runs[-1].stop, loop.runs[0].group)
        own = rows_of[int(groups.holder[whole.group])]
        idle_minutes = int(np.bitwise_count(idle[own] & _minutes_of(whole, rows.hour[own])).sum())
        if idle_minutes >= (whole.stop - whole.first) * max(groups.holder_gpus[whole.group], 1) * _IDLE_PART:
            yield _Loop([whole], loop.failures)


def _restarts_of(context: CheckContext, pods: list[int]) -> Iterator[list[_Run]]:
    """Yields, for each pod, its short runs that ended in a restart."""
    groups = context.groups
    for own in split_by(np.array(pods, np.int64), groups["cluster_id"]):
        subjects = {group: Subject(Kind.POD, groups.workload(group)) for group in own.tolist()}
        index = context.biller.snapshot.index(int(groups["cluster_id"][own[0]]))
        facts = index.facts_mentioning({*subjects.values()}, ["restarts"])
        for group, subject in subjects.items():
            if subject not in facts:
                continue
            first_seen: dict[tuple[str, str], int] = {}
            for span in sorted(facts[subject], key=lambda span: span.first_ms):
                if span.fact == "restarts":
                    first_seen.setdefault((span.get("container"), span.get("count")), span.first_ms // MINUTE_MS)
            first, stop = int(groups.holder_first_minute[group]), int(groups.holder_stop_minute[group])
            ends = sorted({minute for minute in first_seen.values() if first < minute <= stop})
            runs = (_Run(start, end, group) for start, end in zip([first, *ends], ends, strict=False))
            yield [run for run in runs if run.stop - run.first <= _LONGEST_RUN_MINUTES]


def _find_loops(context: CheckContext, failed: Iterable[_Run]) -> list[_Loop]:
    """Returns the chains of failed runs in which enough of them each began soon after another had ended."""
    loops: list[_Loop] = []
    round_stop = stop = 0
    for run in sorted(failed):
        if not loops or run.first > stop + _LONGEST_PAUSE_MINUTES:
            loops.append(_Loop([], 0))
        if run.first >= round_stop:
            loops[-1], round_stop = loops[-1]._replace(failures=loops[-1].failures + 1), run.stop
        loops[-1].runs.append(run)
        stop = max(stop, run.stop)
    return [loop for loop in loops if loop.failures >= context.waste.crash_loop_failures]


def _one_of_each_holder(context: CheckContext, chosen: Ints) -> Ints:
    return chosen[np.unique(context.groups.holder[chosen], return_index=True)[1]]


def _rows_by_holder(holder_of_row: Ints, holders: list[int]) -> dict[int, Ints]:
    own_rows = split_by(np.flatnonzero(np.isin(holder_of_row, holders)), holder_of_row)
    return {int(holder_of_row[own[0]]): own for own in own_rows}


def _minutes_of(run: _Run, hour: Ints) -> Ints:
    return bits_between(run.first - hour.astype(np.int64), run.stop - hour.astype(np.int64))


def _array_of(job: str) -> str:
    """Returns the id of a task's array, or the job's own id if it is no task."""
    return job.partition("_")[0]
