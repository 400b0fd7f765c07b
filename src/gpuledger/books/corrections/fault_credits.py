"""Proposes credits for what faults cost each team, and gives those that an admin accepts."""

import glob
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

from gpuledger.analysis.reliability.evidence import read_evidence
from gpuledger.analysis.reliability.faults import find_faults
from gpuledger.analysis.reliability.health import hidden_xid_findings
from gpuledger.analysis.reliability.losses import Loss, Losses
from gpuledger.analysis.reliability.victims import Incident
from gpuledger.analysis.usage import findings as usage_findings
from gpuledger.billing.pricing import costs, measures
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.billing.rules.apportion import as_money, as_rate
from gpuledger.books.bill import line_id
from gpuledger.books.corrections.credits import add_credit
from gpuledger.books.corrections.given_credits import (
    Amounts,
    GivenCredits,
    Payee,
    Traced,
    deduct,
    record_amounts,
    references_to,
)
from gpuledger.core import formatting, times
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.money import minor_digits
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Transaction
from gpuledger.model.measures import as_hours
from gpuledger.model.results.faults import ProposedCredit, ProposedCredits, RefundedJob
from gpuledger.model.results.statements import Credit
from gpuledger.model.settings.schema import Settings

_GROUNDS = {"lost_work": "the lost work of", "bad_hardware": "time on the bad hardware by"}
# Lost work is read for the whole workload, and so has no node and no card.
_EXPLAINED_KEYS = ("team", "month", "hour", "node", "gpu", "workload")


@dataclass
class _Proposal:
    """What one incident cost one team in one month. Amounts are in the currency's minor unit."""

    id: str
    team: str
    month: str
    incident: Incident
    lines: list[list[Loss]]
    """The losses of each workload, ground and price."""
    shares: list[int]
    """The cost of each of `lines`."""
    due: Amounts


def propose_credits(biller: Biller, period: Interval) -> ProposedCredits:
    """Returns the proposals for the months that the period touches. Each is for a whole month, so that its id lasts."""
    settings = biller.pricing.settings
    proposals, findings = _propose(biller, period)
    if not proposals:
        message = "No tenant lost work to a fault, or held hardware while it was bad."
        findings.append(Finding("no_credits_due", "info", "credits", message, "`gpuledger faults` lists the faults."))
    rows = [_as_result(proposal, settings) for proposal in proposals]
    return ProposedCredits(currency=settings.currency, rows=rows, findings=findings)


def find_refund(biller: Biller, month: Interval, proposal_id: str) -> tuple[ProposedCredit, list[PricedUsage]] | None:
    """Returns one of a month's proposals with the usage that it refunds, by the hour, or None if there is none now."""
    for proposal in (one for one in _propose(biller, month)[0] if one.id == proposal_id):
        usages = [loss.usage.with_keys(_EXPLAINED_KEYS) for line in proposal.lines for loss in line]
        return _as_result(proposal, biller.pricing.settings), usages
    return None


def accept_credits(transaction: Transaction, pricing: Pricing, period: Interval, ids: Sequence[str]) -> list[Credit]:
    """Credits what is still due of each proposal, so a repeat adds nothing. The id `all` means all in the period."""
    proposals = {one.id: one for one in _propose(Biller(transaction, pricing), period)[0]}
    if unknown := [one for one in ids if one != "all" and one not in proposals]:
        raise InputError(f"No credit {unknown[0]!r} is proposed. `gpuledger certify credits` lists them.")
    added = []
    for proposal in (one for one in proposals.values() if "all" in ids or one.id in ids):
        row = _as_result(proposal, pricing.settings)
        if not row.due:
            continue
        reason = row.explanation
        if row.credited:
            reason += f", less {formatting.money(row.credited, pricing.settings.currency)} credited before"
        reference = f"{row.id}/{len(references_to(row.id, transaction.records.credits())) + 1}"
        usage = {"cluster": [row.cluster], "workload": [glob.escape(name) for name in row.workloads]}
        added.append(
            add_credit(
                transaction, pricing, row.team, -row.due, reason, row.month, reference, usage, is_from_usage=True
            )
        )
        record_amounts(transaction, reference, proposal.due)
    return added


def _propose(biller: Biller, period: Interval) -> tuple[list[_Proposal], list[Finding]]:
    snapshot, settings, now_ms = biller.snapshot, biller.pricing.settings, biller.pricing.now_ms
    nodes = read_evidence(snapshot, settings, now_ms)
    faults = find_faults(snapshot, nodes, settings, now_ms)
    months = list(times.months_over(*period, settings.zone))
    proposals, affected, findings = [], [], list[Finding]()
    for month in months:
        by_proposal = defaultdict(list)
        for loss in Losses(biller, nodes, faults, month):
            by_proposal[_proposal_id(loss, month)].append(loss)
            affected.append(loss.usage)
        own = [_make_proposal(proposal_id, losses) for proposal_id, losses in by_proposal.items()]
        own = [one for one in own if not _is_a_sliver(one)]
        own.sort(key=lambda one: (one.incident.during[0], one.team, one.id))
        if own:
            traced = GivenCredits(biller, nodes, month).trace()
            deduct(traced, {one.id: one.due for one in own})
            findings += _find_credits_left_behind(traced, own)
        proposals += own
    usage_findings.require_signal(affected)
    hidden = hidden_xid_findings(nodes, (months[0][0], months[-1][1])) if months else ()
    return proposals, [*usage_findings.unpriced_usage(affected), *hidden, *findings]


def _find_credits_left_behind(traced: Sequence[Traced], proposals: Sequence[_Proposal]) -> Iterator[Finding]:
    """Yields a warning for each credit whose workloads have gone to another team by a rule or by later data."""
    payers = defaultdict(set)
    for proposal in proposals:
        for payee in proposal.due:
            payers[payee].add(proposal.team)
    for credit, team, amounts in traced:
        if team and (moved := [payee for payee in +amounts if payee in payers and team not in payers[payee]]):
            teams, names = {one for payee in moved for one in payers[payee]}, {payee.name for payee in moved}
            message = f"Credit {credit.id} went to {team}, but {some_of(teams)} now pays for {some_of(names)}."
            remedy = "Unless that is done, move it with `gpuledger credit`: a --debit and a credit, with no --where."
            yield Finding("credit_with_other_team", "warning", team, message, remedy)


def _proposal_id(loss: Loss, month: Interval) -> str:
    incident, usage = loss.incident, loss.usage
    subject = f"{incident.cluster_id}/{incident.run.uid}" if incident.run else incident.gpu or incident.node
    return line_id(usage.values["month"] or "", "fault", usage.team, subject, max(month[0], incident.during[0]))


def _make_proposal(proposal_id: str, losses: list[Loss]) -> _Proposal:
    by_line = defaultdict(list)
    for loss in sorted(losses, key=lambda loss: (loss.during[0], loss.holder)):
        by_line[loss.holder, loss.ground, loss.usage.price].append(loss)
    lines, first = list(by_line.values()), min(losses, key=lambda loss: (loss.incident.during[0], loss.incident.cause))
    shares = costs.shares_of_cost([[loss.usage for loss in line] for line in lines])
    due: Amounts = defaultdict(int)
    for line, share in zip(lines, shares, strict=True):
        due[Payee.of(line[0].holder)] += share
    team, month = first.usage.team or "", first.usage.values["month"] or ""
    return _Proposal(proposal_id, team, month, first.incident, lines, shares, due)


def _is_a_sliver(proposal: _Proposal) -> bool:
    """Tells whether a proposal is only for some seconds at a handover, which cost nothing."""
    time_us = measures.total((loss.usage for line in proposal.lines for loss in line), "time_us")
    return not any(proposal.shares) and time_us < times.MINUTE_MS * 1000


def _as_result(proposal: _Proposal, settings: Settings) -> ProposedCredit:
    incident, currency, digits = proposal.incident, settings.currency, minor_digits(settings.currency)
    usages = [loss.usage for line in proposal.lines for loss in line]
    jobs = [_as_job(line, share, currency) for line, share in zip(proposal.lines, proposal.shares, strict=True)]
    cost, due = sum(proposal.shares), max(0, sum(proposal.due.values()))
    start_ms, end_ms = incident.during
    return ProposedCredit(
        id=proposal.id,
        team=proposal.team,
        month=proposal.month,
        cluster=usages[0].cluster,
        node=incident.node,
        gpu=incident.gpu,
        cause=incident.cause,
        start=times.to_datetime(start_ms),
        end=times.to_datetime(max(start_ms, end_ms - end_ms % times.SECOND_MS)),
        workloads=sorted({job.workload for job in jobs}),
        held_gpu_hours=as_hours(measures.total(usages, "time_us")),
        cost=costs.money_if_priced(cost, usages, currency),
        credited=as_money(cost - due, digits),
        due=costs.money_if_priced(due, usages, currency),
        explanation=_explain(incident, jobs, settings),
        jobs=jobs,
    )


def _as_job(line: list[Loss], share: int, currency: str) -> RefundedJob:
    usages, price = [loss.usage for loss in line], line[0].usage.price
    return RefundedJob(
        workload=line[0].holder.name,
        namespace=line[0].holder.namespace or None,
        ground=line[0].ground,
        start=times.to_datetime(min(loss.during[0] for loss in line)),
        end=times.to_datetime(max(loss.during[1] for loss in line)),
        held_gpu_hours=as_hours(measures.total(usages, "time_us")),
        billed_gpu_hours=as_hours(measures.total(usages, "billed_us")),
        rate=None if price is None else as_rate(price, minor_digits(currency)),
        cost=costs.money_if_priced(share, usages, currency),
    )


def _explain(incident: Incident, jobs: list[RefundedJob], settings: Settings) -> str:
    """Returns the hours, rates, workloads and fault in words that can follow "a credit for"."""
    by_ground_and_rate = defaultdict(list)
    for job in jobs:
        by_ground_and_rate[job.ground, job.rate].append(job)
    parts = []
    for (ground, rate), own in by_ground_and_rate.items():
        hours = f"{sum(job.billed_gpu_hours for job in own):,.4f}".rstrip("0").rstrip(".")
        cost = formatting.money(sum((job.cost for job in own if job.cost is not None), Decimal()), settings.currency)
        priced = "with no rate" if rate is None else f"x {formatting.rate(rate, settings.currency)} = {cost}"
        parts.append(f"{_GROUNDS[ground]} {some_of({job.workload for job in own})} ({hours} GPU-hours {priced})")
    place = f" on {incident.node or incident.gpu}" if incident.node or incident.gpu else ""
    return f"{' and '.join(parts)}, after {incident.cause}{place} at {times.rfc3339(incident.during[0], settings.zone)}"
