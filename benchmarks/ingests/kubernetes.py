"""Lists and watches a large cluster on a real API server. A quarter of its pods have a GPU."""

import base64
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path

import httpx
import msgspec
import psutil

from benchmarks.fleets.datasets import FULL_NODES
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import CACHE
from benchmarks.harness.commands import GPULEDGER, fresh_ledger
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.progress import say
from benchmarks.harness.table import Row, at_most, megabytes, ratio, seconds
from gpuledger import Ledger, Period
from gpuledger.core.clock import DEFAULT_CLOCK
from gpuledger.model.evidence import Kind
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.client import ApiServer
from gpuledger.sources.kubernetes.feed import Feed
from gpuledger.sources.kubernetes.pods import PODS
from tests.testbed.kubernetes import Cluster, kubernetes
from tests.testbed.servers import _free_address

TITLE = "the pods of a real API server"
_FULL_PODS = 20_000
_PODS_A_NODE = 32
_ROUNDS = 4
# This runs the watcher in a process of its own, with no ledger, and prints its peak memory.
_WATCH = """
import sys, threading, time, psutil
from gpuledger.core.clock import DEFAULT_CLOCK
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.client import ApiServer
from gpuledger.sources.kubernetes.watcher import Watcher

watcher, peak_bytes, rounds = Watcher(ApiServer(None, sys.argv[1]), Settings(), DEFAULT_CLOCK.now_ms, {}), 0, 0
watcher.start(1, threading.Event())
while rounds < 20:
    time.sleep(0.5)
    rounds += not watcher.is_starting
    watcher.collect()
    peak_bytes = max(peak_bytes, psutil.Process().memory_info().rss)
    watcher.release()
print(peak_bytes)
"""


class _Token(msgspec.Struct):
    next_page: str = msgspec.field(default="", name="continue")


class _Envelope(msgspec.Struct):
    metadata: _Token


def measure(bench: Bench) -> list[Row]:
    nodes = max(1, _FULL_PODS * bench.datasets["ingest"].spec.nodes // FULL_NODES // _PODS_A_NODE)
    pods = nodes * _PODS_A_NODE
    started = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=2)
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder, kubernetes(Path(folder), api_server_only=True) as cluster:
        say(f"Storing {pods:,} pods")
        _store(cluster, _objects(nodes, f"{started:%Y-%m-%dT%H:%M:%SZ}"))
        server = ApiServer(None, cluster.folder / "kubeconfig")
        # The first list also fills the server's caches.
        _discard(server)
        discarded, listed = bench.interleaved({"fetch": lambda: _discard(server), "list": lambda: _list(server, pods)})
        watcher_bytes = int(subprocess.check_output([sys.executable, "-c", _WATCH, cluster.folder / "kubeconfig"]))
        with fresh_ledger() as ledger:
            peak_bytes, cpu_seconds = _serve(cluster, ledger)
            held = ledger.report(Period(start=started, end=started + timedelta(hours=1))).totals["held_gpu_hours"]
    if held != pods // 4:
        raise BenchmarkError(f"The pods held {pods // 4} GPU-hours in their first hour, and the ledger has {held}.")
    return [
        Row(f"List {pods:,} pods, {pods // 4:,} of them with GPUs", seconds(listed)),
        Row("Fetch and discard the same pages", seconds(discarded)),
        at_most("List / fetch", ratio(listed, discarded), 2),
        Row("Peak memory of the watcher", megabytes([watcher_bytes]), "under 300 MB", watcher_bytes < 300e6),
        Row("Peak memory of the whole service, which also meters and serves", megabytes([peak_bytes])),
        Row("CPU time of each later round", seconds([cpu_seconds])),
    ]


def _discard(server: ApiServer) -> float:
    started, token = time.perf_counter(), ""
    while True:
        with server.get("/api/v1/pods", {"limit": 500, "continue": token}) as reply:
            # The token is at the start of a page, so the rest need not even be scanned.
            head = reply.data.partition(b',"items":')[0] + b"}"
        if not (token := msgspec.json.decode(head, type=_Envelope).metadata.next_page):
            return time.perf_counter() - started


def _list(server: ApiServer, pods: int) -> float:
    started, feed = time.perf_counter(), Feed(server, PODS, Settings(), DEFAULT_CLOCK.now_ms)
    feed.advance(0)
    elapsed = time.perf_counter() - started
    if (kept := sum(subject.kind == Kind.POD for subject in feed.take().facts)) != pods // 4:
        raise BenchmarkError(f"{kept} of {pods} pods were kept. {feed.trouble or ''}")
    return elapsed


def _serve(cluster: Cluster, ledger: Ledger) -> tuple[int, float]:
    """Returns the service's peak memory over its first rounds, and the CPU time of a round after the first."""
    config = cluster.folder / "settings.toml"
    config.write_text('[[source]]\nkubernetes = true\nkubeconfig = "kubeconfig"\nevery = "10s"')
    command = [GPULEDGER, "serve", f"--listen={_free_address()}", "--ledger", ledger.path, "--config", config]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GPULEDGER_")}
    peak_bytes, cpu_at_round = 0, {}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as service:
        try:
            process, deadline = psutil.Process(service.pid), time.monotonic() + 600
            while len(cpu_at_round) <= _ROUNDS:
                if service.poll() is not None or time.monotonic() > deadline:
                    raise BenchmarkError("The service did not finish its rounds.")
                peak_bytes = max(peak_bytes, process.memory_info().rss)
                if ingests := ledger.ingests():
                    cpu_at_round.setdefault(ingests[-1].end, sum(process.cpu_times()[:2]))
                time.sleep(0.1)
        finally:
            service.terminate()
    _, second, *_, last = cpu_at_round.values()
    return peak_bytes, (last - second) / (_ROUNDS - 1)


def _store(cluster: Cluster, objects: Iterator[tuple[str, dict]]) -> None:
    """Writes straight to etcd, which is far quicker than the API and lets a pod have its status from the start."""
    with httpx.Client(trust_env=False, timeout=120) as client:
        while batch := list(islice(objects, 100)):
            puts = [{"requestPut": {"key": _encode(key), "value": _encode(json.dumps(one))}} for key, one in batch]
            client.post(f"http://{cluster.etcd}/v3/kv/txn", json={"success": puts}).raise_for_status()


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _objects(nodes: int, started: str) -> Iterator[tuple[str, dict]]:
    for number in range(nodes):
        metadata = {"name": f"node-{number}", "uid": str(uuid.UUID(int=number)), "creationTimestamp": started}
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": started}
        status = {"capacity": {"nvidia.com/gpu": "8"}, "conditions": [ready]}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
        yield f"/registry/minions/node-{number}", node
    for number in range(nodes * _PODS_A_NODE):
        pod = _pod(number, started)
        yield f"/registry/pods/{pod['metadata']['namespace']}/{pod['metadata']['name']}", pod


def _pod(number: int, started: str) -> dict:
    """Returns a running pod with the usual labels, environment, mounts and conditions."""
    name, variables = f"work-{number // 8}-{number % 8}", [f"VARIABLE_{index}" for index in range(12)]
    units = {"cpu": "4", "memory": "16Gi"} | ({"nvidia.com/gpu": "1"} if number % 4 == 0 else {})
    container = {
        "name": "main",
        "image": "example.org/train:1.0",
        "command": ["python", "train.py", f"--run={name}"],
        "env": [{"name": variable, "value": f"{variable.lower()}-of-{name}"} for variable in variables],
        "resources": {"requests": units, "limits": units},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    written = {"f:spec": {"f:containers": {"f:env": {f'k:{{"name":"{one}"}}': {"f:value": {}} for one in variables}}}}
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": f"work-{number // 8}", "uid": "job", "controller": True}
    metadata = {
        "name": name,
        "namespace": f"team-{number // 8 % 50}",
        "uid": str(uuid.UUID(int=2**64 + number)),
        "creationTimestamp": started,
        "labels": {
            "app": "work",
            "team": "nlp",
            "job-name": owner["name"],
            "batch.kubernetes.io/job-name": owner["name"],
        },
        "annotations": {"prometheus.io/scrape": "true", "example.org/run": name},
        "ownerReferences": [owner],
        "managedFields": [
            {"manager": manager, "operation": "Update", "time": started, "fieldsType": "FieldsV1", "fieldsV1": written}
            for manager in ("kube-controller-manager", "kubelet")
        ],
    }
    spec = {"nodeName": f"node-{number // _PODS_A_NODE}", "containers": [container], "volumes": [{"name": "data"}]}
    kinds = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    status = {
        "phase": "Running",
        "startTime": started,
        "conditions": [{"type": kind, "status": "True", "lastTransitionTime": started} for kind in kinds],
        "containerStatuses": [{"name": "main", "ready": True, "state": {"running": {"startedAt": started}}}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}
