"""On the real API server, the objects above a pod say who owns it and who made it."""

from tests.sources.kubernetes.site import PASSWORD, next_second


def create(site, api_version, kind, name, spec, **metadata):
    metadata |= {"name": name, "namespace": site.namespace}
    site.cluster.create({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})


def test_a_train_job_owns_its_pods_and_a_notebook_names_its_user(site, books, field_data):
    for pattern in ("jobset.*", "kubeflow.*"):
        site.cluster.add_scheduler_definitions(field_data, pattern)
    site.add_node("n", 4, {"pool": "spot"})
    site.cluster.kubectl("annotate", "namespace", site.namespace, "payer=red", f"token={PASSWORD}")
    spec = site.pod_spec("n", 1)
    train_job = {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "name": "llama", "uid": "1"}
    create(site, "jobset.x-k8s.io/v1alpha2", "JobSet", "llama", {}, ownerReferences=[train_job | {"controller": True}])
    creator = {"notebooks.kubeflow.org/creator": "ada@x.org"}
    create(site, "kubeflow.org/v1", "Notebook", "desk", {"template": {"spec": spec}}, annotations=creator)
    create(site, "v1", "Pod", "worker", spec, labels={"jobset.sigs.k8s.io/jobset-name": "llama"})
    create(site, "v1", "Pod", "desk-0", spec, labels={"notebook-name": "desk"})
    site.start("worker", "desk-0")
    next_second()
    books.configure('[[team]]\nname_from = "annotation:payer"').ledger.ingest("kubernetes")
    assert set(site.held_seconds(books, "owner")) == {"TrainJob/llama", "Notebook/desk"}
    assert set(site.held_seconds(books, "user")) == {"ada@x.org", None}
    assert set(site.held_seconds(books, "team")) == {"red"}
    assert set(site.held_seconds(books, "node_label:pool")) == {"spot"}
    assert set(site.held_seconds(books, "annotation:token")) == {None}
