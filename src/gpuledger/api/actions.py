"""The calls of `Ledger` that run policies, and that show, snooze and undo what they do."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

from gpuledger.api.arguments import Price, Where, parse_rate, parse_where
from gpuledger.api.base import LedgerBase
from gpuledger.api.schedule import PeriodicRun
from gpuledger.core.actor import acting_as
from gpuledger.core.errors import InputError
from gpuledger.core.period import Period
from gpuledger.core.times import parse_duration_ms
from gpuledger.model.results.actions import ACTION_KEYS, ActionLog, ActionRound, CaseRecord
from gpuledger.model.results.savings import Savings

if TYPE_CHECKING:
    from gpuledger.api import Ledger


class Acting(LedgerBase):
    def act(self, *, apply: bool = False, where: Where = ()) -> ActionRound:
        """Returns what the policies would do now. With `apply`, it reads the sources, and then does that."""
        from gpuledger.api.queries.actions import ActionsQuery

        if not apply:
            return self._ask(ActionsQuery(parse_where(where, ACTION_KEYS)))
        if where:
            raise InputError("A round that is applied covers all subjects. Leave the conditions out.")
        return PeriodicRun(cast("Ledger", self)).act_once()

    def action_log(self, period: Period | None = None, *, where: Where = (), case_id: str | None = None) -> ActionLog:
        """Returns each case that has a step in the period, with its evidence and how to undo its action."""
        from gpuledger.api.queries.actions import ActionLogQuery

        return self._ask(ActionLogQuery(period, parse_where(where, ACTION_KEYS), case_id))

    def savings(self, period: Period | None = None, *, where: Where = (), rate: Price | None = None) -> Savings:
        """Estimates what the policies saved, and what those that are not enforced would have, by default in 30 days."""
        from gpuledger.api.queries.savings import DEFAULT_PERIOD, SavingsQuery

        return self._ask(SavingsQuery(period or DEFAULT_PERIOD, parse_where(where, ACTION_KEYS), parse_rate(rate)))

    def snooze(self, case_id: str, length: str | None = None) -> CaseRecord:
        """Puts off the action of a warned case by a length such as "4h", within its policy's limit."""
        from gpuledger.actions import requests

        self._require_ledger()
        length_ms = parse_duration_ms(length or self._settings.actions.snooze_for)
        if length_ms <= 0:
            raise InputError("A snooze must have a length, such as 4h.")
        return requests.describe_case(requests.snooze(self._store, case_id, length_ms, self._clock.now_ms()))

    def undo_action(self, case_id: str, *, reason: str = "An admin asked for it.") -> CaseRecord:
        """Takes back what a policy did, and leaves alone what others have changed since. A repeat changes nothing."""
        from gpuledger.actions import registry, requests
        from gpuledger.actions.pulling import Levers
        from gpuledger.books.close import check_reason

        reason, folder = check_reason(reason), self._file.absolute().parent if self._file else Path()
        self._require_ledger()
        with registry.open_levers(self._store, self._settings, folder) as found:
            levers = Levers(self._store, found, self._clock.now_ms)
            return requests.describe_case(requests.undo(self._store, levers, case_id, reason))

    def reset_breaker(self, *, reason: str) -> bool:
        """Lets the policies go on, with the actions that tripped the breaker. Returns whether it had tripped."""
        from gpuledger.actions import requests
        from gpuledger.books.close import check_reason

        reason = check_reason(reason)
        self._require_ledger()
        return requests.reset_breaker(self._store, reason, self._clock.now_ms())

    def _case_of_link(self, key: str) -> CaseRecord:
        from gpuledger.actions import requests

        with self._store.read() as snapshot:
            return requests.describe_case(requests.case_of_link(snapshot, key))

    def _snooze_by_link(self, key: str) -> CaseRecord:
        with acting_as("the link in the warning"):
            return self.snooze(self._case_of_link(key).id)
