"""The settings for what the hardware costs: pools, assets, cloud nodes and energy."""

from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from gpuledger.model.settings.types import Dated, Match, Name

Idle = Literal["shared", "platform"]
Month = Annotated[str, Meta(pattern=r"^20\d\d-(0[1-9]|1[0-2])$", description='a month in quotes, such as "2026-11"')]
Pue = Annotated[float, Meta(ge=1, le=10)]
CarbonFactor = Annotated[float, Meta(ge=0, le=10)]


class NodeCost(Dated, frozen=True, kw_only=True):
    """A cost of some nodes. A node must meet every condition that the entry has."""

    name: Name | None = None
    """What the entry is called on the lines of a statement."""
    nodes: Name | None = None
    """The nodes that the entry is for, as a Slurm host list."""
    match: Match = {}
    """Globs that limit the entry to some nodes. The keys are `node` and `node_label:KEY`."""
    cluster: Name | None = None
    """A glob that limits the entry to some clusters."""

    @property
    def picks_nodes(self) -> bool:
        return bool(self.nodes or self.match)


class Pool(NodeCost, frozen=True, kw_only=True):
    """A month's cost, which is divided over the usage in the pool's scope. Pools add up."""

    amount: Decimal
    """The cost for each month, in the settings' currency."""
    month: Month | None = None
    """The one month that the pool is for, such as "2026-11". Without it, the pool is for every month in force."""
    gpu_model: Name | None = None
    """A glob that limits the pool to some GPU models."""


class Asset(NodeCost, frozen=True, kw_only=True):
    """Owned hardware. Its write-down, support and energy make each month's pool for its nodes.

    It needs `from`. If `until` comes before the end of its life, the value that is left goes to the platform.
    """

    price: Decimal
    """What all of the entry's hardware cost together."""
    life_months: Annotated[int, Meta(ge=1, le=600)]
    """The number of months over which the price is written down, in equal parts."""
    residual: Decimal = Decimal()
    """The value at the end of the life, which is not written down."""
    monthly: Decimal = Decimal()
    """Support, space and other costs of each month, which go on after the life has ended."""
    gpu_model: Name | None = None
    """A glob that limits the asset to some GPU models."""
    pooled: bool = True
    """With `false`, usage on the asset pays its rate, and the cost shows only in `gpuledger rates`."""


class CloudNode(NodeCost, frozen=True, kw_only=True):
    """The price of nodes that are paid for while they exist, whoever holds their GPUs.

    The first entry that fits a node wins. Of several with the same conditions, the latest `from` wins.
    """

    per_hour: Decimal
    """The price of one whole node for one hour."""
    idle: Idle | None = None
    """Who pays for a node's idle GPUs: the teams on it (`shared`) or the `platform`. By default, `billing.idle`."""


class EnergyChange(Struct, frozen=True, kw_only=True):
    """A change to `[energy]` from one month on. Whatever it leaves out stays as it was."""

    start: date = field(name="from")
    """The first day of the month in which the change takes effect."""
    per_kwh: Decimal | None = None
    """The new `energy.per_kwh`."""
    pue: Pue | None = None
    """The new `energy.pue`."""
    kg_co2e_per_kwh: CarbonFactor | None = None
    """The new `energy.kg_co2e_per_kwh`."""


class Energy(Struct, frozen=True, kw_only=True):
    """What the energy that the GPUs were measured to use costs, in money and in carbon."""

    per_kwh: Decimal | None = None
    """The price of a kWh. With it, energy is added to the pools of assets."""
    pue: Pue = 1.0
    """The factor by which the GPUs' own energy is multiplied, for cooling and other overhead."""
    kg_co2e_per_kwh: CarbonFactor | None = None
    """The kilograms of CO2-equivalent that a kWh causes."""
    change: tuple[EnergyChange, ...] = ()
    """Changes to these settings, each from a month on."""
