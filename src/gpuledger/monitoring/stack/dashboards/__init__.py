"""Grafana dashboards. docs/guide/dashboards.md describes them."""

import warnings
from typing import Any

from gpuledger.monitoring.stack.dashboards.cost import cost_board
from gpuledger.monitoring.stack.dashboards.fleet import fleet_board
from gpuledger.monitoring.stack.dashboards.inference import inference_board
from gpuledger.monitoring.stack.dashboards.neighbours import neighbours_board
from gpuledger.monitoring.stack.dashboards.node import node_board
from gpuledger.monitoring.stack.dashboards.readiness import readiness_board
from gpuledger.monitoring.stack.dashboards.server import server_board
from gpuledger.monitoring.stack.dashboards.tenant import tenant_board
from gpuledger.monitoring.stack.options import Options


def dashboards(options: Options) -> dict[str, dict[str, Any]]:
    """Returns each dashboard's JSON model, by a name of lower-case letters and hyphens."""
    boards = {
        "fleet": fleet_board(),
        "tenant": tenant_board(options),
        "cost": cost_board(options),
        "inference": inference_board(options),
        "nodes": node_board(options),
        "slurm-weka": neighbours_board(),
        "prometheus": server_board(),
        "readiness": readiness_board(options),
    }
    with warnings.catch_warnings():
        # The SDK prefers a newer model, which most installed Grafanas cannot provision.
        warnings.filterwarnings("ignore", "Prefer using dashboardv2", DeprecationWarning)
        # The SDK is slow to import, and only rendering needs it.
        from gpuledger.monitoring.stack.dashboards.grafana import json_model

        return {name: json_model(name, board, options.timezone) for name, board in boards.items()}
