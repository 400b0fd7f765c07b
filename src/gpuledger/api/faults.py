"""The calls of `Ledger` about hardware faults, and the credits that they call for."""

from collections.abc import Iterable

from gpuledger.api.base import LedgerBase
from gpuledger.billing.pricing.keys import split_list
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.books.corrections.fault_credits import propose_credits
from gpuledger.books.corrections.faults import node_history
from gpuledger.core.period import Period
from gpuledger.model.results.faults import NodeEvent, ProposedCredits
from gpuledger.model.results.statements import Credit


class Faults(LedgerBase):
    def node_history(self, node: str | None = None, *, cluster: str | None = None) -> list[NodeEvent]:
        """Returns the verdicts and XID errors of one node or of all, newest first."""
        max_gap_ms = self._settings.telemetry.max_gap_ms
        with self._metered() as snapshot:
            return node_history(snapshot, node, cluster, max_gap_ms)

    def proposed_credits(self, period: Period | None = None) -> ProposedCredits:
        """Returns what tenants were charged for a card after a fatal XID, or for a node after a failed verdict."""
        pricing, interval = self._pricing(), self._interval(period)
        with self._metered(interval) as snapshot:
            return propose_credits(Biller(snapshot, pricing), interval)

    def accept_credits(self, ids: str | Iterable[str], period: Period | None = None) -> list[Credit]:
        """Credits what is due of the proposals with these ids, or of "all" in the period. A repeat adds nothing."""
        from gpuledger.certification.evidence import accept_credits

        pricing, interval = self._pricing(), self._interval(period)
        with self._writing(interval) as transaction:
            return accept_credits(transaction, pricing, interval, split_list(ids))
