"""Sums priced usage for the pools, and finds what the pools leave to the platform (rule 16)."""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from operator import attrgetter
from typing import Any, NamedTuple

from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.rules.pools import Division, Kind, Use, by_pool
from gpuledger.billing.rules.supplies import name_of
from gpuledger.core import times
from gpuledger.core.times import HOUR_US, Interval

# This gives the fields of a `Kind`. Building one for each of a month's many groups would be slow.
kind_fields = attrgetter(*Kind._fields)


class IdleKey(NamedTuple):
    """What tells the platform's lines apart. A pool that has no usage at all has no cluster."""

    cluster: str | None
    gpu_model: str | None
    place: str | None
    """The entry's place in the settings. The pools that are neither named nor for some nodes go together, with None."""
    name: str | None
    is_write_off: bool = False


def sum_uses(lines: Iterable[PricedUsage]) -> list[Use]:
    """Sums the usage that is in the books and in a pool, by all that decides its weight there."""
    sums: dict[tuple[tuple[Any, ...], bool], list[int]] = {}
    for line in lines:
        if line.in_books and line.supply.pools:
            own = sums.setdefault((kind_fields(line), line.team is not None), [0, 0, 0, 0])
            own[0] += line.priced_us
            own[1] += line.time_us
            own[2] += line.power_measured_us
            own[3] += line.energy_joules
    return [
        Use(Kind(*kind), billed_us if is_paid else None, *rest) for (kind, is_paid), (billed_us, *rest) in sums.items()
    ]


def with_uses(
    lines: Sequence[PricedUsage], divisions: Iterable[tuple[str, Division]]
) -> Iterator[tuple[str, Division, list[Use]]]:
    """Yields each month and division with the usage among `lines` that it covers."""
    month_now, covered = "", {}
    for month, division in divisions:
        if month != month_now:
            first, following = times.first_day(month), times.first_day(times.month_after(month))
            month_now, covered = month, by_pool(sum_uses(one for one in lines if first <= one.day < following))
        yield month, division, covered.get(division.id, [])


def idle_cost(
    lines: Sequence[PricedUsage], divisions: Iterable[tuple[str, Division]], during: Interval
) -> dict[IdleKey, Fraction]:
    """Returns the money that no team pays of the pools in a period. `lines` are all of that period's usage."""
    idle: dict[IdleKey, Fraction] = {}
    unshared = [(month, one) for month, one in divisions if one.idle == "platform" or not one.weighted_hours]
    for _, division, uses in with_uses(lines, unshared):
        place = place_on_statement(division)
        for cluster, gpu_model, amount in _unpaid(division, uses, during):
            key = IdleKey(cluster, gpu_model, place, name_of(division.entry) or None, division.is_write_off)
            idle[key] = idle.get(key, Fraction()) + amount
    return {key: amount for key, amount in idle.items() if amount}


def place_on_statement(division: Division) -> str | None:
    """Returns the `place` of the `IdleKey` that a pool's idle cost goes under."""
    return division.id.place if name_of(division.entry) or division.entry.picks_nodes else None


def borne_by_usage(division: Division, use: Use) -> Fraction:
    """Returns the part of a pool that some usage pays, or would pay if it were not refunded."""
    return (use.billed_us or 0) * (division.price(use.kind) or Fraction()) / HOUR_US


def _unpaid(
    division: Division, uses: Sequence[Use], during: Interval
) -> Iterator[tuple[str | None, str | None, Fraction]]:
    """Yields a cluster, a GPU model and an amount for each part of a pool that the teams leave unpaid."""
    if division.life:
        paid = sum(borne_by_usage(division, use) for use in uses)
        yield division.id.cluster, division.life.gpu_model, division.amount_in(during) - paid
    elif not division.weighted_hours:
        yield None, None, division.amount_in(during)
    else:
        for use in uses:
            cost = use.capacity_us * division.capacity_price(use.kind) / HOUR_US
            yield use.kind.cluster, use.kind.gpu_model, cost - borne_by_usage(division, use)
