"""Starts and stops the periodic run, which is the work that the service does by itself."""

import threading
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING

from gpuledger.model.results.actions import ActionRound
from gpuledger.model.results.service import ScheduleStatus

if TYPE_CHECKING:
    from gpuledger.api import Ledger
    from gpuledger.schedule.runner import Runner


class PeriodicRun:
    """The periodic run of one ledger, for the service and the command line.

    It is not public, and can be started only once.
    """

    def __init__(self, ledger: "Ledger", apart_from_rows: int | None = None) -> None:
        """In a ledger of `apart_from_rows` usage rows or more, heavy work runs in a process of low priority."""
        self._ledger, self._settings, self._apart_from_rows = ledger, ledger._settings, apart_from_rows
        self._changing, self._is_stopped = threading.Lock(), False
        self._runner = self._new_runner()

    def _new_runner(self) -> "Runner":
        from gpuledger.schedule.context import StopSignal, TaskContext
        from gpuledger.schedule.runner import Runner

        ledger, stop_signal = self._ledger, StopSignal()
        # The tasks get a copy of the ledger, whose long calls end when the run is stopped.
        own = copy(ledger)

        def progress(task: str, finished: float) -> None:
            stop_signal.check()
            ledger._progress(task, finished)

        own._progress = progress
        folder = ledger._file.absolute().parent if ledger._file else Path()
        context = TaskContext(
            store=ledger._store,
            settings=self._settings,
            folder=folder,
            clock=ledger._clock.now_ms,
            progress=progress,
            stop_signal=stop_signal,
            questions=own,
            save_settings=own._apply_settings_once,
            lease=ledger._store.schedule_lease(),
            reread_settings=lambda: ledger._reopen()._settings,
            location=ledger._place,
            apart_from_rows=self._apart_from_rows,
        )
        return Runner(context, self._step_down)

    def _step_down(self) -> None:
        """Replaces the runner with a new one, after another process has taken the schedule's lock."""
        self._runner.stop()
        with self._changing:
            if not self._is_stopped:
                self._runner = self._new_runner()
                self._runner.start(is_first=False)

    def start(self) -> None:
        self._runner.start()

    def stop(self) -> None:
        """Commits what was scraped, and abandons any window that is not committed yet."""
        with self._changing:
            self._is_stopped = True
        self._runner.stop()

    def once(self) -> ScheduleStatus:
        """Runs each task once, in place of `start`."""
        self._ledger._apply_settings()
        self._runner.once()
        return self.status()

    def act_once(self) -> ActionRound:
        """Runs the sources and the policies once, in place of `start`."""
        self._ledger._apply_settings()
        return self._runner.act_once()

    def send_tests(self) -> ScheduleStatus:
        return self._runner.send_tests()

    @property
    def is_ingesting(self) -> bool:
        return self._runner.is_ingesting

    def status(self) -> ScheduleStatus:
        return self._runner.status()

    def metrics(self) -> bytes:
        return self._runner.metrics()
