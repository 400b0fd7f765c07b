"""Finds readings that are possible by themselves, but that the card's other readings show to be false (rule 3).

Each hour is judged by itself, so that its rows are the same whatever else is metered with it.
"""

import numpy as np

from gpuledger.metering.placement.device_allocations import ACTIVE_ABOVE
from gpuledger.metering.readings.minute_masks import MinuteMasks
from gpuledger.metering.readings.slow_scrapes import Silences
from gpuledger.metering.readings.steps import Steps
from gpuledger.metering.readings.timelines import Timelines
from gpuledger.model.metrics import RATIO, UNITS, Signal
from gpuledger.model.readings import DROPPED, Ints

_PERCENT = RATIO.steps // 100
_INACTIVE = round(ACTIVE_ABOVE * RATIO.steps)
# Signals are not read at one instant, and so disagree for a minute or two whenever work starts or stops.
_MINUTES_TO_DISAGREE = 5
_MINUTES_TO_SHOW_MOVEMENT = 10


def correct_scale(timelines: Timelines, edges_ms: list[int]) -> Steps:
    """Returns utilization, multiplied by 100 in the hours in which it came as a ratio and not a percentage (rule 3).

    Such an hour is known by a utilization of about a hundredth of the engine activity.
    """
    utilization, engine = timelines.signal(Signal.UTILIZATION), timelines.signal(Signal.ENGINE_ACTIVITY)
    if not len(utilization) or not len(engine):
        return utilization
    numbers, edges = np.arange(len(timelines.numbered()))[:, None], np.array(edges_ms)
    starts, ends = (timelines.on_axis(numbers, own).ravel() for own in (edges[:-1], edges[1:]))
    peaks = utilization.peaks(starts, ends)
    low = np.flatnonzero((peaks > 0) & (peaks <= _PERCENT))
    if not len(low):
        return utilization
    starts, ends = starts[low], ends[low]
    as_percent, by_engine = 100 * _means(utilization, starts, ends), _means(engine, starts, ends)
    agree = (by_engine > _INACTIVE) & (as_percent <= 2 * by_engine) & (by_engine <= 2 * as_percent)
    return utilization.change_values(starts[agree], ends[agree], lambda values: np.maximum(values * 100, DROPPED))


def _means(steps: Steps, starts: Ints, ends: Ints) -> Ints:
    measured_ms, total = steps.integrals(starts, ends)
    means: Ints = total // np.maximum(measured_ms, 1)
    return means


class TrustedReadings:
    """Gives each signal without its false readings, whose time then counts as unmeasured (rule 3)."""

    def __init__(
        self, timelines: Timelines, masks: MinuteMasks, utilization: Steps, slow: Silences, frozen_minutes: int
    ) -> None:
        """The caller must first have called `note_activity`, `note_power` and `note_temperature` on `masks`."""
        self._masks = masks
        power = timelines.signal(Signal.POWER)
        self._frozen = self._find_frozen(timelines, slow, frozen_minutes)[masks.card]
        # A slice's neighbours may be what draws the power.
        self._loaded = masks.above_watts(power, masks.loaded_watts)[masks.card] * masks.is_whole_card
        engine = self._drop_false_lows(timelines.signal(Signal.ENGINE_ACTIVITY), _INACTIVE)
        self.activity = self._drop_false_lows(utilization, _INACTIVE).or_else(engine)

    def filter_counter(self, counter: Steps) -> Steps:
        """Drops a profiling counter's false readings. Under load such a counter can be low, but not 0."""
        return self._drop_false_lows(counter, 0)

    def filter_sensor(self, steps: Steps) -> Steps:
        """Drops the readings of the minutes in which their card was frozen."""
        return self._drop(steps, self._frozen)

    def _drop_false_lows(self, steps: Steps, too_low: int) -> Steps:
        """Drops frozen readings, and those that stay at or below `too_low` while the card's power shows load."""
        if not len(steps) or not self._loaded.any():
            return self.filter_sensor(steps)
        low = self._masks.throughout(steps, (steps.values != DROPPED) & (steps.values <= too_low))
        return self._drop(steps, self._frozen | _keep_long_runs(low & self._loaded, _MINUTES_TO_DISAGREE))

    def _drop(self, steps: Steps, minutes: Ints) -> Steps:
        return steps.change_values(*self._masks.intervals_of(minutes), lambda values: np.full_like(values, DROPPED))

    def _find_frozen(self, timelines: Timelines, slow: Silences, frozen_minutes: int) -> Ints:
        """Returns, by card and hour, the mask of the minutes in which the readings were stuck above idle power."""
        masks, power = self._masks, timelines.signal(Signal.POWER)
        frozen = _keep_long_runs(masks.unchanging(), frozen_minutes)
        if not frozen.any():
            return frozen
        frozen &= masks.above_watts(power, np.where(masks.idle_watts > 0, masks.idle_watts, masks.loaded_watts))
        # A slow scrape's reading is repeated on purpose.
        for card, silences in slow.items():
            if number := timelines.number(card):
                frozen[number] &= ~masks.minutes_touched(silences)
        # A coarse sensor at the card's power limit may truly stand still. One that shows fractions of a watt or of a
        # percent does not, and nor does one that moved in the rest of the hour.
        engine = timelines.signal(Signal.ENGINE_ACTIVITY)
        is_fine = masks.throughout(power, power.values % UNITS[Signal.POWER].steps > 0)
        is_fine |= masks.on_card(masks.throughout(engine, (engine.values > 0) & (engine.values % _PERCENT > 0)))
        moves = np.bitwise_count(masks.power_moved(power)) >= _MINUTES_TO_SHOW_MOVEMENT
        return _keep_long_runs(np.where(moves, frozen, frozen & is_fine), frozen_minutes)


def _keep_long_runs(minutes: Ints, length: int) -> Ints:
    """Keeps only the runs of set minutes that have at least this length within their hour."""
    if not minutes.any():
        return minutes
    shifts = range(min(length, 61))
    run_starts = np.bitwise_and.reduce([minutes >> shift for shift in shifts])
    lasting: Ints = np.bitwise_or.reduce([run_starts << shift for shift in shifts])
    return lasting
