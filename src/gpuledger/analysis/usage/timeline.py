"""Timelines, which show how much was held and how the cards were doing, hour by hour or day by day."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, Literal
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from gpuledger.billing.pricing import measures
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.core import times
from gpuledger.core.times import DAY_MS, HOUR_MS, HOUR_US, MINUTE_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.measures import FLEET_ENERGY, HEALTH_MEASURES, TIMELINE_MEASURES, UTILIZATION, as_hours, sums_for
from gpuledger.model.results.service import Holding, NodeCard, Point, Timeline
from gpuledger.model.usage import Status

TIMELINE_SUMS = sums_for([*HEALTH_MEASURES, *TIMELINE_MEASURES])
HOLDER_KEYS = ("team", "cluster", "namespace", "workload")
CARD_KEYS = ("gpu", "gpu_model")
_MOST_DAYS_BY_HOUR = 14
# The last reading lasts for a moment after the data ends, which would swamp a mean over less time than this.
_LEAST_KNOWN_MS = 10 * MINUTE_MS
# A step with less GPU time than this is the edge of a neighbouring step, and its readings say nothing of its own.
LEAST_STEP_GPU_HOURS = 1 / 60
_READINGS = ("coverage", *(one.name for one in (*HEALTH_MEASURES, *TIMELINE_MEASURES) if hasattr(Point, one.name)))
_MEANS_OF_GPUS = ("held_gpus", "busy_gpus", "free_gpus", "unavailable_gpus", "unknown_gpus")


def step_of(during: Interval) -> Literal["hour", "day"]:
    return "hour" if during[1] - during[0] <= _MOST_DAYS_BY_HOUR * DAY_MS + HOUR_MS else "day"


def build_timeline(
    snapshot: Snapshot,
    pricing: Pricing,
    subject: str,
    during: Interval,
    lines: Sequence[PricedUsage],
    *,
    unheld: bool = False,
    all_cards: bool = False,
    find_silences: Callable[[], list[Interval]] = list,
) -> Timeline:
    """Makes a timeline of `lines`, which must be grouped by `step_of(during)`.

    With `unheld`, they include the GPUs that nobody held. With `all_cards`, so do the readings. `find_silences`
    gives the time in which the subject may have held GPUs unseen. It is called only if some step has no lines.
    """
    zone, step = pricing.settings.zone, step_of(during)
    last_ms = max(pricing.now_ms, max((line.bucket_ms for line in lines), default=0))
    end_ms = min(during[1], times.hour_end_ms(last_ms, zone))
    starts_ms = _starts_ms((during[0], end_ms), step, zone)
    by_step: list[list[PricedUsage]] = [[] for _ in starts_ms]
    for line in lines:
        by_step[max(bisect_right(starts_ms, line.bucket_ms) - 1, 0)].append(line)
    # A mean is over the time that was read, so that the hour or day now running is no dip.
    known = times.within([(during[0], end_ms)], filter(None, [snapshot.catalog.all_data()]))
    ingested, all_us = snapshot.catalog.ingested(), measures.total(lines, "time_us")

    silences = cache(find_silences)

    def was_watched(interval: Interval) -> bool:
        read = times.within([interval], ingested)
        return bool(read) and sum(end - start for start, end in times.without(read, silences())) >= _LEAST_KNOWN_MS

    def point(interval: Interval, own: Sequence[PricedUsage]) -> Point:
        if not own and (unheld or not was_watched(interval)):
            return Point(at=times.to_datetime(interval[0]))
        length_ms = sum(times.overlap_ms(interval, piece) for piece in known)
        found = _point(interval[0], max(length_ms, _LEAST_KNOWN_MS), own, unheld, all_cards)
        if 0 < measures.total(own, "time_us") < min(LEAST_STEP_GPU_HOURS * HOUR_US, all_us):
            found = replace(found, **dict.fromkeys(_READINGS))
        return found if length_ms >= _LEAST_KNOWN_MS else replace(found, **dict.fromkeys(_MEANS_OF_GPUS))

    steps = zip(starts_ms, [*starts_ms[1:], end_ms], by_step, strict=False)
    return Timeline(
        subject=subject,
        start=times.to_datetime(during[0]),
        end=times.to_datetime(during[1]),
        step=step,
        points=[point((start_ms, until_ms), own) for start_ms, until_ms, own in steps],
        totals=point(during, lines),
    )


def list_holders(lines: Iterable[PricedUsage]) -> list[Holding]:
    """Returns the workloads, the one that held the most first."""
    found = [
        Holding(
            **dict(zip(HOLDER_KEYS, key, strict=True)),
            held_gpu_hours=as_hours(measures.total(own, "time_us")),
            utilization_ratio=measures.compute_measures([UTILIZATION], own)[UTILIZATION.name],
        )
        for key, own in measures.grouped(measures.with_status(lines, Status.HELD), HOLDER_KEYS).items()
    ]
    return sorted(found, key=lambda holding: -holding.held_gpu_hours)


def list_cards(lines: Iterable[PricedUsage]) -> list[NodeCard]:
    """Returns a node's cards. The usage must be grouped by `gpu` and `gpu_model`."""
    cards = []
    for (gpu, gpu_model), own in measures.grouped((line for line in lines if line.on_card), CARD_KEYS).items():
        means = measures.compute_measures([*HEALTH_MEASURES, *TIMELINE_MEASURES], own)
        hours = {
            f"{status}_gpu_hours": as_hours(measures.total(measures.with_status(own, status), "time_us"))
            for status in (Status.HELD, Status.FREE, Status.UNAVAILABLE)
        }
        readings: dict[str, Any] = {name: value for name, value in means.items() if name in NodeCard.__struct_fields__}
        cards.append(NodeCard(gpu=gpu or "", gpu_model=gpu_model, **hours, **readings))
    return cards


def _starts_ms(during: Interval, step: str, zone: ZoneInfo) -> list[int]:
    starts: dict[object, int] = {}
    for hour_ms in times.hour_starts(*during, zone) if during[0] < during[1] else ():
        starts.setdefault(hour_ms if step == "hour" else times.local_date(hour_ms, zone), hour_ms)
    return list(starts.values())


def _point(at_ms: int, length_ms: int, lines: Sequence[PricedUsage], unheld: bool, all_cards: bool) -> Point:
    def gpus(own: Sequence[PricedUsage], column: str = "time_us") -> float:
        return round(measures.total(own, column) / (length_ms * 1000), 6)

    held = measures.with_status(lines, Status.HELD)
    used, means = (
        measures.holder_measures(held),
        measures.compute_measures([*HEALTH_MEASURES, *TIMELINE_MEASURES], lines if all_cards else held),
    )
    others = (Status.FREE, Status.UNAVAILABLE, Status.UNKNOWN) if unheld and lines else ()
    return Point(
        at=times.to_datetime(at_ms),
        held_gpu_hours=used["held_gpu_hours"],
        held_gpus=gpus(held),
        busy_gpus=None if held and used["busy_gpu_hours"] is None else gpus(held, "activity_us"),
        coverage=used["coverage"],
        energy_kwh=measures.compute_measures([FLEET_ENERGY], lines if all_cards else held)[FLEET_ENERGY.name],
        **{name: value for name, value in means.items() if name in Point.__struct_fields__},
        **{f"{status}_gpus": gpus(measures.with_status(lines, status)) for status in others},
    )
