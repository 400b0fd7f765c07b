"""What the stack exports, scrapes and forwards for the settings' keys and for HAMi, KAI, Kueue and Volcano."""

import re

import pytest

from tests.monitoring.stack.rendered import COMMON, Stack

SETTINGS = """
[telemetry]
annotations = ["example.org/*", "*", "a*b*c"]
[[team]]
name_from = "namespace_label:unit"
[[team]]
name_from = "annotation:payer"
[[rate]]
per_gpu_hour = 1
match = { "node_label:pool" = "spot" }
"""
FORWARDED = (
    "kube_pod_annotations kube_namespace_annotations kube_pod_status_disruption_reason kube_job_created "
    "hami_vgpu_memory_allocated_bytes vGPUCoreAllocated hami_container_device_utilization_ratio "
    "volcano_vgpu_device_memory_limit kueue_pending_workloads kai_queue_deserved_gpus"
)


@pytest.mark.parametrize(
    ("target", "fleet", "file"),
    [
        ("kubernetes", {}, "values/kube-prometheus-stack.yaml"),
        ("kubernetes", {"kubernetes": {"existing": True}}, "patches/label-allowlist.yaml"),
        ("kubernetes", {"kubernetes": {"flavour": "plain"}}, "values/prometheus.yaml"),
        ("kubernetes", {"kubernetes": {"kube_state_namespace": "kube-system"}}, "kube-state-metrics/arguments.yaml"),
        ("bare-metal", {"scrape": {"kube_state_metrics": ["ksm.example:8080"]}}, "kube-state-metrics/arguments.yaml"),
    ],
)
def test_every_target_allows_what_the_ledger_reads_and_the_settings_name(tmp_path, target, fleet, file):
    (tmp_path / "settings.toml").write_text(SETTINGS)
    document = Stack(tmp_path / "out", target, fleet, config=tmp_path / "settings.toml")[file]
    if isinstance(document, dict):
        document = [
            ",".join(document["kube-state-metrics"][f"metric{key}"])
            for key in ("LabelsAllowlist", "AnnotationsAllowList")
        ]
    labels, annotations = (
        {resource: set(names.split(",")) for resource, names in re.findall(r"(\w+)=\[(.*?)\]", text)}
        for text in document
    )
    assert labels["pods"] >= {"runai-gpu-group", "kueue.x-k8s.io/cluster-queue-name", "ray.io/cluster"}
    assert labels["nodes"] >= {"pool", "nvidia.com/gpu.memory", "karpenter.sh/capacity-type"}
    assert "unit" in labels["namespaces"] and "payer" in annotations["namespaces"]
    assert annotations["pods"] >= {"payer", "gpu-fraction", "hami.io/vgpu-devices-allocated", "example.org/*"}
    assert not annotations["pods"] & {"*", "a*b*c"}


def test_the_schedulers_are_scraped_with_their_own_labels_and_forwarded(tmp_path):
    namespaces = {f"{name}_namespace": f"{name}-system" for name in ("hami", "kai", "volcano", "kueue")}
    fleet = COMMON | {"kubernetes": namespaces | {"flavour": "plain"}, "scrape": {"schedulers": ["hami.example:31993"]}}
    stack = Stack(tmp_path, "kubernetes", fleet)
    config = stack["prometheus/prometheus.yml"]
    honoured = {job["job_name"] for job in config["scrape_configs"] if job.get("honor_labels")}
    assert honoured >= {
        "hami-scheduler",
        "hami-device-plugin",
        "kai-queue-controller",
        "volcano-scheduler",
        "schedulers",
    }
    assert "enableClusterQueueResources" in stack.text("APPLY.md")
    kept = config["remote_write"][1]["write_relabel_configs"][0]["regex"]
    assert [name for name in FORWARDED.split() if not re.fullmatch(kept, name)] == []


def test_openshift_is_told_that_it_exports_no_annotations_only_if_it_needs_some(tmp_path):
    for name, more, warns in (("plain", {}, False), ("kai", {"kai_namespace": "kai-scheduler"}, True)):
        stack = Stack(tmp_path / name, "kubernetes", {"kubernetes": {"flavour": "openshift"} | more})
        assert ("stack_openshift_annotations" in stack.codes) == warns
