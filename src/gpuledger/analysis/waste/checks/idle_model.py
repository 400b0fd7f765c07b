"""Finds served models that hold GPUs and answer no request, however busy the GPUs look."""

from collections.abc import Iterator

import numpy as np

from gpuledger.analysis.waste.context import CheckContext, Detection
from gpuledger.analysis.waste.messages import describe_holding, format_minutes, hardware_evidence, holder_name
from gpuledger.analysis.waste.minute_runs import MINUTES_PER_KEY
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import listed
from gpuledger.core.times import MINUTE_MS


def check(context: CheckContext) -> Iterator[Detection]:
    if not context.idle_pods:
        return
    groups, rows = context.groups, context.rows
    named = np.flatnonzero(groups.is_named({one.pod.id[2] for one in context.idle_pods})).tolist()
    holders = {groups.workload_id(group): int(groups.holder[group]) for group in named}
    idle = [(holders[one.pod.id], one) for one in context.idle_pods if one.pod.id in holders]
    models = {holder: one.pod.models for holder, one in idle}
    hours = [holder * MINUTES_PER_KEY + hour_ms // MINUTE_MS for holder, one in idle for hour_ms in one.hours_ms]
    is_idle = np.isin(groups.holder[rows.group].astype(np.int64) * MINUTES_PER_KEY + rows.hour, hours)
    minutes = context.keep_long_runs(np.where(is_idle, rows.minutes, 0), context.waste.idle_model_for)
    for occurrence in context.claim(minutes, groups.holder):
        own = models[int(groups.holder[occurrence.group])]
        finding = Finding(
            "idle_model",
            "warning",
            groups.workload(occurrence.group),
            f"{holder_name(context, occurrence)} held {describe_holding(context, occurrence)} for {listed(own)}, "
            f"which served nothing for up to {format_minutes(occurrence.longest_minutes)} at a time.",
            "Scale the model to zero while nobody calls it, or remove it.",
        )
        yield Detection(finding, occurrence, hardware_evidence(context, occurrence) | {"models": list(own)})
