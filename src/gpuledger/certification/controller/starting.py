"""Decides what becomes of a Certification that is due: it starts, waits, is skipped, or is refused."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec import structs

from gpuledger.certification.controller import bindings
from gpuledger.certification.controller.bindings import Binding, RunSummary
from gpuledger.certification.controller.free_nodes import choose_free_nodes, on_nodes
from gpuledger.certification.controller.objects import CERTIFICATION_LABEL, Manifest, Objects
from gpuledger.certification.controller.spec import in_words_of_a_spec
from gpuledger.certification.launchers.manifests import is_tolerated
from gpuledger.certification.plan import Plan
from gpuledger.certification.runs import Certifier
from gpuledger.core.errors import InputError
from gpuledger.core.times import rfc3339
from gpuledger.ledger.store import Store, Transaction
from gpuledger.model.results.certification import Reason

Workflows = Mapping[tuple[str, str], Manifest]
"""The cluster's Workflows, by their namespace and name."""
_log = logging.getLogger("gpuledger.controller")


class MustWait(Exception):
    """Another run has the same name, or some of the nodes. Two tests that each got half of them would never start."""

    def __init__(self, run_id: str) -> None:
        super().__init__(f"It waits for the run {run_id} to end.")
        self.run_id = run_id


class Starter:
    def __init__(self, objects: Objects, store: Store, make_certifier: Callable[[], Certifier], folder: Path) -> None:
        self._objects, self._store, self._make_certifier, self._folder = objects, store, make_certifier, folder

    def start(self, certification: Manifest, binding: Binding, plan: Plan, workflows: Workflows) -> Binding:
        """Begins a run, or stores why there is none, and returns the new binding. It may raise `MustWait`."""
        certifier, runs = self._make_certifier(), bindings.read_runs(self._store, plan.cluster)
        now_ms = certifier.now_ms()
        try:
            _check_workflow_names(plan, workflows)
            if "schedule" in certification["spec"]:
                nodes, left_out = self._choose_nodes(certifier, plan, runs)
                if not nodes:
                    skipped = f"At {rfc3339(now_ms)}, too few of its nodes were free."
                    return self._save(structs.replace(binding, decided_ms=now_ms, skipped=skipped))
                plan, started = on_nodes(plan, nodes), structs.replace(binding, nodes=nodes, left_out=left_out)
            else:
                nodes, started = [node.name for node in certifier.select_nodes(plan).nodes], binding
            _wait_for_others(plan, set(nodes), runs)
            self._objects.set_finalizer(certification, True)
            return self._begin(certifier, plan, structs.replace(started, decided_ms=now_ms, refusal=None, skipped=None))
        except InputError as error:
            return self.refuse(binding, Reason("CannotRun", in_words_of_a_spec(str(error))), now_ms)

    def refuse(self, binding: Binding, reason: Reason, now_ms: int) -> Binding:
        _log.warning("%s/%s cannot run. %s", binding.namespace, binding.name, reason.message)
        return self._save(structs.replace(binding, decided_ms=now_ms, refusal=reason, skipped=None))

    def _choose_nodes(
        self, certifier: Certifier, plan: Plan, runs: list[RunSummary]
    ) -> tuple[list[str], dict[str, str]]:
        """Returns a schedule's nodes, which are none if too few are free, and why the others are left out."""
        whole = certifier.select_nodes(structs.replace(plan, target=structs.replace(plan.target, max_nodes=None)))
        # A test would queue for a tainted node until its deadline, and the node would come first again in each run.
        taken = {
            node: f"it has the taint {taint['key']}, which launcher.pod.tolerations lacks"
            for node, taints in self._objects.read_taints().items()
            for taint in taints
            if not is_tolerated(taint, plan.launcher, plan.target.cordoned)
        }
        taken |= dict.fromkeys(self._objects.find_occupied_nodes(certifier.settings), "a pod holds a GPU on it")
        nodes, left_out = choose_free_nodes([node.name for node in whole.nodes], taken, runs, plan.target.max_nodes)
        if nodes and len(nodes) != plan.target.max_nodes:
            try:
                certifier.select_nodes(on_nodes(plan, nodes))
            except InputError:
                # The whole target would do, so what is lacking is free nodes, as for fault isolation.
                nodes = []
        return nodes, whole.excluded | left_out

    def _begin(self, certifier: Certifier, plan: Plan, binding: Binding) -> Binding:
        def bind(transaction: Transaction, run_id: str) -> None:
            bindings.save(transaction, structs.replace(binding, run=run_id))

        run_id = certifier.begin(plan, self._folder, bind)
        _log.info("Began %s for %s/%s.", run_id, binding.namespace, binding.name)
        return structs.replace(binding, run=run_id)

    def _save(self, binding: Binding) -> Binding:
        with self._store.write() as transaction:
            bindings.save(transaction, binding)
        return binding


def _wait_for_others(plan: Plan, nodes: set[str], runs: list[RunSummary]) -> None:
    for run in runs:
        if run.status == "running" and (run.name == plan.name or any(node.name in nodes for node in run.nodes)):
            raise MustWait(run.id)


def _check_workflow_names(plan: Plan, workflows: Workflows) -> None:
    """The Certifications `a` and `a-b` would both name a Workflow `a-b-c`, for their categories `b-c` and `c`."""
    for category in plan.categories:
        found = workflows.get((plan.namespace, category.name))
        if found and found["metadata"].get("labels", {}).get(CERTIFICATION_LABEL) != plan.name:
            raise InputError(f"The Workflow {category.name} exists, and is another's. Give the category another name.")
