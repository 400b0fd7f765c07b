"""The names and types of what a query gives for a group of usage rows."""

from fractions import Fraction
from typing import Any


class UsageGroup:
    """The usage rows that agree on some columns, with their sums.

    A group has only the attributes that its query asked for. Reading another one raises AttributeError, where a default
    would pass for a measurement. Columns that no code needs by name are not listed here, and are read with `column`.
    """

    # Every group has these.
    cluster: str
    gpu_model: str | None
    status: str
    on_card: bool
    """False for time that a scheduler recorded and that no known card accounts for."""
    bucket_ms: int
    """The start of the interval that the group covers: an hour, a day, or a time in which no rule changed."""

    # A group of stored rows also has these. Declared capacity and unused reservations do not.
    cluster_id: int
    namespace: str
    scheduler: str
    account: str
    table_team: str

    # A group has these if a key or a rule needs them.
    node: str | None
    gpu: str | None
    workload: str
    uid: str

    # These are sums of the stored columns, which `model.usage` describes.
    time_us: int
    activity_measured_us: int
    activity_us: int
    active_us: int
    pooled_us: int
    listed_us: int
    power_measured_us: int
    energy_joules: int

    # These are worked out under the billing terms (rules 13 to 15).
    effective_measured_us: int
    effective_us: int | Fraction
    billed_us: int
    estimated_us: int
    """The part of the billed time that rests on a mean or on joint readings, and not on the holder's own readings."""
    service_unit_us: int
    """Service units, in the same parts as time: one service unit is as many as one hour has microseconds."""
    service_unit_known_us: int
    """The held time whose service units are known. It is all of a group's time, or none of it."""

    def column(self, name: str) -> Any:
        """Returns a column or a sum whose name is only known at run time."""
        return getattr(self, name)

    def has_column(self, name: str) -> bool:
        return hasattr(self, name)
