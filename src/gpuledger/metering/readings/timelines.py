"""Merges all series of a card or slice into one timeline for each signal (rule 2), and finds who was named on it."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from gpuledger.metering.readings.series import STRIDE, SeriesArrays
from gpuledger.metering.readings.steps import Steps, merge_intervals
from gpuledger.model.evidence import Origin
from gpuledger.model.metrics import PER_HOLDER_METRICS, Signal
from gpuledger.model.readings import Ints, Mask, Readings
from gpuledger.model.usage import Workload

K = TypeVar("K")
_PER_PROCESS_SIGNALS = (Signal.UTILIZATION, Signal.MEMORY_USED)
_CACHED_SIGNALS = (Signal.ENGINE_ACTIVITY, Signal.POWER, Signal.TEMPERATURE)


class Device(NamedTuple):
    """A whole card, if `slice_id` is empty, or else one slice of a card."""

    card: str
    slice_id: str
    profile: str


class Naming(NamedTuple):
    """A label that names a workload on a device, or on one replica of it."""

    device: Device
    workload: Workload
    replica: str


class Timelines:
    """The readings for one interval, on a numbered timeline for each card, device and holder's processes (rule 2).

    Steps lie on the shared axis. All other times that go in and come out are instants.
    """

    def __init__(
        self,
        window: list[Readings],
        start_ms: int,
        max_gap_ms: int,
        wanted_card: Callable[[str], bool],
        holder_of: Callable[[Origin], Workload | None],
    ) -> None:
        self._max_gap_ms = max_gap_ms
        self.zero_ms = start_ms - 2 * max_gap_ms
        self._numbers: dict[Hashable, int] = {None: 0}
        origins = [one for one in {s.origin: 0 for part in window for s in part.series} if wanted_card(one.card)]
        origins.sort(key=_device_of)
        # Each of these has one element for each origin.
        self._origins, self._holders = origins, [holder_of(origin) for origin in origins]
        self._devices = [_device_of(origin) for origin in origins]
        numbers = [(self._new_number(device.card), self._new_number(device)) for device in self._devices]
        self._card_number, self._device_number = np.array(numbers, np.int64).reshape(-1, 2).T
        self._has_holder = np.array([holder is not None for holder in self._holders], bool)
        self._metrics = sorted({(series.signal, series.metric) for part in window for series in part.series})
        self._series = SeriesArrays.from_readings(window, _numbered(origins), _numbered(self._metrics), self.zero_ms)
        # A scheduler's gauge of a pod's work shows neither that the card answered, nor how much of it the pod holds.
        self._is_gauge = np.array([not origin.host for origin in origins], bool)
        self._presence = self._series.where(~self._is_gauge[self._series.origin]).with_distinct_times()
        self._seen = self._steps(self._presence, self._device_number)
        self._signals = {signal: self._steps_by_process(signal) for signal in _PER_PROCESS_SIGNALS}

    def number(self, key: Hashable) -> int:
        """Returns the timeline of a card's UUID, a Device, or a (Device, namespace, pod).

        Other keys get an empty one.
        """
        return self._numbers.get(key, 0)

    def number_of_processes(self, device: Device, workload: Workload) -> int:
        """Returns the timeline of a workload's processes on a device.

        A label may have a run's raw id, with which its uid begins, in place of the id that users know.
        """
        raw_id = workload.uid.partition("@")[0] if workload.scheduler else workload.name
        return self.number((device, workload.namespace, raw_id)) or self.number((device, *workload[:2]))

    def numbered(self) -> list[Hashable]:
        """Returns the key of each timeline, in the order of their numbers."""
        return list(self._numbers)

    def _new_number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def on_axis(self, timelines: Ints, instants_ms: Ints) -> Ints:
        return timelines * STRIDE + (instants_ms - self.zero_ms)

    def cards_seen(self) -> Iterator[tuple[int, int, str]]:
        cards = self._steps(self._presence, self._card_number)
        return ((start, end, str(key)) for start, end, key in self._intervals(*cards.runs(), self.numbered()))

    def slices_seen(self) -> Iterator[tuple[int, int, Device]]:
        runs = self._intervals(*self._seen.runs(), self.numbered())
        return ((start, end, key) for start, end, key in runs if isinstance(key, Device) and key.slice_id)

    def has_reading_at(self, device: Device, instant_ms: int) -> bool:
        point = self.number(device) * STRIDE + instant_ms - self.zero_ms
        index = int(self._seen.starts.searchsorted(point))
        return index < len(self._seen) and bool(self._seen.starts[index] == point)

    def namings(self) -> Iterator[tuple[int, int, Naming]]:
        """Returns the intervals in which labels name each workload on each device.

        A label lasts until its device's next reading. While its own scrape target goes on naming the workload, it lasts
        without a break, so a second exporter that names nobody takes no time from the holder.
        """
        stream = _codes([(device, one.stream) for device, one in zip(self._devices, self._origins, strict=True)])[0]
        stream_times = np.sort(self._presence.on_axis(stream[self._presence.origin]), kind="stable")
        named = self._presence.where(self._has_holder[self._presence.origin])
        on_device = named.on_axis(self._device_number[named.origin])
        lasts_ms = self._seen.ends[np.searchsorted(self._seen.starts, on_device)] - on_device
        own_gap = np.diff(named.on_axis(np.arange(len(named))), append=STRIDE**2)
        short = np.flatnonzero((lasts_ms != own_gap) & (own_gap <= self._max_gap_ms))
        on_stream = named.on_axis(stream[named.origin])[short]
        stream_next = stream_times[np.searchsorted(stream_times, on_stream, side="right")]
        unbroken = short[stream_next - on_stream == own_gap[short]]
        lasts_ms[unbroken] = own_gap[unbroken]
        naming, namings = _codes(
            [
                Naming(self._devices[origin], holder, self._origins[origin].replica)
                for origin in named.origin.tolist()
                if (holder := self._holders[origin])
            ]
        )
        starts = named.on_axis(naming)
        order = np.argsort(starts, kind="stable")
        return self._intervals(*merge_intervals(starts[order], (starts + lasts_ms)[order]), namings)

    def signal(self, signal: Signal) -> Steps:
        """Returns a signal by device, or by card for power and temperature.

        Per-process readings have their own timelines.
        """
        if signal in self._signals:
            return self._signals[signal]
        by_card = signal in (Signal.POWER, Signal.TEMPERATURE)
        steps = self._steps(self._series_of(signal), self._card_number if by_card else self._device_number)
        if signal in _CACHED_SIGNALS:
            self._signals[signal] = steps
        return steps

    def _series_of(self, signal: Signal) -> SeriesArrays:
        wanted = np.array([own == signal for own, _ in self._metrics], bool)[self._series.metric]
        if signal == Signal.UTILIZATION:
            # A slice's utilization is absent, 0 or the whole card's, and never its own.
            wanted &= np.array([not origin.slice_id for origin in self._origins], bool)[self._series.origin]
        return self._series.where(wanted)

    def _steps_by_process(self, signal: Signal) -> Steps:
        of_devices, of_processes = self._split_per_process(self._series_of(signal))
        processes = [
            self._new_number((self._devices[origin], holder.namespace, holder.name))
            for origin in of_processes.origin.tolist()
            if (holder := self._holders[origin])
        ]
        timelines = np.append(self._device_number[of_devices.origin], np.array(processes, np.int64))
        return Steps.from_series(of_devices + of_processes, timelines, self._max_gap_ms)

    def _split_per_process(self, series: SeriesArrays) -> tuple[SeriesArrays, SeriesArrays]:
        """Splits series into the readings of whole devices and those of one holder's processes.

        A pod's sample is of its own processes if the same scrape has a sample for the whole device. Otherwise it is a
        copy of the device's reading. The node agent says which it is by the metric's name.
        """
        held, device = self._has_holder[series.origin], self._device_number[series.origin]
        per_holder = np.array([name in PER_HOLDER_METRICS for _, name in self._metrics], bool)[series.metric]
        per_holder |= self._is_gauge[series.origin]
        may_be_per_process = (
            held & np.array([bool(one.replica or one.pod_uid) for one in self._origins], bool)[series.origin]
        )
        device_rows = series.where(~held & np.isin(device, device[may_be_per_process]))
        of_processes = series.where(per_holder & held)
        if not len(device_rows):
            return series.where(~per_holder), of_processes
        scraped = device_rows.on_axis(self._device_number[device_rows.origin])
        may_be_per_process, series = may_be_per_process[~per_holder], series.where(~per_holder)
        own = np.repeat(may_be_per_process, np.diff(series.offsets))
        own[own] = _is_among(series.on_axis(self._device_number[series.origin])[own], scraped)
        return series.only_samples(~own), of_processes + series.only_samples(own)

    def _steps(self, series: SeriesArrays, timeline_of_origin: Ints) -> Steps:
        return Steps.from_series(series, timeline_of_origin[series.origin], self._max_gap_ms)

    def _intervals(self, starts: Ints, ends: Ints, keys: list[K]) -> Iterator[tuple[int, int, K]]:
        numbers = starts // STRIDE
        shift = self.zero_ms - numbers * STRIDE
        return zip((starts + shift).tolist(), (ends + shift).tolist(), [keys[n] for n in numbers.tolist()], strict=True)


def _device_of(origin: Origin) -> Device:
    return Device(origin.card, origin.slice_id, origin.slice_profile)


def _numbered(keys: list[K]) -> dict[K, int]:
    return {key: number for number, key in enumerate(keys)}


def _codes(keys: list[K]) -> tuple[Ints, list[K]]:
    """Returns each key's index among the distinct keys, and those keys."""
    numbers: dict[K, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64), list(numbers)


def _is_among(points: Ints, others: Ints) -> Mask:
    """Does what `np.isin` does, but much more quickly where both arrays are nearly in order."""
    others = np.sort(others, kind="stable")
    found: Mask = others[np.searchsorted(others[:-1], points)] == points
    return found
