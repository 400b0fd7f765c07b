"""The chart on a real control plane, with its pod's two containers run as processes under the chart's own account."""

import base64
import json
import os
import secrets
import subprocess
from contextlib import ExitStack
from pathlib import Path

import yaml

from gpuledger import Ledger
from tests.certification.benches import until
from tests.certification.kubelet import kubelet
from tests.deploy.test_chart import CHART, as_on_a_node, values_file
from tests.testbed.kubernetes import helm_alone, program, shared_cluster
from tests.testbed.servers import _free_address, prometheus


class Installation:
    """`namespace` has a kubelet. Certifications may also run in `spare`, and not in `home`, which has the release."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self._stack, self.cluster = folder, stack, (cluster := shared_cluster())
        self.home, self.namespace, self.spare = (cluster.new_namespace(s) for s in ("restricted", *["privileged"] * 2))
        self.nodes = [f"cert-{self.namespace[-4:]}-{number}" for number in (1, 2, 3)]
        for node in self.nodes:
            labels = {"kubernetes.io/hostname": node, "nvidia.com/gpu.product": "NVIDIA-H100", "clique": self.namespace}
            cluster.add_node(node, gpus=8, labels=labels)
        stack.callback(cluster.kubectl, "delete", "nodes", *self.nodes)
        stack.enter_context(kubelet(cluster, self.namespace, self.nodes))
        values = values_file(folder, controller={"enabled": True, "namespaces": [self.namespace, self.spare]})
        cluster.helm("install", "gpuledger", CHART, "-n", self.home, values)
        stack.callback(cluster.helm, "uninstall", "gpuledger", "-n", self.home)
        cluster.until(lambda: not cluster.kubectl("get", "certifications,workflows", check=False).returncode)
        cluster.until(lambda: cluster.get("pods", self.home) and self.read_secret("gpuledger-controller", "token"))
        (pod,), self.address = cluster.get("pods", self.home), _free_address()
        self._service, self._controller = (
            as_on_a_node(cluster, self.home, pod, folder / "node", self.address, name)
            for name in ("gpuledger", "controller")
        )
        self.ledger = Ledger(self._controller[1]["GPULEDGER_LEDGER"])

    def read_secret(self, name: str, key: str) -> str:
        secret = json.loads(self.cluster.kubectl("get", "secret", name, "-n", self.home, "-o=json").stdout)
        return base64.b64decode(secret.get("data", {}).get(key, "")).decode()

    def start_controller(self, *flags: str, without: str = "") -> tuple[subprocess.Popen, Path]:
        """Returns the process and its log. `without` is a namespace to take off its list."""
        command, environment = self._controller
        command = [*(word for word in command if word != f"--namespace={without}"), *flags]
        token = (self.folder / "node/controller-token/token").read_text()
        environment = environment | {
            "KUBECONFIG": str(self.cluster.kubeconfig_for(token, self.folder / f"{secrets.token_hex(4)}.kubeconfig")),
            "PATH": f"{environment['PATH']}{os.pathsep}{Path(program('kubectl')).parent}",
            "HOME": str(self.folder),
        }
        return self._start([*command, "--lease-seconds=2"], environment)

    def start_scraping(self):
        """Starts the service, and a Prometheus with what the operator would make of the chart's ServiceMonitor."""
        self._start(*self._service)
        flags = "--api-versions=monitoring.coreos.com/v1/ServiceMonitor", "--show-only=templates/servicemonitor.yaml"
        (endpoint,) = yaml.safe_load(helm_alone("template", "gpuledger", CHART, *flags).stdout)["spec"]["endpoints"]
        scrape = {
            "job_name": "gpuledger",
            "metrics_path": endpoint["path"],
            "honor_labels": endpoint.get("honorLabels", False),
            "authorization": {"credentials": self.read_secret(**endpoint["authorization"]["credentials"])},
            "static_configs": [{"targets": [self.address], "labels": {"namespace": self.home}}],
        }
        config = self.folder / "prometheus.json"
        config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}))
        return self._stack.enter_context(prometheus(self.folder / "prometheus", flags=[f"--config.file={config}"]))

    def apply(self, name: str, *categories: dict, namespace: str = "", check: bool = True, **spec: object):
        spec = {"target": {"labels": {"clique": self.namespace}}, "defaults": {"image": "stand-in"}} | spec
        spec |= {"launcher": {"pollSeconds": 0.4} | spec.get("launcher", {}), "categories": categories}
        metadata = {"name": name, "namespace": namespace or self.namespace}
        manifest = {"apiVersion": "gpuledger.io/v1alpha1", "kind": "Certification", "metadata": metadata, "spec": spec}
        return self.kubectl(
            "apply", "--filename=-", stdin=json.dumps(manifest, default=str), check=check, namespace=namespace
        )

    def kubectl(self, *arguments: object, namespace: str = "", **options: object):
        return self.cluster.kubectl(*arguments, "--namespace", namespace or self.namespace, **options)

    def wait_for(self, name: str, reason: str, namespace: str = "") -> dict:
        """Returns a Certification's status, once that has this reason."""
        wanted = f"--for=jsonpath={{.status.reason}}={reason}"
        done = self.kubectl("wait", f"certification/{name}", wanted, "--timeout=120s", check=False, namespace=namespace)
        found = self.kubectl("get", "certification", name, "--output=json", namespace=namespace).stdout
        assert not done.returncode, "\n".join([found, *(log.read_text() for log in self.folder.glob("*.log"))])
        return json.loads(found)["status"]

    def _start(self, command: list[str], environment: dict[str, str]) -> tuple[subprocess.Popen, Path]:
        with (log := self.folder / f"{secrets.token_hex(4)}.log").open("wb") as file:
            process = subprocess.Popen(command, env=environment, cwd=self.folder, stdout=file, stderr=file)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process, log


def until_logged(log: Path, text: str) -> None:
    until(lambda: text in log.read_text())
