"""Works out which teams a caller may be shown. Only `web.views` calls this.

A caller with departments may see a team's usage only for the time in which the team was under one of them. Answers that
can be filtered are cut to that time. Any other answer is given only for a team that used nothing elsewhere. In the
same way, a user may see only that user's own part of a team's usage, and so gets no answer about a whole team.
"""

import dataclasses
from collections.abc import Sequence
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from gpuledger.analysis.usage.team_scope import Teams
from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.catalog import ExtentQuery
from gpuledger.api.queries.departments import Members, MembersQuery
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.model.results.rows import BudgetRow
from gpuledger.model.results.service import NotFound
from gpuledger.model.results.usage import BudgetReport
from gpuledger.web.answers import Answers
from gpuledger.web.auth.access import ONLY_OWN_WORKLOADS, Caller
from gpuledger.web.errors import Forbidden


class Scope:
    """One caller's scope. Where `during` is None, the answer may be about any time in the ledger."""

    def __init__(self, caller: Caller, answers: Answers) -> None:
        self._caller, self._answers = caller, answers

    def members(self, during: Interval | None) -> Members:
        """Returns the teams and departments of a caller that does not see the whole fleet."""
        if not (reach := self._caller.reach):
            own = frozenset(self._caller.teams)
            return Members(own, own, frozenset())
        during = during or self._answers.ask_catalog(ExtentQuery()).whole_hours
        # An older answer could lack a team's latest usage in another department.
        return self._answers.ask_afresh(MembersQuery(reach, during))

    def whole_teams(self, team: str | None, during: Interval | None) -> Teams:
        """Returns the teams of which all may be shown, or None for the whole fleet."""
        if self._caller.role == "user":
            raise Forbidden(ONLY_OWN_WORKLOADS)
        chosen = self.filtered_teams(team, during)
        if chosen is None or not self._caller.reach:
            return chosen
        whole = chosen & self.members(during).always
        if team is not None and not whole:
            raise Forbidden(
                f"{team} was in your department for only a part of this period. Choose a period within that part. "
                "The usage report and the statement show your part of any period."
            )
        return whole

    def moved_teams(self, team: str | None, during: Interval) -> frozenset[str]:
        """Returns the teams of which the caller may see only a part of this interval."""
        chosen = self.filtered_teams(team, during)
        return chosen - self.members(during).always if chosen and self._caller.reach else frozenset()

    def whole_and_moved_teams(self, team: str | None, during: Interval) -> tuple[Teams, frozenset[str]]:
        """Returns the teams for an answer that cannot be cut, and those that it has to leave out."""
        moved = self.moved_teams(team, during)
        return frozenset() if team in moved else self.whole_teams(team, during), moved

    def filtered_teams(self, team: str | None, during: Interval | None) -> Teams:
        """Returns the teams for a query that also keeps to the caller's reach, or None for the whole fleet."""
        if self._caller.sees_fleet:
            return None if team is None else frozenset([team])
        own = self.members(during).ever
        # A department's team of another period has no usage within the reach, which is no error.
        if team is not None and team not in own and team not in self.members(None).ever:
            raise NotFound("You are in no team of that name.")
        return own if team is None else frozenset([team])

    def workload_teams(self) -> Teams:
        """Returns the teams among which a workload is looked up. A user's reach is enough by itself."""
        return None if self._caller.role == "user" else self.filtered_teams(None, None)

    def limit(self, where: Conditions) -> Conditions:
        return dataclasses.replace(where, reach=self._caller.reach)

    def keep_budgets(
        self, fleet: BudgetReport, of_teams: Sequence[BudgetReport], zone: ZoneInfo, with_departments: bool
    ) -> list[BudgetReport]:
        """Returns the budgets of the departments and teams that were within reach for all of a budget's time so far."""
        month_end_ms = times.month_interval(times.first_day(fleet.month), zone)[1]

        def members_for(row: BudgetRow) -> Members:
            start_ms, end_ms = times.dates_interval(row["from"], row["until"], zone)
            return self.members((max(start_ms, times.EARLIEST_MS), min(end_ms, month_end_ms)))

        parts = [part for part in of_teams if all(row["team"] in members_for(row).always for row in part.rows)]
        of_departments = (row for row in fleet.rows if with_departments and row["department"])
        rows = [row for row in of_departments if row["department"] in members_for(row).departments]
        return [replace(fleet, rows=rows, findings=[]), *parts] if rows else parts
