"""Labels and annotations that kube-state-metrics does not export, on a real Prometheus and in Helm values."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
import yaml

from gpuledger import Connection, diagnose
from gpuledger.simulator import SchedulerSpec, simulate_scheduler
from tests.monitoring.doctor.sites import found, in_cluster, series, snippet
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
