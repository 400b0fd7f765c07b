"""Queries about one workload, which is first looked up by its name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial

from msgspec import structs

from gpuledger.analysis.usage import timeline
from gpuledger.analysis.usage.job import FoundWorkload, build_job_report, find_job
from gpuledger.analysis.usage.team_scope import find_workload, is_visible, own_period
from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.context import Query, QueryContext, T
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.reader import UsageReader
from gpuledger.books.explain import lookup as explanation_lookup
from gpuledger.books.explain.explanation import build_explanation
from gpuledger.books.explain.samples import read_samples
from gpuledger.core import times
from gpuledger.core.period import Period
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.departments import Reach
from gpuledger.model.results.service import Timeline
from gpuledger.model.results.usage import Explanation, Job
from gpuledger.model.settings.schema import BillingModel


@dataclass(frozen=True)
class FindWorkloadQuery(Query[FoundWorkload]):
    """The workload that a name means, among those that the caller's teams paid for."""

    honours_teams = True
    name: str
    cluster: str | None
    reach: Reach | None = None

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        return []

    def answer(self, snapshot: Snapshot, context: QueryContext) -> FoundWorkload:
        shared = context.shared_results(snapshot)
        if shared is None and context.teams is None and not self.reach:
            # Only this search suggests similar names, which may be any team's.
            return find_job(snapshot, self.name, self.cluster)
        find = partial(
            find_workload, snapshot, context.pricing("held"), self.name, self.cluster, context.teams, self.reach
        )
        return find() if shared is None else shared.get((self, context.teams), find)


@dataclass(frozen=True)
class _WorkloadQuery(Query[T]):
    honours_teams = True
    workload: FindWorkloadQuery
    period: Period | None
    """None stands for the workload's whole life."""

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        if self.period:
            return [context.interval(self.period)]
        return [self._interval(context.ask(self.workload), context)]

    def _is_visible(self, usage: PricedUsage, context: QueryContext) -> bool:
        return is_visible(usage, context.teams, self.workload.reach)

    def _interval(self, found: FoundWorkload, context: QueryContext) -> Interval:
        """Returns the period, or else the whole hours of the workload's life, or else the hour now running."""
        if self.period:
            return context.interval(self.period)
        start_ms, end_ms = found.lifetime()
        if not end_ms:
            start_ms = end_ms = context.now_ms
        return times.hour_start_ms(start_ms, context.settings.zone), times.hour_end_ms(end_ms, context.settings.zone)


@dataclass(frozen=True)
class JobQuery(_WorkloadQuery[Job]):
    """What a workload held, how well it used that, and what it cost."""

    model: BillingModel | None = None
    rate: Decimal | None = None

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        from gpuledger.analysis.waste.context import with_short_margins

        return [with_short_margins(during, context.settings.waste) for during in super().usage_needed(context)]

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Job:
        from gpuledger.analysis.waste.report import WasteAnalysis
        from gpuledger.analysis.waste.scan import Focus

        found, pricing = self.workload.answer(snapshot, context), context.pricing(self.model, self.rate)
        during = context.interval(self.period) if self.period else None
        if context.teams is not None or self.workload.reach:
            during = own_period(snapshot, pricing, found, during, context.teams, self.workload.reach)
        is_own = partial(is_visible, teams=context.teams, reach=self.workload.reach)
        job = build_job_report(context.fleet_biller(snapshot, pricing), found, during, is_own)
        if not job.totals["coverage"]:
            return job
        focus = Focus(found.workloads(), {card["node"] for card in job.cards}, is_own)
        biller = context.fleet_biller(snapshot, context.pricing("held", self.rate))
        within_reach = Conditions(reach=self.workload.reach).to_filter()
        analysis = WasteAnalysis(biller, during or self._interval(found, context), within_reach, focus)
        return structs.replace(job, waste=analysis.findings())


@dataclass(frozen=True)
class ExplainWorkloadQuery(_WorkloadQuery[Explanation]):
    """How a workload's cost comes about."""

    limit: int | None = None
    with_samples: bool = False
    team: str | None = None
    """If given, only what this team paid for is explained."""

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Explanation:
        found, biller = self.workload.answer(snapshot, context), context.fleet_biller(snapshot, context.pricing())
        subject = explanation_lookup.of_workload(biller, found, self._interval(found, context), self.team)
        is_own = subject.is_own
        subject = replace(subject, is_own=lambda usage: is_own(usage) and self._is_visible(usage, context))
        explained = build_explanation(biller, subject, self.limit)
        if not self.with_samples:
            return explained
        return structs.replace(explained, samples=read_samples(biller, found, subject))


@dataclass(frozen=True)
class WorkloadTimelineQuery(_WorkloadQuery[Timeline]):
    """A workload's GPUs and their readings over time."""

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Timeline:
        found, pricing = self.workload.answer(snapshot, context), context.pricing("held")
        during = self._interval(found, context)
        user_keys = self.workload.reach.user_keys if self.workload.reach else []
        reader = UsageReader(snapshot, pricing, during, [timeline.step_of(during), *user_keys])
        lines = reader.read(timeline.TIMELINE_SUMS, found.workloads())
        own = [line for line in lines if line.team is not None and self._is_visible(line, context)]
        return timeline.build_timeline(snapshot, pricing, found.name, during, own)
