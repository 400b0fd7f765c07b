"""The queries about what policies would do, and what they have done."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from gpuledger.actions import registry
from gpuledger.actions.requests import case_with_id, describe_case
from gpuledger.actions.surveys import Surveyor
from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.context import Query, QueryContext
from gpuledger.core import period as periods
from gpuledger.core.period import Period
from gpuledger.core.times import Interval
from gpuledger.ledger import cases
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.actions import ACTION_KEYS, Action, ActionLog, ActionRound, CaseRecord

Row = TypeVar("Row", Action, CaseRecord)


@dataclass(frozen=True)
class ActionsQuery(Query[ActionRound]):
    """What a round would do now. A team sees its own subjects, and none of the findings, which are about the fleet."""

    honours_teams = True
    where: Conditions

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        with context.snapshots.open_as_stored() as snapshot:
            return Surveyor(context.settings, registry.KINDS).usage_needed(cases.open_cases(snapshot), context.now_ms)

    def answer(self, snapshot: Snapshot, context: QueryContext) -> ActionRound:
        result = Surveyor(context.settings, registry.KINDS).preview(context.fleet_biller(snapshot, context.pricing()))
        findings = result.findings if context.teams is None else []
        return replace(result, actions=_keep(result.actions, self.where, context), findings=findings)


@dataclass(frozen=True)
class ActionLogQuery(Query[ActionLog]):
    """The cases that have a step in a period, or one case by its id."""

    honours_teams = True
    period: Period | None
    where: Conditions
    case_id: str | None

    def answer(self, snapshot: Snapshot, context: QueryContext) -> ActionLog:
        found = [case_with_id(snapshot, self.case_id, context.teams)] if self.case_id else cases.all_cases(snapshot)
        if self.period:
            start_ms, end_ms = periods.resolve(self.period, context.settings.zone, context.now_ms)
            found = [case for case in found if any(start_ms <= step.at_ms < end_ms for step in case.steps)]
        return ActionLog(actions=_keep(map(describe_case, found), self.where, context))


def _keep(rows: Iterable[Row], where: Conditions, context: QueryContext) -> list[Row]:
    admits = where.to_filter().admits
    own = (row for row in rows if context.includes_team(row.team))
    return [row for row in own if admits({key: getattr(row, key) for key in ACTION_KEYS})]
