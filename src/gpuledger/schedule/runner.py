"""Runs each task in a thread of its own. Of the processes on one ledger, only the holder of the schedule's lock does
so.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal
from urllib.parse import urlsplit

from msgspec.structs import replace

from gpuledger.core.errors import GpuLedgerError, InputError
from gpuledger.core.findings import Finding
from gpuledger.core.source_names import kubernetes_source
from gpuledger.core.times import SECOND_MS
from gpuledger.model.results.actions import ActionRound
from gpuledger.model.results.service import ScheduleStatus
from gpuledger.model.settings.sections.schedule import Source
from gpuledger.schedule.acting import ActionTask
from gpuledger.schedule.context import Stopped, TaskContext, number_repeats
from gpuledger.schedule.housekeeping import DailyExport, HourlyCompaction
from gpuledger.schedule.metrics import MetricsTask, health_text
from gpuledger.schedule.notifications import NotificationFinder
from gpuledger.schedule.polling import ServerTask, SlurmTask, SourceTask
from gpuledger.schedule.receivers import Receiver
from gpuledger.schedule.scraping import ScrapeTask
from gpuledger.schedule.tasks import OUTCOMES, Outcome, Task, log
from gpuledger.schedule.user_receivers import UserReceiver
from gpuledger.schedule.watching import WatchTask

# The kinds of [[source]] that the schedule can run.
SOURCE_TASKS: tuple[type[SourceTask], ...] = (ServerTask, SlurmTask, WatchTask, ScrapeTask)
_STOP_SECONDS = 20
_STANDBY_SECONDS = 1
_RETRY_SECONDS = 5
_RECEIVERS_AT_ONCE = 4


class Runner:
    """Runs the schedule, and can be started only once. A wrong entry in the settings fails only its own task."""

    def __init__(self, context: TaskContext, on_lost_lead: Callable[[], None]) -> None:
        """`on_lost_lead` is called when another process has taken the lock. It must stop this runner."""
        self._on_lost_lead = on_lost_lead
        settings, self._context, self._finder = context.settings, context, NotificationFinder(context)
        self._sources = [
            next(kind for kind in SOURCE_TASKS if kind.handles(source))(context, name, source)
            for name, source in zip(number_repeats(map(_name_of, settings.source)), settings.source, strict=True)
        ]
        self._exporters = [source for source in self._sources if isinstance(source, ScrapeTask)]
        self._exports = [DailyExport(context, at)] if (at := settings.schedule.warehouse_at) else []
        names = number_repeats(f"{notify.kind} for {notify.team or 'the fleet'}" for notify in settings.notify)
        self._receivers = [
            (UserReceiver if notify.to_users else Receiver)(context, name, notify, self._finder)
            for name, notify in zip(names, settings.notify, strict=True)
        ]
        firsts: dict[str, Receiver] = {}
        for receiver in self._receivers:
            receiver.is_repeat = firsts.setdefault(receiver.identity, receiver) is not receiver
        self._compactions = [HourlyCompaction(context)] if settings.source or settings.retention.samples else []
        self._actions = [ActionTask(context, self._sources, self._receivers)] if settings.policy else []
        self._scheduled: list[Task] = [*self._sources, *self._exports, *self._receivers, *self._compactions]
        self._scheduled += self._actions
        self._metrics_task = MetricsTask(context)
        self._role: Literal["running", "standby", "stopped"] = "stopped"
        self._ending: threading.Thread | None = None
        self._threads: list[threading.Thread] = []
        self._metrics_now, self._notify_now, self._caught_up = threading.Event(), threading.Event(), threading.Event()
        self._act_now = threading.Event()
        self._yet_to_run = set(self._sources)
        # httpx would log each request's URL, and a webhook's URL is a secret.
        logging.getLogger("httpx").setLevel(logging.WARNING)

    def start(self, is_first: bool = True) -> None:
        """Starts to lead, or to stand by. Only a process's first runner raises if the ledger cannot be reached."""
        self._role = "standby" if self._scheduled else "running"
        self._spawn(partial(self._repeat, self._metrics_task.attempt, self._metrics_now), "metrics")
        if self._scheduled:
            if not (is_first and self._try_to_lead()):
                log.info("Standing by until the schedule of %s is free", self._context.store.name)
            self._spawn(self._watch_lock, "lock")

    def stop(self) -> None:
        self._context.stop_signal.set()
        for event in (self._metrics_now, self._notify_now, self._act_now, self._caught_up):
            event.set()
        if self._ending is None:
            self._ending = threading.Thread(target=self._unlock_when_idle, name="stopping", daemon=True)
            self._ending.start()
        self._ending.join(_STOP_SECONDS)
        if busy := self._busy():
            log.warning("Still at work after %d s: %r", _STOP_SECONDS, [thread.name for thread in busy])
        self._role = "stopped"

    def once(self) -> None:
        """Runs every source, the policies and every receiver, and the export if it is due."""
        self._require(self._scheduled, "[[source]], [[notify]] or schedule.warehouse_at")
        with self._leading_one_round():
            for task in self._actions:
                task.attempt()
            for export in self._exports:
                if export.first_ms(now_ms := self._context.clock()) <= now_ms:
                    export.attempt()
            self._notify_all()
            for compaction in self._compactions:
                if compaction.is_due(self._context.clock()):
                    with suppress(Stopped):
                        compaction.attempt()

    def act_once(self) -> ActionRound:
        """Runs every source, and then the policies."""
        self._require(self._actions, "[[policy]]")
        with self._leading_one_round():
            result = self._actions[0].run_round()
        unread = [
            Finding("source_failing", "warning", source.name, source.outcome.error or "", "")
            for source in self._sources
            if source.outcome.failing
        ]
        return replace(result, findings=[*result.findings, *unread])

    @contextmanager
    def _leading_one_round(self) -> Iterator[None]:
        """Takes the schedule's lock and reads each source once. The runner stops when the block ends."""
        if not self._lock():
            raise InputError(f"Another process runs the schedule of {self._context.store.name}. Leave it to that one.")
        try:
            for source in self._sources:
                self._spawn(partial(self._read_once, source), source.name)
            for thread in self._threads:
                thread.join()
            yield
        finally:
            self.stop()

    def send_tests(self) -> ScheduleStatus:
        """Sends a test notification to each receiver, and stores nothing."""
        self._require(self._receivers, "[[notify]]")
        statuses = []
        for receiver in self._receivers:
            try:
                outcome = Outcome(
                    findings=receiver.deliver([receiver.test_notification()]), success_ms=self._context.clock()
                )
            except GpuLedgerError as error:
                outcome = Outcome(failing=True, error=str(error), failure_ms=self._context.clock(), failures=1)
            statuses.append(receiver.status(outcome))
        return ScheduleStatus(role=self._role, tasks=statuses)

    @property
    def is_ingesting(self) -> bool:
        return any(source.is_reading for source in self._sources)

    def status(self) -> ScheduleStatus:
        stored = self._stored() if self._scheduled and self._role != "running" else {}
        tasks = [task.status(stored.get(task.key, task.outcome)) for task in self._scheduled]
        own = [self._metrics_task.status(self._metrics_task.outcome)] if self._role != "stopped" else []
        return ScheduleStatus(role=self._role, tasks=[*tasks, *own])

    def metrics(self) -> bytes:
        health = {one.name: one.scraper.health() for one in self._exporters if self._role == "running"}
        targets = {name: (up, len(down)) for name, (up, down) in health.items()}
        return self._metrics_task.text + health_text(self.status(), targets, self._context.clock())

    def _require(self, tasks: Sequence[Task], section: str) -> None:
        if not tasks:
            raise InputError(f"The settings have no {section}. Add one, and name the file with --config.")

    def _stored(self) -> dict[str, Outcome]:
        with self._context.store.read() as snapshot:
            return snapshot.state.all(OUTCOMES, Outcome)

    def _lock(self) -> bool:
        """Tries to take the schedule's lock, and on success loads the tasks' last outcomes."""
        if not self._context.lease.hold():
            return False
        stored = self._stored()
        for task in self._scheduled:
            task.outcome = stored.get(task.key, Outcome())
        return True

    def _busy(self) -> list[threading.Thread]:
        return [
            thread for thread in self._threads if thread.is_alive() and not self._context.stop_signal.is_blocked(thread)
        ]

    def _unlock_when_idle(self) -> None:
        """Releases the lock once no task is at work, however long that takes, since a task may still write or send."""
        while busy := self._busy():
            busy[0].join(0.05)
        self._context.lease.release()

    def _watch_lock(self) -> None:
        """Takes the lead when the lock is free, and steps down when another process has the lock.

        While the catalog cannot be reached, a leader goes on and keeps what it scrapes, since nobody else can lead.
        """
        error_text, pause = "", _STANDBY_SECONDS
        while not self._context.stop_signal.event.wait(pause):
            try:
                if self._role != "running":
                    if self._try_to_lead():
                        log.info("Took over the schedule")
                elif not self._context.lease.hold():
                    log.warning("Another process has taken over the schedule")
                    threading.Thread(target=self._on_lost_lead, name="stepping down", daemon=True).start()
                    return
                error_text, pause = "", _STANDBY_SECONDS
            except GpuLedgerError as error:
                if self._role != "running":
                    self._context.lease.release()
                if error_text != str(error):
                    log.warning("Cannot hold the schedule: %r", str(error))
                error_text, pause = str(error), _RETRY_SECONDS

    def _try_to_lead(self) -> bool:
        if not self._lock():
            return False
        self._role = "running"
        for task in (*self._sources, *self._exports, *self._compactions):
            task.outcome = replace(task.outcome, next_ms=task.first_ms(self._context.clock()))
            self._spawn(partial(self._keep_running, task), task.name)
        for source in self._exporters:
            self._spawn(source.keep_scraping, f"scraping {source.name}")
        if self._receivers:
            self._spawn(self._keep_notifying, "notify")
        if self._actions:
            self._spawn(self._keep_acting, "actions")
        if not self._sources:
            self._caught_up.set()
        return True

    def _spawn(self, work: Callable[[], object], name: str) -> None:
        def until_stopped() -> None:
            with suppress(Stopped):
                work()

        thread = threading.Thread(target=until_stopped, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _read_once(self, source: Task) -> None:
        if isinstance(source, ScrapeTask):
            source.scrape_once()
        elif isinstance(source, WatchTask):
            source.keeps_watching = False
        source.attempt()

    def _keep_running(self, task: Task) -> None:
        if task in self._exports:
            self._caught_up.wait(task.every_ms / SECOND_MS)
        while self._sleep_until(self._due_ms(task), self._context.stop_signal.event):
            task.attempt()
            # A watch commits far too often for the metrics and notifications to follow each round.
            if task in self._sources and (task in self._yet_to_run or not isinstance(task, WatchTask)):
                self._yet_to_run.discard(task)
                if not self._yet_to_run:
                    self._caught_up.set()
                self._metrics_now.set()
                self._notify_now.set()
                self._act_now.set()
        if isinstance(task, ScrapeTask):
            task.scraper.close()
            task.attempt()
        elif isinstance(task, WatchTask):
            task.finish()

    def _due_ms(self, task: Task) -> int:
        due_ms = task.outcome.next_ms or 0
        # A round that began while the clock was ahead must not put off the next one until then.
        return min(due_ms, self._context.clock() + task.every_ms) if task in self._sources else due_ms

    def _keep_notifying(self) -> None:
        # The first message waits for the sources, so as not to rest on half the data. A source that hangs delays it by
        # one round at most.
        self._caught_up.wait(self._metrics_task.every_ms / SECOND_MS)
        self._repeat(self._notify_all, self._notify_now)

    def _keep_acting(self) -> None:
        self._caught_up.wait(self._metrics_task.every_ms / SECOND_MS)
        self._repeat(self._actions[0].attempt, self._act_now)

    def _notify_all(self) -> int:
        started_ms = self._context.clock()
        self._finder.round += 1
        with ThreadPoolExecutor(_RECEIVERS_AT_ONCE, "notify") as pool:
            list(pool.map(Receiver.attempt, self._receivers))
        return started_ms + self._metrics_task.every_ms

    def _repeat(self, work: Callable[[], int], early: threading.Event) -> None:
        """Calls `work` until the stop. `work` returns when it is due again, and setting `early` brings that forward."""
        due_ms = 0
        while self._sleep_until(due_ms, early):
            early.clear()
            self._context.stop_signal.check()
            due_ms = work()

    def _sleep_until(self, due_ms: int, early: threading.Event) -> bool:
        """Waits, and returns False if it is time to stop. Setting the clock back cannot lengthen the wait."""
        early.wait(max(0, due_ms - self._context.clock()) / SECOND_MS)
        return not self._context.stop_signal.event.is_set()


def _name_of(source: Source) -> str:
    if source.kubernetes:
        return source.name or kubernetes_source(source.context)
    return source.name or (urlsplit(source.url).netloc if source.url else "sacct" if source.sacct else "default")
