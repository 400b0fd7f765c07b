"""Works out what each kind of hardware cost in a period, and the rate at which it would have broken even."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, cast, get_args

from gpuledger.analysis.usage.findings import hours_text, require_signal
from gpuledger.analysis.usage.usage import not_ingested
from gpuledger.billing.pricing import measures, pool_findings
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.pooling import with_uses
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules import assets
from gpuledger.billing.rules.apportion import apportion, as_money, as_rate, round_minor_units
from gpuledger.billing.rules.pools import CostPart, Division, Use
from gpuledger.billing.rules.supplies import name_of
from gpuledger.core import times
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_US, Interval
from gpuledger.model.measures import FLEET_ENERGY, as_hours
from gpuledger.model.results.costs import BreakEvenRates, BreakEvenRow, CostFigures
from gpuledger.model.settings.schema import Settings
from gpuledger.model.usage import Status

_PARTS: tuple[CostPart, ...] = get_args(CostPart)
# A rate is given to a hundredth of the currency's minor unit.
_MORE_DECIMALS = 2


class _Hardware(NamedTuple):
    gpu_model: str | None
    cluster: str | None
    supply: str | None


@dataclass
class _Sums:
    """The usage and the exact cost of one row."""

    usage: list[PricedUsage] = field(default_factory=list)
    costs: defaultdict[CostPart, Fraction] = field(default_factory=lambda: defaultdict(Fraction))
    unseen_us: int = 0
    """The time of cloud nodes' GPUs that no usage row accounts for, such as the minutes in which a node starts."""

    @property
    def cost(self) -> Fraction:
        return sum(self.costs.values(), Fraction())


def find_break_even_rates(
    biller: Biller, period: Interval, by: Sequence[str], where: Filter, occupancy: float
) -> BreakEvenRates:
    """Returns the cost of the hardware in a period. Over a whole month, it is all that the month's pools come to."""
    settings, charges = biller.pricing.settings, biller.charges(period, ())
    require_signal(charges.held)
    divisions = sorted([*charges.divisions, *charges.unpooled], key=lambda one: one[0])
    lines = [line for line in (*charges.fleet, *charges.declared, *charges.unused) if line.in_books]
    rows: defaultdict[measures.Key, _Sums] = defaultdict(_Sums)

    def row_of(hardware: _Hardware) -> _Sums:
        values = hardware._asdict()
        return rows[tuple(values[key] for key in by)] if where.admits(values) else _Sums()

    for _, division, uses in with_uses(lines, divisions):
        for hardware, amount in _spread(division, uses, period):
            own = row_of(hardware)
            own.unseen_us += max(0, division.life_gpu_us(period) - sum(use.capacity_us for use in uses))
            for part, whole in division.parts.items():
                own.costs[part] += whole * amount / division.amount if amount else 0
    without_cost = []
    for line in lines:
        own = row_of(_Hardware(line.gpu_model, line.cluster, line.supply.name or None))
        # The hours of hardware that has no cost would make the rest of its model look cheap.
        if line.supply.pools or not own.costs:
            own.usage.append(line)
        else:
            without_cost.append(line)

    keys, scale = measures.in_key_order(rows), 10 ** minor_digits(settings.currency)
    shares = apportion([rows[key].cost * scale for key in keys])
    figures = [_figures(rows[key], units, occupancy, settings) for key, units in zip(keys, shares, strict=True)]
    return BreakEvenRates(
        start=times.to_datetime(period[0]),
        end=times.to_datetime(period[1]),
        currency=settings.currency,
        provisional=any(division.is_running for _, division in divisions),
        occupancy=occupancy,
        by=list(by),
        rows=[
            cast(BreakEvenRow, dict(zip(by, key, strict=True)) | own) for key, own in zip(keys, figures, strict=True)
        ],
        totals=_totals(list(rows.values()), figures, occupancy, settings),
        findings=list(_findings(biller, divisions, without_cost)),
    )


def _spread(division: Division, uses: Sequence[Use], period: Interval) -> Iterator[tuple[_Hardware, Fraction]]:
    """Yields the hardware that a pool is for, with its part of the pool in the period. That goes by capacity."""
    name = name_of(division.entry) or None
    if division.life:
        if times.within(division.due, [period]):
            name = uses[0].kind.supply.name if uses else name
            yield _Hardware(division.life.gpu_model, division.id.cluster, name), division.amount_in(period)
    elif month_us := sum(use.capacity_us for use in division.uses):
        for kind, _, capacity_us, *_ in uses:
            # Where every rate is 0, the hours have no weight to go by.
            price = (
                division.capacity_price(kind) / HOUR_US
                if division.weighted_capacity_hours
                else division.amount / month_us
            )
            if not division.is_unseen:
                yield _Hardware(kind.gpu_model, kind.cluster, kind.supply.name or None), capacity_us * price
    elif amount := division.amount_in(period):
        yield _Hardware(None, None, name), amount


def _figures(sums: _Sums, units: int, occupancy: float, settings: Settings) -> CostFigures:
    """Returns the figures of a row whose cost has been rounded to `units` of the currency's minor unit."""
    digits, usage = minor_digits(settings.currency), sums.usage
    held = measures.with_status(usage, Status.HELD)
    seen_us, held_us = measures.total(usage, "time_us"), measures.total(held, "time_us")
    billed_us = sum(line.billed_us for line in usage if line.team is not None)
    size_is_known = (
        settings.inventory
        or "cloud" in sums.costs
        or any(line.listed_us or (line.time_us and line.on_card) for line in usage)
    )
    capacity_us = seen_us + sums.unseen_us if size_is_known else 0
    # Under a model that bills by use, only a part of each further held hour would be billed.
    billed_part = Fraction(measures.total(held, "billed_us"), held_us) if held_us else 1

    def rate_over(time_us: Fraction | int) -> Decimal | None:
        if not (sums.costs and time_us):
            return None
        return as_rate(round(sums.cost * HOUR_US / time_us, digits + _MORE_DECIMALS), digits)

    shares = apportion([sums.costs.get(part, Fraction()) * 10**digits for part in _PARTS], units)
    money = dict(zip(_PARTS, (as_money(share, digits) if sums.costs else None for share in shares), strict=True))
    measured = [line for line in usage if line.power_measured_us]
    carbon = [assets.carbon_kg(line.energy_joules, assets.energy_terms(settings.energy, line.day)) for line in measured]
    return CostFigures(
        capacity_gpu_hours=as_hours(capacity_us) if capacity_us else None,
        held_gpu_hours=as_hours(held_us),
        billed_gpu_hours=as_hours(billed_us),
        occupancy_ratio=round(held_us / capacity_us, 6) if capacity_us else None,
        cost=as_money(units, digits) if sums.costs else None,
        write_down_cost=money["write_down"],
        support_cost=money["support"],
        energy_cost=money["energy"],
        cloud_cost=money["cloud"],
        pools_cost=money["pools"],
        break_even_rate=rate_over(billed_us),
        break_even_rate_at_occupancy=rate_over(capacity_us * Fraction(repr(occupancy)) * billed_part),
        energy_kwh=measures.compute_measures([FLEET_ENERGY], usage)[FLEET_ENERGY.name],
        power_coverage=round(measures.total(measured, "power_measured_us") / seen_us, 6) if seen_us else None,
        carbon_kg_co2e=round(sum(filter(None, carbon)), 3) if carbon and None not in carbon else None,
    )


def _totals(rows: Sequence[_Sums], figures: Sequence[CostFigures], occupancy: float, settings: Settings) -> CostFigures:
    """Returns the figures of all rows that have a cost or, if none has, of all rows."""
    whole = _Sums()
    for row in [row for row in rows if row.costs] or rows:
        whole.usage += row.usage
        whole.unseen_us += row.unseen_us
        for part, amount in row.costs.items():
            whole.costs[part] += amount
    units = round_minor_units(whole.cost * 10 ** minor_digits(settings.currency))
    totals = dict(_figures(whole, units, occupancy, settings))
    # Each part is the sum of its column, as the rows show it.
    for name in (f"{part}_cost" for part in _PARTS) if whole.costs else ():
        totals[name] = sum(cast(Decimal, own.get(name)) for own in figures if own["cost"] is not None)
    return cast(CostFigures, totals)


def _findings(
    biller: Biller,
    divisions: Sequence[tuple[str, Division]],
    without_cost: Sequence[PricedUsage],
) -> Iterator[Finding]:
    settings = biller.pricing.settings
    if not divisions:
        message = "The settings give the hardware no cost in this period."
        yield Finding("no_hardware_cost", "info", "asset", message, "Add an [[asset]], a [[cloud_node]] or a [[pool]].")
        return
    # A month's cost is spread over that month's usage, so a gap anywhere in the month raises the rates.
    start_ms = times.midnight_ms(max(times.first_day(divisions[0][0]), settings.books_start or date.min), settings.zone)
    _, end_ms = times.month_interval(times.first_day(divisions[-1][0]), settings.zone)
    yield from not_ingested(biller.snapshot, biller.pricing, (start_ms, min(end_ms, biller.pricing.now_ms)))
    if time_us := measures.total(without_cost, "time_us"):
        gpu_models = some_of(line.gpu_model or "an unknown model" for line in without_cost)
        message = f"{hours_text(time_us)} of {gpu_models} are on nodes that have no cost, and are left out."
        yield Finding("no_hardware_cost", "warning", gpu_models, message, "Give those nodes an [[asset]] or a price.")
    yield from pool_findings.double_cost_findings(divisions)
    yield from pool_findings.unseen_node_findings(divisions)
    yield from pool_findings.energy_findings(divisions, settings)
    if any(division.parts.get("energy") for _, division in divisions):
        message = "Energy is that of the GPUs alone, times energy.pue. The rest of each node is not measured."
        yield Finding(
            "gpu_energy_only", "info", "energy", message, "Allow for it in the asset's `monthly`, or in the PUE."
        )
