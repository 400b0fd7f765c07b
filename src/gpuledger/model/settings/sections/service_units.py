"""The settings for service units."""

from decimal import Decimal

from gpuledger.model.settings.types import Dated, Name

# Slurm keeps a usage factor to six decimals.
FACTOR_DECIMALS = 6


class UsageFactor(Dated, frozen=True, kw_only=True):
    """The usage factor of some QOSs, where it was not read from Slurm. The first entry that applies wins."""

    qos: Name = "*"
    """A glob of QOSs. `*` also fits a record that names none."""
    factor: Decimal
    """The number by which the `billing` count of their jobs is multiplied."""
    cluster: Name | None = None
    """A glob that limits the entry to some clusters."""

    def __post_init__(self) -> None:
        if self.factor > 10**9 or self.factor != round(self.factor, FACTOR_DECIMALS):
            raise ValueError(f"factor cannot be {self.factor:f}. Write it as Slurm has it, with at most 6 decimals.")
