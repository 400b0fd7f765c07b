"""Simulates the demo's clusters, and saves what their Prometheus and sacct would have written.

Both have run for the two months before this one, and up to the present hour.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.resources import files
from itertools import chain
from pathlib import Path
from string import Template
from zoneinfo import ZoneInfo

from gpuledger.core import times
from gpuledger.core.times import DAY_MS, HOUR_MS, SECOND_MS, to_datetime
from gpuledger.demo_site.series import METRICS, checked_series, trimmed
from gpuledger.simulator import (
    FleetSpec,
    ServingSpec,
    SlurmSpec,
    simulate,
    simulate_serving,
    simulate_slurm,
    write_api_reply,
)
from gpuledger.simulator.scrape import Series
from gpuledger.simulator.slurm.sacct import sacct_lines
from gpuledger.simulator.slurm.schedule import Run

SLURM_CLUSTER, KUBERNETES_CLUSTER, BAD_NODE = "simulated-slurm", "simulated-k8s", "gpu001"
# The time to build the demo grows with its samples and its jobs. A still longer interval would be slower again, since
# the ledger joins only those samples of a fact that are within five minutes of each other.
_SCRAPE_SECONDS, _JOB_LENGTH = 240, 6
_UTC = ZoneInfo("UTC")


class DemoSite:
    """The demo's simulated clusters, which write their files into `folder`."""

    def __init__(self, folder: Path, seed: int, now_ms: int) -> None:
        self.folder = folder
        this_month = times.month_name(times.local_date(now_ms, _UTC))
        self.first_month, self.last_month = (times.month_after(this_month, back) for back in (-2, -1))
        self._start_ms, self._end_ms = self.day_ms(self.first_month, 1), now_ms - now_ms % HOUR_MS
        # In a month's first hour there is no usage yet, and a check alone would open that month.
        self._checked_ms = self._end_ms if self._end_ms == self.day_ms(this_month, 1) else now_ms
        clock = to_datetime(self._start_ms), (self._end_ms - self._start_ms) // HOUR_MS, seed
        self.slurm = simulate_slurm(SlurmSpec(*clock, 2, _SCRAPE_SECONDS, SLURM_CLUSTER, job_length=_JOB_LENGTH))
        training = FleetSpec(*clock, 2, _SCRAPE_SECONDS, 1, KUBERNETES_CLUSTER, job_length=_JOB_LENGTH)
        self.training = simulate(replace(training, incidents=False, node_kinds=("h100", "a100")))
        self.serving = simulate_serving(ServingSpec(*clock, _SCRAPE_SECONDS, 1, KUBERNETES_CLUSTER))
        self.moved = self._find_job(BAD_NODE, self.first_month)
        """The job that is moved to another team once its month is closed."""
        self.hurt = self._find_job(BAD_NODE, self.last_month)
        """The job that has just begun when its node fails a certification."""
        self.unowned = self._find_job("gpu002", self.last_month)
        """The job that stands for work outside the scheduler."""

    @staticmethod
    def day_ms(month: str, day: int) -> int:
        return times.midnight_ms(times.first_day(month).replace(day=day), _UTC)

    def at_ms(self, second: int | None) -> int:
        """Returns the time of one of the simulator's seconds."""
        return self._start_ms + (second or 0) * SECOND_MS

    def _find_job(self, node: str, month: str) -> Run:
        """Returns the largest job that began on a node in the middle of a month, and ran to its end."""
        start_ms = self.day_ms(month, 8)
        candidates = (
            run
            for run in self.slurm.runs
            if run.state == "COMPLETED" and not run.request.array_id and {own.name for own, _ in run.cards} == {node}
            if start_ms <= self.at_ms(run.start) < start_ms + 14 * DAY_MS
        )
        return max(candidates, key=lambda run: len(run.cards) * ((run.end or 0) - (run.start or 0)))

    def write_settings(self, folder: Path) -> Path:
        template = Template((files("gpuledger.demo_site") / "demo.toml").read_text(encoding="utf-8"))
        months = {"first_month": self.first_month, "last_month": self.last_month}
        text = template.substitute(months, next_year=times.month_after(self.first_month, 12))
        folder.mkdir(parents=True, exist_ok=True)
        (path := folder / "gpuledger.toml").write_text(text, encoding="utf-8")
        return path

    def write_sacct(self) -> Path:
        recorded = [run for run in self.slurm.runs if run is not self.unowned]
        path = self.folder / "simulated.sacct"
        path.write_text("".join(f"{line}\n" for line in sacct_lines(self.slurm.spec, recorded)), encoding="utf-8")
        return path

    def write_samples(self) -> Iterator[tuple[Path, float]]:
        """Yields a file for each month and cluster, with the fraction of the work that precedes it.

        Each file is deleted before the next is written.
        """
        months = list(times.months_over(self._start_ms, self._end_ms, _UTC))
        for done, month in enumerate(months):
            of_slurm = self._without_unowned_job(self.slurm.series(*month))
            of_kubernetes = trimmed(chain(self.training.series(*month, METRICS), self.serving.series(*month, METRICS)))
            for part, cluster, series in ((0, SLURM_CLUSTER, of_slurm), (1 / 3, KUBERNETES_CLUSTER, of_kubernetes)):
                path = self.folder / f"{cluster}-{times.rfc3339(month[0])[:7]}.json"
                write_api_reply(series, path)
                yield path, (done + part) / len(months)
                path.unlink()

    def write_health_checks(self) -> Path:
        """Saves what each node's agent has just found. The last node has a warning, and the others are sound."""
        nodes = [(SLURM_CLUSTER, node.name) for node in self.slurm.nodes]
        nodes += [(KUBERNETES_CLUSTER, node.name) for node in (*self.training.world.nodes, *self.serving.story.nodes)]
        series = (checked_series(*node, self._checked_ms, has_warning=node == nodes[-1]) for node in nodes)
        write_api_reply(chain.from_iterable(series), path := self.folder / "simulated-health.json")
        return path

    def _without_unowned_job(self, series: Iterable[Series]) -> Iterator[Series]:
        """Plants the one break: a job's cards work, but it is in no record and no label names it."""
        unowned = str(self.unowned.request.raw_id)
        for one in series:
            if one.labels.get("hpc_job") == unowned:
                yield replace(one, labels={name: value for name, value in one.labels.items() if name != "hpc_job"})
            else:
                yield one
