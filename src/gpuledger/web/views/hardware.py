"""The hardware's faults and repairs, and the credits that they call for. Tenants see none of these."""

from dataclasses import replace

from gpuledger.api.arguments import Where
from gpuledger.api.faults import parse_node_conditions
from gpuledger.api.queries.faults import FaultsQuery, ProposedCreditsQuery, ReliabilityQuery
from gpuledger.core.actor import acting_as
from gpuledger.core.period import Period
from gpuledger.core.times import MINUTE_MS
from gpuledger.model.results.certification import Certification
from gpuledger.model.results.faults import FAULT_KEYS, HealthReport, ProposedCredits, Repair
from gpuledger.model.results.reliability import RELIABILITY_KEYS, ReliabilityReport
from gpuledger.model.results.statements import Credit
from gpuledger.web.views.base import ViewsBase


class HardwareViews(ViewsBase):
    def faults(self, period: Period | None = None, *, where: Where = (), open_only: bool = False) -> HealthReport:
        """Returns each node's health at the end of the period, or with no period now."""
        self.require_fleet("The hardware's health")
        query = FaultsQuery(period and self._period(period), parse_node_conditions(where, FAULT_KEYS), open_only)
        return self._answers.ask(query if period else replace(query, minute=self._served.now_ms() // MINUTE_MS), None)

    def reliability(self, period: Period | None, *, where: Where = ()) -> ReliabilityReport:
        """Returns the report for the period, or with no period for all that was ingested."""
        self.require_fleet("The hardware's reliability")
        query = ReliabilityQuery(period and self._period(period), parse_node_conditions(where, RELIABILITY_KEYS))
        return self._answers.ask(query, None, is_large=True)

    def certifications(self) -> list[Certification]:
        """Returns the records of all runs, oldest first. They are not cached, since a run goes on between ingests."""
        self.require_fleet("The list of certifications")
        return self._served.ledger.certifications()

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
