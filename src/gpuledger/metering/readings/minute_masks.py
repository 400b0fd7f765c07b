"""Finds the minutes of each hour in which a device was idle, working, saturated, hot or unchanging.

A minute mask is an integer with one bit for each minute of an hour. Usage stores such masks, so that the waste checks
can find runs of any length without the readings. The search for false readings (rule 3) uses them too.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator
from functools import cache

import numpy as np

from gpuledger.core.times import MINUTE_MS, Interval
from gpuledger.metering.readings.series import STRIDE
from gpuledger.metering.readings.steps import Steps, merge_intervals
from gpuledger.metering.readings.timelines import Device, Timelines
from gpuledger.metering.segments import Segment
from gpuledger.model.hardware import idle_watts_of
from gpuledger.model.metrics import RATIO, UNITS, Signal
from gpuledger.model.readings import DROPPED, Floats, Ints, Mask, offsets_of, spread
from gpuledger.model.settings.sections.waste import Waste

# Power overrules a utilization of 0 only when it is well above idle.
_LOADED_OVER_IDLE = 1.5
_LOADED_WATTS_OF_UNKNOWN_MODEL = 300
# Many cards work at less than that, so an unknown model is not called idle unless it draws far less.
_MOST_IDLE_WATTS_OF_UNKNOWN_MODEL = 120


def bits_between(first: Ints, stop: Ints) -> Ints:
    """Returns masks of the minutes from `first` up to, but not including, `stop`."""
    one = np.int64(1)
    bits: Ints = (one << np.clip(stop, 0, 60)) - (one << np.clip(np.minimum(first, stop), 0, 60))
    return bits


def minutes_of(start_ms: Ints, end_ms: Ints, hour_ms: Ints) -> Ints:
    """Returns masks of the minutes whose middle is in each interval, so that a device's minute goes to one holder."""
    middle_ms = hour_ms + MINUTE_MS // 2
    return bits_between(-((middle_ms - start_ms) // MINUTE_MS), -((middle_ms - end_ms) // MINUTE_MS))


class MinuteMasks:
    """The minute masks of all timelines, as arrays by timeline and hour.

    Each signal is given once to a `note_` method, which keeps only its masks.
    """

    def __init__(
        self, timelines: Timelines, edges_ms: list[int], hours_ms: list[int], segments: list[Segment], waste: Waste
    ) -> None:
        self._waste, self._zero_ms = waste, timelines.zero_ms
        self._edges, self._hours = np.array(edges_ms) // MINUTE_MS, np.array(hours_ms) // MINUTE_MS
        keys = timelines.numbered()
        self._shape = len(keys), len(hours_ms)
        self.card = np.array([timelines.number(_card_of(key)) for key in keys])
        """For each timeline, the number of its card's timeline."""
        self.is_whole_card = np.array([isinstance(key, Device) and not key.slice_id for key in keys])[:, None]
        self._is_slice = np.array([isinstance(key, Device) and bool(key.slice_id) for key in keys])[:, None]
        self.idle_watts = self._idle_watts_by_hour(timelines, edges_ms, segments)
        self.loaded_watts = np.where(
            self.idle_watts > 0, self.idle_watts * _LOADED_OVER_IDLE, _LOADED_WATTS_OF_UNKNOWN_MODEL
        )
        self._idle_below = round(waste.idle_below * RATIO.steps)
        nothing = np.zeros(self._shape, np.int64)
        self._quiet = self._working = self._saturated = self._no_utilization = self._other_load = nothing
        self._resting = self._loaded = self._power_still = self._moved = self._hot = nothing

    def note_activity(self, activity: Steps, utilization: Steps) -> None:
        self._quiet = self.throughout(activity, self._under(activity))
        self._working = self._touched(activity, activity.values >= self._idle_below)
        self._saturated = self.throughout(activity, activity.values > round(self._waste.saturated_above * RATIO.steps))
        same = activity is utilization
        self._no_utilization = self._quiet if same else self.throughout(utilization, self._under(utilization))
        self._moved = self._moved | self._touched(activity, _compare_with_previous(activity, np.not_equal))

    def note_counter(self, counter: Steps) -> None:
        self._other_load = self._other_load | self._touched(counter, counter.values >= self._idle_below)

    def note_power(self, power: Steps) -> None:
        for hours, limits in self._limits(power, self.idle_watts):
            resting = self.throughout(power, (power.values > 0) & (power.values <= limits))
            self._resting = np.where(hours, resting, self._resting)
        doubtful_watts = np.where(self.idle_watts > 0, self.loaded_watts, _MOST_IDLE_WATTS_OF_UNKNOWN_MODEL)
        for hours, limits in self._limits(power, doubtful_watts):
            self._loaded = np.where(hours, self._touched(power, power.values > limits), self._loaded)
        self._power_still = self.throughout(power, _compare_with_previous(power, np.equal))

    def note_temperature(self, temperature: Steps) -> None:
        hot = round(self._waste.hot_celsius * UNITS[Signal.TEMPERATURE].steps)
        self._hot = self.throughout(temperature, temperature.values >= hot)
        self._moved = self._moved | self._touched(temperature, _compare_with_previous(temperature, np.not_equal))

    def by_device(self) -> Iterator[tuple[str, Ints]]:
        """Yields each stored column of masks, by timeline and hour. A device's power and temperature are its card's."""
        card = self.card
        # Profiling counters can stick at 0. A slice has no others, and its card's power may be a neighbour's doing;
        # but a neighbour that shows work also shows that the card's counters are alive.
        confirmed = np.where(
            self._is_slice, self.on_card(self._working)[card], self._no_utilization & ~self._loaded[card]
        )
        idle = self._quiet & ~self._other_load & (confirmed | self._resting[card])
        yield "idle_minutes", idle
        yield "doubted_minutes", self._quiet & ~idle
        yield "working_minutes", self._working
        yield "contended_minutes", self._saturated
        yield "hot_minutes", self._hot[card]
        yield "still_minutes", self.unchanging()[card]

    def unchanging(self) -> Ints:
        """Returns, on each card's own timeline, the minutes in which none of its readings changed."""
        return self._power_still & ~self.on_card(self._moved)

    def power_moved(self, power: Steps) -> Ints:
        return self._touched(power, _compare_with_previous(power, np.not_equal))

    def above_watts(self, power: Steps, watts: Floats) -> Ints:
        """Returns the minutes throughout which each card drew more than its `watts` of that hour."""
        above = np.zeros(self._shape, np.int64)
        for hours, limits in self._limits(power, watts):
            above = np.where(hours, self.throughout(power, power.values > limits), above)
        return above

    def minutes_touched(self, intervals: list[Interval]) -> Ints:
        """Returns, for each hour, the minutes that overlap any of the intervals."""
        starts_ms, ends_ms = np.array(intervals).T[:, :, None]
        bits = bits_between(starts_ms // MINUTE_MS - self._hours, -(-ends_ms // MINUTE_MS) - self._hours)
        touched: Ints = np.bitwise_or.reduce(bits)
        return touched

    def intervals_of(self, masks: Ints) -> tuple[Ints, Ints]:
        """Returns the starts and ends of the time that some masks select, as points on the timelines' axis."""
        timeline, hour = np.nonzero(masks)
        position_in_masks, minute = np.nonzero(masks[timeline, hour][:, None] >> np.arange(60) & 1)
        starts = (
            timeline[position_in_masks] * STRIDE
            + (self._hours[hour[position_in_masks]] + minute) * MINUTE_MS
            - self._zero_ms
        )
        return merge_intervals(starts, starts + MINUTE_MS)

    def _limits(self, power: Steps, watts: Floats) -> Iterator[tuple[Mask, Floats]]:
        """Yields a selection of hours, with the limit of each power step in them.

        It yields only once, unless a card's model changes between hours.
        """
        samples = np.diff(np.searchsorted(power.starts, np.arange(self._shape[0] + 1) * STRIDE))
        for own in {hour.tobytes(): hour for hour in watts.T}.values():
            yield (watts == own[:, None]).all(axis=0), np.repeat(own * UNITS[Signal.POWER].steps, samples)

    def _idle_watts_by_hour(self, timelines: Timelines, edges_ms: list[int], segments: list[Segment]) -> Floats:
        """Returns each card's idle power by hour, or 0 where it is not known."""
        seen: dict[str, dict[str, list[Segment]]] = {}
        for segment in segments:
            if segment.card and segment.allocation:
                seen.setdefault(segment.card, {}).setdefault(segment.allocation.card.gpu_model, []).append(segment)
        watts_of = cache(lambda model: idle_watts_of(model, self._waste.idle_watts) or 0)
        watts = np.zeros(self._shape)
        for card, by_model in seen.items():
            own = watts[timelines.number(card)]
            if len(by_model) == 1:
                own[:] = watts_of(*by_model)
                continue
            for model in sorted(by_model, key=watts_of):
                for one in by_model[model]:
                    own[bisect_right(edges_ms, one.start_ms) - 1 : bisect_left(edges_ms, one.end_ms)] = watts_of(model)
        return watts

    def on_card(self, masks: Ints) -> Ints:
        """Returns masks in which each card's own timeline has the minutes of any of its devices."""
        merged = np.zeros(self._shape, np.int64)
        np.bitwise_or.at(merged, self.card, masks)
        return merged

    def _under(self, steps: Steps) -> Mask:
        under: Mask = (steps.values != DROPPED) & (steps.values < self._idle_below)
        return under

    def throughout(self, steps: Steps, chosen: Mask) -> Ints:
        """Returns the minutes that the chosen steps cover entirely."""
        timeline, start_ms, end_ms = self._chosen_intervals(steps, chosen)
        return self._to_masks(timeline, -(-start_ms // MINUTE_MS), end_ms // MINUTE_MS)

    def _touched(self, steps: Steps, chosen: Mask) -> Ints:
        """Returns the minutes that the chosen steps cover at least in part."""
        timeline, start_ms, end_ms = self._chosen_intervals(steps, chosen)
        return self._to_masks(timeline, start_ms // MINUTE_MS, -(-end_ms // MINUTE_MS))

    def _chosen_intervals(self, steps: Steps, chosen: Mask) -> tuple[Ints, Ints, Ints]:
        """Returns the timeline, start and end of each unbroken run of chosen steps."""
        goes_on = chosen[1:] & chosen[:-1] & steps.meets_next
        is_first, is_last = chosen.copy(), chosen.copy()
        is_first[1:] ^= goes_on
        is_last[:-1] ^= goes_on
        starts, ends = steps.starts[np.flatnonzero(is_first)], steps.ends[np.flatnonzero(is_last)]
        timeline = starts // STRIDE
        shift = self._zero_ms - timeline * STRIDE
        return timeline, starts + shift, ends + shift

    def _to_masks(self, timeline: Ints, first: Ints, stop: Ints) -> Ints:
        """Turns runs of minutes, which are in order, into masks by timeline and hour."""
        masks = np.zeros(self._shape, np.int64)
        first, stop = np.maximum(first, self._edges[0]), np.minimum(stop, self._edges[-1])
        kept = np.flatnonzero(first < stop)
        if not len(kept):
            return masks
        timeline, first, stop = timeline[kept], first[kept], stop[kept]
        first_hour = np.searchsorted(self._edges, first, side="right") - 1
        bounds = offsets_of(np.searchsorted(self._edges, stop) - first_hour)
        run, position = spread(np.arange(len(first)), bounds)
        hour = position + (first_hour - bounds[:-1])[run]
        bits = bits_between(first[run] - self._hours[hour], stop[run] - self._hours[hour])
        position_in_masks = timeline[run] * self._shape[1] + hour
        firsts = np.flatnonzero(np.diff(position_in_masks, prepend=-1))
        masks.ravel()[position_in_masks[firsts]] = np.bitwise_or.reduceat(bits, firsts)
        return masks


def _compare_with_previous(steps: Steps, compare: np.ufunc) -> Mask:
    """Selects the measured steps for which `compare` holds between their value and that of the step just before."""
    chosen = np.zeros(len(steps), bool)
    chosen[1:] = compare(steps.values[1:], steps.values[:-1]) & steps.meets_next
    chosen &= steps.values != DROPPED
    return chosen


def _card_of(key: Hashable) -> Hashable:
    """Returns the card of a timeline's key: a UUID, a device, or a device with a holder's namespace and name."""
    while isinstance(key, tuple):
        key = key[0]
    return key
