"""Chooses the nodes for one run of a schedule: free ones, and first those whose last verdict is the oldest."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from gpuledger.certification.controller.bindings import RunSummary
from gpuledger.certification.plan import Plan
from gpuledger.core.times import to_ms


def choose_free_nodes(
    nodes: Sequence[str], taken: Mapping[str, str], runs: Sequence[RunSummary], most: int | None
) -> tuple[list[str], dict[str, str]]:
    """Returns the nodes to test, and the reason for each of the others. `taken` has the reasons known so far."""
    under_test = {node.name for run in runs if run.status == "running" for node in run.nodes}
    left_out = {node: taken[node] for node in nodes if node in taken}
    left_out |= {node: "another certification has it" for node in nodes if node in under_test}
    judged_ms: dict[str, int] = {}
    for node in (node for run in runs for node in run.nodes):
        if node.verdict in ("passed", "failed") and node.verdict_at:
            judged_ms[node.name] = max(judged_ms.get(node.name, 0), to_ms(node.verdict_at))
    free = sorted((node for node in nodes if node not in left_out), key=lambda node: judged_ms.get(node, 0))
    if most:
        left_out |= dict.fromkeys(free[most:], "it is not its turn, under maxNodes")
    return sorted(free[:most]), left_out


def on_nodes(plan: Plan, nodes: list[str] | None) -> Plan:
    """Returns the plan for just these nodes, or with None the plan as it is."""
    return plan if nodes is None else structs.replace(plan, target=structs.replace(plan.target, nodes=nodes))
