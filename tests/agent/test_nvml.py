"""The real command and the real binding, against the stand-in library: what is read, and each fault."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.agent.node import assert_no_gap, eventually, job_variables, subset

MIB = 2**20


def test_what_each_kind_of_card_gives(node):
    node.driver.state.card_count = 3
    node.cards[0].set(utilization=80, occupancy=40, watts=350, throttled=0x44).run(node.proc.add(10), 70, 20_000)
    node.cards[0].uncorrected = 1
    node.cards[1].set(ampere=1)
    node.cards[2].set(bare=1, utilization=10).run(10)
    hopper, ampere, bare, host = node.window("--cluster", "lab")
    subset(hopper, {"gpu_uuid": "GPU-0", "gpu_model": "NVIDIA H100 80GB HBM3", "hostname": "n1", "cluster": "lab"})
    subset(hopper, {"utilization_ratio": 0.8, "utilization_ratio_max": 0.8, "memory_used_bytes": 20_000 * MIB})
    subset(hopper, {"occupancy_ratio": 0.4, "sm_activity_ratio": 0.5, "tensor_activity_ratio": 0.2})
    subset(hopper, {"engine_activity_ratio": 0.6, "memory_bandwidth_ratio": 0.1, "power_watts": 350})
    subset(hopper, {"energy_joules": 5e9, "sm_clock_hertz": 1.98e9, "memory_clock_hertz": 2.619e9})
    subset(hopper, {"throttled_ratio": {"power_cap": 1, "hardware_thermal": 1}, "faults": None})
    subset(hopper, {"ecc_corrected_errors": 12, "ecc_uncorrected_errors": 1, "remapped_rows_uncorrectable": 2})
    subset(hopper, {"pcie_transmit_bytes_per_second": 20 * MIB, "nvlink_transmit_bytes_per_second": 61 * MIB})
    subset(hopper, {"other_processes": [{"pid": 10, "utilization_ratio": 0.7, "memory_used_bytes": 20_000 * MIB}]})
    subset(hopper, {"gpu_util": 80, "mem_util": 40, "mem_used_percent": 25, "power_used_percent": 50, "job_id": -1})
    subset(hopper, {"temperature": 61, "power_draw": 350_000, "retired_pages_count_single_bit": None})

    subset(ampere, {"retired_pages_count_single_bit": 3, "retired_pages_count_double_bit": 1, "occupancy_ratio": None})
    assert ampere["pcie_receive_bytes_per_second"] == 2000 * 1024
    assert ampere["nvlink_receive_bytes_per_second"] == pytest.approx(1024e6, rel=0.5)

    unsupported = (
        "power",
        "energy",
        "ecc",
        "retired",
        "remapped",
        "pcie",
        "nvlink",
        "occupancy",
        "throttled",
        "faults",
    )
    assert [name for name in bare if name.startswith(unsupported)] == []
    subset(bare, {"gpu_util": 10, "other_processes": [{"pid": 10}]})
    # The idle card counts.
    subset(host, {"min_gpu_util": 0, "max_gpu_util": 80, "avg_gpu_util": 30, "ram_util": 0.25, "host_faults": None})


@pytest.mark.parametrize("generation", [1, 2], ids=["only the deprecated calls", "only their replacements"])
def test_drivers_of_either_generation(node, generation):
    node.driver.state.generation, node.cards[0].throttled = generation, 0x4
    subset(node.window()[0], {"temperature_celsius": 61, "throttled_ratio": {"power_cap": 1}, "faults": None})


@pytest.mark.parametrize("missing", ["library", "driver", "cards"])
def test_no_driver(node, missing):
    node.driver.state.no_driver, node.driver.state.card_count = missing == "driver", missing != "cards"
    if missing == "library":
        # Not a library, so that the loader stops here on a machine that has a real one.
        (node.folder / "libnvidia-ml.so.1").write_text("broken")
        node.environment["LD_LIBRARY_PATH"] = str(node.folder)
    done = node.once(expect=2)
    assert done.stderr.startswith("Error: The NVIDIA driver")
    assert (done.stderr.count("\n"), done.stderr.count(". "), done.stdout) == (1, 0, "")


def test_a_card_falls_off_the_bus_and_returns(node):
    with node.running():
        node.cards[0].report_xid(79).set(lost=1)
        lost = node.next(gpu_id=0)
        node.next(gpu_id=0)
        node.cards[0].lost = 0
        subset(node.next(gpu_id=0), {"up": 1, "faults": None, "occupancy_ratio": 0})
    subset(lost, {"up": 0, "gpu_uuid": "GPU-0", "faults": ["gpu_lost"], "gpu_util": None, "job_id": None})
    assert [one["xid_events"] for one in node.records() if "xid_events" in one] == [{"79": 1}]
    assert (node.log().count("gpu_lost: GPU 0"), node.log().count("reported XID 79")) == (1, 1)
    assert node.log().count("health: xid is critical. XID 79") == 1
    assert all(one["up"] for one in node.records(gpu_id=1))
    assert_no_gap(node.records(gpu_id=0))
    assert_no_gap(node.records(gpu_id=1))
    assert node.driver.state.gpm_samples == 2


def test_a_card_that_is_lost_from_the_start_and_a_broken_sensor(node):
    node.cards[0].lost, node.cards[1].broken_sensor = 1, 1
    card, host = node.window()
    subset(card, {"gpu_id": 1, "up": 1, "faults": ["nvml_error"], "temperature": None, "power_watts": 70})
    assert host["host_faults"] == ["gpu_lost"]


def test_cards_that_fail_without_saying_that_they_are_lost(node):
    unknown, reset_required = 999, 16
    node.driver.state.card_count = 3
    node.cards[2].partition((1, 3, 40))
    with node.running():
        node.cards[0].error, node.cards[1].error, node.cards[2].mode_error = unknown, reset_required, unknown
        lost = node.next(gpu_id=0), node.next(gpu_id=1)
        assert node.records(slice_id=1, end_ms=node.next(gpu_id=2, faults=["nvml_error"])["end_ms"])
    assert [(one["up"], one["faults"]) for one in lost] == [(0, ["gpu_lost"])] * 2
    assert "mig_changed" not in node.log()


def test_answers_that_cannot_be_taken_as_they_come(node):
    node.driver.state.card_count = 3
    first, second = node.proc.job(7, 11), node.proc.job(8, 21)
    node.cards[0].set(mps=1, utilization=80).run(first, 80).run(second)
    node.cards[1].set(junk=1, utilization=80).run(first, 60).run(second, 20)
    node.cards[2].occupancy = 101
    *shared, full, _ = node.window()
    assert [one.get("holder_utilization_ratio") for one in shared] == [None, None, 0.6, 0.2]
    assert [one["holder_memory_used_bytes"] for one in shared] == [1000 * MIB] * 4
    subset(shared[2], {"gpu_uuid": "GPU-1", "gpu_model": ""})
    subset(full, {"occupancy_ratio": 1, "sm_activity_ratio": None})


def test_a_call_that_hangs(node):
    with node.running() as agent:
        node.cards[0].hangs = 1
        subset(node.next(gpu_id=0), {"up": 0, "faults": ["nvml_hung"], "power_watts": None})
        threads = len(os.listdir(f"/proc/{agent.pid}/task"))  # noqa: PTH208
        node.cards[1].utilization = 55
        assert node.next(gpu_id=1)["gpu_util"] == 55
        assert len(os.listdir(f"/proc/{agent.pid}/task")) == threads  # noqa: PTH208
        node.cards[0].report_xid(119).set(hangs=0)
        node.next(gpu_id=0, up=1)
        # It must also be able to stop while one hangs.
        node.cards[0].hangs = 1
    assert len(node.records(xid_events={"119": 1})) == 1
    assert_no_gap(node.records(gpu_id=1))


def test_a_card_is_partitioned_anew(node):
    node.mapping.mkdir()
    (node.mapping / "0.2").write_text("8\n")
    node.cards[0].partition((1, 3, 40), (2, 2, 20)).run(node.proc.job(7, 11), memory_mib=500, slice_id=1)
    with node.running():
        first, second = node.next(slice_id=1), node.next(slice_id=2)
        node.cards[0].set(process_count=0).partition((5, 7, 60))
        subset(node.next(slice_id=5), {"slice_profile": "7g.70gb", "occupancy_ratio": 0.6, "job_id": -1})
    subset(first, {"gpu_uuid": "GPU-0", "slice_uuid": "MIG-0-1", "slice_profile": "3g.40gb", "job_id": 7})
    subset(first, {"occupancy_ratio": 0.4, "memory_used_bytes": 500 * MIB, "gpu_util": None, "power_watts": None})
    subset(second, {"slice_profile": "2g.20gb", "occupancy_ratio": 0.2, "job_id": 8, "job_source": "prolog"})
    assert any("mig_changed" in one.get("faults", ()) for one in node.records(gpu_id=0))
    assert_no_gap(node.records(gpu_id=1))
    assert node.driver.state.gpm_samples == 2


def test_a_process_exits_between_two_reads(node):
    node.cards[0].run(node.proc.job(1, 11)).run(404)
    node.cards[1].run(node.proc.add(20, job_variables(2)))
    (node.proc.root / "20/environ").unlink()
    first, second, host = node.window()
    subset(first, {"job_id": 1, "holders_known": False})
    subset(second, {"job_id": None, "holders_known": False, "up": 1})
    assert host["host_faults"] == ["process_gone"]


def test_proc_cannot_be_read(node):
    node.cards[0].set(utilization=90).run(node.proc.add(10, job_variables(1)))
    node.cards[1].run(node.proc.add(20, job_variables(2), cgroup="/system.slice/slurmstepd.scope/job_2/step_0/user"))
    for pid in (10, 20):
        (node.proc.root / f"{pid}/environ").chmod(0)
    without_roots_rights = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") * (os.geteuid() == 0)
    first, second, host = node.window(before=without_roots_rights)
    subset(first, {"gpu_util": 90, "job_id": None, "holders_known": False})
    subset(second, {"job_id": 2, "job_account": None})
    assert host["host_faults"] == ["proc_unreadable"]

    shutil.rmtree(node.proc.root)
    first, _, host = node.window()
    subset(first, {"gpu_util": 90, "job_id": None})
    assert ("proc_unreadable" in host["host_faults"], "ram_util" in host) == (True, False)


def test_a_read_of_proc_that_hangs(node):
    node.cards[0].run(node.proc.job(1, 11))
    with node.running():
        stuck = node.proc.root / str(node.proc.add(20)) / "environ"
        stuck.unlink()
        os.mkfifo(stuck)
        node.cards[1].run(20)
        node.next(host_faults=["holders_hung"])
        subset(node.next(gpu_id=0), {"job_id": 1, "up": 1})
        node.cards[1].process_count = 0
        stuck.write_text("")
        node.next(record="host", host_faults=None)
    assert_no_gap(node.records(gpu_id=0))


def test_no_analytics_library_is_imported(node):
    sinks = ("--sink", "stdout,prometheus,otel", "-o", "listen=:0", "-o", "metric_resource_attributes={a: b}")
    command = node.command("--once", *sinks, "--kubelet-socket", node.folder / "absent")
    environment = node.environment | {"OTEL_SDK_DISABLED": "true"}
    done = subprocess.run([sys.executable, "-X", "importtime", *command[1:]], env=environment, capture_output=True)
    imported = {line.split()[-1].split(b".")[0].decode() for line in done.stderr.splitlines()}
    assert (done.returncode, {"pynvml", "h2", "opentelemetry", "prometheus_client"} - imported) == (0, set())
    assert imported & {"numpy", "pyarrow", "duckdb", "rich", "httpx", "fastapi", "plotly"} == set()


def test_it_ends_when_its_only_reader_does(node):
    with subprocess.Popen(node.command(), env=node.environment, stdout=subprocess.PIPE) as agent:
        try:
            assert agent.stdout.readline().startswith(b"[{")
            agent.stdout.close()
            eventually(lambda: agent.poll() is not None)
        finally:
            agent.kill()
    assert agent.returncode == 0
