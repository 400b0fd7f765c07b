"""Chooses the labels that a draft of the settings offers: those that may name a team, and those that price a node."""

import json
import re
from collections import Counter

from gpuledger.billing.pricing.lookup.node_labels import NodeLabels
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.holdings import dated_labels
from gpuledger.model.evidence import Kind
from gpuledger.model.hardware import label_key
from gpuledger.model.keys import LABEL_PREFIX, NAMESPACE_LABEL_PREFIX, NODE_LABEL_PREFIX
from gpuledger.model.object_metadata import CAPACITY_TYPE_LABELS
from gpuledger.model.settings.schema import Settings

_MOST_LABELS = 8
_OWNING_WORDS = re.compile(r"team|owner|project|group|department|dept|cost|tenant|org|business|squad|billing")
# Kubernetes and its operators set these, and they name a workload, a part of one, or how it is run.
_MACHINE_LABELS = re.compile(
    r"hash|uid|revision|generation|index|(job|pod|metadata)_name|replica|version|pod_security|istio|gpu_group|pod_group"
    r"|jobset_sigs|leaderworkerset|notebook_name|ray_io|serving_kserve|workflows_argoproj|hub_jupyter|kueue_.*(local|podset)"
)


def find_team_labels(snapshot: Snapshot, settings: Settings, during: Interval) -> list[str]:
    """Returns the keys of the labels that are most likely to name a team, the likeliest first.

    Any tenant can label a pod, so a label that namespaces have is offered as theirs alone, and ahead of one like it.
    """
    of_pods, of_namespaces = Counter[str](), Counter[str]()
    for index in map(snapshot.index, snapshot.catalog.clusters()):
        for labels, count in Counter(row.labels for row in index.workloads_during(during)).items():
            of_pods.update(dict.fromkeys(json.loads(labels), count))
        for spans in index.facts_of_kind(Kind.NAMESPACE).values():
            dated = dated_labels(spans, settings.telemetry.max_gap_ms)
            of_namespaces.update({name for _, _, own in dated for name in own})

    def rank(name: str) -> tuple[object, ...]:
        return not _OWNING_WORDS.search(name), name not in of_namespaces, "team" not in name, -counts[name], name

    counts = of_pods + of_namespaces
    names = (name for name in counts if re.fullmatch(r"\w+", name) and not _MACHINE_LABELS.search(name))
    likeliest = sorted(names, key=rank)[:_MOST_LABELS]
    return [(NAMESPACE_LABEL_PREFIX if name in of_namespaces else LABEL_PREFIX) + name for name in likeliest]


def find_capacity_type_labels(snapshot: Snapshot, settings: Settings) -> list[str]:
    """Returns the keys of the labels with which some nodes say how they are bought."""
    known = NodeLabels(snapshot, settings.zone, settings.telemetry.max_gap_ms).names()
    return [NODE_LABEL_PREFIX + label for label in CAPACITY_TYPE_LABELS if label_key(label) in known]
