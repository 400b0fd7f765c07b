"""Renders a stack for machines with systemd.

Paths in prometheus.yml are relative, so it also runs where it is rendered.
"""

from gpuledger.core.hostlist import expand
from gpuledger.model.metrics import AGENT_PORT
from gpuledger.monitoring.stack import units
from gpuledger.monitoring.stack.alerting import alertmanager_config, general_rules
from gpuledger.monitoring.stack.context import SERVICE_SECRET, RenderContext
from gpuledger.monitoring.stack.counters import counter_file
from gpuledger.monitoring.stack.dashboards import dashboards
from gpuledger.monitoring.stack.documents import NOTICE, Document, given, json_text
from gpuledger.monitoring.stack.fleet import Hosts
from gpuledger.monitoring.stack.haproxy_logs import config_for_file
from gpuledger.monitoring.stack.ledger_settings import add_settings, ask_for_first_bill
from gpuledger.monitoring.stack.rendering import Rendering
from gpuledger.monitoring.stack.rules import rule_groups
from gpuledger.monitoring.stack.server_config import (
    ask_for_allowlists,
    data_sources,
    prometheus_config,
    static_job,
    static_jobs,
    token_secrets,
)

_SECRETS = "secrets"
_DASHBOARDS = "/var/lib/grafana/dashboards/gpuledger"
_GRAFANA_SECRETS = "/etc/grafana/secrets.env"
_ACCOUNT = "id prometheus || sudo useradd --system --no-create-home --shell /usr/sbin/nologin prometheus"
_PROGRAM = "/opt/gpuledger/bin/gpuledger"
_INSTALL = (
    "sudo python3 -m venv /opt/gpuledger",
    'sudo /opt/gpuledger/bin/pip install -c "$SOURCE/constraints.txt" "$SOURCE"',
)
_COPY = "sudo cp -r --backup=numbered"


def render(context: RenderContext) -> Rendering:
    out = Rendering()
    _add_prometheus(context, out)
    out.add_yaml("alertmanager/alertmanager.yml", alertmanager_config(context.fleet.alerts))
    on_nodes, on_server = units.for_nodes(context), units.for_server(context)
    out.files |= {f"systemd/node/{name}.service": text for name, text in on_nodes.items()}
    out.files |= {f"systemd/server/{name}.service": text for name, text in on_server.items()}
    _add_node_steps(context, out, list(on_nodes))
    _add_server_steps(context, out, list(on_server))
    _add_grafana(context, out)
    if context.fleet.scrape.kube_state_metrics:
        ask_for_allowlists(context, out)
    if context.fleet.grafana.loki:
        _add_shipper(context, out, context.fleet.grafana.loki)
    if context.installs_service:
        _add_service(context, out)
    else:
        out.step("Check that it can be billed from:", f"gpuledger doctor http://{context.fleet.bare_metal.prometheus}")
    return out


def _add_node_steps(context: RenderContext, out: Rendering, services: list[str]) -> None:
    programs, counters = "node-exporter", []
    if context.fleet.dcgm:
        out.files["dcgm-exporter/counters.csv"] = counter_file(context.fleet.counters)
        programs = "DCGM, dcgm-exporter and node-exporter"
        counters = [f"sudo install -D --backup=numbered -m 644 dcgm-exporter/counters.csv {units.COUNTER_FILE}"]
    out.step(f"On each GPU node, with {programs} installed:", _ACCOUNT, *counters, *_start_commands("node", services))
    if _has_agent(context):
        out.files["agent/environment"] = f"{NOTICE}AGENT_OPTIONS=--sink prometheus -o listen=0.0.0.0:{AGENT_PORT}\n"
        out.step(
            "On each GPU node, install gpuledger's agent:",
            *_INSTALL,
            "sudo install -D --backup=numbered -m 644 agent/environment /etc/gpuledger/agent",
            'sudo install -m 644 "$SOURCE/deploy/systemd/gpuledger-agent.service" /etc/systemd/system/',
            _start_command(["gpuledger-agent"]),
        )


def _has_agent(context: RenderContext) -> bool:
    return context.fleet.bare_metal.agent or not context.fleet.dcgm


def _add_shipper(context: RenderContext, out: Rendering, loki_url: str) -> None:
    path = context.fleet.logs.haproxy_file
    out.files["alloy/config.alloy"] = config_for_file(path, context.fleet.cluster, loki_url)
    out.step(
        "For the tenants' requests, give HAProxy `option httplog`, and name each backend `TENANT` or `TENANT_...`. "
        f"On its host, install Grafana Alloy, and let the user `alloy` read `{path}`. Then:",
        f"{_COPY} alloy/config.alloy /etc/alloy/",
        "sudo systemctl enable alloy && sudo systemctl restart alloy",
    )


def _add_service(context: RenderContext, out: Rendering) -> None:
    own = context.fleet.bare_metal
    urls = [f"http://{own.prometheus}"]
    if context.size.shards > 1:
        urls = [f"http://{units.THANOS_QUERY}"] if context.fleet.thanos else []
    settings = add_settings(context, out, urls, "Its `url` is that of the query layer which joins the shards.")
    lines = ["[Service]", "ExecStart=", f"ExecStart={_PROGRAM} serve --listen={own.service}"]
    lines.append(f"EnvironmentFile={_token_folder(context)}/environment")
    out.files["systemd/ledger/gpuledger.service.d/stack.conf"] = NOTICE + "\n".join([*lines, ""])
    out.step(
        "On the server, install gpuledger's service:",
        "id gpuledger || sudo useradd --system --user-group --home-dir /var/lib/gpuledger gpuledger",
        *_INSTALL,
        f"sudo install -D --backup=numbered -m 640 -g gpuledger {settings} /etc/gpuledger/gpuledger.toml",
        'sudo install -m 644 "$SOURCE/deploy/systemd/gpuledger.service" /etc/systemd/system/',
        *_start_commands("ledger", ["gpuledger"]),
    )
    ledger = "GPULEDGER_LEDGER=/var/lib/gpuledger GPULEDGER_CONFIG=/etc/gpuledger/gpuledger.toml"
    ask_for_first_bill(out, f"sudo -u gpuledger env {ledger} {_PROGRAM}", next(iter(urls), None))


def _token_folder(context: RenderContext) -> str:
    return f"{context.fleet.bare_metal.config_dir}/{_SECRETS}/{SERVICE_SECRET}"


def _ask_for_metrics_token(context: RenderContext, out: Rendering) -> None:
    """Adds the step that makes a token, once as Prometheus reads it and once as the service does."""
    folder = _token_folder(context)
    make = "test -s token || openssl rand -hex 24 > token"
    copy = "sed s/^/GPULEDGER_METRICS_TOKEN=/ token > environment"
    out.step(
        "On the server, make the token with which Prometheus reads the service's metrics, and nothing else:",
        _ACCOUNT,
        f"sudo install -d -m 700 -o prometheus {folder}",
        f"sudo -u prometheus sh -ec 'cd {folder}; {make}; {copy}'",
    )


def _add_prometheus(context: RenderContext, out: Rendering) -> None:
    own, jobs, cluster = context.fleet.bare_metal, context.options.jobs, {"cluster": context.fleet.cluster}
    of_gpus = {"scrape_interval": context.gpu_interval, "honor_labels": True}
    scraped = [_node_job(jobs.dcgm, own.dcgm_port, of_gpus)] if context.fleet.dcgm else []
    scraped.append(_node_job(jobs.node, own.node_exporter_port, {}))
    scraped += [_node_job(jobs.agent, AGENT_PORT, of_gpus)] if _has_agent(context) else []
    scraped += static_jobs(context, _SECRETS)
    itself = [
        static_job("prometheus", [own.prometheus], cluster),
        static_job("alertmanager", [own.alertmanager], cluster),
    ]
    alertmanager = {"static_configs": [{"targets": [own.alertmanager]}]}
    shards = context.size.shards
    for shard in range(shards):
        mine = [_limit_to_shard(job, shard, shards) for job in scraped] if shards > 1 else scraped
        config = prometheus_config(context, [*mine, *itself], "rules/*.yml", alertmanager, _SECRETS)
        config["global"]["external_labels"] |= {"prometheus_shard": str(shard)} if shards > 1 else {}
        suffix = f"-shard-{shard}" if shards > 1 else ""
        out.add_yaml(f"prometheus/prometheus{suffix}.yml", config)
    out.add_yaml("prometheus/rules/gpuledger.yml", {"groups": rule_groups(context.options)})
    out.add_yaml("prometheus/rules/general.yml", {"groups": [general_rules()]})
    out.files["prometheus/targets/nodes.json"] = json_text(_targets(context))


def _targets(context: RenderContext) -> list[Document]:
    """Returns the file of targets. A node's address has no port, so that one file serves every exporter on the node."""
    groups: dict[str, Document] = {}
    for hosts in context.hosts or (Hosts(nodes="localhost"),):
        labels = given(cluster=context.fleet.cluster, rack=hosts.rack, owner=hosts.owner, gpu_type=hosts.gpu_type)
        for node, address in zip(expand(hosts.nodes), expand(hosts.addresses or hosts.nodes), strict=True):
            groups.setdefault(node, {"targets": [address], "labels": {"node": node, **labels}})
    return list(groups.values())


def _node_job(name: str, port: int, more: Document) -> Document:
    return {
        "job_name": name,
        **more,
        "file_sd_configs": [{"files": ["targets/*.json"]}],
        "relabel_configs": [
            {"source_labels": ["__address__"], "replacement": f"${{1}}:{port}", "target_label": "__address__"},
            {"source_labels": ["node"], "target_label": "instance"},
        ],
    }


def _limit_to_shard(job: Document, shard: int, shards: int) -> Document:
    """Limits a job to one shard's nodes.

    It hashes the address without its port, so a node's exporters stay together.
    """
    choice = [
        {"source_labels": ["__address__"], "modulus": shards, "target_label": "__tmp_shard", "action": "hashmod"},
        {"source_labels": ["__tmp_shard"], "regex": str(shard), "action": "keep"},
    ]
    return job | {"relabel_configs": [*choice, *job.get("relabel_configs", [])]}


def _add_server_steps(context: RenderContext, out: Rendering, services: list[str]) -> None:
    own, sharded = context.fleet.bare_metal, context.size.shards > 1
    folder = own.config_dir
    for name in token_secrets(context):
        if name == SERVICE_SECRET and context.installs_service:
            _ask_for_metrics_token(context, out)
        else:
            out.step(
                f"On the server, put a bearer token in `{folder}/{_SECRETS}/{name}/token`, for `prometheus` alone."
            )
    if context.fleet.thanos:
        instruction = (
            f"Put the bucket's configuration in `{units.bucket_file(context)}`, for `prometheus` alone. "
            "Run `thanos-compact` on only one server of all that use the bucket."
        )
        if sharded:
            instruction += (
                " Give `thanos-query` every shard's sidecar as an `--endpoint`, on an address that it can reach."
            )
        out.step(instruction)
    choose_shard = [f'{_COPY} "prometheus/prometheus-shard-$SHARD.yml" {folder}/prometheus.yml'] if sharded else []
    out.step(
        f"On {'the server of each shard, with its number in SHARD' if sharded else 'the server'}:",
        _ACCOUNT,
        f"sudo mkdir -p {folder}",
        f"sudo install -d -o prometheus {own.data_dir}",
        f"{_COPY} prometheus/. alertmanager/. {folder}/",
        *choose_shard,
        f"sudo promtool check config {folder}/prometheus.yml",
        f"amtool check-config {folder}/alertmanager.yml",
        *_start_commands("server", services),
    )


def _start_commands(folder: str, services: list[str]) -> list[str]:
    return [f"{_COPY} systemd/{folder}/. /etc/systemd/system/", _start_command(services)]


def _start_command(services: list[str]) -> str:
    names = " ".join(services)
    return f"sudo systemctl daemon-reload && sudo systemctl enable {names} && sudo systemctl restart {names}"


def _add_grafana(context: RenderContext, out: Rendering) -> None:
    address = units.THANOS_QUERY if context.fleet.thanos else context.fleet.bare_metal.prometheus
    out.add_yaml("grafana/provisioning/datasources/gpuledger.yaml", data_sources(context, f"http://{address}"))
    provider = {"name": "gpuledger", "folder": "GPUs", "type": "file", "options": {"path": _DASHBOARDS}}
    out.add_yaml("grafana/provisioning/dashboards/gpuledger.yaml", {"apiVersion": 1, "providers": [provider]})
    out.files |= {
        f"grafana/dashboards/{name}.json": json_text(one) for name, one in dashboards(context.options).items()
    }
    lines, secrets = [f"EnvironmentFile={_GRAFANA_SECRETS}"], "`GF_SECURITY_ADMIN_PASSWORD=...`"
    if postgres := context.fleet.grafana.postgres:
        database = {"TYPE": "postgres", "HOST": postgres, "NAME": "grafana", "USER": "grafana", "SSL_MODE": "require"}
        lines += [f"Environment=GF_DATABASE_{key}={value}" for key, value in database.items()]
        secrets += " and `GF_DATABASE_PASSWORD=...`"
    out.files["systemd/grafana/grafana-server.service.d/gpuledger.conf"] = NOTICE + "\n".join(["[Service]", *lines, ""])
    out.step(
        f"Where Grafana is installed, put {secrets} in `{_GRAFANA_SECRETS}`, for root alone. Then:",
        f"sudo mkdir -p {_DASHBOARDS}",
        f"sudo cp -r grafana/dashboards/. {_DASHBOARDS}/",
        "sudo cp -r grafana/provisioning/. /etc/grafana/provisioning/",
        *_start_commands("grafana", ["grafana-server"]),
    )
