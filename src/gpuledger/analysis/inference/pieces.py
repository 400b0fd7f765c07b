"""Cuts what was served into pieces that each have one value of every key, either by pod or by caller."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from gpuledger.analysis.inference.calls import Call, Offering
from gpuledger.analysis.inference.served import Portion
from gpuledger.analysis.inference.tokens import Tokens, add_tokens, divide_tokens, subtract_tokens


class Spent(NamedTuple):
    """The GPU time, energy and money behind some tokens."""

    cost: Fraction | None = None
    """The exact cost in minor units, or None if the bill has none."""
    held_us: float = 0.0
    counted_us: float = 0.0
    """The held time in which the counters were read."""
    power_measured_us: float = 0.0
    energy_joules: float = 0.0

    def scale(self, part: Fraction) -> "Spent":
        return Spent(None if self.cost is None else self.cost * part, *(own * float(part) for own in self[1:]))


class Piece(NamedTuple):
    offering: Offering
    step_ms: int
    values: dict[str, str | None]
    """The values of the keys, except those of time. A key that the piece cannot know is absent."""
    tokens: Tokens
    spent: Spent
    unknown: frozenset[str] = frozenset()
    """The names of the counts in `tokens` that are not known."""


def add_spent(parts: Sequence[Spent]) -> Spent:
    costs = [one.cost for one in parts if one.cost is not None]
    _, *sums = zip(Spent(), *parts, strict=True)
    return Spent(sum(costs[1:], costs[0]) if costs else None, *map(sum, sums))


def cut_by_pod(offering: Offering) -> Iterator[Piece]:
    for portion in offering.portions:
        values: dict[str, str | None] = {"model": offering.model}
        if (usage := portion.usage) and portion.pod:
            values |= {"team": usage.team, "cluster": usage.cluster, "namespace": usage.namespace}
            values |= {"owner": portion.pod.owner, "gpu_model": usage.gpu_model}
        yield Piece(offering, portion.step_ms, values, portion.tokens, _spent_on(portion))


def cut_by_caller(offering: Offering) -> Iterator[Piece]:
    """Yields each call at the model's one price, as on a statement, and then what had no known caller.

    Where several teams run the model, each has a part of every call.
    """
    by_team: dict[str | None, list[Spent]] = defaultdict(list)
    for portion in offering.portions:
        if portion.usage:
            by_team[portion.usage.team].append(_spent_on(portion))
    teams = {team: add_spent(by_team[team]) for team in sorted(by_team, key=str)} or {None: Spent()}
    weights = [round(spent.held_us) for spent in teams.values()]
    known = [call for call in offering.calls if call.caller]
    calls = [(call, offering.part_for(call.tokens)) for call in known]
    for call, part in (*calls, *_find_unknown_calls(offering, known)):
        for (team, spent), tokens in zip(teams.items(), divide_tokens(call.tokens, weights), strict=True):
            values = {"model": offering.model, "team": team, "caller": call.caller, "caller_team": call.team}
            yield Piece(offering, call.step_ms, values, tokens, spent.scale(part), offering.unknown_by_caller)


def _find_unknown_calls(offering: Offering, known: Sequence[Call]) -> Iterator[tuple[Call, Fraction]]:
    """Yields, step by step, the tokens that no known caller accounts for, each with its part of the cost."""
    called = add_tokens(call.tokens for call in known)
    if not (part := 1 - offering.part_for(called)):
        return
    left = subtract_tokens(
        offering.served._replace(input=offering.counted.input, output=offering.counted.output), called
    )
    # What the gateway does not count belongs to all callers, and not to the unknown ones alone.
    left = left._replace(**dict.fromkeys(offering.unknown_by_caller, 0))
    balance: dict[int, int] = defaultdict(int)
    held_us: dict[int, int] = defaultdict(int)
    for portion in offering.portions:
        balance[portion.step_ms] += portion.tokens.total
        held_us[portion.step_ms] += portion.held_us
    for call in known:
        balance[call.step_ms] -= call.tokens.total
    # The two layers count a request at different moments, so a step's balance can be negative.
    weights = {step_ms: count for step_ms, count in balance.items() if count > 0} or held_us
    steps_ms, whole = sorted(weights), sum(weights.values())
    for step_ms, tokens in zip(steps_ms, divide_tokens(left, [weights[one] for one in steps_ms]), strict=True):
        own = Fraction(weights[step_ms], whole) if whole else Fraction(1, len(steps_ms))
        yield Call(step_ms, None, None, tokens), part * own


def _spent_on(portion: Portion) -> Spent:
    if (usage := portion.usage) is None:
        return Spent()
    part = float(portion.part)
    held_us = usage.time_us * part
    return Spent(
        portion.cost, held_us, held_us * portion.coverage, usage.power_measured_us * part, usage.energy_joules * part
    )
