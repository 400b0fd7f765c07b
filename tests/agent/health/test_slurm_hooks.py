"""The script that `slurm-hooks --health` writes, as the three hooks of real Slurm."""

import shlex
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import gpuledger
from gpuledger.model.health import with_repair_mark
from tests.agent.node import Node
from tests.testbed.slurm import NODES, slurm

XID_79 = "NVRM: Xid (PCI:0000:91:00): 79, pid=1, name=python, GPU has fallen off the bus."
REASON = "gpuledger health: XID 79 (fallen off the bus) on 0000:91:00"


def write_script(path, *lines):
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)


def verdicts_on(node, status):
    """How many of the node's hooks have ended with this status."""
    return (node.folder / "out").read_text().count(f"{status}: ")


@pytest.fixture(scope="module")
def site(library, tmp_path_factory):
    """The nodes share one file system, so a wrapper gives each its own stand-in driver and files."""
    folder = tmp_path_factory.mktemp("site")
    *_, script = gpuledger.write_slurm_hooks(folder, health=True)
    # The periodic check runs only on a node that asks for it, so that it cannot get ahead of a prolog.
    write_script(
        folder / "periodic",
        f"cd {folder}/$SLURMD_NODENAME && rm wanted || exit 0",
        "./hook",
        "touch checked",
    )
    # With a shorter interval, Slurm never gets to the ping that a resumed node needs before it takes jobs.
    with slurm(f"HealthCheckProgram={folder}/periodic\nHealthCheckInterval=3\n") as cluster:
        nodes = {}
        for name in NODES:
            (folder / name).mkdir()
            node = nodes[name] = Node(library, folder / name)
            (node.folder / "out").touch()
            variables = node.driver.environment | {"SLURM_CONF": cluster.environment["SLURM_CONF"]}
            words = ["env", *(f"{key}={value}" for key, value in variables.items()), script, *node.health_files]
            write_script(node.folder / "hook", f"exec {shlex.join(map(str, words))} >>{node.folder}/out 2>&1")
        for hook in ("prolog", "epilog"):
            write_script(cluster.folder / hook, f"exec {folder}/$SLURMD_NODENAME/hook")

        def state_of(name):
            state, reason = cluster.run(f"sinfo --noheader --partition=gpu --nodes={name} --format=%t|%E").split("|")
            # The star marks a node that has not answered a ping since it was resumed.
            return state.rstrip("*"), reason

        def check_periodically(name):
            (folder / name / "checked").unlink(missing_ok=True)
            (folder / name / "wanted").touch()
            cluster.wait("the HealthCheckProgram", (folder / name / "checked").exists)
            return state_of(name)

        yield SimpleNamespace(cluster=cluster, nodes=nodes, state_of=state_of, check_periodically=check_periodically)


def test_a_warning_drains_nothing_and_the_epilog_drains_the_node_that_a_job_saw_fail(site):
    node, cluster = site.nodes["n1"], site.cluster
    node.cards[0].celsius = 90
    cluster.submit("-w n1 --gres=gpu:1", f"touch {node.folder}/ran")
    cluster.wait(
        "the prolog and the epilog", lambda: verdicts_on(node, "WARNING") == 2 and not cluster.run("squeue -h")
    )
    assert ((node.folder / "ran").exists(), site.state_of("n1")[1]) == (True, "none")

    cluster.submit("-w n1 --gres=gpu:1", f"echo '[999999999.0] {XID_79}' >>{node.kernel_log}")
    cluster.wait("the drain", lambda: site.state_of("n1")[0] == "drain")
    assert site.state_of("n1") == ("drain", REASON)


def test_the_prolog_keeps_a_job_off_a_faulty_node_until_slurm_tells_of_its_repair(site):
    node, cluster = site.nodes["n2"], site.cluster
    node.log_kernel(XID_79)
    job = cluster.submit("-w n2 --gres=gpu:1", f"touch {node.folder}/ran")
    cluster.wait("the requeue", lambda: "held" in cluster.run(f"squeue -h -j {job} -t PD -o %r").lower())
    cluster.wait("the drain", lambda: site.state_of("n2")[0] == "drain")
    assert (site.state_of("n2")[1], (node.folder / "ran").exists()) == (REASON, False)
    cluster.run(f"scancel {job}")

    comment = with_repair_mark("ticket 12", time.time_ns() // 10**6)
    cluster.run(f"scontrol update NodeName=n2 Comment='{comment}' State=RESUME")
    cluster.submit("-w n2 --gres=gpu:1", f"touch {node.folder}/ran")
    cluster.wait("the prolog and the epilog", lambda: verdicts_on(node, "OK") >= 2 and not cluster.run("squeue -h"))
    assert ((node.folder / "ran").exists(), site.state_of("n2")[1]) == (True, "none")


def test_the_periodic_check_drains_and_resumes_only_its_own_node(site):
    node, cluster = site.nodes["n3"], site.cluster

    def check_now():
        """Runs the same check without waiting for Slurm's timer."""
        command = [sys.executable, "-m", "gpuledger", "health", "--slurm=check", "--node-name=n3", *node.health_files]
        subprocess.run(command, env=node.environment | cluster.environment, check=True, capture_output=True)
        return site.state_of("n3")

    ours = ("drain", "gpuledger health: Uncorrected ECC errors on 0000:92:00")
    node.cards[1].uncorrected = 1
    assert site.check_periodically("n3") == ours
    node.cards[1].uncorrected = 0
    assert check_now() == ours
    node.health_config.write_text("resume = true")
    node.driver.state.no_driver = 1
    assert check_now() == ours
    node.driver.state.no_driver = 0
    assert check_now() == ("idle", "none")

    cluster.run("scontrol update NodeName=n3 State=DRAIN Reason=firmware")
    for errors in (1, 0):
        node.cards[1].uncorrected = errors
        assert check_now() == ("drain", "firmware")


def test_without_slurms_help_a_hook_fails_so_that_slurm_drains_the_node(node, command):
    (node.folder / "bin").mkdir()
    write_script(node.folder / "bin/scontrol", "echo Unable to contact slurm controller >&2", "exit 1")
    node.log_kernel(XID_79)
    done = command("--slurm", "epilog", PATH=str(node.folder / "bin"))
    assert (done.returncode, done.stderr) == (2, "scontrol failed: Unable to contact slurm controller\n")


def test_a_missing_gpuledger_drains_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", str(tmp_path / "gone away/python"))
    *_, script = gpuledger.write_slurm_hooks(tmp_path, health=True)
    done = subprocess.run([script], env={"SLURM_SCRIPT_CONTEXT": "prolog_slurmd"}, capture_output=True, text=True)
    assert (done.returncode, "gone away/python" in done.stderr) == (0, True)
