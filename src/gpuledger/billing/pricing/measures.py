"""Adds priced usage up into the rows that reports show, by the table in `model.measures`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, cast

from gpuledger.billing.pricing.costs import money_if_priced
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.row_sums import Key as Key
from gpuledger.billing.pricing.row_sums import RowSums
from gpuledger.billing.rules.apportion import as_money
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
    columns: dict[str, Iterable[Any]] = dict(rows.columns)
    columns |= measure_columns(measures, rows)
    priced = zip(rows.shares_of_cost(cost), rows.count_prices(), strict=True)
    columns["cost"] = [as_money(share, digits) if count else None for share, count in priced]
    return columns


def measure_columns(measures: Sequence[Measure], rows: RowSums) -> dict[str, Iterable[Any]]:
    """Returns a column for each of a holder's measures."""
    sums = {name: rows.sum(name) for name in sums_for(measures)}
    return {measure.name: map(measure.formula, *(sums[name] for name in measure.sums)) for measure in measures}


def _as_rows(columns: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    # Passing `strict` to the inner zip would cost time on every row.
    return [dict(zip(columns, row)) for row in zip(*columns.values(), strict=True)]  # noqa: B905
