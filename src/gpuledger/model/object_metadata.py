"""The labels and annotations of Kubernetes objects that the ledger reads, and those that the settings add.

Every label that a source gives is stored. An annotation can hold a whole manifest with its secrets, so its value is
stored only if it is listed here or named in the settings.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct, structs

from gpuledger.model.evidence import Pairs, pairs
from gpuledger.model.fractions import DIALECTS
from gpuledger.model.hardware import label_key
from gpuledger.model.pod_attributes import (
    MODEL_LABEL,
    OWNER_LABELS,
    PROFILE_LABEL,
    PROFILE_OWNER,
    QUEUE_SOURCES,
    ROLE_LABEL,
    USER_SOURCES,
)
from gpuledger.model.settings.schema import Settings, Telemetry
from gpuledger.model.settings.sections.actions import EXEMPT_ANNOTATION

# In the detail of a fact `annotations`, this lists the names of the annotations whose values were not stored.
OMITTED = "omitted"
# Among an object's labels and annotations, this key has the same list. No label or annotation can have it.
OMITTED_KEY = "omitted:"
# These say how a cloud's node is bought, such as on demand or as spot capacity.
CAPACITY_TYPE_LABELS = (
    "karpenter.sh/capacity-type",
    "eks.amazonaws.com/capacityType",
    "cloud.google.com/gke-provisioning",
    "cloud.google.com/gke-spot",
    "cloud.google.com/gke-preemptible",
    "kubernetes.azure.com/priority",
    "kubernetes.azure.com/scalesetpriority",
)


class MetadataNames(NamedTuple):
    """Names as Kubernetes spells them. In a name, `*` stands for any text."""

    pod_labels: tuple[str, ...]
    pod_annotations: tuple[str, ...]
    node_labels: tuple[str, ...]
    namespace_labels: tuple[str, ...]
    namespace_annotations: tuple[str, ...]


def _names_after(prefix: str, keys: Iterable[str]) -> list[str]:
    return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


BUILT_IN = MetadataNames(
    pod_labels=(
        *_names_after("label:", (*QUEUE_SOURCES, *USER_SOURCES)),
        *(label for row in OWNER_LABELS for label in (row.label, row.kind_label, row.only_with) if label),
        # This names the Workload with which Kueue admits a group of pods.
        "kueue.x-k8s.io/pod-group-name",
        ROLE_LABEL,
        MODEL_LABEL,
        # These tie the tenants of a card to its reservation pod.
        *(name for dialect in DIALECTS for name in dialect.labels),
    ),
    pod_annotations=(
        *_names_after("annotation:", (*QUEUE_SOURCES, *USER_SOURCES)),
        # These say which fraction of which card a pod has.
        *(name for dialect in DIALECTS for name in dialect.annotations),
    ),
    node_labels=(
        "topology.kubernetes.io/zone",
        "node.kubernetes.io/instance-type",
        *CAPACITY_TYPE_LABELS,
        # These say what the node's GPUs are, and how they are shared.
        *(f"nvidia.com/gpu.{name}" for name in ("product", "count", "memory", "replicas", "sharing-strategy")),
        "nvidia.com/mig.strategy",
        "cloud.google.com/gke-gpu-sharing-strategy",
        "cloud.google.com/gke-max-shared-clients-per-gpu",
        "cloud.google.com/gke-gpu-partition-size",
    ),
    namespace_labels=(PROFILE_LABEL,),
    namespace_annotations=(PROFILE_OWNER,),
)

# `kubectl apply` copies the whole manifest into this one, so no setting can have it stored.
_MANIFEST = label_key("kubectl.kubernetes.io/last-applied-configuration")


def metadata_names(settings: Settings) -> MetadataNames:
    """Returns the names that the ledger reads by itself, followed by those that the settings name."""
    keys = list(keys_named_in(settings))
    for dialect in settings.telemetry.dialect:
        keys += [*(f"label:{name}" for name in dialect.labels), *(f"annotation:{name}" for name in dialect.annotations)]
    if settings.policy:
        keys.append(f"annotation:{EXEMPT_ANNOTATION}")
    labels = _names_after("label:", keys)
    annotations = *settings.telemetry.annotations, *_names_after("annotation:", keys)
    return MetadataNames(
        pod_labels=_distinct(*BUILT_IN.pod_labels, *labels),
        pod_annotations=_distinct(*BUILT_IN.pod_annotations, *annotations),
        node_labels=_distinct(*BUILT_IN.node_labels, *_names_after("node_label:", keys)),
        namespace_labels=_distinct(*BUILT_IN.namespace_labels, *labels, *_names_after("namespace_label:", keys)),
        namespace_annotations=_distinct(*BUILT_IN.namespace_annotations, *annotations),
    )


def keys_named_in(setting: object) -> Iterator[str]:
    """Yields the keys that any `match`, `exempt`, `name_from` or `user_from` names, at any depth of the settings."""
    if isinstance(setting, tuple):
        for entry in setting:
            yield from keys_named_in(entry)
    elif isinstance(setting, Struct):
        for name, value in structs.asdict(setting).items():
            if name in ("match", "user_from"):
                yield from value or ()
            elif name == "exempt":
                yield from (key for match in value for key in match)
            elif name == "name_from" and value:
                yield value
            else:
                yield from keys_named_in(value)


def allowlisted_keys(settings: Settings) -> list[str]:
    """Returns the keys of the team rules and rates that, in Prometheus, only an allowlist can supply."""
    prefixes = "node_label:", "namespace_label:", "annotation:"
    return sorted({key for key in keys_named_in((*settings.team, *settings.rate)) if key.startswith(prefixes)})


def telemetry_for_ingest(settings: Settings) -> Telemetry:
    """Returns the settings of telemetry, with every annotation that an ingest must store listed in `annotations`."""
    return structs.replace(settings.telemetry, annotations=metadata_names(settings).pod_annotations)


def annotation_detail(annotations: Mapping[str, str], wanted: tuple[str, ...]) -> Pairs:
    """Returns the detail of an object's fact `annotations`: the wanted values, and the names of the others.

    The names in `annotations` may be spelled as in Kubernetes or as in kube-state-metrics, without `annotation_`.
    """
    kept = {f"annotation_{label_key(name)}": value for name, value in annotations.items() if is_stored(name, wanted)}
    omitted = sorted(label_key(name) for name in annotations if not is_stored(name, wanted))
    return pairs(**kept, **{OMITTED: ",".join(omitted)})


@lru_cache(maxsize=4096)
def is_stored(annotation: str, wanted: tuple[str, ...]) -> bool:
    """Tells whether an annotation's value is stored, given the names that are wanted besides the built-in ones."""
    # kube-state-metrics numbers the names that come out alike.
    key = re.sub(r"_conflict\d+$", "", label_key(annotation))
    patterns = (".*".join(map(label_key, name.split("*"))) for name in (*BUILT_IN.pod_annotations, *wanted))
    return key != _MANIFEST and any(re.fullmatch(pattern, key) for pattern in patterns)


def _distinct(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
