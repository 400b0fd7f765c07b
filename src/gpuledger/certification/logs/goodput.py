"""Adds up where a training job's time went, from its events, in bounded memory. Times are seconds since 1970."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuledger.certification.logs.text import TooMuchError
from gpuledger.core.times import to_datetime
from gpuledger.model.results.measurements import Goodput, LogError, Outcome, Save

MOST_ATTEMPTS = 10_000
_REMEMBERED_STEPS, _REMEMBERED_SAVES = 100_000, 20
_SLOW_FACTOR = 1.5
_BUCKETS_PER_E = 100


def goodput_ratio(training: float, reschedule: float, lost: float, resume: float, save: float) -> float:
    """Returns the fraction of the scheduled time that made progress. All arguments are in seconds."""
    scheduled = training - reschedule
    return max(0.0, scheduled - lost - resume - save) / scheduled if scheduled > 0 else 0.0


class _StepTimes:
    """A histogram of the times of training steps, with buckets that are 1% wide."""

    def __init__(self) -> None:
        self._steps: Counter[int] = Counter()
        self._seconds: dict[int, float] = {}

    def add(self, seconds_each: float, steps: int) -> None:
        bucket = round(math.log(max(seconds_each, 1e-6)) * _BUCKETS_PER_E)
        self._steps[bucket] += steps
        self._seconds[bucket] = self._seconds.get(bucket, 0.0) + seconds_each * steps

    def __add__(self, other: "_StepTimes") -> "_StepTimes":
        both = _StepTimes()
        both._steps = self._steps + other._steps
        both._seconds = {key: self._seconds.get(key, 0.0) + other._seconds.get(key, 0.0) for key in both._steps}
        return both

    def slow_seconds(self) -> float | None:
        """Returns the time that the much slower steps took beyond the median, or None if there are no steps."""
        left = self._steps.total() / 2
        for bucket in sorted(self._steps):
            left -= self._steps[bucket]
            if left <= 0:
                median = self._seconds[bucket] / self._steps[bucket]
                spent = ((self._seconds[key], steps * median) for key, steps in self._steps.items())
                return math.fsum(took - due for took, due in spent if took > due * _SLOW_FACTOR)
        return None


@dataclass
class _Save:
    """One save of a checkpoint."""

    step: int | None
    began: float | None
    """When the save began, or None if its line has no time."""
    ended: float
    counts: bool
    """Whether the save falls within the training time."""
    seconds: float | None = None
    is_printed: bool = False
    is_blocking: bool = True
    saved_before_seconds: float = 0.0


@dataclass
class Attempt:
    """One start of the training program."""

    started: float | None
    began: float | None = None
    """When the attempt's first step began."""
    is_begin_marked: bool = False
    clock: float = 0.0
    """The time of the attempt's last event."""
    interrupted: float | None = None
    is_finished: bool = False
    restored_step: int | None = None
    last_step: int | None = None
    last_step_at: float = 0.0
    is_last_step_stamped: bool = False
    first_line: tuple[int, float | None] | None = None
    """The first line's step and step time, kept until the second line shows how many steps a line stands for."""
    steps_past_first: int = 0
    is_warm: bool = False
    save_seconds: float = 0.0
    saves: deque[_Save] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_SAVES))
    saves_since_step: list[_Save] = field(default_factory=list)
    checkpoint: _Save | None = None
    error: LogError | None = None

    def lost_seconds(self, until: float) -> float:
        """Returns the work done since the last checkpoint (all of it, if there is none), less time spent saving."""
        if self.began is None or self.last_step is None:
            return 0.0
        if (kept := self.checkpoint) is None or not kept.counts:
            return max(0.0, until - self.began - self.save_seconds)
        return max(0.0, until - kept.ended - (self.save_seconds - kept.saved_before_seconds - (kept.seconds or 0)))


class Timeline:
    """The events of one training job over all of its attempts, and the running sums that give its goodput."""

    def __init__(self) -> None:
        self.attempts: list[Attempt] = []
        self.warmup_steps = 0
        self.counts_samples = False
        self.total_steps: int | None = None
        self.step_lines = 0
        self.is_loss_finite = True
        self.is_gradient_finite = True
        self._distinct, self._forgotten_step = 0, -1
        self._seen: set[int] = set()
        self._seen_in_order: deque[int] = deque()
        self._first_step: int | None = None
        self._steps_a_line = 1
        self._tflops, self._tflops_lines = 0.0, 0
        self._line_seconds, self._timed_lines = 0.0, 0
        self._warmup_seconds = self._warm_seconds = 0.0
        self._warm_steps = 0
        self._saved_times, self._unsaved_times = _StepTimes(), _StepTimes()
        self._saves: deque[_Save] = deque(maxlen=_REMEMBERED_SAVES)
        self._save_count = 0
        self._has_untimed_save = False
        self._checkpoint_step: int | None = None

    @property
    def attempt(self) -> Attempt:
        if not self.attempts:
            self.attempts.append(Attempt(None))
        return self.attempts[-1]

    def restart(self, interrupted: float, started: float | None) -> None:
        """Ends the current attempt, if there is one, and begins another."""
        if len(self.attempts) >= MOST_ATTEMPTS:
            raise TooMuchError(f"more than {MOST_ATTEMPTS:,} restarts")
        if self.attempts:
            old = self.attempt
            old.interrupted = max(old.clock, interrupted if old.interrupted is None else old.interrupted)
            if old.is_finished:
                self._saved_times += self._unsaved_times
        self._unsaved_times = _StepTimes()
        self.attempts.append(Attempt(started, clock=interrupted if started is None else started))

    def restore(self, step: int) -> None:
        """Records the step that was loaded, which shows which checkpoint really outlived the interruption."""
        self.attempt.restored_step = step
        for earlier in self.attempts[-2:-1]:
            earlier.checkpoint = next((save for save in earlier.saves if save.step == step), earlier.checkpoint)

    def step(self, number: int, at: float | None, seen: float, seconds: float | None, tflops: float | None) -> None:
        """Records a step's line.

        `at` is the line's time, `seen` the latest time in the log, and `seconds` one step's time.
        """
        current = self.attempt
        self._count(number)
        if tflops is not None:
            self._tflops, self._tflops_lines = self._tflops + tflops, self._tflops_lines + 1
        if current.last_step is None:
            steps = 1
            self._begin(current, number, at, seen, seconds)
        else:
            steps = 1 if self.counts_samples else number - current.last_step
            self._steps_a_line = steps
            current.steps_past_first += steps
            self._widen_first_line(current, steps)
            gap = at - current.last_step_at if at is not None and current.is_last_step_stamped else None
            seconds = self._settle_saves(current, gap, steps, seconds)
        current.is_warm = current.steps_past_first >= self.warmup_steps
        if seconds is not None:
            self._line_seconds, self._timed_lines = self._line_seconds + seconds, self._timed_lines + 1
            if current.is_warm:
                self._warm_seconds, self._warm_steps = self._warm_seconds + seconds * steps, self._warm_steps + steps
                # Some programs count a save in the next step's time.
                if not current.saves_since_step:
                    self._unsaved_times.add(seconds, steps)
            else:
                self._warmup_seconds += seconds * steps
        current.clock = current.last_step_at = max(current.clock + (seconds or 0) * steps, seen) if at is None else at
        current.last_step, current.is_last_step_stamped = number, at is not None
        current.saves_since_step, current.error, current.is_finished = [], None, False

    def begin_save(self, step: int | None, at: float | None, seconds: float | None) -> None:
        current = self.attempt
        if current.saves_since_step and seconds is None:
            last = current.saves_since_step[-1]
            if last.is_blocking or (at is not None and at < last.ended):
                return
        current.clock = current.clock if at is None else at
        counts = current.last_step is not None and not current.is_finished
        save = _Save(current.last_step if step is None else step, at, current.clock, counts)
        save.saved_before_seconds = current.save_seconds
        current.saves_since_step = [*current.saves_since_step[-_REMEMBERED_SAVES:], save]
        current.saves.append(save)
        self._saves.append(save)
        self._save_count += 1
        if seconds is not None:
            self.time_save(seconds, is_printed=True)
            save.is_blocking = False

    def end_save(self, step: int | None, at: float | None, seconds: float | None, is_durable: bool) -> None:
        """Records that a save stopped blocking training. With `is_durable`, its checkpoint is also complete."""
        current = self.attempt
        save = next((save for save in reversed(current.saves) if step in (None, save.step)), None)
        if save is None or (step is None and not current.saves_since_step and seconds is not None):
            self.begin_save(step, None, None)
            save = current.saves[-1]
        if (
            current.saves_since_step
            and save is current.saves_since_step[-1]
            and (save.is_blocking or seconds is not None)
        ):
            if seconds is not None:
                self.time_save(seconds, is_printed=True)
            elif at is not None and save.began is not None:
                self.time_save(max(0.0, at - save.began), is_printed=False)
            current.clock = save.ended = save.ended if at is None else at
        save.is_blocking = False
        if is_durable and save is not current.checkpoint:
            current.checkpoint, self._checkpoint_step = save, save.step
            self._saved_times, self._unsaved_times = self._saved_times + self._unsaved_times, _StepTimes()

    def time_save(self, seconds: float, is_printed: bool) -> None:
        """Records how long the latest save took.

        If every rank prints a time, the slowest counts, as it holds up the rest.
        """
        current = self.attempt
        if not current.saves_since_step:
            return
        save = current.saves_since_step[-1]
        seconds = max(seconds, save.seconds or 0) if save.is_printed else seconds
        if save.counts:
            current.save_seconds += seconds - (save.seconds or 0)
            if save.began is None and save.ended == current.clock:
                current.clock = save.ended = current.clock + seconds - (save.seconds or 0)
        save.seconds, save.is_printed = seconds, is_printed

    def _count(self, number: int) -> None:
        """Counts a step unless an earlier attempt has done it. Only recent step numbers are remembered."""
        if self._first_step is None:
            self._first_step = number
        if number > self._forgotten_step and number not in self._seen:
            self._distinct += 1
            self._seen.add(number)
            self._seen_in_order.append(number)
            if len(self._seen) > _REMEMBERED_STEPS:
                self._seen.remove(oldest := self._seen_in_order.popleft())
                self._forgotten_step = max(self._forgotten_step, oldest)

    def _begin(self, current: Attempt, number: int, at: float | None, seen: float, seconds: float | None) -> None:
        if not current.is_begin_marked:
            current.began = (
                max(current.clock, seen) if at is None else max(at - (seconds or 0), current.started or -math.inf)
            )
        assert current.began is not None
        current.clock, current.first_line = current.began, (number, seconds)

    def _widen_first_line(self, current: Attempt, steps_a_line: int) -> None:
        """Adds the time of the earlier steps that an attempt's first line stood for, now that the second line shows
        them.
        """
        if current.first_line is None:
            return
        (number, seconds), current.first_line = current.first_line, None
        more = max(0, min(number - (current.restored_step or 0), steps_a_line) - 1)
        extra_seconds = more * (seconds or 0)
        if self.warmup_steps:
            self._warmup_seconds += extra_seconds
        elif seconds is not None:
            self._warm_seconds, self._warm_steps = self._warm_seconds + extra_seconds, self._warm_steps + more
        if not current.is_last_step_stamped:
            current.clock += extra_seconds
        elif not current.is_begin_marked and current.began is not None:
            current.began = max(current.began - extra_seconds, current.started or -math.inf)

    def _settle_saves(self, current: Attempt, gap: float | None, steps: int, seconds: float | None) -> float | None:
        """Returns a step's time.

        The gap between two steps' lines gives a missing step time, or else that of an untimed save.
        """
        timed_seconds = sum(save.seconds or 0 for save in current.saves_since_step)
        untimed = [save for save in current.saves_since_step if save.seconds is None and save.counts]
        if untimed and gap is not None and seconds is not None:
            untimed[-1].seconds = max(0.0, gap - timed_seconds - seconds * steps)
            untimed[-1].ended += untimed[-1].seconds
            current.save_seconds += untimed[-1].seconds
        elif untimed:
            self._has_untimed_save = True
        elif seconds is None and gap is not None:
            return max(0.0, gap - timed_seconds) / steps
        return seconds

    def goodput(self, now: float | None, last_seen: float, has_clock: bool) -> Goodput:
        """Returns the measurements so far. `now` is None once the job has ended."""
        current = self.attempt
        restored = [attempt.restored_step for attempt in self.attempts if attempt.restored_step is not None]
        counted = Goodput(
            outcome=self._outcome(),
            error=current.error,
            steps=self._distinct,
            step_lines=self.step_lines,
            first_step=self._first_step,
            last_step=current.last_step,
            last_step_at=to_datetime(round(current.last_step_at * 1000))
            if has_clock and current.last_step is not None and abs(current.last_step_at) < 1e11
            else None,
            is_warm=current.is_warm,
            steps_a_line=self._steps_a_line,
            checkpoint_step=self._checkpoint_step,
            restarts=len(self.attempts) - 1,
            restored_step=restored[-1] if restored else None,
            save_count=self._save_count,
            latest_saves=[Save(save.step, _rounded(save.seconds)) for save in self._saves],
            avg_tflops_per_gpu=_mean(self._tflops, self._tflops_lines),
            avg_step_time_seconds=_mean(self._warm_seconds, self._warm_steps),
            avg_step_time_with_warmup_seconds=_mean(self._line_seconds, self._timed_lines),
            warmup_time_seconds=_rounded(self._warmup_seconds) if self._timed_lines else None,
            non_warmup_time_seconds=_rounded(self._warm_seconds) if self._timed_lines else None,
        )
        return self._with_times(counted, now, last_seen) if has_clock and self._distinct else counted

    def _outcome(self) -> Outcome:
        current = self.attempt
        if not (self.is_loss_finite and self.is_gradient_finite):
            return "wrong_values"
        if current.error:
            return "error"
        is_short = self.total_steps is not None and (current.last_step or 0) < self.total_steps
        return "truncated" if is_short and not current.is_finished else "complete"

    def _with_times(self, counted: Goodput, now: float | None, last_seen: float) -> Goodput:
        """Adds the figures that need a clock: where the training time went, and the goodput ratios."""
        first = next(index for index, attempt in enumerate(self.attempts) if attempt.last_step is not None)
        began, last = self.attempts[first].began, self.attempt
        assert began is not None
        has_failed = now is None and not last.is_finished and (last.error is not None or last.last_step is None)
        end = last.clock
        if has_failed or (now is not None and not last.is_finished):
            end = max(end, last_seen, now or last.interrupted or end)
        reschedule = resume = lost = 0.0
        since: float | None = None
        for current in self.attempts[first:]:
            until = end if current is last or current.interrupted is None else current.interrupted
            if since is not None:
                ready = until if current.began is None or current.last_step is None else current.began
                started = max(since, ready if current.started is None else current.started)
                reschedule, resume = reschedule + started - since, resume + max(0.0, ready - started)
            if not current.is_finished and (current is not last or has_failed):
                lost += current.lost_seconds(until)
            since = current.clock if current.is_finished else until
        training, started_at = end - began, self.attempts[0].started
        if training <= 0:
            return counted
        save = None if self._has_untimed_save else sum(attempt.save_seconds for attempt in self.attempts)
        slow = (self._saved_times if has_failed else self._saved_times + self._unsaved_times).slow_seconds()
        ratio = None if save is None else goodput_ratio(training, reschedule, lost, resume, save)
        kept = None if ratio is None else max(0.0, ratio * (training - reschedule) - (slow or 0))
        return replace(
            counted,
            ratio=_rounded(ratio),
            overall_ratio=None if kept is None else _rounded(kept / training),
            training_time_seconds=_rounded(training),
            reschedule_time_seconds=_rounded(reschedule),
            resume_time_seconds=_rounded(resume),
            lost_work_time_seconds=_rounded(lost),
            checkpoint_save_time_seconds=_rounded(save),
            slow_step_time_seconds=_rounded(slow),
            startup_time_seconds=None if started_at is None else _rounded(max(0.0, began - started_at)),
        )


def _rounded(value: float | None) -> float | None:
    """Rounds to a microsecond, which is about as exact as a float of seconds since 1970 can be."""
    return None if value is None else round(value, 6)


def _mean(total: float, count: int) -> float | None:
    return round(total / count, 6) if count else None
