"""Turns one category of a plan into jobs: their names, their groups and their commands."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from gpuledger.certification import grouping, placeholders
from gpuledger.certification.grouping import Group
from gpuledger.certification.launchers.protocol import Launch, Launcher, Node, Workload
from gpuledger.certification.plan import Category, Plan
from gpuledger.certification.verdicts.judging import Subject
from gpuledger.core.errors import InputError
from gpuledger.core.findings import some_of
from gpuledger.core.times import parse_duration_ms
from gpuledger.model.results.certification import JobRecord, Stage

_HOST_NAME = re.compile(r"[\w.-]+")


class Layout:
    """The jobs of one category on the selected nodes. It raises InputError if the category cannot run on them."""

    def __init__(self, plan: Plan, category: Category, nodes: Sequence[Node]) -> None:
        self.category, self._kind = category, plan.launcher.kind
        self.timeout_ms = parse_duration_ms(category.timeout)
        self.racks = {node.name: node.rack for node in nodes}
        self._gpu_model, self._gpus_per_node = nodes[0].gpu_model, nodes[0].gpus
        if problem := self._find_problem():
            raise InputError(f"{category.name} cannot run, and nothing was launched. {problem}")

    def groups(self) -> dict[str, Group]:
        """Returns the groups of each iteration by name, or those of the first round of fault isolation."""
        if self.category.scale == "diagnose":
            return {f"screen-{n}": group for n, group in enumerate(grouping.screening_groups(self.racks))}
        if self.category.scale == "rack":
            return grouping.rack_groups(self.racks)
        size = 1 if self.category.scale == "node" else self.category.nodes_per_job or len(self.racks)
        return grouping.sized_groups(self.racks, size)

    def iteration(self, number: int) -> list[JobRecord]:
        """Returns a pending job for each group of one iteration."""
        groups, name = self.groups(), self.category.name
        if self.category.scale == "diagnose":
            return self.trials(number, [("screen", nodes) for nodes in groups.values()])
        if len(groups) == self.category.iterations == 1:
            return [self._job(f"{name}-job", next(iter(groups.values())), "test", number)]
        return [self._job(f"{name}-{group}-iter-{number}", nodes, "test", number) for group, nodes in groups.items()]

    def trials(self, number: int, trials: Sequence[tuple[Stage, Group]]) -> list[JobRecord]:
        """Returns a pending job for each test in one round of fault isolation."""
        return [
            self._job(f"{self.category.name}-{stage}-{index}-round-{number}", nodes, stage, number)
            for index, (stage, nodes) in enumerate(trials)
        ]

    def workload(self, job: JobRecord, launch: Launch, launcher: Launcher) -> Workload:
        """Returns what to launch for a job, with the placeholders in its command filled in."""
        category = self.category
        values = {
            **category.values,
            # This is unique among runs, so that a job never resumes from another run's checkpoint.
            "job": launch.token.rpartition("-")[0],
            "leader": launcher.leader(launch),
            "node_list": ",".join(job.nodes),
            "node_count": len(job.nodes),
            "gpus_per_node": self._gpus_per_node,
            "gpus": job.gpus,
        }
        command = placeholders.fill_in(category.command, values, job.nodes)
        seconds = self.timeout_ms // 1000
        return Workload(command, category.ranks, self._gpus_per_node, category.env, category.image, seconds)

    def subject(self, job: JobRecord) -> Subject:
        assert self.category.log
        racks = {self.racks[node] for node in job.nodes}
        spanned = None if None in racks else len(racks)
        category, count = self.category, len(job.nodes)
        # A command that is started once may run whatever it likes, and one that is started on each node any GPUs.
        least_hosts = 0 if category.ranks == "once" else count
        least_ranks = (job.gpus or 0) if category.ranks == "gpu" else 0
        return Subject(
            self.category.log, category.nccl_test, job.gpu_model, count, job.gpus, spanned, least_hosts, least_ranks
        )

    def _job(self, name: str, nodes: Group, stage: Stage, number: int) -> JobRecord:
        gpus = self._gpus_per_node and self._gpus_per_node * len(nodes)
        return JobRecord(
            name=name,
            nodes=list(nodes),
            gpu_model=self._gpu_model,
            gpus=gpus,
            status="pending",
            stage=stage,
            round=number,
        )

    def _find_problem(self) -> str | None:
        """Returns why the category cannot run on these nodes, or None if it can."""
        category = self.category
        unplaced = [node for node, rack in self.racks.items() if rack is None]
        is_grouped_by_rack = category.nodes_per_job and len(unplaced) < len(self.racks)
        if unplaced and (category.scale == "rack" or is_grouped_by_rack):
            return f"No rack is known for {some_of(unplaced)}. Set target.racks or target.topology_key."
        if category.scale == "diagnose" and len(self.racks) < 3:
            return "It takes 3 nodes to tell which of them is bad. Choose more, or another scale."
        counts_gpus = category.ranks == "gpu" or {"gpus", "gpus_per_node"} & {*placeholders.names_in(category.command)}
        if counts_gpus and not self._gpus_per_node:
            return "It needs the number of GPUs on a node. Set target.gpus_per_node."
        # mpirun hands its hosts to a shell.
        is_mpirun = (self._kind, category.ranks) in (("local", "gpu"), ("local", "node"), ("ssh", "gpu"))
        if is_mpirun and (odd := [node for node in self.racks if not _HOST_NAME.fullmatch(node)]):
            return f"mpirun cannot take the host name {odd[0]!r}. Check target.nodes."
        return None


def token_of(run_id: str, job: JobRecord, attempt: int) -> str:
    """Returns the unique name of one attempt at a job, under which the scheduler knows that attempt."""
    return f"certify-{hashlib.sha256(f'{run_id}/{job.name}'.encode()).hexdigest()[:16]}-{attempt}"


def launch_of(folder: Path, job: JobRecord, token: str) -> Launch:
    return Launch(token, folder / f"{job.name}.{token.rpartition('-')[2]}", job.nodes)
