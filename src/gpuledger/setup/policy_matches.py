"""Finds the conditions of policies that fit nothing. An exemption with a typing error would protect nobody."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.core import times
from gpuledger.core.globs import globs_in, is_literal
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.types import Match
from gpuledger.setup.matches import read_held_usage


class PolicyCondition(NamedTuple):
    position: int
    """The policy's position in the settings, from 0."""
    key: str
    """Either `match` or `exempt`."""
    match: Match


def find_unmatched_conditions(snapshot: Snapshot, pricing: Pricing, during: Interval) -> list[PolicyCondition]:
    """Returns each `match`, and each table of `exempt`, that fits no held usage."""
    left = list(_list_conditions(pricing))
    keys = sorted({key for one in left for key in Filter.of_match(one.match).keys})
    for month in times.months_over(*during, pricing.settings.zone):
        if not left:
            break
        part = max(month[0], during[0]), min(month[1], during[1])
        values = [usage.values for usage in read_held_usage(snapshot, pricing, part, keys)]
        left = [one for one in left if not any(map(Filter.of_match(one.match).admits, values))]
    return left


def find_unmatched_budgets(settings: Settings) -> Iterator[tuple[int, str]]:
    """Yields each glob in a policy's `budget` that fits no budget which can hold work, with the policy's position."""
    budgets = [one for one in settings.budget if one.holders or one.match.keys() - {"cluster"}]
    names = [one.name for one in budgets if one.name]
    # A budget with no name is called after each of its holders, or else after its position.
    unnamed = [one.holders or "budget*" for one in budgets if not one.name]
    for position, policy in enumerate(settings.policy):
        for glob in globs_in(policy.budget or "*") if policy.when == "over_budget" else ():
            may_fit_unnamed = any(not is_literal(glob) or fnmatchcase(glob, holders) for holders in unnamed)
            if not may_fit_unnamed and not any(fnmatchcase(name, glob) for name in names):
                yield position, glob


def _list_conditions(pricing: Pricing) -> Iterator[PolicyCondition]:
    for position, policy in enumerate(pricing.settings.policy):
        if policy.match:
            yield PolicyCondition(position, "match", policy.match)
        yield from (PolicyCondition(position, "exempt", one) for one in policy.exempt)
