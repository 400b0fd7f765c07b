"""Reads spans as timelines, which say what was true at each instant. A fact lasts as a reading does (rule 1).

Where samples are far apart, spans are joined across the gaps that `max_gap` bridges anyway. Otherwise each sample would
be a span of its own, and every ingest would read all that there ever were.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, groupby, pairwise
from operator import attrgetter, itemgetter
from typing import Generic, TypeVar

from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, HOUR_MS, SECOND_MS, Interval
from gpuledger.model.evidence import SPAN_GAP_MS, Kind, Pairs, Span, Subject, is_watched, join_spans
from gpuledger.model.fractions import GAUGED_AMOUNT, WORKS_ON

# A reading lasts this long when its series gives no interval.
DEFAULT_STEP_MS = 30 * SECOND_MS
# No reading lasts longer than this, whatever its series or the settings say.
SLOWEST_SCRAPE_MS = HOUR_MS
# Two gaps that differ by no more than this part of their length are one scrape interval.
_JITTER_RATIO = 0.1

T = TypeVar("T")
# A timeline is a list of pieces, each with a start, an end and a value.
Timeline = list[tuple[int, int, T]]
_START = itemgetter(0)
_RECENCY = attrgetter("last_ms", "first_ms", "detail")
_SERIES = attrgetter("detail", "stream")


def by_fact(spans: Iterable[Span], max_gap_ms: int) -> dict[str, list[Span]]:
    """Joins spans across gaps and slow scrapes, and groups them by the name of their fact."""
    facts: dict[str, list[Span]] = {}
    for span in join_spans(spans, max_gap_ms):
        facts.setdefault(span.fact, []).append(span)
    # A slow series has spans of one sample, or spans whose step is nearly the gap.
    usual_step_ms = max_gap_ms * (1 - _JITTER_RATIO)
    for fact, own in facts.items():
        if len(own) > 1 and any(span.stream and not 0 < span.step_ms < usual_step_ms for span in own):
            facts[fact] = [
                span for _, series in groupby(own, _SERIES) for span in _join_slow_scrapes(list(series), max_gap_ms)
            ]
    return facts


def regular_silences(spans: Sequence[Span], max_gap_ms: int) -> list[Interval]:
    """Returns the silences that are only a slow series' scrape interval (rule 1). `spans` are its own, joined.

    A gap is that interval if the gap before or after it is about as long. A scrape that no such gap follows lasts as
    long as the gap before it, like any last reading.
    """
    gaps = [after.first_ms - before.last_ms for before, after in pairwise(spans)]
    # Replicas of Prometheus make one scrape a short span. Around `max_gap`, jitter joins some scrapes and not others.
    is_one_scrape = [span.last_ms - span.first_ms <= max_gap_ms for span in spans]
    silences, interval_ms = [], 0
    for number, span in enumerate(spans):
        is_last = number == len(gaps)
        beside = [] if is_last else [span.step_ms, spans[number + 1].step_ms]
        if not is_last and number > 0 and is_one_scrape[number]:
            beside.append(gaps[number - 1])
        if number + 1 < len(gaps) and is_one_scrape[number + 1]:
            beside.append(gaps[number + 1])
        if any(_is_same_interval(gaps[number], other) for other in beside):
            interval_ms = gaps[number]
            silences.append((span.last_ms, span.last_ms + interval_ms))
            continue
        if interval_ms and is_one_scrape[number] and not _is_same_interval(interval_ms, span.step_ms):
            silences.append((span.last_ms, span.last_ms + (interval_ms if is_last else min(interval_ms, gaps[number]))))
        interval_ms = 0
    return silences


def _is_same_interval(gap_ms: int, other_ms: int) -> bool:
    return gap_ms <= SLOWEST_SCRAPE_MS and abs(gap_ms - other_ms) <= gap_ms * _JITTER_RATIO


def _join_slow_scrapes(spans: list[Span], max_gap_ms: int) -> list[Span]:
    """Joins one series' spans across its regular silences.

    Spans with no stream are left alone: they have exact ends, or come from a card's labels, which `slow_scrapes`
    handles.
    """
    if len(spans) == 1 or not spans[0].stream:
        return spans
    lasts_until = dict(regular_silences(spans, max_gap_ms))
    joined = spans[:1]
    for span in spans[1:]:
        known = joined[-1]
        if lasts_until.get(known.last_ms) == span.first_ms:
            step_ms = span.step_ms or span.first_ms - known.last_ms
            joined[-1] = Span(span.fact, span.detail, span.stream, known.first_ms, span.last_ms, step_ms)
        else:
            joined.append(span)
    return joined


def end_of(span: Span, max_gap_ms: int) -> int:
    """Returns when a span's fact ends, which is one scrape interval after its last sample."""
    # Only slow scrapes that `by_fact` has joined have a step that is longer than both gaps.
    is_known = 0 < span.step_ms <= max_gap_ms or span.step_ms > SPAN_GAP_MS
    return span.last_ms + (span.step_ms if is_known else DEFAULT_STEP_MS)


def latest(spans: Iterable[Span]) -> Span | None:
    return max(spans, key=_RECENCY, default=None)


def _rank_by_trust(span: Span) -> float:
    """Ranks the API server's spans before the scraped ones, which lag, and the newer before the older."""
    return -span.first_ms if is_watched(span) else FOREVER_MS - span.first_ms


def observed_timeline(
    spans: Sequence[Span], max_gap_ms: int, rank: Callable[[Span], float] = _rank_by_trust
) -> Timeline[Pairs]:
    """Returns a fact's detail over the time in which it was observed.

    Each detail holds until the next is seen, if that comes within the gap. Where spans overlap, the one of the
    lowest `rank` wins, which by default is the API server's, or else the newer.
    """
    if len(spans) == 1:
        return [(spans[0].first_ms, end_of(spans[0], max_gap_ms), spans[0].detail)]
    firsts = sorted(span.first_ms for span in spans)
    waiting = []
    for span in spans:
        following = bisect_right(firsts, span.last_ms)
        followed = following < len(firsts) and firsts[following] - span.last_ms <= max_gap_ms
        until = firsts[following] if followed else end_of(span, max_gap_ms)
        waiting.append((span.first_ms, until, span.detail, rank(span)))
    waiting.sort(reverse=True)
    timeline: Timeline[Pairs] = []
    started: list[tuple[float, Pairs, int]] = []
    for start, end in pairwise(sorted({edge for first, last, _, _ in waiting for edge in (first, last)})):
        while waiting and waiting[-1][0] <= start:
            _, until, detail, own_rank = waiting.pop()
            heapq.heappush(started, (own_rank, detail, until))
        while started and started[0][2] <= start:
            heapq.heappop(started)
        if started:
            extend(timeline, start, end, started[0][1])
    return timeline


def lasting_timeline(spans: Sequence[Span], max_gap_ms: int) -> Timeline[Pairs]:
    """Returns a fact's detail over all time, for facts that outlast silence.

    Each detail holds until the next is seen, and the first also holds for all time before it.
    """
    if len({span.detail for span in spans}) == 1:
        return [(BEGINNING_MS, FOREVER_MS, spans[0].detail)]
    seen = observed_timeline(spans, max_gap_ms)
    edges = [BEGINNING_MS, *(start for start, _, _ in seen[1:]), FOREVER_MS]
    timeline: Timeline[Pairs] = []
    for (start, end), (_, _, detail) in zip(pairwise(edges), seen, strict=False):
        extend(timeline, start, end, detail)
    return timeline


def extend(timeline: Timeline[T], start: int, end: int, value: T) -> None:
    """Appends a piece to a timeline, or lengthens the last piece if the new one continues it."""
    if timeline and timeline[-1][1] == start and timeline[-1][2] == value:
        timeline[-1] = timeline[-1][0], end, value
    elif start < end:
        timeline.append((start, end, value))


def value_at(timeline: Timeline[T], instant_ms: int) -> T | None:
    index = bisect_right(timeline, instant_ms, key=_START) - 1
    return timeline[index][2] if index >= 0 and instant_ms < timeline[index][1] else None


def align_timelines(timelines: dict[str, Timeline[Pairs]], *cuts: int) -> Timeline[dict[str, dict[str, str]]]:
    """Returns all timelines as one, over all time, cut wherever any of them changes and at `cuts`."""
    edges = {edge for timeline in timelines.values() for start, end, _ in timeline for edge in (start, end)}
    return [
        (start, end, {name: dict(value_at(timeline, start) or ()) for name, timeline in timelines.items()})
        for start, end in pairwise(sorted({BEGINNING_MS, FOREVER_MS, *edges, *cuts}))
    ]


class Nearby(Generic[T]):
    """Narrows a search by time, so that pairing two long lists does not take the product of their lengths."""

    def __init__(self, pieces: Timeline[T]) -> None:
        self._pieces = sorted(pieces, key=_START)
        self._latest_ends = list(accumulate([end for _, end, _ in self._pieces], max))

    def __call__(self, start_ms: int, end_ms: int) -> list[T]:
        """Returns the values of all pieces that overlap or touch an interval, and perhaps some others."""
        first, stop = bisect_left(self._latest_ends, start_ms), bisect_right(self._pieces, end_ms, key=_START)
        return [value for _, _, value in self._pieces[first:stop]]


_FROM_GPU_LABELS = (Kind.CARD, Kind.EXPORTER, Kind.JOB, Kind.UNCONFIRMED)


def bridge_gaps(subject: Subject, spans: list[Span], max_gap_ms: int) -> list[Span]:
    """Joins a subject's spans, which `join_spans` has already joined, across the longer gaps that `max_gap` allows.

    As with `join_spans`, order, repetition and earlier joins make no difference.
    """
    if max_gap_ms <= SPAN_GAP_MS:
        return spans
    parts: dict[bool, list[Span]] = {True: [], False: []}
    for span in spans:
        parts[_outlasts_silence(subject, span)].append(span)
    return sorted(join_spans(parts[True], max_gap_ms) + parts[False])


def _outlasts_silence(subject: Subject, span: Span) -> bool:
    """Returns whether a span may be joined across a gap for good.

    It may not where the gap decides any hours, since those have to follow `max_gap` when it is lowered again.
    """
    if subject.kind in _FROM_GPU_LABELS or span.fact in ("named", "exports", WORKS_ON, GAUGED_AMOUNT):
        return True
    # A span with no stream was not scraped, and has exact ends.
    if not span.stream:
        return False
    if subject.kind == Kind.POD:
        return bool(span.get("uid"))
    return span.get("value") in ("", "0")
