"""Labels and annotations that kube-state-metrics does not export, on a real Prometheus and in Helm values."""

import json
import re
from dataclasses import replace
from datetime import UTC, datetime

import pytest
import yaml

from gpuledger import Connection, diagnose
from gpuledger.simulator import SchedulerSpec, simulate_scheduler
from tests.monitoring.doctor.sites import codes, found, in_cluster, series, snippet, unchecked
from tests.pipeline.ingest.test_managed_services import GOOGLE_REFUSAL, has_pattern
from tests.pipeline.stand_in import Response, api_error, forward, forward_all, stand_in
from tests.testbed import prometheus

OURS = ("no_kube_labels", "fractions_hidden", "no_scheduler_metadata", "reservation_pod", "no_workload_labels")
HIDDEN, ESTIMATED = {"fractions_hidden": "error"}, {"no_scheduler_metadata": "info"}
# Each site's scheduler, the beginnings of the metrics and labels that it lacks, and what is to be found.
SITES = {
    "kai": ("kai", (), {}),
    "kai-no-annotations": ("kai", ("kube_pod_annotations",), {"reservation_pod": "warning"}),
    "kai-no-memory": ("kai", ("annotation_gpu_memory",), HIDDEN),
    "kai-no-group": ("kai", ("label_runai",), ESTIMATED),
    "hami": ("hami", ("hami_",), {}),
    "hami-both": ("hami", (), {}),
    "hami-gauges": ("hami", ("kube_pod_annotations",), {}),
    "hami-neither": ("hami", ("kube_pod_annotations", "hami_"), ESTIMATED),
    "volcano-neither": ("volcano", ("annotation_volcano", "volcano_"), ESTIMATED),
    "kueue": ("kueue", (), {}),
    "kueue-no-queue": ("kueue", ("label_kueue",), ESTIMATED),
}


def site_now(scheduler, lacking):
    """Returns the series of a simulated cluster as they were in its second hour, as if that were now."""
    cluster = simulate_scheduler(SchedulerSpec(datetime(2025, 3, 3, tzinfo=UTC), 3, scheduler, nodes=2))
    for one in cluster.series():
        at_present = one.values[(one.times_ms - cluster.start_ms) // 60_000 == 100]
        if len(at_present) and not one.labels["__name__"].startswith(lacking):
            labels = {name: value for name, value in one.labels.items() if not name.startswith(lacking)}
            yield replace(series("", {}, at_present[0], minutes=2), labels=labels)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with prometheus(tmp_path_factory.mktemp("real")) as running:
        running.load([one for name, site in SITES.items() for one in in_cluster(name, site_now(*site[:2]))])
        doubled = [
            replace(one, values=one.values * 2) if "memory_limit" in one.labels["__name__"] else one
            for one in site_now("hami", ())
        ]
        running.load(in_cluster("hami-oversubscribed", doubled))
        yield running


def findings_of(source, folder, settings="", site=None):
    (folder / "settings.toml").write_text(settings)
    connection = Connection(selector=f'cluster="{site}"', retries=0) if site else None
    diagnosis = diagnose(source, connection=connection, config=folder / "settings.toml")
    assert not [one for one in diagnosis.findings if one.code == "not_checked" and one.subject == "allowlists"]
    return diagnosis, {one.code: one.severity for one in diagnosis.findings if one.code in OURS}


@pytest.mark.parametrize("site", SITES)
def test_finds_what_a_schedulers_pods_lack(server, tmp_path, site):
    assert findings_of(server.url, tmp_path, site=site)[1] == SITES[site][2]


@pytest.mark.parametrize(
    ("key", "severity"),
    [
        ("node_label:nvidia.com/gpu.product", None),
        ("annotation:gpu-fraction", None),
        ("namespace_label:team", "error"),
        ("node_label:pool", "warning"),
        ("annotation:payer", "warning"),
        ("node_label:cloud.google.com/gke-spot", "info"),
    ],
)
def test_a_key_of_the_settings_is_an_error_only_if_it_is_known_not_to_be_exported(server, tmp_path, key, severity):
    _, codes = findings_of(server.url, tmp_path, f'[[team]]\nname_from = "{key}"', "kai")
    assert codes.get("no_kube_labels") == severity


def test_a_ledger_that_watches_the_api_server_needs_no_allowlist(server, tmp_path):
    settings = '[[source]]\nkubernetes = true\n[[team]]\nname_from = "namespace_label:team"'
    assert findings_of(server.url, tmp_path, settings, "kai-no-memory")[1] == {}


@pytest.mark.parametrize(
    "key", ["label:unit", "node_label:unit", "namespace_label:unit", "annotation:example.org/unit"]
)
def test_the_allowlist_that_it_prints_puts_helm_values_right(tmp_path, key):
    settings, path = f'[[team]]\nname_from = "{key}"', tmp_path / "values.yaml"
    values = {"prometheus": {"prometheusSpec": {"retention": "45d"}}, "grafana": {"enabled": True}}
    path.write_text(yaml.safe_dump(values | {"kube-state-metrics": {"metricLabelsAllowlist": ["pods=[team]"]}}))
    finding = found(findings_of(path, tmp_path, settings)[0], "no_kube_labels")
    assert key in finding.message
    path.write_text(yaml.safe_dump(values | yaml.safe_load(snippet(finding))))
    assert findings_of(path, tmp_path, settings)[1] == {}


def test_a_tenant_that_only_runais_gauge_shows_is_not_hidden(tmp_path):
    site = list(site_now("kai", ("kube_pod_annotations",)))
    pods = [one.labels for one in site if one.labels["__name__"] == "kube_pod_labels"]
    tenants = [pod for pod in pods if "label_runai_gpu_group" in pod and "reservation" not in pod["namespace"]]
    for pod in tenants:
        labels = {"pod_namespace": pod["namespace"], "pod_name": pod["pod"], "namespace": "runai", "pod": "exporter"}
        site.append(series("runai_allocated_gpu_count_per_pod", labels, 0.1, minutes=2))
    with prometheus(tmp_path / "server") as running:
        running.load(list(in_cluster("runai", site)))
        assert tenants and "reservation_pod" not in findings_of(running.url, tmp_path, site="runai")[1]


@pytest.mark.parametrize(
    ("site", "billable", "in_lower_case"), [("hami-gauges", True, True), ("kai-no-memory", False, False)]
)
def test_a_server_that_refuses_patterns_of_names_gets_the_same_verdict(server, tmp_path, site, billable, in_lower_case):
    def answer(request):
        if has_pattern(request):
            return api_error(400, GOOGLE_REFUSAL)
        if not in_lower_case:
            return forward_all(server, request)
        request.form = {key: re.sub(r"dcgm_fi_\w+", lambda m: m[0].upper(), text) for key, text in request.form.items()}
        reply = forward_all(server, request)
        return replace(reply, body=re.sub(rb'DCGM_FI_\w+|"UUID"|"modelName"', lambda m: m[0].lower(), reply.body))

    with stand_in(answer) as managed:
        diagnosis, _ = findings_of(managed.url, tmp_path, site=site)
    direct, _ = findings_of(server.url, tmp_path, site=site)
    assert (diagnosis.billable, codes(diagnosis), unchecked(diagnosis)) == (billable, codes(direct), unchecked(direct))


@pytest.mark.parametrize(
    ("site", "dropped", "settings", "named"),
    [
        ("hami-gauges", "hami_.*", "", ["hami_vgpu_memory_allocated_bytes"]),
        ("hami-both", "hami_.*", "", []),
        ("hami-both", "hami_.*|kube_pod_annotations", "", ["hami_vgpu_memory_allocated_bytes"]),
        ("hami-both", "hami_.*", '[billing]\nmodel = "active"', ["hami_container_device_utilization_ratio"]),
        ("hami-oversubscribed", "hami_.*", "", ["hami_gpu_memory_limit_bytes"]),
        ("kai", "hami_.*", "", []),
    ],
)
def test_a_filter_may_drop_only_the_gauges_that_no_bill_needs(server, tmp_path, site, dropped, settings, named):
    rule = {"source_labels": ["__name__"], "regex": dropped, "action": "drop"}
    config = yaml.safe_dump({"remote_write": [{"url": "http://store.example/write", "write_relabel_configs": [rule]}]})

    def answer(request):
        if request.path.endswith("/status/config"):
            return Response(json.dumps({"status": "success", "data": {"yaml": config}}).encode())
        return forward(server, request)

    with stand_in(answer) as filtering:
        diagnosis, _ = findings_of(filtering.url, tmp_path, settings, site)
    assert "remote-write" not in unchecked(diagnosis)
    assert codes(diagnosis).get("remote_write_drops_inputs") == ("error" if named else None)
    assert all(name in found(diagnosis, "remote_write_drops_inputs").message for name in named)


@pytest.mark.parametrize(("job", "is_reported"), [("hami-scheduler", True), ("node", False)])
def test_files_cannot_say_whether_a_bill_needs_a_scraped_schedulers_gauges(tmp_path, job, is_reported):
    rule = {"source_labels": ["__name__"], "regex": "hami_.*", "action": "drop"}
    remote = {"url": "http://store.example/write", "write_relabel_configs": [rule]}
    path = tmp_path / "prometheus.yml"
    path.write_text(yaml.safe_dump({"scrape_configs": [{"job_name": job}], "remote_write": [remote]}))
    messages = [one.message for one in diagnose(str(path)).findings if one.code == "not_checked"]
    assert any("Its filter drops hami_" in message for message in messages) == is_reported
