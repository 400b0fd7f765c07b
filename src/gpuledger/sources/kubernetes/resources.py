"""The table of all that is read from the API server. A test holds the chart's permissions to it."""

from typing import Any

from gpuledger.sources.kubernetes.claims import CLAIMS, SLICES
from gpuledger.sources.kubernetes.kueue_queues import CLUSTER_QUEUES, LOCAL_QUEUES, RESOURCE_FLAVORS
from gpuledger.sources.kubernetes.kueue_workloads import WORKLOADS
from gpuledger.sources.kubernetes.namespaces import NAMESPACES
from gpuledger.sources.kubernetes.nodes import NODES
from gpuledger.sources.kubernetes.objects import Resource
from gpuledger.sources.kubernetes.owners import JOB_SETS, JOBS, NOTEBOOKS, RAY_CLUSTERS, REPLICA_SETS
from gpuledger.sources.kubernetes.pods import PODS

RESOURCES: tuple[Resource[Any], ...] = (
    PODS,
    NODES,
    NAMESPACES,
    REPLICA_SETS,
    JOBS,
    CLAIMS,
    SLICES,
    WORKLOADS,
    CLUSTER_QUEUES,
    LOCAL_QUEUES,
    RESOURCE_FLAVORS,
    JOB_SETS,
    RAY_CLUSTERS,
    NOTEBOOKS,
)
