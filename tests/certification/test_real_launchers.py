"""One plan by local command, through a real sshd, on real Slurm and on a real Kubernetes control plane."""

import json
import os
import re
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.certification.benches import codes, until, verdicts
from tests.certification.kubelet import kubelet
from tests.certification.sshd import sshd
from tests.testbed import kubernetes, slurm

ODD = ["a b", "$(touch pwned)", "`touch pwned`;touch pwned", 'it\'s "so" \\ %j #', "$HOME $(SAID) $$", "*", "", "-n"]


@dataclass
class Site:
    nodes: list[str]
    launcher: dict
    cluster: object = None
    env: dict[str, str] = field(default_factory=dict)
    leftovers: Callable[[], list] = list

    @property
    def top(self) -> dict:
        return {"nodes": self.nodes, "launcher": self.launcher, "defaults": {"image": "stand-in"}, "deadline": "3m"}


def _kubernetes(stack: ExitStack) -> Site:
    cluster = kubernetes.shared_cluster()
    namespace, nodes = cluster.new_namespace(), [f"burn-{secrets.token_hex(2)}-{number}" for number in (1, 2, 3)]
    nodes.sort()
    for node in nodes:
        labels = {"kubernetes.io/hostname": node, "nvidia.com/gpu.product": "NVIDIA-H100", "clique": namespace}
        cluster.add_node(node, gpus=8, labels=labels)
    stack.callback(cluster.kubectl, "delete", "nodes", *nodes)
    stack.enter_context(kubelet(cluster, namespace, nodes))
    options = [f"--kubeconfig={cluster.folder / 'kubeconfig'}", f"--cache-dir={cluster.folder / 'cache'}"]
    launcher = {"kind": "kubernetes", "namespace": namespace, "options": options, "poll_seconds": 0.3}
    env = {"PATH": f"{Path(kubernetes.program('kubectl')).parent}:{os.environ['PATH']}"}
    return Site(nodes, launcher, cluster, env, lambda: cluster.get("jobs,services,secrets", namespace))


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Each is started when it is first asked for."""
    nodes, started = list(slurm.NODES), {}

    def start(kind: str) -> Site:
        if kind == "ssh":
            return Site(nodes, {"kind": kind, "options": stack.enter_context(sshd(tmp_path_factory.mktemp("sshd")))})
        if kind == "slurm":
            cluster = stack.enter_context(slurm.slurm())
            launcher = {"kind": kind, "poll_seconds": 0.2}
            return Site(nodes, launcher, cluster, cluster.environment, lambda: cluster.run("squeue -h").splitlines())
        return _kubernetes(stack) if kind == "kubernetes" else Site(nodes, {"kind": kind})

    with ExitStack() as stack:
        yield lambda kind: started.get(kind) or started.setdefault(kind, start(kind))


@pytest.fixture(params=["local", "ssh", "slurm", "kubernetes"])
def site(request, sites, monkeypatch):
    site = sites(request.param)
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    return site


def on(*kinds: str):
    return pytest.mark.parametrize("site", kinds, indirect=True)


def test_a_killed_run_resumes_without_repeating_a_job_and_finds_the_faulty_node(bench, site):
    one, bad, three = site.nodes
    plan = bench.plan(bench.burn("each", scale="node"), bench.burn("find", scale="diagnose"), **site.top)
    hold = bench.hold("find", one)
    process = bench.start(plan)
    until(lambda: process.poll() is not None or f"find {one} {bad} {three}" in bench.calls)
    assert process.poll() is None, process.communicate()
    process.kill()
    process.wait()
    assert bench.ledger.certifications()[0].status == "running"
    assert bench.is_waiting()
    bench.plant(bad)
    hold.unlink()

    record = bench.ledger.certify(plan)

    assert verdicts(record) == {one: "passed", bad: "failed", three: "passed"}
    assert codes(record.nodes[1]) == ["isolated", "workload_failed"]
    assert [workflow.status for workflow in record.workflows] == ["passed", "failed"]
    jobs = [(workflow.name, job) for workflow in record.workflows for job in workflow.jobs]
    assert sorted(bench.calls) == sorted(" ".join((test, *job.nodes)) for test, job in jobs)
    screening = record.workflows[1].jobs[0]
    assert screening.exit_code == 3 and f"{bad} is broken" in screening.log_tail
    assert screening.log_tail.count(f"testing {one}") == 1
    assert bench.ledger.certifications() == [record]
    assert not site.leftovers()
    known_as = {"slurm": r"\d+", "kubernetes": rf"{site.launcher.get('namespace')}/certify-\w+-1"}
    for _, job in jobs:
        assert re.fullmatch(known_as.get(site.launcher["kind"], ""), " ".join(job.workloads))
    assert {event.node: event.kind for event in bench.ledger.node_history()} == verdicts(record)


def test_cancelling_a_killed_run_stops_its_jobs(bench, site):
    bench.hold("long", site.nodes[0])
    process = bench.start(bench.plan(bench.burn("long"), bench.burn("never"), **site.top))
    until(lambda: bench.calls)
    process.kill()
    process.wait()
    assert bench.is_waiting()

    record = bench.ledger.cancel_certification()

    assert not bench.is_waiting() and not site.leftovers()
    assert record.status == "inconclusive" and set(verdicts(record).values()) == {"inconclusive"}
    assert len(bench.calls) == 1


def test_values_arrive_as_they_were_written_and_a_missing_program_fails_no_node(bench, site, monkeypatch):
    monkeypatch.chdir(bench.folder)
    program = bench.program("echo args", '#!/bin/sh\nto=$1; shift; printf "%s\\n" "$@" "$SAID" >"$to"\n')
    values = {f"v{number}": value for number, value in enumerate(ODD) if value}
    command = [program, bench.folder / "arguments", *(f"{{v{n}}}" if value else "" for n, value in enumerate(ODD))]
    echo = {"use": "command", "command": command, "values": values, "env": {"SAID": ODD[1] + ODD[4]}}
    plan = bench.plan(echo, {"use": "command", "command": ["no-such-program"]}, **site.top | {"nodes": site.nodes[:1]})

    record = bench.ledger.certify(plan, folder=bench.folder / "odd %j $(folder) 'name")

    assert (bench.folder / "arguments").read_text().splitlines() == [*ODD, ODD[1] + ODD[4]]
    assert not list(bench.folder.rglob("pwned"))
    assert [workflow.status for workflow in record.workflows] == ["passed", "inconclusive"]
    assert record.nodes[0].verdict == "inconclusive"


@on("local", "ssh")
def test_odd_node_names_stay_arguments(bench, site, monkeypatch):
    monkeypatch.chdir(bench.folder)
    nodes = ["0", "a b", "n$(touch pwned)", "n'1", 'n"2;touch pwned']
    program = bench.program("names", '#!/bin/sh\nprintf "%s\\n" "$@"\n')
    record = bench.run({"use": "command", "command": [program, "{nodes}"]}, **site.top | {"nodes": nodes})
    assert Path(record.workflows[0].jobs[0].log).read_text().splitlines() == sorted(nodes)
    assert not list(bench.folder.rglob("pwned"))


@on("ssh", "slurm", "kubernetes")
def test_ranks_start_on_every_node(bench, site):
    record = bench.run(bench.burn("all", ranks="node"), **site.top)
    assert record.status == "passed" and len(bench.calls) == 3


@on("ssh")
def test_a_node_that_ssh_cannot_enter_is_inconclusive(bench, site):
    launcher = site.launcher | {"options": [*site.launcher["options"], "-o", "PubkeyAuthentication=no"]}
    record = bench.run(bench.burn("a"), nodes="n1", launcher=launcher)
    assert (record.nodes[0].verdict, codes(record.nodes[0])) == ("inconclusive", ["launcher_error"])
    assert not bench.calls


@on("slurm")
def test_slurm_starts_a_rank_for_each_gpu_and_queue_time_is_no_time_out(bench, site):
    site.cluster.submit("--exclusive --nodelist=n1", "sleep 4")
    record = bench.run(bench.burn("mpi", ranks="gpu", timeout="3s"), **site.top | {"nodes": "n[1-2]"})
    job = record.workflows[0].jobs[0]
    assert record.status == "passed" and (job.gpu_model, job.gpus, len(bench.calls)) == ("h100", 8, 8)
    assert (job.started - job.submitted).total_seconds() > 3
    assert record.nodes[0].under_test[0].start == job.started


@on("slurm")
def test_what_sbatch_refuses_fails_no_node(bench, site):
    record = bench.run(bench.burn("a"), **site.top | {"launcher": site.launcher | {"options": ["--partition=none"]}})
    assert set(verdicts(record).values()) == {"inconclusive"}
    assert "invalid partition" in record.nodes[0].reasons[0].message.lower()


@on("slurm", "kubernetes")
def test_a_node_taken_out_during_its_test_fails_alone_and_is_left_out_of_the_next_run(bench, site):
    first, second, third = site.nodes
    is_slurm = site.launcher["kind"] == "slurm"

    def take_out(out: bool) -> None:
        if is_slurm:
            site.cluster.run(f"scontrol update node={second} state={'drain reason=Xid79' if out else 'resume'}")
        else:
            site.cluster.kubectl("cordon" if out else "uncordon", second)

    target = {"labels": {"partition/gpu": "true"} if is_slurm else {"clique": site.launcher["namespace"]}}
    plan = bench.plan(bench.burn("long"), **site.top | {"nodes": None}, target=target)
    hold, process = bench.hold("long", first), bench.start(plan, "--format", "json")
    # One rank may run while another is still in the queue, where a node that is taken out fails nobody.
    until(lambda: bench.calls and bench.has_started())
    take_out(True)
    try:
        hold.unlink()
        record = json.loads(process.communicate(timeout=90)[0])
        preview = bench.ledger.preview_certification(plan)
    finally:
        take_out(False)
    assert process.returncode == 1
    assert [node["verdict"] for node in record["nodes"]] == ["passed", "failed", "passed"]
    assert preview.nodes == [first, third]
    assert preview.excluded_nodes == {second: "it is drained (Xid79)" if is_slurm else "it is cordoned"}


@on("slurm")
def test_only_a_node_that_gpuledger_drained_is_tested_and_tenants_stay_off_it(bench, site):
    cluster, ours = site.cluster, "gpuledger case 1: it's 'bad', a=b"
    cluster.run(f'scontrol update node=n1 state=drain reason="{ours}"')
    cluster.run("scontrol update node=n2 state=drain reason=theirs")
    cluster.run("scontrol create reservation=tenants nodes=n1 users=root starttime=now duration=60")
    ran = bench.folder / "tenant ran"
    tenants = [cluster.submit(f"--nodelist=n1 {own}", f"touch '{ran}'") for own in ("", "--reservation=tenants")]
    plan = bench.plan(bench.burn("a"), bench.burn("b"), **site.top | {"nodes": "n[1-2]"}, target={"cordoned": True})
    try:
        record = bench.ledger.certify(plan)
        reasons = cluster.run("sinfo --noheader --Node --partition=gpu --format=%N,%T,%E").splitlines()
        reservations = re.findall(r"ReservationName=(\S+)", cluster.run("scontrol show reservation"))
    finally:
        cluster.run(f"scancel {' '.join(tenants)}")
        cluster.run("scontrol delete reservation=tenants")
        cluster.run("scontrol update node=n[1-2] state=resume", check=False)
    assert (verdicts(record), record.status) == ({"n1": "passed"}, "inconclusive")
    assert record.excluded_nodes == {"n2": "it is drained (theirs)"} and bench.calls == ["a n1", "b n1"]
    assert reasons[:2] == [f"n1,drained,{ours}", "n2,drained,theirs"]
    assert reservations == ["tenants"] and not ran.exists()
