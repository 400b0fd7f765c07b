"""Finds teams whose effective hours are a small part of the hours that they held.

Such a finding is a lead, and counts no hours: a busy GPU with low occupancy cannot simply be given back.
"""

from collections.abc import Iterator

import numpy as np

from gpuledger.analysis.waste.context import CheckContext, Detection
from gpuledger.analysis.waste.messages import format_ratio
from gpuledger.analysis.waste.minute_runs import split_by
from gpuledger.core.findings import Finding
from gpuledger.core.times import HOUR_US
from gpuledger.model.readings import Ints


def check(context: CheckContext) -> Iterator[Detection]:
    groups, waste = context.groups, context.waste
    teams, team_of_group = groups.teams()
    by_signal, at_most = _effective(context, or_activity=False), _effective(context, or_activity=True)
    for own in split_by(np.flatnonzero(groups.held & groups.in_period), team_of_group):
        least = max(groups["time_us"][own].sum() * waste.min_coverage, waste.min_gpu_hours * HOUR_US, 1)
        signal_sound_us, _ = by_signal
        is_ceiling = bool(signal_sound_us[own].sum() < least)
        sound_us, effective_us = at_most if is_ceiling else by_signal
        sound, effective = float(sound_us[own].sum()), float(effective_us[own].sum())
        if sound < least or effective >= sound * waste.team_effective_below:
            continue
        left_us = (sound_us[own] - groups.counted_us[own]).clip(0)
        is_explained = bool(effective >= left_us.sum() * waste.team_effective_below)
        if is_ceiling and is_explained:
            continue
        team, threshold = teams[team_of_group[own[0]]], format_ratio(waste.team_effective_below)
        hours, ratio = sound / HOUR_US, effective / sound
        verdict = f"at most {ratio:.1%} effective, by its activity," if is_ceiling else f"{ratio:.1%} effective"
        finding = Finding(
            "low_team_efficiency",
            "info",
            team,
            f"{team} was {verdict} over {hours:,.0f} measured GPU-hours, under {threshold}."
            + (" Its other findings account for that." if is_explained else ""),
            "See `gpuledger report --by workload` for this team. Raise batch sizes, feed data faster, or share cards.",
        )
        evidence = {
            "effective_ratio_at_most" if is_ceiling else "effective_ratio": round(ratio, 4),
            "measured_gpu_hours": hours,
        }
        yield Detection(finding, context.whole(own, sound_us[own]), evidence, is_waste=False, about="team")


def _effective(context: CheckContext, *, or_activity: bool) -> tuple[Ints, Ints]:
    """Returns each group's soundly measured time and its effective time, by the signal and calibration of its bill.

    No signal exceeds activity, so `or_activity` gives a ceiling where the signal is missing or stuck.
    """
    groups = context.groups
    sound_us, effective_us = np.zeros((2, len(groups)), np.int64)
    for terms in {payer.terms for payer in groups.payers}:
        own = np.array([payer.terms == terms for payer in groups.payers])[groups.payer]
        sound, used = groups[f"sound_{terms.signal}_us"], groups[f"{terms.signal}_us"]
        if or_activity:
            lacking = sound < groups["sound_activity_us"]
            sound = np.where(lacking, groups["sound_activity_us"], sound)
            used = np.where(lacking, groups["activity_us"], used)
        sound_us[own], effective_us[own] = sound[own], used[own] / terms.calibration
    return sound_us, effective_us
