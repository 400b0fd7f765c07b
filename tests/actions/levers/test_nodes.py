"""From a fault to a drain, a refund, a repair, a test and a return, on real Slurm and a real Kubernetes control plane.

The clock is the real one. Each round is a new process as far as the ledger knows, since it starts from nothing else.
"""

import os
import shlex
import sys
import time
from decimal import Decimal
from functools import partial
from pathlib import Path

import pytest

from gpuledger import Period
from gpuledger.actions.protocols import LeverError
from gpuledger.schedule.runner import Runner
from gpuledger.sources.slurm import drains
from tests.actions.levers.lab import SOURCE, Lab
from tests.actions.levers.story import Killed
from tests.actions.stand_ins import idle
from tests.agent.node import Node
from tests.agent.stand_in import compile_library
from tests.certification.benches import toml, until
from tests.certification.kubelet import kubelet
from tests.certification.sample_logs import dcgm_json, write
from tests.scenario import H100, START, Recording, stop_clock
from tests.sources.kubernetes.site import around_now, next_second
from tests.testbed.kubernetes import program
from tests.testbed.servers import require

GPUS = 4
# At this rate, a GPU costs 1 a second.
SETTINGS = """
[[rate]]
per_gpu_hour = 3600

[[policy]]
name = "bad nodes"
when = "unhealthy"
match = {{ node = {nodes} }}
plan = "after-repair.toml"
enforce = true
"""
# It prints the report that the test has left for it, once there is one.
DIAG = 'until [ -e "$0" ]; do sleep 0.05; done; cat "$0"; rm "$0"'


class OnSlurm:
    name, nodes = "lab", ("n1", "n2", "n3")

    def __init__(self, cluster, books):
        self.cluster, self.launcher = cluster, {"kind": "slurm", "poll_seconds": 0.1}
        self._books, self._killed = books, books.folder / "killed"
        books.configure(SETTINGS.format(nodes=toml(self.nodes)) + "[[source]]\nsacct = true\n")

    def read(self):
        self._books.ledger.ingest("sacct", Period(last="10m"))

    def start_victim(self):
        script = f"until [ -e {self._killed} ]; do sleep 0.05; done; exit 1"
        self._victim = self.cluster.submit(f"-A nlp --gres=gpu:{GPUS} --nodelist=n1", script)
        self.cluster.wait("the job", lambda: self._account("State") == "RUNNING")

    def end_victim(self):
        """Returns the victim's team, and for how many seconds it ran."""
        self._killed.touch()
        self.cluster.wait("its record", lambda: self._account("State") == "FAILED")
        return "nlp", int(self._account("ElapsedRaw"))

    def submit_tenant(self):
        """Returns a function that tells whether a new job for the first node has been given it."""
        job = self.cluster.submit("-A vision --gres=gpu:1 --nodelist=n1", "sleep 600")
        return lambda: self.cluster.run(f"squeue --noheader --jobs={job} --format=%T") != "PENDING"

    def reason(self, node):
        return self.cluster.run(f"sinfo --noheader --partition=gpu --nodes={node} --format=%E").replace("none", "")

    def take_out(self, node):
        self.cluster.run(f"scontrol update node={node} state=drain reason=theirs")

    def give_back(self, node):
        self.cluster.run(f"scontrol update node={node} state=resume", check=False)

    def leftovers(self):
        return list(drains.read_reservations())

    def _account(self, column):
        return self.cluster.run(f"sacct -X -n -P -j {self._victim} --format={column}")


class OnKubernetes:
    name = "default"

    def __init__(self, lab, tests, books):
        self.lab, self.cluster, self.nodes, self._tests = lab, lab.cluster, lab.nodes, tests
        self._books = books
        options = [f"--kubeconfig={lab.cluster.folder / 'kubeconfig'}", f"--cache-dir={lab.cluster.folder / 'cache'}"]
        self.launcher = {"kind": "kubernetes", "namespace": tests, "options": options, "poll_seconds": 0.1}
        # The lever has exactly the chart's rights. The plan's kubectl has credentials of its own.
        lab.grant(books, SETTINGS.format(nodes=toml(self.nodes)).replace("plan =", "# plan =") + SOURCE)
        books.configure(SETTINGS.format(nodes=toml(self.nodes)) + SOURCE)

    def read(self):
        self._books.ledger.ingest("kubernetes")

    def start_victim(self):
        self.lab.submit("victim", "n1", GPUS)
        self.lab.start("victim")

    def end_victim(self):
        return self.lab.namespace, self.lab.finish("victim", "Failed") - self.lab.scheduled("victim")

    def submit_tenant(self):
        self.lab.submit("tenant", "n1")
        return lambda: "nodeName" in self.lab.get("tenant")["spec"]

    def reason(self, node):
        found = self.lab.read("node", node)
        case = found["metadata"].get("annotations", {}).get("gpuledger.io/case")
        return (f"gpuledger case {case}:" if case else "theirs") if found["spec"].get("unschedulable") else ""

    def take_out(self, node):
        self.cluster.kubectl("uncordon", node)
        self.cluster.kubectl("annotate", "node", node, "gpuledger.io/case-")
        self.cluster.kubectl("cordon", node)

    def give_back(self, node):
        self.cluster.kubectl("uncordon", node)

    def leftovers(self):
        return self.cluster.get("jobs", self._tests)


class Site:
    def __init__(self, books, scheduler):
        self.books, self.scheduler, self.node = books, scheduler, scheduler.nodes[0]
        self._report = books.folder / "report"
        test = {"use": "dcgm-diag", "image": "stand-in", "command": ["sh", "-c", DIAG, self._report]}
        (books.folder / "after-repair.toml").write_text(
            f"launcher = {toml(scheduler.launcher)}\ncategory = [{toml(test)}]\n"
        )

    def log_xid(self):
        """Has the real agent find XID 79 in the first node's kernel log, ingests its file, and returns the node."""
        require("gcc")
        (folder := self.books.folder / "node").mkdir()
        host = Node(compile_library(folder), folder, GPUS)
        with host.running("--node-name", self.node, "--cluster", self.scheduler.name):
            # The schedulers keep whole seconds, and the job must be seen on its cards for at least one.
            next_second()
            host.log_kernel("NVRM: Xid (PCI:0000:91:00): 79, pid=7, name=python, GPU has fallen off the bus.")
            until(lambda: host.records(record="health_fault"))
        self.books.ledger.ingest(host.file)
        return host

    def export_xids(self):
        """Gives the ledger what the exporters showed until now, which ends with XID 79 on one card of every node."""
        now, recording, cluster = int(time.time() - START.timestamp()), Recording(), self.scheduler.name
        for node in self.scheduler.nodes:
            for card in range(GPUS):
                idle(recording, f"{node}-{card}", now - 300, now + 1, None, node=node, cluster=cluster)
            labels = {"UUID": f"GPU-{node}-0", "Hostname": node, "modelName": H100, "cluster": cluster}
            recording.series("DCGM_FI_DEV_XID_ERRORS", labels, lambda at: 79 * (at == now), now - 300, now + 1)
        self.books.ingest(recording)

    def round(self):
        self.last = self.books.ledger.act(apply=True)
        return [action.step for action in self.last.actions]

    def repair(self, note="Reseated the card."):
        self.books.ledger.repair([self.node], note=note)

    def finish_test(self, lines):
        """Lets the policy's run print a report, and runs rounds until that run has ended."""
        running = self.books.ledger.certifications()[-1].id
        write(self.books.folder / "next", lines).rename(self._report)
        until(lambda: (self.round(), self._status_of(running))[1] != "running")
        return self._status_of(running)

    def _status_of(self, run_id):
        return next(run.status for run in self.books.ledger.certifications() if run.id == run_id)

    @property
    def case(self):
        return self.books.ledger.action_log().actions[0]


@pytest.fixture(params=["slurm", "kubernetes"])
def site(request, books, monkeypatch):
    # To read the scheduler's records in every round would take most of the time, so the tests say when.
    monkeypatch.setattr(Runner, "_read_once", lambda *_: None)
    if request.param == "slurm":
        scheduler = OnSlurm(cluster := request.getfixturevalue("cluster"), books)
        yield Site(books, scheduler)
        cluster.run("scontrol update node=n[1-3] state=resume comment=", check=False)
        cluster.wait("the nodes", lambda: "*" not in cluster.run("sinfo --noheader --format=%T"))
        return
    monkeypatch.setenv("PATH", f"{Path(program('kubectl')).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("KUBECONFIG", str(books.folder / "kubeconfig"))
    lab = Lab()
    for name in ("n1", "n2", "n3"):
        lab.add_node(name, GPUS)
    with kubelet(lab.cluster, tests := lab.cluster.new_namespace(), lab.nodes):
        yield Site(books, OnKubernetes(lab, tests, books))
    lab.remove()


def test_xid_79_drains_the_node_and_refunds_its_victim_and_a_repair_and_a_pass_return_it(site, books):
    scheduler, node = site.scheduler, site.node
    scheduler.start_victim()
    scheduler.read()
    site.log_xid()
    team, seconds = scheduler.end_victim()
    scheduler.read()

    assert site.round() == ["act"], site.last
    assert scheduler.reason(node).startswith(f"gpuledger case {site.case.id}:")
    assert [scheduler.reason(other) for other in scheduler.nodes[1:]] == ["", ""]
    refunds = books.ledger.proposed_credits(around_now()).rows
    assert {row.team for row in refunds} == {team}
    assert sum(row.cost for row in refunds) == Decimal(GPUS * seconds) > 0

    has_tenant = scheduler.submit_tenant()
    assert site.round() == ["wait"] and not books.ledger.certifications()
    site.repair()
    assert site.round() == ["certify"], site.last
    assert site.finish_test(dcgm_json(memory="Fail")) == "failed"
    assert scheduler.reason(node).startswith("gpuledger case") and not has_tenant()

    site.repair("Replaced the card.")
    assert site.round() == ["certify"] and not has_tenant()
    assert site.finish_test(dcgm_json()) == "passed"
    assert [action.step for action in site.last.actions] == ["certify", "lift"], site.last
    until(has_tenant)
    assert scheduler.reason(node) == "" and not scheduler.leftovers()
    steps = ["act", *["repair", "certify", "certify"] * 2, "intend_undo", "lift"]
    assert [step.step for step in site.case.steps] == ["notice", "intend", *steps]
    assert len(books.ledger.certifications()) == 2


def test_a_fault_on_every_node_trips_the_breaker_and_others_drains_and_returns_are_respected(site, books):
    scheduler, (first, second, third) = site.scheduler, site.scheduler.nodes
    scheduler.read()
    site.export_xids()
    assert site.round() == ["held_back"] * 3 and site.last.breaker_tripped_at
    assert [scheduler.reason(node) for node in scheduler.nodes] == [""] * 3

    scheduler.take_out(first)
    books.ledger.reset_breaker(reason="They are all bad.")
    assert site.round() == ["cancel", "act", "act"]
    scheduler.take_out(second)
    scheduler.give_back(third)
    site.round()
    assert site.round() == ["held_back"] * 2
    for case in books.ledger.action_log().actions:
        assert case.stage == "cancelled" or books.ledger.undo_action(case.id).stage == "undone"
    assert [scheduler.reason(node) for node in scheduler.nodes] == ["theirs", "theirs", ""]


def install_health_hook(host, cluster, request):
    """Runs the real hook once, makes it the prolog until the test ends, and returns the command of a plain check."""
    variables = (f"{name}={value}" for name, value in (host.environment | cluster.environment).items())
    command = ["env", *variables, sys.executable, "-m", "gpuledger", "health", "--node-name", "n1", *host.health_files]
    hook = shlex.join(map(str, [*command, "--slurm"]))
    cluster.run(f"{hook} check", check=False)
    prolog = cluster.folder / "prolog"
    request.addfinalizer(partial(prolog.write_text, prolog.read_text()))
    # The prolog is already in Slurm's network namespace, and needs the real scontrol.
    prolog.write_text(f"#!/bin/sh\n{hook.replace(f'{cluster.folder}/bin:', '')} prolog\n[ $? -ne 2 ]\n")
    return hook.removesuffix(" --slurm")


@pytest.mark.parametrize("site", ["slurm"], indirect=True)
def test_a_hooks_drain_is_taken_over_and_no_kill_or_undo_lets_a_tenant_in(site, books, monkeypatch, request):
    scheduler, cluster, resume = site.scheduler, site.scheduler.cluster, drains.resume
    cluster.run("scontrol update node=n1 comment='rack 7'")
    check = install_health_hook(site.log_xid(), cluster, request)
    assert scheduler.reason("n1").startswith("gpuledger health: XID 79")
    assert site.round() == ["act"] and scheduler.reason("n1").startswith("gpuledger case")
    has_tenant = scheduler.submit_tenant()
    site.repair()

    def resume_and_die(node):
        resume(node)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(drains, "resume", resume_and_die)
        site.round()
    until(lambda: (site.round(), books.ledger.certifications()[0].workflows[0].jobs[0].started)[1])
    assert drains.read_comment("n1").startswith("rack 7 gpuledger-repaired=")
    assert "XID 79" not in cluster.run(check), "The prolog has learnt of the repair, although the log keeps the XID."
    assert site.case.applied and not has_tenant()

    with pytest.raises(LeverError, match="A certification is testing node n1"):
        books.ledger.undo_action(site.case.id)
    site.round()
    assert [run.status for run in books.ledger.certifications()] == ["inconclusive"] and not scheduler.leftovers()
    stop_clock(time.time() + 121)
    assert site.round() == ["undo"]
    until(has_tenant)
