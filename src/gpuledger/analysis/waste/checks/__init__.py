"""The waste checks. Each has a module of its own, which is named after the code of its findings."""

from collections.abc import Callable, Iterator

from gpuledger.analysis.waste.checks import (
    busy_without_holder,
    crash_loop,
    fits_cheaper_card,
    fits_smaller_slice,
    fleet_occupancy,
    frozen_telemetry,
    held_idle,
    hot_card,
    hung_job,
    idle_cloud_node,
    idle_holder_unknown,
    idle_model,
    idle_start,
    idle_tail,
    low_team_efficiency,
    maybe_wrong_card,
    one_gpu_of_many,
    quiet_business_hours,
    shared_gpu_saturated,
    unheld_card,
)
from gpuledger.analysis.waste.context import CheckContext, Detection

# Time that several checks could count goes to the first.
CHECKS: dict[str, Callable[[CheckContext], Iterator[Detection]]] = {
    "idle_model": idle_model.check,
    "hung_job": hung_job.check,
    "crash_loop": crash_loop.check,
    "one_gpu_of_many": one_gpu_of_many.check,
    "idle_start": idle_start.check,
    "idle_tail": idle_tail.check,
    "held_idle": held_idle.check,
    "idle_holder_unknown": idle_holder_unknown.check,
    "fits_smaller_slice": fits_smaller_slice.check,
    "fits_cheaper_card": fits_cheaper_card.check,
    "idle_cloud_node": idle_cloud_node.check,
    "unheld_card": unheld_card.check,
    "low_team_efficiency": low_team_efficiency.check,
    "maybe_wrong_card": maybe_wrong_card.check,
    "busy_without_holder": busy_without_holder.check,
    "quiet_business_hours": quiet_business_hours.check,
    "fleet_occupancy": fleet_occupancy.check,
    "shared_gpu_saturated": shared_gpu_saturated.check,
    "hot_card": hot_card.check,
    "frozen_telemetry": frozen_telemetry.check,
}
