"""Finds work on a card that nobody holds, and that nobody therefore pays for."""

from collections.abc import Iterator

from gpuledger.analysis.waste.context import CheckContext, Detection
from gpuledger.analysis.waste.messages import describe_gpus, format_minutes, hardware_evidence
from gpuledger.core.findings import Finding


def check(context: CheckContext) -> Iterator[Detection]:
    groups, rows = context.groups, context.rows
    # A row can be of several slices, of which only some work.
    for occurrence in context.occurrences(context.unowned_work, groups.node, cap_us=rows.active_us):
        node = groups.host(occurrence.group)
        finding = Finding(
            "busy_without_holder",
            "warning",
            node,
            f"{describe_gpus(context, occurrence)} on {node} worked with no holder, "
            f"for up to {format_minutes(occurrence.longest_minutes)}. Nobody is billed for that.",
            "Look for processes outside the scheduler, and check that the exporter names pods or jobs.",
        )
        yield Detection(finding, occurrence, hardware_evidence(context, occurrence), is_waste=False, about="hardware")
