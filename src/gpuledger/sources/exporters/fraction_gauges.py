"""Reads the gauges of fractional schedulers: what each pod was given, what it does there, and each card's memory."""

from collections import defaultdict
from collections.abc import Iterator

from gpuledger.model import fractions
from gpuledger.model.evidence import FRACTIONS, Facts, Kind, Origin, Span, Subject, join_spans, pairs
from gpuledger.model.fractions import ALLOCATION_GAUGES, CARD_MEMORY_GAUGES, MEASURED_MEMORY_GAUGES
from gpuledger.model.readings import unbroken_runs
from gpuledger.sources.exporters.fractions import MOST_MEMORY_MIB, card_in
from gpuledger.sources.exporters.gpu_labels import short_hash
from gpuledger.sources.exporters.kube_state import Fact
from gpuledger.sources.samples import Labels, Samples, first_label, stream_of

# In each of these, the names that only a gauge has come before those that a scrape target may have been given.
_NAMESPACES = ("podnamespace", "pod_namespace", "exported_namespace", "namespace")
_PODS = ("podname", "pod_name", "exported_pod", "pod")
_NODES = ("nodeid", "exported_nodename", "nodename", "exported_node", "node")
_CARDS = ("device_uuid", "deviceuuid", "devid", "exported_uuid", "uuid")
_CONTAINERS = ("container_index", "containeridx")
_HIGHEST = {fractions.MEMORY_MIB: MOST_MEMORY_MIB, fractions.COMPUTE_RATIO: 1.0, fractions.GPUS: 64.0}


def facts_of(samples: Samples) -> Facts:
    """Returns the facts that the gauges of allocations and of cards' memory state."""
    facts: dict[Subject, set[Span]] = defaultdict(set)
    for series, index, *run in unbroken_runs(samples.offsets, samples.times_ms, samples.values):
        labels = samples.labels[series]
        for subject, fact, detail in _facts_of_series(_in_lower_case(labels), samples.values.item(index)):
            facts[subject].add(Span(fact, detail, short_hash(stream_of(labels)), *run))
    return {subject: join_spans(spans) for subject, spans in facts.items()}


def origin_of(labels: Labels) -> Origin | None:
    """Returns the pod and the card of a gauge of a pod's own work.

    The origin has no host: such a gauge does not show where a card is, or even that it answered.
    """
    namespace, pod = pod_named(labels)
    if not (pod and (card := _find_card(_in_lower_case(labels)))):
        return None
    return Origin(card, "", tuple(sorted(labels.items())), namespace=namespace, pod=pod)


def pod_named(labels: Labels) -> tuple[str, str]:
    """Returns the namespace and the name of the pod that a gauge is about."""
    labels = _in_lower_case(labels)
    return first_label(labels, _NAMESPACES), first_label(labels, _PODS)


def _in_lower_case(labels: Labels) -> Labels:
    return {name.lower(): value for name, value in labels.items()}


def _find_card(labels: Labels) -> str:
    """Returns the UUID of an NVIDIA card, or "". HAMi has the same gauges for accelerators that are no GPUs."""
    card = card_in(first_label(labels, _CARDS))
    return card if card.startswith("GPU-") else ""


def _facts_of_series(labels: Labels, value: float) -> Iterator[Fact]:
    name, card, node = labels["__name__"], _find_card(labels), first_label(labels, _NODES)
    if name in ALLOCATION_GAUGES:
        quantity, scale = ALLOCATION_GAUGES[name]
        namespace, pod = pod_named(labels)
        if pod and (card or quantity == fractions.GPUS) and 0 < value * scale <= _HIGHEST[quantity]:
            container, uid = first_label(labels, _CONTAINERS), labels.get("pod_uuid", "")
            detail = pairs(quantity=quantity, value=repr(value * scale), card=card, container=container, uid=uid)
            yield Subject(Kind.POD, f"{namespace}/{pod}"), fractions.GAUGED_AMOUNT, detail
            yield FRACTIONS, quantity, ()
            if card and node:
                yield Subject(Kind.NODE, node), fractions.DIVIDED, ()
        return
    if name == fractions.CARD_OF_POD_GAUGE:
        if card and node and value > 0 and (pod := labels.get("podname", "")):
            yield Subject(Kind.POD, f"/{pod}"), fractions.CARD_OF_NAME, pairs(card=card, node=node)
        return
    mib = value * (CARD_MEMORY_GAUGES.get(name) or MEASURED_MEMORY_GAUGES[name])
    if not (card and 1 <= mib <= MOST_MEMORY_MIB):
        return
    if name in CARD_MEMORY_GAUGES and node:
        yield Subject(Kind.NODE, node), fractions.DIVIDED, ()
        yield Subject(Kind.NODE, node), fractions.OFFERED_MEMORY + card, pairs(mib=str(round(mib)))
    # A slice's series has the slice's memory.
    elif name in MEASURED_MEMORY_GAUGES and not first_label(labels, ("gpu_i_id", "exported_gpu_i_id")):
        yield Subject(Kind.MEMORY, card), fractions.MEASURED_MEMORY + card, pairs(mib=str(round(mib)))
