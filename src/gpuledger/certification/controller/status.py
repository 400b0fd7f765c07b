"""Builds the status of Certifications and Workflows from the record of a run. These are pure functions."""

from collections.abc import Sequence
from datetime import datetime
from itertools import islice
from typing import Literal, NamedTuple

from gpuledger.certification.controller.bindings import Binding
from gpuledger.certification.controller.objects import Manifest
from gpuledger.core.findings import counted, some_of
from gpuledger.core.times import rfc3339, to_ms
from gpuledger.model.results.certification import Certification, JobRecord, Reason, Status, WorkflowRecord

# An object holds at most 1.5 MB, and a run can have 20,000 nodes. The ledger has them all.
MOST_LISTED = 200
_LONGEST_MESSAGE = 1000
_CONDITIONS = ("InProgress", "Succeeded", "Failed")
Phase = Literal["Pending", "InProgress", "Succeeded", "Failed"]
_PHASES: dict[Status, Phase] = {
    "pending": "Pending",
    "running": "InProgress",
    "passed": "Succeeded",
    "failed": "Failed",
    "inconclusive": "Failed",
}
_FAILED_FIRST = ("failed", "inconclusive", "running", "pending", "passed")


class Standing(NamedTuple):
    """Where an object stands. The condition that has its phase's name is true, and the others are false."""

    phase: Phase
    reason: str
    message: str


def standing_of(binding: Binding, record: Certification | None) -> Standing:
    """Returns where a Certification stands by its latest run, or by the lack of one."""
    if binding.refusal:
        return Standing("Failed", binding.refusal.code, binding.refusal.message)
    if not record:
        return Standing("Pending", "Scheduled", "It has not run yet.")
    nodes = counted(len(record.nodes), "node")
    if record.status == "running":
        return _standing_under_way(record)
    if record.status == "passed":
        return Standing("Succeeded", "Passed", f"{nodes} passed.{_note_left_out(record)}")
    if failed := [node for node in record.nodes if node.verdict == "failed"]:
        names = some_of((node.name for node in failed), 10)
        why = " ".join(f"{node.name}: {_join(node.reasons).rstrip('.')}." for node in failed[:3])
        return Standing("Failed", "NodesFailed", f"Of {nodes}, {names} failed. {why}")
    reasons = [reason for node in record.nodes for reason in node.reasons]
    message = _join(reasons[:1]) or " ".join(one.message for one in record.findings if one.severity != "info")
    if queued := [job for workflow in record.workflows for job in workflow.jobs if job.queue_reason]:
        message += f" {_describe_queue(queued, 'Never started')}"
    return Standing("Failed", "TestsFailed" if record.status == "failed" else "Inconclusive", message)


def _standing_under_way(record: Certification) -> Standing:
    """Returns where an unfinished run stands. It is `Queued` while none of its jobs can start."""
    ended = sum(workflow.ended is not None for workflow in record.workflows)
    progress = f"Workflows ended: {ended} of {len(record.workflows)}."
    launched = [job for workflow in record.workflows for job in workflow.jobs if job.status == "running"]
    queued = [job for job in launched if job.queue_reason]
    if queued:
        progress += f" {_describe_queue(queued, 'In the queue')}"
    if queued and len(queued) == len(launched):
        return Standing("InProgress", "Queued", progress)
    return Standing("InProgress", "Running", f"Testing {counted(len(record.nodes), 'node')}. {progress}")


def _describe_queue(jobs: Sequence[JobRecord], heading: str) -> str:
    nodes = some_of(dict.fromkeys(node for job in jobs for node in job.nodes))
    return f"{heading}: {counted(len(jobs), 'job')}, for {nodes}. {jobs[0].queue_reason}"


def _note_left_out(record: Certification) -> str:
    """A node that has lost a GPU is left out, so a pass must not read as one of the whole target."""
    return f" Not tested: {some_of(record.excluded_nodes)}." if record.excluded_nodes else ""


def certification_status(
    certification: Manifest,
    standing: Standing,
    binding: Binding,
    record: Certification | None,
    next_ms: int | None,
    now_ms: int,
) -> Manifest:
    status = _conditions(certification, standing, now_ms)
    status |= {"nextRunTime": next_ms and rfc3339(next_ms), "lastSkip": binding.skipped}
    if record:
        failed = [node for node in record.nodes if node.verdict == "failed"]
        status |= {
            "run": record.id,
            **_times(record.started, record.ended),
            "nodeCount": len(record.nodes),
            "passedCount": sum(node.verdict == "passed" for node in record.nodes),
            "failedSummary": some_of(node.name for node in failed),
            "failedNodes": [{"name": node.name, **_why(node.reasons)} for node in failed[:MOST_LISTED]],
            "excludedNodes": dict(islice((record.excluded_nodes | binding.left_out).items(), MOST_LISTED)),
            "warnings": [one.message[:_LONGEST_MESSAGE] for one in record.findings if one.severity != "info"][:20],
        }
    return _without_blanks(status)


def workflow_status(workflow: Manifest, run_id: str, record: WorkflowRecord, now_ms: int) -> Manifest:
    jobs = [_job_status(job) for job in sorted(record.jobs, key=lambda job: _FAILED_FIRST.index(job.status))]
    passed = sum(job.status == "passed" for job in record.jobs)
    message = f"{passed:,} of {counted(len(jobs), 'job')} passed."
    if record.failed_nodes:
        message += f" {some_of(record.failed_nodes, 10)} failed."
    elif record.status != "passed" and jobs and "message" in jobs[0]:
        message += f" {jobs[0]['message']}"
    status = _conditions(workflow, Standing(_PHASES[record.status], record.status.title(), message), now_ms)
    status |= {
        "run": run_id,
        **_times(record.started, record.ended),
        "jobCount": len(jobs),
        "passedJobCount": passed,
        "failedSummary": some_of(record.failed_nodes),
        "failedNodes": record.failed_nodes[:MOST_LISTED],
        # The worst job is what tells whether the nodes are fit.
        **{
            key: min((job[key] for job in jobs if key in job), default=None)
            for key in ("busBandwidthGBps", "goodputRatio")
        },
        "jobs": jobs[:MOST_LISTED],
    }
    return _without_blanks(status)


def _job_status(job: JobRecord) -> Manifest:
    status = {
        "name": job.name,
        "phase": _PHASES[job.status],
        "nodes": some_of(job.nodes, 10),
        "restarts": job.restarts or None,
        "exitCode": job.exit_code,
        **_times(job.started, job.ended),
        **_why(job.reasons),
    }
    if job.status == "running" and job.queue_reason:
        status |= {"phase": "Pending", "reason": "Queued", "message": job.queue_reason[:_LONGEST_MESSAGE]}
    if job.measurements and (bandwidth := job.measurements.bandwidth):
        status["busBandwidthGBps"] = _rounded(bandwidth.peak_busbw_gbs)
    if job.measurements and (goodput := job.measurements.goodput):
        status["goodputRatio"] = _rounded(goodput.ratio)
        status["avgTFLOPsPerGPU"] = _rounded(goodput.avg_tflops_per_gpu)
    return _without_blanks(status)


def _conditions(manifest: Manifest, standing: Standing, now_ms: int) -> Manifest:
    """Returns the phase and the conditions. A condition that has not changed keeps the time of its last change."""
    earlier = manifest.get("status", {}).get("conditions", ())
    changed_at = {(one["type"], one["status"]): one["lastTransitionTime"] for one in earlier}
    explaining = "InProgress" if standing.phase == "Pending" else standing.phase
    conditions = []
    for name in _CONDITIONS:
        is_true = name == standing.phase
        condition = {
            "type": name,
            "status": str(is_true),
            "reason": standing.reason,
            "message": standing.message[: 4 * _LONGEST_MESSAGE] if name == explaining else "",
            "lastTransitionTime": changed_at.get((name, str(is_true)), rfc3339(now_ms)),
            "observedGeneration": manifest["metadata"]["generation"],
        }
        conditions.append(condition)
    return {"phase": standing.phase, "reason": standing.reason, "conditions": conditions}


def _why(reasons: Sequence[Reason]) -> Manifest:
    if not reasons:
        return {}
    return {"reason": reasons[0].code.title().replace("_", ""), "message": _join(reasons)}


def _join(reasons: Sequence[Reason]) -> str:
    return " ".join(reason.message for reason in reasons)[:_LONGEST_MESSAGE]


def _times(started: datetime | None, ended: datetime | None) -> Manifest:
    return {"startTime": started and rfc3339(to_ms(started)), "completionTime": ended and rfc3339(to_ms(ended))}


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)


def _without_blanks(status: Manifest) -> Manifest:
    return {key: value for key, value in status.items() if value not in (None, "", [], {})}
