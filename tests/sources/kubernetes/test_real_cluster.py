"""Scripted pods on the real API server and scheduler, whose truth is known to the second."""

import subprocess
import sys
import time
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest

from gpuledger.model.hardware import normalize_model_name
from tests.scenario import START, Recording
from tests.schedule.helpers import stored_bytes, until
from tests.sources.kubernetes.site import PASSWORD, around_now, next_second
from tests.testbed.servers import _free_address

WATCH = '[[source]]\nkubernetes = true\nevery = "1s"\n'
SCRAPE_SECONDS = 5


@contextmanager
def service(books):
    """Runs the service in a process of its own, from its first round on."""
    command = ["serve", f"--listen={_free_address()}", "--ledger", books.path, "--config", books.config]
    process = subprocess.Popen([sys.executable, "-m", "gpuledger", *map(str, command)])
    try:
        wait_for_round(books)
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for_round(books):
    """Waits until the ledger has all that has happened so far."""
    now = next_second()
    until(lambda: time.sleep(0.3) or any(one.end and one.end.timestamp() > now for one in books.ledger.ingests()))


def as_kube_state_metrics_saw(site, lives):
    """Each life is when a pod's containers stopped if they did, and when it was deleted."""
    recording, zero = Recording(), round(START.timestamp())
    for name, (finished, deleted) in lives.items():
        pod, start = site.pods[name], site.scheduled(name)
        own = {"namespace": site.namespace, "pod": name, "uid": pod["metadata"]["uid"]}
        placed = own | {"node": pod["spec"]["nodeName"]}
        # It scrapes at its own times, and goes on showing a pod for a moment.
        scrapes = start - zero + -start % SCRAPE_SECONDS, deleted - zero + 2, SCRAPE_SECONDS
        recording.series("kube_pod_info", placed, 1, *scrapes)
        recording.series("kube_pod_status_scheduled_time", own, start, *scrapes)
        if gpus := pod["spec"]["containers"][0]["resources"].get("requests", {}).get("nvidia.com/gpu"):
            request = placed | {"container": "main", "resource": "nvidia_com_gpu"}
            recording.series("kube_pod_container_resource_requests", request, gpus, *scrapes)
        for phase, is_over in (("Running", False), ("Succeeded", True)):
            recording.series(
                "kube_pod_status_phase",
                own | {"phase": phase},
                lambda at, end=finished or deleted + 9, is_over=is_over: int((at + zero > end + 1) == is_over),
                *scrapes,
            )
    return recording


def test_scripted_pods_give_their_truth_through_a_kill_and_beside_kube_state_metrics(site, books):
    books.configure(WATCH)
    for node, gpus in (("large", 8), ("contested", 1), ("lost", 1)):
        site.add_node(node, gpus, {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"})
    site.add_node("dra", 0)
    claims = site.offer_by_dra("dra", cards=4)
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1000}
    site.cluster.create(urgent | {"metadata": {"name": site.namespace}})
    # Each pod's GPUs, the end of its holding, and whether that end is its container's.
    truth = {}
    site.submit("earlier", "large")
    site.start("earlier")
    truth["earlier"] = 1, site.finish("earlier"), True

    with service(books) as process:
        for name, node, gpus in (
            ("whole", "large", 2),
            ("forced", "large", 1),
            ("evicted", "large", 1),
            ("no-gpu", "large", 0),
            ("preempted", "contested", 1),
            ("stranded", "lost", 1),
        ):
            site.submit(name, node, gpus)
            site.start(name)
        site.submit("claiming", "dra", 0, resourceClaims=claims)
        site.submit("fraction", "large", 0, annotations={"gpu-fraction": "0.25"})
        site.start("claiming", "fraction")
        truth["forced"] = 1, site.delete_at_once("forced"), False
        site.evict("evicted")
        truth["evicted"] = 1, site.finish("evicted", "Failed"), True
        site.delete_at_once("evicted")
        site.submit("urgent", "contested", priorityClassName=site.namespace)
        site.cluster.until(lambda: site.get("preempted")["metadata"].get("deletionTimestamp"))
        truth["preempted"] = 1, site.finish("preempted", "Failed"), True
        process.kill()

    # The server still has these changes when the service is back.
    site.delete_at_once("preempted")
    site.start("urgent")
    site.submit("unseen", "large", 4)
    site.start("unseen")
    truth["unseen"] = 4, site.delete_at_once("unseen"), False
    truth["stranded"] = 1, site.lose_node("lost"), False

    with service(books) as process:
        truth["whole"] = 2, site.finish("whole"), True
        truth["urgent"] = 1, site.finish("urgent"), True
        truth["claiming"] = 2, site.finish("claiming"), True
        truth["fraction"] = 0.25, site.finish("fraction"), True
        stranded_until = site.delete_at_once("stranded")
        wait_for_round(books)
        process.terminate()
        assert process.wait(60) == 0

    expected = {name: gpus * (end - site.scheduled(name)) for name, (gpus, end, _) in truth.items()}
    assert min(expected.values()) > 0
    assert site.held_seconds(books) == pytest.approx(expected, abs=0.002)
    assert set(map(normalize_model_name, site.held_seconds(books, "gpu_model"))) == {"nvidia-h100-80gb-hbm3"}
    assert site.held_seconds(books, "state")["Preempted"] == pytest.approx(expected["preempted"], abs=0.002)
    assert books.ledger.reconcile(around_now()).breaks == []

    stored = "".join(str(pq.read_table(file).to_pydict()) for file in books.path.rglob("*.parquet"))
    assert "whole" in stored
    assert "no-gpu" not in stored
    assert PASSWORD not in stored
    assert PASSWORD.encode() not in stored_bytes(books)

    lives = {name: (end, end + 3) if is_own else (None, end) for name, (_, end, is_own) in truth.items()}
    books.ingest(as_kube_state_metrics_saw(site, lives | {"stranded": (None, stranded_until)}))
    assert site.held_seconds(books) == pytest.approx(expected, abs=0.002)
    assert not books.ledger.verify(deep=True).findings
