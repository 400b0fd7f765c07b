"""The DaemonSet on a real control plane, where the test plays the kubelet; and the systemd unit."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gpuledger.model.metrics import AGENT_PORT
from tests.agent.collector import attributes, collecting
from tests.agent.kubelet import pod
from tests.agent.node import UID, job_variables, subset
from tests.testbed.kubernetes import helm_alone, shared_cluster
from tests.testbed.servers import require

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/gpuledger"
ENDPOINT = "http://otel-collector:4318"
GCMS = "monitoring.enabled=true healthChecks.enabled=false monitoring.sink=otel monitoring.cluster=my-cluster".split()  # noqa: SIM905
BY_VARIABLE = ["monitoring.extraEnv[0].name=OTEL_EXPORTER_OTLP_ENDPOINT", f"monitoring.extraEnv[0].value={ENDPOINT}"]
BY_OPTIONS = [
    f"monitoring.sinkOpts[0]=otel_endpoint={ENDPOINT}",
    "monitoring.sinkOpts[1]=metric_resource_attributes={'environment': 'production'}",
]


def sets(*values):
    return [f"--set={value}" for value in values]


@pytest.fixture(scope="module")
def cluster():
    cluster = shared_cluster()
    cluster.add_node("agent-node", gpus=2, labels={"nvidia.com/gpu.present": "true"})
    cluster.add_node("agent-cpu-node")
    yield cluster
    cluster.kubectl("delete", "node", "agent-node", "agent-cpu-node")


@pytest.mark.parametrize(("values", "environment"), [(BY_VARIABLE, None), (BY_OPTIONS, "production")])
def test_gcms_commands_install_a_pod_that_runs(cluster, node, kubelet, values, environment):
    namespace = cluster.new_namespace()
    notes = cluster.helm("install", "gcm", CHART, "--namespace", namespace, *sets(*GCMS, *values)).stdout
    assert "the ledger's service and its volume of 50Gi" in notes

    def bound():
        specs = (one["spec"] for one in cluster.get("pods", namespace) if "gpuledger-agent" in one["metadata"]["name"])
        return [spec for spec in specs if spec.get("nodeName") == "agent-node"]

    cluster.until(bound)
    (spec,) = bound()
    assert "agent-cpu-node" not in str([one for one in cluster.get("pods", namespace) if "hostPID" in one["spec"]])
    cluster.helm("uninstall", "gcm", "--namespace", namespace)
    (container,) = spec["containers"]
    subset(spec, {"hostPID": True, "hostNetwork": None, "priorityClassName": "system-node-critical"})
    subset(container["securityContext"], {"runAsUser": 0, "privileged": False})
    kubelet.pods = [pod("vision/train", "GPU-1")]
    with collecting() as collector:

        def here(text):
            mount = container["volumeMounts"][0]["mountPath"]
            return text.replace(ENDPOINT, collector.url).replace(mount, str(kubelet.socket.parent))

        variables = {one["name"]: here(one.get("value", spec["nodeName"])) for one in container["env"]}
        assert variables["NVIDIA_VISIBLE_DEVICES"] == "all"
        variables |= node.environment | {"PATH": str(Path(sys.executable).parent)}
        own = [*node.own_files, "--kubelet-socket", kubelet.socket, "--once", "--push-interval=0.3"]
        command = [*container["command"], *map(here, container["args"])]
        assert f"--kubelet-socket={kubelet.socket}" in command
        subprocess.run([*command, *own], env=variables, check=True, timeout=60)
    _, held = map(attributes, collector.points("gpuledger_agent_utilization_ratio"))
    subset(held, {"cluster": "my-cluster", "Hostname": "agent-node", "namespace": "vision", "pod": "train"})
    assert attributes(collector.metrics[0].resource).get("environment") == environment
    assert not collector.points("gpuledger_agent_health_status")


def test_health_checks_alone_send_verdicts_by_the_charts_settings_to_their_own_sink(node):
    with collecting() as collector:
        values = f"enabled=true sink=otel cluster=berlin sinkOpts[0]=otel_endpoint={collector.url} gpuCount=16"
        flags = sets("service.enabled=false", *(f"healthChecks.{one}" for one in values.split()))
        settings, daemon_set = yaml.safe_load_all(helm_alone("template", CHART, *flags).stdout)
        (container,) = daemon_set["spec"]["template"]["spec"]["containers"]
        mounts = {one["name"]: one["mountPath"] for one in container["volumeMounts"]}
        wanted = {
            "sysfs": "--sysfs={}",
            "health-state": "--state-dir={}",
            "health-settings": "--health-config={}/health.toml",
        }
        assert {flag.format(mounts[name]) for name, flag in wanted.items()} <= set(container["args"])
        assert container["securityContext"]["privileged"]
        node.health_config.write_text(settings["data"]["health.toml"])
        # The node's own files come last, and so replace the container's paths.
        command = [*container["command"], *container["args"], *node.own_files, "--once", "--push-interval=0.3"]
        subprocess.run(
            command, env=node.environment | {"PATH": str(Path(sys.executable).parent)}, check=True, timeout=60
        )
    points = collector.points("gpuledger_agent_health_status")
    verdicts = {(attributes(point)["cluster"], attributes(point)["check"]): point.as_double for point in points}
    assert verdicts["berlin", "gpu_count"] == 2
    assert not collector.points("gpuledger_agent_utilization_ratio")


def test_the_agent_alone_from_a_package_with_every_value(cluster, tmp_path, field_data):
    cluster.add_definitions(field_data / "crds/monitoring.coreos.com_podmonitors.yaml")
    helm_alone("package", CHART, "--destination", tmp_path)
    (package,) = tmp_path.glob("*.tgz")
    values = "enabled=true sink=prometheus podMonitor.enabled=true mig=true interval=120 extraArgs={--push-interval,30}"
    values += " extraEnv[0].name=OTEL_EXPORTER_OTLP_TIMEOUT extraEnv[0].value=10"
    flags = sets("service.enabled=false", "healthChecks.enabled=true", *(f"monitoring.{one}" for one in values.split()))
    namespace = cluster.new_namespace()
    assert "It is privileged" in cluster.helm("install", "gpuledger", package, "-n", namespace, *flags).stdout
    made = cluster.get("daemonsets,podmonitors,deployments,services,persistentvolumeclaims", namespace)
    cluster.helm("uninstall", "gpuledger", "-n", namespace)
    assert [one["kind"] for one in made] == ["DaemonSet", "PodMonitor"]
    template, monitor = made[0]["spec"]["template"], made[1]["spec"]
    (container,) = template["spec"]["containers"]
    assert monitor["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    subset(container["ports"][0], {"name": monitor["podMetricsEndpoints"][0]["port"], "containerPort": AGENT_PORT})
    assert container["args"][-3:] == [f"--sink-opt=listen=0.0.0.0:{AGENT_PORT}", "--push-interval", "30"]


def test_gcms_shortest_command_and_a_wrong_sink():
    rendered = helm_alone("template", "gcm", CHART, *sets(*GCMS[:2]), "--show-only=templates/agent.yaml").stdout
    assert "--interval=60" in yaml.safe_load(rendered)["spec"]["template"]["spec"]["containers"][0]["args"]
    done = helm_alone("template", CHART, "--set=monitoring.sink=otel://localhost:4317", check=False)
    assert done.returncode and "prometheus" in done.stderr


OUTPUT = "monitoring.extraVolumeMounts[0].name=out monitoring.extraVolumeMounts[0].mountPath=/out"
VARIABLE = "monitoring.extraEnv[0].name=OTEL_EXPORTER_OTLP_ENDPOINT monitoring.extraEnv[0].value"


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ("monitoring.sink=otel", "needs an address"),
        ("monitoring.sink=otel monitoring.sinkOpts[0]=otel_endpoint=", "needs an address"),
        ("monitoring.extraArgs={--sink,otel}", "needs an address"),
        ("healthChecks.enabled=true healthChecks.sink=otel", "needs an address"),
        ("monitoring.sink=file monitoring.sinkOpts[0]=job_file_path=/tmp/a", "needs a path"),
        (f"monitoring.sink=file monitoring.sinkOpts[0]=file_path=/output/a {OUTPUT}", "cannot write /output/a"),
        ("healthChecks.enabled=true healthChecks.cluster=a monitoring.cluster=b", "differ"),
        (f"monitoring.sink=file monitoring.sinkOpts[0]=file_path=/out/a {OUTPUT}", ""),
        (f"monitoring.sink=otel monitoring.extraArgs={{-o,otel_endpoint={ENDPOINT}}}", ""),
        ("healthChecks.sink=otel", ""),
        ("monitoring.sink=otel monitoring.sinkOpts[0]=otel_endpoint=collector:4318", "must start with http"),
        (f"monitoring.sink=otel {VARIABLE}=collector:4318", "must start with http"),
        (f"monitoring.sink=otel {VARIABLE}=$(COLLECTOR)", ""),
        (f"monitoring.sinkOpts[0]=otel_endpoint={ENDPOINT}", "needs its sink"),
        ("healthChecks.enabled=true healthChecks.gpuCount=8 healthChecks.config=gpus=8", "the same setting"),
    ],
)
def test_a_sink_that_cannot_start_fails_when_rendering(values, said):
    done = helm_alone("template", CHART, *sets(GCMS[0], *values.split()), check=False)
    assert bool(done.returncode) == bool(said) and said in done.stderr


def test_health_checks_alone_also_use_the_sink_and_cluster_under_monitoring():
    values = sets("healthChecks.enabled=true", "monitoring.sink=prometheus", "monitoring.cluster=berlin")
    rendered = helm_alone("template", CHART, "--show-only=templates/agent.yaml", *values).stdout
    (container,) = yaml.safe_load(rendered)["spec"]["template"]["spec"]["containers"]
    assert {"--health-only", "--sink=prometheus", "--cluster=berlin"} <= set(container["args"])


def test_a_sites_own_choice_of_nodes_replaces_the_known_labels():
    flags = ("--show-only=templates/agent.yaml", *sets(GCMS[0], "monitoring.nodeSelector.pool=gpu"))
    spec = yaml.safe_load(helm_alone("template", CHART, *flags).stdout)["spec"]["template"]["spec"]
    assert (spec["nodeSelector"], spec["affinity"]) == ({"pool": "gpu"}, {})


def test_before_apparmor_had_a_field_it_had_an_annotation():
    flags = ("--kube-version=1.29.4", "--show-only=templates/agent.yaml", *sets(GCMS[0]))
    template = yaml.safe_load(helm_alone("template", CHART, *flags).stdout)["spec"]["template"]
    key = f"container.apparmor.security.beta.kubernetes.io/{template['spec']['containers'][0]['name']}"
    assert template["metadata"]["annotations"] == {key: "unconfined"}


def test_systemd_takes_the_unit_and_rates_its_exposure_under_three_of_ten(tmp_path):
    require("systemd-analyze")
    unit, text = tmp_path / "gpuledger-agent.service", (DEPLOY / "systemd/gpuledger-agent.service").read_text()
    unit.write_text(text.replace("/opt/gpuledger/bin", str(Path(sys.executable).parent)))
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0 and unit.name not in verified.stderr, verified.stderr
    rated = subprocess.run(
        ["systemd-analyze", "security", "--offline=true", "--threshold=30", unit], capture_output=True
    )
    assert rated.returncode == 0, rated.stdout.decode()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's process")
def test_the_units_options_and_capabilities_are_enough_to_name_another_users_job(node):
    text = (DEPLOY / "systemd/gpuledger-agent.service").read_text()
    options = re.search(r'"AGENT_OPTIONS=(.*)"', text)[1].replace("/var/lib/gpuledger-agent", str(node.folder))
    kept = "".join(f",+{name.lower()}" for name in re.findall(r"CAP_(\w+)", text))
    variables = {name: str(value) for name, value in job_variables(7).items()}
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, user=UID, env=variables) as job:
        (node.proc.root / str(job.pid)).symlink_to(f"/proc/{job.pid}")
        node.cards[0].run(job.pid)
        node.once(*shlex.split(options), before=("setpriv", f"--bounding-set=-all{kept}", "--inh-caps=-all"))
    subset(node.records()[0], {"job_id": 7, "job_uid": UID, "job_user": "ada", "job_account": "nlp"})
