"""Finds idle time before a workload's first work or after its last, for `idle_start` and `idle_tail`."""

from collections.abc import Iterator

import numpy as np

from gpuledger.analysis.waste.context import CheckContext, Occurrence
from gpuledger.analysis.waste.usage_groups import MINUTE_US
from gpuledger.metering.readings.minute_masks import bits_between
from gpuledger.model.readings import Ints, Mask

# If a workload works for less than this part of the time between its first and last work, then an idle start or tail is
# only one pause of many.
_WORKING_PART = 0.5


def claim_idle_edges(context: CheckContext, first_minute: Ints, stop_minute: Ints, seen: Mask) -> Iterator[Occurrence]:
    """Claims the idle time between two minutes of each workload, if it was idle nearly all of that time.

    The arrays have an element for each group. `seen` says that the workload's own start or end is in the data.
    """
    groups, rows = context.groups, context.rows
    bits, idle = context.idle.copy(), np.flatnonzero(context.idle)
    group, hour = rows.group[idle], rows.hour[idle].astype(np.int64)
    bits[idle] &= bits_between(first_minute[group] - hour, stop_minute[group] - hour)
    at_work_us = (groups.holder_stop_work_minute - groups.holder_first_work_minute) * float(MINUTE_US)
    edge_us = (stop_minute - first_minute) * groups.holder_gpus * MINUTE_US
    judged = (
        seen
        & (at_work_us > 0)
        & (groups.of_holder(groups["working_us"]) >= at_work_us * np.minimum(groups.holder_gpus, 1) * _WORKING_PART)
        # Work may hide in time that was not measured.
        & (groups.of_holder(context.time_of(bits)) >= edge_us * context.waste.min_coverage)
    )
    return context.claim(context.keep_long_runs(bits * judged[rows.group], context.waste.idle_for), groups.holder)
