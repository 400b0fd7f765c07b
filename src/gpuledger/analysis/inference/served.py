"""Gives the bill's own priced usage to the models that it served, and sets their tokens beside it (rule 21)."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import numpy as np

from gpuledger.analysis.inference.counters import Counters, PodName
from gpuledger.analysis.inference.pods import ServingPod, find_serving_pods
from gpuledger.analysis.inference.replicas import find_like_replicas, join_replicas, measure_coverage
from gpuledger.analysis.inference.tokens import Tokens, add_tokens, divide_tokens
from gpuledger.billing.pricing.lookup.attributes import WorkloadId
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import apportion
from gpuledger.core import times
from gpuledger.core.times import Interval

# An hour of a pod with several models is divided in millionths, so that sums of such parts stay small fractions.
_WHOLE = 10**6
_NO_TOKENS = Tokens()


@dataclass(slots=True)
class Portion:
    """One model's part of some priced usage, with the tokens that it served.

    Tokens that no known GPU served are a portion that has neither usage nor a pod.
    """

    model: str
    step_ms: int
    """The start of the step of time that the portion is in."""
    usage: PricedUsage | None = None
    pod: ServingPod | None = None
    part: Fraction | int = 1
    tokens: Tokens = _NO_TOKENS
    coverage: float = 0.0
    """The fraction of the pod's time in this step for which its counters were read."""

    @property
    def cost(self) -> Fraction | None:
        """The exact cost in minor units, or None if the bill has none."""
        usage = self.usage
        if usage is None or not (usage.in_books and usage.has_signal) or (cost := usage.cost) is None:
            return None
        return cost if self.part == 1 else cost * self.part

    @property
    def held_us(self) -> int:
        return round(self.usage.time_us * self.part) if self.usage else 0

    @property
    def is_spread(self) -> bool:
        """Whether a team rule moves the cost to the callers."""
        return bool(self.usage and self.usage.team_rule and self.usage.team_rule.spread == "tokens")


class Served:
    """All that was served in a period, which must lie within one month.

    The period is cut into *steps*: wherever a rule starts or ends, and at each day or hour if `unit` is one of those.
    By the hour, like replicas are joined, and a portion's pod may stand for several.
    """

    def __init__(self, biller: Biller, during: Interval, unit: str | None = None) -> None:
        self._biller, self.during, self.settings = biller, during, biller.pricing.settings
        zone = self.settings.zone
        self.counters = Counters(biller.snapshot, self.settings, during)
        self.output_weight = Fraction(repr(self.settings.inference.output_weight))
        dates_ms = (times.midnight_ms(day, zone) for day in biller.pricing.payers(biller.snapshot).dates)
        self.rule_starts_ms = sorted({during[0], *(at_ms for at_ms in dates_ms if during[0] < at_ms < during[1])})
        """The starts of the times in which no rule changes."""
        starts_ms = times.hour_starts(*during, zone) if unit else []
        if unit == "day":
            starts_ms = list({times.local_date(at_ms, zone): at_ms for at_ms in reversed(starts_ms)}.values())
        self.steps_ms = sorted({*self.rule_starts_ms, *starts_ms})
        self.pods = find_serving_pods(biller.snapshot, self.settings, self.counters)
        of_one_model = [pod for pod in self.pods.values() if len(pod.models) == 1]
        self._replicas = {own[0].id: own for own in self._find_like_replicas(of_one_model)} if unit == "hour" else {}
        stand_ins = {pod.id[:3]: first[:3] for first, own in self._replicas.items() for pod in own}
        self.portions = [*self._read_pods_of_one_model(of_one_model, unit), *self._read_pods_of_several_models()]
        self._add_coverage([*self.steps_ms, during[1]])
        self._add_tokens(self.counters.sum_by_pod([*self.steps_ms, during[1]], stand_ins))

    def step_of(self, at_ms: int) -> int:
        return self.steps_ms[bisect_right(self.steps_ms, at_ms) - 1]

    def _read_usage(self, pods: Sequence[ServingPod], unit: str | None) -> Iterator[tuple[ServingPod, PricedUsage]]:
        keys = ["workload", "uid", unit] if unit else ["workload", "uid"]
        for usage in self._biller.lines(self.during, keys, workloads=[pod.id for pod in pods]) if pods else ():
            if usage.team is not None:
                yield self.pods[usage.cluster_id, usage.namespace, usage.workload, usage.uid], usage

    def _find_like_replicas(self, pods: Sequence[ServingPod]) -> list[list[ServingPod]]:
        return find_like_replicas(
            self.pods.values(), self._read_usage(pods, None), self.counters.sum_by_pod(self.during)
        )

    def _read_pods_of_one_model(self, pods: Sequence[ServingPod], unit: str | None) -> Iterator[Portion]:
        joined = {pod.id for own in self._replicas.values() for pod in own}
        for pod, usage in self._read_usage([pod for pod in pods if pod.id not in joined], unit):
            yield Portion(pod.models[0], self.step_of(usage.bucket_ms), usage, pod)
        for replicas in self._replicas.values():
            pod = join_replicas(replicas)
            for usage in self._biller.lines(self.during, ["hour"], workloads=[one.id for one in replicas]):
                if usage.team is not None:
                    yield Portion(pod.models[0], self.step_of(usage.bucket_ms), usage, pod)

    def _read_pods_of_several_models(self) -> Iterator[Portion]:
        """Divides each hour by itself, so that a pod that changes its model pays for each in its own time."""
        if not (pods := [pod for pod in self.pods.values() if len(pod.models) > 1]):
            return
        hourly = self.counters.list_hours({source for pod in pods for source in pod.sources})
        hours_of = cache(lambda sources, models: _merge_hours(hourly, sources, models))
        for pod, usage in self._read_usage(pods, "hour"):
            hours_ms, by_hour = hours_of(pod.sources, pod.models)
            # An hour with no counters is the start-up of what is read next, or else the end of what was read last.
            nearest = min(bisect_left(hours_ms, usage.bucket_ms), len(hours_ms) - 1)
            tokens = by_hour[hours_ms[nearest]] if hours_ms else dict.fromkeys(pod.models, Tokens())
            for model, part in self._divide_hour(tokens).items():
                yield Portion(model, self.step_of(usage.bucket_ms), usage, pod, part)

    def _divide_hour(self, tokens: Mapping[str, Tokens]) -> dict[str, Fraction]:
        """Returns each model's part of a pod's hour: by the engine's time, else by weighted tokens, else evenly."""
        models = sorted(tokens)
        if all(own.engine_ms for own in tokens.values() if own.total):
            weights = [Fraction(tokens[model].engine_ms) for model in models]
        else:
            weights = [tokens[model].weigh(self.output_weight) for model in models]
        weights = weights if any(weights) else [Fraction(1)] * len(models)
        shares = apportion([weight * _WHOLE / sum(weights) for weight in weights])
        return {model: Fraction(share, _WHOLE) for model, share in zip(models, shares, strict=True)}

    def _add_coverage(self, edges_ms: Sequence[int]) -> None:
        read_ms, edges = self.counters.sum_time_read(edges_ms), np.array(edges_ms)
        position = {step_ms: number for number, step_ms in enumerate(edges_ms)}
        coverages: dict[WorkloadId, list[float]] = {}
        for portion in self.portions:
            if (pod := portion.pod) and pod.is_counted:
                if pod.id not in coverages:
                    coverages[pod.id] = measure_coverage(self._replicas.get(pod.id, [pod]), read_ms, edges)
                portion.coverage = coverages[pod.id][position[portion.step_ms]]

    def _add_tokens(self, counted: Mapping[tuple[PodName, str, int], Tokens]) -> None:
        """Gives each pod's tokens to the GPUs that served them: its own, and those of its workers."""
        serving: dict[tuple[PodName, str, int], list[Portion]] = {}
        for portion in self.portions:
            if portion.pod and portion.pod.is_counted:
                for source in portion.pod.sources:
                    serving.setdefault((source, portion.model, portion.step_ms), []).append(portion)
        for key, tokens in counted.items():
            if portions := serving.get(key):
                shares = divide_tokens(tokens, [portion.held_us for portion in portions])
                for portion, share in zip(portions, shares, strict=True):
                    portion.tokens = share if portion.tokens == _NO_TOKENS else add_tokens([portion.tokens, share])
            elif tokens.total or tokens.requests:
                self.portions.append(Portion(key[1], key[2], tokens=tokens))


def _merge_hours(
    hourly: Mapping[PodName, Sequence[tuple[int, str, Tokens]]], sources: Sequence[PodName], models: Sequence[str]
) -> tuple[list[int], dict[int, dict[str, Tokens]]]:
    """Returns the hours in which the sources were read, in order, and the tokens of each model in each hour."""
    by_hour: dict[int, dict[str, Tokens]] = {}
    for source in sources:
        for hour_ms, model, tokens in hourly.get(source, ()):
            if model in models:
                own = by_hour.setdefault(hour_ms, {})
                own[model] = add_tokens([own[model], tokens]) if model in own else tokens
    return sorted(by_hour), by_hour
