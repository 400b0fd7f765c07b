"""Jobs run on real Slurm, and the ledger must agree with Slurm's own accounting."""

import json
import os
import re
import time
import tomllib
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import gpuledger
from gpuledger.core.times import HOUR_MS
from gpuledger.model.evidence import Kind, Subject
from gpuledger.sources.run_options import Notes, RecordOptions
from gpuledger.sources.slurm.live import Slurm
from tests.testbed.slurm import NODES, Cluster, slurm

SACCT = "sacct --allusers --duplicates --starttime=now-1hour"
FACTORS = {"normal": 0.5, "high": 2.5}


@dataclass
class History:
    cluster: Cluster
    early_ledger: gpuledger.Ledger
    """Has read Slurm once, while jobs were running."""
    jobs: dict[str, str] = field(default_factory=dict)
    mapping: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """The hooks' files, while the first jobs were running."""

    def records(self, columns):
        lines = self.cluster.run(f"{SACCT} --allocations --noheader --parsable2 --format={columns}").splitlines()
        return [line.split("|") for line in lines]

    def states(self, name):
        return [state for job, state in self.records("JobID,State") if job == self.jobs[name]]

    def gpu_seconds(self):
        seconds = Counter()
        for account, elapsed, tres in self.records("Account,ElapsedRaw,AllocTRES"):
            seconds[account] += int(elapsed) * sum(map(int, re.findall(r"gres/gpu=(\d+)", tres)))
        return seconds

    def billing_seconds(self, by, factors=FACTORS, needs="gres/"):
        seconds = Counter()
        for key, qos, elapsed, tres in self.records(f"{by},QOS,ElapsedRaw,AllocTRES"):
            if needs in tres and int(elapsed):
                seconds[key] += int(re.search(r"billing=(\d+)", tres)[1]) * int(elapsed) * factors[qos]
        return seconds


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    with slurm() as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.environment.items():
            patch.setenv(name, value)
        history = History(cluster, gpuledger.Ledger(tmp_path_factory.mktemp("early"), config=os.devnull))
        cluster.run("sacctmgr --immediate add account research")
        cluster.run("sacctmgr --immediate add account nlp,vision parent=research")
        cluster.run("sacctmgr --immediate add user root account=nlp,vision")
        cluster.run(f"sacctmgr --immediate add qos high UsageFactor={FACTORS['high']}")
        # This change falls in the same hour as the jobs, and only Slurm's log says that it came before them.
        cluster.run(f"sacctmgr --immediate modify qos normal set UsageFactor={FACTORS['normal']}")
        cluster.run("sacctmgr --immediate modify user root set qos+=high")
        start_jobs(history)
        history.early_ledger.ingest("sacct", gpuledger.Period(last="2h"))
        disturb_and_finish(history)
        yield history


def start_jobs(history):
    cluster, jobs = history.cluster, history.jobs
    until_told = f"until [ -e {cluster.folder}/finish ]; do sleep 0.3; done"
    awkward = "--job-name='a|b' --comment='one\ntwo|three'"
    jobs["single"] = cluster.submit(f"-A nlp --gres=gpu:h100:2 -w n1 {awkward}", until_told)
    cluster.wait("the first job", lambda: cluster.mapping("n1"))
    jobs["wide"] = cluster.submit("-A vision --gres=gpu:2 -w n[1-2] --qos=high --wckey=nsf -J 'c\nd'", until_told)
    jobs["requeued"] = cluster.submit("-A nlp --gres=gpu:3 -w n3", until_told)
    jobs["shard"] = cluster.submit("-A root --gres=shard:1 -w n3", until_told)
    jobs["held"] = cluster.submit("-A nlp --gres=gpu:1 --hold", "true")
    jobs["later"] = cluster.submit("-A nlp --gres=gpu:1 --array=0-9%2 --begin=now+2days", "true")
    jobs["withdrawn"] = cluster.submit("-A nlp --gres=gpu:1 --hold", "true")
    cluster.wait("the hooks", lambda: sum(len(cluster.mapping(node)) for node in NODES) == 10)
    history.mapping = {node: cluster.mapping(node) for node in NODES}
    cluster.wait("the records", lambda: history.records("State").count(["RUNNING"]) == 4)


def disturb_and_finish(history):
    cluster, jobs = history.cluster, history.jobs
    cluster.run(f"scancel {jobs['withdrawn']} {jobs['shard']}")
    jobs["array"] = cluster.submit("-A vision --gres=gpu:1 --array=0-2", "sleep 2")
    jobs["no GPU"] = cluster.submit("-A vision --cpus-per-task=3", "sleep 2")
    jobs["parts"] = cluster.submit("-A nlp --gres=gpu:1 : -A nlp --gres=gpu:2", "sleep 2")
    cluster.run(f"scontrol requeue {jobs['requeued']}")
    cluster.run(f"scontrol suspend {jobs['single']}")
    time.sleep(3)
    cluster.run(f"scontrol resume {jobs['single']}")
    # A requeued job would wait for two minutes.
    cluster.wait("the requeue", lambda: cluster.run(f"squeue -h -j {jobs['requeued']} -o %T") == "PENDING")
    cluster.run(f"scontrol update job={jobs['requeued']} StartTime=now")
    cluster.wait("the second run", lambda: history.states("requeued") == ["REQUEUED", "RUNNING"])
    (cluster.folder / "finish").touch()
    cluster.wait("the jobs to end", lambda: len(cluster.run("squeue --noheader").splitlines()) == 2)
    cluster.run("scontrol update node=n2 state=drain reason='fan | psu'")
    cluster.run("scontrol create reservation reservation=big starttime=now duration=60 accounts=nlp nodes=n3")
    cluster.wait("the last records", lambda: not {"RUNNING", "PENDING"} & {s for (s,) in history.records("State")})
    cluster.wait("the reservation", lambda: "big" in cluster.run("sacctmgr --noheader show reservation"))
    time.sleep(2)


def held_seconds(ledger):
    rows = ledger.report(gpuledger.Period(last="2h"), by="account", where={"account": ["nlp", "vision"]}).rows
    return {row["account"]: round(row["held_gpu_hours"] * 3600, 3) for row in rows}


def test_gpu_seconds_equal_slurms_own(history, run):
    run("ingest", "sacct", "--last", "2h")
    report = json.loads(run("report", "--last", "2h", "--by", "account,parent_account", "--format", "json").stdout)
    found = {(row["account"], row["parent_account"]): round(row["held_gpu_hours"] * 3600, 3) for row in report["rows"]}
    expected = history.gpu_seconds()
    assert [found[name, "research"] for name in ("nlp", "vision")] == [expected["nlp"], expected["vision"]]
    assert min(expected["nlp"], expected["vision"]) > 0
    queue = json.loads(run("queue", "--last", "2h", "--format", "json").stdout)
    assert {row["team"]: row["started"] for row in queue["rows"]}["vision"] == 4


def test_departments_come_from_slurms_accounts(history, books):
    books.configure("department = [{ from_slurm = true }]").ledger.ingest("sacct", gpuledger.Period(last="2h"))
    rows = books.ledger.departments(gpuledger.Period(last="2h"), where={"team": ["nlp", "vision"]}).rows
    expected = history.gpu_seconds()
    assert {(row.department_path, row.team): round(row.held_gpu_hours * 3600, 3) for row in rows} == {
        ("research", None): expected["nlp"] + expected["vision"],
        ("research", "nlp"): expected["nlp"],
        ("research", "vision"): expected["vision"],
    }


def service_unit_seconds(ledger, by, **options):
    rows = ledger.report(gpuledger.Period(last="2h"), by=by, **options).rows
    return {row[by]: row["service_units"] * 3600 for row in rows}


def test_service_units_equal_billing_times_elapsed_times_the_usage_factor(history, books):
    books.configure('[[inventory]]\nnodes = "n3"\ngpu_model = "h100"\ngpus_per_node = 4\nshards_per_gpu = 4\n')
    books.ledger.ingest("sacct", gpuledger.Period(last="2h"))
    expected = history.billing_seconds("JobID")
    assert service_unit_seconds(books.ledger, "workload") == pytest.approx(expected, abs=0.01)
    assert {history.jobs[name] for name in ("single", "wide", "requeued")} < expected.keys()
    names = books.report(gpuledger.Period(last="2h"), by="job_name,wckey").rows
    assert {("a|b", None), ("c d", "nsf")} < {(row["job_name"], row["wckey"]) for row in names}


def test_sreport_has_no_usage_factor_and_counts_jobs_without_gpus(history):
    def hour(hours_from_now):
        return f"{datetime.now(UTC) + timedelta(hours=hours_from_now):%Y-%m-%dT%H:00:00}"

    # sreport shows only hours that have passed, so slurmdbd sums this one early and its sums are moved a week back.
    cluster, week = history.cluster, 7 * 24
    cluster.run(f"sacctmgr --immediate rollup {hour(-1)} {hour(1)}")
    for table in ("lab_usage_hour_table", "lab_assoc_usage_hour_table"):
        move = f"UPDATE {table} SET time_start = time_start - {week * 3600}"
        cluster.run(f"mariadb --no-defaults --socket={cluster.folder}/db.sock slurm_acct_db -e '{move}'")
    report = "sreport --noheader --parsable2 -t seconds --tres=billing cluster AccountUtilizationByUser"
    during = f"Start={hour(-week - 2)} End={hour(-week + 2)}"
    used = int(cluster.run(f"{report} {during} Accounts=vision format=Used").splitlines()[0])
    unweighted = dict.fromkeys(FACTORS, 1)
    assert used == history.billing_seconds("Account", unweighted, needs="cpu=")["vision"]
    assert used > history.billing_seconds("Account", unweighted)["vision"]


def test_a_later_ingest_completes_running_jobs(history):
    history.early_ledger.ingest("sacct")
    assert held_seconds(history.early_ledger) == +history.gpu_seconds()


@pytest.mark.parametrize("form", ["--parsable2 --format=ALL", "--parsable --delimiter=; --format=ALL", "--json"])
def test_saved_output_gives_the_same(history, tmp_path, form):
    (tmp_path / "saved").write_text(history.cluster.run(f"{SACCT} {form}") + "\n")
    factors = "".join(f'[[usage_factor]]\nqos = "{qos}"\nfactor = {factor}\n' for qos, factor in FACTORS.items())
    (tmp_path / "settings.toml").write_text(factors)
    ledger = gpuledger.Ledger(tmp_path / "ledger", config=tmp_path / "settings.toml")
    ledger.ingest(tmp_path / "saved")
    assert held_seconds(ledger) == +history.gpu_seconds()
    expected = history.billing_seconds("Account", needs="gres/gpu")
    assert service_unit_seconds(ledger, "account") == pytest.approx(expected, abs=0.01)


def test_what_a_window_holds(history):
    now_ms, notes, jobs = int(time.time()) * 1000, Notes("sacct"), history.jobs
    source, window = Slurm(RecordOptions(zone=ZoneInfo("Asia/Tokyo")), notes), (now_ms - HOUR_MS, now_ms)
    batches = source.read(window)
    assert (source.name, batches[-1].covered, notes.findings) == ("sacct lab", window, [])
    runs = [run for batch in batches for run in batch.runs.to_pylist()]
    never_started = [(run["job"], run["state"], run["tasks"]) for run in runs if run["start_ms"] is None]
    assert sorted(never_started) == [
        (jobs["held"], "PENDING", 1),
        (f"{jobs['later']}_[0-9%2]", "PENDING", 10),
        (jobs["withdrawn"], "CANCELLED", 1),
    ]
    ids = Counter(run["job"] for run in runs)
    assert [ids[job] for job in (jobs["requeued"], f"{jobs['array']}_1", f"{jobs['parts']}+1")] == [2, 1, 1]

    facts = batches[-1].facts
    (drained,), (reserved,) = facts[Subject(Kind.NODE, "n2")], facts[Subject(Kind.RESERVATION, "big")]
    assert (drained.get("state"), drained.get("reason"), drained.last_ms) == ("drained", "fan | psu", now_ms)
    assert (reserved.get("nodes"), reserved.get("accounts")) == ("n3", "nlp")
    assert {span.get("factor") for span in facts[Subject(Kind.QOS, "normal")]} == {"1", "0.5"}
    assert facts[Subject(Kind.ACCOUNT, "nlp")][0].get("name") == "research"
    assert source.read(window)[-1].facts == facts


def test_the_hooks_name_each_nodes_own_gpus(history):
    single, wide, requeued, shard = ([history.jobs[name]] for name in ("single", "wide", "requeued", "shard"))
    assert history.mapping["n1"] == {"0": single, "1": single, "2": wide, "3": wide}
    assert history.mapping["n2"] == {"0": wide, "1": wide}
    assert sorted(history.mapping["n3"].values()) == [requeued, requeued, requeued, shard]
    assert [history.cluster.mapping(node) for node in NODES] == [{}, {}, {}]


def test_the_drafted_inventory_counts_drained_time(history, run, tmp_path):
    draft = run("inventory").stdout
    alike = {"cluster": "lab", "gpu_model": "h100", "gpus_per_node": 4}
    assert tomllib.loads(draft)["inventory"] == [
        {**alike, "nodes": "n3", "shards_per_gpu": 4},
        {**alike, "nodes": "n[1-2]"},
    ]
    (tmp_path / "gpuledger.toml").write_text(draft)
    run("ingest", "sacct", "--last", "2h")
    totals = json.loads(run("report", "--last", "2h", "--format", "json").stdout)["totals"]
    assert totals["unavailable_gpu_hours"] > 0


def test_a_resized_job_and_a_maintenance_reservation(history, books):
    cluster = history.cluster
    cluster.run("scontrol delete reservation=big")
    job = cluster.submit("-A root --gres=gpu:4 -w n1,n3", f"until [ -e {cluster.folder}/shrunk ]; do sleep 0.3; done")
    cluster.wait("the job", lambda: cluster.mapping("n1"))
    time.sleep(2)
    cluster.run(f"scontrol update job={job} NodeList=n1")
    cluster.run("scontrol create reservation reservation=work starttime=now duration=9 users=root flags=maint nodes=n3")
    time.sleep(2)
    (cluster.folder / "shrunk").touch()
    cluster.wait("its end", lambda: [job, "COMPLETED"] in history.records("JobID,State"))
    cluster.wait("the reservation", lambda: "work" in cluster.run("sacctmgr --noheader show reservation"))

    own = [row[1:] for row in history.records("JobID,Start,End") if row[0] == job]
    (start, resized), (_, end) = ([datetime.fromisoformat(at).timestamp() for at in row] for row in own)
    books.configure('[[inventory]]\nnodes = "n3"\ngpu_model = "h100"\ngpus_per_node = 4\n')
    recently = gpuledger.Period(last="2h")
    books.ledger.ingest("sacct", recently)
    held_hours = books.total("held", during=recently, where=f"workload={job}")
    assert held_hours * 3600 == pytest.approx(8 * (resized - start) + 4 * (end - resized), abs=0.01)
    first, second = (
        int(re.search(r"billing=(\d+)", tres)[1]) for one, tres in history.records("JobID,AllocTRES") if one == job
    )
    expected = FACTORS["normal"] * (first * (resized - start) + second * (end - resized))
    assert service_unit_seconds(books.ledger, "team", where=f"workload={job}")["root"] == pytest.approx(
        expected, abs=0.01
    )
    assert books.total("unavailable", during=recently, where="node=n3") > 0


def test_slurmdbd_out_of_reach(history, run, tmp_path):
    settings = (history.cluster.folder / "slurm.conf").read_text()
    (tmp_path / "slurm.conf").write_text(settings.replace("StoragePort=19319", "StoragePort=19399"))
    done = run("ingest", "sacct", "--last", "1h", expect=2, env={**os.environ, "SLURM_CONF": f"{tmp_path}/slurm.conf"})
    assert "slurmdbd is up" in " ".join(done.stderr.split())
