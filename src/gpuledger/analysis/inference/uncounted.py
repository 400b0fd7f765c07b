"""Finds the signs that tokens were served and that no engine's counter shows them."""

from itertools import pairwise

from gpuledger.analysis.inference.calls import Offering, Offerings
from gpuledger.analysis.inference.findings import NOTABLE_PART, find_missing_counters
from gpuledger.analysis.inference.served import Served
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.core import times
from gpuledger.core.findings import some_of
from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.metering.tokens.rises import LONGEST_GAP_MS


def time_not_idle_us(usage: PricedUsage) -> int:
    """Returns the held time in which the GPUs were not measured as idle."""
    return usage.time_us - usage.activity_measured_us + usage.active_us


def measure_uncounted(offering: Offering, served: Served) -> float:
    """Returns the part of a model's held time whose tokens are lost, or 0 if that part is small.

    No tokens are lost while a pod starts or idles, or in a gap that its counter spans.
    """
    if not any(find_missing_counters(offering.portions)):
        return 0.0
    hours = served.counters.list_hours({name for one in offering.portions if one.pod for name in one.pod.sources})
    counted = {name: _join_hours([hour_ms for hour_ms, _, _ in own]) for name, own in hours.items()}
    ends_ms, lost_us = dict(pairwise([*served.steps_ms, served.during[1]])), 0.0
    for portion in offering.portions:
        if (pod := portion.pod) and portion.usage:
            held = times.within([pod.life], [(portion.step_ms, ends_ms[portion.step_ms])])
            read = times.union(one for name in pod.sources if pod.is_counted for one in counted.get(name, ()))
            unread = _length_ms(times.without(held, read)) / (_length_ms(held) or 1)
            at_work_us = time_not_idle_us(portion.usage) * float(portion.part)
            lost_us += min(max(unread - pod.start_up_part, 0) * portion.held_us, at_work_us)
    part = lost_us / sum(portion.held_us for portion in offering.portions)
    return part if part > NOTABLE_PART else 0.0


def explain_missing_engines(served: Served, offerings: Offerings) -> str | None:
    """Returns a clause that says why some engine seems not to be scraped at all, or None if none does."""
    called = {offerings.find_model(name) for name in served.counters.list_own_models_called(served.during)}
    if names := called.intersection(+offerings.unserved):
        return f"a gateway counted tokens for {some_of(names)}, which no known engine served"
    if names := served.counters.list_models_without_decode(served.during):
        return f"only the prefill pods of {some_of(names)} have counters"
    return None


def _join_hours(starts_ms: list[int]) -> list[Interval]:
    """Returns the time whose tokens a pod's counters show, given the hours in which they were read."""
    ordered = sorted(set(starts_ms))
    gaps = [(one, later) for one, later in pairwise(ordered) if later - one < LONGEST_GAP_MS]
    return times.union([*gaps, *((start_ms, start_ms + HOUR_MS) for start_ms in ordered)])


def _length_ms(intervals: list[Interval]) -> int:
    return sum(end_ms - start_ms for start_ms, end_ms in intervals)
