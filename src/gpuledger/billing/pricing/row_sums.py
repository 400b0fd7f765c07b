"""Adds priced usage up by some keys in columns, and exactly, however many rows or parts there are."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, cast

import numpy as np

from gpuledger.billing.pricing.costs import unit_costs
from gpuledger.billing.pricing.priced_usage import PartValues, PricedUsage
from gpuledger.billing.rules.apportion import apportion
from gpuledger.ledger.query.frames import examples_of

# The values of a row's keys, in the order of the keys.
Key = tuple[str | None, ...]
_MOST_IN_INT64 = 2**63 - 1


class RowSums:
    """Adds usage up by some keys, a column at a time. Each result has an element for each of `keys`.

    An *entry* is one group of usage or, if the group is split, one of its parts.
    """

    def __init__(self, held: Sequence[PricedUsage], keys: Sequence[str]) -> None:
        self._whole, self._split = [line for line in held if not line.parts], [line for line in held if line.parts]
        self._lines = [*self._whole, *self._split]
        self._entry_counts = [len(line.parts.sums["time_us"]) if line.parts else 1 for line in self._lines]
        ranked = {key: _rank_values(self._values_of_entries(key)) for key in keys}
        self._row_of_entry = np.zeros(sum(self._entry_counts), np.int64)
        self._row_count = min(len(self._row_of_entry), 1)
        for in_order, ranks in ranked.values():
            combined = self._row_of_entry * len(in_order) + ranks
            found, self._row_of_entry = _number_in_order(combined, self._row_count * len(in_order))
            self._row_count = len(found)
        examples = examples_of(self._row_of_entry, self._row_count)
        self.columns = {key: PartValues(own.choices, own.positions[examples]).to_list() for key, own in ranked.items()}
        """Each key's value in each row."""
        self._key_names = keys

    @cached_property
    def keys(self) -> list[Key]:
        """The distinct values of the keys, in order."""
        columns = [self.columns[key] for key in self._key_names]
        return list(zip(*columns, strict=True)) if columns else [()] * self._row_count

    def _values_of_entries(self, key: str) -> PartValues:
        choices = [line.values[key] for line in self._whole]
        positions, offsets = [np.arange(len(choices))], dict[int, int]()
        for own in [_values_of_parts(line, key) for line in self._split]:
            if id(own.choices) not in offsets:
                offsets[id(own.choices)] = len(choices)
                choices += own.choices
            positions.append(own.positions + offsets[id(own.choices)])
        return PartValues(choices, np.concatenate(positions))

    def sum(self, name: str) -> list[Any]:
        return self._add_up(self._sums_of_entries(name))

    def shares_of_cost(self, cost: int | None) -> list[int]:
        """Returns each row's cost in whole minor units. They add up to `cost`, by default the rows' rounded sum."""
        numerators, denominator = self.exact_costs()
        return apportion(numerators, cost, denominator)

    def exact_costs(self) -> tuple[list[int], int]:
        """Returns each row's cost in minor units, as a list of numerators and their one denominator."""
        unit_cost_at, denominator = unit_costs(self._lines)
        # A unit cost has a large denominator, so the products are Python's integers.
        unit_cost = self._spread([unit_cost_at[id(line.unit_price)] for line in self._lines], object)
        return self._add_up(self._sums_of_entries("priced_us") * unit_cost), denominator

    def count_prices(self) -> list[int]:
        """Returns how many of each row's entries have a price."""
        return self._add_up(self._spread([line.unit_price is not None for line in self._lines], np.int64))

    def _add_up(self, of_entries: np.ndarray) -> list[Any]:
        totals = np.zeros(self._row_count, of_entries.dtype)
        np.add.at(totals, self._row_of_entry, of_entries)
        return cast(list[Any], totals.tolist())

    def _spread(self, of_lines: list[Any], dtype: type) -> np.ndarray:
        return np.repeat(np.array(of_lines, dtype), self._entry_counts)

    def _sums_of_entries(self, name: str) -> np.ndarray:
        """Returns one sum of each entry, in a type in which they all add up exactly."""
        of_whole = list(map(attrgetter(name), self._whole))
        together = sum(of_whole) + sum(map(attrgetter(name), self._split))
        dtype = np.int64 if isinstance(together, int) and together <= _MOST_IN_INT64 else object
        of_parts = (one.parts.sums[one.priced_sum if name == "priced_us" else name] for one in self._split if one.parts)
        return np.concatenate([np.array(of_whole, dtype), *of_parts], dtype=dtype, casting="unsafe")


def keys_of_rows(line: PricedUsage, keys: Sequence[str]) -> list[Key]:
    """Returns the key of the row that some usage goes into or, if it is split, that of each of its parts."""
    if not line.parts:
        return [line.values_of(keys)]
    return list(zip(*(_values_of_parts(line, key).to_list() for key in keys), strict=True))


def _values_of_parts(line: PricedUsage, key: str) -> PartValues:
    assert line.parts
    if key in line.parts.values:
        return line.parts.values[key]
    return PartValues([line.values[key]], np.zeros(len(line.parts.sums["time_us"]), np.int64))


def _rank_values(values: PartValues) -> PartValues:
    """Returns the same values, with choices that are distinct and sorted. The last choice is the absent value."""
    used, numbers = _number_in_order(values.positions, len(values.choices))
    found = PartValues(values.choices, used).to_list()
    distinct = dict.fromkeys(found)
    in_order: list[str | None] = [*sorted(value for value in distinct if value is not None), None]
    rank_of = {value: rank for rank, value in enumerate(in_order)}
    return PartValues(in_order, np.fromiter(map(rank_of.__getitem__, found), np.int64, len(found))[numbers])


def _number_in_order(numbers: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct numbers in order, and the place of each number among them. All are below `bound`."""
    if bound > 2 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    # This needs no sorting.
    is_met = np.bincount(numbers, minlength=bound) > 0
    return np.flatnonzero(is_met), (np.cumsum(is_met) - 1)[numbers]
