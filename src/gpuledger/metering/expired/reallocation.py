"""Divides one node's cards anew for one hour whose samples have expired, from its usage rows alone (rule 4, rule 10).

No reading is invented. A row that passes whole to a holder keeps its readings, which are the card's for exactly that
time. A row that has to be cut loses them, since nothing says how they were spread over the hour. The time of each card
always stays the same.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from gpuledger.core.times import MINUTE_MS
from gpuledger.model.usage import (
    KEY_COLUMNS,
    MEASURED_COLUMNS,
    MINUTE_COLUMNS,
    PEAK_COLUMNS,
    SUM_COLUMNS,
    USAGE_COLUMNS,
    Status,
    Workload,
)

Row = dict[str, Any]
WORKLOAD_COLUMNS = ("namespace", "workload", *Workload._fields[2:])
_MINUTE_US = MINUTE_MS * 1000
_CARD_COLUMNS = ("node", "gpu", "gpu_model")
# The sums from `pooled_us` on say how a holder was placed. The sums before it say what the card did.
_PLACEMENT_COLUMNS = SUM_COLUMNS[SUM_COLUMNS.index("pooled_us") :]
_READING_COLUMNS = tuple(
    name
    for name in (*SUM_COLUMNS, *PEAK_COLUMNS, *MINUTE_COLUMNS)
    if name not in ("time_us", "minutes", *_PLACEMENT_COLUMNS)
)
_NO_READINGS = {name: None if name in PEAK_COLUMNS else 0 for name in _READING_COLUMNS}


@dataclass
class _Vacancy:
    """Time of one card that a claim may take."""

    row: Row
    is_released: bool
    """Whether the time was held or unavailable, so that its new status has to be worked out."""
    left_us: int
    left_minutes: int


@dataclass
class _Claim:
    """The time that the records give to one workload, or in which they have the node down."""

    rows: list[Row]
    """The claim's rows, from a metering with no samples."""
    left_us: int
    minutes: int

    @property
    def workload(self) -> str | None:
        return self.rows[0]["workload"] or None

    def had(self, row: Row) -> bool:
        """Returns whether the row was this claim's before, perhaps by a label that has the run's raw id."""
        own = self.rows[0]
        if not self.workload:
            return not row["workload"] and row["status"] in (Status.UNAVAILABLE, None)
        names = own["workload"], own["uid"].partition("@")[0]
        return row["namespace"] == own["namespace"] and row["workload"] in names


def measured_us(row: Row) -> int:
    """Returns the time in which the card is known to have been seen."""
    return int(max(row[name] or 0 for name in MEASURED_COLUMNS))


def reallocate(kept: list[Row], released: list[Row], by_records: list[Row]) -> list[Row]:
    """Returns all rows of the node and hour.

    `kept` are the stored rows whose holder is unchanged, and `released` the others. `by_records` is the node and hour
    metered with no samples, where `is_changed` marks the rows of the holders that have changed.
    """
    rows = [row for row in kept if row["workload"] or not (row["gpu"] or row["status"] == Status.UNAVAILABLE)]
    unheld = [row for row in kept if row["gpu"] and not row["workload"]]
    vacancies = [_vacancy(row, row["status"] == Status.UNAVAILABLE) for row in unheld]
    vacancies += [_vacancy(row, True) for row in released if row["gpu"]]
    # With no samples the cards seem to leave at their last readings, though those spoke for one more interval.
    known_minutes = _minutes_of(row for row in by_records if row["gpu"]).bit_length()
    last_minutes = [vacancy.left_minutes >> known_minutes << known_minutes for vacancy in vacancies]
    holders = _claims_in(row for row in by_records if row["workload"] and row["is_changed"])
    for claim in holders:
        rows += _take_excess(claim, last_minutes)
    rows += _place_holders(holders, vacancies)
    down = [row for row in by_records if not row["workload"] and row["status"] == Status.UNAVAILABLE]
    rows += [row for row in down if not row["gpu"]]
    for claim in _claims_in(row for row in down if row["gpu"]):
        if claim.minutes.bit_length() == known_minutes:
            claim.minutes = reduce(or_, last_minutes, claim.minutes)
            claim.left_us += sum(minutes.bit_count() for minutes in last_minutes) * _MINUTE_US
        rows += _take_whole(claim, vacancies)
        rows += _take_parts(claim, vacancies, is_limited=True)
    return _merge_rows([*rows, *(row for vacancy in vacancies for row in _rows_left_over(vacancy))])


def _take_excess(claim: _Claim, last_minutes: list[int]) -> Iterator[Row]:
    """Yields the claim's time that fits on no card. Those hours stand all the same (rule 4)."""
    beyond = [row for row in claim.rows if not row["gpu"]]
    minutes = _minutes_of(beyond)
    fits_us = sum((own & minutes).bit_count() for own in last_minutes) * _MINUTE_US
    if (excess_us := sum(row["time_us"] for row in beyond) - fits_us) > 0:
        claim.left_us -= excess_us
        yield _part_of(claim, excess_us) | {"gpu": None, "minutes": minutes}


def _place_holders(claims: list[_Claim], vacancies: list[_Vacancy]) -> Iterator[Row]:
    """Yields the holders' rows.

    Each takes its former rows, then whole rows of the same minutes, and then parts of rows.
    """
    for claim in claims:
        yield from _take_whole(claim, [one for one in vacancies if claim.had(one.row)])
    unplaced = [claim for claim in claims if claim.left_us]
    for claim in unplaced:
        same_time = [one for one in vacancies if one.left_minutes == claim.minutes]
        yield from _take_whole(claim, same_time, is_pooled=len(unplaced) > 1)
    for claim in unplaced:
        yield from _take_parts(claim, vacancies, is_limited=True)
    for claim in unplaced:
        # Where cards are shared, minutes say too little, and what is known to fit takes any time that is left.
        yield from _take_parts(claim, vacancies, is_limited=False)
        # Holders that only labels name may have filled the cards.
        if claim.left_us:
            yield _part_of(claim, claim.left_us) | {"gpu": None}


def _minutes_of(rows: Iterable[Row]) -> int:
    return reduce(or_, (row["minutes"] for row in rows), 0)


def _vacancy(row: Row, is_released: bool) -> _Vacancy:
    return _Vacancy(row, is_released, row["time_us"], row["minutes"])


def _claims_in(rows: Iterable[Row]) -> list[_Claim]:
    by_holder: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        by_holder[tuple(row[name] or "" for name in ("status", *WORKLOAD_COLUMNS, "slice_profile"))].append(row)
    return [_Claim(own, sum(row["time_us"] for row in own), _minutes_of(own)) for _, own in sorted(by_holder.items())]


def _preference(claim: _Claim, vacancy: _Vacancy) -> tuple[object, ...]:
    """Returns a sort key that puts a holder's labelled cards first, then the busiest, silent and idle (rule 10)."""
    row = vacancy.row
    if not claim.workload:
        return all(row["gpu"] != own["gpu"] for own in claim.rows), not claim.had(row), row["gpu"]
    is_own = claim.had(row)
    busy = row["activity_us"] / max(row["activity_measured_us"], 1) if row["active_us"] else 0.0
    is_seen_idle = not row["active_us"] and measured_us(row) > 0
    return not is_own, is_own and row["unlabelled_us"] > 0, -busy, is_seen_idle, row["gpu"]


def _take_whole(claim: _Claim, vacancies: list[_Vacancy], is_pooled: bool = False) -> Iterator[Row]:
    """Gives the claim each vacancy that fits it whole, and yields those rows with their readings."""
    for vacancy in sorted(vacancies, key=lambda one: _preference(claim, one)):
        row = vacancy.row
        if 0 < vacancy.left_us == row["time_us"] <= claim.left_us and not row["minutes"] & ~claim.minutes:
            taken = _take(claim, vacancy, row["time_us"]) | {name: row[name] for name in _READING_COLUMNS}
            if claim.had(row):
                yield taken | {name: row[name] for name in ("slice_profile", *_PLACEMENT_COLUMNS)}
            elif claim.workload and measured_us(row):
                yield taken | {"unlabelled_us": row["time_us"], "pooled_us": row["time_us"] if is_pooled else 0}
            else:
                yield taken


def _take_parts(claim: _Claim, vacancies: list[_Vacancy], is_limited: bool) -> Iterator[Row]:
    """Gives the claim parts of vacancies, and yields those rows without readings.

    With `is_limited`, no card gives more than the minutes that it shares with the claim, and one more for their edges.
    """

    def shared_minutes(vacancy: _Vacancy) -> int:
        return (vacancy.left_minutes & claim.minutes).bit_count()

    for vacancy in sorted(vacancies, key=lambda one: (-shared_minutes(one), _preference(claim, one))):
        time_us = min(claim.left_us, vacancy.left_us)
        if is_limited:
            if claim.minutes and not shared_minutes(vacancy):
                return
            time_us = min(time_us, (shared_minutes(vacancy) + 1) * _MINUTE_US)
        if time_us:
            yield _take(claim, vacancy, time_us)


def _take(claim: _Claim, vacancy: _Vacancy, time_us: int) -> Row:
    row = _part_of(claim, time_us) | {name: vacancy.row[name] for name in _CARD_COLUMNS}
    row["minutes"] = vacancy.row["minutes"] & claim.minutes
    claim.left_us -= time_us
    vacancy.left_us -= time_us
    vacancy.left_minutes &= ~claim.minutes
    return row


def _part_of(claim: _Claim, time_us: int) -> Row:
    """Returns a row of the claim with no readings."""
    whole_us = sum(row["time_us"] for row in claim.rows)
    placement = {name: sum(row[name] for row in claim.rows) * time_us // whole_us for name in _PLACEMENT_COLUMNS}
    return claim.rows[0] | _NO_READINGS | placement | {"time_us": time_us, "minutes": claim.minutes}


def _rows_left_over(vacancy: _Vacancy) -> Iterator[Row]:
    """Yields the time of a vacancy that no claim took. If it was released, it becomes free or unknown."""
    row, is_whole = vacancy.row, vacancy.left_us == vacancy.row["time_us"]
    if is_whole and not vacancy.is_released:
        yield row
        return
    unheld = row | dict.fromkeys(WORKLOAD_COLUMNS) | dict.fromkeys(_PLACEMENT_COLUMNS, 0)
    unheld["minutes"] = vacancy.left_minutes
    # A card is free only for as long as it is known to have been seen.
    free_us = vacancy.left_us if row["status"] == Status.FREE else min(vacancy.left_us, measured_us(row))
    if free_us:
        yield unheld | ({} if is_whole else _NO_READINGS) | {"status": Status.FREE.value, "time_us": free_us}
    if unknown_us := vacancy.left_us - free_us:
        minutes = 0 if free_us else vacancy.left_minutes
        yield unheld | _NO_READINGS | {"status": Status.UNKNOWN.value, "time_us": unknown_us, "minutes": minutes}


def _merge_rows(rows: list[Row]) -> list[Row]:
    """Joins the rows that have the same key, as metering does."""
    by_key: dict[tuple[object, ...], Row] = {}
    for row in rows:
        key = tuple(row[name] for name in KEY_COLUMNS)
        if (known := by_key.get(key)) is None:
            by_key[key] = {name: row[name] for name in USAGE_COLUMNS}
            continue
        known |= {name: known[name] + row[name] for name in SUM_COLUMNS}
        known |= {name: known[name] | row[name] for name in MINUTE_COLUMNS}
        for name in PEAK_COLUMNS:
            known[name] = max((peak for peak in (known[name], row[name]) if peak is not None), default=None)
    return list(by_key.values())
