"""Runs the checks, and prices and ranks what they find."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import numpy as np
from msgspec.structs import astuple, replace

from gpuledger.analysis.waste.acceptance import AcceptedWaste
from gpuledger.analysis.waste.checks import CHECKS
from gpuledger.analysis.waste.context import CheckContext, Detection
from gpuledger.analysis.waste.coverage import find_coverage_gaps, judged_us
from gpuledger.analysis.waste.minute_runs import split_by
from gpuledger.analysis.waste.owners import RankedFinding, join_by_owner
from gpuledger.analysis.waste.scan import Focus
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import apportion_many, as_money
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_US, Interval, to_datetime
from gpuledger.model.readings import Ints
from gpuledger.model.results.rows import WasteCheckRow, WasteSums, WasteTotals
from gpuledger.model.results.waste import WasteFinding, WasteReport


@dataclass(frozen=True)
class WasteResult:
    """All that the checks found in some usage, from which a report of any of the checks can be made."""

    during: Interval
    currency: str
    ranked: list[RankedFinding]
    coverage_findings: list[WasteFinding]
    zero_cost: Decimal | None
    """The cost to show for no waste: 0 if any of the usage has a price, and otherwise None."""
    is_judged: bool
    held_us: int
    judged_held_us: int

    def report(self, checks: Collection[str], limit: int | None = None) -> WasteReport:
        digits, chosen = minor_digits(self.currency), [one for one in self.ranked if one.finding.code in checks]
        ranked = [one for one in chosen if not one.finding.acceptance]
        priced, accepted = _round_costs(ranked), _round_costs([one for one in chosen if one.finding.acceptance])
        by_check: dict[str, list[tuple[RankedFinding, int | None]]] = {}
        for pair in priced:
            by_check.setdefault(pair[0].finding.code, []).append(pair)
        rows: list[WasteCheckRow] = [{"code": code, **_sums_of(own, digits)} for code, own in by_check.items()]
        shown = _with_costs(priced[:limit], digits)
        sums = _sums_of(priced, digits)
        if not sums["gpu_hours"]:
            sums["gpu_hours"], sums["cost"] = (0.0, self.zero_cost) if self.is_judged else (None, None)
        wasted_held_us = sum(one.wasted_us for one in ranked if one.is_held)
        totals: WasteTotals = {
            **sums,
            "held_gpu_hours": self.held_us / HOUR_US,
            "judged_gpu_hours": self.judged_held_us / HOUR_US,
            "wasted_held_gpu_hours": None if sums["gpu_hours"] is None else wasted_held_us / HOUR_US,
        }
        return WasteReport(
            start=to_datetime(self.during[0]),
            end=to_datetime(self.during[1]),
            currency=self.currency,
            findings=[*shown, *self.coverage_findings],
            omitted_findings=len(priced) - len(shown),
            checks=sorted(rows, key=lambda row: (-(row["cost"] or 0), -(row["gpu_hours"] or 0))),
            totals=totals,
            accepted=_with_costs(accepted, digits),
        )


def _round_costs(ranked: Sequence[RankedFinding]) -> list[tuple[RankedFinding, int | None]]:
    """Returns the findings, costliest first, with costs in minor units that add up to their rounded total."""
    shares = iter(apportion_many([one.exact_cost for one in ranked if one.exact_cost is not None]))
    priced = [(one, None if one.exact_cost is None else next(shares)) for one in ranked]
    return sorted(priced, key=lambda pair: -(pair[1] or 0))


def _with_costs(priced: Sequence[tuple[RankedFinding, int | None]], digits: int) -> list[WasteFinding]:
    return [replace(one.finding, cost=None if cost is None else as_money(cost, digits)) for one, cost in priced]


class WasteAnalysis:
    """Runs the checks once, and gives the result of the fleet or of each team. `biller` must bill held hours."""

    def __init__(self, biller: Biller, during: Interval, where: Filter, focus: Focus | None = None) -> None:
        self._survey = context = CheckContext(biller, during, where, focus)
        minor_units = 10 ** minor_digits(context.settings.currency)
        # Every check runs, so that a finding has the same hours whichever checks are asked for.
        detections = (
            detection for check in CHECKS.values() for detection in check(context) if _is_shown(detection, where)
        )
        if focus:
            detections = (detection for detection in detections if detection.about == "workload")
        entries = (entry for detection in detections for entry in _entries_of(context, detection, minor_units))
        joined = join_by_owner(biller.snapshot, context.settings, sorted(entries, key=_rank))
        accepted = AcceptedWaste(biller.snapshot, context.settings.zone)
        self._ranked = sorted((replace(one, finding=accepted.mark(one.finding)) for one in joined), key=_rank)

    def findings(self) -> list[WasteFinding]:
        """Returns all findings with their costs, the accepted ones among them."""
        return _with_costs(_round_costs(self._ranked), minor_digits(self._survey.settings.currency))

    def fleet_result(self) -> WasteResult:
        return self._result(self._ranked, np.flatnonzero(self._survey.groups.wanted))

    def by_team(self) -> Iterator[tuple[str, WasteResult]]:
        """Yields each team that has usage, with the result that `--where team=...` would give."""
        groups, entries = self._survey.groups, dict[str | None, list[RankedFinding]]()
        for entry in self._ranked:
            entries.setdefault(entry.finding.team, []).append(entry)
        teams, team_of_group = groups.teams()
        for own in split_by(np.flatnonzero(groups.wanted & groups.held), team_of_group):
            team = teams[team_of_group[own[0]]]
            yield team, self._result(entries.get(team, []), own)

    def empty_result(self) -> WasteResult:
        return self._result([], np.empty(0, np.int64))

    def _result(self, ranked: list[RankedFinding], wanted: Ints) -> WasteResult:
        context, groups = self._survey, self._survey.groups
        currency, held = context.settings.currency, wanted[groups.held[wanted]]
        zero_cost = as_money(0, minor_digits(currency)) if groups.priced[wanted].any() else None
        return WasteResult(
            during=context.during,
            currency=currency,
            ranked=ranked,
            coverage_findings=[
                WasteFinding(*astuple(gap), gpu_hours=0.0, cost=zero_cost)
                for gap in find_coverage_gaps(context, wanted)
            ],
            zero_cost=zero_cost,
            is_judged=judged_us(context, wanted) > 0,
            held_us=int(groups["time_us"][held].sum()),
            judged_held_us=judged_us(context, held),
        )


def _is_shown(detection: Detection, where: Filter) -> bool:
    if where.reach and where.reach.user:
        return detection.about == "workload"
    if detection.about == "cluster":
        return {*where.keys} <= {"cluster"}
    return detection.about != "hardware" or not where.picks_holders


def _entries_of(context: CheckContext, detection: Detection, minor_units: int) -> Iterator[RankedFinding]:
    """Yields the detection's time and cost for each team that the filter keeps."""
    groups, occurrence = context.groups, detection.occurrence
    by_payer: dict[int, int] = {}
    for number, time_us in zip(groups.payer[occurrence.groups].tolist(), occurrence.time_us.tolist(), strict=True):
        by_payer[number] = by_payer.get(number, 0) + time_us
    by_team: dict[str | None, tuple[int, Fraction | None]] = {}
    for number, time_us in by_payer.items():
        if (payer := groups.payers[number]).wanted:
            team = payer.team if detection.about in ("workload", "team") else None
            earlier_us, cost = by_team.get(team, (0, None))
            if (price := payer.price) is not None and (time_us or not occurrence.time_us.any()):
                wasted_us = _wasted_us(detection, time_us)
                more = Fraction(price.numerator * wasted_us * minor_units, price.denominator * HOUR_US)
                cost = more + cost if cost else more
            by_team[team] = earlier_us + time_us, cost
    is_held = bool(groups.held[occurrence.group]) and detection.about != "cluster"
    for team, (time_us, cost) in by_team.items():
        if time_us or detection.about != "workload":
            yield RankedFinding(
                _finding_of(context, detection, team, time_us), cost, _wasted_us(detection, time_us), is_held
            )


def _wasted_us(detection: Detection, time_us: int) -> int:
    return time_us if detection.is_waste else 0


def _rank(entry: RankedFinding) -> tuple[object, ...]:
    one = entry.finding
    order = one.severity == "info", one.code, one.subject, one.team or "", one.start, one.end
    return -float(entry.exact_cost or 0), -entry.wasted_us, *order


def _finding_of(context: CheckContext, detection: Detection, team: str | None, time_us: int) -> WasteFinding:
    groups, group, of_workload = context.groups, detection.occurrence.group, detection.about == "workload"
    is_one_cluster = of_workload or not np.ptp(groups["cluster_id"][detection.occurrence.groups])
    affected = {} if detection.is_waste or detection.about == "cluster" else {"affected_gpu_hours": time_us / HOUR_US}
    return WasteFinding(
        *astuple(detection.finding),
        gpu_hours=_wasted_us(detection, time_us) / HOUR_US,
        cost=None,
        team=team,
        cluster=groups.cluster(group) if is_one_cluster else None,
        namespace=groups.text("namespace", group) if of_workload else None,
        workload=groups.text("workload", group) if of_workload else None,
        user=groups.text("user", group) if of_workload else None,
        start=to_datetime(detection.occurrence.during[0]),
        end=to_datetime(detection.occurrence.during[1]),
        evidence=detection.evidence | affected,
    )


def _sums_of(priced: Sequence[tuple[RankedFinding, int | None]], digits: int) -> WasteSums:
    wasteful = [pair for pair in priced if pair[0].wasted_us] or priced
    costs = [cost for _, cost in wasteful if cost is not None]
    return {
        "findings": len(priced),
        "gpu_hours": sum(entry.wasted_us for entry, _ in priced) / HOUR_US,
        "cost": as_money(sum(costs), digits) if costs else None,
    }
