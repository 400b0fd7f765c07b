"""Reads the usage of a period and builds the capacity report from it."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from gpuledger.analysis.capacity import coverage
from gpuledger.analysis.capacity.demand import add_waits
from gpuledger.analysis.capacity.groups import GpuGroup, GpuGroups
from gpuledger.analysis.capacity.holdings import PartialHoldings
from gpuledger.analysis.capacity.idle import add_idle, discount_readings, read_idle_criteria
from gpuledger.analysis.capacity.queue_quotas import read_queue_uses
from gpuledger.analysis.capacity.quotas import Quotas
from gpuledger.analysis.capacity.reclaim import compute_balance
from gpuledger.analysis.capacity.scan import PlanningQueries
from gpuledger.analysis.capacity.step_functions import Hours
from gpuledger.analysis.capacity.supply import Supply, months_of
from gpuledger.analysis.capacity.totals import PlanBuilder
from gpuledger.analysis.capacity.verdict import decide_overall_verdict, decide_verdict
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.measures import Key, in_key_order
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.billing.rules import models
from gpuledger.core import times
from gpuledger.core.progress import Progress
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.capacity import CapacityReport, PlanRow


def build_capacity_report(
    snapshot: Snapshot,
    pricing: Pricing,
    period: Interval,
    by: Sequence[str],
    where: Filter,
    headroom: float,
    progress: Progress,
) -> CapacityReport:
    settings = pricing.settings
    groups = GpuGroups(snapshot, settings, Hours.of(period, settings.zone), where, pricing.now_ms)
    supply, quotas = _read(groups, pricing, progress)
    biller = Biller(snapshot, pricing)
    balances = {group: compute_balance(group, groups.hours, biller) for group in groups.chosen()}
    by_row: dict[Key, list[GpuGroup]] = {}
    for group in balances:
        own_key = group.cluster.name if "cluster" in by else None, group.gpu_model if "gpu_model" in by else None
        by_row.setdefault(own_key, []).append(group)
    # A group that has GPUs only in the history before the period gets no row.
    current = [key for key, own in by_row.items() if any(p.gpus["time"].any() or balances[p].waiting for p in own)]
    rows, history_days = [], []
    for key in in_key_order(current):
        builder = PlanBuilder(groups, by_row[key], balances)
        plan = builder.build(headroom)
        plan = replace(plan, verdict=decide_verdict(plan, settings.currency, headroom))
        rows.append(PlanRow(**asdict(plan), cluster=key[0], gpu_model=key[1]))
        history_days.append(builder.demand_outlook.history_days)
    whole, uses = PlanBuilder(groups, list(balances), balances).build(headroom), quotas.uses()
    return CapacityReport(
        **asdict(replace(whole, verdict=decide_overall_verdict(whole, rows, settings.currency, headroom))),
        start=times.to_datetime(period[0]),
        end=times.to_datetime(period[1]),
        timezone=settings.timezone,
        currency=settings.currency,
        headroom=headroom,
        by=list(by),
        rows=rows,
        quotas=uses,
        queues=read_queue_uses(groups),
        heatmap=supply.loads.heatmap(),
        findings=[
            *coverage.check_period(groups, whole, pricing.now_ms),
            *coverage.check_groups(groups, balances),
            *coverage.check_demand(groups, whole),
            *coverage.check_forecasts(rows, history_days),
            *coverage.check_quotas(uses),
        ],
    )


def _read(groups: GpuGroups, pricing: Pricing, progress: Progress) -> tuple[Supply, Quotas]:
    snapshot, period, now_ms = groups.snapshot, groups.hours.interval, pricing.now_ms
    # As in a report, the inventory speaks up to the present, and only for a period that has some data.
    has_data = PlanningQueries(snapshot, period).has_data or times.within([period], snapshot.catalog.ingested())
    until_ms = times.hour_end_ms(max(now_ms, (snapshot.catalog.all_data() or (0, 0))[1]), groups.hours.zone)
    supply, quotas = Supply(groups, until_ms if has_data else 0), Quotas(groups, pricing.key_lookup(snapshot, period))
    settings, idle_criteria, idle_rows = groups.settings, read_idle_criteria(groups), []
    for month in months_of(period, groups):
        progress("Reading the usage", (month[0] - period[0]) / (period[1] - period[0]))
        queries = PlanningQueries(snapshot, month)
        terms = models.terms_on(settings.billing, times.local_date(month[0], settings.zone), None)
        use = queries.hourly_use(settings.billing, idle_criteria, quotas.columns)
        supply.read(month, use, models.effective(terms))
        discount_readings(groups, use.disbelieved_hours)
        idle_rows.append(use.idle_rows)
        if queries.has_data:
            partial = PartialHoldings(groups, month, use.partial_holdings)
            for group, rows in groups.rows_of(partial.table):
                group.held_within_hours.append(partial.corrections(rows))
            quotas.add(queries, partial)
    groups.fall_back_on_holdings(now_ms)
    add_idle(groups, idle_criteria, idle_rows)
    supply.read_earlier((groups.history.interval[0], period[0]))
    add_waits(groups, supply.models)
    return supply, quotas
