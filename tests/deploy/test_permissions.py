"""The chart lets its pod read what the source `kubernetes` reads, and no more."""

import shutil

import pytest
import yaml
from kubernetes.config import incluster_config

from gpuledger.sources.kubernetes.resources import RESOURCES
from tests.deploy.test_chart import CHART, values_file
from tests.testbed.kubernetes import helm_alone, shared_cluster

SOURCE = "[[source]]\nkubernetes = true\n"


def render(folder, **values):
    text = helm_alone("template", "gpuledger", CHART, values_file(folder, **values)).stdout
    manifests = {one["kind"]: one for one in yaml.safe_load_all(text)}
    return manifests, manifests["Deployment"]["spec"]["template"]["spec"]


def test_the_role_is_the_table_of_resources(tmp_path):
    manifests, _ = render(tmp_path, settings=SOURCE)
    granted = {
        (group, plural, verb)
        for rule in manifests["ClusterRole"]["rules"]
        for group in rule["apiGroups"]
        for plural in rule["resources"]
        for verb in rule["verbs"]
    }
    assert granted == {(one.group, one.plural, verb) for one in RESOURCES for verb in ("list", "watch")}


@pytest.mark.parametrize(
    ("values", "kinds", "account", "has_token"),
    [
        ({"settings": "# kubernetes = true"}, set(), None, False),
        ({"settings": "source = [{kubernetes=true}]"}, {"ServiceAccount", "ClusterRole"}, "gpuledger", True),
        ({"settings": SOURCE, "serviceAccountName": "ours"}, {"ClusterRole"}, "ours", True),
        ({"settings": SOURCE, "serviceAccountName": "ours", "rbac": {"create": False}}, set(), "ours", True),
    ],
)
def test_only_the_source_brings_access(tmp_path, values, kinds, account, has_token):
    manifests, pod = render(tmp_path, **values)
    assert manifests.keys() & {"ServiceAccount", "ClusterRole"} == kinds
    assert (pod.get("serviceAccountName"), pod["automountServiceAccountToken"]) == (account, has_token)


def test_the_charts_account_reads_everything_from_inside_the_cluster(tmp_path, monkeypatch, books):
    cluster = shared_cluster()
    namespace = cluster.new_namespace()
    cluster.helm("install", "gpuledger", CHART, "-n", namespace, values_file(tmp_path, settings=SOURCE))
    (tmp_path / "token").write_text(cluster.kubectl("create", "token", "gpuledger", "-n", namespace).stdout.strip())
    shutil.copy(cluster.folder / "ca.pem", tmp_path / "ca.crt")
    # This is what the kubelet gives a pod.
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(tmp_path / "ca.crt"))
    for name, value in zip(("HOST", "PORT"), cluster.address.split(":"), strict=True):
        monkeypatch.setenv(f"KUBERNETES_SERVICE_{name}", value)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG")
    # The second read watches as well as lists.
    for _ in range(2):
        result = books.ledger.ingest("kubernetes")
        assert (result.ingest.source, result.findings) == ("kubernetes", [])
