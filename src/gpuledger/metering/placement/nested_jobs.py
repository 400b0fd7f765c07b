"""Places Slurm jobs that run inside pods, as under Slinky or SUNK. A job takes its cards from its pod (rule 7)."""

from collections.abc import Callable, Iterable, Iterator

from gpuledger.core.hostlist import short_name
from gpuledger.core.times import within, without
from gpuledger.metering.holdings import NO_POD, Holding
from gpuledger.metering.placement.device_allocations import (
    NEGLIGIBLE_SHARE,
    NodeSnapshot,
    Placement,
    UnplacedHolding,
    share_out,
    take_in_order,
)
from gpuledger.metering.readings.timelines import Device
from gpuledger.metering.spans import Timeline
from gpuledger.model.usage import Workload


def find_pods_that_are_nodes(slurm_nodes: Iterable[str], pods: Timeline[Holding]) -> dict[str, Timeline[Holding]]:
    """Returns the Slurm nodes that have the name of a pod, each with that pod's holdings."""
    by_name: dict[str, Timeline[Holding]] = {}
    for piece in pods:
        by_name.setdefault(piece[2].workload.name, []).append(piece)
    return {node: sorted(by_name[short_name(node)]) for node in slurm_nodes if by_name and short_name(node) in by_name}


def move_into_pods(start: int, end: int, job: Holding, pods: Timeline[Holding]) -> Iterator[tuple[int, int, Holding]]:
    """Yields a job's holding, moved to its pod's node for as long as the pod holds GPUs."""
    rest = [(start, end)]
    for pod_start, pod_end, pod in pods:
        for piece in within(rest, [(pod_start, pod_end)]):
            yield *piece, job._replace(node=pod.node, pod=pod.workload)
        rest = without(rest, [(pod_start, pod_end)])
    yield from ((*piece, job) for piece in rest)


def jobs_by_pod(snapshot: NodeSnapshot) -> dict[Workload, list[Holding]]:
    """Returns the jobs in each pod.

    A job is in the pod that its Slurm node is named for, or else in one named beside it.
    """
    named_on = (
        {one.device: one.workload for one in snapshot.named if not one.workload.scheduler} if snapshot.inside else {}
    )
    beside = {one.workload: named_on.get(one.device) for one in snapshot.inside}
    jobs: dict[Workload, list[Holding]] = {}
    for holding in snapshot.holdings:
        pod = beside.get(holding.workload) if holding.pod == NO_POD else holding.pod
        if pod:
            jobs.setdefault(pod, []).append(holding)
    return jobs


def hand_to_jobs(
    placement: Placement,
    pod: Workload,
    needs: dict[Workload, float],
    snapshot: NodeSnapshot,
    busy: Callable[[Device], float],
) -> None:
    """Moves what the jobs need from the pod's claims to theirs. The pod keeps the rest."""
    rooms = {allocation: allocation.release(pod) for allocation in placement.allocations if pod in allocation.claims}
    named = {(one.device, one.workload) for one in snapshot.inside}
    wants = []
    for job, left in needs.items():
        own = [(allocation, room) for allocation, room in rooms.items() if (allocation.device, job) in named]
        for allocation, amount in take_in_order(own, left):
            allocation.claim(job, amount)
            rooms[allocation] -= amount
            left -= amount
        if left > NEGLIGIBLE_SHARE:
            wants.append(UnplacedHolding(job, left, bool(own)))
    if wants:
        total = sum(want.amount for want in wants)
        taken = take_in_order(sorted(rooms.items(), key=lambda item: -busy(item[0].device)), total)
        share_out(taken, wants)
        left = total - sum(amount for _, amount in taken)
        for allocation, amount in taken:
            rooms[allocation] -= amount
        for want in wants:
            placement.add_without_card(want.workload, left * want.amount / total)
        placement.add_without_card(pod, placement.without_card.pop(pod, 0.0) - left)
    for allocation, room in rooms.items():
        if room > NEGLIGIBLE_SHARE:
            allocation.claim(pod, room)
