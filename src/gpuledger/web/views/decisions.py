"""The calls by which an admin changes the books. Each is logged under the caller's name."""

from decimal import Decimal
from typing import Any

from gpuledger.api.arguments import Where
from gpuledger.api.confirmations import Confirmations
from gpuledger.api.queries.catalog import ReassignmentsQuery
from gpuledger.core.actor import acting_as
from gpuledger.core.period import Period
from gpuledger.model.results.reassignments import Reassignment, ReassignResult
from gpuledger.model.results.receipts import Receipt
from gpuledger.model.results.reconciliation import Acceptance
from gpuledger.model.results.service import NotFound, Token
from gpuledger.model.results.statements import Closing, Credit
from gpuledger.model.results.waste import WasteAcceptance
from gpuledger.web.views.base import ViewsBase


class DecisionViews(ViewsBase):
    def confirmations(self) -> Confirmations:
        """Returns the means to preview and post any decision, under the caller's name."""
        self._require_admin()
        return Confirmations(self._served.ledger, self.caller.name)

    def receipt(self, key: str) -> Receipt:
        """Returns the receipt of a decision that the caller confirmed. An admin may see anyone's."""
        receipt = Confirmations(self._served.ledger, self.caller.name).find_receipt(key)
        if not receipt or not (self.caller.may_change or receipt.user == self.caller.name):
            raise NotFound("There is no such receipt.")
        return receipt

    def tokens(self) -> list[Token]:
        self._require_admin()
        return self._served.ledger.tokens()

    def reassignments(self) -> list[Reassignment]:
        self.require_fleet("The list of reassignments")
        return self._answers.ask_catalog(ReassignmentsQuery())

    def close(
        self,
        month: str,
        *,
        dry_run: bool = False,
        force: str | None = None,
        accept_repricing: bool = False,
        mail: bool = False,
    ) -> Closing:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.close(
                month, dry_run=dry_run, force=force, accept_repricing=accept_repricing, mail=mail
            )

    def credit(
        self,
        team: str,
        amount: str | Decimal,
        *,
        reason: str,
        month: str | None = None,
        debit: bool = False,
        reference: str | None = None,
        where: Where = (),
    ) -> Credit:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.credit(
                team, amount, reason=reason, month=month, debit=debit, reference=reference, where=where
            )

    def reassign(self, workload: str, period: Period | None, **asked: Any) -> ReassignResult:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.reassign(workload, period, **asked)

    def undo_reassignment(self, reassignment_id: int, *, reason: str, dry_run: bool = False) -> ReassignResult:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.undo_reassignment(reassignment_id, reason=reason, dry_run=dry_run)

    def accept_breaks(self, ids: list[str], *, reason: str) -> list[Acceptance]:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.accept_breaks(ids, reason=reason)

    def withdraw_acceptance(self, acceptance_id: str, *, reason: str) -> Acceptance:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.withdraw_acceptance(acceptance_id, reason=reason)

    def accept_waste(self, ids: list[str], period: Period, *, until: str, reason: str) -> list[WasteAcceptance]:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.accept_waste(ids, self._period(period), until=until, reason=reason)

    def withdraw_waste_acceptance(self, finding_id: str, *, reason: str) -> WasteAcceptance:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.withdraw_waste_acceptance(finding_id, reason=reason)
