"""The ways of starting a test on a group of nodes."""

from gpuledger.certification.launchers.hosts import Hosts
from gpuledger.certification.launchers.kubernetes import Kubernetes
from gpuledger.certification.launchers.protocol import Launcher
from gpuledger.certification.launchers.slurm import Slurm
from gpuledger.certification.plan import Plan


def launcher_for(plan: Plan) -> Launcher:
    if plan.launcher.kind == "kubernetes":
        return Kubernetes(plan.launcher, plan.health.conditions, plan.target.cordoned)
    return Slurm(plan.launcher, plan.target.cordoned) if plan.launcher.kind == "slurm" else Hosts(plan.launcher)
