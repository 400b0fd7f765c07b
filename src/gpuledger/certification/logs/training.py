"""Turns the lines of a training log into events on one clock, and drops what every rank repeats."""

import math
import re
from collections.abc import Sequence

import re2
from msgspec.structs import replace

from gpuledger.certification.logs.errors import is_setup_error, quoted
from gpuledger.certification.logs.goodput import Timeline
from gpuledger.certification.logs.profiles import Pattern, Profile, number_in, stamp_in
from gpuledger.certification.logs.text import Line, parse_line
from gpuledger.model.results.measurements import Goodput, LogError

_FAULTS = (
    "CUDA error: ",
    "NCCL error in",
    "ncclSystemError",
    "ncclRemoteError",
    "ncclUnhandledCudaError",
    "Watchdog caught collective operation timeout",
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "found NaN in local",
)
_CRASHES = ("OutOfMemoryError", "ChildFailedError", "exits with return code = ", "Segmentation fault")
_TRACEBACK = "Traceback (most recent call last)"
_ERROR = re.compile("|".join(map(re.escape, (*_FAULTS, *_CRASHES, _TRACEBACK))))
_TIME = r"(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?)"
# Further into a line, a date is more likely to be a value than the time of printing.
_OWN_TIME = re.compile(rf".{{0,40}}?{_TIME}|.{{0,120}}?\] datetime: {_TIME}")
_ZONE_STEP_SECONDS, _WIDEST_ZONE_SECONDS, _CLOCK_SKEW_SECONDS = 900, 15 * 3600, 60
_LINES_SEARCHED_FOR_A_TIME, _BYTES_SEARCHED_FOR_A_TIME = 200, 1 << 16
_ANY_TIME = re2.compile(rb"\d{4}-\d\d-\d\d[ T]\d\d:")
_LARGEST_FIGURE = 1e15
# Megatron-LM leaves a loss that is NaN out of its line, so these are then the only signs.
_NOT_FINITE = re.compile(r"""grad[ _]norm["']?: *-?(?i:nan|inf)|number of nan iterations: +[1-9]""")
_SKIPPED = re.compile(r"number of skipped iterations: +[1-9]")
# In 16 bits, a step that overflows is skipped and the loss scale halved. It can be halved only some 32 times.
_MOST_OVERFLOWS_IN_A_ROW = 40


class TrainingReader:
    def __init__(self, profiles: Sequence[Profile]) -> None:
        self._patterns = [(profile, pattern) for profile in profiles for pattern in profile.patterns]
        self._profile = profiles[0] if len(profiles) == 1 else None
        self._is_recognised = False
        self._timeline = Timeline()
        self._latest_time: float | None = None
        """The latest time in the log."""
        self._launched: float | None = None
        self._zone_seconds: float | None = None
        self._awaits_start_time = False
        self._saving_stream: str | None = None
        self._next_tflops: float | None = None
        self._overflows_in_a_row = 0

    @property
    def line_filter(self) -> list[str] | None:
        """The patterns of which a line must match one to be of interest, or None if every line must be looked at."""
        hints = [pattern.hint for _, pattern in self._patterns]
        return [*map(re.escape, hints), _ERROR.pattern] if all(hints) else None

    def launch(self, at: float) -> None:
        """Begins an attempt.

        The launcher's times of start and exit take the place of the log's first and last times.
        """
        self._timeline.restart(self._latest_time or at, at)
        self._launched = self._latest_time = max(at, self._latest_time or at)
        self._saving_stream, self._awaits_start_time = None, False

    def exit(self, at: float) -> None:
        self._timeline.attempt.interrupted = at

    def goodput(self, now: float | None) -> Goodput | None:
        if not self._is_recognised:
            return None
        goodput = self._timeline.goodput(now, self._latest_time or 0.0, has_clock=self._latest_time is not None)
        return replace(goodput, profile=self._profile.name if self._profile else None)

    def skip(self, block: bytes, start: int, end: int) -> None:
        """Passes over lines that hold no event, and notes only the last time in them."""
        if not _ANY_TIME.search(block, max(start, end - _BYTES_SEARCHED_FOR_A_TIME), end):
            return
        for _ in range(_LINES_SEARCHED_FOR_A_TIME):
            if end <= start:
                return
            line_start = max(start, block.rfind(b"\n", start, end - 1) + 1)
            if self._time_of(parse_line(block[line_start : min(end - 1, line_start + 600)])) is not None:
                return
            end = line_start

    def read(self, line: Line) -> bool:
        """Reads one line, and returns whether the line shows that training is under way."""
        found = self._matches(line)
        for _, _, groups in found:
            self._next_tflops = _figure(groups.get("tflops")) if "tflops" in groups else self._next_tflops
            if total := _figure(groups.get("total_steps")):
                self._timeline.total_steps = int(total)
        events = [(profile, pattern, groups) for profile, pattern, groups in found if pattern.role != "throughput"]
        if not events:
            self._time_of(line)
            if error := _ERROR.search(line.text):
                self._note_error(line.text, error[0])
            return False
        profile, pattern, groups = events[0]
        seen_before = self._latest_time
        at = self._time_of(line, groups.get("timestamp"), profile.timestamp_format)
        if pattern.role == "step":
            self._record_step(line, profile, pattern, groups, at, seen_before)
        elif pattern.role.startswith("checkpoint"):
            self._record_checkpoint(line, pattern, groups, at)
        else:
            self._record_event(line, pattern, groups, at, seen_before)
        if pattern.role in ("step", "start"):
            self._is_recognised, self._profile = True, self._profile or profile
        return pattern.role == "step"

    def _matches(self, line: Line) -> list[tuple[Profile, Pattern, dict[str, str]]]:
        found, text = [], line.text.encode()
        for profile, pattern in self._patterns:
            if pattern.hint in line.text:
                groups = pattern.groups(text)
                if groups is None and line.stream and not pattern.hint:
                    groups = pattern.groups(line.body[: len(line.text)].encode())
                if groups is not None:
                    found.append((profile, pattern, groups))
        return found

    def _time_of(self, line: Line, own: str | None = None, layout: str | None = None) -> float | None:
        """Returns a line's time, and advances the log's clock to it.

        The line's own time wins. That seldom names its zone, which is then inferred from the kubelet's prefix or the
        launch.
        """
        prefix = stamp_in(line.stamp) if line.stamp else None
        if own is None and (found := _OWN_TIME.match(line.text)):
            own, layout = found[1] or found[2], None
        stamp = (stamp_in(own, layout) if own else None) or prefix
        if stamp is None:
            return None
        if not stamp.has_zone and prefix:
            self._zone_seconds = round((prefix.seconds - stamp.seconds) / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS
        elif not stamp.has_zone and self._zone_seconds is None and self._launched is not None:
            behind = self._launched - stamp.seconds
            zone = math.ceil((behind - _CLOCK_SKEW_SECONDS) / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS
            self._zone_seconds = zone if abs(zone) <= _WIDEST_ZONE_SECONDS else behind
        at = stamp.seconds + (0 if stamp.has_zone else self._zone_seconds or 0)
        if (
            self._latest_time is None
            and (attempt := self._timeline.attempt).last_step is not None
            and attempt.began is not None
        ):
            # Steps came before any time, so their clock started at 0.
            shift = at - attempt.clock
            attempt.began, attempt.clock, attempt.last_step_at = attempt.began + shift, at, attempt.last_step_at + shift
            for save in attempt.saves:
                save.ended += shift
        self._latest_time = at if self._latest_time is None else max(self._latest_time, at)
        if self._awaits_start_time:
            self._timeline.attempt.started, self._awaits_start_time = at, False
        return at

    def _record_step(
        self,
        line: Line,
        profile: Profile,
        pattern: Pattern,
        groups: dict[str, str],
        at: float | None,
        seen_before: float | None,
    ) -> None:
        timeline, number, duration = self._timeline, _figure(groups.get("step")), _figure(groups.get("duration"))
        tflops, self._next_tflops = self._next_tflops, None
        if number is None:
            return
        if not timeline.step_lines:
            self._patterns = [(own, each) for own, each in self._patterns if own is profile]
            self._profile = profile
            timeline.warmup_steps, timeline.counts_samples = profile.warmup_steps, profile.counts_samples
        timeline.step_lines += 1
        own = timeline.attempt
        if own.last_step is not None and number <= own.last_step:
            # This is another rank's line, unless it comes long after. Then the program has restarted silently.
            if number == own.last_step or at is None or at < own.last_step_at + _CLOCK_SKEW_SECONDS:
                return
            self._restart(seen_before, None)
        if (loss := number_in(groups.get("loss"))) is not None:
            timeline.is_loss_finite = math.isfinite(loss)
        self._check_gradient(line.text)
        seconds = None if duration is None else pattern.seconds(duration)
        timeline.step(int(number), at, self._latest_time or 0.0, seconds, tflops)
        self._awaits_start_time = False

    def _check_gradient(self, text: str) -> None:
        """Notes whether a step's gradient is sound. An overflow that the program skipped is, unless it persists."""
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if _NOT_FINITE.search(text) else 0
        self._timeline.is_gradient_finite = not self._overflows_in_a_row or (
            self._overflows_in_a_row <= _MOST_OVERFLOWS_IN_A_ROW and bool(_SKIPPED.search(text))
        )

    def _record_checkpoint(self, line: Line, pattern: Pattern, groups: dict[str, str], at: float | None) -> None:
        number, duration = _figure(groups.get("step")), _figure(groups.get("duration"))
        step = None if number is None else int(number)
        seconds = None if duration is None else pattern.seconds(duration)
        if pattern.role == "checkpoint_time":
            if seconds is not None:
                self._timeline.time_save(seconds, is_printed=True)
            return
        if self._saving_stream is None:
            self._saving_stream = line.stream
        if line.stream != self._saving_stream:
            return
        if pattern.role == "checkpoint_save":
            self._timeline.begin_save(step, at, seconds)
        else:
            self._timeline.end_save(step, at, seconds, is_durable=pattern.role == "checkpoint_done")

    def _record_event(
        self, line: Line, pattern: Pattern, groups: dict[str, str], at: float | None, seen_before: float | None
    ) -> None:
        """Records a line that is neither a step nor a save: a start, a restore, an end or an error."""
        own = self._timeline.attempt
        if pattern.role == "error":
            own.error = LogError(quoted(line.text), True)
        elif pattern.role == "end":
            if not own.is_finished:
                own.is_finished, own.clock = True, max(own.clock, self._latest_time or 0.0) if at is None else at
        elif own.last_step is None or at is None or at > own.last_step_at:
            if own.last_step is not None:
                self._restart(seen_before, at)
            elif own.started is None and pattern.role == "start":
                own.started, self._awaits_start_time = at, at is None
            own = self._timeline.attempt
            if pattern.role == "training_start" and at is not None:
                own.began, own.clock, own.is_begin_marked = at, at, True
            if pattern.role == "restore" and (step := _figure(groups.get("step"))) is not None:
                self._timeline.restore(int(step))

    def _restart(self, seen_before: float | None, started: float | None) -> None:
        self._timeline.restart(seen_before or 0.0, started)
        self._saving_stream, self._awaits_start_time = None, started is None

    def _note_error(self, text: str, mark: str) -> None:
        """Keeps the first error that points to the hardware, or else the first that says more than a traceback's
        heading.
        """
        own = self._timeline.attempt
        if mark == _TRACEBACK and own.is_finished:
            return
        blames_hardware = any(fault in text for fault in _FAULTS) and not is_setup_error(text)
        if own.error is None or _TRACEBACK in own.error.message:
            own.error = LogError(quoted(text), blames_hardware)
        # When one rank runs out of memory, the others report that they lost it.
        elif blames_hardware and not (own.error.blames_hardware or is_setup_error(own.error.message)):
            own.error = LogError(quoted(text), True)


def _figure(text: str | None) -> float | None:
    value = number_in(text)
    return value if value is not None and 0 <= value < _LARGEST_FIGURE else None
