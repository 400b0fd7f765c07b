"""What the hardware cost in a period, and the rates that would have recovered that."""

from datetime import datetime
from decimal import Decimal
from typing import NotRequired, TypedDict

from msgspec import field

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result

BREAK_EVEN_KEYS = ("gpu_model", "cluster", "supply")
USUAL_OCCUPANCY = 0.8


class CostFigures(TypedDict):
    """The hours and the cost of some hardware. Money is None if the settings give the hardware no cost."""

    capacity_gpu_hours: float | None
    held_gpu_hours: float
    billed_gpu_hours: float
    occupancy_ratio: float | None
    """Held hours over capacity."""
    cost: Decimal | None
    write_down_cost: Decimal | None
    support_cost: Decimal | None
    energy_cost: Decimal | None
    cloud_cost: Decimal | None
    pools_cost: Decimal | None
    """The five parts add up to `cost`."""
    break_even_rate: Decimal | None
    """The cost over the billed hours."""
    break_even_rate_at_occupancy: Decimal | None
    """The same, had the stated part of the capacity been held."""
    energy_kwh: float | None
    """The energy that the GPUs were measured to use, held or not, without the site's overhead."""
    power_coverage: float | None
    """The fraction of the time for which power was measured."""
    carbon_kg_co2e: float | None
    """The carbon of that energy, with the site's overhead."""


class BreakEvenRow(CostFigures):
    """One kind of hardware. A row has the keys that were asked for."""

    gpu_model: NotRequired[str | None]
    cluster: NotRequired[str | None]
    supply: NotRequired[str | None]


class BreakEvenRates(Result, frozen=True, kw_only=True):
    """What each kind of hardware cost, and the rate that would have recovered it."""

    start: datetime = field(name="from")
    end: datetime = field(name="to")
    currency: str
    provisional: bool
    """Whether a month of the period has not ended yet."""
    occupancy: float
    """The stated occupancy."""
    by: list[str]
    rows: list[BreakEvenRow]
    totals: CostFigures
    findings: list[Finding]
