"""Joins pods that no key tells apart, so that a report by the hour need not price each hour of each of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpuledger.analysis.inference.counters import PodName
from gpuledger.analysis.inference.pods import ServingPod
from gpuledger.analysis.inference.tokens import Tokens
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.core.times import HOUR_MS, union
from gpuledger.model.readings import Ints

# Each set is read by a query of its own, which takes as long as the pricing of some hundreds of hours.
_LEAST_HOURS_SAVED = 500


def find_like_replicas(
    pods: Iterable[ServingPod],
    usages: Iterable[tuple[ServingPod, PricedUsage]],
    tokens: Mapping[tuple[PodName, str, int], Tokens],
) -> list[list[ServingPod]]:
    """Returns the sets of several pods that serve one model by themselves, for one owner and team, on like GPUs."""
    users = Counter(source for pod in pods if pod.is_counted for source in pod.sources)
    has_times = {name for (name, _, _), own in tokens.items() if own.engine_ms}
    by_pod: dict[ServingPod, list[PricedUsage]] = defaultdict(list)
    for pod, usage in usages:
        if pod.is_counted and pod.sources == (pod.id[:3],) and users[pod.id[:3]] == 1:
            by_pod[pod].append(usage)
    alike: dict[object, list[ServingPod]] = defaultdict(list)
    for pod, own in by_pod.items():
        terms = {(usage.team, id(usage.team_rule), usage.gpu_model, usage.unit_price) for usage in own}
        if len(terms) == 1:
            alike[pod.id[:2], pod.models, pod.owner, pod.id[:3] in has_times, *terms].append(pod)
    return [replicas for replicas in alike.values() if _hours_saved(replicas) > _LEAST_HOURS_SAVED]


def _hours_saved(replicas: Sequence[ServingPod]) -> float:
    lives = [pod.life for pod in replicas]
    return (sum(end - start for start, end in lives) - sum(end - start for start, end in union(lives))) / HOUR_MS


def join_replicas(replicas: Sequence[ServingPod]) -> ServingPod:
    """Returns one pod that stands for them all, under the name of the first."""
    lengths_ms = [pod.life[1] - pod.life[0] for pod in replicas]
    start_up_ms = sum(pod.start_up_part * length_ms for pod, length_ms in zip(replicas, lengths_ms, strict=True))
    life = min(pod.life[0] for pod in replicas), max(pod.life[1] for pod in replicas)
    return replicas[0]._replace(life=life, start_up_part=start_up_ms / (sum(lengths_ms) or 1))


def measure_coverage(replicas: Sequence[ServingPod], read_ms: Mapping[PodName, Ints], edges_ms: Ints) -> list[float]:
    """Returns, for each step, the part of some pods' time in which their counters were read."""
    held_ms, counted_ms = np.zeros((2, len(edges_ms) - 1), np.int64)
    for pod in replicas:
        own_ms = np.diff(np.clip(edges_ms, *pod.life)).astype(np.int64)
        held_ms += own_ms
        if sources := [read_ms[source] for source in pod.sources if source in read_ms]:
            counted_ms += np.minimum(np.max(sources, axis=0), own_ms)
    parts: list[float] = (counted_ms / np.maximum(held_ms, 1)).tolist()
    return parts
