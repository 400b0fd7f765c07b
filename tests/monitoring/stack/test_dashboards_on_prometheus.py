"""Every panel's query on a real Prometheus that holds the simulated fleet, and their results beside the ledger's."""

import json
import os
import re
import signal
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from urllib.parse import urlsplit

import numpy as np
import pytest

from gpuledger import Ledger, Period
from gpuledger.model.metrics import FAULT_LAST, HEALTH_STATUS
from gpuledger.model.settings.sections.waste import Waste
from gpuledger.monitoring.stack.dashboards import dashboards
from gpuledger.monitoring.stack.dashboards.neighbours import WEKA_SERIES
from gpuledger.monitoring.stack.options import Options
from gpuledger.monitoring.stack.rules import rule_groups
from gpuledger.monitoring.stack.rules.promql import gpu_hours
from gpuledger.simulator import FleetSpec, Series, simulate
from tests.monitoring.stack.history import ALL, TAKES_OLD_SAMPLES, ask, backfill, draw, filled, panels_of, without_data
from tests.monitoring.stack.promtool import all_rules, needed_for
from tests.simulator.truth import truth_of
from tests.testbed import prometheus

HOURS = 5
SPEC = FleetSpec(datetime(2025, 3, 3, 9, tzinfo=UTC), hours=HOURS, nodes=3, scrape_seconds=60, cluster="lab")
START, END = SPEC.start_seconds, SPEC.start_seconds + HOURS * 3600
PERIOD = Period(start=SPEC.start, end=SPEC.start + timedelta(hours=HOURS))
OPTIONS = Options(rate=Decimal("3.50"))
BOARDS = dashboards(OPTIONS)


def steady(name, value, rise=0, /, **labels):
    seconds = np.arange(START, END + 60, 60)
    return Series({"__name__": name} | labels, seconds * 1000, value + rise * np.arange(len(seconds), dtype=float))


def counters_that_the_simulator_lacks(fleet):
    node = fleet.world.nodes[0]
    card = {"cluster": "lab", "UUID": node.cards[0].uuid, "gpu": "0", "Hostname": node.name}
    fields = {"DEV_SM_CLOCK": 1980, "DEV_MEM_CLOCK": 2619, "DEV_MEM_COPY_UTIL": 30, "PROF_PIPE_TENSOR_ACTIVE": 0.4}
    fields |= {f"PROF_{link}_{way}_BYTES": 5e9 for link in ("PCIE", "NVLINK") for way in ("TX", "RX")}
    fields |= {"DEV_ECC_DBE_VOL_TOTAL": 0, "DEV_UNCORRECTABLE_REMAPPED_ROWS": 1, "DEV_XID_ERRORS": 31}
    return [steady(f"DCGM_FI_{field}", value, **card) for field, value in fields.items()]


def the_services_series():
    budgets = [("vision", "vision", "USD"), ("quarter", "vision", "gpu_hours"), ("fleet", "", "USD")]
    figures = {"limit": 1000, "spent_ratio": 0.4, "forecast": 1200, "burn_per_day": 40}
    return [
        steady("gpuledger_team_month_cost", 400, team="vision", currency="USD"),
        steady("gpuledger_team_month_gpu_hours", 114, team="vision", measure="billed"),
        steady("gpuledger_fleet_month_gpu_hours", 114, status="held"),
        steady("gpuledger_fleet_month_coverage_ratio", 0.99),
        steady("gpuledger_month_reconciled_ratio", 0.98),
        *(
            steady(f"gpuledger_budget_{name}", value, budget=budget, unit=unit, **({"team": team} if team else {}))
            for name, value in figures.items()
            for budget, team, unit in budgets
        ),
    ]


def what_else_is_scraped(fleet):
    """node-exporter, the agent's checks, cAdvisor, Slurm and Weka, and a tenant whose only pod waits."""
    node = {"cluster": "lab", "node": fleet.world.nodes[0].name}
    port = node | {"device": "mlx5_0", "port": "1"}
    counters = {"port_data_transmitted_bytes": 6e11, "port_data_received_bytes": 5e11}
    counters |= {"symbol_error": 2, "port_errors_received": 0}
    fault = {"check": "xid", "status": "critical", "cause": "xid_79", "action": "reboot"}
    waiting = {"cluster": "lab", "namespace": "newcomer", "pod": "first", "uid": "u"}
    every = [
        steady("node_systemd_unit_state", 1, name="nvidia-fabricmanager.service", state="active", **node),
        steady("node_infiniband_state_id", 4, **port),
        *(steady(f"node_infiniband_{name}_total", 0, rise, **port) for name, rise in counters.items()),
        *(steady(HEALTH_STATUS.name, value, check=check, **node) for check, value in (("xid", 2), ("ecc", 0))),
        steady(FAULT_LAST.name, START, **node | fault),
        steady("slurm_partition_jobs_pending", 14, cluster="lab", partition="gpu"),
        steady("slurm_account_jobs_running_total", 6, cluster="lab", account="physics"),
        *(steady(f"slurm_nodes_{state}", 2, cluster="lab") for state in ("alloc", "idle_total", "down", "drain")),
        *(steady("slurm_nodes_mix", 5, cluster="lab", partition="gpu", active_feature_set=one) for one in "ab"),
        *(steady(name, 4e6, cluster="lab", exported_cluster="scratch") for name in WEKA_SERIES),
        steady("kube_pod_container_resource_requests", 8, resource="nvidia_com_gpu", container="main", **waiting),
        steady("kube_pod_created", START, **waiting),
    ]
    rises = {"cpu_usage_seconds": 120, "fs_reads_bytes": 6e9, "fs_writes_bytes": 6e8}
    for namespace, name in {(pod.namespace, pod.name) for pod in fleet.world.schedule.pods}:
        pod = {"cluster": "lab", "namespace": namespace, "pod": name}
        every += [steady(f"container_network_{way}_bytes_total", 0, 6e7, **pod) for way in ("transmit", "receive")]
        # The second is the pod's own cgroup.
        for own in (pod | {"container": "main"}, pod):
            every += [steady(f"container_{counter}_total", 0, rise, **own) for counter, rise in rises.items()]
            every.append(steady("container_memory_working_set_bytes", 2**33, **own))
    return every


def two_services_series_of_models():
    """One model serves and one does not. A standby process exports the same figures."""
    figures = [("cost", 30, {"model": "busy"}), ("cost", 12, {"model": "idle"})]
    for model, inputs, outputs in (("busy", 8e6, 2e6), ("idle", 0, 0)):
        figures += [(name, 1, {"model": model}) for name in ("gpu_hours", "counted_ratio")]
        counts = {"input": inputs, "cached": inputs / 2, "output": outputs}
        figures += [("tokens", count, {"model": model, "kind": kind}) for kind, count in counts.items()]
    figures.append(("cost_per_million_tokens", 3, {"model": "busy", "kind": "all"}))
    for kind, price in (("input", 1.25), ("output", 10)):
        figures.append(("cost_per_million_tokens", price, {"model": "busy", "kind": kind, "split": "measured"}))
    return [
        steady(f"gpuledger_model_month_{name}", value, instance=instance, **labels)
        for name, value, labels in figures
        for instance in ("running", "standby")
    ]


def a_burn_in():
    job = {"namespace": "burn", "job": "j", "workflow": "w"}
    measured = job | {"measurement": "m"}
    times = ("lost_work", "reschedule", "resume", "checkpoint_save", "avg_step")
    goodput = ["ratio", "avg_tflops_per_gpu", *(f"{part}_time_seconds" for part in times)]
    in_domain = {"namespace": "burn", "workflow": "w", "topology_key": "k", "domain": "rack-1"}
    return [
        steady("nvcre_certification_status", 1, namespace="burn", certification="c", status="in_progress"),
        steady("nvcre_workflow_status", 1, namespace="burn", workflow="w", certification="c", status="in_progress"),
        steady("nvcre_job_status", 1, status="in_progress", **job),
        steady("nvcre_job_failed_nodes", 1, **job),
        steady("nvcre_hardware_failures_detected_total", 1, node="n2", **job),
        steady("nvcre_topology_validated_nodes", 1, node="n1", **in_domain),
        steady("nvcre_topology_failed_nodes", 1, node="n2", **in_domain),
        steady("nvcre_reconcile_total", 0, 4, result="success", **job),
        *(steady(f"nvcre_goodput_{name}", 0.9, **measured) for name in goodput),
        *(
            steady(f"nvcre_nccl_{name}_gbs", value, nccl_test="all_reduce", message_size_bytes=size, **measured)
            for name in ("algbw", "busbw")
            for size, value in (("8", 0.01), ("17179869184", 480))
        ),
        *(
            steady(f"nvcre_{name}_duration_seconds_bucket", 0, 4, le=bound, **job)
            for name in ("reconcile", "node_health_check")
            for bound in ("0.16", "+Inf")
        ),
    ]


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """An HA pair's scrapes of whole, partitioned and time-sliced cards, with an outage, blanks and an upgrade."""
    fleet = simulate(SPEC)
    with prometheus(tmp_path_factory.mktemp("history"), flags=TAKES_OLD_SAMPLES) as server:
        server.load_fleet(fleet, stale_markers=True)
        server.load([*counters_that_the_simulator_lacks(fleet), *the_services_series(), *a_burn_in()])
        server.load([*two_services_series_of_models(), *what_else_is_scraped(fleet)])
        backfill(server, all_rules(OPTIONS), range(START + 1, END + 1, 60))
        yield server


@pytest.fixture(scope="module")
def ledger(history, tmp_path_factory):
    ledger = Ledger(tmp_path_factory.mktemp("ledger"))
    ledger.ingest(history.url, period=PERIOD)
    return ledger


@pytest.fixture(scope="module")
def report(ledger):
    return ledger.report(PERIOD, by="namespace", rate="3.50")


def figures(server, board, title, by=None, **variables):
    # A recorded value is first seen by the minute that follows it.
    (lines,) = draw(server, panels_of(BOARDS[board])[title], START + 60, END + 60, **ALL | variables)
    return {line.labels.get(by): line.values[-1] for line in lines}


@pytest.mark.parametrize("name", ["fleet", "cost", "inference", "nodes", "slurm-weka", "readiness"])
def test_every_panel_has_data(history, name):
    assert without_data(history, BOARDS[name], START, END, namespace=".*") == []


def test_every_panel_has_data_for_a_tenant_that_runs_and_waits(history):
    both = "tenant:gpu_occupancy:avg and tenant:pods_waiting:count and tenant:gpu_hours:rate1h > 0.1"
    tenant = ask(history, both, range(START + 3600, END, 60))[0]
    end = int(tenant.times_ms[0]) // 1000
    assert without_data(history, BOARDS["tenant"], START, end, namespace=tenant.labels["namespace"]) == []


@pytest.mark.parametrize("name", ["fleet", "tenant", "inference", "nodes", "readiness"])
def test_every_variable_has_choices(history, name):
    for variable in BOARDS[name]["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert any(label in line.labels for line in ask(history, filled(selector, ALL), END))


def test_a_tenant_that_has_only_waited_can_be_chosen(history):
    selector = re.fullmatch(r"label_values\((.*), \w+\)", BOARDS["tenant"]["templating"]["list"][-1]["query"])[1]
    assert "newcomer" in {line.labels["namespace"] for line in ask(history, filled(selector, ALL), END)}
    assert figures(history, "tenant", "Pods waiting now", namespace="newcomer") == {None: 1}


def test_todays_bar_has_todays_hours(history, report):
    bars = figures(history, "cost", "GPU-hours a day, by tenant and GPU model", "namespace")
    assert bars.keys() == {row["namespace"] for row in report.rows}
    (lines,) = draw(history, panels_of(BOARDS["cost"])["GPU-hours a day, by tenant and GPU model"], START, END, **ALL)
    assert sum(line.values.sum() for line in lines) == pytest.approx(report.totals["held_gpu_hours"], rel=0.01)


def test_a_budgets_legend_names_its_team_once(history):
    names = figures(history, "cost", "Forecast against budget", "name")
    assert names == {"vision": 1.2, "quarter vision": 1.2, "fleet": 1.2}


def test_the_heatmap_shows_the_chosen_nodes(history):
    node = simulate(SPEC).world.nodes[1].name
    assert figures(history, "fleet", "Utilization by GPU", "node", node=node).keys() == {node}


def test_a_pods_cpu_counts_once_and_only_if_it_holds_a_gpu(history):
    cores = ask(history, "gpu:pod_cpu:cores", END - 3600)
    holders = ask(history, "group by (namespace, workload) (gpu:workload:held)", END - 3600)
    assert len(cores) == len(holders) and [line.values[0] for line in cores] == pytest.approx([2] * len(cores))


def test_gpu_hours_and_their_cost_are_within_one_percent_of_the_ledger(history, report):
    hours = {row["namespace"]: row["held_gpu_hours"] for row in report.rows}
    assert len(hours) >= 4
    assert figures(history, "cost", "GPU-hours by tenant", "namespace") == pytest.approx(hours, rel=0.01)
    for row in report.rows:
        for title, expected in (("GPU-hours", row["held_gpu_hours"]), ("Estimated cost", float(row["cost"]))):
            assert figures(history, "tenant", title, namespace=row["namespace"])[None] == pytest.approx(expected, 0.01)


def test_gpu_hours_from_dcgm_exporter_alone_are_within_one_percent_of_the_truth(tmp_path):
    fleet = simulate(replace(SPEC, kube_state=False, replicas=1, occupancy=False))
    with prometheus(tmp_path, flags=TAKES_OLD_SAMPLES) as server:
        server.load_fleet(fleet, stale_markers=True)
        backfill(server, needed_for(["tenant:gpus_held:sum"], all_rules(OPTIONS)), range(START + 1, END + 1, 60))
        found = figures(server, "cost", "GPU-hours by tenant", "namespace")
    assert found == pytest.approx({name: team.held_gpu_hours for name, team in truth_of(fleet).teams.items()}, rel=0.01)


def test_the_hourly_rule_adds_up_to_the_ledgers_hours(history, report):
    lines = ask(history, "tenant:gpu_hours:rate1h", range(START + 3601, END + 2, 3600))
    assert sum(line.values.sum() for line in lines) == pytest.approx(report.totals["held_gpu_hours"], rel=0.01)


def test_busy_hours_of_whole_and_partitioned_cards_are_the_ledgers(history, ledger):
    """Not of time-sliced ones: the ledger counts only the held replicas' part of such a card's activity."""
    busy = {row["node"]: row["busy_gpu_hours"] for row in ledger.report(PERIOD, by="node").rows}
    lines = ask(history, gpu_hours("node:gpus_busy:sum", f"{HOURS}h", 60), END + 60)
    found = {line.labels["node"]: line.values[0] for line in lines}
    for node in simulate(SPEC).world.nodes[:2]:
        assert found[node.name] == pytest.approx(busy[node.name], rel=0.01)


def test_a_models_figures_count_once_and_an_idle_one_has_a_cost_but_no_price(history):
    totals = {"Tokens": 10e6, "Cost": 42, "Cost of models that served nothing": 12}
    assert {title: figures(history, "inference", title)[None] for title in totals} == totals
    assert figures(history, "inference", "Input and output together", "model") == {"busy": 3}
    assert figures(history, "inference", "Output", "split") == {"measured": 10}
    assert figures(history, "inference", "Cost of models that served nothing", model="busy") == {None: 0}


def test_slurms_nodes_are_counted_under_each_exporters_names(history):
    assert figures(history, "slurm-weka", "Running jobs by account", "account") == {"physics": 6}
    states = draw(history, panels_of(BOARDS["slurm-weka"])["Nodes by state"], START + 60, END + 60)
    assert [line.values[-1] for (line,) in states] == [2, 10, 2, 2, 2]


def test_bandwidth_is_that_of_the_best_message_size(history):
    assert figures(history, "readiness", "Peak bus bandwidth", namespace=".*") == {None: 480}


@pytest.mark.parametrize(
    ("moment", "local"),
    [
        ("2026-03-29T00:59:59Z", "01:59:59"),
        ("2026-03-29T01:00:00Z", "03:00:00"),
        ("2026-10-25T01:00:00Z", "02:00:00"),
        ("2040-07-01T07:00:00Z", "09:00:00"),
    ],
)
def test_local_time_follows_daylight_saving(history, moment, local):
    (rule,) = needed_for(["fleet:local_time:timestamp"], all_rules(Options(timezone="Europe/Berlin")))
    (line,) = ask(history, rule["expr"], int(datetime.fromisoformat(moment).timestamp()))
    assert f"{datetime.fromtimestamp(line.values[0], UTC):%T}" == local


def test_business_hours_are_closed_at_the_weekend(history):
    # The history is of a Monday.
    for days, expected in ((("mon",), 1), (("sun", "tue", "sat"), 0)):
        options = Options(waste=Waste(business_days=days))
        rule = needed_for(["fleet:business_hours:bool"], all_rules(options))[-1]
        assert ask(history, rule["expr"], END)[0].values[0] == expected


def test_prometheus_runs_the_rules_and_has_data_for_every_panel_on_its_health(tmp_path):
    with prometheus(tmp_path) as server:
        (tmp_path / "rules.json").write_text(
            json.dumps({"groups": rule_groups(Options(evaluation_interval_seconds=1))})
        )
        itself = [{"targets": [urlsplit(server.url).netloc]}]
        renamed = [
            {"source_labels": ["__name__"], "regex": "up", "action": "keep"},
            {"target_label": "__name__", "replacement": "sent_back"},
        ]
        config = {
            "rule_files": ["rules.json"],
            "scrape_configs": [{"job_name": "prometheus", "scrape_interval": "1s", "static_configs": itself}],
            "remote_write": [
                {
                    "url": f"{server.url}/api/v1/write",
                    "write_relabel_configs": renamed,
                    "queue_config": {"batch_send_deadline": "100ms"},
                }
            ],
        }
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        os.kill(server.pid, signal.SIGHUP)
        deadline = time.time() + 60
        # The period reaches one step ahead, so that its last point is not before the newest sample.
        while empty := without_data(server, BOARDS["prometheus"], int(time.time()) - 60, int(time.time()) + 30):
            assert time.time() < deadline, empty
            time.sleep(0.5)
        groups = server.client.get(f"{server.url}/api/v1/rules").json()["data"]["groups"]
        health = {rule["health"] for group in groups if group["interval"] == 1 for rule in group["rules"]}
        assert health == {"ok"}
