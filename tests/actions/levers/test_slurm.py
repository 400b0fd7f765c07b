"""The levers on real Slurm, and the whole way from readings to them."""

from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from gpuledger.actions.levers.local_slurm import LocalSlurm
from gpuledger.actions.levers.slurm_accounts import AccountLever
from gpuledger.actions.levers.slurm_jobs import CancelLever
from gpuledger.actions.protocols import LeverError, Spared
from gpuledger.model.cases import SLURM_JOB, Member, Subject
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.schedule import Source
from tests.actions.levers.lab import case_for
from tests.actions.levers.story import Story, settings_of
from tests.actions.stand_ins import idle
from tests.scenario import MINUTE, START, Recording


@pytest.fixture
def slurm(cluster):
    return LocalSlurm(Settings(source=(Source(sacct=True),)))


def state_of(cluster, job, field="%T"):
    return cluster.run(f"squeue --noheader --states=all --jobs={job} --format={field}").partition("\n")[0]


def started_run(cluster, job):
    """Waits for a job to run, and returns its raw id and its start."""
    cluster.wait(f"job {job}", lambda: state_of(cluster, job) == "RUNNING")
    raw_id, start = state_of(cluster, job, "%A,%S").split(",")
    return raw_id, round(datetime.fromisoformat(start).replace(tzinfo=UTC).timestamp())


def limits_of(cluster, account):
    return cluster.run(f"sacctmgr -n -P show association account={account} format=GrpTRES").partition("\n")[0]


def subject_of(cluster, job):
    return Subject(kind=SLURM_JOB, cluster="lab", name=job, uid="{}@{}".format(*started_run(cluster, job)))


def test_one_task_of_an_array_is_cancelled_with_its_reason(cluster, slurm, monkeypatch):
    array, lever = cluster.submit("-A nlp --gres=gpu:1 --array=0-1", "sleep 600"), CancelLever(slurm)
    subject = subject_of(cluster, f"{array}_1")
    assert subject.uid.startswith(f"{array}@"), "The last task has the id of the whole array."
    cluster.run(f"scontrol update job={array}_1 AdminComment=theirs")
    monkeypatch.setenv("SCANCEL_PARTITION", "debug")
    case = case_for(lever, subject)
    assert not lever.has_applied(case)
    lever.apply(case)
    assert lever.has_applied(case) and state_of(cluster, f"{array}_0") == "RUNNING"
    record = f"sacct -X -n -P -j {array}_1 --format=State,AdminComment"
    cluster.wait("the record", lambda: "CANCELLED" in cluster.run(record))
    assert cluster.run(record).endswith(f"|theirs gpuledger case {case.id}: {case.reason} The policy is lab.")
    assert case.id not in cluster.run(f"scontrol show job {array}_0")
    # The controller forgets a job after some minutes, and accounting must then tell.
    monkeypatch.setattr(lever, "_read", lambda _: None)
    assert lever.has_applied(case) and not lever.has_applied(replace(case, id="other"))


def test_another_run_of_the_same_id_is_spared(cluster, slurm):
    job, lever = cluster.submit("-A nlp --gres=gpu:1", "sleep 600"), CancelLever(slurm)
    case = case_for(lever, subject := subject_of(cluster, job))
    for other in ({"uid": f"{job}@1"}, {"uid": "99999@1"}, {"uid": "--all@1"}, {"cluster": "other"}):
        assert isinstance(lever.look(replace(subject, **other)), Spared)
    resubmitted = replace(case.change, target=case.change.target.replace("submitted ", "submitted 1"))
    with pytest.raises(LeverError, match="nothing was cancelled"):
        lever.apply(replace(case, change=resubmitted))
    cluster.run(f"scontrol requeue {job}")
    with pytest.raises(LeverError, match="nothing was cancelled"):
        lever.apply(case)
    cluster.wait("the requeue", lambda: state_of(cluster, job) == "PENDING")
    assert not lever.has_applied(case)


def test_a_part_of_a_heterogeneous_job_is_only_warned_about(cluster, slurm):
    job = cluster.submit("-A nlp --gres=gpu:1 : -A nlp --gres=gpu:1", "sleep 600")
    assert CancelLever(slurm).look(subject_of(cluster, f"{job}+0")).may_warn


def test_an_accounts_own_limits_are_put_back(cluster, slurm):
    lever, subject = AccountLever(slurm), Subject(kind="SlurmAccount", cluster="lab", name="phys")
    cluster.run("sacctmgr -i modify account phys set GrpTRES=cpu=40,gres/gpu=6")
    lever.apply(case := case_for(lever, subject))
    lever.apply(case)
    assert limits_of(cluster, "phys") == "cpu=40,gres/gpu=0,gres/shard=0"
    assert "Somebody else" in lever.look(subject).reason
    lever.undo(case)
    assert limits_of(cluster, "phys") == "cpu=40,gres/gpu=6"

    lever.apply(case := case_for(lever, subject))
    cluster.run("sacctmgr -i modify account phys set GrpTRES=gres/gpu=2")
    lever.undo(case)
    assert limits_of(cluster, "phys") == "cpu=40,gres/gpu=2"

    cluster.run("sacctmgr -i modify account phys set GrpTRES=gres/gpu=0")
    lever.apply(case := case_for(lever, subject))
    lever.undo(case)
    assert limits_of(cluster, "phys") == "cpu=40,gres/gpu=0"

    cluster.run("sacctmgr -i add account optics parent=phys")
    assert "optics" in lever.look(subject).reason
    assert case_for(lever, replace(subject, members=(Member("optics", ""),)))
    assert isinstance(lever.look(replace(subject, name="nlp,vision")), Spared)


def test_a_limit_that_slurm_would_ignore_is_a_failure(slurm):
    slurm.settings["AccountingStorageEnforce"] = "associations"
    with pytest.raises(LeverError, match="AccountingStorageEnforce"):
        AccountLever(slurm).look(Subject(kind="SlurmAccount", cluster="lab", name="nlp"))


def test_an_idle_job_is_cancelled_and_a_budget_is_held_although_the_service_keeps_dying(
    cluster, books, hook, monkeypatch
):
    places = {"idle": "n1", "pause": "n1", "exempt": "n1", "outage": "n2", "train": "n3"}
    accounts = dict.fromkeys(places, "nlp") | {"train": "vision"}
    jobs = {
        name: cluster.submit(f"-A {accounts[name]} -J {name} -w {node} --gres=gpu:1", "sleep 600")
        for name, node in places.items()
    }
    starts = {name: started_run(cluster, job)[1] - int(START.timestamp()) for name, job in jobs.items()}
    cluster.wait("the records", lambda: cluster.run("sacct -X -n --format=State").split().count("RUNNING") == len(jobs))

    def configure(gpu_hours):
        settings = settings_of("nlp", "vision", gpu_hours).replace(
            "warn_after", 'exempt = [{ job_name = "exempt" }]\nwarn_after'
        )
        books.configure(settings + "[[source]]\nsacct = true\n")

    def record(now):
        """Slurm's own clock cannot be moved, so its records of the running jobs are given as they will be by then."""
        readings, zero = Recording(), story.zero
        listed = (
            "--format=JobID,JobIDRaw,Cluster,User,Account,JobName,State,Submit,Eligible,Start,End,NodeList,AllocTRES"
        )
        header, *rows = cluster.run(f"sacct -X -P {listed} -j {','.join(jobs.values())}").splitlines()
        running = [f"{row}|{now - starts[row.split('|')[5]]}" for row in rows if "|RUNNING|" in row]
        for card, name in enumerate(jobs):

            def util(at, name=name):
                return 90 * (name == "train" or (name == "pause" and at >= zero + 5 * MINUTE))

            end = min(now, zero + 4 * MINUTE) if name == "outage" else now
            idle(readings, card, zero, end, None, util, node=places[name], hpc_job=jobs[name], cluster="lab")
        return [Recording([f"{header}|ElapsedRaw", *running]), readings]

    configure(0.1)
    story = Story(books, monkeypatch, record)
    assert story.at(4) == {f"job {jobs[name]}": ["warned"] for name in ("idle", "pause", "outage")}, story.last
    story.at(7, reads_sources=False)
    story.at(9, reads_sources=False)
    stages = story.at(11, reads_sources=False)
    assert {name for name in stages if "applied" in stages[name]} == {f"job {jobs['idle']}", "vision"}, story.last
    assert [name for name, job in jobs.items() if state_of(cluster, job) != "RUNNING"] == ["idle"]
    assert "has left its GPU idle" in cluster.run(f"scontrol show job {jobs['idle']}")

    held, *others = (
        cluster.submit(options, "sleep 600")
        for options in ("-A vision --gres=gpu:1", "-A vision", "-A nlp --gres=gpu:1")
    )
    for job in others:
        started_run(cluster, job)
    cluster.wait("the limit", lambda: state_of(cluster, held, "%T,%r") == "PENDING,AssocGrpGRES")
    configure(100)
    story.at(12, reads_sources=False)
    story.at(14, reads_sources=False)
    assert story.at(16, reads_sources=False)["vision"] == ["undone"] and limits_of(cluster, "vision") == ""
    started_run(cluster, held)
    assert state_of(cluster, jobs["train"]) == "RUNNING" and list(story.writes.values()) == [1] * 4
