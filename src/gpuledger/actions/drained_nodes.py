"""Follows the nodes that a policy has taken out of service: what others do to them, their repairs, and their tests.

A certification takes hours, so a round only starts it or looks at it once. All else is in the ledger and in the run's
folder, from which any later round goes on.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuledger.actions import notices
from gpuledger.actions.protocols import LeverError, NodeLever
from gpuledger.actions.pulling import Levers
from gpuledger.actions.records import swap, swap_in, with_step
from gpuledger.actions.recovery import Recovery, policy_of, recovery_of
from gpuledger.analysis.reliability.health import read_health
from gpuledger.core.errors import GpuLedgerError, InputError
from gpuledger.core.progress import quietly
from gpuledger.core.times import to_ms
from gpuledger.ledger.store import Store, Transaction
from gpuledger.model.cases import NODE, Case
from gpuledger.model.results.actions import ActionStep
from gpuledger.model.results.certification import STATE_KIND, Certification
from gpuledger.model.results.faults import NodeHealth
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.access import path_in

if TYPE_CHECKING:
    from gpuledger.certification.plan import Plan
    from gpuledger.certification.runs import Certifier

# The record names whoever asked for a step, and a scheduler does not say who changed a node.
_UNKNOWN_PERSON = "somebody else"
_Steps = Iterator[tuple[Case, ActionStep]]


class DrainedNodes:
    def __init__(
        self, store: Store, settings: Settings, levers: Levers, clock: Callable[[], int], folder: Path
    ) -> None:
        self._store, self._settings, self._levers, self._clock, self._folder = store, settings, levers, clock, folder
        self._health: dict[tuple[str, str], NodeHealth] | None = None

    @staticmethod
    def must_follow(case: Case) -> bool:
        return case.subject.kind == NODE and (case.stage == "applied" or case.certifying is not None)

    def follow(self, case: Case) -> _Steps:
        """Takes the steps that are due for one node, and yields its case after each. Any failure is a LeverError."""
        try:
            yield from self._take_steps(case)
        except GpuLedgerError as error:
            raise LeverError(str(error)) from None

    def _take_steps(self, case: Case) -> _Steps:
        lever = self._levers.lever_of(case)
        assert isinstance(lever, NodeLever)
        if case.stage == "applied" and (hold := lever.find_hold(case)) != "ours":
            # A node that was returned is left alone over these faults. One that was taken over is judged afresh.
            before = swap(self._store, case, replace(case, is_over=True)) if hold == "theirs" else case
            case = self._levers.undo(before, "It was changed outside gpuledger.", _UNKNOWN_PERSON)
            yield case, "undo"
        policy = policy_of(case, self._settings)
        if case.stage != "applied" or not policy:
            if case.certifying:
                yield self._cancel_test(case), "certify"
            return
        if not case.certifying:
            recovery = self._find_recovery(case)
            # Without this, the node's own prolog would refuse the test, or the next job, over the old fault.
            # The repair's time comes first, since that of a pass would also hide an XID from the end of the test.
            if sound_ms := (recovery.repair and to_ms(recovery.repair.at)) or recovery.passed_ms:
                lever.note_repair(case, sound_ms)
            if (repair := recovery.repair) and to_ms(repair.at) != case.repaired_ms:
                noted = with_step(case, self._clock(), "repair", f"It was repaired: {repair.note}", repair.by or "")
                case = swap(self._store, case, replace(noted, repaired_ms=to_ms(repair.at), certifications=0))
            if not recovery.needs_test:
                return
            before, case = case, self._begin_test(case)
            if case != before:
                yield case, "certify"
        if case.certifying and (ended := self._advance_test(case)):
            yield ended, "certify"

    def _begin_test(self, case: Case) -> Case:
        """Creates a run. The case names it in the same transaction, so no kill or second process can make two."""
        from gpuledger.certification.runs import runs_folder
        from gpuledger.certification.selection import NoUsableNode

        stored: list[Case] = []

        def note(transaction: Transaction, run_id: str) -> None:
            begun = with_step(case, self._clock(), "certify", f"Started the certification {run_id}.")
            begun = replace(begun, certifying=run_id, certifications=case.certifications + 1)
            stored.append(swap_in(transaction, case, begun))

        given = self._settings.actions.certification_folder
        parent = runs_folder(self._store, path_in(self._folder, given) if given else None)
        try:
            self._certifier.begin(self._plan_for(case), parent, note)
        except NoUsableNode as error:
            # A repair is often recorded while the node still boots, so this is no failure, and is noted only once.
            detail = f"The test waits until the node can run it: {error.why}."
            if case.steps[-1].detail == detail:
                return case
            return swap(self._store, case, with_step(case, self._clock(), "certify", detail))
        return stored[0]

    def _advance_test(self, case: Case) -> Case | None:
        """Looks at a case's run once, and returns the case if the run has ended."""
        assert case.certifying
        if self._read_run(case.certifying).status == "running":
            self._certifier.advance(case.certifying, self._plan_for(case))
        if (run := self._read_run(case.certifying)).status == "running":
            return None
        outcome = "was inconclusive" if run.status == "inconclusive" else run.status
        causes = dict.fromkeys(reason.message for node in run.nodes for reason in node.reasons)
        detail = " ".join([f"The certification {run.id} {outcome}.", *causes])
        ended = with_step(case, self._clock(), "certify", detail, certifying=None)
        # The run's verdict is not among what was read before.
        self._health = None
        recovery = self._find_recovery(ended)
        if not (recovery.passed_ms or recovery.needs_test):
            notice = notices.write_test_notice(case, run.id, f"{detail} {recovery.detail}")
            ended = replace(ended, untold=(*case.untold, notice))
        return swap(self._store, case, ended)

    def _cancel_test(self, case: Case) -> Case:
        assert case.certifying
        if self._read_run(case.certifying).status == "running":
            self._certifier.cancel(case.certifying)
        detail = f"Ended the certification {case.certifying}, which the policy no longer waits for."
        return swap(self._store, case, with_step(case, self._clock(), "certify", detail, certifying=None))

    def _plan_for(self, case: Case) -> "Plan":
        """Returns the policy's plan with the case's node as its target."""
        from gpuledger.certification.plan_file import read_plan

        assert case.change
        policy = policy_of(case, self._settings)
        if not policy or not policy.plan:
            raise InputError(f"The policy now has no plan. End its run: gpuledger certify cancel {case.certifying}")
        plan = read_plan(path := path_in(self._folder, policy.plan))
        if plan.launcher.kind == "local":
            raise InputError(f"{path} would test this host in place of the node. Give its [launcher] another kind.")
        nodes, has_scheduler = [case.change.data["name"]], plan.launcher.kind != "ssh"
        target = replace(plan.target, nodes=nodes, labels={}, max_nodes=None, cordoned=has_scheduler)
        # A plan has one unfinished run at a time, so each node's has a name of its own.
        return replace(plan, name=f"{plan.name[:50]}-{case.id}", cluster=case.subject.cluster, target=target)

    def _read_run(self, run_id: str) -> Certification:
        with self._store.read() as snapshot:
            run = snapshot.state.get(STATE_KIND, run_id, Certification)
        assert run, "A run is stored in the same transaction as the case that names it."
        return run

    def _find_recovery(self, case: Case) -> Recovery:
        if self._health is None:
            with self._store.read() as snapshot:
                nodes = read_health(snapshot, self._settings, self._clock()).nodes
            self._health = {(one.cluster, one.node): one for one in nodes}
        return recovery_of(case, self._health.get((case.subject.cluster, case.subject.name)), self._settings)

    @cached_property
    def _certifier(self) -> "Certifier":
        # Certification is slow to import, and most rounds have no use for it.
        from gpuledger.certification.runs import Certifier

        return Certifier(self._store, self._settings, self._clock, quietly)
