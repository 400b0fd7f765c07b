"""What a simulated serving cluster really served, from its calls and never from a sample."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from gpuledger.simulator.serving.counters import list_scrapes

COUNTS = ("input_tokens", "cached_tokens", "output_tokens", "requests")


class ServingTruth(NamedTuple):
    """Each `Counter` has the keys of COUNTS."""

    served: dict[str, Counter]
    """By model: all that was served."""
    lost: dict[str, Counter]
    """By model: what an engine served between its last scrape and its end."""
    called: dict[tuple[str, str | None], Counter]
    """By model and team: what the gateway counted, up to the last scrape of each of its processes."""
    held_gpu_hours: dict[str, float]
    """By model."""

    def seen(self, model):
        """Returns what the engines' samples can show of a model."""
        return {name: self.served[model][name] - self.lost[model][name] for name in COUNTS}


def serving_truth_of(cluster):
    spec, story = cluster.spec, cluster.story
    served, lost, called = defaultdict(Counter), defaultdict(Counter), defaultdict(Counter)
    steps = np.arange(len(cluster.traffic[0].requests))
    of_gateways = _last_scrapes(spec, story.gateways)
    for model in story.models:
        of_engines = _last_scrapes(spec, model.processes)
        for calls in (calls for calls in cluster.traffic if calls.model is model):
            for name in COUNTS:
                counts = getattr(calls, name)
                # Only a prefill pod knows what came from its cache.
                counter = calls.prefill if name == "cached_tokens" and (calls.prefill >= 0).any() else calls.engine
                served[model.name][name] += int(counts.sum())
                lost[model.name][name] += int(counts[steps >= of_engines[counter]].sum())
                if (calls.gateway >= 0).any():
                    called[model.name, calls.team][name] += int(counts[steps < of_gateways[calls.gateway]].sum())
    held = {
        model.name: sum(seat.gpus * (pod.end - pod.start) for seat in model.seats for pod in seat.pods) / 3600
        for model in story.models
    }
    return ServingTruth(served, lost, called, held)


def _last_scrapes(spec, processes):
    return np.array(
        [max(list_scrapes(spec, one, scraper).max(initial=0) for scraper in range(spec.scrapers)) for one in processes]
    )
