"""Cancels a Slurm job, and leaves the reason in its AdminComment."""

from typing import NamedTuple

from gpuledger.actions.levers.local_slurm import LocalSlurm
from gpuledger.actions.protocols import Actionable, LeverError, Spared
from gpuledger.core.formatting import printable
from gpuledger.model.cases import SLURM_JOB, Case, Change, Subject

# The comment comes last, since it is the only free text.
_FORMAT = "JobID:|,JobArrayID:|,State:|,SubmitTime:|,StartTime:|,UserName:|,admin_comment:"


class _Job(NamedTuple):
    raw_id: str
    id: str
    """The id of this job alone, such as `12_3`. The raw id of an array's last task would name the whole array."""
    state: str
    submitted: str
    started: str
    user: str
    comment: str

    @property
    def identity(self) -> str:
        return f"{self.raw_id} submitted {self.submitted} started {self.started}"


class CancelLever:
    name = "scancel"

    def __init__(self, slurm: LocalSlurm) -> None:
        self._slurm = slurm

    def handles(self, subject: Subject) -> bool:
        return subject.kind == SLURM_JOB and self._slurm.may_be(subject.cluster)

    def look(self, subject: Subject) -> Actionable | Spared:
        raw_id, _, started = subject.uid.partition("@")
        if not (raw_id.isdecimal() and started and self._slurm.is_named(subject.cluster)):
            return Spared(f"The Slurm of this host has no record of {subject.title}.", may_warn=True)
        job = self._read(subject)
        if not job or (job.state, job.started) != ("RUNNING", started):
            return Spared(f"The run of {subject.title} that was idle is no longer running.")
        if "+" in job.id:
            return Spared(f"Cancelling {subject.title} could end the other parts of its job too.", may_warn=True)
        return Actionable(Change(lever=self.name, action="cancel it", undo=None, target=job.identity))

    def apply(self, case: Case) -> Change:
        assert case.change
        job = self._require_same_run(case)
        if _mark_of(case) not in job.comment:
            # Other tools keep their own notes there.
            comment = f"{job.comment} {_mark_of(case)} {printable(case.reason)} The policy is {printable(case.policy)}."
            self._slurm.run("scontrol", "update", f"JobId={job.id}", f"AdminComment={comment.strip()}")
            job = self._require_same_run(case)
        # Slurm has no conditional cancel. These filters at least spare a job that was requeued in the last instant.
        self._slurm.run("scancel", "--state=RUNNING", f"--user={job.user}", job.id)
        # With filters, scancel can succeed without having cancelled anything.
        if (after := self._read(case.subject)) and (after.identity, after.state) == (job.identity, "RUNNING"):
            raise LeverError(f"scancel left {case.subject.title} running. Check this user's AdminLevel in Slurm.")
        return case.change

    def has_applied(self, case: Case) -> bool:
        assert case.change
        if job := self._read(case.subject):
            is_cancelled = job.identity == case.change.target and job.state in ("CANCELLED", "COMPLETING")
            return is_cancelled and _mark_of(case) in job.comment
        # The controller forgets a job a few minutes after its end.
        options = "--allusers", "--allocations", "--noheader", "--parsable2", "--format=State,AdminComment"
        rows = self._slurm.run("sacct", *options, f"--jobs={case.subject.uid.partition('@')[0]}")
        return any(row.startswith("CANCELLED") and _mark_of(case) in row for row in rows)

    def undo(self, case: Case) -> str:
        return "A cancelled job cannot be started again. Its user must submit it anew."

    def _require_same_run(self, case: Case) -> _Job:
        assert case.change
        job = self._read(case.subject)
        if not job or (job.identity, job.state) != (case.change.target, "RUNNING"):
            raise LeverError(f"The run of {case.subject.title} that was idle has just ended, so nothing was cancelled.")
        return job

    def _read(self, subject: Subject) -> _Job | None:
        self._slurm.require(subject.cluster)
        raw_id = subject.uid.partition("@")[0]
        options = "--all", "--local", "--noheader", "--states=all", f"--Format={_FORMAT}"
        try:
            lines = self._slurm.run("squeue", *options, f"--jobs={raw_id}")
        except LeverError as error:
            if "Invalid job id" in str(error):
                return None
            raise
        rows = (line.split("|", len(_Job._fields) - 1) for line in lines)
        job = next((_Job(*row) for row in rows if len(row) == len(_Job._fields) and row[0] == raw_id), None)
        return job._replace(comment="") if job and job.comment == "(null)" else job


def _mark_of(case: Case) -> str:
    return f"gpuledger case {case.id}:"
