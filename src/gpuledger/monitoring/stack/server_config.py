"""The parts of prometheus.yml, node-exporter's flags and Grafana's data sources that every target shares."""

from collections.abc import Sequence

from gpuledger.monitoring.stack.context import SERVICE_SECRET, RenderContext
from gpuledger.monitoring.stack.documents import Document, given
from gpuledger.monitoring.stack.forwarding import remote_write
from gpuledger.monitoring.stack.options import DATASOURCE_UID
from gpuledger.monitoring.stack.rendering import Rendering

# Every further unit would be five more series on each node.
UNITS = ("nvidia-fabricmanager", "nvidia-persistenced", "kubelet", "containerd", "chronyd?", "sshd?", "nv_peer_mem")
NODE_EXPORTER_FLAGS = (
    "--collector.infiniband",
    "--collector.systemd",
    f"--collector.systemd.unit-include=({'|'.join(UNITS)})[.]service",
    "--collector.processes",
    "--collector.nvme",
    "--no-collector.fibrechannel",
    "--no-collector.ipvs",
    "--no-collector.btrfs",
)


def prometheus_config(
    context: RenderContext, jobs: Sequence[Document], rule_files: str, alertmanager: Document, secrets: str
) -> Document:
    """Returns prometheus.yml. `secrets` is the folder that has a subfolder for each secret."""
    remotes = [
        remote_write(context, remote) | (bearer(secrets, remote.token_secret) if remote.token_secret else {})
        for remote in context.fleet.remote_write
    ]
    intervals = {"scrape_interval": context.other_interval, "evaluation_interval": context.other_interval}
    return {
        "global": {**intervals, "scrape_timeout": context.timeout, "external_labels": context.external_labels},
        "storage": {"tsdb": {"out_of_order_time_window": context.out_of_order_window}},
        "rule_files": [rule_files],
        "alerting": {"alertmanagers": [alertmanager]},
        "scrape_configs": list(jobs),
        **given(remote_write=remotes),
    }


def bearer(secrets: str, name: str) -> Document:
    return {"authorization": {"credentials_file": f"{secrets}/{name}/token"}}


def token_secrets(context: RenderContext) -> list[str]:
    """Returns the names of the secrets that hold Prometheus's bearer tokens."""
    fleet = context.fleet
    remote = {remote.token_secret for remote in fleet.remote_write if remote.token_secret}
    return sorted(remote | ({SERVICE_SECRET} if context.service_addresses else set()))


def static_job(name: str, addresses: Sequence[str], labels: dict[str, str], **more: object) -> Document:
    return {"job_name": name, **more, "static_configs": [given(targets=list(addresses), labels=labels)]}


def static_jobs(context: RenderContext, secrets: str) -> list[Document]:
    scrape, jobs = context.fleet.scrape, context.options.jobs
    labels = {"cluster": context.fleet.cluster}
    every = [
        static_job(jobs.kube_state, scrape.kube_state_metrics, labels, honor_labels=True),
        static_job(jobs.slurm, scrape.slurm, labels),
        static_job(jobs.schedulers, scrape.schedulers, labels, honor_labels=True),
        static_job(jobs.weka, scrape.weka, labels | {"storage": "weka"}),
        # The service's series name the clusters that they are about, so they get no `cluster` label here.
        static_job(jobs.service, context.service_addresses, {}, honor_labels=True, **bearer(secrets, SERVICE_SECRET)),
    ]
    return [job for job in every if "targets" in job["static_configs"][0]]


def ask_for_allowlists(context: RenderContext, out: Rendering) -> None:
    """Adds the flags for a kube-state-metrics that the stack scrapes and does not install."""
    out.add_yaml("kube-state-metrics/arguments.yaml", context.allowlists.as_flags())
    out.step("Give your kube-state-metrics the flags in `kube-state-metrics/arguments.yaml`, merged with its own.")


def further_data_sources(context: RenderContext) -> list[Document]:
    urls = {"Loki": context.fleet.grafana.loki, "Tempo": context.fleet.grafana.tempo}
    return [{"name": name, "type": name.lower(), "url": url, "access": "proxy"} for name, url in urls.items() if url]


def data_sources(context: RenderContext, prometheus_url: str) -> Document:
    own = {"name": "Prometheus", "type": "prometheus", "uid": DATASOURCE_UID, "access": "proxy", "isDefault": True}
    details = {
        "url": context.fleet.grafana.prometheus or prometheus_url,
        "jsonData": {"timeInterval": context.other_interval},
    }
    return {"apiVersion": 1, "datasources": [own | details, *further_data_sources(context)]}
