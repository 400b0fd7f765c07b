"""The query about tokens and what they cost."""

from dataclasses import dataclass

from gpuledger.analysis.inference.counters import list_namespaces
from gpuledger.analysis.inference.report import InferenceLayout, build_inference_report
from gpuledger.api.queries.context import PeriodQuery, QueryContext
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.inference import InferenceReport


@dataclass(frozen=True)
class InferenceQuery(PeriodQuery[InferenceReport]):
    """The tokens that models served, and their cost. A team sees its own models and its own calls."""

    honours_teams = True
    layout: InferenceLayout

    def answer(self, snapshot: Snapshot, context: QueryContext) -> InferenceReport:
        during, units = context.interval(self.period), {"hour", "day"} & {*self.layout.keys}
        if units and context.service:
            rows = {"namespace": list_namespaces(snapshot, context.settings, during)}
            context.require_few_groups(snapshot, during, ["workload", *units], rows)
        # A call's price follows from the cost of another team's pods, so the whole fleet is priced.
        biller = context.fleet_biller(snapshot, context.pricing())
        return build_inference_report(biller, during, self.layout, context.teams)
