"""Finds unbroken runs of minutes in minute masks, and sums arrays by group.

Row `i` has the mask `bits[i]`, with one bit for each minute of the hour that starts at the minute `hour[i]`. A run can
go on from one row into another row of the same assignment.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuledger.ledger.query.frames import Frame
from gpuledger.metering.readings.minute_masks import bits_between
from gpuledger.model.readings import Ints

# More than the minutes from 1970 to any time that a ledger takes.
MINUTES_PER_KEY = 2**26
_ROWS_AT_ONCE = 150_000


class RunPieces(NamedTuple):
    """The pieces of some runs, one for each row that a run passes through, ordered by assignment and time."""

    row: Ints
    first_minute: Ints
    stop_minute: Ints
    run_minutes: Ints
    """The length of the whole run that the piece belongs to."""


def count(bits: Ints) -> Ints:
    return np.bitwise_count(bits).astype(np.int64)


def in_batches(rows: Ints, owner: Ints) -> Iterator[Ints]:
    """Splits the rows into batches that keep each owner's together, since work on a row takes 20 times its memory."""
    batch_count = len(rows) // _ROWS_AT_ONCE + 1
    batch = owner[rows] % batch_count
    return (rows[batch == number] for number in range(batch_count))


def find_runs(bits: Ints, hour: Ints, assignment: Ints, at_least: int = 1) -> RunPieces:
    """Returns the pieces of the runs that last `at_least` so many minutes."""
    rows, found = np.flatnonzero(bits), [(np.empty(0, np.int64),) * 3]
    remaining = bits[rows]
    is_first = True
    while len(rows):
        lowest = remaining & -remaining
        rest = remaining & (remaining + lowest)
        first, length = count(lowest - 1), count(remaining ^ rest)
        # A short piece with other pieces on both sides of it cannot go on in another row, so it is dropped.
        kept = np.flatnonzero((length >= at_least) | (rest == 0) | is_first)
        found.append((rows[kept], first[kept], length[kept]))
        rows, remaining, is_first = rows[rest != 0], rest[rest != 0], False
    row, first, length = map(np.concatenate, zip(*found, strict=True))
    first += hour[row]
    starts = first + assignment[row].astype(np.int64) * MINUTES_PER_KEY
    order = np.argsort(starts)
    row, first, length, starts = row[order], first[order], length[order], starts[order]
    latest_stop = np.maximum.accumulate(starts + length)
    firsts = np.flatnonzero(starts > np.append(-1, latest_stop[:-1]))
    bounds = np.append(firsts, len(row))
    run_minutes = np.repeat(latest_stop[bounds[1:] - 1] - starts[firsts], np.diff(bounds))
    kept = np.flatnonzero(run_minutes >= at_least)
    return RunPieces(row[kept], first[kept], (first + length)[kept], run_minutes[kept])


def keep_long_runs(bits: Ints, hour: Ints, assignment: Ints, at_least: int) -> Ints:
    """Returns the masks with only the minutes that are in runs of `at_least` so many minutes."""
    kept = np.zeros(len(bits), np.int64)
    for own in in_batches(np.flatnonzero(bits), assignment):
        row, first, stop, _ = find_runs(bits[own], hour[own], assignment[own], at_least)
        row = own[row]
        np.bitwise_or.at(kept, row, bits_between(first - hour[row], stop - hour[row]))
    return kept


def merge_masks(bits: Ints, group: Ints, group_count: int) -> Ints:
    """Returns, for each group, the mask of the minutes that any of its members has."""
    result = np.zeros(group_count, np.int64)
    np.bitwise_or.at(result, group, bits)
    return result


def number_hours(owner: Ints, hour: Ints) -> tuple[Ints, int]:
    """Numbers the distinct pairs of an owner and an hour, and counts them."""
    return Frame({"owner": owner, "hour": hour}).number_groups(("owner", "hour"))


def reduce_by_group(how: np.ufunc, values: np.ndarray, group: Ints, start: float = 0) -> np.ndarray:
    """Returns, for each element, the result of reducing all values of its group with `how`."""
    result = np.full(group.max(initial=0) + 1, start, values.dtype)
    how.at(result, group, values)
    return result[group]


def sum_by_group(values: np.ndarray, group: Ints) -> Ints:
    return reduce_by_group(np.add, values.astype(np.int64, copy=False), group)


def split_by(chosen: Ints, key: Ints) -> Iterator[Ints]:
    """Splits the indices in `chosen` into one array for each value that they have in `key`."""
    own = key[chosen]
    # NumPy sorts small integers by radix.
    chosen = chosen[np.argsort(own.astype(np.min_scalar_type(own.max(initial=0))), kind="stable")]
    bounds = [*np.flatnonzero(np.diff(key[chosen], prepend=-1)).tolist(), len(chosen)]
    return (chosen[first:stop] for first, stop in pairwise(bounds))
