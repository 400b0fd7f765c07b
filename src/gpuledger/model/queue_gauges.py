"""The table of the gauges that Kueue, KAI and Volcano export about their queues."""

from enum import StrEnum
from typing import NamedTuple

KUEUE = "kueue"


class Figure(StrEnum):
    """What a gauge says of a queue. The values are stored, as the names of facts."""

    QUOTA = "quota"
    """The GPUs that the queue is entitled to."""
    MAY_BORROW = "may_borrow"
    """The most GPUs that the queue may use beyond its quota."""
    LIMIT = "limit"
    """The most GPUs that the queue may use in all."""
    USED = "used"
    PENDING_GPUS = "pending_gpus"
    PENDING_JOBS = "pending_jobs"
    """The jobs that wait to be admitted, whether or not they ask for GPUs."""


class QueueGauge(NamedTuple):
    scheduler: str
    figure: Figure
    queue_label: str
    scale: float = 1.0


QUEUE_GAUGES = {
    "kueue_cluster_queue_nominal_quota": QueueGauge(KUEUE, Figure.QUOTA, "cluster_queue"),
    "kueue_cluster_queue_borrowing_limit": QueueGauge(KUEUE, Figure.MAY_BORROW, "cluster_queue"),
    "kueue_cluster_queue_resource_usage": QueueGauge(KUEUE, Figure.USED, "cluster_queue"),
    "kueue_cluster_queue_resource_pending": QueueGauge(KUEUE, Figure.PENDING_GPUS, "cluster_queue"),
    "kueue_pending_workloads": QueueGauge(KUEUE, Figure.PENDING_JOBS, "cluster_queue"),
    # Work that waits for KAI has pods, so no gauge is needed to know of it.
    "kai_queue_deserved_gpus": QueueGauge("kai", Figure.QUOTA, "queue_name"),
    "kai_queue_allocated_gpus": QueueGauge("kai", Figure.USED, "queue_name"),
    # Volcano counts in thousandths of a GPU.
    "volcano_queue_deserved_scalar_resources": QueueGauge("volcano", Figure.QUOTA, "queue_name", 0.001),
    "volcano_queue_capacity_scalar_resources": QueueGauge("volcano", Figure.LIMIT, "queue_name", 0.001),
    "volcano_queue_allocated_scalar_resources": QueueGauge("volcano", Figure.USED, "queue_name", 0.001),
    "volcano_queue_pod_group_pending_count": QueueGauge("volcano", Figure.PENDING_JOBS, "queue_name"),
}
