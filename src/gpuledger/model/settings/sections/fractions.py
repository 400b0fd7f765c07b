"""The settings that say how a scheduler's pods ask for a fraction of a card."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpuledger.model.settings.types import Name

ResourceMeaning = Literal["devices", "memory", "memory_percent", "cores_percent"]
MetadataMeaning = Literal[
    "devices", "fraction", "memory", "memory_quantity", "memory_percent", "cores_percent", "allocation", "card", "group"
]


class Dialect(Struct, frozen=True, kw_only=True):
    """The names by which one scheduler's pods ask for a fraction of a card. They add to the built-in ones, and win."""

    name: Name
    """What the scheduler is called."""
    resources: dict[Name, ResourceMeaning] = {}
    """What each resource counts: `devices`, or for each device `memory`, `memory_percent` or `cores_percent`."""
    annotations: dict[Name, MetadataMeaning] = {}
    """What each annotation of a pod says. A `*` in its name stands for any text."""
    labels: dict[Name, MetadataMeaning] = {}
    """What each label of a pod says. A `*` in its name stands for any text."""
    memory_unit_mib: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    """The MiB in one unit of `memory`."""
    reservation_namespaces: tuple[Name, ...] = ()
    """The namespaces of the pods that hold a card on behalf of its tenants."""
