"""Reads what pods ask of a card, in any dialect, into facts that no longer depend on the dialect (rule 11).

`FractionReader` takes plain names and values, so the API server and kube-state-metrics give the very same facts.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache

import msgspec

from gpuledger.model import fractions
from gpuledger.model.evidence import FRACTIONS, Facts, Kind, Pairs, Span, Subject, join_spans, pairs
from gpuledger.model.fractions import COMPUTE_RATIO, DEVICES, MEMORY_MIB, MEMORY_RATIO, Meaning, Vocabulary
from gpuledger.model.hardware import label_key
from gpuledger.model.metrics import KUBE_NODE_UNITS, KUBE_POD_ANNOTATIONS, KUBE_REQUESTS, UNITS, Signal
from gpuledger.model.readings import unbroken_runs
from gpuledger.model.settings.schema import Telemetry
from gpuledger.model.settings.sections.fractions import Dialect
from gpuledger.sources.exporters.gpu_labels import short_hash
from gpuledger.sources.exporters.kube_state import Fact, own
from gpuledger.sources.exporters.name_case import usual_card_id
from gpuledger.sources.kubernetes.objects import parse_quantity
from gpuledger.sources.samples import Labels, Samples, stream_of

MOST_MEMORY_MIB = UNITS[Signal.MEMORY_USED].highest
# No node has more cards than this, and one annotation must not be able to make a million holdings.
_MOST_DEVICES = 64
_POD_METADATA = (KUBE_POD_ANNOTATIONS, "kube_pod_labels")
_ALLOCATION = re.compile(r"([^,]+),[^,]*,(\d{1,9}),(\d{1,3})(,.*)?")
_REGISTERED_CARD = re.compile(r"([^,]+),(\d{1,6}),(\d{1,9}),(?:\d+,)?([^,]*).*")


class _RegisteredCard(msgspec.Struct):
    id: str
    count: int
    devmem: int
    type: str = ""


class FractionReader:
    """Turns the requests, labels and annotations of pods and nodes into facts about fractions of cards."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def read_request(
        self, pod: Subject, uid: str, node: str, container: str, resource: str, count: float | None, is_init: bool
    ) -> Iterator[Fact]:
        """Yields the facts of one request, apart from the ordinary one that counts devices."""
        if pod.name.partition("/")[0] in self.vocabulary.reservation_namespaces:
            yield pod, fractions.RESERVES, pairs(uid=uid)
        if count == 0 or not (meaning := self.vocabulary.resources.get(fractions.resource_key(resource))):
            return
        name = fractions.resource_key(resource)
        if node and (meaning.says != "devices" or name in self.vocabulary.device_resources):
            yield Subject(Kind.NODE, node), fractions.DIVIDED, ()
        if meaning.says != "devices":
            detail = pairs(name=name, container=container, init="1" if is_init else "", uid=uid)
            yield from _amount_facts(pod, fractions.REQUESTED_AMOUNT, meaning, count, detail)

    def read_metadata(self, pod: Subject, uid: str, values: Mapping[str, str]) -> Iterator[Fact]:
        """Yields the facts in a pod's labels and annotations, whose names begin with `label_` or `annotation_`."""
        for name, text in values.items():
            if not text or not (meaning := self.vocabulary.meaning_of(name)):
                continue
            if meaning.says == "group":
                yield pod, fractions.GPU_GROUP, pairs(group=text, uid=uid)
            elif meaning.says == "card":
                yield pod, fractions.RESERVED_CARD, pairs(card=usual_card_id(text), uid=uid)
            elif meaning.says == "allocation":
                for detail in _read_allocation(text, meaning):
                    yield pod, fractions.ALLOCATED, detail + pairs(uid=uid)
            else:
                is_number = meaning.says == "memory_quantity" or not text.strip()[-1:].isalpha()
                number = parse_quantity(_with_usual_suffix(text.strip())) if is_number else None
                detail = pairs(name=label_key(name).partition("_")[2], uid=uid)
                yield from _amount_facts(pod, fractions.ANNOTATED_AMOUNT, meaning, number, detail)

    def read_capacity(self, node: str, resource: str, count: float) -> Iterator[Fact]:
        """Yields that a node's cards are divided, if it advertises a resource that only such a node has."""
        if count > 0 and fractions.resource_key(resource) in self.vocabulary.device_resources:
            yield Subject(Kind.NODE, node), fractions.DIVIDED, ()

    def read_register(self, node: str, annotations: Mapping[str, str]) -> Iterator[Fact]:
        """Yields the cards that a device plugin lists in a node's annotations, with the units that they make."""
        subject = Subject(Kind.NODE, node)
        for name in fractions.NODE_REGISTERS:
            if cards := _read_register(annotations.get(name, "")):
                yield subject, fractions.DIVIDED, pairs(units=str(sum(card.count for card in cards)))
            # The plugins put the vendor before the name that the driver gives.
            models = {card.type.removeprefix("NVIDIA-") for card in cards}
            if len(models) == 1 and (model := models.pop()) not in ("", "NVIDIA"):
                yield subject, fractions.OFFERED_MODEL, pairs(name=model)
            for card in cards:
                if 0 < card.devmem <= MOST_MEMORY_MIB:
                    yield subject, fractions.OFFERED_MEMORY + usual_card_id(card.id), pairs(mib=str(card.devmem))

    def read_series(self, samples: Samples) -> Facts:
        """Returns the facts that the series of kube-state-metrics state about fractions."""
        samples = samples.only_series([self._is_relevant(labels) for labels in samples.labels])
        facts: dict[Subject, set[Span]] = defaultdict(set)
        for series, index, *run in unbroken_runs(samples.offsets, samples.times_ms, samples.values):
            labels = samples.labels[series]
            for subject, fact, detail in self._facts_of_series(labels, samples.values.item(index)):
                facts[subject].add(Span(fact, detail, short_hash(stream_of(labels)), *run))
        return {subject: join_spans(spans) for subject, spans in facts.items()}

    def _is_relevant(self, labels: Labels) -> bool:
        vocabulary = self.vocabulary
        if labels["__name__"] in _POD_METADATA:
            return any(map(vocabulary.meaning_of, labels))
        return "resource" in labels and (
            fractions.resource_key(labels["resource"]) in vocabulary.resources
            or own(labels, "namespace") in vocabulary.reservation_namespaces
        )

    def _facts_of_series(self, labels: Labels, value: float) -> Iterator[Fact]:
        name, node, uid = labels["__name__"], own(labels, "node"), own(labels, "uid")
        pod = Subject(Kind.POD, f"{own(labels, 'namespace')}/{own(labels, 'pod')}")
        # A sample that is not a number is a gap in the series, and not a malformed request.
        if not value >= 0:
            return
        if name in KUBE_NODE_UNITS and node:
            yield from self.read_capacity(node, labels["resource"], value)
        elif name in KUBE_REQUESTS and own(labels, "pod"):
            container, is_init = own(labels, "container"), name == KUBE_REQUESTS[1]
            yield from self.read_request(pod, uid, node, container, labels["resource"], value, is_init)
        elif name in _POD_METADATA and own(labels, "pod"):
            yield from self.read_metadata(pod, uid, labels)


def reader_for(telemetry: Telemetry) -> FractionReader:
    """Returns a reader, which is built only once for the same settings."""
    return _build_reader(msgspec.json.encode([telemetry.dialect, telemetry.gpu_resources]))


@lru_cache(maxsize=8)
def _build_reader(settings: bytes) -> FractionReader:
    dialects, resources = msgspec.json.decode(settings, type=tuple[tuple[Dialect, ...], tuple[str, ...]])
    return FractionReader(Vocabulary(Telemetry(dialect=dialects, gpu_resources=resources)))


def _with_usual_suffix(quantity: str) -> str:
    """Restores a suffix such as `Gi`, which some servers give in lower case. A lone `m` has a meaning of its own."""
    return re.sub(r"(?<=\d)([kmgt]i|[gt])$", lambda suffix: suffix[0].capitalize(), quantity)


def _amount_facts(pod: Subject, fact: str, meaning: Meaning, number: float | None, detail: Pairs) -> Iterator[Fact]:
    quantity, value = _convert(meaning, -1.0 if number is None else number)
    yield pod, fact, pairs(quantity=quantity, value="" if value is None else repr(value)) + detail
    # These tell reconciliation where to look, so that it need not read every pod.
    yield FRACTIONS, quantity, ()
    if value is None:
        yield FRACTIONS, "malformed", pairs(pod=pod.name)


def _convert(meaning: Meaning, number: float) -> tuple[str, float | None]:
    """Returns the quantity that a number gives, and its value in that quantity's unit, or None if it is impossible."""
    if meaning.says == "devices":
        return DEVICES, number if 1 <= number <= _MOST_DEVICES and number % 1 == 0 else None
    if meaning.says == "fraction":
        return MEMORY_RATIO, number if 0 < number < 1 else None
    if meaning.says in ("memory_percent", "cores_percent"):
        quantity = MEMORY_RATIO if meaning.says == "memory_percent" else COMPUTE_RATIO
        return quantity, number / 100 if 0 < number <= 100 else None
    mib = number * meaning.memory_unit_mib if meaning.says == "memory" else number / 2**20
    return MEMORY_MIB, mib if 1 <= mib <= MOST_MEMORY_MIB else None


def _read_allocation(text: str, meaning: Meaning) -> Iterator[Pairs]:
    """Yields each `UUID,type,MiB,cores` of an allocation. If any cannot be read, the pod's requests decide alone."""
    entries = [
        (container, _ALLOCATION.fullmatch(entry))
        for container, devices in enumerate(text.split(";"))
        for entry in devices.split(":")
        # A container with no GPU has an entry with no UUID, or none.
        if entry and not entry.startswith(",")
    ]
    sound = [(container, match) for container, match in entries if match and int(match[3]) <= 100]
    for container, match in sound if len(sound) == len(entries) else ():
        yield pairs(
            container=str(container),
            card=card_in(match[1]),
            memory_mib=repr(int(match[2]) * meaning.memory_unit_mib),
            compute_ratio=repr(int(match[3]) / 100),
        )


def card_in(device_id: str) -> str:
    """Returns the UUID in a scheduler's id of a device. HAMi adds a MIG slice's place in brackets."""
    return usual_card_id(device_id.partition("[")[0])


def _read_register(text: str) -> list[_RegisteredCard]:
    """Reads a list of cards, which is JSON in newer releases and `UUID,units,MiB,...:` in older ones."""
    if not text.startswith("["):
        matches = filter(None, map(_REGISTERED_CARD.fullmatch, text.split(":")))
        return [_RegisteredCard(match[1], int(match[2]), int(match[3]), match[4]) for match in matches]
    try:
        return msgspec.json.decode(text, type=list[_RegisteredCard])
    except msgspec.DecodeError:
        return []
