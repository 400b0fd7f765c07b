"""Reads a column of times, in which nearly every cell is distinct, without parsing each.

Cells that differ only in their minutes and seconds are of one hour. `dates` parses that hour's first and last time, and
if those lie as far apart as they look, the others are found by addition. All other cells are parsed one by one, so a
cell's result and its error are always those of `dates.moment_in`.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import EARLIEST_MS, LATEST_MS, MINUTE_MS, SECOND_MS
from gpuledger.model.readings import Ints
from gpuledger.sources.tables.cells import BadCell, Cell
from gpuledger.sources.tables.dates import Moment
from gpuledger.sources.tables.distinct import encode, read_column

NO_MOMENT = 0, 0
# This is what follows a time's first colon. A fraction near half a millisecond is left for `dates` to round.
_AFTER_THE_HOUR = re.compile(r"([0-5]\d)(?::([0-5]\d(\.(?!\d{3}[45])\d+)?))?(?![\d.,:])", re.ASCII)
# The milliseconds in a unit of Unix time, by the number of digits.
_UNIX_UNITS_MS = {10: SECOND_MS, 13: 1}

ReadMoment = Callable[[Cell], Moment | None]


class _HourEnds(NamedTuple):
    """What follows the first colon in the first time of an hour and in its last, and how far apart those are."""

    first: str
    last: str
    apart_ms: int


def read_moments(cells: Sequence[Cell], read: ReadMoment, is_text: bool) -> tuple[Ints, dict[int, str]]:
    """Returns each cell's two instants, which are `NO_MOMENT` if it has none, and the causes of the bad cells."""
    moments = np.zeros((len(cells), 2), np.int64)
    if is_text:
        texts = pa.array(cells, pa.large_string())
        _fill_in_by_hour(moments, texts, read)
        _fill_in_unix_times(moments, texts)
    rest = np.flatnonzero(moments[:, 0] == 0).tolist()
    others = read_column([cells[index] for index in rest], lambda cell: read(cell) or NO_MOMENT, NO_MOMENT)
    moments[rest] = np.array(others.values, np.int64).reshape(-1, 2)[others.codes]
    return moments, {rest[position]: cause for position, cause in others.causes.items()}


def _fill_in_by_hour(moments: Ints, texts: pa.Array, read: ReadMoment) -> None:
    parts = pc.split_pattern(texts, ":", max_splits=1)
    rows = np.flatnonzero(pc.list_value_length(parts).to_numpy() == 2)
    heads, tails = (pc.list_element(parts.take(rows), side).dictionary_encode() for side in (0, 1))
    split = [_split_tail(tail) for tail in tails.dictionary.to_pylist()]
    forms, form_of_tail = encode([ends for _, ends in split])
    head, tail = heads.indices.to_numpy().astype(np.int64), tails.indices.to_numpy()
    hours, hour = np.unique(head * len(forms) + form_of_tail[tail], return_inverse=True)
    head_texts = heads.dictionary.to_pylist()
    cases = (divmod(one, len(forms)) for one in hours.tolist())
    starts = np.array([_read_hour(head_texts[own], forms[form], read) for own, form in cases], np.int64)
    starts, past_ms = starts.reshape(-1, 2)[hour], np.array([ms for ms, _ in split], np.int64)[tail]
    moments[rows] = np.where(starts > 0, starts + past_ms[:, None], 0)


def _split_tail(tail: str) -> tuple[int, _HourEnds | None]:
    """Returns how far into its hour a time is, from what follows its first colon, and the ends of that hour."""
    if not (found := _AFTER_THE_HOUR.match(tail)):
        return 0, None
    past_ms = int(found[1]) * MINUTE_MS + round(float(found[2] or 0) * SECOND_MS)
    if not found[2]:
        return past_ms, _HourEnds(f"00{tail[2:]}", f"59{tail[2:]}", 59 * MINUTE_MS)
    rest = re.sub(r"\d", "0", found[3] or "") + tail[found.end() :]
    return past_ms, _HourEnds(f"00:00{rest}", f"59:59{rest}", 59 * MINUTE_MS + 59 * SECOND_MS)


def _read_hour(head: str, ends: _HourEnds | None, read: ReadMoment) -> Moment:
    """Returns the start of an hour, or `NO_MOMENT` if its times must be parsed one by one."""
    try:
        if ends and (first := read(f"{head}:{ends.first}")):
            is_even = read(f"{head}:{ends.last}") == (first[0] + ends.apart_ms, first[1] + ends.apart_ms)
            return first if is_even else NO_MOMENT
    except BadCell:
        pass
    return NO_MOMENT


def _fill_in_unix_times(moments: Ints, texts: pa.Array) -> None:
    digits = pc.if_else(pc.ascii_is_decimal(texts), pc.binary_length(texts), 0).to_numpy()
    for length, unit_ms in _UNIX_UNITS_MS.items():
        rows = np.flatnonzero(digits == length)
        times_ms = texts.take(rows).cast(pa.int64()).to_numpy() * unit_ms
        moments[rows] = np.where((times_ms >= EARLIEST_MS) & (times_ms < LATEST_MS), times_ms, 0)[:, None]
