"""Checks the large ledger's capacity and waste against the schedule that its jobs were made from."""

import numpy as np

from benchmarks.fleets.large_fleet import TICK_SECONDS, jobs_of, team_name
from benchmarks.fleets.large_ledger import MONTH, MONTH_DAYS, PERIOD
from benchmarks.harness.checks import period_of, require_close
from benchmarks.harness.errors import BenchmarkError
from gpuledger import Ledger, Period

_IDLE_SECONDS = 30 * 60


def require_true_peak(ledger: Ledger) -> None:
    jobs = jobs_of(MONTH_DAYS)
    rises, falls = (
        np.bincount(np.clip(ticks, 0, jobs.ticks), jobs.gpus, jobs.ticks + 1)
        for ticks in (jobs.start_tick, jobs.end_tick)
    )
    held = np.cumsum(rises - falls)[:-1]
    report = ledger.capacity(Period(month=MONTH))
    if report.peak_held_gpus != held.max() or abs(report.mean_held_gpus - held.mean()) > 1e-4:
        raise BenchmarkError(
            f"The peak and the mean are {report.peak_held_gpus} and {report.mean_held_gpus}, "
            f"and should be {held.max()} and {held.mean()}"
        )


def require_true_waste(ledger: Ledger) -> None:
    """Each team's idle hours must be those of the schedule."""
    jobs = jobs_of(MONTH_DAYS)
    length_seconds = (jobs.end_tick - jobs.start_tick) * TICK_SECONDS
    idle_hours = (jobs.gpus - jobs.working_gpus) * length_seconds * (length_seconds >= _IDLE_SECONDS) / 3600
    true = {team_name(team): hours for team, hours in enumerate(np.bincount(jobs.team, idle_hours).tolist()) if hours}
    report, found = ledger.waste(period_of(PERIOD)), dict[str, float]()
    for finding in report.findings:
        if finding.code in ("held_idle", "one_gpu_of_many", "idle_start", "idle_tail"):
            found[finding.team or ""] = found.get(finding.team or "", 0) + finding.gpu_hours
    require_close("The idle hours found", found, true)
