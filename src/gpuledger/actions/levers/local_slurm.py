"""The Slurm cluster that this host's commands reach."""

from functools import cached_property

from gpuledger.actions.levers.failures import as_lever_error
from gpuledger.actions.protocols import LeverError
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.slurm.commands import configuration, lines_of, listing


class LocalSlurm:
    """Runs Slurm's commands with no shell, and only for a cluster that a source with `sacct` reads."""

    def __init__(self, settings: Settings) -> None:
        self._given_names = {source.cluster for source in settings.source if source.sacct}

    def may_be(self, cluster: str) -> bool:
        """Tells without a request whether this can be the cluster that has a name in the ledger."""
        return cluster in self._given_names or None in self._given_names

    def is_named(self, cluster: str) -> bool:
        return cluster in self._given_names or (self.may_be(cluster) and cluster.lower() == self.name)

    def require(self, cluster: str) -> None:
        if not self.is_named(cluster):
            raise LeverError(f"No [[source]] with sacct = true reaches the cluster {cluster} from this host.")

    @property
    def name(self) -> str:
        """The cluster's name in Slurm's database."""
        return self.settings["ClusterName"].lower()

    @cached_property
    def settings(self) -> dict[str, str]:
        if "ClusterName" not in (found := configuration("scontrol")):
            raise LeverError("`scontrol show config` fails on this host. Check that slurmctld is up.")
        return found

    def run(self, program: str, *arguments: str) -> list[str]:
        with as_lever_error():
            return lines_of(program, *arguments)

    def show(self, entity: str, columns: str, *conditions: str) -> list[list[str]]:
        with as_lever_error():
            return listing(entity, columns, *conditions)
