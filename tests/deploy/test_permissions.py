"""The chart lets its pod read what the source `kubernetes` reads, write what enforced policies need, and no more."""

import shutil

import pytest
import yaml
from kubernetes.config import incluster_config

from gpuledger.actions.levers.objects import NAMESPACE
from gpuledger.actions.levers.owners import OWNER_KINDS
from gpuledger.actions.levers.quota import QUOTA_NAME
from gpuledger.actions.levers.scale import SCALED_KINDS
from gpuledger.actions.levers.stop import SUSPEND_FIELDS, WORKLOAD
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


def rules_for(folder, policies):
    """What the role has beyond the source's own rules."""
    manifests, _ = render(folder, settings=SOURCE + policies)
    granted = {
        " ".join([verb, f"{group}/{plural}", *rule.get("resourceNames", ())])
        for rule in manifests["ClusterRole"]["rules"]
        for group in rule["apiGroups"]
        for plural in rule["resources"]
        for verb in rule["verbs"]
    }
    return granted - {f"{verb} {one.group}/{one.plural}" for one in RESOURCES for verb in ("list", "watch")}


def policy(match, more="enforce = true", when="idle"):
    return f'[[policy]]\nname = "{when} {len(match)}"\nwhen = "{when}"\nmatch = {{ {match} }}\n{more}\n'


def needs_of(kind):
    row = OWNER_KINDS[kind]
    read = [NAMESPACE, row.kind, *row.made_of, *([WORKLOAD] if kind in SUSPEND_FIELDS else [])]
    written = [row.kind, *([WORKLOAD] if kind in SUSPEND_FIELDS else [])]
    ending = "/scale" if kind in SCALED_KINDS else ""
    return {
        *(f"get {one.group}/{one.plural}" for one in read),
        *(f"patch {w.group}/{w.plural}{ending}" for w in written),
    }


@pytest.mark.parametrize(
    "policies",
    [
        policy('team = "a"', ""),
        policy('team = "a"', "enforce = false") + policy('team = "ab"', "# enforce = true", "over_budget"),
        '[[policy]]\nname = "enforce = true"\nwhen = "idle"\nmatch = { team = "a" }\n',
        policy('partition = "gpu"') + policy('team = "a"', 'enforce = true\nhold = ["slurm"]', "over_budget"),
        policy('owner = "CronJob/*"'),
    ],
)
def test_nothing_is_writable_unless_an_enforced_policy_needs_it(tmp_path, policies):
    assert rules_for(tmp_path, policies) == set()


@pytest.mark.parametrize("kind", OWNER_KINDS)
def test_a_policy_for_one_kind_gets_what_its_lever_needs(tmp_path, kind):
    not_enforced = policy('team = "a"', "")
    assert rules_for(tmp_path, not_enforced + policy(f'owner = "{kind}/*"')) == needs_of(kind)


@pytest.mark.parametrize(
    ("match", "kinds"),
    [('namespace = "lab"', OWNER_KINDS), ('owner = ["Job*", "Notebook/ann"]', ["Job", "JobSet", "Notebook"])],
)
def test_a_policy_gets_the_kinds_that_its_globs_can_fit(tmp_path, match, kinds):
    assert rules_for(tmp_path, policy(match)) == set().union(*map(needs_of, kinds))


def test_a_hold_gets_only_its_own_lever(tmp_path):
    assert rules_for(tmp_path, policy('team = "a"', when="over_budget")) == {
        "get /namespaces",
        "list resource.k8s.io/deviceclasses",
        "create /resourcequotas",
        f"get /resourcequotas {QUOTA_NAME}",
        f"delete /resourcequotas {QUOTA_NAME}",
    }
    assert rules_for(tmp_path, policy('team = "a"', 'enforce = true\nhold = ["kueue"]', "over_budget")) == {
        "get /namespaces",
        "get kueue.x-k8s.io/localqueues",
        "patch kueue.x-k8s.io/localqueues",
    }


def test_a_policy_for_unhealthy_nodes_may_cordon_and_may_launch_only_where_its_plan_does(tmp_path):
    draining = policy('node = "*"', when="unhealthy")
    assert rules_for(tmp_path, draining) == {"get /namespaces", "get /nodes", "patch /nodes"}
    files = {"repair.toml": '[launcher]\nkind = "kubernetes"\nnamespace = "burn-in"'}
    assert "Role" not in render(tmp_path, settings=SOURCE + draining, files=files)[0]
    manifests, _ = render(tmp_path, settings=f'{SOURCE}{draining}plan = "repair.toml"', files=files)
    assert manifests["Role"]["metadata"]["namespace"] == manifests["RoleBinding"]["metadata"]["namespace"] == "burn-in"
    assert manifests["RoleBinding"]["subjects"] == manifests["ClusterRoleBinding"]["subjects"]


def test_a_hub_needs_no_write_permission(tmp_path):
    hub = '[[actions.hub]]\nurl = "http://hub/hub/api"\nnamespace = "hub"\n[[budget]]\namount = 1\nfrom = 2026-01-01\n'
    assert rules_for(tmp_path, hub + policy('owner = ""')) >= {"get /namespaces", "get /pods"}
    assert not [rule for rule in rules_for(tmp_path, hub + policy('owner = ""')) if not rule.startswith("get ")]
