"""The options of the rules and dashboards, and the names that they share with the scrape jobs."""

from decimal import Decimal

from msgspec import Struct

from gpuledger.model.settings.schema import Telemetry
from gpuledger.model.settings.sections.budgets import Budget
from gpuledger.model.settings.sections.waste import Waste

# The remote-write and federation filters keep the series whose names have these prefixes.
RECORDED_PREFIXES = ("tenant:", "node:gpu", "node:infiniband", "node:fabric_manager", "gpu_model:", "gpu:", "fleet:")
# This is the uid of the chart's own data source.
DATASOURCE_UID = "prometheus"


class Jobs(Struct, frozen=True, kw_only=True):
    """The `job` label of each scrape."""

    dcgm: str = "dcgm-exporter"
    node: str = "node-exporter"
    kube_state: str = "kube-state-metrics"
    slurm: str = "slurm-exporter"
    schedulers: str = "schedulers"
    weka: str = "weka"
    agent: str = "gpuledger-agent"
    service: str = "gpuledger"


class Options(Struct, frozen=True, kw_only=True):
    cluster: str | None = None
    """The cluster of the series that name none. Prometheus does not put its external labels on what it stores."""
    has_loki: bool = False
    scrape_interval_seconds: int = 15
    """The interval at which the GPUs are scraped."""
    evaluation_interval_seconds: int = 30
    """The interval of the rules, and of all other scrapes."""
    tenant_namespaces: str = ".+"
    """A regular expression for the tenants' namespaces, not yet quoted."""
    timezone: str = "UTC"
    waste: Waste = Waste()
    """Business days and hours, and the thresholds for idle, saturated, hot and quiet."""
    queue_objective_seconds: int = 600
    rate: Decimal | None = None
    """The one price of a GPU-hour, for estimates, or None if the settings have no single price."""
    currency: str = "USD"
    budgets: tuple[Budget, ...] = ()
    telemetry: Telemetry = Telemetry()
    runbook_url: str | None = None
    """The address of the runbook, to which each alert adds its own anchor."""
    jobs: Jobs = Jobs()
