"""Simulates a Kubernetes cluster that serves models to several teams through a gateway."""

from collections.abc import Iterable, Iterator
from itertools import chain

from gpuledger.simulator.scrape import Series, scrape, tick_window
from gpuledger.simulator.serving.counters import counter_series
from gpuledger.simulator.serving.story import ServingSpec, Story, build_story
from gpuledger.simulator.serving.telemetry import exporter_series, kube_state_series
from gpuledger.simulator.serving.traffic import simulate_calls

__all__ = ["ServingCluster", "ServingSpec", "simulate_serving"]


class ServingCluster:
    """A simulated cluster. `story` has its pods and processes, and `traffic` every call that was answered."""

    def __init__(self, story: Story) -> None:
        self.story, self.spec, self.traffic = story, story.spec, list(simulate_calls(story))
        self.start_ms = story.spec.clock.start_seconds * 1000
        self.end_ms = self.start_ms + story.spec.clock.seconds * 1000

    def series(
        self,
        start_ms: int | None = None,
        end_ms: int | None = None,
        metrics: Iterable[str] | None = None,
        *,
        stale_markers: bool = False,
    ) -> Iterator[Series]:
        """Returns the series in [start_ms, end_ms), as `Fleet.series` does. Token counters get no staleness markers."""
        start_ms = self.start_ms if start_ms is None else start_ms
        end_ms = self.end_ms if end_ms is None else end_ms
        names = None if metrics is None else frozenset(metrics)

        def wanted(name: str) -> bool:
            return names is None or name in names

        if not (window := tick_window(self.spec.clock, start_ms, end_ms)):
            return iter(())
        exposed = chain(exporter_series(self.story, window, wanted), kube_state_series(self.story, window, wanted))
        return chain(
            scrape(self.spec.clock, exposed, start_ms, end_ms, stale_markers),
            counter_series(self.story, self.traffic, start_ms, end_ms, wanted),
        )


def simulate_serving(spec: ServingSpec) -> ServingCluster:
    return ServingCluster(build_story(spec))
