"""Finds how much each counter rose at each sample, and sums the rises by server and slot (rule 20).

A rise depends only on the samples of the `MARGIN_MS` before it, and on its series' last sample within
`LONGEST_GAP_MS`. So a slot's sums are the same whatever else is counted with it.
"""

from collections.abc import Hashable, Iterable
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from gpuledger.core.times import DAY_MS, MINUTE_MS, SECOND_MS, Interval
from gpuledger.metering.tokens.repeats import choose_repeats, find_rivals
from gpuledger.metering.tokens.twins import find_twins
from gpuledger.model.counters import SLOT_SCHEMA, SUMMED, Counters, Figure
from gpuledger.model.readings import Ints, Mask

MARGIN_MS = 15 * MINUTE_MS
LONGEST_GAP_MS = DAY_MS
# A counter that goes on over a gap of up to this loses no tokens, and puts none far from their hour. A scrape that
# comes once an hour may be a little late.
_SLOWEST_SCRAPE_MS = 65 * MINUTE_MS
# A sample has the time at which its scrape began, so two scrapes can see a counter in the other order. The first limit
# is Prometheus's usual timeout. The second is for samples whose labels show two scrapers, whose clocks may differ.
_OVERTAKEN_MS, _OVERTAKEN_BY_OTHER_MS = 10 * SECOND_MS, MINUTE_MS
_MOST_OVERTAKING = 3
# A process works its start out from the boot time, which wavers.
_SAME_START_MS = 2 * SECOND_MS
# No counter rises by this many tokens between two scrapes.
_MOST_AT_FIRST = 10**7
# A server that has counted this many tokens has finished a request, and so has shown all but its cached tokens.
_LONG_IN_USE = 10**6
_NOT_KNOWN = -1
_STARTS = (Figure.CREATED, Figure.STARTED)


class _Sorted(NamedTuple):
    """Samples in the order of their counter and time, with one for each instant."""

    position: Ints
    """A number that is made of the counter and the time, and rises."""
    counter: Ints
    row: Ints
    times_ms: Ints
    values: Ints


def keys_without_past(counters: Counters, start_ms: int) -> set[str]:
    """Returns the keys of the counters that have samples from `start_ms` on, and none before."""

    def keys(chosen: Mask) -> set[str]:
        rows = np.flatnonzero(np.bincount(counters.row[chosen], minlength=1))
        return {counters.series[row].key for row in rows if counters.series[row].figure not in _STARTS}

    is_earlier = counters.times_ms < start_ms
    return keys(~is_earlier) - keys(is_earlier)


def sum_rises(counters: Counters, interval: Interval, slot_ms: int) -> pa.Table:
    """Returns the sums of the interval's slots. The series must be sorted, and the samples include the earlier ones."""
    is_count = np.array([one.figure not in _STARTS for one in counters.series], bool)[counters.row]
    if not is_count.any():
        return SLOT_SCHEMA.empty_table()
    key, target = _number(one.key for one in counters.series), _number(one.target for one in counters.series)
    samples = _sort(counters, is_count, key)
    gap_ms = np.diff(samples.times_ms, prepend=0)
    has_past = (np.diff(samples.counter, prepend=-1) == 0) & (gap_ms <= LONGEST_GAP_MS)
    is_continuous = has_past & (gap_ms <= MARGIN_MS)

    created_ms = _value_in_same_scrape(counters, Figure.CREATED, key, samples)
    started_ms = _value_in_same_scrape(counters, Figure.STARTED, target, samples)
    restarted = _began_again(created_ms, samples, is_continuous) | _began_again(started_ms, samples, is_continuous)
    stream = _number(one.stream for one in counters.series)[samples.row]
    goes_on = has_past & ~restarted & ~_fell(samples.values, gap_ms, stream)
    rises = np.where(goes_on, np.maximum(samples.values - _highest_before(samples, goes_on), 0), samples.values)

    first = np.flatnonzero(~has_past & (samples.values > 0) & (samples.times_ms >= interval[0]))
    if len(first):
        began_ms = np.where(created_ms[first] == _NOT_KNOWN, started_ms[first], created_ms[first])
        is_new = began_ms >= samples.times_ms[first] - MARGIN_MS
        joins = ~is_new & (created_ms[first] == _NOT_KNOWN) & _joins_a_scrape(target, samples, is_continuous, first)
        is_new[joins] = _could_be_new(counters, samples, rises, is_continuous, first[joins])
        rises[first[~is_new]] = 0
    rivals = chain(find_rivals(counters, interval, slot_ms), find_twins(counters, interval, slot_ms, MARGIN_MS))
    for slot, jobs in rivals:
        positions = [_find_samples(samples, np.unique(key[rows]), slot) for rows in jobs]
        rises[choose_repeats(slot, positions, samples.times_ms, gap_ms, has_past, is_continuous)] = 0
    is_read = is_continuous | (goes_on & (gap_ms <= _SLOWEST_SCRAPE_MS))
    return _sum_by_slot(counters, samples, rises, np.where(is_read, gap_ms, 0), interval, slot_ms)


def _number(values: Iterable[Hashable]) -> Ints:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)


def _position(number: Ints, times_ms: Ints) -> Ints:
    # The time takes 42 bits until the year 2109.
    return (number << 42) + times_ms


def _sort(counters: Counters, chosen: Mask, counter_of_row: Ints) -> _Sorted:
    """Sorts the chosen samples. Of two values for one instant, the higher stays."""
    row, times_ms, values = counters.row[chosen].astype(np.int64), counters.times_ms[chosen], counters.values[chosen]
    position = _position(counter_of_row[row], times_ms)
    order = np.argsort(position, kind="stable")
    position, row, values = position[order], row[order], values[order]
    first = np.flatnonzero(np.diff(position, prepend=-1))
    if len(first) < len(position):
        # Where settings gave one sample two meanings, the later series is the one that names more.
        position, row, values = position[first], np.maximum.reduceat(row, first), np.maximum.reduceat(values, first)
    return _Sorted(position, position >> 42, row, position & (2**42 - 1), values)


def _value_in_same_scrape(counters: Counters, figure: Figure, number_of_row: Ints, samples: _Sorted) -> Ints:
    """Returns, for each sample, the value that the series of this figure with the same number had at that instant."""
    chosen = np.array([one.figure == figure for one in counters.series])[counters.row]
    if not chosen.any():
        return np.full(len(samples.row), _NOT_KNOWN)
    known, wanted = _sort(counters, chosen, number_of_row), _position(number_of_row[samples.row], samples.times_ms)
    index = np.minimum(np.searchsorted(known.position, wanted), len(known.position) - 1)
    return np.where(known.position[index] == wanted, known.values[index], _NOT_KNOWN)


def _began_again(began_ms: Ints, samples: _Sorted, is_continuous: Mask) -> Mask:
    """Tells where a start shows a reset. Two starts are compared if possible, since they are by the same clock."""
    before_ms = np.roll(began_ms, 1)
    can_compare = is_continuous & (before_ms != _NOT_KNOWN)
    return began_ms > np.where(can_compare, before_ms + _SAME_START_MS, np.roll(samples.times_ms, 1))


def _fell(values: Ints, gap_ms: Ints, stream: Ints) -> Mask:
    """Tells where a counter fell, other than by a little because one scrape overtook another."""
    before = np.roll(values, 1)
    is_close = gap_ms < np.where(stream == np.roll(stream, 1), _OVERTAKEN_MS, _OVERTAKEN_BY_OTHER_MS)
    return (values < before) & ~(is_close & (2 * values >= before))


def _highest_before(samples: _Sorted, goes_on: Mask) -> Ints:
    """Returns the highest of each sample's last few predecessors, so that an overtaken scrape adds nothing twice."""
    highest, is_unbroken = np.roll(samples.values, 1), goes_on.copy()
    if not (goes_on & (samples.values < highest)).any():
        return highest
    for back in range(2, _MOST_OVERTAKING + 2):
        is_unbroken &= np.roll(goes_on, back - 1) & (samples.times_ms - np.roll(samples.times_ms, back) <= MARGIN_MS)
        highest = np.where(is_unbroken, np.maximum(highest, np.roll(samples.values, back)), highest)
    return highest


def _joins_a_scrape(target: Ints, samples: _Sorted, is_continuous: Mask, first: Ints) -> Mask:
    """Tells which first samples come in a scrape that also continues an older counter.

    Their target was then being scraped without them. If a target gets new labels, all its counters are new at once.
    """
    scrape = _position(target[samples.row], samples.times_ms)
    return np.isin(scrape[first], scrape[is_continuous & np.isin(samples.times_ms, samples.times_ms[first])])


def _could_be_new(counters: Counters, samples: _Sorted, rises: Ints, is_continuous: Mask, first: Ints) -> Mask:
    """Tells which of the counters that join a scrape may have just begun.

    The others are old, and were kept out until now by a scrape's filter or by the settings.
    """
    if not len(first):
        return np.zeros(0, bool)
    scrapes = _position(_number((one.target, one.server) for one in counters.series)[samples.row], samples.times_ms)
    beside: dict[int, list[tuple[Figure, int, int]]] = {}
    for at in np.flatnonzero(np.isin(scrapes, scrapes[first])).tolist():
        one, rise = counters.series[samples.row[at]], int(rises[at])
        before = int(samples.values[at]) - rise if is_continuous[at] else 0
        beside.setdefault(scrapes[at], []).append((one.figure, before, rise))

    def could_be_new(at: int) -> bool:
        one, value = counters.series[samples.row[at]], int(samples.values[at])
        scrape = beside[scrapes[at]]
        if one.figure == Figure.CACHED:
            return value <= min(_MOST_AT_FIRST, sum(rise for figure, _, rise in scrape if figure == Figure.INPUT))
        tokens_before = sum(before for figure, before, _ in scrape if figure in (Figure.INPUT, Figure.OUTPUT))
        if tokens_before >= _LONG_IN_USE and not any(before for figure, before, _ in scrape if figure == one.figure):
            return False
        return all(rise <= _MOST_AT_FIRST for figure, _, rise in scrape if figure in (Figure.INPUT, Figure.OUTPUT))

    return np.array([could_be_new(at) for at in first.tolist()], bool)


def _find_samples(samples: _Sorted, counter: Ints, during: Interval) -> Ints:
    """Returns the positions of some counters' samples in an interval."""
    starts, ends = (np.searchsorted(samples.position, (counter << 42) + edge_ms) for edge_ms in during)
    return np.concatenate([np.arange(start, end) for start, end in zip(starts, ends, strict=True)])


def _sum_by_slot(
    counters: Counters, samples: _Sorted, rises: Ints, seen_ms: Ints, interval: Interval, slot_ms: int
) -> pa.Table:
    """Sums the rises. A figure is null in a slot where the server had no such counter."""
    inside = (samples.times_ms >= interval[0]) & (samples.times_ms < interval[1])
    if not inside.any():
        return SLOT_SCHEMA.empty_table()
    servers = sorted({one.server for one in counters.series})
    number_of = {server: number for number, server in enumerate(servers)}
    server_of_row = np.array([number_of[one.server] for one in counters.series])
    row, slot = samples.row[inside], (samples.times_ms[inside] - interval[0]) // slot_ms
    counter, slots = samples.counter[inside], int(slot.max()) + 1
    # The samples of one counter in one slot lie side by side. They go to the server that names the most.
    first = np.flatnonzero(np.diff(counter * slots + slot, prepend=-1))
    row, slot = np.maximum.reduceat(row, first), slot[first]
    rises, seen_ms = np.add.reduceat(rises[inside], first), np.add.reduceat(seen_ms[inside], first)
    cells, cell = np.unique(slot * len(servers) + server_of_row[row], return_inverse=True)
    names = pa.array([msgspec.json.encode(server).decode() for server in servers])
    columns = [pa.array(interval[0] + cells // len(servers) * slot_ms), names.take(cells % len(servers))]
    for figure in SUMMED:
        own, sums = np.array([one.figure == figure for one in counters.series])[row], np.zeros(len(cells), np.int64)
        np.add.at(sums, cell[own], rises[own])
        columns.append(pa.array(sums, mask=np.bincount(cell[own], minlength=len(cells)) == 0))
    longest_ms = np.zeros(len(cells), np.int64)
    np.maximum.at(longest_ms, cell, seen_ms)
    return pa.table([*columns, pa.array(longest_ms)], schema=SLOT_SCHEMA)
