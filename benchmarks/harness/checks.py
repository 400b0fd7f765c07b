"""A fast wrong answer must not pass."""

import math
from collections.abc import Mapping

from benchmarks.fleets.datasets import Dataset
from benchmarks.harness.errors import BenchmarkError
from gpuledger import Ledger, Period, Report

_TOLERANCE = 0.001
_TEAM_MEASURES = ("held_gpu_hours", "active_gpu_hours", "busy_gpu_hours", "effective_gpu_hours", "energy_kwh")
_FLEET_MEASURES = ("capacity_gpu_hours", "free_gpu_hours", "fleet_energy_kwh")


def period_of(edges: tuple[str, str]) -> Period:
    return Period(start=edges[0], end=edges[1])


def by_team(report: Report, measure: str = "held_gpu_hours") -> dict[str, float]:
    return {row["team"]: row[measure] or 0 for row in report.rows}


def require_close(what: str, found: Mapping[str, float], expected: Mapping[str, float]) -> None:
    wrong = [
        f"{key} has {found.get(key)} and not {expected.get(key)}"
        for key in sorted(found.keys() | expected.keys(), key=str)
        if not math.isclose(found.get(key) or 0, expected.get(key) or 0, rel_tol=_TOLERANCE)
    ]
    if wrong or not expected:
        raise BenchmarkError(f"{what} is off by more than {_TOLERANCE:.1%}: {'; '.join(wrong) or 'it is empty'}.")


def require_truth(ledger: Ledger, dataset: Dataset) -> None:
    report, truth = ledger.report(period_of(dataset.period())), dataset.truth
    for measure in _TEAM_MEASURES:
        expected = {team: dataset.copies * getattr(own, measure) for team, own in truth.teams.items()}
        require_close(f"The ledger's {measure} for the {dataset.name} data", by_team(report, measure), expected)
    expected = {measure: dataset.copies * getattr(truth, measure) for measure in _FLEET_MEASURES}
    totals = {measure: report.totals[measure] for measure in _FLEET_MEASURES}
    require_close(f"The ledger's total for the {dataset.name} data", totals, expected)
