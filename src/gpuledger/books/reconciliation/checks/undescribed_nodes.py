"""The API server showed pods on a node, and nothing says whether a unit of that node's GPUs is a whole card."""

from collections.abc import Iterator

from gpuledger.books.reconciliation.doubts import WORKLOAD_COLUMNS, Cause, Doubt, workload_in
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.times import HOUR_MS
from gpuledger.ledger.query.scans import one_of
from gpuledger.metering.nodes.node_state import is_listing
from gpuledger.metering.pods.records import same_pod
from gpuledger.model.evidence import Kind, Span, Subject, is_watched
from gpuledger.model.hardware import profile_in
from gpuledger.model.usage import Status

NODE_NOT_DESCRIBED = Cause(
    "unknown_share",
    "node_not_described",
    "pods were billed for whole cards on a node that no source describes, and that may have been time-sliced",
    "Let gpuledger list and watch `nodes`, which also settles the past of each node that still exists. "
    "Accept this break if the node's GPUs were whole cards.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id, cluster in scope.clusters.items():
        if not (nodes := _find_undescribed_nodes(scope, cluster_id)):
            continue
        rows = scope.usage(cluster_id).rows(
            f"""
            SELECT node, gpu_model, {", ".join(WORKLOAD_COLUMNS)}, sum(time_us)::BIGINT AS time_us,
                   min(hour_ms) AS first_hour_ms, max(hour_ms) AS last_hour_ms
            FROM usage WHERE status = 'held' AND scheduler = '' AND {one_of("node", nodes)} GROUP BY ALL
            """
        )
        pods = [Subject(Kind.POD, f"{row['namespace']}/{row['workload']}") for row in rows]
        facts = scope.snapshot.index(cluster_id).facts_about(set(pods))
        for row, pod in zip(rows, pods, strict=True):
            during = scope.clip(row["first_hour_ms"], row["last_hour_ms"] + HOUR_MS)
            if during and _asked_for_units(facts.get(pod, []), row["uid"] or ""):
                place, gpu_model = (cluster, row["node"], during), row["gpu_model"] or ""
                yield Doubt(NODE_NOT_DESCRIBED, *place, row["time_us"], workload_in(row), gpu_model, is_billed=True)


def _find_undescribed_nodes(scope: Scope, cluster_id: int) -> set[str]:
    """Finds the nodes with pods that have no known card and were never listed, where the API server is read."""
    sums = [row for row in scope.node_sums if row["cluster_id"] == cluster_id and row["node"]]
    nodes = {row["node"] for row in sums if row["status"] == Status.HELD and not row["scheduler"]}
    nodes -= {row["node"] for row in sums if row["on_card"]}
    if not (nodes and scope.witnesses(cluster_id).watch_ends):
        return set()
    facts = scope.snapshot.index(cluster_id).facts_about(Subject(Kind.NODE, node) for node in nodes)
    return nodes - {node.name for node, spans in facts.items() if any(map(is_listing, spans))}


def _asked_for_units(spans: list[Span], uid: str) -> bool:
    """Tells whether the API server showed a pod's request for a resource whose name gives no size."""
    own = (span for span in spans if is_watched(span) and same_pod(span.get("uid"), uid))
    return any(span.fact in ("request", "init_request") and not profile_in(span.get("resource")) for span in own)
