"""The dialects in which pods ask for a fraction of a card, and the facts that all of them are read into (rule 11)."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from gpuledger.model.hardware import GPU_LIKE_PATTERN, GPU_RESOURCE_PATTERN, NOT_A_GPU, label_key
from gpuledger.model.metrics import Metric, Signal
from gpuledger.model.settings.schema import Telemetry
from gpuledger.model.settings.sections.fractions import Dialect

DIALECTS = (
    Dialect(
        name="KAI and Run:ai",
        annotations={
            "gpu-fraction": "fraction",
            "gpu-memory": "memory",
            "nvidia.com/container.*.gpu-memory.request": "memory_quantity",
            "gpu-fraction-num-devices": "devices",
            # Despite its name, this has the card's UUID.
            "run.ai/reserve_for_gpu_index": "card",
        },
        labels={"runai-gpu-group": "group", "runai-gpu-group/*": "group"},
    ),
    Dialect(
        name="HAMi",
        resources={
            "nvidia.com/gpumem": "memory",
            "nvidia.com/gpumem-percentage": "memory_percent",
            "nvidia.com/gpucores": "cores_percent",
        },
        annotations={"hami.io/vgpu-devices-allocated": "allocation"},
    ),
    Dialect(
        name="Volcano",
        resources={
            "volcano.sh/vgpu-number": "devices",
            "volcano.sh/vgpu-memory": "memory",
            "volcano.sh/vgpu-memory-percentage": "memory_percent",
            "volcano.sh/vgpu-cores": "cores_percent",
            "volcano.sh/gpu-number": "devices",
            "volcano.sh/gpu-memory": "memory",
        },
        annotations={"volcano.sh/vgpu-ids-new": "allocation"},
    ),
)
# In these annotations of a node, a device plugin lists the cards that its scheduler divides.
NODE_REGISTERS = ("hami.io/node-nvidia-register", "volcano.sh/node-vgpu-register")
_ASKING = ("fraction", "memory", "memory_quantity", "memory_percent", "cores_percent")

# These are facts about a pod. An amount has a `quantity`, which is one of the four below, and a `value` if it is sound.
REQUESTED_AMOUNT, ANNOTATED_AMOUNT = "requested_amount", "annotated_amount"
DEVICES, MEMORY_MIB, MEMORY_RATIO, COMPUTE_RATIO = "devices", "memory_mib", "memory_ratio", "compute_ratio"
# The scheduler's annotation of what it gave the pod on one card.
ALLOCATED = "allocated"
# The pod is a reservation pod by the settings, and the card that a reservation pod says it has.
RESERVES, RESERVED_CARD = "reserves", "reserved_card"
# The pod is a tenant or the reservation pod of the card that the scheduler knows by this id.
GPU_GROUP = "gpu_group"
# A scheduler's gauge of an amount that the pod has on a card, and a gauge of the pod's work on a card.
GAUGED_AMOUNT, WORKS_ON = "gauged_amount", "works_on"
# A device that one of the pod's DRA claims was given. Without a `device`, the claim holds no GPU.
CLAIMED_DEVICE = "claimed_device"
# A card and a node that a gauge gives for a pod's name. The fact's subject is a pod with no namespace.
CARD_OF_NAME = "card_of_name"
# These come from other sources than the pod's own record, so they say nothing of when the pod was there.
SIDE_FACTS = (GAUGED_AMOUNT, WORKS_ON, CLAIMED_DEVICE, CARD_OF_NAME)

# These are facts about a node. The first says that a scheduler divides its cards, so that its units are not cards.
DIVIDED = "divided"
# These begin the names of facts. A card's UUID follows the first two, and the name of a DRA device follows the third.
OFFERED_MEMORY, MEASURED_MEMORY, OFFERED_DEVICE = "offered_memory ", "measured_memory ", "offered_device "
# This fact about a node names the model of the cards in a device plugin's register.
OFFERED_MODEL = "offered_model"

_BYTES = 1 / 2**20
# This quantity is the total of a pod's fractions, in cards.
GPUS = "gpus"
RUNAI_GAUGE = "runai_allocated_gpu_count_per_pod"
# These say what a pod was given, each with its quantity and the factor to that quantity's unit. HAMi renamed its gauges
# in release 2.9, and its `_ratio` is a percentage.
ALLOCATION_GAUGES = {
    "hami_vgpu_memory_allocated_bytes": (MEMORY_MIB, _BYTES),
    "hami_vgpu_core_allocated_ratio": (COMPUTE_RATIO, 0.01),
    "vGPUMemoryAllocated": (MEMORY_MIB, _BYTES),
    "vGPUCoreAllocated": (COMPUTE_RATIO, 0.01),
    RUNAI_GAUGE: (GPUS, 1.0),
}
# These give the memory that a scheduler divides on each card, each with the factor to MiB.
CARD_MEMORY_GAUGES = {
    "hami_gpu_memory_limit_bytes": _BYTES,
    "GPUDeviceMemoryLimit": _BYTES,
    "volcano_vgpu_device_memory_limit": 1.0,
}
# This names a pod and its card, but not the pod's namespace. Its amount only repeats the pod's request.
CARD_OF_POD_GAUGE = "volcano_vgpu_device_memory_allocation_for_a_certain_pod"
MEASURED_MEMORY_GAUGES = {"DCGM_FI_DEV_FB_TOTAL": 1.0}
FACT_GAUGES = frozenset((*ALLOCATION_GAUGES, *CARD_MEMORY_GAUGES, *MEASURED_MEMORY_GAUGES, CARD_OF_POD_GAUGE))
# These read one pod's own work on a card. Volcano's node monitor has HAMi's older names.
POD_METRICS = {
    "hami_container_device_utilization_ratio": Metric(Signal.UTILIZATION, 0.01),
    "hami_vgpu_memory_used_bytes": Metric(Signal.MEMORY_USED, _BYTES),
    "Device_utilization_desc_of_container": Metric(Signal.UTILIZATION, 0.01),
    "vGPU_device_memory_usage_in_bytes": Metric(Signal.MEMORY_USED, _BYTES),
}


class Meaning(NamedTuple):
    """What one resource, annotation or label says."""

    says: str
    memory_unit_mib: float


class Vocabulary:
    """The built-in dialects and the site's own. Names may be given as Kubernetes or as kube-state-metrics has them."""

    def __init__(self, telemetry: Telemetry) -> None:
        dialects = (*DIALECTS, *telemetry.dialect)
        self.resources = {
            resource_key(name): Meaning(says, dialect.memory_unit_mib)
            for dialect in dialects
            for name, says in dialect.resources.items()
        }
        # A dialect may count its devices in a resource that ordinary nodes have too.
        self.device_resources = [
            name for name in resources_of(telemetry, devices=True) if not re.fullmatch(GPU_RESOURCE_PATTERN, name)
        ]
        """The resources that only a node with divided cards has."""
        self.amount_resources = resources_of(telemetry, devices=False)
        self.reservation_namespaces = {name for dialect in dialects for name in dialect.reservation_namespaces}
        self._globs = {
            "*".join(map(label_key, f"{prefix}_{name}".split("*"))): Meaning(says, dialect.memory_unit_mib)
            for dialect in dialects
            for prefix, names in (("annotation", dialect.annotations), ("label", dialect.labels))
            for name, says in names.items()
        }
        self._whole = {*map(resource_key, telemetry.gpu_resources), *self.resources}
        self.asking_names = [name for name in self._globs if self._globs[name].says in _ASKING]
        """The labels and annotations by which a pod asks, as kube-state-metrics writes them. Some have a `*`."""
        self.meaning_of = lru_cache(maxsize=4096)(self._find_meaning)
        """Returns what a name such as `annotation_gpu_fraction` or `label_runai-gpu-group` says, or None."""

    def _find_meaning(self, name: str) -> Meaning | None:
        key = label_key(name)
        return next((meaning for glob, meaning in reversed(self._globs.items()) if fnmatchcase(key, glob)), None)

    def annotations_that_say(self, meanings: Iterable[str]) -> list[str]:
        """Returns the annotations with one of these meanings and no `*`, as kube-state-metrics writes them."""
        names = (name for name, meaning in self._globs.items() if meaning.says in meanings)
        return [name for name in names if name.startswith("annotation_") and "*" not in name]

    def asks_for_fraction(self, name: str) -> bool:
        """Tells whether a pod asks for a part of a card if it has this label or annotation, named with its prefix."""
        meaning = self.meaning_of(name)
        return bool(meaning and meaning.says in _ASKING)

    def is_gpu_pod(self, resources: Iterable[str], labels: Mapping[str, str], annotations: Mapping[str, str]) -> bool:
        """Tells whether a pod asks for GPUs, for a part of one, or for something that looks like one.

        A pod with a DRA claim may hold GPUs too, which only its claim can tell.
        """
        return (
            any(key in self._whole or _may_be_gpu(key) for key in map(resource_key, resources))
            or any(self.asks_for_fraction(f"annotation_{name}") for name in annotations)
            or any(self.asks_for_fraction(f"label_{name}") for name in labels)
        )


def resources_of(telemetry: Telemetry, devices: bool) -> list[str]:
    """Returns the dialects' resources that count devices, or else those that count a device's memory or cores."""
    dialects = (*DIALECTS, *telemetry.dialect)
    meanings = {resource_key(name): says for dialect in dialects for name, says in dialect.resources.items()}
    return [name for name, says in meanings.items() if (says == "devices") == devices]


@lru_cache(maxsize=1024)
def resource_key(name: str) -> str:
    """Returns a resource's name as kube-state-metrics writes it, in lower case."""
    return re.sub(r"\W", "_", name, flags=re.ASCII).lower()


@lru_cache(maxsize=1024)
def _may_be_gpu(key: str) -> bool:
    return bool(re.fullmatch(f"{GPU_RESOURCE_PATTERN}|{GPU_LIKE_PATTERN}", key)) and not NOT_A_GPU.search(key)
