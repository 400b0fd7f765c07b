"""Simulates a Kubernetes GPU fleet and a Slurm cluster from a seed, and writes them in the real wire formats.

The simulator shares no code, names or constants with the rest of gpuledger, so that one bug cannot be in both.
"""

from gpuledger.simulator.fleet import Fleet, simulate
from gpuledger.simulator.schedulers import SchedulerCluster, SchedulerSpec, simulate_scheduler
from gpuledger.simulator.scrape import Series
from gpuledger.simulator.serving import ServingCluster, ServingSpec, simulate_serving
from gpuledger.simulator.slurm import SlurmCluster, SlurmSpec, simulate_slurm
from gpuledger.simulator.spec import FleetSpec
from gpuledger.simulator.waste import Planted, Twin, WasteCluster, WasteSpec, simulate_waste
from gpuledger.simulator.wire import write_api_reply

__all__ = [
    "Fleet",
    "FleetSpec",
    "Planted",
    "SchedulerCluster",
    "SchedulerSpec",
    "Series",
    "ServingCluster",
    "ServingSpec",
    "SlurmCluster",
    "SlurmSpec",
    "Twin",
    "WasteCluster",
    "WasteSpec",
    "simulate",
    "simulate_scheduler",
    "simulate_serving",
    "simulate_slurm",
    "simulate_waste",
    "write_api_reply",
]
