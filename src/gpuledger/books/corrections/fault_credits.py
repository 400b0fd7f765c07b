"""Proposes credits for what tenants were charged on hardware that was known to be faulty."""

from collections.abc import Iterator, Sequence
from decimal import Decimal

from gpuledger.analysis.usage import findings as usage_findings
from gpuledger.billing.pricing import costs, measures
from gpuledger.billing.pricing.attributes import Attributes
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import as_money
from gpuledger.books.bill import line_id
from gpuledger.books.corrections.faults import Fault, find_faults
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.money import minor_digits
from gpuledger.core.times import Interval
from gpuledger.model.measures import as_hours
from gpuledger.model.results.faults import ProposedCredit, ProposedCredits
from gpuledger.model.results.statements import Credit

_KEYS = ("team", "month", "hour", "node", "gpu", "workload")


def propose_credits(biller: Biller, period: Interval) -> ProposedCredits:
    """Returns the proposals for the months that the period touches. Each is for a whole month, so that its id lasts."""
    snapshot, settings = biller.snapshot, biller.pricing.settings
    faults, credits = list(find_faults(snapshot, settings.telemetry.max_gap_ms)), snapshot.records.credits()
    rows, affected = list[ProposedCredit](), list[PricedUsage]()
    for month in times.months_over(*period, settings.zone):
        attributes = Attributes(snapshot, month, settings.telemetry.max_gap_ms)
        for fault in (one for one in faults if times.overlap_ms(one.during, month)):
            during = max(month[0], fault.during[0]), min(month[1], fault.during[1], biller.pricing.now_ms)
            usages = list(_find_affected_usage(biller, attributes, fault, during)) if during[0] < during[1] else []
            affected += usages
            rows += (
                _make_proposal(biller, fault, during, own, credits)
                for own in measures.grouped(usages, ["team"]).values()
            )
    usage_findings.require_signal(affected)
    findings = list(usage_findings.unpriced_usage(affected))
    if not rows:
        message = "No tenant held a GPU after a fatal XID or a failed certification."
        findings.append(
            Finding("no_credits_due", "info", "credits", message, "`gpuledger certify history` lists faults.")
        )
    return ProposedCredits(currency=settings.currency, rows=rows, findings=findings)


def references_to(proposal_id: str, credits: Sequence[Credit]) -> list[Credit]:
    """Returns the credits that have been given for a proposal."""
    return [credit for credit in credits if (credit.reference or "").startswith(f"{proposal_id}/")]


def _find_affected_usage(
    biller: Biller, attributes: Attributes, fault: Fault, during: Interval
) -> Iterator[PricedUsage]:
    """Yields the hourly usage on the faulty hardware, cut to the part of each holding that lies in the fault."""
    zone = biller.pricing.settings.zone
    hours = times.hour_start_ms(during[0], zone), times.hour_end_ms(during[1] - 1, zone)
    for usage in biller.lines(hours, _KEYS, nodes=[fault.node] if fault.node else []):
        on_it = usage.gpu == fault.gpu if fault.gpu else usage.node == fault.node
        if usage.team is not None and usage.in_books and usage.cluster_id == fault.cluster_id and on_it:
            workload = usage.cluster_id, usage.namespace, usage.workload, usage.uid
            start_ms, end_ms, _ = attributes.holding(workload, usage.scheduler)
            hour = usage.bucket_ms, times.hour_end_ms(usage.bucket_ms, zone)
            (held,) = times.within([hour], [(start_ms or hour[0], end_ms or hour[1])]) or [hour]
            if faulty_ms := times.overlap_ms(held, during):
                yield usage.cut_to(faulty_ms, held[1] - held[0])


def _make_proposal(
    biller: Biller, fault: Fault, during: Interval, usages: Sequence[PricedUsage], credits: Sequence[Credit]
) -> ProposedCredit:
    currency, team, month = biller.pricing.settings.currency, usages[0].team or "", usages[0].values["month"] or ""
    own_id = line_id(month, "fault", team, fault.gpu or fault.node, fault.during[0])
    cost = costs.money_if_priced(costs.rounded_cost(usages), usages, currency)
    credited = -sum((one.amount for one in references_to(own_id, credits)), Decimal()) + as_money(
        0, minor_digits(currency)
    )
    return ProposedCredit(
        id=own_id,
        team=team,
        month=month,
        cluster=usages[0].cluster,
        node=fault.node,
        gpu=fault.gpu,
        cause=fault.cause,
        start=times.to_datetime(during[0]),
        end=times.to_datetime(during[1] - during[1] % times.SECOND_MS),
        workloads=sorted({usage.workload for usage in usages}),
        held_gpu_hours=as_hours(measures.total(usages, "time_us")),
        cost=cost,
        credited=credited,
        due=None if cost is None else max(cost - credited, cost * 0),
    )
