"""One pass of the controller over all Certifications. A pass can be cut short anywhere, and is then simply repeated."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from gpuledger.certification.controller import bindings, spec, status
from gpuledger.certification.controller.bindings import Binding
from gpuledger.certification.controller.drivers import Drivers
from gpuledger.certification.controller.free_nodes import on_nodes
from gpuledger.certification.controller.objects import Manifest, Objects
from gpuledger.certification.controller.starting import MustWait, Starter
from gpuledger.certification.controller.status import Standing
from gpuledger.certification.launchers.manifests import LAUNCH_LABEL
from gpuledger.certification.plan import Plan
from gpuledger.certification.runs import Certifier
from gpuledger.core.errors import GpuLedgerError, InputError
from gpuledger.core.times import to_ms
from gpuledger.model.results.certification import Certification, Reason
from gpuledger.sources.kubernetes.client import Outdated

_log = logging.getLogger("gpuledger.controller")


@dataclass(frozen=True)
class Site:
    """Where a controller works."""

    cluster: str
    """The cluster's name in the ledger."""
    namespaces: tuple[str, ...]
    """The namespaces whose Certifications may run."""
    folder: Path
    """The folder that holds the runs' folders. Every candidate for leader must have the same."""
    make_certifier: Callable[[], Certifier]
    """Gives a certifier with the settings that are in force now."""


class Reconciler:
    def __init__(self, site: Site, objects: Objects, is_leader: Callable[[], bool]) -> None:
        certifier = site.make_certifier()
        self._site, self._objects, self._is_leader = site, objects, is_leader
        self._store, self._now_ms = certifier.store, certifier.now_ms
        self._starter = Starter(objects, self._store, site.make_certifier, site.folder)
        self._drivers = Drivers(site.make_certifier, is_leader)
        self._cluster_uid = ""
        self._workflows: dict[tuple[str, str], Manifest] = {}
        self._waits: dict[str, MustWait] = {}
        self._ended: dict[str, Certification] = {}
        """The records that will not change any more, so that each pass need not read them again."""

    def reconcile(self) -> None:
        self._cluster_uid = self._cluster_uid or self._objects.read_cluster_uid()
        # The bindings are read first. So one whose object is not listed afterwards has really been deleted.
        bound = bindings.read_bindings(self._store, self._cluster_uid)
        listed = {one["metadata"]["uid"]: one for one in self._objects.list_all("certifications")}
        workflows = self._objects.list_all("workflows")
        self._workflows = {(one["metadata"]["namespace"], one["metadata"]["name"]): one for one in workflows}
        self._ended = {run: self._ended[run] for one in bound.values() if (run := one.run or "") in self._ended}
        for binding in (binding for uid, binding in bound.items() if uid not in listed):
            with _carrying_on(binding):
                self._release(binding)
        for uid, certification in listed.items():
            if not self._is_leader():
                return
            namespace, name = certification["metadata"]["namespace"], certification["metadata"]["name"]
            binding = bound.get(uid) or Binding(uid=uid, namespace=namespace, name=name, cluster_uid=self._cluster_uid)
            with _carrying_on(binding):
                if "deletionTimestamp" in certification["metadata"]:
                    self._finalize(certification, binding)
                else:
                    self._advance(certification, binding)

    def _advance(self, certification: Manifest, binding: Binding) -> None:
        """Starts a Certification if it is due, keeps its run going, and shows where it stands."""
        if binding.decided_ms is None and "schedule" not in certification["spec"]:
            # A new or restored ledger must not make old objects test their nodes again, which may be in service by now.
            shown = certification.get("status", {})
            if shown.get("phase") in ("Succeeded", "Failed"):
                self._objects.set_finalizer(certification, False)
                return
            if "run" in shown:
                command = f"kubectl -n {binding.namespace} get jobs -l {LAUNCH_LABEL}"
                message = f"The ledger no longer has its run {shown['run']}. Delete any jobs that it left: {command}"
                binding = self._starter.refuse(binding, Reason("CannotRun", message), self._now_ms())
        try:
            plan = self._read_plan(certification)
            due_ms = self._find_due_ms(certification, binding)
        except InputError as error:
            self._reject(certification, binding, Reason("InvalidSpec", str(error)))
            return
        if due_ms is not None and due_ms <= self._now_ms():
            try:
                binding = self._start(certification, binding, plan)
            except (MustWait, GpuLedgerError) as error:
                if isinstance(error, Outdated):
                    raise
                reason = "Waiting" if isinstance(error, MustWait) else "Retrying"
                self._show(certification, binding, Standing("Pending", reason, str(error)))
                return
            due_ms = self._find_due_ms(certification, binding)
        standing = None
        if run_id := self._find_unfinished(binding.run):
            self._drivers.drive(run_id, on_nodes(plan, binding.nodes))
            if failure := self._drivers.errors.get(run_id):
                standing = Standing("InProgress", "Retrying", failure)
        self._show(certification, binding, standing, due_ms)

    def _read_plan(self, certification: Manifest) -> Plan:
        if (namespace := certification["metadata"]["namespace"]) not in self._site.namespaces:
            allowed = ", ".join(self._site.namespaces)
            raise InputError(f"Certifications do not run in the namespace {namespace}. Use one of these: {allowed}.")
        return spec.plan_of(certification, self._site.cluster, self._objects.context)

    def _find_due_ms(self, certification: Manifest, binding: Binding) -> int | None:
        """Returns when the next run is to start, or None if none is to come before the present one has ended."""
        if "schedule" not in certification["spec"]:
            return 0 if binding.decided_ms is None else None
        record = self._read_record(binding.run)
        if record and not record.ended:
            return None
        created_ms = to_ms(datetime.fromisoformat(certification["metadata"]["creationTimestamp"]))
        ended_ms = to_ms(record.ended) if record and record.ended else 0
        return spec.next_time_ms(certification, max(created_ms, ended_ms, binding.decided_ms or 0))

    def _start(self, certification: Manifest, binding: Binding, plan: Plan) -> Binding:
        wait = self._waits.pop(binding.uid, None)
        try:
            # Listing a large cluster's nodes at every pass would tell nothing new.
            if wait and self._find_unfinished(wait.run_id):
                raise MustWait(wait.run_id)
            return self._starter.start(certification, binding, plan, self._workflows)
        except MustWait as error:
            self._waits[binding.uid] = error
            raise

    def _reject(self, certification: Manifest, binding: Binding, reason: Reason) -> None:
        """Fails a Certification that is not valid. One whose run has ended keeps its result, unless it would repeat."""
        if run_id := self._find_unfinished(binding.run):
            self._cancel(run_id, binding.namespace)
            message = f"{reason.message} {self._drivers.errors.get(run_id, 'Its jobs are being stopped.')}"
            self._show(certification, binding, Standing("InProgress", "Cancelling", message))
            return
        if binding.refusal != reason and (not binding.run or "schedule" in certification["spec"]):
            binding = self._starter.refuse(binding, reason, self._now_ms())
        self._show(certification, binding)

    def _finalize(self, certification: Manifest, binding: Binding) -> None:
        if self._release(binding):
            self._objects.set_finalizer(certification, False)
        else:
            message = self._drivers.errors.get(binding.run or "", "Its jobs are being stopped.")
            self._show(certification, binding, Standing("InProgress", "Cancelling", message))

    def _release(self, binding: Binding) -> bool:
        """Cancels a deleted object's run. Once that has ended, it removes the series and returns True."""
        if run_id := self._find_unfinished(binding.run):
            self._cancel(run_id, binding.namespace)
            return False
        if binding.decided_ms is not None:
            with self._store.write() as transaction:
                bindings.forget(transaction, binding)
        return True

    def _cancel(self, run_id: str, namespace: str) -> None:
        if self._objects.is_namespace_deleted(namespace):
            self._drivers.cancel(run_id, "deleted")
        else:
            self._drivers.cancel(run_id, "allowed" if namespace in self._site.namespaces else "former")

    def _show(
        self, certification: Manifest, binding: Binding, standing: Standing | None = None, due_ms: int | None = None
    ) -> None:
        """Writes the Workflows before the Certification, so that whoever waits for its end finds them complete."""
        record, now_ms = self._read_record(binding.run), self._now_ms()
        if record and "deletionTimestamp" not in certification["metadata"]:
            # With no job to stop, the object and its namespace can be deleted even after the controller is gone.
            self._objects.set_finalizer(certification, record.status == "running")
            for own in record.workflows:
                key = binding.namespace, own.name
                wanted = {"certification": binding.name, "use": own.category, "scale": own.scale}
                workflow = self._objects.ensure_workflow(certification, own.name, wanted, self._workflows.get(key))
                self._workflows[key] = workflow
                self._objects.set_status(workflow, status.workflow_status(workflow, record.id, own, now_ms))
        standing = standing or status.standing_of(binding, record)
        shown = status.certification_status(certification, standing, binding, record, due_ms, now_ms)
        self._objects.set_status(certification, shown)

    def _find_unfinished(self, run_id: str | None) -> str | None:
        record = self._read_record(run_id)
        return record.id if record and record.status == "running" else None

    def _read_record(self, run_id: str | None) -> Certification | None:
        if not run_id:
            return None
        record = self._ended.get(run_id) or bindings.read_record(self._store, run_id)
        if record and record.ended:
            self._ended[run_id] = record
        return record


@contextmanager
def _carrying_on(binding: Binding) -> Iterator[None]:
    """Keeps one object's trouble from holding up the others."""
    try:
        yield
    except Outdated:
        _log.debug("%s/%s has changed, and is left for the next pass.", binding.namespace, binding.name)
    except GpuLedgerError as error:
        _log.warning("%s/%s will be tried again. %s", binding.namespace, binding.name, error)
    except Exception:  # noqa: BLE001 - logged
        _log.exception("%s/%s could not be handled.", binding.namespace, binding.name)
