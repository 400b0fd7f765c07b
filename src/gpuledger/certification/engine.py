"""Runs a plan: one workflow for each category, in order, each in rounds of jobs. A saved run resumes where it was.

Every launch is saved before it is made, and every result is saved before its job is cleaned up.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuledger.certification import node_verdicts
from gpuledger.certification.isolation import Isolation, Passed, next_round
from gpuledger.certification.job_layout import Layout
from gpuledger.certification.jobs import JobTracker
from gpuledger.certification.launchers.protocol import Launcher, LauncherError, Observation, StillRunning
from gpuledger.certification.node_checks import HealthChecks, HealthReport
from gpuledger.certification.plan import Plan
from gpuledger.certification.state import Job, Run, Workflow
from gpuledger.certification.verdicts.judging import find_outliers
from gpuledger.core.findings import Finding
from gpuledger.core.progress import Progress, quietly
from gpuledger.core.times import parse_duration_ms
from gpuledger.model.results.certification import JobRecord, Reason

CANCELLED = Reason("cancelled", "The run was cancelled.")
_SAVE_EVERY_MS = 15_000
_PASSED: dict[str, Passed] = {"passed": True, "failed": False}


@dataclass(frozen=True)
class EngineServices:
    """The engine's ways of saving, telling the time, waiting and reporting, which tests replace."""

    save: Callable[[Run], None]
    now_ms: Callable[[], int]
    sleep: Callable[[float], None]
    is_cancelled: Callable[[], bool] = lambda: False
    progress: Progress = quietly


class Engine:
    """Drives one run to its end, by polling the launcher."""

    def __init__(self, run: Run, plan: Plan, launcher: Launcher, folder: Path, services: EngineServices) -> None:
        self._run, self._plan, self._launcher, self._folder, self._services = run, plan, launcher, folder, services
        self._now_ms = services.now_ms
        self._health = HealthChecks(launcher, plan.health.command, run.selection.nodes)
        self._deadline_ms = run.started_ms + parse_duration_ms(plan.deadline)
        self._saved_ms = self._checked_ms = 0
        self._has_unsaved_changes = False

    def run(self) -> None:
        """Runs the remaining workflows.

        It raises LauncherError only if a run that is to end early cannot stop its jobs. That run can be cancelled
        again.
        """
        run = self._run
        for category, workflow in zip(self._plan.categories, run.workflows, strict=True):
            if workflow.ended_ms is None:
                workflow.status, workflow.started_ms = "running", workflow.started_ms or self._now_ms()
                layout = Layout(self._plan, category, run.selection.nodes)
                if category.scale == "diagnose":
                    self._isolate(workflow, layout)
                else:
                    self._iterate(workflow, layout)
                workflow.ended_ms = self._now_ms()
        run.ended_ms = run.ended_ms or self._now_ms()
        self._save()

    def _iterate(self, workflow: Workflow, layout: Layout) -> None:
        """Runs a category's test on fixed groups, once for each iteration."""
        is_complete = all(
            self._run_round(workflow, layout, number, layout.iteration(number))
            for number in range(1, layout.category.iterations + 1)
        )
        node_verdicts.judge_by_group(workflow, list(layout.racks), None if is_complete else self._run.stop_reason)

    def _isolate(self, workflow: Workflow, layout: Layout) -> None:
        """Runs the rounds that fault isolation asks for, until it has a diagnosis."""
        isolation, number = Isolation(layout.racks, layout.category.iterations), 1
        rounds = isolation.rounds()
        trials = next(rounds)
        while trials and self._run_round(workflow, layout, number, layout.trials(number, trials)):
            trials = next_round(rounds, [_PASSED.get(job.record.status) for job in workflow.rounds[number - 1]])
            number += 1
        node_verdicts.judge_by_diagnosis(
            workflow, list(layout.racks), isolation.diagnosis, self._run.stop_reason if trials else None
        )

    def _run_round(self, workflow: Workflow, layout: Layout, number: int, records: list[JobRecord]) -> bool:
        """Runs one round of jobs, or what is left of it.

        It returns False if the run was stopped before the round ended.
        """
        if number <= workflow.judged_rounds:
            return True
        if number > len(workflow.rounds):
            if self._should_stop():
                return False
            workflow.rounds.append([Job(record=record) for record in records])
        jobs, poll_seconds = workflow.rounds[number - 1], self._plan.launcher.poll_seconds
        trackers = [JobTracker(job, layout, self._folder, poll_seconds) for job in jobs]
        if layout.category.scale == "diagnose":
            self._fail_jobs_on_flagged_nodes(workflow, trackers)
        while trackers := [tracker for tracker in trackers if not tracker.job.has_ended or tracker.job.holds_nodes]:
            if self._should_stop():
                self._end_early(trackers, layout)
                return False
            self._report_progress(f"{layout.category.name}, round {number}", len(jobs) - len(trackers), len(jobs))
            self._launch(trackers, layout)
            if not self._poll(trackers, layout):
                self._services.sleep(poll_seconds)
        self._judge_outliers(workflow, layout, jobs)
        workflow.judged_rounds = number
        return True

    def _fail_jobs_on_flagged_nodes(self, workflow: Workflow, trackers: list[JobTracker]) -> None:
        """Fails each job that has a node which the health check has flagged. It would fail again, or never start."""
        flagged = {node for job in workflow.jobs for node in job.record.unhealthy_nodes}
        for tracker in trackers:
            if not tracker.job.attempts and (own := flagged.intersection(tracker.job.record.nodes)):
                reason = Reason("hardware_failure", f"It was not run, since the health check had flagged {min(own)}.")
                tracker.end("failed", [reason], self._now_ms())

    def _launch(self, trackers: list[JobTracker], layout: Layout) -> None:
        """Starts the waiting jobs whose nodes are free, up to the category's `max_concurrent`."""
        holding = [tracker for tracker in trackers if tracker.job.holds_nodes]
        busy = {node for tracker in holding for node in tracker.job.record.nodes}
        room = (layout.category.max_concurrent or len(trackers)) - len(holding)
        new: list[JobTracker] = []
        for tracker in trackers:
            if len(new) < room and busy.isdisjoint(tracker.job.record.nodes):
                busy.update(tracker.job.record.nodes)
                tracker.begin_attempt(self._run.id, self._now_ms())
                new.append(tracker)
        if new:
            self._save()
        for tracker in new:
            if not self._should_stop():
                self._start(tracker, layout)

    def _start(self, tracker: JobTracker, layout: Layout) -> None:
        launch = tracker.launch
        launch.folder.mkdir(exist_ok=True)
        try:
            self._launcher.start(launch, layout.workload(tracker.job.record, launch, self._launcher))
        except LauncherError as error:
            tracker.advance(Observation("lost", cause=str(error)), self._now_ms())
            tracker.note_pass("error", 0)

    def _poll(self, trackers: list[JobTracker], layout: Layout) -> bool:
        """Polls the launched jobs once. It returns True if a job has ended, in which case there is no need to wait."""
        launched = [tracker for tracker in trackers if tracker.job.holds_nodes]
        live, began = [tracker for tracker in launched if not tracker.job.attempts[-1].is_over], time.monotonic()
        try:
            observations = self._launcher.observe([tracker.launch for tracker in live])
        except LauncherError as error:
            self._add_warning("launcher_error", f"The launcher could not be asked about its jobs. {error}")
            for tracker in live:
                tracker.note_pass("error", time.monotonic() - began)
        else:
            self._advance(list(zip(live, observations, strict=True)), layout, time.monotonic() - began)
        over = [tracker for tracker in launched if tracker.job.attempts[-1].is_over]
        if over or self._has_unsaved_changes or self._now_ms() - self._saved_ms >= _SAVE_EVERY_MS:
            self._save()
        try:
            self._stop(over)
        except LauncherError as error:
            self._add_warning("launcher_error", f"A job could not be cleared away at once. {error}")
            return False
        return any(tracker.job.has_ended for tracker in over)

    def _advance(self, seen: list[tuple[JobTracker, Observation]], layout: Layout, shared_seconds: float) -> None:
        unavailable = self._check_health(seen).unavailable
        for tracker, observation in seen:
            began, before = time.monotonic(), (tracker.job.attempts[-1].started_ms, tracker.job.record.queue_reason)
            blocked = [node for node in tracker.job.record.nodes if node in unavailable]
            if observation.state == "absent":
                if not self._run.stop_reason:
                    self._start(tracker, layout)
            elif observation.state == "queued" and blocked:
                message = f"The test cannot start on {blocked[0]}: {unavailable[blocked[0]]}."
                tracker.end("inconclusive", [Reason("node_unavailable", message)], self._now_ms())
            else:
                tracker.advance(observation, self._now_ms())
            tracker.note_pass(
                "success" if tracker.job.has_ended else "requeue", shared_seconds + time.monotonic() - began
            )
            self._has_unsaved_changes |= before != (
                tracker.job.attempts[-1].started_ms,
                tracker.job.record.queue_reason,
            )

    def _check_health(self, seen: list[tuple[JobTracker, Observation]]) -> HealthReport:
        """Checks the nodes of running jobs at each interval, and those of a job that has just ended once more."""
        now_ms, interval_ms = self._now_ms(), 1000 * self._plan.health.interval_seconds
        is_due = now_ms - self._checked_ms >= interval_ms
        recently_ms = now_ms - interval_ms - 2000 * self._plan.launcher.poll_seconds
        checked = [
            tracker
            for tracker, one in seen
            if (is_due if one.state == "running" else one.started_ms and (one.ended_ms or now_ms) >= recently_ms)
        ]
        if not checked and not is_due:
            return HealthReport()
        began = time.monotonic()
        report = self._health.check([node for tracker in checked for node in tracker.job.record.nodes])
        seconds = time.monotonic() - began
        self._checked_ms = now_ms if is_due else self._checked_ms
        for tracker in checked:
            tracker.note_health(report, seconds, now_ms)
        self._has_unsaved_changes |= bool(checked and report.unhealthy)
        if report.error:
            self._add_warning(
                "health_check_error", f"A health check could not be made, and flagged nobody. {report.error}"
            )
        return report

    def _stop(self, trackers: Sequence[JobTracker]) -> None:
        try:
            if trackers:
                self._launcher.stop([tracker.launch for tracker in trackers])
        except StillRunning as error:
            self._add_warning("job_not_stopped", str(error), "Check its nodes, and end it by hand.")
        for tracker in trackers:
            tracker.job.attempts[-1].is_stopped = True

    def _should_stop(self) -> bool:
        """Returns whether the run was cancelled or has passed its deadline, and records the reason if so."""
        run = self._run
        if not run.stop_reason and self._services.is_cancelled():
            run.stop_reason = CANCELLED
        if not run.stop_reason and self._now_ms() > self._deadline_ms:
            run.stop_reason = Reason("deadline", f"The run reached its deadline of {self._plan.deadline}.")
        return run.stop_reason is not None

    def _end_early(self, trackers: list[JobTracker], layout: Layout) -> None:
        """Ends and stops the unfinished jobs of a run that is ending early."""
        assert self._run.stop_reason
        # Jobs that have ended by themselves keep their results.
        self._poll(trackers, layout)
        for tracker in trackers:
            if not tracker.job.has_ended:
                tracker.end("inconclusive", [self._run.stop_reason], self._now_ms())
        self._save()
        self._stop([tracker for tracker in trackers if tracker.job.holds_nodes])

    def _judge_outliers(self, workflow: Workflow, layout: Layout, jobs: list[Job]) -> None:
        """Fails this round's jobs that are far slower than their peers.

        Earlier rounds count too, as a round may be small.
        """
        peers = [
            (job, found) for job in workflow.jobs if job.record.status == "passed" if (found := job.record.measurements)
        ]
        if layout.category.log and peers:
            measured = [(layout.subject(job.record), found) for job, found in peers]
            for index, reason in find_outliers(measured, layout.category.thresholds).items():
                job, _ = peers[index]
                if job.record.round == jobs[0].record.round:
                    job.update(status="failed", reasons=[reason])

    def _report_progress(self, doing: str, done: int, jobs: int) -> None:
        before = sum(one.ended_ms is not None for one in self._run.workflows)
        self._services.progress(f"{doing}: {done} of {jobs} jobs", (before + done / jobs) / len(self._run.workflows))

    def _add_warning(self, code: str, message: str, remedy: str = "It was tried again at the next pass.") -> None:
        self._run.findings[code] = Finding(code, "warning", self._plan.name, message, remedy)
        self._services.progress(message, 0)

    def _save(self) -> None:
        self._services.save(self._run)
        self._saved_ms, self._has_unsaved_changes = self._now_ms(), False
