"""Integrates the readings over each segment, and sums the segments into hourly rows of integers.

A shared device's readings are split among its holders (rule 11), and so is a card's power (rule 12).
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import pyarrow as pa

from gpuledger.core.times import FOREVER_MS
from gpuledger.metering.placement.device_allocations import ACTIVE_ABOVE, NEGLIGIBLE_SHARE, DeviceAllocation
from gpuledger.metering.readings.false_readings import TrustedReadings
from gpuledger.metering.readings.minute_masks import MinuteMasks, minutes_of
from gpuledger.metering.readings.steps import Steps
from gpuledger.metering.readings.timelines import Timelines
from gpuledger.metering.segments import Segment
from gpuledger.model.metrics import RATIO, UNITS, Signal
from gpuledger.model.readings import DROPPED, Floats, Ints, offsets_of
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.usage import BILLING_COLUMNS, KEY_COLUMNS, PEAK_COLUMNS, SUM_COLUMNS

_US_PER_MS = 1000
_RATIO_MS_TO_US = _US_PER_MS / RATIO.steps


def sum_hourly_rows(
    segments: list[Segment],
    timelines: Timelines,
    trusted: TrustedReadings,
    masks: MinuteMasks,
    edges_ms: list[int],
    hours_ms: list[int],
    inventory: Inventory,
) -> pa.Table:
    """Returns one usage row for each key and hour of the segments, with each holder's part of the readings (rule 12).

    `hours_ms[i]` is the hour that the time from `edges_ms[i]` to `edges_ms[i + 1]` belongs to.
    """
    keys = {key: number for number, key in enumerate(dict.fromkeys(segment.key for segment in segments))}
    pieces = _Pieces(segments, timelines, np.array(edges_ms))
    row_of_piece = pieces.of_segments([keys[segment.key] for segment in segments]) * len(hours_ms) + pieces.hour
    order = np.argsort(row_of_piece, kind="stable")
    first = np.flatnonzero(np.diff(row_of_piece[order], prepend=-1))
    key_of_row, hour_of_row = np.divmod(row_of_piece[order][first], len(hours_ms))
    columns = {"hour_ms": pa.array(np.array(hours_ms)[hour_of_row])}
    values = dict(zip(KEY_COLUMNS, zip(*keys, strict=True), strict=True))
    if inventory.renames_models:
        model_of = cache(lambda node, model: inventory.model_of(node or "?", model or "") or None)
        values["gpu_model"] = tuple(map(model_of, values["node"], values["gpu_model"]))
    for name in KEY_COLUMNS:
        columns[name] = pa.array(values[name], pa.string()).take(key_of_row)
    measures = dict(pieces.measures(trusted, masks))
    # A run's billing is not measured on its cards, and `billing_tres` fills it in.
    measures |= dict.fromkeys(BILLING_COLUMNS, np.zeros(len(order)))
    for name in SUM_COLUMNS:
        columns[name] = pa.array(np.add.reduceat(np.rint(measures[name]).astype(np.int64)[order], first))
    for name in PEAK_COLUMNS:
        peaks = np.maximum.reduceat(measures[name][order], first)
        columns[name] = pa.array(peaks, mask=peaks == DROPPED)
    own = minutes_of(pieces.start_ms, pieces.end_ms, np.array(hours_ms)[pieces.hour])
    minutes = np.bitwise_or.reduceat(own[order], first)
    columns["minutes"] = pa.array(minutes)
    for name, mask in pieces.minute_masks(masks):
        # A row can be of several slices at once, and is idle only if all of them are.
        if name == "idle_minutes":
            columns[name] = pa.array(minutes & ~np.bitwise_or.reduceat((own & ~mask)[order], first))
        else:
            columns[name] = pa.array(np.bitwise_or.reduceat((own & mask)[order], first))
    return pa.table(columns)


class _Pieces:
    """The segments, cut at the hours, as arrays with one element for each piece."""

    def __init__(self, segments: list[Segment], timelines: Timelines, edges_ms: Ints) -> None:
        self._timelines = timelines
        starts, ends = np.array([s.start_ms for s in segments]), np.array([s.end_ms for s in segments])
        first = np.searchsorted(edges_ms, starts, side="right") - 1
        self._counts = np.searchsorted(edges_ms, ends) - first
        self.hour = np.arange(self._counts.sum()) + np.repeat(first - offsets_of(self._counts)[:-1], self._counts)
        self.start_ms = np.maximum(np.repeat(starts, self._counts), edges_ms[self.hour])
        self.end_ms = np.minimum(np.repeat(ends, self._counts), edges_ms[self.hour + 1])
        nowhere, number, of_processes = timelines.number(None), timelines.number, timelines.number_of_processes
        self._card = self.of_segments([number(segment.card) for segment in segments])
        self._device = self.of_segments(
            [number(s.allocation.device) if s.allocation and not s.unmeasured else nowhere for s in segments]
        )
        self._since_ms = self.of_segments([FOREVER_MS if s.unmeasured else s.since_ms for s in segments])
        self._process = self.of_segments(
            [
                of_processes(s.allocation.device, s.workload) if s.allocation and s.workload else nowhere
                for s in segments
            ]
        )
        allocations = {
            allocation: index
            for index, allocation in enumerate(dict.fromkeys(segment.allocation for segment in segments))
        }
        allocation_hours = (
            self.of_segments([allocations[segment.allocation] for segment in segments]) * len(edges_ms) + self.hour
        )
        self._allocation_hour = np.unique(allocation_hours, return_inverse=True)[1]
        self._share = self._floats([segment.share for segment in segments])
        self._device_share = self._floats([s.allocation.share if s.allocation else s.share for s in segments])
        # Rounding the running total, and not each part, makes a card's parts add up to exactly the card.
        below, length_us = self._floats([s.below for s in segments]), (self.end_ms - self.start_ms) * _US_PER_MS
        self._time_us = np.rint((below + self._share) * length_us) - np.rint(below * length_us)
        self._pooled = self._floats([segment.pooled for segment in segments])
        self._unlabelled = self._floats([segment.unlabelled for segment in segments])
        self._mislabelled = self._floats([segment.mislabelled for segment in segments])
        self._listed = self._floats([segment.listed for segment in segments])
        self._shared = self._floats(
            [
                bool(s.allocation and s.allocation.claims and s.share < s.allocation.share - NEGLIGIBLE_SHARE)
                for s in segments
            ]
        )
        self._contended = self.of_segments(
            [bool(s.allocation and s.workload and _has_neighbours(s.allocation)) for s in segments]
        )

    def of_segments(self, values: list[int]) -> Ints:
        """Turns a value for each segment into a value for each piece."""
        return np.repeat(np.array(values, np.int64), self._counts)

    def _floats(self, values: list[float]) -> Floats:
        return np.repeat(np.array(values, np.float64), self._counts)

    def minute_masks(self, masks: MinuteMasks) -> Iterator[tuple[str, Ints]]:
        """Yields each column of minute masks. Call it after `measures`, which has `masks` note the counters."""
        device_or_card = np.where(self._device > 0, self._device, self._card)
        for name, by_device in masks.by_device():
            bits = by_device[device_or_card, self.hour]
            yield name, bits * self._contended if name == "contended_minutes" else bits

    def measures(self, trusted: TrustedReadings, masks: MinuteMasks) -> Iterator[tuple[str, Floats | Ints]]:
        """Yields the name of each summed or peak column, with its value for each piece."""
        signal, activity = self._timelines.signal, trusted.activity
        yield "time_us", self._time_us
        yield "pooled_us", self._time_us * self._pooled
        yield "shared_us", self._time_us * self._shared
        yield "unlabelled_us", self._time_us * self._unlabelled
        yield "listed_us", self._time_us * self._listed
        # The stored column has an older word for mislabelled.
        yield "disowned_us", self._time_us * self._mislabelled
        part, by_process = self._part_of_reading(activity)
        yield "split_us", self._time_us * (1 - self._pooled) * self._contended * ~by_process
        yield from self._integrate_ratio("activity", activity, part)
        for name, counter in self._counters():
            masks.note_counter(counter)
            yield from self._integrate_ratio(name, trusted.filter_counter(counter), part)
        active = activity.above(round(ACTIVE_ABOVE * RATIO.steps))
        measured_ms = activity.integrals(*self._bounds_on(self._device))[0]
        active_ms = active.integrals(*self._bounds_on(np.where(by_process, self._process, self._device)))[1]
        yield "active_us", self._held_for(np.minimum(active_ms, measured_ms))

        watts = trusted.filter_sensor(signal(Signal.POWER))
        measured_ms, power = watts.integrals(*self._bounds_on(self._card))
        yield "power_measured_us", self._held_for(measured_ms)
        yield "energy_joules", self._share * power / (UNITS[Signal.POWER].steps * 1000)

        temperature = trusted.filter_sensor(signal(Signal.TEMPERATURE))
        measured_ms, degrees = temperature.integrals(*self._bounds_on(self._card))
        yield "temperature_measured_us", self._held_for(measured_ms)
        yield "temperature_celsius_seconds", self._share * degrees / (UNITS[Signal.TEMPERATURE].steps * 1000)
        yield "temperature_peak_decicelsius", self._peaks(temperature, self._card)

        memory = trusted.filter_sensor(signal(Signal.MEMORY_USED))
        part, by_process = self._part_of_reading(memory)
        measured_ms, used = memory.integrals(*self._bounds_on(self._device))
        yield "memory_measured_us", self._held_for(measured_ms)
        yield "memory_mib_seconds", part * used / 1000
        yield "memory_peak_mib", self._peaks(memory, np.where(by_process, self._process, self._device))

    def _peaks(self, steps: Steps, timelines: Ints) -> Ints:
        """Returns each piece's peak. A reading from before the holding began shows the last user, and is left out."""
        starts, ends = self._bounds_on(timelines)
        if len(steps):
            first = np.minimum(np.searchsorted(steps.ends, starts, side="right"), len(steps) - 1)
            taken_ms = self.start_ms + (steps.starts[first] - starts)
            starts = np.where(taken_ms < self._since_ms, steps.ends[first], starts)
        is_own = (starts < ends) & (self._since_ms < FOREVER_MS)
        return np.where(is_own, steps.peaks(starts, ends), DROPPED)

    def _counters(self) -> Iterator[tuple[str, Steps]]:
        signal = self._timelines.signal
        yield "occupancy", signal(Signal.OCCUPANCY)
        yield "sm_activity", signal(Signal.SM_ACTIVITY)
        yield "bandwidth", signal(Signal.MEMORY_BANDWIDTH).or_else(signal(Signal.MEMORY_COPY))

    def _integrate_ratio(self, name: str, steps: Steps, part: Floats) -> Iterator[tuple[str, Floats]]:
        measured_ms, total = steps.integrals(*self._bounds_on(self._device))
        yield f"{name}_measured_us", self._held_for(measured_ms)
        # The cap only takes back rounding: a part within its share cannot exceed the time that was measured.
        amount = part * self._device_share * total * _RATIO_MS_TO_US
        within_share = part * self._device_share <= self._share + NEGLIGIBLE_SHARE
        yield f"{name}_us", np.where(within_share, np.minimum(amount, self._held_for(measured_ms)), amount)

    def _part_of_reading(self, steps: Steps) -> tuple[Floats, np.ndarray]:
        """Returns each piece's part of its device's reading, and whether its processes decided that (rule 11).

        Where no process was read, a piece gets its share of the device.
        """
        own = steps.integrals(*self._bounds_on(self._process))[1]
        everyone = np.bincount(self._allocation_hour, own)[self._allocation_hour]
        # An exporter also gives 0 for a pod whose processes it cannot find.
        return np.where(everyone > 0, own / np.maximum(everyone, 1), self._share / self._device_share), everyone > 0

    def _held_for(self, milliseconds: Ints) -> Floats:
        """Returns each piece's card-microseconds within some milliseconds of its length."""
        held_us: Floats = self._time_us * (milliseconds / (self.end_ms - self.start_ms))
        return held_us

    def _bounds_on(self, timelines: Ints) -> tuple[Ints, Ints]:
        """Returns the pieces' starts and ends as points on the axis, given the timeline of each."""
        return self._timelines.on_axis(timelines, self.start_ms), self._timelines.on_axis(timelines, self.end_ms)


def _has_neighbours(allocation: DeviceAllocation) -> bool:
    """Returns whether several holders really share the device.

    Pooled holders do not count, as they are spread over the same cards only because nothing says which has which.
    """
    return len(allocation.claims) > 1 and len(allocation.claims.keys() - allocation.pooled) > 1
