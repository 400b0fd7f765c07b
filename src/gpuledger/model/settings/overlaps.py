"""Finds the rules that can never apply, because earlier rules take all that they match.

Rules are indexed by the fixed parts of their globs, so that the work grows only in step with their number.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from itertools import islice, product
from math import prod
from typing import NamedTuple

from gpuledger.core.globs import fixed_ends, globs_in, includes, is_literal
from gpuledger.core.times import Interval, without
from gpuledger.model.settings.rate_order import overtakes, rate_order
from gpuledger.model.settings.schema import Rate, TeamRule
from gpuledger.model.settings.types import Dated, Match

# Past these limits a shadowed rule may go unnoticed, but a rule that can apply is never reported.
_MOST_COMPARED = 16
_MOST_CASES = 256


class _Earlier(NamedTuple):
    """An earlier rule, prepared for comparison with later ones."""

    position: int
    days: Interval
    globs: dict[str, tuple[frozenset[str], list[str]]]
    """For each key: the set of all its globs, and the list of those that have wildcards."""

    def takes(self, case: Mapping[str, str]) -> bool:
        """Returns whether this rule matches all that `case` does. A case has one glob for each key."""
        return all(
            key in case and (case[key] in every or any(includes(glob, case[key]) for glob in wild))
            for key, (every, wild) in self.globs.items()
        )


# What a rule is indexed by: a match key, which part of its glob is fixed ("whole", "start" or "end"), and that text.
_Anchor = tuple[str, str, str]
_ANYTHING: _Anchor = ("", "", "")


def days_of(rule: Dated) -> Interval:
    """Returns the days on which a rule is in force, as an interval of date ordinals."""
    return (rule.start or date.min).toordinal(), (rule.until or date.max).toordinal()


def conditions_of(rule: TeamRule) -> Match:
    """Returns a team rule's `match`, with the key that `name_from` needs to have a value."""
    return {rule.name_from: "*"} | rule.match if rule.name_from else rule.match


def find_shadowed(
    rules: Sequence[tuple[Dated, Match]], is_exception: Callable[[int, int], bool] = lambda _later, _earlier: False
) -> Iterator[tuple[int, list[int]]]:
    """Yields the position of each rule that can never be the first to match, with those of the rules that beat it.

    `is_exception` tells, by their positions, whether a rule wins over an earlier one all the same.
    """
    index: dict[_Anchor, list[_Earlier]] = {}
    for position, (rule, match) in enumerate(rules):
        if takers := _find_shadowing_rules(index, days_of(rule), match, partial(is_exception, position)):
            yield position, takers
            continue
        globs = {
            key: (frozenset(globs_in(own)), [glob for glob in globs_in(own) if not is_literal(glob)][:_MOST_COMPARED])
            for key, own in match.items()
        }
        # One key is enough to find a rule by. The key that the fewest other rules share narrows the search most.
        choices = [[_anchor(key, glob) for glob in globs_in(own)] for key, own in match.items()] or [[_ANYTHING]]
        for anchor in min(choices, key=lambda anchors: sum(len(index.get(anchor, ())) for anchor in anchors)):
            index.setdefault(anchor, []).append(_Earlier(position, days_of(rule), globs))


def find_beaten(rates: Sequence[Rate]) -> Iterator[tuple[int, list[int]]]:
    """Yields the position of each rate that never applies, with those of the rates that always win over it."""
    order = rate_order(rates)
    tried = [rates[position] for position in order]
    conditions = [(rate, rate.match | {"gpu_model": (rate.gpu_model or "*").lower()}) for rate in tried]
    for rate, match in conditions:
        if rate.per_service_unit is not None:
            match["scheduler"] = "slurm"
    for beaten, winners in find_shadowed(conditions, lambda one, other: overtakes(rates, order[one], order[other])):
        yield order[beaten], sorted(order[winner] for winner in winners)


def _find_shadowing_rules(
    index: Mapping[_Anchor, list[_Earlier]], days: Interval, match: Match, wins_over: Callable[[int], bool]
) -> list[int]:
    """Returns the positions of the earlier rules that together take all that a rule matches. Otherwise it is empty."""
    lists = [globs_in(globs) for globs in match.values()]
    if prod(map(len, lists)) > max(_MOST_CASES, sum(map(len, lists))):
        return []
    takers = set()
    for globs in product(*lists):
        case, left = dict(zip(match, globs, strict=True)), [days]
        for earlier in sorted(islice(_candidates(index, case), 4 * _MOST_COMPARED), key=lambda one: one.position):
            if earlier.takes(case) and (rest := without(left, [earlier.days])) != left:
                if wins_over(earlier.position):
                    return []
                takers.add(earlier.position)
                left = rest
        if left:
            return []
    return sorted(takers)


def _anchor(key: str, glob: str) -> _Anchor:
    if is_literal(glob):
        return key, "whole", glob
    start, end = fixed_ends(glob)
    return (key, "start", start) if len(start) >= len(end) else (key, "end", end)


def _candidates(index: Mapping[_Anchor, list[_Earlier]], case: Mapping[str, str]) -> Iterator[_Earlier]:
    """Yields the earlier rules whose anchors fit the case. No other rule can match all of it."""
    anchors = [_ANYTHING]
    for key, glob in case.items():
        lengths = range(min(len(glob), 256) + 1)
        anchors += [(key, "whole", glob), *((key, "start", glob[:length]) for length in lengths)]
        anchors += [(key, "end", glob[-length:]) for length in lengths[1:]]
    return (earlier for anchor in anchors if anchor in index for earlier in index[anchor][:_MOST_COMPARED])
