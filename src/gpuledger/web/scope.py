"""Works out which teams a caller may be shown. Only web/views.py calls this.

A caller with departments may see a team's usage only for the time in which the team was under one of them. Answers that
can be filtered are cut to that time. Any other answer is given only for a team that used nothing elsewhere.
"""

import dataclasses

from gpuledger.analysis.usage.team_scope import Teams
from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.catalog import ExtentQuery
from gpuledger.api.queries.departments import Members, MembersQuery
from gpuledger.core.times import Interval
from gpuledger.model.results.service import NotFound
from gpuledger.web.access import Caller
from gpuledger.web.answers import Answers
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

    def filtered_teams(self, team: str | None, during: Interval | None) -> Teams:
        """Returns the teams for a query that also keeps to the caller's reach, or None for the whole fleet."""
        if self._caller.sees_fleet:
            return None if team is None else frozenset([team])
        own = self.members(during).ever
        if team is not None and team not in own:
            raise NotFound("You are in no team of that name.")
        return own if team is None else frozenset([team])

    def limit(self, where: Conditions) -> Conditions:
        return dataclasses.replace(where, reach=self._caller.reach)
