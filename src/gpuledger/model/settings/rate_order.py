"""The order in which rates, and the prices of cloud nodes, are tried (rule 16)."""

from collections.abc import Iterable, Sequence
from datetime import date

from gpuledger.core.globs import globs_in, includes
from gpuledger.model.settings.schema import Rate
from gpuledger.model.settings.sections.costs import CloudNode
from gpuledger.model.settings.types import Match


def rate_order(rates: Sequence[Rate]) -> list[int]:
    """Returns the positions of the rates, in the order in which they are tried.

    Rates with the same `match` form a group, which stands where its first rate does. So a later price for one group
    never overtakes another group. Within a group, a rate that names a model comes first, and then the newest. Last,
    a rate for service units goes ahead of one for hours, which is left for the usage that is not Slurm's.
    """
    groups: dict[object, int] = {}
    ranks = []
    for position, rate in enumerate(rates):
        group = groups.setdefault(comparable(rate.match), position)
        newest = -(rate.start or date.min).toordinal()
        ranks.append((not rate.match, group, not rate.gpu_model, newest, rate.per_service_unit is None))
    return sorted(range(len(rates)), key=ranks.__getitem__)


def choose_rate(rates: Sequence[Rate], applying: Iterable[int]) -> Rate | None:
    """Returns the rate that wins among those that apply to some usage, which are given in the order of `rate_order`."""
    winner = None
    for position in applying:
        if winner is None or overtakes(rates, position, winner):
            winner = position
    return None if winner is None else rates[winner]


def overtakes(rates: Sequence[Rate], position: int, other: int) -> bool:
    """Tells whether the rate at `position` is an exception to one that is tried before it, and so wins over that one.

    An exception has a narrower `match`, and ranks higher by its model or its date. It can have no other purpose than
    to win, wherever it is written.
    """

    def rank(own: int) -> tuple[bool, date, int]:
        return bool(rates[own].gpu_model), rates[own].start or date.min, -own

    return rank(position) > rank(other) and _is_narrower(rates[position].match, rates[other].match)


def _is_narrower(narrow: Match, wide: Match) -> bool:
    """Tells whether `narrow` picks out a part of what `wide` takes, by one more key or by tighter globs."""
    if not wide or not wide.keys() <= narrow.keys() or comparable(narrow) == comparable(wide):
        return False
    are_inside = (
        [any(includes(glob, own) for glob in globs_in(globs)) for own in globs_in(narrow[key])]
        for key, globs in wide.items()
    )
    # With one more key, a list such as team = ["a", "b"] makes an exception to the rate of each of its teams.
    return all(map(any if len(narrow) > len(wide) else all, are_inside))


def cloud_order(entries: Sequence[CloudNode]) -> list[int]:
    """Returns the positions of the prices of cloud nodes, in the order in which they are tried.

    As with rates, entries with the same conditions form a group, in which the newest comes first.
    """
    groups: dict[object, int] = {}
    ranks = []
    for position, entry in enumerate(entries):
        group = groups.setdefault((entry.nodes, entry.cluster, comparable(entry.match)), position)
        ranks.append((group, -(entry.start or date.min).toordinal()))
    return sorted(range(len(entries)), key=ranks.__getitem__)


def comparable(match: Match) -> frozenset[tuple[str, frozenset[str]]]:
    """Returns a `match` in a form in which the order of its keys and globs makes no difference."""
    return frozenset((key, frozenset(globs_in(globs))) for key, globs in match.items())
