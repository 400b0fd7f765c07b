"""Works out what owned hardware costs in a month: its write-down, and its energy (rule 16)."""

from datetime import date
from fractions import Fraction

from msgspec.structs import asdict, replace

from gpuledger.billing.rules.apportion import apportion
from gpuledger.core import times
from gpuledger.model.settings.sections.costs import Asset, Energy

JOULES_PER_KWH = 3_600_000


def write_down(asset: Asset, month: str, minor_units: int) -> Fraction:
    """Returns the value that an asset loses in a month. Over its life, the months add up to the minor unit."""
    age = _age_in_months(asset, month)
    return Fraction(sum(_schedule(asset, minor_units)[age : age + 1]), minor_units)


def write_off(asset: Asset, month: str, minor_units: int) -> Fraction:
    """Returns the value that an asset has yet to lose when it is retired, if this is its last month, and else 0."""
    if asset.until != times.first_day(times.month_after(month)):
        return Fraction()
    return Fraction(sum(_schedule(asset, minor_units)[_age_in_months(asset, month) + 1 :]), minor_units)


def energy_terms(energy: Energy, day: date) -> Energy:
    """Returns the price and the factors that are in force on a day."""
    for change in sorted(energy.change, key=lambda change: change.start):
        if change.start <= day:
            changed = {key: value for key, value in asdict(change).items() if key != "start" and value is not None}
            energy = replace(energy, **changed)
    return energy


def energy_cost(joules: int, terms: Energy) -> Fraction:
    """Returns the cost of energy that GPUs were measured to use, with the site's overhead."""
    return _site_kwh(joules, terms) * Fraction(terms.per_kwh or 0)


def carbon_kg(joules: int, terms: Energy) -> float | None:
    """Returns the CO2-equivalent of that energy and its overhead, or None if the settings have no factor."""
    return None if terms.kg_co2e_per_kwh is None else float(_site_kwh(joules, terms)) * terms.kg_co2e_per_kwh


def _site_kwh(joules: int, terms: Energy) -> Fraction:
    return Fraction(joules, JOULES_PER_KWH) * Fraction(repr(terms.pue))


def _schedule(asset: Asset, minor_units: int) -> list[int]:
    """Returns the write-down of each month of the asset's life, in minor units."""
    whole = int((Fraction(asset.price) - Fraction(asset.residual)) * minor_units)
    return apportion([whole] * asset.life_months, whole, per=asset.life_months)


def _age_in_months(asset: Asset, month: str) -> int:
    day, start = times.first_day(month), asset.start or date.min
    return (day.year - start.year) * 12 + day.month - start.month
