"""Manifests with one mistake each. Where the fix is a whole path, pasting it must clear the finding."""

import json

import pytest
import yaml

from gpuledger import diagnose
from tests.monitoring.doctor.sites import codes, found, snippet, unchecked
from tests.monitoring.stack.rendered import ON_KUBERNETES, Stack

SOUND = """
kind: Prometheus
metadata: {name: main, namespace: monitoring}
spec:
  retention: 45d
  retentionSize: 80GiB
  storage: {volumeClaimTemplate: {spec: {storageClassName: nvme, resources: {requests: {storage: 100Gi}}}}}
  serviceMonitorSelector: {matchLabels: {release: kps}}
  podMonitorSelector: {matchExpressions: [{key: release, operator: In, values: [kps]}]}
---
kind: ServiceMonitor
metadata: {name: dcgm, namespace: monitoring, labels: {release: kps}}
spec:
  selector: {matchLabels: {app: nvidia-dcgm-exporter}}
  namespaceSelector: {matchNames: [gpu-operator]}
  endpoints: [{port: gpu-metrics, interval: 30s, scrapeTimeout: 10s}]
---
kind: Service
metadata: {name: dcgm, namespace: gpu-operator, labels: {app: nvidia-dcgm-exporter}}
spec: {selector: {app: nvidia-dcgm-exporter}, ports: [{name: gpu-metrics, port: 9400, targetPort: metrics}]}
---
kind: DaemonSet
metadata: {name: nvidia-dcgm-exporter, namespace: gpu-operator}
spec:
  template:
    metadata: {labels: {app: nvidia-dcgm-exporter}}
    spec: {containers: [{image: "nvidia/dcgm-exporter:4", ports: [{name: metrics, containerPort: 9400}]}]}
"""
POD_MONITOR = """
kind: PodMonitor
metadata: {name: dcgm, namespace: monitoring, labels: {release: kps}}
spec:
  jobLabel: app
  selector: {matchLabels: {app: nvidia-dcgm-exporter}}
  namespaceSelector: {any: true}
  podMetricsEndpoints: [{port: gpu-metrics}]
"""
VALUES = """
grafana: {enabled: true}
kube-state-metrics: {metricLabelsAllowlist: ["pods=[team]"]}
prometheus:
  prometheusSpec:
    retention: 45d
    retentionSize: 80GiB
    storageSpec: {volumeClaimTemplate: {spec: {resources: {requests: {storage: 100Gi}}}}}
"""
PROMETHEUS, MONITOR, SERVICE, DAEMON_SET = SOUND.split("---")
KEEP = "{sourceLabels: [__name__], action: keep, regex: 'DCGM_FI_DEV_.*|node_.*|kube_.*|up'}"
DROP = "remote_write: [{url: a, write_relabel_configs: [{source_labels: [__name__], regex: '%s', action: drop}]}]"


@pytest.fixture
def check(tmp_path):
    def check(*documents):
        texts = [one if isinstance(one, str) else json.dumps(one) for one in documents]
        (tmp_path / "all.yaml").write_text("\n---\n".join(texts))
        return diagnose(tmp_path / "all.yaml")

    return check


@pytest.mark.parametrize(
    ("metric", "is_needed"), [("kube_job_created|kube_.*_annotations", False), ("kube_pod_info", True)]
)
def test_a_filter_may_drop_the_records_that_no_bill_needs(check, metric, is_needed):
    diagnosis = check("scrape_configs: [{job_name: kube-state-metrics}]\n" + DROP % metric)
    assert ("remote_write_drops_inputs" in codes(diagnosis)) == is_needed


def merged(document, patch):
    """As `kubectl patch --type merge` does, except that an empty mapping replaces."""
    document, patch = (yaml.safe_load(one) if isinstance(one, str) and ":" in one else one for one in (document, patch))
    return _merged(document, patch)


def _merged(document, patch):
    if not (isinstance(document, dict) and isinstance(patch, dict) and patch):
        return patch
    both = document | {key: _merged(document.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in both.items() if value is not None}


def test_sound_manifests_have_no_finding(check):
    assert check(SOUND).findings == check(VALUES).findings == []


@pytest.mark.parametrize(
    ("index", "mistake", "code", "severity"),
    [
        (1, "metadata: {labels: null}", "monitor_not_selected", "error"),
        (1, "metadata: {labels: {release: prometheus}}", "monitor_not_selected", "error"),
        (0, "spec: {serviceMonitorSelector: null}", "monitor_not_selected", "error"),
        (1, "spec: {namespaceSelector: null}", "namespace_not_selected", "error"),
        (1, "spec: {namespaceSelector: {matchNames: [kube-system]}}", "namespace_not_selected", "error"),
        (0, "metadata: {namespace: elsewhere}", "namespace_not_selected", "error"),
        (1, "spec: {selector: {matchLabels: {app: dcgm}}}", "selector_matches_nothing", "warning"),
        (0, "spec: {retention: 30d}", "retention_too_short", "error"),
        (0, "spec: {retention: 33d}", "retention_too_short", "warning"),
        (0, "spec: {retentionSize: 200GB}", "size_limit_over_volume", "error"),
        (0, "spec: {retentionSize: null}", "no_size_limit", "warning"),
        (0, "spec: {storage: null}", "unsafe_storage", "warning"),
        (0, "spec: {storage: {volumeClaimTemplate: {spec: {storageClassName: nfs-a}}}}", "unsafe_storage", "error"),
    ],
)
def test_pasting_the_fix_mends_a_resource(check, index, mistake, code, severity):
    documents = SOUND.split("---")
    documents[index] = merged(documents[index], mistake)
    diagnosis = check(*documents)
    assert codes(diagnosis) == {code: severity}
    documents[index] = merged(documents[index], snippet(found(diagnosis, code)))
    assert check(*documents).findings == []


@pytest.mark.parametrize(
    ("mistake", "code", "severity"),
    [
        ("prometheus: {prometheusSpec: {retention: null}}", "retention_too_short", "error"),
        ("kube-state-metrics: null", "no_kube_labels", "warning"),
        ("defaultRules: {rules: {general: false}}", "no_watchdog", "warning"),
        (
            "prometheus-node-exporter: {extraArgs: [--collector.systemd, --collector.filesystem.x]}",
            "systemd_unreachable",
            "warning",
        ),
    ],
)
def test_pasting_the_fix_mends_values(check, mistake, code, severity):
    diagnosis = check(values := merged(VALUES, mistake))
    assert codes(diagnosis) == {code: severity}
    assert check(merged(values, snippet(found(diagnosis, code)))).findings == []


@pytest.mark.parametrize(
    ("document", "mistake", "expected", "fix"),
    [
        (VALUES, "defaultRules: {rules: {k8s: true}}", {"misplaced_key": "warning"}, "k8sPodOwner"),
        (VALUES, "alertmanager: {config: {route: {receiver: a}}}", {"receiver_undefined": "error"}, "- name: a"),
        (
            VALUES,
            "alertmanager: {config: {route: {receiver: a}, receivers: [{name: a}]}}",
            {"receiver_undefined": "error"},
            "- name: 'null'",
        ),
        (
            VALUES,
            "prometheus: {prometheusSpec: {additionalScrapeConfigs: {name: a, key: b}}}",
            {"misplaced_key": "error"},
            "additionalScrapeConfigsSecret:\n      enabled: true\n      name: a",
        ),
        (
            VALUES,
            "prometheus-node-exporter: {extraArgs: [--collector.infiniband]}",
            {"filesystem_exclusions_lost": "warning"},
            "mount-points-exclude",
        ),
        (PROMETHEUS, "spec: {additionalScrapeConfigs: [{job_name: weka}]}", {"misplaced_key": "error"}, "key: "),
        (
            PROMETHEUS,
            f"spec: {{remoteWrite: [{{url: 'https://m.example', writeRelabelConfigs: [{KEEP}]}}]}}",
            {"remote_write_drops_inputs": "error"},
            "DCGM_FI_PROF_SM_OCCUPANCY_RATIO|",
        ),
        (
            PROMETHEUS,
            f"spec: {{remoteWrite: [{{url: a, writeRelabelConfigs: [{KEEP}]}}, {{url: b}}]}}",
            {"remote_write_drops_inputs": "info"},
            "|tenant:.*",
        ),
        (
            "scrape_configs: []",
            DROP % "kube_.*",
            {"remote_write_drops_inputs": "error"},
            "Remove or narrow rule 1",
        ),
        (
            "scrape_configs: []",
            "tsdb: {out_of_order_time_window: 30m}",
            {"misplaced_key": "error"},
            "storage:\n  tsdb:\n    out_of_order_time_window: 30m",
        ),
        (
            "global: {scrape_interval: 5s}",
            "scrape_configs: [{job_name: dcgm}]",
            {"interval_too_short": "warning"},
            "scrape_interval: 15s",
        ),
        (
            "global: {}",
            "scrape_configs: [{job_name: f, metrics_path: /federate, params: {'match[]': [DCGM_FI_DEV_GPU_TEMP]}}]",
            {"federation_drops_inputs": "error"},
            "DCGM_FI_DEV_GPU_UTIL|",
        ),
        (
            "kind: ConfigMap",
            '{metadata: {name: c}, data: {a.csv: "DCGM_FI_DEV_GPU_UTIL, gauge, a\\n# DCGM_FI_PROF_SM_OCCUPANCY, a"}}',
            {"no_occupancy": "warning"},
            "\nDCGM_FI_PROF_SM_OCCUPANCY, gauge",
        ),
        (
            "dcgmExporter: {}",
            "dcgmExporter: {serviceMonitor: {enabled: true}}",
            {"monitor_not_selected": "warning"},
            "dcgmExporter:\n  serviceMonitor:\n    additionalLabels:\n      release:",
        ),
    ],
)
def test_other_mistakes(check, document, mistake, expected, fix):
    diagnosis = check(merged(document, mistake))
    assert codes(diagnosis) == expected and fix in found(diagnosis, *expected).remedy


@pytest.mark.parametrize(
    ("endpoint", "expected", "fix"),
    [
        ("{port: metrics}", {"port_not_found": "error"}, "port: gpu-metrics"),
        ("{port: 9400}", {"port_not_found": "error"}, "port: gpu-metrics"),
        (
            "{port: gpu-metrics, scrapeTimeout: 1m}",
            {"timeout_over_interval": "error"},
            "interval: 30s\nscrapeTimeout: 20s",
        ),
        ("{port: gpu-metrics, interval: 10m}", {"interval_too_long": "error"}, "interval: 15s"),
        ("{port: gpu-metrics, interval: 15s}", {"readings_repeat": "info"}, "value: '15000'"),
    ],
)
def test_an_endpoint(check, endpoint, expected, fix):
    diagnosis = check(PROMETHEUS, merged(MONITOR, f"spec: {{endpoints: [{endpoint}]}}"), SERVICE, DAEMON_SET)
    assert codes(diagnosis) == expected and fix in snippet(found(diagnosis, *expected))


def test_a_pod_monitor_goes_by_the_containers_port(check):
    for others in ((DAEMON_SET,), ()):
        assert snippet(found(check(PROMETHEUS, POD_MONITOR, *others), "port_not_found")) == "port: metrics"
    right = POD_MONITOR.replace("gpu-metrics", "metrics")
    assert check(PROMETHEUS, right, DAEMON_SET).findings == []
    assert codes(check(SOUND, right)) == {"duplicate_scrape": "warning"}
    assert codes(check(PROMETHEUS, right.replace("jobLabel: app", ""), DAEMON_SET)) == {"job_name_differs": "info"}


def test_a_monitor_for_kube_state_metrics(check):
    monitor = MONITOR.replace("nvidia-dcgm-exporter", "kube-state-metrics").replace("gpu-metrics", "http-metrics")
    assert codes(check(PROMETHEUS, monitor)) == {"port_not_found": "warning", "kube_state_relabelled": "warning"}


def test_says_what_is_not_among_the_files(check):
    def said(*documents):
        diagnosis = check(*documents)
        assert codes(diagnosis) == {}
        return " ".join(one.message for one in diagnosis.findings)

    assert "No Prometheus resource" in said(MONITOR, SERVICE) and "No Service" not in said(MONITOR, SERVICE)
    assert "No Service that it selects" in said(PROMETHEUS, MONITOR, DAEMON_SET)
    assert "No workload that it selects" in said(PROMETHEUS, POD_MONITOR.replace("gpu-metrics", "metrics"))
    assert "has no namespace" in said(PROMETHEUS, MONITOR, merged(SERVICE, "metadata: {namespace: null}"))
    assert "not valid YAML" in said("{kind: ConfigMap, metadata: {name: a}, data: {prometheus.yml: 'a: ['}}")
    assert "otherwise than by" in said(PROMETHEUS, MONITOR.replace("{port:", "{targetPort:"), SERVICE)
    assert "set no retention" in said("prometheus: {prometheusSpec: {replicas: 2}}")
    by_job = "remote_write: [{url: a, write_relabel_configs: [{source_labels: [job], regex: a, action: keep}]}]"
    assert "goes by job" in said(by_job)
    assert "not valid" in said(by_job.replace("[job], regex: a", "[__name__], regex: (a"))


def test_namespaces_selected_by_label(check):
    prometheus = merged(PROMETHEUS, "spec: {serviceMonitorNamespaceSelector: {matchLabels: {watched: 'yes'}}}")
    namespace = "kind: Namespace\nmetadata: {name: monitoring, labels: {watched: '%s'}}"
    assert len(unchecked(check(prometheus, MONITOR, SERVICE))) == 1
    assert check(prometheus, MONITOR, SERVICE, namespace % "yes").findings == []
    assert codes(check(prometheus, MONITOR, SERVICE, namespace % "no")) == {"namespace_not_selected": "error"}


def test_the_charts_selector(check):
    bare = merged(MONITOR, "metadata: {labels: null}")
    assert codes(check(bare, SERVICE)) == {"monitor_not_selected": "warning"}
    for spec in ("{}", "{serviceMonitorSelector: {}}"):
        values = merged(VALUES, f"prometheus: {{prometheusSpec: {spec}}}") if spec != "{}" else VALUES
        assert codes(check(values, bare, SERVICE)) == {"monitor_not_selected": "error"}
    opened = merged(VALUES, "prometheus: {prometheusSpec: {serviceMonitorSelectorNilUsesHelmValues: false}}")
    assert check(opened, bare, SERVICE).findings == []


def test_a_filter_is_judged_for_the_exporter_that_it_names(check):
    keep = DROP.replace("drop", "keep")
    for dropped in ("DCGM_FI_PROF_.*", "DCGM_.*", "DCGM_FI_DEV_GPU_UTIL"):
        assert codes(check(DROP % dropped)) == {"remote_write_drops_inputs": "error"}
    assert codes(check(keep % "DCGM_FI_DEV_.*|gpuledger_.*")) == {"remote_write_drops_inputs": "error"}
    for sound in (DROP % "go_.*|DCGM_FI_DEV_SM_CLOCK", keep % "amd_.*|tenant:.*", keep % "(?i)dcgm_.*|[[:alpha:]]+:.*"):
        assert check(sound).findings == []


def test_the_chart_without_the_operator(check):
    values = """
    server: {retention: 15d}
    alertmanager: {config: {route: {receiver: a}, receivers: [{name: a}]}}
    serverFiles: {prometheus.yml: {scrape_configs: [{job_name: dcgm, scrape_interval: 1s}]}}
    """
    assert codes(check(values)) == {"retention_too_short": "error", "interval_too_short": "warning"}


def test_a_dashboard(check):
    panels = [{"title": "Blank"}, {"title": "Hours", "targets": [{"expr": "increase(tenant:gpu_hours:rate1h[30d])"}]}]
    metadata = {"name": "d", "labels": {"grafana_dashboard": "true"}}
    data = {"d.json": json.dumps({"dashboard": {"title": "GPUs", "panels": panels}})}
    findings = check({"kind": "ConfigMap", "metadata": metadata, "data": data}).findings
    assert [one.code for one in findings] == [*["dashboard_not_loaded"] * 2, "panel_without_query", "rule_mistake"]
    assert snippet(findings[1]) == "metadata:\n  labels:\n    grafana_dashboard: '1'"


UTIL = "DCGM_FI_DEV_GPU_UTIL"
REQUESTS = 'kube_pod_container_resource_requests{resource="nvidia_com_gpu"}'


@pytest.mark.parametrize(
    ("name", "wrong", "words", "right"),
    [
        ("a", f"sum(rate({UTIL}[1h])) by (namespace)", "of a gauge", "rate(DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION[1h])"),
        ("a", f"sum(count by (pod) ({UTIL})) / 3600", "by 3600", f"sum(count_over_time({UTIL}[1h])) * 30 / 3600"),
        ("gpu_hours", f'count({UTIL}{{a="b"}} > 5)', "idle holder", f"count({UTIL} >= 0)"),
        ("cost", "avg(DCGM_FI_PROF_SM_OCCUPANCY) * 3.5", "by SM occupancy", f"count({UTIL}) * 3.5"),
        ("a", f"{UTIL}\n * on(pod, namespace) group_left()\n kube_pod_info", "joins", f"{UTIL} and on (pod) a"),
        ("queue_time", "rate(scheduler_scheduling_attempt_duration_seconds_bucket[5m])", "own attempts", "a - b"),
        ("GPUIdle", "tenant:gpu_utilization:avg < 5", "seven of eight", f"{UTIL} < 5"),
        ("held", f"sum({REQUESTS})", "wait or have ended", f"sum({REQUESTS} and on (uid) kube_pod_status_phase == 1)"),
        ("a", f"avg(avg_over_time({UTIL}[7d]))", "mean of each", f"avg(avg_over_time({UTIL}[5m]))"),
        ("a", "avg_over_time(DCGM_FI_PROF_SM_ACTIVE[5m]) < 20", "ratio", "100 * DCGM_FI_PROF_SM_ACTIVE < 20"),
        ("a", "rate(nvcre_hardware_failures_detected_total[1h]) > 0.5", "1,800", "rate(nvcre_reconcile_total[5m])"),
        ("a", "nvcre_goodput_ratio < 0.75 and nvcre_goodput_ratio > 0", "of 0", "nvcre_goodput_ratio > 0.5"),
        ("a", "avg(nvcre_nccl_algbw_gbs) by (nccl_test)", "message sizes", "avg by (size) (nvcre_nccl_algbw_gbs)"),
    ],
)
def test_a_rule_that_gives_a_wrong_figure(check, name, wrong, words, right):
    def rules(expression):
        return {"groups": [{"name": "g", "rules": [{"record": name, "expr": expression}]}]}

    finding = found(check(rules(wrong)), "rule_mistake")
    assert words in finding.message
    assert check(rules(right)).findings == check(rules(snippet(finding))).findings == []


@pytest.mark.parametrize("name", [*ON_KUBERNETES, "bare-metal"])
def test_rendered_files_have_no_fault(tmp_path, name):
    bare_metal = {"hosts": [{"nodes": "gpu[1-4]"}]}
    Stack(tmp_path / "out", "kubernetes" if name in ON_KUBERNETES else name, ON_KUBERNETES.get(name, bare_metal))
    assert codes(diagnose(tmp_path / "out")) == {}
