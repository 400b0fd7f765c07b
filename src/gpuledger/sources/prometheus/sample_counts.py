"""Counts a server's samples in each quarter of an hour. The server does the work, and sends one number for each."""

from math import ceil
from typing import NamedTuple

from gpuledger.core.times import MINUTE_MS, SECOND_MS, Interval
from gpuledger.model.metrics import KUBE_NODE_UNITS, KUBE_REQUESTS, PER_HOLDER_METRICS, Signal
from gpuledger.sources.exporters.kube_state import resource_pattern
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.http import BeyondRetention
from gpuledger.sources.prometheus.client import Prometheus
from gpuledger.sources.prometheus.selectors import Selector, quoted

SLOT_MS = 15 * MINUTE_MS
# Every card and slice has one of these, and a target's other metrics travel with them.
_COUNTED_SIGNALS = (Signal.UTILIZATION, Signal.MEMORY_USED)
_SAMPLES_A_QUERY = 20_000_000
_MOST_SLOTS_A_QUERY = 96


class Count(NamedTuple):
    """The number of samples after the start, up to and including the end. Ledgers store these."""

    start_ms: int
    end_ms: int
    samples: int


def slot_start_ms(instant_ms: int) -> int:
    return instant_ms - instant_ms % SLOT_MS


class SampleCounter:
    """Counts samples on a server, so that those which arrive late can be noticed without reading them."""

    def __init__(self, server: Prometheus, normaliser: Normaliser) -> None:
        self._server = server
        gpu_resources = f"resource=~{quoted(resource_pattern(normaliser.telemetry))}"
        self._selectors = [
            Selector((name,))
            for name, metric in normaliser.metrics.items()
            if metric.signal in _COUNTED_SIGNALS and name not in PER_HOLDER_METRICS
        ]
        self._selectors += [Selector((name,), (gpu_resources,)) for name in (KUBE_REQUESTS[0], KUBE_NODE_UNITS[0])]
        # The first query is short, since nothing tells yet how large the fleet is.
        self._slots_a_query = 1
        self._fullest_slot = 1

    def count_too(self, metrics: list[str]) -> None:
        self._selectors += [Selector((name,)) for name in metrics]

    def count(self, interval: Interval) -> Count:
        start_ms, end_ms = interval
        try:
            answer = self._server.instant(self._expression(end_ms - start_ms), end_ms)
        except BeyondRetention:
            return Count(start_ms, end_ms, 0)
        return Count(start_ms, end_ms, int(answer.values.sum()))

    def count_newest(self, period: Interval, length_ms: int) -> list[Count]:
        """Counts back from the period's end, until `length_ms` before its newest sample. It omits empty slots.

        The period must begin with a slot.
        """
        start_ms, end_ms = period
        counts = []
        if start_ms <= slot_start_ms(end_ms) < end_ms:
            counts.append(self.count((slot_start_ms(end_ms), end_ms)))
        counts, end_ms = [count for count in counts if count.samples], slot_start_ms(end_ms)
        while start_ms < end_ms:
            first_ms = max(start_ms, end_ms - self._slots_a_query * SLOT_MS)
            counts += self._count_slots(first_ms, end_ms)
            if counts:
                start_ms = max(start_ms, slot_start_ms(max(counts).start_ms - length_ms))
            end_ms = first_ms
        return sorted(counts)

    def _count_slots(self, start_ms: int, end_ms: int) -> list[Count]:
        # This is a subquery because a frontend would answer a range query from its cache, with the counts of before.
        steps = f"[{(end_ms - start_ms) // SECOND_MS}s:{SLOT_MS // SECOND_MS}s]"
        try:
            answer = self._server.instant(self._expression(SLOT_MS) + steps, end_ms)
        except BeyondRetention:
            return []
        points = zip(answer.times_ms.tolist(), answer.values.tolist(), strict=True)
        counts = [Count(at_ms - SLOT_MS, at_ms, int(value)) for at_ms, value in points if at_ms > start_ms and value]
        self._fullest_slot = max([self._fullest_slot, *(count.samples for count in counts)])
        self._slots_a_query = min(_MOST_SLOTS_A_QUERY, ceil(_SAMPLES_A_QUERY / self._fullest_slot))
        return counts

    def _expression(self, length_ms: int) -> str:
        """Returns PromQL that counts the samples in the last `length_ms`.

        Each metric is counted apart, since a count drops the name that tells one metric's series from another's.
        """
        length = f"[{ceil(length_ms / SECOND_MS)}s]"
        parts = (
            f'label_replace(sum(count_over_time({self._server.scoped(selector)}{length})), "part", "{number}", "", "")'
            for number, selector in enumerate(self._selectors)
        )
        return f"sum({' or '.join(parts)})"
