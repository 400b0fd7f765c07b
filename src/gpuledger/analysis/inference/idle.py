"""Finds the hours in which a model is known to have served nothing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuledger.analysis.inference.counters import Counters, PodName, months_with_counters
from gpuledger.analysis.inference.pods import ServingPod, find_serving_pods
from gpuledger.core import times
from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.settings.schema import Settings

# A model in one cluster and namespace. Another team's copy of a busy model can be idle.
_Copy = tuple[int, str, str]


class IdlePod(NamedTuple):
    pod: ServingPod
    hours_ms: list[int]
    """The starts of the hours in which none of the pod's models served anything."""


def find_idle_pods(snapshot: Snapshot, settings: Settings, during: Interval) -> Iterator[IdlePod]:
    """Yields the pods of idle models, month by month.

    A model is idle in an hour if no counter of it rose, and if the counters of all of its pods were read throughout.
    """
    for month in months_with_counters(snapshot, settings, during):
        counters = Counters(snapshot, settings, month)
        if not (quiet := counters.read_quiet_hours()):
            continue
        pods = list(find_serving_pods(snapshot, settings, counters).values())
        by_copy: dict[_Copy, list[ServingPod]] = defaultdict(list)
        for pod in pods:
            for model in pod.models:
                by_copy[pod.id[0], pod.id[1], model].append(pod)
        idle_hours: dict[_Copy, set[int]] = defaultdict(set)
        for (cluster_id, namespace, model, hour_ms), read_ms in quiet.items():
            copy, hour = (cluster_id, namespace, model), (hour_ms, hour_ms + HOUR_MS)
            own = by_copy.get(copy, ())
            if month[0] <= hour_ms < month[1] and all(_was_read(pod, hour, read_ms, settings) for pod in own):
                idle_hours[copy].add(hour_ms)
        for pod in pods:
            if hours_ms := set.intersection(*(idle_hours[pod.id[0], pod.id[1], model] for model in pod.models)):
                yield IdlePod(pod, sorted(hours_ms))


def _was_read(pod: ServingPod, hour: Interval, read_ms: Mapping[PodName, int], settings: Settings) -> bool:
    """Tells whether a pod's counters were read for all of its time in an hour, but for a few scrapes at its ends."""
    held_ms = times.overlap_ms(pod.life, hour)
    own_ms = max((read_ms.get(source, 0) for source in pod.sources if pod.is_counted), default=0)
    return own_ms >= max(held_ms - settings.telemetry.max_gap_ms, held_ms // 2)
