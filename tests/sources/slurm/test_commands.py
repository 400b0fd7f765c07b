"""Faults and set-ups that the real cluster of the tests cannot show, with scripts in the place of Slurm's commands."""

import os
import shlex
from zoneinfo import ZoneInfo

import pytest

from gpuledger import Period
from gpuledger.core.errors import SourceError
from gpuledger.core.times import DAY_MS, HOUR_MS
from gpuledger.model.evidence import Kind, Subject
from gpuledger.sources.run_options import Notes, RecordOptions
from gpuledger.sources.slurm import commands
from gpuledger.sources.slurm.live import Slurm
from gpuledger.sources.slurm.sinfo import draft_inventory
from tests.scenario import stop_clock
from tests.sources.slurm.sacct import at, output

DAY = at("2026-03-02T00:00"), at("2026-03-03T00:00")


def prints(text):
    return f"printf %s {shlex.quote(text)}"


JOBS = prints(output({"Cluster": "lab"}))


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Only these scripts are on the PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def fake(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)

    return fake


@pytest.fixture
def notes():
    return Notes("sacct")


@pytest.fixture
def slurm(fake, notes):
    return Slurm(RecordOptions(zone=ZoneInfo("Asia/Tokyo")), notes)


def test_the_users_environment_does_not_reach_sacct(fake, slurm, monkeypatch):
    for name in ("SACCT_FORMAT", "TZ", "SLURM_TIME_FORMAT"):
        monkeypatch.setenv(name, "mine")
    fake(sacct=f'[ "$SACCT_FORMAT,$TZ,$SLURM_TIME_FORMAT" = ,UTC,%s ] && {JOBS}')
    (batch,) = slurm.read(DAY)
    assert (batch.cluster, batch.covered, batch.runs["start_ms"].to_pylist()) == ("lab", DAY, [at("2026-03-02T10:00")])


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "no sacct on the PATH"),
        (
            "echo 'sacct: error: Problem talking to the database: Connection refused' >&2",
            "refused. Check that slurmdbd",
        ),
        (f"{JOBS}; exit 3", "status 3"),
        ("exec /bin/sleep 60", "no answer in"),
    ],
)
def test_failures(fake, slurm, monkeypatch, script, message):
    monkeypatch.setattr(commands, "TIMEOUT_SECONDS", 0.2 if "answer" in message else 60)
    fake(**{"sacct": script} if script else {})
    with pytest.raises(SourceError, match=message):
        slurm.read((DAY[0], DAY[0] + HOUR_MS))


def test_windows_shrink_when_a_day_is_too_much(fake, slurm):
    refusal = "echo 'sacct: error: slurmdbd: Query result exceeds size limit' >&2; exit 1"
    fake(sacct=f'case "$*" in *time=2026-03-02T00*time=2026-03-03T00*) {refusal};; esac; {JOBS}')
    windows = slurm.windows(DAY[0], DAY[1] + DAY_MS)
    assert next(windows) == DAY
    assert [batch.covered for batch in slurm.read(DAY)] == [None, DAY]
    assert [end - start for start, end in windows] == [12 * HOUR_MS] * 2


@pytest.mark.parametrize("days_later", [1, 9])
def test_a_read_under_a_clock_that_was_ahead_loses_no_later_job(fake, books, monkeypatch, days_later):
    def set_clock(days):
        now_ms = DAY[1] + days * DAY_MS
        monkeypatch.setattr("time.time", lambda: now_ms / 1000)
        stop_clock(now_ms / 1000)

    def list_on(day, job):
        listed = prints(output({"Cluster": "lab", **job}))
        script = f'case "$*" in *--state*) ;; *starttime={day}*) {listed}; exit;; esac; {prints(output())}'
        fake(sacct=script, scontrol=prints("ClusterName = lab\nAccountingStorageTRES = gres/gpu\n"))

    set_clock(7)
    list_on("2026-03-02", {})
    books.configure("books_start = 2026-03-02").ledger.ingest("sacct", Period(start="2026-03-02"))
    set_clock(days_later)
    refusals = {one.code for one in books.ledger.close("2026-03", dry_run=True).findings}
    # Once the time that it claimed has passed, only the next read can make up for it.
    assert "source_not_ingested" in refusals or days_later > 7
    times = {name: f"2026-03-03T{hour}:00:00" for name, hour in (("Submit", 10), ("Start", 10), ("End", 12))}
    list_on("2026-03-03", {"JobID": "2", **times})
    books.ledger.ingest("sacct")
    assert books.held(during=Period(month="2026-03")) == {"nlp": 24}


def test_a_failing_sacctmgr_is_told_once(fake, slurm, notes):
    fake(sacct=JOBS, sacctmgr="exit 1")
    assert [len(batch.runs) for _ in range(2) for batch in slurm.read(DAY)] == [1, 1]
    assert [finding.subject for finding in notes.findings] == [
        "node events",
        "reservations",
        "parent accounts",
        "usage factors",
    ]


def test_only_time_out_of_service_within_the_window_is_a_fact(fake, slurm):
    start, end = (edge // 1000 for edge in DAY)
    events = [
        f"a|{start - 5}|Unknown|DRAIN*|fan | psu",
        f"b|{start}|{end + 9}|DOWN|",
        f"c|{start}|{start + 9}|FAIL|",
        f"d|{start}|{end}|IDLE~|Powered down",
        f"f|{start}|{end}|INVAL|gres/gpu count reported lower than configured",
        f"g|{start}|{end}|BOOT^|Reboot ASAP",
        f"|{start}|{end}||Cluster Registered TRES",
        f"e|{start - 9}|{start}|DOWN|",
    ]
    listed = prints("\n".join(events))
    fake(sacct=JOBS, sacctmgr=f'case "$*" in *event*) {listed};; esac')
    facts = slurm.read(DAY)[-1].facts
    found = {subject.name: (span.get("state"), span.first_ms, span.last_ms) for subject, (span,) in facts.items()}
    assert found == {
        "a": ("drained", DAY[0] - 5000, DAY[1]),
        "b": ("down", *DAY),
        "c": ("failed", DAY[0], DAY[0] + 9000),
        "d": ("powered down", *DAY),
        "f": ("invalid", *DAY),
        "g": ("rebooting", *DAY),
    }
    assert facts[Subject(Kind.NODE, "a")][0].get("reason") == "fan | psu"


def test_the_nodes_of_a_maintenance_reservation_are_out_of_service(fake, slurm):
    start, end = (edge // 1000 for edge in DAY)
    listed = prints(f"{start}|{start + 60}|n[1-2]|cpu=8|MAINT,SPEC_NODES||work\n{start}|{end}|n3|cpu=8|SPEC_NODES||big")
    fake(sacct=JOBS, sacctmgr=f'case "$*" in *reservation*) {listed};; esac')
    facts = slurm.read(DAY)[-1].facts
    down = {name: (span.get("state"), span.last_ms) for (kind, name), (span,) in facts.items() if kind == Kind.NODE}
    assert down == dict.fromkeys(("n1", "n2"), ("maintenance", DAY[0] + 60_000))


@pytest.mark.parametrize(("tres", "covered"), [("cpu,gres/gpu", DAY), ("cpu,gres/gpumem", None)])
def test_the_cluster_says_whether_it_tracks_gpus(fake, slurm, notes, tres, covered):
    settings = prints(f"ClusterName = lab\nAccountingStorageTRES = {tres}\n")
    fake(sacct=prints(output({"AllocTRES": "cpu=1"})), scontrol=settings, sacctmgr="")
    assert (slurm.name, slurm.read(DAY)[-1].covered) == ("sacct lab", covered)
    assert [finding.code for finding in notes.findings] == ([] if covered else ["gpus_not_tracked"])


@pytest.mark.parametrize(("level", "codes"), [("None", ["jobs_hidden"]), ("Operator", [])])
def test_private_data(fake, slurm, notes, monkeypatch, level, codes):
    monkeypatch.setattr(os, "getuid", lambda: 65534)
    fake(sacct=JOBS, sacctmgr=f'case "$*" in *config*) echo "PrivateData = jobs";; *AdminLevel*) echo {level};; esac')
    assert slurm.read(DAY)[-1].covered == (None if codes else DAY)
    assert [finding.code for finding in notes.findings] == codes


@pytest.mark.parametrize(
    ("gres", "expected"),
    [
        ("(null)", []),
        ("gpu:8", [("", 8, None, None, 1)]),
        ("gpu:a100:4(S:0,1),shard:a100:32(S:0-1),mps:400", [("a100", 4, 8, 100, 0)]),
        ("gpu:a40:1,gpu:t4:2,shard:t4:5", [("a40", 1, None, None, 0), ("t4", 2, 3, None, 1)]),
        ("gpu:a100:2,gpu:a100_3g.20gb:2,gpu:1g.5gb:7", [("a100", 4, None, None, 1)]),
        ("gpu:a30_2g.12gb:6", [("a30", 3, None, None, 1)]),
    ],
)
def test_inventory_drafts(fake, gres, expected):
    fake(sinfo=prints(f"g01|{gres}\ng02|{gres}\ng01|{gres}\ncpu1|(null)\n"))
    drafts = draft_inventory("lab")
    assert [(d.gpu_model, d.gpus_per_node, d.shards_per_gpu, d.mps_per_gpu, len(d.remarks)) for d in drafts] == expected
    assert all((draft.cluster, draft.nodes) == ("lab", "g[01-02]") for draft in drafts)


def test_a_jobs_name_cannot_pass_for_a_row(fake, slurm):
    forged = "x\x1fy\n" + output({"JobID": "9", "Account": "victim"}, delimiter="\x1f")
    before, _, after = output({"JobName": "<name>"}, delimiter="<d>").partition("<name>")

    def with_the_delimiter(text):
        return "printf %s " + '"$d"'.join(map(shlex.quote, text.split("<d>")))

    delimiter = 'for one; do case "$one" in --delimiter=*) d=${one#*=};; esac; done'
    fake(sacct=f"{delimiter}; {with_the_delimiter(before)}; {prints(forged)}; {with_the_delimiter(after)}")
    (batch,) = slurm.read(DAY)
    assert (batch.runs["account"].to_pylist(), batch.runs["job_name"][0].as_py()[:9]) == (["nlp"], "x y JobID")


def slurm_with_factors(fake, job, today, log="", purge="NONE"):
    answers = {"transactions": log, "qos": today, "config": f"PurgeTXNAfter = {purge}\n"}
    cases = "".join(f'*"show {what}"*) {prints(text)};; ' for what, text in answers.items())
    fake(sacct=prints(output({"Cluster": "lab", **job})), sacctmgr=f'case "$*" in {cases}esac')


def change(time, factor, where="(name='high')", action="Modify"):
    return f"{at(time) // 1000}|{action} QOS|{where}|description='a|b, usage_factor=9', usage_factor={factor}\n"


ADDED = change("2026-01-05T09:00", "2.000000", "high", "Add")


# The job has a billing count of 8 from 10:00 to 12:00.
@pytest.mark.parametrize(
    ("qos", "today", "log", "purge", "service_units"),
    [
        ("high", "2.000000", ADDED, "NONE", 32),
        ("high", "5.000000", ADDED + change("2026-03-03T00:00", "5.000000"), "NONE", 32),
        ("high", "4.000000", ADDED + change("2026-03-02T10:30", 4, "(name='a' || name='high')"), "NONE", 8 + 48),
        ("normal", "1.000000", "", "NONE", 16),
        ("normal", "3.000000", change("2026-03-02T11:00", "3.000000", "(name='normal')"), "NONE", 8 + 24),
        ("high", "2.000000", "", "12 months", 32),
        # Whatever was set before the log begins, or without a trace in it, is not known.
        ("high", "2.000000", "", "2 days", None),
        ("high", "5.000000", change("2026-03-03T00:00", "5.000000"), "12 months", None),
        ("high", "7.000000", ADDED, "NONE", None),
    ],
)
def test_a_job_gets_the_factor_of_its_own_time(fake, books, monkeypatch, qos, today, log, purge, service_units):
    now_seconds = DAY[1] / 1000 + 10 * 86400
    monkeypatch.setattr("time.time", lambda: now_seconds)
    stop_clock(now_seconds)
    slurm_with_factors(fake, {"QOS": qos}, f"{today}|{qos}\n", log, purge)
    march = Period(start="2026-03-02", end="2026-03-03")
    books.ledger.ingest("sacct", march)
    assert [books.report(march, by=by).rows[0]["service_units"] for by in ("team", "day")] == [service_units] * 2
    # The settings fill in only what Slurm did not say.
    assert books.configure("usage_factor = [{ factor = 10 }]").report(march).totals["service_units"] == (
        service_units or 160
    )
    books.ledger.waste(march)
