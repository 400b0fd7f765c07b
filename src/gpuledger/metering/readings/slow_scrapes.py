"""Makes readings last until the next on cards that are scraped regularly, but more slowly than `max_gap` (rule 1).

Each reading is taken as repeated through the silence after it, so that all other rules apply unchanged. The index knows
these silences, since each such scrape is a span of its own, and so a fleet that is scraped as usual pays nothing for
this.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from gpuledger.core.times import Interval, union, within
from gpuledger.metering.holdings import History
from gpuledger.metering.spans import regular_silences
from gpuledger.model.evidence import SPAN_GAP_MS, Kind, Span, Subject, join_spans
from gpuledger.model.readings import Ints, Readings, Series, concatenate, gather_groups, offsets_of

# This maps each card to the silences that a reading lasts through, in order. Each begins at the card's last sample
# before it.
Silences = Mapping[str, list[Interval]]
# A last reading lasts as long as the gap before it, and so that gap has to be between two repeats.
_FEWEST_PARTS = 3


def bridge_slow_scrapes(
    cards: Mapping[tuple[Span, ...], list[str]], max_gap_ms: int
) -> tuple[dict[tuple[Span, ...], list[str]], Silences]:
    """Returns the cards by their spans as if readings had been repeated, and each card's silences (rule 1).

    `cards` maps each set of spans to the cards that have it.
    """
    bridged: dict[tuple[Span, ...], list[str]] = {}
    by_card = {}
    for spans, uuids in cards.items():
        if silences := _silences_of(spans, max_gap_ms):
            spans = _repeat_spans(spans, silences, max_gap_ms)
            by_card.update(dict.fromkeys(uuids, silences))
        bridged.setdefault(spans, []).extend(uuids)
    return bridged, by_card


def _silences_of(spans: tuple[Span, ...], max_gap_ms: int) -> list[Interval]:
    """Returns the silences of the card that has these spans."""
    seen = [Span("", (), "", span.first_ms, span.last_ms, span.step_ms) for span in spans if span.fact == "host"]
    return regular_silences(join_spans(seen, max_gap_ms), max_gap_ms)


def _repeat_spans(spans: tuple[Span, ...], silences: list[Interval], max_gap_ms: int) -> tuple[Span, ...]:
    """Returns a card's spans as they would be if its readings had been repeated through the silences."""
    repeated = []
    for span in spans:
        following = bisect_left(silences, (span.last_ms,))
        if following < len(silences) and _scrape_start_ms(silences[following]) <= span.last_ms:
            step_ms = _step_ms(silences[following], max_gap_ms)
            span = Span(span.fact, span.detail, span.stream, span.first_ms, silences[following][1] - step_ms, step_ms)
        repeated.append(span)
    return tuple(repeated)


def silences_during(silences: Silences, interval: Interval) -> Silences:
    overlapping = {
        card: [silence for silence in own if silence[0] < interval[1] and interval[0] < silence[1]]
        for card, own in silences.items()
    }
    return {card: own for card, own in overlapping.items() if own}


def with_earlier_scrapes(interval: Interval, silences: Silences) -> Interval:
    """Widens an interval to take in the scrapes whose readings last into it."""
    starts_ms = (_scrape_start_ms(own[0]) for own in silences_during(silences, interval).values())
    return min([interval[0], *starts_ms]), interval[1]


def repeat_readings(readings: list[Readings], silences: Silences, max_gap_ms: int) -> Readings:
    """Returns the repeats alone. `readings` must cover `with_earlier_scrapes`."""
    pieces: dict[Series, list[tuple[Ints, Ints]]] = {}
    for part in readings if silences else ():
        for series, times_ms, values in part:
            if series.origin.card in silences:
                pieces.setdefault(series, []).append((times_ms, values))
    instants = {card: _repeat_times(own, max_gap_ms) for card, own in silences.items()}

    def repeats() -> Iterator[tuple[Series, Ints, Ints]]:
        for series, own in pieces.items():
            times_ms, values = _merge(own)
            starts_ms, lasts_ms, bounds, repeats_ms = instants[series.origin.card]
            first, stop = np.searchsorted(times_ms, starts_ms), np.searchsorted(times_ms, lasts_ms, side="right")
            # A series with several samples there is scraped often, and was only saved now and then.
            lasting = np.flatnonzero(stop - first == 1)
            offsets, chosen = gather_groups(lasting, bounds)
            yield series, repeats_ms[chosen], np.repeat(values[first[lasting]], np.diff(offsets))

    return Readings.from_series(repeats())


def extend_records_to_repeats(
    histories: Mapping[Subject, History], repeats: Readings, silences: Silences
) -> Mapping[Subject, History]:
    """Returns the histories, changed so that a record which covers a label also covers that label's repeats."""
    extended = dict(histories)
    for origin in {series.origin for series in repeats.series if series.origin.pod}:
        subject = Subject(Kind.POD, f"{origin.namespace}/{origin.pod}")
        if subject in histories and (on_record := histories[subject].on_record.get(origin.pod_uid)):
            after = [one for one in silences[origin.card] if within([(_scrape_start_ms(one), one[0] + 1)], on_record)]
            history = extended[subject]
            longer = union([*history.on_record[origin.pod_uid], *after])
            extended[subject] = replace(history, on_record=history.on_record | {origin.pod_uid: longer})
    return extended


def _scrape_start_ms(silence: Interval) -> int:
    """Returns when the scrape before a silence began.

    All samples from then on are repeated, as replicas scrape a little apart.
    """
    return silence[0] - min(SPAN_GAP_MS, (silence[1] - silence[0]) // 2)


def _step_ms(silence: Interval, max_gap_ms: int) -> int:
    return min(max_gap_ms, (silence[1] - silence[0]) // _FEWEST_PARTS)


def _repeat_times(silences: list[Interval], max_gap_ms: int) -> tuple[Ints, Ints, Ints, Ints]:
    """Returns the start and the end of the scrape before each silence, and the offsets and times of its repeats."""
    repeats = []
    for silence in silences:
        step_ms = _step_ms(silence, max_gap_ms)
        repeats.append(np.arange(silence[1] - step_ms, silence[0], -step_ms)[::-1])
    starts_ms, lasts_ms = np.array([(_scrape_start_ms(silence), silence[0]) for silence in silences]).T
    return starts_ms, lasts_ms, offsets_of([len(own) for own in repeats]), concatenate(repeats)


def _merge(pieces: list[tuple[Ints, Ints]]) -> tuple[Ints, Ints]:
    """Joins the pieces of one series. Of two values for one instant the higher stays (rule 6)."""
    times_ms, values = concatenate([piece[0] for piece in pieces]), concatenate([piece[1] for piece in pieces])
    order = np.lexsort((values, times_ms))
    highest = order[np.append(np.diff(times_ms[order]) > 0, True)]
    return times_ms[highest], values[highest]
