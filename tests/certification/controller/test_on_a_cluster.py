"""Certification objects on a real control plane, with the real controller and service, and a real Prometheus."""

import time
from contextlib import ExitStack

import pytest

from gpuledger.certification.controller.election import Election
from gpuledger.sources.kubernetes.client import ApiServer
from tests.certification import programs
from tests.certification.benches import until, verdicts
from tests.certification.controller.installation import Installation, until_logged
from tests.testbed.servers import require

TRUE = {"use": "command", "command": ["true"]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        site = Installation(tmp_path_factory.mktemp("installation"), stack)
        site.leader, log = site.start_controller()
        until_logged(log, "Leading as")
        yield site


def true_conditions(status):
    return {one["type"]: one["message"] for one in status["conditions"] if one["status"] == "True"}


def test_a_bad_node_is_named_although_the_leader_is_killed_and_the_queries_count_right(site, bench):
    (first, bad, third), folder = site.nodes, bench.folder
    standby, standby_log = site.start_controller()
    prometheus = site.start_scraping()

    def answer(query, label):
        reply = prometheus.client.get(f"{prometheus.url}/api/v1/query", params={"query": query}).raise_for_status()
        return {one["metric"].get(label): float(one["value"][1]) for one in reply.json()["data"]["result"]}

    bench.plant(bad)
    hold = bench.hold("second", first)
    nccl = {"use": "command", "name": "nccl", "scale": "node", "log": "nccl", "ncclTest": "all_reduce"}
    nccl["command"] = [bench.program("nccl", programs.NCCL), folder, "{nodes}"]
    target = {"labels": {"clique": site.namespace}, "topologyKey": "clique"}
    site.apply("rack", nccl, bench.burn("second", scale="node"), target=target)
    until(lambda: len(bench.calls) == 3)
    train = {"use": "command", "name": "train", "log": "training", "profile": "megatron-training"}
    train["command"] = [bench.program("train", programs.TRAIN), folder, "finish"]
    site.apply("later", train, target={"nodes": [first, third]})
    site.apply("wrong", {"use": "nccl-all-reduec"})
    assert not true_conditions(site.wait_for("later", "Waiting"))
    assert list(true_conditions(site.wait_for("rack", "Running"))) == ["InProgress"]
    until(lambda: answer('nvcre_certification_status{status="in_progress"} == 1', "certification") == {"rack": 1})
    until_logged(standby_log, "Standing by")

    site.leader.kill()
    site.leader = standby
    hold.unlink()

    status = site.wait_for("rack", "NodesFailed")
    assert list(true_conditions(status)) == ["Failed"] and f"{bad} failed" in true_conditions(status)["Failed"]
    assert [(one["name"], one["reason"]) for one in status["failedNodes"]] == [(bad, "BelowThreshold")]
    assert list(true_conditions(site.wait_for("later", "Passed"))) == ["Succeeded"]
    assert sorted(bench.calls) == [*(f"second {node}" for node in site.nodes), "train"]
    assert f"{bad}: " in true_conditions(status)["Failed"]
    assert not any(one["metadata"].get("finalizers") for one in site.cluster.get("certifications", site.namespace))
    record, _ = site.ledger.certifications()
    assert record.id == status["run"] and "run_resumed" in [finding.code for finding in record.findings]
    assert verdicts(record) == {first: "passed", bad: "failed", third: "passed"}
    assert [event.node for event in site.ledger.node_history() if event.kind == "failed"] == [bad]

    workflows = {one["metadata"]["name"]: one["status"] for one in site.cluster.get("workflows", site.namespace)}
    bandwidths = [(job["nodes"], job["busBandwidthGBps"]) for job in workflows["rack-nccl"]["jobs"]]
    assert bandwidths == [(bad, 40), (first, 400), (third, 400)]
    assert 0 < workflows["later-train"]["goodputRatio"] <= 1
    rows = [line.split()[:-1] for line in site.kubectl("get", "certifications,workflows").stdout.splitlines()]
    assert ["certification.gpuledger.io/rack", "Failed", "NodesFailed", "3", "2", bad] in rows
    assert ["workflow.gpuledger.io/rack-nccl", "Failed", "3", "2", "40", bad] in rows

    until(lambda: answer('nvcre_certification_status{status="succeeded"} == 1', "certification"))
    for query, label, expected in [
        ('nvcre_certification_status{status="failed"} == 1', "certification", {"rack": 1, "wrong": 1}),
        ("sum by (namespace, status) (nvcre_certification_status == 1)", "status", {"failed": 2, "succeeded": 1}),
        ('nvcre_workflow_status{status="failed"} == 1', "workflow", {"rack-nccl": 1, "rack-second": 1}),
        ('count(nvcre_job_status{status="failed"} == 1) by (namespace)', "namespace", {site.namespace: 2}),
        ("sum by (namespace, status) (nvcre_job_status == 1)", "status", {"failed": 2, "succeeded": 5}),
        ('count(nvcre_goodput_ratio{job="later-train-job"})', "", {None: 1}),
        ("avg(nvcre_goodput_avg_tflops_per_gpu) by (namespace)", "namespace", {site.namespace: 500}),
        ("avg(nvcre_nccl_algbw_gbs) by (nccl_test)", "nccl_test", {"all_reduce": (2 * (195 + 200) + 15 + 20) / 6}),
        (
            "sum(nvcre_topology_validated_nodes) by (namespace, workflow)",
            "workflow",
            {"rack-nccl": 2, "rack-second": 2},
        ),
    ]:
        assert answer(query, label) == expected, query

    site.kubectl("delete", "certifications", "--all")
    until(lambda: not answer('count({__name__=~"nvcre_.*"})', ""))
    assert answer("up", "job") == {"gpuledger": 1} and len(site.ledger.certifications()) == 2


def test_however_it_is_deleted_its_run_ends_and_leaves_no_job_and_no_series(site, bench):
    require("ssh-keygen")
    first, second, third = site.nodes
    bench.hold("long", first)
    # These pods can never be placed, so they need no MPI and no kubelet.
    queued = {"launcher": {"pod": {"nodeSelector": {"no": "node"}}}, "target": {"nodes": [second, third]}}
    site.apply("forced", bench.burn("long"), bench.burn("never"), target={"nodes": [first]})
    site.apply("mpi", {"use": "nccl-all-reduce"}, **queued)
    until(lambda: bench.calls and len(site.cluster.get("jobs,services,secrets", site.namespace)) == 4)

    site.kubectl("delete", "certification", "mpi")
    assert [one["kind"] for one in site.cluster.get("jobs,services,secrets", site.namespace)] == ["Job"]
    site.apply("doomed", TRUE, namespace=site.spare, **queued)
    site.kubectl("patch", "certification", "forced", "--type=merge", "-p", '{"metadata":{"finalizers":null}}')
    site.kubectl("delete", "certification", "forced")
    until(lambda: site.cluster.get("jobs", site.spare))
    # A namespace's roles can go before its Certifications do.
    site.kubectl("delete", "rolebindings", "--all", namespace=site.spare)
    site.cluster.kubectl("delete", "namespace", site.spare, "--wait=false")
    until(lambda: not site.cluster.get("certifications", site.spare) and not site.ledger._readiness_metrics())

    ended = {one.name: one.status for one in site.ledger.certifications()[-3:]}
    assert ended == dict.fromkeys(("forced", "mpi", "doomed"), "inconclusive")
    assert not bench.is_waiting() and len(bench.calls) == 1 and not site.cluster.get("jobs", site.namespace)


def test_a_schedule_takes_the_free_nodes_in_turn(site, bench):
    first, busy, third = site.nodes
    container = {"name": "train", "image": "stand-in", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    metadata = {"name": "tenant", "namespace": site.cluster.new_namespace()}
    site.cluster.until(lambda: site.cluster.get("serviceaccounts", metadata["namespace"]))
    pod = {"nodeName": busy, "containers": [container]}
    site.cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})
    target = {"labels": {"clique": site.namespace}, "maxNodes": 1}
    site.cluster.add_node(
        tainted := f"{first}-tainted", 8, {"nvidia.com/gpu.product": "NVIDIA-H100", **target["labels"]}
    )
    site.cluster.kubectl("taint", "node", tainted, "team=vision:NoSchedule")
    site.apply("often", bench.burn("turn"), schedule="* * * * * *", target=target)
    site.apply("crowded", TRUE, schedule="* * * * * *", target={"nodes": [busy]})
    site.apply("yearly", TRUE, schedule="0 0 1 1 *", timeZone="Asia/Tokyo")

    until(lambda: len(bench.calls) >= 3)

    statuses = {one["metadata"]["name"]: one["status"] for one in site.cluster.get("certifications", site.namespace)}
    site.kubectl("delete", "certifications", "--all")
    site.kubectl("delete", "pod", "tenant", "--force", namespace=metadata["namespace"])
    site.cluster.kubectl("delete", "node", tainted)
    assert "the taint team" in statuses["often"]["excludedNodes"][tainted]
    assert bench.calls[:3] == [f"turn {node}" for node in (first, third, first)]
    assert statuses["often"]["excludedNodes"][busy] == "a pod holds a GPU on it"
    assert "too few of its nodes were free" in statuses["crowded"]["lastSkip"] and "run" not in statuses["crowded"]
    assert statuses["yearly"]["nextRunTime"].endswith("-12-31T15:00:00Z") and not true_conditions(statuses["yearly"])


def test_an_invalid_certification_is_refused_or_fails_with_the_reason(site):
    for said, name, category, spec in [
        ("Unsupported value", "a", TRUE | {"scale": "huge"}, {}),
        ("spec.health.command", "a", TRUE, {"health": {"command": ["true", "{node}"]}}),
        ("timeZone needs a schedule", "a", TRUE, {"timeZone": "UTC"}),
        ("35", "a" * 36, TRUE, {}),
    ]:
        assert said in site.apply(name, category, check=False, **spec).stderr
    site.apply("elsewhere", TRUE, namespace=site.home)
    site.apply("nobody", TRUE | {"values": {"a": 1}, "command": ["{a}"]}, target={"gpuModel": "B200"})
    site.apply("never", TRUE, schedule="0 0 31 2 *")
    for name, namespace, reason, said in [
        ("elsewhere", site.home, "InvalidSpec", f"Use one of these: {site.namespace}"),
        ("nobody", "", "CannotRun", "Check nodes, labels and gpuModel"),
        ("never", "", "InvalidSpec", "schedule '0 0 31 2 *' cannot be used"),
    ]:
        assert said in true_conditions(site.wait_for(name, reason, namespace))["Failed"]
    changed = site.apply(
        "nobody", TRUE | {"values": {"a": 2}, "command": ["{a}"]}, target={"gpuModel": "B200"}, check=False
    )
    assert "cannot be changed" in changed.stderr


def restart(site, *flags, **options):
    site.leader.terminate()
    site.leader.wait(60)
    site.leader, log = site.start_controller(*flags, **options)
    until_logged(log, "Leading as")


def test_a_new_ledger_repeats_no_test_and_a_run_ends_when_its_namespace_leaves_the_list(site, bench):
    first, second, _ = site.nodes
    site.apply("done", bench.burn("once"), target={"nodes": [first]})
    site.apply("begun", TRUE, target={"nodes": [second]}, launcher={"pod": {"nodeSelector": {"no": "node"}}})
    before = site.wait_for("done", "Passed")
    assert "node affinity/selector" in true_conditions(site.wait_for("begun", "Queued"))["InProgress"]

    restart(site, f"--ledger={bench.folder / 'new-ledger'}")

    assert "no longer has its run" in true_conditions(site.wait_for("begun", "CannotRun"))["Failed"]
    assert site.wait_for("done", "Passed") == before and bench.calls == [f"once {first}"]

    # The first ledger still has that run. An upgrade of the chart would take the roles away too.
    site.kubectl("delete", "rolebindings", "--all")
    restart(site, without=site.namespace)
    assert any("delete jobs,services,secrets" in one for one in site.wait_for("begun", "Inconclusive")["warnings"])
    site.kubectl("delete", "certifications", "--all")


def test_a_leader_stops_before_its_lease_can_be_taken_and_resigning_frees_it(site, monkeypatch):
    server, now = ApiServer(None, site.cluster.folder / "kubeconfig"), time.monotonic()
    one, other = (Election(server, site.namespace, 60) for _ in range(2))

    def leaders_at(seconds, *candidates):
        monkeypatch.setattr("gpuledger.certification.controller.election.monotonic", lambda: now + seconds)
        for candidate in candidates:
            candidate.campaign()
        return [one.is_leader(), other.is_leader()]

    assert leaders_at(0, one, other) == [True, False]
    assert leaders_at(59, other) == [False, False]
    assert leaders_at(61, other, one) == [False, True]
    other.resign()
    assert leaders_at(62, one) == [True, False]
    server.close()


def test_sigterm_frees_the_lease(site):
    site.leader.terminate()
    assert site.leader.wait(60) == 0
    (lease,) = site.cluster.get("leases", site.home)
    assert not lease["spec"]["holderIdentity"]
