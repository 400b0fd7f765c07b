"""The chart, on a real control plane. No container runs there, so the test plays the kubelet."""

import base64
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
import yaml

import gpuledger
from tests.pipeline.stand_in import Response, stand_in
from tests.scenario import Books, job_table
from tests.schedule.helpers import until
from tests.testbed import s3
from tests.testbed.kubernetes import helm_alone, shared_cluster
from tests.testbed.servers import _free_address

CHART = Path(__file__).parents[2] / "deploy/helm/gpuledger"
SECRET = "/var/run/secrets/gpuledger/exporter/token"


def values_file(folder, **values):
    (folder / "values.json").write_text(json.dumps(values))
    return f"--values={folder / 'values.json'}"


def as_on_a_node(cluster, namespace, pod, root, address, container_name="gpuledger"):
    """The container's command and environment, with its volumes under `root` and its port on loopback."""
    (container,) = (one for one in pod["spec"]["containers"] if one["name"] == container_name)
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    maps = {one["metadata"]["name"]: one["data"] for one in cluster.get("configmaps", namespace)}
    secrets = {
        one["metadata"]["name"]: {key: base64.b64decode(value).decode() for key, value in one["data"].items()}
        for one in cluster.get("secrets", namespace)
    }

    def moved(text):
        for mount in container["volumeMounts"]:
            text = text.replace(mount["mountPath"] + "/", f"\0{mount['name']}/")
        return text.replace("\0", f"{root}/")

    for mount in container["volumeMounts"]:
        volume, folder = volumes[mount["name"]], root / mount["name"]
        folder.mkdir(parents=True, exist_ok=True)
        files = maps[volume["configMap"]["name"]] if "configMap" in volume else {}
        for name, text in (secrets[volume["secret"]["secretName"]] if "secret" in volume else files).items():
            (folder / name).write_text(moved(text))
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    }
    for source in container.get("envFrom", ()):
        environment |= secrets[source["secretRef"]["name"]]
    for variable in container["env"]:
        own = variable.get("valueFrom", {}).get("secretKeyRef")
        environment[variable["name"]] = secrets[own["name"]][own["key"]] if own else moved(variable["value"])
    command = [*container["command"], *container["args"]]
    for port in container.get("ports", ()):
        command[command.index(f"--listen=0.0.0.0:{port['containerPort']}")] = f"--listen={address}"
    return command, environment


def test_it_installs_its_pod_runs_and_an_upgrade_keeps_the_token(tmp_path):
    cluster, address = shared_cluster(), _free_address()
    namespace = cluster.new_namespace(pod_security="restricted")
    cluster.kubectl("create", "secret", "generic", "exporter", "--from-literal=token=open-sesame", "-n", namespace)
    page = b'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a",Hostname="n1",namespace="lab",pod="train"} 50\n'
    with stand_in(lambda request: Response(page)) as exporter:
        source = f'[[source]]\ntargets = ["{exporter.url}"]\nscrape_every = "1s"\nbearer_token_file = "{SECRET}"'
        values = values_file(
            tmp_path,
            settings=f'[[team]]\ncsv = "teams.csv"\n{source}',
            files={"teams.csv": "namespace,team\nlab,vision\n"},
            secrets=["exporter"],
            pathPrefix="/gpus",
            ingress={"enabled": True, "host": "gpus.example.org", "tlsSecret": "tls"},
        )
        cluster.helm("install", "books", CHART, "-n", namespace, values)
        cluster.until(lambda: cluster.get("pods", namespace))
        (pod,), (service,) = cluster.get("pods", namespace), cluster.get("services", namespace)
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        command, environment = as_on_a_node(cluster, namespace, pod, tmp_path / "node", address)
        token, metrics_token = environment["GPULEDGER_ADMIN_TOKEN"], environment["GPULEDGER_METRICS_TOKEN"]
        process = subprocess.Popen(command, env=environment, cwd=tmp_path)
        try:
            with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client:
                until(lambda: process.poll() is not None or len(exporter.requests) > 1)
                for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                    assert client.get(pod["spec"]["containers"][0][probe]["httpGet"]["path"]).status_code == 200
                assert client.get("/metrics").status_code == 401
                client.headers["Authorization"] = f"Bearer {metrics_token}"
                assert "gpuledger_schedule_running 1.0" in client.get("/metrics").text
                assert client.get("/gpus/api/v1/report").status_code == 401
                client.headers["Authorization"] = f"Bearer {token}"
                hosts = {"gpus.example.org": 200, f"gpuledger-books.{namespace}.svc:8080": 200, "other.example": 400}
                assert {h: client.get("/gpus/api/v1/report", headers={"Host": h}).status_code for h in hosts} == hosts
            process.terminate()
            assert process.wait(pod["spec"]["terminationGracePeriodSeconds"]) == 0
        finally:
            process.kill()
            process.wait()
    assert exporter.requests[0].headers["Authorization"] == "Bearer open-sesame"
    assert [row["team"] for row in gpuledger.Ledger(environment["GPULEDGER_LEDGER"]).report().rows] == ["vision"]

    cluster.helm("upgrade", "books", CHART, "-n", namespace, "--set=image.tag=next")
    (deployment,) = cluster.get("deployments", namespace)
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}
    _, after = as_on_a_node(cluster, namespace, deployment["spec"]["template"], tmp_path / "upgraded", address)
    assert (after["GPULEDGER_ADMIN_TOKEN"], after["GPULEDGER_METRICS_TOKEN"]) == (token, metrics_token)
    cluster.helm("uninstall", "books", "-n", namespace)
    (claim,) = cluster.get("persistentvolumeclaims", namespace)
    assert "deletionTimestamp" not in claim["metadata"]


def test_an_upgrade_to_replicas_on_a_shared_ledger(tmp_path, new_shared_ledger):
    cluster, books = shared_cluster(), Books(tmp_path / "books", place=new_shared_ledger())
    namespace = cluster.new_namespace(pod_security="restricted")
    variables = {"GPULEDGER_LEDGER": books.ingest(job_table("1,nlp,1,0,1")).path, **s3.ENVIRONMENT}
    literals = (f"--from-literal={name}={value}" for name, value in variables.items())
    cluster.kubectl("create", "secret", "generic", "ledger", *literals, "-n", namespace)
    cluster.helm("install", "books", CHART, "-n", namespace, "--set=replicas=0")
    values = values_file(tmp_path, replicas=2, sharedLedger={"existingSecret": "ledger"})
    cluster.helm("upgrade", "books", CHART, "-n", namespace, values)
    cluster.until(lambda: len(cluster.get("pods", namespace)) == 2)
    pod, (claim,) = cluster.get("pods", namespace)[0], cluster.get("persistentvolumeclaims", namespace)
    assert "persistentVolumeClaim" not in json.dumps(pod["spec"]) and "deletionTimestamp" not in claim["metadata"]
    _, environment = as_on_a_node(cluster, namespace, pod, tmp_path / "node", _free_address())
    assert environment.items() >= s3.ENVIRONMENT.items()
    report = subprocess.check_output(["gpuledger", "report", "--format=json"], env=environment, cwd=tmp_path)
    assert [row["team"] for row in json.loads(report)["rows"]] == ["nlp"]
    assert any((tmp_path / "node/ledger/cache/gpuledger/files").iterdir())


def test_the_operators_schema_takes_the_service_monitor(tmp_path, field_data):
    cluster = shared_cluster()
    namespace = cluster.new_namespace()
    cluster.add_definitions(field_data / "crds/monitoring.coreos.com_servicemonitors.yaml")
    wanted = {"interval": "2m", "scrapeTimeout": "30s", "sampleLimit": 5_000_000, "labels": {"release": "stack"}}
    wanted["tokenSecret"] = {"name": "ours"}
    cluster.helm("install", "1.0", CHART, "-n", namespace, values_file(tmp_path, metrics={"serviceMonitor": wanted}))
    (monitor,), (service,) = cluster.get("servicemonitors", namespace), cluster.get("services", namespace)
    assert monitor["metadata"]["labels"]["release"] == "stack"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    (endpoint,) = monitor["spec"]["endpoints"]
    assert (endpoint["port"], endpoint["interval"]) == (service["spec"]["ports"][0]["name"], "2m")
    assert endpoint["authorization"]["credentials"] == {"name": "ours", "key": "token"}
    assert (endpoint["scrapeTimeout"], endpoint["honorLabels"], monitor["spec"]["sampleLimit"]) == ("30s", True, 5e6)


def test_by_default_there_is_a_monitor_where_the_operator_is_and_no_controller():
    def render(*flags):
        return {
            one["kind"]: one for one in yaml.safe_load_all(helm_alone("template", "gpuledger", CHART, *flags).stdout)
        }

    assert render().keys() == {"ConfigMap", "Deployment", "PersistentVolumeClaim", "Secret", "Service"}
    operator = "--api-versions=monitoring.coreos.com/v1/ServiceMonitor"
    monitor = render(operator)["ServiceMonitor"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    credentials = {"credentials": {"name": "gpuledger-metrics", "key": "token"}}
    assert monitor["spec"]["endpoints"] == [
        {"port": "http", "path": "/metrics", "honorLabels": True, "authorization": credentials}
    ]
    assert "ServiceMonitor" not in render(operator, "--set=metrics.serviceMonitor.enabled=false")
    own = render("--set=metrics.serviceMonitor.enabled=true,metrics.serviceMonitor.honorLabels=false")
    assert own["ServiceMonitor"]["spec"]["endpoints"][0]["honorLabels"] is False


@pytest.mark.parametrize(
    ("settings", "first_host"),
    [
        ("", "gpuledger"),
        ('[service] # ours\npath_prefix = "/a"', "gpuledger"),
        ('[service.proxy]\naddresses = ["10.0.0.0/8"]', "gpuledger"),
        ('[service.oidc]\nclient_id = "gpuledger"', "gpuledger"),
        ('[service]\nhosts = ["mine"]', "mine"),
        ('service.hosts = ["mine"]', "mine"),
    ],
)
def test_host_names_are_added_unless_the_settings_have_some(tmp_path, settings, first_host):
    only = "--show-only=templates/configmap.yaml"
    rendered = helm_alone("template", "gpuledger", CHART, only, values_file(tmp_path, settings=settings)).stdout
    service = tomllib.loads(yaml.safe_load(rendered)["data"]["gpuledger.toml"])["service"]
    assert service["hosts"][0] == first_host
    assert service.items() >= tomllib.loads(settings).get("service", {}).items()


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("replicas=2", "sharedLedger"),
        ("replica=1", "replica"),
        ("controller=null,rbac=null", "--reset-then-reuse-values"),
        (
            ",".join(f"metrics.serviceMonitor.{x}" for x in ("enabled=true", "interval=59s", "scrapeTimeout=1m")),
            "longer",
        ),
        ("ingress.enabled=true", "ingress.host"),
        ("persistence.size=lots", "size"),
        ("controller.enabled=true", "controller.namespaces"),
        ("controller.enabled=true,controller.namespaces={default}", "a namespace of their own"),
        ("controller.enabled=true,controller.namespaces={a},sharedLedger.existingSecret=b", "controller.existingClaim"),
        ("controller.enabled=true,controller.namespaces={a},service.enabled=false", "service.enabled"),
    ],
)
def test_bad_values_are_refused(value, said):
    done = helm_alone("template", CHART, f"--set={value}", check=False)
    assert done.returncode and said in done.stderr


def test_it_passes_lint_and_has_the_packages_version():
    helm_alone("lint", "--strict", CHART)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == gpuledger.__version__
