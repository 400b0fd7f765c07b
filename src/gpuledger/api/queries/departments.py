"""Queries about departments: the tree, who was in one, and a department's statement."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.context import PeriodQuery, Query, QueryContext
from gpuledger.api.queries.usage import ReportQuery
from gpuledger.billing.pricing.reader import UsageReader
from gpuledger.billing.pricing.token_hours import has_tokens
from gpuledger.books.departments.tree import TREE_KEYS, tree_of_report
from gpuledger.core import times
from gpuledger.core.globs import globs_in, is_literal
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.departments import Reach
from gpuledger.model.results.departments import DepartmentTree
from gpuledger.model.settings.schema import Settings


@dataclass(frozen=True)
class DepartmentTreeQuery(PeriodQuery[DepartmentTree]):
    """A period's usage and cost, added up at every level of the tree."""

    honours_teams = True
    where: Conditions

    def answer(self, snapshot: Snapshot, context: QueryContext) -> DepartmentTree:
        return tree_of_report(ReportQuery(self.period, TREE_KEYS, self.where).answer(snapshot, context))


class Members(NamedTuple):
    """Who was within a reach during some time."""

    ever: frozenset[str]
    """The teams that were within it at any time."""
    always: frozenset[str]
    """Those of them that used nothing while they were outside it."""
    departments: frozenset[str]
    """The departments that were within it all the time."""


@dataclass(frozen=True)
class MembersQuery(Query[Members]):
    """The teams and departments that were within a reach during an interval of whole hours."""

    reach: Reach
    during: Interval

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        return [self.during]

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Members:
        reach, pricing = self.reach, context.pricing("held")
        if reach.user:
            # A user is a part of each team that paid for the user's work, and never the whole of one.
            lines = UsageReader(snapshot, pricing, self.during, ["team", "user"]).read()
            payers = frozenset(line.team for line in lines if line.team and line.values["user"] == reach.user)
            return Members(payers, frozenset(), frozenset())
        tree = pricing.payers(snapshot).departments
        first, last = (times.local_date(at_ms, context.settings.zone) for at_ms in (self.during[0], self.during[1] - 1))
        days = tree.days_to_try(first, last)
        named = _teams_named_in(context.settings)
        inside = {team for team in named for day in days if reach.includes(team, tree.path_of(team, day))}
        outside: set[str] = set()
        charges = context.fleet_biller(snapshot, pricing).charges(self.during, ["team"])
        for usage in (*charges.held, *charges.unused):
            (inside if reach.includes(usage.team, usage.booking.department_path) else outside).add(usage.team or "")
        if has_tokens(snapshot, self.during):
            # A team needs no GPU to call a model, so any day outside the reach may have had its calls.
            outside |= {team for team in inside for day in days if not reach.includes(team, tree.path_of(team, day))}
        departments = (
            name
            for name in tree.names_on(last)
            if all(reach.departments.intersection(tree.levels_above(name, day)) for day in days)
        )
        return Members(reach.teams | inside, reach.teams | (inside - outside), frozenset(departments))


def month_and_the_one_before(month: str, settings: Settings) -> Interval:
    before, own = (times.month_interval(times.first_day(times.month_after(month, n)), settings.zone) for n in (-1, 0))
    return before[0], own[1]


def _teams_named_in(settings: Settings) -> set[str]:
    listed = (glob for entry in settings.department for glob in globs_in(entry.teams) if is_literal(glob))
    return {*listed, *(rule.name for rule in settings.team if rule.name)}
