"""Finds the counters of a server that two scrapers read under one job's name, and told apart by a label of the site's.

Nothing in such a label says that it is the scraper's and not the server's, so the samples decide. Two sets of series
are twins if they come from different scrapes, or differ in a label that the server never writes, and if their totals
keep step as only those of one counter do.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuledger.core.times import Interval
from gpuledger.model.counters import DIALECTS_WITH_FIXED_LABELS, SUMMED, Counters, Figure, Server
from gpuledger.model.readings import Ints

# A restart, or a scrape that overtakes the other, puts a few of a twin's samples out of step.
_LEAST_IN_STEP = 0.75
# Counters that rise less often than this can keep step by chance.
_FEWEST_RISES = 5


class _Series(NamedTuple):
    row: int
    times_ms: Ints
    values: Ints


class _Scraped(NamedTuple):
    """The series of one figure that one scraper read, with their total at each scrape."""

    rows: list[int]
    times_ms: Ints
    totals: Ints


def find_twins(
    counters: Counters, interval: Interval, slot_ms: int, margin_ms: int
) -> Iterator[tuple[Interval, list[list[int]]]]:
    """Yields each slot in which several scrapers have the same figure of one server, with the series of each."""
    for group in _groups_in_doubt(counters):
        for start_ms in range(*interval, slot_ms):
            slot = start_ms, start_ms + slot_ms
            present = []
            for one in group:
                first, inside, end = np.searchsorted(one.times_ms, (start_ms - margin_ms, *slot))
                if inside < end:
                    present.append(_Series(one.row, one.times_ms[first:end], one.values[first:end]))
            sets: list[list[_Scraped]] = []
            for scraped in _split_by_scraper(counters, present):
                if twins := next((own for own in sets if any(_keep_step(one, scraped) for one in own)), None):
                    twins.append(scraped)
                else:
                    sets.append([scraped])
            yield from ((slot, [one.rows for one in own]) for own in sets if len(own) > 1)


def find_lookalikes(counters: Counters) -> set[Server]:
    """Returns the servers with two counters that keep step and yet both count, since they may be two after all."""
    by_figure = defaultdict(list)
    for row, one in enumerate(counters.series):
        if one.figure in (Figure.INPUT, Figure.OUTPUT):
            by_figure[one.target, one.server, one.figure].append(row)
    servers = set()
    for group in _with_samples(counters, by_figure.values()):
        # Twins end at nearly the same value, so only neighbours are compared.
        rising = sorted(
            (one for one in group if np.count_nonzero(np.diff(one.values)) >= _FEWEST_RISES),
            key=lambda one: int(one.values[-1]),
        )
        for lower, higher in pairwise(rising):
            if _both_count(counters, lower, higher) and _keep_step(_add_up([lower]), _add_up([higher])):
                servers.add(counters.series[lower.row].server)
    return servers


def _both_count(counters: Counters, one: _Series, other: _Series) -> bool:
    """Tells whether two series of one figure are taken for two counters, though they could be two scrapers' of one."""
    first, second = counters.series[one.row], counters.series[other.row]
    if first.key == second.key:
        return False
    if first.stream != second.stream:
        # Each scrape job may have a server of its own at an address such as localhost:8000.
        return not first.server.pod
    return first.server.dialect not in DIALECTS_WITH_FIXED_LABELS and bool(np.isin(one.times_ms, other.times_ms).any())


def _groups_in_doubt(counters: Counters) -> Iterator[list[_Series]]:
    """Yields the series of each figure of one server and job, unless they are plainly from one scrape."""
    by_figure = defaultdict(list)
    for row, one in enumerate(counters.series):
        if one.figure in SUMMED:
            by_figure[one.target, one.server, one.figure, one.stream].append(row)
    for group in _with_samples(counters, by_figure.values()):
        instants = len(np.unique(np.concatenate([one.times_ms for one in group])))
        has_variants = len({counters.series[one.row].variant for one in group}) > 1
        if has_variants or instants > max(len(one.times_ms) for one in group):
            yield group


def _with_samples(counters: Counters, rows_of_groups: Iterable[list[int]]) -> Iterator[list[_Series]]:
    """Yields the series of each group that has several."""
    if not (groups := [rows for rows in rows_of_groups if len(rows) > 1]):
        return
    is_wanted = np.zeros(len(counters.series), bool)
    is_wanted[np.concatenate(groups)] = True
    own = counters.only(is_wanted[counters.row])
    order = np.argsort(own.row, kind="stable")
    edges = np.searchsorted(own.row[order], np.arange(len(counters.series) + 1))
    for rows in groups:
        group = []
        for row in rows:
            samples = order[edges[row] : edges[row + 1]]
            times_ms, first = np.unique(own.times_ms[samples], return_index=True)
            group.append(_Series(row, times_ms, own.values[samples[first]]))
        yield group


def _split_by_scraper(counters: Counters, series: Sequence[_Series]) -> list[_Scraped]:
    """Series that share an instant came in one scrape, unless their variants differ."""
    scrapers: list[tuple[str, set[int], list[_Series]]] = []
    for one in series:
        variant, instants, members = counters.series[one.row].variant, set(one.times_ms.tolist()), [one]
        others = []
        for other in scrapers:
            if other[0] == variant and not instants.isdisjoint(other[1]):
                instants |= other[1]
                members += other[2]
            else:
                others.append(other)
        scrapers = [*others, (variant, instants, members)]
    # The order decides between scrapers that fit a slot equally well, and must be the same in every slot.
    scrapers.sort(key=lambda scraper: (scraper[0], min(counters.series[one.row].key for one in scraper[2])))
    return [_add_up(members) for _, _, members in scrapers]


def _add_up(series: Sequence[_Series]) -> _Scraped:
    times_ms, scrape = np.unique(np.concatenate([one.times_ms for one in series]), return_inverse=True)
    totals = np.zeros(len(times_ms), np.int64)
    np.add.at(totals, scrape, np.concatenate([one.values for one in series]))
    return _Scraped([one.row for one in series], times_ms, totals)


def _keep_step(one: _Scraped, other: _Scraped) -> bool:
    """Tells whether each one's totals lie between those that the other had just before and just after."""
    is_between, is_telling = (np.concatenate(both) for both in zip(_fit(one, other), _fit(other, one), strict=True))
    if not is_telling.any():
        return bool(len(is_between) and one.totals.any())
    return bool(is_between[is_telling].mean() >= _LEAST_IN_STEP)


def _fit(one: _Scraped, other: _Scraped) -> tuple[np.ndarray, np.ndarray]:
    """Tells which of the other's totals lie between one's, and which of them say anything: standing still does not."""
    is_inside = (other.times_ms >= one.times_ms[0]) & (other.times_ms <= one.times_ms[-1])
    times_ms, totals = other.times_ms[is_inside], other.totals[is_inside]
    before = one.totals[np.maximum(np.searchsorted(one.times_ms, times_ms) - 1, 0)]
    after = one.totals[np.minimum(np.searchsorted(one.times_ms, times_ms, "right"), len(one.totals) - 1)]
    return (before <= totals) & (totals <= after), (before != totals) | (totals != after)
