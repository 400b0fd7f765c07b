"""The dashboard of what works beside the GPUs: Slurm's queue and Weka's file system, from their own exporters."""

from gpuledger.monitoring.stack.dashboards.layout import Dashboard, Kind, Panel, if_empty, once
from gpuledger.monitoring.stack.rules.promql import any_name, select

# Slinky's exporter ends each name with `_total`. The others follow Slurm's own names, or those of sinfo's states.
_NODES = {
    "alloc": ("slurm_nodes_alloc", "slurm_nodes_allocated_total"),
    "mixed": ("slurm_nodes_mix", "slurm_nodes_mixed", "slurm_nodes_mixed_total"),
    **{state: (f"slurm_nodes_{state}", f"slurm_nodes_{state}_total") for state in ("idle", "down", "drain")},
}
_PENDING = ("slurm_partition_jobs_pending", "slurm_partition_jobs_pending_total")
_RUNNING = ("slurm_account_jobs_running", "slurm_account_jobs_running_total")
SLURM_SERIES = (*_PENDING, *_RUNNING, *(name for names in _NODES.values() for name in names))
_WEKA = "weka_overview_activity_"
WEKA_SERIES = tuple(f"{_WEKA}{way}_{unit}" for unit in ("bytespersec", "iops") for way in ("read", "write"))


def neighbours_board() -> Dashboard:
    nodes = {f"{{{{cluster}}}} {{{{partition}}}} {state}": _count_nodes(names) for state, names in _NODES.items()}
    pending = {"{{cluster}} {{partition}}": once(select("", any_name(_PENDING)), "partition")}
    running = {"{{cluster}} {{account}}": once(select("", any_name(_RUNNING)), "account")}
    slurm = if_empty(
        "Needs Slurm's exporter, as scrape.slurm or kubernetes.slurm_namespace",
        Panel(Kind.LINES, "Pending jobs by partition", "locale", pending, width=8),
        Panel(Kind.STACKED, "Running jobs by account", "locale", running, width=8),
        Panel(Kind.LINES, "Nodes by state", "locale", nodes, "A mixed node is partly allocated.", width=8),
    )
    weka = if_empty(
        "Needs Weka's exporter, as scrape.weka",
        Panel(Kind.LINES, "Throughput", "Bps", _of_weka("bytespersec")),
        Panel(Kind.LINES, "Operations", "iops", _of_weka("iops")),
    )
    return Dashboard("Slurm and Weka", "The queue, and the file system.", "now-6h", (), {"Slurm": slurm, "Weka": weka})


def _count_nodes(names: tuple[str, ...]) -> str:
    """Some exporters count each partition and set of features apart. Partitions stay apart, since they can overlap."""
    return f"sum by (cluster, partition) ({once(select('', any_name(names)), 'partition', 'active_feature_set')})"


def _of_weka(unit: str) -> dict[str, str]:
    # The exporter's label `cluster` names Weka's cluster, and the scrape moves it aside for ours.
    return {
        f"{{{{exported_cluster}}}} {way}": f"max by (exported_cluster) ({_WEKA}{way}_{unit})"
        for way in ("read", "write")
    }
