"""Runs, resumes and cancels certifications, and keeps their records in the ledger.

A plan has at most one unfinished run. The process that drives it holds a lock in its folder.
"""

import fcntl
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from msgspec import Struct, structs
from platformdirs import user_data_path

from gpuledger.certification import state
from gpuledger.certification.engine import CANCELLED, Engine, EngineServices
from gpuledger.certification.evidence import store_certification
from gpuledger.certification.job_layout import Layout, launch_of, token_of
from gpuledger.certification.launchers import launcher_for
from gpuledger.certification.launchers.protocol import Launcher
from gpuledger.certification.metrics import KEPT, ReadinessCollector
from gpuledger.certification.plan import Plan
from gpuledger.certification.record import exclusions, record_of
from gpuledger.certification.selection import Selection, select
from gpuledger.core.errors import InputError, LedgerError, did_you_mean
from gpuledger.core.findings import Finding
from gpuledger.core.progress import Progress
from gpuledger.core.times import local_date, to_datetime
from gpuledger.ledger.store import Snapshot, Store, Transaction
from gpuledger.model.results.certification import STATE_KIND, Certification, DryRun, PlannedJob
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings

WITHDRAWN_KIND = "certification-withdrawn"
"""The ids of the runs that have no series any more, because their Kubernetes object was deleted."""
REFUSED_KIND = "certification-refused"
"""Records that stand in the metrics, and nowhere else, for Kubernetes objects that could not be run."""
_FOLDER_KIND = "certification-folder"
_CANCEL = "cancel"
_CANCEL_POLL_SECONDS = 0.25
_CANCEL_SECONDS = 600


class _MustWait(Exception):
    """Unwinds the engine at the point at which it would sleep. Its state is then as it is after a kill."""


class _Heading(Struct):
    """The few fields of a stored record that identify a run, so that the rest need not be decoded."""

    id: str
    name: str
    namespace: str
    cluster: str
    status: str
    started: datetime
    updated: datetime


@dataclass(frozen=True)
class Certifier:
    """Starts, resumes and cancels the runs of one ledger. `parent` is the folder that holds the runs' folders."""

    store: Store
    settings: Settings
    now_ms: Callable[[], int]
    progress: Progress
    make_launcher: Callable[[Plan], Launcher] = launcher_for

    def dry_run(self, plan: Plan, parent: Path) -> DryRun:
        selection, launcher, jobs = self.select_nodes(plan), self.make_launcher(plan), []
        for category in plan.categories:
            layout = Layout(plan, category, selection.nodes)
            for job in layout.iteration(1):
                launch = launch_of(parent / "RUN", job, token_of("", job, 1))
                command = launcher.preview_command(launch, layout.workload(job, launch, launcher))
                jobs.append(PlannedJob(workflow=category.name, name=job.name, nodes=job.nodes, command=command))
        return DryRun(
            name=plan.name,
            launcher=plan.launcher.kind,
            nodes=[node.name for node in selection.nodes],
            excluded_nodes=selection.excluded,
            jobs=jobs,
            findings=list(exclusions(selection, plan.name)),
        )

    def run(self, plan: Plan, parent: Path) -> Certification:
        """Starts a run of the plan, or resumes its unfinished one. Ctrl-C cancels the run."""
        with self.store.read() as snapshot:
            unfinished = _unfinished(snapshot, plan)
        with ExitStack() as stack:
            if unfinished:
                folder = self._folder_of(unfinished)
                if not stack.enter_context(_lock_run(folder)):
                    raise InputError(f"{unfinished} is running. Wait for it, or: gpuledger certify cancel {unfinished}")
                run = self._resume(unfinished, folder, plan)
            else:
                run, folder = self._begin(plan, self.select_nodes(plan), parent, stack)
            try:
                return self._drive(run, plan, folder)
            except KeyboardInterrupt:
                self.progress("Stopping the run's jobs", 1)
                return self._stop(folder)

    def begin(self, plan: Plan, parent: Path, note: Callable[[Transaction, str], None]) -> str:
        """Creates a run for `drive`, and returns its id. `note` is given the id in the transaction that stores it."""
        with ExitStack() as stack:
            run, _ = self._begin(plan, self.select_nodes(plan), parent, stack, note)
        return run.id

    def drive(self, run_id: str, plan: Plan) -> None:
        """Takes a run from where it is to its end. It does nothing if the run has ended, or another drives it."""
        folder = self._folder_of(run_id)
        if not state.exists(folder):
            self._give_up(run_id, folder)
            return
        with _lock_run(folder) as is_ours:
            with self.store.read() as snapshot:
                heading = snapshot.state.get(STATE_KIND, run_id, _Heading)
            if is_ours and heading and heading.status == "running":
                run = state.load(folder)
                self._drive(self._resume(run_id, folder, plan) if run.workflows[0].rounds else run, plan, folder)

    def advance(self, run_id: str, plan: Plan) -> None:
        """Like `drive`, but returns as soon as the run has to wait for its jobs. They go on meanwhile."""
        folder = self._folder_of(run_id)
        if not state.exists(folder):
            self._give_up(run_id, folder)
            return
        with _lock_run(folder) as is_ours, suppress(_MustWait):
            if is_ours:
                self._drive(_load_unchanged(run_id, folder, plan), plan, folder, may_wait=False)

    def cancel(self, name: str | None) -> Certification:
        """Cancels the run with this id or plan name, or the only unfinished one.

        It returns once the jobs have stopped.
        """
        with self.store.read() as snapshot:
            running = [one for one in snapshot.state.all(STATE_KIND, _Heading).values() if one.status == "running"]
        ids = [one.id for one in running]
        chosen = [one.id for one in running if name in (None, one.id, one.name)]
        if len(chosen) != 1:
            hint = f"{did_you_mean(name or '', ids)} Name one of {', '.join(ids)}." if ids else ""
            raise InputError(f"{'Several runs are' if chosen else 'No such run is'} unfinished.{hint}")
        folder = self._folder_of(chosen[0])
        if not state.exists(folder):
            return self._give_up(chosen[0], folder)
        (folder / _CANCEL).touch()
        for _ in range(int(_CANCEL_SECONDS / _CANCEL_POLL_SECONDS)):
            with _lock_run(folder) as is_ours:
                if is_ours:
                    return self._stop(folder)
            self.progress("Waiting for the run to stop its jobs", 0)
            time.sleep(_CANCEL_POLL_SECONDS)
        raise InputError(f"The process that drives {chosen[0]} does not answer. End it, and cancel again.")

    def select_nodes(self, plan: Plan) -> Selection:
        """Selects the plan's nodes, and raises InputError if any category cannot run on them."""
        inventory = Inventory(self.settings, plan.cluster, local_date(self.now_ms(), self.settings.zone))
        selection = select(plan.target, self.make_launcher(plan).fleet(), inventory)
        for category in plan.categories:
            Layout(plan, category, selection.nodes)
        return selection

    def _begin(
        self,
        plan: Plan,
        selection: Selection,
        parent: Path,
        stack: ExitStack,
        note: Callable[[Transaction, str], None] | None = None,
    ) -> tuple[state.Run, Path]:
        """Creates a run with its folder and its record. `stack` then holds the run's lock."""
        now_ms = self.now_ms()
        run_id = f"{plan.name}-{to_datetime(now_ms):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        run, folder = state.new_run(run_id, plan, selection, now_ms), parent / run_id
        with self.store.write() as transaction:
            if other := _unfinished(transaction, plan):
                raise InputError(f"{other} has just started. Wait for it, or: gpuledger certify cancel {other}")
            try:
                folder.mkdir(parents=True)
            except OSError as error:
                raise InputError(f"Cannot make {folder}: {error.strerror}. Give another --folder.") from None
            stack.enter_context(_lock_run(folder))
            state.save(run, folder)
            # A path inside the ledger is stored as relative, so that the ledger can be moved.
            home = self.store.folder and self.store.folder.absolute()
            stored_path = folder.relative_to(home) if home and folder.is_relative_to(home) else folder
            transaction.state.put(_FOLDER_KIND, run_id, str(stored_path))
            transaction.state.put(STATE_KIND, run_id, record_of(run, now_ms))
            if note:
                note(transaction, run_id)
        return run, folder

    def _resume(self, run_id: str, folder: Path, plan: Plan) -> state.Run:
        run = _load_unchanged(run_id, folder, plan)
        message = f"The run was interrupted, and resumed at {to_datetime(self.now_ms()):%Y-%m-%d %H:%M} UTC."
        run.findings["run_resumed"] = Finding("run_resumed", "info", plan.name, message, "No job was run twice.")
        return run

    def _stop(self, folder: Path) -> Certification:
        run = state.load(folder)
        if run.ended_ms is None:
            run.stop_reason = run.stop_reason or CANCELLED
        return self._drive(run, run.plan, folder)

    def _drive(self, run: state.Run, plan: Plan, folder: Path, may_wait: bool = True) -> Certification:
        saved: list[Certification] = []

        def save(run: state.Run) -> None:
            if run.ended_ms:
                _note_workloads(run, folder)
            state.save(run, folder)
            saved[:] = [record_of(run, run.ended_ms or self.now_ms())]
            if run.ended_ms:
                # This comes before the record says that the run is over, so that a kill in between leaves it resumable.
                store_certification(self.store, self.settings, saved[0], self.now_ms)
            with self.store.write() as transaction:
                transaction.state.put(STATE_KIND, run.id, saved[0])

        def sleep(seconds: float) -> None:
            if not may_wait:
                raise _MustWait
            until = time.monotonic() + seconds
            while (left := until - time.monotonic()) > 0 and not (folder / _CANCEL).exists():
                time.sleep(min(left, _CANCEL_POLL_SECONDS))

        services = EngineServices(save, self.now_ms, sleep, (folder / _CANCEL).exists, self.progress)
        Engine(run, plan, self.make_launcher(plan), folder, services).run()
        return saved[0]

    def _folder_of(self, run_id: str) -> Path:
        with self.store.read() as snapshot:
            return (self.store.folder or Path()).absolute() / (snapshot.state.get(_FOLDER_KIND, run_id, str) or run_id)

    def _give_up(self, run_id: str, folder: Path) -> Certification:
        """Marks a run whose state is lost as inconclusive."""
        message = f"The run's state in {folder} is gone, so its jobs could not be stopped."
        remedy = "Look for jobs named certify-*, and stop them. On Slurm, also for reservations named gpuledger-*."
        finding = Finding("run_halted", "warning", run_id, message, remedy)
        with self.store.write() as transaction:
            record = transaction.state.get(STATE_KIND, run_id, Certification)
            assert record
            findings = [*record.findings, finding]
            record = structs.replace(record, status="inconclusive", ended=record.updated, findings=findings)
            transaction.state.put(STATE_KIND, run_id, record)
        return record


def runs_folder(store: Store, given: Path | None) -> Path:
    """Returns the folder in which new runs get folders of their own."""
    home = store.folder or user_data_path("gpuledger")
    return (given.expanduser() if given else home / "certifications").absolute()


def pin_run_folders(transaction: Transaction, home: Path) -> None:
    """Makes the paths of the runs' folders absolute, for a ledger that moves out of `home` and leaves them there."""
    for run_id, folder in transaction.state.all(_FOLDER_KIND, str).items():
        transaction.state.put(_FOLDER_KIND, run_id, str(home / folder))


def records(store: Store) -> list[Certification]:
    with store.read() as snapshot:
        return sorted(snapshot.state.all(STATE_KIND, Certification).values(), key=lambda one: one.started)


def metrics_page(store: Store, now_ms: int, is_leader: bool = True) -> bytes:
    """Returns the metrics as exposition text, which is empty if there is no recent certification.

    Only the records that have series are decoded whole.
    """
    with store.read() as snapshot:
        headings = sorted(snapshot.state.all(STATE_KIND, _Heading).values(), key=lambda one: one.started)
        latest = {(one.namespace, one.name): one for one in headings}.values()
        withdrawn = set(snapshot.state.names(WITHDRAWN_KIND))
        recent = [one.id for one in latest if to_datetime(now_ms) - one.updated <= KEPT and one.id not in withdrawn]
        found = [record for run_id in recent if (record := snapshot.state.get(STATE_KIND, run_id, Certification))]
        found += snapshot.state.all(REFUSED_KIND, Certification).values()
    return ReadinessCollector(found, is_leader).page() if found else b""


def _load_unchanged(run_id: str, folder: Path, plan: Plan) -> state.Run:
    run = state.load(folder)
    if run.plan_digest != state.digest_of(plan):
        raise InputError(
            f"{run_id} is unfinished, and the plan has changed since it began. Put the plan back to resume it, "
            f"or: gpuledger certify cancel {run_id}"
        )
    return run


def _note_workloads(run: state.Run, folder: Path) -> None:
    """Adds to each job's record the names under which the ledger will know its attempts."""
    for job in (job for workflow in run.workflows for job in workflow.jobs):
        notes = (launch_of(folder, job.record, attempt.token).known_as for attempt in job.attempts)
        job.update(workloads=[note.read_text() for note in notes if note.exists()])


def _unfinished(snapshot: Snapshot, plan: Plan) -> str | None:
    headings = snapshot.state.all(STATE_KIND, _Heading).values()
    own = (one for one in headings if (one.name, one.cluster) == (plan.name, plan.cluster))
    return next((one.id for one in own if one.status == "running"), None)


@contextmanager
def _lock_run(folder: Path) -> Iterator[bool]:
    """Takes the run's lock, and yields False if another process holds it."""
    try:
        lock = (folder / "driver.lock").open("a")
    except OSError as error:
        remedy = f"Use the host that has it, restore it, or: gpuledger certify cancel {folder.name}"
        raise LedgerError(f"Cannot use the run's folder {folder}: {error.strerror}. {remedy}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True
