"""Runs the checks over a period, and weighs the breaks that they find against the tolerance."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

from msgspec.structs import asdict, replace

from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.books.reconciliation.acceptance import Acceptances
from gpuledger.books.reconciliation.breaks import cost_of, describe_break, group_by_break, summarize_breaks
from gpuledger.books.reconciliation.checks import CHECKS
from gpuledger.books.reconciliation.doubts import Doubt
from gpuledger.books.reconciliation.pricing import Stake, StakePricer
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.times import HOUR_US, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.measures import as_hours
from gpuledger.model.results.reconciliation import Break, ReconciledPart, Reconciliation
from gpuledger.model.results.usage import Report
from gpuledger.model.usage import Status

# One team's bill reconciles if no more than this part of its held hours is at stake, or no more than these hours.
TEAM_TOLERANCE = 0.05
TEAM_TOLERANCE_GPU_HOURS = 10
# By a break's cause, the codes of the findings that the same fault also brings about.
_SYMPTOMS = {
    "silent_source": ("unknown_time", "period_not_ingested"),
    "silent_node": ("unknown_time",),
    "node_overbooked": ("held_without_card",),
    "node_not_described": ("held_without_card",),
    "unmeasured_usage": ("low_coverage",),
    "busy_without_holder": ("label_outside_record",),
}


class Doubts:
    """All that the checks find in a period. Doubts do not depend on prices or on who asks, so they can be cached."""

    def __init__(self, snapshot: Snapshot, pricing: Pricing, period: Interval, *, is_given: bool) -> None:
        """`is_given` is false where the period is only the extent of the data, because nobody named one."""
        self.period = period
        self.by_month: dict[str, list[Doubt]] = {}
        self.held_us = 0
        settings, now_ms = pricing.settings, pricing.now_ms
        zone, data = settings.zone, snapshot.catalog.all_data()
        if data is None:
            return
        books_start_ms = times.dates_interval(settings.books_start, None, zone)[0]
        start_ms = max(period[0], books_start_ms, times.hour_start_ms(data[0], zone))
        end_ms = min(period[1], times.hour_end_ms(now_ms, zone))
        for month in times.months_over(start_ms, end_ms, zone) if start_ms < end_ms else ():
            during = max(month[0], start_ms), min(month[1], end_ms)
            scope = Scope(snapshot, settings, during, now_ms, period[1] if is_given else None, pricing.model)
            self.held_us += sum(row["time_us"] for row in scope.node_sums if row["status"] == Status.HELD)
            if found := [doubt for check in CHECKS for doubt in check(scope) if doubt.time_us > 0]:
                self.by_month[times.month_name(times.local_date(month[0], zone))] = found


class Reconciler:
    """The breaks of a period, for the whole fleet or for the usage that a filter lets through."""

    def __init__(self, biller: Biller, doubts: Doubts, where: Filter | None = None) -> None:
        self._doubts, self._where, self._settings = doubts, where or Filter({}, {}), biller.pricing.settings
        self._pricer = StakePricer(biller, doubts.period, self._where)
        self._acceptances = Acceptances(biller.snapshot, self._settings.zone)
        self._stakes: dict[str, list[Stake]] = {}
        self.breaks: list[Break] = sorted(
            self._find_breaks(), key=lambda one: (-(one.cost or 0), -one.gpu_hours, one.id)
        )
        """The breaks, with the costliest first."""

    def result(self) -> Reconciliation:
        return Reconciliation(
            **asdict(self.weigh(self.breaks)),
            start=times.to_datetime(self._doubts.period[0]),
            end=times.to_datetime(self._doubts.period[1]),
            currency=self._settings.currency,
            held_gpu_hours=as_hours(self._held_us),
            tolerance_gpu_hours=as_hours(self._tolerance_us),
            teams_over_tolerance=self._find_teams_over_tolerance(self._open_stakes(self.breaks)),
            breaks=self.breaks,
        )

    def add_to_report(self, report: Report) -> Report:
        part = self.weigh(self.breaks)
        return replace(report, reconciliation=part, findings=self.add_to_findings(report.findings, part))

    def add_to_findings(self, findings: Iterable[Finding], part: ReconciledPart) -> list[Finding]:
        """Returns the breaks' findings, and then the given ones.

        A given finding that a break describes in more detail is left out, or is lowered to a note.
        """
        of_breaks = list(summarize_breaks(self.breaks, part.within_tolerance))
        causes = {one.cause for one in self.breaks}
        explained = {code for cause in causes for code in _SYMPTOMS.get(cause, ())}
        others = (finding for finding in findings if finding.code not in causes)
        return [*of_breaks, *(replace(one, severity="info") if one.code in explained else one for one in others)]

    def open_doubts(self) -> Iterator[tuple[str, Doubt]]:
        """Yields each doubt of the open breaks, with its break's id."""
        return ((one.id, stake.doubt) for one in self.breaks for stake in self._open_stakes([one]))

    def weigh(self, breaks: Sequence[Break]) -> ReconciledPart:
        """Returns how much of the bill reconciles, if these are its breaks."""
        stakes = self._open_stakes(breaks)
        if not stakes:
            return self._summarize(breaks, stakes, self._doubts.held_us, within_tolerance=True)
        is_small = sum(stake.time_us for stake in stakes) <= self._tolerance_us
        return self._summarize(breaks, stakes, self._held_us, is_small and not self._find_teams_over_tolerance(stakes))

    def weigh_team(self, team: str) -> ReconciledPart:
        """Returns how much of one team's bill reconciles."""
        breaks = self._breaks_of_teams.get(team, [])
        stakes = self._open_stakes_of_teams.get(team, [])
        held_us = self._held_us_of_teams[team] if stakes else self._doubts.held_us
        return self._summarize(breaks, stakes, held_us, not self._find_teams_over_tolerance(stakes))

    def _find_breaks(self) -> Iterator[Break]:
        for month, doubts in self._doubts.by_month.items():
            for break_id, stakes in group_by_break(self._pricer.price(doubts), month).items():
                if chosen := [stake for stake in stakes if stake.is_chosen and stake.time_us]:
                    self._stakes[break_id] = chosen
                    whole = describe_break(break_id, stakes, self._settings)
                    shown = whole if len(chosen) == len(stakes) else describe_break(break_id, chosen, self._settings)
                    acceptance = self._acceptances.find(whole)
                    yield replace(shown, accepted=acceptance is not None, acceptance=acceptance)

    def _open_stakes(self, breaks: Iterable[Break]) -> list[Stake]:
        return [stake for one in breaks if not one.accepted for stake in self._stakes[one.id]]

    def _summarize(
        self, breaks: Sequence[Break], stakes: Sequence[Stake], held_us: int, within_tolerance: bool
    ) -> ReconciledPart:
        billed_us = sum(stake.time_us for stake in stakes if stake.doubt.is_billed)
        unbilled_us = sum(stake.time_us for stake in stakes if not stake.doubt.is_billed)
        possible_us = held_us + unbilled_us
        accepted = sum(one.accepted for one in breaks)
        return ReconciledPart(
            reconciled_ratio=max(held_us - billed_us, 0) / possible_us if possible_us else float(not stakes),
            within_tolerance=within_tolerance,
            open_breaks=len(breaks) - accepted,
            accepted_breaks=accepted,
            at_stake_gpu_hours=as_hours(billed_us + unbilled_us),
            at_stake_cost=cost_of(stakes, self._settings.currency),
        )

    def _find_teams_over_tolerance(self, stakes: Iterable[Stake]) -> list[str]:
        at_stake_us: Counter[str] = Counter()
        for stake in stakes:
            if stake.team:
                at_stake_us[stake.team] += stake.time_us
        return sorted(
            team
            for team, time_us in at_stake_us.items()
            if time_us > TEAM_TOLERANCE_GPU_HOURS * HOUR_US and time_us > TEAM_TOLERANCE * self._held_us_of_teams[team]
        )

    @property
    def _tolerance_us(self) -> float:
        if self._where.picks_holders:
            return max(TEAM_TOLERANCE * self._held_us, TEAM_TOLERANCE_GPU_HOURS * HOUR_US)
        return self._settings.billing.tolerance * self._held_us

    @property
    def _held_us(self) -> int:
        return self._held_us_of_teams.total() if self._where.keys else self._doubts.held_us

    @cached_property
    def _held_us_of_teams(self) -> Counter[str | None]:
        held_us: Counter[str | None] = Counter()
        for usage in self._pricer.held:
            if self._where.admits(usage.values):
                held_us[usage.team] += usage.time_us
        return held_us

    @cached_property
    def _breaks_of_teams(self) -> dict[str, list[Break]]:
        by_team: dict[str, list[Break]] = {}
        for one in self.breaks:
            for team in one.teams:
                by_team.setdefault(team, []).append(one)
        return by_team

    @cached_property
    def _open_stakes_of_teams(self) -> dict[str | None, list[Stake]]:
        by_team: dict[str | None, list[Stake]] = {}
        for stake in self._open_stakes(self.breaks):
            by_team.setdefault(stake.team, []).append(stake)
        return by_team


def reconcile_month(biller: Biller, month: str) -> Reconciler:
    pricing = biller.pricing
    interval = times.month_interval(times.first_day(month), pricing.settings.zone)
    return Reconciler(biller, find_doubts(biller, interval, is_given=True))


def find_doubts(fleet: Biller, during: Interval, *, is_given: bool) -> Doubts:
    """Runs the checks. They look at the whole fleet whoever asks, so the service runs them once for all its callers."""
    run_checks = partial(Doubts, fleet.snapshot, fleet.pricing, during, is_given=is_given)
    return (
        fleet.shared.get(("doubts", during, is_given, fleet.pricing.model), run_checks)
        if fleet.shared
        else run_checks()
    )
