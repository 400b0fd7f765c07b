"""The dashboard of what works beside the GPUs: Slurm's queue and Weka's file system, from their own exporters."""

from gpuledger.monitoring.stack.dashboards.layout import Dashboard, Kind, Panel, if_empty

# Slurm's own metrics and the usual exporters agree on these names.
_NODE_STATES = ("alloc", "idle", "down", "drain")
_PENDING, _RUNNING = "slurm_partition_jobs_pending", "slurm_account_jobs_running"
SLURM_SERIES = (_PENDING, _RUNNING, *(f"slurm_nodes_{state}" for state in _NODE_STATES))
_WEKA = "weka_overview_activity_"
WEKA_SERIES = tuple(f"{_WEKA}{way}_{unit}" for unit in ("bytespersec", "iops") for way in ("read", "write"))


def neighbours_board() -> Dashboard:
    nodes = {f"{{{{cluster}}}} {state}": f"max by (cluster) (slurm_nodes_{state})" for state in _NODE_STATES}
    pending = {"{{cluster}} {{partition}}": f"max by (cluster, partition) ({_PENDING})"}
    running = {"{{cluster}} {{account}}": f"max by (cluster, account) ({_RUNNING})"}
    slurm = if_empty(
        "Needs Slurm's exporter, as scrape.slurm or kubernetes.slurm_namespace",
        Panel(Kind.LINES, "Pending jobs by partition", "locale", pending, width=8),
        Panel(Kind.STACKED, "Running jobs by account", "locale", running, width=8),
        Panel(Kind.LINES, "Nodes by state", "locale", nodes, "Nodes that are partly allocated are left out.", width=8),
    )
    weka = if_empty(
        "Needs Weka's exporter, as scrape.weka",
        Panel(Kind.LINES, "Throughput", "Bps", _of_weka("bytespersec")),
        Panel(Kind.LINES, "Operations", "iops", _of_weka("iops")),
    )
    return Dashboard("Slurm and Weka", "The queue, and the file system.", "now-6h", (), {"Slurm": slurm, "Weka": weka})


def _of_weka(unit: str) -> dict[str, str]:
    # The exporter's label `cluster` names Weka's cluster, and the scrape moves it aside for ours.
    return {
        f"{{{{exported_cluster}}}} {way}": f"max by (exported_cluster) ({_WEKA}{way}_{unit})"
        for way in ("read", "write")
    }
