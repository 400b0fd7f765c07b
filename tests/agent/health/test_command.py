"""The real command and the real binding, against the stand-in library."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gpuledger import InputError
from gpuledger.agent.health.checks import CHECKS, fabric
from gpuledger.agent.health.command import Request, places_of, read_request
from gpuledger.agent.health.settings import SiteCommand, read_settings
from gpuledger.cli import app
from gpuledger.model.health import STATE_DIR, Check
from tests.agent.node import eventually, job_variables

XID_79 = "NVRM: Xid (PCI:0000:91:00): 79, pid=1, name=python, GPU has fallen off the bus."
PAGE = (Path(__file__).parents[3] / "docs/guide/health.md").read_text()


def faults(verdict):
    """The check, card, cause, status and action of each fault."""
    checks = (check for check in verdict.values() if isinstance(check, dict))
    return [
        (check["code"], *(fault[key] for key in ("gpu_uuid", "cause", "status", "action")))
        for check in checks
        for fault in check["faults"]
    ]


def having(status, verdict):
    return [code for code, check in verdict.items() if code != "node" and check["status"] == status]


@pytest.mark.parametrize("generation", [1, 2], ids=["older driver", "newer driver"])
def test_a_sound_node(node, health, generation):
    node.driver.state.generation = generation
    # A power cap, a program's XID, rows that were remapped long ago and a running job are all in order.
    node.cards[0].set(throttled=0x24).run(node.proc.job(7, 11))
    node.log_kernel("NVRM: Xid (PCI:0000:91:00): 31, pid=11, name=python, MMU Fault")
    verdict = health()
    assert (verdict["node"], having("not_applicable", verdict)) == ("ok", ["retired_pages", "infiniband", "site"])
    assert (len(having("ok", verdict)), verdict["xid"]["action"]) == (12, None)


def test_every_check_is_listed_and_in_the_manual():
    assert set(CHECKS) == set(Check)
    assert [code for code in Check if f"| `{code}` |" not in PAGE] == []


def test_a_consumers_card_has_few_checks(node, health):
    node.cards[0].bare = node.cards[1].bare = 1
    assert having("ok", health()) == ["xid", "sxid", "gpu_count", "gpu_lost", "pcie", "processes"]


def test_each_fault_of_a_card(node, health):
    node.driver.state.card_count = 6
    node.cards[0].set(uncorrected=2, corrected=50_000_001, remap_pending=1)
    node.cards[1].set(remap_failed=1, throttled=0x48, celsius=88, memory_celsius=96)
    node.cards[2].set(ampere=1, double_bit_pages=11, pages_pending=1)
    node.cards[3].set(links_down=2, fabric_status=999, lanes=8)
    node.cards[4].error = 16
    node.cards[5].set(celsius=87, memory_celsius=95, links_down=18).partition((1, 7, 0))
    verdict = health()
    assert faults(verdict) == [
        ("gpu_lost", None, "reset_required", "critical", "reset_gpu"),
        ("ecc", "GPU-0", "uncorrected_errors", "critical", "reset_gpu"),
        ("ecc", "GPU-0", "corrected_errors", "warning", "inspect"),
        ("remapped_rows", "GPU-0", "remap_pending", "critical", "reset_gpu"),
        ("remapped_rows", "GPU-1", "remap_failed", "critical", "replace"),
        ("retired_pages", "GPU-2", "too_many_pages", "critical", "replace"),
        ("retired_pages", "GPU-2", "retirement_pending", "critical", "reset_gpu"),
        ("slowdown", "GPU-1", "thermal_slowdown", "warning", "inspect"),
        ("temperature", "GPU-1", "hot_core", "warning", "inspect"),
        ("temperature", "GPU-1", "hot_memory", "warning", "inspect"),
        ("nvlink", "GPU-3", "link_down", "critical", "reboot"),
        ("fabric", "GPU-3", "join_failed", "critical", "reboot"),
        ("pcie", "GPU-3", "narrow_link", "warning", "inspect"),
    ]
    assert (verdict["remapped_rows"]["action"], having("unknown", verdict)) == ("replace", ["processes"])
    assert verdict["ecc"]["faults"][0]["evidence"] == "Since the last reset: 2 uncorrected, 50,000,001 corrected."
    assert [cause for _, _, cause, _, _ in faults(verdict) if f"`{cause}`" not in PAGE] == []


def test_what_may_be_how_the_node_was_built_is_a_warning_until_the_settings_say(node, health):
    node.cards[0].set(lanes=8, links_down=18)
    for number, driver in enumerate(["nvidia", "nvidia", None, "vfio-pci"]):
        (device := node.sysfs / f"bus/pci/devices/0000:0{number}:00.0").mkdir(parents=True)
        (device / "vendor").write_text("0x10de\n")
        (device / "class").write_text("0x030200\n")
        if driver:
            (device / "driver").symlink_to(f"../../drivers/{driver}")
    verdict = health()
    assert (verdict["node"], having("warning", verdict)) == ("warning", ["gpu_count", "nvlink", "pcie"])
    assert "2 of the 3 GPUs" in verdict["gpu_count"]["message"]
    node.health_config.write_text("gpus = 3\nnvlinks = 18\npcie_width = 16")
    assert having("critical", health()) == ["gpu_count", "nvlink", "pcie"]
    node.health_config.write_text('gpus = 2\npcie_width = 8\nskip = ["nvlink"]')
    assert health()["node"] == "ok"


def test_cards_with_no_bridge_have_no_nvlink(node, health):
    node.cards[0].links_down = node.cards[1].links_down = 18
    verdict = health("--only", "nvlink")
    assert (verdict["nvlink"]["status"], verdict["node"]) == ("not_applicable", "unknown")


def test_the_fabric_gets_ten_minutes_after_a_boot():
    waiting = fabric.Registration(state=2, status=0)
    found = [fault.status for minutes in (9, 10) for fault in fabric.find_faults(minutes * 60_000, waiting)]
    assert found == ["warning", "critical"]


def test_no_driver(node, health):
    node.driver.state.no_driver = 1
    verdict = health()
    assert (verdict["node"], having("ok", verdict), len(having("unknown", verdict))) == ("unknown", ["xid", "sxid"], 11)
    node.log_kernel(XID_79)
    assert health("--only", "XID, sxid")["node"] == "critical"


def test_a_call_that_hangs_holds_up_nothing_else(node, health):
    node.health_config.write_text('timeout_seconds = 1.5\n[[command]]\nname = "fine"\nrun = ["true"]')
    node.cards[0].hangs_on_ecc, node.cards[1].remap_failed = 1, 1
    verdict = health()
    assert having("ok", verdict) == ["xid", "sxid", "gpu_count", "gpu_lost", "site"]
    assert (verdict["ecc"]["status"], verdict["ecc"]["message"]) == ("unknown", "GPU 0 does not answer.")
    assert faults(verdict) == [("remapped_rows", "GPU-1", "remap_failed", "critical", "replace")]


def test_leftover_processes(node, health, command):
    in_job = "/system.slice/slurmstepd.scope/job_{}/step_0/user".format
    node.cards[0].run(node.proc.job(7, 11)).run(node.proc.add(12, cgroup=in_job(7))).run(node.proc.add(13)).run(404)
    node.cards[1].run(node.proc.add(20, cgroup=in_job(5))).run(node.proc.add(21, job_variables(6)))
    (fault,) = health("--only", "processes")["processes"]["faults"]
    assert (fault["gpu_uuid"], fault["status"], fault["action"]) == ("GPU-1", "warning", "end_processes")
    assert fault["evidence"] == "Process 20 of job 5, 21 of job 6."
    epilog = command("--only", "processes", "--slurm", "epilog", SLURM_JOB_ID="7")
    assert (epilog.returncode, "Process 11 of job 7, 12 of job 7." in epilog.stdout) == (0, True)
    node.proc.end(11, 12, 13, 20, 21)
    assert health("--only", "processes")["node"] == "unknown"


def test_only_a_cgroup_can_make_a_leftover_critical(node, health):
    node.cards[0].run(node.proc.add(20, cgroup="/system.slice/slurmstepd.scope/job_5/step_0/user"))
    node.cards[1].run(node.proc.add(21, job_variables(6)))
    health("--only", "processes")
    history = json.loads((node.state / "history.json").read_text())
    for fault in history["faults"]["processes"]:
        fault["first_ms"] -= 5 * 60_000
    (node.state / "history.json").write_text(json.dumps(history))
    found = [(card, status) for _, card, _, status, _ in faults(health("--only", "processes"))]
    assert found == [("GPU-0", "critical"), ("GPU-1", "warning")]


def test_the_sites_own_commands(check, tmp_path):
    def verdict(seconds=30, **scripts):
        commands = tuple(SiteCommand(name=name, run=("sh", "-c", script)) for name, script in scripts.items())
        return check("site", command=commands, timeout_seconds=seconds)

    found = verdict(fine="true", disk="echo 91% full; echo more; exit 1", mount="echo gone >&2; exit 2").faults
    assert [(one.cause, one.status, one.evidence) for one in found] == [
        ("mount", "critical", "gone"),
        ("disk", "warning", "91% full"),
    ]
    assert verdict(odd="exit 127").status == "unknown"
    assert check("site", command=(SiteCommand(name="a", run=(str(tmp_path / "missing"),)),)).status == "unknown"
    slow = verdict(1, slow=f"sleep 600 & echo $! >{tmp_path}/pid; wait")
    assert (slow.status, slow.message) == ("unknown", "The command slow takes too long.")
    stat = Path(f"/proc/{(tmp_path / 'pid').read_text().strip()}/stat")
    eventually(lambda: not stat.exists() or ") Z " in stat.read_text())


def test_a_repair_ends_an_xid_until_the_next(node, health):
    node.log_kernel(XID_79)
    assert faults(health()) == [("xid", "GPU-0", "xid_79", "critical", "reboot")]
    assert (health("--repaired")["node"], health()["node"]) == ("ok", "ok")
    node.log_kernel(XID_79)
    assert health()["node"] == "critical"


def test_another_nodes_files_stay_out_of_the_history():
    lines = ("", "--kernel-log x", "--sysfs x", "--sysfs x --state-dir y", "--kernel-log x --slurm check")
    states = [places_of(read_request(line.split())).state for line in lines]
    assert states == [Path(STATE_DIR), None, None, Path("y"), Path(STATE_DIR)]


def test_the_quick_reading_of_arguments_agrees_with_the_command_line(monkeypatch):
    requests = []
    monkeypatch.setattr("gpuledger.agent.health.command.run", lambda request: requests.append(request) or 1)
    line = "--only a --only=b,c --kernel-log d --fabric-log e --sysfs f --proc-dir g --state-dir h --health-config i"
    arguments = f"{line} --repaired --slurm epilog --node-name j --format csv".split()
    assert CliRunner().invoke(app, ["health", *arguments]).exit_code == 1
    assert requests == [read_request(arguments)]
    assert all(given != default for given, default in zip(requests[0], Request(), strict=True))
    left_to_it = ("--help", "--rep", "--format JSON", "--slurm other", "--ledger x", "--sysfs", "word")
    assert [line for line in left_to_it if read_request(line.split())] == []


def test_the_table_and_csv_keep_a_users_text_as_text(node, command):
    node.log_kernel("NVRM: Xid (PCI:0000:91:00): 119, pid=1, name=\x1b[2J, Timeout")
    lines = command().stdout.splitlines()
    assert lines[0] == "CRITICAL: XID 119 (GSP time-out) on 0000:91:00"
    assert lines[3].endswith("name=\\x1b[2J, Timeout")
    header, first, *_ = csv.reader(command("--format", "csv").stdout.splitlines())
    assert (header, first[:2], first[3]) == (["code", "status", "message", "action"], ["xid", "critical"], "reset_gpu")


def test_a_mistake_is_unknown_and_never_fails_a_hook(node, command):
    for arguments, message in ((["--only", "xidd"], "Did you mean 'xid'?"), (["--no-such"], "No such option")):
        done = command(*arguments)
        assert (done.returncode, done.stdout, message in done.stderr) == (3, "", True)
    node.health_config.write_text("gpu = 8")
    assert (command().returncode, command("--slurm", "prolog").returncode) == (3, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu = 8", "gpu is not a known key.*gpus"),
        ("gpus = 0", "gpus"),
        ('skip = ["ib"]', r"skip\[1\]"),
        ("timeout_seconds = nan", "timeout_seconds"),
        ("gpus 8", "not valid TOML"),
        ('[[command]]\nname = "a b"\nrun = ["true"]', r"command\[1\].name"),
        ('[[command]]\nname = "a"\nrun = []', r"command\[1\].run"),
        ('[[command]]\nname = "a"\nrun = ["true"]\n' * 2, "same name"),
    ],
)
def test_bad_settings(tmp_path, text, message):
    (tmp_path / "health.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_settings(tmp_path / "health.toml")


def test_the_manuals_settings_have_every_key(tmp_path):
    (tmp_path / "health.toml").write_text(example := re.search(r"```ini\n(gpus.*?)```", PAGE, re.DOTALL)[1])
    settings = read_settings(tmp_path / "health.toml")
    assert (settings.gpus, [name for name in settings.__struct_fields__ if name not in example]) == (8, [])


def test_a_prolog_imports_no_heavy_library(node):
    command = [sys.executable, "-X", "importtime", "-m", "gpuledger", "health", "--slurm=prolog", *node.health_files]
    done = subprocess.run(command, env=node.environment, capture_output=True, text=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert (done.returncode, "pynvml" in imported) == (0, True)
    assert imported & {"typer", "numpy", "pyarrow", "duckdb", "rich", "httpx", "fastapi", "yaml"} == set()


def test_a_fault_ends_when_its_own_card_or_command_is_seen_to_be_sound(node, health):
    commands = '[[command]]\nname = "gone"\nrun = ["/none"]\n[[command]]\nname = "disk"\nrun = ["sh", "-c", "exit {}"]'
    node.health_config.write_text(commands.format(2))
    node.cards[0].uncorrected = 1
    assert having("critical", health()) == ["ecc", "site"]
    node.health_config.write_text(commands.format(0))
    node.cards[0].uncorrected, node.cards[1].error = 0, 4
    assert health()["node"] == "unknown"


def test_the_slow_exits_of_two_jobs_do_not_add_up(node, health):
    in_job = "/system.slice/slurmstepd.scope/job_{}/step_0/user".format
    node.cards[0].run(node.proc.add(20, cgroup=in_job(5)))
    health("--only", "processes")
    history = json.loads((node.state / "history.json").read_text())
    history["faults"]["processes"][0]["first_ms"] -= 60 * 60_000
    (node.state / "history.json").write_text(json.dumps(history))
    node.proc.end(20)
    node.cards[0].run(node.proc.add(21, cgroup=in_job(6)))
    assert health("--only", "processes")["node"] == "warning"


def test_a_card_that_has_left_the_bus_is_missed_with_no_driver_too(check, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuledger.agent.health.cards.DriverReader._count_cards", lambda _: "It is not loaded.")
    assert check("gpu_count", gpus=2).status == "unknown"
    (card := tmp_path / "sys/bus/pci/devices/0000:91:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    assert [check("gpu_count", gpus=count).status for count in (1, 2)] == ["unknown", "critical"]


@pytest.mark.parametrize("line", ['infiniband_ports = ["mlx5_0:1"]', 'infiniband_ports = ["a,b"]', "pcie_width = 160"])
def test_settings_that_no_node_could_meet_are_refused(node, command, line):
    node.health_config.write_text(line)
    done = command()
    assert (done.returncode, line.split()[0] in done.stderr) == (3, True)
