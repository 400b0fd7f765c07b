"""The agent's main loop, which samples on schedule and hands each finished window to the sinks. No fault stops it."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuledger.agent.gcm.fields import gcm_fields
from gpuledger.agent.observations import Fault, FaultCode, Record
from gpuledger.agent.sinks.outbox import Sink
from gpuledger.agent.windows import NodeSample, Window
from gpuledger.model.metrics import AGENT_FORMAT

_log = logging.getLogger(__name__)
# The wall clock has been set if it differs by this much from the time that really passed.
_CLOCK_STEP_SECONDS = 2
# A sample this late means that the agent stood still: it is longer than all time-outs of one sample together.
_LATE_SECONDS = 30
_SHORTEST_SECONDS = 0.15
_SKIPPED = Fault(FaultCode.TIME_SKIPPED, "The clock was set, or the agent stood still. That time is left out.")


@dataclass(frozen=True)
class Schedule:
    """How often the agent samples, how long a window is, and whether the agent stops after one window."""

    collect_seconds: float
    window_seconds: float
    once: bool = False


@dataclass(frozen=True)
class NodeIdentity:
    """The names of this node and its cluster, which every record carries."""

    hostname: str
    cluster: str | None = None
    by_partition: bool = False

    def fields(self, record: Record) -> Record:
        fields = {"hostname": self.hostname, "cluster": self.cluster}
        if self.by_partition:
            fields["derived_cluster"] = ".".join(filter(None, (self.cluster, record.get("job_partition"))))
        return {name: value for name, value in fields.items() if value}


@dataclass(frozen=True)
class Clock:
    wait: Callable[[float], bool]
    """Sleeps for some seconds, and returns True if the agent was told to stop."""
    monotonic: Callable[[], float] = time.monotonic
    wall: Callable[[], float] = time.time


class Loop:
    """Takes samples, gathers them into windows, and publishes each window with the faults that occurred in it."""

    def __init__(
        self,
        sample_node: Callable[[int, bool], NodeSample],
        sinks: Sequence[Sink],
        node: NodeIdentity,
        clock: Clock,
        check_health: Callable[[], list[Record]] = list,
    ) -> None:
        self._check_health = check_health
        self._sample_node, self._sinks, self._node, self._clock = sample_node, sinks, node, clock
        self._logged: set[Fault] = set()
        self._faults: set[Fault] = set()
        self._host_faults: set[str] = set()

    def run(self, schedule: Schedule) -> None:
        clock = self._clock
        # The first sample finds the cards and reads every process, so it is slow. It only prepares the second.
        self._sample_node(round(clock.wall() * 1000), False)
        # The first checks start the watch for XIDs, and what they find stands until the window's own.
        self._check_health()
        stopping = clock.wait(_SHORTEST_SECONDS)
        sampled_at = clock.monotonic()
        window, closes = Window(self._take_sample(with_totals=True)), sampled_at + schedule.window_seconds
        while not stopping:
            due = sampled_at + schedule.collect_seconds
            due = closes if due > closes - _SHORTEST_SECONDS else due
            stopping = clock.wait(max(due - clock.monotonic(), 0.01))
            elapsed = clock.monotonic() - sampled_at
            sampled_at += elapsed
            closing = stopping or sampled_at > closes - _SHORTEST_SECONDS
            sample = self._take_sample(with_totals=closing)
            by_wall = (sample.at_ms - window.last.at_ms) / 1000
            in_step = by_wall > 0 and abs(by_wall - elapsed) < _CLOCK_STEP_SECONDS
            if in_step and elapsed < schedule.collect_seconds + _LATE_SECONDS:
                window.add(sample)
            elif not stopping:
                self._report(_SKIPPED, of_host=True)
                closing = True
            if closing:
                if records := window.records():
                    self._publish(records)
                    stopping |= schedule.once or all(sink.closed for sink in self._sinks)
                # Windows keep their regular times, unless the agent is half a window or more off schedule.
                next_close = closes + schedule.window_seconds
                on_schedule = abs(sampled_at - closes) < schedule.window_seconds / 2
                window, closes = Window(sample), next_close if on_schedule else sampled_at + schedule.window_seconds

    def _take_sample(self, with_totals: bool) -> NodeSample:
        sample = self._sample_node(round(self._clock.wall() * 1000), with_totals)
        for index, card in enumerate(sample.cards):
            for xid in card.xids:
                _log.warning("xid: GPU %d reported XID %d.", index, xid)
            for fault in card.faults:
                # A card that never gave its UUID has no record of its own.
                self._report(fault, of_host=card.card is None)
        for fault in sample.occupancy.faults:
            self._report(fault, of_host=True)
        return sample

    def _report(self, fault: Fault, of_host: bool) -> None:
        """Notes a fault. It appears in the records for as long as it lasts, and in the log only when it begins."""
        if fault not in self._logged:
            _log.warning("%s: %s", *fault)
        self._logged.add(fault)
        self._faults.add(fault)
        if of_host:
            self._host_faults.add(fault.code.value)

    def _publish(self, records: list[Record]) -> None:
        if any(sink.down for sink in self._sinks):
            self._host_faults.add(FaultCode.SINK_DOWN.value)
        records[-1]["dropped_windows"] = sum(sink.dropped for sink in self._sinks)
        if self._host_faults:
            records[-1]["host_faults"] = sorted(self._host_faults)
        self._logged, self._faults, self._host_faults = self._faults, set(), set()
        *devices, host = records
        records = [*devices, *self._check_health(), host]
        whole = [dict([AGENT_FORMAT]) | self._node.fields(one) | one | gcm_fields(one) for one in records]
        _log.debug("Finished a window of %d records.", len(whole))
        for sink in self._sinks:
            sink.put(whole)
