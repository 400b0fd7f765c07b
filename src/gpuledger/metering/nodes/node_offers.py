"""Works out what a node offers to pods that take parts of it: its cards' memory, and its DRA devices (rule 11)."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuledger.metering.spans import Timeline, lasting_timeline
from gpuledger.model.evidence import Pairs, Span
from gpuledger.model.fractions import DIVIDED, MEASURED_MEMORY, OFFERED_DEVICE, OFFERED_MEMORY, OFFERED_MODEL

_LASTING = (OFFERED_MEMORY, MEASURED_MEMORY, OFFERED_DEVICE, OFFERED_MODEL)
# These facts do not come from the node's own record, so they do not show that Kubernetes listed the node.
OFFER_FACTS = (DIVIDED, *_LASTING)
_MEMORY_LABEL = "label_nvidia_com_gpu_memory"
_MIB = 2**20


class OfferedDevice(NamedTuple):
    """A card or a slice, as a ResourceSlice describes it."""

    name: str
    card: str
    profile: str
    gpu_model: str
    capacity: tuple[tuple[str, float], ...]


class Offer(NamedTuple):
    """What is known of a node's cards besides their number. Memory is in MiB, by the card's UUID."""

    offered_memory: tuple[tuple[str, int], ...] = ()
    """The memory that a scheduler divides, which is more than the card has if the site oversubscribes it."""
    measured_memory: tuple[tuple[str, int], ...] = ()
    labelled_memory_mib: int = 0
    devices: tuple[OfferedDevice, ...] = ()


def offer_timelines(facts: Mapping[str, list[Span]], max_gap_ms: int) -> dict[str, Timeline[Pairs]]:
    """Returns the timelines that `build_offer` needs. Each outlasts silence, and holds before it was first seen."""
    timelines = {fact: lasting_timeline(facts[fact], max_gap_ms) for fact in facts if fact.startswith(_LASTING)}
    labelled = [
        Span(span.fact, (("mib", mib),), span.stream, span.first_ms, span.last_ms, span.step_ms)
        for span in facts.get("labels", ())
        if (mib := span.get(_MEMORY_LABEL)).isdecimal() and len(mib) < 15
    ]
    if labelled:
        timelines[_MEMORY_LABEL] = lasting_timeline(sorted(labelled), max_gap_ms)
    return timelines


def build_offer(now: Mapping[str, Mapping[str, str]]) -> Offer:
    if not any(fact.startswith((*_LASTING, _MEMORY_LABEL)) for fact in now):
        return Offer()

    def named(prefix: str) -> Sequence[tuple[str, Mapping[str, str]]]:
        return [(fact.removeprefix(prefix), now[fact]) for fact in sorted(now) if fact.startswith(prefix)]

    labelled = int(now.get(_MEMORY_LABEL, {}).get("mib", 0))
    return Offer(
        offered_memory=tuple((card, int(detail["mib"])) for card, detail in named(OFFERED_MEMORY)),
        measured_memory=tuple((card, int(detail["mib"])) for card, detail in named(MEASURED_MEMORY)),
        # Some releases of GPU feature discovery give the label in bytes.
        labelled_memory_mib=labelled // _MIB if labelled > 2 * _MIB else labelled,
        devices=tuple(_build_device(name, detail) for name, detail in named(OFFERED_DEVICE)),
    )


def _build_device(name: str, detail: Mapping[str, str]) -> OfferedDevice:
    capacity = tuple(json.loads(detail.get("capacity", "{}")).items())
    return OfferedDevice(name, detail.get("card", ""), detail.get("profile", ""), detail.get("model", ""), capacity)
