"""The rendered bare-metal stack, started with its units' own commands, scraping a moment of the simulated fleet."""

import json
import re
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import gpuledger
from gpuledger.api.stack import size_stack
from gpuledger.simulator import FleetSpec, simulate
from tests.monitoring.stack.history import panels_of, without_data
from tests.monitoring.stack.rendered import Stack
from tests.simulator.truth import truth_of
from tests.testbed import Server, prometheus
from tests.testbed.servers import _free_address, _running, _wait, require

CLUSTER = 'lab "1" {a}'
MOMENT_SECONDS = 90 * 60
# What the simulator's Prometheus added, and this one has to add for itself.
TARGET_LABELS = ("container", "endpoint", "instance", "job", "namespace", "pod", "service")


def pages_of(fleet):
    """Each exporter's page, by its node's name, and that of kube-state-metrics."""
    pages = defaultdict(list)
    start_ms = fleet.start_ms + MOMENT_SECONDS * 1000
    for series in fleet.series(start_ms, start_ms + 30_000):
        labels = dict(series.labels)
        name, page = labels.pop("__name__"), labels.get("Hostname", "kube-state-metrics")
        added = [key for key in TARGET_LABELS if key in labels]
        if name.startswith("kube_"):
            added = [
                key
                for key in added
                if key == "instance" or labels[key].startswith(("kube-state", "monitoring", "http"))
            ]
        own = {key.removeprefix("exported_"): value for key, value in labels.items() if key not in added}
        pairs = ",".join(f"{key}={json.dumps(value)}" for key, value in own.items())
        pages[page].append(f"{name}{{{pairs}}} {float(series.values[0])!r}\n")
    return pages


@contextmanager
def serving(host, port, lines, posted=None):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, body=None):
            body = "".join(lines).encode() if body is None else body
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posted.extend((self.path, alert["labels"]) for alert in message["alerts"])
            self.do_GET(b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def the_service(stack, folder, address):
    """`gpuledger serve` with the rendered settings, command and token. Only its waits are shorter."""
    folder.mkdir()
    settings = stack.text("settings/gpuledger.toml").replace('"5m"', '"3s"').replace('"1m"', '"1s"')
    (folder / "gpuledger.toml").write_text(settings)
    unit = dict(re.findall(r"(?m)^(\w+)=(.+)", stack.text("systemd/ledger/gpuledger.service.d/stack.conf")))
    program = [str(Path(sys.executable).with_name("gpuledger")), *unit["ExecStart"].split()[1:]]
    places = [f"GPULEDGER_LEDGER={folder / 'ledger'}", f"GPULEDGER_CONFIG={folder / 'gpuledger.toml'}"]
    with _running(["env", *places, Path(unit["EnvironmentFile"]).read_text().strip(), *program], folder, address, ""):
        yield


def query(url, expression):
    reply = httpx.get(f"{url}/api/v1/query", params={"query": expression}, trust_env=False, timeout=60)
    return [(one["metric"], float(one["value"][1])) for one in reply.raise_for_status().json()["data"]["result"]]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    require("prometheus-alertmanager")
    folder = tmp_path_factory.mktemp("site")
    start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=2)
    fleet = simulate(FleetSpec(start, hours=2, nodes=3, replicas=1, incidents=False))
    pages, alerts = pages_of(fleet), []
    nodes = [node.name for node in fleet.world.nodes]
    card = fleet.world.nodes[0].cards[0].uuid
    pages[nodes[0]].append(f'DCGM_FI_DEV_XID_ERRORS{{gpu="0",UUID="{card}",Hostname="{nodes[0]}",err_code="79"}} 79\n')
    with ExitStack() as running:
        dcgm_port = node_port = 0
        for number, node in enumerate(nodes, 1):
            dcgm_port = running.enter_context(serving(f"127.0.0.{number}", dcgm_port, pages[node]))
            node_port = running.enter_context(serving(f"127.0.0.{number}", node_port, ["node_load1 1\nnode_load5 1\n"]))
        other = f"127.0.0.1:{running.enter_context(serving('127.0.0.1', 0, pages['kube-state-metrics'], alerts))}"
        written = running.enter_context(prometheus(folder / "written"))
        addresses = {"prometheus": _free_address(), "alertmanager": _free_address(), "service": _free_address()}
        places = {"config_dir": str(folder / "etc"), "data_dir": str(folder / "data"), "packages": "debian"}
        description = {
            "cluster": CLUSTER,
            "scrape_interval": "2s",
            "scrape_timeout": "2s",
            "hosts": [
                {"nodes": ",".join(nodes), "addresses": "127.0.0.[1-3]", "rack": "r1", "owner": "lab", "gpu_type": "x"}
            ],
            "bare_metal": addresses | places | {"dcgm_port": dcgm_port, "node_exporter_port": node_port},
            "scrape": {"kube_state_metrics": [other]},
            "alerts": {f"{name}webhook": f"http://{other}/{name}" for name in ("", "critical_", "watchdog_")},
            "remote_write": [{"url": f"{written.url}/api/v1/write", "kind": "prometheus"}],
            "federation": {"addresses": [addresses["prometheus"]]},
        }
        stack = Stack(folder / "out", "bare-metal", description, rate="3.50")
        for command in stack.result.commands:
            if places["config_dir"] in command:
                as_this_user = re.sub(r"^sudo (-u prometheus )?| -o prometheus", "", command)
                subprocess.run(["sh", "-c", as_this_user], cwd=stack.folder, check=True)
        # An alert that fires before Prometheus has found Alertmanager would wait a minute to be sent again.
        for name, unit, ready, more in (
            ("alertmanager", "prometheus-alertmanager", "Listening", []),
            ("prometheus", "prometheus", "Server is ready", ["--rules.alert.resend-delay=1s"]),
        ):
            (folder / name).mkdir()
            command = [*stack.command_of(f"server/{unit}"), *more]
            running.enter_context(_running(command, folder / name, addresses[name], ready))
        running.enter_context(the_service(stack, folder / "service", addresses["service"]))
        jobs = stack["federation/scrape-configs.yml"]["scrape_configs"]
        federated = running.enter_context(prometheus(folder / "federated", scrape=jobs))
        urls = {"own": f"http://{addresses['prometheus']}", "written": written.url, "federated": federated.url}
        yield SimpleNamespace(urls=urls, alerts=alerts, fleet=fleet, nodes=nodes, card=card, stack=stack)


def until(condition):
    assert _wait(lambda: time.sleep(0.4) or bool(condition()), 120)


def test_every_target_is_up_under_its_nodes_name(site):
    until(lambda: len(query(site.urls["own"], "up == 1")) == 2 * 3 + 4)
    gpus = [labels for labels, _ in query(site.urls["own"], 'up{job="dcgm-exporter"}')]
    same = {"__name__": "up", "job": "dcgm-exporter", "cluster": CLUSTER, "rack": "r1", "owner": "lab", "gpu_type": "x"}
    assert sorted(gpus, key=lambda labels: labels["node"]) == [
        same | {"instance": n, "node": n} for n in sorted(site.nodes)
    ]


def test_alerts_reach_their_receivers(site):
    def arrived():
        return {(path, labels["alertname"]): labels for path, labels in site.alerts}

    until(lambda: arrived().keys() >= {("/critical_", "GPUXidError"), ("/watchdog_", "Watchdog")})
    assert arrived()["/critical_", "GPUXidError"].items() >= {"UUID": site.card, "cluster": CLUSTER}.items()
    assert query(site.urls["own"], "prometheus_rule_evaluation_failures_total > 0") == []


@pytest.mark.parametrize("server", ["own", "written", "federated"])
def test_the_bill_can_be_made_from_each_server(site, server, tmp_path):
    url = site.urls[server]
    for name in ("DCGM_FI_DEV_POWER_USAGE", "kube_pod_info", "tenant:gpu_hours:rate1h"):
        until(lambda name=name: query(url, f"min(count_over_time({name}[5m])) >= 3"))
    assert bool(query(url, "node_load5")) == (server == "own")
    ledger, period = gpuledger.Ledger(tmp_path), gpuledger.Period(last="4h")
    began = time.time()
    ledger.ingest(url, period)
    report = ledger.report(period, by=["cluster", "namespace", "workload", "owner"])
    measured = {(row["namespace"], row["workload"]): row for row in report.rows if row["coverage"]}
    holders = [pod for pod in site.fleet.world.schedule.pods if pod.scheduled <= MOMENT_SECONDS < pod.ended]
    assert len(holders) > 5 and measured.keys() == {(pod.namespace, pod.name) for pod in holders}
    truth = {pod.uid: pod for pod in truth_of(site.fleet).pods}
    for pod in holders:
        row, true = measured[pod.namespace, pod.name], truth[pod.uid]
        assert (row["cluster"], row["owner"]) == (CLUSTER, true.owner)
        # The moment lasts, so each pod has held its GPUs from its binding until the newest sample.
        held_until = site.fleet.spec.start_seconds + pod.scheduled + 3600 * row["held_gpu_hours"] / true.gpus
        assert began - 60 < held_until < time.time() + 10
        assert None not in (row["busy_gpu_hours"], row["effective_gpu_hours"]) and row["energy_kwh"] > 0


# The panels that this site has nothing for, apart from whole dashboards, and a word of what each says.
UNFED = {
    "fleet": {"Nodes by verdict": "agent", "Standing faults": "agent"},
    "cost": dict.fromkeys(
        ("Spend against budget", "Forecast against budget", "Burn a day, in money", "Burn a day, in GPU-hours"),
        "[[budget]]",
    ),
    "tenant": dict.fromkeys(("CPU cores", "Memory", "Network", "Disk"), "cAdvisor"),
}


def test_a_minute_after_the_first_scrape_every_panel_has_data_or_says_what_it_needs(site):
    url = site.urls["own"]
    until(lambda: query(url, "gpuledger_team_month_cost > 0") and query(url, "gpu:card_activity:ratio offset 5s"))
    ((_, first_scrape),) = query(url, "max(min_over_time(timestamp(tenant:gpus_held:sum)[1h:1s]))")
    # The minute may not be over yet, and an hour that has not begun has no samples.
    until(lambda: 10 < time.time() % 3600 < 3535)
    end = max(int(first_scrape) + 60, int(time.time()))
    ((tenant, _), *_) = query(url, "tenant:gpu_occupancy:avg")
    boards = {path.stem: json.loads(path.read_text()) for path in site.stack.folder.glob("grafana/dashboards/*")}
    said = {}
    with httpx.Client(trust_env=False) as client:
        for name, board in boards.items():
            days = {"now/M": 20, "now-7d": 7, "now-24h": 1, "now-6h": 0.25}[board["time"]["from"]]
            namespace = tenant["namespace"] if name == "tenant" else ".*"
            empty = without_data(Server(url, 0, client), board, end - int(days * 86400), end, namespace=namespace)
            said[name] = {
                title: panel["fieldConfig"]["defaults"].get("noValue")
                for title, panel in panels_of(board).items()
                if all(f"{title} {target['refId']}" in empty for target in panel["targets"])
            }
    assert [(name, title) for name, own in said.items() for title, text in own.items() if not text] == []
    # Whether a pod happens to wait is the simulator's choice.
    for name, unfed in UNFED.items():
        needs = {title: text for title, text in said[name].items() if "wait" not in text}
        assert needs.keys() == unfed.keys() and all(word in needs[title] for title, word in unfed.items())
    assert not {"GPU utilization", "Holders", "GPU power", "Last XID"} & said["nodes"].keys()
    assert all("Needs" in text for name in ("inference", "slurm-weka") for text in said[name].values())


def test_the_server_can_be_measured(site):
    url = site.urls["own"]
    until(lambda: query(url, "count_over_time(prometheus_tsdb_head_series[5m]) >= 3"))
    size = size_stack(server=url)
    ((_, series),) = query(url, 'count({__name__=~".+"})')
    assert size.series == pytest.approx(series, rel=0.1) and size.formulas["series"] == "measured"
    # Each series has a sample every 2 or 4 seconds.
    assert series / 5 < size.samples_per_second < series
