"""The Kubernetes files against the chart's keys, promtool, amtool and a real API server with the operator's CRDs."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from gpuledger.monitoring.stack.kubernetes.chart import CHART_VERSION
from tests.monitoring.stack.rendered import ODD_NAME, ON_KUBERNETES, Stack, tool
from tests.testbed.kubernetes import helm_alone, program, shared_cluster

VALUES = "values/kube-prometheus-stack.yaml"
# The chart's list has no entry below a key whose default is an empty map, or a map of Kubernetes' own.
FREE_FORM = re.compile(
    r"(prometheus\.prometheusSpec\.(resources|storageSpec|externalLabels|thanos)"
    r"|alertmanager\.alertmanagerSpec\.(storage|resources))\..*"
)
# Read in the values of the subcharts, and in the chart's template for data sources.
UNLISTED = re.compile(
    r"grafana\.(persistence|deploymentStrategy|envValueFrom|grafana\.ini|sidecar\.datasources\.url)(\..*)?"
    r"|prometheus-node-exporter\.(hostNetwork|extraHostVolumeMounts)|"
    r"kube-state-metrics\.(metric(LabelsAllowlist|AnnotationsAllowList)|prometheus\.monitor\.sampleLimit)"
)
# The keys of the chart's prometheusSpec that its template does not copy into the resource as they are.
ONLY_IN_THE_CHART = re.compile(r".*NilUsesHelmValues|storageSpec|additionalScrapeConfigs|thanos")


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    return {name: Stack(tmp_path_factory.mktemp(name), "kubernetes", fleet) for name, fleet in ON_KUBERNETES.items()}


def key_paths(values, above=""):
    for key, value in values.items():
        yield above + key
        if isinstance(value, dict):
            yield from key_paths(value, f"{above}{key}.")


def test_every_key_is_the_charts(stacks, field_data):
    listed = set((field_data / f"crds/kube-prometheus-stack-{CHART_VERSION}-values-keys.txt").read_text().split())
    patches = [
        stacks["existing"][f"patches/{name}.yaml"]
        for name in ("label-allowlist", "node-exporter", "prometheus", "tenants")
    ]
    keys = {
        key for values in (stacks["default"][VALUES], stacks["chart"][VALUES], *patches) for key in key_paths(values)
    }
    assert len(keys & listed) > 100
    assert [key for key in sorted(keys - listed) if not (FREE_FORM.fullmatch(key) or UNLISTED.fullmatch(key))] == []


def test_the_api_server_accepts_every_manifest(stacks, field_data, tmp_path):
    cluster = shared_cluster()
    cluster.add_definitions(*field_data.glob("crds/monitoring.coreos.com_*.yaml"))
    manifests = [one for stack in stacks.values() for one in stack.documents("manifests/*")]
    namespaces = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
        for name in {one["metadata"].get("namespace", "default") for one in manifests} - {"default"}
    ]
    cluster.kubectl("apply", "--filename=-", stdin=yaml.safe_dump_all(namespaces))
    checking = ("apply", "--server-side", "--dry-run=server", "--validate=strict")
    done = cluster.kubectl(*checking, *(f"--filename={stack.folder}/manifests" for stack in stacks.values()))
    assert done.stdout.count("serverside-applied") == len(manifests)
    assert {one["kind"] for one in manifests} >= {
        "PodMonitor",
        "ServiceMonitor",
        "PrometheusRule",
        "StatefulSet",
        "Role",
    }

    values = stacks["chart"][VALUES]["prometheus"]["prometheusSpec"]
    spec = {key: value for key, value in values.items() if not ONLY_IN_THE_CHART.fullmatch(key)}
    spec["storage"] = values["storageSpec"]
    spec["thanos"] = {"objectStorageConfig": values["thanos"]["objectStorageConfig"]["existingSecret"]}
    specs = [
        spec,
        stacks["openshift"]["patches/cluster-monitoring-config.yaml"]["prometheusK8s"],
        spec | {"retension": "1d"},
    ]
    specs[1]["storage"] = {"volumeClaimTemplate": specs[1].pop("volumeClaimTemplate")}
    resource = {"apiVersion": "monitoring.coreos.com/v1", "kind": "Prometheus", "metadata": {"name": "gpus"}}
    for own, refused in zip(specs, (False, False, True), strict=True):
        done = cluster.kubectl(*checking, "--filename=-", stdin=json.dumps(resource | {"spec": own}), check=False)
        assert bool(done.returncode) == refused, done.stderr

    for name in ("username", "password"):
        (tmp_path / "grafana-admin").mkdir(exist_ok=True)
        (tmp_path / "grafana-admin" / name).write_text("x")
    # The rest need the chart and the GPU Operator.
    commands = [one for one in stacks["default"].result.commands if one.startswith(("kubectl create", "kubectl apply"))]
    environment = {"KUBECONFIG": cluster.folder / "kubeconfig", "HOME": cluster.folder, "SECRETS": tmp_path}
    environment["PATH"] = f"{Path(program('kubectl')).parent}:{os.defpath}"
    script = ["bash", "-euo", "pipefail", "-c", "\n".join(commands)]
    subprocess.run(script, env=environment, cwd=stacks["default"].folder, check=True, timeout=120)
    assert "grafana-admin" in [one["metadata"]["name"] for one in cluster.get("secrets", "monitoring")]
    assert "gpuledger-dcgm-exporter" in [one["metadata"]["name"] for one in cluster.get("podmonitors", "monitoring")]

    def is_refused(namespace, sample_limit):
        spec = {"selector": {}, "podMetricsEndpoints": [], "sampleLimit": sample_limit}
        monitor = {"kind": "PodMonitor", "metadata": {"name": "own", "namespace": namespace}, "spec": spec}
        done = cluster.kubectl(*checking, "--filename=-", stdin=json.dumps(resource | monitor), check=False)
        assert not done.returncode or "sampleLimit of 50000 at most" in done.stderr
        return done.returncode

    try:
        cluster.until(lambda: is_refused("default", 50_001))
        assert not is_refused("default", 50_000) and not is_refused("monitoring", 50_001)
    finally:
        cluster.kubectl("delete", f"--filename={stacks['default'].folder}/manifests/sample-limit.yaml")


def test_promtool_and_amtool_accept_what_is_inside(stacks, tmp_path):
    for name in ("default", "chart", "existing", "openshift"):
        assert stacks[name]["manifests/rules.yaml"]["spec"] == stacks[name]["rules/gpuledger.yml"]
    tool(
        "promtool",
        "check",
        "rules",
        *(path for stack in stacks.values() for path in stack.folder.glob("**/gpuledger*.yml")),
    )
    plain = stacks["plain"]
    assert plain["manifests/prometheus-config.yaml"]["data"]["prometheus.yml"] == plain.text(
        "prometheus/prometheus.yml"
    )
    added = stacks["chart"][VALUES]["prometheus"]["prometheusSpec"]["additionalScrapeConfigs"]
    (tmp_path / "added.yml").write_text(json.dumps({"scrape_configs": added}))
    # Debian builds Prometheus without Kubernetes discovery, so its promtool cannot read those blocks.
    config = plain["prometheus/prometheus.yml"]
    jobs = [*config["scrape_configs"], *config["alerting"]["alertmanagers"]]
    roles = {own["role"] for job in jobs for own in job.pop("kubernetes_sd_configs", [])}
    assert roles == {"pod", "endpointslice", "node"}
    (tmp_path / "plain.yml").write_text(json.dumps(config))
    # The tokens that they name are mounted in the pod.
    tool("promtool", "check", "config", "--syntax-only", tmp_path / "plain.yml", tmp_path / "added.yml")
    for name, values in (("default", VALUES), ("chart", VALUES), ("plain", "values/prometheus.yaml")):
        (tmp_path / f"{name}.am").write_text(json.dumps(stacks[name][values]["alertmanager"]["config"]))
    tool("amtool", "check-config", *tmp_path.glob("*.am"))


def test_a_name_with_braces_comes_out_of_helms_templating_as_text(stacks, tmp_path):
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("apiVersion: v2\nname: probe\nversion: 1.0.0\n")
    (tmp_path / "templates/labels.yaml").write_text("{{ tpl (toYaml .Values.prometheus.prometheusSpec) . }}")
    spec = yaml.safe_load(helm_alone("template", tmp_path, "--values", stacks["chart"].folder / VALUES).stdout)
    assert spec["externalLabels"] == {"cluster": ODD_NAME, "region": "no", "tier": "1e3"}
    assert spec["additionalScrapeConfigs"][0]["static_configs"][0]["labels"]["cluster"] == ODD_NAME


def test_our_own_chart_takes_its_values_and_its_pods_are_scraped(stacks):
    stack, chart = stacks["chart"], Path(__file__).parents[3] / "deploy/helm/gpuledger"
    given = [
        f"--values={stack.folder}/values/gpuledger.yaml",
        f"--set-file=settings={stack.folder}/settings/gpuledger.toml",
    ]
    rendered = helm_alone(
        "template", "gpuledger", chart, *given, "--api-versions=monitoring.coreos.com/v1/ServiceMonitor"
    ).stdout
    objects = {one["kind"]: one for one in yaml.safe_load_all(rendered) if one}
    monitor, pod = objects["ServiceMonitor"], objects["DaemonSet"]["spec"]["template"]
    assert monitor["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    assert monitor["spec"]["sampleLimit"] > stack[VALUES]["prometheus"]["prometheusSpec"]["sampleLimit"]
    spec = stack["manifests/monitor-gpuledger-agent.yaml"]["spec"]
    assert spec["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert spec["podMetricsEndpoints"][0]["port"] in [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
    sources = tomllib.loads(objects["ConfigMap"]["data"]["gpuledger.toml"])["source"]
    assert [source["cluster"] for source in sources] == [ODD_NAME] * 2


@pytest.mark.parametrize(
    ("name", "order"),
    [
        # The service's monitor needs the operator's definitions, and the exporter needs the counters.
        (
            "default",
            ["kube-prometheus-stack --version", "manifests/", "/publish", "install gpuledger", "patch", "report"],
        ),
        # Prometheus's pod mounts the token that the service's chart makes.
        ("plain", ["install gpuledger", "secret generic gpuledger-metrics", "install prometheus", "doctor", "report"]),
    ],
)
def test_the_steps_come_in_an_order_that_works(stacks, name, order):
    assert re.search(".*".join(map(re.escape, order)), " ".join(stacks[name].result.commands))


def test_the_dcgm_monitor(stacks):
    (endpoint,) = stacks["default"]["manifests/monitor-dcgm-exporter.yaml"]["spec"]["podMetricsEndpoints"]
    # The container's port, and not the Service's gpu-metrics.
    assert (endpoint["port"], endpoint["interval"], endpoint["honorLabels"]) == ("metrics", "15s", True)
    node = ["__meta_kubernetes_pod_node_name"]
    assert endpoint["relabelings"] == [
        {"targetLabel": "job", "replacement": "dcgm-exporter"},
        {"sourceLabels": node, "targetLabel": "instance"},
        {"sourceLabels": node, "targetLabel": "node"},
        # Or a free GPU would seem to be held by the exporter.
        {"action": "labeldrop", "regex": "namespace|pod|container"},
    ]


def test_the_exporter_collects_our_counters_as_often_as_it_is_scraped_and_only_once(stacks):
    interval = {"name": "DCGM_EXPORTER_INTERVAL", "value": "15000"}
    operator, alone = (
        stacks["default"]["values/gpu-operator.yaml"]["dcgmExporter"],
        stacks["plain"]["values/dcgm-exporter.yaml"],
    )
    assert interval in operator["env"] and interval in alone["extraEnv"]
    assert operator["serviceMonitor"] == alone["serviceMonitor"] == {"enabled": False}
    counters = stacks["default"]["manifests/dcgm-counters.yaml"]
    assert counters["metadata"]["name"] == operator["config"]["name"]
    assert counters["data"]["dcgm-metrics.csv"] == alone["customMetrics"]
    assert "DCGM_FI_PROF_SM_OCCUPANCY," in alone["customMetrics"]


def test_kube_state_metrics_is_scraped_once_with_its_own_labels(stacks):
    (endpoint,) = stacks["chart"]["manifests/monitor-kube-state-metrics.yaml"]["spec"]["endpoints"]
    assert (endpoint["port"], endpoint["honorLabels"]) == ("http", True)
    assert [stacks[name][VALUES]["kubeStateMetrics"]["enabled"] for name in ("default", "chart")] == [True, False]
    assert "manifests/monitor-kube-state-metrics.yaml" not in stacks["default"].result.files


def test_the_values_avoid_the_usual_mistakes(stacks):
    values = stacks["chart"][VALUES]
    assert values["defaultRules"]["rules"]["general"] is True and "k8s" not in values["defaultRules"]["rules"]
    assert [job["job_name"] for job in values["prometheus"]["prometheusSpec"]["additionalScrapeConfigs"]] == ["weka"]
    exporter = values["prometheus-node-exporter"]
    flags = {flag.partition("=")[0].removeprefix("--collector.") for flag in exporter["extraArgs"]}
    assert flags >= {"systemd", "infiniband", "filesystem.mount-points-exclude", "filesystem.fs-types-exclude"}
    assert exporter["extraHostVolumeMounts"][0]["mountPath"] == "/var/run/dbus"


def test_the_tenants_limit_is_not_that_of_the_sources_of_the_bill(stacks):
    patched = stacks["existing"]["patches/label-allowlist.yaml"] | stacks["existing"]["patches/tenants.yaml"]
    for values in (stacks["default"][VALUES], patched):
        assert values["prometheus"]["prometheusSpec"]["sampleLimit"] == 50_000
        assert values["kube-state-metrics"]["prometheus"]["monitor"]["sampleLimit"] > 10**7


def test_dashboards_have_the_label_that_the_sidecar_selects(stacks):
    sidecar, holders = (
        stacks["default"][VALUES]["grafana"]["sidecar"],
        stacks["default"].documents("manifests/dashboard-*"),
    )
    assert holders
    for holder in holders:
        assert (
            holder["metadata"]["labels"][sidecar["dashboards"]["label"]] == sidecar["dashboards"]["labelValue"] == "1"
        )
        (text,) = holder["data"].values()
        assert json.loads(text)["panels"]


def test_beside_an_existing_release_only_additions_are_rendered(stacks):
    stack = stacks["existing"]
    assert VALUES not in stack.result.files
    selected = [one for one in stack.documents("manifests/*") if one["apiVersion"].startswith("monitoring.")]
    assert len(selected) == 4 and {one["metadata"]["labels"]["release"] for one in selected} == {"theirs"}
    assert not {"remoteWrite", "retention", "replicas"} & set(
        stack["patches/prometheus.yaml"]["prometheus"]["prometheusSpec"]
    )


def test_the_allowlist_has_the_labels_that_the_settings_match_on(tmp_path):
    (tmp_path / "settings.toml").write_text('[[team]]\nname = "a"\nmatch = { "label:example.org/unit" = "a" }\n')
    stack = Stack(tmp_path / "out", "kubernetes", config=tmp_path / "settings.toml")
    pods, namespaces, _ = stack[VALUES]["kube-state-metrics"]["metricLabelsAllowlist"]
    assert pods.startswith("pods=[app,team,job_id,training_run,") and pods.endswith(",example.org/unit]")
    assert namespaces == "namespaces=[team,app.kubernetes.io/part-of,example.org/unit]"


def test_openshift_gets_its_cluster_label_on_the_way_out(stacks):
    server = stacks["openshift"]["patches/cluster-monitoring-config.yaml"]["prometheusK8s"]
    assert "cluster" not in server["externalLabels"]
    assert server["remoteWrite"][0]["writeRelabelConfigs"][-1] == {"targetLabel": "cluster", "replacement": ODD_NAME}
    assert not any(
        one["metadata"]["namespace"].startswith("openshift-") for one in stacks["openshift"].documents("manifests/*")
    )
