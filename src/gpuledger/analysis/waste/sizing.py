"""Works out what a workload on one device needs, for the checks that look for a smaller or a cheaper device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuledger.analysis.waste.context import CheckContext, Occurrence
from gpuledger.analysis.waste.messages import hardware_evidence
from gpuledger.analysis.waste.minute_runs import reduce_by_group, split_by
from gpuledger.model.hardware import CardKind, kind_of, slice_share
from gpuledger.model.readings import Ints
from gpuledger.model.settings.sections.waste import minutes_in

# The driver keeps some of a device's memory.
USABLE_MIB_A_GB = 950
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Need:
    """The compute and memory that one workload was seen to need."""

    groups: Ints
    gpu_model: str
    kind: CardKind
    share: float
    """The part of a card that the workload holds."""
    activity: float
    """The workload's activity while at work, in its busiest hour."""
    memory_mib: int
    margin: float
    """The factor that adds the headroom."""

    @property
    def compute(self) -> float:
        """The part of its card's compute that the workload needs, with headroom."""
        return self.activity * self.share * self.margin

    def fits(self, memory_gb: float) -> bool:
        return self.memory_mib * self.margin <= memory_gb * USABLE_MIB_A_GB

    def __str__(self) -> str:
        return f"peaked at {self.memory_mib / 1024:.1f} GiB and {self.activity:.0%} activity on {self.gpu_model}"


class Offer(NamedTuple):
    """The most memory and the most compute, as a part of the card that a workload has, that any other device offers."""

    memory_gb: float
    compute: float


def find_needs(context: CheckContext, best_offer: Callable[[str, str], Offer]) -> Iterator[Need]:
    """Yields the needs of workloads that had a device to themselves, were well measured, worked and had room to spare.

    `best_offer` says, for a cluster and a GPU model, what is on offer in its place.
    """
    groups, waste = context.groups, context.waste
    lasts = ~groups.fleeting
    enough_us, active_us = groups.holder_us * waste.min_coverage, groups.of_holder(groups["active_us"])
    mean = groups.of_holder(groups["activity_us"]) / np.maximum(active_us, 1)
    activity = np.maximum(reduce_by_group(np.maximum, groups.busiest * lasts, groups.holder), mean)
    memory_mib = reduce_by_group(np.maximum, groups["memory_peak_mib"] * lasts, groups.holder)
    only_assignment = reduce_by_group(np.maximum, groups.assignment * lasts, groups.holder)
    offers = np.array([best_offer(*one) for one in groups.hardware], np.float64).reshape(-1, len(Offer._fields))
    offered_gb, offered_compute = offers.T[:, groups.hardware_number]
    judged = (
        groups.held
        & groups.in_period
        & lasts
        & (groups.of_holder(lasts & (groups.assignment != only_assignment)) == 0)
        & (groups.of_holder(lasts & (groups.shared | groups.resized)) == 0)
        & (groups.holder_stop_minute - groups.holder_first_minute >= minutes_in(waste.oversized_for))
        & (groups.of_holder(groups["sound_activity_us"]) >= enough_us)
        & (groups.of_holder(groups["sound_memory_us"]) >= enough_us)
        & (active_us > groups.holder_us * waste.idle_below)
        & (memory_mib > 0)
        & (memory_mib * (1 + waste.headroom) <= offered_gb * USABLE_MIB_A_GB)
        & (activity * (1 + waste.headroom) < 1)
        & (groups.on_slice | (activity * (1 + waste.headroom) <= offered_compute + _ROUNDING))
    )
    for own in split_by(np.flatnonzero(judged), groups.holder):
        group = int(own[0])
        model, profile = groups.text("gpu_model", group) or "", groups.text("slice_profile", group)
        share = slice_share(profile, model) if profile else 1.0
        # One row can stand for several slices of a card.
        if (kind := kind_of(model)) and groups.holder_gpus[group] < 1.5 * share:
            yield Need(own, model, kind, share, float(activity[group]), int(memory_mib[group]), 1 + waste.headroom)


def claim_saving(context: CheckContext, need: Need, part: float) -> tuple[Occurrence, dict[str, Any]]:
    """Counts `part` of the measured time that no other finding has, and returns that time with its evidence."""
    groups = context.groups
    left_us = (groups["sound_activity_us"][need.groups] - groups.counted_us[need.groups]).clip(0)
    occurrence = context.count(context.whole(need.groups, (left_us * part).astype(np.int64)))
    groups.resized[need.groups] = True
    return occurrence, hardware_evidence(context, occurrence) | {
        "memory_peak_mib": need.memory_mib,
        "activity": round(need.activity, 4),
    }
