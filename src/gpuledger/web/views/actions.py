"""The views of what policies do, and the calls that put an action off or undo it."""

from msgspec.structs import replace

from gpuledger.api.arguments import Where, parse_where
from gpuledger.api.confirmations import Confirmations
from gpuledger.api.queries.actions import ActionLogQuery, ActionsQuery
from gpuledger.api.queries.savings import DEFAULT_PERIOD, SavingsQuery
from gpuledger.core.actor import acting_as
from gpuledger.core.period import Period
from gpuledger.model.results.actions import ACTION_KEYS, ActionLog, ActionRound, CaseRecord
from gpuledger.model.results.savings import Savings
from gpuledger.model.results.service import NotFound
from gpuledger.web import redaction
from gpuledger.web.views.base import ViewsBase


class ActionViews(ViewsBase):
    def actions(self, where: Where) -> ActionRound:
        """Neither this answer nor the log is cached, since cases change while the usage stays the same."""
        return self._served.ask(ActionsQuery(parse_where(where, ACTION_KEYS)), self._scope(None))

    def action_log(self, period: Period | None, where: Where, case_id: str | None) -> ActionLog:
        return self._served.ask(ActionLogQuery(period, parse_where(where, ACTION_KEYS), case_id), self._scope(None))

    def savings(self, period: Period | None, where: Where) -> Savings:
        steps = sum(len(case.steps) for case in self.action_log(None, (), None).actions)
        query = SavingsQuery(self._period(period or DEFAULT_PERIOD), parse_where(where, ACTION_KEYS), steps=steps)
        savings = self._answers.ask(query, teams := self._scope(None), is_large=True)
        return savings if teams is None else replace(savings, findings=redaction.redact_findings(savings.findings))

    def snooze(self, case_id: str, length: str | None) -> CaseRecord:
        self._require_say_in(case_id)
        with acting_as(self.caller.name):
            return self._served.ledger.snooze(case_id, length)

    def confirmations_of_snooze(self, case_id: str) -> Confirmations:
        """Returns the means to preview and post a snooze of this case, which its own team may do too."""
        self._require_say_in(case_id)
        return Confirmations(self._served.ledger, self.caller.name)

    def undo_action(self, case_id: str, reason: str) -> CaseRecord:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.undo_action(case_id, reason=reason)

    def reset_breaker(self, reason: str) -> bool:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.reset_breaker(reason=reason)

    def _require_say_in(self, case_id: str) -> None:
        if self.caller.sees_fleet:
            self._require_admin()
        elif not (case_id and self.action_log(None, (), case_id).actions):
            raise NotFound("No case has that id.")
