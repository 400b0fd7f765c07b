"""Finds workloads that keep their GPUs long after they last used them."""

from collections.abc import Iterator

import numpy as np

from gpuledger.analysis.waste.context import CheckContext, Detection
from gpuledger.analysis.waste.edges import claim_idle_edges
from gpuledger.analysis.waste.messages import describe_holding, format_minutes, hardware_evidence, holder_name
from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.core.findings import Finding
from gpuledger.model.readings import Mask
from gpuledger.model.settings.sections.waste import minutes_in


def check(context: CheckContext) -> Iterator[Detection]:
    groups = context.groups
    for occurrence in claim_idle_edges(
        context, groups.holder_stop_work_minute, groups.holder_stop_minute, _have_ended(context)
    ):
        name, held = holder_name(context, occurrence), describe_holding(context, occurrence)
        finding = Finding(
            "idle_tail",
            "warning",
            context.groups.workload(occurrence.group),
            f"{name} kept {held} idle for {format_minutes(occurrence.longest_minutes)} after its last work.",
            "Make it exit when the work ends: look for a hung rank, a sidecar or a final sleep. Upload results "
            "from a step that holds no GPU.",
        )
        yield Detection(finding, occurrence, hardware_evidence(context, occurrence))


def _have_ended(context: CheckContext) -> Mask:
    """Tells whose end was seen. A running job's holding also stops, at the moment when Slurm was last read."""
    groups, ended = context.groups, context.groups.end_is_seen.copy()
    has_tail = groups.holder_stop_minute - groups.holder_stop_work_minute >= minutes_in(context.waste.idle_for)
    attributes = Attributes(context.biller.snapshot, context.around, context.settings.telemetry.max_gap_ms)
    for group in np.flatnonzero(ended & has_tail & groups.held & (groups.holder_stop_work_minute > 0)).tolist():
        if not groups.text("namespace", group):
            ended[group] = attributes.of_run("state", groups.workload_id(group), context.around[1]) != "RUNNING"
    return ended
