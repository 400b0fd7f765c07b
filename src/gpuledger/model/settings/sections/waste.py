"""The thresholds of the waste checks."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from gpuledger.core.errors import InputError
from gpuledger.core.times import DAY_MS, MINUTE_MS, parse_duration_ms
from gpuledger.model.settings.types import Name, Ratio

Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAYS: tuple[Weekday, ...] = get_args(Weekday)
Level = Annotated[float, Meta(ge=0.001, le=1)]
HourOfDay = Annotated[int, Meta(ge=0, le=24)]


class Waste(Struct, frozen=True, kw_only=True):
    """The thresholds of the waste checks. Durations are whole minutes.

    The first four and `frozen_for` shape the stored usage, so a change to one of them has the usage metered again.
    """

    idle_below: Level = 0.05
    """A GPU counts as idle while its activity is below this fraction."""
    idle_watts: dict[Name, Annotated[float, Meta(gt=0, le=5000)]] = {}
    """For a glob of GPU models, the most power that an idle card draws, in place of the built-in figure."""
    saturated_above: Level = 0.95
    """A GPU counts as saturated while its activity is above this fraction."""
    hot_celsius: Annotated[float, Meta(ge=20, le=150)] = 85.0
    """A card counts as hot at this temperature or more."""

    idle_for: str = "30m"
    """How long a held GPU must stay idle to be reported."""
    idle_model_for: str = "1h"
    """How long a served model must go without a token to be reported. It is judged by whole hours of the clock."""
    hung_for: str = "1h"
    """How long a workload's GPUs must read as busy at idle power to be reported."""
    crash_loop_failures: Annotated[int, Meta(ge=2, le=10_000)] = 3
    """How many short and mostly idle runs must fail in a row to be reported."""
    idle_node_for: str = "1h"
    """How long a cloud node must go without any holder to be reported."""
    saturated_for: str = "5m"
    """How long a GPU with several holders must stay saturated to be reported."""
    hot_for: str = "10m"
    """How long a card must stay hot to be reported."""
    frozen_for: str = "30m"
    """How long a card's power, activity and temperature must stay unchanged to count as frozen."""
    unheld_for: str = "2d"
    """How long a card in service must go without a holder to be reported."""
    unowned_for: str = "10m"
    """How long a GPU must work without a holder to be reported."""
    oversized_for: str = "2h"
    """How long a workload must have a device to itself before a smaller one is suggested."""
    headroom: Annotated[float, Meta(ge=0, le=10)] = 0.25
    """The fraction that is added to a workload's memory and activity before a smaller device is fitted."""
    team_effective_below: Ratio = 0.3
    """A team is reported if its effective hours are below this fraction of its held hours."""
    occupancy_below: Ratio = 0.3
    """A cluster is reported if its mean SM occupancy is below this fraction."""
    occupancy_above: Ratio = 0.8
    """A cluster is reported if its mean SM occupancy is above this fraction."""
    min_gpu_hours: Annotated[float, Meta(ge=0, le=1e12)] = 8.0
    """The GPU-hours that must have been measured before a team or a fleet is judged."""
    min_coverage: Ratio = 0.8
    """The fraction of the time that must have been measured for a verdict on all of that time."""
    quiet_below: Ratio = 0.2
    """A cluster counts as quiet while its cards in service are less busy than this fraction."""
    quiet_for: str = "2h"
    """How long a cluster must stay quiet within business hours to be reported."""
    business_days: tuple[Weekday, ...] = WEEKDAYS[:5]
    """The days of the week that have business hours."""
    business_hours: tuple[HourOfDay, HourOfDay] = (9, 17)
    """The hours of the day at which business starts and ends, in the settings' time zone."""

    def __post_init__(self) -> None:
        for name in (name for name in self.__struct_fields__ if name.endswith("_for")):
            try:
                length_ms = parse_duration_ms(getattr(self, name))
            except InputError as error:
                raise ValueError(f"{name}: {error}") from None
            if length_ms % MINUTE_MS or not MINUTE_MS <= length_ms <= 366 * DAY_MS:
                raise ValueError(f"{name} must be whole minutes, from 1m to 366d")
        if self.business_hours[0] >= self.business_hours[1]:
            raise ValueError("business_hours must start before they end, such as [9, 17]")
        if self.idle_below >= self.saturated_above:
            raise ValueError("idle_below must be less than saturated_above")
        if self.occupancy_below > self.occupancy_above:
            raise ValueError("occupancy_below must not exceed occupancy_above")


def minutes_in(duration: str) -> int:
    return parse_duration_ms(duration) // MINUTE_MS
