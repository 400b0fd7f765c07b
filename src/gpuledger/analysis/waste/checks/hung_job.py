"""Finds workloads whose GPUs read as fully busy and draw idle power, as ranks that wait in a collective do."""

from collections.abc import Iterator

import numpy as np

from gpuledger.analysis.waste.context import CheckContext, Detection
from gpuledger.analysis.waste.messages import describe_holding, format_minutes, hardware_evidence, holder_name
from gpuledger.analysis.waste.minute_runs import count, merge_masks, number_hours
from gpuledger.analysis.waste.usage_groups import MINUTE_US
from gpuledger.core.findings import Finding


def check(context: CheckContext) -> Iterator[Detection]:
    groups, rows = context.groups, context.rows
    if not rows.spinning.any():
        return
    holder = groups.holder[rows.group]
    own = np.flatnonzero(np.isin(holder, holder[rows.spinning]))
    holder_hour, holder_hours = number_hours(holder[own], rows.hour[own])
    spinning = np.where(rows.spinning[own], rows.minutes[own], 0)
    waiting = merge_masks(spinning, holder_hour, holder_hours)[holder_hour]
    # The rank that the others wait for is often idle. If any rank still works, the job is only badly balanced.
    stalled = (spinning | context.idle[own]) & waiting
    stalled_us = np.bincount(holder_hour, rows.time_us[own] * (count(stalled) / count(rows.minutes[own])))
    stalled_gpus = stalled_us[holder_hour] / np.maximum(count(waiting), 1) / MINUTE_US
    bits = np.zeros(len(holder), np.int64)
    bits[own] = np.where(stalled_gpus > groups.holder_gpus[rows.group[own]] - 0.5, stalled, 0)
    for occurrence in context.claim(context.keep_long_runs(bits, context.waste.hung_for), groups.holder):
        finding = Finding(
            "hung_job",
            "warning",
            groups.workload(occurrence.group),
            f"{holder_name(context, occurrence)} held {describe_holding(context, occurrence)} that read as busy and "
            f"drew idle power, for up to {format_minutes(occurrence.longest_minutes)}. It is probably hung.",
            "If its log has stopped, restart it from a checkpoint. Give its collectives a timeout.",
        )
        yield Detection(finding, occurrence, hardware_evidence(context, occurrence))
