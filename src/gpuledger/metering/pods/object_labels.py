"""Merges the labels of a pod, namespace or node over time, from all emitters that export them (rule 7)."""

import re
from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from gpuledger.core.times import BEGINNING_MS, FOREVER_MS
from gpuledger.metering.spans import Timeline, end_of, extend, lasting_timeline, value_at
from gpuledger.model.evidence import Pairs, Span, join_spans
from gpuledger.model.keys import ANNOTATION_PREFIX
from gpuledger.model.object_metadata import OMITTED, OMITTED_KEY

_CONFLICT = re.compile(r"(.+)_conflict\d+")


def merge_labels(spans: Sequence[Span], max_gap_ms: int) -> Timeline[Pairs]:
    """Returns an object's labels over time (rule 7).

    Sets of labels that follow one another are a change, and sets that are exported at the same time add up. Where two
    emitters give one key different values, the one that began later wins.
    """
    if len({span.detail for span in spans}) < 2:
        return lasting_timeline(spans, max_gap_ms)
    emitters = [_rank_labels(own, max_gap_ms) for own in _by_emitter(spans, max_gap_ms)]
    edges = {BEGINNING_MS, FOREVER_MS, *(start for timeline in emitters for start, _, _ in timeline)}
    merged: Timeline[Pairs] = []
    for start, end in pairwise(sorted(edges)):
        labels: dict[str, str] = {}
        for _, detail in sorted(filter(None, (value_at(timeline, start) for timeline in emitters))):
            labels.update(detail)
        extend(merged, start, end, tuple(sorted(labels.items())))
    return merged


def _by_emitter(spans: Sequence[Span], max_gap_ms: int) -> list[list[Span]]:
    """Groups spans by their emitter, which has one set of labels at a time.

    An emitter's address does not identify it, as that changes with every restart.
    """
    # Replicas that say the same count as one emitter. They see a change up to a scrape interval apart.
    distinct = join_spans([replace(span, stream="") for span in spans], max_gap_ms)
    emitters: list[list[Span]] = []
    for span in sorted(distinct, key=lambda span: (span.first_ms, span.detail)):
        ended = [own for own in emitters if _gives_way_to(own[-1], span, max_gap_ms)]
        if ended:
            keys = dict(span.detail).keys()
            max(ended, key=lambda own: len(keys & dict(own[-1].detail).keys())).append(span)
        else:
            emitters.append([span])
    return emitters


def _gives_way_to(earlier: Span, later: Span, max_gap_ms: int) -> bool:
    """Returns whether one span ends as the other begins, so that both can be from one emitter."""
    step_ms = end_of(earlier, max_gap_ms) - earlier.last_ms
    return earlier.first_ms < later.first_ms and earlier.last_ms - step_ms < later.first_ms


def _rank_labels(spans: list[Span], max_gap_ms: int) -> Timeline[tuple[int, Pairs]]:
    """Returns one emitter's labels over time, ranked against other emitters'. Before any began, the earliest wins."""
    first_ms = spans[0].first_ms
    timeline = [(BEGINNING_MS, first_ms, (-first_ms, spans[0].detail))]
    for start, end, detail in lasting_timeline(spans, max_gap_ms):
        timeline.append((max(start, first_ms), end, (max(start, first_ms), detail)))
    return timeline


def by_key(detail: Pairs, prefix: str = "label_") -> dict[str, str]:
    """Returns the labels among a fact's details by their keys, or with the prefix `annotation_` the annotations.

    kube-state-metrics numbers the keys that come out alike, such as `cost-center` and `cost_center`. If their values
    agree, that value also goes by the plain key.
    """
    labels = {key.removeprefix(prefix): value for key, value in detail if key.startswith(prefix)}
    values: dict[str, set[str]] = {}
    for key, value in labels.items():
        if match := _CONFLICT.fullmatch(key):
            values.setdefault(match[1], set()).add(value)
    return {key: own.pop() for key, own in values.items() if len(own) == 1} | labels


def labels_and_annotations(labels: Timeline[Pairs], annotations: Timeline[Pairs]) -> Timeline[dict[str, str]]:
    """Returns an object's labels and annotations over all time. An annotation's key begins with `annotation:`."""
    if not annotations:
        return [(start, end, by_key(detail)) for start, end, detail in labels] or [(BEGINNING_MS, FOREVER_MS, {})]
    # The names are taken over the whole life, or each annotation that a controller adds would cut the timeline.
    omitted = {name for _, _, detail in annotations for name in dict(detail).get(OMITTED, "").split(",") if name}
    merged: Timeline[dict[str, str]] = []
    for start, end in pairwise(sorted({FOREVER_MS, *(start for start, _, _ in (*labels, *annotations))})):
        noted = by_key(value_at(annotations, start) or (), "annotation_")
        own = by_key(value_at(labels, start) or ()) | {ANNOTATION_PREFIX + key: text for key, text in noted.items()}
        if unknown := sorted(omitted - noted.keys()):
            own[OMITTED_KEY] = ",".join(unknown)
        extend(merged, start, end, own)
    return merged
