"""Simulates a small Kubernetes cluster with each kind of waste planted in it, beside a harmless look-alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain

from gpuledger.simulator.scrape import Series, scrape, tick_window
from gpuledger.simulator.spec import DAY, MINUTE, FleetSpec
from gpuledger.simulator.waste.story import CLOUD_NODES, CLOUD_PER_HOUR, DAYS, RATES, Planted, Twin, build_story
from gpuledger.simulator.waste.telemetry import card_uuid, exporter_series, kube_state_series, token_series

__all__ = ["Planted", "Twin", "WasteCluster", "WasteSpec", "simulate_waste"]


@dataclass(frozen=True)
class WasteSpec:
    """The options of the cluster, which runs for three days.

    The seed changes the noise and the ids, never the events.
    """

    start: datetime
    seed: int = 1
    scrape_seconds: int = 60
    cluster: str = "research"

    def __post_init__(self) -> None:
        if self.clock.start_seconds % DAY:
            raise ValueError(f"start must be midnight in UTC, not {self.start.isoformat()}")
        if MINUTE % self.scrape_seconds:
            raise ValueError(f"scrape_seconds must divide 60, not {self.scrape_seconds}")

    @property
    def clock(self) -> FleetSpec:
        return FleetSpec(
            self.start, DAYS * 24, self.seed, scrape_seconds=self.scrape_seconds, replicas=1, cluster=self.cluster
        )


class WasteCluster:
    """The simulated cluster.

    `planted` lists the findings that are due and `twins` those that would be false, at the prices of a GPU-hour in
    `rates` and of a node's hour in `cloud_nodes`.
    """

    def __init__(self, spec: WasteSpec) -> None:
        self.spec, self._clock, self._story = spec, spec.clock, build_story(spec.start, spec.cluster)
        self.start_ms = self._clock.start_seconds * 1000
        self.end_ms = self.start_ms + self._clock.seconds * 1000
        self.rates, self.cloud_nodes = dict(RATES), dict.fromkeys(CLOUD_NODES, CLOUD_PER_HOUR)
        self.planted = [
            one._replace(subject=self._ledger_subject(one.code, one.subject)) for one in self._story.planted
        ]
        self.twins = [
            one._replace(subject=self._ledger_subject(one.resembles, one.subject)) for one in self._story.twins
        ]

    def series(self, start_ms: int | None = None, end_ms: int | None = None) -> Iterator[Series]:
        """Returns one series for each label set that has samples in [start_ms, end_ms)."""
        start_ms = self.start_ms if start_ms is None else start_ms
        end_ms = self.end_ms if end_ms is None else end_ms
        if not (window := tick_window(self._clock, start_ms, end_ms)):
            return iter(())
        exposed = (
            source(self._clock, self._story, window) for source in (exporter_series, kube_state_series, token_series)
        )
        return scrape(self._clock, chain.from_iterable(exposed), start_ms, end_ms, stale_markers=False)

    def _ledger_subject(self, code: str, subject: str) -> str:
        """Returns a finding's subject as the ledger names it, which for a card is its UUID."""
        if code != "hot_card":
            return subject
        node, index = subject.split("/")
        return card_uuid(self._clock, node, int(index))


def simulate_waste(spec: WasteSpec) -> WasteCluster:
    return WasteCluster(spec)
