"""Drives and cancels runs, each in a thread of its own, for as long as this controller leads.

A thread that fails is started again at a later pass. The lock in a run's folder keeps a new leader from driving the
run until the old one has let go.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from gpuledger.certification.launchers import launcher_for
from gpuledger.certification.launchers.kubernetes import Kubernetes
from gpuledger.certification.launchers.manifests import LAUNCH_LABEL
from gpuledger.certification.launchers.protocol import Launch, Launcher, LauncherError, Observation, StillRunning
from gpuledger.certification.plan import Plan
from gpuledger.certification.runs import Certifier
from gpuledger.core.errors import GpuLedgerError, InputError

_log = logging.getLogger("gpuledger.controller")


class _LostLead(Exception):
    """Ends the engine's loop between two polls, and leaves the jobs to the next leader."""


class _InDeletedNamespace(Kubernetes):
    """Kubernetes removes the Jobs of a deleted namespace itself, and with them our right to ask about them."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.launcher, plan.health.conditions, plan.target.cordoned)

    def observe(self, launches: Sequence[Launch]) -> list[Observation]:
        return [Observation("lost", cause="Its namespace was deleted.") for _ in launches]

    def stop(self, launches: Sequence[Launch]) -> None:
        """There is nothing left to stop."""


class _InFormerNamespace(Kubernetes):
    """The chart takes away our rights in a namespace that leaves its list. A run there must end all the same."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.launcher, plan.health.conditions, plan.target.cordoned)

    def stop(self, launches: Sequence[Launch]) -> None:
        try:
            super().stop(launches)
        except LauncherError:
            command = f"kubectl -n {self._settings.namespace} delete jobs,services,secrets -l {LAUNCH_LABEL}"
            raise StillRunning(f"The controller may no longer stop the run's jobs. Stop them with: {command}") from None


NamespaceState = Literal["allowed", "former", "deleted"]
_LAUNCHERS: dict[NamespaceState, Callable[[Plan], Launcher]] = {
    "allowed": launcher_for,
    "former": _InFormerNamespace,
    "deleted": _InDeletedNamespace,
}


class Drivers:
    def __init__(self, make_certifier: Callable[[], Certifier], is_leader: Callable[[], bool]) -> None:
        self._make_certifier, self._is_leader = make_certifier, is_leader
        self._threads: dict[str, threading.Thread] = {}
        self.errors: dict[str, str] = {}
        """What last went wrong with each run, until it is under way again."""

    def drive(self, run_id: str, plan: Plan) -> None:
        """Makes sure that a thread drives the run."""

        def drive_or_cancel(certifier: Certifier) -> None:
            try:
                certifier.drive(run_id, plan)
            except InputError as error:
                # An upgrade can change the catalog under a run, and a run of two plans would prove nothing.
                _log.warning("%s cannot go on, and is cancelled. %s", run_id, error)
                certifier.cancel(run_id)

        self._start("drive", run_id, drive_or_cancel)

    def cancel(self, run_id: str, namespace: NamespaceState) -> None:
        """Makes sure that a thread stops the run's jobs, and ends the run."""
        make_launcher = _LAUNCHERS[namespace]
        self._start("cancel", run_id, lambda certifier: replace(certifier, make_launcher=make_launcher).cancel(run_id))

    def _start(self, action: str, run_id: str, work: Callable[[Certifier], object]) -> None:
        def check_lead(_task: str, _finished: float) -> None:
            if not self._is_leader():
                raise _LostLead
            if action == "drive":
                self.errors.pop(run_id, None)

        def attempt() -> None:
            try:
                work(replace(self._make_certifier(), progress=check_lead))
            except _LostLead:
                _log.info("Left %s to the next leader.", run_id)
            except GpuLedgerError as error:
                if self.errors.get(run_id) != str(error):
                    _log.warning("Could not %s %s, and will try again. %s", action, run_id, error)
                self.errors[run_id] = str(error)

        self._threads = {name: thread for name, thread in self._threads.items() if thread.is_alive()}
        if (name := f"{action} {run_id}") not in self._threads:
            self._threads[name] = threading.Thread(target=attempt, name=name, daemon=True)
            self._threads[name].start()
