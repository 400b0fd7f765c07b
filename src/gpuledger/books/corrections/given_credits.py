"""Works out what each workload has been credited in a month, so that no hour is refunded twice.

A proposal's id is not enough for that. Evidence that comes later can put the same hours under another fault, and so
under another id. So amounts are set off by workload, whichever proposal or team they were given to.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple, Self

from gpuledger.analysis.reliability.evidence import NodeEvidence
from gpuledger.analysis.reliability.holders import Holder, Lives
from gpuledger.billing.pricing import costs
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.books.corrections.refunds import RefundedUsage, month_of_use
from gpuledger.core import times
from gpuledger.core.hostlist import short_name
from gpuledger.core.money import minor_digits
from gpuledger.core.times import DAY_MS, SECOND_MS, Interval
from gpuledger.ledger.store import Transaction
from gpuledger.model.results.statements import Credit
from gpuledger.model.xids import FATAL_XIDS

# This kind of state has the amount that each accepted proposal gave each workload, under the credit's reference.
_AMOUNTS = "fault-credit"
# This kind has each credit's `Traced` team and amounts, under its id, once a reassignment has moved any of its month.
_TRACES = "credit-trace"
# An accepted proposal of ledger format 1 has only this reason to say what it was for.
_FORMAT_1_REASON = re.compile(r"\S+ GPU-hours on (?P<place>.+?) after (?P<cause>.+), from (?P<since>[-\d:TZ+]+)")
_REFERENCE = re.compile(r"\d{4}-\d\d-[0-9a-f]{12}/\d+")


class Payee(NamedTuple):
    """A workload, under a name that stays when its record arrives after its labels. This tuple is stored."""

    cluster_id: int
    namespace: str
    name: str

    @classmethod
    def of(cls, holder: Holder) -> Self:
        # Labels name a Slurm job by its raw id, which is the start of its run's uid.
        raw_id, is_run, _ = holder.uid.rpartition("@")
        return cls(holder.cluster_id, holder.namespace, raw_id if is_run and not holder.namespace else holder.name)


Amounts = dict[Payee, int]
"""Amounts in the currency's minor unit."""


class Traced(NamedTuple):
    """What a credit still gives each workload."""

    credit: Credit
    team: str | None
    """None for amounts that are set aside while nobody pays for the workload. The credit is the debit that did that."""
    amounts: Counter[Payee]


def record_trace(transaction: Transaction, traced: Traced) -> None:
    amounts = [(payee, amount) for payee, amount in traced.amounts.items() if amount]
    transaction.state.put(_TRACES, str(traced.credit.id), (traced.team, amounts))


def references_to(proposal_id: str, credits: Sequence[Credit]) -> list[Credit]:
    """Returns the credits that have been given for a proposal."""
    return [credit for credit in credits if (credit.reference or "").startswith(f"{proposal_id}/")]


def record_amounts(transaction: Transaction, reference: str, amounts: Amounts) -> None:
    transaction.state.put(_AMOUNTS, reference, [(payee, amount) for payee, amount in amounts.items() if amount])


def deduct(traced: Sequence[Traced], due: Mapping[str, Amounts]) -> None:
    """Lowers the amounts of each proposal, by its id. A credit goes to its own proposal first, and then to any."""
    given: dict[str, Counter[Payee]] = defaultdict(Counter)
    for one in (one for one in traced if one.team is not None):
        reference = one.credit.reference or ""
        is_own = _REFERENCE.fullmatch(reference) and one.credit.usage
        given[reference.partition("/")[0] if is_own else ""].update(one.amounts)
    for proposal_id, amounts in due.items():
        _set_off(amounts, given.get(proposal_id, Counter()))
    left: Counter[Payee] = Counter()
    for amounts in given.values():
        left.update(amounts)
    for amounts in due.values():
        _set_off(amounts, left)


class GivenCredits:
    """The credits for one month's usage that can be traced to workloads."""

    def __init__(self, biller: Biller, nodes: Sequence[NodeEvidence], month: Interval) -> None:
        self._biller, self._nodes, self._month, self._settings = biller, nodes, month, biller.pricing.settings

    def trace(self) -> list[Traced]:
        """Returns the credits that can be traced, oldest first."""
        snapshot, name = self._biller.snapshot, times.month_name(times.local_date(self._month[0], self._settings.zone))
        recorded, refunded = snapshot.state.all(_AMOUNTS, list[tuple[Payee, int]]), RefundedUsage(self._biller)
        traces = snapshot.state.all(_TRACES, tuple[str | None, list[tuple[Payee, int]]])
        found, of_format_1 = [], defaultdict(list)
        for credit in (one for one in snapshot.records.credits() if month_of_use(one) == name):
            reference, amount = credit.reference or "", -int(credit.amount.scaleb(minor_digits(credit.currency)))
            team: str | None = credit.team
            given: Counter[Payee] = Counter()
            if str(credit.id) in traces:
                team, amounts = traces[str(credit.id)]
                given.update(dict(amounts))
            elif reference in recorded:
                given.update(dict(recorded[reference]))
            elif _REFERENCE.fullmatch(reference) and (said := _FORMAT_1_REASON.fullmatch(credit.reason)):
                fault = credit.team, said["place"], said["cause"].startswith("XID"), said["since"]
                of_format_1[fault].append((amount, given))
            elif "workload" in credit.usage and (usages := refunded.of(credit, ["workload"])):
                shares = costs.shares_of_cost([[usage] for usage in usages], abs(amount))
                for usage, share in zip(usages, shares, strict=True):
                    given[Payee.of(holder_of(usage))] += share if amount > 0 else -share
            else:
                continue
            found.append(Traced(credit, team, given))
        for (team, place, is_xid, since), own in of_format_1.items():
            in_order = self._costs_in_order(team, place, is_xid, times.to_ms(datetime.fromisoformat(since)))
            # Each credit for one fault went on where the one before had stopped.
            so_far, earlier = 0, Counter[Payee]()
            for amount, given in own:
                so_far += amount
                for payee, part in _fill(in_order, so_far):
                    given[payee] += part
                given.subtract(earlier)
                earlier.update(given)
        return found

    def _costs_in_order(self, team: str, place: str, is_xid: bool, since_ms: int) -> list[tuple[Payee, int]]:
        """Returns what a credit of format 1 was for: a team's hours on a node, or for a day on its faulty cards."""
        nodes = [one for one in self._nodes if short_name(one.name) == short_name(place) or place in one.cards]
        zone, cards = self._settings.zone, _cards_struck(nodes, since_ms) if is_xid else None
        during = since_ms, min(since_ms + DAY_MS, self._month[1]) if is_xid else self._month[1]
        hours = times.hour_start_ms(during[0], zone), times.hour_end_ms(during[1] - 1, zone)
        places = {(node.cluster_id, node.usage_name) for node in nodes}
        keys, names = ("team", "hour", "node", "gpu", "workload"), sorted({name or "" for _, name in places})
        usages = [
            usage
            for usage in self._biller.lines(hours, keys, nodes=names)
            if usage.team == team and (usage.cluster_id, usage.node) in places and (not cards or usage.gpu in cards)
        ]
        lives = Lives(self._biller.snapshot, hours, self._settings.telemetry.max_gap_ms).of(set(map(holder_of, usages)))
        parts = []
        for usage in usages:
            hour, life = (usage.bucket_ms, times.hour_end_ms(usage.bucket_ms, zone)), lives.get(holder_of(usage))
            (held,) = times.within([hour], [life[:2]] if life else []) or [hour]
            if faulty_ms := times.overlap_ms(held, during):
                parts.append((held, Payee.of(holder_of(usage)), usage.cut_to(faulty_ms, held[1] - held[0])))
        parts.sort(key=lambda part: part[:2])
        shares = costs.shares_of_cost([[usage] for _, _, usage in parts])
        return [(payee, share) for (_, payee, _), share in zip(parts, shares, strict=True)]


def holder_of(usage: PricedUsage) -> Holder:
    return Holder(usage.cluster_id, usage.namespace, usage.workload, usage.uid)


def _cards_struck(nodes: Sequence[NodeEvidence], since_ms: int) -> set[str]:
    """Returns the cards with a fatal XID in that very second, or else those with one in the day before."""
    errors = [
        (span.first_ms, uuid)
        for node in nodes
        for uuid, card in node.cards.items()
        for span in card.errors
        if int(span.get("code")) in FATAL_XIDS and since_ms - DAY_MS <= span.first_ms < since_ms + SECOND_MS
    ]
    return {uuid for at_ms, uuid in errors if at_ms >= since_ms} or {uuid for _, uuid in errors}


def _fill(costs_in_order: list[tuple[Payee, int]], amount: int) -> Iterator[tuple[Payee, int]]:
    """Gives an amount to the earliest costs, since a credit covered the hours up to when it was accepted."""
    for number, (payee, cost) in enumerate(costs_in_order, 1):
        part = amount if number == len(costs_in_order) else min(amount, cost)
        amount -= part
        yield payee, part


def _set_off(due: Amounts, given: Counter[Payee]) -> None:
    """Takes from both what they have in common."""
    for payee, amount in due.items():
        # A workload's share of a rounded total can move by one minor unit when other workloads join it.
        common = given[payee] if given[payee] <= amount + 1 else max(amount, 0)
        if common > 0 or given[payee] == -1:
            due[payee] -= common
            given[payee] -= common
