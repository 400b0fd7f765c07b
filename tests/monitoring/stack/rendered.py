"""Renders a stack for a test, and reads it back."""

import subprocess
from pathlib import Path

import yaml

from gpuledger.api.stack import render_stack
from tests.testbed.servers import require

ODD_NAME = """gpu "one" {{ .Release.Name }} it's: {a} #b \\ é"""
# As much of a description as every way of running Prometheus takes.
COMMON = {
    "cluster": ODD_NAME,
    "region": "no",
    "nodes": 256,
    "tenant_namespaces": r'tenant-[a-z]{2,}|a"b\.c',
    "prometheus": {"external_labels": {"tier": "1e3"}},
    "alerts": {"webhook": "https://hooks.example/all", "critical_webhook": "https://hooks.example/pager"},
    "grafana": {"postgres": "db.example:5432", "loki": "http://loki.example", "tempo": "http://tempo.example:3100"},
    "remote_write": [
        {
            "url": "https://mimir.example/api/v1/push",
            "tenant": "gpu-1",
            "token_secret": "mimir",
            "keep": ["(?i)node_.*"],
        },
        {"url": "http://receive.example:19291/api/v1/receive", "kind": "thanos", "tenant": "gpus"},
        {"url": "http://victoria.example:8428/api/v1/write", "kind": "victoriametrics"},
    ],
    "federation": {"addresses": ["one.example:9090", "two.example:9090"]},
}
WEKA = {"scrape": {"weka": ["weka.example:8080"]}}
MONITORED = {
    "storage_class": "local-nvme",
    "slurm_namespace": "slurm",
    "agent_namespace": "gpuledger",
    "service_namespace": "gpuledger",
    "health_checks": True,
}
THANOS = {"thanos": {"image": "thanos:v1"}}
ON_KUBERNETES = {
    "default": {},
    "chart": COMMON | WEKA | THANOS | {"kubernetes": MONITORED | {"kube_state_namespace": "kube-system"}},
    "existing": COMMON | WEKA | {"thanos": {}, "kubernetes": MONITORED | {"existing": True, "release": "theirs"}},
    "openshift": COMMON | {"kubernetes": MONITORED | {"flavour": "openshift"}},
    "plain": COMMON | WEKA | {"kubernetes": MONITORED | {"flavour": "plain", "dcgm_from": "chart"}},
}


class Stack:
    def __init__(self, folder: Path, target: str, fleet: dict | Path | None = None, **options) -> None:
        self.folder = folder
        self.result = render_stack(folder, target=target, fleet=fleet, **options)

    def text(self, name: str) -> str:
        return (self.folder / name).read_text()

    def documents(self, pattern: str) -> list[dict]:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        return [one for path in sorted(self.folder.glob(pattern)) for one in yaml.load_all(path.read_text(), loader)]

    def __getitem__(self, name: str) -> dict:
        (document,) = self.documents(name)
        return document

    def command_of(self, unit: str) -> list[str]:
        lines = self.text(f"systemd/{unit}.service").replace("\\\n", "").splitlines()
        return next(line for line in lines if line.startswith("ExecStart=")).removeprefix("ExecStart=").split()

    @property
    def codes(self) -> set[str]:
        return {finding.code for finding in self.result.findings}


def tool(*command: object) -> str:
    require(str(command[0]))
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
