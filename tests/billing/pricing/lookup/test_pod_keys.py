"""The keys that come from a pod's labels and annotations, and from its namespace's."""

import pytest

from gpuledger import InputError
from tests.scenario import HOUR, MINUTE, Books, Recording, Sacct, period

HUB = "hub_jupyter_org_username"


def namespace(recording, name, start=0, end=HOUR, **labels):
    own = {f"label_{key}": value for key, value in labels.items()}
    return recording.series("kube_namespace_labels", {"namespace": name} | own, 1, start, end)


def owned_by(owner):
    return dict(zip(("created_by_kind", "created_by_name"), owner.split("/"), strict=True)) if owner else {}


def test_a_pod_cannot_name_another_team_when_the_namespace_does(books):
    recording = Recording().pod("a/p", 0, 2 * HOUR, labels={"team": "victim"})
    namespace(namespace(recording, "a", team="old"), "a", HOUR, 2 * HOUR, team="new")
    books.configure('[[team]]\nname_from = "namespace_label:team"').ingest(recording)
    assert books.held() == {"old": 1, "new": 1}
    assert books.held("label:team") == {"victim": 2}


def test_a_namespace_that_is_labelled_just_after_it_is_made_has_the_label_in_its_first_hour(books):
    recording = Recording().pod("a/p", 30 * MINUTE, 90 * MINUTE)
    namespace(namespace(recording, "a", 5 * MINUTE, 6 * MINUTE), "a", 6 * MINUTE, 2 * HOUR, team="red")
    assert books.ingest(recording).held("namespace_label:team") == {"red": 1}


def test_an_annotation_that_a_rule_names_is_stored_and_no_other(books):
    noted = {"example_org_payer": "vision", "vault_token": "hunter2"}
    books.configure('[[team]]\nname_from = "annotation:example.org/payer"')
    books.ingest(Recording().pod("a/p", 0, HOUR, annotations=noted, labels={"example_org_payer": "label"}))
    assert books.held() == {"vision": 1}
    assert books.held("annotation:vault/token") == {None: 1}
    assert "annotation_not_stored" in books.codes(by="annotation:vault/token")
    assert "annotation_not_stored" not in books.codes(by="annotation:example.org/payer")


def test_the_queue_is_the_schedulers_or_the_partition(books):
    recording = Recording()
    recording.pod("a/k", 0, HOUR, labels={"kueue_x_k8s_io_cluster_queue_name": "c", "kueue_x_k8s_io_queue_name": "l"})
    recording.pod("a/r", 0, HOUR, 2, labels={"runai_queue": "r"}).pod("a/none", 0, HOUR, 4)
    recording.pod("a/v", 0, HOUR, 3, annotations={"scheduling_volcano_sh_queue_name": "v"})
    books.ingest(recording, Sacct().run(1, 0, HOUR, 5, nodes="s1"))
    assert books.held("queue") == {"c": 1, "r": 2, "v": 3, None: 4, "gpu": 5}
    assert {row["queue"] for row in books.ledger.queue(period(0, HOUR), by="queue").rows} == {
        "c",
        "r",
        "v",
        None,
        "gpu",
    }


def test_a_queue_that_is_named_at_admission_has_the_first_hour(books):
    pod, start = {"namespace": "a", "pod": "p", "uid": "uid-p"}, 30 * MINUTE
    recording = Recording().pod("a/p", start, start + HOUR)
    local = pod | {"label_kueue_x_k8s_io_queue_name": "local"}
    recording.series("kube_pod_labels", local, 1, 0, start + 30)
    recording.series("kube_pod_labels", local | {"label_kueue_x_k8s_io_cluster_queue_name": "c"}, 1, start + 30, 5400)
    assert books.ingest(recording).held("queue") == {"c": 1}


@pytest.fixture(scope="module")
def notebooks(tmp_path_factory):
    recording = Recording().pod("hub/a", 0, HOUR, labels={HUB: "ada-x---1f"}, annotations={HUB: "ada@x.org"})
    recording.pod("hub/b", 0, HOUR, 2, labels={HUB: "bob", "by": "eve"}).pod("hub/c", 0, HOUR, 4)
    return Books(tmp_path_factory.mktemp("notebooks")).ingest(recording)


def test_jupyterhub_names_the_user(notebooks):
    assert notebooks.configure("").held("user") == {"ada@x.org": 1, "bob": 2, None: 4}


def test_the_owner_of_a_kubeflow_profile_is_the_user_of_its_pods(books):
    recording = Recording().pod("ada/p", 0, HOUR).pod("plain/p", 0, HOUR, 2, uid="2")
    namespace(recording, "ada", app_kubernetes_io_part_of="kubeflow-profile")
    for name in ("ada", "plain"):
        recording.series("kube_namespace_annotations", {"namespace": name, "annotation_owner": "ada@x.org"}, 1, 0, HOUR)
    assert books.ingest(recording).held("user") == {"ada@x.org": 1, None: 2}


def test_the_label_in_the_settings_names_the_user_first(notebooks):
    notebooks.configure('[telemetry]\nuser_from = ["label:by"]')
    assert notebooks.held("user") == {"ada@x.org": 1, "eve": 2, None: 4}


def test_rules_and_waits_know_the_user_of_a_pod(notebooks):
    notebooks.configure('[[team]]\nname = "staff"\nmatch = { user = "bob" }')
    assert notebooks.held() == {"staff": 2, "hub": 5}
    assert [row["team"] for row in notebooks.ledger.queue(period(0, HOUR), where="user=bob").rows] == ["staff"]


def test_the_user_cannot_come_from_a_key_that_is_not_a_label(notebooks):
    with pytest.raises(InputError, match="user_from"):
        notebooks.configure('[telemetry]\nuser_from = ["owner"]').held()


JOB_SET = "jobset_sigs_k8s_io_jobset_name"
RAY_JOB = {"ray_io_originated_from_cr_name": "x", "ray_io_originated_from_crd": "RayJob"}
OWNERS = {
    "PyTorchJob/x": ("PyTorchJob/x", {"notebook_name": "copied"}),
    "JobSet/x": ("Job/x-workers-0", {JOB_SET: "x"}),
    "TrainJob/t": ("Job/t-node-0", {JOB_SET: "t", "trainer_kubeflow_org_trainjob_ancestor_step": "trainer"}),
    "RayJob/x": ("RayCluster/x-8k2p", RAY_JOB),
    "LeaderWorkerSet/x": ("StatefulSet/x-0", {"leaderworkerset_sigs_k8s_io_name": "x"}),
    "InferenceService/x": ("ReplicaSet/x-predictor-5d", {"serving_kserve_io_inferenceservice": "x"}),
    "Notebook/x": ("StatefulSet/x", {"notebook_name": "x"}),
    "Workflow/x": (None, {"workflows_argoproj_io_workflow": "x"}),
}


def test_the_owner_is_what_the_user_submitted(books):
    recording = Recording()
    for number, (direct, labels) in enumerate(OWNERS.values(), 1):
        recording.pod(f"a/p{number}", 0, HOUR, number, labels=labels, **owned_by(direct))
    books.configure('[[team]]\nname = "desks"\nmatch = { owner = "Notebook/*" }').ingest(recording)
    assert books.held("owner") == {owner: number for number, owner in enumerate(OWNERS, 1)}
    assert books.held()["desks"] == 7
    for number, owner in enumerate(OWNERS, 1):
        assert books.ledger.job(f"a/{owner}").totals["held_gpu_hours"] == number
