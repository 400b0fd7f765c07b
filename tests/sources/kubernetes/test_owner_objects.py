"""The objects above a pod say who owns it, and who made it."""

from gpuledger.sources.kubernetes.owners import JOB_SETS, NOTEBOOKS
from tests.sources.kubernetes.manifests import details_of


def test_a_job_set_names_its_train_job():
    metadata = {
        "namespace": "a",
        "name": "x",
        "ownerReferences": [{"kind": "TrainJob", "name": "x", "controller": True}],
    }
    assert details_of(JOB_SETS, {"metadata": metadata}) == {("a/JobSet/x", "owner"): [{"owner": "TrainJob/x"}]}


def test_a_notebook_gives_its_creator_and_no_other_annotation():
    annotations = {"notebooks.kubeflow.org/creator": "ada@x.org", "token": "secret"}
    metadata = {"namespace": "a", "name": "x", "annotations": annotations}
    assert details_of(NOTEBOOKS, {"metadata": metadata}) == {("a/Notebook/x", "creator"): [{"user": "ada@x.org"}]}
