"""Each lever on the real API server, with the chart's account. No controller of a custom resource runs there."""

import json

import pytest
from msgspec.structs import replace

from gpuledger.actions.levers.objects import LiveObjects, value_at
from gpuledger.actions.levers.quota import QUOTA_NAME
from gpuledger.actions.protocols import LeverError, Spared
from gpuledger.actions.registry import open_levers
from gpuledger.core.times import FOREVER_MS
from gpuledger.model.cases import Member, Subject
from tests.actions.levers.lab import SOURCE, STAND_IN_KINDS, Lab, case_for, define, owned_by, stand_in_definition
from tests.pipeline.stand_in import Response, stand_in
from tests.scenario import Books, Recording
from tests.sources.kubernetes.kueue import pod_set

POLICIES = """
[[policy]]
name = "idle"
when = "idle"
match = { team = "lab" }
enforce = true

[[policy]]
name = "budgets"
when = "over_budget"
match = { team = "lab" }
hold = ["quota", "kueue"]
enforce = true
"""


@pytest.fixture(scope="module")
def granted(tmp_path_factory):
    define("*.gz", "*localqueues*", stand_ins=tmp_path_factory.mktemp("definitions"))
    lab, books = Lab(), Books(tmp_path_factory.mktemp("levers"))
    lab.add_node("n1", 64)
    lab.grant(books, SOURCE + POLICIES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(books.folder / "kubeconfig"))
        books.ledger.ingest("kubernetes")
    yield lab, books
    lab.remove()
    # Other tests of this cluster count on these kinds not being installed.
    lab.cluster.kubectl("delete", "crd", *(stand_in_definition(kind)["metadata"]["name"] for kind in STAND_IN_KINDS))


@pytest.fixture
def lab(granted):
    return granted[0]


@pytest.fixture
def levers(granted):
    books = granted[1]
    with open_levers(books.ledger._store, books.ledger._settings, books.folder) as found:
        yield {lever.name: lever for lever in found}


def make_owner(lab, kind, name):
    """Makes an owner, and what its controller would make. Kubernetes' own controllers do the rest."""
    if kind in ("Deployment", "StatefulSet"):
        lab.make(kind, name, lab.replicas(name))
    elif kind == "Notebook":
        lab.notebook(name)
    elif kind == "LeaderWorkerSet":
        owner = lab.make(kind, name, {"replicas": 1, "leaderWorkerTemplate": {"workerTemplate": lab.template(name)}})
        lab.make("StatefulSet", name, lab.replicas(name), **owned_by(owner))
    elif kind == "InferenceService":
        lab.make("Deployment", name, lab.replicas(name), **owned_by(lab.make(kind, name, {})))
    elif kind in ("PyTorchJob", "RayJob"):
        owner = lab.make(kind, name, {"runPolicy": {"backoffLimit": 1}, "shutdownAfterJobFinishes": True})
        owner = lab.make("RayCluster", name, {}, **owned_by(owner)) if kind == "RayJob" else owner
        lab.make("Pod", name, lab.pod_spec("n1", 1), labels={"app": name}, **owned_by(owner))
    else:
        above = owned_by(lab.make(kind, name, {})) if kind == "TrainJob" else {}
        if kind != "Job":
            jobs = {"replicatedJobs": [{"name": "main", "template": {"spec": lab.job(name)}}]}
            above = owned_by(lab.make("JobSet", name, jobs, **above))
        lab.make("Job", name, lab.job(name), **above)
    return lab.subject(kind, name)


def what_users_set(manifest):
    annotations = manifest["metadata"].get("annotations", {})
    return manifest["spec"], {key: text for key, text in annotations.items() if "kubernetes.io" not in key}


@pytest.mark.parametrize(
    ("kind", "lever", "path", "value"),
    [
        *((kind, "scale", "spec replicas", 0) for kind in ("Deployment", "StatefulSet", "LeaderWorkerSet")),
        *((kind, "suspend", "spec suspend", True) for kind in ("Job", "JobSet", "TrainJob", "RayJob")),
        ("PyTorchJob", "suspend", "spec runPolicy suspend", True),
        ("InferenceService", "stop", "metadata annotations serving.kserve.io/stop", "true"),
        ("Notebook", "stop", "metadata annotations kubeflow-resource-stopped", None),
    ],
)
def test_an_owner_is_stopped_once_and_put_back_exactly(lab, levers, kind, lever, path, value):
    name, lever = kind.lower(), levers[lever]
    case, before = case_for(lever, make_owner(lab, kind, name)), lab.read(kind, name)
    assert not lever.has_applied(case)
    lever.apply(case)
    lever.apply(case)
    stopped = value_at(lab.read(kind, name), path.split())
    assert lever.has_applied(case) and (stopped.endswith("Z") if value is None else stopped == value)
    assert isinstance(lever.look(case.subject), Spared)
    lever.undo(case)
    assert "left as it is" in lever.undo(case)
    assert what_users_set(lab.read(kind, name)) == what_users_set(before)


def test_a_job_in_kueue_has_its_workload_deactivated(lab, levers):
    job = lab.make("Job", "queued", lab.job("queued"), labels={"kueue.x-k8s.io/queue-name": "main"})
    subject, lever = lab.subject("Job", "queued"), levers["suspend"]
    assert lever.look(subject).may_warn
    lab.make("Workload", "job-queued", {"podSets": [pod_set(restartPolicy="Never")]}, **owned_by(job))
    lever.apply(case := case_for(lever, subject))
    assert (lab.read("workload", "job-queued")["spec"]["active"], lab.read("job", "queued")["spec"]["suspend"]) == (
        False,
        False,
    )
    lever.undo(case)
    assert lab.read("workload", "job-queued")["spec"]["active"] is True


@pytest.mark.parametrize(("kind", "lever"), [("Deployment", "scale"), ("Job", "suspend")])
def test_a_name_that_is_reused_just_before_the_write_is_spared(lab, levers, monkeypatch, kind, lever):
    name, lever, patch = f"reused-{kind.lower()}", levers[lever], LiveObjects.patch
    case, twin = case_for(lever, make_owner(lab, kind, name)), {}

    def replace_and_patch(*arguments):
        lab.kubectl("delete", kind, name)
        twin.update(lab.make(kind, name, lab.job(name) if kind == "Job" else lab.replicas(name)))
        patch(*arguments)

    monkeypatch.setattr(LiveObjects, "patch", replace_and_patch)
    with pytest.raises(LeverError):
        lever.apply(case)
    assert what_users_set(lab.read(kind, name)) == what_users_set(twin)
    assert isinstance(lever.look(case.subject), Spared) and not lever.has_applied(case)
    assert "is gone" in lever.undo(case)


def test_an_owner_is_stopped_only_if_all_of_it_was_judged_and_none_is_exempt(lab, levers):
    lab.make("Deployment", "pair", lab.replicas("pair", 2))
    subject, look = lab.subject("Deployment", "pair", 2), levers["scale"].look
    assert "not seen to be idle" in look(replace(subject, members=subject.members[:1])).reason
    assert look(replace(subject, members=(Member("pair", ""),))).may_warn
    for target in (f"pod/{subject.members[1].name}", "deployment/pair", f"namespace/{lab.namespace}"):
        lab.kubectl("annotate", target, "gpuledger.io/exempt=True")
        spared = look(subject)
        lab.kubectl("annotate", target, "gpuledger.io/exempt-")
        assert "exempt" in spared.reason
    for text, until_ms in (("2030-01-01T01:00+01:00", 1_893_456_000_000), ("tomorrow", FOREVER_MS)):
        lab.kubectl("annotate", "--overwrite", "deployment/pair", f"gpuledger.io/snooze-until={text}")
        assert look(subject).snoozed_until_ms == until_ms


def test_what_cannot_be_scaled_safely_is_only_warned_about(lab, levers):
    keeping = {"persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"}}
    lab.make("StatefulSet", "data", lab.replicas("data") | keeping)
    make_owner(lab, "InferenceService", "run")
    for subject, why in ((lab.subject("StatefulSet", "data"), "volumes"), (lab.subject("Deployment", "run"), "run by")):
        spared = levers["scale"].look(subject)
        assert spared.may_warn and why in spared.reason
    assert not any(
        lever.handles(replace(subject, kind=kind)) for lever in levers.values() for kind in ("Pod", "CronJob")
    )


def test_a_deployment_that_was_changed_since_is_not_scaled_back(lab, levers):
    levers["scale"].apply(case := case_for(levers["scale"], make_owner(lab, "Deployment", "changed")))
    for replicas in (3, 0):
        lab.edit("deployment", "changed", {"spec": {"replicas": replicas}})
        levers["scale"].undo(case)
        assert lab.read("deployment", "changed")["spec"]["replicas"] == replicas


def test_only_our_own_hold_on_a_queue_is_lifted(lab, levers):
    def set_policy(*values):
        for value in values:
            lab.edit("localqueue", "main", {"spec": {"stopPolicy": value}})

    lever, before = levers["kueue"], lab.make("LocalQueue", "main", {"clusterQueue": "all"})
    subject = Subject(
        kind="LocalQueue", cluster="default", namespace=lab.namespace, name="main", members=(Member("all", ""),)
    )
    lever.apply(case := case_for(lever, subject))
    assert lab.read("localqueue", "main")["spec"]["stopPolicy"] == "Hold"
    lab.kubectl("label", "localqueue/main", "unrelated=change")
    lever.undo(case)
    assert what_users_set(lab.read("localqueue", "main")) == what_users_set(before)

    lever.apply(case := case_for(lever, subject))
    set_policy("None", "Hold")
    assert "Somebody else" in lever.undo(case) and "Somebody else" in lever.look(subject).reason
    assert what_users_set(lab.read("localqueue", "main")) == (before["spec"] | {"stopPolicy": "Hold"}, {})


def test_a_quota_refuses_every_kind_of_gpu_and_nothing_else(lab, levers):
    lab.cluster.set_status(
        "node", lab.node("n1"), {"capacity": {"nvidia.com/mig-1g.10gb": "7", "nvidia.com/roce": "1"}}
    )
    for name, driver in (("mig", "gpu.nvidia.com"), ("channel", "compute-domain.nvidia.com")):
        spec = {"selectors": [{"cel": {"expression": f"device.driver == '{driver}'"}}]}
        metadata = {"name": f"{name}.{lab.namespace}"}
        lab.cluster.create(
            {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": metadata, "spec": spec}
        )

    def admits_claim(name):
        request = {"name": "one", "exactly": {"deviceClassName": f"{name}.{lab.namespace}"}}
        claim = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "new"}}
        text = json.dumps(claim | {"spec": {"devices": {"requests": [request]}}})
        return not lab.kubectl("create", "--dry-run=server", "--filename=-", stdin=text, check=False).returncode

    lever, subject = levers["quota"], Subject(kind="Namespace", cluster="default", name=lab.namespace)
    lever.apply(case := case_for(lever, subject))
    lever.apply(case)
    lab.cluster.until(lambda: "used" in lab.read("resourcequota", QUOTA_NAME)["status"] and lab.admits({"cpu": "1"}))
    gpus = "nvidia.com/gpu", "nvidia.com/mig-1g.10gb", "nvidia.com/gpumem", "volcano.sh/vgpu-number", "amd.com/gpu"
    assert [name for name in (*gpus, "nvidia.com/roce") if lab.admits({name: 1})] == ["nvidia.com/roce"]
    assert (admits_claim("mig"), admits_claim("channel")) == (False, True)
    assert "already has" in lever.look(subject).reason and "already been" in lever.undo(replace(case, id="other"))
    lever.undo(case)
    lab.cluster.until(lambda: lab.admits({"nvidia.com/gpu": 1}))

    lever.apply(case := case_for(lever, subject))
    lab.edit("resourcequota", QUOTA_NAME, {"spec": {"hard": {"requests.nvidia.com/gpu": "1000"}}})
    assert "Somebody else" in lever.undo(case)
    lab.kubectl("delete", "resourcequota", QUOTA_NAME)


def test_a_forbidden_lever_says_so(books):
    lab = Lab()
    lab.grant(books, SOURCE + POLICIES.replace("true", "false"))
    subject = Subject(kind="Namespace", cluster="default", name=lab.namespace)
    with (
        open_levers(books.ledger._store, books.ledger._settings, books.folder) as found,
        pytest.raises(LeverError, match=r"403.*cannot get"),
    ):
        next(lever for lever in found if lever.handles(subject)).look(subject)


def test_a_cluster_that_the_ledger_has_not_read_is_not_touched(granted, books):
    lab, other = granted
    books.configure(SOURCE).ingest(Recording().gpu(0, 0, 60))
    subject = Subject(kind="Namespace", cluster="default", name=lab.namespace)
    with (
        open_levers(books.ledger._store, books.ledger._settings, other.folder) as found,
        pytest.raises(LeverError, match="not the cluster that the ledger has read"),
    ):
        next(lever for lever in found if lever.handles(subject)).look(subject)


def test_a_jupyterhub_server_is_stopped_through_a_stand_in_of_its_hub(granted, books, monkeypatch):
    def answer(request):
        if request.headers["Authorization"] != "Bearer sesame":
            return Response(status=403)
        if request.method == "DELETE":
            servers.clear()
        return Response(json.dumps({"servers": servers}).encode())

    lab, known = granted
    names = {"hub.jupyter.org/username": "ann/b@x.org", "hub.jupyter.org/servername": "big"}
    pod = lab.make("Pod", "jupyter-ann", lab.pod_spec("n1", 1), labels={"app": "jupyter-ann"}, annotations=names)
    subject, started = lab.subject("Pod", "jupyter-ann"), pod["metadata"]["creationTimestamp"]
    servers = {"big": {"started": "2026-01-01T00:00:00Z"}}
    with stand_in(answer) as hub:
        books.configure(
            f'{SOURCE}[[actions.hub]]\nurl = "{hub.url}/hub/api/"\nnamespace = "test-*"\nbearer_token_env = "HUB"\n'
        )
        with open_levers(known.ledger._store, books.ledger._settings, known.folder) as found:
            lever = next(lever for lever in found if lever.handles(subject))
            monkeypatch.setenv("HUB", "wrong")
            with pytest.raises(LeverError, match="403"):
                lever.look(subject)
            monkeypatch.setenv("HUB", "sesame")
            assert "not the pod of a server" in lever.look(subject).reason
            servers["big"] = {"started": started}
            lever.apply(case := case_for(lever, subject))
            assert lever.has_applied(case)
            # The user has started it again.
            servers["big"] = {"started": "2099-01-01T00:00:00Z"}
            lever.apply(case)
    assert [one.path for one in hub.requests if one.method == "DELETE"] == [
        "/hub/api/users/ann%2Fb%40x.org/servers/big"
    ]
