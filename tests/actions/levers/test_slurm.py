"""The levers on real Slurm."""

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
from tests.actions.levers.slurm_jobs import limits_of, started_run, state_of


@pytest.fixture
def slurm(cluster):
    return LocalSlurm(Settings(source=(Source(sacct=True),)))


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
