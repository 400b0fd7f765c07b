"""Adds priced usage up into the rows that reports show, by the table in `model.measures`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, cast

import numpy as np

from gpuledger.billing.pricing.costs import money_if_priced, unit_costs
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.rules.apportion import apportion, as_money
from gpuledger.core.money import minor_digits
from gpuledger.model.measures import (
    FLEET_ENERGY,
    HEALTH_MEASURES,
    HOLDER_MEASURES,
    FleetMeasures,
    HealthMeasures,
    HolderMeasures,
    Measure,
    PricedMeasures,
    as_hours,
    sums_for,
)
from gpuledger.model.results.rows import ReportRow
from gpuledger.model.usage import PEAK_COLUMNS, Status

# The values of a row's keys, in the order of the keys.
Key = tuple[str | None, ...]
_MOST_IN_INT64 = 2**63 - 1


def total(lines: Iterable[PricedUsage], column: str) -> int:
    return sum(map(attrgetter(column), lines))


def with_status(lines: Iterable[PricedUsage], status: Status) -> list[PricedUsage]:
    wanted = status.value
    return [line for line in lines if line.status == wanted]


def grouped(lines: Iterable[PricedUsage], keys: Sequence[str]) -> dict[Key, list[PricedUsage]]:
    """Returns the usage by its values of the keys, in the order of those values."""
    if not keys:
        everything = list(lines)
        return {(): everything} if everything else {}
    groups: defaultdict[Key, list[PricedUsage]] = defaultdict(list)
    for line in lines:
        groups[line.values_of(keys)].append(line)
    return {key: groups[key] for key in in_key_order(groups)}


def in_key_order(keys: Iterable[Key]) -> list[Key]:
    """Returns the keys sorted, with absent values last."""
    keys = list(keys)
    try:
        # Most reports have no absent value, and the plain sort is far quicker.
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=lambda key: [(value is None, value or "") for value in key])


def compute_measures(measures: Sequence[Measure], lines: Sequence[PricedUsage]) -> dict[str, float | None]:
    """Returns the value of each measure over all of the usage."""
    totals = {
        name: _highest(lines, name) if name in PEAK_COLUMNS else total(lines, name) for name in sums_for(measures)
    }
    return {measure.name: measure.of(totals) for measure in measures}


def _highest(lines: Iterable[PricedUsage], column: str) -> int | None:
    peaks = (line.column(column) for line in lines)
    return max((peak for peak in peaks if peak is not None), default=None)


def holder_measures(held: Sequence[PricedUsage]) -> HolderMeasures:
    return cast(HolderMeasures, compute_measures(HOLDER_MEASURES, held))


def priced_measures(held: Sequence[PricedUsage], cost: int, currency: str) -> PricedMeasures:
    """Returns a holder's measures, with `cost` minor units as the cost if any of the usage has a price."""
    return {**holder_measures(held), "cost": money_if_priced(cost, held, currency)}


def compute_for_each(measures: Sequence[Measure], groups: Collection[Sequence[PricedUsage]]) -> list[dict[str, Any]]:
    """Returns `compute_measures` of each group, for measures that have no peak. Over many groups it is far quicker."""
    sums = {}
    for name in sums_for(measures):
        value_of = attrgetter(name)
        # Most groups have one member, and need no adding.
        sums[name] = [value_of(lines[0]) if len(lines) == 1 else sum(map(value_of, lines)) for lines in groups]
    return _as_rows(_measure_columns(measures, sums))


def health_measures(held: Sequence[PricedUsage]) -> HealthMeasures:
    """Returns the measures of memory and temperature. The usage must have been read with `HEALTH_SUMS`."""
    return cast(HealthMeasures, compute_measures(HEALTH_MEASURES, held))


def fleet_measures(lines: Sequence[PricedUsage], has_inventory: bool) -> FleetMeasures:
    """Returns the fleet's totals. Its size takes cards, nodes that Kubernetes lists, or an inventory."""

    def hours_with(status: Status) -> float:
        return as_hours(total(with_status(lines, status), "time_us"))

    size_is_known = has_inventory or any(line.on_card or line.listed_us for line in lines)
    return FleetMeasures(
        capacity_gpu_hours=as_hours(total(lines, "time_us")) if size_is_known else None,
        free_gpu_hours=hours_with(Status.FREE) if size_is_known else None,
        unavailable_gpu_hours=hours_with(Status.UNAVAILABLE),
        unknown_gpu_hours=hours_with(Status.UNKNOWN) if size_is_known else None,
        fleet_energy_kwh=compute_measures([FLEET_ENERGY], lines)[FLEET_ENERGY.name],
    )


def priced_rows(
    held: Sequence[PricedUsage], keys: Sequence[str], currency: str, cost: int | None = None
) -> list[ReportRow]:
    """Returns a row for each distinct value of the keys, with the keys, the holder's measures and the cost.

    The rows' costs add up to `cost`, in minor units, which is by default their exact sum, rounded (rule 17).
    """
    return cast(list[ReportRow], _as_rows(priced_columns(held, keys, HOLDER_MEASURES, currency, cost)))


def priced_columns(
    held: Sequence[PricedUsage], keys: Sequence[str], measures: Sequence[Measure], currency: str, cost: int | None
) -> dict[str, Iterable[Any]]:
    """Returns the columns of such rows, for any of a holder's measures. The rows are in the order of their keys."""
    rows, digits = RowSums(held, keys), minor_digits(currency)
    columns: dict[str, Iterable[Any]] = {name: [key[place] for key in rows.keys] for place, name in enumerate(keys)}
    columns |= _measure_columns(measures, {name: rows.sum(name) for name in sums_for(measures)})
    priced = zip(rows.shares_of_cost(cost), rows.count_prices(), strict=True)
    columns["cost"] = [as_money(share, digits) if count else None for share, count in priced]
    return columns


class RowSums:
    """Adds usage up by some keys, a column at a time. Each result has an element for each of `keys`.

    An *entry* is one group of usage or, if the group is split, one of its parts.
    """

    def __init__(self, held: Sequence[PricedUsage], keys: Sequence[str]) -> None:
        self._whole, self._split = [line for line in held if not line.parts], [line for line in held if line.parts]
        self._lines = [*self._whole, *self._split]
        entry_keys = [line.values_of(keys) for line in self._whole]
        self._entry_counts = [1] * len(self._whole)
        for line in self._split:
            entry_keys += (own := keys_of_rows(line, keys))
            self._entry_counts.append(len(own))
        self.keys = in_key_order(dict.fromkeys(entry_keys))
        """The distinct values of the keys, in order."""
        row_of_key = {key: row for row, key in enumerate(self.keys)}
        self._row_of_entry = np.fromiter(map(row_of_key.__getitem__, entry_keys), np.int64, len(entry_keys))

    def sum(self, name: str) -> list[Any]:
        return self._add_up(self._sums_of_entries(name))

    def shares_of_cost(self, cost: int | None) -> list[int]:
        """Returns each row's cost in whole minor units. They add up to `cost`, by default the rows' rounded sum."""
        unit_cost_at, denominator = unit_costs(self._lines)
        # A unit cost has a large denominator, so the products are Python's integers.
        unit_cost = self._spread([unit_cost_at[id(line.unit_price)] for line in self._lines], object)
        return apportion(self._add_up(self._sums_of_entries("priced_us") * unit_cost), cost, denominator)

    def count_prices(self) -> list[int]:
        """Returns how many of each row's entries have a price."""
        return self._add_up(self._spread([line.unit_price is not None for line in self._lines], np.int64))

    def _add_up(self, of_entries: np.ndarray) -> list[Any]:
        totals = np.zeros(len(self.keys), of_entries.dtype)
        np.add.at(totals, self._row_of_entry, of_entries)
        return cast(list[Any], totals.tolist())

    def _spread(self, of_lines: list[Any], dtype: type) -> np.ndarray:
        return np.repeat(np.array(of_lines, dtype), self._entry_counts)

    def _sums_of_entries(self, name: str) -> np.ndarray:
        """Returns one sum of each entry, in a type in which they all add up exactly."""
        of_whole = list(map(attrgetter(name), self._whole))
        together = sum(of_whole) + total(self._split, name)
        dtype = np.int64 if isinstance(together, int) and together <= _MOST_IN_INT64 else object
        of_parts = (one.parts.sums[one.priced_sum if name == "priced_us" else name] for one in self._split if one.parts)
        return np.concatenate([np.array(of_whole, dtype), *of_parts], dtype=dtype, casting="unsafe")


def keys_of_rows(line: PricedUsage, keys: Sequence[str]) -> list[Key]:
    """Returns the key of the row that some usage goes into or, if it is split, that of each of its parts."""
    if not (parts := line.parts):
        return [line.values_of(keys)]
    count = len(parts.sums["time_us"])
    columns = (parts.values[key] if key in parts.values else repeat(line.values[key], count) for key in keys)
    return list(zip(*columns, strict=True))


def _measure_columns(
    measures: Sequence[Measure], sums: Mapping[str, Sequence[Any]]
) -> dict[str, Iterable[float | None]]:
    """Returns a column for each measure, given a column for each of their sums."""
    return {measure.name: map(measure.formula, *(sums[name] for name in measure.sums)) for measure in measures}


def _as_rows(columns: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    # Passing `strict` to the inner zip would cost time on every row.
    return [dict(zip(columns, row)) for row in zip(*columns.values(), strict=True)]  # noqa: B905
