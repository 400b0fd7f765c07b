"""Simulates the demo's clusters, and saves what their Prometheus and sacct would have written.

All three have run for the two months before this one, and up to the present hour.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.resources import files
from itertools import product
from pathlib import Path
from string import Template
from zoneinfo import ZoneInfo

from gpuledger.core import times
from gpuledger.core.times import DAY_MS, HOUR_MS, SECOND_MS, to_datetime
from gpuledger.simulator import (
    FleetSpec,
    ServingSpec,
    SlurmSpec,
    simulate,
    simulate_serving,
    simulate_slurm,
    write_api_reply,
)
from gpuledger.simulator.fleet import Fleet
from gpuledger.simulator.scrape import Series
from gpuledger.simulator.serving import ServingCluster
from gpuledger.simulator.slurm import SlurmCluster
from gpuledger.simulator.slurm.sacct import sacct_lines
from gpuledger.simulator.slurm.schedule import Run

SLURM_CLUSTER, BAD_NODE = "simulated-slurm", "gpu001"
# A longer interval makes fewer samples to simulate, and this one is still within the default `max_gap`.
_SCRAPE_SECONDS = 240
_UNUSED_METRICS = ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_PROF_SM_ACTIVE", "DCGM_FI_PROF_DRAM_ACTIVE")
_UTC = ZoneInfo("UTC")


class DemoSite:
    """The demo's simulated clusters, which write their files into `folder`."""

    def __init__(self, folder: Path, seed: int, now_ms: int) -> None:
        self.folder, self._seed = folder, seed
        this_month = times.month_name(times.local_date(now_ms, _UTC))
        self.first_month, self.last_month = (times.month_after(this_month, back) for back in (-2, -1))
        self._start_ms, self._end_ms = self.day_ms(self.first_month, 1), now_ms - now_ms % HOUR_MS
        self._clock = to_datetime(self._start_ms), (self._end_ms - self._start_ms) // HOUR_MS
        self.slurm = simulate_slurm(SlurmSpec(*self._clock, seed, 2, _SCRAPE_SECONDS, SLURM_CLUSTER))
        self.moved = self._find_largest_job(BAD_NODE, self.first_month, 20)
        """The job that is moved to another team once its month is closed."""
        self.hurt = self._find_largest_job(BAD_NODE, self.last_month, 10)
        """The job that has just begun when its node fails a certification."""
        self.unowned = self._find_largest_job("gpu002", self.last_month, 20)
        """The job that stands for work outside the scheduler."""

    @staticmethod
    def day_ms(month: str, day: int) -> int:
        return times.midnight_ms(times.first_day(month).replace(day=day), _UTC)

    def at_ms(self, second: int | None) -> int:
        """Returns the time of one of the simulator's seconds."""
        return self._start_ms + (second or 0) * SECOND_MS

    def _find_largest_job(self, node: str, month: str, day: int) -> Run:
        """Returns the largest job that began on a node in the five days from one day, and ran to its end."""
        start_ms = self.day_ms(month, day)
        candidates = (
            run
            for run in self.slurm.runs
            if run.state == "COMPLETED" and not run.request.array_id and {own.name for own, _ in run.cards} == {node}
            if start_ms <= self.at_ms(run.start) < start_ms + 5 * DAY_MS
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

        The Slurm cluster's first month comes first, and each file is deleted before the next is written.
        """
        training = FleetSpec(*self._clock, self._seed, 2, _SCRAPE_SECONDS, replicas=1, cluster="simulated-k8s")
        clusters: tuple[SlurmCluster | Fleet | ServingCluster, ...] = (
            self.slurm,
            simulate(replace(training, incidents=False, node_kinds=("h100", "a100"))),
            simulate_serving(ServingSpec(*self._clock, self._seed, _SCRAPE_SECONDS, 1, "simulated-llm")),
        )
        months = list(times.months_over(self._start_ms, self._end_ms, _UTC))
        for done, (month, cluster) in enumerate(product(months, clusters)):
            path = self.folder / f"{cluster.spec.cluster}-{times.rfc3339(month[0])[:7]}.json"
            write_api_reply(self._as_scraped(cluster.series(*month)), path)
            yield path, done / (len(months) * len(clusters))
            path.unlink()

    def _as_scraped(self, series: Iterable[Series]) -> Iterator[Series]:
        """Plants the one break: a job's cards work, but it is in no record and no label names it."""
        unowned = str(self.unowned.request.raw_id)
        for one in series:
            if one.labels.get("hpc_job") == unowned:
                yield replace(one, labels={name: value for name, value in one.labels.items() if name != "hpc_job"})
            elif not _is_unused(one):
                yield one


def _is_unused(one: Series) -> bool:
    """Tells whether a series changes nothing that the demo shows, so that it would only make the demo slower."""
    if one.labels["__name__"] == "kube_pod_status_phase":
        return not one.values.any()
    return one.labels["__name__"] in _UNUSED_METRICS or one.labels.get("resource") in ("cpu", "memory")
