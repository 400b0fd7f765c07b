"""Sets spending against budgets, and says where it is heading."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, cast

from gpuledger.analysis.usage import findings as usage_findings
from gpuledger.analysis.usage.usage import not_ingested
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import round_minor_units, round_to_money
from gpuledger.books.budgets.periods import BudgetPeriod, BudgetPeriods
from gpuledger.books.budgets.spending import Account, Amount, Spending
from gpuledger.core import times
from gpuledger.core.findings import Finding, Severity
from gpuledger.core.formatting import money, number, percent
from gpuledger.core.globs import is_literal
from gpuledger.core.money import minor_digits
from gpuledger.core.times import DAY_MS, HOUR_MS, Interval
from gpuledger.model.results.rows import SPENDING_COLUMNS, BudgetRow
from gpuledger.model.results.statements import PLATFORM
from gpuledger.model.results.usage import BudgetReport
from gpuledger.model.settings.sections.budgets import Budget

_BURN_DAYS = 7
# A day of samples ends with its last scrape, a little short of the day.
_LEAST_HISTORY_MS = DAY_MS - HOUR_MS
_UNIT_NAMES = {"gpu_hours": "GPU-hours", "service_units": "service units"}
# The team or the department that a budget's row is for. It is None if the budget has one row for all.
Holder = str | None


class _Limit(NamedTuple):
    """What a holder may spend in one period."""

    base: Fraction
    topped_up: Fraction
    carried_over: Fraction

    @property
    def total(self) -> Fraction:
        return self.base + self.topped_up + self.carried_over


@dataclass(frozen=True)
class _Burn:
    """The spending against one budget: so far, for each day lately, and as forecast for the budget's end."""

    spent: Amount
    per_day: Fraction | None
    forecast: Amount | None
    runs_out: date | None


class Standing(NamedTuple):
    """One row of the report, with what its findings are made from."""

    budget: Budget
    row: dict[str, Any]
    first_day: date
    """The first day whose spending bears on the row, through what was carried over."""
    unknown: list[PricedUsage]


class BudgetWarning(NamedTuple):
    """A finding with its budget and its row, since its subject cannot say whose it is."""

    budget: Budget
    row: dict[str, Any]
    finding: Finding


class Budgets:
    """The budgets that are in force in one month, with the spending against each."""

    def __init__(self, biller: Biller, month: str) -> None:
        self._biller, self._month, self._settings = biller, month, biller.pricing.settings
        self._spending = Spending(biller)
        self._digits = minor_digits(self._settings.currency)
        self._ingested = biller.snapshot.catalog.ingested()
        self._end_ms = times.month_interval(times.first_day(month), self._settings.zone)[1]
        # Time that has not been ingested yet is still to be forecast, and is not time in which nothing was spent.
        self._known_ms = min(biller.pricing.now_ms, self._ingested[-1][1] if self._ingested else 0, self._end_ms)

    def report(self, team: str | None = None) -> BudgetReport:
        """Returns the budget report. With `team`, the report holds nothing of any other team or of the fleet."""
        standings = [one for one in self.standings if team in (None, one.row["team"])]
        findings = [warning.finding for warning in self._warnings_of(standings)]
        if standings:
            findings += _find_unknown_amounts(standings)
            start_ms = times.midnight_ms(min(one.first_day for one in standings), self._settings.zone)
            so_far = start_ms, min(self._end_ms, self._biller.pricing.now_ms)
            findings += not_ingested(self._biller.snapshot, self._biller.pricing, so_far)
        else:
            message = f"No budget{f' of {team}' if team else ''} is in force in {self._month}."
            findings.append(Finding("no_budget", "info", "budget", message, "Add a [[budget]] to the settings."))
        rows = cast(list[BudgetRow], [one.row for one in standings])
        return BudgetReport(month=self._month, currency=self._settings.currency, rows=rows, findings=findings)

    def warnings(self) -> Iterator[BudgetWarning]:
        """Yields a warning for each budget that has reached a threshold or is forecast to run out."""
        return self._warnings_of(self.standings)

    def _warnings_of(self, standings: Sequence[Standing]) -> Iterator[BudgetWarning]:
        for one in standings:
            if one.row["spent"] is not None:
                yield from (BudgetWarning(one.budget, one.row, own) for own in self._find_warnings(one.budget, one.row))

    @cached_property
    def standings(self) -> list[Standing]:
        in_force = BudgetPeriods(self._settings).in_force(self._month)
        return [standing for position, periods in in_force for standing in self._standings_of(position, periods)]

    def _standings_of(self, position: int, periods: Sequence[BudgetPeriod]) -> Iterator[Standing]:
        """Yields a standing for each of a budget's holders in the last of the periods."""
        budget, accounts = periods[-1].budget, [self._accounts_in(period) for period in periods]
        holders = {holder for own in accounts for holder in own}
        holders |= {one.to for period in periods for one in period.budget.top_up if one.to}
        if not budget.holders or is_literal(budget.holders):
            holders.add(budget.holders)
        for holder in sorted(holders, key=lambda name: name or ""):
            own, left = [by_holder.get(holder) or Account() for by_holder in accounts], Fraction()
            for period, account in zip(periods, own, strict=True):
                limit = self._limit_in(period, holder, left)
                spent = round_minor_units(account.total) if budget.unit == "money" else account.total
                left = max(limit.total - spent, Fraction())
            name = budget.name or holder or ("fleet" if not budget.match else f"budget[{position}]")
            row = {"name": name} | self._make_row(periods[-1], holder, limit, own[-1])
            yield Standing(budget, row, periods[0].first, [usage for account in own for usage in account.unknown])

    def _accounts_in(self, period: BudgetPeriod) -> dict[Holder, Account]:
        """Returns the spending of each of the budget's holders in a period, up to the end of the report's month."""
        budget, zone, accounts = period.budget, self._settings.zone, dict[Holder, Account]()
        start_ms, end_ms = period.interval(self._settings)
        for month_ms, _ in times.months_over(max(start_ms, times.EARLIEST_MS), min(end_ms, self._end_ms), zone):
            in_month = self._spending.in_month(budget, times.month_name(times.local_date(month_ms, zone)))
            is_for_one = budget.holders and is_literal(budget.holders)
            for name in in_month.keys() & {budget.holders} if is_for_one else in_month:
                # The platform's line is no team's, so a limit for each team does not apply to it.
                if not budget.holders or (budget.is_for(name) and (name != PLATFORM or is_for_one)):
                    account = accounts.setdefault(budget.holders and name, Account())
                    account.add(in_month[name], period.first, period.until)
        return {holder: account for holder, account in accounts.items() if account != Account()}

    def _limit_in(self, period: BudgetPeriod, holder: Holder, carried_over: Fraction) -> _Limit:
        budget = period.budget
        scale = 10**self._digits if budget.unit == "money" else 1
        base = Fraction(budget.amount or repr(budget.gpu_hours or budget.service_units))
        until = min(period.until, times.first_day(times.month_after(self._month)))
        added = sum(one.add for one in budget.top_up if period.first <= one.on < until and one.to in (None, holder))
        return _Limit(base * scale, Fraction(added) * scale, carried_over)

    def _compute_burn(self, during: Interval, limit: Fraction, account: Account) -> _Burn:
        """Credits count as spending at once, and are left out of the burn rate."""
        zone, daily, runs_out = self._settings.zone, account.spent, None
        left, spent = limit - sum(account.credited.values()), account.total
        for day, so_far in zip(sorted(daily), accumulate(daily[day] for day in sorted(daily)), strict=True):
            runs_out = (runs_out or day) if so_far * left.denominator >= left.numerator else None
        known_ms = max(during[0], min(self._known_ms, during[1]))
        since_ms = max(during[0], times.midnight_ms(times.local_date(known_ms, zone) - timedelta(_BURN_DAYS), zone))
        seen_ms = sum(times.overlap_ms((since_ms, known_ms), piece) for piece in self._ingested)
        since = times.local_date(since_ms, zone)
        recent = Fraction(sum(amount for day, amount in daily.items() if day >= since))
        per_day = max(recent, Fraction()) * DAY_MS / seen_ms if seen_ms >= _LEAST_HISTORY_MS else None
        left_days = Fraction(during[1] - known_ms, DAY_MS)
        if self._biller.pricing.now_ms >= during[1] and self._end_ms >= during[1]:
            return _Burn(spent, per_day, spent, runs_out)
        if per_day and not runs_out and (days := (limit - spent) / per_day) < left_days:
            runs_out = times.local_date(known_ms + int(days * DAY_MS), zone)
        return _Burn(spent, per_day, None if per_day is None else spent + per_day * left_days, runs_out)

    def _make_row(self, period: BudgetPeriod, holder: Holder, limit: _Limit, account: Account) -> dict[str, Any]:
        budget, during = period.budget, period.interval(self._settings)

        def to_row_value(value: Amount | None) -> Decimal | float | None:
            if value is None:
                return None
            return round_to_money(value, self._digits) if budget.unit == "money" else round(float(value), 6)

        burn = self._compute_burn(during, limit.total, account)
        at_risk = burn.forecast is not None and burn.forecast > limit.total
        rounded_spent = round_minor_units(burn.spent) if budget.unit == "money" else burn.spent
        row = {
            "team": holder if budget.team else None,
            "unit": budget.unit,
            "from": period.first,
            "until": period.until,
            "budget": to_row_value(limit.total),
            "spent": to_row_value(burn.spent),
            "balance": to_row_value(limit.total - rounded_spent),
            "spent_ratio": round(float(burn.spent / limit.total), 6),
            "burn_per_day": to_row_value(burn.per_day),
            "forecast": to_row_value(burn.forecast),
            "runs_out": burn.runs_out,
            "status": "over" if burn.spent > limit.total else "at_risk" if at_risk else "ok",
            "department": holder if budget.department else None,
            "topped_up": to_row_value(limit.topped_up),
            "carried_over": to_row_value(limit.carried_over),
            "days": [{"day": day, "spent": to_row_value(amount)} for day, amount in sorted(account.spent.items())],
        }
        # With no spending, nothing was spent only if there is data, and none of it lacks its amount.
        if not account.spent and (account.unknown or not times.within([during], self._ingested)):
            row |= dict.fromkeys(SPENDING_COLUMNS)
        return row

    def _find_warnings(self, budget: Budget, row: dict[str, Any]) -> Iterator[Finding]:
        def format_amount(key: str) -> str:
            if budget.unit == "money":
                return money(row[key], self._settings.currency)
            return f"{number(row[key])} {_UNIT_NAMES[budget.unit]}"

        holder = row["team"] or row["department"]
        name = row["name"] if holder in (None, row["name"]) else f"{row['name']} ({holder})"
        if passed := [threshold for threshold in budget.thresholds if row["spent_ratio"] >= threshold]:
            severity: Severity = "error" if row["status"] == "over" else "warning"
            spent, limit = format_amount("spent"), format_amount("budget")
            message = f"{name} has spent {spent} of {limit}, and so has reached {percent(max(passed))}."
            remedy = "`gpuledger waste` shows what can be cut without loss."
            yield Finding("budget_threshold", severity, f"{name} at {percent(max(passed))}", message, remedy)
        if row["status"] == "at_risk":
            message = f"At {format_amount('burn_per_day')} a day, {name} runs out on {row['runs_out']}."
            yield Finding("budget_at_risk", "warning", name, message, f"The forecast is {format_amount('forecast')}.")


def _find_unknown_amounts(standings: Sequence[Standing]) -> Iterator[Finding]:
    """Yields warnings about the usage that is missing from the budgets' spending."""

    def unknown_in(unit: str) -> list[PricedUsage]:
        own = [one for one in standings if one.budget.unit == unit and one.unknown]
        # Budgets with different keys have the same hours in different groups, which must not be added together.
        keys = [sorted(one.budget.match) for one in own]
        fewest = min(keys, key=len, default=None)
        alike = (one for one, own_keys in zip(own, keys, strict=True) if own_keys == fewest)
        return list({id(usage): usage for one in alike for usage in one.unknown}.values())

    findings = [
        *usage_findings.unpriced_usage(unknown_in("money")),
        *usage_findings.unknown_service_units(unknown_in("service_units"), "warning"),
    ]
    yield from {finding.code: finding for finding in findings}.values()
