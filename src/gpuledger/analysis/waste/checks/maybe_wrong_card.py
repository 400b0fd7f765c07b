"""Finds workloads whose own GPUs are idle, and that may be at work on another GPU of the node."""

from collections.abc import Iterator

from gpuledger.analysis.waste.context import CheckContext, Detection
from gpuledger.analysis.waste.messages import describe_holding, hardware_evidence, holder_name
from gpuledger.core.findings import Finding


def check(context: CheckContext) -> Iterator[Detection]:
    groups = context.groups
    bits = context.keep_long_runs(context.seemingly_idle & context.maybe_elsewhere, context.waste.idle_for)
    for occurrence in context.occurrences(bits, groups.holder):
        finding = Finding(
            "maybe_wrong_card",
            "info",
            groups.workload(occurrence.group),
            f"{holder_name(context, occurrence)} held {describe_holding(context, occurrence)} idle, "
            "but may have been at work on another GPU of its node.",
            "See with nvidia-smi where its processes run, and do not override CUDA_VISIBLE_DEVICES.",
        )
        yield Detection(finding, occurrence, hardware_evidence(context, occurrence), is_waste=False)
