"""A namespace and some nodes on the real control plane. The real scheduler places pods, and this plays the kubelet."""

import json
import time
from datetime import UTC, datetime, timedelta

import gpuledger
from tests.scenario import H100
from tests.testbed.kubernetes import shared_cluster

PASSWORD = "open-sesame"


def stamp(unix_seconds):
    return f"{datetime.fromtimestamp(unix_seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def seconds_in(text):
    return round(datetime.fromisoformat(text).timestamp())


def around_now():
    hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
    return gpuledger.Period(start=hour - timedelta(hours=2), end=hour + timedelta(hours=2))


def next_second():
    """Waits for the next whole second, so that nothing that is scripted takes no time, and returns it."""
    time.sleep(1.01 - time.time() % 1)
    return int(time.time())


class Site:
    def __init__(self):
        self.cluster = shared_cluster()
        self.namespace = self.cluster.new_namespace()
        self.nodes = []
        self.pods = {}
        """Each pod that was started, as the server gave it then."""
        self.cluster.until(lambda: self.cluster.get("serviceaccounts", self.namespace))

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(*arguments, "--namespace", self.namespace, **options)

    def node(self, name):
        return f"{self.namespace}-{name}"

    def add_node(self, name, gpus, labels=None):
        self.nodes.append(self.node(name))
        self.cluster.add_node(self.node(name), gpus, {"place": self.node(name), **(labels or {})})

    def offer_by_dra(self, node, cards):
        """Publishes a node's cards as NVIDIA's driver does, with a class for them and a claim for two."""
        devices = [
            {
                "name": f"gpu-{n}",
                "attributes": {"uuid": {"string": f"GPU-{self.namespace}-{n}"}, "productName": {"string": H100}},
            }
            for n in range(cards)
        ]
        pool = {"name": self.node(node), "generation": 1, "resourceSliceCount": 1}
        request = {"name": "gpus", "exactly": {"deviceClassName": self.namespace, "count": 2}}
        specs = {
            "ResourceSlice": {
                "driver": "gpu.nvidia.com",
                "nodeName": self.node(node),
                "pool": pool,
                "devices": devices,
            },
            "DeviceClass": {},
            "ResourceClaimTemplate": {"spec": {"devices": {"requests": [request]}}},
        }
        for kind, spec in specs.items():
            manifest = {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": self.namespace}}
            self.kubectl("create", "--filename=-", stdin=json.dumps(manifest | {"spec": spec}))
        return [{"name": "gpus", "resourceClaimTemplateName": self.namespace}]

    def remove(self):
        """Leaves no GPUs for the pods of other tests to be placed on."""
        # The nodes go first, since a ReplicaSet can still replace a deleted pod, which must then find no GPUs.
        self.kubectl(
            "delete", "--ignore-not-found", f"resourceslice/{self.namespace}", *(f"node/{n}" for n in self.nodes)
        )
        self.kubectl("delete", "deployments,replicasets,pods", "--all", "--force", "--grace-period=0", "--wait=false")

    def pod_spec(self, node, gpus, **more):
        container = {
            "name": "main",
            "image": "train",
            "command": ["train", f"--password={PASSWORD}"],
            "env": [{"name": "PASSWORD", "value": PASSWORD}],
            "resources": {"limits": {"nvidia.com/gpu": gpus} if gpus else {}},
        }
        return {"containers": [container], "restartPolicy": "Never", "nodeSelector": {"place": self.node(node)}} | more

    def submit(self, name, node, gpus=1, annotations=None, **spec):
        annotations = {"example.org/manifest": PASSWORD, **(annotations or {})}
        metadata = {"name": name, "namespace": self.namespace, "annotations": annotations}
        self.cluster.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": self.pod_spec(node, gpus, **spec)}
        )

    def get(self, name):
        return json.loads(self.kubectl("get", "pod", name, "--output=json").stdout)

    def start(self, *names):
        for name in names:
            self.cluster.until(lambda name=name: self.get(name)["spec"].get("nodeName"))
            self.pods[name] = self.get(name)
            self._set_container(name, "Running", {"running": {"startedAt": stamp(time.time())}})

    def scheduled(self, name):
        conditions = self.pods[name]["status"]["conditions"]
        return next(seconds_in(one["lastTransitionTime"]) for one in conditions if one["type"] == "PodScheduled")

    def finish(self, name, phase="Succeeded"):
        """Returns when the container stopped."""
        at = next_second()
        self._set_container(name, phase, {"terminated": {"exitCode": int(phase == "Failed"), "finishedAt": stamp(at)}})
        return at

    def delete_at_once(self, name):
        """Returns when the server deleted the pod."""
        next_second()
        reply = self.cluster.kubectl(
            "delete", f"--raw=/api/v1/namespaces/{self.namespace}/pods/{name}?gracePeriodSeconds=0"
        )
        return seconds_in(json.loads(reply.stdout)["metadata"]["deletionTimestamp"])

    def evict(self, name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction"
        self.cluster.kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction))

    def lose_node(self, name):
        """Returns when the node stopped being Ready."""
        at = next_second()
        lost = {"type": "Ready", "status": "Unknown", "lastTransitionTime": stamp(at)}
        self.cluster.set_status("node", self.node(name), {"conditions": [lost]})
        return at

    def held_seconds(self, books, by="workload"):
        rows = books.report(around_now(), by=by, where={"namespace": self.namespace}).rows
        return {row[by]: round(row["held_gpu_hours"] * 3600, 3) for row in rows}

    def _set_container(self, name, phase, state):
        status = {"name": "main", "image": "train", "imageID": "", "ready": False, "restartCount": 0, "state": state}
        self.cluster.set_status("pod", name, {"phase": phase, "containerStatuses": [status]}, self.namespace)
