"""The rule that says when a subject is idle, as pure functions of its minutes.

A mask here is one integer for all of a period. Its bit `n` stands for the minute that starts `n` minutes into it.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

# Nodes are scraped at different instants, so the data of one job's pods ends up to this many minutes apart.
_RAGGED_END_MINUTES = 2


class Minutes(NamedTuple):
    """The masks of one member of a subject, which is a pod or a run."""

    held: int
    idle: int
    """Every GPU that the member held was measured as idle."""
    not_idle: int
    """Some GPU worked, or has readings that cannot be believed. A held minute in neither mask was not read."""


class Stretch(NamedTuple):
    """A time in which a subject had the same members, and all of their GPUs were idle."""

    first: int
    stop: int

    def has(self, member: Minutes) -> bool:
        return bool(member.held >> self.first & 1)


def idle_stretches(members: Sequence[Minutes]) -> Iterator[Stretch]:
    """Yields a subject's stretches in order of time.

    One minute of work, or with no reading, ends a stretch. So does a member that joins or leaves: a new pod must not
    inherit the idle time of an old one, and a pod whose exporter has failed must not pass for one that has ended.
    """
    held = reduce(or_, (member.held for member in members), 0)
    idle, edges = held, 0
    for member in members:
        idle &= member.idle | ~member.held
        edges |= member.held ^ (member.held << 1)
        if held.bit_length() - member.held.bit_length() <= _RAGGED_END_MINUTES:
            idle &= (1 << member.held.bit_length()) - 1
    while idle:
        first = _lowest_bit(idle)
        stop = first + 1 + _lowest_bit((~idle | edges) >> (first + 1))
        yield Stretch(first, stop)
        idle = idle >> stop << stop


def current_stretch(members: Sequence[Minutes]) -> Stretch | None:
    """Returns the subject's last stretch, unless it has worked or gained a member since.

    Minutes with no reading may follow the stretch, as they do while telemetry lags. The caller judges its age.
    """
    stretch = max(idle_stretches(members), default=None)
    if stretch is None:
        return None
    for member in members:
        if member.not_idle >> stretch.stop or (member.held >> stretch.stop and not stretch.has(member)):
            return None
    return stretch


def _lowest_bit(mask: int) -> int:
    return (mask & -mask).bit_length() - 1
