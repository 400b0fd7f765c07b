"""Finds the usage of a month that changed hands: by a team rule that differs in the other month, or by hand."""

from calendar import monthrange
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, Self

from gpuledger.billing.pricing.lookup.key_lookup import KeyLookup
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core import times
from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.ledger.query.usage import BUCKET
from gpuledger.ledger.reassignments import reassignments_in_force
from gpuledger.model.results.statements import StatementLine


@dataclass(frozen=True)
class BilledMonth:
    """A month's statement lines, and a biller with the settings that they were made with."""

    month: str
    lines: Sequence[StatementLine]
    biller: Biller

    @property
    def interval(self) -> Interval:
        return times.month_interval(times.first_day(self.month), self.biller.pricing.settings.zone)


class Move(NamedTuple):
    """Some usage that changed hands, as one team sees it."""

    team: str
    usage: PricedUsage
    is_billed: bool
    """True if the usage is on the team's statement, and False if it was taken off that by hand."""
    price: Fraction
    """What a billed GPU-hour of it costs the team, or would have."""
    in_service_units: bool
    """Whether the team's rate for it is, or would have been, for a service unit."""

    @classmethod
    def as_billed(cls, usage: PricedUsage) -> Self:
        return cls(usage.team or "", usage, True, usage.price or Fraction(), usage.in_service_units)


class MonthsMoves(NamedTuple):
    usages: list[PricedUsage]
    """All of the month's priced usage, or nothing if no usage can have changed hands."""
    moves: list[Move]


def find_moves(before: BilledMonth, after: BilledMonth, keys: Sequence[str] = ()) -> tuple[MonthsMoves, MonthsMoves]:
    """Returns the moves of both months, with their usage grouped by `keys`. Most months have none, and read nothing."""
    rule_keys = _keys_of_changed_rules(before, after)
    old, new = (_read_usage(month, rule_keys, keys) for month in (before, after))
    by_rules = rule_keys is not None
    return (
        MonthsMoves(old, [*_moved_by_hand(old), *(_moved_by_rules(before, old, after, new) if by_rules else ())]),
        MonthsMoves(new, [*_moved_by_hand(new), *(_moved_by_rules(after, new, before, old) if by_rules else ())]),
    )


def _keys_of_changed_rules(before: BilledMonth, after: BilledMonth) -> list[str] | None:
    """Returns the keys that tell which usage the team rules treat differently, or None if they treat none so."""
    old, new = before.biller.pricing.settings, after.biller.pricing.settings
    rules, both = (*old.team, *new.team), (before.interval[0], after.interval[1])
    keys = {key for rule in rules for key in (*rule.match, rule.name_from) if key} - {"team"}
    changes_ms = {times.midnight_ms(day, new.zone) for rule in rules for day in (rule.start, rule.until) if day}
    changes_ms |= KeyLookup(after.biller.snapshot, new, both).changes_ms(keys)
    inside_ms = {at_ms for at_ms in changes_ms if both[0] < at_ms < both[1]}
    if old.team == new.team and not inside_ms:
        return None
    return sorted(keys | {"day"} if inside_ms - {after.interval[0]} else keys)


def _read_usage(month: BilledMonth, rule_keys: Sequence[str] | None, keys: Sequence[str]) -> list[PricedUsage]:
    given = month.biller.pricing.reassignments
    reassignments = reassignments_in_force(month.biller.snapshot) if given is None else given
    if rule_keys is None and not any(times.overlap_ms(one.during_ms, month.interval) for one in reassignments):
        return []
    # The other month's rules are tried on this usage, and may ask about its workloads.
    lookup = month.biller.pricing.key_lookup(month.biller.snapshot, month.interval)
    of_workloads = ["workload"] if "workload" in lookup.columns(rule_keys or ()) else []
    usages = month.biller.lines(month.interval, [*keys, *(rule_keys or ()), *of_workloads])
    return [one for one in usages if one.team is not None and one.price is not None and one.in_books and one.billed_us]


def _moved_by_hand(usages: Sequence[PricedUsage]) -> Iterator[Move]:
    for usage in usages:
        reassigned = usage.reassigned
        if not reassigned or (usage.team == reassigned.former.team and not reassigned.refund):
            continue
        yield Move.as_billed(usage)
        # The former team's own rate counts, so that it learns nothing of what the other team pays.
        price, former = (usage.refunded_price if reassigned.refund else usage.price) or Fraction(), reassigned.former
        in_service_units = former.rate_rule is not None and former.rate_rule.per_service_unit is not None
        rate = _per_gpu_hour(usage, usage.rate, usage.in_service_units)
        if (former_rate := _per_gpu_hour(usage, former.rate, in_service_units)) != rate:
            price = former_rate * (price / rate if rate else 1)
        yield Move(former.team or "", usage, False, price, in_service_units)


def _per_gpu_hour(usage: PricedUsage, rate: Decimal | None, in_service_units: bool) -> Fraction:
    return Fraction(rate or 0) * (Fraction(usage.service_unit_us, usage.billed_us) if in_service_units else 1)


def _moved_by_rules(
    month: BilledMonth, usages: Sequence[PricedUsage], other: BilledMonth, other_usages: Sequence[PricedUsage]
) -> Iterator[Move]:
    """Yields the usage that would have been another team's on the same day of the other month.

    That team must really have had usage of the same namespace or account then. Otherwise the work began or ended.
    """
    settings, rules = other.biller.pricing.settings, other.biller.pricing.rules
    lookup = KeyLookup(month.biller.snapshot, settings, month.interval)
    payers = {(usage.team, _holder_of(usage)) for usage in other_usages}
    for usage in usages:
        if usage.reassigned and (usage.is_refunded or usage.team != usage.reassigned.former.team):
            continue
        day = _same_day_in(other.month, usage.day)
        group = vars(usage) | {BUCKET: times.midnight_ms(day, settings.zone) + 12 * HOUR_MS}
        team, _ = rules.team(day, lambda key, group=group: lookup.getter(key)(group))  # type: ignore[misc]
        if team != usage.team and (team, _holder_of(usage)) in payers:
            yield Move.as_billed(usage)


def _holder_of(usage: PricedUsage) -> tuple[object, ...]:
    return usage.cluster_id, usage.namespace, usage.account, usage.table_team


def _same_day_in(month: str, day: date) -> date:
    first = times.first_day(month)
    return first.replace(day=min(day.day, monthrange(first.year, first.month)[1]))
