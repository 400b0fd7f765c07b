"""Works out which parts of which devices a pod has, if it has a fraction of a card or a DRA claim (rule 11).

A part is what the pod's own facts say. Its size in cards also depends on its node, and is left to `part_sizes`.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from typing import NamedTuple

from gpuledger.core.times import Interval, union, within
from gpuledger.metering.pods.requests import Requests, containers_at_once
from gpuledger.metering.spans import end_of, latest
from gpuledger.model import fractions
from gpuledger.model.evidence import Span
from gpuledger.model.fractions import COMPUTE_RATIO, DEVICES, MEMORY_MIB, MEMORY_RATIO
from gpuledger.model.hardware import profile_of_device, slice_share

_OWN_FACTS = (
    fractions.REQUESTED_AMOUNT,
    fractions.ANNOTATED_AMOUNT,
    fractions.ALLOCATED,
    fractions.RESERVES,
    fractions.RESERVED_CARD,
    fractions.GPU_GROUP,
)
# A pod that has none of these facts has no parts.
PART_FACTS = (*_OWN_FACTS, *fractions.SIDE_FACTS)
_MOST_PARTS = 256
# A pod's memory is weighed against a card of this size where nothing is known of the cluster's own.
_USUAL_CARD_MIB = 80 * 1024


class Part(NamedTuple):
    """What a pod has of one device. An amount is 0 where nothing states it."""

    memory_mib: float = 0.0
    memory_ratio: float = 0.0
    compute_ratio: float = 0.0
    has_all_memory: bool = False
    """Whether the pod asked for no amount of memory, and so has all of it unless `memory_mib` is much less."""
    card: str = ""
    group: str = ""
    """The id that a tenant has in common with the reservation pod of its card."""
    is_tenant: bool = False
    """Whether the pod requests no device itself, so that a reservation pod may hold the card for it."""
    may_span_cards: bool = False
    """Whether only the tenant's total is known, which may be spread over any of its node's reserved cards."""
    is_unconfirmed: bool = False
    """Whether only an annotation, which the pod's owner can write, makes the pod's request less than a whole unit."""
    malformed: str = ""
    """The name of the resource or annotation that could not be read. Such a part holds nothing."""
    device: str = ""
    """The driver, pool and name of a DRA device."""
    claim: str = ""
    """The id of a DRA allocation, which several pods may have together."""
    consumed: tuple[tuple[str, float], ...] = ()
    """The amounts of a DRA device's capacities that the claim consumes, if it does not take the whole device."""


Parts = tuple[Part, ...]


class Asked(NamedTuple):
    """What a pod's own record says about fractions."""

    parts: Parts = ()
    allocated: Parts = ()
    """What the scheduler's annotation says that the pod was given."""
    groups: tuple[str, ...] = ()
    reserves: bool = False
    reserved_card: str = ""


_NOTHING_ASKED = Asked()


def read_asked(facts: dict[str, list[Span]], requests: Requests, start_ms: int) -> Asked:
    """Returns what one pod asks for, from its facts by name."""
    if facts.keys().isdisjoint(_OWN_FACTS):
        return _NOTHING_ASKED
    groups = tuple(sorted({span.get("group") for span in facts.get(fractions.GPU_GROUP, ())}))
    parts = tuple(_read_requested(facts))
    # No scheduler gives a fraction to a pod that requests a device, so an annotation cannot make a whole card cheaper.
    if not (parts or requests):
        amounts, cards = facts.get(fractions.ANNOTATED_AMOUNT, []), _count_cards(facts.get(fractions.GPU_GROUP, []))
        parts = _read_annotated([span for span in amounts if span.last_ms >= start_ms] or amounts, groups, cards)
    card = latest(facts.get(fractions.RESERVED_CARD, ()))
    allocated = _read_allocated(facts.get(fractions.ALLOCATED, []))
    return Asked(parts[:_MOST_PARTS], allocated, groups, fractions.RESERVES in facts, card.get("card") if card else "")


def _read_requested(facts: dict[str, list[Span]]) -> Iterator[Part]:
    """Yields a part for each device of each container, if any container requests memory or cores."""
    amounts = facts.get(fractions.REQUESTED_AMOUNT, [])
    if not amounts:
        return
    sidecars = {span.get("container") for span in facts.get("sidecar", ())}
    spans = [*amounts, *facts.get("request", ()), *facts.get("init_request", ())]
    # An init container gives its devices back, so it counts only if the pod has no other.
    lasting = [s for s in spans if s.get("container") in sidecars or not (s.get("init") or s.fact == "init_request")]
    containers = containers_at_once(lasting or spans)
    for own in containers if lasting else containers[:1]:
        part = _build_part([span for span in own if span.fact == fractions.REQUESTED_AMOUNT])
        devices = max((float(span.get("count") or 0) for span in own), default=0)
        part = part._replace(has_all_memory=not (part.memory_mib or part.memory_ratio or part.malformed))
        yield from [part] * min(_MOST_PARTS, max(1, round(devices)))


def _count_cards(groups: list[Span]) -> int:
    """Returns how many cards' labels a tenant has at once. One that could not be bound gets another label later."""
    at_ms = max((span.first_ms for span in groups), default=0)
    return max(1, len({span.get("group") for span in groups if span.last_ms > at_ms}))


def _read_annotated(amounts: list[Span], groups: tuple[str, ...], labelled_cards: int) -> Parts:
    counts = [span for span in amounts if span.get("quantity") == DEVICES]
    if len(counts) == len(amounts):
        return ()
    devices = round(max((float(span.get("value") or 1) for span in counts), default=labelled_cards))
    part = _build_part(amounts)._replace(is_tenant=True)
    # Each container can have an annotation of its own.
    by_name = {span.get("name") for span in amounts if span.get("quantity") == MEMORY_MIB}
    of_containers = [name for name in sorted(by_name) if "container" in name]
    total_mib = sum(_build_part([s for s in amounts if s.get("name") == name]).memory_mib for name in of_containers)
    return _in_groups([part._replace(memory_mib=max(part.memory_mib, total_mib))] * devices, groups)


def _in_groups(parts: Sequence[Part], groups: tuple[str, ...]) -> Parts:
    if len(groups) != len(parts):
        return tuple(parts)
    return tuple(part._replace(group=group) for part, group in zip(parts, groups, strict=True))


def _build_part(amounts: list[Span]) -> Part:
    """Returns the part that some amounts make. Of several values the largest counts, since an edit frees nothing."""
    sound = [span for span in amounts if span.get("value")]
    if malformed := {span.get("name") for span in amounts} - {span.get("name") for span in sound}:
        return Part(malformed=min(malformed))

    def largest(quantity: str) -> float:
        return max((float(span.get("value")) for span in sound if span.get("quantity") == quantity), default=0.0)

    return Part(largest(MEMORY_MIB), largest(MEMORY_RATIO), largest(COMPUTE_RATIO))


def _read_allocated(spans: list[Span]) -> Parts:
    """Returns the last allocation. A pod that could not be bound is given another."""
    if not spans:
        return ()
    at_ms = max(span.first_ms for span in spans)
    current = {(span.get("container"), span.get("card")): span for span in spans if span.last_ms >= at_ms}
    return tuple(
        Part(float(span.get(MEMORY_MIB)), compute_ratio=float(span.get(COMPUTE_RATIO)), card=card)
        for (_, card), span in sorted(current.items())
    )


def find_parts(asked: Asked, requests: Requests, beside: list[Span], life: Interval, max_gap_ms: int) -> Parts:
    """Returns a pod's parts, or none if its requests say all. `beside` are the facts that other sources give of it.

    A pod has its parts for life, so they also count for the time in which those sources were silent.
    """
    if not beside and asked is _NOTHING_ASKED:
        return ()
    claimed = _read_claimed([span for span in beside if span.fact == fractions.CLAIMED_DEVICE], life)
    # A request for a GPU can be met by a claim that the scheduler makes, and is then the same device.
    if claimed and (claimed[0].device or not (requests or asked.parts)):
        return claimed
    lasting = _find_lasting([span for span in beside if span.fact != fractions.CLAIMED_DEVICE], life, max_gap_ms)
    gauged = [span for span in lasting if span.fact == fractions.GAUGED_AMOUNT]
    given, parts = _read_gauged(gauged), asked.parts
    if not parts and requests and len(given or asked.allocated) == sum(count for _, count in requests):
        parts = (Part(has_all_memory=True, is_unconfirmed=not given),) * len(given or asked.allocated)
    if not (parts or requests):
        parts = given or _read_gpu_count(gauged, asked.groups)
    parts = _add_allocation(parts, given if len(given) == len(parts) else asked.allocated)
    cards = sorted({span.get("card") for span in lasting if span.fact == fractions.WORKS_ON})
    if len(cards) == len(parts):
        return tuple(part._replace(card=part.card or card) for part, card in zip(parts, cards, strict=True))
    return parts


def estimate_gpus(parts: Parts, card_mib: float = _USUAL_CARD_MIB) -> float:
    """Returns about how many cards some parts are, without knowing their node. No bill depends on this."""

    def estimate(part: Part) -> float:
        if part.device:
            return slice_share(profile, "") if (profile := profile_of_device(part.device)) else 1.0
        memory = 1.0 if part.has_all_memory else max(part.memory_ratio, part.memory_mib / card_mib)
        return min(1.0, max(memory, part.compute_ratio))

    return sum(map(estimate, parts))


def _add_allocation(parts: Parts, given: Parts) -> Parts:
    """Pairs what was asked with what was given. A part is never less than what was asked."""
    if len(parts) != len(given):
        return parts
    # No source numbers the containers as the scheduler does, so a request is known by its amounts. One in MiB is
    # given just that, and chooses first. The others take what is left, from the smallest up.
    asked = sorted(parts, key=lambda part: (not part.memory_mib, part.has_all_memory, part))
    left, paired = sorted(given), []
    for part in asked:
        same_memory = [got for got in left if got.memory_mib == part.memory_mib] or left
        paired.append(next((got for got in same_memory if got.compute_ratio == part.compute_ratio), same_memory[0]))
        left.remove(paired[-1])
    return tuple(
        part._replace(
            card=got.card,
            memory_mib=0.0 if part.memory_ratio and not part.memory_mib else max(part.memory_mib, got.memory_mib),
            compute_ratio=max(part.compute_ratio, got.compute_ratio),
        )
        for part, got in zip(asked, paired, strict=True)
    )


def _find_lasting(spans: list[Span], life: Interval, max_gap_ms: int) -> list[Span]:
    """Returns one span of each distinct fact that a pod's gauges stated, with the longest-lasting last.

    Gauges have no uid, so one that is there only briefly is of the pod that had this name before or after.
    """
    alike: dict[object, list[Span]] = {}
    for span in spans:
        alike.setdefault((span.fact, span.detail), []).append(span)
    lengths = [
        (
            sum(end - start for start, end in within(union((s.first_ms, end_of(s, max_gap_ms)) for s in own), [life])),
            own[0],
        )
        for own in alike.values()
    ]
    least_ms = min(max_gap_ms, max((length_ms for length_ms, _ in lengths), default=0) / 2)
    return [span for length_ms, span in sorted(lengths) if length_ms > least_ms]


def _read_gauged(spans: list[Span]) -> Parts:
    by_device: dict[tuple[str, str], dict[str, float]] = {}
    for span in spans:
        if card := span.get("card"):
            by_device.setdefault((span.get("container"), card), {})[span.get("quantity")] = float(span.get("value"))
    return tuple(
        Part(amounts[MEMORY_MIB], compute_ratio=amounts.get(COMPUTE_RATIO, 0.0), card=card)
        for (_, card), amounts in sorted(by_device.items())
        if MEMORY_MIB in amounts
    )


def _read_gpu_count(spans: list[Span], groups: tuple[str, ...]) -> Parts:
    """Returns the parts of a tenant of which only its total is known."""
    counts = [float(span.get("value")) for span in spans if span.get("quantity") == fractions.GPUS]
    if not counts:
        return ()
    devices = max(len(groups), ceil(counts[-1]))
    part = Part(memory_ratio=counts[-1] / devices, is_tenant=True, may_span_cards=not groups)
    return _in_groups([part] * devices, groups)


def _read_claimed(spans: Iterable[Span], life: Interval) -> Parts:
    """Returns a part for each device of a pod's claims. With only admin access, it returns one that holds nothing."""
    devices = {
        span.detail: span for span in spans if span.get("device") and (span.get("uid") or span.last_ms >= life[0])
    }
    parts = sorted(
        Part(
            device=span.get("device"),
            claim=f"{span.get('claim')}/{span.get('share')}",
            consumed=tuple(json.loads(span.get("consumed") or "{}").items()),
        )
        for span in devices.values()
        if not span.get("admin")
    )
    return tuple(parts) or ((Part(),) if devices else ())
