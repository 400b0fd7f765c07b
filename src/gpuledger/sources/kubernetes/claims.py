"""Turns DRA's objects into facts: a ResourceClaim says which devices a pod has, and a ResourceSlice what they are.

A claim names a device only by its driver, pool and name. Metering joins the two by that, so either may be read first.
"""

import json
from collections.abc import Iterator

from msgspec import field

from gpuledger.model.evidence import FRACTIONS, Kind, Subject, pairs
from gpuledger.model.fractions import CLAIMED_DEVICE, OFFERED_DEVICE
from gpuledger.model.hardware import NOT_A_GPU
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.exporters.name_case import usual_card_id
from gpuledger.sources.kubernetes.objects import Fact, Object, Part, Resource, parse_quantity

_GROUP, _VERSIONS = "resource.k8s.io", ("v1", "v1beta2", "v1beta1")


class AllocatedDevice(Part):
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool = False
    share_id: str = field(default="", name="shareID")
    consumed_capacity: dict[str, str] = {}


class AllocatedDevices(Part):
    results: tuple[AllocatedDevice, ...] = ()


class Allocation(Part):
    devices: AllocatedDevices = field(default_factory=AllocatedDevices)


class Consumer(Part):
    resource: str = ""
    name: str = ""
    uid: str = ""


class ClaimStatus(Part):
    allocation: Allocation = field(default_factory=Allocation)
    reserved_for: tuple[Consumer, ...] = ()


class Claim(Object):
    status: ClaimStatus = field(default_factory=ClaimStatus)


class Attribute(Part):
    string: str = ""


class Capacity(Part):
    value: str = ""


class DeviceDetails(Part):
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    node_name: str = ""


class Device(DeviceDetails):
    name: str = ""
    basic: DeviceDetails | None = None
    """Version v1beta1 has the details here."""


class Pool(Part):
    name: str = ""


class SliceSpec(Part):
    driver: str = ""
    node_name: str = ""
    pool: Pool = field(default_factory=Pool)
    devices: tuple[Device, ...] = ()


class Slice(Object):
    spec: SliceSpec = field(default_factory=SliceSpec)


def is_gpu_driver(driver: str, settings: Settings) -> bool:
    """Tells whether a driver's devices are GPUs. Those of NVIDIA's compute domains and of network drivers are not."""
    return driver in settings.telemetry.gpu_resources or ("gpu" in driver and not NOT_A_GPU.search(driver))


def claim_facts(claim: Claim, settings: Settings) -> Iterator[Fact]:
    metadata = claim.metadata
    gpus = [one for one in claim.status.allocation.devices.results if is_gpu_driver(one.driver, settings)]
    details = [
        pairs(
            claim=metadata.uid or metadata.name,
            device=f"{one.driver}/{one.pool}/{one.device}",
            share=one.share_id,
            admin="1" if one.admin_access else "",
            consumed=_encode_amounts(one.consumed_capacity),
        )
        for one in gpus
    ]
    pods = [consumer for consumer in claim.status.reserved_for if consumer.resource == "pods"]
    for pod in pods:
        # A fact with no device says that the pod's claim is known, and is not for a GPU.
        for detail in details or [()]:
            yield Fact(
                Subject(Kind.POD, f"{metadata.namespace}/{pod.name}"), CLAIMED_DEVICE, detail + pairs(uid=pod.uid)
            )
    if gpus and pods:
        yield Fact(FRACTIONS, CLAIMED_DEVICE)


def slice_facts(found: Slice, settings: Settings) -> Iterator[Fact]:
    spec = found.spec
    for device in spec.devices if is_gpu_driver(spec.driver, settings) else ():
        details = device.basic or device
        if not (node := spec.node_name or details.node_name):
            continue
        # A name may have the driver's domain before it.
        said = {name.rpartition("/")[2]: attribute.string for name, attribute in details.attributes.items()}
        is_slice = "parentUUID" in said or any(word in said.get("type", "") for word in ("mig", "partition"))
        profile = said.get("profile") or said.get("partitionProfile", "").partition("_")[0] or "unknown"
        detail = pairs(
            card=usual_card_id(said.get("parentUUID" if is_slice else "uuid", "")),
            profile=profile.lower() if is_slice else "",
            model=said.get("productName", ""),
            capacity=_encode_amounts({name: capacity.value for name, capacity in details.capacity.items()}),
        )
        yield Fact(Subject(Kind.NODE, node), f"{OFFERED_DEVICE}{spec.driver}/{spec.pool.name}/{device.name}", detail)


def _encode_amounts(quantities: dict[str, str]) -> str:
    amounts = {name.rpartition("/")[2]: parse_quantity(quantity) for name, quantity in quantities.items()}
    return json.dumps({name: amounts[name] for name in sorted(amounts) if amounts[name] is not None}) if amounts else ""


CLAIMS = Resource(_GROUP, _VERSIONS, "resourceclaims", Claim, claim_facts, is_optional=True)
SLICES = Resource(_GROUP, _VERSIONS, "resourceslices", Slice, slice_facts, is_optional=True)
