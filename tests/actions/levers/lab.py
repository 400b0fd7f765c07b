"""A namespace on the real control plane, in which gpuledger has exactly the rights that the chart gives it."""

import json
import os
import secrets
from pathlib import Path

import msgspec
import pytest

from gpuledger.actions.protocols import Actionable
from gpuledger.model.cases import Case, Change, Member, Subject
from tests.deploy.test_chart import CHART, values_file
from tests.sources.kubernetes.site import Site
from tests.testbed.kubernetes import helm_alone, shared_cluster

SOURCE = '[[source]]\nkubernetes = true\nkubeconfig = "kubeconfig"\n'
API_VERSIONS = {
    **dict.fromkeys(("Deployment", "StatefulSet"), "apps/v1"),
    **dict.fromkeys(("Notebook", "PyTorchJob"), "kubeflow.org/v1"),
    **dict.fromkeys(("RayJob", "RayCluster"), "ray.io/v1"),
    **dict.fromkeys(("Workload", "LocalQueue"), "kueue.x-k8s.io/v1beta2"),
    "Job": "batch/v1",
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "InferenceService": "serving.kserve.io/v1beta1",
}
# The field data has no definitions of these, so the tests make ones that take any field.
STAND_IN_KINDS = ("PyTorchJob", "RayJob", "RayCluster", "TrainJob", "InferenceService")


def stand_in_definition(kind):
    group, version = API_VERSIONS[kind].split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def define(*patterns, stand_ins=None):
    """Installs the real definitions whose files match, and the stand-ins if it is given a folder to write them in."""
    if not (field_data := os.environ.get("GPULEDGER_FIELD_DATA")):
        pytest.skip("GPULEDGER_FIELD_DATA does not name a folder with the real definitions")
    for pattern in patterns:
        shared_cluster().add_scheduler_definitions(Path(field_data), pattern)
    if stand_ins:
        listed = {"apiVersion": "v1", "kind": "List", "items": [*map(stand_in_definition, STAND_IN_KINDS)]}
        (stand_ins / "definitions.json").write_text(json.dumps(listed))
        shared_cluster().add_definitions(stand_ins / "definitions.json")


def owned_by(owner):
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True}
    return {"ownerReferences": [reference | {key: owner["metadata"][key] for key in ("name", "uid")}]}


def case_for(lever, subject):
    """Returns the case that the engine would store before it pulls the lever."""
    assert lever.handles(subject)
    seen = lever.look(subject)
    assert isinstance(seen, Actionable), seen
    return Case(
        id=secrets.token_hex(4),
        policy="lab",
        when="idle",
        subject=subject,
        since_ms=0,
        seen_ms=0,
        reason="It's idle; $(true) | `x`, a=b.",
        change=msgspec.json.decode(msgspec.json.encode(seen.change), type=Change),
    )


class Lab(Site):
    def grant(self, books, settings):
        """Configures a ledger, and gives it the chart's account for those settings."""
        values = values_file(books.folder, settings=settings)
        options = "--namespace", self.namespace, "--show-only=templates/rbac.yaml"
        self.kubectl("apply", "--filename=-", stdin=helm_alone("template", "gpuledger", CHART, values, *options).stdout)
        self.cluster.kubeconfig_for(
            self.kubectl("create", "token", "gpuledger").stdout.strip(), books.folder / "kubeconfig"
        )
        books.configure(settings)

    def make(self, kind, name, spec, **metadata):
        manifest = {"apiVersion": API_VERSIONS.get(kind, "v1"), "kind": kind, "metadata": {"name": name, **metadata}}
        made = self.kubectl("create", "--filename=-", "--output=json", stdin=json.dumps(manifest | {"spec": spec}))
        return json.loads(made.stdout)

    def read(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--output=json").stdout)

    def edit(self, kind, name, changes):
        self.kubectl("patch", kind, name, "--type=merge", "--patch", json.dumps(changes))

    def template(self, name, node="n1", restart="Always", labels=None, **metadata):
        labels = {"app": name, **(labels or {})}
        return {"metadata": {"labels": labels, **metadata}, "spec": self.pod_spec(node, 1, restartPolicy=restart)}

    def replicas(self, name, count=1, **template):
        return {
            "replicas": count,
            "selector": {"matchLabels": {"app": name}},
            "template": self.template(name, **template),
        }

    def job(self, name):
        return {"template": self.template(name, restart="Never")}

    def notebook(self, name, node="n1", **metadata):
        """Makes a Notebook, and its StatefulSet as Kubeflow's controller would."""
        notebook = self.make("Notebook", name, {"template": {"spec": self.pod_spec(node, 1)}}, **metadata)
        self.make(
            "StatefulSet", name, self.replicas(name, node=node, labels={"notebook-name": name}), **owned_by(notebook)
        )

    def members(self, name, count=1):
        """Waits until the pods of an app are on nodes."""
        found = []

        def are_placed():
            pods = json.loads(self.kubectl("get", "pods", f"--selector=app={name}", "--output=json").stdout)["items"]
            found[:] = [one["metadata"] for one in pods if one["spec"].get("nodeName")]
            found[:] = [Member(one["name"], one["uid"]) for one in found if "deletionTimestamp" not in one]
            return len(found) == count

        self.cluster.until(are_placed)
        return tuple(found)

    def subject(self, kind, name, count=1):
        return Subject(
            kind=kind, cluster="default", namespace=self.namespace, name=name, members=self.members(name, count)
        )

    def admits(self, limits):
        spec = {"containers": [{"name": "main", "image": "train", "resources": {"limits": limits}}]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "new"}, "spec": spec}
        done = self.kubectl("create", "--dry-run=server", "--filename=-", stdin=json.dumps(pod), check=False)
        assert not done.returncode or "quota" in done.stderr, done.stderr
        return not done.returncode

    def remove(self):
        self.kubectl("delete", "statefulsets,jobs", "--all", "--wait=false")
        for kind in ("workloads", "localqueues"):
            self.kubectl("delete", kind, "--all", "--wait=false", check=False)
        super().remove()
