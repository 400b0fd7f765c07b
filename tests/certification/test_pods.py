import json
import os
import subprocess

import pytest

from gpuledger.certification.launchers import kubernetes, manifests
from gpuledger.certification.launchers.kubernetes import Kubernetes
from gpuledger.certification.launchers.protocol import Launch, Workload
from gpuledger.certification.plan import Launching


def run_first_pod(folder, nodes):
    """What it prints, where DNS knows a name only when it is asked the second time."""
    getent = folder / "getent"
    getent.write_text('#!/bin/sh\necho "$2" >>asked; [ -e known ] && exit 0; : >known; exit 2\n')
    getent.chmod(0o755)
    launch, settings = Launch("job", folder, nodes), Launching(kind="kubernetes")
    leader = Kubernetes(settings, (), False).leader(launch)
    workload = Workload(["echo", f"{leader}:29500"], "node", 8, {}, "image", 60)
    [container] = manifests.objects(launch, workload, settings, False)[-1]["spec"]["template"]["spec"]["containers"]
    command = [word.replace("$$", "$") for word in container["command"]]
    env = {"PATH": f"{folder}:{os.environ['PATH']}"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("toleration", "effect", "expected"),
    [
        ({"key": "other", "operator": "Exists"}, "NoSchedule", False),
        ({"key": "other", "operator": "Exists"}, "PreferNoSchedule", True),
        ({"operator": "Exists"}, "NoExecute", True),
        ({"key": "team", "value": "vision"}, "NoSchedule", True),
        ({"key": "team", "value": "nlp"}, "NoSchedule", False),
        ({"key": "team", "operator": "Exists", "effect": "NoSchedule"}, "NoExecute", False),
    ],
)
def test_a_taint_is_tolerated_as_the_scheduler_would_have_it(toleration, effect, expected):
    settings = Launching(kind="kubernetes", pod={"tolerations": [toleration]})
    assert manifests.is_tolerated({"key": "team", "value": "vision", "effect": effect}, settings, False) == expected
    assert manifests.is_tolerated({"key": "nvidia.com/gpu", "effect": effect}, settings, False)


def test_a_lone_pod_is_its_own_leader_without_dns(tmp_path):
    assert run_first_pod(tmp_path, ["n1"]) == "localhost:29500\n"
    assert not (tmp_path / "asked").exists()


def test_pods_wait_until_the_leader_has_a_name(tmp_path):
    assert run_first_pod(tmp_path, ["n1", "n2"]) == "job-0.job:29500\n"
    assert (tmp_path / "asked").read_text().split() == ["job-0.job", "job-0.job"]


@pytest.mark.parametrize(("ranks", "state"), [("once", "exited"), ("node", "lost")])
def test_a_failure_before_the_other_pods_start_counts_unless_the_test_needed_them(tmp_path, monkeypatch, ranks, state):
    launch, settings = Launch("job", tmp_path, ["n1", "n2"]), Launching(kind="kubernetes")
    job = manifests.objects(launch, Workload(["false"], ranks, 8, {}, "image", 60), settings, False)[-1]
    job["metadata"]["namespace"] = "burn-in"
    queued = {"kind": "Pod", "metadata": job["metadata"], "spec": job["spec"]["template"]["spec"]}
    ended = {"exitCode": 3, "startedAt": "2026-03-01T12:00:00Z", "finishedAt": "2026-03-01T12:00:01Z"}
    failed = queued | {"status": {"containerStatuses": [{"name": "test", "state": {"terminated": ended}}]}}
    listed = json.dumps({"items": [job, failed, queued]}).encode()
    monkeypatch.setattr(kubernetes, "run_client", lambda command, _: listed if "get" in command else b"")

    [seen] = Kubernetes(settings, (), False).observe([launch])

    assert (seen.state, seen.exit_code) == (state, 3 if state == "exited" else None)
    assert launch.known_as.read_text() == "burn-in/job", "A start that was cut short still tells the ledger its Job."


@pytest.mark.parametrize(("status", "said"), [({}, ""), ({"ready": 0}, "kubectl -n burn-in describe job job")])
def test_a_job_whose_pods_are_refused_says_where_to_look(tmp_path, monkeypatch, status, said):
    launch, settings = Launch("job", tmp_path, ["n1"]), Launching(kind="kubernetes")
    job = manifests.objects(launch, Workload(["true"], "node", 8, {}, "image", 60), settings, False)[-1]
    job["metadata"]["namespace"] = "burn-in"
    monkeypatch.setattr(kubernetes, "run_client", lambda *_: json.dumps({"items": [job | {"status": status}]}).encode())

    [seen] = Kubernetes(settings, (), False).observe([launch])

    assert (seen.state, seen.cause.rpartition("See: ")[2]) == ("queued", said)
