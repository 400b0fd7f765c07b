"""Sets spending against budgets. As in a report, late data counts in the month in which the GPUs were used."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import cache
from glob import has_magic
from itertools import accumulate
from typing import Any, cast
from zoneinfo import ZoneInfo

from gpuledger.analysis.usage import findings as usage_findings
from gpuledger.analysis.usage.usage import not_ingested
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import round_minor_units, round_to_money
from gpuledger.billing.rules.rules import matches
from gpuledger.books.bill import Bill
from gpuledger.core import times
from gpuledger.core.findings import Finding, Severity
from gpuledger.core.formatting import money, number, percent
from gpuledger.core.money import minor_digits
from gpuledger.core.times import DAY_MS, HOUR_MS, HOUR_US, Interval
from gpuledger.model.results.rows import BudgetRow
from gpuledger.model.results.usage import BudgetReport
from gpuledger.model.settings.schema import Budget

_BURN_DAYS = 7
BUDGET_COLUMNS = (
    *("name", "team", "unit", "from", "until", "budget", "spent", "balance", "spent_ratio"),
    *("burn_per_day", "forecast", "runs_out", "status"),
)
# A day of samples ends with its last scrape, a little short of the day.
_LEAST_HISTORY_MS = DAY_MS - HOUR_MS
# An amount is in GPU-hours, or in the currency's minor unit. Whole units stay integers, which are far quicker.
Amount = Fraction | int
Daily = dict[date, Amount]


@dataclass(frozen=True)
class _Burn:
    """The spending against one budget: so far, for each day lately, and as forecast for the budget's end."""

    limit: Fraction
    spent: Amount
    per_day: Fraction | None
    forecast: Amount | None
    runs_out: date | None
    daily: Daily


def budget_interval(budget: Budget, month: str, zone: ZoneInfo) -> Interval | None:
    """Returns the time that a budget covers as of a month, or None if it is not in force in that month."""
    whole = times.month_interval(times.first_day(month), zone)
    dates = times.dates_interval(budget.start, budget.until, zone)
    if not times.overlap_ms(whole, dates):
        return None
    return dates if budget.per == "period" else (max(whole[0], dates[0]), min(whole[1], dates[1]))


class Budgets:
    """The budgets that are in force in one month, with the spending against each."""

    def __init__(self, biller: Biller, month: str) -> None:
        self._biller, self._month, self._settings = biller, month, biller.pricing.settings
        self._bill = cache(lambda own: Bill(biller, own, daily=True))
        self._usage = cache(lambda during, keys: list(biller.lines(during, keys)))
        self._spent_by_case: dict[object, dict[str, Daily]] = {}
        self._spending: dict[int, Mapping[str | None, Daily]] = {}
        self._in_force = [(one, budget_interval(one, month, self._settings.zone)) for one in self._settings.budget]
        self._all_credits = biller.snapshot.records.credits()
        self._unpriced_in = cache(lambda own: {id(one): one for one in self._bill(own).chargeable if one.lacks_rate})
        self._digits = minor_digits(self._settings.currency)
        self._ingested = biller.snapshot.catalog.ingested()
        self._end_ms = times.month_interval(times.first_day(month), self._settings.zone)[1]
        # Time that has not been ingested yet is still to be forecast, and is not time in which nothing was spent.
        self._known_ms = min(biller.pricing.now_ms, self._ingested[-1][1] if self._ingested else 0, self._end_ms)
        self._unpriced: dict[int, PricedUsage] = {}

    def report(self, team: str | None = None) -> BudgetReport:
        """Returns the budget report. With `team`, the report holds nothing of any other team or of the fleet."""
        rows, findings = [], list[Finding]()
        for position, (budget, during) in enumerate(self._in_force, 1):
            if not during:
                continue
            for own, daily in self._by_team(budget, during).items():
                if team not in (None, own):
                    continue
                name = budget.name or own or ("fleet" if not budget.match else f"budget[{position}]")
                row = self._make_row(budget, name, own, during, self._compute_burn(budget, own, during, daily))
                if daily or self._is_known(budget, own, during):
                    findings += self._find_warnings(budget, row)
                else:
                    row |= dict.fromkeys(BUDGET_COLUMNS[BUDGET_COLUMNS.index("spent") :])
                rows.append(row)
        if not rows:
            message = f"No budget{f' of {team}' if team else ''} is in force in {self._month}."
            findings.append(Finding("no_budget", "info", "budget", message, "Add a [[budget]] to the settings."))
        findings += usage_findings.unpriced_usage(
            [usage for usage in self._unpriced.values() if team in (None, usage.team)]
        )
        if rows:
            start_ms = times.midnight_ms(min(row["from"] for row in rows), self._settings.zone)
            so_far = start_ms, min(self._end_ms, self._biller.pricing.now_ms)
            findings += not_ingested(self._biller.snapshot, self._biller.pricing, so_far)
        return BudgetReport(
            month=self._month, currency=self._settings.currency, rows=cast(list[BudgetRow], rows), findings=findings
        )

    def _is_known(self, budget: Budget, team: str | None, during: Interval) -> bool:
        """Tells whether an absence of spending means that nothing was spent, and not that data or a rate is missing."""
        unpriced = budget.amount and any(team in (None, usage.team) for usage in self._unpriced.values())
        return bool(times.within([during], self._ingested)) and not unpriced

    def _by_team(self, budget: Budget, during: Interval) -> Mapping[str | None, Daily]:
        """Returns a budget's daily spending by team. It is summed once, however many reports are asked for."""
        if id(budget) not in self._spending:
            self._spending[id(budget)] = self._sum_by_team(budget, during)
        return self._spending[id(budget)]

    def _sum_by_team(self, budget: Budget, during: Interval) -> Mapping[str | None, Daily]:
        zone, spending = self._settings.zone, dict[str | None, Daily]()
        first, until = (times.local_date(edge, zone) for edge in during)
        if not budget.team or not has_magic(budget.team):
            spending[budget.team] = {}
        end_ms = min(during[1], self._end_ms)
        for start_ms, _ in times.months_over(max(during[0], times.EARLIEST_MS), end_ms, zone):
            by_team = self._spent(budget, times.month_name(times.local_date(start_ms, zone)))
            is_one = budget.team and not has_magic(budget.team)
            for team in by_team.keys() & {budget.team} if is_one else by_team:
                if team == budget.team or fnmatchcase(team, budget.team or "*"):
                    for day, amount in by_team[team].items():
                        if first <= day < until:
                            daily = spending.setdefault(budget.team and team, {})
                            daily[day] = daily.get(day, 0) + amount
        return dict(sorted(spending.items(), key=lambda item: item[0] or ""))

    def _spent(self, budget: Budget, month: str) -> dict[str, Daily]:
        """Returns a month's daily spending by team. Budgets that differ only in their team share one result."""
        case = month, budget.amount is None, repr(budget.match)
        if case not in self._spent_by_case:
            found = self._spent_by_case[case] = {}
            for team, day, amount in self._amounts(budget, month):
                daily = found.setdefault(team, {})
                daily[day] = daily.get(day, 0) + amount
        return self._spent_by_case[case]

    def _amounts(self, budget: Budget, month: str) -> Iterator[tuple[str, date, Amount]]:
        """Yields the team, day and amount of all that counts against the budget in a month."""
        bill = self._bill(month)
        usages = bill.chargeable if budget.amount is None else []
        if budget.match:
            usages = self._usage(bill.interval, ("day", *budget.match))
            usages = [usage for usage in usages if usage.team and matches(budget.match, usage.values.get)]
        if budget.amount is None:
            return (
                (usage.team or "", usage.day, Fraction(usage.billed_us, HOUR_US))
                for usage in usages
                if not usage.is_refunded
            )
        self._unpriced |= self._unpriced_in(month)
        return (
            ((usage.team or "", usage.day, usage.cost or 0) for usage in usages) if budget.match else self._billed(bill)
        )

    def _billed(self, bill: Bill) -> Iterator[tuple[str, date, Amount]]:
        """Yields the bill's amounts by team and day. An amount with no day is spread over the days that have usage."""
        scale, teams = 10**self._digits, {line.id: line.team for line in bill.lines}
        for own in bill.days:
            numerator, denominator = own.amount.as_integer_ratio()
            yield teams[own.line], own.day, numerator * scale // denominator
        days = sorted({day.day for day in bill.days}) or [bill.first_day]
        undated = [(line.team, line.amount) for line in bill.lines if line.billed_gpu_hours is None]
        for team, amount in undated:
            yield from ((team, day, Fraction(amount) * scale / len(days)) for day in days)

    def _sum_credits(self, budget: Budget, team: str | None, during: Interval) -> Fraction:
        """Returns the sum of the credits, each by the part of its month that the budget covers.

        Credits count as spending at once, and are left out of the burn rate.
        """
        zone, total = self._settings.zone, Fraction()
        for credit in self._all_credits if budget.amount and not budget.match else ():
            month = credit.corrects or credit.month
            whole = times.month_interval(times.first_day(month), zone)
            if month <= self._month and team in (None, credit.team):
                part = Fraction(times.overlap_ms(during, whole), whole[1] - whole[0])
                total += Fraction(credit.amount) * 10**self._digits * part
        return total

    def _compute_burn(self, budget: Budget, team: str | None, during: Interval, daily: Daily) -> _Burn:
        zone = self._settings.zone
        limit = Fraction(budget.amount) * 10**self._digits if budget.amount else Fraction(budget.gpu_hours or 0)
        spent, runs_out = self._sum_credits(budget, team, during), None
        left, used = limit - spent, sum(daily.values())
        for day, so_far in zip(sorted(daily), accumulate(daily[day] for day in sorted(daily)), strict=True):
            runs_out = (runs_out or day) if so_far * left.denominator >= left.numerator else None
        spent += used
        known_ms = max(during[0], min(self._known_ms, during[1]))
        since_ms = max(during[0], times.midnight_ms(times.local_date(known_ms, zone) - timedelta(_BURN_DAYS), zone))
        seen_ms = sum(times.overlap_ms((since_ms, known_ms), piece) for piece in self._ingested)
        since = times.local_date(since_ms, zone)
        recent = Fraction(sum(amount for day, amount in daily.items() if day >= since))
        per_day = max(recent, Fraction()) * DAY_MS / seen_ms if seen_ms >= _LEAST_HISTORY_MS else None
        left_days = Fraction(during[1] - known_ms, DAY_MS)
        if self._biller.pricing.now_ms >= during[1] and self._end_ms >= during[1]:
            return _Burn(limit, spent, per_day, spent, runs_out, daily)
        if per_day and not runs_out and (days := (limit - spent) / per_day) < left_days:
            runs_out = times.local_date(known_ms + int(days * DAY_MS), zone)
        return _Burn(limit, spent, per_day, None if per_day is None else spent + per_day * left_days, runs_out, daily)

    def _make_row(self, budget: Budget, name: str, team: str | None, during: Interval, burn: _Burn) -> dict[str, Any]:
        def to_row_value(value: Amount | None) -> Decimal | float | None:
            if value is None:
                return None
            return round_to_money(value, self._digits) if budget.amount else round(float(value), 6)

        at_risk = burn.forecast is not None and burn.forecast > burn.limit
        rounded_spent = round_minor_units(burn.spent) if budget.amount else burn.spent
        return {
            "name": name,
            "team": team,
            "unit": "money" if budget.amount else "gpu_hours",
            "from": times.local_date(during[0], self._settings.zone),
            "until": times.local_date(during[1], self._settings.zone),
            "budget": to_row_value(burn.limit),
            "spent": to_row_value(burn.spent),
            "balance": to_row_value(burn.limit - rounded_spent),
            "spent_ratio": round(float(burn.spent / burn.limit), 6),
            "burn_per_day": to_row_value(burn.per_day),
            "forecast": to_row_value(burn.forecast),
            "runs_out": burn.runs_out,
            "status": "over" if burn.spent > burn.limit else "at_risk" if at_risk else "ok",
            "days": [{"day": day, "spent": to_row_value(amount)} for day, amount in sorted(burn.daily.items())],
        }

    def _find_warnings(self, budget: Budget, row: dict[str, Any]) -> Iterator[Finding]:
        def format_amount(key: str) -> str:
            return money(row[key], self._settings.currency) if budget.amount else f"{number(row[key])} GPU-hours"

        name = row["name"] if row["team"] in (None, row["name"]) else f"{row['name']} ({row['team']})"
        if passed := [threshold for threshold in budget.thresholds if row["spent_ratio"] >= threshold]:
            severity: Severity = "error" if row["status"] == "over" else "warning"
            spent, limit = format_amount("spent"), format_amount("budget")
            message = f"{name} has spent {spent} of {limit}, and so has reached {percent(max(passed))}."
            remedy = "`gpuledger waste` shows what can be cut without loss."
            yield Finding("budget_threshold", severity, f"{name} at {percent(max(passed))}", message, remedy)
        if row["status"] == "at_risk":
            message = f"At {format_amount('burn_per_day')} a day, {name} runs out on {row['runs_out']}."
            yield Finding("budget_at_risk", "warning", name, message, f"The forecast is {format_amount('forecast')}.")
