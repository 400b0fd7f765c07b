"""The bare-metal files under promtool, amtool and systemd-analyze, and what every target shares."""

import json
import re
import tomllib

import pytest

from gpuledger import diagnose
from gpuledger.model.metrics import Signal, counter_for
from gpuledger.model.settings.schema import Telemetry
from gpuledger.monitoring.stack.counters import counter_file
from gpuledger.sources.exporters.normalise import Normaliser
from tests.monitoring.stack.rendered import COMMON, ODD_NAME, Stack, tool

HOSTS = [{"nodes": "gpu[01-02]", "rack": 'r"1 {a}', "owner": "physics", "gpu_type": "H100"}, {"nodes": "gpu03"}]
SCRAPED = {name: [f"{name}.example:8080"] for name in ("kube_state_metrics", "slurm", "weka", "gpuledger")}
WHOLE = COMMON | {
    "hosts": HOSTS,
    "scrape": SCRAPED,
    "thanos": {},
    "bare_metal": {"agent": True, "job_mapping_dir": "/run/jobs"},
}
FLEETS = {"default": {}, "whole": WHOLE, "sharded": WHOLE | {"prometheus": {"shards": 2}, "profile": "cost"}}


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    return {name: Stack(tmp_path_factory.mktemp(name), "bare-metal", fleet) for name, fleet in FLEETS.items()}


@pytest.mark.parametrize("name", FLEETS)
def test_promtool_and_amtool_accept_it(stacks, name):
    stack = stacks[name]
    for secret in set(re.findall(r"/etc/prometheus/(secrets/[\w-]+)", stack.text("APPLY.md"))):
        (stack.folder / "prometheus" / secret).mkdir(parents=True)
        (stack.folder / "prometheus" / secret / "token").touch()
    configs = [*stack.folder.glob("prometheus/prometheus*.yml"), *stack.folder.glob("federation/*")]
    assert len(configs) == {"default": 1, "whole": 2, "sharded": 3}[name]
    assert "WARNING" not in tool("promtool", "check", "config", *configs)
    tool("amtool", "check-config", stack.folder / "alertmanager/alertmanager.yml")


@pytest.mark.parametrize(
    ("labels", "receiver"),
    [
        ("alertname=Watchdog severity=none", "watchdog"),
        ("alertname=InfoInhibitor severity=none", "null"),
        ("alertname=GPUXidError severity=critical", "critical"),
        ("alertname=GPUIdleTenant severity=warning", "default"),
        ("alertname=GPUSaturated severity=info", "info"),
    ],
)
def test_routes(stacks, labels, receiver):
    config = stacks["whole"].folder / "alertmanager/alertmanager.yml"
    tool(
        "amtool",
        "config",
        "routes",
        "test",
        f"--config.file={config}",
        f"--verify.receivers={receiver}",
        *labels.split(),
    )


def test_info_alerts_reach_no_webhook_of_the_others(stacks):
    receivers = stacks["whole"]["alertmanager/alertmanager.yml"]["receivers"]
    assert {"name": "info"} in receivers


@pytest.mark.parametrize("target", ["bare-metal", "kubernetes"])
def test_a_site_with_only_the_agent_gets_nothing_of_dcgm(run, tmp_path, target):
    run("stack", "render", "--target", target, "--agent-only", "--out", tmp_path / "out")
    files = [
        path
        for path in (tmp_path / "out").rglob("*.*")
        if path.is_file() and not re.search("rules|dashboard", str(path.relative_to(tmp_path)))
    ]
    assert [path.name for path in files if "dcgm" in path.read_text().lower()] == []
    assert any(re.search("(job_name|replacement): gpuledger-agent", path.read_text()) for path in files)
    assert [one.code for one in diagnose(tmp_path / "out").findings if one.severity != "info"] == []


def test_the_service_gets_only_what_the_sites_settings_lack(tmp_path):
    (tmp_path / "own.toml").write_text('currency = "EUR"\n[[rate]]\nper_gpu_hour = "2"\n')
    stack = Stack(tmp_path / "out", "bare-metal", {"cluster": ODD_NAME}, config=tmp_path / "own.toml", rate="9")
    source = {"url": "http://localhost:9090", "cluster": ODD_NAME, "every": "5m"}
    assert tomllib.loads(stack.text("settings/additions.toml")) == {"source": [source]}
    assert '"$SETTINGS" /etc/gpuledger/gpuledger.toml' in stack.text("APPLY.md")


def test_no_price_is_made_up(stacks):
    assert "rate" not in tomllib.loads(stacks["default"].text("settings/gpuledger.toml"))
    assert "Put your price for a GPU-hour in `settings/gpuledger.toml`" in stacks["default"].text("APPLY.md")


def test_systemd_finds_no_fault_but_the_programs_that_are_not_here(stacks, tmp_path):
    stack = stacks["whole"]
    for path in stack.folder.glob("systemd/*/*.service"):
        (tmp_path / path.name).write_text(re.sub(r"(?m)^ExecStart=\S+", "ExecStart=true", path.read_text()))
    assert len(units := list(tmp_path.iterdir())) == 9
    assert str(tmp_path) not in tool("systemd-analyze", "verify", "--man=no", *units)
    assert "--retention.resolution-5m=180d" in stack.command_of("server/thanos-compact")
    assert "--storage.tsdb.max-block-duration=2h" in stack.command_of("server/prometheus")


def test_the_host_engine_has_a_home_in_which_diagnostics_can_write(stacks):
    unit = stacks["default"].text("systemd/node/nvidia-dcgm.service")
    assert "Environment=DCGM_HOME_DIR=/var/log/nvidia-dcgm" in unit.splitlines()


def test_thanos_takes_the_blocks_that_out_of_order_samples_make(stacks):
    sidecar, compactor = (stacks["whole"].command_of(f"server/thanos-{part}") for part in ("sidecar", "compact"))
    assert {"--shipper.upload-compacted", "--shipper.allow-out-of-order-uploads"} <= set(sidecar)
    assert "--compact.enable-vertical-compaction" in compactor


def test_targets_keep_their_labels_as_text(stacks):
    first, _, third = json.loads(stacks["whole"].text("prometheus/targets/nodes.json"))
    labels = {"node": "gpu01", "cluster": ODD_NAME, "rack": 'r"1 {a}', "owner": "physics", "gpu_type": "H100"}
    assert first == {"targets": ["gpu01"], "labels": labels}
    assert third["labels"] == {"node": "gpu03", "cluster": ODD_NAME}
    config = stacks["whole"]["prometheus/prometheus.yml"]
    assert config["global"]["external_labels"] == {"cluster": ODD_NAME, "region": "no", "tier": "1e3"}
    assert config["storage"]["tsdb"]["out_of_order_time_window"] == "30m"


@pytest.mark.parametrize(("name", "interval", "collected"), [("default", "15s", 15000), ("sharded", "1m", 60000)])
def test_the_exporter_collects_as_often_as_it_is_scraped(stacks, name, interval, collected):
    dcgm = stacks[name].documents("prometheus/prometheus*.yml")[0]["scrape_configs"][0]
    assert (dcgm["job_name"], dcgm["scrape_interval"]) == ("dcgm-exporter", interval)
    assert f"--collect-interval={collected}" in stacks[name].command_of("node/nvidia-dcgm-exporter")


def test_the_default_retention_can_close_the_longest_month(stacks, tmp_path):
    assert "--storage.tsdb.retention.time=45d" in stacks["default"].command_of("server/prometheus")
    assert "stack_retention_short" not in stacks["default"].codes
    assert "stack_retention_short" in Stack(tmp_path, "bare-metal", {"retention": "30d"}).codes


def test_each_store_gets_its_own_header(stacks):
    headers = [remote.get("headers") for remote in stacks["whole"]["prometheus/prometheus.yml"]["remote_write"]]
    assert headers == [{"X-Scope-OrgID": "gpu-1"}, {"THANOS-TENANT": "gpus"}, None]


def test_filters_keep_what_the_ledger_reads_and_the_rules_record(tmp_path):
    (tmp_path / "settings.toml").write_text(
        '[telemetry]\namd_prefixes = ["lab_"]\n[[telemetry.metric]]\nname = "gpu.load"\nsignal = "utilization"\n'
    )
    stack = Stack(tmp_path / "out", "bare-metal", COMMON, config=tmp_path / "settings.toml")
    rules = [rule for group in stack["prometheus/rules/gpuledger.yml"]["groups"] for rule in group["rules"]]
    needed = {*Normaliser(Telemetry()).metrics, *(rule["record"] for rule in rules if "record" in rule)}
    needed |= {"gpu.load", "lab_gpu_gfx_activity", "kube_pod_status_scheduled_time", "tenant:gpu_hours:rate1h"}
    written = stack["prometheus/prometheus.yml"]["remote_write"][1]["write_relabel_configs"][0]["regex"]
    federated = stack["federation/scrape-configs.yml"]["scrape_configs"][0]["params"]["match[]"][0].split("`")[1]
    for pattern in (written, federated):
        assert [name for name in needed if not re.fullmatch(pattern, name)] == []
        assert not any(re.fullmatch(pattern, name) for name in ("gpuXload", "kube_secret_info", "go_goroutines"))


def test_federating_aggregates_only_says_that_it_cannot_bill(tmp_path):
    stack = Stack(tmp_path, "bare-metal", {"federation": {"addresses": ["a.example:9090"], "aggregates_only": True}})
    assert "(fleet|gpu_model):.*" in stack.text("federation/scrape-configs.yml")
    assert "DCGM" not in stack.text("federation/scrape-configs.yml") and "stack_aggregates_only" in stack.codes


def test_counter_files():
    rows = {kind: [line.split(", ") for line in counter_file(kind).splitlines()[1:]] for kind in ("full", "lean")}
    assert {len(row) for own in rows.values() for row in own} == {3}
    lean = {name for name, kind, _ in rows["lean"] if kind != "label"}
    assert len(lean) == 20 and "DCGM_FI_PROF_SM_OCCUPANCY" in lean
    assert {counter_for(signal) for signal in Signal} <= lean < {row[0] for row in rows["full"]}


def test_every_rule_and_panel_that_reads_dcgm_has_a_counter(stacks):
    stack = stacks["default"]
    rules = [rule for group in stack["prometheus/rules/gpuledger.yml"]["groups"] for rule in group["rules"]]
    queries = [rule["expr"] for rule in rules]
    for path in stack.folder.glob("grafana/dashboards/*.json"):
        queries += re.findall(r'"expr": (.*)', path.read_text())
    collected = set(re.findall(r"DCGM_FI_\w+", stack.text("dcgm-exporter/counters.csv")))
    reading = [names for query in queries if (names := set(re.findall(r"DCGM_FI_(?:DEV|PROF)_\w+", query)))]
    assert len(reading) > 10
    assert [names for names in reading if not names & collected] == []


def test_the_settings_have_slurms_source_ready_unless_something_else_names_the_holders(tmp_path):
    def sources(name, fleet):
        text = (Stack(tmp_path / name, "bare-metal", fleet).folder / "settings/gpuledger.toml").read_text()
        return tomllib.loads(re.sub(r"# (?=\[\[source|sacct|cluster)", "", text))["source"][1:]

    assert sources("slurm", {"cluster": "hpc"}) == [{"sacct": True, "cluster": "hpc"}]
    assert sources("agent", {"dcgm": False}) == []
