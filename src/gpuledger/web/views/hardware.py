"""The hardware's faults and repairs, and the credits that they call for. Tenants see none of these."""

from dataclasses import replace

from gpuledger.api.arguments import Where
from gpuledger.api.faults import make_faults_query
from gpuledger.api.queries.faults import ProposedCreditsQuery
from gpuledger.core.actor import acting_as
from gpuledger.core.period import Period
from gpuledger.core.times import MINUTE_MS
from gpuledger.model.results.faults import HealthReport, ProposedCredits, Repair
from gpuledger.model.results.statements import Credit
from gpuledger.web.views.base import ViewsBase


class HardwareViews(ViewsBase):
    def faults(self, period: Period | None = None, *, where: Where = (), open_only: bool = False) -> HealthReport:
        """Returns each node's health at the end of the period, or with no period now."""
        self.require_fleet("The hardware's health")
        query = make_faults_query(period and self._period(period), where, open_only)
        return self._answers.ask(query if period else replace(query, minute=self._served.now_ms() // MINUTE_MS), None)

    def proposed_credits(self, period: Period | None) -> ProposedCredits:
        self.require_fleet("The list of proposed credits")
        return self._answers.ask(ProposedCreditsQuery(self._period(period)), None, is_large=True)

    def accept_credits(self, ids: list[str], period: Period | None) -> list[Credit]:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.accept_credits(ids, self._period(period))

    def repair(
        self, nodes: str, *, note: str, gpu: str | None = None, cluster: str | None = None, at: str | None = None
    ) -> list[Repair]:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.repair(nodes, note=note, gpu=gpu, cluster=cluster, at=at)
