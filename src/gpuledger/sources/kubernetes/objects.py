"""What all Kubernetes objects have in common, and how a kind of object is described to the reader.

An object is decoded straight into a `Part`, which names only the fields that are needed. Anything else, such as a
pod's environment and commands, is skipped by the decoder and is never held.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct, field

from gpuledger.core.times import EARLIEST_MS, LATEST_MS
from gpuledger.model.evidence import Pairs, Subject
from gpuledger.model.hardware import label_key
from gpuledger.model.settings.schema import Settings

_QUANTITY = re.compile(r"([+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d{1,2})?)([KMGTPE]i|[numkMGTPE])?")
_FACTORS = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{suffix}i": Decimal(1024) ** power for power, suffix in enumerate("KMGTPE", 1)},
}


class Part(Struct, rename="camel", gc=False):
    """Some fields of an object. Give each a default, since the server leaves out those that are empty."""


class OwnerReference(Part):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Write(Part):
    """The last write to an object by one of its clients."""

    time: datetime | None = None


class Metadata(Part):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    """These can hold whole manifests with their secrets. Put only those that you name into a fact."""
    owner_references: tuple[OwnerReference, ...] = ()
    managed_fields: tuple[Write, ...] = ()

    @property
    def controller(self) -> str:
        """The object's controller as `Kind/name`, or "" if it has none."""
        return next((f"{owner.kind}/{owner.name}" for owner in self.owner_references if owner.controller), "")


class Condition(Part):
    type: str = ""
    status: str = ""
    reason: str = ""
    last_transition_time: datetime | None = None


class Object(Part):
    """Any object. A subclass adds the `spec` and `status` that it needs. Otherwise only metadata is fetched."""

    metadata: Metadata = field(default_factory=Metadata)


class Fact(NamedTuple):
    """Something that an object says about a subject.

    It becomes a span, from when the object was first seen to say so until it no longer did or was deleted. The span's
    `step_ms` is 1, so `end_of` gives its exact end. Like all spans, two of the same fact and detail are joined if they
    are under five minutes apart, unless they have different `since_ms`.
    """

    subject: Subject
    name: str
    detail: Pairs = ()
    since_ms: int | None = None
    """Since when it has been true, where the object tells. The span then starts there, however late it is read."""
    until_ms: int | None = None
    """When it stopped being true, where the object tells. The span then ends there, however long it is listed."""


Shape = TypeVar("Shape", bound=Object)


@dataclass(frozen=True)
class Resource(Generic[Shape]):
    """A kind of object that is listed and watched, in all namespaces."""

    group: str
    """The API group, which is "" for the core group."""
    versions: tuple[str, ...]
    """The versions that `shape` can decode. The first that the server has is read."""
    plural: str
    shape: type[Shape]
    facts: Callable[[Shape, Settings], Iterable[Fact]]
    """A pure function of one object. Whatever needs two objects is worked out later, in metering."""
    is_worth_keeping: Callable[[Shape, Settings], bool] = lambda _object, _settings: True
    is_optional: bool = False
    """Whether a cluster may lack it, as it may a custom resource. It is then passed over in silence."""
    facts_when_deleted: Callable[[Shape, int], Iterable[Fact]] = lambda _object, _at_ms: ()
    """What else there is to say of a kept object that was seen to be deleted, given the instant."""

    @property
    def name(self) -> str:
        """The name that kubectl knows it by, such as `jobs.batch`."""
        return f"{self.plural}.{self.group}" if self.group else self.plural

    def facts_of(self, found: Shape, settings: Settings) -> list[Fact]:
        return list(self.facts(found, settings)) if self.is_worth_keeping(found, settings) else []


def to_ms(time: datetime | None) -> int | None:
    """Returns a time in milliseconds. A container that never ran has times in 1970, which count as none."""
    at_ms = round(time.timestamp() * 1000) if time else 0
    return at_ms if EARLIEST_MS <= at_ms < LATEST_MS else None


def find_condition(conditions: Iterable[Condition], kind: str) -> Condition:
    """Returns the condition of this type, or an empty one."""
    return next((condition for condition in conditions if condition.type == kind), Condition())


def parse_quantity(quantity: str | float) -> float | None:
    """Returns the number that a quantity such as `2`, `500m` or `80Gi` stands for, or None if it is not one."""
    match = _QUANTITY.fullmatch(str(quantity))
    return float(Decimal(match[1]) * _FACTORS[match[2] or ""]) if match else None


def resource_key(name: str) -> str:
    """Returns a resource's name as kube-state-metrics writes it: `nvidia.com/gpu` becomes `nvidia_com_gpu`."""
    return re.sub(r"[^a-zA-Z0-9_]", "_", name)


def label_pairs(values: dict[str, str], prefix: str = "label_") -> Pairs:
    """Returns labels or annotations as a fact's detail, spelled as kube-state-metrics spells them.

    Like it, this numbers the keys that come out alike. Like Prometheus, it leaves out empty values.
    """
    by_key: dict[str, list[str]] = {}
    for name in sorted(values):
        by_key.setdefault(prefix + label_key(name), []).append(values[name])
    detail = [
        (key if len(own) == 1 else f"{key}_conflict{number}", value)
        for key, own in by_key.items()
        for number, value in enumerate(own, 1)
        if value
    ]
    return tuple(sorted(detail))
