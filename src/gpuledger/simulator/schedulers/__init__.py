"""Simulates a Kubernetes cluster whose GPUs are handed out by KAI, HAMi, Volcano or Kueue."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpuledger.simulator.kube_state import TARGET_LABELS, Fact
from gpuledger.simulator.schedulers import gauges, objects
from gpuledger.simulator.schedulers.kueue import admit_jobs
from gpuledger.simulator.schedulers.sharing import share_cards
from gpuledger.simulator.schedulers.story import SchedulerSpec, Story
from gpuledger.simulator.scrape import ExposedSeries, Series, scrape

__all__ = ["SchedulerCluster", "SchedulerSpec", "simulate_scheduler"]


class SchedulerCluster:
    """A simulated cluster. `story` has what really happened in it."""

    def __init__(self, story: Story) -> None:
        self.story, self.spec = story, story.spec
        self.start_ms = story.spec.clock.start_seconds * 1000
        self.end_ms = self.start_ms + story.spec.clock.seconds * 1000

    def series(self) -> Iterator[Series]:
        """Returns the series of dcgm-exporter, of kube-state-metrics and of the scheduler, for the whole period."""
        job, ticks = self.spec.scheduler, np.arange(self.spec.clock.ticks, dtype=np.int64)
        target = {"job": job, "instance": "10.127.0.9:8080"}
        exposed = [
            *gauges.exporter_series(self.story),
            *self._expose(objects.list_facts(self.story), TARGET_LABELS),
            *self._expose(gauges.card_gauges(self.story), target),
            *(
                ExposedSeries(job, {"__name__": name} | target | labels, ticks, values)
                for name, labels, values in gauges.queue_gauges(self.story)
            ),
        ]
        return scrape(self.spec.clock, exposed, self.start_ms, self.end_ms, stale_markers=False)

    def _expose(self, facts: Iterable[Fact], target: dict[str, str]) -> Iterator[ExposedSeries]:
        """Yields one series for all the facts that have the same labels. They must come in order of time."""
        clock = self.spec.clock
        samples: dict[tuple[tuple[str, str], ...], dict[int, float]] = {}
        for fact in facts:
            labels = {"__name__": fact.metric} | target | {name: text for name, text in fact.labels.items() if text}
            seen = clock.clip(fact.start, fact.end, range(clock.ticks))
            nonzero = clock.clip(*fact.during, seen) if fact.during else seen
            for tick in seen:
                samples.setdefault(tuple(labels.items()), {})[tick] = fact.value if tick in nonzero else 0
        for key, values in samples.items():
            ticks = np.array(list(values), np.int64)
            yield ExposedSeries(target["job"], dict(key), ticks, np.array(list(values.values()), np.float64))


def simulate_scheduler(spec: SchedulerSpec) -> SchedulerCluster:
    return SchedulerCluster(admit_jobs(spec) if spec.scheduler == "kueue" else share_cards(spec))
