"""Builds the record of a run, which is what the ledger stores and reports show, from the run's current state."""

from collections.abc import Iterator
from datetime import datetime

from gpuledger.certification.launchers.protocol import Node
from gpuledger.certification.node_verdicts import worst
from gpuledger.certification.plan import Category
from gpuledger.certification.selection import Selection
from gpuledger.certification.state import Run, Workflow
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.times import Interval, to_datetime, union
from gpuledger.model.results.certification import Certification, NodeRecord, Span, Status, WorkflowRecord


def record_of(run: Run, now_ms: int) -> Certification:
    plan, spans = run.plan, _under_test(run, now_ms)
    has_racks = any(node.rack for node in run.selection.nodes)
    key = (plan.target.topology_key or "rack") if has_racks else None
    ended = [workflow for workflow in run.workflows if workflow.ended_ms]
    statuses = {workflow.status for workflow in run.workflows}
    status: Status = "passed" if statuses == {"passed"} and not run.selection.missed else "inconclusive"
    if "failed" in statuses:
        status = "failed"
    return Certification(
        id=run.id,
        name=plan.name,
        namespace=plan.namespace,
        cluster=plan.cluster,
        launcher=plan.launcher.kind,
        status=status if run.ended_ms else "running",
        started=to_datetime(run.started_ms),
        updated=to_datetime(now_ms),
        ended=_moment(run.ended_ms),
        nodes=[_node_record(node, spans[node.name], ended, run.ended_ms) for node in run.selection.nodes],
        excluded_nodes=run.selection.excluded,
        workflows=[_workflow_record(*pair, key) for pair in zip(plan.categories, run.workflows, strict=True)],
        findings=[*exclusions(run.selection, plan.name), *run.findings.values(), *_stop_findings(run)],
    )


def exclusions(selection: Selection, subject: str) -> Iterator[Finding]:
    """Yields a warning for each cause for which nodes were left out."""
    by_cause: dict[str, list[str]] = {}
    for node, why in selection.excluded.items():
        by_cause.setdefault(why, []).append(node)
    for why, nodes in by_cause.items():
        message = f"Left out {counted(len(nodes), 'node')} ({some_of(nodes)}): {why}."
        yield Finding("nodes_excluded", "warning", subject, message, "This run says nothing of them.")
    if missed := selection.missed:
        message = f"The run cannot pass, since it does not test {some_of(missed)}, which the plan names."
        remedy = "Bring them into service and run the plan again, or take them out of its [target]."
        yield Finding("nodes_not_tested", "warning", subject, message, remedy)


def _stop_findings(run: Run) -> Iterator[Finding]:
    if run.stop_reason:
        yield Finding(
            "run_halted", "warning", run.plan.name, run.stop_reason.message, "Run the plan again for a verdict."
        )


def _under_test(run: Run, now_ms: int) -> dict[str, list[Interval]]:
    """Returns the intervals in which a test ran on each node."""
    spans: dict[str, list[Interval]] = {node.name: [] for node in run.selection.nodes}
    for workflow in run.workflows:
        for job in workflow.jobs:
            own = [(one.started_ms, one.ended_ms or now_ms) for one in job.attempts if one.started_ms]
            for node in job.record.nodes:
                spans[node] += own
    return spans


def _node_record(node: Node, spans: list[Interval], ended: list[Workflow], run_ended_ms: int | None) -> NodeRecord:
    """Returns a node's record. It has a verdict once it has failed a workflow, or once the run has ended."""
    failed_ms = next((one.ended_ms for one in ended if one.verdicts[node.name].verdict == "failed"), None)
    found = worst([one.verdicts[node.name] for one in ended]) if failed_ms or run_ended_ms else None
    return NodeRecord(
        name=node.name,
        gpu_model=node.gpu_model,
        gpus=node.gpus,
        rack=node.rack,
        under_test=[Span(to_datetime(start), to_datetime(end)) for start, end in union(spans)],
        verdict=found.verdict if found else None,
        verdict_at=_moment(failed_ms or run_ended_ms),
        reasons=found.reasons if found else [],
    )


def _workflow_record(category: Category, workflow: Workflow, topology_key: str | None) -> WorkflowRecord:
    return WorkflowRecord(
        name=category.name,
        category=category.use,
        nccl_test=category.nccl_test,
        scale=category.scale,
        status=workflow.status,
        started=_moment(workflow.started_ms),
        ended=_moment(workflow.ended_ms),
        topology_key=topology_key,
        jobs=[job.record for job in workflow.jobs],
        passed_nodes=[node for node, own in workflow.verdicts.items() if own.verdict == "passed"],
        failed_nodes=[node for node, own in workflow.verdicts.items() if own.verdict == "failed"],
        bad_links=workflow.links,
        covers=list(category.covers),
    )


def _moment(instant_ms: int | None) -> datetime | None:
    return None if instant_ms is None else to_datetime(instant_ms)
