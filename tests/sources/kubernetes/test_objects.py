import pytest

from gpuledger.sources.kubernetes.objects import label_pairs, parse_quantity
from gpuledger.sources.kubernetes.pods import PODS
from tests.sources.kubernetes.manifests import details_of


@pytest.mark.parametrize(
    ("text", "number"),
    [("2", 2), (3, 3), ("500m", 0.5), ("3k", 3000), ("2Gi", 2**31), ("1e3", 1000), ("1E", 1e18), ("two", None)],
)
def test_quantities(text, number):
    assert parse_quantity(text) == number


def test_labels_are_spelled_as_kube_state_metrics_spells_them():
    labels = {"eks.amazonaws.com/capacityType": "SPOT", "cost-center": "a", "cost_center": "b", "empty": ""}
    assert dict(label_pairs(labels)) == {
        "label_eks_amazonaws_com_capacity_type": "SPOT",
        "label_cost_center_conflict1": "a",
        "label_cost_center_conflict2": "b",
    }


def test_only_gpu_pods_are_kept():
    def pod(resource):
        spec = {"nodeName": "n1", "containers": [{"name": "main", "resources": {"requests": {resource: "1"}}}]}
        return {"metadata": {"namespace": "nlp", "name": "train", "uid": "u1"}, "spec": spec}

    assert details_of(PODS, pod("nvidia.com/gpu"))["nlp/train", "info"] == [{"node": "n1", "uid": "u1"}]
    assert details_of(PODS, pod("cpu")) == {}
