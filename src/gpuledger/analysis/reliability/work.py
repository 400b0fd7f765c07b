"""Finds when hardware was first seen to work after a fault.

Activity alone does not show that: a job that hangs keeps its card busy, and a dead card's readings may freeze.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

from cachetools import LRUCache

from gpuledger.analysis.reliability.holders import CardHour, Holder, Lives, Place, files_at, read_card_hours
from gpuledger.core.times import DAY_MS, MINUTE_MS
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.store import Snapshot
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.waste import Waste

# Work that begins after the fault must last this long, and work that never stopped must go on for this long.
_NEW_WORK_MINUTES, _UNBROKEN_WORK_MINUTES = 5, 60
# A reading from before the fault can last this far into the time after it.
_LAG_MINUTES = 1
# Most cards are back at work by then, so the rest of time is read only for the few that are not.
_FIRST_LOOK_MS = 2 * DAY_MS
# A certification's own jobs are unavailable time. They clear only the faults that they test.
_WORKING = "working_minutes != 0 AND status != 'unavailable' AND usage.gpu IS NOT NULL"

# A policy asks about every old fault again each minute. A file's path is made from its content, so the key is safe.
_ANSWERS: LRUCache[tuple[Place, int], int | None] = LRUCache(50_000)
_ANSWERS_LOCK = threading.Lock()


def find_first_work(snapshot: Snapshot, places: Sequence[Place], settings: Settings) -> dict[Place, int]:
    """Returns from when each place is known to have been sound, for those that were seen to work.

    A place's time starts at its fault. If a new workload shows the work, the hardware was sound from that one's start.
    """
    first_looks = {place: place._replace(end_ms=min(place.end_ms, place.start_ms + _FIRST_LOOK_MS)) for place in places}
    found = _look(snapshot, list(set(first_looks.values())), settings)
    answers = {place: found[look] for place, look in first_looks.items() if look in found}
    rest = [place for place, look in first_looks.items() if look != place and place not in answers]
    return answers | _look(snapshot, rest, settings)


def _look(snapshot: Snapshot, places: list[Place], settings: Settings) -> dict[Place, int]:
    stored = snapshot.catalog.files(FileKind.USAGE) if places else []
    # A place that lasts until now has the same answer for as long as its files are the same.
    keys, basis = {}, repr(settings.waste)
    for place in places:
        if entries := files_at(stored, place):
            end_ms = min(place.end_ms, max(entry.end_ms for entry in entries))
            keys[place] = place._replace(end_ms=end_ms), hash((basis, *(entry.path for entry in entries)))
    with _ANSWERS_LOCK:
        answers = {place: _ANSWERS[key] for place, key in keys.items() if key in _ANSWERS}
    if unknown := [place for place in keys if place not in answers]:
        answers |= _read_answers(snapshot, unknown, settings)
        with _ANSWERS_LOCK:
            _ANSWERS.update({keys[place]: answers[place] for place in unknown})
    return {place: at_ms for place, at_ms in answers.items() if at_ms is not None}


def _read_answers(snapshot: Snapshot, places: list[Place], settings: Settings) -> dict[Place, int | None]:
    rows = read_card_hours(snapshot, places, _WORKING)
    proofs = {
        place: min(_proofs(place, own, settings.waste), default=None) for place, own in zip(places, rows, strict=True)
    }
    during = min(place.start_ms for place in places), max(place.end_ms for place in places)
    lives = Lives(snapshot, during, settings.telemetry.max_gap_ms).of(
        {proof[1] for proof in proofs.values() if proof and proof[1].name}
    )
    answers: dict[Place, int | None] = dict.fromkeys(places)
    for place, proof in proofs.items():
        if proof:
            at_ms, life = proof[0], lives.get(proof[1])
            is_new = life is not None and place.start_ms < life.start_ms < at_ms + MINUTE_MS
            answers[place] = life.start_ms if life and is_new else at_ms
    return answers


def _proofs(place: Place, rows: list[CardHour], waste: Waste) -> Iterator[tuple[int, Holder]]:
    """Yields the start of each stretch of work that shows a card to be sound, with the workload that did it."""
    if not rows:
        return
    zero_ms = min(row.hour_ms for row in rows)
    working, changing = defaultdict[tuple[str | None, Holder], int](int), defaultdict[str | None, int](int)
    for row in rows:
        shift = (row.hour_ms - zero_ms) // MINUTE_MS
        working[row.gpu, row.holder] |= row.working_minutes << shift
        changing[row.gpu] |= row.live_minutes(waste) << shift
    after, until = (place.start_ms - zero_ms) // MINUTE_MS + _LAG_MINUTES, (place.end_ms - zero_ms) // MINUTE_MS
    for (gpu, holder), mask in working.items():
        for stretch in re.finditer("1+", f"{mask:b}"[::-1]):
            first, stop = stretch.start(), min(stretch.end(), until)
            if first > after:
                if stop - first >= _NEW_WORK_MINUTES and _has_any(changing[gpu], first, stop):
                    yield zero_ms + first * MINUTE_MS, holder
            elif _has_any(changing[gpu], max(0, after + _UNBROKEN_WORK_MINUTES), stop):
                yield place.start_ms, holder


def _has_any(mask: int, first: int, stop: int) -> bool:
    return stop > first and bool(mask >> first & (1 << stop - first) - 1)
