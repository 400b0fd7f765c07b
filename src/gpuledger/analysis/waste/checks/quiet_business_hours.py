"""Finds clusters that do little in the hours when people work."""

from collections.abc import Iterator

import numpy as np

from gpuledger.analysis.waste.context import CheckContext, Detection, Occurrence
from gpuledger.analysis.waste.messages import format_ratio
from gpuledger.core import times
from gpuledger.core.findings import Finding, counted
from gpuledger.core.times import HOUR_MS, MINUTE_MS
from gpuledger.model.settings.sections.waste import WEEKDAYS, minutes_in


def check(context: CheckContext) -> Iterator[Detection]:
    groups, rows = context.groups, context.rows
    cluster_of_row = groups["cluster_id"][rows.group]
    for cluster_id, hours in _quiet_hours(context).items():
        inside = [hour for hour in hours if context.during[0] <= hour["hour_ms"] < context.during[1]]
        if not inside:
            continue
        chosen = np.isin(rows.hour, [hour["hour_ms"] // MINUTE_MS for hour in inside]) & (cluster_of_row == cluster_id)
        bits = (rows.minutes & ~rows.working & ~rows.frozen) * (chosen & groups.free[rows.group])
        members = np.flatnonzero((groups["cluster_id"] == cluster_id) & groups.in_period)
        time_us = np.zeros(len(groups), np.int64)
        for free in context.occurrences(bits, groups["cluster_id"]):
            time_us[free.groups] = free.time_us
        occurrence = Occurrence(members, time_us[members], (inside[0]["hour_ms"], inside[-1]["hour_ms"] + HOUR_MS))
        name = groups.cluster(occurrence.group)
        activity = sum(hour["activity_us"] for hour in inside) / sum(hour["sound_us"] for hour in inside)
        finding = Finding(
            "quiet_business_hours",
            "warning",
            name,
            f"{name} was under {format_ratio(context.waste.quiet_below)} busy "
            f"for {counted(len(inside), 'business hour')}, at {activity:.0%} on average.",
            "Open it to preemptible or batch work, and see with `gpuledger queue` whether jobs wait elsewhere.",
        )
        evidence = {"hours": len(inside), "activity": round(activity, 4), "affected_gpu_hours": occurrence.gpu_hours}
        yield Detection(finding, occurrence, evidence, is_waste=False, about="cluster")


def _quiet_hours(context: CheckContext) -> dict[int, list[dict[str, int]]]:
    """Returns each cluster's quiet business hours, leaving out runs that are shorter than `quiet_for`."""
    waste, runs = context.waste, list[list[dict[str, int]]]()
    for hour in context.cluster_hours:
        local = times.to_datetime(hour["hour_ms"]).astimezone(context.settings.zone)
        at_work = WEEKDAYS[local.weekday()] in waste.business_days and local.hour in range(*waste.business_hours)
        measured = (
            hour["sound_us"] >= hour["time_us"] * waste.min_coverage and hour["minutes"] >= 60 * waste.min_coverage
        )
        if at_work and measured and hour["activity_us"] < hour["sound_us"] * waste.quiet_below:
            last = runs[-1][-1] if runs else None
            if not last or (last["cluster_id"], last["hour_ms"] + HOUR_MS) != (hour["cluster_id"], hour["hour_ms"]):
                runs.append([])
            runs[-1].append(hour)
    quiet: dict[int, list[dict[str, int]]] = {}
    for run in runs:
        if len(run) * 60 >= minutes_in(waste.quiet_for):
            quiet.setdefault(run[0]["cluster_id"], []).extend(run)
    return quiet
