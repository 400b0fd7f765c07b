"""Finds workloads whose memory and activity would fit a smaller MIG slice of the same card."""

from collections.abc import Iterator

from gpuledger.analysis.waste.context import CheckContext, Detection
from gpuledger.analysis.waste.messages import holder_name
from gpuledger.analysis.waste.sizing import Offer, claim_saving, find_needs
from gpuledger.core.findings import Finding
from gpuledger.model.hardware import kind_of

# These are the MIG profiles of a card with so many compute slices. A profile is a number of compute slices and a part
# of the card's memory. The largest comes last.
_PROFILES = {7: ((1, 1 / 8), (2, 1 / 4), (3, 1 / 2), (4, 1 / 2)), 4: ((1, 1 / 4), (2, 1 / 2))}


def _largest_slice(_cluster: str, gpu_model: str) -> Offer:
    if not (kind := kind_of(gpu_model)) or kind.mig_slices not in _PROFILES:
        return Offer(0, 0)
    slices, memory_part = _PROFILES[kind.mig_slices][-1]
    return Offer(kind.memory_gb * memory_part, slices / kind.mig_slices)


def check(context: CheckContext) -> Iterator[Detection]:
    for need in find_needs(context, _largest_slice):
        for slices, memory_part in _PROFILES.get(need.kind.mig_slices, ()):
            share, memory_gb = slices / need.kind.mig_slices, need.kind.memory_gb * memory_part
            if need.compute <= share < need.share and need.fits(memory_gb):
                occurrence, evidence = claim_saving(context, need, 1 - share / need.share)
                name, profile = holder_name(context, occurrence), f"{slices}g.{int(memory_gb + 0.5)}gb"
                finding = Finding(
                    "fits_smaller_slice",
                    "info",
                    context.groups.workload(occurrence.group),
                    f"{name} {need}, and would fit a {profile} slice.",
                    "Try it on that MIG slice, and check its latency.",
                )
                yield Detection(finding, occurrence, evidence | {"fits": profile})
                break
