"""The agent's verdicts, in each of its sinks."""

import json
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.agent.collector import attributes, collecting
from tests.agent.node import assert_no_gap, eventually, subset


def test_an_xid_reaches_every_sink_and_the_command_until_it_is_repaired(node, health):
    sinks = ("--sink", "otel,prometheus", "-o", "listen=:0", "--cluster", "lab")
    with collecting() as collector, node.running(*sinks, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url):
        sound = node.next(record="health")
        planted = time.time()
        # Only NVML tells of it, as in a pod that may not read the kernel's log.
        node.cards[1].report_xid(79)
        first, later = node.next(record="health_fault"), node.next(record="health_fault")
        page = httpx.get(f"http://{node.page_address()}/metrics").text
        assert health()["xid"]["status"] == "critical"
        health("--repaired")
        assert node.next(record="health", status="ok")["repair_time_seconds"] > first["health_fault_last_seconds"]
    subset(sound, {"status": "ok", "hostname": "n1", "cluster": "lab", "repair_time_seconds": None})
    assert (sound["health_status"]["xid"], "infiniband" in sound["health_status"]) == (0, False)
    assert sound["boot_time_seconds"] == pytest.approx(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME), abs=2)
    assert planted - 0.001 <= first["health_fault_start_seconds"] == later["health_fault_start_seconds"]

    labels = {"Hostname": "n1", "cluster": "lab", "UUID": "GPU-1", "part": "0000:92:00", "check": "xid"}
    labels |= {"status": "critical", "cause": "xid_79", "action": "reboot"}
    series = {family.name: family.samples for family in text_string_to_metric_families(page)}
    start = "gpuledger_agent_health_fault_start_seconds"
    assert (series[start][-1].labels, series[start][-1].value) == (labels, first["health_fault_start_seconds"])
    assert [one.value for one in series["gpuledger_agent_health_status"] if one.labels["check"] == "xid"][-1] == 2
    assert attributes(collector.points(start)[0]) == labels
    logs = [attributes(log) for resource in collector.logs for log in resource.scope_logs[0].log_records]
    assert any(log.get("message", "").startswith("XID 79 (fallen off the bus) on 0000:92:00.") for log in logs)


def test_the_log_gives_the_exact_time_of_an_xid_that_nvml_reports_too(node):
    with node.running():
        node.log_kernel("NVRM: Xid (PCI:0000:91:00): 48, pid=1, name=python, DBE")
        logged = time.time()
        node.cards[0].report_xid(48)
        fault = node.next(record="health_fault")
    assert fault["health_fault_start_seconds"] <= logged + 0.002
    assert (len(node.records(record="health_fault", start_ms=fault["start_ms"])), "DBE" in fault["message"]) == (
        1,
        True,
    )


def test_verdicts_alone_need_no_driver(node):
    node.driver.state.no_driver = 1
    node.log_kernel("NVRM: Xid (PCI:0000:91:00): 79, GPU has fallen off the bus.")
    (line,) = node.once("--health-only").stdout.splitlines()
    host, verdict, fault = json.loads(line)
    assert (host["record"], verdict["status"], fault["cause"]) == ("host", "critical", "xid_79")
    assert (verdict["health_status"]["xid"], verdict["health_status"]["ecc"]) == (2, 3)


def test_the_checks_can_be_turned_off(node):
    node.window("--no-health")
    assert ({one["record"] for one in node.records()}, node.state.exists()) == ({"gpu", "host"}, False)


def test_a_slow_round_is_published_late_and_stops_no_samples(node):
    gate = node.folder / "gate"
    script = f"until [ -e {gate} ]; do sleep 0.05; done; exit 1"
    node.health_config.write_text(f'timeout_seconds = 60\n[[command]]\nname = "slow"\nrun = ["sh", "-c", "{script}"]')
    with node.running():
        node.next(gpu_id=0)
        assert node.records(record="health") == []
        gate.touch()
        eventually(lambda: node.records(record="health_fault", cause="slow"))
    assert_no_gap(node.records(gpu_id=0))
