"""Moves one workload to another team or grant, refunds it, or undoes that (rule 13).

Only the decision is stored. Every pricing applies it afresh, so a closed month's adjustment follows by itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from gpuledger.analysis.usage.job import FoundWorkload
from gpuledger.billing.pricing import costs
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.billing.rules.apportion import as_money
from gpuledger.books.adjustments import next_open
from gpuledger.books.corrections.credits import require_team
from gpuledger.books.corrections.moved_credits import MovedCredits
from gpuledger.books.corrections.reassign_lookup import find_runs, is_over, time_covered
from gpuledger.books.corrections.refunds import month_of_use
from gpuledger.core import times
from gpuledger.core.actor import user_name
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.formatting import money
from gpuledger.core.money import minor_digits
from gpuledger.core.times import Interval
from gpuledger.ledger.reassignments import all_reassignments, reassignments_in_force, save_reassignment
from gpuledger.ledger.store import Snapshot, Transaction
from gpuledger.model.results.reassignments import (
    Decision,
    Outcome,
    ReassignedCost,
    ReassignedRun,
    Reassignment,
    ReassignResult,
)
from gpuledger.model.results.statements import PLATFORM


@dataclass(frozen=True)
class Payer:
    """Who is to pay for a workload: another team, a grant, or with `refund` nobody."""

    team: str | None
    grant: str | None
    refund: bool

    def __post_init__(self) -> None:
        if self.refund == bool(self.team or self.grant):
            raise InputError("Say who is to pay for the workload: a team, a grant or, as a refund, nobody.")
        if self.team == PLATFORM:
            raise InputError(f"{PLATFORM} is not a team. To have nobody pay for the workload, refund it.")


def reassign(
    snapshot: Snapshot, pricing: Pricing, found: FoundWorkload, period: Interval | None, payer: Payer, reason: str
) -> ReassignResult:
    """Reassigns a workload, unless that would change nothing. On a snapshot that is no transaction, it is a dry run."""
    runs = {(row.workload, row.uid): row for row in sorted(found.rows, key=lambda row: (row.basis, row.from_ms))}
    new = Reassignment(
        id=len(all_reassignments(snapshot)) + 1,
        workload=found.name,
        namespace=found.rows[0].namespace or None,
        cluster=found.cluster,
        team=payer.team,
        grant=payer.grant,
        refund=payer.refund,
        during_ms=period or time_covered(found, pricing.settings.zone),
        runs=[ReassignedRun(*key, row.start_ms, row.end_ms) for key, row in sorted(runs.items())],
        made=_decide(snapshot, pricing, reason),
    )
    in_force = reassignments_in_force(snapshot)
    before = _read_usage(snapshot, pricing, in_force, found, new.during_ms)
    if not before:
        raise InputError(f"{new.full_name} held no GPU{' in this period' if period else ''}, so it has no cost.")
    if payer.team:
        require_team(Biller(snapshot, pricing), payer.team, times.month_name(min(usage.day for usage in before)))
    after = _read_usage(snapshot, pricing, [*in_force, new], found, new.during_ms)
    if payer.grant:
        _require_grant(pricing, payer.grant, after)
    if _who_pays(before) == _who_pays(after):
        repeated = [one for usage in before if usage.reassigned for one in usage.reassigned.by]
        if not repeated:
            raise InputError(f"{payer.grant or payer.team} pays for {new.full_name} already.")
        return _describe(snapshot, pricing, "unchanged", max(repeated, key=lambda one: one.id), before, before)
    findings = [] if all(map(is_over, runs.values())) else [_not_finished(new)]
    moved = _move_credits(snapshot, pricing, in_force, [*in_force, new], before)
    findings += [finding for one in moved for finding in one.findings(new.full_name)]
    traced = {traced.credit.id for one in moved for traced in one.traced}
    findings += _find_credits_for(Biller(snapshot, pricing), found, new, before, traced)
    if not isinstance(snapshot, Transaction):
        return _describe(snapshot, pricing, "would_reassign", new, before, after, findings)
    save_reassignment(snapshot, new)
    detail = f"reassignment {new.id}, {counted(len(new.runs), 'run')} in {new.cluster}, {new.change}: {reason}"
    snapshot.records.add_to_log(pricing.now_ms, new.made.user, "reassign", new.full_name, detail)
    for one in moved:
        one.post(snapshot, reason)
    return _describe(snapshot, pricing, "reassigned", new, before, after, findings)


def undo(snapshot: Snapshot, pricing: Pricing, reassignment_id: int, reason: str) -> ReassignResult:
    """Ends a reassignment, as if it had never been made. On a snapshot that is no transaction, it is a dry run."""
    old = reassignment_with_id(snapshot, reassignment_id)
    in_force = reassignments_in_force(snapshot)
    found = find_runs(snapshot, old)
    before = _read_usage(snapshot, pricing, in_force, found, old.during_ms)
    if old.undone:
        return _describe(snapshot, pricing, "unchanged", old, before, before)
    others = [one for one in in_force if one.id != old.id]
    after = _read_usage(snapshot, pricing, others, found, old.during_ms)
    moved = _move_credits(snapshot, pricing, in_force, others, before)
    findings = [finding for one in moved for finding in one.findings(old.full_name)]
    if not isinstance(snapshot, Transaction):
        return _describe(snapshot, pricing, "would_undo", old, before, after, findings)
    undone = _decide(snapshot, pricing, reason)
    save_reassignment(snapshot, structs.replace(old, undone=undone))
    detail = f"reassignment {old.id} undone: {reason}"
    snapshot.records.add_to_log(pricing.now_ms, undone.user, "reassign", old.full_name, detail)
    for one in moved:
        one.post(snapshot, reason)
    return _describe(snapshot, pricing, "undone", old, before, after, findings)


def reassignment_with_id(snapshot: Snapshot, reassignment_id: int) -> Reassignment:
    for one in all_reassignments(snapshot):
        if one.id == reassignment_id:
            return one
    raise InputError(f"There is no reassignment {reassignment_id}. `gpuledger log` lists them, each with its number.")


def _decide(snapshot: Snapshot, pricing: Pricing, reason: str) -> Decision:
    at = times.to_datetime(pricing.now_ms - pricing.now_ms % times.SECOND_MS)
    return Decision(reason=reason, user=user_name(), at=at, closes_before=len(snapshot.records.closed()))


def _read_usage(
    snapshot: Snapshot,
    pricing: Pricing,
    reassignments: Sequence[Reassignment],
    found: FoundWorkload | None,
    during: Interval,
) -> list[PricedUsage]:
    """Returns the workload's held time, as it is priced under these reassignments."""
    if found is None:
        return []
    biller = Biller(snapshot, replace(pricing, reassignments=tuple(reassignments)))
    lines = biller.lines(during, ["month", "day", "team", "workload", "uid"], (), found.workloads())
    return [usage for usage in lines if usage.team is not None]


def _move_credits(
    snapshot: Snapshot,
    pricing: Pricing,
    old: Sequence[Reassignment],
    new: Sequence[Reassignment],
    usages: Sequence[PricedUsage],
) -> list[MovedCredits]:
    """Works out what becomes of the workload's credits in each of its months."""
    before, after = (Biller(snapshot, replace(pricing, reassignments=tuple(some))) for some in (old, new))
    months = sorted({times.month_name(usage.day) for usage in usages})
    return [MovedCredits(before, after, month, usages) for month in months]


def _require_grant(pricing: Pricing, grant: str, usages: Sequence[PricedUsage]) -> None:
    """Refuses a grant that the team did not hold on one of the days of use."""
    for team, day in sorted({(usage.team or "", usage.day) for usage in usages}):
        if grant not in (held := pricing.cost_centres.names_for(team, day)):
            raise InputError(
                f"{team} has no grant or cost centre {grant!r} on {day}, when the workload ran."
                f"{did_you_mean(grant, held)} It has {some_of(held, 10) or 'none'}. "
                "Add a [[cost_centre]], name the grant's team, or give a period within the grant's dates."
            )


def _who_pays(usages: Sequence[PricedUsage]) -> set[object]:
    return {(*usage.values.values(), usage.booking.centres, usage.is_refunded) for usage in usages}


def _not_finished(reassignment: Reassignment) -> Finding:
    message = f"{reassignment.full_name} may not have finished. Its pods or runs that start later are not covered."
    return Finding("not_finished", "info", reassignment.full_name, message, "Repeat the command once it has ended.")


def _find_credits_for(
    biller: Biller, found: FoundWorkload, reassignment: Reassignment, before: Sequence[PricedUsage], traced: set[int]
) -> Iterator[Finding]:
    """Yields a warning for each credit for wider usage, such as an account's, that includes the workload."""
    paying = {(usage.team, times.month_name(usage.day)) for usage in before}
    for credit in (one for one in biller.snapshot.records.credits() if one.id not in traced):
        if not credit.usage or credit.amount > 0 or (payer := (credit.team, month_of_use(credit))) not in paying:
            continue
        where, name = Filter(dict(credit.usage), {}), reassignment.full_name
        usages = biller.lines(reassignment.during_ms, sorted({"month", *where.keys}), (), found.workloads())
        if any((one.team, one.values["month"]) == payer and one.cost and where.admits(one.values) for one in usages):
            amount = money(-credit.amount, credit.currency)
            message = f"Credit {credit.id} gave {credit.team} {amount} for usage that includes {name}, and stays."
            remedy = "If that now pays something back twice, or to the wrong grant, correct it with a debit."
            yield Finding("credited_already", "warning", name, message, remedy)


def _group_by_payer(usages: Sequence[PricedUsage]) -> dict[tuple[str, str, str], list[PricedUsage]]:
    """Groups usage by its month, its team and its cost centres."""
    groups: dict[tuple[str, str, str], list[PricedUsage]] = {}
    for usage in usages:
        centres = ", ".join(name for name, _ in usage.booking.centres if name)
        groups.setdefault((times.month_name(usage.day), usage.team or "", centres), []).append(usage)
    return groups


def _describe(
    snapshot: Snapshot,
    pricing: Pricing,
    outcome: Outcome,
    reassignment: Reassignment,
    before: Sequence[PricedUsage],
    after: Sequence[PricedUsage],
    findings: Sequence[Finding] = (),
) -> ReassignResult:
    closed, currency = snapshot.records.closed(), pricing.settings.currency
    old, new = _group_by_payer(before), _group_by_payer(after)
    rows = [
        ReassignedCost(
            month=month,
            team=team,
            cost_centre=centres or None,
            before=as_money(costs.rounded_cost(old.get((month, team, centres), [])), minor_digits(currency)),
            after=as_money(costs.rounded_cost(new.get((month, team, centres), [])), minor_digits(currency)),
            statement=next_open(month, closed),
        )
        for month, team, centres in sorted({*old, *new})
    ]
    return ReassignResult(
        outcome=outcome,
        id=reassignment.id,
        workload=reassignment.workload,
        namespace=reassignment.namespace,
        cluster=reassignment.cluster,
        team=reassignment.team,
        grant=reassignment.grant,
        refund=reassignment.refund,
        runs=len(reassignment.runs),
        currency=currency,
        rows=rows,
        findings=list(findings),
    )
