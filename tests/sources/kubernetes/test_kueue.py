"""Kueue's objects as facts, from manifests and from the real API server with the real definitions."""

import time

import pytest

from tests.scenario import HOUR, START
from tests.sources.kubernetes.kueue import GPU, PASSWORD, WORKLOADS, Workload, pod_set, queue_objects
from tests.sources.kubernetes.manifests import details_of, facts_of
from tests.sources.kubernetes.site import around_now, next_second, seconds_in


def facts(workload, name):
    return details_of(WORKLOADS, workload.now).get(("b/job-1", name))


def asking(**resources):
    return {"resources": {"requests": resources}}


@pytest.mark.parametrize(
    ("spec", "gpus"),
    [
        ({}, "2.0"),
        ({"initContainers": [asking(**{GPU: "3"})]}, "3.0"),
        ({"initContainers": [asking(**{GPU: "1"}) | {"restartPolicy": "Always"}]}, "3.0"),
        ({"containers": [asking(**{"nvidia.com/mig-1g.10gb": 7})]}, "1.0"),
        ({"containers": [asking(**{GPU: 1, "nvidia.com/gpumem": 4000})]}, None),
        ({"resourceClaims": [{"name": "cards", "resourceClaimTemplateName": "two-cards"}]}, None),
        ({"resourceClaims": [{"name": "rdma", "resourceClaimTemplateName": "fast"}]}, "2.0"),
    ],
)
def test_a_template_is_sized_as_its_pod_would_be(spec, gpus):
    (found,) = facts(Workload(0, pod_set("launcher", gpus=0), pod_set("worker", **spec)), "pod_set")
    assert (found["name"], found.get("gpus")) == ("worker", gpus)


def test_a_workload_without_gpus_is_not_kept():
    assert facts_of(WORKLOADS, Workload(0, pod_set(gpus=0)).now) == []


def test_no_command_environment_or_other_annotation_is_kept():
    found = facts_of(WORKLOADS, Workload(0).admit(HOUR).now)
    assert found
    assert PASSWORD not in repr(found)


def test_a_workload_in_a_queue_that_does_not_exist_is_not_waiting_for_gpus():
    workload = Workload(0)
    workload.status["conditions"][0]["reason"] = "Inadmissible"
    assert (bool(facts(workload, "held")), facts(workload, "waiting")) == (True, None)


@pytest.fixture
def kueue_installed(site, field_data):
    site.cluster.add_scheduler_definitions(field_data, "kueue.*")
    yield
    kinds = "workloads", "localqueues", "clusterqueues", "resourceflavors"
    site.cluster.kubectl("delete", "customresourcedefinitions", *(f"{kind}.kueue.x-k8s.io" for kind in kinds))


def test_on_the_real_server(site, books, kueue_installed):
    """A PyTorchJob waits, is admitted, is preempted and waits again. Its queue and namespace are its own."""
    site.add_node("n1", 2)
    name, zero = site.namespace, round(START.timestamp())
    workload = Workload(0, pod_set(count=3, labels={"project": "llm"}), namespace=name)
    # No PyTorchJob exists. The Workload is left alone only if its owner is of a group that no test ever installs.
    workload.now["metadata"]["ownerReferences"][0]["apiVersion"] = "example.org/v1"
    site.cluster.create(*queue_objects(name, name), workload.now)
    created = seconds_in(site.cluster.get("workloads.kueue.x-k8s.io", name)[0]["metadata"]["creationTimestamp"])

    def read():
        site.cluster.set_status("workloads.kueue.x-k8s.io", "job-1", {"admission": None} | workload.status, name)
        books.ledger.ingest("kubernetes")
        by = "queue,owner,label:project,gpu_model"
        (row,) = books.ledger.queue(around_now(), by=by, where={"namespace": name}).rows
        return row

    waiting = read()
    assert [waiting[key] for key in ("queue", "owner", "label:project", "waiting")] == [name, "PyTorchJob/ft", "llm", 3]
    admitted = next_second()
    workload.admit(admitted - zero, name)
    started = read()
    assert [started[key] for key in ("started", "waiting", "wait_max_seconds")] == [3, 0, admitted - created]
    (use,) = (one for one in books.ledger.capacity(around_now()).queues if one.queue == name)
    assert (use.quota_gpus, use.limit_gpus, use.peak_used_gpus, use.cohort) == (2, 6, 6, "all")
    evicted = next_second()
    workload.evict(evicted - zero)
    again = read()
    assert (again["started"], again["waiting"]) == (3, 3)
    assert 0 < again["longest_waiting_seconds"] <= time.time() - evicted
