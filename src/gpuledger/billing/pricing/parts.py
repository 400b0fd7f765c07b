"""Splits priced usage by keys that no rule asks about, in columns.

A month by hour has hundreds of thousands of groups, but only a few hundred teams and prices. So the rules are asked
about those, and the hours come along with each as its `parts`. Only `measures.priced_rows` looks into them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from gpuledger.billing.pricing.lookup.key_lookup import KeyLookup, format_time_key
from gpuledger.billing.pricing.priced_usage import Parts, PartValues, PricedUsage
from gpuledger.billing.pricing.service_units import SERVICE_UNIT_SUMS, ServiceUnits
from gpuledger.billing.rules import models
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.ledger.query.frames import Text
from gpuledger.ledger.query.usage import UsageQuery
from gpuledger.model.keys import NODE_LABEL_PREFIX, TIME_KEYS, RollupGrain, key_named
from gpuledger.model.measures import HOLDER_SUMS
from gpuledger.model.settings.schema import Billing


def suits_parts(key: str) -> bool:
    """Tells whether a key can have so many values that usage is better split by it than grouped by it."""
    # Nodes with the same labels are summed as one already.
    return key == "day" or not (key_named(key).rollup is RollupGrain.HOLDERS or key.startswith(NODE_LABEL_PREFIX))


class _Decoded(NamedTuple):
    """The distinct values of a text column, which all groups of a query share."""

    encoded: pa.Array
    stored: list[str | None]
    of_key: list[str | None]
    """The same values, with None for an empty one."""


class PartReader:
    """Adds parts by some keys to a query, and turns what the query gives into `Parts`."""

    def __init__(self, keys: Sequence[str], lookup: KeyLookup, service_units: ServiceUnits, zone: ZoneInfo) -> None:
        self._zone, self._service_units = zone, service_units
        self._time_names = {key: cache(partial(format_time_key, key, zone=zone)) for key in keys if key in TIME_KEYS}
        self._column_keys = [key for key in keys if key not in TIME_KEYS and lookup.is_column(key)]
        self._getters = {key: lookup.getter(key) for key in keys if key not in (*TIME_KEYS, *self._column_keys)}
        self._columns = sorted(lookup.columns([*self._column_keys, *self._getters]))
        self._starts_ms = np.zeros(0, np.int64)
        self._choices: dict[str, Sequence[str | None]] = {}
        self._texts: dict[str, _Decoded] = {}

    def add_to(self, query: UsageQuery, terms: Billing) -> UsageQuery:
        """Returns the query with parts. Its groups must be read before the next query is made."""
        starts = self._starts(query.during)
        self._starts_ms = np.array(sorted({*starts.values()}), np.int64)
        self._choices = {key: list(map(name_of, self._starts_ms.tolist())) for key, name_of in self._time_names.items()}
        return replace(
            query,
            part_by=[*self._columns, "hour_ms"] if self._time_names else self._columns,
            part_starts=starts,
            part_sums=sorted({*_stored_sums(terms, bool(query.weighting)).values()}),
        )

    def read(self, stored: Mapping[str, Any], usage: PricedUsage, calibration: Fraction | None) -> Parts:
        """Returns the parts of some usage that has just been priced. `stored` is what the query gave for it."""
        sums = {name: stored[column] for name, column in _stored_sums(usage.terms, "billed_us" in stored).items()}
        none = np.zeros_like(sums["time_us"])
        sums.setdefault("estimated_us", none)
        if calibration:
            sums["effective_us"] = sums["effective_us"].astype(object) / calibration
        if usage.in_service_units:
            sums["billed_us"], sums["estimated_us"] = sums["time_us"], none
        elif not (usage.has_signal and usage.in_books):
            sums["billed_us"] = sums["estimated_us"] = none
        return Parts(self._values(stored, usage), sums | self._service_units.of_parts(usage, stored))

    def _values(self, stored: Mapping[str, Any], usage: PricedUsage) -> dict[str, PartValues]:
        values = {
            key: PartValues(names, np.searchsorted(self._starts_ms, stored["hour_ms"]))
            for key, names in self._choices.items()
        }
        for key in self._column_keys:
            values[key] = PartValues(self._decode(key, stored[key]).of_key, stored[key].codes)
        if self._getters:
            group, found = dict(vars(usage)), []
            for part in zip(*(self._to_list(name, stored[name]) for name in self._columns), strict=True):
                group.update(zip(self._columns, part))  # noqa: B905
                found.append([value_of(group) for value_of in self._getters.values()])
            for key, own in zip(self._getters, zip(*found, strict=True), strict=True):
                values[key] = PartValues(own, np.arange(len(own)))
        return values

    def _to_list(self, name: str, column: Text | np.ndarray) -> list[Any]:
        if isinstance(column, Text):
            return PartValues(self._decode(name, column).stored, column.codes).to_list()
        return list(column.tolist())

    def _decode(self, name: str, column: Text) -> _Decoded:
        if name not in self._texts or self._texts[name].encoded is not column.values:
            stored = column.values.to_pylist()
            self._texts[name] = _Decoded(column.values, stored, [value or None for value in stored])
        return self._texts[name]

    def _starts(self, during: Interval) -> dict[int, int]:
        """Maps each hour to the first hour that has the same values of the time keys."""
        first_hours: dict[tuple[str, ...], int] = {}
        return {
            hour_ms: first_hours.setdefault(tuple(name_of(hour_ms) for name_of in self._time_names.values()), hour_ms)
            for hour_ms in (times.hour_starts(*during, self._zone) if self._time_names else ())
        }


def _stored_sums(terms: Billing, is_weighted: bool) -> dict[str, str]:
    """Returns, for each of a holder's sums, the column of a query that it is taken from."""
    effective = models.effective(terms)
    columns = {name: name for name in HOLDER_SUMS if name not in SERVICE_UNIT_SUMS}
    columns |= {"effective_us": effective.column, "effective_measured_us": effective.measured_column}
    if not is_weighted:
        columns["billed_us"] = "time_us"
        del columns["estimated_us"]
    return columns
