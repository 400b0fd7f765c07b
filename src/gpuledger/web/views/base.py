"""What all views share: the caller, its scope, the cache and the default period."""

import sys
from collections.abc import Callable
from copy import copy
from datetime import date
from typing import Any, Self, TypeVar

from gpuledger.analysis.usage.team_scope import Teams
from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.catalog import ExtentQuery, Features, FeaturesQuery, MonthsQuery
from gpuledger.api.queries.usage import (
    NO_TEAM,
)
from gpuledger.api.queries.workloads import FindWorkloadQuery
from gpuledger.api.served_ledger import RequestState
from gpuledger.core import times
from gpuledger.core.errors import InputError
from gpuledger.core.period import AllData, Period
from gpuledger.core.result_cache import CachedResult
from gpuledger.core.times import Interval
from gpuledger.model.results.service import MonthStatus, NotFound
from gpuledger.web import limits
from gpuledger.web.answers import Answers
from gpuledger.web.auth.access import Caller
from gpuledger.web.errors import Forbidden
from gpuledger.web.scope import Scope
from gpuledger.web.state import AppState

T = TypeVar("T")
# The limit of a list that is wanted whole, as a download is.
ALL_ROWS = sys.maxsize


class ViewsBase:
    """One request's caller, with the means to ask on its behalf."""

    def __init__(self, app_state: AppState, state: RequestState, caller: Caller, *, fresh: bool = False) -> None:
        """With `fresh`, no answer from before the newest ingest will do."""
        self.caller, self._app_state, self._served = caller, app_state, app_state.served
        self._answers = Answers(self._served, app_state.cache, state, caller.name, fresh)
        self._scopes = Scope(caller, self._answers)
        settings = self._served.settings
        self._zone, self.timezone, self.currency = settings.zone, settings.timezone, settings.currency
        self.this_month = self.month_at(self._served.now_ms())

    @property
    def is_stale(self) -> bool:
        """Whether any answer so far was from before the newest ingest or the newest settings."""
        return self._answers.is_stale

    def personal(self) -> Self:
        """Returns the views of the caller's own workloads, whichever teams pay for them."""
        if not self.caller.user:
            raise Forbidden("This sign-in is not one person's, so it has no workloads of its own.")
        own = copy(self)
        own.caller = Caller(self.caller.name, "user", (), self.caller.via, user=self.caller.user)
        own._scopes = Scope(own.caller, self._answers)
        return own

    def of_workload(self, name: str, cluster: str | None) -> Self:
        """Returns these views, or the personal ones if the caller ran the workload for a team that it may not see."""
        if self.caller.role == "team" and self.caller.user:
            try:
                self._answers.ask(self._find(name, cluster), self._scopes.workload_teams())
            except NotFound:
                return self.personal()
        return self

    def if_ready(self, ask: Callable[[], T]) -> T | None:
        """Returns a section of a page, or None if a large ledger cannot give it in good time."""
        return self._answers.if_ready(ask)

    @property
    def default_period(self) -> Period:
        """The newest month with an hour of data. The last reading of a month can reach a little into the next."""
        data, last_ms = self._answers.ask_catalog(ExtentQuery()).data, self._served.now_ms()
        if data:
            last_ms = min(max(data[1] - times.HOUR_MS, data[0]), last_ms)
        return Period(month=self.month_at(last_ms))

    @property
    def whole_period(self) -> Period:
        """The period of all that was ingested, which a command takes when it is given none."""
        days = self.last_days(None)
        return AllData(start=days.start, end=days.end)

    def last_days(self, days: int | None) -> Period:
        """Returns the last days of the ledger's data, or with None all of it."""
        start_ms, end_ms = self._answers.ask_catalog(ExtentQuery()).whole_hours
        start_ms = max(start_ms, times.hour_start_ms(end_ms - days * times.DAY_MS, self._zone)) if days else start_ms
        return Period(start=times.to_datetime(start_ms), end=times.to_datetime(end_ms))

    def interval(self, period: Period | None) -> Interval:
        return self._served.interval(self._period(period))

    def month_at(self, at_ms: int) -> str:
        return times.month_name(times.local_date(at_ms, self._zone))

    def name_period(self, during: Interval) -> str:
        """Returns a period as a file's name has it: a month, or else its first and its last day."""
        first, last = (times.local_date(at_ms, self._zone) for at_ms in (during[0], during[1] - 1))
        if during == times.month_interval(first.replace(day=1), self._zone):
            return times.month_name(first)
        return str(first) if first == last else f"{first}-to-{last}"

    def name_teams(self, team: str | None) -> str:
        """Returns whose figures a file holds: the chosen team's, the caller's own, or the fleet's."""
        if self.caller.role == "user":
            return self.caller.user or ""
        return team or "-".join((*self.caller.departments, *self.caller.teams)) or "fleet"

    def months(self) -> list[MonthStatus]:
        return self._answers.ask_catalog(MonthsQuery())

    def month_to_close(self) -> str | None:
        """Returns the oldest month of the books that has ended and is still open."""
        first = times.month_name(self._served.settings.books_start or date.min)
        still_open = (one.month for one in self.months() if one.status == "open")
        return min((month for month in still_open if first <= month < self.this_month), default=None)

    def features(self) -> Features:
        return self._answers.ask_catalog(FeaturesQuery())

    def sees_whole_month(self, team: str, month: str) -> bool:
        """Tells whether the caller may see all that a team used in a month, which is not so if the team moved."""
        return not self._scopes.moved_teams(team, self._month(month))

    def require_fleet(self, what: str) -> None:
        if not self.caller.sees_fleet:
            raise Forbidden(f"{what} is about the whole fleet, and needs an admin's or finance's sign-in.")

    def _require_admin(self) -> None:
        if not self.caller.may_change:
            raise Forbidden("Only a signed-in admin can change the books. `gpuledger token create --admin` makes one.")
        if self._app_state.settings_error:
            raise InputError("The settings file has mistakes, so the books cannot be changed. Data health lists them.")

    def _scope(self, team: str | None, during: Interval | None = None) -> Teams:
        """Returns the teams of which all in an interval may be shown, or None for the whole fleet."""
        return self._scopes.whole_teams(team, during)

    def _filtered_scope(self, team: str | None, period: Period, where: Conditions) -> tuple[Teams, Conditions]:
        """Returns the teams and the conditions that together hold a query to what the caller may see."""
        return self._scopes.filtered_teams(team, self._served.interval(period)), self._scopes.limit(where)

    def _find(self, name: str, cluster: str | None) -> FindWorkloadQuery:
        return FindWorkloadQuery(name, cluster, self.caller.reach)

    def _month(self, month: str) -> Interval:
        return times.month_interval(times.first_day(month), self._zone)

    def _period(self, period: Period | None) -> Period:
        """Returns the period, or the default one, after checking its length."""
        start_ms, end_ms = self._served.interval(period := period or self.default_period)
        if (days := (end_ms - start_ms) // times.DAY_MS) > limits.PERIOD_DAYS:
            raise InputError(f"The period has {days:,} days. Give one of at most {limits.PERIOD_DAYS:,}.")
        return period


def take_page(rows: list[T], limit: int | None, offset: int) -> tuple[list[T], int]:
    """Returns one page of the rows, and how many rows come after it."""
    limit = limits.PAGE_ROWS if limit is None else limit
    if offset < 0 or not (1 <= limit <= limits.PAGE_ROWS or limit == ALL_ROWS):
        raise InputError(f"`limit` is from 1 to {limits.PAGE_ROWS:,}, and `offset` from 0.")
    return rows[offset : offset + limit], max(len(rows) - offset - limit, 0)


def part_name(each: CachedResult, teams: frozenset[str]) -> str:
    """Returns the name of the part that holds the answer for the one team in `teams`."""
    return min(teams) if min(teams) in each.parts else NO_TEAM


def parts_of(each: CachedResult, teams: frozenset[str]) -> list[Any]:
    return [each.value(team) for team in sorted(teams) if team in each.parts]
