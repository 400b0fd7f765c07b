"""Which lines of a kernel log are faults, in every form in which the log is saved."""

import gzip
import os
import re
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gpuledger.agent.health import kernel_log
from gpuledger.agent.health.kernel_log import KernelLog, fault_in, read_messages
from gpuledger.model.health import Check
from gpuledger.model.xids import XidClass, xids_of

XID_79 = "NVRM: Xid (PCI:0000:91:00): 79, pid=1, name=python, GPU has fallen off the bus."
BOOT = "Linux version 6.8.0-40-generic (buildd@host) #40 SMP"


@pytest.fixture
def judge(check, tmp_path):
    def run(*lines, code="xid", encoding="utf-8", end="\n"):
        (tmp_path / "log").write_bytes(end.join([*lines, ""]).encode(encoding))
        return check(code)

    return run


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "4,812,1500000,-;",
        "4,812,1500000,-,caller=T12;",
        "[    1.500000] ",
        "[    1.500000][  T812] ",
        "<4>[    1.500000] ",
        "kern  :warn  : [    1.500000] ",
        "[Sun Feb 23 16:24:18 2025] ",
        "[  +0.000004] ",
        "2025-02-23T16:24:18,123456+00:00 ",
        "Feb  3 16:24:18 gpu01 kernel: ",
        "Feb 23 16:24:18 gpu01 kernel: [    1.500000] ",
        "2025-02-23T16:24:18.123456+01:00 gpu01 kernel: ",
        "2025-02-23T16:24:18+0100 gpu01 kernel: ",
        "[    1.500000] gpu01 kernel: ",
        "[    1.500000] [  T812] ",
        "Feb 23 16:24:18 kernel: ",
        "févr. 23 16:24:18 gpu01 kernel: ",
        "Sun 2025-02-23 16:24:18 CET gpu01 kernel: ",
        "kernel: ",
    ],
)
def test_every_form_of_a_log(judge, prefix):
    verdict = judge(f"{prefix}eth0: link up", prefix + XID_79)
    (fault,) = verdict.faults
    assert (verdict.status, verdict.action) == ("critical", "reboot")
    assert (fault.cause, fault.part, fault.evidence) == ("xid_79", "0000:91:00", XID_79)
    assert judge(prefix + XID_79, prefix + BOOT).status == "ok"


@pytest.mark.parametrize("inside", [" ", "", " [    1.500000] "])
def test_a_message_that_rsyslog_only_says_was_repeated(judge, inside):
    repeated = f"message repeated 3 times: [{inside}{XID_79}]"
    verdict = judge(f"Feb 23 16:24:18 gpu01 kernel: {repeated}")
    assert (verdict.status, verdict.faults[0].evidence) == ("critical", XID_79)
    assert (
        judge(f"Feb 23 16:24:18 gpu01 kernel: eth0: {repeated}", f"Feb 23 16:24:19 gpu01 bob: {repeated}").status
        == "ok"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_log_that_was_saved_on_windows(judge, encoding):
    assert judge(f"[1.0] {XID_79}", "", "[2.0] café", encoding=encoding, end="\r\n").faults[0].evidence == XID_79


def test_a_log_that_was_copied_from_a_terminal(judge):
    coloured = "\x1b[32m[1.0]\N{NO-BREAK SPACE}\x1b[0m\x1b[33m" + XID_79.replace(":", "\x1b[0m:", 1)
    assert judge("[0.5] eth0: link up", coloured, end="\r").faults[0].evidence == XID_79


def test_times(judge):
    (fault,) = judge(f"2025-02-23T16:24:18+0100 n kernel: {XID_79}", f"2025-02-23T17:00:00Z n kernel: {XID_79}").faults
    times = [datetime.fromtimestamp(at_ms / 1000, UTC).isoformat() for at_ms in (fault.first_ms, fault.last_ms)]
    assert times == ["2025-02-23T15:24:18+00:00", "2025-02-23T17:00:00+00:00"]
    boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    assert judge(f"[1.5] {XID_79}").faults[0].first_ms / 1000 == pytest.approx(boot + 1.5, abs=0.5)
    next_week = time.strftime("%b %d %H:%M:%S", time.localtime(time.time() + 7 * 86400))
    age_days = (time.time() - judge(f"{next_week} n kernel: {XID_79}").faults[0].first_ms / 1000) / 86400
    assert age_days == pytest.approx(358.5, abs=1)


@pytest.mark.parametrize(
    ("details", "status", "action"),
    [
        ("13, pid=1, name=python, Graphics Exception", "ok", None),
        ("31, pid=1, name=python, MMU Fault", "ok", None),
        ("63, Row Remapper: New row marked for remapping", "ok", None),
        ("54, Auxiliary power is not connected", "critical", "inspect"),
        ("151, key rotation", "critical", "reboot"),
        ("109, pid=1, name=python, CTX SWITCH TIMEOUT", "warning", "reset_gpu"),
        ("999, something new", "warning", "inspect"),
        ("149, NETIR_LINK_EVT  Fatal  XC0 i0 Link 08 (0x1 0x0)", "critical", "reset_gpu"),
        ("145, RLW_CTRL Nonfatal XC0 i0 Link 00 (0x1 0x0)", "warning", "none"),
        ("145, pid=1, name=a Fatal XC0, RLW_CTRL Nonfatal XC0 i0 Link 00 (0x1 0x0)", "warning", "none"),
        ("154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", "critical", "reboot"),
        ("154, GPU recovery action changed from 0x0 (None) to 0x1 (PF FLR)", "critical", "reset_gpu"),
        ("154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", "ok", None),
    ],
)
def test_what_each_code_means(judge, details, status, action):
    verdict = judge(f"[1.0] NVRM: Xid (PCI:0000:91:00 GPU-I:05): {details}")
    assert (verdict.status, verdict.action) == (status, action)


def test_the_manual_has_the_table_of_codes():
    page = (Path(__file__).parents[3] / "docs/guide/health.md").read_text()
    for kind in (XidClass.FATAL, XidClass.APPLICATION, XidClass.HARMLESS):
        ranges = re.findall(r"(\d+)(?:-(\d+))?", re.search(rf"\| {kind.title()} \|.*", page)[0])
        assert [code for low, high in ranges for code in range(int(low), int(high or low) + 1)] == xids_of(kind)


PROBE = (
    "NVRM: The NVIDIA GPU 0000:B3:00.0",
    "NVRM: (PCI ID: 10de:2330) installed in this system has",
    "NVRM: fallen off the bus and is not responding to commands.",
)


@pytest.mark.parametrize(
    "lines",
    [
        ["3,1,5,-;" + "\\x0a".join(PROBE)],
        [f"[1.0] {PROBE[0]}", *(f"      {line}" for line in PROBE[1:])],
        [f"Feb 23 16:24:18 n kernel: {line}" for line in PROBE],
        ["[1.0] NVRM: GPU 0000:b3:00.0: GPU has fallen off the bus."],
    ],
)
def test_a_card_that_falls_off_the_bus_with_no_xid(judge, lines):
    assert [(fault.cause, fault.part) for fault in judge(*lines).faults] == [("xid_79", "0000:b3:00")]


@pytest.mark.parametrize(
    "line",
    [
        f"[2.0] python[7]: segfault at 0 ip 0 sp 0 error 4 in {XID_79}[400000+1000]",
        f"[2.0] Out of memory: Killed process 7 ({XID_79})",
        f"[2.0] Out of memory: Killed process 7 (x\n      {XID_79})",
        f"[2.0] Out of memory: Killed process 7 (x\n      [3.0] {XID_79})",
        f"[2.0] Out of memory: Killed process 7 (x\n{XID_79})",
        f"[2.0] Out of memory: Killed process 7 (x\r[3.0] {XID_79})",
        f"6,2,2,-;Killed process 7 (x\\x0a{XID_79})",
        f"[2.0] NVRM: Xid (PCI:0000:91:00): 13, pid=7, name={XID_79}, Graphics Exception",
        f"[2.0] {'x' * (kernel_log.LONGEST_LINE_CHARACTERS - 6)}[3.0] {XID_79}",
        f"12,2,2,-;{XID_79}",
        f"<12>[2.0] {XID_79}",
        f"Feb 23 16:24:18 n ada: {XID_79}",
        f"Feb 23 16:24:18 n ada: kernel: {XID_79}",
        f"Feb 23 16:24:18 ada: kernel: {XID_79}",
        f"user  :warn  : [2.0] {XID_79}",
        "[2.0] x[7]: segfault in nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 1",
    ],
    ids=lambda line: line[:45],
)
def test_a_users_text_forges_no_fault(judge, line):
    assert [judge("[1.0] eth0: link up", line, code=code).status for code in ("xid", "sxid")] == ["ok", "ok"]


@pytest.mark.parametrize(
    "line", ["[2.0] Linux version 6[7]: segfault at 0", f"12,2,2,-;{BOOT}", f"   {BOOT}", "[2.0] (x\n-- Reboot --"]
)
def test_a_users_text_forges_no_boot(judge, line):
    assert judge(f"[1.0] {XID_79}", line).status == "critical"


def test_what_is_no_kernel_log_is_unknown(check, tmp_path):
    contents = {"empty": b"", "notes": b"dmesg: Operation not permitted\n"}
    contents["packed"] = gzip.compress(f"[1.0] {XID_79}\n".encode(), mtime=0)
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    for path in (*(tmp_path / name for name in contents), tmp_path / "missing", tmp_path, Path(os.devnull)):
        verdict = check("xid", log=path)
        assert (verdict.status, str(path) in verdict.message) == ("unknown", True)


def test_a_log_that_hangs_is_unknown(check, tmp_path):
    os.mkfifo(tmp_path / "log")
    assert check("xid", timeout_seconds=0.1).status == "unknown"
    (tmp_path / "log").write_text("")


def test_the_device_is_read_onwards_past_overwritten_records(monkeypatch):
    records = [b"6,1,1,-;eth0: up\n SUBSYSTEM=net\n", BlockingIOError, BrokenPipeError, f"4,9,2,-;{XID_79}\n".encode()]

    def read(*_):
        record = records.pop(0) if records else BlockingIOError
        if isinstance(record, bytes):
            return record
        raise record

    log = KernelLog(Path(os.devnull))
    with monkeypatch.context() as patch:
        patch.setattr(kernel_log.os, "read", read)
        reads = [log.read(0) for _ in range(3)]
    assert [(len(one.faults[Check.XID]), one.unread) for one in reads] == [(0, None), (1, None), (1, None)]


def messages_of(path):
    with path.open("rb") as file:
        return list(read_messages(file))


def test_the_capture_of_a_gsp_time_out(check, field_data):
    path = field_data / "health/dmesg-xid-119.log"
    assert (len(messages := messages_of(path)), sum(bool(fault_in(one.text)) for one in messages)) == (43, 5)
    (fault,) = check("xid", log=path).faults
    assert (fault.cause, fault.part, fault.action) == ("xid_119", "0000:9b:00", "reset_gpu")
    assert fault.gpu_uuid == "GPU-509665ad-b600-ac93-3616-d754b23d636d"
    times = [time.ctime(at_ms / 1000) for at_ms in (fault.first_ms, fault.last_ms)]
    assert times == ["Sun Feb 23 16:24:18 2025", "Sun Feb 23 16:30:13 2025"]
    assert check("sxid", log=path).status == "ok"


def test_the_capture_of_a_card_that_takes_its_switches_along(check, field_data):
    path = field_data / "health/dmesg-xid-79-sxid-20034.log"
    (card,) = check("xid", log=path).faults
    assert (card.cause, card.part, card.gpu_uuid) == (
        "xid_79",
        "0000:91:00",
        "GPU-b6c3b2be-c55b-d076-fa0e-d464e4c7e08b",
    )
    switches = sorted((fault.part, fault.cause, fault.status) for fault in check("sxid", log=path).faults)
    assert switches == [(f"0000:0{bus}:00", "sxid_20034", "critical") for bus in (5, 6, 7)]
    stamps = [one.stamp for one in messages_of(path) if (found := fault_in(one.text)) and found[0] == "sxid"]
    assert (len(stamps), stamps[0]) == (4, "6781753.400584")


def test_the_captures_of_a_sound_node_and_of_fabric_manager(check, field_data):
    path = field_data / "health/kmsg-raw-no-xid.log"
    assert (len(messages_of(path)), check("xid", log=path).status, check("sxid", log=path).status) == (47, "ok", "ok")
    (fault,) = check("sxid", log=path, fabric_log=field_data / "health/fabricmanager.log").faults
    assert (fault.cause, fault.status, fault.part) == ("sxid_12028", "warning", "0000:86:00")
    assert time.ctime(fault.first_ms / 1000) == "Thu Feb 27 15:10:02 2025"
    assert fault.evidence.endswith("physical id 3 port 61")


def test_switch_errors(judge, check, tmp_path):
    line = "[1.0] nvidia-nvswitch0: SXid (PCI:0000:05:00.0): {}"
    details = ("12028, Non-fatal, Link 32 egress", "22003, Non-fatal, x", "20034, Severity 1 Engine instance 60")
    assert [judge(line.format(one), code="sxid").status for one in details] == ["warning", "critical", "ok"]
    (tmp_path / "fm").write_text(
        "[Feb 27 2025 15:10:02] [ERROR] [tid 1] detected NVSwitch fatal error 20034 on fid 0 on NVSwitch "
        "pci bus id 00000000:C4:00.0 physical id 3 port 33\n"
    )
    assert [(one.part, one.status) for one in check("sxid", fabric_log=tmp_path / "fm").faults] == [
        ("0000:c4:00", "critical")
    ]
    assert check("sxid", fabric_log=tmp_path / "missing").status == "unknown"
    assert check("sxid", fabric_log=tmp_path / "log").status == "unknown"


def test_fabric_managers_own_log_counts_since_the_boot(judge, check, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuledger.agent.health.checks.sxid.OWN_FABRIC_LOG", tmp_path / "fm")
    line = "[{}] [ERROR] [tid 1] detected NVSwitch fatal error {} on fid 0 on NVSwitch pci bus id 00000000:C4:00.0\n"
    now = time.strftime("%b %d %Y %H:%M:%S")
    (tmp_path / "fm").write_text(line.format("Feb 27 2025 15:10:02", 20034) + line.format(now, 24007))
    assert judge(f"[0.0] {BOOT}", code="sxid").status == "ok"
    assert [fault.cause for fault in check("sxid", state=tmp_path / "state").faults] == ["sxid_24007"]


@pytest.mark.parametrize(
    "lines",
    [
        ["[1.0] eth0: link up", f"gpu01: [2.0] {XID_79}"],
        [f"Feb 23 16:24:18 gpu01 kernel: {XID_79}", f"Feb 23 16:25:00 gpu02 kernel: {BOOT}"],
        [f"Feb 23 16:25:00 gpu01 kernel: {XID_79}", f"Feb 23 16:24:18 gpu01 kernel: {BOOT}"],
        ["Feb 23 16:24:18 gpu01 sshd[7]: Accepted publickey"],
    ],
    ids=["another tool's prefix", "two hosts", "newest first", "only programs"],
)
def test_a_log_that_may_hide_a_fault_is_unknown(judge, lines):
    assert judge(*lines).status == "unknown"


@pytest.mark.parametrize(
    "boot",
    [
        "-- Reboot --",
        f"-- Boot {'a' * 32} --",
        f"Feb 23 16:30:00 localhost kernel: {BOOT}",
        "\0" * 99 + f"Feb 23 16:30:00 n.example.org kernel: {BOOT}",
    ],
    ids=lambda boot: boot[-25:],
)
def test_the_ways_in_which_a_log_shows_a_boot(judge, boot):
    assert judge(f"Feb 23 16:24:18 n kernel: {XID_79}", boot, "Feb 23 16:31:00 n kernel: eth0: up").status == "ok"
