"""The ports of a sysfs that is made of plain files."""

import shutil
import time

import pytest

from gpuledger.agent.health.checks.infiniband import read_ports
from gpuledger.agent.health.history import record_repair


@pytest.fixture
def port(tmp_path, monkeypatch):
    # This machine may itself have just booted.
    monkeypatch.setattr("gpuledger.agent.health.node.START_MS", 0)

    def write(adapter, state="4: ACTIVE", rate=400, layer="InfiniBand", board="MT_1", **counters):
        folder = tmp_path / "sys/class/infiniband" / adapter / "ports/1"
        (folder / "counters").mkdir(parents=True, exist_ok=True)
        files = {"state": state, "phys_state": "2: Polling", "rate": f"{rate} Gb/sec (4X NDR)", "link_layer": layer}
        files |= {f"counters/{name}": value for name, value in ({"link_downed": 0} | counters).items()}
        for name, value in (files | {"../../board_id": board}).items():
            (folder / name).write_text(f"{value}\n")

    return write


def found(verdict):
    return [(fault.part, fault.cause, fault.status) for fault in verdict.faults]


def test_no_infiniband_does_not_apply_unless_it_is_expected(check, port, tmp_path):
    assert check("infiniband").status == "unknown"
    (tmp_path / "sys/class").mkdir(parents=True)
    assert check("infiniband").status == "not_applicable"
    assert found(check("infiniband", infiniband_ports=("mlx5_0",))) == [("mlx5_0", "missing_port", "critical")]


def test_a_port_that_is_down_is_critical_only_if_it_should_be_up(check, port):
    port("mlx5_0")
    port("mlx5_1", "1: DOWN", port_rcv_data=5)
    port("mlx5_2", "1: DOWN", rate=10)
    port("mlx5_3", "1: DOWN", layer="Ethernet")
    assert found(check("infiniband")) == [("mlx5_1/1", "port_down", "critical"), ("mlx5_2/1", "port_down", "warning")]
    assert check("infiniband", infiniband_ports=("mlx5_0",)).status == "ok"
    assert found(check("infiniband", infiniband_ports=("mlx5_3/1",))) == [("mlx5_3/1", "port_down", "critical")]


def test_links_have_time_to_come_up_after_a_boot(check, port, monkeypatch):
    port("mlx5_0", "2: INIT")
    monkeypatch.setattr("gpuledger.agent.health.node.START_MS", 10**15)
    verdict = check("infiniband", infiniband_ports=("mlx5_0", "mlx5_1"))
    assert found(verdict) == [("mlx5_1", "missing_port", "warning"), ("mlx5_0/1", "port_down", "warning")]


def test_spare_ethernet_ports_and_virtual_functions_may_be_down(check, port, tmp_path):
    port("mlx5_0")
    port("mlx5_1", "1: DOWN", layer="Ethernet", link_downed=1)
    port("mlx5_2", "1: DOWN", port_rcv_data=5)
    (tmp_path / "sys/class/infiniband/mlx5_2/device/physfn").mkdir(parents=True)
    assert check("infiniband").status == "ok"


def test_a_port_that_has_carried_traffic_is_remembered(check, port, tmp_path):
    for name in ("mlx5_0", "mlx5_1"):
        port(name, port_rcv_data=5)
    assert check("infiniband", state=tmp_path / "state").status == "ok"
    port("mlx5_0", "1: DOWN", port_rcv_data=0)
    shutil.rmtree(tmp_path / "sys/class/infiniband/mlx5_1")
    verdict = check("infiniband", state=tmp_path / "state")
    assert found(verdict) == [("mlx5_0/1", "port_down", "critical"), ("mlx5_1/1", "missing_port", "warning")]


def test_rates(check, port):
    port("mlx5_0")
    port("mlx5_1", rate=200)
    port("mlx5_2", rate=100, board="MT_2")
    port("mlx5_3", rate=100, layer="Ethernet")
    assert found(check("infiniband")) == [("mlx5_1/1", "slow_port", "warning")]
    assert found(check("infiniband", infiniband_rate_gbps=200)) == [("mlx5_2/1", "slow_port", "critical")]


def test_a_port_that_cannot_be_read_is_unknown(check, port):
    port("mlx5_0")
    port("mlx5_1", state="")
    assert check("infiniband").status == "unknown"


def test_counters_matter_when_they_rise(check, port, tmp_path, monkeypatch):
    def after(**counters):
        port("mlx5_0", **counters)
        return [fault.cause for fault in check("infiniband", state=tmp_path / "state").faults]

    assert [after(link_downed=count) for count in (40, 42, 43, 43)] == [[], [], ["flapping"], ["flapping"]]
    record_repair(tmp_path / "state", time.time_ns() // 10**6)
    time.sleep(0.002)
    assert after(link_downed=43, symbol_error=7) == []
    assert after(link_downed=46, symbol_error=127) == ["flapping", "symbol_errors"]
    # Thirteen hours later, the node has been up for as much longer.
    wall, since_boot, later_ns = time.time_ns, time.clock_gettime_ns, 13 * 3600 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: wall() + later_ns)
    monkeypatch.setattr(time, "clock_gettime_ns", lambda clock: since_boot(clock) + later_ns)
    assert after(link_downed=46, symbol_error=127) == []


def test_the_capture_of_an_h100_node(check, field_data, tmp_path):
    shutil.unpack_archive(field_data / "health/sys-class-infiniband-h100.tar.gz", tmp_path, filter="data")
    sysfs = tmp_path / "sys-class-infiniband-h100.0"
    ports, unread = read_ports(sysfs)
    assert ([(one.is_active, one.physical_state) for one in ports], unread) == ([(True, "5: LinkUp")] * 9, [])
    assert [(one.link_layer, one.rate_gbps) for one in ports] == [("InfiniBand", 400)] * 8 + [("Ethernet", 200)]
    old = ("link_error_recovery", "symbol_error", "port_rcv_errors", "excessive_buffer_overrun_errors")
    assert {tuple(one.counters[name] for name in old) for one in ports} == {(0, 0, 14, 15)}
    for _ in range(2):
        verdict = check("infiniband", sysfs=sysfs, state=tmp_path / "state", infiniband_rate_gbps=400)
        assert found(verdict) == [("mlx5_1/1", "flaps_hidden", "warning")]
