"""A real Prometheus with faults planted in its configuration, and the rendered stack, which has none.

Both start together, since most of their time is spent waiting for a first scrape.
"""

import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import httpx
import numpy as np
import pytest
import yaml

from gpuledger import diagnose
from gpuledger.simulator import FleetSpec, Series, simulate
from tests.monitoring.doctor.sites import card, codes, found, kube_state, snippet
from tests.monitoring.stack.rendered import Stack
from tests.monitoring.stack.test_running import pages_of, query, serving, until
from tests.pipeline.stand_in import Response, stand_in
from tests.testbed import prometheus, require
from tests.testbed.servers import _free_address, _running

SECRET = "s3cr3t-of-the-site"
ODD_JOB = "weka\n\x1b[2Jrm -rf"
EXPORTED = {"namespace": "gpu-operator", "pod": "dcgm-exporter-x", "exported_namespace": "a", "exported_pod": "b"}
ANOTHER_SERVER = b"""prometheus_tsdb_compaction_duration_seconds_sum 3600
prometheus_tsdb_compaction_duration_seconds_count 4
prometheus_tsdb_compactions_failed_total 2
"""
RULES = [
    {"record": "gpu:sound", "expr": "count(DCGM_FI_DEV_GPU_UTIL)"},
    {"record": "gpu:broken", "expr": "DCGM_FI_DEV_GPU_UTIL * on () group_left () up"},
    {"record": "tenant:gpu:avg", "expr": 'avg by (namespace) (DCGM_FI_DEV_GPU_UTIL{namespace=~"tenant-.*"})'},
    {"record": "other:empty", "expr": "sum(no_such_metric)"},
    {"alert": "Busy", "expr": "DCGM_FI_PROF_SM_OCCUPANCY > 95"},
]


def answer(request):
    if request.path == "/slow":
        time.sleep(1.62)
    pages = {"/other": Response(ANOTHER_SERVER), "/locked": Response(b"", 403), "/cut": None}
    return pages.get(request.path, Response())


def sick_config(address, folder):
    def job(name, path="/metrics", targets=(address,), **more):
        return {"job_name": name, "metrics_path": path, "static_configs": [{"targets": list(targets)}], **more}

    def remote(name, *rules):
        return {"url": f"http://me:{SECRET}@{address}/{SECRET}/{name}?key={SECRET}", "write_relabel_configs": rules}

    (folder / "rules.yml").write_text(json.dumps({"groups": [{"name": "site", "rules": RULES}]}))
    keep = {"source_labels": ["__name__"], "regex": "DCGM_FI_DEV_(POWER_USAGE|FB_USED)", "action": "keep"}
    return {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(folder / "rules.yml")],
        "scrape_configs": [
            job("gpus"),
            job("dcgm-hung", "/cut", params={"token": [SECRET]}, basic_auth={"username": "me", "password": SECRET}),
            job(ODD_JOB, "/locked"),
            job("podMonitor/monitoring/dcgm-exporter/0", targets=()),
            job("storage", "/slow", scrape_interval="2s", scrape_timeout="2s"),
            job("other-prometheus", "/other"),
            job("federate", "/federate", params={"match[]": ['{__name__=~"DCGM_FI_DEV_(XID_ERRORS|GPU_TEMP)"}']}),
        ],
        "remote_write": [remote("a", keep), remote("b", {"regex": "UUID", "action": "labeldrop"})],
    }


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    require("prometheus")
    folder = tmp_path_factory.mktemp("rendered")
    start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=2)
    fleet = simulate(FleetSpec(start, hours=2, nodes=3, replicas=1, incidents=False))
    pages, nodes = pages_of(fleet), [node.name for node in fleet.world.nodes]
    with ExitStack() as running:
        dcgm_port = node_port = 0
        for number, node in enumerate(nodes, 1):
            dcgm_port = running.enter_context(serving(f"127.0.0.{number}", dcgm_port, pages[node]))
            node_port = running.enter_context(serving(f"127.0.0.{number}", node_port, ["node_load1 1\n"]))
        kube = running.enter_context(serving("127.0.0.1", 0, pages["kube-state-metrics"]))
        store = running.enter_context(prometheus(folder / "store"))
        # For Alertmanager.
        sink, address = running.enter_context(stand_in(lambda _: Response())), _free_address()
        description = {
            "scrape_interval": "10s",
            "service": False,
            "hosts": [{"nodes": ",".join(nodes), "addresses": "127.0.0.[1-3]"}],
            "bare_metal": {"prometheus": address, "alertmanager": sink.url.removeprefix("http://")}
            | {"config_dir": str(folder / "etc"), "data_dir": str(folder / "data"), "packages": "debian"}
            | {"dcgm_port": dcgm_port, "node_exporter_port": node_port},
            "scrape": {"kube_state_metrics": [f"127.0.0.1:{kube}"]},
            "remote_write": [{"url": f"{store.url}/api/v1/write", "kind": "prometheus"}],
        }
        stack = Stack(folder / "out", "bare-metal", description)
        for command in stack.result.commands:
            if str(folder / "etc") in command:
                subprocess.run(command.removeprefix("sudo ").split(), cwd=stack.folder, check=True)
        running.enter_context(_running(stack.command_of("server/prometheus"), folder, address, "Server is ready"))
        yield f"http://{address}"


@pytest.fixture(scope="module")
def sick(rendered, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sick")
    with stand_in(answer) as targets:
        config = sick_config(targets.url.removeprefix("http://"), folder)
        (folder / "sick.yml").write_text(json.dumps(config))
        flags = ["--storage.tsdb.retention.time=30d", "--storage.tsdb.retention.size=1GB"]
        flags += [f"--config.file={folder / 'sick.yml'}", "--storage.remote.flush-deadline=0s"]
        with prometheus(folder, flags=flags) as server:
            server.load(card("n1", 0, EXPORTED, minutes=1) + kube_state())
            now = np.array([int(time.time() * 1000)])
            server.load(Series({"__name__": "requests", "id": str(n)}, now, np.ones(1)) for n in range(75_000))
            until(lambda: len(query(server.url, "count_over_time(up[5m]) >= 2")) == 6)
            config["scrape_configs"][0]["scrape_timeout"] = "1m"
            (folder / "sick.yml").write_text(json.dumps(config))
            os.kill(server.pid, signal.SIGHUP)
            until(lambda: "last_reload_successful 0" in server.client.get(f"{server.url}/metrics").text)
            # A slow scrape is one that just fits, and on a busy machine one may not.
            tries = (diagnose(server.url) for _ in range(50))
            yield server, next(diagnosis for diagnosis in tries if "slow_scrape" in codes(diagnosis))


def test_each_planted_fault_is_found(sick):
    _, diagnosis = sick
    assert diagnosis.billable is False
    assert sorted((one.severity, one.code) for one in diagnosis.findings) == [
        ("error", "federation_drops_inputs"),
        ("error", "reload_failed"),
        ("error", "remote_write_drops_inputs"),
        ("error", "remote_write_drops_inputs"),
        ("error", "retention_too_short"),
        ("error", "rule_failing"),
        ("error", "target_down"),
        ("info", "holder_in_exported_labels"),
        ("info", "no_watchdog"),
        ("info", "rule_empty"),
        ("warning", "compaction_failed"),
        ("warning", "high_cardinality"),
        *[("warning", "interval_too_short")] * 2,
        ("warning", "job_without_targets"),
        ("warning", "rule_empty"),
        *[("warning", "rule_mistake")] * 2,
        ("warning", "size_limit_too_small"),
        ("warning", "slow_compaction"),
        ("warning", "slow_scrape"),
        ("warning", "target_down"),
    ]


def test_findings_have_the_servers_own_words(sick):
    _, diagnosis = sick
    assert "deadline exceeded" in found(diagnosis, "target_down", "dcgm-hung").message
    assert "RBAC" in found(diagnosis, "target_down", "weka").remedy
    assert "duplicate series" in found(diagnosis, "rule_failing", "gpu:broken").message
    assert "exported_namespace" in found(diagnosis, "rule_mistake", "tenant:gpu:avg").message
    assert "15m on average" in found(diagnosis, "slow_compaction").message
    assert "regex: requests\n" in found(diagnosis, "high_cardinality").remedy


def test_the_fix_for_a_filter_keeps_the_old_names_and_the_bills(sick):
    server, diagnosis = sick
    (fix,) = [snippet(one) for one in diagnosis.findings if one.code == "remote_write_drops_inputs" and snippet(one)]
    kept = f"count by (__name__) ({{__name__=~`{yaml.safe_load(fix)['regex']}`}})"
    wanted = {one.labels["__name__"] for one in card("n1", 0) + kube_state()}
    assert {labels["__name__"] for labels, _ in query(server.url, kept)} == wanted


def test_no_secret_is_shown_and_names_stay_text(sick, run):
    server, diagnosis = sick
    assert all(SECRET in server.client.get(f"{server.url}/api/v1/{path}").text for path in ("status/config", "targets"))
    said = run("doctor", server.url, expect=1).stdout
    assert said.startswith("This server cannot be billed from as it is. 7 errors")
    assert SECRET not in said + json.dumps(diagnosis.to_dict())
    assert "weka\\x0a\\x1b[2Jrm -rf" in said and "\x1b" not in said


def test_a_short_retention_is_no_error_for_a_server_that_is_ingested(tmp_path):
    with prometheus(tmp_path, flags=["--storage.tsdb.retention.time=15d"]) as server:
        (tmp_path / "settings.toml").write_text(f'[[source]]\nurl = "{server.url}/"')
        assert codes(diagnose(server.url, config=tmp_path / "settings.toml")) == {
            "no_gpu_series": "error",
            "retention_too_short": "warning",
            "no_size_limit": "warning",
        }


def test_the_rendered_stack_has_no_finding(rendered):
    def all_scraped():
        targets = httpx.get(f"{rendered}/api/v1/targets", trust_env=False).json()["data"]["activeTargets"]
        return targets and all(target["health"] != "unknown" for target in targets)

    until(lambda: all_scraped() and query(rendered, "tenant:gpus_held:sum"))
    diagnosis = diagnose(rendered)
    assert diagnosis.findings == [] and diagnosis.billable
