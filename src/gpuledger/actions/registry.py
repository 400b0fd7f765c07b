"""The kinds of policy and the levers that the engine knows."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from gpuledger.actions.idle import IdlePolicies
from gpuledger.actions.levers.local_slurm import LocalSlurm
from gpuledger.actions.levers.slurm_accounts import AccountLever
from gpuledger.actions.levers.slurm_jobs import CancelLever
from gpuledger.actions.levers.slurm_nodes import DrainLever
from gpuledger.actions.over_budget import BudgetPolicies
from gpuledger.actions.protocols import Lever, PolicyKind
from gpuledger.actions.unhealthy import NodePolicies
from gpuledger.ledger.store import Store
from gpuledger.model.evidence import DEFAULT_CLUSTER
from gpuledger.model.settings.schema import Settings

# By the `when` of a policy.
KINDS: dict[str, PolicyKind] = {
    "idle": IdlePolicies(),
    "over_budget": BudgetPolicies(),
    "unhealthy": NodePolicies(),
}


@contextmanager
def open_levers(store: Store, settings: Settings, folder: Path) -> Iterator[Sequence[Lever]]:
    """Yields the levers of the settings' sources, for one round. The first that handles a subject is used.

    Relative paths in the settings start in `folder`. A lever connects only when it is first used.
    """
    slurm = LocalSlurm(settings)
    of_kubernetes = {source.cluster or DEFAULT_CLUSTER for source in settings.source if source.kubernetes}
    of_slurm: list[Lever] = [CancelLever(slurm), AccountLever(slurm), DrainLever(slurm, of_kubernetes)]
    if not of_kubernetes:
        yield of_slurm
        return
    # Kubernetes' client is slow to import.
    from gpuledger.actions.levers import cordon, jupyterhub, local_queues, objects, quota, scale, stop

    with closing(objects.Clusters(store, settings, folder)) as clusters:
        yield [
            *of_slurm,
            scale.ScaleLever(clusters, settings),
            stop.StopLever(clusters, settings),
            stop.SuspendLever(clusters, settings),
            jupyterhub.JupyterHubLever(clusters, settings, folder),
            quota.QuotaLever(clusters, settings),
            local_queues.LocalQueueLever(clusters),
            cordon.CordonLever(clusters),
        ]
