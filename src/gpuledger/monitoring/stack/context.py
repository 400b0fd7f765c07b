"""The input of the renderers: one cluster's description, joined with the ledger's settings and sized."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cached_property
from statistics import fmean

from gpuledger.core.hostlist import expand
from gpuledger.model.results.monitoring import StackSize
from gpuledger.model.settings.schema import InventoryEntry, Settings
from gpuledger.monitoring.stack.allowlists import Allowlists, build_allowlists
from gpuledger.monitoring.stack.documents import duration, given
from gpuledger.monitoring.stack.estimate import size_of
from gpuledger.monitoring.stack.fleet import ASSUMED_GPUS_PER_NODE, ASSUMED_NODES, Fleet, Hosts, Load, Target, seconds
from gpuledger.monitoring.stack.options import Options

# This Secret holds the token with which Prometheus reads the service's /metrics.
SERVICE_SECRET = "gpuledger-metrics"


@dataclass(frozen=True)
class RenderContext:
    """Everything that a renderer needs to know. `measured` is the load of a running server, if one was asked."""

    fleet: Fleet
    target: Target
    settings: Settings
    today: date
    """This date chooses the inventory and the rates that are in force."""
    rate: Decimal | None = None
    measured: Load | None = None

    @cached_property
    def inventory(self) -> list[InventoryEntry]:
        entries = (entry for entry in self.settings.inventory if entry.cluster in (None, self.fleet.cluster))
        return [entry for entry in entries if entry.in_force(self.today)]

    @cached_property
    def hosts(self) -> tuple[Hosts, ...]:
        return self.fleet.hosts or tuple(
            Hosts(nodes=entry.nodes, rack=entry.rack, owner=entry.owner, gpu_type=entry.gpu_model)
            for entry in self.inventory
        )

    @cached_property
    def known_nodes(self) -> int | None:
        return self.fleet.nodes or len({node for hosts in self.hosts for node in expand(hosts.nodes)}) or None

    @cached_property
    def size(self) -> StackSize:
        nodes = self.known_nodes or ASSUMED_NODES
        listed = [entry.gpus_per_node for entry in self.inventory for _ in expand(entry.nodes)]
        each = self.fleet.gpus_per_node or (fmean(listed) if listed else ASSUMED_GPUS_PER_NODE)
        return size_of(self.fleet, self.target, nodes, round(nodes * each), self.measured)

    @property
    def gpu_interval(self) -> str:
        return duration(self.fleet.gpu_interval_seconds)

    @property
    def other_interval(self) -> str:
        return duration(self.fleet.other_interval_seconds)

    @property
    def timeout(self) -> str:
        return duration(self.fleet.timeout_seconds)

    @property
    def retention(self) -> str:
        return duration(self.size.retention_seconds)

    @property
    def out_of_order_window(self) -> str:
        return duration(seconds(self.fleet.prometheus.out_of_order_window))

    @property
    def external_labels(self) -> dict[str, str]:
        own = self.fleet.prometheus.external_labels
        return given(cluster=self.fleet.cluster, region=self.fleet.region) | dict(sorted(own.items()))

    @property
    def dcgm_namespace(self) -> str:
        kubernetes = self.fleet.kubernetes
        usual = "nvidia-gpu-operator" if kubernetes.flavour == "openshift" else "gpu-operator"
        return kubernetes.dcgm_namespace or usual

    @property
    def namespace(self) -> str:
        """The namespace of the rules and dashboards.

        OpenShift supports no user's objects in its monitoring namespace.
        """
        return self.dcgm_namespace if self.fleet.kubernetes.flavour == "openshift" else self.fleet.kubernetes.namespace

    @property
    def installs_service(self) -> bool:
        """Whether the stack brings the service, as it does unless the description gives the address of one."""
        return self.fleet.service and not self.fleet.scrape.gpuledger

    @property
    def service_namespace(self) -> str:
        return self.fleet.kubernetes.service_namespace or "gpuledger"

    @property
    def agent_namespace(self) -> str | None:
        """The namespace of the agent's pods, or None if the site has no agent."""
        own = self.fleet.kubernetes
        return own.agent_namespace or (self.service_namespace if own.health_checks or not self.fleet.dcgm else None)

    @property
    def service_addresses(self) -> tuple[str, ...]:
        """The fixed addresses at which the service is scraped."""
        is_local = self.installs_service and self.target == "bare-metal"
        return (self.fleet.bare_metal.service,) if is_local else self.fleet.scrape.gpuledger

    @cached_property
    def allowlists(self) -> Allowlists:
        own = self.fleet.kubernetes
        return build_allowlists(self.settings, own.pod_labels, own.namespace_labels)

    @cached_property
    def options(self) -> Options:
        return Options(
            cluster=self.fleet.cluster,
            has_loki=bool(self.fleet.grafana.loki),
            scrape_interval_seconds=self.fleet.gpu_interval_seconds,
            evaluation_interval_seconds=self.fleet.other_interval_seconds,
            tenant_namespaces=self.fleet.tenant_namespaces,
            timezone=self.settings.timezone,
            waste=self.settings.waste,
            queue_objective_seconds=seconds(self.settings.queue.objective),
            rate=self._only_price() if self.rate is None else self.rate,
            currency=self.settings.currency,
            budgets=self.settings.budget,
            telemetry=self.settings.telemetry,
            runbook_url=self.fleet.alerts.runbook_url,
        )

    def _only_price(self) -> Decimal | None:
        """Returns the one price in force, or None if prices differ by model or team, where any one would misstate the
        cost.
        """
        rates = [rate for rate in self.settings.rate if rate.in_force(self.today)]
        has_own_costs = self.settings.asset or self.settings.cloud_node
        if not rates or has_own_costs or any(one.gpu_model or one.match or one.per_gpu_hour is None for one in rates):
            return None
        return max(rates, key=lambda rate: rate.start or date.min).per_gpu_hour
