"""Follows one job from poll to poll, and decides when it restarts and how it ends.

Only the test itself can fail a job. A fault of the launcher, or in the test's set-up, makes the job inconclusive.
"""

import os
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from gpuledger.certification.job_layout import Layout, launch_of, token_of
from gpuledger.certification.launchers.protocol import Launch, Observation
from gpuledger.certification.logs.errors import without_secrets
from gpuledger.certification.logs.job import AttemptLog, JobLog
from gpuledger.certification.node_checks import HealthReport
from gpuledger.certification.state import Attempt, Job
from gpuledger.certification.verdicts.judging import judge
from gpuledger.core import formatting
from gpuledger.core.times import parse_duration_ms, to_datetime
from gpuledger.model.results.certification import HEALTH_BUCKETS, PASS_BUCKETS, Histogram, Reason, Verdict
from gpuledger.model.results.measurements import Measurements

_MOST_LOSSES = 2
# A shell, env and srun exit with these codes when they cannot run a program.
_CANNOT_RUN = (126, 127)
_NOT_THE_HARDWARE = ("launch_error", "setup_error", "node_setting")
_TAIL_BYTES = 4096


class JobTracker:
    """Keeps one job's state and record up to date with what the launcher and the job's log say."""

    def __init__(self, job: Job, layout: Layout, folder: Path, poll_seconds: float) -> None:
        self.job, self._layout, self._category, self._folder = job, layout, layout.category, folder
        self._lag_ms = 2000 * poll_seconds
        self._launch: Launch | None = None
        self._log: JobLog | None = None
        self._step: tuple[int | None, int] | None = None
        """The last training step, and when this process first saw it."""

    @property
    def launch(self) -> Launch:
        token = self.job.attempts[-1].token
        if self._launch is None or self._launch.token != token:
            self._launch = launch_of(self._folder, self.job.record, token)
        return self._launch

    def begin_attempt(self, run_id: str, now_ms: int) -> None:
        job = self.job
        job.attempts.append(Attempt(token=token_of(run_id, job.record, len(job.attempts) + 1)))
        job.update(status="running", submitted=job.record.submitted or to_datetime(now_ms), log=str(self.launch.log))
        self._update_supervision(launches=len(job.attempts))
        self._step = None
        if self._category.log != "training":
            self._log = None

    def note_health(self, report: HealthReport, seconds: float, now_ms: int) -> None:
        record = self.job.record
        so_far = record.supervision
        flagged = {node: report.unhealthy[node] for node in record.nodes if node in report.unhealthy}
        self.job.update(unhealthy_nodes=flagged | record.unhealthy_nodes)
        self._update_supervision(
            nodes_evaluated=so_far.nodes_evaluated + len(record.nodes),
            health_times=_add_observation(so_far.health_times, HEALTH_BUCKETS, seconds),
            flagged_at=dict.fromkeys(flagged, to_datetime(now_ms)) | so_far.flagged_at,
        )

    def note_pass(self, result: str, seconds: float) -> None:
        """Counts one pass of the engine over this job, for the metrics."""
        so_far = self.job.record.supervision
        passes = so_far.passes | {result: so_far.passes.get(result, 0) + 1}
        self._update_supervision(passes=passes, pass_times=_add_observation(so_far.pass_times, PASS_BUCKETS, seconds))

    def advance(self, seen: Observation, now_ms: int) -> None:
        """Applies one observation. An attempt that is over either ends the job, or leaves it to be launched again."""
        attempt = self.job.attempts[-1]
        if seen.started_ms and not attempt.started_ms:
            attempt.started_ms = min(seen.started_ms, now_ms)
            self.job.update(started=self.job.record.started or to_datetime(attempt.started_ms))
        self.job.update(queue_reason=seen.cause if seen.state == "queued" and seen.cause else None)
        if seen.state == "lost":
            self._close_attempt(seen.ended_ms or now_ms, now_ms)
            self.job.losses += 1
            if self.job.losses > _MOST_LOSSES or self.job.record.unhealthy_nodes:
                self.end("inconclusive", [Reason("launcher_error", seen.cause)], now_ms)
        elif seen.state == "exited":
            self._close_attempt(seen.ended_ms or now_ms, now_ms)
            self.job.update(exit_code=seen.exit_code)
            self._handle_exit(seen.exit_code, now_ms)
        elif attempt.started_ms:
            self._measure(now_ms)
            if reason := self._overdue(attempt.started_ms, now_ms):
                self._close_attempt(now_ms, now_ms)
                self._handle_failure(reason, now_ms)

    def end(self, verdict: Verdict, reasons: list[Reason], now_ms: int) -> None:
        """Gives the job its verdict.

        If the health check flagged one of its nodes, it fails whatever the verdict was.
        """
        job = self.job
        if job.attempts and not job.attempts[-1].is_over:
            self._close_attempt(now_ms, now_ms)
        if flagged := job.record.unhealthy_nodes:
            verdict = "failed"
            reasons = [*(health_reason(node, message) for node, message in flagged.items()), *reasons]
        ended_ms = job.attempts[-1].ended_ms if job.attempts else None
        tail = _read_tail(self.launch.log) if job.attempts and verdict != "passed" else None
        job.update(status=verdict, reasons=reasons, ended=to_datetime(ended_ms or now_ms), log_tail=tail)
        self._log = None

    def _close_attempt(self, ended_ms: int, now_ms: int) -> None:
        attempt = self.job.attempts[-1]
        attempt.is_over, attempt.ended_ms = True, max(min(ended_ms, now_ms), attempt.started_ms or 0)
        self._measure(now_ms)

    def _measure(self, now_ms: int) -> None:
        if kind := self._category.log:
            self._log = self._log or JobLog(kind, self._category.profile)
            logs = [
                AttemptLog(launch_of(self._folder, self.job.record, one.token).log, one.started_ms, one.ended_ms)
                # Training goes on from where it was. Any other test starts afresh.
                for one in (self.job.attempts if kind == "training" else self.job.attempts[-1:])
                if one.started_ms
            ]
            self.job.update(measurements=self._log.read(logs, now_ms) if logs else None)

    def _handle_exit(self, code: int | None, now_ms: int) -> None:
        if code == 0:
            self.end(*self._judge(), now_ms)
        elif code in _CANNOT_RUN or not (self._has_begun() or self._judge()[0] == "failed"):
            message = f"The test never began: its command exited with {code}. See its log."
            self.end("inconclusive", [Reason("test_not_started", message)], now_ms)
        else:
            self._handle_failure(Reason("workload_failed", f"The test exited with {code}."), now_ms)

    def _handle_failure(self, reason: Reason, now_ms: int) -> None:
        """Handles an attempt that failed, stalled or timed out. Training with a checkpoint may be restarted."""
        record = self.job.record
        goodput = record.measurements and record.measurements.goodput
        can_restart = goodput and goodput.checkpoint_step and record.restarts < self._category.max_restarts
        if can_restart and reason.code != "timed_out" and not record.unhealthy_nodes:
            self.job.update(restarts=record.restarts + 1, exit_code=None)
            return
        verdict, reasons = self._judge()
        if verdict == "failed":
            self.end("failed", [reason, *reasons], now_ms)
        elif other_causes := [one for one in reasons if one.code in _NOT_THE_HARDWARE]:
            self.end("inconclusive", [reason, *other_causes], now_ms)
        elif self._category.log == "nccl" and not self._has_begun():
            self.end("inconclusive", [reason, Reason("test_not_started", "The test printed nothing.")], now_ms)
        else:
            self.end("failed", [reason], now_ms)

    def _judge(self) -> tuple[Verdict, list[Reason]]:
        if not self._category.log:
            return "passed", []
        record = self.job.record
        return judge(self._layout.subject(record), record.measurements or Measurements(), self._category.thresholds)

    def _has_begun(self) -> bool:
        """Returns whether the log shows that the test itself started. A job with no log to read counts as started."""
        found = self.job.record.measurements or Measurements()
        has_trained = found.goodput and (found.goodput.last_step is not None or found.goodput.checkpoint_step)
        return bool(not self._category.log or found.bandwidth or found.diagnostics or has_trained)

    def _overdue(self, started_ms: int, now_ms: int) -> Reason | None:
        """Returns why a running attempt must be stopped, if it has timed out or its training has stalled."""
        category, measured = self._category, self.job.record.measurements
        if now_ms - started_ms > self._layout.timeout_ms:
            return Reason("timed_out", f"The test was still running after {category.timeout}.")
        if not category.stall_multiplier:
            return None
        goodput = measured.goodput if measured else None
        if not goodput or not goodput.is_warm or not goodput.avg_step_time_seconds:
            if now_ms - started_ms > parse_duration_ms(category.startup_timeout) + self._lag_ms:
                return Reason("stalled", f"Training did not get past its warm-up in {category.startup_timeout}.")
            return None
        # A stall is timed by this machine's clock, since a log's times have no zone.
        if self._step is None or self._step[0] != goodput.last_step:
            self._step = goodput.last_step, now_ms
        usual_ms = 1000 * goodput.avg_step_time_seconds * max(goodput.steps_a_line, 1)
        quiet_ms = now_ms - self._step[1]
        if quiet_ms > category.stall_multiplier * usual_ms + parse_duration_ms(category.stall_grace) + self._lag_ms:
            return Reason(
                "stalled", f"No step followed step {goodput.last_step} in {formatting.duration(quiet_ms / 1000)}."
            )
        return None

    def _update_supervision(self, **changes: object) -> None:
        self.job.update(supervision=structs.replace(self.job.record.supervision, **changes))


def health_reason(node: str, message: str) -> Reason:
    return Reason("hardware_failure", f"The health check flagged {node}: {message.rstrip('.')}.")


def _add_observation(histogram: Histogram, buckets: Sequence[float], seconds: float) -> Histogram:
    """Returns the histogram with one more observation."""
    counts = list(histogram.counts) or [0] * (len(buckets) + 1)
    counts[bisect_left(buckets, seconds)] += 1
    return Histogram(counts, histogram.sum_seconds + seconds)


def _read_tail(log: Path) -> str | None:
    try:
        with log.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return without_secrets(file.read(_TAIL_BYTES).decode(errors="replace"))
    except OSError:
        return None
