"""The Hardware page shows each node's verdict, its faults, certifications and reliability, and who was hurt."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response

from gpuledger.core import times
from gpuledger.model.results.faults import FAULT_KEYS
from gpuledger.model.results.service import NotFound
from gpuledger.web.dependencies import Scoped
from gpuledger.web.pages.layout import Soon, hardware_choices, show
from gpuledger.web.pages.links import Links
from gpuledger.web.pages.scope import PageScope, scope_with
from gpuledger.web.tables import Column

router = APIRouter()

_Scope = Annotated[PageScope, scope_with(FAULT_KEYS)]
_WORST_FIRST = ("critical", "warning", "unknown", "ok")
_NODE_COLUMNS = (
    Column("node", "Node", "name"),
    Column("cluster"),
    Column("gpus", "GPUs", "count", spare=True),
    Column("status", "Verdict"),
    Column("faults", "Open faults", value=lambda node: [fault.cause for fault in node.open_faults]),
    Column("checked", "Last checked", "time", missing="never", spare=True),
    Column(
        "certified",
        "Last certification",
        "time",
        value=lambda node: max((one.at for one in node.certifications), default=None),
        spare=True,
    ),
)
_CERTIFICATION_COLUMNS = (
    Column("id", "Certification"),
    Column("cluster"),
    Column("started", "Start", "time", spare=True),
    Column("nodes", "Nodes", "count", value=lambda run: len(run.nodes), spare=True),
    Column("status", "Verdict"),
    Column("failed", "Failed", value=lambda run: [node.name for node in run.nodes if node.verdict == "failed"]),
)
_REASONS = Column("reasons", "Why", value=lambda row: " ".join(reason.message for reason in row.reasons) or None)


@router.get("/hardware")
def hardware(
    request: Request, views: Scoped, soon: Soon, scope: _Scope, group: Literal["node", "gpu_model", "rack"] = "node"
) -> Response:
    period, filters = scope.period or views.default_period, Links(request).filters
    start, end = map(times.to_datetime, views.interval(period))
    now, then = views.faults(where=scope.where), views.faults(period, where=scope.where)
    proposed = soon(lambda: views.proposed_credits(period))

    def is_chosen(cluster: str, nodes: list[str | None]) -> bool:
        return filters.get("cluster", cluster) == cluster and ("node" not in filters or filters["node"] in nodes)

    return show(
        request,
        views,
        "operations/hardware.html",
        period={"start": start, "end": end},
        now=now,
        reliability=soon(lambda: views.reliability(period, where=scope.where)),
        group=group,
        node_columns=_NODE_COLUMNS,
        certification_columns=_CERTIFICATION_COLUMNS,
        nodes=sorted(now.nodes, key=lambda node: _WORST_FIRST.index(node.status)),
        faults=sorted((one for node in then.nodes for one in node.faults), key=lambda one: one.start, reverse=True),
        refunds=proposed and [row for row in proposed.rows if is_chosen(row.cluster, [row.node])],
        certifications=[
            one
            for one in reversed(views.certifications())
            if one.started < end and one.updated >= start and is_chosen(one.cluster, [node.name for node in one.nodes])
        ],
        choices={"cluster": hardware_choices(views, period)["cluster"]},
    )


@router.get("/certification")
def certification(request: Request, views: Scoped, id: str) -> Response:
    if not (found := next((one for one in views.certifications() if one.id == id), None)):
        raise NotFound("No certification has that id.")
    jobs = [job for workflow in found.workflows for job in workflow.jobs]
    return show(
        request, views, "operations/certification.html", about=[found.id], run=found, jobs=jobs, reasons=_REASONS
    )
