"""Who really held which device, and when. The truth's held hours are the sums of these."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpuledger.simulator import Fleet, SchedulerCluster, SlurmCluster
from gpuledger.simulator.slurm.telemetry import card_uuid


@dataclass(frozen=True)
class Holding:
    """A workload holds one card, fraction, MIG instance or time-slice replica over [start_ms, end_ms)."""

    team: str
    name: str
    """An exporter calls the workload this: a pod's name, or a job's raw id."""
    scheduler_id: str
    """The scheduler calls the workload this: a pod's uid, or a job's id."""
    node: str
    card: str
    instance_id: int | None
    share: float
    start_ms: int
    end_ms: int

    @property
    def gpu_hours(self) -> float:
        return self.share * (self.end_ms - self.start_ms) / 3_600_000


def holdings_of(simulated: Fleet | SchedulerCluster | SlurmCluster) -> Iterator[Holding]:
    """Returns what the pods or jobs really held in the period, whether or not any source can tell."""
    if isinstance(simulated, SchedulerCluster):
        return _tenant_holdings(simulated)
    return _pod_holdings(simulated) if isinstance(simulated, Fleet) else _job_holdings(simulated)


def _pod_holdings(fleet: Fleet) -> Iterator[Holding]:
    for pod in fleet.world.schedule.pods:
        for slot in pod.slots:
            node = fleet.world.nodes[slot.node]
            card = node.cards[slot.card]
            device = card.devices[slot.device]
            yield Holding(
                team=pod.namespace,
                name=pod.name,
                scheduler_id=pod.uid,
                node=node.name,
                card=card.uuid,
                instance_id=device.instance_id,
                share=device.pool.share,
                start_ms=fleet.start_ms + pod.scheduled * 1000,
                end_ms=min(fleet.start_ms + pod.ended * 1000, fleet.end_ms),
            )


def _tenant_holdings(cluster: SchedulerCluster) -> Iterator[Holding]:
    for pod in cluster.story.tenants:
        for card in pod.cards:
            yield Holding(
                team=pod.namespace,
                name=pod.name,
                scheduler_id=pod.uid,
                node=card.node,
                card=card.uuid,
                instance_id=None,
                share=pod.ask.share,
                start_ms=cluster.start_ms + pod.scheduled * 1000,
                end_ms=cluster.start_ms + pod.ended * 1000,
            )


def _job_holdings(cluster: SlurmCluster) -> Iterator[Holding]:
    for run in cluster.runs:
        if run.start is None or run.end is None:
            continue
        for node, index in run.cards:
            yield Holding(
                team=run.request.pattern.account,
                name=str(run.request.raw_id),
                scheduler_id=run.request.job,
                node=node.name,
                card=card_uuid(cluster.spec, (node, index)),
                instance_id=None,
                share=1.0,
                start_ms=cluster.start_ms + run.start * 1000,
                end_ms=cluster.start_ms + run.end * 1000,
            )
